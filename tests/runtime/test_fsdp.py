"""FSDP2 through `prepare`, on real ranks."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

import ddpsim
from ddpsim.strategies.fsdp_units import FsdpUnit
from ddpsim_torch.runtime.fsdp.runtime import repeated_blocks
from on_ranks import on_ranks
from trained_models import Language, Routed, assert_same, built, prepared, state_alone, train

fully_sharded = partial(prepared, strategy="fsdp")


def test_the_default_units_are_the_outermost_repeated_blocks():
    stage = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1), nn.LayerNorm(1))
    model = nn.ModuleDict({"language": Language(), "stage": stage, "single": nn.Sequential(nn.Linear(1, 1))})
    assert list(repeated_blocks(model)) == ["language.blocks.0", "language.blocks.1", "stage.0", "stage.2"]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"reshard_after_forward": False, "forward_prefetch": 2, "backward_prefetch": 2},
        {"units": (FsdpUnit(modules=("blocks.0", "blocks.1"), reshard_after_forward=False),)},
    ],
    ids=["default", "prefetch", "grouped"],
)
@on_ranks(3)
def test_deterministic_weights_equal_one_process(group, keywords):
    module, optimizer = fully_sharded(group, **keywords)
    assert isinstance(module.blocks[1], FSDPModule)
    assert all(isinstance(p, DTensor) for each in optimizer.param_groups for p in each["params"])
    train(module, optimizer, group, 3, max_norm=0.1)
    assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 3, max_norm=0.1))


@pytest.mark.slow
@pytest.mark.parametrize("shard_size", [2, 3])
@on_ranks(6)
def test_several_copies_of_the_model_give_the_same_bits(group, shard_size):
    expected = state_alone(6, 2, max_norm=0.1)
    module, optimizer = fully_sharded(group, shard_size=shard_size)
    assert module.head.bias.device_mesh.shape == (6 // shard_size, shard_size)
    train(module, optimizer, group, 2, max_norm=0.1)
    assert_same(ddpsim.full_state(module, optimizer), expected)

    module, optimizer = fully_sharded(group, "SGD", shard_size=shard_size, deterministic=False)
    train(module, optimizer, group, 2, max_norm=0.1)
    torch.testing.assert_close(
        ddpsim.full_state(module, optimizer)["model"], state_alone(6, 2, "SGD", max_norm=0.1)["model"]
    )


@on_ranks(3)
def test_stock_collectives_with_accumulation_and_an_evaluation_before_the_update(group):
    found = []
    for strategy in ("fsdp", "ddp"):
        module, optimizer = prepared(group, "SGD", strategy=strategy, deterministic=False)
        for step in range(2):
            with module.no_sync():
                module(step + group.rank()).backward()
            module(10 + group.rank()).backward()
            with torch.no_grad():
                module(0)
            norm = ddpsim.clip_grad_norm_(module, 0.1)
            optimizer.step()
            optimizer.zero_grad()
        found.append([norm, ddpsim.full_state(module, optimizer)["model"]])
    torch.testing.assert_close(*found)


@on_ranks(3)
def test_the_dtypes_are_those_of_compute_and_reduction(group):
    module, optimizer = fully_sharded(group, "SGD", param_dtype="bfloat16", reduce_dtype="float32")
    seen = []
    module.blocks[0].linear1.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
    train(module, optimizer, group, 1)
    assert seen == [torch.bfloat16]
    found = ddpsim.full_state(module, optimizer)["model"]
    torch.testing.assert_close(found, state_alone(3, 1, "SGD")["model"], rtol=0, atol=0.02)


@pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs a newer torch")
@on_ranks(3)
def test_parameters_that_some_ranks_or_all_leave_unused(group):
    module, optimizer = fully_sharded(group, model=Routed, units=())
    train(module, optimizer, group, 4)
    assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 4, model=Routed))


@on_ranks(3)
def test_a_model_on_the_meta_device_is_sharded_before_it_takes_memory(group):
    untied = partial(changed, lambda model: setattr(model, "head", nn.Linear(18, 37)))
    with torch.device("meta"):
        model, optimizer = built(model=untied)
    module, optimizer = ddpsim.prepare(model, optimizer, strategy="fsdp", deterministic=True, process_group=group)
    module.to_empty(device="cpu")
    with torch.no_grad():
        for sharded, whole in zip(module.parameters(), built(model=untied)[0].parameters(), strict=True):
            sharded.copy_(distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None))
    train(module, optimizer, group, 2)
    assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 2, model=untied))


def changed(change):
    model = Language()
    change(model)
    return model


@on_ranks(3)
def test_what_fsdp_cannot_run_is_refused_before_anything_changes(group):
    cases = {
        "'scale' is a scalar": (lambda m: setattr(m, "scale", nn.Parameter(torch.ones(()))), {}),
        "one dtype in a unit": (lambda m: m.blocks[0].norm1.double(), {}),
        "'embedding.weight' and 'head.weight' are tied": (id, {"units": (FsdpUnit(modules=("head",)),)}),
        "no submodule 'blocks.7'": (id, {"units": (FsdpUnit(modules=("blocks.7",)),)}),
        "choose from 1, 3": (id, {"shard_size": 2}),
    }
    for message, (change, keywords) in cases.items():
        model, optimizer = built(model=partial(changed, change))
        with pytest.raises(ddpsim.InputError, match=message):
            ddpsim.prepare(model, optimizer, strategy="fsdp", process_group=group, **keywords)
        assert not any(isinstance(each, FSDPModule) for each in model.modules())
    with pytest.raises(ddpsim.InputError, match="Adafactor fails"):
        fully_sharded(group, "Adafactor")
    module, optimizer = fully_sharded(group)
    with pytest.raises(ddpsim.InputError, match="prepared already"):
        ddpsim.prepare(module, optimizer, process_group=group)
    with pytest.raises(ddpsim.InputError, match="fsdp"):
        ddpsim.microbatches(module, 3)

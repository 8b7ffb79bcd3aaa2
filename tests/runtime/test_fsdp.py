"""What only FSDP2 has: units, replicas, dtypes and refusals. `test_contract.py` holds its training to DDP's."""

import pickle
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

import ddpsim
from ddpsim.strategies.fsdp_units import FsdpUnit
from ddpsim_torch.base.fsdp_internals import Unit
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.runtime.fsdp.runtime import device_for, units_for
from generated import textbook
from on_ranks import on_ranks
from trained_models import Language, Routed, assert_same, built, prepared, state_alone, train

fully_sharded = partial(prepared, strategy="fsdp")


def test_the_default_units_are_the_outermost_repeated_blocks():
    stage = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1), nn.LayerNorm(1))
    model = nn.ModuleDict({"language": Language(), "stage": stage, "single": nn.Sequential(nn.Linear(1, 1))})
    assert [unit.modules[0] for unit in units_for(model)] == [
        "language.blocks.0",
        "language.blocks.1",
        "stage.0",
        "stage.2",
    ]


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


def accumulate(module, optimizer, group):
    for step in range(2):
        for index in range(2):
            with module.no_sync():
                module(100 * step + 10 * index + group.rank()).backward()
        held = [p.grad for p in module.parameters() if p.grad is not None]
        module(100 * step + 50 + group.rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return held


@pytest.mark.slow
@on_ranks(3)
def test_no_sync_holds_only_shards_unless_it_must_keep_ddps_bits(group):
    held = accumulate(*fully_sharded(group, deterministic=False), group)
    assert sum(gradient.to_local().numel() for gradient in held) < 0.4 * sum(gradient.numel() for gradient in held)
    states = []
    for strategy in ("fsdp", "ddp"):
        accumulate(*(pair := prepared(group, strategy=strategy)), group)
        states.append(ddpsim.full_state(*pair))
    assert_same(*states)


class HalfRouted(Routed):
    def __init__(self):
        super().__init__()
        self.first.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("reduce_dtype", [None, "float32"])
@on_ranks(2)
def test_accumulating_in_16_bits_beside_unused_parameters(group, deterministic, reduce_dtype):
    dtypes = {"param_dtype": "bfloat16", "reduce_dtype": reduce_dtype, "deterministic": deterministic}
    ours = fully_sharded(group, "SGD", HalfRouted, units=(), **dtypes)
    stock = prepared(group, "SGD", HalfRouted, strategy="ddp", find_unused_parameters=True)
    for pair in (ours, stock):
        accumulate(*pair, group)
    found, expected = (ddpsim.full_state(*pair) for pair in (ours, stock))
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=2e-3)
    assert found["optimizer"]["state"].keys() == expected["optimizer"]["state"].keys()


@on_ranks(2)
def test_what_needs_a_ranks_own_gradients_after_no_sync_is_refused(group):
    module, optimizer = fully_sharded(group, deterministic=False)
    with module.no_sync():
        module(group.rank()).backward()
    for too_early in (optimizer.step, partial(ddpsim.clip_grad_norm_, module, 1.0)):
        with pytest.raises(ddpsim.InputError, match="outside no_sync"):
            too_early()
    module.head.bias.register_post_accumulate_grad_hook(lambda parameter: parameter.grad.mul_(0.5) is None or None)
    with pytest.raises(ddpsim.InputError, match="reduced the earlier microbatches"):
        module(group.rank()).backward()


@on_ranks(2)
def test_the_planners_units_run_when_blocks_share_a_frozen_weight(group):
    def share(model):
        model.blocks[1].norm1.bias = model.blocks[0].norm1.bias.requires_grad_(False)

    model = partial(changed, share)
    workload = ddpsim.profile(model(), lambda module: module(0), steps=1)
    plan = from_rank(ddpsim.plan(workload, textbook(1e-3, 1e-5), strategy="fsdp", deterministic=True), 0, group)
    module, optimizer = ddpsim.prepare(*built(model=model), plan, shard_size=2, process_group=group)
    train(module, optimizer, group, 1)
    assert_same(ddpsim.full_state(module, optimizer), state_alone(2, 1, model=model))


@pytest.mark.parametrize(
    ("backend", "expected"), [("cpu:gloo,cuda:nccl", "cuda"), ("cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_a_model_on_the_cpu_moves_to_the_gpu_wherever_nccl_is(monkeypatch, backend, expected):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backend)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    group = SimpleNamespace(bound_device_id=torch.device("cuda", 1))
    assert device_for(nn.Linear(1, 1), group).type == expected


@on_ranks(3)
def test_the_dtypes_are_those_of_compute_and_reduction(group):
    module, optimizer = fully_sharded(group, "SGD", param_dtype="bfloat16", reduce_dtype="float32")
    seen = []
    module.blocks[0].linear1.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
    train(module, optimizer, group, 1)
    assert seen == [torch.bfloat16]
    found = ddpsim.full_state(module, optimizer)["model"]
    torch.testing.assert_close(found, state_alone(3, 1, "SGD")["model"], rtol=0, atol=0.02)


@on_ranks(3)
def test_parameters_that_some_ranks_or_all_leave_unused(group):
    module, optimizer = fully_sharded(group, model=Routed, units=())
    train(module, optimizer, group, 4)
    assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 4, model=Routed))


@pytest.mark.slow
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


def initialised(model, seed):
    torch.manual_seed(seed)
    for layer in model:
        layer.reset_parameters()
    nn.init.trunc_normal_(model[1].weight, a=-1, b=1)
    nn.init.orthogonal_(model[2].weight)
    return model


@pytest.mark.parametrize(("size", "shard_size"), [(3, None), pytest.param(6, 2, marks=pytest.mark.slow)])
@on_ranks()
def test_initialising_after_prepare_gives_the_first_ranks_draws(group, size, shard_size):
    def layers():
        return nn.Sequential(nn.Embedding(7, 5, padding_idx=2), nn.Linear(5, 40), nn.Linear(40, 1), nn.LayerNorm(1))

    expected = initialised(layers(), 0).state_dict()
    with torch.device("meta"):
        model = layers()
    optimizer = torch.optim.SGD(model.parameters())
    module, _ = ddpsim.prepare(model, optimizer, strategy="fsdp", shard_size=shard_size, process_group=group)
    initialised(module, 0)  # on the meta device, that does nothing
    with pytest.raises(ddpsim.InputError, match="assign=True"):
        module.load_state_dict(expected, assign=True)
    initialised(module.to_empty(device="cpu"), group.rank())
    torch.testing.assert_close(ddpsim.full_state(module, optimizer)["model"], expected, rtol=0, atol=0)

    following = []
    for weight in (module[1].weight, expected["1.weight"]):
        torch.manual_seed(group.rank())
        nn.init.normal_(weight)
        following.append(torch.rand(1))
    assert following[0] == following[1]


@on_ranks(2)
def test_no_way_of_reading_a_number_gives_one_ranks_part(group):
    module, _ = fully_sharded(group)
    weight = module.head.weight.detach()
    readers = [
        Tensor.item,
        float,
        lambda value: value.tolist(),
        lambda value: float(f"{value:.7f}"),
        lambda value: torch.tensor([value]).item(),
        lambda value: torch.zeros(()).add_(value).item(),
        lambda value: torch.zeros(1).add(torch.ones(1), alpha=value).item(),
    ]
    for reduce in (Tensor.norm, Tensor.sum, Tensor.mean, Tensor.max):
        for read in readers:
            with suppress(ddpsim.InputError):
                assert read(reduce(weight)) == pytest.approx(reduce(weight.full_tensor()).item(), rel=1e-4)


@on_ranks(2)
def test_saving_shards_is_refused_while_the_earlier_file_is_whole(group):
    module, _ = fully_sharded(group)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "checkpoint.pt")).write_text("earlier")
        for saved in (module, SimpleNamespace(best=[module.head.bias.detach().clone()])):
            with pytest.raises(ddpsim.InputError, match="full_state"):
                torch.save(saved, path)
        assert path.read_text() == "earlier"
    with pytest.raises(ddpsim.InputError, match="full_state"):
        pickle.dumps(module.state_dict())


@on_ranks(2)
def test_backward_waits_for_a_reduction_only_beside_a_penalty(group):
    module, optimizer = fully_sharded(group, deterministic=False)
    with patch.object(Unit, "wait_for_reduction", autospec=True, side_effect=Unit.wait_for_reduction) as wait:
        train(module, optimizer, group, 2)
        assert not wait.called
        (module.blocks[0].linear1.bias.square().sum() + module(0)).backward()
        assert wait.call_count == 1


@on_ranks(2)
def test_a_step_that_one_rank_skips_is_refused(group):
    module, optimizer = fully_sharded(group)
    module(0).backward()
    with pytest.raises(ddpsim.InputError, match="on only some ranks"):
        module(1) if group.rank() else optimizer.step()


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

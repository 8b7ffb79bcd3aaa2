"""A run goes on from its checkpoint under another world size, plan and strategy, to the same bits."""

import io
import math
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ddpsim
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.runtime.sharded.state_tensors import boxes_of
from on_ranks import on_ranks
from trained_models import (
    Convolutions,
    Language,
    Routed,
    assert_same,
    built,
    prepared,
    state_alone,
    state_of,
    train,
    train_alone,
)


def resumed(state, group, model=Language, **keywords):
    model, optimizer = built(model=model, seed=5)
    torch.save(state, file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return ddpsim.prepare(model, optimizer, deterministic=True, process_group=group, **keywords)


@pytest.mark.parametrize("total", [10, 12])
@pytest.mark.parametrize("model", [Language, Routed])
@on_ranks(4)
def test_four_then_three_then_two_ranks_changing_strategy(group, total, model, subgroups):
    alone, plain = built(model=model)
    state = state_of(alone, plain)
    ddp = {"strategy": "ddp", "find_unused_parameters": model is Routed}
    sharded = [{"strategy": "sharded", "bucket_cap_mb": cap_mb} for cap_mb in (0.001, 0.004)]
    stages = [sharded[0], ddp, sharded[1]] if total == 10 else [ddp, sharded[0], ddp]
    for stage, (ranks, keywords) in enumerate(zip((4, 3, 2), stages, strict=True)):
        if group.rank() >= 4 - ranks:
            module, optimizer = resumed(state, subgroups[ranks], model=model, **keywords)
            for step in (2 * stage, 2 * stage + 1):
                for index in ddpsim.microbatches(module, total, step=step):
                    module(100 * step + index).backward()
                ddpsim.clip_grad_norm_(module, 0.1)
                optimizer.step()
            state = ddpsim.full_state(module, optimizer)
    if group.rank() >= 2:
        assert_same(state, state_alone(total, 6, model=model, max_norm=0.1))


@on_ranks(3)
def test_every_strategy_resumes_from_every_other(group):
    state = state_of(*built())
    for step, strategy in enumerate(["sharded", "fsdp", "ddp", "fsdp", "sharded"]):
        module, optimizer = resumed(state, group, strategy=strategy)
        train(module, optimizer, group, [step])
        state = ddpsim.full_state(module, optimizer)
    assert_same(state, state_alone(3, 5))


@on_ranks(3)
def test_a_whole_state_also_loads_after_prepare_and_is_a_copy(group):
    module, optimizer = prepared(group)
    train(module, optimizer, group, 1)
    state = ddpsim.full_state(module, optimizer)
    train(module, optimizer, group, [8])
    assert_same(state, state_alone(3, 1))
    assert state["model"]["head.weight"] is state["model"]["embedding.weight"]
    module.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    train(module, optimizer, group, [1])
    assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 2))


@pytest.mark.parametrize(
    ("name", "model", "stages"),
    [
        pytest.param(
            "AdamW",
            Language,
            [(4, "sharded"), (3, "fsdp"), (2, "sharded"), (3, "ddp"), (3, "sharded")],
            marks=pytest.mark.slow,
        ),
        ("SGD", Convolutions, [(3, "sharded"), (2, "sharded")]),
        ("Adafactor", Language, [(2, "sharded"), (4, "sharded")]),
    ],
)
@on_ranks(4)
def test_torch_distributed_checkpoint_moves_shards_between_world_sizes(group, name, model, stages, subgroups):
    folder = from_rank(tempfile.mkdtemp() if group.rank() == 0 else None, 0, group)
    alone, plain = built(name, model)
    for step, (ranks, strategy) in enumerate(stages):
        train_alone(alone, plain, ranks, [step])
        if group.rank() >= 4 - ranks:
            module, optimizer = prepared(team := subgroups[ranks], name, model, strategy=strategy)
            inner = getattr(module, "module", module)
            if step:
                weights, moments = get_state_dict(inner, optimizer)
                state = {"model": weights, "optimizer": moments}
                dcp.load(state, checkpoint_id=f"{folder}/{step - 1}", process_group=team)
                set_state_dict(inner, optimizer, model_state_dict=weights, optim_state_dict=moments)
            train(module, optimizer, team, [step])
            weights, moments = get_state_dict(inner, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=f"{folder}/{step}", process_group=team)
            found = ddpsim.full_state(module, optimizer)
            assert_same(found["model"], alone.state_dict(), f"stage {step}")
            assert_same(found["optimizer"]["state"], plain.state_dict()["state"], f"stage {step}")
        dist.barrier(group)
    if group.rank() == 0:
        shutil.rmtree(folder)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_a_stretch_of_memory_is_a_few_boxes(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    stop = data.draw(st.integers(start, whole.numel()))
    boxes = list(boxes_of(shape, start, stop))
    covered = [whole[tuple(slice(first, first + size) for first, size in zip(*box, strict=True))] for box in boxes]
    assert [index for box in covered for index in box.flatten().tolist()] == list(range(start, stop))
    assert len(boxes) <= 2 * len(shape) - 1


@on_ranks(2)
def test_a_refused_save_of_fsdp_shards_leaves_the_earlier_checkpoint(group):
    module, optimizer = prepared(group, strategy="fsdp")
    train(module, optimizer, group, 1)
    with tempfile.NamedTemporaryFile() as file:
        torch.save("earlier", file.name)
        for state in (module.state_dict(), optimizer.state_dict()):
            with pytest.raises(ddpsim.InputError, match="ddpsim.full_state"):
                torch.save({"step": 1, "state": state}, file.name)
        assert torch.load(file.name) == "earlier"

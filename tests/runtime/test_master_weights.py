"""`param_dtype`: the model computes with 16-bit weights, and the optimizer updates float32 shards."""

import copy

import pytest
import torch

import ddpsim
from habits import Tower, adamw, saved
from on_ranks import on_ranks
from trained_models import assert_same, state_of

HALF = {"param_dtype": "bfloat16", "reduce_dtype": "float32"}


def built(seed=0):
    torch.manual_seed(seed)
    model = Tower()
    model.stem.bias.requires_grad_(False)
    return model, adamw(model.parameters())


def loss(module, step, rank, dtype=torch.float32):
    batch = torch.randn(6, 11, generator=torch.Generator().manual_seed(100 * step + rank))
    return module(batch.to(dtype)).float().sub(1).square().mean()


def train(module, optimizer, group, steps):
    for step in steps:
        loss(module, step, group.rank()).backward()
        ddpsim.clip_grad_norm_(module, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return ddpsim.full_state(module, optimizer)


def train_alone(master, optimizer, ranks, steps, dtype=torch.bfloat16):
    """One process that keeps a master copy, as Megatron's optimizer does."""
    for step in steps:
        for rank in range(ranks):
            rounded = copy.deepcopy(master).to(dtype)
            rounded.zero_grad()
            loss(rounded, step, rank, dtype).backward()
            for exact, parameter in zip(master.parameters(), rounded.parameters(), strict=True):
                if parameter.grad is not None:
                    exact.grad = parameter.grad.float() / ranks + (0 if exact.grad is None else exact.grad)
        torch.nn.utils.clip_grad_norm_(master.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return state_of(master, optimizer)


def distance(first, second):
    return max(float((first["model"][name] - weight).abs().max()) for name, weight in second["model"].items())


@pytest.mark.parametrize("strategy", ["sharded", "fsdp"])
@on_ranks(3)
def test_the_float32_weights_are_those_of_one_process_with_a_master_copy(group, strategy):
    module, optimizer = ddpsim.prepare(*built(group.rank()), strategy=strategy, process_group=group, **HALF)
    found, expected = train(module, optimizer, group, range(4)), train_alone(*built(), 3, range(4))
    torch.testing.assert_close(found["model"], expected["model"])
    torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"])
    assert distance(found, train_alone(*built(), 3, range(4), torch.float32)) > 1e-4


@on_ranks(2)
def test_both_strategies_agree_when_gradients_travel_in_16_bits_too(group):
    states = []
    for strategy in ("sharded", "fsdp"):
        pair = ddpsim.prepare(*built(), strategy=strategy, process_group=group, param_dtype="bfloat16")
        states.append(train(*pair, group, range(4)))
    assert distance(*states) < 1e-3  # one step moves a weight by 1e-2


@pytest.mark.parametrize("loaded", ["before prepare", "after prepare"])
@on_ranks(2)
def test_a_checkpoint_moves_among_the_three_strategies_without_being_rounded(group, loaded):
    master, plain = built()
    state = state_of(master, plain)
    for step, strategy in enumerate(["sharded", "fsdp", "sharded", "ddp", "sharded"]):
        (model, optimizer), keywords = built(seed=5), {} if strategy == "ddp" else HALF
        if loaded == "after prepare":
            module, _ = ddpsim.prepare(model, optimizer, strategy=strategy, process_group=group, **keywords)
        model.load_state_dict(saved(state["model"]))
        optimizer.load_state_dict(saved(state["optimizer"]))
        if loaded == "before prepare":
            module, _ = ddpsim.prepare(model, optimizer, strategy=strategy, process_group=group, **keywords)
        assert_same(ddpsim.full_state(module, optimizer), state)
        state = train(module, optimizer, group, [step])
        expected = train_alone(master, plain, 2, [step], torch.bfloat16 if keywords else torch.float32)
        torch.testing.assert_close(state["model"], expected["model"])

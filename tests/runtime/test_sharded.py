"""The sharded step on real ranks, against one process that applies the reference mean."""

import math
import time
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpsim
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.comm import private_groups
from ddpsim_torch.runtime.base import runtime_of
from on_ranks import on_ranks
from trained_models import (
    OPTIMIZERS,
    Convolutions,
    Language,
    Routed,
    assert_same,
    built,
    prepared,
    set_reference_gradients,
    state_alone,
    state_of,
    train,
    train_alone,
)


def assert_trains_as_one_process(group, optimizer="AdamW", model=Language, steps=3, **keywords):
    module, sharded = prepared(group, optimizer, model, **keywords)
    train(module, sharded, group, steps)
    assert_same(ddpsim.full_state(module, sharded), state_alone(group.size(), steps, optimizer, model))
    return module, sharded


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("size", [3, pytest.param(5, marks=pytest.mark.slow)])
@on_ranks()
def test_weights_and_state_equal_one_process_for_any_buckets(group, size, optimizer):
    expected = state_alone(size, 2, optimizer)
    for caps in (
        {"bucket_cap_mb": 0},
        {"bucket_cap_mb": None, "bucket_cap_mb_list": [0.001, 0.005]},
        {"bucket_cap_mb": 9},
    ):
        module, sharded = prepared(group, optimizer, **caps)
        train(module, sharded, group, 2)
        assert_same(ddpsim.full_state(module, sharded), expected)


@pytest.mark.parametrize("size", [1, 3, pytest.param(5, marks=pytest.mark.slow)])
@on_ranks()
def test_clipping_gives_the_same_bits_under_every_plan_and_under_ddp(group, size):
    expected = state_alone(size, 2, max_norm=0.1)
    for strategy, cap_mb in (("sharded", 0.001), ("sharded", 9), ("ddp", 0.002)):
        module, optimizer = prepared(group, strategy=strategy, bucket_cap_mb=cap_mb)
        train(module, optimizer, group, 2, max_norm=0.1)
        assert_same(ddpsim.full_state(module, optimizer), expected)


class Squares(torch.optim.Optimizer):
    """Unknown to ddpsim: it needs whole tensors, and knows the parameters by identity."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.01})
        self.rates = {p: 1 + i for group in self.param_groups for i, p in enumerate(group["params"])}

    @torch.no_grad()
    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                self.state[p]["norms"] = [*self.state[p].get("norms", []), float(p.grad.norm())]
                p.sub_(p.grad / p.grad.norm(), alpha=group["lr"] / self.rates[p])


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD"]
)
@on_ranks(3)
def test_every_elementwise_optimizer_takes_cut_tensors_of_any_layout_and_type(group, name):
    optimizer = partial(getattr(torch.optim, name), lr=0.01)
    assert_trains_as_one_process(group, optimizer, Convolutions, bucket_cap_mb=1)


@on_ranks(3)
def test_an_unknown_optimizer_gets_whole_gradients(group):
    assert_trains_as_one_process(group, Squares)


@on_ranks(3)
def test_each_rank_keeps_about_its_share_of_the_state(group):
    for name in ("AdamW", type("Whole", (torch.optim.AdamW,), {"ddpsim_elementwise": False})):
        module, optimizer = prepared(group, name, partial(Language, 64, 4), bucket_cap_mb=0.1)
        train(module, optimizer, group, 1)
        held = sum(state["exp_avg"].numel() for state in module.step.state.own.values() if state)
        total = sum(p.numel() for p in module.parameters() if p.requires_grad)
        assert sum(from_all_ranks(held, group)) == total
        assert held < 0.45 * total


@on_ranks(3)
def test_muon_is_sharded_beside_a_second_optimizer(group):
    def build():
        model, _ = built()
        matrices, vectors = ([p for p in model.parameters() if p.dim() == dim and p.requires_grad] for dim in (2, 1))
        return model, torch.optim.Muon(matrices, ns_steps=1), torch.optim.AdamW(vectors)

    (model, muon, adam), (alone, *optimizers) = build(), build()
    module, muon = ddpsim.prepare(model, muon, strategy="sharded", bucket_cap_mb=0.01, process_group=group)
    for step in range(2):
        module(100 * step + group.rank()).backward()
        set_reference_gradients(alone, [100 * step + rank for rank in range(3)])
        expected = nn.utils.get_total_norm([p.grad for p in alone.parameters() if p.grad is not None])
        torch.testing.assert_close(ddpsim.clip_grad_norm_(module, math.inf), expected)
        for optimizer in (muon, adam, *optimizers):
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model.state_dict(), alone.state_dict())


@on_ranks(3)
def test_parameters_that_some_ranks_or_all_leave_unused(group):
    assert_trains_as_one_process(group, model=Routed, steps=4, bucket_cap_mb=0)


@on_ranks(3)
def test_an_unused_parameter_does_not_hold_up_the_buckets_behind_it(group):
    def model():
        language = Language()
        language.unused = nn.Linear(3, 3)
        return language

    module, optimizer = prepared(group, model=model)
    train(module, optimizer, group, 1)
    with runtime_of(module).observed() as seen:
        sent = []
        module.module.blocks[0].linear1.weight.register_hook(lambda _: sent.append(len(seen.reductions)))
        train(module, optimizer, group, 1)
        module.wait_for_weights()
    assert sent[0] > 1
    assert [each.params for each in seen.gathers] == [bucket.names for bucket in module.step.buckets][::-1]
    assert all(each.ready <= each.start <= each.end for each in seen.reductions + seen.gathers)


class Checkpointed(Language):
    """Both layers are one, which reentrant checkpoints accumulate into twice."""

    def __init__(self, reentrant):
        super().__init__()
        self.blocks[1], self.reentrant = self.blocks[0], reentrant

    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3)
def test_activation_checkpointing_of_a_shared_layer(group, reentrant):
    module, optimizer = assert_trains_as_one_process(group, model=partial(Checkpointed, reentrant))
    if reentrant:
        module.module.blocks.append(module.module.blocks[0])
        with pytest.raises(ddpsim.RunError, match="use_reentrant=False"):
            train(module, optimizer, group, 1)


@on_ranks(3)
def test_a_closure_and_a_gradient_penalty(group):
    def loss(module, seed):
        value = module(seed)
        first = next(module.parameters())
        return value + torch.autograd.grad(value, first, create_graph=True)[0].square().sum()

    (module, optimizer), (alone, plain) = prepared(group, model=Routed), built(model=Routed)
    assert optimizer.step(lambda: loss(module, group.rank()).backward() or "the loss") == "the loss"
    set_reference_gradients(alone, range(3), loss)
    plain.step()
    assert_same(module.module.state_dict(), alone.state_dict())


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
@on_ranks(3)
def test_compression_rounds_only_what_is_sent(group, compression):
    module, _ = prepared(group, deterministic=False, compression=compression)
    module(group.rank()).backward()
    alone, _ = built()
    set_reference_gradients(alone, range(3))
    found = module.module.head.weight.grad.clone()
    assert not torch.equal(found, alone.head.weight.grad)
    torch.testing.assert_close(found, alone.head.weight.grad, rtol=0.02, atol=0.005)


@on_ranks(3)
def test_what_would_silently_differ_raises_and_names_the_way_out(group):
    module, optimizer = prepared(group)
    train(module, optimizer, group, 1)
    with module.no_sync():
        module(group.rank()).backward()
    with pytest.raises(ddpsim.InputError, match="under no_sync"):
        optimizer.step()
    optimizer.zero_grad()
    module.module.frozen.requires_grad_(True)
    with pytest.raises(ddpsim.InputError, match="'frozen.weight' was frozen"):
        train(module, optimizer, group, 1)


@on_ranks(3)
def test_training_goes_on_after_a_backward_that_raised(group):
    module, optimizer = prepared(group)
    with module.module.embedding.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        module(0).backward()
    optimizer.zero_grad()
    train(module, optimizer, group, 2)
    assert_same(ddpsim.full_state(module, optimizer), state_alone(3, 2))


@on_ranks(3)
def test_one_rank_may_run_backward_through_the_plain_model_and_all_may_reset_state(group):
    (module, optimizer), (alone, plain) = prepared(group), built()
    for step in range(2):
        if group.rank() == 0:
            module.module(9).backward()
            optimizer.zero_grad()
        train(module, optimizer, group, [step])
        train_alone(alone, plain, 3, [step])
        optimizer.state.pop(module.module.head.weight, None)
        plain.state.pop(alone.head.weight)
    assert_same(ddpsim.full_state(module, optimizer), state_of(alone, plain))


@on_ranks(3)
def test_a_released_model_is_plain_again(group):
    module, optimizer = prepared(group)
    train(module, optimizer, group, 1)
    model = module.module
    runtime_of(module).release()
    assert_same(model.state_dict(), state_alone(3, 1)["model"])
    model(0).backward()
    assert type(model.head.bias.grad) is torch.Tensor
    assert optimizer.state_dict()["state"] == {}
    ddpsim.prepare(model, optimizer, strategy="sharded", process_group=group)


@on_ranks(2)
def test_a_restarted_job_reads_no_address_that_the_last_one_stored(group, subgroups):
    """torchrun keeps its store. The second group stands for the restart, in which rank 0 is the later one."""
    store, connect = private_groups.store_of(group), private_groups.light_gloo_group

    def late(*arguments):
        time.sleep(0.1 * (group.rank() == 0))
        return connect(*arguments)

    counts = []
    with mock.patch.multiple(private_groups, store_of=lambda _: store, light_gloo_group=late):
        for attempt in (group, subgroups[2]):
            ddpsim.prepare(*built(), strategy="sharded", process_group=attempt)
            counts.append(from_all_ranks(private_groups.private_store(attempt, "probe").add("arrivals", 1), group))
    assert list(map(sorted, counts)) == [[1, 2], [1, 2]]

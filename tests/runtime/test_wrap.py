"""`wrap` and `autotune` on three real ranks. One launch runs every scenario."""

import copy
import itertools
import time
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpsim
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.runtime.ddp.built_buckets import built_buckets
from generated import textbook


class Mixed(nn.Module):
    def __init__(self, width=48, backwards=False):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(width, width, dtype=[torch.float32, torch.float64][i % 2]) for i in range(6)
        )
        self.width, self.backwards = width, backwards

    def forward(self, x):
        for layer in self.layers[:: -1 if self.backwards else 1]:
            x = layer(x.to(layer.weight.dtype)).tanh()
        return x


def step(module):
    parameter = next(module.parameters())
    x = torch.full((4, len(parameter)), dist.get_rank() + 1.0, device=parameter.device)
    return module(x).square().mean()


def plan_for(model, **options):
    """With evenly spaced gradients, so that the plan has several buckets however the ranks were scheduled."""
    workload = ddpsim.profile(model, step, steps=1)
    gradients = [replace(g, ready_s=0.01 * (i + 1)) for i, g in enumerate(workload.gradients)]
    workload = replace(workload, gradients=gradients, backward_s=gradients[-1].ready_s, spread=0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return from_rank(ddpsim.plan(workload, textbook(1e-3, 1e-6), **options), 0)


def train(ddp):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            ddp.zero_grad()
            step(ddp).backward()
    return [p.grad.cpu() for p in ddp.parameters()], [
        str(w.message) for w in caught if w.category is ddpsim.DdpsimWarning
    ]


def refusal(*arguments, **keywords):
    try:
        ddpsim.wrap(*arguments, **keywords)
    except ddpsim.InputError as error:
        return str(error)


def joined(ddp, **keywords):
    """The gradients of the last rank's last step, which it takes alone, or the refusal."""
    try:
        with ddp.join(**keywords):
            for _ in range(dist.get_rank() + 1):
                ddp.zero_grad()
                step(ddp).backward()
    except ddpsim.InputError as error:
        return str(error)
    return [p.grad.cpu() for p in ddp.parameters()]


def scenarios():
    torch.manual_seed(0)
    model, rank, found = Mixed(), dist.get_rank(), {}
    plan = plan_for(model)
    found["stock"] = train(DistributedDataParallel(copy.deepcopy(model)))
    hooked = [ddpsim.wrap(copy.deepcopy(model), **mode) for mode in ({"deterministic": True}, {"compression": "bf16"})]
    found["fewer ranks"] = [joined(each, divide_by_initial_world_size=False) for each in hooked]
    found["joined"] = joined(hooked[0]), joined(DistributedDataParallel(copy.deepcopy(model)))
    ddp = ddpsim.wrap(copy.deepcopy(model), plan)
    found["planned"] = train(ddp)
    found["layouts"] = [[g.name for g in bucket] for bucket in built_buckets(ddp)], [b.params for b in plan.buckets]
    found["hooks left"] = len(ddp._forward_hooks)
    found["searching"] = train(ddpsim.wrap(copy.deepcopy(model), plan_for(model, find_unused_parameters=True)))
    found["fine"] = train(ddpsim.wrap(copy.deepcopy(model), plan_for(model, bucketing="fine")))
    for compression in ("fp16", "bf16"):
        found[compression] = train(ddpsim.wrap(copy.deepcopy(model), compression=compression))
    found["reordered"] = train(ddpsim.wrap(Mixed(backwards=True), plan, bucket_cap_mb=0.02))
    found["other model"] = refusal(Mixed(width=32), plan)
    found["other model on rank 1"] = refusal(Mixed(width=32 if rank == 1 else 48), plan)
    found["other caps on rank 2"] = refusal(Mixed(), plan, bucket_cap_mb=1 + (rank == 2))
    found["fine without a plan"] = refusal(Mixed(), bucketing="fine")

    calls, fresh = [], copy.deepcopy(model)
    tuned = ddpsim.autotune(
        fresh,
        lambda module: calls.append(1) or step(module),
        optimizer=torch.optim.SGD(fresh.parameters(), lr=1),
        cluster=textbook(1e-5, 1e-8, world_size=3),
        gradient_as_bucket_view=True,
    )
    found["autotuned"] = train(tuned)
    found["autotune"] = len(calls), tuned.ddpsim_plan, tuned.gradient_as_bucket_view

    experts, turns = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), itertools.count()
    experts.forward = lambda x: sum(expert(x) for expert in experts[: 2 if rank or next(turns) % 2 else 1])
    slowest_uses_all = lambda module: time.sleep(0.02 * rank) or step(module)  # noqa: E731
    routed = ddpsim.autotune(experts, slowest_uses_all, steps=2, cluster=textbook(world_size=3))
    found["routed"] = routed.find_unused_parameters and len(train(routed)[0])
    return found


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(scenarios, nproc=3, device="cpu")


@pytest.mark.parametrize("scenario", ["planned", "searching", "fine", "autotuned"])
def test_gradients_are_stock_ddps_and_nothing_warns(ranks, scenario):
    for found in ranks:
        torch.testing.assert_close(found[scenario][0], found["stock"][0], rtol=1e-5, atol=1e-7)
        assert found[scenario][1] == []


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_compression_rounds_the_gradients(ranks, compression):
    ours, stock = ranks[0][compression][0], ranks[0]["stock"][0]
    torch.testing.assert_close(ours, stock, rtol=0.05, atol=1e-4)
    assert not torch.equal(ours[0], stock[0])


def test_ddp_builds_the_planned_buckets_and_the_check_then_leaves(ranks):
    built, planned = ranks[0]["layouts"]
    assert len(planned) > 2
    assert built == [list(names) for names in planned]
    assert ranks[0]["hooks left"] == 0


def test_another_layout_warns_once_and_training_goes_on(ranks):
    gradients, (message,) = ranks[0]["reordered"]
    assert "Training goes on" in message
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("other model", "made for another model"),
        ("other model on rank 1", "made for another model"),
        ("other caps on rank 2", "rank 2 differs from rank 0's"),
        ("fine without a plan", "profile the model"),
    ],
)
def test_every_rank_refuses(ranks, scenario, message):
    assert all(message in found[scenario] for found in ranks)


def test_autotune_agrees_on_one_plan_within_fifteen_steps(ranks):
    steps, plan, bucket_view = ranks[0]["autotune"]
    assert steps <= 15
    assert bucket_view
    assert all(found["autotune"][1] == plan for found in ranks)


def test_autotune_searches_for_a_parameter_that_a_fast_rank_sometimes_skips(ranks):
    assert [found["routed"] for found in ranks] == [4] * 3


def test_autotune_refuses_a_name_for_a_cluster():
    with pytest.raises(ddpsim.InputError, match="cluster is a str"):
        ddpsim.autotune(Mixed(), step, cluster="ethernet-1g")


def test_wrap_needs_a_process_group():
    with pytest.raises(ddpsim.InputError, match="init_process_group"):
        ddpsim.wrap(Mixed())


@pytest.mark.gpu(count=2)
def test_autotune_over_nccl():
    def on_rank():
        torch.manual_seed(0)
        model = Mixed().cuda()
        stock = train(DistributedDataParallel(copy.deepcopy(model)))
        return stock, train(ddpsim.autotune(model, step, device_ids=[torch.cuda.current_device()]))

    for stock, tuned in run_on_ranks(on_rank, nproc=2, device="cuda"):
        torch.testing.assert_close(tuned[0], stock[0])
        assert tuned[1] == []


def test_uneven_inputs_give_ddps_gradients_or_are_refused(ranks):
    torch.testing.assert_close(*ranks[-1]["joined"])
    assert all("divide_by_initial_world_size=False" in refusal for rank in ranks for refusal in rank["fewer ranks"])

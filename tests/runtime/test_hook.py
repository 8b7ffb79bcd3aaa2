import copy
import functools
import gc
import os
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpsim
from ddpsim.formats.cluster_presets import CLUSTER_PRESETS
from ddpsim.units import MIB
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.comm import limits
from ddpsim_torch.comm.communicator import Communicator, all_reduce
from ddpsim_torch.comm.pipelined import Scratch
from ddpsim_torch.comm.sums.reference import reference_reduction
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.runtime.base import runtime_of
from ddpsim_torch.runtime.ddp.runtime import install_hook
from ddpsim_torch.validation.samples import GivenGradients, awkward_values, repeated, same_bytes
from reduction_ranks import (
    CPU,
    FLOAT_TYPES,
    TEAMS,
    answers,
    dawdle,
    delay_sums_at_random,
    digest,
    last_ranks,
    own_teams,
    refusal,
    set_message_bytes,
)

TENSORS = [(length, dtype) for length in (1500, 9, 333) for dtype in FLOAT_TYPES]
NAMES = [f"weights.{index}" for index in range(len(TENSORS))]
GROUPS = [NAMES[start::4] for start in range(3)] + [NAMES[3:4], NAMES[7::4]]
"""Not in the order in which they fill."""
PLANS = {"default": {}, "2 KiB": {"bucket_cap_mb": 2 / 1024}, "per tensor": {"bucket_cap_mb": 1 / MIB}}
OPTIONS = {
    "bucket views": {"gradient_as_bucket_view": True},
    "static graph": {"static_graph": True},
    "find unused": {"find_unused_parameters": True},
}
STEPS = 3


@functools.cache
def gradients(rank, step=0):
    return [repeated(awkward_values(rank, dtype, step * 99 + i), n) for i, (n, dtype) in enumerate(TENSORS)]


def reference(contributions):
    return [reference_reduction(tensors, mean=True) for tensors in zip(*contributions, strict=True)]


def new_model():
    model = GivenGradients(gradients(0))
    for weight in model.weights:
        weight.register_hook(dawdle)
    return model


def wrapped(group, **ddp_kwargs):
    return ddpsim.wrap(new_model(), deterministic=True, process_group=group, **ddp_kwargs)


def regrouped(group, *, deterministic=True, groups=GROUPS, **ddp_kwargs):
    ddp = DistributedDataParallel(new_model(), process_group=group, bucket_cap_mb=1 / MIB, **ddp_kwargs)
    install_hook(ddp, deterministic=deterministic, groups=groups)
    return ddp


def backward(ddp, given):
    ddp.zero_grad()
    ddp(given).backward()
    return [weight.grad for weight in ddp.parameters()]


def digests(ddp):
    return [digest(backward(ddp, gradients(ddp.process_group.rank(), step))) for step in range(STEPS)]


@functools.cache
def expected_digests(size):
    return [digest(reference([gradients(rank, step) for rank in range(size)])) for step in range(STEPS)]


def bits_by_plan(team, group):
    for plan, keywords in PLANS.items():
        yield (team, "ours", plan), digests(wrapped(group, **keywords))
        stock = DistributedDataParallel(new_model(), process_group=group, **keywords)
        backward(stock, gradients(group.rank()))  # DDP rebuilds its buckets after this
        # Ordinary float32 numbers only, so that the difference is one of order.
        yield (team, "stock", plan), digest(g[8:] for g in backward(stock, gradients(group.rank()))[::4])
    yield (team, "ours", "repeat"), digests(wrapped(group))
    yield (team, "ours", "regrouped"), digests(regrouped(group))


def with_options(group):
    for option, keywords in OPTIONS.items():
        yield (option, "own"), digests(wrapped(group, bucket_cap_mb=2 / 1024, **keywords))
        yield (option, "regrouped"), digests(regrouped(group, **keywords))


def accumulates_under_no_sync(group):
    ddp = wrapped(group)
    with ddp.no_sync(), runtime_of(ddp).observed() as observed:
        seen = observed.reductions
        ddp(gradients(group.rank(), 0)).backward()
    ddp(gradients(group.rank(), 1)).backward()
    sums = [list(map(torch.add, gradients(rank, 0), gradients(rank, 1))) for rank in range(group.size())]
    return not seen and digest(weight.grad for weight in ddp.parameters()) == digest(reference(sums))


def unused_count_as_zero(ddp):
    """Each rank leaves out another parameter, and all leave out the last."""

    def given(rank, missing):
        return [missing(g) if i in (rank, len(TENSORS) - 1) else g for i, g in enumerate(gradients(rank))]

    *used, unused = backward(ddp, given(ddp.process_group.rank(), lambda g: None))
    return unused is None and digest(used) == digest(reference([given(r, torch.zeros_like) for r in range(3)])[:-1])


def backend_regrouping_is_close(group):
    def given(rank):
        return [torch.arange(n).remainder(7).mul(3 * rank + i).to(dtype) for i, (n, dtype) in enumerate(TENSORS)]

    ddp = regrouped(group, deterministic=False)
    for _ in range(STEPS):
        means = backward(ddp, given(group.rank()))
        torch.testing.assert_close(means, reference([given(rank) for rank in range(3)]))
    return observed(ddp)


def observed(ddp):
    digests(ddp)
    start_s = time.perf_counter()
    with runtime_of(ddp).observed() as observed:
        seen = observed.reductions
        backward(ddp, gradients(0))
    assert all(start_s < b.ready <= b.start < b.end < time.perf_counter() for b in seen)
    return [(bucket.params, bucket.size_bytes) for bucket in seen]


def overlaps_backward(group):
    """Backward's last gradient waits for the first bucket to end, which it could not if reduction came afterwards."""
    ddp = wrapped(group, bucket_cap_mb=1 / MIB)
    digests(ddp)
    ended = []

    def wait_for_first_bucket(_):
        deadline = time.monotonic() + 20
        while seen[0].end is None and time.monotonic() < deadline:
            time.sleep(0.001)
        ended.append(seen[0].end is not None)

    ddp.module.weights[0].register_hook(wait_for_first_bucket)
    with runtime_of(ddp).observed() as observed:
        seen = observed.reductions
        backward(ddp, gradients(0))
    return ended == [True]


def mixes_with_other_traffic(group):
    """Collectives in backward, at another point among the buckets on each rank."""
    ddp, sums = wrapped(group, bucket_cap_mb=1 / MIB), []

    def communicate(_):
        sums.append(all_reduce(torch.ones(999), group=group))
        dist.all_reduce(sums[-1], group=group)

    ddp.module.weights[3 * group.rank()].register_hook(communicate)
    return digests(ddp) == expected_digests(3) and all(total.eq(9).all() for total in sums)


def real_model_equals_reference(group):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 16), nn.Linear(16, 16))
    model[3].weight, model[2].bias.requires_grad = model[2].weight, False
    model, batches = model.to(memory_format=torch.channels_last), torch.randn(3, 2, 3, 4, 4)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = reference([torch.autograd.grad(model(batch).square().sum(), trained) for batch in batches])
    ddp = ddpsim.wrap(model, deterministic=True, process_group=group)
    ddp(batches[group.rank()]).square().sum().backward()
    return digest(parameter.grad for parameter in trained) == digest(expected)


def communicator_takes_buckets_back_to_back(group):
    communicator = Communicator(group, CPU)
    flats = [gradient.clone() for gradient in gradients(group.rank())]
    means = torch.futures.wait_all([communicator.all_reduce(flat, count=3) for flat in flats])
    return all(map(same_bytes, means, flats)) and digest(flats) == expected_digests(3)[0]


def scratch_in_chunks(group):
    """The receive buffers of the only live model after each step, of which the first has one bucket for all."""
    given = [torch.ones(2**15) for _ in range(24)]
    ddp = ddpsim.wrap(GivenGradients(given), deterministic=True, process_group=group, bucket_cap_mb=1 / MIB)
    set_message_bytes(MIB)
    limits.PIPELINED_CHUNK_BYTES = 2**17
    sizes = []
    gc.collect()
    for _ in range(STEPS + 1):
        backward(ddp, given)
        scratches = (scratch for scratch in gc.get_objects() if type(scratch) is Scratch)
        sizes.append(sum(buffer.nbytes for scratch in scratches for buffer in scratch._buffers.values()))
    return [size / limits.PIPELINED_CHUNK_BYTES for size in sizes]


def planned_fine_buckets(group, deterministic):
    """From the planner through `wrap`, as the manual shows."""
    model = new_model()
    workload = ddpsim.profile(model, lambda module: module(gradients(0)))
    cluster = ddpsim.Cluster.preset(next(iter(CLUSTER_PRESETS))).resized(3)
    plan = from_all_ranks(ddpsim.plan(workload, cluster, bucketing="fine", deterministic=deterministic), group)[0]
    ddp = ddpsim.wrap(model, plan, process_group=group)
    ran = {frozenset(names) for names, _ in observed(ddp)}
    as_planned = ran == {frozenset(bucket.params) for bucket in plan.buckets}
    return as_planned and (digests(ddp) == expected_digests(3)) == deterministic


def leftovers(group):
    def threads():
        deadline = time.monotonic() + 20
        while threading.active_count() > baseline and time.monotonic() < deadline:
            time.sleep(0.01)
        return threading.active_count() - baseline

    baseline = sum(thread.name != "ddpsim-reduction" for thread in threading.enumerate())
    model, hooks, files = new_model(), [], len(os.listdir("/dev/fd"))
    for _ in range(3):
        ddp = ddpsim.wrap(model, deterministic=True, process_group=group)
        assert digests(ddp) == expected_digests(3)
        hooks.append(weakref.ref(runtime_of(ddp).hook))
        del ddp
    left = {"threads": threads(), "files": len(os.listdir("/dev/fd")) - files}
    gc.collect()
    return left | {"hooks": sum(hook() is not None for hook in hooks)}


def refusals(group):
    sparse = nn.ModuleDict({"table": nn.Embedding(4, 2, sparse=True)})
    return {
        "sparse": refusal(lambda: ddpsim.wrap(copy.deepcopy(sparse), deterministic=True, process_group=group)),
        "missing": refusal(lambda: regrouped(group, groups=GROUPS[1:])),
        "unknown": refusal(lambda: regrouped(group, groups=[*GROUPS, ["head"]])),
        "twice": refusal(lambda: regrouped(group, groups=[*GROUPS, NAMES[:1]])),
        "mixed": refusal(lambda: regrouped(group, groups=[NAMES])),
        "skipped": refusal(lambda: regrouped(group, find_unused_parameters=True, skip_all_reduce_unused_params=True)),
    }


def on_each_rank():
    set_message_bytes(1024)
    delay_sums_at_random()
    limits.THREAD_IDLE_S = 0.005  # so the thread also ends and starts again between buckets
    results = {"copied": refusal(lambda: copy.deepcopy(wrapped(None)))}
    for team, group in own_teams():
        results.update(bits_by_plan(team, group))
    if group := last_ranks(3):
        results.update(with_options(group))
        results |= refusals(group) | {
            "no_sync": accumulates_under_no_sync(group),
            "unused": unused_count_as_zero(wrapped(group, find_unused_parameters=True, bucket_cap_mb=2 / 1024)),
            "unused, regrouped": unused_count_as_zero(regrouped(group, find_unused_parameters=True)),
            "overlap": overlaps_backward(group),
            "other traffic": mixes_with_other_traffic(group),
            "real model": real_model_equals_reference(group),
            "back to back": communicator_takes_buckets_back_to_back(group),
            "deterministic groups": observed(regrouped(group)),
            "backend groups": backend_regrouping_is_close(group),
            "fine plan": planned_fine_buckets(group, deterministic=False),
            "deterministic fine plan": planned_fine_buckets(group, deterministic=True),
            "leftovers": leftovers(group),
            "scratch": scratch_in_chunks(group),
        }
    return results


@pytest.fixture(scope="module")
def results():
    return run_on_ranks(on_each_rank, nproc=8, device="cpu")


@pytest.mark.parametrize("team", TEAMS)
def test_gradients_equal_the_reference_under_every_plan_where_stock_ddp_changes(results, team):
    size = TEAMS[team][0]
    for plan in (*PLANS, "repeat", "regrouped"):
        assert answers(results, (team, "ours", plan)) == [expected_digests(size)] * size, plan
    assert len({answers(results, (team, "stock", plan))[0] for plan in PLANS}) > 1


@pytest.mark.parametrize("buckets", ["own", "regrouped"])
@pytest.mark.parametrize("option", OPTIONS)
def test_ddp_options_change_no_bits(results, option, buckets):
    assert answers(results, (option, buckets)) == [expected_digests(3)] * 3


@pytest.mark.parametrize(
    "case",
    [
        "no_sync",
        "unused",
        "unused, regrouped",
        "overlap",
        "other traffic",
        "real model",
        "back to back",
        "fine plan",
        "deterministic fine plan",
    ],
)
def test_holds_on_every_rank(results, case):
    assert answers(results, case) == [True] * 3


@pytest.mark.parametrize("mode", ["deterministic", "backend"])
def test_the_planned_groups_are_launched_as_they_fill(results, mode):
    size_of = {name: length * dtype.itemsize for name, (length, dtype) in zip(NAMES, TENSORS, strict=True)}
    expected = [(tuple(names), sum(map(size_of.get, names))) for names in reversed(GROUPS)]
    assert answers(results, f"{mode} groups") == [expected] * 3


def test_scratch_memory_is_bounded_by_a_few_chunks_and_stops_growing(results):
    for *_, earlier, last in answers(results, "scratch"):
        assert 0 < earlier == last <= 8


def test_dropped_models_leave_nothing_behind(results):
    assert answers(results, "leftovers") == [{"threads": 0, "files": 0, "hooks": 0}] * 3


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("sparse", "sparse=False"),
        ("copied", "copy its .module"),
        ("missing", "'weights.0' is in 0 of the plan's buckets"),
        ("unknown", "'head' is in 1 of the plan's buckets and in 0 of DDP's"),
        ("twice", "'weights.0' is in 2 of the plan's buckets"),
        ("mixed", "needs one dtype"),
        ("skipped", "skip_all_reduce_unused_params"),
    ],
)
def test_refusals(results, case, message):
    assert all(text.startswith("InputError") and message in text for text in answers(results, case))

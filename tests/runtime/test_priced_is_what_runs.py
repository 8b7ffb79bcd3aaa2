"""Each strategy's schedule against its runtime on real ranks: the same collectives and bytes, and the same memory."""

import gc
import re
import statistics
import sys
import time
import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpsim
from ddpsim.costs.own_collectives import widening
from ddpsim.strategies import parse_settings, strategy_for
from ddpsim_torch.base.torch_internals import TorchDispatchMode, tree_leaves
from ddpsim_torch.comm import limits
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.nodes import locate
from ddpsim_torch.comm.operations import Sum
from ddpsim_torch.launch.launcher import run_on_ranks
from generated import textbook
from on_ranks import on_ranks
from process_memory import held_bytes, return_freed_memory
from stream_order import checked_streams

RANKS, WIDTH, LAYERS = 2, 768, 12
CLUSTER = textbook(1e-5, 1e-10, world_size=RANKS, backend="gloo")
CAP = {"bucket_cap_mb": 2}
HALF = {"param_dtype": "bfloat16"}
CASES = {
    "ddp": ("ddp", 1, CAP),
    "ddp, views": ("ddp", 1, CAP | {"gradient_as_bucket_view": True}),
    "ddp, deterministic": ("ddp", 1, CAP | {"deterministic": True}),
    "ddp, accumulating": ("ddp", 2, CAP),
    "sharded": ("sharded", 1, CAP),
    "sharded, deterministic": ("sharded", 1, CAP | {"deterministic": True}),
    "sharded, compressed": ("sharded", 1, CAP | {"compression": "bf16"}),
    "sharded, accumulating": ("sharded", 2, CAP),
    "sharded, 16-bit weights": ("sharded", 1, CAP | HALF),
    "sharded, 16-bit weights, float32 sums": ("sharded", 2, CAP | HALF | {"reduce_dtype": "float32"}),
    "fsdp": ("fsdp", 1, {}),
    "fsdp, 16-bit weights": ("fsdp", 1, HALF),
}
SMALL_BYTES = 2**16
"""Below this a collective is bookkeeping, such as a map of the used parameters."""


class Spy(TorchDispatchMode):
    """Notes the whole tensor's bytes in each of the backend's collectives."""

    def __init__(self, sent):
        super().__init__()
        self.sent = sent

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d" and re.search("reduce|gather", operator.__name__):
            size_bytes = max(each.nbytes for each in tree_leaves(args) if isinstance(each, torch.Tensor))
            self.sent["gathers" if "gather" in operator.__name__ else "buckets"].append(size_bytes)
        return operator(*args, **(kwargs or {}))


def spying_on_own(sent, method, key):
    """The same for ddpsim's own. A tensor may be made later, by a function."""
    real = getattr(Communicator, method)

    def noted(flat):
        sent[key].append(flat.nbytes)
        return flat

    def call(self, flat, *args, **keywords):
        return real(self, noted(flat) if isinstance(flat, torch.Tensor) else lambda: noted(flat()), *args, **keywords)

    return mock.patch.object(Communicator, method, call)


class Block(nn.Module):
    """It keeps activations that cost little to compute. The peak then does not depend on how fast the link is."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)

    def forward(self, batch):
        return self.linear(batch).expand(2 * batch.numel(), -1).tanh().mean(0, keepdim=True)


def built(width, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
    return model, torch.optim.AdamW(model.parameters(), fused=True), torch.ones(1, width, dtype=dtype)


def run(strategy, microbatches, keywords):
    gc.collect()
    dist.barrier()
    time.sleep(0.5)  # the last case's shards stay until a thread hears that the other rank has let go of them
    gc.collect()  # what the first one's finalizers let go of
    before, _ = held_bytes()
    model, optimizer, batch = built(WIDTH, getattr(torch, keywords.get("param_dtype", "float32")))
    module, optimizer = ddpsim.prepare(model, optimizer, strategy=strategy, **keywords)

    def step():
        for left in reversed(range(microbatches)):
            with module.no_sync() if left else nullcontext():
                module(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step(), gc.collect(), held_bytes()
    # On a busy machine the thread that communicates may fall behind in a step, and buckets then pile up.
    peak_bytes = statistics.median(step() or held_bytes()[1] for _ in range(3)) - before
    sent = {"buckets": [], "gathers": []}
    own = {"all_reduce": "buckets", "reduce_scatter": "buckets", "all_gather": "gathers"}
    first, second, third = (spying_on_own(sent, method, key) for method, key in own.items())
    with first, second, third, Spy(sent):
        step()
    ddpsim.full_state(module, optimizer)  # waits for what is in flight
    return peak_bytes, {key: [size for size in sizes if size > SMALL_BYTES] for key, sizes in sent.items()}


def run_all():
    return_freed_memory()
    for name in ("ddp, deterministic", "sharded, 16-bit weights", "fsdp, 16-bit weights"):
        run(*CASES[name])  # loads the code, and builds the kernels for these shapes
    return {name: run(*case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def measured():
    if sys.platform != "linux":
        pytest.skip("reads Linux's count of memory")
    return run_on_ranks(run_all, nproc=RANKS, device="cpu")


@pytest.fixture(scope="module")
def workload():
    model, optimizer, batch = built(WIDTH)
    profiled = ddpsim.profile(model, lambda module: module(batch).sum(), optimizer=optimizer, steps=1)
    return replace(profiled, host=None)


def predicted(workload, name):
    strategy, microbatches, keywords = CASES[name]
    return ddpsim.simulate(workload.scaled(accumulation_steps=microbatches), CLUSTER, strategy=strategy, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_runtime_sends_what_the_schedule_does(measured, workload, name):
    step, (_, sent) = predicted(workload, name), measured[0][name]
    for key, sizes in sent.items():
        assert sizes == [bucket.sent_bytes or bucket.size_bytes for bucket in getattr(step, key) if bucket.size_bytes]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_predicted_peak_memory_is_within_five_per_cent(measured, workload, name):
    peak_bytes = max(rank[name][0] for rank in measured)
    assert predicted(workload, name).peak_memory_bytes == pytest.approx(peak_bytes, rel=0.05)


DETERMINISTIC = {"deterministic": True}
NCCL_CASES = [
    *(("ddp", CAP | each) for each in ({}, {"gradient_as_bucket_view": True}, {"compression": "bf16"}, DETERMINISTIC)),
    *(("sharded", CAP | each) for each in ({}, {"compression": "bf16"}, HALF | {"reduce_dtype": "float32"})),
    *(("sharded", CAP | each) for each in (DETERMINISTIC, HALF | DETERMINISTIC)),
    ("fsdp", {}),
    *(
        pytest.param("fsdp", each, marks=pytest.mark.slow)
        for each in ({"reshard_after_forward": False}, HALF, DETERMINISTIC)
    ),
]
KINDS = {
    "allreduce": "all-reduce",
    "reduce_scatter": "reduce-scatter",
    "allgather": "all-gather",
    "alltoall": "all-to-all",
}


class Ledger(TorchDispatchMode):
    """Notes each large collective as (kind, ranks, dtype, bytes), and the most bytes that tensors hold at once."""

    def __init__(self):
        super().__init__()
        self.calls, self.peak_bytes, self._storages = [], 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [getattr(each, "_local_tensor", each) for each in tree_leaves((args, result))]
        tensors = [each for each in tensors if type(each) in (torch.Tensor, nn.Parameter) and not each.is_meta]
        if operator.namespace == "c10d" and (whole := max(tensors, key=lambda each: each.nbytes)).nbytes > 2**12:
            kind = next((kind for word, kind in KINDS.items() if word in operator.__name__), operator.__name__)
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            self.calls.append((kind, group.size(), whole.dtype, whole.nbytes))
        if new := [each.untyped_storage() for each in tensors if each.untyped_storage() not in self._storages]:
            self._storages.update(new)
            self.peak_bytes = max(self.peak_bytes, self._held_bytes())
        return result

    def as_one_kernel(self, compute):
        """On a GPU a sum has no temporaries."""

        def fused(call):
            peak_bytes = self.peak_bytes
            compute(call)
            self.peak_bytes = peak_bytes

        return fused

    def _held_bytes(self):
        """A weight's storage may lie within its bucket's."""
        total = end = 0
        for start, size in sorted((each.data_ptr(), each.nbytes()) for each in self._storages):
            total, end = total + max(start + size - max(start, end), 0), max(end, start + size)
        return total


def plain(dtype=torch.float32):
    """It has next to no activations, so gradients and buckets make the peak."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128)) for _ in range(8)))
    return model, torch.optim.AdamW(model.parameters(), fused=True), torch.ones(1, 128, dtype=dtype)


def priced_calls(schedule, cluster, settings):
    """What the schedule's collectives stand for under NCCL, as the ledger notes them."""
    ranks, node_size, is_ddp = cluster.world_size, cluster.ranks_per_node, settings.strategy == "ddp"
    shards, calls = getattr(settings, "shard_size", None) or ranks, []
    weights = getattr(settings, "param_dtype", None) or "float32"
    gradients = getattr(settings, "reduced_in", None) or weights
    weights, gradients = getattr(torch, weights), getattr(torch, gradients)
    for task in schedule.tasks:
        if task.kind == "gather":
            calls.append(("all-gather", shards, weights, task.sent_bytes))
        elif task.kind == "reduction" and task.stream.name == "replicas":
            calls.append(("all-reduce", ranks // shards, gradients, task.sent_bytes))
        elif task.kind == "reduction" and not settings.deterministic:
            calls.append(("all-reduce" if is_ddp else "reduce-scatter", shards, gradients, task.sent_bytes))
        elif task.kind == "reduction":  # within each node, and then between the nodes in float32
            calls.append(("all-to-all", node_size, gradients, task.sent_bytes))
            calls += [("all-gather", node_size, gradients, task.sent_bytes)] * is_ddp
            if (nodes := ranks // node_size) > 1:
                wider = widening(cluster, "reduce_scatter", narrow_share=gradients.itemsize == 2)
                calls.append(("all-to-all", nodes, torch.float32, wider * task.sent_bytes / node_size))
                calls += [("all-gather", nodes, gradients, task.sent_bytes / node_size)] * is_ddp
    return Counter(call for call in calls if call[-1])


def check_under_nccl(group, node_size, strategy, keywords):
    """The stand-ins finish a collective as it is issued, so the link that is priced takes no time either."""
    keywords = keywords | {"bucket_cap_mb": 1 / 8} if "bucket_cap_mb" in keywords else keywords
    model, optimizer, batch = plain()
    workload = ddpsim.profile(model, lambda module: module(batch).sum(), optimizer=optimizer, steps=1)
    cluster = textbook(0.0, 1e-15, world_size=4, ranks_per_node=node_size, backend="nccl")
    settings = parse_settings(strategy, keywords)
    priced = strategy_for(replace(workload, host=None), cluster, settings)
    locate(group, torch.device("cpu"), f"node {group.rank() // node_size}")
    with (
        checked_streams(),
        Ledger() as ledger,
        mock.patch.object(limits, "WHOLE_ONE_SHOT_BYTES", 2**12),  # so that small buckets travel as real ones do
        mock.patch.object(Sum, "compute", ledger.as_one_kernel(Sum.compute)),
    ):
        model, optimizer, batch = plain(getattr(torch, keywords.get("param_dtype", "float32")))
        module, optimizer = ddpsim.prepare(model, optimizer, process_group=group, strategy=strategy, **keywords)
        for _ in range(3 if strategy == "ddp" else 2):  # DDP rebuilds its buckets in the second
            ledger.calls, ledger.peak_bytes = [], 0
            module(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        calls, peak_bytes = Counter(ledger.calls), ledger.peak_bytes
        ddpsim.full_state(module, optimizer)  # waits for what is in flight
    expected = priced_calls(priced.schedule(priced.layout, described=True), cluster, settings)
    assert calls == expected, f"it called {calls}, and {expected} was priced"
    expected_bytes = priced.timeline(priced.execute(priced.layout), strategy).peak_memory_bytes
    assert peak_bytes == pytest.approx(expected_bytes, rel=0.05), f"{peak_bytes} for {expected_bytes} bytes"


@pytest.mark.cuda_model
@pytest.mark.parametrize("node_size", [pytest.param(4, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize(("strategy", "keywords"), NCCL_CASES, ids=str)
@on_ranks(4)
def test_under_nccl_the_runtime_calls_and_holds_what_is_priced(group, node_size, strategy, keywords):
    check_under_nccl(group, node_size, strategy, keywords)


@pytest.mark.slow
@pytest.mark.cuda_model
def test_under_nccl_so_does_hsdp():
    """Its mesh takes the whole world."""
    run_on_ranks(lambda: check_under_nccl(dist.group.WORLD, 2, "fsdp", {"shard_size": 2}), nproc=4, device="cpu")

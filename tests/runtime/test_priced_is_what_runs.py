"""Each strategy's schedule against its runtime on real ranks: the same collectives and bytes, and the same memory."""

import gc
import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import ddpsim
from ddpsim.costs.own_collectives import widening
from ddpsim_torch.base.torch_internals import TorchDispatchMode, tree_leaves
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.nodes import locate
from ddpsim_torch.comm.operations import AllGather, AllToAll, BackendSum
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


def run(strategy, microbatches, keywords, width=WIDTH):
    gc.collect()
    gc.collect()  # what the first one's finalizers let go of
    before, _ = held_bytes()
    model, optimizer, batch = built(width, getattr(torch, keywords.get("param_dtype", "float32")))
    module, optimizer = ddpsim.prepare(model, optimizer, strategy=strategy, **keywords)

    def step():
        for left in reversed(range(microbatches)):
            with module.no_sync() if left else nullcontext():
                module(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step(), gc.collect(), held_bytes(), step(), step()
    peak_bytes, sent = held_bytes()[1] - before, {"buckets": [], "gathers": []}
    own = {"all_reduce": "buckets", "reduce_scatter": "buckets", "all_gather": "gathers"}
    first, second, third = (spying_on_own(sent, method, key) for method, key in own.items())
    with first, second, third, Spy(sent):
        step()
    ddpsim.full_state(module, optimizer)  # waits for what is in flight
    return peak_bytes, {key: [size for size in sizes if size > SMALL_BYTES] for key, sizes in sent.items()}


def run_all():
    return_freed_memory()
    for name in ("ddp, deterministic", "sharded, 16-bit weights", "fsdp, 16-bit weights"):
        run(*CASES[name], width=64)  # loads the code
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


@pytest.mark.cuda_model
@pytest.mark.parametrize("node_size", [4, 2])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"compression": "bf16"},
        HALF | {"reduce_dtype": "float32"},
        {"deterministic": True},
        HALF | {"deterministic": True},
    ],
    ids=str,
)
@on_ranks(4)
def test_under_nccl_the_sharded_step_calls_what_is_priced(group, node_size, keywords):
    """Outside deterministic mode that is NCCL's own reduce-scatter. In it, all-to-alls that widen between nodes."""
    keywords = keywords | {"strategy": "sharded", "bucket_cap_mb": 1 / 8}
    model, optimizer, batch = built(128)
    workload = ddpsim.profile(model, lambda module: module(batch).sum(), optimizer=optimizer, steps=1)
    cluster = textbook(world_size=4, ranks_per_node=node_size, backend="nccl")
    step, calls = ddpsim.simulate(workload, cluster, **keywords), []
    locate(group, torch.device("cpu"), f"node {group.rank() // node_size}")
    with checked_streams():
        module, optimizer = ddpsim.prepare(model, optimizer, process_group=group, **keywords)
        with noting(AllGather, calls), noting(AllToAll, calls), noting(BackendSum, calls):
            module(batch.to(model[0].linear.weight.dtype)).sum().backward()
            optimizer.step()
            ddpsim.full_state(module, optimizer)

    def sizes(kind, tensor, team_step=None):
        chosen = [each for each in calls if isinstance(each, kind) and (not team_step or each.team.step == team_step)]
        return [getattr(each, tensor).nbytes for each in chosen if getattr(each, tensor).dtype != torch.float64]

    reduced, gathered = ([each.sent_bytes or each.size_bytes for each in part] for part in (step.buckets, step.gathers))
    assert sizes(AllGather, "flat") == gathered
    if not keywords.get("deterministic"):
        assert (sizes(BackendSum, "flat"), sizes(AllToAll, "sent")) == (reduced, [])
        return
    assert (sizes(BackendSum, "flat"), sizes(AllToAll, "sent", 1)) == ([], reduced)
    wider = widening(cluster, "reduce_scatter", narrow_share="param_dtype" in keywords)
    assert sizes(AllToAll, "sent", 2) == ([wider * size / node_size for size in reduced] if node_size < 4 else [])


def noting(kind, calls):
    real = kind.__init__

    def init(self, *args, **keywords):
        real(self, *args, **keywords)
        calls.append(self)

    return mock.patch.object(kind, "__init__", init)

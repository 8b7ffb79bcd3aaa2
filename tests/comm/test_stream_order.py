"""The CUDA path on Gloo ranks, under the checker of `stream_order.py`."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpsim
import ddpsim_torch
from ddpsim import collectives as c
from ddpsim.units import MIB
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.comm.futures import future_on
from ddpsim_torch.comm.nodes import locate
from ddpsim_torch.comm.sums.reference import reference_reduction
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.runtime.ddp.fine_buckets import Regrouper
from ddpsim_torch.runtime.ddp.runtime import install_hook
from ddpsim_torch.validation.samples import GivenGradients, awkward_values
from reduction_ranks import CPU, digest, set_message_bytes
from stream_order import Call, checked_streams, first_deadlock

pytestmark = pytest.mark.cuda_model

RANKS = 4
GROUPS = [["weights.0", "weights.2"], ["weights.1"]]


def gradients(index):
    return [
        awkward_values(index, dtype, seed) for seed, dtype in enumerate((torch.float32, torch.bfloat16, torch.float32))
    ]


def mean_of(count):
    return digest(reference_reduction(each, mean=True) for each in zip(*map(gradients, range(count)), strict=True))


def hooked(*, deterministic=True, groups=None):
    ddp = DistributedDataParallel(GivenGradients(gradients(0)), bucket_cap_mb=1 / MIB)
    install_hook(ddp, deterministic=deterministic, groups=groups)
    return ddp


def trained(ddp):
    for _ in range(2):
        ddp.zero_grad()
        ddp(gradients(dist.get_rank())).backward()
    return digest(weight.grad for weight in ddp.parameters())


def buckets():
    assert trained(hooked()) == mean_of(RANKS)


def fine_buckets():
    assert trained(hooked(groups=GROUPS)) == mean_of(RANKS)


def fine_buckets_by_the_backend():
    trained(hooked(deterministic=False, groups=GROUPS))


def groups_that_end_on_different_streams():
    """As they do where Gloo reduces CUDA tensors."""
    flat, parameters = torch.zeros(2), [torch.zeros(1), torch.zeros(1)]

    def launch(_, parts):
        stream, future = torch.cpu.Stream(), future_on(CPU)
        stream.wait_stream(torch.cpu.current_stream())
        with torch.cpu.stream(stream):
            future.set_result(parts[0].add_(1))
        return future

    bucket = type("Bucket", (), {"index": lambda: 0, "buffer": lambda: flat, "parameters": lambda: parameters})
    assert Regrouper([[each] for each in parameters]).add(bucket, launch).wait().sum() == 2


def awkward_microbatches():
    ddp = hooked()
    for total in (6, 11, 11, 9):
        for index in ddpsim.microbatches(ddp, total):
            ddp(gradients(index)).backward()
        assert digest(weight.grad for weight in ddp.parameters()) == mean_of(total)
    for done, index in enumerate(ddpsim.microbatches(ddp, 12)):
        if done == 2:  # with a round under way
            break
        ddp(gradients(index)).backward()


def differentiable_calls():
    rank, x = dist.get_rank(), torch.arange(24.0).view(6, 4).requires_grad_()
    assert c.all_gather(x[:rank]).tolist() == [row for count in range(RANKS) for row in x[:count].tolist()]
    results = [
        c.all_reduce(x),
        c.all_gather(x[:rank]),
        c.reduce_scatter(x, dim=1, sizes=[0, 1, 3, 0]),
        c.all_to_all(x, sizes=[rank, 3 - rank, 2, 1]),
        c.broadcast(x, 1),
        c.reduce(x, 2),
        c.gather(x, 0, dim=1),
        c.scatter(x, 3, sizes=[3, 0, 1, 2]),
    ]
    sum(result.sum() for result in results).backward()


def sends_among_buckets():
    """In backward, even ranks receive and then launch the bucket, and odd ranks launch it and then send."""

    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))

        def forward(self):
            rank = dist.get_rank()
            return (c.recv(None, rank - 1) * self.weight).sum() if rank % 2 else c.send(self.weight * 2, rank + 1)

    ddp = DistributedDataParallel(Halves())
    ddp().backward()
    assert ddp.module.weight.grad.tolist() == [2, 2, 2]


def experts_around_a_collective():
    """On odd ranks the buckets are ready before the collective's backward, and on even ranks one is only after it."""

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

        def forward(self):
            x = torch.ones(3, requires_grad=True)
            early, late = (x, self.first * self.last) if dist.get_rank() % 2 else (x * self.first, self.last)
            return (c.all_reduce(early) * late).sum()

    ddp = DistributedDataParallel(Experts(), bucket_cap_mb=1 / MIB, find_unused_parameters=True)
    install_hook(ddp, deterministic=True)
    for _ in range(2):
        ddp.zero_grad()
        ddp().backward()
    assert [weight.grad.tolist() for weight in ddp.parameters()] == [[4, 4, 4]] * 2


SCENARIOS = [
    experts_around_a_collective,
    buckets,
    fine_buckets,
    fine_buckets_by_the_backend,
    groups_that_end_on_different_streams,
    sends_among_buckets,
    differentiable_calls,
    awkward_microbatches,
]


def checked(scenario, **options):
    with checked_streams(**options) as checker:
        scenario()
    return checker


def on_each_rank():
    set_message_bytes(128)
    locate(dist.group.WORLD, CPU, f"node {dist.get_rank() // 2}")
    checkers = {scenario: checked(scenario) for scenario in SCENARIOS}
    missed = {}
    for scenario, checker in checkers.items():
        for line in sorted(set().union(*from_all_ranks(checker.waits))):
            if missed.get(line, True):
                missed[line] = not any(from_all_ranks(checked(scenario, without_wait=line).races))
    return {s.__name__: (checker.races, checker.calls) for s, checker in checkers.items()} | {"missed": missed}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks(on_each_rank, nproc=RANKS, device="cpu")


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_streams_are_in_order_and_nccl_can_run_the_calls(results, scenario):
    races, calls = zip(*(result[scenario] for result in results), strict=True)
    assert not any(races), races
    assert first_deadlock(calls) is None


def test_taking_out_any_one_wait_makes_a_race(results):
    package, written = Path(ddpsim_torch.__file__).parent, set()
    folders = ("comm", "differentiable", "runtime/ddp", "runtime/microbatches")
    for path in (path for folder in folders for path in package.glob(f"{folder}/*.py")):
        if path.name not in ("thread_executor.py", "peers.py"):  # the sharded step's tests have the second
            lines = enumerate(path.read_text(encoding="utf-8").splitlines(), start=1)
            written |= {
                f"{path.name}:{n}"
                for n, line in lines
                if re.search(r"\.(wait\w*|record_stream)\((?!.*only on the host)", line)
            }
    assert len(written) >= 5
    assert results[0]["missed"] == dict.fromkeys(written, False)


def test_sends_on_the_buckets_own_communicator_would_deadlock(results):
    def on_the_world(rank, calls):
        world = calls[0]
        moved = {"group": world.group, "rank": rank, "size": RANKS, "peer": rank ^ 1}
        return [call if call.peer is None else call._replace(**moved) for call in calls]

    assert first_deadlock([on_the_world(r, result["sends_among_buckets"][1]) for r, result in enumerate(results)])


def test_ungrouped_receives_before_sends_would_deadlock():
    def calls(rank, *names):
        return [Call("world", rank, 2, name, 1 - rank, "s", {"s": tick}) for tick, name in enumerate(names, start=1)]

    assert first_deadlock([calls(0, "recv_", "send"), calls(1, "recv_", "send")])
    assert not first_deadlock([calls(0, "recv_", "send"), calls(1, "send", "recv_")])


def test_headers_connect_no_pairs(results):
    """The first call is an all-gather of data, so nothing at all may go from rank to rank before the second."""
    names = [call.name for call in results[0]["differentiable_calls"][1]]
    assert "gather" in names[0]
    assert not {"send", "recv_", "alltoall_base_"} & set(names[:3])


def test_a_second_communicator_does_not_make_another_order_safe():
    def calls(rank, *listed):
        return [Call(group, rank, 2, name, peer, group, {group: 1}) for group, name, peer in listed]

    first, second = ("a", "allreduce_", None), ("b", "allreduce_", None)
    assert not first_deadlock([calls(0, first, second), calls(1, first, second)])
    assert first_deadlock([calls(0, first, second), calls(1, second, first)])
    assert first_deadlock([calls(0, ("pair", "send", 1), first), calls(1, first, ("pair", "recv_", 0))])

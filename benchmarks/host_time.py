"""What a bucket of deterministic mode, and a parameter of the sharded step, cost the host. It needs no GPU.

    python benchmarks/host_time.py

The real hook and stream executor run on meta tensors and torch's fake process group, so nothing is computed or sent.
The time is this thread's CPU time in Python and torch. A GPU adds its driver's: the launches of NCCL and of the sum
kernel, and the events between streams. `make test-gpu` measures the whole. A bucket whose length the
ranks do not divide needs uneven all-to-alls and a broadcast of the remainder. The last column is for scale.

The second table counts the calls, to Python and to C, that one more parameter adds to a step with fused AdamW, and
their CPU time. It runs on one rank, which owns every parameter, so it is the most that a rank can have.
"""

import argparse
import cProfile
import statistics
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # torch 2.9's collectives take meta tensors only after this
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import ddpsim
from ddpsim.units import MIB
from ddpsim_torch.comm import executors, nodes, stream_executor
from ddpsim_torch.comm.sums import fused
from ddpsim_torch.runtime.ddp.hook import Hook

META = torch.device("meta")
BUCKET_BYTES = 25 * MIB
CLUSTERS = [(8, 1), (64, 1), (512, 1), (16, 8), (64, 8), (512, 8)]
"""World sizes, and the ranks that reduce within a node first. With 1, all ranks reduce together as in one node."""


@contextmanager
def fake_cluster(world_size: int, node_size: int, *, rank: int = 0) -> Iterator[list[int]]:
    """Makes meta tensors take the CUDA path. Yields the heights of the matrices that the sum kernel is launched on."""
    launches: list[int] = []

    def launched(rows: Tensor, out: Tensor, count: int) -> bool:
        launches.append(rows.shape[0])
        return True

    def private_group(parent: dist.ProcessGroup, purpose: str, members: range, device: torch.device) -> object:
        return dist.new_group(list(members))

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        world = dist.group.WORLD
        executors._executors[world] = {META: stream_executor.StreamExecutor(weakref.ref(world), torch.device("cpu"))}
        nodes._node_sizes[world] = node_size
        with (
            mock.patch.object(stream_executor, "private_group", private_group),
            mock.patch.multiple(fused, _suits_kernel=lambda rows, out: True, _launched=launched),
        ):
            yield launches
    finally:
        dist.destroy_process_group()


def hooked_bucket(length: int, dtype: torch.dtype) -> Callable[[], object]:
    """What DDP calls when a bucket of this many elements is ready."""
    flat = torch.empty(length, dtype=dtype, device=META)
    hook = Hook(dist.group.WORLD, {"weight": flat}, True, None)
    bucket = SimpleNamespace(index=lambda: 1, parameters=lambda: [flat], buffer=lambda: flat)
    return lambda: hook.reduce(bucket)


def host_s(call: Callable[[], object], rounds: int, calls: int = 200) -> float:
    times = []
    for _ in range(1 + rounds):
        start_s = time.thread_time()
        for _ in range(calls):
            call()
        times.append((time.thread_time() - start_s) / calls)
    return statistics.median(times[1:])


def training_step(strategy: str, layers: int) -> Callable[[], None]:
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(layers)))
    module, optimizer = ddpsim.prepare(model, torch.optim.AdamW(model.parameters(), fused=True), strategy=strategy)

    def step() -> None:
        module(torch.ones(8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    return step


def calls_in(step: Callable[[], None]) -> int:
    (profile := cProfile.Profile()).runcall(step)
    return sum(entry.callcount for entry in profile.getstats())


def print_cost_of_a_parameter(rounds: int) -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    steps = {name: (training_step(name, 50), training_step(name, 150)) for name in ("ddp", "sharded")}
    times = [
        {name: host_s(large, 1, 10) - host_s(small, 1, 10) for name, (small, large) in steps.items()}
        for _ in range(rounds)
    ]
    print("\n| Strategy | Calls for each parameter | Host time for each parameter |\n|---|---:|---:|")
    for name, (small, large) in steps.items():
        seconds = statistics.median(each[name] for each in times)
        print(f"| {name} | {(calls_in(large) - calls_in(small)) / 200:.1f} | {seconds / 200 * 1e6:.0f} µs |")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = max(parser.parse_args().rounds, 1)
    print(f"Host time for a 25 MiB bucket, torch {torch.__version__}, medians of {rounds} rounds\n")
    print("| Ranks | Layout | float32 | bfloat16 | float32, odd length | One stock all_reduce |")
    print("|---:|---|---:|---:|---:|---:|")
    buckets = [(BUCKET_BYTES // 4, torch.float32), (BUCKET_BYTES // 2, torch.bfloat16)]
    for world_size, node_size in CLUSTERS:
        with fake_cluster(world_size, node_size):
            calls = [hooked_bucket(*bucket) for bucket in (*buckets, (BUCKET_BYTES // 4 - 1, torch.float32))]
            calls.append(partial(dist.all_reduce, torch.empty(BUCKET_BYTES // 4, device=META), async_op=True))
            cells = " | ".join(f"{host_s(call, rounds) * 1e6:.0f} µs" for call in calls)
        print(f"| {world_size} | {f'nodes of {node_size}' if node_size > 1 else 'flat'} | {cells} |")
    print_cost_of_a_parameter(rounds)


if __name__ == "__main__":
    main()

"""Calls, kernels and scratch of the CUDA path, counted on meta tensors and the fake process group."""

import runpy
import weakref
from collections import Counter
from itertools import compress, cycle
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ddpsim.costs.own_collectives import nccl_scratch_bytes, widening
from ddpsim.units import MIB
from ddpsim_torch.base.torch_internals import TorchDispatchMode, tree_leaves
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.nodes import locate
from ddpsim_torch.comm.shards import even_sizes
from ddpsim_torch.comm.sums import fused
from generated import textbook

pytestmark = pytest.mark.cuda_model

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "host_time.py"))
fake_cluster, hooked_bucket, META = (BENCHMARK[name] for name in ("fake_cluster", "hooked_bucket", "META"))
CLUSTERS = [(8, 1), (64, 1), (512, 1), (8, 2), (64, 8), (512, 8)]
DTYPES = [torch.float32, torch.bfloat16]
SEVEN_BILLION = 6_738_415_616


class Costs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives, self.kernels = [], Counter()
        self.live_bytes = self.peak_bytes = 0
        self.received_bytes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.__name__.split(".")[0]
        if operator.namespace == "c10d":
            group = next(each for each in args if isinstance(each, torch.ScriptObject))
            self.collectives.append((name, dist.ProcessGroup.unbox(group).size()))
            self.received_bytes.append(tree_leaves(args)[0].nbytes)
        elif not operator.is_view and operator.namespace == "aten":
            if "empty" not in name:
                self.kernels[name] += 1
            given = {id(each.untyped_storage()) for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
            if id(storage := result.untyped_storage()) not in given:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size_bytes):
        self.live_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("world_size", "node_size"), CLUSTERS)
def test_a_bucket_takes_three_collectives_and_one_kernel_and_twice_that_across_nodes(world_size, node_size, dtype):
    levels = 1 if node_size == 1 else 2
    with fake_cluster(world_size, node_size, rank=world_size - 1) as launches:
        for length in (25 * MIB // dtype.itemsize, 25 * MIB // dtype.itemsize - 13):
            reduce = hooked_bucket(length, dtype)
            launches.clear()
            with Costs() as costs:
                reduce()
            assert 2 * levels <= len(costs.collectives) <= 3 * levels
            assert (len(launches), costs.kernels) == (levels, {})


@pytest.mark.parametrize("world_size", [8, 64, 512])
def test_without_triton_the_sum_takes_one_addition_for_each_level(world_size):
    with fake_cluster(world_size, 1), mock.patch.object(fused, "_launched", return_value=False):
        reduce = hooked_bucket(25 * MIB // 2, torch.bfloat16)
        with Costs() as costs:
            reduce()
    assert costs.kernels["add_"] == world_size.bit_length() - 1
    assert costs.kernels.total() <= costs.kernels["add_"] + 5


@pytest.mark.parametrize(("world_size", "node_size"), CLUSTERS)
def test_scratch_is_small_when_a_7b_model_is_one_bucket(world_size, node_size):
    """That is DDP's first step. 16-bit gradients need the most, for their unrounded sums."""
    with fake_cluster(world_size, node_size):
        reduce = hooked_bucket(SEVEN_BILLION, torch.bfloat16)
        with Costs() as costs:
            reduce()
    assert 0 < costs.peak_bytes <= 256 * MIB
    assert costs.live_bytes == 0


@pytest.mark.parametrize(("world_size", "node_size"), CLUSTERS)
def test_the_two_halves_keep_to_the_same_budgets(world_size, node_size):
    levels = 1 if node_size == 1 else 2
    with fake_cluster(world_size, node_size) as launches:
        communicator = Communicator(None, META)
        bucket, large = (torch.empty(size * MIB, dtype=torch.bfloat16, device=META) for size in (16, 256))
        with Costs() as costs:
            communicator.reduce_scatter(bucket)
            communicator.all_gather(bucket)
        assert (len(costs.collectives), len(launches), costs.kernels.total()) == (levels + 1, levels, levels - 1)
        sizes = even_sizes(large.numel(), world_size)
        sizes[:2] = [sizes[0] + sizes[1], 0]
        with Costs() as costs:
            communicator.reduce_scatter(large, sizes)
        assert costs.peak_bytes < 512 * MIB


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["reduce_scatter", "all_reduce"])
@pytest.mark.parametrize(("world_size", "node_size"), [(8, 8), (8, 2), (64, 8)])
def test_the_simulator_counts_the_real_scratch_and_the_real_bytes_between_nodes(world_size, node_size, kind, dtype):
    cluster, narrow = textbook(world_size=world_size, ranks_per_node=node_size), float(dtype.itemsize == 2)
    with fake_cluster(world_size, node_size % world_size or 1):
        for size_bytes in (25 * MIB, 256 * MIB):
            bucket = torch.empty(size_bytes // dtype.itemsize, dtype=dtype, device=META)
            reduce = getattr(Communicator(None, META), kind)
            with Costs() as costs:
                reduce(bucket)
            assert costs.peak_bytes == pytest.approx(nccl_scratch_bytes(cluster, kind, size_bytes, narrow), rel=0.01)
            if node_size < world_size:
                # A chunk's calls go within the node, across the nodes, and for an all-reduce across and within again.
                places = (0, 1, 1, 0) if kind == "all_reduce" else (0, 1)
                across_bytes = sum(compress(costs.received_bytes, cycle(places)))
                plain_bytes = sum(places) * size_bytes / node_size
                assert across_bytes == pytest.approx(widening(cluster, kind, narrow) * plain_bytes)


def test_no_call_connects_every_pair_of_ranks():
    with fake_cluster(512, 8):
        reduce = hooked_bucket(25 * MIB // 4, torch.float32)
        with Costs() as costs, mock.patch.object(torch.Tensor, "tolist", lambda rows: [[0, 0]] * len(rows)):
            reduce()
            locate(dist.group.WORLD, META, "host")
    assert [size for name, size in costs.collectives if "gather" not in name] == [8, 64]

import statistics
import time

import pytest
import torch
import torch.distributed as dist

import ddpsim
from ddpsim.units import MIB
from ddpsim_torch.base.devices import clock_for, current_device
from ddpsim_torch.base.torch_internals import cuda_sleep
from ddpsim_torch.comm import limits
from ddpsim_torch.comm.communicator import Communicator, all_reduce
from ddpsim_torch.comm.nodes import locate
from ddpsim_torch.comm.sums import fused
from ddpsim_torch.comm.sums.eager import sum_levels, sum_tree
from ddpsim_torch.comm.sums.reference import reference_reduction
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.runtime.base import runtime_of
from ddpsim_torch.validation import selftest
from ddpsim_torch.validation.samples import GivenGradients, awkward_values, repeated, same_bytes
from reduction_ranks import FLOAT_TYPES, refusal

GPU_COUNTS = [pytest.param(count, marks=pytest.mark.gpu(count=count)) for count in (1, 2, 4)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_the_gpu_sums_as_the_cpu_does(dtype):
    for size in (1, 2, 3, 5, 8, 64):
        terms = [awkward_values(rank, dtype) for rank in range(size)]
        for add in (sum_tree, sum_levels, fused.sum_rows):
            add(torch.stack(terms).cuda(), out := torch.empty_like(terms[0], device="cuda"), count=size)
            assert same_bytes(out.cpu(), reference_reduction(terms, mean=True)), (size, add.__name__)


def device_s(call, calls=20):
    """The GPU is held back until the host has issued everything, so this is its time alone."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    cuda_sleep(10**8)
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_kernel_runs(dtype, record_property):
    pytest.importorskip("triton")
    rows = torch.randn(8, 25 * MIB // 8 // dtype.itemsize, device="cuda").to(dtype)
    out = torch.empty_like(rows[0])
    record_property("fused_kernel_s", device_s(lambda: fused.sum_rows(rows, out, count=8)))
    assert fused._kernel_works
    assert same_bytes(out.cpu(), reference_reduction(list(rows.cpu()), mean=True))
    record_property("torch_sum_s", device_s(lambda: torch.sum(rows, 0, out=out)))
    record_property("sum_by_levels_s", device_s(lambda: sum_levels(rows, out, count=8)))


def bucket_costs():
    """The host's time to issue one 25 MiB bucket, and the time until it is reduced."""
    size, flat = dist.get_world_size(), torch.ones(25 * MIB // 4, device=current_device())
    communicator, costs = Communicator(None, flat.device), {}
    starts = {
        "deterministic": lambda: communicator.all_reduce(flat, count=size),
        "nccl": lambda: dist.all_reduce(flat, dist.ReduceOp.AVG, async_op=True).get_future(),
    }
    for name, start in starts.items():
        times = []
        for _ in range(12):
            torch.cuda.synchronize()
            start_s, future, issued_s = time.perf_counter(), start(), time.perf_counter()
            future.wait()
            torch.cuda.synchronize()
            times.append((issued_s - start_s, time.perf_counter() - start_s))
        costs[f"{name}_host_s"], costs[f"{name}_total_s"] = map(statistics.median, zip(*times[2:], strict=True))
    return costs, bool(flat.eq(1).all())


@pytest.mark.gpu(count=2)
def test_a_bucket_beside_nccls_own(record_property):
    costs, right = run_on_ranks(bucket_costs, nproc=max(torch.cuda.device_count(), 2), device="cuda")[0]
    assert right
    for name, seconds in costs.items():
        record_property(name, seconds)


def selftests():
    """With short tensors in many chunks, because ranks that share a GPU talk through sockets."""
    limits.WHOLE_CHUNK_BYTES, selftest._LARGEST_BYTES["cuda"] = 4 * MIB, 16 * MIB
    reports = [selftest.selftest()]
    if dist.get_world_size() >= 4:
        locate(dist.group.WORLD, current_device(), f"node {dist.get_rank() // 2}")
        reports.append(selftest.selftest())
    return reports


@pytest.fixture(scope="module")
def digests():
    return set()


@pytest.mark.parametrize("count", GPU_COUNTS)
def test_the_selftest_passes_over_nccl_with_one_digest(count, digests, record_property):
    nproc = count if count < 4 else max(torch.cuda.device_count(), 4)
    for report in run_on_ranks(selftests, nproc=nproc, device="cuda")[0]:
        assert (report.backend, len(report.checks)) == ("nccl", 6)
        assert report.passed, report
        digests.add(report.digest)
    record_property("digest", report.digest)
    assert len(digests) == 1


def train_on_a_lagging_gpu():
    """The GPU runs far behind the host, so a missing wait between streams would read stale gradients."""
    device = current_device()
    periods = [awkward_values(rank, torch.float32) for rank in range(dist.get_world_size())]
    given = [repeated(periods[dist.get_rank()], 2**20).to(device)] * 6
    ddp = ddpsim.wrap(GivenGradients(given), deterministic=True, bucket_cap_mb=4)
    for weight in ddp.parameters():
        weight.register_hook(lambda gradient: cuda_sleep(10**7 * (1 + dist.get_rank())))
    held = []
    for scale in (1, 2, 4, 8):
        ddp.zero_grad()
        with runtime_of(ddp).observed() as observed:
            seen = observed.reductions
            ddp([gradient * scale for gradient in given]).backward()
        expected = repeated(reference_reduction([period * scale for period in periods], mean=True), 2**20)
        held += [same_bytes(weight.grad.cpu(), expected) for weight in ddp.parameters()]
    return all(held) and all(clock_for(device).elapsed_s(bucket.start, bucket.end) > 0 for bucket in seen)


@pytest.mark.parametrize("count", GPU_COUNTS[:2])
def test_streams_order_the_hook(count):
    assert run_on_ranks(train_on_a_lagging_gpu, nproc=count, device="cuda") == [True] * count


@pytest.mark.gpu
def test_gloo_is_refused_for_cuda_tensors():
    messages = run_on_ranks(lambda: refusal(lambda: all_reduce(torch.ones(1, device="cuda"))), nproc=2, device="cpu")
    assert all("nccl for CUDA" in message for message in messages)

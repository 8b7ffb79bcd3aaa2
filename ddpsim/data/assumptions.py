"""What a training step adds to a benchmark on idle GPUs, for clusters where that was not measured.

Each figure stands for a physical cause, and follows the link and the GPU. The traces named here are the ResNet-50
runs published with Holistic Trace Analysis, and a figure with no source is our round one. `benchmarks/published.py`
holds them against step times that others measured.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from ddpsim.data.curve import Curve
from ddpsim.data.model import GpuSpec
from ddpsim.data.overheads import Contention, DdpCosts
from ddpsim.data.topology import Placement, ring_traffic

_USUAL_MEMORY_BYTES_PER_S, _USUAL_MULTIPROCESSORS = 2.039e12, 108
"""An A100's, for a GPU that is not known."""
_COPY_EFFICIENCY = 0.8
"""The share of the memory's nominal bandwidth that a large copy reaches."""
_MEMORY_PASSES = 3
"""For each byte that a collective sends, it reads its own, has the incoming one written, and reads that."""
_MEMORY_BOUND_SHARE = 0.4
"""Of backward. That part loses the memory bandwidth that a collective takes, and the rest loses its SMs."""
_HANDOVER_S = 10e-6
"""What the compute stream loses to each collective, for an event and for kernels that start on fewer SMs."""
_CHANNEL_BYTES_PER_S, _FEWEST_CHANNELS, _MOST_CHANNELS = 12e9, 4, 32
"""NCCL opens channels until they fill the link, and each one holds an SM."""
_PCIE_BYTES_PER_S, _SLOWEST_PCIE_BYTES_PER_S = 24e9, 6e9
"""What 16 lanes of PCIe 4.0 carry, and 8 lanes of 3.0. On a slower link the GPU only waits for the network."""


@dataclass(frozen=True)
class Fitted:
    """The three figures that no data sheet gives. They are fitted to published step times."""

    speed_spread: float = 0.025
    """The standard deviation of the compute time among GPUs of one kind. arXiv 2208.11035 found 8% variation."""
    slowdown: float = 0.6
    """How much longer NCCL's kernels take over their own work while they share the GPU with compute."""
    start_spread_s: float = 150e-6
    """The standard deviation of the time at which a rank's collective finds free SMs."""


FITTED = Fitted()


class Overheads(NamedTuple):
    """Named as the cluster's fields are."""

    contention: Contention
    ddp_costs: DdpCosts
    rank_skew: float


def expected_maximum(count: int) -> float:
    """By how many standard deviations the slowest of `count` is behind their mean, in Blom's approximation."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def gloo_overheads(all_reduce: Curve) -> Overheads:
    """Gloo has two worker threads by default, and is taken to use one core of eight."""
    copy = Curve(latency_s=5e-6, seconds_per_byte=2 / 10e9)  # a read and a write at 10 GB/s
    return Overheads(
        Contention(lanes=2, hidden=Curve(latency_s=all_reduce.floor_s), compute_lost_share=1 / 8),
        DdpCosts(copy_in=copy, copy_back=copy, launch_s=50e-6, python_hook_s=15e-6, fine_s=67e-6, buffer_s=5e-6),
        rank_skew=0.0,
    )


def nccl_overheads(all_reduce: Curve, at: Placement, *, placed: bool, gpu: GpuSpec, fitted: Fitted) -> Overheads:
    """`placed` says whether the nodes of `at` are known."""
    memory_s_per_byte = 1 / (_COPY_EFFICIENCY * (gpu.memory_bytes_per_s or _USUAL_MEMORY_BYTES_PER_S))
    # The latency is fitted to DDP's scaling kernels in the A100 trace.
    copy = Curve(latency_s=1.4e-6, seconds_per_byte=2 * memory_s_per_byte)  # each byte is read and written
    ddp_costs = DdpCosts(
        copy_in=copy,
        copy_back=copy,
        launch_s=40e-6,  # the median of c10d::allreduce_ in the V100 trace
        step_s=100e-6,
        buffer_s=22e-6,  # the A100 trace's, scaled to the V100 trace's faster host
        copy_launch_s=9.5e-6,  # the mean of DDP's two copies in the V100 trace
        python_hook_s=15e-6,
        fine_s=67e-6,  # timed on a CPU
        own_launch_s=110e-6,  # what is left of a budget of 150 us for a bucket
    )
    if at.world_size == 1:
        return Overheads(Contention(), ddp_costs, rank_skew=0.0)

    traffic, slowest = ring_traffic(at.world_size), expected_maximum(at.world_size)
    channels = min(max(traffic / max(all_reduce.slope * _CHANNEL_BYTES_PER_S, 1e-9), _FEWEST_CHANNELS), _MOST_CHANNELS)
    multiprocessors = gpu.multiprocessors or _USUAL_MULTIPROCESSORS
    way_out_bytes_per_s = _PCIE_BYTES_PER_S if placed and at.nodes > 1 else _SLOWEST_PCIE_BYTES_PER_S
    own_work_s_per_byte = min(all_reduce.slope, traffic / way_out_bytes_per_s)
    lost_s_per_byte = _MEMORY_BOUND_SHARE * _MEMORY_PASSES * traffic * memory_s_per_byte
    contention = Contention(
        delay=Curve(latency_s=fitted.start_spread_s * slowest, seconds_per_byte=fitted.slowdown * own_work_s_per_byte),
        compute_lost=Curve(latency_s=_HANDOVER_S, seconds_per_byte=lost_s_per_byte),
        compute_lost_share=(1 - _MEMORY_BOUND_SHARE) * min(channels / multiprocessors, 1),
    )
    return Overheads(contention, ddp_costs, rank_skew=fitted.speed_spread * slowest)

"""What each part of a step costs for one workload on one cluster: all that a strategy needs to know of either."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ddpsim.costs.own_collectives import widening
from ddpsim.data.cluster import Cluster, assumed_for, collective_times, placement_of
from ddpsim.data.curve import Curve, Floats
from ddpsim.data.gpus import gpu_spec_of
from ddpsim.data.overheads import CollectiveKind, Contention, DdpCosts, Reduction
from ddpsim.data.scaling import in_step
from ddpsim.data.topology import ring_traffic
from ddpsim.data.workload import Workload

_INSTANT_S = 1e-18
"""Stands in for zero, so that every collective has a rate."""

# Relative errors that four cases in five stay within; docs/accuracy.md shows how often the ranges hold.
_ASSUMED_OVERHEADS_ERROR, _MEASURED_OVERHEADS_ERROR = 0.055, 0.025
"""Of the step."""
_ASSUMED_INTERFERENCE_ERROR = 0.1
"""Of the collectives' time."""
_DESCRIBED_SHARES = (0.1, 0.6)
"""Of the cluster's uncertainty, below and above. Nominal links are a best case, but nearly right for large buckets."""


class Group(NamedTuple):
    """`size` ranks that are `stride` apart. All such groups communicate at the same time.

    HSDP shards over `Group(shard_size)`, and averages over `Group(world_size // shard_size, stride=shard_size)`.
    """

    size: int
    stride: int = 1


class Durations(NamedTuple):
    """What the contention function needs to know of collectives, with one entry for each."""

    idle_s: Floats
    """Alone."""
    busy_s: Floats
    """Beside compute that keeps the device busy."""
    link_s: Floats
    """The part of `idle_s` that no other collective can overlap."""
    lost_s: Floats
    """Taken away from that compute."""


@dataclass(frozen=True)
class CollectiveCost:
    """One kind of collective, over the size of the whole tensor."""

    times: Curve
    contention: Contention
    launch_s: float
    """The host's time to start one."""
    assumed: bool
    """Whether `times` is derived from another collective's."""

    def durations(self, sizes_bytes: ArrayLike) -> Durations:
        sizes, contention = np.asarray(sizes_bytes, dtype=np.float64), self.contention
        link_s = idle_s = np.maximum(self.times.over(sizes), _INSTANT_S)
        if contention.lanes > 1:  # full lanes can at best hide each other
            link_s = np.maximum(idle_s - contention.hidden.over(sizes), idle_s / contention.lanes)
        return Durations(idle_s, idle_s + contention.delay.over(sizes), link_s, contention.compute_lost.over(sizes))


class CostModel:
    """Measured where the workload or the cluster has a measurement, and else derived or assumed."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        cluster = assumed_for(cluster, workload.gpu or gpu_spec_of(workload.device) or gpu_spec_of(cluster.device))
        self.workload, self.cluster = workload, cluster
        self.ddp = _ddp_costs(workload, cluster)
        busy_share = 1.0 if workload.busy_share is None else workload.busy_share
        self.slowest_rank = 1 + cluster.rank_skew * busy_share
        """The factor on forward and backward. Every collective waits for the slowest rank, so that one is simulated."""

    def collective(
        self, kind: CollectiveKind, *, own: bool = False, group: Group | None = None, narrow_share: float = 0.0
    ) -> CollectiveCost:
        """The backend's collective, or ddpsim's `own`, among all ranks or in each `group`.

        `narrow_share` of the bytes are 16-bit numbers, whose partial sums ddpsim's own reductions send as float32.
        """
        cluster = self.cluster
        if group is not None and group.size < cluster.world_size:
            return self._in_group(kind, own, group)
        source, times = (cluster.deterministic if own else None) or cluster, collective_times(cluster, kind, own=own)
        contention = source.contention_of(kind) or _contention_like(source, times)
        if narrow_share and (wider := widening(cluster, kind, narrow_share)) > 1:
            times = times.scaled(bandwidth=1 / wider)
            contention = contention.with_curves(lambda curve: curve.scaled(bandwidth=1 / wider))
        return CollectiveCost(
            times,
            contention,
            self.ddp.launch_s + own * self.ddp.own_launch_s,
            assumed=source.times_of(kind) is None,
        )

    def step_range_s(self, step_s: float, communication_s: float, exposed_s: float) -> tuple[float, float]:
        """The times that the real step should lie between, four times in five. The arguments are the timeline's.

        Three independent errors add up: of the compute, of the collectives, and of the overheads.
        """
        workload, cluster = self.workload, self.cluster
        is_calibrated = cluster.backend is not None and bool(cluster.ddp_costs.copy_in)
        overheads = _ASSUMED_OVERHEADS_ERROR if cluster.assumed else _MEASURED_OVERHEADS_ERROR * is_calibrated
        compute_error_s = math.hypot(workload.uncertainty, workload.spread) * min(workload.compute_s, step_s)
        interference = _ASSUMED_INTERFERENCE_ERROR * ("contention" in cluster.assumed)
        hidden_s = max(communication_s - exposed_s, 0.0)

        def error_s(uncertainty: float, *, faster: bool) -> float:
            change = math.hypot(uncertainty, cluster.spread / 2, interference)
            # Hidden communication counts for the compute that it takes, or in full once it outlasts backward.
            overflow_s = min(max(hidden_s * (1 + change) - workload.backward_s, 0.0), hidden_s * change)
            longer_s = exposed_s * change + max(overflow_s, hidden_s * change * cluster.contention.compute_lost_share)
            link_error_s = min(longer_s / (1 + change), max(step_s - workload.compute_s, 0.0)) if faster else longer_s
            return math.hypot(compute_error_s, link_error_s, overheads * step_s)

        below, above = _DESCRIBED_SHARES if cluster.topology else (1.0, 1.0)
        low_s = step_s - error_s(cluster.uncertainty * below, faster=True)
        return max(low_s, 0.0), step_s + error_s(cluster.uncertainty * above, faster=False)

    def _in_group(self, kind: CollectiveKind, own: bool, group: Group) -> CollectiveCost:
        """Groups whose members share nodes share those nodes' links, as if they were one group with all their bytes."""
        node_size = placement_of(self.cluster, self.cluster.world_size).node_size
        sharing = min(group.stride, node_size) if group.size > 1 and group.size * group.stride > node_size else 1
        ranks = min(group.size * sharing, self.cluster.world_size)
        cost = CostModel(self.workload, self.cluster.resized(ranks)).collective(kind, own=own)
        if sharing == 1:
            return cost
        bandwidth = ring_traffic(ranks) / (ring_traffic(group.size) * sharing)
        return replace(cost, times=cost.times.scaled(bandwidth=bandwidth), assumed=True)


def _ddp_costs(workload: Workload, cluster: Cluster) -> DdpCosts:
    """A trace shows what stock DDP did for this very model, and nothing of what ddpsim would add."""
    general, traced = cluster.ddp_costs, workload.ddp_costs
    if traced is None:
        return replace(general, buffers_s=general.buffers_s or general.buffer_s * workload.buffer_count)
    unseen = ("copy_launch_s", "python_hook_s", "fine_s", "own_launch_s", "units")
    return replace(traced, **{name: getattr(traced, name) or getattr(general, name) for name in unseen})


def _contention_like(measured: Reduction, times: Curve) -> Contention:
    """For a collective that takes these times, each cost is the share of them that it is of the all-reduce's."""
    return measured.contention.with_curves(lambda curve: in_step(curve, measured.all_reduce, times))

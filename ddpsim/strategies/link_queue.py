"""The alpha-beta model of overlap: gradients become ready at fixed times, and buckets of them queue for one link.

It leaves out how collectives and compute slow each other, but its best buckets can be found exactly. So it is the
answer on a cluster that gives only a cost law, and elsewhere the place where the search starts. It also gives the
lower bound, and MG-WFBP's buckets.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ddpsim.costs.cost_model import CollectiveCost
from ddpsim.data.buckets import Cuts
from ddpsim.data.curve import Floats

_AT_ONCE = 400
"""Up to this many boundaries, the costs of all possible buckets are worked out in one go."""


class LinkQueue:
    """`sizes_bytes`, `ready_s` and `back_s` have an entry for each gradient, in launch order.

    `end_s` is when compute ends, `wire_share` the bytes sent for each byte, and `back_s` the time to copy each back.
    """

    def __init__(
        self,
        cost: CollectiveCost,
        sizes_bytes: Floats,
        ready_s: Floats,
        end_s: float,
        wire_share: float,
        busy_share: float,
        back_s: Floats | None = None,
    ) -> None:
        self.cost, self.end_s, self.wire_share, self.busy_share = cost, end_s, wire_share, busy_share
        self.count = len(sizes_bytes)
        self.offsets = np.concatenate([[0.0], np.cumsum(sizes_bytes)])
        self.ready_s = np.concatenate([[0.0], np.maximum.accumulate(ready_s)])
        """Entry j says when the first j gradients are all ready."""
        self.back_s = np.zeros(self.count + 1)
        """Entry i says how long it takes to copy back everything from gradient i on."""
        if back_s is not None:
            self.back_s[:-1] = np.cumsum(back_s[::-1])[::-1]

    def seconds_for(self, slowdown: float = 1.0) -> Callable[[Floats], Floats]:
        """What a bucket adds to the queue: its share of the link, or of the lanes where they are the limit."""
        times, contention, share = self.cost.times, self.cost.contention, self.wire_share * slowdown
        if contention.lanes == 1 and not contention.delay:
            return times.over if share == 1 else lambda sizes: times.over(sizes * share)
        curves = (times, contention.hidden, contention.delay)
        knots = np.unique([0, 2**40, *(size for each in curves for size, _ in each.points)]).astype(np.float64)
        idle_s, busy_s, link_s, _ = self.cost.durations(knots)
        costs_s = np.maximum(link_s, (idle_s + self.busy_share * (busy_s - idle_s)) / contention.lanes)
        return lambda sizes: np.interp(sizes * share, knots, costs_s)

    @property
    def stretch(self) -> float:
        """Roughly how much longer compute takes beside the collectives."""
        if not self.end_s:
            return 1.0
        contention, total_bytes = self.cost.contention, float(self.offsets[-1]) * self.wire_share
        link_s = self.cost.times.at(total_bytes)
        lost_s = contention.compute_lost.at(total_bytes) + contention.compute_lost_share * link_s
        return 1 + self.busy_share * lost_s / max(link_s, self.end_s)

    def boundaries(self, limit: int) -> NDArray[np.intp]:
        """At most about `limit` of them: even in bytes and in time, and ever closer toward both ends."""
        if self.count <= limit:
            return np.arange(self.count + 1)
        even = np.linspace(0, 1, limit // 3)
        near = np.geomspace(1, self.count // 4, limit // 6).astype(np.intp)
        by_bytes = np.searchsorted(self.offsets, even * self.offsets[-1])
        by_time = np.searchsorted(self.ready_s, even * self.ready_s[-1])
        chosen = np.concatenate([[0, self.count], near, self.count - near, by_bytes, by_time])
        return np.unique(chosen.clip(0, self.count))

    def mg_wfbp_cuts(self) -> Cuts:
        """Merges a gradient into the next when waiting for that one costs less than one latency."""
        curve, ready_s, offsets = self.cost.times, self.ready_s.tolist(), self.offsets.tolist()
        cuts, link_free_s, latency_s = [0], 0.0, curve.floor_s
        alone_s = curve.over(np.diff(self.offsets) * self.wire_share).tolist()
        for j in range(1, self.count):
            start_s = max(link_free_s, ready_s[j])
            if ready_s[j + 1] - start_s >= latency_s:
                merged_bytes = (offsets[j] - offsets[cuts[-1]]) * self.wire_share
                link_free_s = start_s + (alone_s[j - 1] if cuts[-1] == j - 1 else curve.at(merged_bytes))
                cuts.append(j)
        return (*cuts, self.count)


class Partition:
    """Solves `finish[j] = min over i of max(finish[i], ready[j]) + cost(bytes[i:j])`, exact for any cost curve.

    Only the boundaries in `allowed` are considered; it holds the first and the last. `slowdown` multiplies the bytes,
    and `stretch` the ready times.
    """

    def __init__(
        self, queue: LinkQueue, allowed: NDArray[np.intp], *, slowdown: float = 1.0, stretch: float = 1.0
    ) -> None:
        self._seconds, self._allowed = queue.seconds_for(slowdown), allowed
        self._offsets, self._back_s = queue.offsets[allowed], queue.back_s[allowed]
        self._ready_s = queue.ready_s[allowed] * stretch
        self._costs_s = self._seconds(self._offsets[:, None] - self._offsets) if len(allowed) <= _AT_ONCE else None
        self._finish_s = np.zeros(len(allowed))
        for j in range(1, len(allowed)):
            finishes_s = self._options(j)[0]
            self._finish_s[j] = finishes_s[finishes_s.argmin()]  # several times as fast as min() on few values
        self.finish_s = float(self._finish_s[-1])

    def cuts(self, *, slack_s: float = 0.0, copy_back: bool = False) -> Cuts:
        """Few buckets that end within `slack_s` of the earliest finish, their copies back included if asked.

        Working back from the end, each bucket takes as many gradients as its deadline allows.
        """
        end_s = self.finish_s * (1 + 1e-14) + slack_s
        latest_s = end_s - self._back_s * copy_back
        j, deadline_s, cuts = len(self._allowed) - 1, end_s, []
        while j:
            cuts.append(j)
            finishes_s, costs_s = self._options(j)
            deadlines_s = np.minimum(deadline_s, latest_s[:j])
            j = int(np.maximum(finishes_s - deadlines_s, 0.0).argmin())
            deadline_s = max(deadlines_s[j] - costs_s[j], self._finish_s[j])
        return tuple(self._allowed[[0, *reversed(cuts)]].tolist())

    def _options(self, j: int) -> tuple[Floats, Floats]:
        known_s = self._costs_s
        costs_s = self._seconds(self._offsets[j] - self._offsets[:j]) if known_s is None else known_s[j, :j]
        return np.maximum(self._finish_s[:j], self._ready_s[j]) + costs_s, costs_s


def earliest_finish_s(cost: CollectiveCost, ready_s: Floats, sent_bytes: Floats) -> float:
    """Whatever the buckets, the link must still carry each gradient and all later ones once that one is ready."""
    order = np.argsort(ready_s, kind="stable")
    left_bytes = np.cumsum(sent_bytes[order][::-1])[::-1]
    return float((ready_s[order] + _least_link_seconds(cost, left_bytes)).max())


def _least_link_seconds(cost: CollectiveCost, sizes_bytes: Floats) -> Floats:
    """However these bytes are split, they take at least as long as any rising line under the cost curve."""
    contention, total_bytes = cost.contention, max(sizes_bytes.max(), 1.0)
    curves = (cost.times, contention.hidden)
    knots = np.unique([0.0, total_bytes, *(min(size, total_bytes) for c in curves for size, _ in c.points)])
    idle_s = cost.times.over(knots)
    least_s = np.zeros_like(sizes_bytes)
    # The link's cost is the larger of two curves that are straight between the knots; bound each on its own.
    for cost_s in (idle_s / contention.lanes, idle_s - contention.hidden.over(knots) * (contention.lanes > 1)):
        steepest = max(float((cost_s[1:] / knots[1:]).min()), 0.0)
        chord = np.clip((cost_s[-1] - cost_s[0]) / total_bytes, 0.0, steepest)
        for slope in (*np.linspace(0, steepest, 9), chord):
            latency_s = float((cost_s - slope * knots).min())
            if latency_s > -1e-15:
                least_s = np.maximum(least_s, latency_s + slope * sizes_bytes)
    return least_s

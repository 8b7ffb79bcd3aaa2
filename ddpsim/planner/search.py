"""The search for bucket caps: the best single one, and the best list.

Caps are always scored by the layout that will really be built from them. Effort is counted in simulated buckets, not
in seconds, so the same input always gives the same plan.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ddpsim.data.buckets import BucketOrder, Caps, Cuts, Layout, fill
from ddpsim.strategies.buckets import BucketStrategy
from ddpsim.strategies.link_queue import Partition
from ddpsim.units import MIB

TIE = 1e-12
"""Step times closer than this share differ by rounding alone."""
_OVERHEAD_BUCKETS = 12
"""Scoring any layout costs about as much as this many more buckets."""
_EVERY_LIST_GRADIENTS = 10
_EVERY_CAP_GRADIENTS = 64
_EVERY_OCTAVE_GRADIENTS = 500
_HOPELESS_OCTAVES = 3
_COMMON_CAPS_MB = (5, 10, 25, 50, 100, 200)
_PATIENCE = 40
"""Layouts to try without a gain that is worth having."""
_SEED_BOUNDARIES = 240
_SLACKS = (0.03, 0.01, 0.003, 0.001, 0.0)
"""Shares of the earliest finish to give up for fewer buckets, which cost compute less."""


class Scorer:
    """Gives the step time for any caps, and remembers every layout that it has scored.

    `precision` is a gain, as a share of the step, that is not worth much more searching.
    """

    def __init__(self, strategy: BucketStrategy[Any], precision: float = 0.0) -> None:
        self.strategy, self.order, self.precision = strategy, strategy.order, precision
        self.effort = 0
        self.scored: dict[Layout, tuple[float, Caps]] = {}

    def __call__(self, caps: Caps) -> float:
        layout = self.order.layout(caps)
        if (known := self.scored.get(layout)) is None:
            self.effort += len(layout) + _OVERHEAD_BUCKETS
            known = self.scored[layout] = (self.strategy.step_s(layout), caps)
        return known[0]

    def bucket_count(self, caps: Caps) -> int:
        return len(self.order.layout(caps))

    def best_of(self, candidates: Sequence[Caps]) -> Caps:
        """The fastest; among equals the one with fewest buckets, then the first."""
        times_s = [self(caps) for caps in candidates]
        limit_s = min(times_s) * (1 + TIE)
        tied = [caps for caps, step_s in zip(candidates, times_s, strict=True) if step_s <= limit_s]
        return min(tied, key=self.bucket_count)


def best_cap_list(score: Scorer, known: Sequence[Caps], effort: int) -> Caps:
    """Exact in the alpha-beta model and on tiny models. Otherwise refined from the alpha-beta answer.

    Never slower than any of the `known` caps.
    """
    if score.strategy.is_alpha_beta:
        [queue] = score.strategy.link_queues()
        exact = Partition(queue, np.arange(queue.count + 1))
        # Backward may go on after its last gradient, and finishing before it does gains nothing.
        return score.best_of([*known, score.order.caps(exact.cuts(slack_s=max(queue.end_s - exact.finish_s, 0.0)))])
    if score.order.count <= _EVERY_LIST_GRADIENTS:
        return score.best_of([*known, *_every_cap_list(score.order)])

    limit = score.effort + effort
    start = score.best_of([*known, *seeds(score, effort // 2)])
    return score.best_of([*known, start, _refined(score, start, limit)])


def seeds(score: Scorer, effort: int, *, slowdown: float = 1.0) -> list[Caps]:
    """Alpha-beta optima for a link this many times slower, from few buckets to many.

    Where the same buckets pass through several queues, there are each one's best cuts, and all of those together.
    """
    limit, found = score.effort + effort, []
    partitions = [
        Partition(queue, queue.boundaries(_SEED_BOUNDARIES), slowdown=slowdown, stretch=queue.stretch)
        for queue in score.strategy.link_queues()
    ]
    for slack in _SLACKS:
        options = [partition.cuts(slack_s=slack * partition.finish_s, copy_back=True) for partition in partitions]
        for cuts in dict.fromkeys([*options, tuple(sorted(set().union(*options)))]):
            found.append(score.order.caps(cuts))
            score(found[-1])
        if score.effort > limit:
            break
    return found


def _refined(score: Scorer, start: Caps, limit: int) -> Caps:
    """Moves, drops and adds one boundary at a time, the last buckets first, while that helps."""
    best, best_s, cuts = start, score(start), score.order.cuts(start)
    improved, marked_s, tries = True, best_s, 0
    while improved:
        improved = False
        for k in _ends_first(len(cuts) - 1):
            for changed in _changes(cuts, k) if k < len(cuts) else ():
                if best_s < marked_s * (1 - score.precision):
                    marked_s, tries = best_s, 0
                if score.effort > limit or (score.precision and (tries := tries + 1) > _PATIENCE):
                    return best
                caps = score.order.caps(changed)
                if (step_s := score(caps)) < best_s * (1 - TIE if len(changed) >= len(cuts) else 1 + TIE):
                    best, best_s, cuts, improved = caps, step_s, changed, True
                    break
    return best


def _ends_first(bucket_count: int) -> list[int]:
    """The last buckets decide the exposed tail, and the first ones when the link starts."""
    return sorted(range(1, bucket_count + 1), key=lambda k: min(bucket_count - k, 2 * k - 1))


def _changes(cuts: Cuts, k: int) -> Iterator[Cuts]:
    """Changes to the bucket that ends at `cuts[k]`."""
    start, stop = cuts[k - 1], cuts[k]
    before, after = cuts[:k], cuts[k + 1 :]
    if after:
        yield before + after
        for stride in (1, 2, 4, 16, 64):
            for moved in (stop + stride, stop - stride):
                if start < moved < after[0]:
                    yield (*before, moved, *after)
    for added in dict.fromkeys(((start + stop) // 2, stop - 1, stop - (stop - start) // 4, start + 1)):
        if start < added < stop:
            yield (*before, added, stop, *after)


def _every_cap_list(order: BucketOrder) -> Iterator[Caps]:
    counters = order.counters

    def extend(caps: Caps, starts: list[int]) -> Iterator[Caps]:
        left = [[end - offsets[at] for end in offsets[at + 1 :]] for offsets, at in zip(counters, starts, strict=True)]
        sizes = sorted({size for each in left for size in each})
        if not sizes:
            yield caps
            return
        # A cap that nothing reaches leaves the buckets unfilled, which changes their order among several dtypes.
        for cap in sizes + [sizes[-1] + 1] * (len(counters) > 1):
            taken = [min(sum(size < cap for size in each) + 1, len(each)) for each in left]
            yield from extend((*caps, cap), [at + count for at, count in zip(starts, taken, strict=True)])

    return extend((), [0] * len(counters))


def best_cap_bytes(score: Scorer, effort: int) -> int:
    """Tries every distinct cap on a small model, and an ever finer grid on a large one."""
    order, least = score.order, score.strategy.least_cap_bytes
    total_bytes = max(order.shared_offsets[-1] + 1, least)
    if order.count <= _EVERY_CAP_GRADIENTS:
        return score.best_of([(cap,) for cap in _distinct_caps(order, least)])[0]

    limit = score.effort + effort
    times_s = {cap: score((cap,)) for cap in (total_bytes, least, *(int(mb * MIB) for mb in _COMMON_CAPS_MB))}
    cap, hopeless = total_bytes, 0
    while cap // 2 >= least and hopeless < _HOPELESS_OCTAVES:
        larger_s, cap = times_s[cap], cap // 2
        times_s[cap] = score((cap,))
        hopeless = hopeless + 1 if times_s[cap] > larger_s else 0
    # A measured curve can make far smaller caps good again. They have many buckets, so only small models try them all.
    while (cap := cap // 2) >= least and order.count <= _EVERY_OCTAVE_GRADIENTS:
        before = score.effort
        times_s[cap] = score((cap,))
        limit += score.effort - before
    # The time is a sawtooth in the cap, set by what the last bucket is left with. Try the caps that leave it few
    # gradients, then look between the best few.
    for power in range(order.count.bit_length() - 1):
        for full_buckets in (1, 2, 3):
            if (cap := order.shared_offsets[-1 - 2**power] // full_buckets) >= least:
                times_s[cap] = score((cap,))
    bests_s: list[float] = []
    for ratio in 2 ** (0.5 ** np.arange(1, 10)):
        bests_s.append(min(times_s.values()))
        if len(bests_s) > 2 and bests_s[-1] > bests_s[-3] * (1 - score.precision):
            break
        for cap in sorted(times_s, key=lambda cap: (times_s[cap], -cap))[:6]:
            for neighbour in (int(cap * ratio), int(cap / ratio)):
                if score.effort < limit and least <= neighbour < total_bytes:
                    times_s[neighbour] = score((neighbour,))
    return score.best_of([(cap,) for cap in times_s])[0]


def _distinct_caps(order: BucketOrder, least: int) -> list[int]:
    """One cap for each layout: the next begins where the smallest bucket that it fills no longer reaches the cap."""
    caps = [least]
    while True:
        full_sizes = []
        for offsets in order.counters:
            stops, last_is_full = fill(offsets, (*order.forced_caps, caps[-1]))
            full = stops if last_is_full else stops[:-1]
            sizes = [offsets[stop] - offsets[start] for start, stop in zip([0, *full], full, strict=False)]
            full_sizes += sizes[len(order.forced_caps) :]
        if not full_sizes:
            return caps
        caps.append(min(full_sizes) + 1)


def cap_kwargs_of(score: Scorer, caps: Caps) -> dict[str, Any]:
    """The keyword that gives exactly these buckets: for one cap, the shortest number that does."""
    if len(caps) > 1:  # dividing by a power of two is exact, so the very same bytes come back
        return {"bucket_cap_mb_list": [cap / MIB for cap in caps]}
    layout, exact_mb = score.order.layout(caps), max(caps[0], 1) / MIB
    for digits in range(1, 8):
        places = digits - 1 - math.floor(math.log10(exact_mb))
        for rounding in (math.ceil, math.floor):
            cap_mb = round(rounding(exact_mb * 10**places) / 10**places, places)
            if (cap := int(cap_mb * MIB)) >= score.strategy.least_cap_bytes and score.order.layout((cap,)) == layout:
                return {"bucket_cap_mb": int(cap_mb) if cap_mb == int(cap_mb) else float(cap_mb)}
    return {"bucket_cap_mb": exact_mb}

"""Choosing among layouts that the prediction cannot tell apart.

The fastest layout in simulation is often an extreme one that wins by a hair, thanks to some figure that was only
assumed. So a gain that is smaller than the prediction can resolve is not taken. Among the layouts that nearly tie with
the best, the plan is the one nearest to the default that also holds up when the inputs are off.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np

from ddpsim.data.buckets import Caps, Layout
from ddpsim.data.cluster import Cluster
from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.settings import DEFAULT_CAPS_BYTES
from ddpsim.data.timeline import Interval
from ddpsim.planner.search import TIE, Scorer
from ddpsim.simulator.fast_engine import step_seconds
from ddpsim.simulator.schedule import Collective
from ddpsim.strategies.base import Strategy
from ddpsim.strategies.buckets import BucketStrategy

ERROR = 0.2
"""How far off each input is taken to be in a stressed case."""
LEAST_RESOLUTION, MOST_RESOLUTION = 0.01, 0.03
_RANGE_SHARE = 0.25
"""Most of a prediction's error is the same for every layout. This share of it is taken to differ between two."""
_FINALISTS = 4
_MANY_BUCKETS = 500
_LEAN_SHARES = (1 / 2, 1 / 3, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
"""Of all the gradients: the caps to try where a layout's buckets take too much memory."""
_LARGE_SHARE, _WORTH_SAVING = 1 / 3, 0.1

_AnyStrategy = TypeVar("_AnyStrategy", bound=Strategy[Any, Any])


def stressed(strategy: _AnyStrategy) -> dict[str, _AnyStrategy]:
    """The strategy with less bandwidth, with more latency, and with slower compute."""
    return {
        "bandwidth": strategy.varied(cluster=strategy.cluster.scaled(bandwidth=1 - ERROR)),
        "latency": strategy.varied(cluster=strategy.cluster.scaled(latency=1 + ERROR)),
        "compute": strategy.varied(compute_scale=1 + ERROR),
    }


def no_shorter(stressed_s: Mapping[str, float], step_s: float) -> dict[str, float]:
    """A slower link is assumed to occupy fewer of a GPU's multiprocessors. That is no gain to count on."""
    return {name: max(seconds, step_s) for name, seconds in stressed_s.items()}


class Stress:
    """The step time for any caps in each of the `stressed` cases."""

    def __init__(self, strategy: BucketStrategy[Any]) -> None:
        self._strategy = strategy

    def __call__(self, caps: Caps) -> dict[str, float]:
        return {name: score(caps) for name, score in self._scorers.items()}

    def when_read(self, caps: Caps, step_s: float) -> Mapping[str, float]:
        """A bucket for each of thousands of gradients takes longer to stress than all the search, and few look."""

        def times_s() -> dict[str, float]:
            return no_shorter(self(caps), step_s)

        return _Deferred(times_s) if len(self._strategy.order.layout(caps)) > _MANY_BUCKETS else times_s()

    @cached_property
    def _scorers(self) -> dict[str, Scorer]:
        return {name: Scorer(each) for name, each in stressed(self._strategy).items()}


class _Deferred(Mapping[str, float]):
    """Times that are worked out when they are first read. A copy or a pickle of it is a plain dict."""

    def __init__(self, work_out: Callable[[], dict[str, float]]) -> None:
        self._times_s = cache(work_out)

    def __getitem__(self, name: str) -> float:
        return self._times_s()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._times_s())

    def __len__(self) -> int:
        return len(self._times_s())

    def __repr__(self) -> str:
        return repr(self._times_s())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._times_s(),)


def resolution_of(strategy: Strategy[Any, Any], default_layout: Any) -> float:
    """The smallest gain that can be trusted, as a share of the step. Zero for a cluster that is given as exact."""
    if is_exact(strategy.cluster):
        return 0.0
    schedule = strategy.schedule(default_layout)
    step_s = step_seconds(schedule)
    communication_s = sum(task.idle_s for task in schedule.tasks if isinstance(task, Collective))
    exposed_s = min(max(step_s - strategy.workload.compute_s, 0.0), communication_s)
    return resolution_within(strategy.cost_model.step_range_s(step_s, communication_s, exposed_s), step_s)


def is_exact(cluster: Cluster) -> bool:
    return not (cluster.assumed or cluster.spread or cluster.uncertainty)


def resolution_within(step_range_s: Interval, step_s: float) -> float:
    low_s, high_s = step_range_s
    half_width = (high_s - low_s) / (2 * step_s) if step_s else 0.0
    return min(max(_RANGE_SHARE * half_width, LEAST_RESOLUTION), MOST_RESOLUTION)


def choose(score: Scorer, stress: Stress, best: Caps, simple: Sequence[Caps], resolution: float) -> Caps:
    """`simple` are the caps to prefer, starting with what the user runs now. All that were scored can be built."""
    best_s, current_s = score(best), score(simple[0])
    if best_s >= current_s * (1 - resolution - TIE):
        return simple[0]
    # A near tie gives up little of the gain, and leaves one that can be resolved.
    margin = min(resolution / 2, (1 - best_s / current_s) / 4)
    limit_s = min(best_s * (1 + margin), current_s * (1 - resolution)) * (1 + TIE)
    preferred = [caps for caps in simple if score(caps) <= limit_s]
    if not resolution:
        return preferred[0] if preferred else best

    least = score.strategy.least_cap_bytes
    close = {
        layout: caps for layout, (step_s, caps) in score.scored.items() if step_s <= limit_s and max(caps) >= least
    }
    # Layouts with the same number of buckets mostly differ by one boundary, so only the fastest of them stands.
    by_speed = sorted(close, key=lambda layout: score.scored[layout][0], reverse=True)
    distinct = {(len(layout), len(close[layout]) == 1): layout for layout in by_speed}.values()
    nearest = sorted(distinct, key=lambda layout: (len(close[layout]) > 1, _distance(score, layout)))
    default = [caps for caps in preferred if caps == DEFAULT_CAPS_BYTES]
    finalists = [*default, *(close[layout] for layout in nearest[:_FINALISTS]), best]
    totals_s = {caps: score(caps) + sum(stress(caps).values()) for caps in finalists}
    good_enough_s = min(totals_s.values()) * (1 + margin + TIE)
    return next(caps for caps, total_s in totals_s.items() if total_s <= good_enough_s)


def leaner(score: Scorer, chosen: Caps, resolution: float) -> Caps:
    """A smaller cap instead of `chosen`, if that saves much memory at no cost that can be resolved, or makes it fit.

    For a strategy that holds a bucket's gradients only while it is sent, so that large buckets undo its saving.
    """
    strategy, order = score.strategy, score.order
    chosen_bytes, limit = strategy.peak_memory_bytes(order.layout(chosen)), MemoryLimit.of(strategy.workload)
    if chosen_bytes is None:
        return chosen
    sizes = order.edges(order.layout(chosen)).sums(strategy.running_bytes)
    too_large = limit is not None and chosen_bytes > limit.usable_bytes
    if not too_large and sizes.max() <= _LARGE_SHARE * sizes.sum():
        return chosen
    smaller = [(max(round(share * sizes.sum()), strategy.least_cap_bytes),) for share in _LEAN_SHARES]
    tied = [caps for caps in smaller if score(caps) <= score(chosen) * (1 + resolution + TIE)]
    peaks = {caps: strategy.peak_memory_bytes(order.layout(caps)) or 0 for caps in (smaller if too_large else tied)}
    if too_large and limit and (fitting := [caps for caps in smaller if peaks[caps] <= limit.usable_bytes]):
        return min(fitting, key=score)
    saving = [caps for caps in tied if peaks[caps] <= (1 - _WORTH_SAVING) * chosen_bytes]
    return min(saving, key=peaks.__getitem__, default=chosen)


def _distance(score: Scorer, layout: Layout) -> float:
    """By how many octaves the bucket that an average byte travels in differs from the default's."""
    sizes = score.order.edges(layout).sums(score.strategy.running_bytes).clip(1)
    usual_bytes = min(DEFAULT_CAPS_BYTES[-1], sizes.sum())
    return float(np.average(np.abs(np.log2(sizes / usual_bytes)), weights=sizes))

"""Times several settings against each other on real ranks, and records one step of each.

A shared machine's speed drifts, so settings are never timed one after the other. Each round gives every setting one
block of consecutive steps, in rotating order, and settings are compared within a round.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ddpsim.data.plan import PLAN
from ddpsim.data.settings import Settings
from ddpsim.data.timeline import Bucket, Interval, Span, Timeline
from ddpsim.data.validation import DEFAULT_ROUNDS, Speedup
from ddpsim_torch.base.groups import from_rank, mean_over_ranks
from ddpsim_torch.base.progress import report_progress
from ddpsim_torch.measure.calibration.sweep import lanes_on
from ddpsim_torch.runtime.base import AnyRuntime, LayoutVerdict, ObservedBucket, ObservedStep
from ddpsim_torch.validation.trainer import Stamps, Trainer

STEPS_IN_BLOCK = {"cpu": 3, "cuda": 10}
MAX_ROUNDS = 4 * DEFAULT_ROUNDS
MIN_BUDGET_S = 15.0
"""Further rounds may take as long as the first six did, or this long if those were quicker."""
_LARGE = 1.1
"""A ratio of step times that noise seldom gives in every round."""
_SETTLED = 0.01
"""An interval this close to 1 shows a tie, and more rounds would only show it again."""


@dataclass
class Timing:
    steps_s: dict[str, list[list[float]]]
    """For each setting, the steps of its block in each round, averaged over the ranks."""
    plain_s: list[float] = field(default_factory=list)
    """A step with no communication in each round: what a profile would have seen at that time."""

    @property
    def rounds(self) -> int:
        return len(self.steps_s[PLAN])

    def rounds_s(self, name: str) -> list[float]:
        return [statistics.median(block) for block in self.steps_s[name]]

    def speedup(self, name: str, *, over: str) -> Speedup:
        ratios = [theirs / ours for theirs, ours in zip(self.rounds_s(over), self.rounds_s(name), strict=True)]
        return Speedup(*median_with_interval(ratios))

    @property
    def noise(self) -> float:
        """Four steps in five lie within this share of their setting's median."""
        deviations = []
        for name, blocks in self.steps_s.items():
            median_s = statistics.median(self.rounds_s(name))
            deviations += [abs(step_s / median_s - 1) for block in blocks for step_s in block]
        return statistics.quantiles(deviations, n=5, method="inclusive")[-1]


def time_settings(
    trainer: Trainer, contenders: dict[str, Settings], *, rounds: int | None, rival: str | None, stage: str
) -> Timing:
    """Takes the rounds, and more if they do not settle how the plan compares with its `rival`."""
    names, timing, started_s = list(contenders), Timing({name: [] for name in contenders}), time.monotonic()
    wanted, deadline_s = rounds or DEFAULT_ROUNDS, math.inf
    while timing.rounds < wanted:
        done = timing.rounds
        if trainer.runs_own_model and not trainer.compiled:
            timing.plain_s += mean_over_ranks([trainer.plain_step_s()], trainer.device, None)
        for turn in range(len(names)):
            report_progress(stage, done * len(names) + turn, wanted * len(names))
            name = names[(done + turn) % len(names)]
            with trainer.running(contenders[name]) as runtime:
                own_s = trainer.timed_steps(runtime, STEPS_IN_BLOCK[trainer.device.type])
            timing.steps_s[name].append(mean_over_ranks(own_s, trainer.device, None))
        now_s = time.monotonic()
        if timing.rounds == DEFAULT_ROUNDS:
            deadline_s = now_s + max(now_s - started_s, MIN_BUDGET_S)
        if timing.rounds == wanted and rival:
            wanted = rounds_wanted(timing.speedup(PLAN, over=rival), taken=wanted, asked=rounds)
        wanted = from_rank(timing.rounds if now_s > deadline_s and wanted != rounds else wanted, 0)
    report_progress(stage, wanted * len(names), wanted * len(names))
    return timing


def rounds_wanted(speedup: Speedup, *, taken: int, asked: int | None) -> int:
    """How many rounds to have taken before the next look at the result. Looking seldom keeps false verdicts rare."""
    low, high = speedup.interval
    is_large = low > _LARGE or high < 1 / _LARGE
    if taken < DEFAULT_ROUNDS:  # too few for any verdict, and so large a difference must not go without one
        return DEFAULT_ROUNDS if is_large else taken
    if taken == asked or is_large:
        return taken
    if speedup.outcome(taken) == "slower":  # that fails the run, and six rounds all say so by chance once in 64
        return max(taken, 2 * DEFAULT_ROUNDS)
    is_tie = low > 1 - _SETTLED and high < 1 + _SETTLED
    if asked or is_tie or speedup.outcome(taken) == "confirmed":
        return taken
    return min(taken + DEFAULT_ROUNDS, MAX_ROUNDS)


def median_with_interval(samples: Sequence[float]) -> tuple[float, Interval]:
    """The narrowest pair of order statistics that holds the true median with 95% confidence, or else the range."""
    ordered, count = sorted(samples), len(samples)
    skipped = 0
    while 2 * sum(math.comb(count, below) for below in range(skipped + 2)) * 20 <= 2**count:
        skipped += 1
    return statistics.median(ordered), (ordered[skipped], ordered[count - 1 - skipped])


class Observation(NamedTuple):
    timeline: Timeline | None
    """None where the runtime does not report its collectives."""
    starts_inferred: bool
    layout: LayoutVerdict


def observe(trainer: Trainer, settings: Settings, name: str) -> Observation:
    """One real step, cut where the simulator cuts it. Noting its times costs some time."""
    phases: list[Callable[[AnyRuntime], Stamps]] = [trainer.backward, trainer.clip, trainer.update]
    with trainer.running(settings, purpose="observing") as runtime:
        first = 2 if runtime.starts_with_update else 0
        with runtime.observed() as everything:
            trainer.warm_up(runtime)
            for phase in phases[:first]:
                phase(runtime)
            for collectives in (everything.reductions, everything.gathers, everything.waits):
                collectives.clear()
            started, stamps = trainer.clock.now(), Stamps()
            for phase in phases[first:] + phases[:first]:
                stamps |= phase(runtime)
            seen = ObservedStep(list(everything.reductions), list(everything.gathers), list(everything.waits))
            if first:  # a GradScaler that has unscaled expects its step
                trainer.update(runtime)
        layout = runtime.compare_layout([reduction.params for reduction in seen.reductions])
    if not seen.reductions:
        return Observation(None, False, layout)

    def at_s(stamp: object) -> float:
        return trainer.clock.elapsed_s(started, stamp)

    def timed(each: ObservedBucket, earlier: Sequence[Bucket] = ()) -> Bucket:
        bucket = partial(Bucket, params=each.params, size_bytes=each.size_bytes)
        ready_s, end_s, lanes = at_s(each.ready), at_s(each.end), lanes_on(trainer.device)
        if runtime.reports_starts:
            return bucket(ready_s=ready_s, start_s=at_s(each.start), end_s=end_s)
        lane_free_s = sorted(other.end_s for other in earlier)[-lanes] if len(earlier) >= lanes else 0.0
        return bucket(ready_s=ready_s, start_s=min(max(ready_s, lane_free_s), end_s), end_s=end_s)

    buckets: list[Bucket] = []
    for reduction in seen.reductions:
        buckets.append(timed(reduction, buckets))
    spans, step_s = [], 0.0
    for kind, stamp in stamps.items():
        start_s, step_s = step_s, at_s(stamp)
        if kind == "backward":
            spans.append(Span("backward", start_s, buckets[-1].ready_s))
            if runtime.copies_gradients_back:
                spans.append(Span("copy", max(bucket.end_s for bucket in buckets), step_s))
        else:
            spans.append(Span(kind, start_s, step_s))
    timeline = Timeline(
        step_s=step_s,
        buckets=tuple(buckets),
        gathers=tuple(map(timed, seen.gathers)),
        spans=_outside(spans, [(at_s(start), at_s(end)) for start, end in seen.waits]),
        name=name,
        strategy=settings.strategy,
        measured=True,
    )
    return Observation(timeline, not runtime.reports_starts, layout)


def _outside(spans: Sequence[Span], waits: Sequence[Interval]) -> tuple[Span, ...]:
    """The parts of the spans in which the rank was not waiting."""
    parts = []
    for span in spans:
        inside = [wait for wait in waits if span.start_s <= wait[0] and wait[1] <= span.end_s]
        edges = [span.start_s, *(edge for wait in inside for edge in wait), span.end_s]
        parts += [Span(span.kind, start_s, end_s) for start_s, end_s in zip(edges[::2], edges[1::2], strict=True)]
    return tuple(part for part in parts if part.end_s > part.start_s)

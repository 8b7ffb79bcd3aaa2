"""One step laid out in time, simulated or measured."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Literal, NamedTuple

from ddpsim.data.display import Displayed
from ddpsim.data.model import Levels
from ddpsim.data.settings import BASELINE

Interval = tuple[float, float]
SpanKind = Literal["accumulation", "forward", "backward", "copy", "clip", "optimizer", "exchange"]


@dataclass(frozen=True, kw_only=True)
class Bucket:
    """One collective over some parameters: an all-reduce, a reduce-scatter or an all-gather.

    Times count from the start of the step.
    """

    params: tuple[str, ...]
    size_bytes: int
    sent_bytes: int | None = None
    """What travels, where compression makes that less than `size_bytes`."""
    ready_s: float
    """When its data is there: its last gradient has been copied in, or its weights have been updated."""
    start_s: float
    end_s: float


class Span(NamedTuple):
    """A stretch of the compute stream. In an `exchange` it is blocked on communication other than a bucket.

    A tuple, because a step has two for each gradient and a frozen data class is slow to build.
    """

    kind: SpanKind
    start_s: float
    end_s: float
    label: str = ""


@dataclass(frozen=True, kw_only=True, repr=False)
class Timeline(Displayed):
    """One step on one rank, as `simulate` predicts it or `validate` measures it. Times count from its start.

    `spans` are what the device computes, and `buckets` and `gathers` what the network carries meanwhile. Communication
    that no compute hides is *exposed*, and is what a better plan can save. `figure()` draws it all.

    Example:
        step = ddpsim.simulate(workload, cluster)
        print(step.step_s, step.exposed_s, [bucket.end_s for bucket in step.buckets])
        step.save_trace("step.json")  # for Perfetto
    """

    step_s: float
    buckets: tuple[Bucket, ...]
    """The reductions of the gradients, in launch order."""
    gathers: tuple[Bucket, ...] = ()
    """The all-gathers of the weights, in launch order. DDP has none."""
    spans: tuple[Span, ...] = ()
    """In time order, without overlap. In the gaps the rank waits for a bucket."""
    host_spans: tuple[Span, ...] = ()
    """When the host issues the work, where it has a clock of its own. A host that runs ahead starts before zero."""
    name: str = "step"
    strategy: str = BASELINE
    measured: bool = False
    p95_step_s: float | None = None
    """Set when ranks were simulated apart; the timeline is then the step of median length."""
    step_range_s: Interval | None = None
    """`(low, high)`, meant to hold the real step four times in five. None for a measured step."""
    peak_memory_bytes: int | None = None
    """The most that tensors hold on one rank's device. None where the workload does not say."""
    memory: dict[str, Levels] = field(default_factory=dict)
    """Each part of that memory over the step, all at the same times. Empty where it is not known."""
    notes: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    """What the prediction takes from defaults, because the input does not give it. Unlike notes, they do not warn."""

    def __repr__(self) -> str:
        return f"<Timeline {self.name!r}: {self.step_s:.6g} s, {len(self.buckets)} buckets>"

    @cached_property
    def communication_s(self) -> float:
        """The time during which any collective runs."""
        return sum(end - start for start, end in self._communicating)

    @cached_property
    def exposed_s(self) -> float:
        """The communication time that no compute hides."""
        return sum(end - start for start, end in self.exposed)

    @property
    def overlap(self) -> float:
        """Overlapped time over communication time; 1 when nothing is sent."""
        return 1 - self.exposed_s / self.communication_s if self.communication_s else 1.0

    @cached_property
    def exposed(self) -> tuple[Interval, ...]:
        """The `(start_s, end_s)` stretches in which a collective runs and compute does not."""
        computing = _merged([(start, end) for kind, start, end, _ in self.spans if kind != "exchange"])
        exposed, position = [], 0
        for start, end in self._communicating:
            while position < len(computing) and computing[position][0] < end:
                busy_from, busy_to = computing[position]
                if busy_from > start:
                    exposed.append((start, busy_from))
                start = max(start, busy_to)
                if busy_to > end:
                    break
                position += 1
            if start < end:
                exposed.append((start, end))
        return tuple(exposed)

    @cached_property
    def parts_s(self) -> dict[str, float]:
        """Where the step goes. Collectives count only while no compute hides them, so the parts add up to the step."""

        def spent_s(*kinds: SpanKind) -> float:
            return sum(span.end_s - span.start_s for span in self.spans if span.kind in kinds)

        def exposed_s(collectives: tuple[Bucket, ...]) -> float:
            running = _merged((each.start_s, each.end_s) for each in collectives)
            return sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0.0) for a in self.exposed for b in running)

        gathers_s, buckets_s = exposed_s(self.gathers), exposed_s(self.gathers + self.buckets)
        parts_s = {
            "earlier microbatches": spent_s("accumulation"),
            "compute": spent_s("forward", "backward"),
            "all-gathers": gathers_s,
            "reductions": max(buckets_s - gathers_s, 0.0),
            "other communication": max(self.exposed_s - buckets_s, 0.0),
            "copies and hooks": spent_s("copy"),
            "clipping and optimizer": spent_s("clip", "optimizer"),
        }
        return parts_s | {"waiting for the host": max(self.step_s - sum(parts_s.values()), 0.0)}

    @cached_property
    def _communicating(self) -> list[Interval]:
        exchanges = [(s.start_s, s.end_s) for s in self.spans if s.kind == "exchange"]
        return _merged(exchanges + [(bucket.start_s, bucket.end_s) for bucket in self.buckets + self.gathers])

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome trace JSON, which Perfetto opens."""
        from ddpsim.views.tracks import save_trace

        save_trace(self, path)


def _merged(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    first, last = 0.0, -inf
    for start, end in sorted(intervals):
        if start > last:
            if last > first:
                merged.append((first, last))
            first, last = start, end
        elif end > last:
            last = end
    return [*merged, (first, last)] if last > first else merged

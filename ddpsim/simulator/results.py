"""What an executed schedule tells: its timeline, and the critical path that decides its length."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ddpsim.data.timeline import Bucket, Span, SpanKind, Timeline
from ddpsim.simulator.engine import Execution
from ddpsim.simulator.memory import memory_levels
from ddpsim.simulator.schedule import Collective, Computation, Task

_ROUNDING_S = 1e-12


def draw(execution: Execution, name: str) -> Timeline:
    """A computation is drawn from when it could begin, so one that the host holds up is drawn long."""
    spans, times_of = list[Span](), execution.times
    collectives: dict[str, list[Bucket]] = {"reduction": [], "gather": []}
    copied_s: dict[str, float] = {}
    free_s = 0.0
    for task, times in times_of.items():
        if isinstance(task, Computation):
            for earlier in task.after:
                if (end_s := times_of[earlier].end_s) > free_s:
                    if earlier.kind == "exchange" and end_s > free_s + _ROUNDING_S:
                        spans.append(Span("exchange", free_s, end_s, earlier.label))
                    free_s = end_s
            _add_spans(
                task, free_s if free_s > times.issue_start_s else times.issue_start_s, times.end_s, spans, copied_s
            )
            free_s = times.end_s
        elif task.params:
            is_copied = task.kind == "reduction" and task.params[0] in copied_s
            collectives[task.kind].append(
                Bucket(
                    params=task.params,
                    size_bytes=task.size_bytes,
                    sent_bytes=task.sent_bytes if task.sent_bytes != task.size_bytes else None,
                    ready_s=max(map(copied_s.__getitem__, task.params)) if is_copied else free_s,
                    start_s=times.start_s,
                    end_s=times.end_s,
                )
            )
        elif task.after and collectives.get(task.kind):  # the second stage of the collective before it
            collectives[task.kind][-1] = replace(collectives[task.kind][-1], end_s=times.end_s)
    peak_memory_bytes, memory = memory_levels(execution)
    return Timeline(
        peak_memory_bytes=peak_memory_bytes,
        memory=memory,
        step_s=execution.step_s,
        buckets=tuple(collectives["reduction"]),
        gathers=tuple(collectives["gather"]),
        spans=tuple(spans),
        host_spans=tuple(_host_spans(execution)),
        name=name,
    )


def _host_spans(execution: Execution) -> Iterator[Span]:
    """One for each run of tasks of one kind. Launching a collective counts with the computation before it."""
    kind: SpanKind = "copy"
    start_s = end_s = -inf
    for task, times in execution.times.items():
        if task.issue_s:
            next_kind = task.kind if isinstance(task, Computation) else kind
            if next_kind != kind or times.issue_start_s > end_s + _ROUNDING_S:
                if end_s > start_s:
                    yield Span(kind, start_s, end_s)
                kind, start_s = next_kind, times.issue_start_s
            end_s = times.issue_start_s + task.issue_s
    if end_s > start_s:
        yield Span(kind, start_s, end_s)


def _add_spans(task: Computation, start_s: float, end_s: float, spans: list[Span], copied_s: dict[str, float]) -> None:
    """Places the copies inside a computation as if it had run at an even pace."""
    pace, drawn_s = (end_s - start_s) / task.work_s if task.work_s > 0 else 0.0, start_s
    for copy_end_s, work_s, label in task.copies:
        copied_s[label] = to_s = min(start_s + copy_end_s * pace, end_s)
        if work_s:
            if (from_s := to_s - work_s * pace) > drawn_s + _ROUNDING_S:
                spans.append(Span(task.kind, drawn_s, from_s))
                drawn_s = from_s
            if to_s > drawn_s + _ROUNDING_S:
                spans.append(Span("copy", drawn_s, to_s, label))
                drawn_s = to_s
    if end_s > drawn_s + _ROUNDING_S:
        spans.append(Span(task.kind, drawn_s, end_s, task.label))


class CriticalPath(NamedTuple):
    """The chain of tasks in which each started when the one before it ended. Only they decide the step's length."""

    compute_s: float
    idle_s: float
    """The device had nothing to do, because the host had not issued it yet."""
    collectives: list[tuple[Collective, float]]
    """In time order, each with its seconds on the path."""

    def seconds_in(self, *kinds: str) -> float:
        return sum(seconds for collective, seconds in self.collectives if collective.kind in kinds)


def critical_path(execution: Execution) -> CriticalPath:
    """Follows the step back from its end, from each task to whatever it waited for last.

    Where that is the host, the path follows the host back to its last wait. Compute on the way counts as such, so the
    idle time is what a faster host would save.
    """
    times, tasks = execution.times, list(execution.times)
    place = {task: index for index, task in enumerate(tasks)}
    previous = _previous_computations(tasks)
    compute_s, collectives = 0.0, []
    task: Task | None = max(reversed(tasks), key=lambda each: times[each].end_s)
    reached_s, on_host = execution.step_s, False
    while task is not None:
        own, index = times[task], place[task]
        seconds, reached_s = min(reached_s, own.end_s) - own.start_s, own.start_s
        if isinstance(task, Collective):
            collectives.append((task, seconds))
        else:
            compute_s += seconds
        waited = [*task.after, *filter(None, [previous[index], _lane_giver(execution, tasks, index)])]
        cause = max(reversed(waited), key=lambda each: times[each].end_s, default=None)
        on_host = on_host or own.issued_s > (times[cause].end_s if cause else 0.0) + _ROUNDING_S
        if on_host:
            freed = [each for each in task.after if each.awaited and times[each].end_s >= own.issue_start_s]
            cause = freed[0] if freed else previous[index]
            on_host = cause is not None and not cause.blocks and not freed
        task = cause
    idle_s = execution.step_s - compute_s - sum(seconds for _, seconds in collectives)
    return CriticalPath(compute_s, max(idle_s, 0.0), collectives[::-1])


def _previous_computations(tasks: list[Task]) -> list[Task | None]:
    previous: list[Task | None] = [None]
    for task in tasks:
        previous.append(task if isinstance(task, Computation) else previous[-1])
    return previous


def _lane_giver(execution: Execution, tasks: list[Task], index: int) -> Task | None:
    """The collective whose end let this one start, if it had to queue."""
    task, start_s = tasks[index], execution.times[tasks[index]].start_s
    if isinstance(task, Collective):
        for earlier in (tasks[i] for i in range(index - 1, -1, -1)):
            is_ahead = isinstance(earlier, Collective) and earlier.stream is task.stream
            if is_ahead and abs(execution.times[earlier].end_s - start_s) <= _ROUNDING_S:
                return earlier
    return None

"""What every strategy writes its step from: forward and backward, and a builder that cuts them into tasks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, repeat
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ddpsim.data.clocks import HostTimes, Phase
from ddpsim.data.curve import Floats
from ddpsim.data.timeline import SpanKind
from ddpsim.data.workload import Workload
from ddpsim.simulator.schedule import Allocation, Collective, Computation, Copy, Schedule, Task

Points = NDArray[np.intp]
Change = tuple[float, str, int]
"""`(place, part, size_bytes)`: memory that a pass allocates or frees. The place may lie between two points."""

_JUST_AFTER = 1e-6


class Pass:
    """Forward or backward as a row of points in time, at any of which a strategy may cut it.

    The points are the start, one for each gradient, one for each of the model's own exchanges, any further `cuts_s`,
    and the end. In backward a gradient's point is where it is ready, and in forward where its parameter is first
    needed. What the strategy does for each gradient, such as copying it, is counted in just before its point.
    """

    def __init__(
        self,
        workload: Workload,
        kind: Literal["forward", "backward"],
        exchanges: Sequence[tuple[float, Collective]],
        *,
        host: HostTimes | None,
        scale: float,
        busy_share: float,
        device_extra_s: ArrayLike = 0.0,
        host_extra_s: ArrayLike = 0.0,
        cuts_s: Sequence[float] = (),
        is_one_graph: bool = False,
    ) -> None:
        self.kind: SpanKind = kind
        self._gradients, count = workload.gradients, len(workload.gradients)
        columns = workload.columns
        total_s = workload.forward_s if kind == "forward" else max(workload.backward_s, float(columns.ready_s.max()))
        gradients_s = columns.needed_s if kind == "forward" else columns.ready_s
        if is_one_graph:
            gradients_s = np.full(count, 0.0 if kind == "forward" else total_s)
        others_s = np.minimum([*(seconds for seconds, _ in exchanges), *cuts_s, total_s], total_s)
        at_s = np.concatenate([[0.0], gradients_s, others_s])
        # Unused gradients come first among equals, since they are marked ready before the first real one is.
        self._order = np.lexsort((np.concatenate([[False], columns.used, np.ones(len(others_s), bool)]), at_s))
        points = np.argsort(self._order)

        def in_order(extra_s: ArrayLike) -> Floats:
            extras_s = np.zeros(len(at_s))
            extras_s[1 : count + 1] = extra_s
            return extras_s[self._order]

        self.point_of = points[1 : count + 1]
        """For each of the workload's gradients."""
        self.end = len(at_s) - 1
        self.exchanges = [(int(points[count + 1 + k]), each) for k, (_, each) in enumerate(exchanges)]
        self.cut_points: list[int] = points[count + 1 + len(exchanges) : -1].tolist()
        self._workload, self._at_s = workload, at_s[self._order]
        self._extras_s = in_order(device_extra_s)
        self.device_s = self._at_s * scale + np.cumsum(self._extras_s)
        """When each point is reached, on the device's clock."""
        host_s = np.maximum.accumulate(_host_times(host, workload.host_marks(kind), kind, at_s)[self._order])
        self.host_s = host_s * scale + np.cumsum(in_order(host_extra_s))
        self._behind_s = self.host_s - self.device_s
        self.total_s = float(self.device_s[-1])
        idle_s = (1 - busy_share) * total_s * scale
        self.busy_share = 1 - idle_s / self.total_s if self.total_s else 1.0
        """The strategy's own work keeps the device busy throughout."""
        self._known: dict[tuple[int, int], tuple[float, float, float]] = {}

    def computations(self, points: Points, extras_s: Floats | float, *, described: bool) -> list[Computation]:
        """One from each of these points to the next, which are in order, and each with some more work at its end."""
        starts, stops = points[:-1], points[1:]
        works_s = (self.device_s[stops] - self.device_s[starts] + extras_s).tolist()
        clocks: list[Iterable[float]] = []
        if self.host_s[-1]:
            behind_s = self._behind_s
            most_behind_s = np.maximum(np.maximum.reduceat(behind_s, points)[:-1], behind_s[stops])
            clocks = [(self.host_s[stops] - self.host_s[starts]).tolist(), (most_behind_s - behind_s[starts]).tolist()]
        tasks = list(map(Computation, repeat(self.kind), works_s, repeat(self.busy_share), repeat(()), *clocks))
        if described and self.kind == "backward":
            self._add_copies(tasks, points, np.broadcast_to(extras_s, len(tasks)).tolist())
        return tasks

    def computation(self, start: int, stop: int, *, described: bool) -> Computation:
        """Most layouts begin and end a pass in the same way, so the times are kept."""
        if described or (start, stop) not in self._known:
            [task] = self.computations(np.array([start, stop]), 0.0, described=described)
            self._known[start, stop] = task.work_s, task.issue_s, task.lead_s
            return task
        work_s, issue_s, lead_s = self._known[start, stop]
        return Computation(self.kind, work_s, self.busy_share, (), issue_s, lead_s)

    def reached_s(self, behind_s: float) -> Floats:
        """When the device reaches each point with its waits for the host, which begins this much after it."""
        reached_s: Floats = self.device_s + np.maximum.accumulate(np.maximum(self._behind_s + behind_s, 0.0))
        return reached_s

    def activations(self, scale: float = 1.0) -> list[Change]:
        """The changes that make the workload's levels of activations. Backward takes over forward's, and frees all."""
        if (known := self._workload.activations) is None:
            return []
        held_bytes = known.forward[-1][1] if self.kind == "backward" and known.forward else 0
        levels = known.forward if self.kind == "forward" else (*known.backward, (self._at_s[-1], 0))
        at_s = np.minimum([seconds for seconds, _ in levels], self._at_s[-1])
        following = np.searchsorted(self._at_s, at_s)
        gaps_s = self._at_s[following] - self._at_s[np.maximum(following - 1, 0)]
        places = following - (self._at_s[following] - at_s) / np.where(gaps_s > 0, gaps_s, 1.0)
        sizes = np.diff(np.round(np.array([held_bytes, *(size for _, size in levels)]) * scale)).astype(np.int64)
        return list(zip(places.tolist(), repeat("activations"), sizes.tolist()))

    def allocations(self, part: str, sizes_bytes: Floats, *, kept: bool = True) -> list[Change]:
        """For each gradient, bytes that are allocated while it is computed, and unless `kept` freed at its point."""
        points, sizes = self.point_of.tolist(), np.round(sizes_bytes).astype(np.int64).tolist()
        made = [(point - 1 + _JUST_AFTER, part, size) for point, size in zip(points, sizes, strict=True)]
        return made if kept else made + [(float(point), part, -size) for point, size in zip(points, sizes, strict=True)]

    def _add_copies(self, tasks: list[Computation], points: Points, launches_s: list[float]) -> None:
        covered = np.arange(points[0] + 1, points[-1] + 1)
        covered = covered[(self._order[covered] > 0) & (self._order[covered] <= len(self._gradients))]
        edges = np.searchsorted(covered, points, side="right")
        ends_s = self.device_s[covered] - np.repeat(self.device_s[points[:-1]], np.diff(edges))
        names = [self._gradients[i - 1].name for i in self._order[covered].tolist()]
        copies = list(map(Copy, ends_s.tolist(), self._extras_s[covered].tolist(), names))
        for task, (start, stop), launch_s in zip(tasks, pairwise(edges.tolist()), launches_s, strict=True):
            task.copies = (
                [*copies[start:stop], Copy(task.work_s, launch_s, "launch")] if launch_s else copies[start:stop]
            )


def _host_times(host: HostTimes | None, known: list[tuple[float, float]], kind: str, at_s: Floats) -> Floats:
    """The host's time at each of these device times. Between the points known on both clocks, it keeps an even pace."""
    if host is None:
        return np.zeros_like(at_s)
    total_s = host.forward_s if kind == "forward" else host.backward_s
    marks = np.array(sorted([(0.0, 0.0), *known, (at_s[-1], total_s)]))
    host_s: Floats = np.interp(at_s, marks[:, 0], marks[:, 1])
    host_s[0], host_s[-1] = 0.0, total_s
    return host_s


class StepBuilder:
    """Collects one step's tasks in the order in which the host issues them.

    A `described` step also carries the names and the copies that a timeline shows, and one that `counts_memory` its
    allocations. The planner does without both.
    """

    def __init__(self, host: HostTimes | None, *, described: bool, counts_memory: bool = False) -> None:
        self.described, self.counts_memory = described, counts_memory
        self._changes: list[Change] = []
        self.tasks: list[Task] = []
        self._waits_after = host.waits_after if host else ()
        self._host_waits = bool(self._waits_after)
        self._after: tuple[Collective, ...] = ()
        self._pass: Pass | None = None
        self._point, self._exchanges = 0, list[tuple[int, Collective]]()

    def launch(self, collective: Collective) -> None:
        """It starts behind the compute so far, and compute goes on."""
        self.tasks.append(collective)

    def wait(self, *collectives: Collective) -> None:
        """Compute goes on only when these have ended."""
        self._after += collectives

    def exchange(self, collective: Collective) -> None:
        """A collective that compute waits for at once."""
        if self._after:
            self.compute("copy", 0.0)
        self.launch(collective)
        self.wait(collective)

    def compute(
        self, kind: SpanKind, work_s: float, issue_s: float = 0.0, label: str = "", busy_share: float = 1.0
    ) -> Computation:
        lead_s = issue_s - work_s if issue_s > work_s else 0.0
        task = Computation(kind, work_s, busy_share, self._after, issue_s, lead_s, False, label)
        self.tasks.append(task)
        self._after = ()
        return task

    def compute_after_each(
        self, collectives: Sequence[Collective], kind: SpanKind, works_s: Floats, issues_s: Floats, label: str
    ) -> None:
        """Waits for each collective in turn, and does its work. The labels are numbered."""
        if self._after:
            self.compute(kind, 0.0)
        clocks = [issues_s.tolist(), np.maximum(issues_s - works_s, 0.0).tolist()] if issues_s.any() else []
        tasks = list(map(Computation, repeat(kind), works_s.tolist(), repeat(1.0), zip(collectives), *clocks))
        for number, task in enumerate(tasks if self.described else ()):
            task.label = f"{label} {number}"
        self.tasks += tasks

    def allocate(self, part: str, size_bytes: float, *, share: float = 0.0, task: Task | None = None) -> None:
        """At the start of a task, by default the last one so far."""
        if self.counts_memory:
            task = task or self.tasks[-1]
            task.memory = (*task.memory, Allocation(part, round(size_bytes), share))

    def free(self, part: str, size_bytes: float, *, share: float = 1.0, task: Task | None = None) -> None:
        """At the end of a task."""
        self.allocate(part, -size_bytes, share=share, task=task)

    def hold_meanwhile(self, part: str, size_bytes: float, task: Task | None = None) -> None:
        self.allocate(part, size_bytes, task=task)
        self.free(part, size_bytes, task=task)

    def begin(self, part: Pass, changes: Callable[[], list[Change]] | None = None) -> None:
        """`changes` gives what the pass allocates and frees, by default its activations."""
        self._pass, self._point, self._exchanges = part, 0, part.exchanges[::-1]
        if self.counts_memory:
            self._changes = sorted((changes or part.activations)(), key=lambda change: change[0])[::-1]

    def advance(self, point: int) -> None:
        """Computes up to a point of the pass, unless that has been passed."""
        while self._exchanges and self._exchanges[-1][0] < point:
            self._next_exchange()
        self._compute_to(max(point, self._point))

    def launch_at(
        self, points: Points, collectives: Sequence[Collective], extras_s: Floats | float = 0.0
    ) -> list[Computation]:
        """Computes up to each point of the pass in turn, and for its `extras_s` more, and launches its collective.

        Collectives launch strictly in order, so one whose point has been passed follows the one before it at once.
        Returns the computation before each.
        """
        before: list[Computation] = []
        for start, stop, computations in self._advance(points, extras_s):
            tasks: list[Task] = [*computations, *computations]
            tasks[::2], tasks[1::2] = computations, collectives[start:stop]
            self.tasks += tasks
            before += computations
        return before

    def wait_at(self, points: Points, collectives: Sequence[Collective]) -> None:
        """Computes up to each point of the pass in turn, and there waits for its collective."""
        for start, stop, computations in self._advance(points, 0.0):
            for computation, collective in zip(computations[1:], collectives[start:stop], strict=False):
                computation.after = (collective,)
            self.tasks += computations
            self.wait(collectives[stop - 1])

    def finish(self, part: Pass) -> None:
        """Computes the rest of a pass, or all of one that has not begun."""
        if self._pass is not part:
            self.begin(part)
        self.advance(part.end)

    def _advance(self, points: Points, extras_s: Floats | float) -> Iterator[tuple[int, int, list[Computation]]]:
        """The computations for `points[start:stop]`, for each stretch between the model's own exchanges."""
        points, start = np.maximum.accumulate(points), 0
        while start < len(points):
            stop = int(np.searchsorted(points, self._exchanges[-1][0])) if self._exchanges else len(points)
            if stop > start:
                extras = extras_s if isinstance(extras_s, float) else extras_s[start:stop]
                yield start, stop, self._computations(points[start:stop], extras)
            if stop < len(points):
                self._next_exchange()
            start = stop

    def _next_exchange(self) -> None:
        point, collective = self._exchanges.pop()
        self._compute_to(point)
        self.exchange(collective)

    def _compute_to(self, point: int) -> None:
        assert self._pass is not None
        self.tasks.append(task := self._pass.computation(self._point, point, described=self.described))
        self._add_changes([task], [self._point, point])
        task.after, self._after, self._point = self._after, (), point

    def _add_changes(self, computations: list[Computation], points: Sequence[int] | Points) -> None:
        assert self._pass is not None
        for task, (start, stop) in zip(computations, pairwise(points), strict=True) if self._changes else ():
            changes = []
            while self._changes and self._changes[-1][0] <= stop:
                changes.append(self._changes.pop())
            times_s = self._pass.device_s[start : stop + 1] - self._pass.device_s[start]
            at_s = np.interp([place for place, _, _ in changes], np.arange(start, stop + 1), times_s)
            shares = np.minimum(at_s / task.work_s, 1.0) if task.work_s > 0 else at_s
            task.memory = [
                Allocation(part, size, share) for (_, part, size), share in zip(changes, shares.tolist(), strict=True)
            ]

    def _computations(self, points: Points, extras_s: Floats | float) -> list[Computation]:
        assert self._pass is not None
        points = np.maximum(np.concatenate([[0], points]), self._point)
        computations = self._pass.computations(points, extras_s, described=self.described)
        self._add_changes(computations, points)
        computations[0].after, self._after, self._point = self._after, (), int(points[-1])
        return computations

    def end_of(self, phase: Phase) -> None:
        """The host waits for the device here, if the workload's does."""
        if phase in self._waits_after:
            self.synchronize()

    def synchronize(self) -> None:
        self.compute("copy", 0.0).blocks = self._host_waits = True

    def schedule(self, compute_lost_share: float, resident_bytes: dict[str, int]) -> Schedule:
        resident = resident_bytes if self.counts_memory else None
        return Schedule(self.tasks, compute_lost_share, self._host_waits, resident)

"""The SimPy engine, which makes every timeline.

Each part of a rank is a process:

- The **host** issues the tasks in order, and waits for those that block it.
- The **compute stream** takes the tasks as they are issued. It runs each computation, and hands each collective on to
  that collective's stream.
- Each **stream** of the network starts its collectives in order, as its lanes come free.

They share the `Hardware`, where whatever runs at the same time slows everything else.
"""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import simpy
from simpy.resources.resource import Request

from ddpsim.simulator.contention import Transfer, set_paces
from ddpsim.simulator.schedule import Collective, Computation, Schedule, Stream, Task, settled

Process = Generator[simpy.Event, Any, None]


@dataclass(slots=True)
class TaskTimes:
    """When things happened to one task, counted from the start of the step."""

    issue_start_s: float
    issued_s: float
    """From when the host no longer held it back."""
    start_s: float = 0.0
    end_s: float = inf


@dataclass
class Execution:
    """One step of a schedule."""

    schedule: Schedule
    times: dict[Task, TaskTimes]
    """In the order of issue."""
    step_s: float
    ahead_s: float


def execute(schedule: Schedule) -> Execution:
    """A steady step."""
    if schedule.host_waits:
        return settled(lambda ahead_s: _Rank(schedule, ahead_s).run())
    # A host that never waits either gets ahead for good, which a whole step's head start stands for, or sets the pace.
    host_s = schedule.host_s
    if (execution := _Rank(schedule, host_s).run()).step_s >= host_s:
        return execution
    execution = settled(lambda ahead_s: _Rank(schedule, ahead_s).run())
    execution.step_s = host_s
    return execution


class _Rank:
    def __init__(self, schedule: Schedule, ahead_s: float) -> None:
        self._schedule, self._env = schedule, simpy.Environment(initial_time=-ahead_s)
        self._hardware = Hardware(self._env, schedule.compute_lost_share)
        self._times: dict[Task, TaskTimes] = {}
        self._endings: dict[Task, simpy.Event] = {}
        self._issued = _Queue(self._env)
        self._launched: dict[Stream, _Queue] = {}
        self._host_done_s = self._last_end_s = 0.0

    def run(self) -> Execution:
        self._env.process(self._host())
        self._env.process(self._compute_stream())
        self._env.run()
        step_s = float(max(self._last_end_s, self._host_done_s))
        return Execution(self._schedule, self._times, step_s, step_s - self._host_done_s)

    def _host(self) -> Process:
        """Nothing disturbs the host between its waits, so it stamps each task with its time and hands it on at once."""
        env, now_s = self._env, self._env.now
        for task in self._schedule.tasks:
            for earlier in task.after:
                if isinstance(task, Computation) and earlier.awaited:
                    if self._times[earlier].end_s == inf:
                        yield self._ending(earlier)
                    now_s = max(now_s, self._times[earlier].end_s)
            self._times[task] = TaskTimes(now_s, now_s + (task.lead_s if type(task) is Computation else task.issue_s))
            self._issued.put(task)
            now_s += task.issue_s
            if task.blocks:
                yield env.timeout(now_s - env.now) & self._ending(task)
                now_s = env.now
        self._host_done_s = now_s

    def _compute_stream(self) -> Process:
        env, issued = self._env, self._issued
        yield env.timeout(-env.now)  # the last step is still running
        while True:
            task = issued.popleft() if issued else (yield issued.arrival())
            times = self._times[task]
            if (early_s := times.issued_s - env.now) > 0:
                yield simpy.Timeout(env, early_s)
            if isinstance(task, Collective):
                self._queue_of(task.stream).put(task)
                continue
            for earlier in task.after:
                if self._times[earlier].end_s == inf:
                    yield self._ending(earlier)
            times.start_s = env.now
            if task.work_s > 0:
                yield self._hardware.compute(task)
            self._end(task)

    def _network_stream(self, stream: Stream, launched: "_Queue") -> Process:
        lanes = simpy.Resource(self._env, capacity=stream.lanes) if stream.lanes > 1 else None
        while True:
            collective = launched.popleft() if launched else (yield launched.arrival())
            for earlier in collective.after:
                if self._times[earlier].end_s == inf:
                    yield self._ending(earlier)
            if lanes is None:  # the stream is its own lane
                yield self._carry(collective)
                self._end(collective)
            else:
                if not (lane := lanes.request()).triggered:
                    yield lane
                self._carry(collective).callbacks.append(partial(self._leave_lane, lanes, lane, collective))

    def _carry(self, collective: Collective) -> simpy.Event:
        self._times[collective].start_s = self._env.now
        return self._hardware.transfer(collective)

    def _leave_lane(self, lanes: simpy.Resource, lane: Request, collective: Collective, _: simpy.Event) -> None:
        lanes.release(lane)
        self._end(collective)

    def _queue_of(self, stream: Stream) -> "_Queue":
        if stream not in self._launched:
            self._launched[stream] = _Queue(self._env)
            self._env.process(self._network_stream(stream, self._launched[stream]))
        return self._launched[stream]

    def _ending(self, task: Task) -> simpy.Event:
        """Made only for a task that something has to wait for, since most have ended by then."""
        return self._endings.setdefault(task, self._env.event())

    def _end(self, task: Task) -> None:
        self._times[task].end_s = self._last_end_s = self._env.now
        if task in self._endings:
            self._endings.pop(task).succeed()


class _Queue(deque[Any]):
    """Tasks for one process. Unlike `simpy.Store`, it costs an event only when that process has to wait."""

    def __init__(self, env: simpy.Environment) -> None:
        super().__init__()
        self._env = env
        self._arrival: simpy.Event | None = None

    def put(self, task: Task) -> None:
        if self._arrival is None:
            self.append(task)
        else:
            self._arrival.succeed(task)
            self._arrival = None

    def arrival(self) -> simpy.Event:
        self._arrival = self._env.event()
        return self._arrival


class Hardware:
    """The device and the link, as a resource that everything gets at once, but at a pace that depends on the rest.

    Whenever something starts or ends, it sets all paces anew, and an alarm for whatever will then end first.
    """

    def __init__(self, env: simpy.Environment, compute_lost_share: float) -> None:
        self._env, self._lost_share = env, compute_lost_share
        self._transfers: list[Transfer] = []
        self._done: dict[Transfer | None, simpy.Event] = {}
        """What each transfer's process waits for, and under None the computation's."""
        self._work_left_s = self._busy_share = self._paced_s = 0.0
        self._slowdown = 1.0
        self._alarm: simpy.Event | None = None
        self._is_ringing = False

    def compute(self, computation: Computation) -> simpy.Event:
        self._catch_up()
        self._work_left_s, self._busy_share = computation.work_s, computation.busy_share
        return self._start(None)

    def transfer(self, collective: Collective) -> simpy.Event:
        self._catch_up()
        self._transfers.append(transfer := Transfer(collective))
        return self._start(transfer)

    def _start(self, what: Transfer | None) -> simpy.Event:
        done = self._done[what] = simpy.Event(self._env)
        if not self._is_ringing:
            self._set_alarm()
        return done

    def _catch_up(self) -> None:
        if elapsed_s := (now_s := self._env.now) - self._paced_s:
            self._paced_s = now_s
            self._work_left_s -= elapsed_s / self._slowdown
            for transfer in self._transfers:
                transfer.share_left -= elapsed_s / transfer.duration_s

    def _set_alarm(self) -> None:
        self._slowdown, first, soonest_s = (
            set_paces(self._transfers, self._busy_share, self._lost_share) if self._transfers else (1.0, None, inf)
        )
        if None in self._done and self._work_left_s * self._slowdown < soonest_s:
            first, soonest_s = None, self._work_left_s * self._slowdown
        if soonest_s < inf:
            self._alarm = simpy.Timeout(self._env, soonest_s if soonest_s > 0 else 0.0, first)
            self._alarm.callbacks.append(self._ring)

    def _ring(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:
            return  # the paces changed after it was set
        self._catch_up()
        if (transfer := alarm.value) is None:
            self._busy_share = 0.0
        else:
            self._transfers.remove(transfer)
        # The alarm itself resumes the process, which usually starts its next task at once. That halves the events.
        self._is_ringing = True
        for resume in self._done.pop(transfer).callbacks:
            resume(alarm)
        self._is_ringing = False
        self._set_alarm()

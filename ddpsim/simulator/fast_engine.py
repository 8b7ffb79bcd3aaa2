"""The fast engine: a schedule's step time and nothing else, for the planner, which tries hundreds of layouts.

It needs no event queue. No task starts before the computations that were issued earlier have ended, so one pass over
the tasks keeps time in order, and only the collectives in flight need following. A property test holds it equal to the
SimPy engine.
"""

from collections import deque
from math import inf
from typing import NamedTuple

from ddpsim.simulator.contention import Transfer, set_paces
from ddpsim.simulator.schedule import Collective, Computation, Schedule, Stream, settled


def step_seconds(schedule: Schedule) -> float:
    """The time from one steady step to the next."""
    if schedule.host_waits:
        return settled(lambda ahead_s: _run(schedule, ahead_s)).step_s
    # A host that never waits either gets ahead for good, or sets the pace.
    return max(_run(schedule, inf).step_s, schedule.host_s)


class _Step(NamedTuple):
    step_s: float
    ahead_s: float


def _run(schedule: Schedule, ahead_s: float) -> _Step:
    network, host_s, now_s = _Network(schedule.compute_lost_share), -ahead_s, 0.0
    transfers, ended, spend = network.transfers, network.ended, network.spend
    for task in schedule.tasks:
        if type(task) is Computation:
            for earlier in task.after:
                if earlier not in ended:
                    now_s = spend(now_s, inf, 0.0, earlier)
                if earlier.awaited and ended[earlier] > host_s:
                    host_s = ended[earlier]
            issued_s = host_s + task.lead_s
            host_s += task.issue_s
            if transfers:
                if issued_s > now_s:
                    now_s = spend(now_s, issued_s - now_s, 0.0)
                now_s = spend(now_s, task.work_s, task.busy_share)
            else:
                now_s = (issued_s if issued_s > now_s else now_s) + task.work_s
        elif type(task) is Collective:
            host_s += task.issue_s
            if host_s > now_s:
                now_s = spend(now_s, host_s - now_s, 0.0) if transfers else host_s
            network.launch(task)
            if task.blocks:
                now_s = spend(now_s, inf, 0.0, task)
        if task.blocks and now_s > host_s:
            host_s = now_s
    while transfers:
        now_s = spend(now_s, inf, 0.0, transfers[0].collective)
    step_s = max(now_s, host_s)
    return _Step(step_s, step_s - host_s)


class _Network:
    """The collectives in flight, and those that are queued behind them."""

    __slots__ = ("_lost_share", "_queued", "_room", "ended", "transfers")

    def __init__(self, compute_lost_share: float) -> None:
        self.transfers: list[Transfer] = []
        self.ended: dict[Collective, float] = {}
        self._lost_share = compute_lost_share
        self._queued: dict[Stream, deque[Collective]] = {}
        self._room: dict[Stream, int] = {}

    def launch(self, collective: Collective) -> None:
        stream = collective.stream
        if stream not in self._room:
            self._queued[stream], self._room[stream] = deque(), stream.lanes
        if self._room[stream] and not self._queued[stream] and all(map(self.ended.__contains__, collective.after)):
            self._room[stream] -= 1
            self.transfers.append(Transfer(collective))
        else:
            self._queued[stream].append(collective)

    def spend(self, now_s: float, work_s: float, busy_share: float, until: Collective | None = None) -> float:
        """The time after computing for `work_s`, or `until` a collective ends. With no busy share, it only waits."""
        transfers = self.transfers
        while transfers and work_s > 0.0:
            slowdown, first, span_s = set_paces(transfers, busy_share, self._lost_share)
            if work_s * slowdown < span_s:
                span_s = work_s * slowdown
                for transfer in transfers:
                    transfer.share_left -= span_s / transfer.duration_s
                return now_s + span_s
            now_s += span_s
            work_s -= span_s / slowdown
            transfers.remove(first)
            for transfer in transfers:
                transfer.share_left -= span_s / transfer.duration_s

            ended, room = self.ended, self._room
            ended[first.collective] = now_s
            room[first.collective.stream] += 1
            for stream, queue in self._queued.items():
                while queue and room[stream] and all(map(ended.__contains__, queue[0].after)):
                    room[stream] -= 1
                    transfers.append(Transfer(queue.popleft()))
            if first.collective is until:
                return now_s
        return now_s + work_s

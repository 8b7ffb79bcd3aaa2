"""A schedule: the tasks of one rank's step, in the order in which the host issues them.

There are two types of task. A `Computation` runs on the compute stream, one at a time. A `Collective` runs on a stream
of the network, beside compute. A task starts when

1. the host has issued it,
2. its stream has room, and
3. the tasks before it have ended: every computation that was issued earlier, and the collectives in its `after`.

That is how CUDA orders a collective behind the kernels that fill its buffer. To start one earlier, issue it earlier.

The host is a clock of its own. It spends `issue_s` on each task and then goes on to the next, so it runs ahead of the
device until a task `blocks` it. Where the host is the device, as on a CPU, every `issue_s` is zero.

A schedule repeats for ever. Each step starts when all tasks of the last have ended, but the host may be ahead by then.
All ranks are alike, so one stands for all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

from ddpsim.data.timeline import SpanKind

CollectiveRole = Literal["reduction", "gather", "exchange"]
"""Of gradients, of weights, or of anything else, such as the model's own communication."""

_INSTANT_S = 1e-18
"""Stands in for zero, so that every collective has a rate."""
_SETTLED = 1e-12
_MOST_STEPS = 12


@dataclass(frozen=True, eq=False)
class Stream:
    """A queue of collectives. They start in order, and at most `lanes` of them run at once."""

    name: str
    lanes: int = 1


class Copy(NamedTuple):
    """A copy inside a computation, which only timelines show. It ends `end_s` into the computation's work."""

    end_s: float
    work_s: float
    label: str
    """The name of the parameter, if it is one's gradient that is copied."""


class Allocation(NamedTuple):
    """Bytes that a task allocates, or if they are negative frees, when it is this share of the way through."""

    part: str
    """What the memory is for, such as the activations."""
    size_bytes: int
    share: float


@dataclass(slots=True, eq=False)
class Computation:
    """Many operators as one task, so that a step has few tasks and planning is fast."""

    kind: SpanKind
    work_s: float
    """Its time on an undisturbed device."""
    busy_share: float = 1.0
    """The share of `work_s` that occupies the device. Only that share slows collectives, and is slowed by them."""
    after: Sequence["Collective"] = ()
    issue_s: float = 0.0
    lead_s: float = 0.0
    """How far into `issue_s` it counts as issued: the head start that keeps the device from catching the host up."""
    blocks: bool = False
    """The host waits for it to end."""
    label: str = ""
    copies: Sequence[Copy] = ()
    memory: Sequence[Allocation] = ()


@dataclass(slots=True, eq=False)
class Collective:
    """One collective. `contention.set_paces` says how its four times decide its speed."""

    kind: CollectiveRole
    stream: Stream
    idle_s: float
    """Its time alone."""
    busy_s: float
    """Its time beside compute that keeps the device busy."""
    link_s: float
    """The part of `idle_s` that no other collective can overlap."""
    lost_s: float
    """The time that it takes away from busy compute."""
    issue_s: float = 0.0
    after: Sequence["Collective"] = ()
    blocks: bool = False
    awaited: bool = False
    """The host waits for it too, before it issues a computation that has it in `after`."""
    label: str = ""
    params: tuple[str, ...] = ()
    size_bytes: int = 0
    """Of the parameters."""
    sent_bytes: int = 0
    """Of the tensor that travels, which may be compressed."""
    memory: Sequence[Allocation] = ()

    def make_instant(self) -> None:
        """For one that is never really sent. It keeps its place in the order."""
        self.idle_s = self.busy_s = _INSTANT_S
        self.link_s = self.lost_s = 0.0


Task = Computation | Collective


class Schedule(NamedTuple):
    tasks: list[Task]
    compute_lost_share: float = 0.0
    """The share of its speed that compute loses for as long as any collective runs."""
    host_waits: bool = False
    """Whether any task blocks the host."""
    resident_bytes: dict[str, int] | None = None
    """What each part of memory holds at the start of a step. None if the tasks do not say what they allocate."""

    @property
    def host_s(self) -> float:
        return sum([task.issue_s for task in self.tasks])


class Outcome(Protocol):
    """What an engine found for one step."""

    @property
    def step_s(self) -> float: ...

    @property
    def ahead_s(self) -> float:
        """How long before the step's end the host was done with it."""


_Outcome = TypeVar("_Outcome", bound=Outcome)


def settled(run: Callable[[float], _Outcome]) -> _Outcome:
    """Runs step after step until the host is as far ahead at the end of one as at its start.

    `run` takes the host's head start. One step is enough where the host waits for the last task.
    """
    ahead_s = 0.0
    for _ in range(_MOST_STEPS):
        outcome = run(ahead_s)
        if abs(outcome.ahead_s - ahead_s) <= _SETTLED * outcome.step_s:
            break
        ahead_s = outcome.ahead_s
    return outcome

"""Stamps taken while a step runs, and the seconds that they turn into afterwards.

A hook only takes a stamp. All arithmetic waits until the steps are over, so that they are not slowed. On a GPU each
stamp holds two moments, the device's and the host's, and a step is read once on each clock.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from ddpsim.data.workload import Exchange
from ddpsim_torch.base.cpu_time import thread_busy_s
from ddpsim_torch.base.devices import Clock, Stamp, clock_for, on_device
from ddpsim_torch.base.exchange_log import Call, listening
from ddpsim_torch.base.module_hooks import EagerOnlyHook
from ddpsim_torch.base.parameters import ddp_parameters, gradients_of, sparse_refusal
from ddpsim_torch.base.torch_internals import cuda_sleep
from ddpsim_torch.measure.own_communication import OwnCommunication

Elapsed = Callable[[Stamp, Stamp], float]
_HOLD_CYCLES = 7_000_000
"""About 4 ms: longer than the host takes from one stamp to the next, and too short to fill CUDA's launch queue."""


class TwoClocks:
    """A device's clock, whose stamps also say when the host took them."""

    def __init__(self, device_clock: Clock, host_now: Callable[[], float] = time.perf_counter) -> None:
        self.device, self.synchronize = device_clock.device, device_clock.synchronize
        self._device_clock, self._host_now = device_clock, host_now

    def now(self) -> Stamp:
        return self._device_clock.now(), self._host_now()

    def elapsed_s(self, start: Stamp, end: Stamp) -> float:
        return self._device_clock.elapsed_s(start[0], end[0])

    def host_elapsed_s(self, start: Stamp, end: Stamp) -> float:
        return float(end[1] - start[1])

    def has_reached(self, stamp: Stamp) -> bool:
        return bool(stamp[0].query())

    def hold_device(self) -> None:
        with on_device(self.device):
            cuda_sleep(_HOLD_CYCLES)


def step_clock(device: torch.device) -> Clock:
    return TwoClocks(clock_for(device)) if device.type == "cuda" else clock_for(device)


@dataclass(frozen=True)
class StampedMicrobatch:
    start: Stamp
    backward_start: Stamp
    end: Stamp
    busy_s: float
    arrivals: list[tuple[int, Stamp]]
    """Of gradients, by registration index."""
    marks: list[tuple[int, Stamp]]
    """By their position in the survey."""
    calls: list[Call]
    wrappers_work: Sequence[Any] = ()
    """What FSDP2 did meanwhile, for a measured timeline."""


@dataclass
class StampedStep:
    microbatches: list[StampedMicrobatch] = field(default_factory=list)
    clip_spans: list[tuple[Stamp, Stamp]] = field(default_factory=list)
    optimizer_spans: list[tuple[Stamp, Stamp]] = field(default_factory=list)
    held: bool = False
    """The device was held back so that it never waited for the host, which may have slowed the host."""


@dataclass(frozen=True, kw_only=True)
class Microbatch:
    """Compute times, with the model's own communication taken out."""

    forward_s: float
    backward_s: float
    busy_s: float
    ready_s: dict[int, float]
    """By registration index, in ready order. A gradient that arrives several times is ready after the last."""
    repeated: frozenset[int]
    marks_s: dict[int, float]
    """From the start of forward."""
    exchanges: tuple[Exchange, ...]


@dataclass(frozen=True)
class TimedStep:
    microbatches: list[Microbatch]
    clip_s: float
    optimizer_s: float


class Stopwatch:
    """Stamps each gradient's arrival, a few points of forward, and the model's own communication."""

    def __init__(self, model: nn.Module, clock: Clock, thawed: Iterable[nn.Parameter] = ()) -> None:
        self.clock = clock
        self.gradients = gradients_of(model, thawed)
        self.parameters = ddp_parameters(model, thawed)
        self.communication = OwnCommunication(model, clock.device)
        self.arrivals: list[tuple[int, Stamp]] = []
        self.holds_device = False
        """While set, a two-clock device is kept behind the host, so that its stamps show its own time alone."""
        self._marks: list[tuple[int, Stamp]] = []
        self._calls: list[Call] = []
        self._last_hold: Stamp = None
        self._backward_start: Stamp = None
        self._busy_before_s = 0.0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(listening(self.clock, self._calls))
            stack.enter_context(self.communication.attached())
            for index, (_, parameter) in enumerate(self.parameters):
                stack.enter_context(on_gradient(parameter, self._stamper(self.arrivals, index)))
            yield

    @contextmanager
    def marking(self, landmarks: Mapping[nn.Module, int]) -> Iterator[None]:
        """Stamps the call of each module, under its position."""
        with ExitStack() as stack:
            for module, position in landmarks.items():
                hook = EagerOnlyHook(module, self._stamper(self._marks, position))
                stack.enter_context(module.register_forward_pre_hook(hook))
            yield

    def mark(self, position: int) -> None:
        self._marks.append((position, self.clock.now()))

    def start(self) -> Stamp:
        """The stamp with which a part of the step begins."""
        self._hold_device()
        return self.clock.now()

    def leave_out(self, start: Stamp, busy_s: float = 0.0) -> None:
        """The time since `start` was not the model's."""
        self._calls.append(Call(None, 0, None, start, self.clock.now(), busy_s))

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        start, busy_before_s = self.clock.now(), thread_busy_s()
        yield
        self.leave_out(start, thread_busy_s() - busy_before_s)

    @contextmanager
    def taking_calls(self) -> Iterator[list[Call]]:
        """The communication inside is not the model's, and is in the list afterwards."""
        count, taken = len(self._calls), list[Call]()
        try:
            yield taken
        finally:
            taken += self._calls[count:]
            del self._calls[count:]

    def begin_backward(self) -> None:
        self._busy_before_s = thread_busy_s()
        self._backward_start = self.start()

    def end_backward(self, forward_start: Stamp) -> StampedMicrobatch:
        end = self.clock.now()
        busy_s = thread_busy_s() - self._busy_before_s
        stamped = StampedMicrobatch(
            forward_start, self._backward_start, end, busy_s, [*self.arrivals], [*self._marks], [*self._calls]
        )
        for stamps in (self.arrivals, self._marks, self._calls):
            stamps.clear()
        return stamped

    def refuse_sparse_gradients(self) -> None:
        """Catches those that only show in backward, such as `F.embedding(sparse=True)` makes."""
        for name, parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.layout != torch.strided:
                raise sparse_refusal(name)

    def _stamper(self, stamps: list[tuple[int, Stamp]], key: int) -> Callable[[object], None]:
        append, now = stamps.append, self.clock.now

        def stamp(_: object) -> None:
            append((key, now()))
            if self.holds_device:
                self._hold_device()

        return stamp

    def _hold_device(self) -> None:
        """Keeps one idle stretch in the device's queue that it has not begun, so that it cannot catch up."""
        clock = self.clock
        if not self.holds_device or not isinstance(clock, TwoClocks):
            return
        if self._last_hold is None or clock.has_reached(self._last_hold):
            self._last_hold = clock.now()
            clock.hold_device()
            self.leave_out(self._last_hold)


@contextmanager
def on_gradient(parameter: nn.Parameter, hook: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Hooks the arrival of the gradient, also of a parameter that is frozen just now."""
    trainable = parameter.requires_grad
    with parameter.requires_grad_().register_post_accumulate_grad_hook(hook):
        parameter.requires_grad_(trainable)
        yield


def read_step(step: StampedStep, elapsed_s: Elapsed) -> TimedStep:
    clip_s, optimizer_s = (
        sum((elapsed_s(*each) for each in spans), 0.0) for spans in (step.clip_spans, step.optimizer_spans)
    )
    return TimedStep([_read_microbatch(each, elapsed_s) for each in step.microbatches], clip_s, optimizer_s)


def _read_microbatch(stamped: StampedMicrobatch, elapsed_s: Elapsed) -> Microbatch:
    wall_s = partial(elapsed_s, stamped.start)
    # Calls from before forward, which the loop made between steps, count as made at its start.
    calls = [(call, max(wall_s(call.start), 0.0), max(wall_s(call.end), 0.0)) for call in stamped.calls]
    calls.sort(key=lambda each: each[1:])
    starts_s = [start_s for _, start_s, _ in calls]
    earlier_s = [0.0, *accumulate(end_s - start_s for _, start_s, end_s in calls)]

    def compute_s(at_s: float) -> float:
        begun = bisect_right(starts_s, at_s)
        left_s = max(calls[begun - 1][2] - at_s, 0.0) if begun else 0.0
        return max(0.0, at_s - earlier_s[begun] + left_s)

    turn_s = wall_s(stamped.backward_start)
    forward_s = compute_s(turn_s)

    def into_backward_s(at_s: float) -> float:
        return max(0.0, compute_s(at_s) - forward_s)

    ready_s: dict[int, float] = {}
    repeated = set()
    for index, stamp in stamped.arrivals:
        if (at_s := wall_s(stamp)) < 0:  # left from a backward that was not timed
            continue
        if ready_s.pop(index, None) is not None:
            repeated.add(index)
        ready_s[index] = into_backward_s(at_s)
    marks = [(position, at_s) for position, stamp in stamped.marks if (at_s := wall_s(stamp)) >= 0]
    return Microbatch(
        forward_s=forward_s,
        backward_s=into_backward_s(wall_s(stamped.end)),
        busy_s=stamped.busy_s - sum(call.busy_s for call, start_s, _ in calls if start_s >= turn_s),
        ready_s=ready_s,
        repeated=frozenset(repeated),
        marks_s={position: compute_s(at_s) for position, at_s in reversed(marks)},  # a recomputation comes second
        exchanges=tuple(
            Exchange(
                kind=call.kind,
                phase="forward" if start_s < turn_s else "backward",
                at_s=compute_s(start_s) if start_s < turn_s else into_backward_s(start_s),
                size_bytes=call.size_bytes,
                group_size=call.group_size,
            )
            for call, start_s, _ in calls
            if call.kind is not None
        ),
    )

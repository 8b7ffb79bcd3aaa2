"""Cuts a trace into training steps, on the host's timeline, and refuses one that holds none.

The profiler's own step marks may be absent or misplaced: Lightning sets them between forward and backward. So steps
are found from the work itself. A backward pass is a run of autograd nodes that accumulates gradients. A step ends
with the pass that DDP all-reduces, and with the optimizer after it. Without DDP the optimizer ends it, or else the
profiler's mark. Earlier passes are its microbatches.

Of the last `MAX_STEPS` steps, those of the most common shape count, less the first of the trace, whose start is not
known, and less leading ones that are over 20% slower than the later half.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np

from ddpsim.data.timeline import Interval
from ddpsim.errors import InputError
from ddpsim.formats.trace.device import Collective, Device, Intervals, Launched, collectives_in
from ddpsim.formats.trace.events import UNKNOWN, Event, Trace
from ddpsim.formats.trace.names import Role

MAX_STEPS = 50
"""Only the last ones of a longer trace are used."""
_WARM_UP_FACTOR = 1.2
_WHOLE_SHARE = 0.8
"""Below this share of what should be there, events were thrown away."""
_ENOUGH_SERIALS = 20
_KERNEL_ROLES = (Role.KERNEL, Role.COLLECTIVE_KERNEL)
_BOTH_ACTIVITIES = "record with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
_NOT_SHARDED = "for a script under FSDP2 use `ddpsim tune -- train.py`, or else trace the model on one device"


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """One gradient. DDP's hook runs from the end of `gradient` to `hook_end_s`."""

    gradient: Event
    hook_end_s: float


@dataclass(frozen=True, kw_only=True)
class TracedStep:
    """In host time."""

    start_s: float
    end_s: float
    passes: list[Interval]
    """The backward pass of each microbatch."""
    arrivals: list[Arrival]
    """Of the last pass."""
    buckets: list[Collective]
    used_map: Collective | None
    """The all-reduce of `find_unused_parameters`."""
    prologues: list[Interval]
    """In which DDP packs, broadcasts and unpacks the module's buffers."""
    buffers: list[Collective]
    others: list[Collective]

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for steps that do the same. Only its broadcasts tell the step in which DDP rebuilds its buckets."""
        buckets = tuple(bucket.numel for bucket in self.buckets)
        broadcasts = len(self.buffers), sum(other.call.kind == "broadcast" for other in self.others)
        return len(self.passes), tuple(self.gradient_numels), buckets, self.used_map is None, broadcasts

    @property
    def collectives(self) -> list[Collective]:
        return [*self.buckets, *filter(None, [self.used_map]), *self.buffers, *self.others]

    @property
    def gradient_numels(self) -> list[int]:
        return [arrival.gradient.numel for arrival in self.arrivals]

    @property
    def arrivals_before_buckets(self) -> list[int]:
        """How many gradients had arrived when each bucket was launched."""
        starts_s = [arrival.gradient.start_s for arrival in self.arrivals]
        return [max(bisect_right(starts_s, bucket.call.start_s), 1) for bucket in self.buckets]


class TracedTraining:
    """A trace, cut into steps."""

    def __init__(self, trace: Trace) -> None:
        _check_host_events(trace)
        self.trace = trace
        self.nodes = Intervals(trace[Role.NODE].starts_s, trace[Role.NODE].ends_s)
        self._hooks = Intervals(trace[Role.GRADIENT_NODE].starts_s, trace[Role.GRADIENT_NODE].ends_s)
        self._housekeeping = Intervals(trace[Role.HOUSEKEEPING].starts_s, trace[Role.HOUSEKEEPING].ends_s)
        self.device = Device(trace, self.nodes)
        self._collective_kernels = Launched(trace[Role.COLLECTIVE_KERNEL], trace[Role.LAUNCH])
        self.main_thread = self._find_main_thread()
        _check_device_events(trace, self.device, self.nodes, self.main_thread)

        aten = trace[Role.ATEN]
        ours = np.isin(aten.tracks, [self.main_thread, *np.unique(trace[Role.NODE].tracks)])
        self.host_busy = Intervals(aten.starts_s[ours], aten.ends_s[ours])
        passes = self._passes()
        optimizer = Intervals(trace[Role.OPTIMIZER].starts_s, trace[Role.OPTIMIZER].ends_s)
        self._has_closure = any(optimizer.covers(start_s) for start_s, _ in passes)
        """Forward and backward run inside `optimizer.step(closure)`, as under Lightning."""
        groups = self._group(passes)
        self.step_count = len(groups)
        groups = groups[-MAX_STEPS - 1 :]  # the one before the first ends where that begins
        cuts_s = self._cuts(groups)
        self.steps = [self._step(groups[i], cuts_s[i], cuts_s[i + 1]) for i in range(len(groups))[-MAX_STEPS:]]

    def length_s(self, step: TracedStep) -> float:
        return self.device.reaches(step.end_s) - self.device.reaches(step.start_s)

    def steady_steps(self) -> list[TracedStep]:
        """The steps of the usual shape, without warm-up. The first one also lacks a known start."""
        counts = Counter(step.signature for step in self.steps)
        usual = max(reversed(self.steps), key=lambda step: (counts[step.signature], len(step.arrivals)))
        steps = [step for step in self.steps[1:] if step.signature == usual.signature] or [usual]
        settled_s = median(self.length_s(step) for step in steps[len(steps) // 2 :])
        while self.length_s(steps[0]) > _WARM_UP_FACTOR * settled_s and len(steps) > 1:
            del steps[0]
        return steps

    def steps_in_turns(self, usual: TracedStep) -> list[TracedStep]:
        """The steps that train other parameters than the usual one, as a GAN's two models do."""
        own = usual.gradient_numels

        def is_other(step: TracedStep) -> bool:
            numels = step.gradient_numels
            is_cut = (step is self.steps[0] and numels == own[-len(numels) :]) or (
                step is self.steps[-1] and numels == own[: len(numels)]
            )
            sent, usually_sent = (sum(max(bucket.numel, 0) for bucket in each.buckets) for each in (step, usual))
            if len(numels) < len(own) and is_cut and step.signature not in whole:
                return False
            if UNKNOWN in own or UNKNOWN in numels:
                return len(numels) != len(own) or sent != usually_sent
            return sorted(numels) != sorted(own)

        whole = {step.signature for step in self.steps[1:-1]}
        return [step for step in self.steps if step.arrivals and is_other(step)]

    def housekeeping_end_s(self, from_s: float, to_s: float) -> float:
        """The end of the copies with which this stretch begins."""
        end_s, busy = from_s, self.host_busy
        for position in range(busy.starts_s.searchsorted(from_s), busy.starts_s.searchsorted(to_s)):
            if not self._housekeeping.covers(busy.starts_s[position]):
                break
            end_s = float(busy.ends_s[position])
        return end_s

    def _find_main_thread(self) -> int:
        for role in (Role.DDP_FORWARD, Role.PROFILER_STEP):
            if len(self.trace[role]):
                return self.trace[role][0].track
        aten = self.trace[Role.ATEN]
        forward_tracks = aten.tracks[~self.nodes.covers(aten.starts_s)]
        return int(np.bincount(forward_tracks).argmax()) if len(forward_tracks) else self.trace[Role.NODE][0].track

    def _passes(self) -> list[Interval]:
        """Runs of autograd nodes that yield gradients, with no forward operator between them."""
        aten, nodes = self.trace[Role.ATEN], self.nodes
        forward_s = aten.starts_s[(aten.tracks == self.main_thread) & ~nodes.covers(aten.starts_s)]
        firsts = np.flatnonzero(np.diff(forward_s.searchsorted(nodes.starts_s), prepend=-1))
        lasts = np.append(firsts[1:], len(nodes.starts_s)) - 1
        passes = zip(nodes.starts_s[firsts].tolist(), nodes.ends_s[lasts].tolist(), strict=True)
        # `torch.autograd.grad` runs the nodes too, but accumulates nothing.
        return [each for each in passes if self._hooks.covered_s(*each) and self._gradient_count(each)]

    def _gradient_count(self, backward: Interval) -> int:
        span = self.trace[Role.GRADIENT].span(*backward)
        return int(span.stop - span.start)

    def _group(self, passes: list[Interval]) -> list[list[Interval]]:
        """A step ends with the pass that DDP reduces; or else that the optimizer or the profiler's mark follows."""
        if not passes:
            raise InputError("has no backward pass of measurable length; record some training steps again")
        calls = (call for role in (Role.CALL, Role.NCCL) for call in self.trace[role])
        reduced_s = [call.start_s for call in calls if call.kind == "all_reduce" and self._hooks.covers(call.start_s)]
        starts_s = np.array([start_s for start_s, _ in passes])
        closing = [len(passes) - 1]
        optimized_s = self.trace[Role.OPTIMIZER].ends_s
        if self._has_closure:  # the optimizer step in which the trace began is not in it
            optimized_s = np.append(optimized_s, self.trace[Role.ZERO_GRAD].starts_s)
        for marks_s in (reduced_s, optimized_s, self.trace[Role.PROFILER_STEP].ends_s, starts_s):
            if closing := [int(i) - 1 for i in np.unique(starts_s.searchsorted(marks_s, side="right")) if i]:
                break
        groups = [passes[before + 1 : last + 1] for before, last in zip([-1, *closing], closing, strict=False)]
        # A pass for an input's gradient alone, as in an adversarial attack, is part of forward.
        return [
            [each for each in group if 2 * self._gradient_count(each) > self._gradient_count(group[-1])]
            for group in groups
        ]

    def _cuts(self, groups: list[list[Interval]]) -> list[float]:
        """Steps meet where the optimizer ends, so that each moment belongs to one of them."""
        marks, first_s = self.trace[Role.PROFILER_STEP], groups[0][0][0]
        optimized_s = np.sort(self.trace[Role.OPTIMIZER].ends_s)
        begun_s = [*marks.starts_s[marks.starts_s <= first_s], *optimized_s[optimized_s <= first_s]]
        cuts_s = [float(max(begun_s, default=self.host_busy.starts_s[:1].min(initial=first_s)))]
        updates_s = []
        for group, next_s in zip(groups, [*(group[0][0] for group in groups[1:]), np.inf], strict=True):
            end_s = group[-1][1]
            copies_back = self.trace[Role.COPY_BACK].within(end_s, next_s)
            reduced_s = max([self.housekeeping_end_s(end_s, next_s), *(copy.end_s for copy in copies_back[-1:])])
            ends_s = [reduced_s, *self._optimizer_ends_s(end_s, next_s)]
            updates_s.append(max(ends_s) - reduced_s)
            if len(groups) == 1:  # no next step takes what follows the optimizer
                ends_s += marks.ends_s[marks.ends_s >= end_s][:1].tolist()
            cuts_s.append(float(min(max(ends_s), next_s)))
        if self._has_closure and len(groups) > 1 and not updates_s[0]:
            # The first update ran inside an optimizer step that began before the trace, and so has no event.
            later = self.trace[Role.OPTIMIZER].within(cuts_s[1], groups[1][0][0])
            cuts_s[1] = min(cuts_s[1] + median(updates_s[1:]), groups[1][0][0], *(each.start_s for each in later))
        return cuts_s

    def _optimizer_ends_s(self, backward_end_s: float, next_backward_s: float) -> list[float]:
        """Of the optimizer steps that finish this backward pass, and not the next step's that the trace stops in."""
        optimizers = self.trace[Role.OPTIMIZER]
        ending = np.flatnonzero((optimizers.ends_s >= backward_end_s) & (optimizers.ends_s < next_backward_s))
        return [
            optimizer.end_s
            for optimizer in map(optimizers.__getitem__, ending.tolist())
            if optimizer.start_s <= backward_end_s
            or not (self._has_closure or self.trace[Role.DDP_FORWARD].inside(optimizer))
        ]

    def _step(self, passes: list[Interval], start_s: float, end_s: float) -> TracedStep:
        buckets: list[Collective] = []
        others: list[Collective] = []
        for collective in collectives_in(self.trace, self._collective_kernels, start_s, end_s):
            in_hook = collective.call.kind == "all_reduce" and self._hooks.covers(collective.call.start_s)
            (buckets if in_hook else others).append(collective)
        # A Gloo thread that is descheduled closes its event late, but DDP had the result when it went on.
        went_on = self.trace[Role.COPY_BACK].within(passes[-1][1], end_s)[-1:]
        for event in went_on or self.trace[Role.OPTIMIZER].within(passes[-1][1], end_s)[:1]:
            buckets = [bucket if bucket.on_gpu else bucket.ended_by(event.start_s) for bucket in buckets]
        used_map = None
        if len(buckets) > 1:
            searched = buckets[-1].dtype == "unknown" and self.trace[Role.SEARCH].within(start_s, end_s)
            if searched or buckets[-1].dtype == "int32":
                used_map = buckets.pop()
        forward_start_s = passes[-2][1] if len(passes) > 1 else start_s
        arrivals = self._arrivals(forward_start_s, *passes[-1])
        if buckets:  # DDP launches its last bucket after its last gradient
            arrivals = [a for a in arrivals if a.gradient.start_s <= buckets[-1].call.start_s] or arrivals

        prologues, buffers = [], []
        broadcasts = [collective for collective in others if collective.call.kind == "broadcast"]
        for forward in self.trace[Role.DDP_FORWARD].within(start_s, end_s):
            unpacked_s = self.housekeeping_end_s(forward.start_s, forward.end_s)
            if calls := [c for c in broadcasts if forward.start_s <= c.call.start_s <= unpacked_s]:
                prologues.append((forward.start_s, unpacked_s))
                buffers += calls
        return TracedStep(
            start_s=start_s,
            end_s=end_s,
            passes=passes,
            arrivals=arrivals,
            buckets=buckets,
            used_map=used_map,
            prologues=prologues,
            buffers=buffers,
            others=[collective for collective in others if collective not in buffers],
        )

    def _arrivals(self, forward_start_s: float, start_s: float, end_s: float) -> list[Arrival]:
        """The parameters' gradients. Autograd also accumulates for inputs that require one."""
        trace = self.trace
        arrivals = [
            Arrival(gradient=gradient, hook_end_s=max(node.end_s, gradient.end_s))
            for node in trace[Role.GRADIENT_NODE].within(start_s, end_s)
            for gradient in trace[Role.GRADIENT].inside(node)[:1]
        ]
        if trace[Role.COPY_IN].within(start_s, end_s):
            hooked = [a for a in arrivals if self.host_busy.covered_s(a.gradient.end_s, a.hook_end_s)]
            return hooked or arrivals
        # An undefined gradient has no shape.
        arrivals = [arrival for arrival in arrivals if arrival.gradient.numel != UNKNOWN] or arrivals
        # Reentrant checkpointing turns each segment's input into a leaf.
        segments = reversed(trace[Role.CHECKPOINT].within(forward_start_s, start_s))
        for segment, backward in zip(segments, trace[Role.CHECKPOINT_BACKWARD].within(start_s, end_s), strict=False):
            inside = [a for a in arrivals if backward.start_s <= a.gradient.start_s <= backward.end_s]
            if inputs := [a for a in inside if a.gradient.numel == segment.numel]:
                arrivals.remove(inputs[-1])
        return arrivals


def _check_host_events(trace: Trace) -> None:
    if not any(len(trace[role]) for role in (Role.ATEN, Role.NODE, Role.GRADIENT)):
        if len(trace[Role.KERNEL]):
            raise InputError(f"has GPU kernels but no CPU operators, which mark the gradients; {_BOTH_ACTIVITIES}")
        raise InputError("has no PyTorch operators; export a trace of some training steps from torch.profiler")
    serials = np.sort(trace.serials)
    serials = serials[np.diff(serials, prepend=UNKNOWN) > 0]  # np.unique hashes, which is far slower on millions
    if len(serials) >= _ENOUGH_SERIALS and np.mean(np.diff(serials) == 1) < _WHOLE_SHARE:
        raise _subsampled(f"it holds {len(serials)} of the {serials[-1] - serials[0] + 1} events that were numbered")
    if len(trace[Role.FSDP]):
        raise InputError(f"is a trace of FSDP, which shards gradients and has no buckets; {_NOT_SHARDED}")
    nodes, gradients = len(trace[Role.GRADIENT_NODE]), len(trace[Role.GRADIENT])
    if gradients and not len(trace[Role.NODE]):
        raise InputError(
            "has no autograd engine events, so it was filtered or is from before torch 1.10; record it again"
        )
    if nodes < _WHOLE_SHARE * gradients:
        raise _subsampled(f"only {nodes} of its {gradients} gradients have their autograd node")
    if not len(trace[Role.NODE]):
        raise InputError(
            "is an inference trace: it has no backward pass; record training steps, and not from a CUDA graph"
        )
    if not gradients:
        raise InputError(
            "has a backward pass but no AccumulateGrad events, so it was subsampled, or ran under compiled autograd "
            "or torch.autograd.grad; record plain loss.backward() and keep every event"
        )
    processes = {trace.processes[track] for track in np.unique(trace[Role.GRADIENT].tracks)}
    if len(processes) > 1:
        raise InputError(f"merges the traces of {len(processes)} processes; give one rank's file, or a folder of them")
    hooks = Intervals(trace[Role.GRADIENT_NODE].starts_s, trace[Role.GRADIENT_NODE].ends_s)
    calls = (call for role in (Role.CALL, Role.NCCL) for call in trace[role])
    if any(call.kind == "reduce_scatter" and hooks.covers(call.start_s) for call in calls):
        raise InputError(f"reduce-scatters its gradients, as FSDP and ZeRO do; {_NOT_SHARDED}")


def _check_device_events(trace: Trace, device: Device, backward: Intervals, main_thread: int) -> None:
    if not device.on_gpu:
        # Autograd has a thread of its own only for an accelerator.
        if len(trace[Role.NCCL]) or main_thread not in trace[Role.NODE].tracks:
            raise InputError(f"ran on a GPU but has no kernels for backward, only host times; {_BOTH_ACTIVITIES}")
        return
    launches = trace[Role.LAUNCH]
    launched = launches.correlations[backward.covers(launches.starts_s)]
    found = np.any([trace[role].correlated_with(launched) != UNKNOWN for role in _KERNEL_ROLES], axis=0)
    if found.mean() < _WHOLE_SHARE:
        raise _subsampled(f"only {found.sum()} of the {len(found)} launches in backward have their kernel")


def _subsampled(evidence: str) -> InputError:
    return InputError(
        f"is subsampled or has lost events: {evidence}; give the profiler's unfiltered file, of a few steps only"
    )

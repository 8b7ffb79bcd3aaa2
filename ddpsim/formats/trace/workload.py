"""One workload from the steady steps of one trace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median, pstdev

import numpy as np

from ddpsim.costs.traced import traced_all_reduce
from ddpsim.data.checks import MAX_BYTES
from ddpsim.data.clocks import HostTimes
from ddpsim.data.curve import Curve, Floats
from ddpsim.data.model import GpuSpec, OptimizerState
from ddpsim.data.overheads import DdpCosts
from ddpsim.data.workload import Exchange, Gradient, TracedRun, Workload
from ddpsim.errors import InputError
from ddpsim.formats.trace.breakdown import breakdown_of
from ddpsim.formats.trace.clocks import MeanStep, mean_step
from ddpsim.formats.trace.events import Trace
from ddpsim.formats.trace.names import ELEMENT_BYTES, Role
from ddpsim.formats.trace.sizes import Sizes, find_sizes
from ddpsim.formats.trace.steps import TracedStep, TracedTraining
from ddpsim.formats.trace.timing import OwnCollectives, Parts, StepTimes, copies_back_in, time_step, wire_times_s
from ddpsim.units import format_bytes, format_seconds

_UNSTEADY_FACTOR = 1.5
_IDLE_SHARE = 0.5


def workload_of(trace: Trace, sizes_from: Workload | None) -> Workload:
    """Every time is the mean over the middle half of the steady steps. Unlike medians, such times add up."""
    training = TracedTraining(trace)
    steps = sorted(training.steady_steps(), key=training.length_s)
    middle, outliers = len(steps) // 2, (len(steps) + 1) // 4
    usual = slice(outliers, len(steps) - outliers)
    step = steps[middle]
    if not step.arrivals:
        raise InputError(
            "has no gradient in its usual step, so it was subsampled; record it again and keep every event"
        )
    sizes = find_sizes(training, step, copies_back_in(training, step), sizes_from)
    traced = _traced_run(training, steps, steps[usual], sizes)
    all_reduce = traced_all_reduce(traced)
    own = OwnCollectives(training, steps, all_reduce, traced.world_size)
    all_times = [time_step(training, each, own) for each in steps]
    times, typical = all_times[usual], all_times[middle]
    mean = mean_step(times, traced.step_s, on_gpu=training.device.on_gpu)
    device, host = mean.device, mean.host

    earlier = len(step.passes) - 1
    busy_share = fmean(min(t.busy_s / t.elapsed.backward_s, 1.0) if t.elapsed.backward_s else 1.0 for t in times)
    ddp_kwargs = _ddp_kwargs(training, step, typical)
    batched, buffers_bytes = "batched_grad_copy" in ddp_kwargs, _buffer_sizes(step, sizes_from)
    used = _timed_gradients(sizes, mean, all_times)
    if step.used_map and len(used) == len(step.arrivals):
        used = _with_intermittent(used, step, training.steps_in_turns(step))
    gradients = (*(replace(each, ready_s=0.0, needed_s=None, host_needed_s=None) for each in sizes.unused), *used)
    return Workload(
        forward_s=device.forward_s,
        backward_s=device.backward_s,
        clip_s=device.clip_s,
        optimizer_s=device.optimizer_s,
        microbatch_s=device.earlier_microbatches_s / earlier if earlier else None,
        host=host
        and HostTimes(
            forward_s=host.forward_s,
            backward_s=host.backward_s,
            clip_s=host.clip_s,
            optimizer_s=host.optimizer_s,
            microbatch_s=host.earlier_microbatches_s / earlier if earlier else None,
            waits_after=mean.waits_after,
        ),
        gradients=gradients,
        accumulation_steps=len(step.passes),
        buffer_sizes_bytes=buffers_bytes,
        exchanges=_exchanges(typical, device),
        optimizer=_optimizer(trace, gradients) or (sizes_from.optimizer if sizes_from else None),
        frozen=sizes_from.frozen if sizes_from else (),
        busy_share=busy_share if training.device.on_gpu else None,
        spread=min(pstdev(map(training.length_s, steps)) / traced.step_s, 100) if traced.step_s else 0.0,
        device=training.device.name,
        gpu=training.device.spec if training.device.spec != GpuSpec() else None,
        compiled="whole" if len(trace[Role.COMPILED]) else None,
        origin="trace",
        detail=sizes.detail,
        ddp_kwargs=ddp_kwargs,
        ddp_costs=_ddp_costs(step, mean, sizes, batched=batched, has_buffers=bool(buffers_bytes)),
        traced=replace(
            traced, breakdown=breakdown_of(training, steps, steps[usual], all_reduce), fitted_s=mean.fitted_s
        ),
        notes=(
            *sizes.notes,
            *_turn_notes(training, step, sum(gradient.size_bytes for gradient in gradients), traced),
            *_step_notes(training, steps, traced),
            *_communication_notes(training, step, typical),
        ),
    )


def _timed_gradients(sizes: Sizes, mean: MeanStep, all_times: list[StepTimes]) -> list[Gradient]:
    """Without shapes, one of `sizes.gradients` stands for a bucket of several that the trace saw arrive."""
    lasts, firsts = np.array(sizes.arrived) - 1, np.array([0, *sizes.arrived[:-1]])
    knows_needs = all(times.knows_needs for times in all_times)

    def points(parts: Parts | None) -> list[tuple[float | None, float | None]]:
        if parts is None:
            return [(None, None)] * len(lasts)
        ready_s = np.maximum.accumulate(parts.ready_s[lasts]).clip(max=parts.backward_s)
        needed_s = np.minimum.reduceat(parts.needed_s, np.minimum(firsts, lasts)).clip(max=parts.forward_s)
        return list(zip(ready_s.tolist(), needed_s.tolist() if knows_needs else [None] * len(lasts), strict=True))

    spreads_s = np.std([times.elapsed.ready_s[lasts] for times in all_times], axis=0).tolist()
    return [
        replace(
            gradient,
            ready_s=ready_s or 0.0,
            needed_s=needed_s,
            host_ready_s=host_ready_s,
            host_needed_s=host_needed_s,
            spread_s=spread_s,
        )
        for gradient, (ready_s, needed_s), (host_ready_s, host_needed_s), spread_s in zip(
            sizes.gradients, points(mean.device), points(mean.host), spreads_s, strict=True
        )
    ]


def _with_intermittent(gradients: list[Gradient], usual: TracedStep, others: list[TracedStep]) -> list[Gradient]:
    """Marks those of a size that another step had fewer of."""
    numels = usual.gradient_numels
    skipped = {numel for other in others for numel in Counter(numels) - Counter(other.gradient_numels)}
    return [replace(g, intermittent=True) if n in skipped else g for g, n in zip(gradients, numels, strict=True)]


def _exchanges(typical: StepTimes, mean: Parts) -> tuple[Exchange, ...]:
    times_s = (
        mean.exchanges_at_s if len(mean.exchanges_at_s) == len(typical.exchanges) else typical.device.exchanges_at_s
    )
    return tuple(
        replace(exchange, at_s=min(at_s, mean.forward_s if exchange.phase == "forward" else mean.backward_s))
        for exchange, at_s in zip(typical.exchanges, times_s.tolist(), strict=True)
    )


def _optimizer(trace: Trace, gradients: Sequence[Gradient]) -> OptimizerState | None:
    """Only Adam's state follows from its name: SGD's depends on a momentum that the trace does not show."""
    if trace.optimizers not in ({"Adam"}, {"AdamW"}):
        return None
    state_bytes = min(2 * sum(gradient.size_bytes for gradient in gradients), MAX_BYTES)
    return OptimizerState(name=min(trace.optimizers), state_bytes=state_bytes)


def _traced_run(training: TracedTraining, steps: list[TracedStep], usual: list[TracedStep], sizes: Sizes) -> TracedRun:
    # A kernel runs until the last rank has joined it, so its shortest run waited least. Gloo's times vary by
    # themselves, with the CPU time that its threads get, so there the shortest run is only the luckiest.
    kernels = any(bucket.on_gpu for bucket in steps[0].buckets)
    wire_s = [times_s for step in (steps if kernels else usual) if (times_s := wire_times_s(step))]
    runs = [c.ran for step in steps for c in step.buckets + step.buffers + step.others if c.ran]
    group_size = next((bucket.group_size for bucket in steps[0].buckets), None)
    return TracedRun(
        step_s=fmean(map(training.length_s, usual)),
        world_size=group_size or training.trace.world_size,
        bucket_sizes_bytes=sizes.buckets_bytes,
        all_reduce_s=tuple(min(times_s) if kernels else fmean(times_s) for times_s in zip(*wire_s, strict=True)),
        backend=training.trace.backend,
        latency_s=min((end_s - start_s for start_s, end_s in runs), default=0.0),
    )


def _ddp_kwargs(training: TracedTraining, step: TracedStep, timing: StepTimes) -> dict[str, bool]:
    if not step.buckets:
        return {}
    batched = training.trace[Role.BATCHED_COPY]
    switches = {
        "find_unused_parameters": step.used_map is not None,
        "gradient_as_bucket_view": not len(timing.elapsed.copies_back_s),
        "batched_grad_copy": any(batched.within(a.gradient.end_s, a.hook_end_s) for a in step.arrivals),
    }
    return {keyword: True for keyword, on in switches.items() if on}


def _buffer_sizes(step: TracedStep, sizes_from: Workload | None) -> tuple[int, ...]:
    sizes = tuple(buffer.size_bytes for buffer in step.buffers if buffer.size_bytes is not None)
    shown = step.buckets and len(sizes) == len(step.buffers)
    return sizes_from.buffer_sizes_bytes if sizes_from and not shown else sizes


def _ddp_costs(step: TracedStep, mean: MeanStep, sizes: Sizes, *, batched: bool, has_buffers: bool) -> DdpCosts | None:
    if not step.buckets:
        return None

    def copy_curve(copies_s: Floats, sizes_bytes: Sequence[int], counts: list[int]) -> Curve:
        """The copies are summed up to each of `counts`."""
        each_s = copies_s if len(copies_s) == len(step.arrivals) else np.zeros(0)
        sums_s = [float(each_s[start:stop].sum()) for start, stop in pairwise([0, *counts])]
        return _line(sizes_bytes, sums_s, float(copies_s.sum()))

    device, host = mean.device, mean.host or mean.device
    gradients_bytes = [gradient.size_bytes for gradient in sizes.gradients]
    copied_in = (sizes.buckets_bytes, step.arrivals_before_buckets) if batched else (gradients_bytes, sizes.arrived)
    copy_in = copy_curve(device.copies_in_s, *copied_in)
    copy_back = copy_curve(device.copies_back_s, gradients_bytes, sizes.arrived)
    copy_count = len(copied_in[0]) + len(gradients_bytes) * bool(len(device.copies_back_s))
    return DdpCosts(
        copy_in=copy_in,
        copy_back=copy_back or copy_in,  # a trace of bucket views shows none
        copy_launch_s=float(host.copies_in_s.sum() + host.copies_back_s.sum()) / copy_count if mean.host else 0.0,
        launch_s=host.launches_s / (len(step.buckets) + bool(step.used_map)),
        search_s=host.search_s / (len(sizes.gradients) + len(sizes.unused)),
        # Buffers of unknown size cannot be simulated as broadcast, but their packing took its time all the same.
        buffers_s=host.buffers_s if has_buffers else 0.0,
        step_s=0.0 if has_buffers else host.buffers_s,
    )


def _line(sizes_bytes: Sequence[int], times_s: list[float], total_s: float) -> Curve:
    """The least-squares line with no negative term, scaled so that these sizes cost `total_s` together."""
    sizes, times = np.array(sizes_bytes, dtype=np.float64), np.array(times_s)
    if not times.any() or not sizes.var():
        return Curve(latency_s=total_s / len(sizes))
    slope = np.mean((sizes - sizes.mean()) * times) / sizes.var()
    by_size = float(np.clip(slope * sizes.sum() / times.sum(), 0, 1))
    return Curve(
        latency_s=(1 - by_size) * total_s / len(sizes), seconds_per_byte=min(by_size * total_s / sum(sizes_bytes), 1.0)
    )


def _turn_notes(training: TracedTraining, usual: TracedStep, size_bytes: int, traced: TracedRun) -> list[str]:
    others = training.steps_in_turns(usual)
    if not others:
        return []
    share = f"{len(others)} of the trace's {len(training.steps)} steps"
    whole = [step for step in others if step is not training.steps[0]] or others
    other = max(whole, key=lambda step: sum(each.signature == step.signature for each in others))
    taking = format_seconds(median(training.length_s(step) for step in whole if step.signature == other.signature))
    if usual.used_map and [bucket.numel for bucket in other.buckets] == [bucket.numel for bucket in usual.buckets]:
        return [
            f"Which parameters get a gradient varies: in {share}, such as one of {taking}, others do than in the most "
            "common step. The times are the most common step's."
        ]
    sized = [bucket.size_bytes for bucket in other.buckets] or [None]
    if None in sized:
        sized = [a.gradient.numel * ELEMENT_BYTES.get(a.gradient.dtype, 0) for a in other.arrivals]
    other_bytes = sum(max(size or 0, 0) for size in sized)
    gradients = _gradients(other) + (f" of {format_bytes(other_bytes)}" if other_bytes else "")
    return [
        f"Several models, or parts of one, take turns in this trace, and only one is read: {_gradients(usual)} of "
        f"{format_bytes(size_bytes)}, in a step of {format_seconds(traced.step_s)}. Left out are {share}, which train "
        f"{gradients} in {taking}. Each DDP module has its own buckets, so trace and plan each by itself."
    ]


def _gradients(step: TracedStep) -> str:
    return f"{len(step.arrivals)} gradient{'s' * (len(step.arrivals) > 1)}"


def _step_notes(training: TracedTraining, steps: list[TracedStep], traced: TracedRun) -> list[str]:
    notes = []
    shortest_s, longest_s = training.length_s(steps[0]), training.length_s(steps[-1])
    if len(steps) == 1:
        notes.append(
            "The times come from a single step, which may be a warm-up step; "
            "record five, with schedule(wait=10, warmup=2, active=5)."
        )
    elif longest_s > _UNSTEADY_FACTOR * shortest_s:
        notes.append(
            f"The traced steps are not steady: they take from {format_seconds(shortest_s)} to "
            f"{format_seconds(longest_s)}. The middle ones are used; find what disturbed the run, and record it again."
        )
    reaches = training.device.reaches
    busy_s = fmean(training.device.busy.covered_s(reaches(step.start_s), reaches(step.end_s)) for step in steps)
    if training.device.on_gpu and busy_s < _IDLE_SHARE * traced.step_s:
        notes.append(
            f"The GPU is busy for only {format_seconds(busy_s)} of the traced step's {format_seconds(traced.step_s)}. "
            "The profiler itself slows the host, so compare that with a step timed without it."
        )
    return notes


def _communication_notes(training: TracedTraining, step: TracedStep, timing: StepTimes) -> list[str]:
    notes = []
    kinds = Counter(collective.call.kind for collective in step.others)
    kinds.pop("other", None)
    if kinds:
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        priced = f"{len(timing.exchanges)} of them, which block compute; any other" if timing.exchanges else "none; any"
        notes.append(
            f"Each step has collectives that are not DDP's ({counts}). The cluster prices {priced} wait for them "
            "stays in the compute as traced."
        )
    if not step.buckets and (training.trace.world_size > 1 or len(training.trace[Role.DDP_FORWARD])):
        notes.append("No bucket was all-reduced during backward in this trace; plans add DDP to the step as traced.")
    optimizer_steps = len(training.trace[Role.OPTIMIZER])
    if step.buckets and 0 < 2 * optimizer_steps <= training.step_count and not training.steps_in_turns(step):
        notes.append(
            f"DDP all-reduced {training.step_count} times for {optimizer_steps} optimizer steps, so a step here is one "
            "microbatch; run all but the last under no_sync()."
        )
    return notes

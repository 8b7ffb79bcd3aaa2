"""Several timed steps, and the survey of one more, as a Workload."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, median_low
from typing import Any

import numpy as np
import torch
from torch import nn

from ddpsim.data.clocks import HostTimes
from ddpsim.data.gpus import gpu_spec_of
from ddpsim.data.model import GpuSpec
from ddpsim.data.workload import Exchange, Gradient, Workload
from ddpsim.errors import InputError
from ddpsim_torch.base.devices import device_name
from ddpsim_torch.base.parameters import buffer_sizes_of, ddp_buffers
from ddpsim_torch.base.torch_internals import uncompiled
from ddpsim_torch.measure import anatomy
from ddpsim_torch.measure.stopwatch import Microbatch, StampedStep, Stopwatch, TimedStep, TwoClocks, read_step
from ddpsim_torch.measure.survey import Survey


@dataclass(frozen=True)
class _Medians:
    """Of the steps on one clock."""

    phases_s: dict[str, Any]
    """Under the names that Workload and HostTimes share."""
    ready_s: dict[int, float]
    timing: anatomy.Timing


def summarize(
    model: nn.Module,
    stopwatch: Stopwatch,
    stamped: Sequence[StampedStep],
    survey: Survey,
    *,
    saw_backward: bool = True,
    others: Sequence[StampedStep] = (),
) -> Workload:
    """The steps all have the same number of microbatches. `others` do not, and only show what else trains."""
    clock = stopwatch.clock
    free = [step for step in stamped if not step.held]
    steps = [read_step(step, clock.elapsed_s) for step in [step for step in stamped if step.held] or free]
    host_steps = [read_step(step, clock.host_elapsed_s) for step in free] if isinstance(clock, TwoClocks) else []
    lasts = [timed.microbatches[-1] for timed in steps]
    if not any(last.ready_s for last in lasts):
        raise InputError(
            "backward gave none of the model's parameters a gradient; compute the loss from the model that you pass"
        )
    every_step = [*stamped, *others]
    used = {index for step in every_step for each in step.microbatches for index, _ in each.arrivals}
    intermittent = used - set.intersection(*(set(dict(step.microbatches[-1].arrivals)) for step in every_step))
    order = _ready_order(lasts, used, by_time=bool(intermittent))
    medians, host = _medians(steps, order, survey), _medians(host_steps, order, survey) if host_steps else None

    gradients = _gradients(model, stopwatch, survey, medians, host, lasts, intermittent)
    outside = set() if survey.reached_from_output is None else survey.arrivals.keys() - survey.reached_from_output
    count = len(steps[0].microbatches)
    ddp_kwargs, advice = _keywords_that_train(stopwatch.gradients, gradients, outside, count)
    totals_s = [
        sum(each.forward_s + each.backward_s for each in timed.microbatches) + timed.clip_s + timed.optimizer_s
        for timed in steps
    ]
    return Workload(
        name=type(uncompiled(model)).__name__,
        **medians.phases_s,
        host=HostTimes(**host.phases_s) if host else None,
        gradients=gradients,
        accumulation_steps=count,
        buffer_sizes_bytes=buffer_sizes_of(model),
        buffer_count=len(ddp_buffers(model)),
        exchanges=_exchanges(lasts, medians.phases_s),
        modules=anatomy.submodules_of(model, [each for _, each in stopwatch.parameters], survey, medians.timing),
        frozen=anatomy.frozen_weights(model, {gradient.name for gradient in gradients}),
        activations=anatomy.activations_of(survey, medians.timing, saw_backward=saw_backward),
        batch_samples=survey.batch[0] if survey.batch else None,
        batch_tokens=survey.batch.numel() if survey.batch and survey.batch_is_tokens else None,
        busy_share=_busy_share(lasts) if clock.device.type == "cpu" else None,
        spread=min(_deviation(totals_s) / (median(totals_s) or 1.0), 100.0),
        device=device_name(clock.device),
        gpu=_gpu_spec(clock.device) if clock.device.type == "cuda" else None,
        torch_version=str(torch.__version__),
        origin="profile",
        ddp_kwargs=ddp_kwargs,
        notes=(*_notes(stopwatch.gradients, lasts, intermittent), *advice),
    )


def _ready_order(lasts: Sequence[Microbatch], used: set[int], *, by_time: bool) -> list[int]:
    """The first step's, which is the one that DDP keeps. With unused parameters it keeps none, and times decide."""
    samples_s = _samples(last.ready_s for last in lasts)
    order = sorted(samples_s, key=lambda index: median(samples_s[index])) if by_time else list(samples_s)
    return [*order, *sorted(used - samples_s.keys(), reverse=True)]


def _medians(steps: Sequence[TimedStep], order: Sequence[int], survey: Survey) -> _Medians:
    lasts = [timed.microbatches[-1] for timed in steps]
    samples_s = _samples(last.ready_s for last in lasts)
    ready_s, latest_s = {}, 0.0
    for index in order:
        ready_s[index] = latest_s = max(latest_s, median(samples_s.get(index, [0.0])))
    forward_s = median(last.forward_s for last in lasts)
    backward_s = max(median(last.backward_s for last in lasts), latest_s)
    earlier_s = [[each.forward_s + each.backward_s for each in timed.microbatches[:-1]] for timed in steps]
    phases_s = {
        "forward_s": forward_s,
        "backward_s": backward_s,
        "clip_s": median(timed.clip_s for timed in steps),
        "optimizer_s": median(timed.optimizer_s for timed in steps),
        "microbatch_s": median(map(fmean, earlier_s)) if earlier_s[0] else None,
    }
    marks_s = {position: median(times_s) for position, times_s in _samples(last.marks_s for last in lasts).items()}
    return _Medians(phases_s, ready_s, anatomy.timing_of(survey, forward_s, backward_s, marks_s, ready_s))


def _samples(readings: Iterable[dict[int, float]]) -> dict[int, list[float]]:
    samples: dict[int, list[float]] = defaultdict(list)
    for reading in readings:
        for key, value in reading.items():
            samples[key].append(value)
    return dict(samples)


def _gradients(
    model: nn.Module,
    stopwatch: Stopwatch,
    survey: Survey,
    medians: _Medians,
    host: _Medians | None,
    lasts: Sequence[Microbatch],
    intermittent: set[int],
) -> tuple[Gradient, ...]:
    reads = anatomy.first_reads(survey, [gradient.name for gradient in stopwatch.gradients])
    aliases, samples_s = anatomy.aliases_of(model), _samples(last.ready_s for last in lasts)
    registered = [replace(each, aliases=aliases.get(each.name, ())) for each in stopwatch.gradients]
    used = [
        replace(
            registered[index],
            ready_s=ready_s,
            spread_s=_deviation(samples_s.get(index, ())),
            needed_s=medians.timing.forward_s(reads[index]),
            host_ready_s=host.ready_s[index] if host else None,
            host_needed_s=host.timing.forward_s(reads[index]) if host else None,
            intermittent=index in intermittent,
        )
        for index, ready_s in medians.ready_s.items()
    ]
    unused = [
        replace(registered[index], unused=True, needed_s=medians.timing.forward_s(reads[index]))
        for index, (_, parameter) in enumerate(stopwatch.parameters)
        if index not in medians.ready_s and parameter.requires_grad
    ]
    return (*used, *unused)


def _keywords_that_train(
    registered: Sequence[Gradient], gradients: Sequence[Gradient], outside: set[int], accumulation_steps: int
) -> tuple[dict[str, Any], list[str]]:
    """DDP's search for unused parameters starts from the model's output, and fails if one that it missed is used."""
    varies = any(gradient.intermittent for gradient in gradients)
    searching = {"find_unused_parameters": True} if varies else {}
    if not outside or not (varies or any(gradient.unused for gradient in gradients)):
        return searching, []
    fault = (
        f"{_named(registered, outside)} got a gradient that does not come through the model's output, as happens in "
        "the loss or under reentrant checkpointing. Other parameters go unused, and with find_unused_parameters=True "
        'DDP then fails with "Expected to mark a variable ready only once".'
    )
    way_out = "Freeze the unused parameters, or compute everything inside forward and use use_reentrant=False."
    if varies or accumulation_steps > 1:  # static_graph cannot follow a changing graph, and fails under no_sync
        return searching, [f"{fault} No keyword avoids that. {way_out}"]
    instead = "Plans use static_graph=True instead, so every step must use the same parameters."
    return {"static_graph": True}, [f"{fault} {instead}"]


def _exchanges(lasts: Sequence[Microbatch], phases_s: dict[str, Any]) -> tuple[Exchange, ...]:
    """The commonest sequence of calls, each with its median size and time."""
    usual = Counter(map(_call_sequence, lasts)).most_common(1)[0][0]
    return tuple(
        replace(
            same[0],
            at_s=min(median(each.at_s for each in same), phases_s[f"{same[0].phase}_s"]),
            size_bytes=median_low(each.size_bytes for each in same),
        )
        for same in zip(*(last.exchanges for last in lasts if _call_sequence(last) == usual), strict=True)
    )


def _call_sequence(microbatch: Microbatch) -> tuple[object, ...]:
    return tuple((each.kind, each.phase, each.group_size) for each in microbatch.exchanges)


def _busy_share(lasts: Sequence[Microbatch]) -> float:
    return min(max(median(last.busy_s / last.backward_s if last.backward_s else 1.0 for last in lasts), 0.0), 1.0)


def _deviation(samples: Sequence[float]) -> float:
    return float(np.std(samples, ddof=1)) if len(samples) > 1 else 0.0


def _gpu_spec(device: torch.device) -> GpuSpec:
    card = torch.cuda.get_device_properties(device)
    return replace(
        gpu_spec_of(card.name) or GpuSpec(), memory_bytes=card.total_memory, multiprocessors=card.multi_processor_count
    )


def _named(registered: Sequence[Gradient], indices: set[int]) -> str:
    first = repr(registered[min(indices)].name)
    return first if len(indices) == 1 else f"{first} and {len(indices) - 1} more"


def _notes(registered: Sequence[Gradient], lasts: Sequence[Microbatch], intermittent: set[int]) -> Iterator[str]:
    if repeated := {index for last in lasts for index in last.repeated}:
        yield (
            f"{_named(registered, repeated)} got a gradient more than once in one backward, as a shared parameter does "
            "under reentrant checkpointing; the last arrival counts. Stock DDP then fails or leaves the ranks with "
            "different gradients: use checkpoint(..., use_reentrant=False), or static_graph=True."
        )
    if intermittent:
        yield (
            f"{_named(registered, intermittent)} got a gradient in some steps only, so DDP needs "
            "find_unused_parameters=True, and fails under static_graph=True. The times are those of the steps that "
            "used them."
        )
    elif len({tuple(last.ready_s) for last in lasts}) > 1:
        yield (
            "Gradients became ready in a different order from step to step. DDP keeps the order of its first step, "
            "so its buckets may differ from the planned ones."
        )
    if len(set(map(_call_sequence, lasts))) > 1:
        yield "The model's own communication differed from step to step; the commonest sequence of calls is kept."

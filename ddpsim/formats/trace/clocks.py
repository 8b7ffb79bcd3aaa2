"""The mean step on the device's clock and on the host's, such that the two together give the traced step.

A workload lets the host wait for the GPU only at the end of a phase. A real step may also wait in the middle of one,
and the GPU then idles for longer than the two clocks explain. That share of its idle time stays in its times.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple, get_args

import numpy as np

from ddpsim.data.clocks import Phase, Work, steady_step_s
from ddpsim.formats.trace.timing import Parts, StepTimes

_TOLERANCE = 0.02
_CLOSE = 0.002
_HALVINGS = 12


class MeanStep(NamedTuple):
    device: Parts
    host: Parts | None
    """None on the CPU, which has one clock."""
    waits_after: tuple[Phase, ...] = ()
    fitted_s: float = 0.0
    """What that idle time adds to the step."""


def mean_step(times: Sequence[StepTimes], step_s: float, *, on_gpu: bool) -> MeanStep:
    elapsed = _mean([each.elapsed for each in times])
    if not on_gpu:
        return MeanStep(elapsed, None)
    working, host = _mean([each.device for each in times]), _mean([each.host for each in times])
    # A workload has only the host's time for packing buffers, so the GPU's copies count as forward.
    elapsed = elapsed._replace(forward_s=elapsed.forward_s + working.buffers_s)
    working = working._replace(forward_s=working.forward_s + working.buffers_s)
    target_s = step_s - fmean(each.waits_s for each in times)
    votes = Counter(phase for each in times for phase in each.host_waits_after)
    waits_after = tuple(phase for phase in get_args(Phase) if 2 * votes[phase] > len(times))
    # Moved to the end of a phase, a wait can cost more than it did.
    while waits_after and _step_s(working, host, waits_after) > (1 + _TOLERANCE) * step_s:
        waits_after = waits_after[1:]

    def with_idle_time(share: float) -> Parts:
        return Parts(*(own + share * (whole - own) for own, whole in zip(working, elapsed, strict=True)))._replace(  # type: ignore[operator]
            copies_in_s=working.copies_in_s, copies_back_s=working.copies_back_s
        )

    low, high = 0.0, 1.0 if _step_s(working, host, waits_after) < (1 - _CLOSE) * target_s else 0.0
    for _ in range(_HALVINGS if high else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if _step_s(with_idle_time(middle), host, waits_after) < target_s else (low, middle)
    fitted = with_idle_time(high)
    fitted_s = _step_s(fitted, host, waits_after) - _step_s(working, host, waits_after)
    return MeanStep(fitted, host, waits_after, max(float(fitted_s), 0.0))


def _mean(each: Sequence[Parts]) -> Parts:
    """Of lists that differ in length between steps, those as long as the middle step's count."""

    def mean(values: Sequence[Any]) -> Any:
        shape = np.shape(values[len(values) // 2])
        result = np.mean([value for value in values if np.shape(value) == shape], axis=0)
        return result if shape else float(result)

    return Parts(*map(mean, zip(*each, strict=True)))


def _step_s(device: Parts, host: Parts, waits_after: Sequence[Phase]) -> float:
    """The step that these clocks give, with DDP's own work and with collectives that take no time."""
    device_in_s, host_in_s = (np.cumsum(each.copies_in_s) if len(each.copies_in_s) else 0.0 for each in (device, host))
    ready = zip(device.ready_s + device_in_s, host.ready_s + host_in_s, strict=True)
    forward = Work.of(device.forward_s, host.forward_s, zip(device.needed_s, host.needed_s, strict=True))
    backward = Work.of(
        device.backward_s + device.copies_in_s.sum(), host.backward_s + host.copies_in_s.sum() + host.launches_s, ready
    )
    phases: dict[Phase, Work] = {
        "forward": Work.of(0.0, host.buffers_s)
        .then(Work.of(device.earlier_microbatches_s, host.earlier_microbatches_s))
        .then(forward)
        .then(Work.of(0.0, host.search_s)),
        "backward": backward.then(Work.of(device.copies_back_s.sum(), host.copies_back_s.sum())),
        "optimizer": Work.of(device.clip_s, host.clip_s).then(Work.of(device.optimizer_s, host.optimizer_s)),
    }
    return steady_step_s(phases, waits_after)

"""Every verdict, of a plan and of advice: what to do, and what limits the step."""

from collections.abc import Sequence

import numpy as np

from ddpsim.data.advice import MemoryLimit, Option
from ddpsim.data.overheads import spelled
from ddpsim.data.plan import BEST_CAP, DEFAULT, YOUR_SETTING, Baseline, Plan
from ddpsim.data.settings import BASELINE, BucketSettings
from ddpsim.data.timeline import Timeline
from ddpsim.simulator.results import CriticalPath
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.base import AnyStrategy
from ddpsim.units import format_bytes, format_seconds

WORTHWHILE_GAIN = 0.01
"""Less than this cannot be told from noise in a real run."""
_LARGE_GAIN = 0.06
"""A switch that gains this much leads the verdict."""
_MINOR_SHARE = 0.05
"""Of the step. Communication that takes no more than this does not limit it."""
_HOST_BOUND_IDLE_SHARE = 0.15
_HOST_BOUND_BUSY_SHARE = 0.5
_SMALL_GAIN = 0.05


def title_of(strategy: str, *, first: bool = False) -> str:
    """Its name inside a sentence, or as the `first` word of one."""
    title = STRATEGIES[strategy].title
    return title[0].upper() + title[1:] if first else title


def needs(step: Plan | Timeline) -> str:
    return f"needs {format_bytes(step.peak_memory_bytes or 0)}"


def current_of(plan: Plan) -> Baseline:
    """What the user runs now."""
    return next((each for each in plan.baselines if each.name == YOUR_SETTING), plan.baseline(DEFAULT))


def keeps_buckets(plan: Plan) -> bool:
    """Whether this is a DDP plan that advises no other buckets than the script has."""
    return plan.strategy == BASELINE and _gain(plan.step_s, current_of(plan).step_s) <= WORTHWHILE_GAIN


def against_current_caps(plan: Plan, best_s: float) -> str:
    """The verdict of a DDP plan. `best_s` is the fastest step that was found, chosen or not."""
    chosen, best_cap, current = plan.settings, plan.baseline(BEST_CAP), current_of(plan)
    assert isinstance(chosen, BucketSettings)
    step_s, now = plan.step_s, "DDP's default" if current.name == DEFAULT else current.name
    if not keeps_buckets(plan):
        saving = _saving(step_s, current.step_s, now)
        if not chosen.describe_caps():
            return f"Go back to DDP's default buckets: {saving}"
        if not chosen.bucket_cap_mb_list:
            return f"Set bucket_cap_mb={chosen.bucket_cap_mb!r}: {saving}"
        cap, gap = f"bucket_cap_mb={best_cap.cap_kwargs['bucket_cap_mb']!r}", -_gain(best_cap.step_s, step_s)
        alternative = f" Plain {cap} is only {_percent(gap)} slower." if gap < 2 * WORTHWHILE_GAIN else ""
        return f"Use {_buckets(plan)}: {saving}{alternative}"

    switch = min(plan.switches, key=lambda each: each.step_s, default=None)
    switch_gain = _gain(switch.step_s, current.step_s) if switch else 0.0
    if switch and switch_gain > _LARGE_GAIN:
        saving = _saving(switch.step_s, current.step_s, now)
        return f"Keep the buckets, and set {switch.change} ({switch.caveat}): {saving}"
    if (gain := _gain(best_s, current.step_s)) <= 1e-9:
        reason = f"no buckets were found that beat {now}."
    elif gain <= WORTHWHILE_GAIN:
        reason = f"the best buckets that were found save only {_percent(gain)} over {now}."
    else:
        reason = (
            f"the best buckets save {_percent(gain)} over {now} in simulation, which is less than a prediction from "
            "these inputs can resolve."
        )
    if switch and switch_gain > 2 * WORTHWHILE_GAIN:
        return f"Change nothing in the buckets: {reason} Setting {switch.change} may save {_percent(switch_gain)}."
    return f"Change nothing: {reason}"


def against_ddp(plan: Plan, best_ddp: Plan, resolution: float) -> str:
    """The verdict of any other strategy's plan, which is held against the best that DDP can do."""
    what, step_s, ddp = title_of(plan.strategy), plan.step_s, format_seconds(best_ddp.step_s)
    if (gain := _gain(step_s, best_ddp.step_s)) > max(resolution, WORTHWHILE_GAIN):
        return f"Use {what} with {_buckets(plan)}: {_saving(step_s, best_ddp.step_s, 'the best DDP plan')}"
    how = "DDP is faster" if gain < 0 else "DDP is about as fast"
    times = f"its best plan takes {ddp}, and {what} {format_seconds(step_s)}"
    return f"{how}: {times}. Shard only if DDP does not fit in memory."


def among_options(best: Option | None, options: Sequence[Option], leanest: Option, limit: MemoryLimit | None) -> str:
    usable = format_bytes(limit.usable_bytes) if limit else ""
    ddp = options[0]
    if best is None:
        return (
            f"Nothing fits: even {title_of(leanest.strategy)} {needs(leanest.plan)} on each rank, "
            f"and there is room for {usable}."
        )
    if best is ddp:
        others = [option for option in options[1:] if option.fits is not False]
        return f"Use DDP{': no other strategy is faster' if others else ''}. {ddp.plan.verdict}"
    text = f"Use {title_of(best.strategy)}: a step takes {format_seconds(best.step_s)}"
    if ddp.fits is False:
        return (
            f"{text} and {needs(best.plan)} on each rank. "
            f"DDP does not fit: it {needs(ddp.plan)}, and there is room for {usable}."
        )
    text += f" instead of {format_seconds(ddp.plan.default_step_s)} with DDP's default"
    if ddp.step_s < ddp.plan.default_step_s:
        text += f", or {format_seconds(ddp.step_s)} with its best buckets"
    if (gain := -_gain(ddp.step_s, best.step_s)) < _SMALL_GAIN:
        return f"{text}. DDP is only {gain:.1%} slower, so staying with it costs little."
    return f"{text}."


def _gain(step_s: float, other_s: float) -> float:
    return 1 - step_s / other_s if other_s else 0.0


def _saving(step_s: float, other_s: float, other: str) -> str:
    return (
        f"the step takes {format_seconds(step_s)} instead of {format_seconds(other_s)}, "
        f"{_gain(step_s, other_s):.1%} less than with {other}."
    )


def _buckets(plan: Plan) -> str:
    noun = STRATEGIES[plan.strategy].bucket_noun
    return f"one {noun}" if len(plan.buckets) == 1 else f"these {len(plan.buckets)} {noun}s"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "a fraction of 0.1%"


def limit(strategy: AnyStrategy, timeline: Timeline, path: CriticalPath) -> str:
    """Names whatever takes most of the critical path beside compute."""
    workload, step = strategy.workload, format_seconds(timeline.step_s)
    minor_s = _MINOR_SHARE * timeline.step_s + 1e-12
    exchanges_s, buckets_s = path.seconds_in("exchange"), path.seconds_in("reduction", "gather")
    communicating_s = min(exchanges_s + buckets_s, timeline.exposed_s)
    if workload.host and path.idle_s > max(communicating_s, _HOST_BOUND_IDLE_SHARE * timeline.step_s):
        return (
            f"The step is host-bound: the GPU waits for the CPU to issue its work for {format_seconds(path.idle_s)} "
            f"of {step}, so buckets will not help. A larger batch, torch.compile or CUDA graphs would."
        )
    if communicating_s <= minor_s:
        on_gpu = workload.device not in (None, "cpu")
        if on_gpu and strategy.busy_share < _HOST_BOUND_BUSY_SHARE:
            return (
                f"The step is host-bound: the GPU is busy for only {strategy.busy_share:.0%} of backward and "
                "waits for the CPU to issue work, so buckets will not help."
            )
        little = f"only {format_seconds(communicating_s)}" if communicating_s > 1e-12 else "none"
        idle = f", and the GPU waits for the host for {format_seconds(path.idle_s)}" if path.idle_s > minor_s else ""
        return f"Compute limits the step: {little} of its {step} is exposed communication{idle}."
    blocked_s = sum(span.end_s - span.start_s for span in timeline.spans if span.kind == "exchange")
    if exchanges_s and blocked_s > communicating_s / 2:
        return (
            f"Communication other than gradients limits the step: it blocks compute for {format_seconds(blocked_s)} "
            f"of {step}, and no bucket can hide that."
        )
    return _late_gradient(strategy, communicating_s) or _link_limit(strategy, timeline, communicating_s, blocked_s)


def _late_gradient(strategy: AnyStrategy, exposed_s: float) -> str | None:
    """Where one tensor is exposed for most of that time even if it is sent alone, on a free link."""
    workload = strategy.workload
    used = [gradient for gradient in workload.gradients if not gradient.unused]
    prices = strategy.collective_prices().values()
    sizes = [gradient.size_bytes * strategy.wire_share(gradient.dtype) for gradient in used]
    # Every size pays the latency, so that is not the tensor's doing.
    alone_s = sum(price.times.over(sizes) - price.times.floor_s for price in prices)
    left_s = [workload.backward_s - gradient.ready_s for gradient in used]
    late_s = alone_s - np.array(left_s) * strategy.pass_scale
    if late_s[worst := int(late_s.argmax())] <= exposed_s / 2:
        return None
    gradient, which = used[worst], "the last gradient" if worst == len(used) - 1 else "the gradient"
    is_at_end = left_s[worst] <= 0.02 * workload.backward_s
    when = "when backward ends" if is_at_end else f"{format_seconds(left_s[worst])} before backward ends"
    return (
        f"One tensor limits the step: {which}, {gradient.name} ({format_bytes(gradient.size_bytes)}), is ready only "
        f"{when}, and no bucket can hide or split it. It accounts for {format_seconds(min(late_s[worst], exposed_s))} "
        f"of the {format_seconds(exposed_s)} of exposed communication."
    )


def _link_limit(strategy: AnyStrategy, timeline: Timeline, exposed_s: float, blocked_s: float) -> str:
    workload, exposed = strategy.workload, format_seconds(exposed_s)
    names = " and ".join(f"{spelled(kind)}s" for kind in strategy.collective_prices())
    cover, cover_s = "backward", workload.backward_s
    if timeline.gathers:
        cover, cover_s = "forward and backward", workload.forward_s + workload.backward_s
    link_s = timeline.communication_s - blocked_s
    if link_s - cover_s > exposed_s / 2:
        return (
            f"The network limits the step: {names} take {format_seconds(link_s)} and {cover} only "
            f"{format_seconds(cover_s)}, so {exposed} stays exposed."
        )
    if timeline.gathers:
        return (
            f"The first layers limit the step: their gradients come too late, and their weights are needed too soon, "
            f"for compute to hide {exposed} of {names}."
        )
    return f"The last gradients limit the step: they come too late for backward to hide {exposed} of all-reduce."

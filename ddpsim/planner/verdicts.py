"""Every verdict: which plan to use, in one function, and the sentences that say so and what limits the step.

The terminal, JSON, notebooks, the report and `tune` all take the choice from `recommended`.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ddpsim.data.advice import Option, leanest_of
from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.overheads import spelled
from ddpsim.data.plan import BEST_CAP, DEFAULT, YOUR_SETTING, Baseline, Lever, Plan
from ddpsim.data.settings import BASELINE, BucketSettings
from ddpsim.data.timeline import Interval, Timeline
from ddpsim.planner.ties import is_exact, resolution_within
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


def recommended(plans: Iterable[Plan]) -> Plan | None:
    """The plan to use, of one for each strategy. None if none fits in memory.

    DDP comes first, then stock PyTorch's other strategies, and ddpsim's own last. A later plan wins only by a gain that
    the prediction can resolve.
    """
    fitting = [plan for plan in plans if plan.fits is not False]
    best = None
    for plan in sorted(fitting, key=lambda plan: (plan.strategy != BASELINE, not STRATEGIES[plan.strategy].is_stock)):
        if best is None or _gain(plan.step_s, best.step_s) > max(_resolution(plan), _resolution(best)):
            best = plan
    return best


def _resolution(plan: Plan) -> float:
    if is_exact(plan.cluster) or plan.step_range_s is None:
        return WORTHWHILE_GAIN
    return resolution_within(plan.step_range_s, plan.step_s)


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


def advised_switch(plan: Plan) -> Lever | None:
    """The switch that leads a DDP plan's verdict, where that gains much and other buckets do not."""
    switch = min(plan.switches, key=lambda each: each.step_s, default=None)
    leads = switch and keeps_buckets(plan) and _gain(switch.step_s, current_of(plan).step_s) > _LARGE_GAIN
    return switch if leads else None


def advised_range_s(plan: Plan) -> Interval | None:
    """Of the step that the verdict promises. A switch's is as uncertain as the plan's."""
    if not (switch := advised_switch(plan)) or plan.step_range_s is None:
        return plan.step_range_s
    low_s, high_s = (seconds * switch.step_s / plan.step_s for seconds in plan.step_range_s)
    return low_s, high_s


def too_large(plan: Plan) -> str | None:
    """The verdict and the warning of a plan that does not fit."""
    if plan.fits is not False:
        return None
    return (
        f"This plan does not fit in memory: it {needs(plan)} on each rank, and {_room(plan)}. "
        "`ddpsim advise` finds what does fit."
    )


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

    if switch := advised_switch(plan):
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
    switch = min(plan.switches, key=lambda each: each.step_s, default=None)
    if switch and (switch_gain := _gain(switch.step_s, current.step_s)) > 2 * WORTHWHILE_GAIN:
        return f"Change nothing in the buckets: {reason} Setting {switch.change} may save {_percent(switch_gain)}."
    return f"Change nothing: {reason}"


def against_own_setting(plan: Plan, changes: str) -> str:
    """The verdict for a job that was recorded under the plan's strategy."""
    if not changes:
        return f"Change nothing: no setting that fits in memory was found to make {title_of(plan.strategy)} faster."
    return f"{changes[0].upper()}{changes[1:]}: {_saving(plan.step_s, current_of(plan).step_s, YOUR_SETTING)}"


def against_ddp(plan: Plan, ddp: Plan) -> str:
    """The verdict of any other strategy's plan, which is held against the best that DDP can do."""
    what, step = title_of(plan.strategy), format_seconds(plan.step_s)
    if ddp.fits is False:
        return f"Use {what} with {_buckets(plan)}: the step takes {step}. {_ddp_is_too_large(ddp)}"
    if plan.workload.param_dtype:
        return f"Use {what} with {_buckets(plan)}: the step takes {step}. DDP cannot keep master weights."
    if recommended([ddp, plan]) is plan:
        return f"Use {what} with {_buckets(plan)}: {_saving(plan.step_s, ddp.step_s, 'the best DDP plan')}"
    how = "DDP is faster" if ddp.step_s < plan.step_s else "DDP is about as fast"
    return (
        f"{how}: its best plan takes {format_seconds(ddp.step_s)}, and {what} {step}. Use {what} only to save memory."
    )


def among_options(best: Plan | None, options: Sequence[Option]) -> str:
    """The verdict of advice. `best` is what `recommended` chose."""
    if best is None:
        leanest = leanest_of(options).plan
        return f"Nothing fits: even {title_of(leanest.strategy)} {needs(leanest)} on each rank, and {_room(leanest)}."
    fitting = [option.plan for option in options if option.fits is not False]
    fastest, tie = min(fitting, key=lambda plan: plan.step_s), ""
    if fastest.step_s < best.step_s:
        gain = _percent(_gain(fastest.step_s, best.step_s))
        tie = f"{title_of(fastest.strategy)} saves {gain}, which is less than the prediction can resolve"
    if best.strategy == BASELINE:
        reason = f": {tie or 'no other strategy is faster'}" if len(fitting) > 1 else ""
        return f"Use DDP{reason}. {best.verdict}"

    text = f"Use {title_of(best.strategy)}: a step takes {format_seconds(best.step_s)}"
    ddp = next((option.plan for option in options if option.strategy == BASELINE), None)
    if ddp is None:
        text += "."
    elif ddp.fits is False:
        text += f" and {needs(best)} on each rank. {_ddp_is_too_large(ddp)}"
    else:
        text += f" instead of {format_seconds(ddp.default_step_s)} with DDP's default"
        text += f", or {format_seconds(ddp.step_s)} with its best buckets." if ddp.step_s < ddp.default_step_s else "."
    return f"{text} {tie[0].upper()}{tie[1:]}." if tie else text


def _ddp_is_too_large(ddp: Plan) -> str:
    return f"DDP does not fit: it {needs(ddp)}, and {_room(ddp)}."


def _room(plan: Plan) -> str:
    limit = MemoryLimit.of(plan.workload)
    return f"there is room for {format_bytes(limit.usable_bytes if limit else 0)}"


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
    costs = strategy.collective_costs().values()
    sizes = [gradient.size_bytes * strategy.wire_share(gradient.dtype) for gradient in used]
    # Every size pays the latency, so that is not the tensor's doing.
    alone_s = sum(cost.times.over(sizes) - cost.times.floor_s for cost in costs)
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
    names = " and ".join(f"{spelled(kind)}s" for kind in strategy.collective_costs())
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

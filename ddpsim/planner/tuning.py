"""`tune`'s one verdict: what the measurement of a plan lets it recommend.

A change must earn its place twice. The prediction has to resolve its gain for it to be measured at all, and then the
measurement has to. Otherwise the script stays as it is. Between two confirmed gains, DDP's wins unless the other is
confirmed over it too.
"""

from dataclasses import replace

from ddpsim.data.plan import BEST_DDP, DEFAULT, PLAN, Plan
from ddpsim.data.settings import BASELINE, BucketSettings
from ddpsim.data.validation import DEFAULT_ROUNDS, Speedup, Trial, Validation
from ddpsim.planner.verdicts import current_of, title_of
from ddpsim.strategies.simulation import simulate_settings
from ddpsim.units import format_seconds


def winner_of(validation: Validation) -> Trial:
    """The trial to train with. It is the `rival`, which is what the user has now, unless another is sure to gain."""
    now, trials = validation.trial(validation.rival), {trial.name: trial for trial in validation.trials}

    def gains(trial: Trial, over: Trial) -> bool:
        is_same = trial.name == PLAN and over.name in validation.same_buckets_as
        return not is_same and _speedup(trial, over).outcome(validation.rounds) == "confirmed"

    if validation.failures:
        return now
    best = now
    for trial in (trials[name] for name in (DEFAULT, BEST_DDP, PLAN) if name in trials and name != now.name):
        if gains(trial, now) and (best is now or gains(trial, best)):
            best = trial
    return best


def verdict_of(validation: Validation) -> str:
    """What to do, what it gains and how sure that is. The validation must hold its plan."""
    winner, now, tested = winner_of(validation), validation.trial(validation.rival), validation.trial(PLAN)
    assert validation.plan is not None
    if winner is not now:
        ratio, (low, high) = _speedup(winner, now)
        return (
            f"Use {called(winner, validation)}: a step took {format_seconds(winner.measured_s)} instead of "
            f"{format_seconds(now.measured_s)}, {1 - 1 / ratio:.1%} less (95% interval {1 - 1 / low:.1%} to "
            f"{1 - 1 / high:.1%})."
        )
    what = called(tested, validation)
    times = f"{format_seconds(tested.measured_s)} a step against {format_seconds(now.measured_s)} now"
    if validation.failures:
        return f"Change nothing: the plan failed its validation. {validation.failures[0]}"
    if now.name in validation.same_buckets_as:
        return f"Change nothing: a step took {format_seconds(now.measured_s)}, and no plan is predicted to gain."
    if _speedup(tested, now).outcome(validation.rounds) == "slower":
        return f"Change nothing: {what} ran slower, {times}."
    if validation.rounds < DEFAULT_ROUNDS:
        return f"Change nothing: {what} took {times}, but telling a gain from noise takes {DEFAULT_ROUNDS} rounds."
    return f"Change nothing: {what} took {times}, which {validation.rounds} rounds could not tell apart."


def called(trial: Trial, validation: Validation) -> str:
    """Its name inside a sentence."""
    if trial.name == PLAN and validation.plan is not None and validation.plan.strategy != BASELINE:
        return title_of(validation.plan.strategy)
    if trial.name in (PLAN, BEST_DDP):
        return "DDP with the planned buckets"
    return "DDP's default buckets" if trial.name == DEFAULT else trial.name


def plan_to_run(validation: Validation, ddp: Plan) -> Plan:
    """The plan that `run` needs to do as the verdict says. `ddp` is the best DDP plan."""
    assert validation.plan is not None
    assert isinstance(ddp.settings, BucketSettings)
    winner = winner_of(validation)
    if winner.name == PLAN:
        return validation.plan
    if winner.name == BEST_DDP:
        return replace(ddp, verdict=verdict_of(validation))
    kept = current_of(ddp) if winner.name == validation.rival else ddp.baseline(DEFAULT)
    settings = ddp.settings.with_caps(**kept.cap_kwargs)
    if settings == validation.plan.settings:
        return validation.plan
    step = simulate_settings(ddp.workload, ddp.cluster, settings, PLAN, torch_version=ddp.torch_version)
    return replace(
        ddp,
        settings=settings,
        step_s=step.step_s,
        step_range_s=step.step_range_s,
        peak_memory_bytes=step.peak_memory_bytes,
        buckets=step.buckets,
        stressed_s=dict(kept.stressed_s),
        switches=(),
        verdict=verdict_of(validation),
    )


def _speedup(trial: Trial, over: Trial) -> Speedup:
    """Within each round where that was kept, and else from the far ends of both intervals against the default."""
    if trial.name == PLAN and over.plan_speedup is not None:
        return over.plan_speedup
    (low, high), (other_low, other_high) = trial.speedup_interval, over.speedup_interval
    return Speedup(trial.speedup / over.speedup, (low / other_high, high / other_low))

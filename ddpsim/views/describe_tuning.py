"""`tune`'s short answer: what to do, what it gains, how sure that is, and what to type next."""

from ddpsim.data.advice import Advice
from ddpsim.data.plan import BEST_CAP, BEST_DDP, PLAN, Plan
from ddpsim.data.settings import BASELINE
from ddpsim.data.validation import Validation
from ddpsim.planner import verdicts
from ddpsim.planner.tuning import called, verdict_of, winner_of
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.units import format_seconds
from ddpsim.views.description import Description, Table, counted, format_change


def describe_tuning(
    plan: Plan, validation: Validation, advice: Advice | None, *, run_command: str | None = None
) -> Description:
    """`plan` is the one that was written. A script that `run` can give it to has a `run_command`."""
    winner, now = winner_of(validation), validation.trial(validation.rival)
    tested = validation.plan or plan
    needs_wrapper = isinstance(plan.settings, DdpSettings) and plan.settings.needs_hook(plan.workload)
    is_usable = winner.name == PLAN or (run_command is not None and winner is not now)
    code = (run_command or plan.code()) if is_usable or (needs_wrapper and validation.passed) else ""
    shown = [
        trial
        for trial in validation.trials
        if trial in (now, winner) or trial.name not in (BEST_CAP, *validation.same_buckets_as)
        if not (trial.name == PLAN and now.name in validation.same_buckets_as)
    ]
    rows = [
        (
            called(trial, validation) + (" (now)" if trial is now else ""),
            format_seconds(trial.measured_s),
            "" if trial is now else format_change(now.speedup, trial.speedup),
        )
        for trial in sorted(shown, key=lambda trial: (trial is not now, trial.name == PLAN, trial.name == BEST_DDP))
    ]
    how = [f"The predictions were within {abs(validation.worst_trial.error):.1%} of these times."]
    if validation.is_replay:
        how = ["These times are of a replay, which sends the real gradients' sizes but waits instead of computing."]
    if passed := [check.name.lower() for check in validation.checks if check.passed]:
        how.append(f"Checks passed: {', '.join(passed)}.")
    if validation.noisy:
        how.append(f"The machine was noisy: steps varied by {validation.noise:.0%}, which hides small gains.")
    link = f" behind {validation.link} links" if validation.link else ""
    return Description(
        title=f"Tuned {validation.name} on {counted(validation.world_size, f'{validation.backend} rank')}{link}",
        headline=[verdict_of(validation)],
        code=code,
        failures=validation.failures[1:],
        tables=[Table(title="Measured", columns=("Setting", "Step", "vs now"), rows=rows)] if len(rows) > 1 else [],
        levers=_predicted_gains(tested, advice, run_command is not None) if validation.passed else [],
        next_steps=[" ".join(how)],
        notes=tested.notes,
        more=Description(title="", notes=validation.notes),
    )


def _predicted_gains(tested: Plan, advice: Advice | None, is_script: bool) -> list[str]:
    """What this run did not measure. For a script, every strategy that needs no edit has had its chance."""
    gains = []
    if switch := verdicts.advised_switch(tested):
        change = format_change(switch.step_s, tested.step_s)
        gains.append(f"Predicted: {switch.change} ({switch.caveat}), {change} a step.")
    if not is_script and advice and advice.best and advice.best.strategy not in (tested.strategy, BASELINE):
        best = advice.best
        gains.append(
            f"Predicted: {verdicts.title_of(best.strategy)}, {format_change(best.step_s, tested.step_s)} a step. "
            f"Add --strategy {best.strategy} to measure it."
        )
    return gains

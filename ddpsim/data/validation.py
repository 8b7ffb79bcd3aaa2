"""What happened when a plan ran on real ranks, and the verdict that follows from it.

A validation answers two questions, and keeps them apart. Did the plan compute the right thing (`checks`)? And was it
faster than the default (`outcome`)? The second is answered from the measured steps alone: a prediction never makes
a plan "confirmed", and a wrong prediction fails only under `max_error`.

Layouts take turns in rounds, so that a machine which slows down slows all of them. A speed-up is the median of the
ratios within each round, and counts only when its 95% interval lies on one side of 1.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ddpsim.data.checks import check_count, check_number
from ddpsim.data.cluster import Cluster
from ddpsim.data.display import Displayed
from ddpsim.data.plan import BEST_CAP, DEFAULT, PLAN, YOUR_SETTING, Plan
from ddpsim.data.settings import BASELINE
from ddpsim.data.timeline import Interval, Timeline
from ddpsim.errors import InputError, warn
from ddpsim.units import format_seconds

Outcome = Literal["confirmed", "inconclusive", "slower", "failed"]

GRADIENTS, WEIGHTS, BUCKETS, BITS = "Gradients", "Weights", "Buckets", "Bits"
STOCK_DEFAULT = "stock default"
DEFAULT_ROUNDS = 6
"""The fewest that give a 95% interval for a median without assuming a distribution."""
TIE = 0.005
"""A smaller difference in speed decides nothing, however well it repeats."""
NOISY = 0.04
"""Steps that vary by more than this hide the gains that bucket sizes usually bring."""


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    rounds: int | None = None
    """None takes `DEFAULT_ROUNDS`, and more while the result is inconclusive."""
    max_error: float | None = None
    digests: bool = False
    """Compare deterministic digests even for a plan that is timed on stock DDP."""
    refit: bool = False
    link: str | None = None
    """The rate of the links that the ranks were started behind, for the record."""

    def __post_init__(self) -> None:
        if self.rounds is not None:
            check_count("rounds", self.rounds, low=1, high=1000)
        if self.max_error is not None:
            check_number("max_error", self.max_error, high=100)
            if self.max_error >= 1:
                warn(
                    f"max_error is a fraction, so {self.max_error:g} lets a prediction be {self.max_error:.0%} off; "
                    f"for {self.max_error:g}% give {self.max_error / 100:g}"
                )


class Speedup(NamedTuple):
    """How many times as fast one layout ran as another: the median of the ratios within each round."""

    ratio: float
    interval: Interval

    def outcome(self, rounds: int) -> Outcome:
        """What the timing alone says. Fewer than `DEFAULT_ROUNDS` give no 95% interval, and so no verdict."""
        low, high = self.interval
        if rounds < DEFAULT_ROUNDS or low <= 1 <= high or abs(self.ratio - 1) < TIE:
            return "inconclusive"
        return "confirmed" if low > 1 else "slower"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One layout, timed. Intervals are 95% confidence intervals."""

    name: str
    measured_s: float
    interval_s: Interval
    speedup: float
    """Over the default: the median of the ratios within each round."""
    speedup_interval: Interval
    plan_speedup: Speedup | None = None
    """The plan's over this layout."""
    predicted: Timeline
    measured: Timeline | None = None
    """One more step, run with a recording hook and left out of the timing."""
    starts_inferred: bool = False
    """In `measured`, when each collective began was worked out and not seen: the backend reports only its end."""

    @property
    def predicted_s(self) -> float:
        return self.predicted.step_s

    @property
    def error(self) -> float:
        """Positive when the prediction was too slow."""
        return self.predicted_s / self.measured_s - 1


class Check(NamedTuple):
    name: str
    passed: bool | None
    """None when the check could not be made."""
    result: str
    """In words, to print after the name."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Validation(Displayed):
    """What `validate` measured on real ranks: each layout's step beside its prediction, and the checks of results.

    `outcome` is "confirmed", "inconclusive", "slower" or "failed". `passed` is False for the last two, and `failures`
    says which check failed.

    Example:
        validation = ddpsim.validate((model, step), plan, nproc=2)
        print(validation.outcome, validation.trial("plan").speedup)
    """

    name: str
    world_size: int
    backend: str
    link: str | None = None
    rounds: int
    trials: tuple[Trial, ...]
    """Named `default`, `plan`, and after the plan's best rival; where they apply also `your setting`, and
    `stock default` beside a default that has the plan's comm hook."""
    rival: str = DEFAULT
    """The trial that the plan must beat: the job's own bucket sizes, if it has any."""
    stock: str = "DDP"
    """What `default` is the default of, and what the checks hold the plan to: "FSDP2" where DDP is out of reach."""
    gradients_match: bool | None
    """The plan's gradients equal the `stock` ones, up to the order of summation. None when that was not checked."""
    layout_matches: bool | None
    weights_match: bool | None = None
    """Where no rank holds whole gradients, the weights after an update are compared instead."""
    digests: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """In deterministic mode, each rank's digest of the results under the `plan` and the `default` layout."""
    not_checked: dict[str, str] = field(default_factory=dict)
    """The reason, by the name of each check that could not be made."""
    noise: float | None = None
    """Four timed steps in five lay within this share of their layout's median."""
    same_buckets_as: tuple[str, ...] = ()
    """The trials that ran exactly as the plan did, so that any difference from them is noise."""
    failures: tuple[str, ...] = ()
    refitted: Cluster | None = None
    """The plan's cluster refitted to this run, if that was asked for. Predictions then come from it."""
    is_replay: bool = False
    """The ranks sent gradients of the recorded sizes at the recorded times, and waited instead of computing."""
    plan: Plan | None = None
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Validation of {self.name!r} on {self.world_size} ranks: {self.outcome}>"

    def trial(self, name: str) -> Trial:
        """The times of one layout, such as "plan" or "default"."""
        return {trial.name: trial for trial in self.trials}[name]

    @property
    def outcome(self) -> Outcome:
        return "failed" if self.failures else self._outcome_against(self._deciding_trial)

    @property
    def passed(self) -> bool:
        return self.outcome in ("confirmed", "inconclusive")

    @property
    def noisy(self) -> bool:
        return self.noise is not None and self.noise > NOISY

    @property
    def worst_trial(self) -> Trial:
        """The layout whose prediction was furthest off."""
        return max(self.trials, key=lambda trial: abs(trial.error))

    @property
    def headline(self) -> tuple[str, str]:
        """What was measured, with the noise; and then how the prediction fared."""
        return " ".join(filter(None, (self._measurement(), self._noise()))), self._prediction()

    @property
    def checks(self) -> tuple[Check, ...]:
        """Whether the plan computed the right thing, which says nothing about its speed."""
        same_bits = len({digest for each in self.digests.values() for digest in each}) == 1 if self.digests else None
        bits = "the same on every rank and in every layout"
        if self.world_size < 3:
            bits += ", which proves little: on fewer than three ranks every order gives the same sum"
        stock = f"stock {self.stock}'s"
        checks = [self._check(GRADIENTS, self.gradients_match, f"equal to {stock}", f"DIFFERENT from {stock}")]
        if self.weights_match is not None or WEIGHTS in self.not_checked:
            after = f"{stock} after an update"
            checks.append(self._check(WEIGHTS, self.weights_match, f"equal to {after}", f"DIFFERENT from {after}"))
        checks.append(self._check(BUCKETS, self.layout_matches, "as planned", "NOT as planned"))
        return (*checks, self._check(BITS, same_bits, bits, "NOT the same everywhere"))

    @property
    def winners_note(self) -> str | None:
        """Why the shortest step and the largest speed-up belong to different layouts, when they do."""
        shortest = min(self.trials, key=lambda trial: trial.measured_s)
        fastest = max(self.trials, key=lambda trial: trial.speedup)
        if shortest.speedup == fastest.speedup or shortest.measured_s == fastest.measured_s:
            return None
        return (
            f"The shortest step is that of {self._called(shortest)} but the largest speed-up that of "
            f"{self._called(fastest)}, because a step time is a median over all rounds, while a speed-up compares "
            "steps within each round. The two differ when the machine's speed changes during the run, and the speed-up "
            "is then the one to trust."
        )

    def check_made_for(self, plan: Plan) -> None:
        """Refuses a plan other than the one that ran."""
        if self.name != plan.workload.name or self.plan not in (None, plan):
            raise InputError(
                f"the validation is of another plan, {self.plan or self.name!r}, and not of {plan!r}; "
                "validate this plan, or leave the validation out"
            )

    def _check(self, name: str, passed: bool | None, good: str, bad: str) -> Check:
        if passed is None:
            return Check(name, None, ": ".join(filter(None, ("not checked", self.not_checked.get(name)))))
        return Check(name, passed, good if passed else bad)

    @property
    def _deciding_trial(self) -> Trial:
        """A plan that beats the job's own setting and loses to the default is still slower."""
        default = self.trial(DEFAULT)
        return default if self._outcome_against(default) == "slower" else self.trial(self.rival)

    def _speedup_over(self, other: Trial) -> Speedup:
        plan = self.trial(PLAN)
        low, high = (bound / other.speedup for bound in plan.speedup_interval)
        return other.plan_speedup or Speedup(plan.speedup / other.speedup, (low, high))

    def _outcome_against(self, other: Trial) -> Outcome:
        return "inconclusive" if other.name in self.same_buckets_as else self._speedup_over(other).outcome(self.rounds)

    def _measurement(self) -> str:
        rival, strategy = self._deciding_trial, self.plan.strategy if self.plan else BASELINE
        plan = "plan" if strategy == BASELINE else f"{strategy} plan"
        measured = f"{plan} measured {format_seconds(self.trial(PLAN).measured_s)} a step"
        if self.failures:
            return f"Failed: {self.failures[0]} The {measured}."
        ratio, (low, high) = self._speedup_over(rival)
        interval = f"95% interval {low:.3f}x to {high:.3f}x"
        if rival.name in self.same_buckets_as:
            meaning = "but both have the same buckets, so there is no gain to confirm"
        elif self.outcome != "inconclusive":
            meaning = f"so the plan ran {ratio:.3f}x as fast ({interval})"
        elif self.rounds < DEFAULT_ROUNDS:
            meaning = f"but it takes {DEFAULT_ROUNDS} rounds to tell a difference from noise"
        else:
            meaning = f"which {self.rounds} rounds could not tell apart ({interval})"
        text = f"{self.outcome.capitalize()}: the {measured} and {self._called(rival)} "
        text += f"{format_seconds(rival.measured_s)}, {meaning}."
        for other in self.trials:  # a hook's own cost, or a rival's greater gain, must not hide behind the verdict
            wins = self._outcome_against(other) == "slower"
            if other.name not in (PLAN, rival.name) and (wins or other.name != BEST_CAP):
                name = self._called(other)
                text += f" {name[0].upper()}{name[1:]} measured {format_seconds(other.measured_s)}"
                text += ", which is faster than the plan." if wins else "."
        return text

    def _noise(self) -> str:
        if self.noise is None:
            return ""
        if not self.noisy:
            return f"The noise from step to step was {self.noise:.1%}."
        could_tell = self.outcome != "inconclusive" or self.rival in self.same_buckets_as
        verdict = "noisy" if could_tell else "too noisy to tell"
        return f"The machine was {verdict}: the noise from step to step was {self.noise:.1%}, which hides small gains."

    def _prediction(self) -> str:
        plan, worst = self.trial(PLAN), self.worst_trial
        text = f"The prediction for the plan was {format_seconds(plan.predicted_s)}, an error of {plan.error:+.1%}"
        if abs(worst.error) == abs(plan.error):
            return f"{text}, the worst of any layout."
        return f"{text}. The worst layout's error was {worst.error:+.1%}, for {self._called(worst)}."

    def _called(self, trial: Trial) -> str:
        return {DEFAULT: f"{self.stock}'s default", YOUR_SETTING: YOUR_SETTING}.get(trial.name, f"the {trial.name}")

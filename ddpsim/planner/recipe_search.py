"""The search for a strategy's fastest recipe that fits: the precision, the microbatch and the checkpointing.

Checkpointing only costs time and only saves memory. So for each precision, microbatch and way to shard, the best share
is the least that fits, and the step without any bounds it from below. One simulated step sorts these, and only the
fastest few are planned in full.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import ceil, inf

from ddpsim.data.advice import Option, TriedRecipe
from ddpsim.data.cluster import Cluster
from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.recipe import Checkpointing, Recipe
from ddpsim.data.settings import Settings
from ddpsim.data.workload import Workload
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies import strategy_for
from ddpsim.strategies.base import AnyStrategy

_PLANNING_GAIN = 0.1
"""The most that planning is expected to gain on one recipe over what it gains on another."""
_EFFORT = 600
"""The gradients of all the plans that are made only in case they overtake the best one."""


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What is left open in `recipe`."""

    recipe: Recipe
    precisions: Sequence[str]
    microbatches: Sequence[tuple[int, int]]
    """Each batch with its accumulation steps, the smallest first."""
    layers: int = 0
    """The layers whose checkpointing is searched. With none, the recipe's is kept."""


@dataclass(eq=False)
class Trial:
    """A recipe under settings that are not planned yet. Its time and memory are simulated when they are first read."""

    recipe: Recipe
    strategy: AnyStrategy

    @cached_property
    def step_s(self) -> float:
        return self.strategy.step_s(self.strategy.layout)

    @cached_property
    def spare_bytes(self) -> float:
        limit = MemoryLimit.of(self.strategy.workload)
        return limit.usable_bytes - self.peak_memory_bytes if limit else inf

    @cached_property
    def peak_memory_bytes(self) -> int:
        return self.strategy.peak_memory_bytes(self.strategy.layout) or 0

    @property
    def fits(self) -> bool:
        return not self._is_far_too_large and self.spare_bytes >= 0

    @property
    def least_state_bytes(self) -> float:
        """The weights and the optimizer's state, spread evenly over all ranks."""
        workload = self.strategy.workload
        state_bytes = workload.optimizer.state_bytes if workload.optimizer else 0
        frozen_bytes = sum(each.size_bytes for each in workload.frozen)
        return (workload.size_bytes + frozen_bytes + state_bytes) / self.strategy.cluster.world_size

    @property
    def _is_far_too_large(self) -> bool:
        """Whether it is plain without simulating that it does not fit."""
        activations, limit = self.strategy.workload.activations, MemoryLimit.of(self.strategy.workload)
        if activations is None or limit is None:
            return False
        return self.least_state_bytes + activations.forward[-1][1] - activations.cast_bytes > limit.usable_bytes


@dataclass
class RecipeSearch:
    estimate: Callable[[Recipe, int], Workload]
    """For a recipe and its accumulation steps."""
    cluster: Cluster
    torch_version: str | None = None
    _trials: dict[tuple[Recipe, int, Settings], Trial] = field(default_factory=dict)

    def option(self, settings: Settings, choices: Choices) -> tuple[Option, Recipe]:
        """The fastest plan that fits, or else the leanest, with its recipe."""
        best: tuple[Option, Recipe] | None = None
        planned: set[Recipe] = set()
        for trial in self.fitting(settings, choices) or [self.leanest(settings, choices)]:
            workload, best_s = trial.strategy.workload, best[0].step_s if best and best[0].fits else inf
            may_overtake = trial.step_s * (1 - _PLANNING_GAIN) < best_s and trial.strategy.lower_bound_s() < best_s
            is_affordable = _is_affordable(trial, plans=len(planned) + 1)
            if trial.recipe not in planned and (trial.step_s < best_s or (may_overtake and is_affordable)):
                planned.add(trial.recipe)
                option = Option(quiet_plan(workload, self.cluster, settings, self.torch_version))
                if best is None or (option.fits and option.step_s < best_s):
                    best = option, trial.recipe
        assert best is not None
        return best

    def fitting(self, settings: Settings, choices: Choices) -> list[Trial]:
        """The trials that fit and may be the fastest, in order of their times."""
        found: list[Trial] = []
        for precision in self._worthy_precisions(settings, choices):
            needs = {each: _Needs() for each in self._shardings(settings, choices, precision)}
            for batch, steps in choices.microbatches:
                recipe = replace(choices.recipe, precision=precision, batch=batch)
                for sharding, known in needs.items():
                    best_s = min((each.step_s for each in found), default=inf)
                    having = partial(self._with_checkpointing, recipe, steps, sharding)
                    found += _least_checkpointing(having, choices.layers, known, best_s)
        return sorted(found, key=lambda trial: trial.step_s)

    def leanest(self, settings: Settings, choices: Choices) -> Trial:
        (batch, steps), checkpointing = choices.microbatches[0], bool(choices.layers) or choices.recipe.checkpointing
        trials = [
            self.trial(
                replace(choices.recipe, precision=precision, batch=batch, checkpointing=checkpointing), steps, each
            )
            for precision in self._worthy_precisions(settings, choices)
            for each in self._shardings(settings, choices, precision, only_starts=True)
        ]
        return min(trials, key=lambda trial: trial.peak_memory_bytes)

    def trial(self, recipe: Recipe, steps: int, settings: Settings) -> Trial:
        if (key := (recipe, steps, settings)) not in self._trials:
            workload = self.estimate(recipe, steps)
            strategy = strategy_for(workload, self.cluster, settings, torch_version=self.torch_version)
            self._trials[key] = Trial(recipe, strategy)
        return self._trials[key]

    def tried(self) -> tuple[TriedRecipe, ...]:
        """The trials so far whose memory had to be known."""
        return tuple(
            TriedRecipe(
                strategy=settings.strategy,
                description=f"{recipe}, {steps} microbatch(es)",
                tokens_per_s=(trial.strategy.workload.tokens_per_step or 0) * self.cluster.world_size / trial.step_s,
                peak_memory_bytes=trial.peak_memory_bytes,
            )
            for (recipe, steps, settings), trial in self._trials.items()
            if "peak_memory_bytes" in vars(trial)
        )

    def _worthy_precisions(self, settings: Settings, choices: Choices) -> list[str]:
        """The first, and any other that is faster or leaner than it with the smallest microbatch."""
        if len(choices.precisions) == 1:
            return list(choices.precisions)
        batch, steps = choices.microbatches[0]
        recipes = (replace(choices.recipe, precision=precision, batch=batch) for precision in choices.precisions)
        first, *others = (self.trial(recipe, steps, settings) for recipe in recipes)
        rivals = [each for each in others if each.step_s < first.step_s or each.spare_bytes > first.spare_bytes]
        return [each.recipe.precision for each in (first, *rivals)]

    def _shardings(
        self, settings: Settings, choices: Choices, precision: str, *, only_starts: bool = False
    ) -> list[Settings]:
        """The settings that trade memory for time: the first stage of the strategy's own search, and its starts."""
        batch, steps = choices.microbatches[0]
        strategy = self.trial(replace(choices.recipe, precision=precision, batch=batch), steps, settings).strategy
        (first, *others), stages = strategy.starts(), [] if only_starts else strategy.stages()
        changes = [*(first | each for each in (stages[0] if stages else [{}])), *others]
        return [replace(settings, **each) for each in changes]

    def _with_checkpointing(self, recipe: Recipe, steps: int, settings: Settings, how: Checkpointing | None) -> Trial:
        return self.trial(recipe if how is None else replace(recipe, checkpointing=how), steps, settings)


@dataclass
class _Needs:
    """What a smaller microbatch has shown, and so holds for all larger ones."""

    layers: int = 0
    """With fewer checkpointed, it does not fit."""
    more_than_operators: bool = False


def _least_checkpointing(
    having: Callable[[Checkpointing | None], Trial], layers: int, needs: _Needs, best_s: float
) -> Iterator[Trial]:
    """The trial of the fewest layers that fit, and that of checkpointing by operator, where they may beat `best_s`."""

    def of_layers(count: int) -> Trial:
        return having((count == layers or round(count / layers, 4)) if count else None)

    def may_win(trial: Trial) -> bool:
        return best_s == inf or trial.step_s * (1 - _PLANNING_GAIN if _is_affordable(trial, plans=2) else 1) < best_s

    high = layers
    while needs.layers <= high and may_win(least := of_layers(needs.layers)):
        if least.fits:
            yield least
            best_s = min(best_s, least.step_s)
            break
        if not (enough := of_layers(high)).fits:
            needs.layers, needs.more_than_operators = layers + 1, True
            break
        # Memory falls almost in a straight line, so interpolation finds the count in two or three trials.
        share = least.spare_bytes / (least.spare_bytes - enough.spare_bytes)
        guess = needs.layers + ceil(share * (high - needs.layers)) - 1
        if of_layers(guess).fits:
            high, needs.layers = guess, needs.layers + 1
        else:
            needs.layers = guess + 1
    if needs.layers and not needs.more_than_operators and may_win(by_operator := having("ops")):
        needs.more_than_operators = not by_operator.fits
        yield from [by_operator] if by_operator.fits else []


def _is_affordable(trial: Trial, *, plans: int) -> bool:
    return plans * len(trial.strategy.workload.gradients) <= _EFFORT

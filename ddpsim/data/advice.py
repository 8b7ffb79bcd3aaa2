"""Which strategy to use: each one's best plan, whether it fits in memory, and what else would make the step faster.

An *option* is one strategy at its best. Options compute the same thing, so only speed and memory decide among them.
A *lever* is a further change that has a cost, such as a larger batch or 16-bit sums, and is the user's to weigh.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ddpsim.data.cluster import Cluster
from ddpsim.data.display import Displayed
from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.plan import Lever, Plan
from ddpsim.data.workload import Workload


@dataclass(frozen=True, eq=False)
class Option:
    """One strategy's fastest plan that fits; or if none fits, its plan that needs the least memory."""

    plan: Plan
    recipe: dict[str, Any] | None = None
    """From `advise_config`: the keywords of `estimate_config`, and `accumulation_steps`."""
    mfu: float | None = None
    """From `advise_config`: the share of the GPUs' peak FLOPs that the model's own make up."""
    hours: float | None = None
    gpu_hours: float | None = None
    """From `advise_config` with `tokens`: what the whole training takes."""
    script: str | None = None
    """From `advise_config`: a whole training script with this recipe and plan."""

    @property
    def fits(self) -> bool | None:
        return self.plan.fits

    @property
    def strategy(self) -> str:
        return self.plan.strategy

    @property
    def step_s(self) -> float:
        return self.plan.step_s

    @property
    def step_range_s(self) -> tuple[float, float] | None:
        return self.plan.step_range_s

    @property
    def peak_memory_bytes(self) -> int | None:
        return self.plan.peak_memory_bytes

    @property
    def efficiency(self) -> float:
        """One rank's step without communication, over this step. Sharing out the optimizer can lift it above 1."""
        return self.plan.workload.compute_s / self.step_s if self.step_s else 1.0

    @property
    def samples_per_s(self) -> float | None:
        """Over all ranks."""
        return self._rate(self.plan.workload.samples_per_step)

    @property
    def tokens_per_s(self) -> float | None:
        """Over all ranks."""
        return self._rate(self.plan.workload.tokens_per_step)

    def _rate(self, per_step: int | None) -> float | None:
        return per_step * self.plan.cluster.world_size / self.step_s if per_step and self.step_s else None


@dataclass(frozen=True, kw_only=True)
class TriedRecipe:
    """One simulated step of the search over recipes, before its strategy was planned."""

    strategy: str
    description: str
    tokens_per_s: float
    peak_memory_bytes: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Advice(Displayed):
    """What `advise` answers: one recommendation, each strategy's option, and what else would help.

    Print it, or leave it as a notebook cell's value. `best` is a `Plan` to save or to give to `prepare`, and is None if
    nothing fits; `remedies` then says what would. `figures.write_report(advice, path)` writes it all as one page.

    Example:
        for option in ddpsim.advise(workload, cluster).options:
            print(option.strategy, option.step_s, option.fits)
    """

    verdict: str
    """The one recommendation, in a few sentences."""
    best: Plan | None
    """The plan to use. It fits, leaves the arithmetic alone, and no other is faster by a gain that can be resolved."""
    options: tuple[Option, ...]
    """In the registry's order. A strategy that the workload cannot be planned for is left out, with a note."""
    levers: tuple[Lever, ...] = ()
    """Largest gain first."""
    remedies: tuple[str, ...] = ()
    """When nothing fits, what would."""
    limit: MemoryLimit | None = None
    keywords: dict[str, Any] = field(default_factory=dict)
    """Those that `advise` was given."""
    notes: tuple[str, ...] = ()
    code: str | None = None
    """What to paste, where that is more than `best.code()`."""
    tried: tuple[TriedRecipe, ...] = ()
    """From `advise_config`: the recipes that were tried, for its figure."""
    workload: Workload
    cluster: Cluster

    @property
    def closest(self) -> Plan:
        """The best plan, or if nothing fits, the one that needs the least memory."""
        return self.best or leanest_of(self.options).plan

    def code_of(self, plan: Plan) -> str:
        """What to paste for one of the options' plans."""
        return next((each.script for each in self.options if each.plan is plan), None) or plan.code()

    def __repr__(self) -> str:
        return f"<Advice for {self.workload.name!r}: {self.best.strategy if self.best else 'nothing fits'}>"


def leanest_of(options: Sequence[Option]) -> Option:
    return min(options, key=lambda option: option.peak_memory_bytes or 0)

"""The planner's answer, with what it was measured against."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddpsim.data.checks import check_choice, check_seconds
from ddpsim.data.cluster import Cluster
from ddpsim.data.display import Displayed
from ddpsim.data.memory_limit import fits
from ddpsim.data.settings import BASELINE, CAP_KEYWORDS, BucketSettings, Settings
from ddpsim.data.timeline import Bucket, Interval
from ddpsim.data.workload import Gradient, Workload
from ddpsim.errors import InputError, warn

DEFAULT = "default"
BEST_CAP = "best single cap"
PLAN = "plan"
YOUR_SETTING = "your setting"
BEST_DDP = "best DDP plan"


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """Another way to choose buckets, under the plan's other settings."""

    name: str
    cap_kwargs: dict[str, Any]
    """`bucket_cap_mb` or `bucket_cap_mb_list`; empty for DDP's default."""
    bucket_count: int
    step_s: float
    stressed_s: Mapping[str, float] = field(default_factory=dict)
    """The step time if `bandwidth`, `latency` or `compute` speed is 20% off, in the direction that hurts."""
    strategy: str = BASELINE

    def __post_init__(self) -> None:
        for key in self.cap_kwargs:
            check_choice("a key of cap_kwargs", key, CAP_KEYWORDS)
        BucketSettings(**self.cap_kwargs)


@dataclass(frozen=True, kw_only=True)
class Lever:
    """A further change that would make the step faster: one of a plan's `switches`, or of advice's `levers`."""

    change: str
    """As keywords, such as `compression="bf16"`."""
    step_s: float
    caveat: str
    """What it costs, or when it may be used."""
    step_range_s: Interval | None = None
    speedup: float | None = None
    """In advice: samples a second, over those of the recommended plan."""

    @property
    def cost(self) -> str:
        """The `caveat`, by its name in advice."""
        return self.caveat


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Displayed):
    """One strategy's best layout for a workload on a cluster, with its predicted step and its baselines.

    `ddpsim.plan` and `advice.best` give one. Print it for the `verdict` and the `code()` to paste, or give it to
    `prepare`, `validate` or `simulate`. It holds its workload and cluster, so a saved plan needs no other file.

    Example:
        ddpsim.plan(workload, cluster).save("plan.json")
        plan = ddpsim.Plan.load("plan.json")
        print(plan.step_s, plan.default_step_s, plan.ddp_kwargs())
    """

    settings: Settings
    searched: tuple[str, ...] = CAP_KEYWORDS
    """The keywords among the settings that the planner chose, and would choose again on another cluster."""
    step_s: float
    step_range_s: Interval | None = None
    """`(low, high)`, meant to hold the real step four times in five. None in a file from before there were ranges."""
    peak_memory_bytes: int | None = None
    """The most that tensors hold on one rank's device. None where the workload does not say."""
    buckets: tuple[Bucket, ...]
    """The reductions of the gradients, in launch order."""
    gathers: tuple[Bucket, ...] = ()
    """The all-gathers of the weights, in launch order. DDP has none."""
    lower_bound_s: float
    """No choice of buckets makes the step shorter."""
    verdict: str
    """What to do, in a sentence."""
    limit: str
    """What limits the step, in a sentence."""
    baselines: tuple[Baseline, ...]
    stressed_s: dict[str, float] = field(default_factory=dict)
    """As for a `Baseline`."""
    switches: tuple[Lever, ...] = ()
    torch_version: str | None = None
    notes: tuple[str, ...] = ()
    """Warnings, the workload's and the cluster's included."""
    assumptions: tuple[str, ...] = ()
    """As for a `Timeline`."""
    workload: Workload
    cluster: Cluster

    def __post_init__(self) -> None:
        check_seconds("step_s", self.step_s)
        check_seconds("lower_bound_s", self.lower_bound_s)
        times_s = [*self.stressed_s.values(), *(switch.step_s for switch in self.switches)]
        times_s += [each.step_s for each in self.baselines]
        times_s += [s for each in self.baselines if isinstance(each.stressed_s, dict) for s in each.stressed_s.values()]
        times_s += [seconds for each in self.buckets for seconds in (each.ready_s, each.start_s, each.end_s)]
        for seconds in times_s:
            check_seconds("a time in buckets, baselines, switches or stressed_s", seconds)
        if sum(abs(bucket.size_bytes) for bucket in self.buckets) != self.workload.size_bytes:
            raise InputError("the buckets' size_bytes do not add up to the workload's; make the plan again")
        planned = sorted(name for bucket in self.buckets for name in bucket.params)
        if planned != sorted(gradient.name for gradient in self.workload.gradients):
            raise InputError("buckets must hold each of the workload's gradients once; make the plan again")
        for name in (DEFAULT, BEST_CAP):
            self.baseline(name)

    def __repr__(self) -> str:
        return f"<Plan for {self.workload.name!r}: {len(self.buckets)} buckets, {self.step_s:.6g} s>"

    @property
    def strategy(self) -> str:
        return self.settings.strategy

    @property
    def deterministic(self) -> bool:
        return self.settings.deterministic

    @property
    def fits(self) -> bool | None:
        """Whether it fits on the workload's GPU. None where the plan's memory or the device's is not known."""
        return fits(self.workload, self.peak_memory_bytes)

    @property
    def default_step_s(self) -> float:
        return self.baseline(DEFAULT).step_s

    def baseline(self, name: str) -> Baseline:
        """One of `baselines`, such as "default" or "best single cap"."""
        for baseline in self.baselines:
            if baseline.name == name:
                return baseline
        raise InputError(f"baselines has no {name!r}; it has {[baseline.name for baseline in self.baselines]}")

    @property
    def given_settings(self) -> Settings:
        """The settings without what the planner chose."""
        kept = {key: value for key, value in self.settings.keywords.items() if key not in self.searched}
        return self.settings.parse(kept)

    def check_fits(self, gradients: Sequence[Gradient], *, by_name: bool = True) -> None:
        """Refuses gradients of another model, as closely as the plan's workload knows its own."""
        if difference := _difference(self.workload, gradients, by_name):
            raise InputError(
                f"the plan was made for another model ({self.workload.name!r}): {difference}; "
                "profile this model and plan again"
            )

    def ddp_kwargs(self) -> dict[str, Any]:
        """Keywords that make stock DistributedDataParallel use these buckets."""
        if self.strategy != BASELINE:
            raise InputError(
                f"this plan is for the {self.strategy!r} strategy, which DDP's keywords cannot express; "
                "use ddpsim.prepare(model, optimizer, plan)"
            )
        if (keywords := self.settings.stock_ddp_kwargs(self.workload)) is None:
            raise InputError(
                "stock DDP cannot build fine-grained buckets over several dtypes; use ddpsim.wrap(model, plan)"
            )
        if self.deterministic:
            warn("these keywords only set the buckets; deterministic reduction needs ddpsim.wrap(model, plan)")
        if self.workload.compiled == "whole":
            warn("these keywords only set the buckets; cutting the compiled graph there needs ddpsim.wrap(model, plan)")
        if "compression" in self.settings.keywords:
            warn("these keywords only set the buckets; compression needs a comm hook or ddpsim.wrap(model, plan)")
        return keywords

    def code(self) -> str:
        """The code to paste into a training script."""
        return self.settings.code(self.workload, [bucket.params for bucket in self.buckets], self.cluster.world_size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, which `Plan.load` and every command read."""
        from ddpsim.formats.native import save

        save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Read a plan that `save`, `-o` or `ddpsim tune` wrote."""
        from ddpsim.formats.native import load

        return load(Plan, path)


def _difference(planned: Workload, gradients: Sequence[Gradient], by_name: bool) -> str | None:
    if planned.detail == "names" and by_name:
        ours, theirs = (
            {g.name: f"{g.size_bytes} bytes of {g.dtype}" for g in side} for side in (planned.gradients, gradients)
        )
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return f"{name!r} is {ours.get(name, 'missing')} there and {theirs.get(name, 'missing')} here"
        return None
    size_bytes = sum(gradient.size_bytes for gradient in gradients)
    if planned.size_bytes != size_bytes:
        return f"the gradients are {planned.size_bytes} bytes there and {size_bytes} here"
    ours_sized, theirs_sized = (Counter(g.size_bytes for g in side) for side in (planned.gradients, gradients))
    return "the gradients' sizes differ" if planned.detail != "buckets" and ours_sized != theirs_sized else None

"""`ddpsim.plan`: searches a strategy's layouts, and holds the best against other ways to choose one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ddpsim.data.checks import check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import BEST_CAP, BEST_DDP, DEFAULT, PLAN, YOUR_SETTING, Baseline, Lever, Plan
from ddpsim.data.settings import (
    BASELINE,
    DEFAULT_CAPS_BYTES,
    Bucketing,
    BucketSettings,
    Compression,
    Settings,
    caps_bytes_of,
    torch_release,
)
from ddpsim.data.workload import Workload
from ddpsim.errors import warn
from ddpsim.planner import verdicts
from ddpsim.planner.search import TIE, Scorer, best_cap_bytes, best_cap_list, cap_kwargs_of, seeds
from ddpsim.planner.settings_search import best_edits, best_settings
from ddpsim.planner.ties import ERROR, Stress, choose, leaner, no_shorter, resolution_of, stressed
from ddpsim.simulator.results import critical_path
from ddpsim.strategies import parse_settings, strategy_for
from ddpsim.strategies.base import AnyStrategy, Keywords
from ddpsim.strategies.buckets import BucketStrategy
from ddpsim.strategies.ddp import as_ddp

_EFFORT = 3000
"""Buckets to simulate in each part of the search, or one for each gradient if that is more."""
_PRECISION = 0.05
"""A search stops once it gains less than this share of what the prediction can resolve."""


def plan(
    workload: Workload,
    cluster: Cluster,
    *,
    strategy: str = BASELINE,
    deterministic: bool = False,
    torch_version: str | None = None,
    bucketing: Bucketing = "coarse",
    compression: Compression | None = None,
    **ddp_kwargs: Any,
) -> Plan:
    """The best buckets, or FSDP2 settings, for one strategy. `advise` compares the strategies.

    It simulates many layouts, and leaves the default only for a gain that the prediction can resolve. The plan
    remembers the keywords. Its `notes` are also raised as warnings.

    Keywords:
        strategy: "ddp", "sharded" or "fsdp".
        deterministic: Plan for sums whose bits depend on neither the buckets nor the strategy.
        torch_version: The torch that will train, such as "2.9". By default the workload's, or else the newest.
        compression: "bf16" or "fp16", to send 16-bit gradients under DDP or the sharded step.
        bucketing: "fine", to let all dtypes fill DDP's buckets together.
        For "ddp": DistributedDataParallel's own. A bucket size is shown beside the plan as "your setting".
        For "sharded": `param_dtype`, `reduce_dtype`, `overlap_gathers`, and a bucket size, which is then kept.
        For "fsdp": `param_dtype`, `reduce_dtype`, `shard_size` and `reshard_after_forward`. What is given is kept.

    Example:
        plan = ddpsim.plan(ddpsim.Workload.preset("gpt2"), ddpsim.Cluster.preset("ethernet-100g"))
        print(plan.verdict, plan.code())
    """
    modes = {"deterministic": deterministic, "bucketing": bucketing, "compression": compression}
    result = quiet_plan(workload, cluster, parse_settings(strategy, ddp_kwargs | modes), torch_version)
    for note in result.notes:
        warn(note)
    return result


def quiet_plan(
    workload: Workload, cluster: Cluster, settings: Settings, torch_version: str | None = None, ddp: Plan | None = None
) -> Plan:
    """`ddp` is the plan for `as_ddp(settings)`, if the caller has made it already."""
    check_type("workload", workload, Workload)
    check_type("cluster", cluster, Cluster)
    settings.check_runs(workload)
    torch_version = workload.torch_version if torch_version is None else torch_version
    if torch_version is not None:
        torch_release(torch_version)

    def planned(settings: Settings, ddp: Plan | None) -> Plan:
        strategy = strategy_for(workload, cluster, settings, torch_version=torch_version)
        if settings.strategy != BASELINE:
            ddp = ddp or planned(as_ddp(settings), None)
        found = _plan_caps(strategy, ddp) if isinstance(strategy, BucketStrategy) else _plan_settings(strategy, ddp)
        too_large = verdicts.too_large(found)
        return replace(found, verdict=too_large, notes=(*found.notes, too_large)) if too_large else found

    return planned(settings, ddp)


def replan(plan: Plan, *, cluster: Cluster | None = None, **keywords: Any) -> Plan:
    """Searches again, on another cluster or with other keywords."""
    settings = plan.given_settings.overridden(keywords)
    return quiet_plan(plan.workload, cluster or plan.cluster, settings, plan.torch_version)


def cap_scores(plan: Plan, caps_bytes: Sequence[int]) -> list[tuple[float, int]]:
    """The step time and the number of buckets for each single cap, under the plan's other settings."""
    strategy = strategy_for(plan.workload, plan.cluster, plan.settings, torch_version=plan.torch_version)
    assert isinstance(strategy, BucketStrategy)
    score = Scorer(strategy)
    return [(score((cap,)), score.bucket_count((cap,))) for cap in caps_bytes]


def _plan_caps(strategy: BucketStrategy[Any], ddp: Plan | None) -> Plan:
    """DDP's plan shows the default and the best single cap of its own. Any other shows those of the `ddp` plan."""
    search, own, chosen = _Search(strategy), strategy.baselines(), strategy.fixed_caps
    usual: dict[str, Keywords] = {DEFAULT: {}, BEST_CAP: search.best_cap()} if chosen is None else {}
    if chosen is None:
        chosen = search.best(usual | own)
        chosen = search.lean(chosen) if strategy.frees_buckets else chosen
    found = search.plan(chosen, own if ddp else usual | own, _baselines_of(ddp))
    found = replace(found, switches=search.switches([chosen, *usual.values()]))
    if ddp:
        return replace(found, verdict=verdicts.against_ddp(found, ddp))
    return replace(found, verdict=verdicts.against_current_caps(found, search.best_s))


def _plan_settings(given: AnyStrategy, ddp: Plan | None) -> Plan:
    assert ddp is not None
    resolution = resolution_of(given, given.layout)
    best, default_s = best_settings(given, resolution), given.step_s(given.layout)

    def stressed_s(strategy: AnyStrategy) -> dict[str, float]:
        return {name: each.step_s(each.layout) for name, each in stressed(strategy).items()}

    own = [
        Baseline(
            name=name,
            cap_kwargs={},
            bucket_count=given.bucket_count(given.layout),
            step_s=default_s,
            stressed_s=no_shorter(stressed_s(given), default_s),
            strategy=given.settings.strategy,
        )
        for name in given.baselines()
    ]
    found = _plan_of(best, best.layout, best.settings, stressed_s(best), [*_baselines_of(ddp), *own])
    found = replace(found, searched=given.searched, switches=best_edits(best, resolution))
    if YOUR_SETTING in given.baselines():
        return replace(found, verdict=verdicts.against_own_setting(found, best.changes_from(given.settings)))
    return replace(found, verdict=verdicts.against_ddp(found, ddp))


def _baselines_of(ddp: Plan | None) -> list[Baseline]:
    """What another strategy is held against: DDP's default, its best single cap, and its best plan."""
    if ddp is None:
        return []
    assert isinstance(ddp.settings, BucketSettings)
    best = Baseline(
        name=BEST_DDP,
        cap_kwargs=ddp.settings.cap_kwargs,
        bucket_count=len(ddp.buckets),
        step_s=ddp.step_s,
        stressed_s=ddp.stressed_s,
    )
    return [ddp.baseline(DEFAULT), ddp.baseline(BEST_CAP), best]


def _plan_of(
    strategy: AnyStrategy,
    layout: Any,
    settings: Settings,
    stressed_s: dict[str, float],
    baselines: list[Baseline],
) -> Plan:
    """A plan that still lacks its verdict."""
    execution = strategy.execute(layout)
    timeline = strategy.timeline(execution, PLAN)
    return Plan(
        settings=settings,
        searched=strategy.searched,
        step_s=timeline.step_s,
        step_range_s=timeline.step_range_s,
        peak_memory_bytes=timeline.peak_memory_bytes,
        buckets=timeline.buckets,
        gathers=timeline.gathers,
        lower_bound_s=_unless_tied(strategy.lower_bound_s(), timeline.step_s),
        verdict="",
        limit=verdicts.limit(strategy, timeline, critical_path(execution)),
        baselines=tuple(replace(each, step_s=_unless_tied(each.step_s, timeline.step_s)) for each in baselines),
        stressed_s=no_shorter(stressed_s, timeline.step_s),
        torch_version=strategy.torch_version,
        notes=(*timeline.notes, *strategy.plan_notes()),
        assumptions=timeline.assumptions,
        workload=strategy.workload,
        cluster=strategy.cluster,
    )


class _Search:
    """The search over one strategy's caps. Layouts come and go as their keywords, such as `{"bucket_cap_mb": 5}`."""

    def __init__(self, strategy: BucketStrategy[Any]) -> None:
        self.strategy, self.lists = strategy, strategy.takes_cap_list
        self.resolution = resolution_of(strategy, strategy.order.layout(DEFAULT_CAPS_BYTES))
        self.score, self.stress = Scorer(strategy, self.resolution * _PRECISION * self.lists), Stress(strategy)
        self.effort = max(_EFFORT, len(strategy.workload.gradients))
        self.best_s = self.score(DEFAULT_CAPS_BYTES)
        """The fastest step so far that can be built."""

    def best_cap(self) -> Keywords:
        # Without lists the cap is the plan, so it gets their effort too.
        return cap_kwargs_of(self.score, (best_cap_bytes(self.score, self.effort * (1 if self.lists else 3)),))

    def best(self, candidates: dict[str, Keywords]) -> Keywords:
        score, order, least = self.score, self.strategy.order, self.strategy.least_cap_bytes
        usable = {
            name: caps_bytes_of(keywords)
            for name, keywords in candidates.items()
            if (self.lists or "bucket_cap_mb_list" not in keywords) and max(caps_bytes_of(keywords)) >= least
        }
        known = list(usable.values())
        simple = [usable[name] for name in (YOUR_SETTING, DEFAULT, BEST_CAP) if name in usable]
        # Where even the lower bound is no gain that can be resolved, no list could change the advice.
        may_gain = not self.resolution or self.strategy.lower_bound_s() < score(simple[0]) * (1 - self.resolution)
        best = best_cap_list(score, known, self.effort) if self.lists and may_gain else score.best_of(known)
        if max(best) < least:  # one cap for each bucket, and then one that no bucket uses
            best = score.best_of([*known, (*order.caps(order.cuts(best)), least)])
        self.best_s = score(best)
        if self.lists and self.resolution and self.best_s < score(simple[0]) * (1 - self.resolution):
            seeds(score, self.effort // 6, slowdown=1 / (1 - ERROR))  # cautious layouts, for the choice among ties
        caps = choose(score, self.stress, best, simple, self.resolution)
        same = [
            name
            for name in (YOUR_SETTING, *usable)
            if name in usable and order.layout(usable[name]) == order.layout(caps)
        ]
        return candidates[same[0]] if same else cap_kwargs_of(score, caps)

    def lean(self, chosen: Keywords) -> Keywords:
        caps = leaner(self.score, caps_bytes_of(chosen), self.resolution)
        return chosen if caps == caps_bytes_of(chosen) else cap_kwargs_of(self.score, caps)

    def plan(self, chosen: Keywords, candidates: dict[str, Keywords], others: Sequence[Baseline] = ()) -> Plan:
        """`others` are baselines of other strategies."""
        strategy, caps, baselines = self.strategy, caps_bytes_of(chosen), list(others)
        for name, keywords in candidates.items():
            each = caps_bytes_of(keywords)
            baselines.append(
                Baseline(
                    name=name,
                    cap_kwargs=keywords,
                    bucket_count=self.score.bucket_count(each),
                    step_s=self.score(each),
                    stressed_s=self.stress.when_read(each, self.score(each)),
                    strategy=strategy.settings.strategy,
                )
            )
        settings = strategy.settings.with_caps(**chosen)
        return _plan_of(strategy, strategy.order.layout(caps), settings, self.stress(caps), baselines)

    def switches(self, layouts: list[Keywords]) -> tuple[Lever, ...]:
        """Each of the strategy's switches, with the best of these layouts."""
        switches = []
        for keywords, caveat in self.strategy.switches():
            score = Scorer(self.strategy.varied(settings=self.strategy.settings.overridden(keywords)))
            candidates = [caps_bytes_of(layout) for layout in layouts]
            if score.order is not self.score.order and self.lists:  # the buckets now fill in another order
                candidates += seeds(score, self.effort // 6)
            change = ", ".join(f"{key}={value}" for key, value in keywords.items())
            switches.append(Lever(change=change, step_s=min(map(score, candidates)), caveat=caveat))
        return tuple(switches)


def _unless_tied(seconds: float, plan_s: float) -> float:
    """Rounding must not make a baseline or the bound look as if it were on the wrong side of the plan."""
    return plan_s if abs(seconds - plan_s) <= 100 * TIE * plan_s + 1e-15 else seconds

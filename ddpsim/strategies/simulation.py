"""`ddpsim.simulate`, and the other ways from settings to a timeline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ddpsim.costs.traced import traced_all_reduce
from ddpsim.data.checks import check_count, check_factor, check_number, check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import DEFAULT, PLAN, Plan
from ddpsim.data.settings import BASELINE, Bucketing, BucketSettings, Compression, Settings
from ddpsim.data.timeline import Timeline
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.simulator.results import draw
from ddpsim.strategies import baseline_settings, parse_settings, strategy_for
from ddpsim.strategies.ddp import Ddp, DdpSettings

SAMPLED_STEPS = 101


def simulate(
    workload: Workload,
    cluster: Cluster,
    plan: Plan | None = None,
    *,
    strategy: str | None = None,
    deterministic: bool | None = None,
    bucketing: Bucketing | None = None,
    compression: Compression | None = None,
    jitter: bool | float = False,
    slow_ranks: Mapping[int, float] | None = None,
    seed: int = 0,
    **ddp_kwargs: Any,
) -> Timeline:
    """One training step, laid out in time: under a plan, under a strategy's keywords, or else under DDP's default.

    Nothing is searched. Keywords that are given beside a plan override it.

    Keywords:
        strategy, deterministic, bucketing, compression, and the strategy's own: As for `plan`.
        jitter: Lets the ranks differ, by a relative standard deviation, or with True by the profile's own spread. The
            result is then the median step, and has `p95_step_s`.
        slow_ranks: With `{3: 1.2}`, rank 3 computes 20% longer.
        seed: For `jitter`.

    Example:
        step = ddpsim.simulate(workload, cluster, bucket_cap_mb=100)
        print(step.step_s, step.exposed_s)
    """
    check_type("workload", workload, Workload)
    check_type("cluster", cluster, Cluster)
    if plan is not None:
        check_type("plan", plan, Plan)
        if workload.detail != "buckets":
            plan.check_fits(workload.gradients, by_name=workload.detail == "names")
    keywords = ddp_kwargs | {"deterministic": deterministic, "bucketing": bucketing, "compression": compression}
    settings = parse_settings(strategy, keywords, planned=plan.settings if plan else None)
    settings.check_runs(workload)
    name = PLAN if plan else _name_of(settings)
    torch_version = plan.torch_version if plan else None
    if not jitter and not slow_ranks:
        return simulate_settings(workload, cluster, settings, name, torch_version=torch_version)

    if jitter is True and not workload.spread:
        raise InputError(
            'this workload has no measured spread; profile it, add "spread": 0.05 to its file, or pass jitter=0.05 '
            "in Python"
        )
    sigma = workload.spread if jitter is True else jitter or 0.0
    check_number("jitter", sigma, high=10)
    slowdowns = _slowest_ranks(cluster.world_size, sigma, slow_ranks or {}, seed)
    # Drawn jitter replaces the cluster's own skew, which stands for the same thing.
    median, p95 = (
        simulate_settings(
            workload, cluster, settings, name, torch_version=torch_version, compute_scale=slowdown, skewed=not sigma
        )
        for slowdown in (slowdowns[len(slowdowns) // 2], slowdowns[int(0.95 * (len(slowdowns) - 1))])
    )
    return replace(median, p95_step_s=max(p95.step_s, median.step_s))


def simulate_settings(workload: Workload, cluster: Cluster, settings: Settings, name: str, **options: Any) -> Timeline:
    strategy = strategy_for(workload, cluster, settings, **options)
    return strategy.timeline(strategy.execute(strategy.layout), name)


def timeline_of(plan: Plan, baseline: str | None = None, **keywords: Any) -> Timeline:
    """The step of a plan or of one of its baselines, under any other keywords."""
    settings = (plan.settings if baseline is None else baseline_settings(plan, baseline)).overridden(keywords)
    name = baseline or (_name_of(settings) if keywords else PLAN)
    return simulate_settings(plan.workload, plan.cluster, settings, name, torch_version=plan.torch_version)


def simulate_traced(workload: Workload) -> Timeline | None:
    """The buckets that ran, at the traced all-reduce times. None unless the workload is a trace of DDP.

    Nothing slows compute here, because the traced compute was slowed already.
    """
    traced = workload.traced
    if traced is None or not traced.bucket_sizes_bytes:
        return None
    cluster = Cluster(world_size=traced.world_size, all_reduce=traced_all_reduce(traced), name="traced")
    ddp = Ddp(workload, cluster, DdpSettings().for_workload(workload))
    return draw(ddp.execute(ddp.order.nearest_layout(traced.bucket_sizes_bytes)), "traced buckets")


def _name_of(settings: Settings) -> str:
    caps = settings.describe_caps() if isinstance(settings, BucketSettings) else ""
    return (caps or DEFAULT) if settings.strategy == BASELINE else ", ".join(filter(None, [settings.strategy, caps]))


def _slowest_ranks(world_size: int, jitter: float, slow_ranks: Mapping[int, float], seed: int) -> list[float]:
    """The factor on the slowest rank's compute in each of many steps, least first. All the others wait for it."""
    check_count("seed", seed, high=2**64)
    slowdowns = np.ones(world_size)
    for rank, slowdown in slow_ranks.items():
        check_count("a rank in slow_ranks", rank, high=world_size - 1)
        check_factor(f"the slowdown of rank {rank}", slowdown)
        slowdowns[rank] = slowdown
    generator = np.random.default_rng(seed)
    draws = (generator.lognormal(sigma=jitter, size=world_size) for _ in range(SAMPLED_STEPS if jitter else 1))
    return sorted(float((slowdowns * drawn).max()) for drawn in draws)

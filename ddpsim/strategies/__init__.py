"""Ways to train on many ranks, and the one registry of them.

A strategy's file holds all that is particular to it: its settings and printed code, its step, and what the planner may
try. The planner, the views and the command line take strategies from `STRATEGIES`, and never ask which one they have.
"""

from collections.abc import Mapping
from typing import Any

from ddpsim.data.checks import check_choice
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import Plan
from ddpsim.data.settings import BASELINE, BucketSettings, Settings
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.strategies.base import AnyStrategy
from ddpsim.strategies.ddp import Ddp, as_ddp
from ddpsim.strategies.fsdp import Fsdp
from ddpsim.strategies.sharded import Sharded

STRATEGIES: dict[str, type[AnyStrategy]] = {each.settings_type.strategy: each for each in (Ddp, Sharded, Fsdp)}
"""By name, with the baseline first."""
LEANEST = Fsdp.settings_type.strategy
"""The stock strategy that holds least. Where DDP does not fit, plans are validated against it."""


def settings_type_of(strategy: str | None) -> type[Settings]:
    check_choice("strategy", strategy, (*STRATEGIES, None))
    return STRATEGIES[strategy or BASELINE].settings_type


def parse_settings(strategy: str | None, keywords: Mapping[str, Any], *, planned: Settings | None = None) -> Settings:
    """The settings that a public function was asked for. Keywords override those of a plan, where there is one."""
    settings_type = settings_type_of(strategy)
    if planned is None:
        return settings_type.parse(keywords)
    if strategy not in (None, planned.strategy):
        raise InputError(f"strategy is {strategy!r}, but the plan is for {planned.strategy!r}; leave one of them out")
    return planned.overridden(keywords)


def strategy_for(workload: Workload, cluster: Cluster, settings: Settings, **options: Any) -> AnyStrategy:
    """`options` are those of `Strategy`."""
    return STRATEGIES[settings.strategy](workload, cluster, settings.for_workload(workload), **options)


def baseline_settings(plan: Plan, name: str) -> Settings:
    """The settings that one of a plan's baselines was simulated with."""
    found = plan.baseline(name)
    same = plan.given_settings if found.strategy == plan.strategy else as_ddp(plan.settings)
    same = same.for_workload(plan.workload)
    return same.with_caps(**found.cap_kwargs) if isinstance(same, BucketSettings) else same

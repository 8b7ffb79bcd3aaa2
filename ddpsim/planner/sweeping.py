"""`ddpsim.sweep`."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, TypeVar

from ddpsim.data.checks import MAX_BYTES, check_count, check_factor, check_number, check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import BEST_CAP, DEFAULT, PLAN, Plan
from ddpsim.data.settings import BASELINE, CAP_KEYWORDS, Bucketing, BucketSettings, Compression
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError, warn
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies import baseline_settings, parse_settings
from ddpsim.strategies.simulation import simulate_settings
from ddpsim.units import MIB

_Item = TypeVar("_Item")
MAX_ROWS = 1_000_000
_QUIET_S = 1.0
"""A sweep that ends sooner shows no progress."""
_BAR_CELLS = 20


def sweep(
    workload: Workload,
    cluster: Cluster | Iterable[Cluster],
    *,
    caps_mb: Iterable[float] = (1, 5, 10, 25, 50, 100, 200),
    world_sizes: Iterable[int] | None = None,
    bandwidths: Iterable[float] = (1.0,),
    latencies: Iterable[float] = (1.0,),
    strategy: str = BASELINE,
    deterministic: bool = False,
    torch_version: str | None = None,
    bucketing: Bucketing = "coarse",
    compression: Compression | None = None,
    **ddp_kwargs: Any,
) -> list[dict[str, Any]]:
    """Simulate every combination, and return rows that `pandas.DataFrame` takes as they are.

    Each cluster, world size and link gets a row for DDP's default, each cap, the best single cap and the plan.

    Keywords:
        caps_mb: The bucket caps to try, in MiB.
        world_sizes: The numbers of ranks, by default the cluster's own. Each rank's batch is held fixed.
        bandwidths, latencies: Factors on the cluster's own.
        The others: As for `plan`.

    Example:
        rows = ddpsim.sweep(workload, cluster, caps_mb=[5, 100], world_sizes=[8, 64])
        print(min(rows, key=lambda row: row["step_s"]))
    """
    check_type("workload", workload, Workload)
    several = isinstance(cluster, Iterable) and not isinstance(cluster, str)
    clusters = listed("cluster", cluster if several else [cluster])
    for each in clusters:
        check_type("cluster", each, Cluster)
    modes = {"deterministic": deterministic, "bucketing": bucketing, "compression": compression}
    settings = parse_settings(strategy, ddp_kwargs | modes)
    if given := [key for key in CAP_KEYWORDS if key in settings.keywords]:
        raise InputError(f"a sweep sets {given[0]} itself; give the caps to try as caps_mb, such as [1, 5, 25]")
    caps = listed("caps_mb", caps_mb, may_be_empty=True)
    for cap in caps:
        check_number("a cap in caps_mb", cap, high=MAX_BYTES / MIB, unit=" of MiB")
    factors = listed("bandwidths", bandwidths), listed("latencies", latencies)
    for name, values in zip(("bandwidths", "latencies"), factors, strict=True):
        for value in values:
            check_factor(f"a factor in {name}", value)
    if world_sizes is not None:
        sizes = listed("world_sizes", world_sizes)
        clusters = [each.resized(size) for each in clusters for size in sizes]
    row_count = len(clusters) * len(factors[0]) * len(factors[1]) * (len(caps) + 3)
    check_count("the number of rows in the sweep", row_count, high=MAX_ROWS)

    rows: list[dict[str, Any]] = []
    notes: dict[str, None] = {}
    for each, bandwidth, latency in _with_progress(list(product(clusters, *factors))):
        plan = quiet_plan(workload, each.scaled(bandwidth=bandwidth, latency=latency), settings, torch_version)
        notes |= dict.fromkeys(plan.notes)
        place = {"cluster": each.name, "world_size": each.world_size}
        place |= {"bandwidth": float(bandwidth), "latency": float(latency)}
        rows += [place | row for row in _layout_rows(plan, caps)]
    for note in notes:
        warn(note)
    return rows


def _layout_rows(plan: Plan, caps_mb: Sequence[float]) -> Iterator[dict[str, Any]]:
    """The default and the best single cap are stock DDP's. The other caps are the plan's strategy's, if it has caps."""
    capped = plan.settings if isinstance(plan.settings, BucketSettings) else baseline_settings(plan, DEFAULT)
    layouts = [
        (DEFAULT, baseline_settings(plan, DEFAULT)),
        *(("cap", capped.overridden({"bucket_cap_mb": cap_mb})) for cap_mb in caps_mb),
        (BEST_CAP, baseline_settings(plan, BEST_CAP)),
        (PLAN, plan.settings),
    ]
    for name, settings in layouts:
        timeline = simulate_settings(plan.workload, plan.cluster, settings, name, torch_version=plan.torch_version)
        low_s, high_s = timeline.step_range_s or (None, None)
        step_s = timeline.step_s
        yield {
            "layout": name,
            "strategy": settings.strategy,
            "cap_mb": settings.keywords.get("bucket_cap_mb"),
            "buckets": len(timeline.buckets),
            "step_s": step_s,
            "step_low_s": low_s,
            "step_high_s": high_s,
            "exposed_s": timeline.exposed_s,
            "speedup": plan.default_step_s / step_s if step_s else 1.0,
            "efficiency": plan.workload.compute_s / step_s if step_s else 1.0,
        }


def listed(name: str, values: Any, *, may_be_empty: bool = False) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} is {values!r}; give a list of numbers")
    if not (items := list(values)) and not may_be_empty:
        raise InputError(f"{name} is empty; give at least one, or leave it out")
    return items


def _with_progress(items: Sequence[_Item]) -> Iterator[_Item]:
    """Plain text on stderr, which terminals, notebooks and log files all take."""
    started_s, shown = time.monotonic(), None
    for done, item in enumerate(items, start=1):
        yield item
        cells, finished = _BAR_CELLS * done // len(items), done == len(items)
        if cells != shown and time.monotonic() - started_s >= _QUIET_S and not (finished and shown is None):
            bar = f"\rSweeping [{'#' * cells:.<{_BAR_CELLS}}] {done}/{len(items)}"
            print(bar, end="\n" if finished else "", file=sys.stderr, flush=True)
            shown = cells

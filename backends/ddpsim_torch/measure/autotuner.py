"""`ddpsim.autotune`."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddpsim.data.checks import check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import Plan
from ddpsim.data.settings import Bucketing, Compression, Settings
from ddpsim.data.workload import Workload
from ddpsim.errors import warn
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies.ddp import DdpSettings
from ddpsim_torch.base.devices import on_device_of
from ddpsim_torch.base.groups import from_all_ranks, from_rank, group_in, placement_in, require_group
from ddpsim_torch.base.job import Job, Step
from ddpsim_torch.measure.calibration.calibrator import calibrate
from ddpsim_torch.measure.profiler import DEFAULT_STEPS, profile
from ddpsim_torch.runtime.api import wrap


def autotune(
    model: nn.Module,
    step: Step,
    *,
    optimizer: Optimizer | None = None,
    accumulation_steps: int = 1,
    steps: int = DEFAULT_STEPS,
    cluster: Cluster | None = None,
    deterministic: bool = False,
    bucketing: Bucketing = "coarse",
    compression: Compression | None = None,
    **ddp_kwargs: Any,
) -> DistributedDataParallel:
    """Profiles, calibrates, plans and wraps inside a running job. All ranks call it and get the same plan.

    The model, the optimizer and the RNG are left as they were. A `cluster` from an earlier run saves the
    calibration. The result's `ddpsim_plan` is the plan.

    Keywords:
        optimizer, accumulation_steps, steps: As for `profile`.
        The others: As for `wrap`.

    Example:
        ddp = ddpsim.autotune(model, lambda module: module(batch).sum(), optimizer=optimizer, device_ids=[gpu])
    """
    settings = DdpSettings.parse(
        ddp_kwargs | {"deterministic": deterministic, "bucketing": bucketing, "compression": compression}
    )
    job = Job(model, step, optimizer=optimizer, accumulation_steps=accumulation_steps)
    if cluster is not None:
        check_type("cluster", cluster, Cluster)
    require_group("autotune")
    placement = placement_in(ddp_kwargs)
    group = group_in(placement)
    with on_device_of(model):
        workload = slowest_profile(job, steps, group)
        plan = agreed_plan(workload, cluster or calibrate(group=group), settings, group)
    if dist.get_rank(group) == 0:
        for note in plan.notes:
            warn(note)
    ddp = wrap(model, plan, **placement)
    ddp.ddpsim_plan = plan  # type: ignore[assignment]
    return ddp


def slowest_profile(job: Job, steps: int, group: dist.ProcessGroup | None = None) -> Workload:
    """Profiles on all ranks at once, as they will train. Every collective will wait for the slowest of them."""
    from_all_ranks(None, group)
    own = profile(
        job.model,
        job.step,
        steps=steps,
        optimizer=job.optimizer,
        accumulation_steps=job.accumulation_steps,
        max_grad_norm=job.max_grad_norm,
    )
    return slowest_of(own, group)


def slowest_of(own: Workload, group: dist.ProcessGroup | None = None) -> Workload:
    """Of all ranks' workloads, the one to plan for."""
    sometimes_unused = "find_unused_parameters" in own.ddp_kwargs
    always_unused = any(gradient.unused for gradient in own.gradients)
    # A rank with unused parameters goes first, since the plan must then search for them on every rank.
    ranking = from_all_ranks((sometimes_unused, always_unused, own.compute_s), group)
    return from_rank(own, ranking.index(max(ranking)), group)


def agreed_plan(
    workload: Workload, cluster: Cluster, settings: Settings, group: dist.ProcessGroup | None = None
) -> Plan:
    """Every rank plans, so that each sees any refusal, but rounding may differ between hosts: rank 0's counts."""
    return from_rank(quiet_plan(workload, cluster.resized(dist.get_world_size(group)), settings), 0, group)

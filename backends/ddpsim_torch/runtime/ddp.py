"""The `"ddp"` strategy and `ddpsim.wrap`: stock DistributedDataParallel, under a plan that all ranks agree on."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from ddpsim.data.buckets import bucket_names
from ddpsim.data.checks import check_type
from ddpsim.data.plan import Plan
from ddpsim.data.settings import Bucketing, Compression
from ddpsim.errors import InputError
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.units import MIB
from ddpsim_torch.base.devices import on_device_of
from ddpsim_torch.base.groups import from_all_ranks, group_in, placement_in, require_group
from ddpsim_torch.base.parameters import gradients_of
from ddpsim_torch.base.torch_internals import GradBucket
from ddpsim_torch.runtime.built_buckets import LayoutCheck
from ddpsim_torch.runtime.ddp_hook import install_hook

Checked = TypeVar("Checked")
Constructor = Callable[[dict[str, Any]], DistributedDataParallel]
"""Builds DDP around the model, from its keywords."""


def wrap(
    model: nn.Module,
    plan: Plan | None = None,
    *,
    deterministic: bool | None = None,
    bucketing: Bucketing | None = None,
    compression: Compression | None = None,
    **ddp_kwargs: Any,
) -> DistributedDataParallel:
    """A real DistributedDataParallel that runs the plan. All ranks call it, with the same plan.

    Modes and keywords override the plan's. A plan for another model, or one that differs between ranks, is
    refused on every rank. If DDP later builds other buckets than planned, that warns and training goes on.
    """
    modes = {"deterministic": deterministic, "bucketing": bucketing, "compression": compression}
    return wrap_by(_stock_constructor(model), model, plan, ddp_kwargs | modes)


def wrap_by(
    construct: Constructor, model: nn.Module, plan: Plan | None, keywords: dict[str, Any]
) -> DistributedDataParallel:
    """`wrap` for a caller that builds DDP itself. `keywords` are the modes, DDP's own and its placement."""
    placement = placement_in(keywords)
    with on_device_of(model):
        settings = agreed_settings(model, plan, keywords, {}, group_in(placement))
        return ddp_under(model, plan, settings, placement, construct)


def agreed_settings(
    model: nn.Module,
    plan: Plan | None,
    ddp_kwargs: dict[str, Any],
    modes: dict[str, Any],
    group: dist.ProcessGroup | None = None,
) -> DdpSettings:
    """The plan's settings under the caller's, once every rank has found that they fit and are the same."""

    def checked() -> tuple[DdpSettings, object]:
        if not isinstance(model, nn.Module) or isinstance(model, DistributedDataParallel):
            raise InputError(f"model is a {type(model).__name__}; give wrap the plain torch.nn.Module")
        if plan is not None:
            check_type("plan", plan, Plan)
            plan.check_fits(gradients_of(model))
        planned = plan.settings if plan else DdpSettings()
        if not isinstance(planned, DdpSettings):
            raise InputError(
                f"this plan is for the {planned.strategy!r} strategy, which needs the optimizer too; "
                "use ddpsim.prepare(model, optimizer, plan)"
            )
        settings = planned.overridden(ddp_kwargs | modes)
        return settings, checked_ddp(plan, settings)

    return agreed(checked, "wrap", group)


def agreed(check: Callable[[], tuple[Checked, object]], caller: str, group: dist.ProcessGroup | None) -> Checked:
    """Runs a check that returns its result and what must be the same on all ranks. If one rank refuses, all do."""
    try:
        checked, shared = check()
    except InputError as error:
        if dist.is_initialized():
            from_all_ranks((str(error), b""), group)  # or the other ranks would wait for this one
        raise
    require_group(caller)
    answers = from_all_ranks(("", hashlib.sha256(repr(shared).encode()).digest()), group)
    for rank, (refusal, _) in enumerate(answers):
        if refusal:
            raise InputError(f"rank {rank} refused the plan: {refusal}")
    if differing := [rank for rank, answer in enumerate(answers) if answer != answers[0]]:
        raise InputError(
            f"the plan on rank {differing[0]} differs from rank 0's, or the model does; load one saved plan on all "
            "ranks, broadcast rank 0's, or use ddpsim.autotune"
        )
    return checked


def checked_ddp(plan: Plan | None, settings: DdpSettings) -> object:
    """Refuses what this torch cannot run, and returns what the ranks must agree on.

    Caps that differ between ranks would abort the process inside DDP.
    """
    if settings.bucketing == "fine" and (plan is None or plan.workload.detail != "names"):
        raise InputError(
            "fine-grained buckets follow the ready order of named gradients; profile the model, and pass "
            'ddpsim.plan(workload, cluster, bucketing="fine")'
        )
    groups = regrouped_buckets(plan, settings)
    accepted = inspect.signature(DistributedDataParallel.__init__).parameters
    if unknown := [key for key in (settings.with_caps() if groups else settings).ddp_kwargs if key not in accepted]:
        raise InputError(
            f"torch {torch.__version__} has no {unknown[0]}; plan again with torch_version={str(torch.__version__)!r}"
        )
    others = sorted(settings.with_caps().ddp_kwargs.items()), settings.deterministic, settings.compression
    return settings.caps_bytes, others, groups


def ddp_under(
    model: nn.Module,
    plan: Plan | None,
    settings: DdpSettings,
    placement: dict[str, Any],
    construct: Constructor | None = None,
) -> DistributedDataParallel:
    """DDP with settings that the ranks have agreed on, which warns if it builds other buckets than the plan's."""
    groups = regrouped_buckets(plan, settings)
    ddp = build_ddp(model, settings, groups, placement, construct)
    if plan is not None and groups is None:
        LayoutCheck(ddp, plan.workload, settings)
    return ddp


def build_ddp(
    model: nn.Module,
    settings: DdpSettings,
    groups: list[tuple[str, ...]] | None,
    placement: dict[str, Any],
    construct: Constructor | None = None,
) -> DistributedDataParallel:
    """DDP with the hook that the settings need, if any, and no checks."""
    keywords = settings.with_caps(bucket_cap_mb=1 / MIB).ddp_kwargs if groups else settings.ddp_kwargs
    ddp = (construct or _stock_constructor(model))(keywords | placement)
    if settings.deterministic or groups:
        install_hook(ddp, deterministic=settings.deterministic, groups=groups)
    elif settings.compression:
        ddp.register_comm_hook((ddp.process_group, settings.compression), backend_all_reduce)
    return ddp


def regrouped_buckets(plan: Plan | None, settings: DdpSettings) -> list[tuple[str, ...]] | None:
    """The buckets for a hook to build, where DDP's keywords cannot."""
    if plan is None or not settings.regroups(plan.workload):
        return None
    return bucket_names(plan.workload.gradients, settings)


def _stock_constructor(model: nn.Module) -> Constructor:
    return lambda keywords: DistributedDataParallel(model, **keywords)


def backend_all_reduce(
    state: tuple[dist.ProcessGroup, Compression | None], bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """PyTorch's own hooks. DDP would refuse the bf16 one by its name on Gloo, which can run it."""
    group, compression = state
    if compression is None:
        return default_hooks.allreduce_hook(group, bucket)
    hook = default_hooks.fp16_compress_hook if compression == "fp16" else default_hooks.bf16_compress_hook
    return hook(group, bucket)

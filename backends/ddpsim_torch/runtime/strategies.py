"""`ddpsim.prepare`: one call that sets a model and its optimizer up for any strategy."""

import gc
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from ddpsim.data.buckets import bucket_names
from ddpsim.data.checks import check_type
from ddpsim.data.plan import Plan
from ddpsim.data.settings import Settings
from ddpsim.errors import InputError, warn
from ddpsim.strategies import parse_settings
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.strategies.fsdp import FsdpSettings
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim_torch.base.devices import device_of, on_device_of
from ddpsim_torch.base.groups import group_in, placement_in
from ddpsim_torch.base.parameters import ddp_parameters, gradients_of
from ddpsim_torch.base.torch_internals import storage_users, uncompiled
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.runtime.ddp import agreed, checked_ddp, ddp_under
from ddpsim_torch.runtime.fsdp import checked_fsdp, shard_fully
from ddpsim_torch.runtime.ownership import sharded_buckets
from ddpsim_torch.runtime.replicas import broadcast, replicated_tensors
from ddpsim_torch.runtime.sharded import ShardedStep, live_steps
from ddpsim_torch.runtime.sharded_module import ShardedDataParallel
from ddpsim_torch.runtime.sharded_optimizer import ShardedOptimizer, is_elementwise

_UNSHARDABLE_SETTINGS = {
    "differentiable": "records its step for autograd",
    "max_grad_norm": "takes a norm over all gradients",  # LAMB and Adan
    "d0": "estimates its rate from all parameters",  # D-Adaptation and Prodigy
    "reps_rel": "estimates its rate from all parameters",  # DoG
}
"""By these settings in a group, optimizers are known whose update of one tensor depends on the others."""


def prepare(
    model: nn.Module,
    optimizer: optim.Optimizer,
    plan: Plan | None = None,
    *,
    strategy: str | None = None,
    deterministic: bool | None = None,
    **keywords: Any,
) -> tuple[Any, optim.Optimizer]:
    """The module and the optimizer to train with. All ranks call it, with the same plan.

    The strategy is the plan's, or else `"ddp"`, and keywords override the plan's. The optimizer is the one that was
    given, with its groups, its state and its schedulers. All ranks start from the first rank's weights. Whatever one
    rank refuses, all do, before anything has changed.
    """
    placement = placement_in(keywords)

    def checked() -> tuple[Settings, object]:
        _check_unprepared(model, optimizer)
        if plan is not None:
            check_type("plan", plan, Plan)
            plan.check_fits(gradients_of(model))
        given = keywords | {"deterministic": deterministic}
        settings = parse_settings(strategy, given, planned=plan.settings if plan else None)
        if isinstance(settings, DdpSettings):
            return settings, checked_ddp(plan, settings)
        _check_shardable(model, optimizer)
        shapes = [(name, tensor.shape, tensor.dtype) for name, tensor in replicated_tensors(model)]
        if isinstance(settings, FsdpSettings):
            return settings, (settings, shapes, checked_fsdp(model, optimizer, settings, group_in(placement)))
        assert isinstance(settings, ShardedSettings)
        if (device := device_of(model)).type not in ("cpu", "cuda"):
            raise InputError(f"the model is on the {device.type} device; move it to the CPU or a GPU before prepare")
        buckets = [list(group) for group in _groups(model, optimizer, plan, settings)]
        return settings, (settings.deterministic, settings.compression, type(optimizer).__name__, shapes, buckets)

    with on_device_of(model):
        settings = agreed(checked, "prepare", group_in(placement))
        if isinstance(settings, DdpSettings):
            return ddp_under(model, plan, settings, placement), optimizer
        if isinstance(settings, FsdpSettings):
            return shard_fully(model, optimizer, settings, group_in(placement)), optimizer
        assert isinstance(settings, ShardedSettings)
        return _shard(model, optimizer, plan, settings, group_in(placement)), optimizer


def is_sharded(model: nn.Module) -> bool:
    """Whether a backward through this model communicates, by the sharded step or by FSDP2."""
    parameters = set(model.parameters())

    def has_live_step() -> bool:
        return any(step.release.alive and not parameters.isdisjoint(step.parameters) for step in live_steps)

    if has_live_step():
        gc.collect()  # a prepared optimizer that nobody holds any more refers to itself
        return has_live_step()
    return any(isinstance(module, FSDPModule) for module in model.modules())


def _shard(
    model: nn.Module,
    optimizer: optim.Optimizer,
    plan: Plan | None,
    settings: ShardedSettings,
    group: dist.ProcessGroup | None,
) -> ShardedDataParallel:
    if name := next((name for name, parameter in ddp_parameters(model) if _has_alias(parameter)), None):
        warn(
            f"another tensor refers to the memory of {name!r}, as one from state_dict() or detach() does. prepare "
            "moves the weights, so that tensor will keep the old values; take it again after prepare to follow training"
        )
    communicator = Communicator(group, device_of(model))
    broadcast([tensor for _, tensor in replicated_tensors(model)], communicator)
    groups, cut = _groups(model, optimizer, plan, settings), is_elementwise(optimizer)
    buckets = sharded_buckets(groups, cut=cut, rank=communicator.rank, ranks=communicator.size)
    step = ShardedStep(model, buckets, _optimized(optimizer), settings, communicator)
    return ShardedDataParallel(step, ShardedOptimizer(optimizer, step).restore)


def _groups(
    model: nn.Module, optimizer: optim.Optimizer, plan: Plan | None, settings: ShardedSettings
) -> list[dict[str, nn.Parameter]]:
    """The buckets in launch order. Without a recorded order, gradients are expected last parameter first."""
    if plan is None or plan.workload.detail != "names":
        names = bucket_names(gradients_of(model)[::-1], settings)
    elif isinstance(plan.settings, ShardedSettings) and plan.settings.cap_kwargs == settings.cap_kwargs:
        names = [bucket.params for bucket in plan.buckets]
    else:
        names = bucket_names(plan.workload.gradients, settings)
    parameters, optimized = dict(ddp_parameters(model)), _optimized(optimizer)
    groups = (
        {name: parameters[name] for name in bucket if (parameters[name] in optimized) == is_optimized}
        for bucket in names
        for is_optimized in (True, False)
    )
    return [group for group in groups if group]


def _has_alias(parameter: Tensor) -> bool:
    """Other than its neighbours in a larger storage, such as cuDNN makes for an RNN."""
    return storage_users(parameter) > 1 and parameter.untyped_storage().nbytes() == parameter.nbytes


def _optimized(optimizer: optim.Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _check_unprepared(model: object, optimizer: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(uncompiled(model), DistributedDataParallel | ShardedDataParallel):
        raise InputError(f"model is a {type(model).__name__}; give prepare the plain torch.nn.Module")
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(f"optimizer is a {type(optimizer).__name__}; give prepare a torch.optim.Optimizer")
    if ShardedOptimizer.of(optimizer) or is_sharded(model):
        raise InputError(
            "the model or the optimizer is prepared already; to change strategy, load ddpsim.full_state(module, "
            "optimizer) into a new model and optimizer, and prepare those"
        )
    if not any(parameter.requires_grad for parameter in set(model.parameters()) & _optimized(optimizer)):
        gradients_of(model)  # refuses a model with nothing to train
        raise InputError("the optimizer holds none of the model's trainable parameters; build it from this model's")


def _check_shardable(model: nn.Module, optimizer: optim.Optimizer) -> None:
    gradients_of(model)  # refuses sparse gradients and lazy parameters
    device_of(model)  # refuses several devices
    parameters = ddp_parameters(model)
    for name, parameter in parameters:
        if type(parameter.data) is not Tensor or parameter.is_sparse:
            raise InputError(f"parameter {name!r} is a {type(parameter.data).__name__} with no plain memory to shard")
    _check_separate(parameters, list(model.named_parameters()) + list(model.named_buffers()))
    kind = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        raise InputError(f'{kind} needs all the gradients on one rank, so it cannot be sharded; use strategy="ddp"')
    if any(isinstance(value, optim.Optimizer) for value in vars(optimizer).values()):
        raise InputError(f'{kind} wraps another optimizer; give prepare that one, or use strategy="ddp"')
    if callable(getattr(optimizer, "eval", None)):
        raise InputError(f'{kind} changes the weights in eval(), from state that would be sharded; use strategy="ddp"')
    for setting, reason in _UNSHARDABLE_SETTINGS.items():
        if any(group.get(setting) for group in optimizer.param_groups):
            raise InputError(f'{kind} with {setting} {reason}, so it cannot be sharded; use strategy="ddp"')


def _check_separate(trained: Sequence[tuple[str, Tensor]], everything: Sequence[tuple[str, Tensor]]) -> None:
    """Moving a weight into its bucket would untie it from another tensor over the same memory."""
    moved = {name for name, _ in trained}
    dense = [
        (name, each) for name, each in everything if each.layout == torch.strided and each.numel() and not each.is_meta
    ]
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes, name) for name, each in dense)
    for (_, end, first), (start, _, second) in pairwise(spans):
        if 0 < start < end and moved & {first, second}:
            raise InputError(
                f"{first!r} and {second!r} are two tensors over the same memory, which sharding would untie; "
                "tie them by assigning the one Parameter to both modules"
            )

"""What FSDP2 would fail on halfway through `fully_shard`, or at the first step, or would train differently."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim

from ddpsim.errors import InputError
from ddpsim.strategies.fsdp_settings import FsdpSettings
from ddpsim.strategies.fsdp_units import FsdpUnit
from ddpsim_torch.base.torch_internals import uncompiled

_UNSHARDABLE_SETTINGS = {
    "differentiable": "records its step for autograd",
    "max_grad_norm": "takes a norm over all gradients",  # LAMB and Adan
    "d0": "estimates its rate from all parameters",  # D-Adaptation and Prodigy
    "reps_rel": "estimates its rate from all parameters",  # DoG
}
"""By these settings in a group, optimizers are known whose update of one tensor depends on the others."""


def has_forward(module: nn.Module) -> bool:
    return type(uncompiled(module)).forward is not nn.Module.forward


def check_ranks(settings: FsdpSettings, ranks: int) -> None:
    shard_size = settings.shard_size or ranks
    if ranks % shard_size:
        divisors = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
        raise InputError(f"shard_size is {shard_size}, which does not divide {ranks} ranks; choose from {divisors}")
    if shard_size < ranks < dist.get_world_size():
        raise InputError("a shard_size below the group's size needs new groups; give no process_group, or all ranks")
    if settings.deterministic and shard_size == 1 < ranks:
        raise InputError('with shard_size=1 FSDP shards nothing, and cannot be deterministic; use strategy="ddp"')


def check_model(model: nn.Module, settings: FsdpSettings, local: set[nn.Parameter]) -> None:
    if not has_forward(model):
        raise InputError(f"FSDP needs a model with a forward, which this {type(model).__name__} lacks")
    for name, parameter in model.named_parameters():
        if parameter in local:
            if settings.param_dtype and parameter.dtype != getattr(torch, settings.param_dtype):
                raise InputError(
                    f"{name!r} is ignored by DDP, so FSDP does not cast it to {settings.param_dtype}; "
                    "convert it yourself, or use autocast instead of param_dtype"
                )
        elif parameter.dim() == 0:
            raise InputError(f"parameter {name!r} is a scalar, which FSDP cannot shard; give it the shape (1,)")
        elif not parameter.is_contiguous():
            raise InputError(f"parameter {name!r} is not contiguous, which FSDP needs; do not use channels_last")


def check_optimizer(optimizer: optim.Optimizer, sharded: set[nn.Parameter], device: torch.device) -> None:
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
    if isinstance(optimizer, optim.Adafactor):
        raise InputError('Adafactor fails on the DTensors that FSDP makes; use strategy="sharded"')
    for group in optimizer.param_groups:
        by_default = "foreach" in group and group["foreach"] is None and device.type == "cuda"
        is_mixed = len({parameter in sharded for parameter in group["params"]}) > 1
        if is_mixed and (group.get("fused") or group.get("foreach") or by_default):
            raise InputError(
                f"a group of {type(optimizer).__name__} has both parameters that FSDP shards and others, which its "
                "kernels cannot take together; give the others a group of their own, or pass foreach=False"
            )


def check_units(model: nn.Module, units: Sequence[FsdpUnit], local: set[nn.Parameter]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    unit_of: dict[nn.Module, str] = {}
    for unit in units:
        for name in unit.modules:
            if not name or name not in modules or not has_forward(modules[name]):
                raise InputError(f"the model has no submodule {name!r} with a forward; profile it and plan again")
            unit_of = dict.fromkeys(modules[name].modules(), unit.modules[0]) | unit_of
    seen: dict[Tensor, tuple[str, str]] = {}
    dtypes: dict[str, dict[torch.dtype, str]] = defaultdict(dict)
    for prefix, module in modules.items():
        unit_name = unit_of.get(module, "the root")
        for name, parameter in module.named_parameters(prefix, recurse=False):
            first_unit, first_name = seen.setdefault(parameter, (unit_name, name))
            if first_unit != unit_name and parameter not in local:
                raise InputError(f"{first_name!r} and {name!r} are tied, so FSDP needs them in one unit; plan again")
            if parameter.requires_grad and parameter not in local:
                dtypes[unit_name].setdefault(parameter.dtype, name)
    for found in dtypes.values():
        if len(found) > 1:
            listed = " and ".join(f"{name!r} is {dtype}" for dtype, name in found.items())
            raise InputError(f"{listed}, but FSDP trains one dtype in a unit; convert them, and set param_dtype")

"""Copies of a job's model and optimizer, for a runtime that would not give the originals back as they were."""

import copy
import zlib
from collections import defaultdict
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpsim.errors import InputError
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.jobs.replay import ReplayModel
from ddpsim_torch.runtime.base import AnyRuntime


def twin_of(model: nn.Module, weights_on: torch.device | None = None) -> nn.Module:
    """With `weights_on`, its weights and buffers are on that device and have no values yet: see `fill`."""
    if isinstance(model, ReplayModel):
        return model.nested().to_empty(device=weights_on) if weights_on else model.nested()
    empties: dict[int, object] = {}
    for tensor in (*model.parameters(), *model.buffers()) if weights_on else ():
        empty = torch.empty_like(tensor, device=weights_on)
        empties[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    try:
        return copy.deepcopy(model, empties)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"validating this plan takes a copy of the model, which failed ({error}); give its workload file as the "
            "job, to replay it"
        ) from None


@torch.no_grad()
def fill(runtime: AnyRuntime, model: nn.Module, device: torch.device) -> None:
    """Gives a runtime's twin rank 0's values, one tensor at a time. Those on the meta device are made up."""
    twin, known = runtime.model, dict(model.named_parameters()) | dict(model.named_buffers())
    with_values = from_rank({name for name, tensor in known.items() if not tensor.is_meta}, 0)

    def first_ranks(name: str) -> Tensor:
        values = torch.empty(known[name].shape, dtype=known[name].dtype, device=device)
        dist.broadcast(values if known[name].is_meta else values.copy_(known[name]), 0)
        return values

    if runtime.shards_weights:
        twin.to_empty(device=device)
    for name, parameter in twin.named_parameters():
        runtime.set_weight(parameter, first_ranks(name) if name in with_values else _made_up(name, parameter, device))
    for name, buffer in twin.named_buffers():
        if name in with_values:
            buffer.copy_(first_ranks(name))
        else:
            buffer.zero_()


def _made_up(name: str, like: Tensor, device: torch.device) -> Tensor:
    """The same in every twin. Vectors are near one, since many are scales, and small ones would underflow."""
    values = torch.zeros(like.shape, dtype=like.dtype, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return values.normal_(like.dim() < 2, 0.02, generator=generator) if like.is_floating_point() else values


def copy_of(optimizer: Optimizer, twins: Mapping[nn.Parameter, nn.Parameter] | None = None) -> Optimizer:
    """Another optimizer with groups and state of its own, over the same parameters or over their `twins`."""
    parameters = {id(each): each for each in optimized_tensors(optimizer)}
    parameters |= {id(each): twin for each, twin in (twins or {}).items()}
    state, groups = copy.deepcopy((dict(optimizer.state), optimizer.param_groups), parameters)
    other = object.__new__(type(optimizer))  # copy.copy would drop a subclass's own attributes
    vars(other).update(vars(optimizer), state=defaultdict(dict, state), param_groups=groups)
    vars(other).pop("step", None)  # a scheduler's wrapper, which steps the original
    return other

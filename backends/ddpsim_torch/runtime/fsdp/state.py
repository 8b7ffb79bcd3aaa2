"""Whole state on its way into FSDP2's shards, and shards kept from passing for whole state."""

import gc
import io
import pickle
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, wraps
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from ddpsim.errors import InputError
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.runtime.checkpoints import State

MESH_NAME = "ddpsim_shard"
"""How the name of the last dimension begins, on the meshes that ddpsim makes."""
_ONLY_SHARDS = (
    "under FSDP2, the model, its state_dict() and copies of it hold only this rank's shards, and saving them "
    "would lose the rest; save ddpsim.full_state(module, optimizer), which all ranks call, or use "
    "torch.distributed.checkpoint"
)
_adopted: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def is_ours(value: Any) -> bool:
    """Whether it is a DTensor on a mesh that ddpsim made, or a stand-in for one."""
    mesh = getattr(value, "device_mesh", None) if isinstance(value, Tensor) else None
    return mesh is not None and (mesh.mesh_dim_names or ("",))[-1].startswith(MESH_NAME)


def is_split(tensor: DTensor) -> bool:
    """Whether other ranks hold a part of it."""
    return any(
        not each.is_replicate() and tensor.device_mesh.size(dim) > 1 for dim, each in enumerate(tensor.placements)
    )


def own_rows(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    rows = -(-len(whole) // mesh.size(mesh.ndim - 1))
    start = rows * mesh.get_local_rank(mesh.ndim - 1)
    return whole[start : start + rows]


def shard_like(whole: Tensor, sharded: DTensor) -> Tensor:
    """This rank's part, with no communication. Only that part reaches the device, so `whole` may be a mapped file."""
    if isinstance(whole, DTensor):
        return whole
    mesh = sharded.device_mesh
    device = whole.device if whole.is_meta else mesh.device_type
    if whole.shape != sharded.shape or not sharded.placements[-1].is_shard(0):
        return DTensor.from_local(whole.detach().to(device, copy=True), mesh, [Replicate()] * mesh.ndim)
    part = own_rows(whole.detach(), mesh).to(device, copy=True, memory_format=torch.contiguous_format)
    return DTensor.from_local(part, mesh, sharded.placements, shape=sharded.shape, stride=sharded.stride())


def live_objects(*kinds: type) -> list[Any]:
    """The process's objects of exactly these classes. There may be a million others, which no Python code looks at."""
    objects = gc.get_objects()
    return list(compress(objects, map(set(kinds).__contains__, map(type, objects))))


def optimizers_of(model: nn.Module, given: Optimizer) -> list[Optimizer]:
    """All that hold any of its parameters, such as AdamW beside Muon. A parameter does not know them."""
    parameters = set(model.parameters())

    def found() -> list[Optimizer]:
        others = (each for each in live_objects(*_with_subclasses(Optimizer)) if each is not given)
        built = (each for each in others if isinstance(getattr(each, "param_groups", None), list))
        return [each for each in built if not parameters.isdisjoint(optimized_tensors(each))]

    if found():
        gc.collect()  # one that nobody holds any more may refer to itself
        return [given, *found()]
    return [given]


def adopt(optimizer: Optimizer, sharded: Mapping[Tensor, DTensor]) -> None:
    """Moves it over to the sharded parameters with its state, and lets it load whole state from now on."""
    for group in optimizer.param_groups:
        group["params"][:] = [sharded.get(parameter, parameter) for parameter in group["params"]]
        for parameter in group["params"]:
            if isinstance(parameter, DTensor) and parameter in optimizer.state:
                optimizer.state[parameter] = _sharded_state(optimizer.state.pop(parameter), parameter, group)
    if optimizer not in _adopted:
        _adopted.add(optimizer)
        optimizer.register_load_state_dict_pre_hook(_before_loading_optimizer)


def is_adopted(optimizer: Optimizer) -> bool:
    return optimizer in _adopted


def add_loading_hooks(model: nn.Module) -> None:
    """On each module that has parameters, so that a part of the model can be loaded too."""
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_load_state_dict_pre_hook(_before_loading_module)


@cache
def refuse_saving_shards() -> None:
    stock_save = torch.save
    stock_reduce: Any = DTensor.__reduce_ex__

    @wraps(stock_save)
    def save(obj: object, *args: Any, **kwargs: Any) -> None:
        """It empties its file before it pickles, so a refusal from the tensor would cost the last checkpoint."""
        finder = _ShardFinder(io.BytesIO())
        with suppress(Exception):  # torch.save reports those itself, or has a pickler that can do more
            finder.dump(obj)
        if finder.has_found:
            raise InputError(_ONLY_SHARDS)
        stock_save(obj, *args, **kwargs)

    def reduce(tensor: DTensor, protocol: Any) -> Any:
        """torch.distributed.checkpoint hands shards to a process that writes them."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if _is_shard(tensor) and not caller.startswith(("copy", "multiprocessing.", "torch.distributed.")):
            raise InputError(_ONLY_SHARDS)
        return stock_reduce(tensor, protocol)

    torch.save, DTensor.__reduce_ex__ = save, reduce  # type: ignore[method-assign,assignment]


class _ShardFinder(pickle.Pickler):
    """Visits what `torch.save` would, and copies no tensor."""

    has_found = False

    def persistent_id(self, value: Any) -> int | None:
        held = cast(nn.Module, value).parameters() if isinstance(value, FSDPModule) else [value]
        self.has_found |= any(map(_is_shard, held))
        return 0 if isinstance(value, Tensor | torch.UntypedStorage | torch.TypedStorage) else None


def _is_shard(value: Any) -> bool:
    return is_ours(value) and is_split(value)


def _with_subclasses(kind: type[Any]) -> list[type]:
    return [kind, *(each for subclass in type.__subclasses__(kind) for each in _with_subclasses(subclass))]


def _before_loading_module(module: nn.Module, state: State, prefix: str, metadata: State, *_: object) -> None:
    """`state` is `load_state_dict`'s own copy of the dictionary. It reports a value of another shape itself."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and is_ours(parameter) and value.shape == parameter.shape:
            if metadata.get("assign_to_params_buffers") and not torch.__future__.get_swap_module_params_on_conversion():
                raise InputError(
                    "assign=True would replace the parameters that the optimizer updates; load without it, after "
                    "module.to_empty(device=...) if the model is on the meta device"
                )
            state[prefix + name] = shard_like(value, cast(DTensor, parameter))  # or its stand-in, after a forward


def _before_loading_optimizer(optimizer: Optimizer, saved: State) -> State:
    """Stock loading would move each whole tensor to the device. It reports groups that do not match itself."""
    state = dict(saved["state"])
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):
            if isinstance(parameter, DTensor) and key in state:
                state[key] = _sharded_state(state[key], parameter, saved_group)
    return saved | {"state": state}


def _sharded_state(value: Any, parameter: DTensor, group: Mapping[str, Any]) -> Any:
    if type(value) is dict:
        return {key: _sharded_state(each, parameter, group) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_sharded_state(each, parameter, group) for each in value)
    if not isinstance(value, Tensor):
        return value
    if value.dim() > 0:
        return shard_like(value, parameter)
    on_device = group.get("fused") or group.get("capturable")  # where such optimizers keep their step
    return value.to(parameter.device_mesh.device_type if on_device else value.device, copy=True)

"""Whole state on its way into FSDP2's shards, and shards kept from passing for whole state."""

import gc
import sys
import weakref
from collections.abc import Iterable, Mapping
from functools import cache, wraps
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from ddpsim.errors import InputError
from ddpsim_torch.base.torch_internals import tree_leaves
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.runtime.checkpoints import State

_ONLY_SHARDS = (
    "under FSDP2, state_dict() holds only this rank's shards, and torch.save would lose the rest; save "
    "ddpsim.full_state(module, optimizer), which all ranks call, or use torch.distributed.checkpoint"
)
_adopted: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def shard_like(whole: Tensor, sharded: DTensor) -> Tensor:
    """This rank's part, with no communication. Only that part reaches the device, so `whole` may be a mapped file."""
    if isinstance(whole, DTensor):
        return whole
    mesh = sharded.device_mesh
    if whole.shape != sharded.shape:
        return DTensor.from_local(whole.detach().to(mesh.device_type, copy=True), mesh, [Replicate()] * mesh.ndim)
    rows = -(-len(whole) // mesh.size(mesh.ndim - 1))
    start = rows * mesh.get_local_rank(mesh.ndim - 1)
    part = whole.detach()[start : start + rows].to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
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
        optimizer.register_state_dict_post_hook(lambda _, state: mark_as_shards(tree_leaves(state["state"])))


def is_adopted(optimizer: Optimizer) -> bool:
    return optimizer in _adopted


def add_state_hooks(model: nn.Module) -> None:
    """On each module that has parameters, so that a part of the model can be saved or loaded too."""
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_load_state_dict_pre_hook(_before_loading_module)
            module.register_state_dict_post_hook(_after_saving_module)


def mark_as_shards(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, DTensor) and value.device_mesh.size(value.device_mesh.ndim - 1) > 1:
            vars(value)["ddpsim_shard"] = _NotWhole()
            _refuse_before_opening()


@cache
def _refuse_before_opening() -> None:
    """`torch.save` empties its file before it pickles, so a refusal from the tensor would cost the last checkpoint."""
    stock = torch.save

    @wraps(stock)
    def save(obj: object, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(leaf, DTensor) and "ddpsim_shard" in vars(leaf) for leaf in tree_leaves(obj)):
            raise InputError(_ONLY_SHARDS)
        stock(obj, *args, **kwargs)

    torch.save = save


class _NotWhole:
    """As a tensor's attribute it stops `torch.save`, which would write one rank's shard without a word."""

    def __reduce__(self) -> tuple[Any, ...]:
        if sys._getframe(1).f_globals.get("__name__") == "torch.serialization":
            raise InputError(_ONLY_SHARDS)
        return type(None), ()


def _with_subclasses(kind: type[Any]) -> list[type]:
    return [kind, *(each for subclass in type.__subclasses__(kind) for each in _with_subclasses(subclass))]


def _after_saving_module(module: nn.Module, state: State, prefix: str, metadata: object) -> None:
    mark_as_shards(state.get(prefix + name) for name, _ in module.named_parameters(recurse=False))


def _before_loading_module(module: nn.Module, state: State, prefix: str, *_: object) -> None:
    """`state` is `load_state_dict`'s own copy of the dictionary. It reports a value of another shape itself."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and hasattr(parameter, "placements") and value.shape == parameter.shape:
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

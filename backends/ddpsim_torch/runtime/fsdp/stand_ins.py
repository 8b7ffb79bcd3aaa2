"""Keeps a loop's references to the weights working, although `fully_shard` replaces the parameters.

Three kinds of tensor would silently stop following training: a parameter from before `prepare`, as in a list; an alias
of one, as in a `state_dict()`; and the gathered copy that the model lists after a forward. A parameter cannot become a
DTensor, so each of these changes its class to `StandIn`, which passes every operation on to the weight of the moment.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ddpsim.errors import InputError
from ddpsim_torch.base.fsdp_internals import Unit, Weight
from ddpsim_torch.base.sharding_internals import storage_users, without_subclass_overrides
from ddpsim_torch.base.torch_internals import tree_leaves, tree_map_only
from ddpsim_torch.runtime.fsdp.dtensors import assignment_refusal, is_in_place, operate, tensors_among
from ddpsim_torch.runtime.fsdp.state import live_objects

_ABOUT_THE_WEIGHT = ("__get__", "__set__", "__reduce_ex__", "register_hook", "register_post_accumulate_grad_hook")
"""With the operations in place, the calls that a gathered copy must not answer. The first two are properties'."""
_PROPERTIES_THAT_COMPUTE = ("T", "mT", "H", "mH")


class Followed:
    """What the stand-ins for one weight follow."""

    def __init__(self, name: str, unit: Unit, weight: Weight) -> None:
        self.name, self.unit, self.weight = name, unit, weight
        self.is_written = False
        """Whether the shard has changed since it was gathered."""

    def tensor(self, *, only_reads: bool) -> Any:
        gathered = self.weight.gathered
        in_pass = type(gathered) is not StandIn
        uses_gathered = self.unit.is_gathered and (in_pass or (only_reads and not self.is_written))
        return gathered if uses_gathered else self.weight.sharded


class _Link(NamedTuple):
    followed: Callable[[], Followed | None]
    """Weak, as the garbage collector cannot see through a tensor that autograd holds too."""
    kind: str
    """`"parameter"`, `"detached"`, or `"part"` for a view that no shard corresponds to."""


class StandIn(nn.Parameter):
    link: _Link

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        if name in ("eq", "__eq__") and args[0] is not args[1] and hash(args[0]) == hash(args[1]):
            return True
        if name == "detach" or (name, attribute) == ("__get__", "data"):
            return stand_in(torch.empty(0), _followed_by(args[0]), "detached")
        if (name, attribute) == ("__set__", "data"):
            raise assignment_refusal()
        in_place = is_in_place(name)
        is_about_weight = name in _ABOUT_THE_WEIGHT and attribute not in _PROPERTIES_THAT_COMPUTE
        changed = (args or list(kwargs.values()))[0] if in_place or is_about_weight else kwargs.get("out")
        written = [each for each in tree_leaves(changed) if isinstance(each, StandIn)]
        if not is_about_weight and name != "requires_grad_":
            for each in written:
                _followed_by(each).is_written = True
        with without_subclass_overrides():
            # A copy is kept for later, when it must fit the shard and not be rounded to `param_dtype`.
            takes_shards = name == "clone" or name.endswith("_like") or DTensor in map(type, tensors_among(args))
            result = _passed_on(func, args, kwargs, shards=bool(written) or takes_shards)
            if not written and _views_a_gathered_copy(result, args):  # a write to it would be lost
                return _passed_on(func, args, kwargs, shards=True)
        return args[0] if in_place and args and isinstance(args[0], StandIn) else result

    def __getattr__(self, name: str) -> Any:
        """A DTensor's own methods, such as `full_tensor`."""
        if name == "link" or name.startswith("__") or not hasattr(DTensor, name):
            raise AttributeError(f"'Parameter' object has no attribute {name!r}")
        return getattr(_followed_by(self).weight.sharded, name)

    def __hash__(self) -> int:
        """Makes it the same key as the parameter that the model and the optimizer now list, which it also equals."""
        followed = self.link.followed()
        return hash(followed.weight.sharded) if followed and self.link.kind == "parameter" else id(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _followed_by(self).weight.sharded.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _followed_by(self).weight.sharded.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(followed.weight.sharded) if (followed := self.link.followed()) else "a weight of a deleted model"


def stand_in(tensor: Tensor, followed: Followed, kind: str = "parameter") -> Tensor:
    vars(tensor)["link"] = _Link(weakref.ref(followed), kind)
    tensor.__class__ = StandIn
    return tensor


def redirect(originals: Mapping[nn.Parameter, Followed]) -> None:
    """Turns the parameters from before `fully_shard` and their aliases into stand-ins, and frees their memory.

    Dictionaries and sets that have them as keys get the sharded parameters instead, which a stand-in finds too.
    """
    aliased = {
        original.untyped_storage().data_ptr(): original
        for original in originals
        if not original.is_meta and original.numel() and storage_users(original) > 1
    }
    replaced: list[tuple[Tensor, Followed, str]] = [(*each, "parameter") for each in originals.items()]
    for container in live_objects(dict, defaultdict, OrderedDict, set):
        if isinstance(next(iter(container), None), nn.Parameter) and container is not originals:
            _replace_keys(container, originals)
    for tensor in live_objects(Tensor) if aliased else ():
        if (original := _aliased_by(tensor, aliased)) is not None:
            is_whole = tensor.is_set_to(original) and tensor.dtype == original.dtype
            replaced.append((tensor, originals[original], "detached" if is_whole else "part"))
    for tensor, followed, how in replaced:
        with suppress(TypeError):  # a subclass with slots keeps its class, and fails by its size
            tensor.grad, tensor.data = None, tensor.new_empty(0)
            stand_in(tensor, followed, how)


def _replace_keys(container: Any, originals: Mapping[Any, Followed]) -> None:
    if originals.keys().isdisjoint(container):
        return
    keys = [originals[key].weight.sharded if key in originals else key for key in container]
    entries = dict(zip(keys, container.values(), strict=True)) if isinstance(container, dict) else keys
    container.clear()
    container.update(entries)


def _aliased_by(tensor: Tensor, aliased: Mapping[int, nn.Parameter]) -> nn.Parameter | None:
    with suppress(RuntimeError, NotImplementedError):  # sparse and other tensors that have no storage
        return None if tensor.grad_fn else aliased.get(tensor.untyped_storage().data_ptr())
    return None


def _followed_by(tensor: StandIn) -> Followed:
    followed = tensor.link.followed()
    if followed is None:
        raise InputError("this tensor stood for a weight under FSDP2, whose model is gone; keep a clone() instead")
    if tensor.link.kind == "part":
        raise InputError(
            f"this view of {followed.name!r} is from before prepare, and FSDP2 has replaced the weight; "
            'keep a clone() instead, or use strategy="sharded"'
        )
    return followed


def _passed_on(func: Any, args: Any, kwargs: Any, *, shards: bool) -> Any:
    def current(tensor: StandIn) -> Any:
        found = _followed_by(tensor).tensor(only_reads=not shards)
        return found.detach() if tensor.link.kind == "detached" else found

    args, kwargs = tree_map_only(StandIn, current, (args, kwargs))
    return operate(func, args, kwargs)


def _views_a_gathered_copy(result: object, args: Any) -> bool:
    """One that autograd does not follow, so that it may be written to."""
    if type(result) is not Tensor or (result.requires_grad and torch.is_grad_enabled()):
        return False
    if not args or not isinstance(args[0], StandIn):
        return False
    gathered = _followed_by(args[0]).weight.gathered
    return type(gathered) is StandIn and result.untyped_storage().data_ptr() == gathered.untyped_storage().data_ptr()

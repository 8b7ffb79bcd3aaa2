"""Has a DTensor answer a loop as a whole tensor would, or refuse by name. Only the meshes that ddpsim made change.

Stock DTensors give this rank's part for `p.grad.norm().item()`, ignore `p.data = x`, lose what is written to `p[0]`,
which is a gathered copy and no view, and raise when they meet a whole tensor.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from ddpsim.errors import InputError
from ddpsim_torch.base.fsdp_internals import handle_operators, local_of
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.sharding_internals import before_assignment_as_data, without_subclass_overrides
from ddpsim_torch.base.torch_internals import READ_SCALAR, is_view, tree_leaves, tree_map_only, version_of
from ddpsim_torch.runtime.fsdp.lockstep import expect_on_all_ranks
from ddpsim_torch.runtime.fsdp.state import is_ours, is_split, shard_like

_IN_PLACE = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow", "iand", "ior")}
_READERS = {"__float__", "__int__", "__bool__", "__index__", "__complex__", "tolist", "numpy", "__array__"}
_VIEWS = {"__getitem__", "select", "narrow", "chunk", "split", "unbind", "diagonal", "view", "reshape", "flatten"}
_MENDED = {*_READERS, *_VIEWS, "__format__", "__set__", "__setitem__", "mean"}
_ELEMENTWISE = {
    *("copy", "add", "sub", "rsub", "mul", "div", "rdiv", "true_divide", "pow", "lerp", "addcmul", "addcdiv"),
    *("where", "masked_fill", "clamp", "clip", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "and", "or"),
}
_TORCHS_REFUSALS = (
    "sharding strategy",
    "Sharding propagation failed",
    "redistribution",
    "placement change",
    "with DTensor",
    "from dtensor args",
)
_OR_SHARDED = 'or use strategy="sharded"'


class _Copy(NamedTuple):
    """What a view of a sharded tensor returned."""

    part: DTensor
    version: int
    source: DTensor
    view: Callable[[Tensor], Tensor]


_copies: dict[int, _Copy] = {}
"""Those since the last check, by the part's `id`."""


@functools.cache
def mend_dtensors(stand_in: type[Tensor]) -> None:
    def torch_function(kind: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """An optimizer comes here some twenty times for each parameter, so the usual cases go first."""
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [] if name == "__get__" else tensors_among((*args, *kwargs.values()))
        if stand_in in (kinds := set(map(type, tensors))):
            return stand_in.__torch_function__(func, types, args, kwargs)
        with without_subclass_overrides():
            if not tensors:
                return func(*args, **kwargs)
            if len(kinds) > 1 or name in _MENDED or _copies or any(map(_is_partial, tensors)):
                return operate(func, args, kwargs)
            return call_or_refuse(func, args, kwargs) if is_ours(tensors[0]) else func(*args, **kwargs)

    def add_to(tensor: DTensor, other: Any) -> Any:
        """A running sum changes its placement, or becomes whole, which it cannot do in place."""
        is_sum = is_ours(tensor) and not tensor.dim() and (_is_trained(tensor) or not _is_replicated(tensor))
        return tensor + other if is_sum else tensor.add_(other)

    def check_assignment(tensor: Tensor, value: Tensor) -> None:
        """`whole.data = p` would leave it with no memory."""
        if is_ours(value) and not isinstance(tensor, DTensor):
            raise _writing_refusal()

    before_assignment_as_data(check_assignment)
    for name, method in {"__torch_function__": classmethod(eager(torch_function)), "__iadd__": add_to}.items():
        setattr(DTensor, name, method)
    handle_operators([READ_SCALAR], is_ours, lambda _, args, kwargs: _readable(args[0]).item())


def check_copies() -> None:
    """A write through a view of such a copy shows only in its version."""
    is_lost = any(version_of(each.part) != each.version for each in _copies.values())
    _copies.clear()
    if is_lost:
        raise InputError(
            "the loop wrote to a part of a part of a weight or a gradient, which under FSDP2 is a copy; index it "
            f"once, as in p.data[0, :3] = 0, {_OR_SHARDED}"
        )


def assignment_refusal() -> InputError:
    return InputError(
        "the loop assigns to the .data of a weight or a gradient, which FSDP2's DTensors ignore; write in place, as "
        f"with .data.copy_(...), {_OR_SHARDED}"
    )


def is_in_place(name: str) -> bool:
    """Such an operation changes its first argument, and only reads the others."""
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def operate(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs any call that has a DTensor among its arguments. The caller has turned subclasses' overrides off."""
    name = getattr(func, "__name__", "")
    if name == "__get__" or torch.compiler.is_compiling():
        return func(*args, **kwargs)
    tensors = tensors_among((*args, *kwargs.values()))
    if not any(map(is_ours, tensors)):
        return func(*args, **kwargs)
    if name == "__set__":
        return func(args[0], _assignable(args[0], func.__self__.__name__, args[1]))
    if name in _READERS or (name == "__format__" and args[1]):
        return func(*tree_map_only(DTensor, _readable, args), **kwargs)
    if name in _VIEWS and args and is_ours(args[0]) and _is_sharded(args[0]):
        return _parts(func, args, kwargs)
    if name == "__setitem__" and is_ours(args[0]) and _is_sharded(args[0]):
        return _assign_part(*args)
    if name == "mean" and args and _is_sharded(args[0]) and args[0].numel():
        return _mean(*args, **kwargs)
    plain = [each for each in tensors if not isinstance(each, DTensor)]
    if name == "grad" and plain and any(is_ours(each) and each.is_leaf for each in tensors):
        raise InputError(
            "torch.autograd.grad asks for the gradient of a weight, but FSDP2 computes with a gathered copy of it; "
            f"call backward and read .grad, {_OR_SHARDED}"
        )
    written = tensors_among([tensors[0] if not args else args[0]] if is_in_place(name) else [kwargs.get("out")])
    if not written and _operation(func) in _ELEMENTWISE and any(map(_is_partial, tensors)):
        args = _reduced(func, args)
        tensors = tensors_among((*args, *kwargs.values()))
    result = _combined(func, args, kwargs, tensors, written) if plain else call_or_refuse(func, args, kwargs)
    for each in written if _copies else ():
        if copy := _copies.get(id(each)):
            _write_back(copy)
    return result


def call_or_refuse(func: Any, args: Any, kwargs: Any) -> Any:
    """Names the way out where DTensor gives up."""
    try:
        return func(*args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            raise _mixing_refusal(func) from error
        if any(each in str(error) for each in _TORCHS_REFUSALS):
            raise InputError(
                f"torch cannot run {func.__name__} on a weight or a gradient that FSDP2 has sharded; "
                f"call .full_tensor() on it first on all ranks, {_OR_SHARDED}"
            ) from error
        raise


def _mean(tensor: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    """Torch 2.9 takes the mean of the means of uneven shards."""
    dtype = dtype or tensor.dtype
    total = torch.sum(tensor, *args, dtype=torch.promote_types(dtype, torch.float32), **kwargs)
    return (total * (total.numel() / tensor.numel())).to(dtype)


def _reduced(func: Any, args: Any) -> Any:
    """Only sums can be added or scaled part by part. Torch 2.9 also adds 1 to each rank's part for `p.norm() + 1`."""

    def is_sum(each: Any) -> bool:
        return _is_partial(each) and all(one.is_replicate() or one == Partial() for one in each.placements)

    adds = _operation(func) in ("add", "sub", "rsub")
    if all(is_sum(each) or (isinstance(each, int | float) and not (adds and each)) for each in args):
        return args

    def reduced(each: DTensor) -> DTensor:
        return each.redistribute(placements=[Replicate() if one.is_partial() else one for one in each.placements])

    return tree_map_only(_is_partial, reduced, args)


def _readable(tensor: DTensor) -> Tensor:
    """It cannot add the ranks' parts up, since it cannot know whether the other ranks ask too."""
    local = local_of(tensor).detach()
    if is_split(tensor) and (_is_partial(tensor) or tensor.numel() > 1 or not local.numel()):
        raise InputError(
            "the loop reads a tensor, a sum or a norm of which FSDP2 has only this rank's part; call .full_tensor() "
            f"on it first on all ranks, take the norm from ddpsim.clip_grad_norm_, {_OR_SHARDED}"
        )
    return local


def _assignable(tensor: DTensor, attribute: str, value: Any) -> Any:
    if attribute == "data":
        raise assignment_refusal()
    # Deterministic mode leaves each rank's own whole gradient there under `no_sync`.
    if attribute == "grad" and type(value) is Tensor and type(tensor.grad) is not Tensor:
        return _own_part(value, tensor)
    return value


# Beside whole tensors


def _combined(func: Any, args: Any, kwargs: Any, tensors: list[Tensor], written: list[Tensor]) -> Any:
    distributed = [each for each in tensors if isinstance(each, DTensor)]
    plain = [each for each in tensors if not isinstance(each, DTensor)]
    writes_plain = any(not isinstance(each, DTensor) for each in written)
    if not writes_plain and not any(map(_is_trained, tensors)) and not any(each.dim() for each in plain):
        return call_or_refuse(func, args, kwargs)  # torch takes scalars

    if all(_is_replicated(each) or _is_penalty(each) for each in distributed):
        if any(isinstance(each, DTensor) and _is_trained(each) for each in written):
            raise _mixing_refusal(func)
        wholes, keywords = tree_map_only(DTensor, _whole, (args, kwargs))
        result = func(*wholes, **keywords)
        return args[0] if args and written and result is wholes[0] else result

    if writes_plain:
        raise _writing_refusal()
    if _operation(func) in _ELEMENTWISE:
        by_shape = {each.shape: each for each in distributed}

        def own_part(each: Tensor) -> Tensor:
            if isinstance(each, DTensor):
                return each
            like = by_shape.get(each.shape, distributed[0])
            if _is_trained(each) or torch.broadcast_shapes(each.shape, like.shape) != like.shape:
                raise _mixing_refusal(func)
            return _own_part(each, like) if each.dim() else each

        args, kwargs = tree_map_only(Tensor, own_part, (args, kwargs))
    return call_or_refuse(func, args, kwargs)


def _own_part(whole: Tensor, like: DTensor) -> Tensor:
    expect_on_all_ranks(whole, like.device_mesh)
    return shard_like(whole, like)


def _whole(tensor: DTensor) -> Tensor:
    """Only a term of the loss takes a collective, which all ranks compute. Its gradient is their mean, as under DDP."""
    if not _is_trained(tensor):
        return local_of(tensor).detach()
    whole, mesh = tensor.full_tensor().clone(), tensor.device_mesh
    whole.register_hook(lambda own: DTensor.from_local(own / mesh.size(), mesh, [Partial()] * mesh.ndim).full_tensor())
    return whole


def _writing_refusal() -> InputError:
    return InputError(
        "the loop writes a weight, a gradient or a norm, of which FSDP2 leaves each rank a part, into a whole tensor, "
        "as a moving average from before prepare does; clone the parameters after prepare, call .full_tensor() on "
        f"all ranks, {_OR_SHARDED}"
    )


def _mixing_refusal(func: Any) -> InputError:
    return InputError(
        f"{func.__name__} combines a whole tensor with a weight or a gradient outside the forward of its unit, where "
        "FSDP2 leaves each rank a shard; compute with weights inside the model's forward, leave a layer that is not "
        f"called to the root with units=(), detach() a tensor that is only an anchor, {_OR_SHARDED}"
    )


# Views that are copies


def _parts(func: Any, args: Any, kwargs: Any) -> Any:
    source, rest = args[0], args[1:]
    indices = tree_map_only(Tensor, lambda each: shard_like(each, source), rest)
    result = call_or_refuse(func, (source, *indices), kwargs)

    def followed(index: int, part: Any) -> Any:
        if not is_ours(part) or not _is_replicated(part) or not is_view(part) or part.grad_fn:
            return part
        part = part.clone()  # autograd takes it for a view, which shares the weight's version
        if not part.is_inference():
            _copies[id(part)] = _Copy(part, version_of(part), source, lambda whole: view(whole)[index])
        return part

    def view(whole: Tensor) -> list[Tensor]:
        return tensors_among([func(whole, *rest, **kwargs)])

    return followed(0, result) if isinstance(result, Tensor) else tuple(map(followed, range(len(result)), result))


def _write_back(copy: _Copy) -> None:
    _change(copy.source, lambda whole: copy.view(whole).copy_(local_of(copy.part)), [local_of(copy.part)])
    _copies[id(copy.part)] = copy._replace(version=version_of(copy.part))


def _assign_part(tensor: DTensor, index: Any, value: Any) -> None:
    index, value = tree_map_only(DTensor, lambda each: each.detach().full_tensor(), (index, value))
    _change(tensor, lambda whole: whole.__setitem__(index, value), tensors_among(tree_leaves((index, value))))


def _change(tensor: DTensor, change: Callable[[Tensor], object], operands: list[Tensor]) -> None:
    """All ranks gather the tensor for this, as they do for DTensor's own indexing."""
    with torch.no_grad():
        change(whole := tensor.full_tensor())
    for each in operands:
        expect_on_all_ranks(each, tensor.device_mesh)
    tensor.copy_(shard_like(whole, tensor))


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def _operation(func: Any) -> str:
    return str(getattr(func, "__name__", "")).removeprefix("_foreach").strip("_")


def _is_partial(value: object) -> bool:
    return isinstance(value, DTensor) and any(each.is_partial() for each in value.placements)


def _is_sharded(tensor: DTensor) -> bool:
    return any(placement.is_shard() for placement in tensor.placements)


def _is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_penalty(tensor: DTensor) -> bool:
    return _is_trained(tensor) and not tensor.dim()

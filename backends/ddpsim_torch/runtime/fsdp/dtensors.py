"""Mends or refuses the three idioms that a DTensor answers wrongly and in silence, on the meshes that ddpsim made.

`p.grad.norm().item()` gives the norm of this rank's shard. `p.data = x` does nothing. And `p[0]` is a gathered copy
and no view, so that what is written to it is lost.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ddpsim.errors import InputError
from ddpsim_torch.base.torch_internals import version_of
from ddpsim_torch.runtime.fsdp.state import shard_like

_TO_PYTHON = ("item", "__float__", "__int__", "__bool__")
OVERRIDDEN = (*_TO_PYTHON, "__getitem__", "__setitem__")
_guards: "weakref.WeakSet[DTensorGuard]" = weakref.WeakSet()


class DTensorGuard:
    """Acts for as long as it lives. Other meshes' DTensors keep their stock behaviour."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.copies: list[tuple[Tensor, int]] = []
        """What indexing has returned since the last check, and its version then."""
        _override_methods()
        _guards.add(self)

    def check_copies(self) -> None:
        copies, self.copies = self.copies, []
        if any(version_of(copy) != version for copy, version in copies):
            raise InputError(
                "the loop wrote to rows of a weight or a gradient, which under FSDP2 are a copy; assign to them "
                'instead, as in p.data[0] = 0, or use strategy="sharded"'
            )


def assignment_refusal() -> InputError:
    return InputError(
        "the loop assigns to the .data of a weight or a gradient, which FSDP2's DTensors ignore; write in place, as "
        'with .data.copy_(...), or use strategy="sharded"'
    )


def _guard_of(tensor: DTensor) -> DTensorGuard | None:
    return next((guard for guard in _guards if guard.mesh == tensor.device_mesh), None)


def _to_python(stock: Callable[[Tensor], Any]) -> Callable[[DTensor], Any]:
    """It cannot add the ranks' parts up, since it cannot know whether the other ranks ask too."""

    def converted(tensor: DTensor) -> Any:
        parts = (tensor.device_mesh.size(dim) for dim, each in enumerate(tensor.placements) if each.is_partial())
        if any(count > 1 for count in parts) and _guard_of(tensor):
            raise InputError(
                "the loop reads a sum or a norm of which FSDP2 has only this rank's part; call .full_tensor() on it "
                'first on all ranks, take the norm from ddpsim.clip_grad_norm_, or use strategy="sharded"'
            )
        return stock(tensor)

    return converted


def _get_item(tensor: DTensor, index: Any) -> Tensor:
    part = Tensor.__getitem__(tensor, index)
    is_copy = isinstance(part, DTensor) and _is_sharded(tensor) and not _is_sharded(part)
    if is_copy and not part.grad_fn and not part.is_inference() and (guard := _guard_of(tensor)):
        part = part.clone()  # autograd takes it for a view, which shares the weight's version
        guard.copies.append((part, version_of(part)))
    return part


def _set_item(tensor: DTensor, index: Any, value: Any) -> None:
    """All ranks gather the tensor for this, as they do for DTensor's own indexing."""
    if not _is_sharded(tensor) or not (guard := _guard_of(tensor)):
        return Tensor.__setitem__(tensor, index, value)
    guard.copies = [each for each in guard.copies if each[0] is not value]  # as in `p[0] += 1`

    def whole(each: Any) -> Any:
        return each.full_tensor() if isinstance(each, DTensor) else each

    with torch.no_grad():
        changed = tensor.full_tensor()
        changed[tuple(map(whole, index)) if isinstance(index, tuple) else whole(index)] = whole(value)
    tensor.copy_(shard_like(changed, tensor))
    return None


def _is_sharded(tensor: DTensor) -> bool:
    return any(placement.is_shard() for placement in tensor.placements)


@functools.cache
def _override_methods() -> None:
    stock_data: Any = Tensor.data

    def set_data(tensor: DTensor, value: Tensor) -> None:
        if _guard_of(tensor):
            raise assignment_refusal()
        stock_data.__set__(tensor, value)

    methods: dict[str, object] = {"data": property(stock_data.__get__, set_data)}
    methods |= {name: _to_python(getattr(Tensor, name)) for name in _TO_PYTHON}
    for name, method in (methods | {"__getitem__": _get_item, "__setitem__": _set_item}).items():
        setattr(DTensor, name, method)

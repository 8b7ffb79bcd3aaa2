"""Tensors that have no memory, and stand for values that are elsewhere or still on their way.

Every operator on one reaches its `__torch_dispatch__`, on any thread and also from TorchScript or C++. Code that takes
its raw pointer gets an error, and never an old value.
"""

import hashlib
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ddpsim_torch.base.checksums import checksum_of, sums_of
from ddpsim_torch.base.sharding_internals import (
    TYPE_CHECK,
    before_assignment_as_data,
    is_staging,
    point_at,
    tensor_without_memory,
)
from ddpsim_torch.base.torch_internals import PLAIN_TORCH_FUNCTION, changes_or_views_an_input, tree_map_only


class Proxy(Tensor):
    __torch_function__ = PLAIN_TORCH_FUNCTION

    def take_real_memory(self) -> None:
        """Called before `other.data = self`, which copies the pointer to the memory."""
        raise NotImplementedError


@cache
def intercept_assignments() -> object:
    """Call it before making a proxy. Tensors without a `__torch_dispatch__` never reach the hook."""
    return before_assignment_as_data(lambda _, new: new.take_real_memory() if isinstance(new, Proxy) else None)


class Sharded:
    """A tensor whose parts lie on several ranks. Any rank may read or change it alone.

    To be changed or viewed it is fetched, and `whole` is its value on this rank from then on. The ranks compare such
    values when they next meet in `optimizer.step()`.
    """

    whole: Tensor | None = None
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def fetch(self) -> Tensor:
        """The value that the shards give, as a new tensor, which may be on the CPU."""
        raise NotImplementedError

    def read(self) -> Tensor:
        """The value, for a caller that leaves it alone. It may be on the CPU."""
        return self.fetch() if self.whole is None else self.whole

    def resolve(self) -> Tensor:
        """The value as a real tensor, whose changes count."""
        with torch.inference_mode(False), torch.no_grad():
            self.whole = self.read().to(self.device)
        return self.whole

    def assign(self, values: Tensor) -> None:
        self.whole = values

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """`async_save` makes a plain tensor of the values, and then copies a tensor's attributes."""


def _on_whole(name: str) -> Callable[..., Any]:
    """For a method that reads the memory without running an operator."""

    def method(self: "ShardedTensor", *args: Any, **kwargs: Any) -> Any:
        if is_staging(sys._getframe(1)):  # it only copies to the host, so the device is spared the whole state
            self.source.assign(self.source.read())
            return getattr(self.source.whole, name)(*args, **kwargs)
        return getattr(self.source.resolve(), name)(*args, **kwargs)

    return method


class ShardedTensor(Proxy):
    """What a script holds in the place of a `Sharded` tensor. Its aliases, as from `detach()`, share the `source`."""

    source: Any

    @classmethod
    def of(cls, source: Sharded) -> Any:
        tensor = tensor_without_memory(cls, source.shape, source.strides, source.dtype, source.device)
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return args[0].of(args[0].source)
        if func is TYPE_CHECK:
            return args[0].device.type == args[1].device.type
        if (name := func.overloadpacket.__name__).startswith("new_") or name.endswith("_like"):  # they read no value
            like = torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device=args[0].device)
            args = (like, *args[1:])
        # Collectives write to their arguments without saying so.
        may_write = func.namespace != "aten" or changes_or_views_an_input(func)

        def real(tensor: ShardedTensor) -> Any:
            return tensor.source.resolve() if may_write else tensor.source.read().to(tensor.device)

        args, kwargs = tree_map_only(ShardedTensor, real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def take_real_memory(self) -> None:
        point_at(self, self.source.resolve())

    @property
    def data(self) -> Tensor:
        alias: Tensor = self.of(self.source)
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(values, ShardedTensor) and values.source is self.source:
            return
        values = values.source.resolve() if isinstance(values, ShardedTensor) else values.detach()
        point_at(self, values)
        self.source.assign(values)

    numpy, data_ptr, untyped_storage = _on_whole("numpy"), _on_whole("data_ptr"), _on_whole("untyped_storage")
    as_subclass = _on_whole("as_subclass")
    __dlpack__, share_memory_ = _on_whole("__dlpack__"), _on_whole("share_memory_")

    def tolist(self) -> Any:
        return self.source.read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.source.read().to(self.device))

    def __format__(self, format_spec: str) -> str:
        return format(self.source.read(), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.source.read().to(self.device, copy=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A checkpoint gets a plain tensor, which has not passed through this rank's GPU."""
        return self.source.read().__reduce_ex__(protocol)


def described(value: object) -> object:
    """What the ranks compare of a value. Of an object that may not print alike on all, it is only the type."""
    if isinstance(value, Tensor):
        whole = value.source.read() if isinstance(value, ShardedTensor) else value
        whole = whole.to_dense() if whole.is_sparse else whole
        return whole.shape, checksum_of(sums_of(whole))
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    return value if value is None or isinstance(value, int | float | str) else type(value).__name__


def digest(description: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(description).encode(), digest_size=7).digest(), "big")

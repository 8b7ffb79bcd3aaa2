"""A weight that waits for its all-gather, whoever reads it.

Hooks on modules are not enough, because weights are read outside their owner's `forward`: by `nn.MultiheadAttention`,
a tied head, a moving average, `state_dict()`. So each parameter guards itself, in two ways, until its bucket is in:

- Its class is `ArrivingParameter`, whose Python methods wait, and then make it a plain parameter again.
- Its contents are swapped with those of a `StandIn`, which has no memory. So `torch.tensor(p)`, TorchScript and C++,
  which do not ask the class, reach `__torch_dispatch__`. That waits too, and passes the gradient on to the weight.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ddpsim.errors import warn
from ddpsim_torch.base import sharding_internals as internals
from ddpsim_torch.base.torch_internals import tree_map_only
from ddpsim_torch.runtime.sharded.proxies import Proxy, intercept_assignments

_PROPERTIES = ("shape", "dtype", "device", "requires_grad", "ndim", "is_leaf", "is_cuda", "is_sparse", "layout")
_METHODS = ("numel", "nelement", "size", "dim", "stride", "element_size", "is_floating_point", "is_complex", "__hash__")
_READS_NO_VALUES = frozenset(
    [*(getattr(Tensor, name).__get__ for name in _PROPERTIES), *(getattr(Tensor, name) for name in _METHODS)]
)
"""If these waited, a loop that merely walks over the parameters would end the overlap."""


class _Swappable(Proxy):
    """One of two Python objects, of which one has a weight's real contents and the other those with no memory."""

    ddpsim_twin: Any
    ddpsim_gather: "Gather | None"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not internals.TYPE_CHECK:
            tree_map_only(_Swappable, _Swappable.take_real_memory, (args, kwargs))
        return _on_real_contents(func, args, kwargs)

    def take_real_memory(self) -> None:
        """C++ may go on to take the pointer, so the contents get the memory too, and are not used again."""
        if self.ddpsim_gather is not None and internals.is_dispatched_to_python(self):
            self.ddpsim_gather.finish()
            internals.point_at(self, self.ddpsim_twin)
            self.ddpsim_gather.has_spent_stand_ins = True


class StandIn(_Swappable):
    pass


class ArrivingTensor(_Swappable):
    """A weight, or a tensor from `state_dict()`, whose new values are still on their way from the other ranks."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Some are left only if this has interrupted the undoing, as a signal handler or another thread can.
        if func in _READS_NO_VALUES or _wait_for((*args, *kwargs.values()) if kwargs else args):
            return _on_real_contents(func, args, kwargs)
        return func(*args, **kwargs or {})

    @property
    def grad(self) -> Any:
        return self.ddpsim_twin.grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        self.ddpsim_twin.grad = gradient

    def as_subclass(self, cls: Any) -> Any:
        return Tensor.as_subclass(self._arrived(), cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._arrived().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._arrived().__reduce_ex__(protocol)

    def _arrived(self) -> Any:
        if not _wait_for([self]):
            return self
        values = self.detach()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values


class ArrivingParameter(ArrivingTensor, nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # as made by type(parameter)(values)

    def detach(self) -> Tensor:
        """`nn.Parameter(weight)` takes the class for a custom one, and insists that this returns the weight's."""
        values = Tensor.detach(self)
        return nn.Parameter(values) if sys._getframe(1).f_code is nn.Parameter.__new__.__code__ else values


_GUARDED: dict[type, type] = {nn.Parameter: ArrivingParameter, Tensor: ArrivingTensor}
_PLAIN = {guarded: plain for plain, guarded in _GUARDED.items()}


def _on_real_contents(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    def real(tensor: _Swappable) -> Any:
        return tensor.ddpsim_twin if internals.is_dispatched_to_python(tensor) else tensor

    args, kwargs = tree_map_only(_Swappable, real, (args, kwargs or {}))
    with internals.without_subclass_overrides():
        return func(*args, **kwargs)


def _wait_for(values: Iterable[Any]) -> bool:
    """Waits for the weights among the values, and in lists among them. True if any is still guarded."""
    is_any_left = False
    for value in values:
        if value.__class__ in _PLAIN:
            if gather := value.__dict__.get("ddpsim_gather"):
                gather.wait()
            is_any_left |= value.__class__ in _PLAIN
        elif isinstance(value, list | tuple):
            is_any_left |= _wait_for(value)
    return is_any_left


class _StandFor(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        stand_in: StandIn = internals.tensor_without_memory(
            StandIn, weight.shape, weight.stride(), weight.dtype, weight.device, asks_for_sizes=True
        )
        stand_in.ddpsim_twin, stand_in.ddpsim_gather = weight, None
        return stand_in

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def stand_in_for(weight: Tensor) -> Any:
    with torch.inference_mode(False), torch.enable_grad():
        return _StandFor.apply(weight)  # type: ignore[no-untyped-call]


class Gather:
    """One bucket's all-gather, and the tensors that are guarded until somebody waits for it."""

    def __init__(self, finish: Callable[[], None], device: torch.device) -> None:
        self._finish: Callable[[], None] | None = finish
        self.gpu_index = device.index if device.type == "cuda" else -1
        self._guarded: list[tuple[Any, Any]] = []
        self._to_unguard = iter(self._guarded)
        self.has_spent_stand_ins = False

    @property
    def is_guarding(self) -> bool:
        return bool(self._guarded)

    def guard(self, tensors: Sequence[Any], stand_ins: Sequence[Any]) -> None:
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            internals.swap_contents(tensor, stand_in)
            tensor.ddpsim_twin, tensor.ddpsim_gather, stand_in.ddpsim_gather = stand_in, self, self
            tensor.__class__ = _GUARDED[tensor.__class__]
            self._guarded += [(tensor, stand_in)]

    def finish(self) -> None:
        """Waits for the values. If the gather has failed this raises, now and at every later use of the weights."""
        if finish := self._finish:
            finish()
            self._finish = None

    def unguard(self) -> None:
        """It takes no lock, which a signal handler or a forked child could wait for in vain."""
        for tensor, stand_in in self._to_unguard:  # callers share the iterator, so each tensor is taken once
            internals.swap_contents(tensor, stand_in)
            tensor.__class__ = _PLAIN[tensor.__class__]
            del tensor.ddpsim_twin, tensor.ddpsim_gather
        self._guarded = []

    def wait(self) -> None:
        self.finish()
        self.unguard()

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """The guards go back on afterwards, unless somebody has waited meanwhile."""
        guarded = self._guarded
        self.unguard()
        try:
            yield
        finally:
            if guarded and self._finish is not None:
                self._to_unguard = iter(self._guarded)
                try:
                    self.guard(*zip(*guarded, strict=True))
                except RuntimeError:  # something has taken hold of a weight
                    self.wait()


@cache
def can_guard() -> bool:
    """The guard rests on private parts of torch, so it is tried out on the readers that do not ask a weight's class."""
    waits: list[None] = []
    readers: list[Callable[[Tensor], object]] = [
        lambda weight: torch.asarray(weight, copy=True, requires_grad=False),
        lambda weight: setattr(torch.empty(0, device="cpu"), "data", weight),
    ]
    with suppress(AttributeError, RuntimeError, TypeError):
        intercept_assignments()
        for read in readers:
            weight = nn.Parameter(torch.ones(2, device="cpu"))
            gather = Gather(lambda: waits.append(None), weight.device)
            gather.guard([weight], [stand_in_for(weight)])
            read(weight)
            gather.unguard()
    if len(waits) < len(readers):
        warn(
            f"under torch {torch.__version__} a weight cannot be guarded while it arrives, so optimizer.step() waits "
            "for the all-gathers, which is slower than planned; plan with overlap_gathers=False"
        )
    return len(waits) == len(readers)

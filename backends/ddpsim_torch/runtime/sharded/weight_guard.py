"""Keeps anyone from using a weight while its all-gather is under way.

Hooks on modules are not enough, because weights are read outside their owner's `forward`: by `nn.MultiheadAttention`,
a tied head, a moving average, `state_dict()`. So each parameter guards itself. Until its bucket has arrived, its class
is `ArrivingParameter`, whose every operation first waits and then turns it back into a plain `nn.Parameter`.

Three kinds of reader never ask the parameter, and each has a guard of its own:

- Compiled modules, and modules that hand their weights to a C++ extension, wait when they are entered.
- TorchScript and subclasses of `nn.Parameter` cannot be intercepted, so `optimizer.step()` waits for their buckets.
- So it does for a weight that has an alias, such as a kept `p.data` or `state_dict()`.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ddpsim_torch.base.torch_internals import (
    before_compiled_call,
    is_compiled,
    storage_users,
    without_subclass_overrides,
)

_GATHER = "ddpsim_gather"
_PROPERTIES = ("grad", "shape", "dtype", "device", "requires_grad", "ndim", "is_leaf", "is_cuda", "is_sparse", "layout")
_METHODS = ("numel", "nelement", "size", "dim", "stride", "element_size", "is_floating_point", "is_complex", "__hash__")
_READS_NO_VALUES = frozenset(
    [
        Tensor.grad.__set__,  # type: ignore[union-attr]
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(getattr(Tensor, name) for name in _METHODS),
    ]
)
"""What `zero_grad` and the like use. If they waited, no gather would overlap the next forward."""


class Gather:
    """One bucket's all-gather. Its parameters are guarded from now until the first `wait`."""

    def __init__(self, finish: Callable[[], None], parameters: Sequence[nn.Parameter]) -> None:
        self._finish: Callable[[], None] | None = finish
        self._guarded = [parameter for parameter in parameters if type(parameter) is nn.Parameter]
        self._stream = torch.cuda.current_stream(parameters[0].device) if parameters[0].is_cuda else None
        self._lock = threading.Lock()
        for parameter in self._guarded:
            vars(parameter)[_GATHER] = self
            parameter.__class__ = ArrivingParameter

    def wait(self) -> None:
        """If the gather has failed this raises, now and at every later use of the weights."""
        with self._lock:
            if self._finish is None:
                return
            self._finish()
            if self._stream is not None and self._stream != torch.cuda.current_stream(self._stream.device):
                with torch.cuda.stream(self._stream):  # the guard is about to go, and training reads on this stream
                    self._finish()
            for parameter in self._guarded:
                parameter.__class__ = nn.Parameter
                del vars(parameter)[_GATHER]
            self._finish = None


class ArrivingParameter(nn.Parameter):
    """A parameter whose new values are still on their way from the other ranks."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _READS_NO_VALUES:
            wait_for((*args, *(kwargs or {}).values()))
            return func(*args, **kwargs or {})
        with without_subclass_overrides():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        wait_for([self])
        return nn.Parameter.__deepcopy__(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        wait_for([self])
        return nn.Parameter.__reduce_ex__(self, protocol)


def wait_for(values: Iterable[object]) -> None:
    """Waits for the arriving parameters among the values, and in lists among them."""
    for value in values:
        if isinstance(value, list | tuple):
            wait_for(value)
        elif type(value) is ArrivingParameter:
            if gather := vars(value).get(_GATHER):
                gather.wait()
            else:  # a new one, made by type(parameter)(values)
                value.__class__ = nn.Parameter  # type: ignore[assignment]


def is_unguardable(parameter: nn.Parameter) -> bool:
    """Whether it could be read without being asked: through its own class, or through an alias."""
    return type(parameter) is not nn.Parameter or storage_users(parameter) > 1


def scripted_parameters(model: nn.Module) -> set[nn.Parameter]:
    scripted = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
    return {parameter for module in scripted for parameter in module.parameters()}


def guard_entries(module: nn.Module, guards: ExitStack) -> None:
    """Has the modules that may read weights outside Python wait for them on entry, until `guards` is closed."""
    # The attribute is how the model of a replayed workload, which holds all its weights itself, opts out.
    if isinstance(module, torch.jit.ScriptModule) or getattr(module, "ddpsim_reads_weights_in_python", False):
        return
    if is_compiled(module):
        if undo := before_compiled_call(module, lambda: wait_for(module.parameters())):
            guards.callback(undo)
        else:
            guards.enter_context(module.register_forward_pre_hook(_WaitOnEntry(recurse=True)))
        return
    # torch's own modules need no hook, and one would turn off the fast path of its transformer layers.
    if not type(module).__module__.startswith("torch.") and any(True for _ in module.parameters(recurse=False)):
        guards.enter_context(module.register_forward_pre_hook(_WaitOnEntry(recurse=False)))
    for child in module.children():
        guard_entries(child, guards)


class _WaitOnEntry:
    def __init__(self, *, recurse: bool) -> None:
        self._recurse = recurse

    def __call__(self, module: nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling():
            wait_for(module.parameters(recurse=self._recurse))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies get a function that does nothing, from the standard library so that they load without ddpsim."""
        return getattr, (nullcontext(), "__exit__")

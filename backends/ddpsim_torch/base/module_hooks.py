"""Hooks that watch a user's module without getting in its way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import nn

from ddpsim_torch.base.torch_internals import dynamo_is_loaded


def eager(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` from tracing a hook, without the seconds that importing it takes where it is not used."""
    return torch.compiler.disable(hook) if dynamo_is_loaded() else hook


class UncopiedHook:
    """A copy of a module, such as a moving average or a checkpoint, takes the module's hooks along."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies get a function that does nothing, from the standard library so that they load without ddpsim."""
        return getattr, (nullcontext(), "__exit__")


class OwnHook(UncopiedHook):
    """Acts for one module only, and not for a shallow copy of it."""

    def __init__(self, model: nn.Module, hook: Callable[..., None]) -> None:
        self._call = eager(lambda module, *arguments: hook(*arguments) if module is model else None)

    def __call__(self, *arguments: object) -> None:
        self._call(*arguments)


class EagerOnlyHook(OwnHook):
    """Does nothing inside compiled code, and so leaves its graph in one piece."""

    def __call__(self, *arguments: object) -> None:
        if not torch.compiler.is_compiling():
            self._call(*arguments)


def is_scripted(module: nn.Module) -> bool:
    """A TorchScript module takes no hooks."""
    return type(module).__module__.startswith("torch.jit.")  # by name, as torch is removing TorchScript


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those of a module's input or output."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif isinstance(value, torch.distributions.Distribution):
        yield from tensors_in(vars(value))
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in fields(value)])

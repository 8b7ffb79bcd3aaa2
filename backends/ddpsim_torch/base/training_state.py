"""Running training steps without leaving a trace."""

import random
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, TypeGuard

import numpy as np
import torch
from torch import nn, optim
from torch.optim import Optimizer

from ddpsim.units import MIB
from ddpsim_torch.base.torch_internals import is_view, own_buffers, tree_leaves, without_step_hooks

Restore = Callable[[], None]
MAX_HOST_COPY_BYTES = 256 * MIB
_PLAIN_STATE = (int, float, torch.Tensor, type(None))
_WHOLE_TENSORS = tuple(getattr(optim, name) for name in ("Adafactor", "Muon") if hasattr(optim, name))
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Rprop, optim.Adagrad, optim.Adadelta, optim.ASGD),
)
"""Their tensors can be cut. A subclass may do anything, so it gets whole tensors."""


@contextmanager
def preserved(model: nn.Module, optimizer: Optimizer | None = None) -> Iterator[None]:
    """Restores weights, gradients, buffers, plain attributes, optimizer state and RNG on exit, also after an error.

    Gradients are None on entry. Values go back into the tensors that held them. No device holds much twice: a GPU's
    copies wait on the host, and those of a large CPU model in a temporary file.
    """
    parameters = trained_tensors(model, optimizer)
    tensors: list[torch.Tensor] = [*parameters, *model.buffers()]
    with ExitStack() as stack:
        stack.enter_context(preserved_rng(tensors))
        stack.callback(torch.clear_autocast_cache)  # it may hold casts of weights that are about to change back
        for owner in (*model.modules(), *filter(None, [optimizer])):  # step counters, a loss's centre
            plain = {key: each for key, each in vars(owner).items() if isinstance(each, _PLAIN_STATE)}
            stack.callback(vars(owner).update, plain)
            tensors += [each for each in plain.values() if _is_ordinary(each) and not each.is_inference()]
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)  # a scripted module keeps it in C++
            for name, buffer in own_buffers(module).items():  # forward may rebind a buffer
                stack.callback(own_buffers(module).__setitem__, name, buffer)
        if optimizer is not None:
            stack.enter_context(without_step_hooks(optimizer))  # what they change, such as a moving average, is unknown
            stack.callback(_save_entries([optimizer.state, *optimizer.state.values(), *optimizer.param_groups]))
            leaves = tree_leaves([list(optimizer.state.values()), optimizer.param_groups])
            tensors += [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        for parameter in parameters:
            stack.callback(_take_gradient(parameter))
        tensors = list(dict.fromkeys(tensor for tensor in tensors if not tensor.is_meta))
        host_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.is_cpu)
        file = stack.enter_context(tempfile.TemporaryFile()) if host_bytes > MAX_HOST_COPY_BYTES else None
        for tensor in tensors:
            stack.callback(_save_values(tensor, file if tensor.is_cpu else None))
        stack.callback(clear_gradients, parameters)  # first, to make room for the old ones
        yield


@contextmanager
def preserved_rng(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Restores the generators of Python, NumPy and torch, on the CPU and on the GPUs that hold these tensors."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def trained_tensors(model: nn.Module, optimizer: Optimizer | None) -> list[torch.Tensor]:
    """The model's parameters, and any others that the optimizer steps, such as a loss's temperature."""
    return list(dict.fromkeys([*model.parameters(), *(optimized_tensors(optimizer) if optimizer else ())]))


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """The attribute is how the optimizer of a replayed workload says so."""
    return type(optimizer) in _ELEMENTWISE or bool(getattr(optimizer, "ddpsim_elementwise", False))


def optimized_tensors(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def is_shardable(optimizer: optim.Optimizer) -> bool:
    """Whether it is known to update each tensor from that tensor alone. A subclass may do anything."""
    is_replayed = hasattr(optimizer, "ddpsim_elementwise")
    is_known = is_elementwise(optimizer) or type(optimizer) in _WHOLE_TENSORS or is_replayed
    return is_known and not any(group.get("differentiable") for group in optimizer.param_groups)


def clear_gradients(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _save_entries(mappings: list[dict[Any, Any]]) -> Restore:
    """Which keys each mapping has, and which objects they name. Lists are copied: some optimizers append to them."""
    saved = [
        {key: list(value) if type(value) is list else value for key, value in mapping.items()} for mapping in mappings
    ]

    def restore() -> None:
        for mapping, entries in zip(mappings, saved, strict=True):
            mapping.clear()
            mapping.update(entries)

    return restore


def _save_values(tensor: torch.Tensor, file: IO[bytes] | None) -> Restore:
    # Writing through `.data` leaves the version counter alone, and so keeps the user's pending graphs valid.
    whole = memory = tensor.data
    if memory.layout == torch.strided:  # an expanded tensor can be written only through one of its repeats
        memory = memory[tuple(slice(1 if stride == 0 else None) for stride in memory.stride())]
    saved = _Filed(memory, file) if file and memory.layout == torch.strided else memory.to("cpu", copy=True)

    def restore() -> None:
        values = saved.read() if isinstance(saved, _Filed) else saved
        if not _is_unchanged(memory, values):  # writing to a file that is mapped read-only kills the process
            memory.copy_(values)
        tensor.data = whole  # the step may have rebound it

    return restore


def _is_ordinary(value: object) -> TypeGuard[torch.Tensor]:
    return type(value) is torch.Tensor and not (value.is_nested or value.is_mkldnn or value.is_quantized)


def _is_unchanged(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    """By the bits, and only in the host's memory."""
    if not (_is_ordinary(tensor) and tensor.is_cpu and tensor.layout == torch.strided):
        return False
    now, before = (each.resolve_conj().resolve_neg().unsqueeze(-1).view(torch.uint8) for each in (tensor, saved))
    return torch.equal(now, before)


class _Filed:
    def __init__(self, tensor: torch.Tensor, file: IO[bytes]) -> None:
        self._like, self._file, self._offset = tensor, file, file.tell()
        file.write(self._bytes_of(tensor.resolve_conj().contiguous()))

    def read(self) -> torch.Tensor:
        tensor = torch.empty(self._like.shape, dtype=self._like.dtype, device="cpu")
        self._file.seek(self._offset)
        self._file.readinto(self._bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor

    @staticmethod
    def _bytes_of(tensor: torch.Tensor) -> memoryview:
        return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _take_gradient(parameter: torch.Tensor) -> Restore:
    gradient, parameter.grad = parameter.grad, None
    if gradient is None or gradient.is_cpu or gradient.is_meta or is_view(gradient):  # moving these would free nothing
        return lambda: setattr(parameter, "grad", gradient)
    saved, held_elsewhere = gradient.cpu(), weakref.ref(gradient)

    def restore() -> None:
        original = held_elsewhere()
        parameter.grad = saved.to(parameter.device) if original is None else original

    return restore

"""A survey that also keeps each operator's kernel, and the storages that it reads and writes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ddpsim_torch.base.module_hooks import tensors_in
from ddpsim_torch.measure.estimation.emulation import EmulatedGpu
from ddpsim_torch.measure.estimation.kernels import Kernel, bytes_of
from ddpsim_torch.measure.survey import Allocation, Survey


@dataclass(slots=True)
class Operator:
    position: int
    name: str
    kernel: Kernel | None
    """None once compilation has done away with it."""
    from_python: bool
    reads: dict[Allocation, int]
    """The bytes of each, as are `writes`."""
    writes: dict[Allocation, int]
    reduced: list[Allocation]
    """The results that have fewer elements than the largest input."""


class OperatorTrace(Survey):
    """Of forward and backward on an emulated GPU."""

    def __init__(self, emulated: EmulatedGpu, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._emulated = emulated
        self.operators: list[Operator] = []
        self.loss_bounds: list[int] = []
        """Where the loss starts and ends in forward, and where backward has passed through it."""

    def watching_loss(self, loss_function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.loss_bounds[:] = [self._advance()]
            loss = loss_function(*args, **kwargs)
            self.loss_bounds.append(self._advance())
            for logits in tensors_in((args, kwargs)):
                if logits.grad_fn is not None:
                    logits.register_hook(lambda _: self.loss_bounds.append(self._advance()))
            return loss

        return watched

    def backward_exit(self, layer: nn.Module) -> int:
        """Where the gradient of the layer's input is ready, or the end if that has none."""
        entry = self.backward_entries.get(layer, self.end)
        return min((position for position in self.input_gradients.get(layer, ()) if position > entry), default=self.end)

    def _see_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = super()._see_operator(func, args, kwargs)
        if not self.end:
            kernel, from_python = self._emulated.kernels[-1]
            inputs, outputs = ([*tensors_in(each)] if kernel.launches else [] for each in ((args, kwargs), result))
            largest = max((each.numel() for each in inputs), default=0)
            reduced = list(self._sizes([each for each in outputs if each.numel() < largest]))
            name, reads, writes = func.overloadpacket.__name__, self._sizes(inputs), self._sizes(outputs)
            self.operators.append(Operator(self.position, name, kernel, from_python, reads, writes, reduced))
        return result

    def _sizes(self, tensors: list[torch.Tensor]) -> dict[Allocation, int]:
        sizes = Counter[Allocation]()
        for tensor in tensors:
            if (storage := self._storage_of(tensor)) is not None:
                allocation = self._live[id(storage)]
                sizes[allocation] = min(sizes[allocation] + bytes_of(tensor), storage.nbytes())
        return sizes

"""The module that a script trains with under the sharded step, in the place of DDP's wrapper."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.torch_internals import in_backward
from ddpsim_torch.runtime.base import ObservedStep
from ddpsim_torch.runtime.sharded.step import ShardedStep


class ShardedDataParallel(nn.Module):
    """What `prepare` returns for the sharded strategy. Like DDP, it has the model as `module`, and `no_sync`."""

    def __init__(self, step: ShardedStep, restore_optimizer: Callable[[], None]) -> None:
        super().__init__()
        self.module = step.model
        self.step, self._restore_optimizer = step, restore_optimizer
        self._in_no_sync = False
        self._begin_forward, self._end_forward = eager(self._before), eager(step.follow)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._begin_forward(torch.compiler.is_compiling())
        output = self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            self._end_forward(output)
        return output

    def _before(self, is_compiled: bool) -> None:
        if torch.is_grad_enabled() and not in_backward():
            self.step.reduces = not self._in_no_sync
        # Under no_grad, transformer layers would take a guarded weight as a reason to leave their fast path.
        if is_compiled or not (torch.is_grad_enabled() or self.module.training):
            self.step.wait_for_weights()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of the forward passes inside add up on this rank, until a pass outside reduces them all."""
        outer, self._in_no_sync = self._in_no_sync, True
        try:
            yield
        finally:
            self._in_no_sync = outer

    @property
    def bucket_names(self) -> list[tuple[str, ...]]:
        return [bucket.names for bucket in self.step.buckets]

    def wait_for_weights(self) -> None:
        self.step.wait_for_weights()

    def whole_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        return self.step.whole_gradient(parameter)

    @contextmanager
    def observed(self) -> Iterator[ObservedStep]:
        """Lists the collectives that start inside. A gather's stamps are complete after `wait_for_weights`."""
        self.step.observed = ObservedStep()
        try:
            yield self.step.observed
        finally:
            self.step.observed = None

    def release(self) -> None:
        """Leaves a plain model with finished weights, and a plain optimizer with no state."""
        self.step.wait_for_weights()
        self.step.release()
        self._restore_optimizer()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy, such as a moving average, has the same names and communicates nothing."""
        return _CopiedWrapper, (self.module,)


class _CopiedWrapper(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

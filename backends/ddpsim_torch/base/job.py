"""`ddpsim.Job`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from math import inf
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddpsim.data.checks import check_count
from ddpsim.data.workload import MAX_ACCUMULATION_STEPS
from ddpsim.errors import InputError
from ddpsim.strategies.ddp import checked_ddp_kwargs
from ddpsim_torch.base.parameters import gradients_of
from ddpsim_torch.base.torch_internals import uncompiled

Step = Callable[[Any], torch.Tensor]
"""Runs one microbatch's forward on the module that it is given, plain or under DDP, and returns the loss."""


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """A plain module and how to train it: what the commands' JOB function returns, and what `validate` takes.

    `step(model)` runs one microbatch's forward on the module that it is given, and returns the loss.

    Keywords:
        optimizer: Its step is timed, and its state counts in memory.
        accumulation_steps: The microbatches in one optimizer step.
        max_grad_norm: The step clips its gradients to this norm.
        ddp_kwargs: The keywords that training gives DistributedDataParallel.

    Example:
        job = ddpsim.Job(model, lambda module: module(batch).sum(), optimizer=optimizer, max_grad_norm=1.0)
    """

    model: nn.Module
    step: Step
    _: KW_ONLY
    optimizer: Optimizer | None = None
    accumulation_steps: int = 1
    max_grad_norm: float | None = None
    """The step clips its gradients to this global 2-norm before the optimizer."""
    ddp_kwargs: dict[str, Any] = None  # type: ignore[assignment]  # None is accepted, and becomes {}
    """The keywords that training gives DDP. Those that place it, such as `device_ids`, are dropped."""

    def __post_init__(self) -> None:
        check_model(self.model)
        if not callable(self.step):
            raise InputError(f"step is a {type(self.step).__name__}; give a function from the model to its loss")
        _check_takes_the_module(self.step)
        if self.optimizer is not None and not isinstance(self.optimizer, Optimizer):
            raise InputError(f"optimizer is a {type(self.optimizer).__name__}; give a torch.optim.Optimizer, or None")
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise InputError("LBFGS runs forward and backward itself; leave the optimizer out, or use ddpsim.record")
        check_count("accumulation_steps", self.accumulation_steps, low=1, high=MAX_ACCUMULATION_STEPS)
        if self.max_grad_norm is not None and not (_is_number(self.max_grad_norm) and 0 < self.max_grad_norm < inf):
            raise InputError(f"max_grad_norm is {self.max_grad_norm!r}; give a number above 0, or None not to clip")
        if not isinstance(self.ddp_kwargs, Mapping | None):
            raise InputError(f"ddp_kwargs is {self.ddp_kwargs!r}; give a dict, such as {{'static_graph': True}}")
        object.__setattr__(self, "ddp_kwargs", checked_ddp_kwargs(self.ddp_kwargs or {}))

    def __repr__(self) -> str:
        return f"<Job on {type(self.model).__name__}>"


def is_under_ddp(model: object) -> bool:
    return isinstance(model, nn.Module) and isinstance(uncompiled(model), DistributedDataParallel)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; give a torch.nn.Module, before the step")
    if is_under_ddp(model):
        raise InputError("model is already under DistributedDataParallel; give the plain module, ddp.module")
    gradients_of(model)


def run_step(job: Job, module: nn.Module) -> Any:
    """Calls the user's step, and explains the two ways in which a step that trains fine can fail here."""
    try:
        return job.step(module)
    except StopIteration:
        raise InputError(
            "step ran out of data; ddpsim takes ten steps to profile and hundreds to validate, so reuse one batch, "
            "or draw from itertools.cycle(loader)"
        ) from None
    except AttributeError as error:
        if error.obj is not module or module is job.model or not hasattr(job.model, str(error.name)):
            raise
        raise InputError(
            f"step uses .{error.name} of its module, which the DDP wrapper does not pass on; compute the loss in "
            "forward and call the module itself, and read attributes from the model that the job built"
        ) from None


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _check_takes_the_module(step: Step) -> None:
    try:
        signature = inspect.signature(step, follow_wrapped=False)
    except (ValueError, TypeError):  # some builtins do not tell
        return
    try:
        signature.bind(None)
    except TypeError as error:
        raise InputError(f"step cannot be called with the module alone ({error}); write it as step(module)") from None


def checked_loss(loss: object) -> torch.Tensor:
    """What a step returned, if backward can start from it. An empty tensor is the token of a rank with no loss."""
    if not isinstance(loss, torch.Tensor):
        way_out = "return its .loss" if hasattr(loss, "loss") else "return the loss as a tensor"
        raise InputError(f"step returned a {type(loss).__name__}; {way_out}")
    if loss.numel() > 1:
        raise InputError(
            f"step returned a tensor of shape {tuple(loss.shape)}; reduce it to one number, as .mean() does"
        )
    if not loss.requires_grad:
        raise InputError("step returned a loss that needs no gradient; do not detach it or compute it under no_grad")
    return loss

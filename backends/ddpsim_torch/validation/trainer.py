"""Trains one model under one runtime after another, in the loop that every strategy shares.

Only one runtime exists at a time, so this needs little more device memory than the largest of them does.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ddpsim.data.plan import Plan
from ddpsim.data.settings import Settings
from ddpsim.data.timeline import SpanKind
from ddpsim.errors import InputError
from ddpsim.strategies.ddp import DdpSettings
from ddpsim_torch.base.compilation import has_compiled_parts, named_as_in
from ddpsim_torch.base.devices import Stamp, clock_for, current_device, device_of
from ddpsim_torch.base.groups import from_all_ranks, mean_over_ranks
from ddpsim_torch.base.job import Job, checked_loss, run_step
from ddpsim_torch.base.training_state import clear_gradients, trained_tensors
from ddpsim_torch.comm.executors import backend_name, executor_for, resolved_group
from ddpsim_torch.jobs.replay import PacedOptimizer
from ddpsim_torch.runtime.api import clip_grad_norm_
from ddpsim_torch.runtime.base import AnyRuntime, Purpose, agreed, runtime_of
from ddpsim_torch.runtime.registry import runtime_class
from ddpsim_torch.validation.twins import copy_of, fill, twin_of

Stamps = dict[SpanKind, Stamp]
"""When each phase of a step ended, in order. A phase that the job lacks is absent."""


class Trainer:
    """All ranks make one together, and call each method together."""

    def __init__(self, job: Job, plan: Plan, *, only_sharded: Settings | None = None) -> None:
        """With `only_sharded`, which are any settings that fit, the job's own model never runs and may be anywhere."""
        self.job, self._plan = job, named_as_in(job.model, plan)
        self.runs_own_model = only_sharded is None
        self.device = device_of(job.model) if self.runs_own_model else current_device()
        self.clock = clock_for(self.device)
        self.compiled = has_compiled_parts(job.model, job.step)
        self._tensors = trained_tensors(job.model, job.optimizer)
        self._optimizer = job.optimizer
        """That of the runtime that is running."""
        self._in_sync = self._calls_the_wrapper = False
        with self.running(only_sharded) if only_sharded else nullcontext() as runtime:
            is_float16 = self._autocasts_to_float16(runtime.module if runtime else job.model)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=any(from_all_ranks(is_float16)))
        """Training in float16 scales its loss, and pays for that with a pass over the gradients and a wait."""

    @contextmanager
    def running(
        self, settings: Settings, *, optimizer: Optimizer | None = None, purpose: Purpose = "timing"
    ) -> Iterator[AnyRuntime]:
        """The job under these settings, with its own optimizer unless another is given."""
        if self._in_sync and isinstance(settings, DdpSettings):  # broadcasting the weights takes as long as a step
            settings = settings.overridden({"init_sync": False})
        if self.compiled:  # the graphs are cut to fit the buckets, and would be reused with the last wrapper's cuts
            torch.compiler.reset()
        module = self._started(settings, optimizer or self.job.optimizer, purpose)
        runtime = runtime_of(module)
        assert runtime is not None
        yield runtime
        self.clock.synchronize()
        clear_gradients(self._tensors)
        self._optimizer = self.job.optimizer
        runtime.release()
        if not self.runs_own_model:  # the caller still holds the runtime while the next twin is made
            del module
            vars(runtime).clear()
            gc.collect()

    def _started(self, settings: Settings, optimizer: Optimizer | None, purpose: Purpose) -> nn.Module:
        kind = runtime_class(settings)
        # Under param_dtype the weights leave their memory, to which the job's model must return.
        keeps_model = kind.is_reversible and not settings.keywords.get("param_dtype")
        if self.runs_own_model:
            model = self.job.model if keeps_model else twin_of(self.job.model)
        else:
            model = twin_of(self.job.model, torch.device("meta") if kind.shards_weights else self.device)
        if kind.shards_optimizer:  # its gathers may follow an update, so even a job without an optimizer takes one
            named = dict(model.named_parameters())  # get_parameter cannot find a replay's, whose names have dots
            twins = {parameter: named[name] for name, parameter in self.job.model.named_parameters()}
            optimizer = copy_of(optimizer, twins) if optimizer else PacedOptimizer(model, 0.0)
        placement = {"device_ids": [self.device.index]} if self.device.type == "cuda" else {}
        runtime, given = kind(model, settings, self._plan, placement, purpose), optimizer or PacedOptimizer(model, 0.0)
        agreed(lambda: (None, runtime.check(given)), "validate", None)
        self._optimizer, self._in_sync = optimizer, True
        # Master copies are taken at the start, so only weights that it shards can come later.
        if not (self.runs_own_model or kind.shards_weights):
            fill(runtime, self.job.model, self.device)
        module = runtime.attach(runtime.start(given))
        if not self.runs_own_model and kind.shards_weights:
            fill(runtime, self.job.model, self.device)
        return module

    def warm_up(self, runtime: AnyRuntime) -> Stamps:
        """Steps until the runtime is at its steady speed. Returns the last step's stamps."""
        microbatches = min(self.job.accumulation_steps, 2)  # the first is under no_sync, as when training begins
        return [self.step(runtime, microbatches) for _ in range(runtime.warm_up_steps)][-1]

    def timed_steps(self, runtime: AnyRuntime, count: int) -> list[float]:
        """Warms up, and times consecutive steps with nothing between them, as communication may cross into the next.

        A step counts from the end of one backward to the end of the next, where all ranks have just met.
        """
        steps = [self.warm_up(runtime), *(self.step(runtime) for _ in range(count))]
        return [self.clock.elapsed_s(before["backward"], after["backward"]) for before, after in pairwise(steps)]

    def plain_step_s(self) -> float:
        """One step with no runtime. The ranks' weights then drift apart, which timing does not mind."""
        mean_over_ranks([0.0], self.device, None)
        started = self.clock.now()
        self.step(None)
        seconds = self.clock.elapsed_s(started, self.clock.now())
        clear_gradients(self._tensors)
        return seconds

    def step(self, runtime: AnyRuntime | None, microbatches: int | None = None) -> Stamps:
        return self.backward(runtime, microbatches) | self.clip(runtime) | self.update(runtime)

    def backward(self, runtime: AnyRuntime | None, microbatches: int | None = None, *, scaled: bool = True) -> Stamps:
        """Forward and backward, which leave the mean gradients in the parameters."""
        module, stamps = runtime.module if runtime else self.job.model, Stamps()
        microbatches = microbatches or self.job.accumulation_steps
        scale = self.scaler.scale if scaled else lambda loss: loss
        clear_gradients([*self._tensors, *(runtime.parameters.values() if runtime else ())])
        with _requiring_a_call(module) if runtime and not self._calls_the_wrapper else nullcontext():
            if microbatches > 1:
                with runtime.no_sync() if runtime else nullcontext():
                    for _ in range(microbatches - 1):
                        scale(checked_loss(run_step(self.job, module))).backward()
                stamps["accumulation"] = self.clock.now()
            loss = scale(checked_loss(run_step(self.job, module)))
        self._calls_the_wrapper |= runtime is not None
        stamps["forward"] = self.clock.now()
        loss.backward()
        stamps["backward"] = self.clock.now()
        return stamps

    def clip(self, runtime: AnyRuntime | None, *, scaled: bool = True) -> Stamps:
        if self.job.max_grad_norm is None:
            return {}
        if scaled and self._optimizer:
            self.scaler.unscale_(self._optimizer)
        clip_grad_norm_(runtime.module if runtime else self.job.model, self.job.max_grad_norm)
        return {"clip": self.clock.now()}

    def update(self, runtime: AnyRuntime | None, *, scaled: bool = True) -> Stamps:
        if (optimizer := self._optimizer) is None:
            return {}
        if scaled:
            self.scaler.step(optimizer)
            self.scaler.update()
        else:
            optimizer.step()
        return {"optimizer": self.clock.now()}

    def _autocasts_to_float16(self, model: nn.Module) -> bool:
        """Takes one step to see. Float16 weights do not count: GradScaler refuses their gradients."""
        kind, found = self.device.type, []

        def look(module: nn.Module, inputs: object) -> None:
            if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16:
                found.append(True)

        with ExitStack() as hooks, torch.compiler.set_stance("force_eager") if self.compiled else nullcontext():
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(look))
            checked_loss(run_step(self.job, model)).backward()
        clear_gradients(self._tensors)
        return bool(found) and not any(each.requires_grad and each.dtype == torch.float16 for each in self._tensors)


def check_trainable_here(job: Job, *, deterministic: bool) -> None:
    """Refuses, before the long work, a model whose gradients the world's group cannot average."""
    device, group = device_of(job.model), resolved_group(None)
    on_own_gpu = "build it inside the job's function, where 'cuda' is the rank's own GPU"
    if backend_name(group, device) is None:
        raise InputError(
            f"the model is on {device}, and the process group ({dist.get_backend_config(group)}) cannot send from "
            f"there; {on_own_gpu}, or run on the CPU with --device cpu"
        )
    if device.type == "cuda" and group.bound_device_id not in (None, device):
        raise InputError(f"the model is on {device}, but this rank's GPU is {group.bound_device_id}; {on_own_gpu}")
    if deterministic:
        executor_for(group, device)


@contextmanager
def _requiring_a_call(wrapper: nn.Module) -> Iterator[None]:
    """Replaces `forward`, because a hook would miss a step that calls it directly."""
    forward: Callable[..., Any] = wrapper.forward
    called = False

    def noting(*inputs: Any, **keywords: Any) -> Any:
        nonlocal called
        called = True
        return forward(*inputs, **keywords)

    vars(wrapper)["forward"] = noting
    try:
        yield
    finally:
        del vars(wrapper)["forward"]
    if not called:
        raise InputError("step never called the wrapper, so nothing was averaged; call the module that it is given")

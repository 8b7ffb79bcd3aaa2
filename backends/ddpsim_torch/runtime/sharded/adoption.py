"""The sharded step under a script that builds stock DDP, as `ddpsim run` starts it.

The first step runs as DDP, which shows the optimizer. If all ranks then have one that can be sharded, and equal weights
and state, the sharded step takes the reducer's place. A loop that later turns out not to be shardable gets it back.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpsim.data.plan import Plan
from ddpsim.errors import InputError
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim_torch.base.devices import on_device_of
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.parameters import ddp_parameters
from ddpsim_torch.base.sharding_internals import reduces_in_its_own_way
from ddpsim_torch.base.signals import signals_deferred
from ddpsim_torch.base.torch_internals import in_backward
from ddpsim_torch.base.training_state import is_shardable, optimized_tensors
from ddpsim_torch.comm import peers
from ddpsim_torch.comm.executors import executor_for
from ddpsim_torch.runtime.sharded.proxies import described, digest
from ddpsim_torch.runtime.sharded.runtime import bucket_groups, check_model
from ddpsim_torch.runtime.sharded.step import ShardedStep, live_steps

_waiting: list["Adoption"] = []


class Adoption:
    """All ranks make it right after the script's DDP is built. `note` is told, in one line, why the step is stock."""

    def __init__(self, ddp: DistributedDataParallel, plan: Plan, note: Callable[[str], None]) -> None:
        assert isinstance(plan.settings, ShardedSettings)
        if plan.settings.param_dtype or plan.settings.deterministic:
            raise InputError(
                "the plan has param_dtype or deterministic mode, which must hold from the first step on; "
                "plan without them, or train with ddpsim.prepare(model, optimizer, plan)"
            )
        self.strategy = "ddp"
        """The one that is in force."""
        self._ddp, self._settings, self._note = weakref.ref(ddp), plan.settings, note
        self._parameters = dict(ddp_parameters(ddp.module))
        self._groups = bucket_groups(ddp.module, self._parameters, plan, plan.settings)
        held = set(self._parameters.values())
        for step in [step for step in live_steps if not held.isdisjoint(step.reduction.parameters)]:
            step.fall_back("the script has wrapped the model again")
        _watch_optimizers()
        _waiting[:] = [*(each for each in _waiting if held.isdisjoint(each._parameters.values())), self]

    def finish(self, failed: bool = False) -> None:
        """When the script has ended. It returns when all ranks' have, since a last save on one needs the others."""
        peers.leave(failed=failed)

    def _after_step(self, optimizer: optim.Optimizer) -> None:
        ddp, optimized = self._ddp(), set(optimized_tensors(optimizer))
        if ddp is not None:
            names = [name for name, each in self._parameters.items() if each in optimized]
            if not names or all(each.grad is None for each in self._parameters.values()):
                return  # another model's optimizer, or a step before training
            with on_device_of(ddp.module), torch.inference_mode(False):
                self._switch(ddp, optimizer, names)
        _waiting.remove(self)
        self._parameters, self._groups = {}, []

    def _switch(self, ddp: DistributedDataParallel, optimizer: optim.Optimizer, names: list[str]) -> None:
        reason, shared = why_not_adoptable(ddp, optimizer), None
        if in_backward():
            reason = "the optimizer steps during backward"
        if not set(self._parameters.values()) <= set(ddp.module.parameters()):
            reason = "a parameter has left the model since DDP was built"
        if reason is None:
            weights = list(self._parameters.values())
            state = [optimizer.state.get(each) for each in weights]
            shared = (type(optimizer).__name__, names), digest(described(weights)), digest(described(state))
        answers = from_all_ranks((reason, shared), ddp.process_group)
        reason = next((reason for reason, _ in answers if reason), None)
        for place, what in enumerate(("optimizers", "weights", "optimizer states")) if reason is None else ():
            if any(other and shared and other[place] != shared[place] for _, other in answers):
                reason = reason or f"the ranks' {what} differ"
        if reason := reason or peers.why_unreachable(ddp.process_group):
            self._note(f"The script runs as stock DDP, because {reason}.")
            return
        with signals_deferred():
            ShardedStep(ddp, optimizer, self._groups, self._settings, self._fell_back)
            self.strategy = self._settings.strategy

    def _fell_back(self, reason: str) -> None:
        self.strategy = "ddp"
        self._note(f"The script goes on as stock DDP, because {reason}.")


def why_not_adoptable(ddp: DistributedDataParallel, optimizer: optim.Optimizer) -> str | None:
    """What keeps this wrapper and optimizer from being sharded, as far as one rank can tell without communicating."""
    if feature := reduces_in_its_own_way(ddp):
        return f"its DDP uses {feature}"
    if not is_shardable(optimizer):
        return f"{type(optimizer).__name__} is not known to update each tensor from that tensor alone"
    if any(group.get("capturable") for group in optimizer.param_groups):
        return "its optimizer is meant for a CUDA graph, which cannot hold the sharded step"
    if any(step.optimizer is optimizer for step in live_steps):
        return "its optimizer is sharded for another model already"
    try:
        check_model(ddp.module)
        executor_for(ddp.process_group, next(ddp.parameters()).device)
    except InputError as error:
        return str(error).partition(";")[0]
    return None


@cache
def _watch_optimizers() -> None:
    """The hook stays, since none can be removed while torch runs through them."""

    def after_step(optimizer: optim.Optimizer, *arguments: Any) -> None:
        for adoption in list(_waiting):
            adoption._after_step(optimizer)

    register_optimizer_step_post_hook(eager(after_step))

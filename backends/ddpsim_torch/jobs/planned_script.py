"""One rank of `ddpsim run`: trains a script to its end with a plan's buckets."""

import statistics
import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpsim.data.plan import Plan
from ddpsim.data.settings import without_caps
from ddpsim.errors import InputError, warn
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.units import format_seconds
from ddpsim_torch.base.groups import group_in, placement_in
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.jobs.scripts import Construct, Script
from ddpsim_torch.runtime.ddp.runtime import wrap_by

_WARM_UP_STEPS = 2
"""DDP builds its final buckets in the second step."""
_KEPT_STEPS = 1000


class ScriptRefused(BaseException):
    """Not an Exception, so that a script which carries on after errors does not train without the plan."""


class PlannedScript(Script):
    def __init__(self, command: Sequence[str], plan: Plan) -> None:
        super().__init__(command)
        self._plan = plan
        self._optimizer: Optimizer | None = None
        self._steps = 0
        self._step_ends_s: deque[float] = deque(maxlen=_KEPT_STEPS + 1)

    def run(self) -> None:
        try:
            with register_optimizer_step_post_hook(eager(self._after_optimizer)):
                super().run()
        except ScriptRefused as refusal:
            raise InputError(str(refusal)) from None

    def build(self, ddp: DistributedDataParallel, keywords: dict[str, Any], construct: Construct) -> None:
        plan, settings = self._plan, self._plan.settings
        assert self.model is not None
        assert isinstance(settings, DdpSettings)
        wrap_by(construct, self.model, plan, without_caps(keywords))
        if settings.needs_hook(plan.workload):
            vars(ddp)["register_comm_hook"] = self._refuse_comm_hook
        world_size = dist.get_world_size(group_in(placement_in(keywords)))
        if world_size != plan.cluster.world_size:
            warn(f"the plan was made for {plan.cluster.world_size} ranks, and {self.name} runs on {world_size}")

    def refuse(self, message: str) -> NoReturn:
        raise ScriptRefused(message)

    def without_ddp(self) -> None:
        warn(f"the plan was not applied: {self.no_ddp_message}")

    def summary(self) -> str | None:
        """The measured step beside the predicted one, or None if the script never took a step under the plan."""
        if not self._steps:
            return None
        predicted = f"The plan predicted {format_seconds(self._plan.step_s)} on {self._plan.cluster.name}"
        steps_s = [end - start for start, end in pairwise(self._step_ends_s)]
        if not steps_s:
            return f"{self.name} took {self._steps} optimizer step(s), too few to measure one. {predicted}."
        measured_s = statistics.median(steps_s)
        return (
            f"Measured step: {format_seconds(measured_s)} under the plan, the median of the last {len(steps_s)}, with "
            f"data loading and logging. {predicted} ({self._plan.step_s / measured_s - 1:+.1%})."
        )

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        """Steps are timed from one update to the next. On a GPU the host keeps that pace too, so nothing is awaited."""
        if self._optimizer is None and self.model is not None:
            trains_model = set(self.model.parameters()) & set(optimized_tensors(optimizer))
            self._optimizer = optimizer if trains_model else None
        if optimizer is self._optimizer:
            self._steps += 1
            if self._steps >= _WARM_UP_STEPS:
                self._step_ends_s.append(time.perf_counter())

    def _refuse_comm_hook(self, *_: object, **__: object) -> NoReturn:
        mode = "deterministic mode" if self._plan.deterministic else "the plan's compression or fine-grained buckets"
        self.refuse(
            f"{self.name} registers a comm hook of its own, but DDP takes one hook and {mode} needs it; "
            "remove the script's hook, or plan without that mode"
        )

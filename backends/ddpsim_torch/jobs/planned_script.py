"""One rank of `ddpsim run`: trains a script to its end under a plan.

`main` finds in `sys.argv` the plan's file, the file for the result or an empty word, and then the script.
"""

import atexit
import json
import os
import shutil
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpsim.data.plan import Plan
from ddpsim.data.settings import without_caps
from ddpsim.errors import InputError, printable
from ddpsim.formats.files import write_text
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.units import format_seconds
from ddpsim_torch.base.groups import group_in, placement_in
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.jobs.scripts import STEPS_WITHOUT_DDP, Construct, Script, called_since_asked
from ddpsim_torch.launch.file_guard import exit_without_unwinding
from ddpsim_torch.launch.output import divert_warnings
from ddpsim_torch.launch.script_family import REFUSED, is_rank
from ddpsim_torch.runtime.ddp.runtime import wrap_by
from ddpsim_torch.runtime.fsdp.live import AppliedPlan

_WARM_UP_STEPS = 2
"""DDP builds its final buckets in the second step."""
_KEPT_STEPS = 1000


def main() -> None:
    plan_file, output, *words = sys.argv[1:]
    PlannedScript(words, Plan.load(plan_file), output).run()


class PlannedScript(Script):
    def __init__(self, words: Sequence[str], plan: Plan, output: str) -> None:
        super().__init__(words)
        self._plan, self._output = plan, output
        self._reports = os.environ["RANK"] == "0"
        self._ddp: DistributedDataParallel | None = None
        self._is_sharded = False
        self._optimizer: Optimizer | None = None
        self._steps = self._bypassed_steps = 0
        self._step_ends_s: deque[float] = deque(maxlen=_KEPT_STEPS + 1)
        self._notes: list[str] = []

    def run(self) -> None:
        divert_warnings(self._note)
        atexit.register(self._end)  # before the script's own handlers, so that it runs after them
        register_optimizer_step_post_hook(eager(self._after_optimizer))
        try:
            super().run()
        except InputError as error:
            self.refuse(f"{self.name}: {error}")

    def _note(self, line: str) -> None:
        if line not in self._notes:
            self._notes.append(line)
            if self._reports:
                print(f"warning: {printable(line)}", file=sys.stderr)

    def build(self, ddp: DistributedDataParallel, keywords: dict[str, Any], construct: Construct) -> None:
        plan, settings = self._plan, self._plan.settings
        assert self.model is not None
        if not isinstance(settings, DdpSettings):
            raise InputError(
                "it builds DistributedDataParallel, and this plan is for a script that uses fully_shard; tune this "
                "script, or replace DDP with ddpsim.prepare(model, optimizer, plan)"
            )
        wrap_by(construct, self.model, plan, without_caps(keywords))
        if settings.needs_hook(plan.workload):
            vars(ddp)["register_comm_hook"] = self._refuse_comm_hook
        self._ddp = ddp
        called_since_asked(ddp)
        world_size = dist.get_world_size(group_in(placement_in(keywords)))
        if world_size != plan.cluster.world_size:
            self._note(f"the plan was made for {plan.cluster.world_size} ranks, and {self.name} runs on {world_size}")

    def take_sharded(self, root: nn.Module) -> None:
        self._is_sharded = True
        try:
            AppliedPlan(root, self._plan)
        except InputError as error:
            self._note(f"the plan was not applied, and {self.name} runs as it is: {error}")

    def refuse(self, message: str) -> NoReturn:
        """Without unwinding, since a `finally` block could save the untrained model over a checkpoint."""
        print(f"error: {printable(message)}", file=sys.stderr)
        shutil.rmtree(self.family.folder, ignore_errors=True)
        exit_without_unwinding(REFUSED)

    def another_model(self, message: str) -> None:
        self._note(f"{message}, so the later ones run as the script builds them")

    def without_ddp(self) -> None:
        self._note(f"the plan was not applied: {self.no_ddp_message}")

    def _end(self) -> None:
        if not is_rank():  # a forked child that exits in the ordinary way
            return
        shutil.rmtree(self.family.folder, ignore_errors=True)
        if self._reports:
            self._report()

    def _report(self) -> None:
        steps_s = [end - start for start, end in pairwise(self._step_ends_s)]
        step_s, predicted_s = statistics.median(steps_s) if steps_s else None, self._plan.step_s
        predicted = f"The plan predicted {format_seconds(predicted_s)}"
        if step_s:
            line = f"Measured step: {format_seconds(step_s)}, the median of {len(steps_s)}, with data loading and "
            line += f"logging. {predicted} ({predicted_s / step_s - 1:+.1%})."
        else:
            line = f"{self.name} took {self._steps} optimizer step(s), too few to measure one. {predicted}."
        if self._steps:
            print(printable(line), file=sys.stderr)
        if self._output:
            result = {
                "strategy": "fsdp" if self._is_sharded else "ddp",
                "steps": self._steps,
                "step_s": step_s,
                "predicted_s": predicted_s,
            }
            try:
                write_text(self._output, json.dumps(result | {"notes": self._notes}, indent=1) + "\n")
            except InputError as error:
                self._note(str(error))

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        """Steps are timed from one update to the next. On a GPU the host keeps that pace too, so nothing is awaited."""
        if self._optimizer is None and self._is_sharded:
            self._optimizer = optimizer
        elif self._optimizer is None and self._ddp is not None:
            trains_model = set(self._ddp.parameters()) & set(optimized_tensors(optimizer))
            self._optimizer = optimizer if trains_model else None
        if optimizer is self._optimizer:
            self._steps += 1
            if self._ddp is not None:
                self._bypassed_steps = 0 if called_since_asked(self._ddp) else self._bypassed_steps + 1
            if self._bypassed_steps == STEPS_WITHOUT_DDP:
                self._note(self.unwrapped_message)
            if self._steps >= _WARM_UP_STEPS:
                self._step_ends_s.append(time.perf_counter())

    def _refuse_comm_hook(self, *_: object, **__: object) -> NoReturn:
        mode = "deterministic mode" if self._plan.deterministic else "the plan's compression or fine-grained buckets"
        self.refuse(
            f"{self.name} registers a comm hook of its own, but DDP takes one hook and {mode} needs it; "
            "remove the script's hook, or plan without that mode"
        )

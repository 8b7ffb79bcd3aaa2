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
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpsim.data.plan import Plan
from ddpsim.data.settings import BASELINE, BucketSettings, without_caps
from ddpsim.errors import InputError, printable
from ddpsim.formats.files import write_text
from ddpsim.planner.verdicts import title_of
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.units import format_seconds
from ddpsim_torch.base.compilation import named_as_in
from ddpsim_torch.base.devices import on_device_of
from ddpsim_torch.base.groups import group_in, placement_in
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.parameters import gradients_of
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.jobs.scripts import STEPS_WITHOUT_DDP, Construct, Script, called_since_asked
from ddpsim_torch.launch.file_guard import exit_without_unwinding
from ddpsim_torch.launch.output import divert_warnings
from ddpsim_torch.launch.script_family import REFUSED, is_rank
from ddpsim_torch.runtime.base import agreed
from ddpsim_torch.runtime.ddp.runtime import wrap_by
from ddpsim_torch.runtime.fsdp.live import AppliedPlan
from ddpsim_torch.runtime.graph_cuts import cut_graphs_for
from ddpsim_torch.runtime.registry import Adoption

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
        self._wrapper: Callable[[], nn.Module | None] = lambda: None
        """The script's DDP, or its root under `fully_shard`."""
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self._adoption: Adoption | None = None
        self._strategy = BASELINE
        """The one in force at the last step."""
        self._has_failed = False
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
        except BaseException:
            self._has_failed = True
            raise

    def _note(self, line: str) -> None:
        if line not in self._notes:
            self._notes.append(line)
            if self._reports:
                print(f"warning: {printable(line)}", file=sys.stderr)

    def build(
        self, ddp: DistributedDataParallel, model: nn.Module, keywords: dict[str, Any], construct: Construct
    ) -> None:
        plan, settings, group = self._plan, self._plan.settings, group_in(placement_in(keywords))
        if isinstance(settings, DdpSettings):
            wrap_by(construct, model, plan, without_caps(keywords))
            if settings.needs_hook(plan.workload):
                vars(ddp)["register_comm_hook"] = self._refuse_comm_hook
                vars(ddp)["join_hook"] = partial(self._or_refuse, ddp.join_hook)
        elif not (STRATEGIES[plan.strategy].adopts_ddp and isinstance(settings, BucketSettings)):
            raise InputError(
                "it builds DistributedDataParallel, and this plan is for a script that uses fully_shard; tune this "
                "script, or replace DDP with ddpsim.prepare(model, optimizer, plan)"
            )
        else:
            with on_device_of(model):
                plan = agreed(partial(_fitted, plan, model), "run", group)
            cut_graphs_for(construct(keywords), plan, settings)
            self._adoption = Adoption(ddp, plan, self._note)
        self._wrapper, self._optimizer = weakref.ref(ddp), lambda: None
        called_since_asked(ddp)
        world_size = dist.get_world_size(group)
        if world_size != plan.cluster.world_size:
            self._note(f"the plan was made for {plan.cluster.world_size} ranks, and {self.name} runs on {world_size}")

    def take_sharded(self, root: nn.Module) -> None:
        self._wrapper, self._strategy = weakref.ref(root), "fsdp"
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
        if self._adoption is not None and self._has_failed:  # otherwise it finishes by itself, after every exit handler
            self._adoption.finish(failed=True)

    def _report(self) -> None:
        steps_s = [end - start for start, end in pairwise(self._step_ends_s)]
        step_s, predicted_s = statistics.median(steps_s) if steps_s else None, self._plan.step_s
        predicted = f"The plan predicted {format_seconds(predicted_s)}"
        if self._strategy != self._plan.strategy:
            predicted += f" for {title_of(self._plan.strategy)}"
        if step_s:
            line = f"Measured step: {format_seconds(step_s)} with {title_of(self._strategy)}, the median of "
            line += f"{len(steps_s)}. {predicted} ({predicted_s / step_s - 1:+.1%})."
        else:
            line = f"{self.name} took {self._steps} optimizer step(s), too few to measure one. {predicted}."
        if self._steps:
            print(printable(line), file=sys.stderr)
        if self._output:
            result = {"strategy": self._strategy, "steps": self._steps, "step_s": step_s, "predicted_s": predicted_s}
            try:
                write_text(self._output, json.dumps(result | {"notes": self._notes}, indent=1) + "\n")
            except InputError as error:
                self._note(str(error))

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        """Steps are timed from one update to the next. On a GPU the host keeps that pace too, so nothing is awaited."""
        if (wrapper := self._wrapper()) is None:
            return
        ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        if self._optimizer() is None and (ddp is None or set(ddp.parameters()) & set(optimized_tensors(optimizer))):
            self._optimizer = weakref.ref(optimizer)
        if optimizer is not self._optimizer():
            return
        self._steps += 1
        self._bypassed_steps = 0 if ddp is None or called_since_asked(ddp) else self._bypassed_steps + 1
        if self._bypassed_steps == STEPS_WITHOUT_DDP:
            self._note(self.unwrapped_message)
        if self._adoption is not None and self._adoption.strategy != self._strategy:
            self._strategy = self._adoption.strategy
            self._step_ends_s.clear()  # the earlier steps were another strategy's
        if self._steps >= _WARM_UP_STEPS:
            self._step_ends_s.append(time.perf_counter())

    def _or_refuse(self, call: Callable[..., object], **keywords: object) -> object:
        try:
            return call(**keywords)
        except InputError as error:
            self.refuse(f"{self.name}: {error}")

    def _refuse_comm_hook(self, *_: object, **__: object) -> NoReturn:
        mode = "deterministic mode" if self._plan.deterministic else "the plan's compression or fine-grained buckets"
        self.refuse(
            f"{self.name} registers a comm hook of its own, but DDP takes one hook and {mode} needs it; "
            "remove the script's hook, or plan without that mode"
        )


def _fitted(plan: Plan, model: nn.Module) -> tuple[Plan, object]:
    """The plan in this model's names, and what all ranks must agree on."""
    plan = named_as_in(model, plan)
    plan.check_fits(gradients_of(model))
    return plan, (plan.settings, [bucket.params for bucket in plan.buckets])

"""One rank of `ddpsim tune -- train.py`: records a script's first steps, and ends the process there.

`main` finds the script in `sys.argv`. It leaves its workload in the family's folder as `RANK.json`, or a refusal.
`RANK.stock` says why `run` would have to stay with DDP, if it would.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.strategies.ddp import checked_ddp_kwargs
from ddpsim_torch.base.devices import on_device_of
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.jobs.scripts import Construct, Script, called_since_asked
from ddpsim_torch.launch import script_family
from ddpsim_torch.launch.script_processes import ENDING_SIGNALS, WARNING_SIGNALS
from ddpsim_torch.measure.autotuner import slowest_of
from ddpsim_torch.measure.recorder import Recorder
from ddpsim_torch.runtime.registry import why_not_adoptable

WATCHED_STEPS = 5


def main() -> NoReturn:
    os.dup2(2, 1)  # stdout is for tune's result
    WatchedScript(sys.argv[1:]).run()


class WatchedScript(Script):
    """Ends without unwinding, however it ends, so that no `finally` block or handler saves these few steps."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words)
        assert script_family.guard is not None
        self._guard = script_family.guard
        self._result = Path(self.family.folder, f"{os.environ['RANK']}.json")
        self._recording = ExitStack()
        self._optimizer: Optimizer | None = None
        self._ddp: DistributedDataParallel | None = None
        self._keywords: dict[str, Any] = {}
        self._updates: list[int] = []
        """For each iteration, how many of the model's optimizers have stepped."""
        self._recorded = self._bypassed_steps = 0
        self._notes: tuple[str, ...] = ()
        self._signal: int | None = None

    def run(self) -> NoReturn:
        self._keep_signals_from_script()
        try:
            super().run()
        except InputError as error:
            self.refuse(f"{self.name}: {error}")
        except SystemExit as stop:
            if not isinstance(stop.code, int):
                print(stop.code, file=sys.stderr)
            self._guard.exit(stop.code if isinstance(stop.code, int) else 1, and_threads=True)
        except BaseException:
            if self._signal is None:
                traceback.print_exc()
            self._guard.exit(1, and_threads=True)
        self._guard.wait_for_saves(and_threads=True)
        if self._bypassed_steps and not self._updates:
            self.refuse(self.unwrapped_message)
        self.refuse(
            f"{self.name} ended after {len(self._updates)} optimizer steps, and tuning watches {WATCHED_STEPS}; give "
            "it arguments under which it trains for longer, with a torch.optim optimizer"
        )

    def _keep_signals_from_script(self) -> None:
        """A signal ends the process as soon as no file is half written. The script's handlers are never installed."""
        stock, kept = signal.signal, {each: signal.getsignal(each) for each in (*ENDING_SIGNALS, *WARNING_SIGNALS)}

        def leave(number: int, _frame: object) -> None:
            self._signal = number
            stock(signal.SIGCHLD, signal.SIG_DFL)  # a data loader would raise over its workers, which got it too
            threading.Thread(target=lambda: self._guard.exit(128 + number, and_threads=True), daemon=True).start()

        def pretend(number: Any, handler: Any) -> Any:
            if number not in kept or not script_family.is_rank():
                return stock(number, handler)
            earlier, kept[number] = kept[number], handler
            return earlier

        for number, handler in kept.items():
            if handler != signal.SIG_IGN:
                stock(number, leave)
        patch.object(signal, "signal", pretend).start()

    def build(
        self, ddp: DistributedDataParallel, model: nn.Module, keywords: dict[str, Any], construct: Construct
    ) -> None:
        self._ddp, self._keywords = ddp, checked_ddp_kwargs(keywords)
        construct(keywords)
        called_since_asked(ddp)
        if dist.get_world_size(ddp.process_group) != dist.get_world_size():
            raise InputError(
                f"its DDP model spans {dist.get_world_size(ddp.process_group)} of the {dist.get_world_size()} ranks, "
                "and tune calibrates all of them; use ddpsim.record, and ddpsim.calibrate(group=...)"
            )
        vars(ddp)["register_comm_hook"] = self._note_comm_hook
        self._recording.close()
        self._recorder = Recorder(ddp, self._after_step)
        self._trained, self._optimizer = model, None
        self._recording.enter_context(register_optimizer_step_pre_hook(eager(self._note_optimizer)))
        self._recording.enter_context(self._recorder.attached())

    def take_sharded(self, root: nn.Module) -> None:
        self._trained, self._recorder = root, Recorder(root, self._after_step)
        self._recording.enter_context(self._recorder.attached())
        self._recorder.follow_parameters()  # which refuses here, and not inside the script's forward

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        """The first that trains the model, which is the one that `run` would shard."""
        if self._optimizer is None and not set(self._trained.parameters()).isdisjoint(optimized_tensors(optimizer)):
            self._optimizer = optimizer

    def refuse(self, message: str) -> NoReturn:
        script_family.stop(self.family, message)

    def another_model(self, message: str) -> NoReturn:
        self.refuse(f"{message}; plan each with ddpsim.record, and apply each plan with ddpsim.wrap")

    def without_ddp(self) -> NoReturn:
        self.refuse(self.no_ddp_message)

    def _note_comm_hook(self, state: object, hook: Any) -> None:
        self._notes = (
            f"{self.name} registers the comm hook {getattr(hook, '__name__', type(hook).__name__)}, and the plan and "
            "its validation assume DDP's plain all-reduce. If the hook compresses, plan with --compression.",
        )
        assert self._ddp is not None
        DistributedDataParallel.register_comm_hook(self._ddp, state, hook)

    def _after_step(self, recorded: int) -> None:
        if self._signal is not None:
            self._guard.exit(128 + self._signal, and_threads=True)
        had_backward, self._recorded = recorded != self._recorded, recorded
        if had_backward if self._ddp is None else called_since_asked(self._ddp):
            self._updates.append(0)
            self._bypassed_steps = 0
        elif had_backward or not self._updates:
            self._bypassed_steps += 1
            if self._bypassed_steps == WATCHED_STEPS:
                self.refuse(self.unwrapped_message)
        if not self._updates:
            return
        self._updates[-1] += 1
        if len(self._updates) < WATCHED_STEPS or self._updates[-1] < min(self._updates[-WATCHED_STEPS + 1 : -1]):
            return
        self._recording.close()
        self._guard.wait_for_saves(and_threads=True)  # first, as a save may have collectives of its own to finish
        try:
            workload = self._agreed_workload()
        except InputError as error:
            self.refuse(f"{self.name}: {error}")
        workload.save(self._result)
        if timeline := self._recorder.timeline():
            timeline.save_trace(self._result.with_suffix(".trace"))
        self._guard.exit(0)

    def _agreed_workload(self) -> Workload:
        own = self._recorder.workload()
        with on_device_of(self._trained):
            slowest = slowest_of(own)
            ddp, optimizer = self._ddp, self._optimizer
            own_reason = None if ddp is None or optimizer is None else why_not_adoptable(ddp, optimizer)
            if reason := next(filter(None, from_all_ranks(own_reason)), None):
                self._result.with_suffix(".stock").write_text(reason, encoding="utf-8")
            dist.barrier()  # a rank that left now could cut off another's last receive
        keywords = slowest.ddp_kwargs | self._keywords
        return replace(slowest, name=self.name, ddp_kwargs=keywords, notes=slowest.notes + self._notes)

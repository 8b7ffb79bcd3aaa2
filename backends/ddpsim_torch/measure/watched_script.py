"""One rank of `ddpsim tune -- train.py`: records a script's first steps, and ends the process there.

Run as `python -m ddpsim_torch.measure.watched_script FOLDER SCRIPT ARGS...`. It leaves its workload in FOLDER as
`RANK.json`, or why it has none as `RANK.txt`.
"""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.strategies.ddp import checked_ddp_kwargs
from ddpsim_torch.base.devices import on_device_of
from ddpsim_torch.jobs.scripts import Construct, Script
from ddpsim_torch.measure.autotuner import slowest_of
from ddpsim_torch.measure.recorder import Recorder

WATCHED_STEPS = 5


class WatchedScript(Script):
    def __init__(self, command: Sequence[str], folder: Path) -> None:
        super().__init__(command)
        self._result = folder / os.environ["RANK"]
        self._recording = ExitStack()
        self._steps = 0
        self._notes: tuple[str, ...] = ()

    def run(self) -> NoReturn:
        try:
            super().run()
        except InputError as error:
            self.refuse(f"{self.name}: {error}")
        self.refuse(
            f"{self.name} ended after {self._steps} optimizer steps, and tuning watches {WATCHED_STEPS}; give it "
            "arguments under which it trains for longer, with a torch.optim optimizer"
        )

    def build(self, ddp: DistributedDataParallel, keywords: dict[str, Any], construct: Construct) -> None:
        self._ddp, self._keywords = ddp, checked_ddp_kwargs(keywords)
        construct(keywords)
        if dist.get_world_size(ddp.process_group) != dist.get_world_size():
            raise InputError(
                f"its DDP model spans {dist.get_world_size(ddp.process_group)} of the {dist.get_world_size()} ranks, "
                "and tune calibrates all of them; use ddpsim.record, and ddpsim.calibrate(group=...)"
            )
        vars(ddp)["register_comm_hook"] = self._note_comm_hook
        self._recording.close()
        self._recorder = Recorder(ddp, self._after_step)
        self._recording.enter_context(self._recorder.attached())

    def refuse(self, message: str) -> NoReturn:
        self._result.with_suffix(".txt").write_text(message, encoding="utf-8")
        _leave(2)

    def without_ddp(self) -> NoReturn:
        self.refuse(self.no_ddp_message)

    def _note_comm_hook(self, state: object, hook: Any) -> None:
        self._notes = (
            f"{self.name} registers the comm hook {getattr(hook, '__name__', type(hook).__name__)}, and the plan and "
            "its validation assume DDP's plain all-reduce. If the hook compresses, plan with --compression.",
        )
        DistributedDataParallel.register_comm_hook(self._ddp, state, hook)

    def _after_step(self, _recorded: int) -> None:
        self._steps += 1
        if self._steps < WATCHED_STEPS:
            return
        self._recording.close()
        try:
            workload = self._agreed_workload()
        except InputError as error:
            self.refuse(f"{self.name}: {error}")
        workload.save(self._result.with_suffix(".json"))
        _leave(0)

    def _agreed_workload(self) -> Workload:
        own = self._recorder.workload()
        with on_device_of(self._ddp):
            slowest = slowest_of(own)
            dist.barrier()  # a rank that left now could cut off another's last receive
        keywords = slowest.ddp_kwargs | self._keywords
        return replace(slowest, name=self.name, ddp_kwargs=keywords, notes=slowest.notes + self._notes)


def _leave(status: int) -> NoReturn:
    """Without unwinding: a script's `finally` or exit handler could save these few steps over a real checkpoint."""
    for worker in multiprocessing.active_children():  # a data loader's, which hold the rendezvous port open
        worker.kill()
        worker.join()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    WatchedScript(sys.argv[2:], Path(sys.argv[1])).run()

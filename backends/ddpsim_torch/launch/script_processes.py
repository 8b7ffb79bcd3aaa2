"""Starts a user's script once for each rank, and ends it, as torchrun would.

The processes are run by the same part of torch's elastic agent that runs torchrun's. A script makes its own process
group, picks its own device and may compute in silence for hours, so none of the supervision of `run_on_ranks` applies.
"""

import importlib.util
import logging
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

from ddpsim.errors import InputError
from ddpsim_torch.launch.environment import launched_placement, rank_variables
from ddpsim_torch.launch.faults import how_it_ended
from ddpsim_torch.launch.launcher import check_nproc

ENDING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]
"""All ranks get these at once, and are killed if they have not ended after torchrun's time of grace."""
WARNING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGUSR1", "SIGUSR2")]
"""Slurm's and LSF's notice that time is running out. The ranks get them, and may save and go on."""

_GRACE_S = 30
_PYTHON_OPTION = re.compile(r"-[bBdOPqsuv]*(?:(?<!-)|(?P<takes_value>[WX])(?P<value>.*)|m(?P<module>.*))")


@dataclass(frozen=True)
class Command:
    """What would follow `python`, such as `-u train.py --steps 20` or `-m package.train`."""

    options: tuple[str, ...]
    """Python's own."""
    words: tuple[str, ...]
    """The script or `-m` and the module, and then its arguments."""

    @staticmethod
    def parse(command: Sequence[str]) -> "Command":
        """Refuses a command that could not start."""
        options, words = [], list(command)
        while words and words[0].startswith("-") and words[0] != "-m":
            option = words.pop(0)
            if not (match := _PYTHON_OPTION.fullmatch(option)):
                raise InputError(
                    f"ddpsim cannot start Python with {option!r}; leave it out. ddpsim's own options go before the "
                    "--, and the script's after its name"
                )
            if match["module"] is not None:  # as in -um package.train
                words[:0] = ["-m", *filter(None, [match["module"]])]
                option = option[: match.start("module") - 1]
            options += [option] if option != "-" else []
            if match["takes_value"] and not match["value"] and words:
                options.append(words.pop(0))
        _check_script(words)
        return Command(tuple(options), tuple(words))

    @property
    def name(self) -> str:
        return os.path.basename(self.words[self.words[0] == "-m"])

    def under(self, module: str, *arguments: str) -> list[str]:
        """Python's arguments to call `module.main()`, which finds `arguments` and then the script in `sys.argv`.

        `-c` leaves `__main__` empty for the script, and `-u` is as under torchrun.
        """
        return ["-u", *self.options, "-c", f"__import__({module!r}, fromlist=['main']).main()", *arguments, *self.words]


def _check_script(words: Sequence[str]) -> None:
    if not words:
        raise InputError("no script is named; write -- train.py ARGS")
    if words[0] == "-m":
        if len(words) == 1:
            raise InputError("-m names no module; write it like -- -m package.train ARGS")
        package = words[1].partition(".")[0]
        if not package.isidentifier() or not (importlib.util.find_spec(package) or any(Path().glob(f"{package}*"))):
            raise InputError(f"{words[1]!r} is not a module that Python can find here; check the name")
    elif os.path.basename(words[0]).startswith(("python", "torchrun")) and not words[0].endswith(".py"):
        raise InputError(f"ddpsim starts Python itself; leave out {words[0]!r} and write -- train.py ARGS")
    elif not os.path.isfile(words[0]):
        raise InputError(f"{words[0]}: there is no such script; check the path, and write -- train.py ARGS")


def rank_environments(nproc: int | None) -> list[dict[str, str]]:
    """torchrun's variables for each of `nproc` local ranks, or else for this rank of torchrun or srun."""
    if nproc is None:
        place = launched_placement()
        own = rank_variables(
            rank=place.rank,
            world_size=place.world_size,
            local_rank=place.local_rank,
            local_world_size=place.local_world_size,
        )
        return [own | {"MASTER_ADDR": place.master_address, "MASTER_PORT": str(place.master_port)}]
    check_nproc(nproc)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    shared |= {"ROLE_NAME": "default", "ROLE_WORLD_SIZE": str(nproc), "TORCHELASTIC_RUN_ID": "ddpsim"}
    shared |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    shared["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if nproc > 1:
        shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return [
        shared
        | rank_variables(rank=rank, world_size=nproc, local_rank=rank, local_world_size=nproc)
        | {"ROLE_RANK": str(rank)}
        for rank in range(nproc)
    ]


@dataclass(frozen=True)
class Ending:
    status: int = 0
    """As a shell gives it."""
    interrupted: bool = False
    """By a signal to this process."""
    death: str | None = None
    """Which rank a signal killed, since that rank could not say so."""


def become_python(arguments: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Replaces this process, so that the launcher's signals reach the script and nothing stands between them."""
    os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, **variables})


def run_python(arguments: Sequence[str], environments: Sequence[dict[str, str]], *, may_go_on: bool = True) -> Ending:
    """Runs `python *arguments` once in each environment. When one fails, the others get SIGTERM. None is left.

    Unless the ranks `may_go_on`, the `WARNING_SIGNALS` end them too.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    grace_s = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
    received: list[int] = []
    with ExitStack() as stack:
        handled = [each for each in (*ENDING_SIGNALS, *WARNING_SIGNALS) if signal.getsignal(each) != signal.SIG_IGN]
        for each in (*ENDING_SIGNALS, *WARNING_SIGNALS):
            stack.callback(signal.signal, each, signal.getsignal(each))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)  # the agent's account of each process that it starts and ends
        logs = DefaultLogsSpecs(log_dir=stack.enter_context(tempfile.TemporaryDirectory(prefix="ddpsim-")))

        def note_signals() -> None:
            """The agent's own handlers raise, so a second signal would cut short the grace that the first began."""
            for each in handled:
                signal.signal(each, lambda number, _frame: received.append(number))

        note_signals()
        # Only these are ended gracefully, and one that is ignored, as under nohup, stays so.
        names = ",".join(each.name for each in handled if each in ENDING_SIGNALS)
        try:
            with patch.dict(os.environ, TORCHELASTIC_SIGNALS_TO_HANDLE=names):
                every_rank = dict.fromkeys(range(len(environments)), tuple(arguments))
                ranks = start_processes("script", sys.executable, every_rank, dict(enumerate(environments)), logs)
        except SignalException as early:
            return Ending(128 + early.sigval, interrupted=True)
        note_signals()
        stack.callback(ranks.close)
        while (result := ranks.wait(0.1, period=0.05)) is None:
            while received:
                if (number := signal.Signals(received.pop(0))) in ENDING_SIGNALS or not may_go_on:
                    ranks.close(number, int(grace_s) if grace_s.isdecimal() else _GRACE_S)
                    return Ending(128 + number, interrupted=True)
                for pid in ranks.pids().values():
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)
    if not result.failures:
        return Ending()
    # Those that were told to end come last, and before them those that merely lost contact, with Python's status 1.
    first = min(result.failures.values(), key=lambda each: (each.exitcode == -signal.SIGTERM, each.exitcode == 1))
    if first.exitcode > 0:
        return Ending(first.exitcode)
    rank = environments[first.local_rank]["RANK"]
    return Ending(128 - first.exitcode, death=f"rank {rank} {how_it_ended(first.exitcode)}")

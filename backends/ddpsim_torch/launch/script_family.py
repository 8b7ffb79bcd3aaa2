"""What holds in a script's rank and in every Python process that descends from it.

No descendant may start a rank of its own, and under `tune` none may harm a file. `startup/sitecustomize.py` calls
`join` before any of the user's code runs, so this module imports only the standard library.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from ddpsim_torch.launch import kernel_guard
from ddpsim_torch.launch.earlier_files import EarlierFiles
from ddpsim_torch.launch.file_guard import NATIVE_WRITERS, FileGuard

REFUSED = 2
"""The exit status of a refusal."""
_FAMILY, _RANK_PID, _HAS_DDP = "DDPSIM_SCRIPT", "DDPSIM_SCRIPT_PID", "DDPSIM_SCRIPT_HAS_DDP"

guard: FileGuard | None = None
"""This process's, under `tune`."""


class Family(NamedTuple):
    name: str
    """The script's."""
    folder: str = ""
    """Where its processes leave their refusals. By default one of the rank's own, made only if it is needed."""
    stand_ins: str | None = None
    """If given, files from before `started_ns` are guarded, and this folder takes the text meant to replace one."""
    started_ns: int = 0

    @staticmethod
    def inherited() -> "Family":
        return Family(*json.loads(os.environ[_FAMILY]))

    def variables(self) -> dict[str, str]:
        """The environment that makes a new Python process a rank of this script."""
        path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
        folder = self.folder or os.path.join(tempfile.gettempdir(), f"ddpsim-{uuid.uuid4().hex}")
        started = self._replace(folder=folder, started_ns=time.time_ns())
        return {_FAMILY: json.dumps(started), _RANK_PID: "", _HAS_DDP: "", "PYTHONPATH": os.pathsep.join(path)}

    @contextlib.contextmanager
    def guarded(self) -> Iterator[tuple[dict[str, str], list[str]]]:
        """The `variables` for ranks that are started inside, and the files that their native code could not change."""
        assert self.stand_ins is not None
        variables = self.variables()
        started = Family(*json.loads(variables[_FAMILY]))
        with kernel_guard.supervising(self.folder, EarlierFiles(started.started_ns, self.stand_ins)) as denied:
            yield variables, denied

    def leave_refusal(self, message: str) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            Path(self.folder, f"{time.time_ns()}-{os.getpid()}.txt").write_text(message, "utf-8", "backslashreplace")

    def first_refusal(self) -> str | None:
        """Later ones tend to follow from it."""
        texts = (path.read_text("utf-8") for path in sorted(Path(self.folder).glob("*.txt")))
        return next(filter(None, texts), None)

    def own_ranks_message(self, how: str) -> str:
        return (
            f"{self.name} starts ranks of its own {how}, which ddpsim cannot follow; "
            "make it read RANK and WORLD_SIZE, as under torchrun"
        )


def join() -> None:
    global guard
    if _FAMILY not in os.environ:
        return
    family, patches = Family.inherited(), _PatchesOnImport()
    os.environ[_RANK_PID] = os.environ.get(_RANK_PID) or str(os.getpid())
    patches.add("torch.distributed.distributed_c10d", "init_process_group", functools.partial(_in_the_rank, family))
    if family.stand_ins is not None:
        guard = FileGuard(family.started_ns, family.stand_ins, lambda harm: stop(family, f"{family.name} {harm}"))
        for module, name in NATIVE_WRITERS:
            patches.add(module, name, guard.native_writer)
        for patch in guard.remote.patches():
            patches.add(*patch)
        if is_rank():
            kernel_guard.submit(family.folder)
    sys.meta_path.insert(0, patches)


def note_ddp() -> None:
    """The script trains in its own rank, so a process group in a later child is for something else."""
    os.environ[_HAS_DDP] = "1"


def is_rank() -> bool:
    return os.environ.get(_RANK_PID) == str(os.getpid())


def stop(family: Family, message: str) -> NoReturn:
    """Ends this process without unwinding, and under `tune` its rank too."""
    if guard is None:
        family.leave_refusal(message)
        os._exit(REFUSED)
    if os.path.isdir(family.folder):  # or this process has outlived `tune`
        family.leave_refusal(message)
        if not is_rank():
            with contextlib.suppress(OSError):
                os.kill(int(os.environ[_RANK_PID]), signal.SIGTERM)
    guard.exit(REFUSED)


def _in_the_rank(family: Family, init_process_group: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(init_process_group)
    def checked(*args: Any, **kwargs: Any) -> Any:
        saves_in_background = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.checkpoint")
        if not (is_rank() or os.environ.get(_HAS_DDP) or saves_in_background):
            stop(family, family.own_ranks_message("in other processes"))
        return init_process_group(*args, **kwargs)

    return checked


class _PatchesOnImport(importlib.abc.MetaPathFinder):
    """Wraps functions as their module is imported, before anyone can hold the originals."""

    def __init__(self) -> None:
        self._patches: dict[str, dict[str, Callable[[Any], Any]]] = {}
        self._searching: set[str] = set()

    def add(self, module: str, name: str, wrap: Callable[[Any], Any]) -> None:
        self._patches.setdefault(module, {})[name] = wrap

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname not in self._patches or fullname in self._searching:
            return None
        self._searching.add(fullname)
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching.remove(fullname)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for name, wrap in self._patches[fullname].items():
                *owners, attribute = name.split(".")
                with contextlib.suppress(AttributeError):  # another version of the library
                    owner = functools.reduce(getattr, owners, module)
                    setattr(owner, attribute, wrap(getattr(owner, attribute)))

        vars(spec.loader)["exec_module"] = execute_and_patch
        return spec

"""Keeps a script that `tune` runs for a few steps from harming any file that was there before.

Five steps of training must never replace, or rotate away, a real checkpoint. Nothing tells a checkpoint from other
files, so all are guarded, and nothing is ever changed and put back, which a kill could interrupt:

- New files are written as usual, and an old text file may be appended to, as logs are.
- Text meant to replace an old text file, such as a log or a dump of the arguments, goes to a stand-in.
- Anything else that would change, move or delete an old file stops the script first.

Python's audit events show its own file operations and the commands that it runs. The usual libraries that save from
native code are wrapped, so that their saves are stopped or finished likewise. `kernel_guard.py` catches the rest, and
`remote_guard.py` the uploads. Imports only the standard library.
"""

import builtins
import contextlib
import functools
import gc
import glob
import io
import os
import shlex
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from ddpsim_torch.launch.earlier_files import WRITING, EarlierFiles, absolute, is_text
from ddpsim_torch.launch.remote_guard import RemoteGuard

NATIVE_WRITERS = (
    ("torch.serialization", "save"),
    ("torch.jit._script", "RecursiveScriptModule.save"),
    ("torch.export", "save"),
    ("torch.package.package_exporter", "PackageExporter.__init__"),
    ("safetensors", "serialize_file"),
    ("h5py", "File.__init__"),
)
"""By module and name, the functions that open the path among their arguments where no audit event shows it."""
PATIENCE_S = 30.0
"""How long `exit` waits for work in the background that writes nothing, as long as torchrun waits for a rank."""

_QUIET_S = 0.5
"""A checkpoint of several files is taken to be complete this long after the last of them."""
_REMOVERS = ("rm", "unlink", "mv", "gzip", "xz", "truncate")
_COPIERS = ("cp", "mv", "ln", "rsync")


class FileGuard:
    """Guards this process from now on. `refuse` gets the rest of a sentence about the script, and does not return."""

    def __init__(self, since_ns: int, stand_ins: str, refuse: Callable[[str], NoReturn]) -> None:
        self._stand_ins, self._refuse = os.path.realpath(stand_ins), refuse
        self._earlier, self.remote = EarlierFiles(since_ns, stand_ins), RemoteGuard(refuse)
        self._diverted: dict[str, str] = {}
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)
        checks: dict[str, Callable[..., object]] = {
            "open": self._check_open,
            "os.truncate": lambda path, _length: self._check(path, "change"),
            "os.remove": lambda path, folder: self._check_tree(path, "delete", folder),
            "shutil.rmtree": lambda path, folder=None: self._check_tree(path, "delete", folder),
            "os.rename": self._check_rename,
            "os.utime": lambda path, *_: self._earlier.holds(path),
            "os.system": lambda command: self._check_command([command], None),
            "subprocess.Popen": lambda _program, words, cwd, _env: self._check_command(words, cwd),
        }
        sys.addaudithook(lambda event, arguments: event in checks and checks[event](*arguments))
        builtins.open = io.open = self._opener(io.open)

    def _forget_threads(self) -> None:
        self._lock = threading.RLock()
        self._open_files: weakref.WeakKeyDictionary[IO[Any], threading.Thread] = weakref.WeakKeyDictionary()
        self._native_writes: list[threading.Thread] = []
        self._stopped: set[threading.Thread] = set()
        self._written_at = -_QUIET_S

    # What is harm

    def _check(self, path: Any, harm: str, flags: int = os.O_TRUNC) -> None:
        self._written_at = time.monotonic()
        if self._earlier.harmed_by_opening(path, flags):
            self._stop(path, harm)

    def _check_tree(self, path: Any, harm: str, folder: int | None = None) -> None:
        self._written_at = time.monotonic()
        if (found := self._earlier.first_under(path, folder)) is not None:
            self._stop(found, harm)

    def _check_open(self, path: Any, _mode: str | None, flags: int) -> None:
        if flags & WRITING and not isinstance(path, int):
            appends = flags & os.O_APPEND and not flags & os.O_TRUNC
            if not (appends and self._is_log(path)):  # or a log would pass for a save that is still under way
                self._check(path, "overwrite" if flags & os.O_TRUNC else "open for writing", flags)

    def _is_log(self, path: Any) -> bool:
        return self._earlier.holds(path) and is_text(path)

    def _check_rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._check_tree(source, "move", source_folder)
        if self._earlier.holds(target, target_folder, follow=False):
            self._stop(target, "replace")

    def _check_command(self, arguments: Any, cwd: Any) -> None:
        arguments = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments
        words = [os.fsdecode(word) for word in arguments]
        is_shell = len(words) == 1 or (words[0].endswith("sh") and "-c" in words[1:-1])
        for program, *rest in _shell_commands(words[-1]) if is_shell else [words]:
            self.remote.check_command([program, *rest])
            program = os.path.basename(program)
            if program not in (*_REMOVERS, *_COPIERS, ">"):
                continue
            paths = [os.path.join(os.fsdecode(cwd or ""), word) for word in rest if not word.startswith("-")]
            paths = [found for path in paths for found in sorted(glob.glob(path)) or [path]]
            if program == ">" and paths:
                self._check(paths[0], "overwrite")
            elif program in _COPIERS and paths:
                *paths, target = paths
                inside = [os.path.join(target, os.path.basename(path)) for path in paths]
                for path in inside if os.path.isdir(target) and program != "ln" else [target, *inside]:
                    self._check_tree(path, f"let {program} replace")
            for path in paths if program in _REMOVERS else ():
                self._check_tree(path, f"let {program} take away")

    def _stop(self, path: Any, harm: str) -> NoReturn:
        self._refuse(
            f"was about to {harm} {os.fsdecode(path)}, which was there before, so it was stopped and the file is as "
            "it was; for tuning, give it an empty output folder, or arguments under which it saves later"
        )

    # Writes in progress

    def _opener(self, stock: Callable[..., Any]) -> Any:
        @functools.wraps(stock)
        def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if isinstance(file, str | bytes | os.PathLike) and ("w" in mode or self._diverted):
                file = self._stand_in_for(file, replaces="w" in mode)
            if "b" not in mode or set(mode) <= set("rb"):
                return stock(file, mode, *args, **kwargs)
            with self._lock:  # which `exit` never gives back
                pass
            opened = stock(file, mode, *args, **kwargs)
            with self._lock:
                if opened.seekable():  # not a pipe
                    self._open_files[opened] = threading.current_thread()
            return opened

        return staticmethod(guarded)  # callable, and like a builtin it does not bind where a class holds it

    def _stand_in_for(self, path: Any, *, replaces: bool) -> Any:
        name = absolute(path)
        if name not in self._diverted and replaces and self._is_log(path) and os.path.getsize(path):
            stand_in = Path(self._stand_ins, name.removeprefix(os.getcwd() + os.sep).lstrip(os.sep))
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            self._diverted[name] = str(stand_in)
        return self._diverted.get(name, path)

    def native_writer(self, write: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps one of `NATIVE_WRITERS`."""
        takes_mode = write.__module__.startswith("h5py")

        @functools.wraps(write)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if takes_mode and kwargs.get("mode", (*args[2:], "r")[0]) == "r":
                return write(*args, **kwargs)
            for argument in (*args[1:], *kwargs.values()):
                if isinstance(argument, str | os.PathLike):
                    self._check(argument, "overwrite")
            with self._lock:
                self._native_writes.append(threading.current_thread())
            try:
                return write(*args, **kwargs)
            finally:
                self._written_at = time.monotonic()
                self._native_writes.remove(threading.current_thread())

        return guarded

    def wait_for_saves(self, *, and_threads: bool) -> None:
        """Until no other thread is writing a binary file, which a save in the background does.

        With `and_threads`, also for the threads, executors and processes that Python would wait for at its exit.
        """
        import multiprocessing
        from concurrent.futures import Executor

        self._stopped.add(threading.current_thread())
        for executor in _instances_of(Executor) if and_threads else ():
            threading.Thread(target=executor.shutdown, daemon=True).start()  # idle workers end, and busy ones finish
        progress, moved_at = None, time.monotonic()
        while True:
            with self._lock:
                files = {file: thread for file, thread in self._open_files.items() if not file.closed}
                workers: set[Any] = {*files.values(), *self._native_writes}
            if and_threads:
                everyone: list[Any] = [*threading.enumerate(), *multiprocessing.active_children()]
                workers |= {each for each in everyone if not each.daemon and each is not threading.main_thread()}
            busy = any(each.is_alive() for each in workers - self._stopped)
            if progress != (progress := (self._written_at, _bytes_written(files))):
                moved_at = time.monotonic()
            is_quiet = not busy and time.monotonic() > self._written_at + _QUIET_S
            if is_quiet or (time.monotonic() > moved_at + PATIENCE_S and not {*self._native_writes} - self._stopped):
                return
            time.sleep(0.05)

    def exit(self, status: int, *, and_threads: bool = False) -> NoReturn:
        """Ends the process with its files whole, and without the `finally` blocks and exit handlers that may save."""
        try:
            self.wait_for_saves(and_threads=and_threads)
        finally:
            exit_without_unwinding(status, self._lock.acquire)


def exit_without_unwinding(status: int, last: Callable[[], object] = lambda: None) -> NoReturn:
    """Keeps the lines that are still in the buffers of logs."""
    import logging
    import multiprocessing

    try:
        logging.shutdown()
        for each in _instances_of(io.IOBase, "SummaryWriter"):
            with contextlib.suppress(Exception):  # closed, or only for reading
                each.flush()
                if type(each).__module__ in ("gzip", "bz2", "lzma"):  # complete only with their trailer
                    each.close()
        last()
        for worker in multiprocessing.active_children():  # a data loader's, which hold the rendezvous port open
            worker.kill()
    finally:
        os._exit(status)


def _shell_commands(line: str) -> Iterator[list[str]]:
    """The words of each command in a line of shell. A redirection counts as a command called `>`."""
    lexer = shlex.shlex(os.path.expandvars(line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words: list[str] = []
    with contextlib.suppress(ValueError):  # the shell will not take it either
        for word in (*lexer, ";"):
            if word and set(word) <= set(lexer.punctuation_chars):
                yield words or [""]
                words = [word] if set(word) & set("<>") else []
            else:
                words.append(os.path.expanduser(word))


def _bytes_written(files: Any) -> int:
    with contextlib.suppress(ValueError, OSError):  # closed meanwhile
        return sum(os.fstat(file.fileno()).st_size for file in files)
    return -1


def _instances_of(kind: type, name: str = "") -> list[Any]:
    gc.unfreeze()
    objects = gc.get_objects()
    kinds = {each for each in set(map(type, objects)) if each.__name__ == name or issubclass(each, kind)}
    return [each for each in objects if type(each) in kinds]

"""Which local files a script under `tune` must leave as they are. Imports only the standard library."""

import contextlib
import io
import os
import re
import stat
from typing import Any

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
"""The flags with which opening a file may change it."""

_DISPOSABLE = re.compile(
    r"^/(proc/(?!self/fd/)|sys/)|\.lock$|/wandb/(latest-run|debug[\w-]*\.log)$|/\.git/index$"
    r"|/\.(cache|config)/(huggingface|matplotlib|miopen|ccache)/"
    r"|/(__pycache__|torchinductor_[^/]*|torch_extensions|\.triton|\.ccache|\.nv/ComputeCache)/"
)
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "HF_HOME")
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|metadata|h5)$|/checkpoint[^/]*/")
"""A cache's variable may name a folder of scratch space that holds the script's output too."""


class EarlierFiles:
    """The files from before `since_ns`, apart from caches and the folder of `stand_ins`."""

    def __init__(self, since_ns: int, stand_ins: str) -> None:
        self._since_ns, self._stand_ins = since_ns, os.path.realpath(stand_ins) + os.sep
        caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        self._caches = tuple(os.path.realpath(folder) + os.sep for folder in caches)
        self._is_earlier: dict[tuple[int, int], bool] = {}
        """By device and inode. An append or a touch makes an old file look new, and a move hides who created one."""
        self._created: set[str] = set()
        """A copy that keeps its source's times would otherwise look old."""

    def holds(self, path: Any, folder: int | None = None, *, follow: bool = True) -> bool:
        try:
            found = os.stat(path, dir_fd=None if folder == -1 else folder, follow_symlinks=follow)
        except (OSError, ValueError, TypeError):
            return False
        if isinstance(path, int) or not (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            return False
        identity = found.st_dev, found.st_ino
        if not self._is_earlier.get(identity, min(found.st_mtime_ns, found.st_ctime_ns) <= self._since_ns):
            return False
        within = "" if folder in (None, -1) else f"/proc/self/fd/{folder}"
        name = absolute(os.path.join(within, os.fsdecode(path)), follow=follow)
        is_cached = _DISPOSABLE.search(name) or (name.startswith(self._caches) and not _CHECKPOINT.search(name))
        if is_cached or name.startswith(self._stand_ins):
            return False
        return self._is_earlier.setdefault(identity, name not in self._created)

    def harmed_by_opening(self, path: Any, flags: int = os.O_TRUNC) -> bool:
        """An empty file has nothing to lose, and text may be appended to, as logs are."""
        if not flags & WRITING or isinstance(path, int):
            return False
        if not os.path.exists(path):
            self._created.add(absolute(path))
            return False
        if flags & os.O_EXCL or not self.holds(path) or not os.path.getsize(path):
            return False
        return not (flags & os.O_APPEND and not flags & os.O_TRUNC and is_text(path))

    def first_under(self, path: Any, folder: int | None = None) -> Any:
        """One that would go if this file, link or folder were moved or deleted, or else None."""
        if self.holds(path, folder, follow=False):
            return path
        if folder not in (None, -1) or os.path.islink(path):
            return None
        inner = (os.path.join(parent, name) for parent, folders, files in os.walk(path) for name in (*files, *folders))
        return next((each for each in inner if self.holds(each, follow=False)), None)


def absolute(path: Any, *, follow: bool = True) -> str:
    folder, name = os.path.split(os.fsdecode(path))
    return os.path.realpath(os.path.join(folder, name)) if follow else os.path.join(os.path.realpath(folder), name)


def is_text(path: Any) -> bool:
    with contextlib.suppress(OSError), io.FileIO(path) as file:
        head = file.read(4096)
        return b"\0" not in head and not head.startswith(b"\x80")  # as a pickle does
    return False

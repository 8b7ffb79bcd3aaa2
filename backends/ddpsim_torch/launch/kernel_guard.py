"""Makes the files from before `tune` read-only to a script's native code, and to every program that it starts.

Each rank has Linux hold its system calls that could change a file, and those of all its descendants, until a thread of
`tune` has answered (seccomp's user notification, which needs no privilege). A harmful call fails as on a read-only file
system, so SQLite and LMDB can still read a data set. This stops accidents, and is no sandbox. Landlock cannot do it,
because it treats a folder's old and new files alike. Imports only the standard library.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import re
import select
import shutil
import socket
import struct
import sys
import threading
from collections.abc import Iterator, Sequence

from ddpsim_torch.launch.earlier_files import WRITING, EarlierFiles, absolute
from ddpsim_torch.launch.remote_guard import remote_target

_NAMES = "seccomp execve openat openat2 truncate utimensat unlinkat renameat renameat2 open creat unlink rename"
_MACHINES = {
    "x86_64": (0xC000003E, (317, 59, 257, 437, 76, 280, 263, 264, 316, 2, 85, 87, 82)),
    "aarch64": (0xC00000B7, (277, 221, 56, 437, 45, 88, 35, 38, 276)),
}
"""Each one's AUDIT_ARCH, and its numbers for as many of the calls in `_NAMES` as it has."""
_ARCH, _NUMBERS = _MACHINES.get(os.uname().machine if sys.platform == "linux" else "", (0, ()))
_CALLS = dict(zip(_NAMES.split(), _NUMBERS, strict=False))
_NAME_OF = {number: name for name, number in _CALLS.items() if name != "seccomp"}

# From linux/prctl.h, linux/seccomp.h, linux/filter.h and linux/fcntl.h.
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _AT_FDCWD = 36, 38, 1, -100
_SPEC_ALLOW, _NEW_LISTENER, _TSYNC_ESRCH, _WAIT_KILLABLE_RECV = 4, 8, 16, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_LOAD, _IF_EQUAL, _IF_ANY_BIT = 0x20, 0x15, 0x45
_ALLOW, _ASK = (0x06, 0, 0, 0x7FFF0000), (0x06, 0, 0, 0x7FC00000)
_REQUEST, _ANSWER = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")
_PATH_MAX = 4096


def submit(folder: str) -> None:
    """Puts this process and its descendants under the thread that is `supervising` this folder, where Linux can."""
    if not _CALLS or (shutil.which("nvidia-modprobe") and not os.path.exists("/dev/nvidia-uvm")):
        return  # CUDA has yet to start that helper, which is setuid and would lose its privileges
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        with _address_in(folder) as address:
            link.connect(address)
        instructions = _filter()
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
        program = struct.pack("HP", len(instructions), ctypes.addressof(code))
        _prctl(_SET_NO_NEW_PRIVS, 1)
        # The third flag only keeps out kernels before 5.7, of which most cannot let a held call go on.
        flags = _SPEC_ALLOW | _NEW_LISTENER | _TSYNC_ESRCH
        for each in (flags | _WAIT_KILLABLE_RECV, flags):
            numbers = map(ctypes.c_long, (_CALLS["seccomp"], _SET_MODE_FILTER, each))
            if (listener := ctypes.CDLL(None).syscall(*numbers, program)) >= 0:
                socket.send_fds(link, [b"listener"], [listener])
                os.close(listener)
                return


def _filter() -> list[tuple[int, int, int, int]]:
    """Each instruction has its code, how many to skip if true and if false, and its operand. Reads are never held."""
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCH), _ALLOW, (_LOAD, 0, 0, 0)]
    for number, name in _NAME_OF.items():
        flags_at = {"open": 24, "openat": 32}.get(name)
        body = [(_LOAD, 0, 0, flags_at), (_IF_ANY_BIT, 0, 1, WRITING), _ASK, _ALLOW] if flags_at else [_ASK]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*program, _ALLOW]


@contextlib.contextmanager
def supervising(folder: str, earlier: EarlierFiles) -> Iterator[list[str]]:
    """Answers for the descendants that `submit`, and lists what it kept them from changing.

    One that is still there afterwards can change no file at all.
    """
    denied: list[str] = []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a file system that holds no sockets
            if _CALLS:
                inbox = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
                address = stack.enter_context(_address_in(folder))
                inbox.bind(address)
                _prctl(_SET_CHILD_SUBREAPER, 1)  # Yama lets only an ancestor read an orphan's memory
                stack.callback(_prctl, _SET_CHILD_SUBREAPER, 0)
                thread = threading.Thread(target=_serve, args=(inbox, earlier, denied), daemon=True)
                thread.start()
                stack.callback(thread.join)
                stack.callback(inbox.sendto, b"end", address)
        yield denied


def _serve(inbox: socket.socket, earlier: EarlierFiles, denied: list[str]) -> None:
    waiting = select.poll()
    waiting.register(inbox, select.POLLIN)
    with contextlib.ExitStack() as listeners:
        while True:
            for source, event in waiting.poll():
                if source == inbox.fileno():
                    if not (received := socket.recv_fds(inbox, 16, 1)[1]):
                        return
                    listeners.callback(os.close, received[0])
                    waiting.register(received[0], select.POLLIN)
                elif event & select.POLLIN:
                    with contextlib.suppress(OSError):  # the caller was killed, or will call again after a signal
                        _answer(source, earlier, denied)
                else:  # all its processes have ended
                    waiting.unregister(source)


def _answer(listener: int, earlier: EarlierFiles, denied: list[str]) -> None:
    import fcntl  # which Windows lacks

    request, harmed = bytearray(_REQUEST.size), None
    fcntl.ioctl(listener, _RECEIVE, request)
    key, thread, number, *arguments = _REQUEST.unpack(request)
    with contextlib.suppress(OSError, OverflowError), open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        harmed = _HeldCall(thread, memory.fileno()).harm(_NAME_OF[number], arguments, earlier)
    if harmed and harmed not in denied:
        denied.append(harmed)
    fcntl.ioctl(listener, _SEND, _ANSWER.pack(key, 0, *((-errno.EROFS, 0) if harmed else (0, _CONTINUE))))


class _HeldCall:
    """Reads a call's arguments from the memory of the thread that waits in it."""

    def __init__(self, thread: int, memory: int) -> None:
        self._home, self._memory = f"/proc/{thread}", memory

    def harm(self, name: str, arguments: Sequence[int], earlier: EarlierFiles) -> str | None:
        """The earlier file, or the remote one, that the call would change."""
        if name == "execve":
            pointers = itertools.takewhile(bool, map(self._number, itertools.count(arguments[1], 8)))
            return remote_target(list(map(self._text, pointers)))
        if name == "rename":
            arguments = [_AT_FDCWD, arguments[0], _AT_FDCWD, arguments[1]]
        elif name in ("open", "creat", "truncate", "unlink"):
            arguments = [_AT_FDCWD, *arguments]
        path = self._path(*arguments[:2])
        if name == "utimensat":
            earlier.holds(path)  # and is remembered, although it is about to look new
            return None
        if name.startswith("unlink"):
            return absolute(path, follow=False) if earlier.holds(path, follow=False) else None
        if name.startswith("rename"):
            target = self._path(*arguments[2:4])
            harmed = target if earlier.holds(target, follow=False) else earlier.first_under(path)
            return absolute(harmed, follow=False) if harmed else None
        flags = arguments[2] if name.startswith("open") else os.O_TRUNC
        is_harm = earlier.harmed_by_opening(path, self._number(flags) if name == "openat2" else flags)
        return absolute(path) if is_harm else None

    def _number(self, address: int) -> int:
        return int.from_bytes(os.pread(self._memory, 8, address), "little")

    def _text(self, address: int) -> str:
        return os.fsdecode(os.pread(self._memory, _PATH_MAX, address).partition(b"\0")[0])

    def _path(self, folder: int, address: int) -> str:
        """As this process can reach it. Without an address, the call is about the descriptor itself."""
        folder = ctypes.c_int(folder).value
        start = f"{self._home}/cwd" if folder == _AT_FDCWD else f"{self._home}/fd/{folder}"
        if not address:
            return start
        return os.path.join(start, re.sub(r"^/(proc/self|dev(?=/fd/))", self._home, self._text(address)))


@contextlib.contextmanager
def _address_in(folder: str) -> Iterator[str]:
    """A socket's path may have only 108 bytes, and the folder's may be longer."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/guard"
    finally:
        os.close(descriptor)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

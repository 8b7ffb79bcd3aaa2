"""Keeps a script's signal handlers out of work that must not be seen half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


def _named(*names: str) -> tuple[signal.Signals, ...]:
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


SIGNALS = _named("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGALRM", "SIGXCPU", "SIGPWR")
"""Those on which scripts save a checkpoint, and which end a process that has no handler."""
_DEFERRED = SIGNALS + _named("SIGURG", "SIGTSTP", "SIGCONT")
"""Schedulers also give notice with these, which end nothing."""


@contextmanager
def signals_deferred() -> Iterator[list[signal.Signals]]:
    """Python's handlers, Ctrl-C's too, run when the block has ended. Yields the signals that have one."""
    handlers: dict[signal.Signals, Any] = {}
    caught: list[tuple[int, FrameType | None]] = []
    try:
        if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
            for number in _DEFERRED:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda *arguments: caught.append(arguments))
        yield list(handlers)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received, frame in caught:
            handlers[signal.Signals(received)](received, frame)

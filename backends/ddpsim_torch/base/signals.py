"""Keeps a script's signal handlers out of work that must not be seen half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_NAMES = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGALRM")
SIGNALS: tuple[signal.Signals, ...] = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))
"""Those on which scripts save a checkpoint."""


@contextmanager
def signals_deferred() -> Iterator[list[signal.Signals]]:
    """Python's handlers, Ctrl-C's too, run when the block has ended. Yields the signals that have one."""
    handlers: dict[signal.Signals, Any] = {}
    caught: list[tuple[int, FrameType | None]] = []
    try:
        if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
            for number in SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda *arguments: caught.append(arguments))
        yield list(handlers)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received, frame in caught:
            handlers[signal.Signals(received)](received, frame)

"""Results go to stdout; progress, warnings and errors to stderr. Only rank 0 prints and writes."""

import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from ddpsim.errors import DdpsimWarning, InputError, printable, warn
from ddpsim.formats.files import check_writable
from ddpsim.views.description import Description
from ddpsim.views.terminal import MOST_LINES, renderable, shortened
from ddpsim_torch.launch.environment import launched_rank


def is_first_rank() -> bool:
    return not launched_rank()


def check_outputs(*paths: Path | None, inputs: Iterable[str | Path | None] = ()) -> None:
    for path in paths:
        if path is not None and is_first_rank():
            if any(name and os.path.realpath(name) == os.path.realpath(path) for name in inputs):
                raise InputError(f"{path}: is also an input, which would be lost; name another file to write")
            check_writable(path)


def show(value: Any, document: Callable[[Any], dict[str, Any]], *, as_json: bool) -> None:
    """Prints a result, and raises its notes as warnings."""
    warn_of(value.notes)
    if as_json:
        print_json(document(value))
    else:
        print_rich(renderable(value, notes=False))


def show_short(description: Description, other_notes: Iterable[str] = (), *, most_lines: int = MOST_LINES) -> None:
    """Prints a short answer, and as many of its warnings as leave it short. `other_notes` are from `held_warnings`."""
    known = set(map(printable, [*description.notes, *(description.more.notes if description.more else ())]))
    others = [note for note in dict.fromkeys(other_notes) if note not in known]
    short = shortened(replace(description, notes=[*others, *description.notes]), "--verbose", most_lines=most_lines)
    warn_of(short.notes)
    print_rich(renderable(short, notes=False))


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Keeps ddpsim's warnings back in a list, for the caller to show. After an error they are shown at once."""
    show_other, held = warnings.showwarning, list[str]()

    def hold(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, DdpsimWarning):
            held.append(str(message))
        else:
            show_other(message, category, *place, **more)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = hold
            yield held
    except BaseException:
        warn_of(held)
        raise


def warn_of(notes: Iterable[str]) -> None:
    for note in notes:
        warn(note)


def print_rich(*renderables: Any) -> None:
    if is_first_rank():
        Console().print(*renderables, crop=False)


def print_json(document: dict[str, Any]) -> None:
    if is_first_rank():
        print(json.dumps(document, indent=1))


def tell(message: str) -> None:
    if is_first_rank():
        print(printable(message), file=sys.stderr)


def complain(label: str, message: str) -> None:
    style = "bold red" if label == "error" else "yellow"
    Console(stderr=True, soft_wrap=True).print(Text.assemble((f"{label}: ", style), _printable(message)))


@contextmanager
def warnings_to_stderr() -> Iterator[None]:
    """Shows each of ddpsim's warnings once, as a plain line."""
    show_other, seen = warnings.showwarning, set()

    def show_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, DdpsimWarning):
            show_other(message, category, *place, **more)
        elif is_first_rank() and str(message) not in seen:
            seen.add(str(message))
            complain("warning", str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", DdpsimWarning)
        warnings.showwarning = show_warning
        yield


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A callback that draws one bar for each stage, or in a log, prints each stage's name once."""
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    live = console.is_terminal and is_first_rank()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=console, disable=not live, refresh_per_second=2, redirect_stdout=False) as bars:

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
                if not live:
                    tell(f"{stage}...")
            bars.update(tasks[stage], completed=done, total=total)

        yield update


def _printable(message: str) -> str:
    """A traceback keeps its lines, indented so that no name from a file can pose as a message of its own."""
    return "\n  ".join(map(printable, message.split("\n")))

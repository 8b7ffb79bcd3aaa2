"""HTML for notebooks and the report. The templates escape every value."""

import sys
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ddpsim.errors import DdpsimWarning, printable
from ddpsim.views.describe_results import describe


def as_html(value: object) -> str:
    """A fragment for a notebook cell, with no script in it."""
    description = describe(value)
    _WARNING_BOX.drop([*description.notes, *(description.more.notes if description.more else ())])
    return render("cell.html", description=description)


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("ddpsim.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup, which macros return, is a subclass of str and must pass as it is.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )


class _WarningBox:
    """The warnings of the notebook cell that is running, in one box instead of red blocks on stderr.

    A warning appears at once, since the cell may go on to train for hours. If the cell then displays a value that
    lists the same warning, it is taken out of the box again.
    """

    def __init__(self) -> None:
        self.start_cell()

    def start_cell(self, _info: object = None) -> None:
        self._notes: list[str] = []
        self._listed: set[str] = set()
        self._output: Any = None

    def add(self, note: str) -> None:
        if note not in self._notes and note not in self._listed:
            self._notes.append(note)
            self._draw()

    def drop(self, notes: Iterable[str]) -> None:
        self._listed.update(map(printable, notes))
        if self._listed.intersection(self._notes):
            self._notes = [note for note in self._notes if note not in self._listed]
            self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        bundle = {
            "text/plain": "\n".join(f"warning: {note}" for note in self._notes),
            "text/html": render("warnings.html", notes=self._notes) if self._notes else "",
        }
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)


_WARNING_BOX = _WarningBox()


def show_warnings_as_boxes() -> None:
    """In a Jupyter kernel only. They stay Python warnings, so filters apply to them as before."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell, "kernel"):
        return
    show_other = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, DdpsimWarning):
            _WARNING_BOX.add(str(message))
        else:
            show_other(message, category, *place, **more)

    shell.events.register("pre_run_cell", _WARNING_BOX.start_cell)
    warnings.showwarning = show_warning

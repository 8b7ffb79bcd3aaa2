"""Renders descriptions and rows with Rich. Every string goes in as `Text`, so none is read as markup."""

import io
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rich import box
from rich import table as rich_table
from rich.console import Console, Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from ddpsim.data.plan import BEST_CAP
from ddpsim.data.settings import BASELINE
from ddpsim.errors import printable
from ddpsim.units import format_bytes, format_seconds
from ddpsim.views.describe_results import describe
from ddpsim.views.description import Description, Fact, Table, counted

MOST_LINES = 30
"""Of a short answer, its warnings included."""
_TEXT_WIDTHS = (80, 120)
_RATIO_KEYS = ("speedup", "efficiency")
_OUTCOME_COLORS = {"confirmed": "green", "inconclusive": "yellow", "slower": "red", "failed": "red"}
_SHED = (
    ("levers", 1),
    ("notes", 2),
    ("levers", 0),
    ("notes", 1),
    ("facts", 0),
    ("tables", 0),
    ("remedies", 2),
    ("notes", 0),
)
"""The parts of a short answer that give way, in turn, and how many items of each then stay."""
_BAR_CELLS = 30
_UNBROKEN_WIDTH = 28
"""A column of text no wider than this is never folded."""


class _Uncropped(Segment):
    """Claims to take no room, so Rich neither wraps nor crops it. The terminal's own wrapping survives a copy."""

    @property
    def cell_length(self) -> int:
        return 0


def renderable(value: object, *, notes: bool = True) -> RenderableType:
    """A description, or any value that has one, for `Console.print`."""
    if not isinstance(value, Description):
        value = describe(value)
        value = shortened(value, "figures.write_report") if value.more else value
    return _spaced(_blocks(value, notes))


def shortened(description: Description, way_to_more: str, *, most_lines: int = MOST_LINES) -> Description:
    """Sheds what is needed least, until it takes at most so many lines of 80 columns with its notes.

    Its last next step then says that `way_to_more` shows the rest, and how many warnings that has.
    """
    note_count = len(description.notes) + (len(description.more.notes) if description.more else 0)
    for shorter in _ever_shorter(description):
        hidden = note_count - len(shorter.notes)
        rest = f"{way_to_more} shows the details" + (f", and {counted(hidden, 'more note')}." if hidden else ".")
        shorter = replace(shorter, next_steps=[*shorter.next_steps, rest], more=None)
        if len(_lines(shorter, _TEXT_WIDTHS[0])) <= most_lines:
            break
    return shorter


def _ever_shorter(description: Description) -> Iterator[Description]:
    yield description
    for part, least in _SHED:
        while len(items := getattr(description, part)) > least:
            yield (description := replace(description, **{part: items[:-1]}))


def as_text(value: object) -> str:
    narrowest, widest = _TEXT_WIDTHS
    return "\n".join(_lines(value, min(max(shutil.get_terminal_size().columns, narrowest), widest)))


def _lines(value: object, width: int) -> list[str]:
    text = io.StringIO()
    console = Console(file=text, width=width, color_system=None, force_terminal=False, force_jupyter=False)
    console.print(renderable(value))
    return [line.rstrip() for line in text.getvalue().splitlines()]


def rows_table(rows: Sequence[Mapping[str, object]], title: str) -> RenderableType:
    """Any rows as a table. Keys that end in `_s` or `_bytes` are shown in readable units."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return _spaced(map(_table, _narrow_tables(rows, keys, title)))


def sweep_table(rows: Sequence[Mapping[str, Any]]) -> RenderableType:
    """A sweep's rows in 80 columns: the layout's name holds its cap, and the range is relative to the step."""
    mixed = len({row["strategy"] for row in rows}) > 1

    def shown(row: Mapping[str, Any]) -> dict[str, object]:
        cap = f"{row['cap_mb'] or 0:.4g}"
        layout = {"cap": f"{cap} MiB cap", BEST_CAP: f"best cap, {cap}"}.get(row["layout"], row["layout"])
        ends = (f"{row[end] / row['step_s'] - 1:+.0%}" for end in ("step_low_s", "step_high_s"))
        return {
            **{key: row[key] for key in ("cluster", "world_size", "bandwidth", "latency")},
            "layout": f"DDP {layout.removeprefix('best ')}" if mixed and row["strategy"] == BASELINE else layout,
            **{key: row[key] for key in ("buckets", "step_s")},
            "range": " ".join(ends) if row["step_low_s"] != row["step_high_s"] and row["step_s"] else "",
            **{key: row[key] for key in ("exposed_s", *_RATIO_KEYS)},
        }

    return rows_table(list(map(shown, rows)), "Sweep")


def _narrow_tables(rows: Sequence[Mapping[str, object]], keys: Sequence[str], title: str) -> Iterator[Table]:
    """While the rows are too wide, a first column that repeats itself moves into the titles of several tables."""
    table = Table(
        title=title,
        columns=tuple(map(_heading, keys)),
        rows=[tuple(_cell(key, row.get(key)) for key in keys) for row in rows],
        text_columns=tuple(i for i, key in enumerate(keys) if any(isinstance(row.get(key), str) for row in rows)),
    )
    width = sum(max(map(len, column)) + 2 for column in zip(table.columns, *table.rows, strict=True)) - 2
    groups: dict[str, list[Mapping[str, object]]] = {}
    for row, cells in zip(rows, table.rows, strict=True):
        groups.setdefault("".join(cells[:1]), []).append(row)
    if width <= _TEXT_WIDTHS[0] or len(keys) < 3 or 2 * len(groups) > len(rows):
        yield table
        return
    for cell, group in groups.items():
        yield from _narrow_tables(group, keys[1:], f"{title}, {table.columns[0].lower()} {cell}")


def _spaced(blocks: Iterable[RenderableType]) -> RenderableType:
    return Group(*[part for block in blocks for part in (Text(), block)][1:])


def _blocks(description: Description, notes: bool) -> Iterator[RenderableType]:
    if description.measured:
        first, *others = description.measured
        # One line whatever the width, so that `head -1` and a log's first line hold the whole result.
        yield Group(_whole([first], f"bold {_OUTCOME_COLORS[description.outcome]}"), *map(_text, others))
    yield Group(_text(description.title, "bold"), *map(_text, description.headline))
    if description.code:
        yield _whole(description.code.split("\n"), "bold cyan")
    if description.remedies:
        yield _bullets("What would fit", description.remedies, "bold")
    if description.failures:
        yield _bullets("Failures", description.failures, "bold red")
    if description.facts:
        yield _facts(description.facts)
    yield from map(_table, description.tables)
    if description.levers:
        yield _bullets("What else would raise throughput", description.levers, "bold")
    if description.next_steps:
        yield Group(*map(_text, description.next_steps))
    if description.assumptions:
        yield _bullets("Assumed", description.assumptions, "bold")
    if notes and description.notes:
        yield _bullets("Warnings", description.notes, "bold yellow")


def _whole(lines: Iterable[str], style: str) -> RenderableType:
    return Segments(
        [part for line in lines for part in (_Uncropped(printable(line), Style.parse(style)), Segment.line())]
    )


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def _facts(facts: Sequence[Fact], *, gap: int = 2) -> RenderableType:
    grid = rich_table.Table.grid(padding=(0, gap))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for fact in facts:
        grid.add_row(*map(_text, fact))
    return grid


def _bullets(title: str, items: Sequence[str], style: str) -> RenderableType:
    return Group(_text(title, style), _facts([("-", item) for item in items], gap=1))


def _table(table: Table) -> RenderableType:
    grid = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for i, heading in enumerate(table.columns):
        is_text = i in table.text_columns
        width = max((len(row[i]) for row in table.rows), default=0)
        grid.add_column(
            _text(heading),
            justify="left" if is_text else "right",
            overflow="fold",
            no_wrap=width <= _UNBROKEN_WIDTH,
        )
    if table.bars:
        grid.add_column(width=_BAR_CELLS)
    for i, row in enumerate(table.rows):
        bar = [_text("#" * round(table.bars[i] * _BAR_CELLS), "cyan")] if table.bars else []
        grid.add_row(*map(_text, row), *bar, style="bold" if i == table.highlight else None)
    return Group(_text(table.title, "bold"), grid, *([_text(table.caption, "dim")] if table.caption else []))


def _heading(key: str) -> str:
    return key.removesuffix("_s").removesuffix("_bytes").replace("_", " ").capitalize()


def _cell(key: str, value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return str(value)
    if key.endswith("_s"):
        return format_seconds(value)
    if key.endswith("_bytes"):
        return format_bytes(value)
    if isinstance(value, int):
        return str(value)
    return f"{value:.3f}" if key in _RATIO_KEYS else f"{value:g}"

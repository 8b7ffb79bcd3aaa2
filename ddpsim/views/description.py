"""What there is to say about a value, once, for both the terminal and HTML to render."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ddpsim.data.timeline import Interval
from ddpsim.units import format_seconds

Row = tuple[str, ...]
Fact = tuple[str, str]
_Item = TypeVar("_Item")
_HEAD_ROWS, _TAIL_ROWS = 6, 4


@dataclass(frozen=True, kw_only=True)
class Table:
    title: str
    columns: Row
    rows: Sequence[Row]
    text_columns: tuple[int, ...] = (0,)
    """These are aligned to the left. All others hold numbers."""
    highlight: int | None = None
    caption: str = ""
    bars: Sequence[float] = ()
    """For each row, the length of a bar to draw beside it, from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """Every string is plain text, never markup."""

    measured: Sequence[str] = ()
    """What a validation found. It stands above everything else, the title included."""
    outcome: str = ""
    """The validation's, which colours `measured`."""
    title: str
    headline: Sequence[str] = ()
    code: str = ""
    """Each line is shown whole, as it gets pasted."""
    remedies: Sequence[str] = ()
    failures: Sequence[str] = ()
    facts: Sequence[Fact] = ()
    tables: Sequence[Table] = ()
    levers: Sequence[str] = ()
    """What else would help, in a line each."""
    next_steps: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    notes: Sequence[str] = ()
    more: "Description | None" = None
    """The tables, assumptions and notes that a short answer leaves out. A notebook folds them away."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shares_table(title: str, columns: Row, parts: Mapping[str, float], formatted: Callable[[float], str]) -> Table:
    """The parts of a whole, each with its share and a bar, and then their sum."""
    whole = sum(parts.values())
    shares = [part / whole if whole else 0.0 for part in parts.values()]
    rows = [(name, formatted(parts[name]), f"{share:.1%}") for name, share in zip(parts, shares, strict=True)]
    rows.append(("In all", formatted(whole), ""))
    return Table(title=title, columns=(*columns, "Share"), rows=rows, bars=[*shares, 0.0], highlight=len(parts))


def elided(items: Sequence[_Item], row_of: Callable[[int, _Item], Row]) -> list[Row]:
    """A row for each item and its position; of many items, for the first and last few only."""
    hidden = len(items) - _HEAD_ROWS - _TAIL_ROWS
    if hidden <= 2:
        return [row_of(i, item) for i, item in enumerate(items)]
    head = [row_of(i, items[i]) for i in range(_HEAD_ROWS)]
    tail = [row_of(i, items[i]) for i in range(len(items) - _TAIL_ROWS, len(items))]
    return [*head, ("...", *[""] * (len(head[0]) - 2), f"{hidden:,} more"), *tail]


def format_change(value: float, base: float) -> str:
    if not base:
        return ""
    change = round(value / base - 1, 3)
    return f"{change:+.1%}" if change else "0.0%"


def format_range(range_s: Interval | None, *, short: bool = False) -> str:
    """Empty where there is no range, or it is too narrow to print. For a table, `short` gives a unit only once."""
    low, high = map(format_seconds, range_s or (0, 0))
    if short and low != high:
        return f"{low.removesuffix(' ' + high.split()[-1])} to {high}"
    return "" if low == high else f"{low} to {high}"


def format_rate(size_bytes: float, seconds: float) -> str:
    return f"{size_bytes / seconds / 1e9:.3g} GB/s" if seconds else "no cost"

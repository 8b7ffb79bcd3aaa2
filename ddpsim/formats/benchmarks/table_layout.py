"""Finds the tables in a text: CSV in any dialect, Markdown, and columns aligned with spaces.

A header is a line with a size and a time or a bandwidth, and the first row below it shows which separator is meant.
A later header starts a new table with its own columns and units. Other lines are titles, comments and totals.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ddpsim.errors import InputError
from ddpsim.formats.benchmarks.columns import (
    Column,
    Header,
    collective_in,
    header_of,
    number_and_unit,
    plain,
    rate_scales,
    readings,
)
from ddpsim.formats.benchmarks.sweeps import check_row_count
from ddpsim.units import format_bytes

ALIGNED = " "
_DELIMITERS = ("\t", ";", "|", ",")
"""Least likely inside a title first."""
_MAX_LINE = 10_000
_MAX_CELL = 100
_MAX_TITLES = 12
_MAX_LINES_IN_CELL = 20
_MAX_PREAMBLE = 2**20
"""Characters before the first row: a launcher's messages from many nodes."""
_MAX_HEADER_TEXT = 2**19
"""Characters in all lines that are tried as a header, which is slow."""

_SIZE_HINT = re.compile(r"size|byte|payload|message|(?<![a-z])[kmg]?i?b(?![a-z])|[a-z][kmg]i?b\b", re.IGNORECASE)
_PREFIX = re.compile(r"^(?:\s*(?:\[[\w,]+\](?:<std\w+>)?:|[\w.-]+:(?= )|>(?= )))+|\x1b\[[0-9;]*m")
"""What mpirun, torchrun, srun, pdsh and mail put before each line, and colours."""
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t|]) *"[^"]*$')
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's #DIV/0!
_TOTAL = re.compile(r"(grand |sub)?totals?:?|average:?")
_ALIGNED_TITLE = re.compile(
    r"(?:(?:avg|min|max|mean|median|average|message|msg|world|tail|p\d+|alg|bus)\s+(?=latency|time|size|tail|bw))*"
    r"[^\s(\[]+(?:\s?[(\[][^)\]]{0,40}[)\]]\S*)?",
    re.IGNORECASE,
)
_ALIGNED_CELL = re.compile(
    r"\S*\d\s(?:[kmg]i?b|b|bytes|[muµμn\ufffd]?s(?:ec)?|[kmg]b(?:ps|/s))(?!\S)|\S+", re.IGNORECASE
)

_OSU = re.compile(r"\bOSU\s+(.{0,60}?)\s*Test\b", re.IGNORECASE)
_DS_BENCH = re.compile(r"Performance\s+of\s+(\w+)\s+on\s+(\d{1,7})\s+devices", re.IGNORECASE)
_STATED_RANKS = re.compile(r"\bof\s+\w+\s+over\s+(\d{1,7})\s+ranks|\bprocesses\s*=\s*(\d{1,7})\b", re.IGNORECASE)


class Origin(NamedTuple):
    """What the lines above a table say of it."""

    collective: str | None = None
    world_size: int | None = None
    gathers_pieces: bool = False
    """The size of an all-gather is each rank's piece, and not the whole tensor."""
    notes: tuple[str, ...] = ()


class TableRow(NamedTuple):
    line: int
    cells: list[str]

    def text(self, column: Column) -> str:
        return self.cells[column.position][:_MAX_CELL].strip() if column.position < len(self.cells) else ""

    def cell(self, column: Column) -> str:
        return plain(self.text(column))

    def number(self, column: Column) -> str:
        return number_and_unit(self.cell(column))[0]


@dataclass(kw_only=True)
class Table:
    line: int
    """Of the header."""
    header: Header
    delimiter: str
    above: str
    """The last lines between the table before and this one's header."""
    rows: list[TableRow] = field(default_factory=list)

    def row_of(self, number: int, line: str) -> TableRow | None:
        """The line as a row of this table, if it has a number where a size or a time belongs."""
        row = TableRow(number, _split(line, self.delimiter, number))
        columns = [self.header.size, *(self.header.times or self.header.rates)]
        numbers = [bool(readings(row.number(column))) for column in columns]
        # Any sentence with a number in it splits at spaces.
        is_row = numbers[0] and (any(numbers[1:]) or self.fits(row)) if self.delimiter == ALIGNED else any(numbers)
        if not is_row or _COMMENT.match(row.cells[0]) or any(_TOTAL.fullmatch(plain(c[:20])) for c in row.cells):
            return None
        return row

    def fits(self, row: TableRow) -> bool:
        return len(row.cells) == len(self.header.titles)

    def take_units_from(self, line: str) -> None:
        """Units may stand on a line of their own below the titles."""
        units = _split(line, self.delimiter, self.line + 1) + [""] * len(self.header.titles)
        joined = header_of([f"{title} {unit}" for title, unit in zip(self.header.titles, units, strict=False)])
        if joined and _unit_count(joined) > _unit_count(self.header):
            self.header = joined


def _is_sentence(header: Header) -> bool:
    return not header.size.unit and any(len(title.split()) > 2 for title in header.titles) and len(header.titles) < 3


def _unit_count(header: Header) -> int:
    return sum(column.unit is not None for column in (header.size, *header.times)) + sum(
        bool(rate_scales(column.title)) for column in header.rates
    )


def find_tables(text: str) -> list[Table]:
    """The tables that have rows. If none has, one whose header stands alone."""
    tables: list[Table] = []
    candidates: list[Table] = []  # readings of the last header, until a row decides between them
    titles: list[str] = []
    row_count = header_text = 0
    last_header_line = text.count("\n", 0, _MAX_PREAMBLE) + 1
    for number, line in _lines(text):
        offers = [(table, row) for table in candidates if (row := table.row_of(number, line))]
        if tables:  # a remark that mentions size and time must not end a table
            offers = [(table, row) for table, row in offers if table.fits(row) or table.delimiter != ALIGNED]
            offers = [(table, row) for table, row in offers if readings(row.number(table.header.size))]
            if row := tables[-1].row_of(number, line):
                offers = [*(offer for offer in offers if not _is_sentence(offer[0].header)), (tables[-1], row)]
        if offers:
            table, row = max(offers, key=lambda offer: offer[0].fits(offer[1]))
            if not table.rows:
                tables.append(table)
            table.rows.append(row)
            check_row_count(row_count := row_count + 1)
            candidates, titles = [], []
            continue
        if not tables and number > last_header_line:
            break
        if _SIZE_HINT.search(line):
            if (header_text := header_text + len(line) + 50) > _MAX_HEADER_TEXT:
                raise InputError(
                    f"has more than the limit of {format_bytes(_MAX_HEADER_TEXT)} of lines that mention a size and are "
                    "no rows of a table; keep only the benchmark's table"
                )
            candidates = _headers_in(number, line, "\n".join(titles)) or candidates
        if not any(character.isdigit() for character in line):
            for table in candidates:
                if table.line == number - 1:
                    table.take_units_from(line)
        titles = [*titles[-_MAX_TITLES:], line[:300]]
    return tables or [table for table in candidates if table.delimiter != ALIGNED or " OSU " in table.above][:1]


def origin_in(above: str) -> Origin | None:
    """What these lines above a table say of it, if anything."""
    if titles := _DS_BENCH.findall(above):
        name, world_size = titles[-1]
        return Origin(collective_in(name) or name, int(world_size), gathers_pieces=True)
    if titles := _OSU.findall(above):
        name, collective = titles[-1], collective_in(titles[-1])
        # The non-blocking tests add compute to their times, and only MPI's reduce-scatter says what its size is.
        is_mpi = "mpi" in name.lower()
        if not collective or re.search("non-blocking|persistent|neighbor", name, re.IGNORECASE):
            return Origin(f"OSU's {name} Test")
        if collective == "reduce_scatter" and not is_mpi:
            return Origin(f"OSU's {name} Test")
        note = "OSU timed MPI's collective, and DDP uses NCCL's or Gloo's, whose times can differ severalfold."
        return Origin(collective, gathers_pieces=True, notes=(note,) * is_mpi)
    ranks = [int(count) for counts in _STATED_RANKS.findall(above) for count in counts if count]
    collective = collective_in(above.rpartition("\n")[2]) or collective_in(above)
    return Origin(collective, ranks[-1] if ranks else None) if collective or ranks else None


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that hold anything, with a quoted cell that spans several lines joined into one."""
    lines = text.split("\n")
    position = 0
    while position < len(lines):
        line, position = lines[position][:_MAX_LINE], position + 1
        if line.count('"') % 2 and _OPEN_QUOTE.search(line):
            following = lines[position : position + _MAX_LINES_IN_CELL]
            length = next((count for count, rest in enumerate(following, start=1) if rest.count('"') % 2), 0)
            line, position = " ".join([line, *following[:length]])[:_MAX_LINE], position + length
        if line.strip() and " NCCL INFO " not in line:
            yield position, _PREFIX.sub("", line).strip(" ")


def _headers_in(number: int, line: str, above: str) -> list[Table]:
    splits = [(delimiter, _split(line, delimiter, number)) for delimiter in _DELIMITERS if delimiter in line]
    aligned = re.sub(r"(?:^|(?<=\s))#+(?=\s)", "", line).strip()
    splits += [(ALIGNED, re.split(r"\s{2,}", aligned)), (ALIGNED, _ALIGNED_TITLE.findall(aligned))]
    return [
        Table(line=number, header=header, delimiter=delimiter, above=above)
        for delimiter, titles in splits
        if (header := header_of(titles[:200]))
    ]


def _split(line: str, delimiter: str, number: int) -> list[str]:
    if delimiter == ALIGNED:
        return _ALIGNED_CELL.findall(line) or [""]
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), None) or [""]
    except csv.Error as error:
        raise InputError(f"line {number} is not CSV ({error}); save the table again") from None

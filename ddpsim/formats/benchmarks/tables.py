"""Reads sweeps from tables of sizes and times or bandwidths: a spreadsheet's, ds_bench's, OSU's and their like.

Rows belong to one curve only if they agree in every column that could say what was measured. Columns that are
understood choose among the rows (the collective, the backend, sums of floats, in place) or divide them (the world
size). Any other column that tells rows of one size apart is refused by name, since a median over it means nothing.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from ddpsim.data.checks import MAX_RANKS, check_count
from ddpsim.data.cluster import Backend
from ddpsim.data.overheads import COLLECTIVE_KINDS
from ddpsim.errors import InputError
from ddpsim.formats.benchmarks.columns import (
    CELL_SIZE_UNITS,
    ELEMENT_WORDS,
    SIZE_UNITS,
    TIME_UNITS,
    Column,
    collective_in,
    decimal_mark,
    in_bytes,
    number_and_unit,
    plain,
    rate_scales,
    readings,
    rounding_of,
    words_of,
)
from ddpsim.formats.benchmarks.sweeps import (
    ASK_FOR_WORLD_SIZE,
    Measurement,
    Range,
    Sweep,
    bus_factor,
    no_all_reduce,
    world_sizes_by_bandwidth,
)
from ddpsim.formats.benchmarks.table_layout import ALIGNED, Origin, Table, TableRow, find_tables, origin_in

_MISSING = {"", "-", "--", "–", "—", "\ufffd", "n/a", "na", "#n/a", "null", "none"}
_REDUCTIONS = ("sum", "avg", "")
_PREFERRED = {
    "dtype": ("float32", "float", "fp32", "torch.float32", "f32"),
    "redop": ("sum", "avg"),
    "in_place": ("true", "1", "yes"),
}
"""Where such a column varies, the rows most like DDP's are kept."""
_COARSE_SHARE = 0.1
"""A bandwidth that rounding may have changed by more than this gives no time."""


def read_tables(
    text: str, measured_world_size: int | None, backend: Backend | None, file_name: str = ""
) -> list[Sweep] | None:
    """A sweep for each table, collective and world size. None if no line is the header of a table."""
    tables = find_tables(text)
    if not tables:
        return None
    sweeps, left_out = [], []
    origin = Origin()
    for table in tables:
        origin = origin_in(table.above) or origin  # a header that is merely repeated has no title of its own
        reader = _TableReader(table, origin, measured_world_size, backend)
        sweeps += reader.sweeps(collective_in(file_name))
        left_out += reader.other_collectives
    if not sweeps and left_out:
        raise no_all_reduce(left_out)
    if not sweeps:
        raise InputError(f"has no times below its header on line {tables[0].line}; add one row for each size")
    return sweeps


class _TableReader:
    def __init__(self, table: Table, origin: Origin, measured_world_size: int | None, backend: Backend | None) -> None:
        self._table, self._header, self._origin = table, table.header, origin
        self._measured_world_size, self._backend = measured_world_size, backend
        self._settings = dict(table.header.settings)
        self._unknown = list(table.header.unknown)
        self._notes = list(origin.notes)
        self._mark: str | None = None
        self._rates = {kind: self._measured_rate(kind) for kind in ("algbw", "busbw", None)}
        self.other_collectives: list[str] = []

    def sweeps(self, in_file_name: str | None) -> list[Sweep]:
        rows = self._of_backend(self._whole_rows())
        time_columns: Mapping[str | None, Column | None] = self._header.time_of_each_collective() or {None: None}
        sweeps = []
        for named, time in time_columns.items():
            by_collective = defaultdict(list)
            for row in rows:
                by_collective[named or self._collective(row)].append(row)
            for stated, own in by_collective.items():
                collective = stated or self._unnamed_collective(own, time, in_file_name)
                if collective not in COLLECTIVE_KINDS:
                    self.other_collectives.append(collective)
                else:
                    sweeps += self._sweeps_of(collective, self._most_like_ddp(own), time, is_wide=len(time_columns) > 1)
        return sweeps

    def _whole_rows(self) -> list[TableRow]:
        """Finds the column that names the collective, and fills in merged cells, which are saved only once."""
        rows, width = self._table.rows, len(self._header.titles)
        for column in [*self._unknown, *filter(None, [self._settings.get("dtype")])]:
            names = {row.cell(column) for row in rows}
            if (len(names) <= 100 and "all_reduce" in map(collective_in, names)) or all(map(collective_in, names)):
                self._settings = {name: other for name, other in self._settings.items() if other != column}
                self._unknown = [other for other in self._unknown if other != column]
                self._settings |= {"redop": self._settings["op"]} if "op" in self._settings else {}
                self._settings["op"] = column
                break
        above = {column.position: "" for column in self._settings.values()}
        whole = []
        for line, cells in rows:
            if any(cell.strip() for cell in cells[width:]):
                way_out = (
                    "separate the cells with commas, since spaces do not tell them apart"
                    if self._table.delimiter == ALIGNED
                    else "if numbers hold commas, quote them or separate the cells with semicolons"
                )
                raise InputError(f"line {line} has {len(cells)} cells and the header has {width}; {way_out}")
            if "Fail" in cells and "Validation" in self._header.titles:
                raise InputError(f"line {line} reports wrong results; mend the cause and run the benchmark again")
            filled = cells + [""] * (width - len(cells))
            for position in above:
                filled[position] = above[position] = filled[position].strip() or above[position]
            whole.append(TableRow(line, filled))
        return whole

    def _collective(self, row: TableRow) -> str | None:
        """The column may name the collective or, as in nccl-tests, the reduction."""
        name = row.cell(self._settings["op"]) if "op" in self._settings else ""
        return self._origin.collective if name in _REDUCTIONS else collective_in(name) or name

    def _unnamed_collective(self, rows: list[TableRow], time: Column | None, in_file_name: str | None) -> str:
        """An all-reduce's busbw is never below its algbw, and no other collective's is ever above it."""
        algbw, busbw = self._rates["algbw"], self._rates["busbw"]
        needed = [self._header.size, *filter(None, [time])]
        rows = [row for row in rows if _MISSING.isdisjoint(map(row.cell, needed))]
        self._mark = decimal_mark(row.number(column) for row in rows for column in self._header.rates)
        algbws = [self._rate(row, algbw) for row in rows]
        if busbw and time and not algbw:  # size over time, give or take a gigabyte's two meanings
            times_s = [value * TIME_UNITS[unit] for value, unit in self._quantities(rows, time, TIME_UNITS)]
            pairs = zip(self._sizes_bytes(rows, []), times_s, strict=True)
            algbws = [(0.9 * size / seconds, 1.1 * size / seconds) if seconds else None for size, seconds in pairs]
        ranges = [(alg, bus) for alg, row in zip(algbws, rows, strict=True) if alg and (bus := self._rate(row, busbw))]
        below = sum(0.4 * alg[0] < bus[0] and bus[1] < alg[0] for alg, bus in ranges)
        above = sum(bus[0] > alg[1] for alg, bus in ranges)
        if 4 * above > len(ranges):
            return "all_reduce"
        if 4 * below > len(ranges) and in_file_name in (None, "all_reduce"):
            raise InputError(
                "measures all_gather, reduce_scatter or alltoall, since an all_reduce's busbw is never below its "
                "algbw; put the collective in the file's name or in a column called op, and give an all_reduce too"
            )
        return in_file_name or "all_reduce"

    def _of_backend(self, rows: list[TableRow]) -> list[TableRow]:
        if not (column := self._settings.get("backend")):
            return rows
        names = list(dict.fromkeys(row.cell(column) for row in rows))
        if len(names) > 1:
            if self._backend not in names:
                known = " or ".join(name for name in ("nccl", "gloo") if name in names and not self._backend)
                way_out = f"choose with --backend {known} (backend= in Python)" if known else "keep the rows of one"
                raise InputError(f"the column {column.title!r} holds {_listed(names)}; {way_out}")
            return [row for row in rows if row.cell(column) == self._backend]
        if names and names[0] in ("nccl", "gloo"):
            self._backend = self._backend or cast(Backend, names[0])
        return rows

    def _most_like_ddp(self, rows: list[TableRow]) -> list[TableRow]:
        for setting, preferred in _PREFERRED.items():
            column = self._settings.get(setting)
            values = {row.cell(column) for row in rows} if column else set()
            if column and len(values) > 1 and (best := next((value for value in preferred if value in values), None)):
                rows = [row for row in rows if row.cell(column) == best]
                self._notes.append(f"Only the rows whose {column.title} is {best} are used.")
        return rows

    def _sweeps_of(self, collective: str, rows: list[TableRow], time: Column | None, *, is_wide: bool) -> list[Sweep]:
        size, source = self._header.size, time or self._bandwidth_column()
        timed = [row for row in rows if _MISSING.isdisjoint((row.cell(size), row.cell(source)))]
        gaps = len(rows) - len(timed)
        notes = [f"Rows without a size or a time were left out: {gaps}."] if gaps else []
        numeric = [size, source, *self._header.rates]
        self._mark = decimal_mark(row.number(column) for row in timed for column in numeric)
        sizes_bytes = dict(zip((row.line for row in timed), self._sizes_bytes(timed, notes), strict=True))
        times = self._quantities(timed, time, TIME_UNITS) if time else []
        seconds = {row.line: value * TIME_UNITS[unit] for row, (value, unit) in zip(timed, times, strict=False)}

        notes += self._doubts_about(timed, time) if time and timed else []
        placed = defaultdict(list)
        for row in timed:
            placed[
                self._count(row, "world_size"), self._count(row, "nodes"), self._count(row, "ranks_per_node")
            ].append(row)
        sweeps = []
        for (world_size, nodes, ranks_per_node), own in placed.items():
            self._check_one_curve(own, lambda row: sizes_bytes[row.line], notes)
            ranks = world_size or (nodes or 0) * (ranks_per_node or 0) or self._world_size(collective, own, notes)
            pieces = ranks if collective == "all_gather" and self._origin.gathers_pieces else 1
            measurements = []
            for row in own:
                where, size_bytes = f"line {row.line}", sizes_bytes[row.line] * pieces
                stated = None if is_wide else self._stated_bytes_per_s(row, collective, ranks)
                if time:
                    doubt = self._doubt(row, time) or self._doubt(row, size)
                    measurements.append(Measurement(where, size_bytes, seconds[row.line], stated, doubt))
                elif stated and size_bytes and stated[1] - stated[0] < _COARSE_SHARE * sum(stated):
                    doubt = self._doubt(row, source)
                    measurements.append(Measurement(where, size_bytes, 2 * size_bytes / sum(stated), None, doubt))
            if not measurements:
                raise InputError(f"has only bandwidths, and those in {source.title!r} give no times; add a time column")
            if coarse := len(own) - len(measurements):
                notes.append(
                    f"Rows whose bandwidth is no number, or has too few digits to give a time, were left out: {coarse}."
                )
            sweeps.append(
                Sweep(
                    collective=collective,
                    world_size=ranks,
                    ranks_per_node=ranks_per_node or (nodes and -(-ranks // nodes)),
                    measurements=measurements,
                    backend=self._backend,
                    notes=(*self._notes, *notes),
                )
            )
        return sweeps

    def _check_one_curve(self, rows: list[TableRow], size_of: Callable[[TableRow], int], notes: list[str]) -> None:
        header, sizes = self._header, [size_of(row) for row in rows]
        # Their titles make these harmless, unless their cells say otherwise: "run" may hold names, "dev" devices.
        named = [column for column in header.repeats if any(row.cell(column).isalpha() for row in rows)]
        results = [*header.times, *header.rates, *header.statistics]
        swept = [column for column in results if _is_swept([row.cell(column) for row in rows], sizes)]
        for column in [*self._unknown, *self._settings.values(), *named, *swept]:
            values = [_spelling(row.cell(column)) for row in rows]
            distinct = list(dict.fromkeys(row.text(column) for row in rows))
            is_placement = column in map(self._settings.get, ("world_size", "nodes", "ranks_per_node"))
            if len(set(values)) < 2 or is_placement or _is_measured(rows, column):
                continue
            at_size: dict[int, str] = {}
            for row, value in zip(rows, values, strict=True):
                if size_of(row) and at_size.setdefault(size_of(row), value) != value:
                    raise InputError(
                        f"rows of one size differ in the column {column.title!r} ({_listed(distinct)}), and a time "
                        "between theirs would describe no cluster; keep only the rows with one of these values. If "
                        "it counts the ranks, call it world_size; if it numbers repeats of one run, call it trial"
                    )
            if len(set(values) - {""}) > 1 and 2 * len(set(values)) <= len(at_size):
                notes.append(
                    f"The column {column.title!r} varies ({_listed(distinct)}), and all rows are read as one curve. "
                    "If they come from different runs, keep the rows of one."
                )

    def _count(self, row: TableRow, setting: str) -> int | None:
        column = self._settings.get(setting)
        if column is None or not (cell := row.cell(column)):
            return None
        whole = [int(value) for value in readings(row.number(column)).values() if value.is_integer()]
        check_count(f"line {row.line}: {column.title}", whole[0] if whole else cell, low=1, high=MAX_RANKS)
        return whole[0]

    def _world_size(self, collective: str, rows: list[TableRow], notes: list[str]) -> int:
        """From the title, else from the user, else from busbw over algbw."""
        if self._origin.world_size is not None:
            check_count("the world size above the table", self._origin.world_size, low=1, high=MAX_RANKS)
            return self._origin.world_size
        pairs = [(self._rate(row, self._rates["algbw"]), self._rate(row, self._rates["busbw"])) for row in rows]
        known = [(algbw, busbw) for algbw, busbw in pairs if algbw and busbw]
        possible = world_sizes_by_bandwidth(collective, known) if known else range(0)
        if self._measured_world_size and possible and self._measured_world_size not in possible:
            notes.append(
                f"The table's busbw over its algbw suggests {possible[0]}{' or more' * (len(possible) > 1)} ranks, "
                f"not the {self._measured_world_size} that were given."
            )
        if not self._measured_world_size and len(possible) != 1:
            raise InputError(f"does not say its world size; add a world_size column, or {ASK_FOR_WORLD_SIZE}")
        return self._measured_world_size or possible[0]

    def _measured_rate(self, kind: str | None) -> Column | None:
        """Beside times, a bandwidth that hardly changes with the size is a link's rating, and checks nothing."""
        column, rows = self._header.rate(kind), self._table.rows
        if column is None or not self._header.times:
            return column
        is_of_the_row = kind or {"bw", "bandwidth"}.intersection(words_of(column.title))
        sizes, values = ({row.cell(each) for row in rows} for each in (self._header.size, column))
        return column if is_of_the_row and 2 * len(values) > len(sizes) else None

    def _bandwidth_column(self) -> Column:
        """The one that gives the times of a table that has none."""
        column = self._rates["algbw"] or self._rates["busbw"]
        if column is None:
            raise InputError(
                f"has only bandwidths, and {self._header.rates[0].title!r} does not say which kind; add a time column, "
                "or call it algbw if it is size over time, or busbw if it counts each rank's traffic as nccl-tests does"
            )
        if self._table.rows and len(self._scales(self._table.rows[-1], column)) != 1:
            raise InputError(
                f"has only bandwidths, and the unit of {column.title!r} is missing or may be bits or bytes; "
                "write it as in algbw (GB/s) or algbw (Gbit/s)"
            )
        return column

    def _stated_bytes_per_s(self, row: TableRow, collective: str, world_size: int) -> Range | None:
        """Size over time by the row's own bandwidths. For a time, the column with more digits is the more exact."""
        ranges = [algbw] if (algbw := self._rate(row, self._rates["algbw"])) else []
        if world_size > 1 and (busbw := self._rate(row, self._rates["busbw"])):
            factor = bus_factor(collective, world_size)
            ranges.append((busbw[0] / factor, busbw[1] / factor))
        if len(ranges) == 2 and (both := (max(r[0] for r in ranges), min(r[1] for r in ranges)))[0] <= both[1]:
            return both
        if not ranges and len(self._header.rates) == 1 and (rate := self._rate(row, self._rates[None])):
            return rate[0] / 2, rate[1] * 2  # it may be either kind
        return next(iter(ranges), None)

    def _scales(self, row: TableRow, column: Column) -> tuple[float, ...]:
        return rate_scales(row.text(column)) or rate_scales(column.title)

    def _rate(self, row: TableRow, column: Column | None) -> Range | None:
        if column is None or not (values := readings(number := row.number(column))):
            return None
        mark = next(iter(values)) if len(values) == 1 else self._mark or ("," if "," in number else ".")
        scales, rounding = self._scales(row, column), rounding_of(number, mark)
        if not scales or not 0 <= values[mark] < 1e30 or not rounding:
            return None
        return (values[mark] - rounding) * scales[0], (values[mark] + rounding) * scales[-1]

    def _sizes_bytes(self, rows: list[TableRow], notes: list[str]) -> list[int]:
        titles = [plain(title) for title in self._header.titles]
        if "description" in titles:  # ds_bench rounds its sizes, and describes them exactly as elements x bytes
            described = Column(titles.index("description"), "description")
            shapes = [re.fullmatch(r"(\d{1,15})x(\d{1,2})", row.cell(described)) for row in rows]
            if all(shapes):
                return [int(shape[1]) * int(shape[2]) for shape in shapes if shape]
        is_osu = self._origin.gathers_pieces or titles[:2] == ["size", "avg latency(us)"]
        if self._header.size.unit is None and is_osu:  # it counts bytes, and does not say so
            return in_bytes(self._quantities(rows, self._header.size._replace(unit="b"), CELL_SIZE_UNITS), notes)
        return in_bytes(self._quantities(rows, self._header.size, CELL_SIZE_UNITS), notes)

    def _quantities(self, rows: list[TableRow], column: Column, units: Mapping[str, float]) -> list[tuple[float, str]]:
        """A column's values, each with its unit."""
        cells = [number_and_unit(row.cell(column)) for row in rows]
        mark = decimal_mark(number for number, _ in cells) or self._mark
        quantities = []
        for row, (number, own_unit) in zip(rows, cells, strict=True):
            values, unit = readings(number), own_unit or column.unit
            where = f"line {row.line}: {column.title} is {row.cell(column)!r}"
            if not values or (own_unit and own_unit not in units) or not 0 <= max(values.values()) < 1e30:
                raise InputError(f"{where}; give a number, zero or more")
            if units is not TIME_UNITS and not column.unit and ELEMENT_WORDS.intersection(words_of(column.title)):
                raise InputError(f"the column {column.title!r} counts elements; multiply it by their size, into bytes")
            if unit is None:
                example = "time_ms or time (us)" if units is TIME_UNITS else "bytes or size (MiB)"
                raise InputError(f"the column {column.title!r} has no unit; put it in the header, as in {example}")
            groups_bytes = SIZE_UNITS.get(unit) == 1 and not min(values.values()).is_integer()  # bytes are whole
            if len(set(values.values())) == 1 or groups_bytes:
                value = max(values.values())
            elif mark:
                value = values[mark]
            elif "." in number or self._table.delimiter == ";":
                value = min(values.values())
            else:
                raise InputError(f"{where}, where the comma may mark decimals or thousands; write it without a comma")
            quantities.append((value, unit))
        return quantities

    def _doubts_about(self, rows: list[TableRow], time: Column) -> list[str]:
        notes = []
        if "total" in words_of(time.title):
            notes.append(f"{time.title!r} is read as the time of one collective. If it is that of several, divide it.")
        if self._table.delimiter == ";" and all("." in row.number(time) and self._doubt(row, time) for row in rows):
            notes.append(
                f"The dots in {time.title!r} are read as decimal points, but {rows[0].number(time)} is ambiguous. "
                "If they group thousands, write the numbers without them."
            )
        return notes

    def _doubt(self, row: TableRow, column: Column) -> str:
        number = row.number(column)
        if self._mark or len(set(readings(number).values())) < 2:
            return ""
        return f"{number} is ambiguous, as its mark may group thousands; write the numbers without grouping"


def _spelling(value: str) -> str:
    """AllReduce and all-reduce are one value."""
    return re.sub(r"(?<=[a-z])[ _-](?=[a-z])|[*`\0]", "", value)


def _is_swept(values: Sequence[str], sizes_bytes: Sequence[int]) -> bool:
    """Whether each of several values stands beside each of several sizes, as those of a setting do."""
    counts = len(set(values)), len(set(sizes_bytes))
    return counts[0] > 1 and counts[1] > 2 and len(set(zip(values, sizes_bytes, strict=True))) == math.prod(counts)


def _is_measured(rows: Sequence[TableRow], column: Column) -> bool:
    """A setting takes few values, again at each size. A measurement is a fraction that hardly ever repeats."""
    numbers = [readings(row.number(column).rstrip("%")) for row in rows if row.cell(column) not in _MISSING]
    values = {min(each.values()) for each in numbers if each}
    return all(numbers) and 2 * len(values) > len(rows) and not all(value.is_integer() for value in values)


def _listed(values: Sequence[str]) -> str:
    return ", ".join(repr(value[:40]) for value in values[:4]) + ", ..." * (len(values) > 4)

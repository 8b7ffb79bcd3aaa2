"""Figures over the time of a step: steps one above the other, and memory.

Each step has a heading and then a row for the host (where it has a clock of its own), for compute and for the network.
Below them, a thin line shows the range in which the real step is expected to end.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np
from plotly.colors import hex_to_rgb
from plotly.graph_objects import Figure

from ddpsim.data.advice import Advice
from ddpsim.data.checks import check_type
from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.plan import Plan
from ddpsim.data.settings import BASELINE
from ddpsim.data.timeline import Span, Timeline
from ddpsim.errors import InputError
from ddpsim.strategies.simulation import timeline_of
from ddpsim.units import format_bytes, format_seconds
from ddpsim.views import style
from ddpsim.views.description import counted, format_range
from ddpsim.views.style import MS, Spec, literal
from ddpsim.views.tracks import BucketOnTrack, collectives_of, memory_over_time

_KINDS = {
    "accumulation": ("earlier microbatches", style.PALE_BLUE),
    "forward": ("forward", style.SKY),
    "backward": ("backward", style.BLUE),
    "copy": ("DDP's copies and launches", style.INK),
    "clip": ("clipping", style.GREY),
    "optimizer": ("optimizer", style.PALE_GREY),
    "all_reduce": ("all-reduce", style.ORANGE),
    "reduce_scatter": ("reduce-scatter", style.INDIGO),
    "all_gather": ("all-gather", style.GREEN),
    "exchange": ("other collectives", style.PURPLE),
    "exposed": ("exposed communication", style.VERMILION),
    "range": ("likely end of the step", style.GREY),
}
_COPIES = "copies and launches"
_PALER = {style.ORANGE: style.PALE_ORANGE, style.INDIGO: style.PALE_INDIGO, style.GREEN: style.PALE_GREEN}
_MEMORY_COLORS = (
    style.BLUE,
    style.PALE_GREY,
    style.ORANGE,
    style.PALE_ORANGE,
    style.SKY,
    style.GREEN,
    style.PURPLE,
    style.VERMILION,
)
_HOVER_NAMES = 8
_MAX_SPANS = 400
"""More than this cannot be told apart on a screen, and slow the browser down."""
_HEADING_ROWS, _THICKNESS = 1.3, 0.84
_ROW_PIXELS = 36


class _Bar(NamedTuple):
    kind: str
    start_s: float
    end_s: float
    hover: str
    y: float = 0.0
    thickness: float = _THICKNESS
    pale: bool = False
    on_host: bool = False


def timelines(*steps: Timeline, title: str = "Where the time goes") -> Figure:
    """The host, compute, each collective and exposed communication. Hover for parameter names.

    Example:
        ddpsim.figures.timelines(ddpsim.simulate(workload, cluster), ddpsim.simulate(workload, cluster, plan))
    """
    if not steps:
        raise InputError("there is nothing to draw; give at least one Timeline, as ddpsim.simulate returns")
    for step in steps:
        check_type("a step to draw", step, Timeline)
    names = [["host", "compute", "network"] if step.host_spans else ["compute", "network"] for step in steps]
    *tops, bottom = accumulate((len(each) + _HEADING_ROWS for each in names), initial=0.0)
    rows = [{name: top + 1 + i for i, name in enumerate(each)} for top, each in zip(tops, names, strict=True)]
    bars = [bar for step, own in zip(steps, rows, strict=True) for bar in _bars(step, own)]
    first_s = min([0.0, *(bar.start_s for bar in bars)])
    last_s = max([*(step.step_s for step in steps), *(bar.end_s for bar in bars)])
    tell_origin = any(step.measured for step in steps)
    traces = [_trace(kind, [bar for bar in bars if bar.kind == kind and not bar.on_host]) for kind in _KINDS]
    for kind in dict.fromkeys(bar.kind for bar in bars if bar.on_host):
        on_host = _trace(kind, [bar for bar in bars if bar.kind == kind and bar.on_host])
        traces.append(on_host | {"name": f"host: {on_host['name']}", "showlegend": False})
    if any(step.strategy != BASELINE for step in steps):
        traces[list(_KINDS).index("copy")]["name"] = _COPIES
    return style.styled(
        literal(title),
        traces,
        barmode="overlay",
        height=round(150 + bottom * _ROW_PIXELS),
        xaxis=style.axis("Time since the start of the step (ms)", range=[first_s * MS, last_s * MS * 1.01 or 1]),
        yaxis={
            "range": [bottom - 0.4, -0.4],
            "tickvals": [y for own in rows for y in own.values()],
            "ticktext": [f"{name} " for own in rows for name in own],
            "showgrid": False,
            "zeroline": False,
            "fixedrange": True,
        },
        annotations=[_heading(step, top, tell_origin) for step, top in zip(steps, tops, strict=True)],
        shapes=[_end_mark(step, own.values()) for step, own in zip(steps, rows, strict=True)],
    )


def memory_curve(subject: Timeline | Plan | Advice) -> Figure:
    """What one rank's tensors hold over the step, part by part. For a plan, with its GPU's limit.

    Advice is drawn by its best plan, or if nothing fits, by the one that needs the least.

    Example:
        ddpsim.figures.memory_curve(plan)
    """
    subject = subject.closest if isinstance(subject, Advice) else subject
    step = timeline_of(subject) if isinstance(subject, Plan) else subject
    check_type("the subject", step, Timeline)
    times_s, parts = memory_over_time(step)
    if not times_s:
        raise InputError("this step's memory is not known; profile or estimate the workload again")
    times_ms = [max(at_s, 0) * MS for at_s in (*times_s, max(step.step_s, times_s[-1]))]
    traces: list[Spec] = []
    below = np.zeros(len(times_ms))
    # Plotly's own stacking merges points at one time, which would lose a passing peak.
    for (name, sizes), color in zip(((n, s) for n, s in parts.items() if any(s)), cycle(_MEMORY_COLORS)):
        sizes_bytes = [*sizes, sizes[-1]]
        below = below + np.array(sizes_bytes) / style.GIB
        fill = {"fill": "tonexty" if traces else "tozeroy", "fillcolor": color, "line": {"shape": "hv", "width": 0}}
        hovers = style.hovering([f"{name}: {format_bytes(size)}" for size in sizes_bytes])
        traces.append({"x": times_ms, "y": below.tolist(), "mode": "lines", "name": name, **fill, **hovers})
    limit = MemoryLimit.of(subject.workload) if isinstance(subject, Plan) else None
    if limit and below.max() * style.GIB > limit.memory_bytes / 4:  # else the limit would flatten the picture
        traces += style.limit_lines(limit, 0, times_ms[-1])
    return style.styled(
        f"Memory of one rank under {step.strategy}, at most {format_bytes(below.max() * style.GIB)}",
        traces,
        xaxis=style.axis("Time since the start of the step (ms)", range=[0, times_ms[-1] or 1]),
        yaxis=style.axis("Held by tensors (GiB)", rangemode="tozero"),
    )


def _bars(step: Timeline, rows: dict[str, float]) -> Iterator[_Bar]:
    for bar in _legible(map(_span_bar, _host_within(step)), step.step_s):
        yield bar._replace(hover=f"on the host: {bar.hover}", y=rows["host"], thickness=_THICKNESS / 2, on_host=True)

    compute = [_timed_bar("exposed", *interval) for interval in step.exposed]
    for bar in map(_span_bar, step.spans):
        if bar.kind == "exchange":  # a thin bar, as a bucket may share the link with it
            yield bar._replace(y=rows["network"], thickness=_THICKNESS / 2)
        else:
            compute.append(bar)
    yield from (bar._replace(y=rows["compute"]) for bar in _legible(compute, step.step_s))

    collectives = collectives_of(step)
    pitch = 1 / (max((each.lane for each in collectives), default=0) + 1)
    drawn: Counter[int] = Counter()
    for each in collectives:
        y = rows["network"] - 0.5 + (each.lane + 0.5) * pitch
        pale = (drawn[each.lane] + each.lane) % 2 == 1
        yield _Bar(each.kind, each.bucket.start_s, each.bucket.end_s, _hover(each), y, pitch * _THICKNESS, pale)
        drawn[each.lane] += 1

    if step.step_range_s and (text := format_range(step.step_range_s)):
        yield _Bar("range", *step.step_range_s, f"four times in five: {text}", rows["network"] + 0.56, 0.1)


def _host_within(step: Timeline) -> Iterator[Span]:
    """What the host issues before the step starts is drawn where it issues the same for the next step."""
    for span in step.host_spans:
        shift_s = -(span.start_s // step.step_s) * step.step_s if step.step_s else 0.0
        start_s, end_s = span.start_s + shift_s, span.end_s + shift_s
        yield span._replace(start_s=start_s, end_s=min(end_s, step.step_s))
        if end_s > step.step_s:
            yield span._replace(start_s=0.0, end_s=end_s - step.step_s)


def _legible(bars: Iterable[_Bar], step_s: float) -> Iterator[_Bar]:
    """Of many bars, runs of short ones become one for each kind, so each kind keeps its true share of the time."""
    ordered = sorted(bars, key=lambda bar: bar.start_s)
    width_s = 2 * step_s / _MAX_SPANS if len(ordered) > _MAX_SPANS else -1.0
    pools: list[list[_Bar]] = []
    for bar in ordered:
        if pools and bar.end_s - pools[-1][0].start_s <= width_s:
            pools[-1].append(bar)
        else:
            pools.append([bar])
    for pool in pools:
        if len(pool) == 1:
            yield pool[0]
            continue
        start_s = pool[0].start_s
        for kind in dict.fromkeys(bar.kind for bar in pool):
            lengths_s = [bar.end_s - bar.start_s for bar in pool if bar.kind == kind]
            yield _timed_bar(kind, start_s, start_s + sum(lengths_s), counted(len(lengths_s), "short piece"))
            start_s += sum(lengths_s)


def _span_bar(span: Span) -> _Bar:
    return _timed_bar(span.kind, span.start_s, span.end_s, span.label)


def _timed_bar(kind: str, start_s: float, end_s: float, label: str = "") -> _Bar:
    hover = f"<b>{_COPIES if kind == 'copy' else _KINDS[kind][0]}</b>: {format_seconds(end_s - start_s)}"
    return _Bar(kind, start_s, end_s, f"{hover}<br>{literal(label)}" if label else hover)


def _hover(collective: BucketOnTrack) -> str:
    bucket = collective.bucket
    ready, start, end = map(format_seconds, (bucket.ready_s, bucket.start_s, bucket.end_s))
    names = [literal(name) for name in bucket.params[:_HOVER_NAMES]]
    if len(bucket.params) > _HOVER_NAMES:
        names[-2:] = [f"… {len(bucket.params) - _HOVER_NAMES + 1:,} more …", literal(bucket.params[-1])]
    heading = f"<b>{collective.name}</b>: {_KINDS[collective.kind][0]} of {format_bytes(bucket.size_bytes)}"
    return "<br>".join([heading, f"ready at {ready}, runs from {start} to {end}", *names])


def _trace(kind: str, bars: Sequence[_Bar]) -> Spec:
    name, color = _KINDS[kind]
    marker: Spec = {"color": color, "line": {"width": 0}}
    if color in _PALER:  # neighbours alternate in shade, as outlines would drown a thousand of them
        shades = [[0, color], [1, _PALER[color]]]
        marker |= {"color": [int(bar.pale) for bar in bars], "colorscale": shades, "cmin": 0, "cmax": 1}
    if kind in ("copy", "exposed"):  # Plotly widens thin opaque bars to a pixel, which would overstate these
        marker["color"] = f"rgba{(*hex_to_rgb(color), 0.99)}"
    if kind == "exposed":
        marker["pattern"] = {"shape": "/", "fgcolor": "white", "bgcolor": color, "size": 6, "solidity": 0.25}
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "showlegend": bool(bars),
        "base": [bar.start_s * MS for bar in bars],
        "x": [(bar.end_s - bar.start_s) * MS for bar in bars],
        "y": [bar.y for bar in bars],
        "width": [bar.thickness for bar in bars],
        "marker": marker,
        **style.hovering([bar.hover for bar in bars]),
    }


def _heading(step: Timeline, top: float, tell_origin: bool) -> Spec:
    """`figure.js` breaks the line at the three spaces when it has to."""
    origin = (", measured" if step.measured else ", predicted") if tell_origin else ""
    strategy = "" if step.strategy == BASELINE else f"{step.strategy}, "
    text = (
        f"<b>{literal(step.name)}{origin}: {format_seconds(step.step_s)}</b>   "
        f"{strategy}{counted(len(step.buckets), 'bucket')}, {format_seconds(step.exposed_s)} exposed"
    )
    place = {"xref": "paper", "x": 0, "xanchor": "left", "y": top + 0.5, "yanchor": "bottom"}
    return {"name": "heading", "text": text, "align": "left", "showarrow": False, **place}


def _end_mark(step: Timeline, rows: Iterable[float]) -> Spec:
    first, *_, last = rows
    ends = {"x0": step.step_s * MS, "x1": step.step_s * MS, "y0": first - 0.5, "y1": last + 0.5}
    return {"type": "line", **ends, "line": {"color": style.INK, "width": 1, "dash": "dot"}}

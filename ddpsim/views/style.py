"""One look for all figures. The colours (Okabe and Ito's, and Tol's indigo) stay apart under colour blindness."""

import html
from collections.abc import Sequence
from typing import Any

from plotly.graph_objects import Figure

from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.plan import BEST_CAP, BEST_DDP, DEFAULT, PLAN
from ddpsim.errors import printable
from ddpsim.units import format_bytes

Spec = dict[str, Any]
"""A trace or a part of a layout, as Plotly takes it."""

INK, GREY, GRID = "#222222", "#777777", "#E8E8E8"
BLUE, SKY, PALE_BLUE = "#0072B2", "#56B4E9", "#BFE1F6"
ORANGE, PALE_ORANGE, VERMILION = "#E69F00", "#F5CF7A", "#D55E00"
GREEN, PALE_GREEN = "#009E73", "#8AD3BF"
INDIGO, PALE_INDIGO = "#332288", "#A59DD8"
PURPLE, PALE_GREY = "#CC79A7", "#C8C8C8"

LAYOUT_MARKERS: dict[str, Spec] = {
    DEFAULT: {"color": VERMILION, "symbol": "square"},
    BEST_CAP: {"color": INK, "symbol": "diamond"},
    BEST_DDP: {"color": ORANGE, "symbol": "triangle-up"},
    PLAN: {"color": BLUE, "symbol": "circle"},
}
OTHER_MARKER: Spec = {"color": PURPLE, "symbol": "diamond"}
"""For a baseline that only one strategy has."""
MS = 1e3
"""Seconds to the milliseconds on every time axis."""
GIB = 2**30
_MAX_NAME_LENGTH = 60


def literal(text: str) -> str:
    """A user's text, shortened if need be, such that Plotly reads no tag, `%{template}` or `$formula$` into it."""
    text = printable(text)
    if len(text) > _MAX_NAME_LENGTH:
        text = f"{text[: _MAX_NAME_LENGTH // 2]}…{text[-_MAX_NAME_LENGTH // 2 + 1 :]}"
    return html.escape(text, quote=False).replace("%{", "&#37;{").replace("$", "&#36;")


def hovering(texts: Sequence[str]) -> Spec:
    return {"hovertext": list(texts), "hoverinfo": "text"}


def band(x: Sequence[float], low: Sequence[float], high: Sequence[float], color: str) -> Spec:
    outline = {"x": [*x, *reversed(x)], "y": [*low, *reversed(high)], "mode": "none", "hoverinfo": "skip"}
    return {**outline, "fill": "toself", "fillcolor": color, "opacity": 0.2, "name": "uncertainty"}


def limit_lines(limit: MemoryLimit, left: float, right: float) -> list[Spec]:
    """Levels for an axis in GiB."""
    levels = {"device's memory": (limit.memory_bytes, "solid"), "room for tensors": (limit.usable_bytes, "dot")}
    return [
        {"x": [left, right], "y": [size / GIB] * 2, "mode": "lines", "line": {"color": INK, "width": 1.5, "dash": dash}}
        | {"name": f"{name}: {format_bytes(size)}", "hoverinfo": "name"}
        for name, (size, dash) in levels.items()
    ]


def axis(title: str, **options: Any) -> Spec:
    look = {"gridcolor": GRID, "zeroline": False, "showline": True, "linecolor": GREY, "ticks": "outside"}
    return {"title": {"text": title, "standoff": 8}, "automargin": True, **look, **options}


def size_axis(title: str, smallest_bytes: float, largest_bytes: float) -> Spec:
    """Logarithmic, in bytes, with at most eleven ticks on powers of two."""
    low, high = int(smallest_bytes).bit_length() - 1, int(largest_bytes).bit_length()
    stride = next(stride for stride in (1, 2, 5, 10) if high - low <= 10 * stride)
    ticks = [2**power for power in range(0, high + 1, stride) if low <= power]
    return axis(title, type="log", tickvals=ticks, ticktext=[format_bytes(tick) for tick in ticks])


def styled(title: str, traces: Sequence[Spec], **layout: Any) -> Figure:
    base = {
        "template": "none",
        "title": {"text": title, "x": 0.01, "xanchor": "left", "font": {"size": 16}},
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
        "height": 420,
        "margin": {"l": 70, "r": 40, "t": 50, "b": 110},
        # Upright in the right margin, where it covers no title.
        "modebar": {"orientation": "v", "remove": ["lasso", "select", "autoscale", "zoomin", "zoomout"]},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 0,
            "yref": "container",
            "yanchor": "bottom",
            "traceorder": "normal",
        },
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": "white", "font": {"color": INK}},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
    }
    return Figure(data=list(traces), layout=base | layout)

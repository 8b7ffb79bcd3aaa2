"""Figures of what a plan is made from: when gradients arrive, where a traced step went, what a collective costs."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from plotly.graph_objects import Figure

from ddpsim.data.checks import check_type
from ddpsim.data.cluster import Cluster, measured_curves
from ddpsim.data.curve import Curve
from ddpsim.data.overheads import COLLECTIVE_KINDS, CollectiveKind, spelled
from ddpsim.data.plan import PLAN, Plan
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.strategies import strategy_for
from ddpsim.units import MIB, format_bytes, format_seconds
from ddpsim.views import style
from ddpsim.views.describe_inputs import traced_parts
from ddpsim.views.description import counted, format_rate
from ddpsim.views.style import MS, Spec, literal

_USUAL_SIZES_BYTES = (2**10, 2**28)
_PART_COLORS = (style.BLUE, style.VERMILION, style.ORANGE, style.SKY, style.INK, style.GREEN, style.PALE_GREY)
_LINES: dict[CollectiveKind, Spec] = {
    "all_reduce": {"color": style.ORANGE},
    "reduce_scatter": {"color": style.VERMILION},
    "all_gather": {"color": style.GREEN, "dash": "dash"},
}


def gradient_arrivals(workload: Workload) -> Figure:
    """How many bytes of gradient are ready at each moment of backward."""
    used = [gradient for gradient in workload.gradients if not gradient.unused]
    totals_mib = list(accumulate(gradient.size_bytes / MIB for gradient in used))
    hovers = [f"{literal(g.name)}<br>{format_bytes(g.size_bytes)}, ready at {format_seconds(g.ready_s)}" for g in used]
    trace = {
        "x": [0, *(gradient.ready_s * MS for gradient in used), workload.backward_s * MS],
        "y": [0, *totals_mib, totals_mib[-1]],
        "mode": "lines",
        "line": {"shape": "hv", "color": style.BLUE},
        **style.hovering(["backward starts", *hovers, "backward ends"]),
    }
    return style.styled(
        f"When the gradients of {literal(workload.name)} are ready",
        [trace],
        xaxis=style.axis("Time since the start of backward (ms)", range=[0, 1.02 * workload.backward_s * MS or 1]),
        yaxis=style.axis("Gradients ready (MiB)", rangemode="tozero"),
    )


def traced_step(workload: Workload) -> Figure:
    """Where the time of a traced step went: compute, communication, waiting, the host, DDP and data loading.

    Example:
        ddpsim.figures.traced_step(ddpsim.Workload.load("trace.json"))
    """
    check_type("workload", workload, Workload)
    if not (workload.traced and workload.traced.breakdown):
        raise InputError(f"{workload.name} has no traced step to explain; load a profiler trace with Workload.load")
    parts, step_s = traced_parts(workload.traced.breakdown), workload.traced.step_s or 1.0
    labels = [f"{format_seconds(seconds)}, {seconds / step_s:.0%}" for seconds in parts.values()]
    traces = [
        {"type": "bar", "orientation": "h", "x": [seconds * MS], "y": [0], "marker": {"color": color}}
        | {"name": f"{name}: {label}", **style.hovering([f"{name}: {label}"])}
        for (name, seconds), label, color in zip(parts.items(), labels, _PART_COLORS, strict=True)
    ]
    return style.styled(
        f"Where the traced step of {format_seconds(workload.traced.step_s)} went",
        traces,
        barmode="stack",
        height=250,
        xaxis=style.axis("Time (ms)", range=[0, step_s * MS * 1.01]),
        yaxis={"visible": False, "fixedrange": True},
    ).update_layout(margin_l=20)


def all_reduce_curve(subject: Cluster | Plan) -> Figure:
    """Collective time against size, with the measured points. For a plan, its own collectives and their sizes.

    Example:
        ddpsim.figures.all_reduce_curve(cluster)
    """
    plan = subject if isinstance(subject, Plan) else None
    cluster = subject.cluster if isinstance(subject, Plan) else subject
    check_type("the subject", cluster, Cluster)
    curves = _curves_of_plan(plan) if plan else _curves_of_cluster(cluster)
    kind, curve = next(iter(curves.items()))
    sent = [max(bucket.sent_bytes or bucket.size_bytes, 1) for bucket in plan.buckets] if plan else []
    known_bytes = [max(size, 1) for size, _ in curve.points]
    span_bytes = [*(known_bytes or _USUAL_SIZES_BYTES), *sent]
    smallest, largest = min(span_bytes), max(span_bytes)
    sizes = sorted({*np.geomspace(smallest, largest, 100).tolist(), *known_bytes})

    traces = []
    if cluster.uncertainty:
        times_ms, factor = curve.over(sizes) * MS, 1 + cluster.uncertainty
        traces.append(style.band(sizes, (times_ms / factor).tolist(), (times_ms * factor).tolist(), style.ORANGE))
    for each, drawn in curves.items():
        name = f"{spelled(each)} on {counted(cluster.world_size, 'rank')}"
        name = f"deterministic {name}" if plan and plan.deterministic else name
        name += (
            ""
            if cluster.times_of(each) or (cluster.deterministic and cluster.deterministic.times_of(each))
            else ", assumed"
        )
        traces.append(_on_curve(drawn, sizes) | {"name": name, "mode": "lines", "line": _LINES[each]})
    if kind == "all_reduce":
        traces += _measurements(cluster, curve)
    if sent:
        marker = style.LAYOUT_MARKERS[PLAN] | {"size": 12, "symbol": "circle-open", "line": {"width": 2}}
        labels = [f"<b>bucket {index}</b><br>" for index in range(len(sent))]
        traces.append(_on_curve(curve, sent, labels) | {"name": "the plan's buckets", "marker": marker})

    slowest_s = curve.at(largest)
    decades = math.log10(slowest_s / curve.at(smallest)) if curve.at(smallest) and slowest_s else 0
    # Plotly's own labels on a logarithmic axis are bare digits between the decades.
    scale = {"type": "log", "dtick": 1 if decades > 2.5 else "D2", "tickformat": "~g"} if decades > 0.7 else {}
    return style.styled(
        f"What {'an all-reduce' if len(curves) == 1 else 'a collective'} costs on {literal(cluster.name)}",
        traces,
        xaxis=style.size_axis("Size of the whole tensor", smallest, largest),
        yaxis=style.axis("Time on the idle cluster (ms)", **scale),
        showlegend=True,
    )


def _curves_of_cluster(cluster: Cluster) -> dict[CollectiveKind, Curve]:
    return {kind: curve for kind in COLLECTIVE_KINDS if (curve := cluster.times_of(kind)) is not None}


def _curves_of_plan(plan: Plan) -> dict[CollectiveKind, Curve]:
    """The reduction comes first."""
    costs = strategy_for(plan.workload, plan.cluster, plan.settings).collective_costs()
    return {kind: cost.times for kind, cost in costs.items()}


def _measurements(cluster: Cluster, drawn: Curve) -> list[Spec]:
    """A predicted curve has points too; in their place go those of the nearest world size that was measured."""
    origin = cluster.resized_from or cluster
    if origin.topology:
        return []
    nearest = min(measured_curves(origin), key=lambda run: abs(math.log(run.world_size / cluster.world_size)))
    curve, name = drawn, "measured"
    if nearest.world_size != cluster.world_size:
        curve, name = nearest.all_reduce, f"measured on {counted(nearest.world_size, 'rank')}"
    sizes = [size for size, _ in curve.points if size]
    return [_on_curve(curve, sizes) | {"name": name, "marker": {"color": style.INK, "size": 6}}] if sizes else []


def _on_curve(curve: Curve, sizes_bytes: Sequence[float], labels: Sequence[str] = ()) -> Spec:
    times_s = curve.over(sizes_bytes).tolist()
    hovers = [
        f"{label}{format_bytes(size)} in {format_seconds(seconds)}, {format_rate(size, seconds)}"
        for label, size, seconds in zip(labels or [""] * len(times_s), sizes_bytes, times_s, strict=True)
    ]
    return {"x": list(sizes_bytes), "y": [s * MS for s in times_s], "mode": "markers", **style.hovering(hovers)}

"""Each value's own figure, and those that ask what would change a plan's step: the cap, the world size, the link."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, cycle

import numpy as np
from plotly.graph_objects import Figure

from ddpsim.data.advice import Advice, Option
from ddpsim.data.checks import MAX_RANKS, check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.memory_limit import MemoryLimit
from ddpsim.data.plan import BEST_CAP, BEST_DDP, DEFAULT, PLAN, Plan
from ddpsim.data.settings import BASELINE, BucketSettings
from ddpsim.data.timeline import Timeline
from ddpsim.data.validation import Validation
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.planner.advisor import Advisor
from ddpsim.planner.planning import cap_scores, replan
from ddpsim.planner.sweeping import listed
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.simulation import timeline_of
from ddpsim.units import format_bytes, format_seconds
from ddpsim.views import style
from ddpsim.views.describe_advice import throughput_of
from ddpsim.views.describe_results import LOWER_BOUND
from ddpsim.views.description import counted, format_range
from ddpsim.views.input_figures import all_reduce_curve, gradient_arrivals
from ddpsim.views.style import GIB, LAYOUT_MARKERS, MS, Spec
from ddpsim.views.timeline_figure import timelines

_CAP_SAMPLES = 160
_STRATEGY_MARKERS = ((style.VERMILION, "square"), (style.BLUE, "circle"), (style.GREEN, "diamond"), (style.PURPLE, "x"))
"""In the order of the registry."""
_FACTORS = (0.25, 0.5, 1, 2, 4)


def figure_of(value: object) -> Figure:
    match value:
        case Workload():
            return gradient_arrivals(value)
        case Cluster():
            return all_reduce_curve(value)
        case Timeline():
            return timelines(value)
        case Plan():
            title = (
                "DDP's default above the plan" if value.strategy == BASELINE else f"DDP above the {value.strategy} plan"
            )
            return timelines(*baselines_and_plan(value).values(), title=title)
        case Validation():
            return _predicted_above_measured(value)
        case Advice():
            return recipe_map(value) if value.tried else strategy_curves(value)
    raise TypeError(f"ddpsim cannot draw a {type(value).__name__}")


def baselines_and_plan(plan: Plan) -> dict[str, Timeline]:
    """DDP's default, the best DDP plan if this one is of another strategy, and the plan."""
    baselines = [each.name for each in plan.baselines if each.name in (DEFAULT, BEST_DDP)]
    return {name: timeline_of(plan, name) for name in baselines} | {PLAN: timeline_of(plan)}


def cap_curve(plan: Plan) -> Figure:
    """Step time against `bucket_cap_mb` under the plan's strategy, with its baselines, the plan and the lower bound.

    Example:
        ddpsim.figures.cap_curve(plan)
    """
    check_type("plan", plan, Plan)
    if not isinstance(plan.settings, BucketSettings):
        raise InputError(f"the {plan.strategy!r} strategy has no bucket cap; draw plan.figure() instead")
    baselines = [each for each in plan.baselines if each.name in LAYOUT_MARKERS or each.strategy != BASELINE]
    marked = {
        each.name: max(plan.settings.with_caps(**each.cap_kwargs).caps_bytes[-1], 1)
        for each in baselines
        if each.strategy == plan.strategy
    }
    total_bytes = max(plan.workload.size_bytes, 1)
    smallest = max(min([total_bytes / 2048, *(cap / 2 for cap in marked.values())]), 1)
    largest = 2 * max([total_bytes, *marked.values()])
    caps = sorted({*map(int, np.geomspace(smallest, largest, _CAP_SAMPLES)), *marked.values()})
    scores = cap_scores(plan, caps)
    times_s = [seconds for seconds, _ in scores]

    hovers = [
        f"cap of {format_bytes(cap)}: {format_seconds(seconds)}, {counted(count, 'bucket')}"
        for cap, (seconds, count) in zip(caps, scores, strict=True)
    ]
    curve = {"x": caps, "y": [s * MS for s in times_s], "mode": "lines", "line": {"color": style.GREY}}
    traces = [curve | {"name": "one cap for all buckets", **style.hovering(hovers)}]
    # A baseline of another strategy has no place on this curve, so it is a level too.
    levels = {each.name: each.step_s for each in baselines if each.name not in (*marked, BEST_CAP)} | {
        PLAN: plan.step_s
    }
    lines = {name: {"color": LAYOUT_MARKERS[name]["color"], "dash": "dash"} for name in levels}
    lines[LOWER_BOUND], levels[LOWER_BOUND] = {"color": style.INK, "dash": "dot", "width": 1.5}, plan.lower_bound_s
    for name, step_s in levels.items():
        traces.append(_level(name, step_s, [caps[0], caps[-1]]) | {"mode": "lines", "line": lines[name]})
    for name, cap in marked.items():
        marker = LAYOUT_MARKERS.get(name, style.OTHER_MARKER) | {"size": 12, "line": {"color": "white", "width": 1}}
        traces.append(_level(name, plan.baseline(name).step_s, [cap]) | {"mode": "markers", "marker": marker})

    # Tiny caps can cost many times the step, and would flatten the part that matters.
    top_s = min(max(*times_s, plan.default_step_s), 1.25 * max(times_s[-1], plan.default_step_s))
    bottom_s = min(levels.values())
    margin_s = max(0.06 * (top_s - bottom_s), 0.005 * top_s)
    return style.styled(
        "Step time against bucket cap",
        traces,
        xaxis=style.size_axis("Bucket cap (bucket_cap_mb)", smallest, largest),
        yaxis=style.axis("Step time (ms)", range=[(bottom_s - margin_s) * MS, (top_s + margin_s) * MS]),
    )


def scaling_curve(plan: Plan, world_sizes: Iterable[int] | None = None) -> Figure:
    """Compute time over step time against world size, for DDP's default and for a plan made anew at each size.

    The bands show each step's `step_range_s`. Each rank's batch is held fixed. A strategy that shares out the
    optimizer's work can pass 100%.

    Example:
        ddpsim.figures.scaling_curve(plan, world_sizes=[8, 64])
    """
    check_type("plan", plan, Plan)
    sizes = _sizes(plan.cluster, world_sizes)
    steps = [baselines_and_plan(_replanned(plan, plan.cluster.resized(size))) for size in sizes]
    bands, lines, lowest, highest = [], [], 100.0, 100.0
    for name in steps[0]:
        marker = LAYOUT_MARKERS[name]
        low, middle, high = zip(*(_efficiencies(each[name], plan.workload.compute_s) for each in steps), strict=True)
        lowest, highest = min(lowest, *low), max(highest, *middle)
        if low != high:
            bands.append(
                style.band(sizes, low, high, marker["color"]) | {"name": f"{name}, uncertainty", "showlegend": False}
            )
        hovers = [
            f"{name} on {counted(size, 'rank')}: {percent:.1f}%" + (f" ({a:.1f} to {b:.1f}%)" if a != b else "")
            for size, a, percent, b in zip(sizes, low, middle, high, strict=True)
        ]
        line = {"x": sizes, "y": middle, "mode": "lines+markers", "marker": marker | {"size": 8}}
        lines.append(line | {"name": name, "line": {"color": marker["color"]}, **style.hovering(hovers)})
    return style.styled(
        "Scaling efficiency against world size, with each rank's batch held fixed",
        bands + lines,
        xaxis=_world_size_axis(sizes),
        yaxis=style.axis("Compute time / step time (%)", range=[max(lowest - 5, 0), highest + 1]),
    )


def strategy_curves(subject: Advice | Plan, world_sizes: Iterable[int] | None = None) -> Figure:
    """Throughput above memory, against world size, for each strategy at its best. The device's limit is drawn in.

    Each rank's batch is held fixed, so a level line is perfect scaling. A hollow marker is a plan that does not fit.

    Example:
        ddpsim.figures.strategy_curves(plan, world_sizes=[8, 64])
    """
    if isinstance(subject, Advice):
        keywords = subject.keywords
    else:
        check_type("the subject", subject, Plan)
        keywords = subject.given_settings.keywords | {"torch_version": subject.torch_version}
    limit = MemoryLimit.of(subject.workload)
    sizes = _sizes(subject.cluster, world_sizes)
    curves: dict[str, list[Option]] = {}
    for size in sizes:
        for option in Advisor(subject.workload, subject.cluster.resized(size), keywords).options()[0]:
            curves.setdefault(option.strategy, []).append(option)
    traces = [trace for name, options in curves.items() for trace in _strategy_traces(name, options)]
    unit = throughput_of(next(iter(curves.values()))[0])[1]
    throughput = style.axis(f"Throughput of a rank ({unit})", rangemode="tozero")
    peaks_gib = [each.peak_memory_bytes / GIB for each in chain(*curves.values()) if each.peak_memory_bytes]
    if not peaks_gib:
        return style.styled("Each strategy against world size", traces, xaxis=_world_size_axis(sizes), yaxis=throughput)
    if limit:
        peaks_gib.append(limit.memory_bytes / GIB)
        traces += [trace | {"yaxis": "y2"} for trace in style.limit_lines(limit, sizes[0], sizes[-1])]
    return style.styled(
        "Each strategy against world size; hollow points do not fit",
        traces,
        height=700,
        xaxis=_world_size_axis(sizes) | {"anchor": "y2"},
        yaxis=throughput | {"domain": [0.54, 1]},
        yaxis2=style.axis("Peak memory of a rank (GiB)", domain=[0, 0.46], range=[0, 1.08 * max(peaks_gib)]),
    )


def recipe_map(advice: Advice) -> Figure:
    """Throughput against peak memory for the recipes that `advise_config` tried. Hollow points do not fit.

    A large point is a strategy's option, after planning. Hover over a point for its recipe.

    Example:
        advice = ddpsim.advise_config("Qwen/Qwen2.5-7B", cluster, seq=4096, global_batch=512)
        ddpsim.figures.recipe_map(advice)
    """
    check_type("advice", advice, Advice)
    if not advice.tried or advice.limit is None:
        raise InputError("this advice searched no recipes; draw that of ddpsim.advise_config")
    traces: list[Spec] = []
    limit, markers = advice.limit, dict(zip(STRATEGIES, cycle(_STRATEGY_MARKERS)))
    for option in advice.options:
        own = [each for each in advice.tried if each.strategy == option.strategy]
        peaks = [*(each.peak_memory_bytes for each in own), option.peak_memory_bytes or 0]
        rates = [*(each.tokens_per_s for each in own), option.tokens_per_s or 0.0]
        texts = [*(each.description for each in own), f"as planned, with an MFU of {option.mfu:.0%}"]
        color, symbol = markers[option.strategy]
        symbols = [symbol if peak <= limit.usable_bytes else f"{symbol}-open" for peak in peaks]
        hovers = [
            f"{text}<br>{rate:,.0f} tokens/s, {format_bytes(peak)}"
            for text, rate, peak in zip(texts, rates, peaks, strict=True)
        ]
        marker = {"color": color, "symbol": symbols, "size": [*[8] * len(own), 18]}
        points = {"x": [peak / GIB for peak in peaks], "y": rates, "mode": "markers", "marker": marker}
        traces.append(points | {"name": STRATEGIES[option.strategy].title, **style.hovering(hovers)})
    top = 1.1 * max(max(trace["y"]) for trace in traces)
    traces += [line | {"x": line["y"], "y": line["x"]} for line in style.limit_lines(limit, 0, top)]
    return style.styled(
        "Throughput against memory; hollow points do not fit",
        traces,
        xaxis=style.axis("Peak memory of a rank (GiB)", type="log"),
        yaxis=style.axis("Throughput of all ranks (tokens/s)", range=[0, top]),
    )


def gain_map(plan: Plan, bandwidths: Iterable[float] = _FACTORS, latencies: Iterable[float] = _FACTORS) -> Figure:
    """The share of the default's step that a plan saves, when made anew for these multiples of the link's figures.

    Example:
        ddpsim.figures.gain_map(plan, bandwidths=[0.5, 1], latencies=[1, 2])
    """
    check_type("plan", plan, Plan)
    columns, rows = listed("bandwidths", bandwidths), listed("latencies", latencies)
    grid = [[_replanned(plan, plan.cluster.scaled(bandwidth=x, latency=y)) for x in columns] for y in rows]
    gains = [[100 * (1 - p.step_s / p.default_step_s) if p.default_step_s else 0.0 for p in row] for row in grid]
    hovers = [
        [f"default {format_seconds(p.default_step_s)}<br>plan {format_seconds(p.step_s)}" for p in row] for row in grid
    ]
    trace = {
        "type": "heatmap",
        "z": gains,
        "zmin": 0,
        "zmax": max(5, *map(max, gains)),  # so that gains within the noise stay pale
        "colorscale": [[0, "#F4F9FC"], [1, "#8CCBF0"]],  # pale throughout, so that dark text reads on every cell
        "showscale": False,
        "texttemplate": "%{z:.1f}%",
        "textfont": {"size": 13, "color": style.INK},
        "xgap": 2,
        "ygap": 2,
        "hovertext": hovers,
        "hoverinfo": "text",
    }
    return style.styled(
        "The share of the default's step that a plan saves on other links",
        [trace],
        xaxis=_factor_axis("Bandwidth (times this cluster's)", columns),
        yaxis=_factor_axis("Latency (times this cluster's)", rows),
        margin={"l": 70, "r": 40, "t": 50, "b": 60},
    )


def usual_world_sizes(cluster: Cluster) -> list[int]:
    """The cluster's own size, and powers of two to well beyond it."""
    largest = min(max(8 * cluster.world_size, 64), MAX_RANKS)
    powers = [2**power for power in range(1, largest.bit_length())]
    return sorted({cluster.world_size, *(size for size in powers if not 0.7 < size / cluster.world_size < 1.4)})


def _sizes(cluster: Cluster, world_sizes: Iterable[int] | None) -> list[int]:
    return sorted(set(usual_world_sizes(cluster) if world_sizes is None else listed("world_sizes", world_sizes)))


def _world_size_axis(sizes: Sequence[int]) -> Spec:
    return style.axis("World size (ranks)", type="log", tickvals=sizes, ticktext=[f"{size:,}" for size in sizes])


def _strategy_traces(name: str, options: Sequence[Option]) -> list[Spec]:
    place = list(STRATEGIES).index(name)
    color, symbol = _STRATEGY_MARKERS[place % len(_STRATEGY_MARKERS)]
    # Strategies often coincide, so each is drawn thinner than the one before it, and hides none.
    size, width = max(16 - 4 * place, 6), max(6.0 - 2.2 * place, 1.5)
    hovers = [
        f"{name} on {counted(option.plan.cluster.world_size, 'rank')}<br>step of {format_seconds(option.step_s)}"
        + (f", likely {likely}" if (likely := format_range(option.step_range_s)) else "")
        + "<br>{:,.1f} {} over all ranks".format(*throughput_of(option))
        + (f"<br>{format_bytes(option.peak_memory_bytes)}" if option.peak_memory_bytes else "")
        + (", which does not fit" if option.fits is False else "")
        for option in options
    ]
    fills = ["white" if option.fits is False else color for option in options]
    line = {
        "x": [option.plan.cluster.world_size for option in options],
        "mode": "lines+markers",
        "line": {"color": color, "width": width},
        "marker": {"symbol": symbol, "size": size, "color": fills, "line": {"color": color, "width": 2}},
        "name": name,
        "legendgroup": name,
        **style.hovering(hovers),
    }
    traces = [line | {"y": [throughput_of(option)[0] / option.plan.cluster.world_size for option in options]}]
    if all(option.peak_memory_bytes for option in options):
        peaks_gib = [(option.peak_memory_bytes or 0) / GIB for option in options]
        traces.append(line | {"y": peaks_gib, "yaxis": "y2", "showlegend": False})
    return traces


def _replanned(plan: Plan, cluster: Cluster) -> Plan:
    return plan if cluster == plan.cluster else replan(plan, cluster=cluster)


def _predicted_above_measured(validation: Validation) -> Figure:
    trials = [trial for trial in validation.trials if trial.measured] or validation.trials
    steps = [replace(step, name=t.name) for t in trials for step in (t.predicted, t.measured) if step]
    title = "Predicted above one measured step" if any(step.measured for step in steps) else "Predicted steps"
    if any(trial.starts_inferred for trial in trials):
        title = "Predicted above measured (collectives' starts inferred)"
    return timelines(*steps, title=title)


def _efficiencies(step: Timeline, compute_s: float) -> list[float]:
    """In per cent: at the long end of the step's range, as predicted, and at the short end."""
    low_s, high_s = step.step_range_s or (step.step_s, step.step_s)
    return [100 * compute_s / seconds if seconds else 100.0 for seconds in (high_s, step.step_s, low_s)]


def _level(name: str, step_s: float, caps_bytes: Sequence[int]) -> Spec:
    """The times are in the legend, since labels on the plot would collide whenever the times are close."""
    label, count = f"{name}: {format_seconds(step_s)}", len(caps_bytes)
    return {"x": list(caps_bytes), "y": [step_s * MS] * count, "name": label, **style.hovering([label] * count)}


def _factor_axis(title: str, factors: Sequence[float]) -> Spec:
    labels = [f"×{factor:g}" for factor in factors]
    return style.axis(title, tickvals=list(range(len(factors))), ticktext=labels, showgrid=False, showline=False)

"""Plotly figures beyond each value's own `figure()`, and the report that holds them all."""

from ddpsim.views.figures import cap_curve, gain_map, recipe_map, scaling_curve, strategy_curves
from ddpsim.views.input_figures import all_reduce_curve, traced_step
from ddpsim.views.report import write_report
from ddpsim.views.timeline_figure import memory_curve, timelines

__all__ = [
    "all_reduce_curve",
    "cap_curve",
    "gain_map",
    "memory_curve",
    "recipe_map",
    "scaling_curve",
    "strategy_curves",
    "timelines",
    "traced_step",
    "write_report",
]

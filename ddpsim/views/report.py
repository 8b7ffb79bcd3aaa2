"""One HTML file that holds a plan, its figures and its caveats, and needs no network."""

import json
from collections.abc import Iterator

from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from ddpsim import __version__
from ddpsim.data.checks import check_type
from ddpsim.data.plan import Plan
from ddpsim.data.validation import Validation
from ddpsim.errors import InputError
from ddpsim.formats.files import PathLike, check_writable, write_text
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.buckets import BucketStrategy
from ddpsim.views.describe_results import describe, describe_plan
from ddpsim.views.figures import cap_curve, figure_of, gain_map, scaling_curve, strategy_curves, usual_world_sizes
from ddpsim.views.html import render
from ddpsim.views.input_figures import all_reduce_curve, traced_step
from ddpsim.views.timeline_figure import memory_curve

_MANY_GRADIENTS = 2000
"""Each cell of the gain map and each strategy's point is a plan of its own, so larger models get fewer."""
_SCALING_CAPTION = "Each size has a plan of its own. A band is the range that should hold four steps in five."
_ALWAYS_ASSUMED = (
    "Every rank runs the same step, and each step is like the one that was recorded.",
    "A step runs from one steady step to the next. It holds clipping, the optimizer and data loading only as far as "
    "the workload recorded them.",
    "No other job competes for the network.",
)


def write_report(plan: Plan, path: PathLike, *, validation: Validation | None = None) -> None:
    """Write the verdict, the line to paste, the figures, the assumptions and the warnings as one offline page."""
    check_type("plan", plan, Plan)
    if validation is not None:
        check_type("validation", validation, Validation)
        validation.check_made_for(plan)
    check_writable(path)
    described = describe_plan(plan, validation)
    page = render(
        "report.html",
        plan=described,
        validation=validation and describe(validation),
        inputs=[describe(plan.workload), describe(plan.cluster)],
        figures=[(figure and json.loads(figure.to_json()), text) for figure, text in _figures(plan, validation)],
        assumptions=[*described.assumptions, *_ALWAYS_ASSUMED],
        notes=list(dict.fromkeys(plan.notes + (validation.notes if validation else ()))),
        version=__version__,
        plotly_js=get_plotlyjs(),
    )
    write_text(path, page)


def _figures(plan: Plan, validation: Validation | None) -> Iterator[tuple[Figure | None, str]]:
    is_large = len(plan.workload.gradients) > _MANY_GRADIENTS
    yield (
        figure_of(plan),
        "Predicted steps. Communication is exposed where compute has to wait for it. Hover over a collective, or tap "
        "it, for its parameters. With a mouse, drag to zoom. Where a host row is drawn and the host is the slower, "
        "the compute bars include the GPU's waits for it.",
    )
    if validation and any(trial.measured for trial in validation.trials):
        caption = (
            "Each measured timeline is one extra step that ran with a recording hook. "
            "The times in the tables come from steps without it."
        )
        if any(trial.starts_inferred for trial in validation.trials):
            caption += " The backend reports only when a collective ends, so when each began is inferred."
        yield figure_of(validation), caption
    if plan.peak_memory_bytes:
        yield memory_curve(plan), "What tensors hold. The allocator, the CUDA context and NCCL come on top."
    if plan.workload.traced and plan.workload.traced.breakdown:
        yield traced_step(plan.workload), "The run that the trace recorded, with the buckets that it had then."
    if issubclass(strategy := STRATEGIES[plan.strategy], BucketStrategy):
        yield cap_curve(plan), f"Small buckets pay the latency often. {strategy.large_buckets}"
    yield all_reduce_curve(plan), "Where the curve is flat, latency sets the time; where it rises, bandwidth does."
    try:
        scaling = scaling_curve(plan)
    except InputError as error:
        yield None, f"There is no figure for other world sizes: {error}"
    else:
        farthest = plan.cluster.resized(usual_world_sizes(plan.cluster)[-1])
        caveats = [note for note in farthest.notes if note not in plan.notes]
        yield scaling, " ".join([_SCALING_CAPTION, *caveats])
        strategies = strategy_curves(plan, usual_world_sizes(plan.cluster)[:: 3 if is_large else 1])
        if len({trace.legendgroup for trace in strategies.data} - {None}) > 1:
            yield strategies, "A level line is perfect scaling. The command “ddpsim advise” gives each one's code."
    factors = [(0.25, 1, 4)] * 2 if is_large else []
    yield gain_map(plan, *factors), "Each cell compares the default with a plan made for that link."

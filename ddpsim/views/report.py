"""One HTML file that holds advice or a plan, with its figures and its caveats, and needs no network."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from ddpsim import __version__
from ddpsim.data.advice import Advice, Option
from ddpsim.data.checks import check_type
from ddpsim.data.plan import Plan
from ddpsim.data.validation import Validation
from ddpsim.errors import InputError
from ddpsim.formats.files import PathLike, check_writable, write_text
from ddpsim.planner.verdicts import title_of
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.buckets import BucketStrategy
from ddpsim.views.describe_advice import describe_advice_in_full, levers_table, option_cells, script_changes
from ddpsim.views.describe_results import describe, describe_plan
from ddpsim.views.description import Description
from ddpsim.views.figures import (
    cap_curve,
    figure_of,
    gain_map,
    recipe_map,
    scaling_curve,
    strategy_curves,
    usual_world_sizes,
)
from ddpsim.views.html import render
from ddpsim.views.input_figures import all_reduce_curve, traced_step
from ddpsim.views.timeline_figure import memory_curve

_MANY_GRADIENTS = 2000
"""Each cell of the gain map and each strategy's point is a plan of its own, so larger models get fewer."""
_MEMORY_CAPTION = "What tensors hold. The allocator, the CUDA context and NCCL come on top."
_SCALING_CAPTION = "Each size has a plan of its own. A band is the range that should hold four steps in five."
_ALWAYS_ASSUMED = (
    "Every rank runs the same step, and each step is like the one that was recorded.",
    "A step runs from one steady step to the next. It holds clipping, the optimizer and data loading only as far as "
    "the workload recorded them.",
    "No other job competes for the network.",
)


class _Card(NamedTuple):
    description: Description
    is_best: bool
    fits: bool


def write_report(plan: Advice | Plan, path: PathLike, *, validation: Validation | None = None) -> None:
    """Write advice or a plan as one HTML page that works offline.

    The page opens with the verdict and the code to paste, and for advice with all strategies side by side. The figures,
    the assumptions, the warnings and the inputs follow.

    Keywords:
        validation: What `validate` measured for this plan, or for the advice's best. It then leads the page.

    Example:
        ddpsim.figures.write_report(ddpsim.advise(workload, cluster), "advice.html")
    """
    advice = plan if isinstance(plan, Advice) else None
    shown = plan.closest if isinstance(plan, Advice) else plan
    check_type("plan", shown, Plan)
    if validation is not None:
        check_type("validation", validation, Validation)
        validation.check_made_for(shown)
    check_writable(path)
    answer = details = describe_plan(shown, validation)
    if advice and (validation is None or validation.passed):
        full = describe_advice_in_full(advice)
        levers = [levers_table(advice.levers, shown)] if advice.levers else []
        answer = replace(full, code="", tables=levers)  # the code stands in the cards
    page = render(
        "report.html",
        answer=answer,
        options=[_card(advice, option) for option in advice.options] if advice and answer is not details else [],
        plan=details if advice is None or advice.best else None,
        validation=validation and describe(validation),
        inputs=[describe(shown.workload), describe(shown.cluster)],
        figures=[(each and json.loads(each.to_json()), text) for each, text in _figures(shown, advice, validation)],
        assumptions=[*details.assumptions, *_ALWAYS_ASSUMED],
        notes=list(dict.fromkeys(plan.notes + (validation.notes if validation else ()))),
        version=__version__,
        plotly_js=get_plotlyjs(),
    )
    write_text(path, page)


def _card(advice: Advice, option: Option) -> _Card:
    is_best, fits = option.plan is advice.best, option.fits is not False
    standing = ": recommended" if is_best else "" if fits else ": does not fit"
    facts = [(name, text) for name, text in option_cells(option).items() if text and name not in ("Strategy", "Fits")]
    facts += [(key, repr(value)) for key, value in (option.recipe or {}).items()]
    title = title_of(option.strategy, first=True) + standing
    facts += script_changes(option.plan) if is_best else []
    return _Card(Description(title=title, facts=facts, code=advice.code_of(option.plan)), is_best, fits)


def _figures(plan: Plan, advice: Advice | None, validation: Validation | None) -> Iterator[tuple[Figure | None, str]]:
    is_large = len(plan.workload.gradients) > _MANY_GRADIENTS
    if advice and advice.tried:
        yield recipe_map(advice), "The recipes that the search had to simulate. Large points are the planned options."
    if advice and not advice.best:
        yield memory_curve(plan), f"The plan that needs the least. {_MEMORY_CAPTION}"
        yield from _over_world_sizes(plan, advice, is_large)
        return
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
        yield memory_curve(plan), _MEMORY_CAPTION
    if plan.workload.traced and plan.workload.traced.breakdown:
        yield traced_step(plan.workload), "The run that the trace recorded, with the buckets that it had then."
    if issubclass(strategy := STRATEGIES[plan.strategy], BucketStrategy):
        yield cap_curve(plan), f"Small buckets pay the latency often. {strategy.large_buckets}"
    yield all_reduce_curve(plan), "Where the curve is flat, latency sets the time; where it rises, bandwidth does."
    yield from _over_world_sizes(plan, advice, is_large)
    factors = [(0.25, 1, 4)] * 2 if is_large else []
    yield gain_map(plan, *factors), "Each cell compares the default with a plan made for that link."


def _over_world_sizes(plan: Plan, advice: Advice | None, is_large: bool) -> Iterator[tuple[Figure | None, str]]:
    sizes = usual_world_sizes(plan.cluster)
    try:
        scaling = scaling_curve(plan) if advice is None or advice.best else None
        strategies = strategy_curves(advice or plan, sizes[:: 3 if is_large else 1])
    except InputError as error:
        yield None, f"There is no figure for other world sizes: {error}"
        return
    if scaling:
        caveats = [note for note in plan.cluster.resized(sizes[-1]).notes if note not in plan.notes]
        yield scaling, " ".join([_SCALING_CAPTION, *caveats])
    if len({trace.legendgroup for trace in strategies.data} - {None}) > 1:
        yield strategies, "Each rank's batch is held fixed, so a level line is perfect scaling."

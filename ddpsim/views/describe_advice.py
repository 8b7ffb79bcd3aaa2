"""Describes what to do: advice, short and in full, and the headline of a plan."""

from collections.abc import Sequence
from dataclasses import replace

from ddpsim.data.advice import Advice, Option
from ddpsim.data.cluster import measured_curves
from ddpsim.data.plan import Lever, Plan
from ddpsim.data.recipe import applying_code
from ddpsim.data.timeline import Interval, Timeline
from ddpsim.data.validation import Validation
from ddpsim.planner import verdicts
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.strategies.simulation import timeline_of
from ddpsim.units import format_bytes, format_seconds
from ddpsim.views.description import Description, Fact, Table, counted, format_range, shares_table
from ddpsim.views.tracks import memory_over_time

_WORTH_SAYING = 1.03
"""A short answer names no lever that gains less."""
_MOST_LEVERS = 3


def describe_advice(advice: Advice) -> Description:
    """What to do, what that gains, and how sure it is. The rest is in `more`."""
    full, plan = describe_advice_in_full(advice), advice.closest
    routine = routine_notes(plan)
    levers = [lever for lever in advice.levers if (lever.speedup or 0) >= _WORTH_SAYING][:_MOST_LEVERS]
    sure = " ".join([*likely(verdicts.advised_range_s(plan)), *_basis(plan)]) if advice.best else ""
    needs_wrapper = full.headline[-1:] if full.code and verdicts.keeps_buckets(plan) else ()
    return replace(
        full,
        headline=[advice.verdict, *filter(None, [sure]), *needs_wrapper],
        code=_gist_of_script(advice) if advice.code else full.code,
        tables=[options_table(advice, short=True)],
        levers=[f"{lever.speedup:.2f}x with {lever.change}: {lever.caveat}" for lever in levers],
        assumptions=(),
        notes=[note for note in advice.notes if note not in routine],
        more=replace(full, notes=[note for note in advice.notes if note in routine]),
    )


def _gist_of_script(advice: Advice) -> str:
    """The lines of a whole script that change the model."""
    recipe = next(option.recipe for option in advice.options if option.plan is advice.best) or {}
    lines = [applying_code(recipe), *advice.closest.code().splitlines()]
    return "\n".join(line for line in lines if line and not line.startswith(("import ", "from ")))


def describe_advice_in_full(advice: Advice) -> Description:
    plan, headline, code = advice.closest, [advice.verdict], ""
    tables, ranks = [options_table(advice)], counted(advice.cluster.world_size, "rank")
    if advice.best:
        own, code = recommendation(plan, None)
        headline, code = [advice.verdict, *own[1:]], advice.code or code
        tables += [levers_table(advice.levers, plan)] if advice.levers else []
    return Description(
        title=f"Advice for {advice.workload.name} on {advice.cluster.name}, {ranks}",
        headline=headline,
        code=code,
        facts=script_changes(plan) if advice.best else [],
        remedies=advice.remedies,
        tables=tables + (memory_tables(timeline_of(plan)) if plan.peak_memory_bytes else []),
        assumptions=plan.assumptions,
        notes=advice.notes,
    )


def routine_notes(plan: Plan) -> set[str]:
    """What every estimate and every resized cluster says of itself. The step's range allows for these."""
    workload, cluster = plan.workload, plan.cluster
    of_resizing = set(cluster.notes) - set(cluster.resized_from.notes) if cluster.resized_from else set()
    return of_resizing | set(workload.notes[:1] if workload.origin == "estimate" else ())


def _basis(plan: Plan) -> list[str]:
    """The routine notes in a few words."""
    origin, ranks, parts = plan.cluster.resized_from, plan.cluster.world_size, []
    if plan.workload.origin == "estimate":
        parts.append("compute is estimated")
    if origin and not origin.topology and all(run.world_size != ranks for run in measured_curves(origin)):
        parts.append("the network's times come from other world sizes")
    text = ", and ".join(parts)
    return [f"{text[0].upper()}{text[1:]}."] if text else []


def recommendation(plan: Plan, validation: Validation | None) -> tuple[list[str], str]:
    """The plan's headline, and the code to paste if it advises any. A measurement outranks the plan's own verdict."""
    if validation and not validation.passed:
        why = "it ran slower than DDP's default" if validation.outcome == "slower" else "it failed its validation"
        return [f"Do not use this plan: {why}.", f"The prediction had been: {plan.verdict}"], ""
    if too_large := verdicts.too_large(plan):
        return [too_large], ""
    headline = [plan.verdict, *likely(verdicts.advised_range_s(plan)), plan.limit]
    if verdicts.keeps_buckets(plan):
        if not (isinstance(plan.settings, DdpSettings) and plan.settings.needs_hook(plan.workload)):
            return headline, ""
        return [*headline, f"The mode that you asked for ({modes_of(plan)}) still needs ddpsim's wrapper:"], plan.code()
    if validation:
        label = "The prediction" if validation.outcome == "confirmed" else "A prediction that this run did not confirm"
        headline[0] = f"{label}: {plan.verdict}"
    return headline, plan.code()


def likely(range_s: Interval | None) -> list[str]:
    text = format_range(range_s)
    return [f"Four times in five, the real step should take {text}."] if text else []


def script_changes(plan: Plan) -> list[Fact]:
    changes = STRATEGIES[plan.strategy].script_changes
    return [("In the script", changes)] if changes else []


def modes_of(plan: Plan) -> str:
    keywords = plan.settings.keywords
    return ", ".join(f"{key}={keywords[key]!r}" for key in plan.settings.shown if key in keywords)


def throughput_of(option: Option) -> tuple[float, str]:
    """Over all ranks, in the most telling unit that the workload knows."""
    if option.tokens_per_s or option.samples_per_s:
        return (option.tokens_per_s, "tokens/s") if option.tokens_per_s else (option.samples_per_s or 0.0, "samples/s")
    batches = option.plan.cluster.world_size * option.plan.workload.accumulation_steps
    return batches / option.step_s if option.step_s else 0.0, "batches/s"


def options_table(advice: Advice, *, short: bool = False) -> Table:
    """The `short` one has no caption and fewer columns, and no times for a plan that cannot run."""
    rows = [option_cells(option, timed=not short or option.fits is not False) for option in advice.options]
    dropped = ("Likely", "Scaling", "GPU hours") if short else ()
    columns = tuple(name for name in rows[0] if name not in dropped and any(row.get(name) for row in rows))
    caption = "Scaling is one rank's step without communication over this step."
    if any(option.efficiency > 1 for option in advice.options):
        caption += " It passes 100% where each rank runs only its share of the optimizer."
    return Table(
        title="Each strategy at its best",
        columns=columns,
        rows=[tuple(row.get(name, "") for name in columns) for row in rows],
        highlight=next((i for i, option in enumerate(advice.options) if option.plan is advice.best), None),
        caption="" if short else f"{caption} {advice.limit.room}" if advice.limit else caption,
    )


def option_cells(option: Option, *, timed: bool = True) -> dict[str, str]:
    """By heading. What is not known is empty."""
    (rate, unit), peak_bytes = throughput_of(option), option.peak_memory_bytes
    times = {
        "Step": format_seconds(option.step_s),
        "Likely": format_range(option.step_range_s, short=True),
        unit.capitalize(): _amount(rate),
        "Scaling": f"{option.efficiency:.0%}",
        "MFU": "" if option.mfu is None else f"{option.mfu:.0%}",
        "Hours": _amount(option.hours),
        "GPU hours": _amount(option.gpu_hours),
    }
    return {
        "Strategy": option.strategy,
        **(times if timed else dict.fromkeys(times, "")),
        "Memory": format_bytes(peak_bytes) if peak_bytes else "",
        "Fits": {True: "yes", False: "NO", None: "?"}[option.fits],
    }


def _amount(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def levers_table(levers: Sequence[Lever], best: Plan) -> Table:
    return Table(
        title="What else would help, largest gain first",
        columns=("Change", "Throughput", "Step", "Cost"),
        rows=[(each.change, f"{each.speedup:.2f}x", format_seconds(each.step_s), each.caveat) for each in levers],
        text_columns=(0, 3),
        caption=f"Throughput is in samples a second, over the best {best.strategy} plan's. Gains do not multiply.",
    )


def memory_tables(step: Timeline) -> list[Table]:
    times_s, parts = memory_over_time(step)
    if not times_s:
        return []
    peak = max(range(len(times_s)), key=lambda i: sum(sizes[i] for sizes in parts.values()))
    held = {name.capitalize(): sizes[peak] for name, sizes in parts.items() if sizes[peak]}
    title = f"Memory of one rank under {step.strategy} at its peak, {format_seconds(times_s[peak])} into the step"
    return [shares_table(title, ("Part", "Size"), held, format_bytes)]

"""Describes what ddpsim answers with: a timeline, a plan and a validation."""

from collections.abc import Mapping, Sequence

from ddpsim.data.advice import Advice
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import BEST_CAP, BEST_DDP, DEFAULT, PLAN, Plan
from ddpsim.data.settings import BASELINE
from ddpsim.data.timeline import Bucket, Timeline
from ddpsim.data.validation import DEFAULT_ROUNDS, Trial, Validation
from ddpsim.data.workload import Workload
from ddpsim.planner.ties import ERROR
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.simulation import timeline_of
from ddpsim.units import format_bytes, format_seconds
from ddpsim.views.describe_advice import (
    describe_advice,
    likely,
    memory_tables,
    modes_of,
    recommendation,
    script_changes,
)
from ddpsim.views.describe_inputs import (
    cluster_assumptions,
    describe_cluster,
    describe_workload,
    traced_facts,
    workload_assumptions,
)
from ddpsim.views.describe_sharding import where_the_step_goes
from ddpsim.views.description import (
    Description,
    Fact,
    Row,
    Table,
    counted,
    elided,
    format_change,
    format_range,
)

LOWER_BOUND = "lower bound"
_STRESSES = ("bandwidth", "latency", "compute")


def describe(value: object) -> Description:
    match value:
        case Workload():
            return describe_workload(value)
        case Cluster():
            return describe_cluster(value)
        case Plan():
            return describe_plan(value)
        case Timeline():
            return describe_timeline(value)
        case Validation():
            return describe_validation(value)
        case Advice():
            return describe_advice(value)
    raise TypeError(f"ddpsim cannot describe a {type(value).__name__}")


def describe_timeline(timeline: Timeline) -> Description:
    facts = [
        ("Strategy", _summary(timeline.strategy)),
        ("95th percentile step", format_seconds(timeline.p95_step_s) if timeline.p95_step_s is not None else ""),
        ("Communication", format_seconds(timeline.communication_s)),
        ("Exposed", format_seconds(timeline.exposed_s)),
        ("Overlap", f"{timeline.overlap:.0%}"),
        ("Host busy", format_seconds(_host_busy_s(timeline)) if timeline.host_spans else ""),
        _peak_memory(timeline),
    ]
    step = "step" if timeline.p95_step_s is None else "median step"
    headline = f"The {step} takes {format_seconds(timeline.step_s)} with {counted(len(timeline.buckets), 'bucket')}."
    return Description(
        title=f"{'Measured' if timeline.measured else 'Simulated'} step: {timeline.name}",
        headline=[headline, *likely(timeline.step_range_s)],
        facts=[fact for fact in facts if fact[1]],
        tables=[*memory_tables(timeline), *_collective_tables(timeline)],
        assumptions=timeline.assumptions,
        notes=timeline.notes,
    )


def describe_plan(plan: Plan, validation: Validation | None = None) -> Description:
    cluster = plan.cluster
    headline, code = recommendation(plan, validation)
    best_cap = ", ".join(f"{key}={value!r}" for key, value in plan.baseline(BEST_CAP).cap_kwargs.items())
    facts = [
        ("Strategy", _summary(plan.strategy)),
        *script_changes(plan),
        _peak_memory(plan),
        ("Best single cap", best_cap if plan.strategy == BASELINE else ""),
        ("Mode", modes_of(plan)),
        ("For PyTorch", plan.torch_version or ""),
        *(traced_facts(plan.workload, plan.workload.traced) if plan.workload.traced else ()),
    ]
    tables = [*filter(None, [where_the_step_goes(plan)]), _baseline_table(plan), *_collective_tables(plan)]
    if plan.peak_memory_bytes:
        tables[1:1] = memory_tables(timeline_of(plan))
    if plan.switches:
        tables.append(
            Table(
                title="Other switches, on top of the plan",
                columns=("Change", "Step", "vs plan", "Caveat"),
                rows=[
                    (s.change, format_seconds(s.step_s), format_change(s.step_s, plan.step_s), s.caveat)
                    for s in plan.switches
                ],
                text_columns=(0, 3),
            )
        )
    return Description(
        title=f"Plan for {plan.workload.name} on {cluster.name}, {counted(cluster.world_size, 'rank')}",
        headline=headline,
        code=code,
        facts=[fact for fact in facts if fact[1]],
        tables=tables,
        assumptions=plan.assumptions or workload_assumptions(plan.workload) + cluster_assumptions(cluster),
        notes=plan.notes,
    )


def describe_validation(validation: Validation) -> Description:
    planned = validation.trial(PLAN)
    caption = f"Over {counted(validation.rounds, 'round')}. A positive error is a prediction that was too long."
    if (range_s := planned.predicted.step_range_s) and format_range(range_s):
        where = "inside" if range_s[0] <= planned.measured_s <= range_s[1] else "outside"
        caption += f" The plan's step lies {where} its predicted range of {format_range(range_s)}."
    interval = "95% interval" if validation.rounds >= DEFAULT_ROUNDS else "Range"
    tables = [
        Table(
            title="Step time",
            columns=("Layout", "Measured", interval, "Predicted", "Error"),
            rows=[_time_row(trial) for trial in validation.trials],
            caption=caption,
        )
    ]
    default = validation.trial(DEFAULT)
    tables.append(
        Table(
            title="Speed-up over the default",
            columns=("Layout", "Measured", interval, "Predicted"),
            rows=[_speedup_row(trial, default) for trial in validation.trials if trial is not default],
            caption=validation.winners_note or "",
        )
    )
    if validation.digests:
        rows = [(name, str(r), digest) for name, each in validation.digests.items() for r, digest in enumerate(each)]
        tables.append(Table(title="Digests", columns=("Layout", "Rank", "Digest"), rows=rows, text_columns=(0, 2)))
    facts = [(check.name, check.result) for check in validation.checks]
    if validation.refitted:
        facts.append(("Predictions", "from the cluster as refitted to this job"))
    link = f" over a {validation.link} link" if validation.link else ""
    ranks = counted(validation.world_size, f"{validation.backend} rank")
    return Description(
        measured=validation.headline,
        outcome=validation.outcome,
        title=f"Validation of {validation.name} on {ranks}{link}",
        failures=validation.failures,
        facts=facts,
        tables=tables,
        notes=validation.notes,
    )


def _summary(strategy: str) -> str:
    summary = STRATEGIES[strategy].summary
    return summary and f"{strategy}: {summary}"


def _peak_memory(step: Timeline | Plan) -> Fact:
    return "Peak memory", f"{format_bytes(step.peak_memory_bytes)} on each rank" if step.peak_memory_bytes else ""


def _host_busy_s(timeline: Timeline) -> float:
    return sum(span.end_s - span.start_s for span in timeline.host_spans)


def _baseline_table(plan: Plan) -> Table:
    def row(name: str, buckets: str, step_s: float, stressed_s: Mapping[str, float]) -> Row:
        losses = (format_change(stressed_s[what], step_s) if what in stressed_s else "" for what in _STRESSES)
        return (name, buckets, format_seconds(step_s), format_change(step_s, plan.default_step_s), *losses)

    caption = f"The last three columns: how much longer the step gets if that is {ERROR:.0%} worse."
    if stock := [each.name for each in plan.baselines if each.strategy != plan.strategy]:
        caption += f" These rows are DDP: {', '.join(stock)}."
    chosen_s = {each.strategy: each.step_s for each in plan.baselines if each.name == BEST_DDP}
    chosen_s[plan.strategy] = plan.step_s
    if any(each.step_s < 0.999 * chosen_s.get(each.strategy, 0.0) for each in plan.baselines):
        caption += " A layout is not chosen for a gain that is too small for the prediction to resolve."
    return Table(
        title="The plan and its baselines",
        columns=("Layout", "Buckets", "Step", "vs default", *(what.capitalize() for what in _STRESSES)),
        rows=[
            row(PLAN, f"{len(plan.buckets):,}", plan.step_s, plan.stressed_s),
            *(row(b.name, f"{b.bucket_count:,}", b.step_s, b.stressed_s) for b in plan.baselines),
            row(LOWER_BOUND, "", plan.lower_bound_s, {}),
        ],
        highlight=0,
        caption=caption,
    )


def _collective_tables(step: Timeline | Plan) -> list[Table]:
    if not step.gathers:
        return [_bucket_table("Buckets in launch order", step.buckets)]
    return [
        _bucket_table("All-gathers in launch order", step.gathers),
        _bucket_table("Reduce-scatters in launch order", step.buckets),
    ]


def _bucket_table(title: str, buckets: Sequence[Bucket]) -> Table:
    def row(index: int, bucket: Bucket) -> Row:
        times = map(format_seconds, (bucket.ready_s, bucket.start_s, bucket.end_s))
        first, more = "".join(bucket.params[:1]), len(bucket.params) - 1
        return (str(index), format_bytes(bucket.size_bytes), *times, f"{first} +{more:,}" if more > 0 else first)

    return Table(
        title=title,
        columns=("#", "Size", "Ready", "Start", "End", "Parameters"),
        rows=elided(buckets, row),
        text_columns=(5,),
    )


def _time_row(trial: Trial) -> Row:
    measured, predicted = map(format_seconds, (trial.measured_s, trial.predicted_s))
    return (trial.name, measured, " to ".join(map(format_seconds, trial.interval_s)), predicted, f"{trial.error:+.1%}")


def _speedup_row(trial: Trial, default: Trial) -> Row:
    predicted = _times(default.predicted_s / trial.predicted_s) if trial.predicted_s else ""
    return (trial.name, _times(trial.speedup), " to ".join(map(_times, trial.speedup_interval)), predicted)


def _times(ratio: float) -> str:
    return f"{ratio:.3f}x"

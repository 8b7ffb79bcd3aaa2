"""What `tune` says of a script that uses FSDP2: where its step goes, and what its plan changes."""

from ddpsim.data.plan import YOUR_SETTING, Plan
from ddpsim.planner.verdicts import needs, title_of
from ddpsim.strategies.simulation import timeline_of
from ddpsim.units import format_seconds
from ddpsim.views.describe_advice import likely
from ddpsim.views.description import Description, Table, format_change

_LEAST_SHARE = 0.005


def where_the_step_goes(plan: Plan) -> Table | None:
    """None unless the plan is held against a step that was measured under its strategy."""
    sharding = plan.workload.sharding
    if sharding is None or not sharding.measured_s or plan.strategy != sharding.strategy:
        return None
    columns = [sharding.measured_s, timeline_of(plan, YOUR_SETTING).parts_s, timeline_of(plan).parts_s]
    totals_s = [sum(each.values()) for each in columns]
    rows = [
        (name.capitalize(), *(format_seconds(each.get(name, 0.0)) for each in columns))
        for name in columns[1]
        if max(each.get(name, 0.0) for each in columns) > _LEAST_SHARE * totals_s[0]
    ]
    return Table(
        title="Where the step goes",
        columns=("Part", "Measured", "Simulated", "With the plan"),
        rows=[*rows, ("In all", *map(format_seconds, totals_s))],
        highlight=len(rows),
        caption=f"Only exposed collectives count. The simulation is {format_change(totals_s[1], totals_s[0])} off.",
    )


def describe_tuned_sharding(plan: Plan, next_command: str) -> Description:
    """`next_command` runs the script under the plan."""
    gains = plan.step_s < plan.baseline(YOUR_SETTING).step_s
    memory = [f"It {needs(plan)} on each rank."] if plan.peak_memory_bytes else []
    sure = " ".join(["That is simulated.", *likely(plan.step_range_s), *memory, "This trains with it:"])
    return Description(
        title=f"{plan.workload.name} under {title_of(plan.strategy)} on {plan.cluster.world_size} ranks",
        headline=[plan.verdict, sure] if gains else [plan.verdict],
        tables=list(filter(None, [where_the_step_goes(plan)])),
        levers=[f"{format_seconds(each.step_s)} with an edit: {each.change} ({each.caveat})" for each in plan.switches],
        code=next_command if gains else "",
        notes=plan.notes,
    )

"""The rest of `ddpsim tune`, for a script that was found to shard its model itself.

Nothing is replayed, because such a model may fit only when it is sharded. The script's own steps check the simulation,
and `ddpsim run` measures the plan.
"""

from dataclasses import replace
from pathlib import Path

from ddpsim.cli.output import is_first_rank, print_json, print_rich, show_short, warn_of
from ddpsim.cli.rank_options import Ranks
from ddpsim.cli.scripts import Watched
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import Plan
from ddpsim.data.settings import Settings
from ddpsim.errors import InputError, warn
from ddpsim.formats.files import write_text
from ddpsim.formats.results import plan_document
from ddpsim.planner.planning import quiet_plan
from ddpsim.strategies import parse_settings
from ddpsim.views.describe_sharding import describe_tuned_sharding
from ddpsim.views.terminal import renderable

MEASURED_STEP = "measured-step.json"


def plan_for_sharded_script(
    watched: Watched, ranks: Ranks, asked: Settings, asked_strategy: str | None, folder: Path
) -> Plan | None:
    """Calibrates, plans and writes the files. Only the first rank gets the plan."""
    workload, sharding, link = watched.workload, watched.workload.sharding, ranks.link
    assert sharding is not None
    if link:
        warn("--link does not apply to the script's own steps, so they cannot check the simulation")
        workload = replace(workload, sharding=replace(sharding, measured_s={}))
    if is_first_rank():
        workload.save(folder / "workload.json")
        if watched.trace:
            write_text(folder / MEASURED_STEP, watched.trace)
    if asked.keywords or asked_strategy not in (None, sharding.strategy):
        raise InputError(
            f"{workload.name} uses fully_shard, so its plan keeps its strategy and modes; leave those options out, or "
            f"compare the strategies with ddpsim advise on {folder / 'workload.json'}"
        )

    def work() -> Cluster:
        from ddpsim_torch.measure.calibration.calibrator import calibrate_on_rank

        return calibrate_on_rank(link=link)

    cluster = ranks.run(work)
    if not is_first_rank():
        return None
    from ddpsim.views.report import write_report

    cluster.save(folder / "cluster.json")
    plan = quiet_plan(workload, cluster, parse_settings(sharding.strategy, {}))
    plan.save(folder / "plan.json")
    write_report(plan, folder / "report.html")
    return plan


def show_sharded_script(
    plan: Plan, notes: list[str], output: Path, run_command: str, *, as_json: bool, verbose: bool
) -> None:
    assert plan.workload.sharding is not None
    answer = describe_tuned_sharding(plan, run_command)
    where = f"The plan, its report.html and {MEASURED_STEP} are in {output}."
    answer = replace(answer, next_steps=[*answer.next_steps, where])
    if not (as_json or verbose):
        show_short(answer, notes)
        return
    warn_of((*notes, *plan.notes))
    if as_json:
        results = {"verdict": plan.verdict, "plan": plan_document(plan), "validation": None, "advice": None}
        print_json(results | {"measured_s": plan.workload.sharding.measured_s})
    else:
        print_rich(renderable(plan, notes=False), "", renderable(replace(answer, tables=()), notes=False))

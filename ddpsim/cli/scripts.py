"""Commands on a training script that stays as it is: `run`, and the part of `tune` that watches the script."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from typer import Argument, Option

from ddpsim.cli import options as opt
from ddpsim.cli.output import check_outputs, complain, tell
from ddpsim.data.plan import Plan
from ddpsim.data.settings import BASELINE, Settings
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError, RunError, warn
from ddpsim.strategies import STRATEGIES
from ddpsim_torch.launch.script_family import Family
from ddpsim_torch.launch.script_processes import Command, Ending, become_python, rank_environments, run_python


class Watched(NamedTuple):
    workload: Workload
    why_stock: str | None
    """What would keep `run` from giving the script any other strategy than DDP."""
    trace: str | None = None
    """For a script under FSDP2, its measured step as Perfetto opens it."""


def run(
    plan_file: Annotated[Path, Argument(metavar="PLAN", help="A plan file.")],
    command: Annotated[list[str], Argument(metavar="-- SCRIPT [ARGS]...", help="What would follow python.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write the measured and the predicted step here.")
    ] = None,
    nproc: opt.Nproc = None,
) -> None:
    """Train an unchanged script to its end under a plan."""
    settings = Plan.load(plan_file).settings
    # A script may use a stock strategy by itself, which only shows once it runs.
    if not STRATEGIES[settings.strategy].is_stock and (reason := why_run_refuses(settings)):
        raise InputError(
            f"{plan_file}: {reason}; start the script as usual, with this line in place of DistributedDataParallel:\n"
            f"model, optimizer = ddpsim.prepare(model, optimizer, ddpsim.Plan.load({str(plan_file)!r}))"
        )
    script = Command.parse(command)
    check_outputs(output, inputs=[plan_file, script.words[0]])
    environments = rank_environments(nproc)
    paths = [os.path.abspath(path) if path else "" for path in (plan_file, output)]  # the script may change folder
    arguments = script.under("ddpsim_torch.jobs.planned_script", *paths)
    if nproc is None:
        become_python(arguments, environments[0] | Family(script.name).variables())
    _exit_as(run_python(arguments, [each | Family(script.name).variables() for each in environments]))


def why_run_refuses(settings: Settings, why_stock: str | None = None) -> str | None:
    strategy = STRATEGIES[settings.strategy]
    if settings.strategy == BASELINE:
        return None
    if not strategy.adopts_ddp:
        return f"{strategy.title} cannot take over from a DDP that a script has built"
    if modes := [name for name in ("deterministic", "param_dtype") if settings.keywords.get(name)]:
        return f"{strategy.title} takes over after a first step of stock DDP, which would lack the plan's {modes[0]}"
    return why_stock


def names_a_script(words: Sequence[str]) -> bool:
    """Whether `tune` was given a script, as opposed to a JOB."""
    return len(words) > 1 or words[0].endswith(".py")


def watch_script(script: Command, nproc: int | None, stand_ins: Path) -> Watched:
    """Runs the script for a few steps, in processes of its own so that all its memory is free afterwards."""
    environments = rank_environments(nproc)
    tell(f"Watching the first steps of {script.name}. These steps are real, but they cannot harm an existing file.")
    with tempfile.TemporaryDirectory() as folder:
        family = Family(script.name, folder, os.path.abspath(stand_ins))
        arguments = script.under("ddpsim_torch.measure.watched_script")
        with family.guarded() as (variables, denied):
            ending = run_python(arguments, [each | variables for each in environments], may_go_on=False)
        if stand_ins.is_dir():
            warn(f"what {script.name} wrote to replace existing text files is in {stand_ins} instead")
        if ending.interrupted:
            raise typer.Exit(ending.status)
        if refusal := family.first_refusal():
            raise InputError(refusal)
        if denied:
            kept = f"{script.name} was kept from changing {', '.join(denied[:3])}, which tune treats as read-only"
            if ending.status:
                raise InputError(f"{kept}, and then failed; for tuning, give it an empty output folder")
            warn(kept)
        if ending.status or not (workloads := sorted(Path(folder).glob("*.json"))):
            how = f"stopped, as {ending.death}," if ending.death else f"ended with status {ending.status}"
            raise RunError(f"{script.name} {how} before its steps were recorded; see its output above")
        reasons = (path.read_text(encoding="utf-8") for path in Path(folder).glob("*.stock"))
        traces = (path.read_text(encoding="utf-8") for path in Path(folder).glob(f"{workloads[0].stem}.trace"))
        return Watched(Workload.load(workloads[0]), next(reasons, None), next(traces, None))


def _exit_as(ending: Ending) -> None:
    if ending.death:
        complain("error", ending.death)
    raise typer.Exit(ending.status)

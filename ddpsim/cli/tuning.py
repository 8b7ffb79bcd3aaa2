"""`tune`, which takes a job or a script from its first steps to a measured plan, and `demo`, which shows it."""

import importlib.resources
import json
import os
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ddpsim.cli import options as opt
from ddpsim.cli import scripts
from ddpsim.cli.on_ranks import file_of
from ddpsim.cli.output import (
    check_outputs,
    held_warnings,
    is_first_rank,
    print_json,
    print_rich,
    show_short,
    tell,
    warn_of,
)
from ddpsim.cli.rank_options import Ranks
from ddpsim.cli.sharded_scripts import MEASURED_STEP, plan_for_sharded_script, show_sharded_script
from ddpsim.data.advice import Advice
from ddpsim.data.plan import Plan
from ddpsim.data.settings import BASELINE, Settings
from ddpsim.data.validation import Validation, ValidationOptions
from ddpsim.errors import DdpsimWarning, InputError, RunError, warn
from ddpsim.formats.files import make_folder, write_text
from ddpsim.formats.results import advice_document, plan_document, validation_document
from ddpsim.planner.advisor import advise
from ddpsim.planner.tuning import verdict_of
from ddpsim.strategies import STRATEGIES, parse_settings
from ddpsim.strategies.ddp import as_ddp
from ddpsim.views.describe_results import describe_plan
from ddpsim.views.describe_tuning import describe_tuning
from ddpsim.views.terminal import MOST_LINES, renderable
from ddpsim_torch.launch.environment import DEFAULT_TIMEOUT_S
from ddpsim_torch.launch.script_processes import Command

Folder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for the results.")]
JobOrScript = Annotated[
    list[str],
    Argument(
        metavar="JOB | -- SCRIPT [ARGS]...",
        help="file.py:function, module:function, a bundled model or a workload; or an unchanged training script.",
    ),
]

TUNE_FILES = ("workload.json", "cluster.json", "plan.json", "validation.json", "report.html")
_POSSIBLE_FILES = (*TUNE_FILES, MEASURED_STEP)
UNFINISHED, STAND_INS = "unfinished", "script-output"
DEMO_RANKS, DEMO_LINK = 2, "400mbit"
_PROGRESS_LINES = 6
"""What `tune` has printed by the time of its answer, which must leave room for them."""


def demo(output: Folder = Path("ddpsim-demo"), as_json: opt.Json = False) -> None:
    """Tune an ordinary DDP script on two local ranks, and then train it with the plan and without."""
    from ddpsim_torch.launch.linked_scripts import run_behind_links
    from ddpsim_torch.launch.links import why_no_links
    from ddpsim_torch.launch.output import stdout_to_stderr

    if reason := why_no_links():
        warn(f"the ranks talk over loopback, which leaves little to gain: {reason}")
    link, script = None if reason else DEMO_LINK, output / "train.py"
    text = importlib.resources.files("ddpsim_torch").joinpath("jobs/demo_script.py").read_text(encoding="utf-8")
    if os.path.lexists(script) and not (script.is_file() and script.read_bytes() == text.encode()):
        raise InputError(f"{script}: the demo would replace it with its own script; name another folder with -o")
    make_folder(output)
    write_text(script, text)

    name, ranks = _as_word(script), str(DEMO_RANKS)
    flags = ["--nproc", ranks, *(["--link", link] if link else [])]
    tell(f"$ {shlex.join(['ddpsim', 'tune', '-o', str(output), *flags, '--', name])}")
    tune([name], output, as_json=as_json, nproc=DEMO_RANKS, link=link, device="cpu")
    plan_file = output / "plan.json"
    for shown, arguments in (
        (shlex.join(["torchrun", "--nproc-per-node", ranks, name]), [name]),
        (_run_command(plan_file, DEMO_RANKS, [name]), ["-m", "ddpsim", "run", str(plan_file.absolute()), "--", name]),
    ):
        tell("")
        tell(f"$ {shown}" + ("  # behind the same links" if link else ""))
        with stdout_to_stderr() if as_json else nullcontext():
            if status := run_behind_links(arguments, DEMO_RANKS, link):
                raise RunError(f"the demo's script ended with status {status}; see its output above")


def tune(
    job: JobOrScript,
    output: Folder,
    as_json: opt.Json = False,
    verbose: opt.Verbose = False,
    rounds: opt.Rounds = None,
    max_error: opt.MaxError = None,
    strategy: opt.Strategy = None,
    ddp: opt.Ddp = None,
    deterministic: opt.Deterministic = False,
    nproc: opt.Nproc = None,
    link: opt.Link = None,
    device: opt.Device = "auto",
    timeout: opt.Timeout = DEFAULT_TIMEOUT_S,
) -> None:
    """Record a step, measure the network, plan, and measure the plan. Each stage's file is kept as it is done."""
    settings = parse_settings(strategy, opt.ddp_keywords(ddp) | {"deterministic": deterministic})
    options = ValidationOptions(rounds=rounds, max_error=max_error, digests=True, link=link)
    ranks, is_script = Ranks(nproc, link, device, timeout), scripts.names_a_script(job)
    with ExitStack() as stack:
        with ranks.refusing_together():
            if is_script:
                ranks.check()
                script = Command.parse(job)
            folder = stack.enter_context(_results_in(output, file_of(script.words[0] if is_script else job[0])))
        notes = stack.enter_context(held_warnings())
        watched = scripts.watch_script(script, nproc, output / STAND_INS) if is_script else None
        if watched and watched.workload.device == "cpu" and device == "auto":
            ranks = replace(ranks, device="cpu")
        if watched and watched.workload.sharding:
            if own_plan := plan_for_sharded_script(watched, ranks, settings, strategy, folder):
                run = _run_command(output / "plan.json", nproc, job)
                stack.close()
                show_sharded_script(own_plan, notes, output, run, as_json=as_json, verbose=verbose)
            return
        others = _others_for(watched, settings) if watched and strategy is None else []
        is_open = watched is not None and settings.strategy == BASELINE

        def work() -> tuple[Plan, Validation]:
            from ddpsim_torch.validation.tuner import tune_on_rank

            source = watched.workload if watched else job[0]
            return tune_on_rank(source, folder, settings, options, others, as_measured=is_open)

        plan, validation = ranks.run(work)
        try:
            if is_first_rank():
                from ddpsim.views.report import write_report

                write_text(folder / "validation.json", json.dumps(validation_document(validation), indent=1) + "\n")
                write_report(plan, folder / "report.html", validation=validation if validation.plan == plan else None)
        except BaseException:  # a disk that filled up must not cost the result
            tell(verdict_of(validation))
            raise
    if is_first_rank():
        refusal = watched and scripts.why_run_refuses(plan.settings, watched.why_stock)
        command = _run_command(output / "plan.json", nproc, job) if watched and not refusal else None
        notes += [f"`ddpsim run` cannot give this plan to the script, because {refusal}."] if refusal else []
        _show(plan, validation, notes, output, command, as_json=as_json, verbose=verbose)
    if not validation.passed:
        raise typer.Exit(1)


def _others_for(watched: scripts.Watched, ddp: Settings) -> list[Settings]:
    """The strategies beside DDP that `run` can give this script. Keywords or a mode for DDP leave it alone."""
    if ddp.keywords:
        return []
    if watched.why_stock:
        warn(f"Only DDP's buckets are tuned, because {watched.why_stock}.")
        return []
    return [each.settings_type.parse({}) for name, each in STRATEGIES.items() if each.adopts_ddp and name != BASELINE]


def _run_command(plan_file: Path, nproc: int | None, script: Sequence[str]) -> str:
    ranks = [] if nproc is None else ["--nproc", str(nproc)]
    return shlex.join(["ddpsim", "run", _as_word(plan_file), *ranks, "--", *script])


def _as_word(path: Path) -> str:
    """So that it cannot read as a flag."""
    return os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)


def _show(
    plan: Plan,
    validation: Validation,
    notes: list[str],
    output: Path,
    command: str | None,
    *,
    as_json: bool,
    verbose: bool,
) -> None:
    advice = _advice_beside(plan) if as_json or command is None else None
    answer = describe_tuning(plan, validation, advice, run_command=command)
    answer = replace(answer, next_steps=[*answer.next_steps, f"The plan and its report.html are in {output}."])
    if not (as_json or verbose):
        show_short(answer, notes, most_lines=MOST_LINES - _PROGRESS_LINES)
        return
    warn_of((*notes, *answer.notes, *validation.notes))
    if as_json:
        results = {"verdict": verdict_of(validation), "plan": plan_document(plan)}
        print_json(
            results | {"validation": validation_document(validation), "advice": advice and advice_document(advice)}
        )
        return
    details = replace(describe_plan(plan), headline=[plan.limit], code="")
    print_rich(*(part for each in (validation, details) for part in (renderable(each, notes=False), "")))
    print_rich(renderable(answer, notes=False))


@contextmanager
def _results_in(output: Path, job_file: str | None) -> Iterator[Path]:
    """The folder that `tune` writes to. An earlier run's files stay whole until this run has all of its own."""
    if not is_first_rank():
        yield output
        return
    make_folder(output)
    check_outputs(*(output / name for name in _POSSIBLE_FILES), inputs=[job_file])
    if not any((output / name).exists() for name in _POSSIBLE_FILES):
        yield output
        return
    apart = output / UNFINISHED
    make_folder(apart)
    check_outputs(*(apart / name for name in _POSSIBLE_FILES), inputs=[job_file])
    for name in _POSSIBLE_FILES:
        (apart / name).unlink(missing_ok=True)
    try:
        yield apart
        for name in _POSSIBLE_FILES:
            if (apart / name).exists():  # copied, so that a link or a file's permissions stay
                write_text(output / name, (apart / name).read_text(encoding="utf-8"))
            else:  # an earlier run's would pass for this one's
                (output / name).unlink(missing_ok=True)
        for name in _POSSIBLE_FILES:
            (apart / name).unlink(missing_ok=True)
    finally:
        if kept := [name for name in _POSSIBLE_FILES if (apart / name).exists()]:
            tell(f"This run's {', '.join(kept)} are in {apart}, apart from the earlier run's files.")
        with suppress(OSError):  # it is not empty
            apart.rmdir()


def _advice_beside(plan: Plan) -> Advice | None:
    """What else to try with the same arithmetic. It must not cost the result of the run, nor repeat its warnings."""
    with warnings.catch_warnings(), suppress(InputError):
        warnings.simplefilter("ignore", DdpsimWarning)
        return advise(plan.workload, plan.cluster, **as_ddp(plan.settings).keywords)
    return None

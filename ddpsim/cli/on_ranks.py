"""The commands that run on real ranks. The backend is imported there, as starting ranks needs no torch."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ddpsim.cli import options as opt
from ddpsim.cli import scripts
from ddpsim.cli.output import check_outputs, is_first_rank, print_json, print_rich, show, show_tuned, tell
from ddpsim.cli.rank_options import Ranks
from ddpsim.data.advice import Advice
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import Plan
from ddpsim.data.validation import Validation, ValidationOptions
from ddpsim.data.workload import Workload
from ddpsim.errors import DdpsimWarning, InputError, warn
from ddpsim.formats.files import make_folder, write_text
from ddpsim.formats.native import to_document
from ddpsim.formats.results import validation_document
from ddpsim.planner.advisor import advise
from ddpsim.strategies import parse_settings
from ddpsim.strategies.ddp import as_ddp
from ddpsim.views.terminal import rows_table
from ddpsim_torch.launch.environment import DEFAULT_TIMEOUT_S, launched_rank
from ddpsim_torch.launch.script_processes import Command

Folder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for the results.")]
OutputFile = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]
JobOrScript = Annotated[
    list[str],
    Argument(
        metavar="JOB | -- SCRIPT [ARGS]...",
        help="file.py:function, module:function, a bundled model or a workload; or an unchanged training script.",
    ),
]

TUNE_FILES = ("workload.json", "cluster.json", "plan.json", "validation.json", "report.html")
UNFINISHED, STAND_INS = "unfinished", "script-output"
DEMO_JOB, DEMO_RANKS, DEMO_LINK = "gpt2-mini", 2, "400mbit"


def demo(output: Folder = Path("ddpsim-demo"), as_json: opt.Json = False) -> None:
    """Measure DDP's default, the best DDP plan and the sharded step for a small GPT-2 on two local ranks."""
    from ddpsim_torch.launch.links import why_no_links

    if reason := why_no_links():
        warn(f"the ranks talk over loopback, which leaves little to overlap, so only DDP is tuned: {reason}")
    link = None if reason else DEMO_LINK
    tune(
        [DEMO_JOB],
        output,
        as_json=as_json,
        strategy="sharded" if link else None,
        nproc=DEMO_RANKS,
        link=link,
        device="cpu",
    )


def tune(
    job: JobOrScript,
    output: Folder,
    as_json: opt.Json = False,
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
    """Profile, calibrate, plan, validate, report and advise. Each stage's file is kept as soon as it is done."""
    settings = parse_settings(strategy, opt.ddp_keywords(ddp) | {"deterministic": deterministic})
    options = ValidationOptions(rounds=rounds, max_error=max_error, digests=True, link=link)
    ranks = Ranks(nproc, link, device, timeout)
    is_script = scripts.names_a_script(job)
    with ExitStack() as stack:
        with ranks.refusing_together():
            if is_script:
                ranks.check()
                script = Command.parse(job)
            folder = stack.enter_context(_results_in(output, _file_of(job[0])))
        source = scripts.watch_script(script, nproc, output / STAND_INS) if is_script else job[0]
        if isinstance(source, Workload) and source.device == "cpu" and device == "auto":
            ranks = replace(ranks, device="cpu")

        def work() -> tuple[Plan, Validation]:
            from ddpsim_torch.validation.tuner import tune_on_rank

            return tune_on_rank(source, folder, settings, options)

        plan, validation = ranks.run(work)
        try:
            if is_first_rank():
                from ddpsim.views.report import write_report

                write_text(folder / "validation.json", json.dumps(validation_document(validation), indent=1) + "\n")
                write_report(plan, folder / "report.html", validation=validation)
        finally:
            show_tuned(plan, validation, _advice_beside(plan) if is_first_rank() else None, as_json=as_json)
    tell(f"Wrote {', '.join(TUNE_FILES)} in {output}")
    _exit_unless(validation.passed)


def profile(
    job: opt.JobName,
    output: OutputFile = Path("workload.json"),
    steps: Annotated[int | None, Option("--steps", metavar="N", help="Steps to time, after warm-up.")] = None,
    as_json: opt.Json = False,
    ddp: opt.Ddp = None,
    nproc: opt.Nproc = None,
    link: opt.Link = None,
    device: opt.Device = "auto",
    timeout: opt.Timeout = DEFAULT_TIMEOUT_S,
) -> None:
    """Record a job's step: on one rank, or on several at once, keeping the slowest."""
    keywords = opt.ddp_keywords(ddp)
    ranks = Ranks(1 if nproc is None and launched_rank() is None else nproc, link, device, timeout)
    with ranks.refusing_together():
        check_outputs(output, inputs=[_file_of(job)])

    def work() -> Workload:
        from ddpsim_torch.validation.tuner import profile_on_rank

        return profile_on_rank(job, keywords, steps)

    _save_and_show(ranks.run(work), output, as_json=as_json)


def calibrate(
    output: OutputFile = Path("cluster.json"),
    as_json: opt.Json = False,
    nproc: opt.Nproc = None,
    link: opt.Link = None,
    device: opt.Device = "auto",
    timeout: opt.Timeout = DEFAULT_TIMEOUT_S,
) -> None:
    """Measure all-reduces, copies and interference on the ranks."""
    ranks = Ranks(nproc, link, device, timeout)
    with ranks.refusing_together():
        check_outputs(output)

    def work() -> Cluster:
        from ddpsim_torch.measure.calibration.calibrator import calibrate_on_rank

        return calibrate_on_rank(link=link)

    _save_and_show(ranks.run(work), output, as_json=as_json)


def validate(
    job: opt.JobName,
    plan_file: Annotated[Path, Argument(metavar="PLAN", help="A plan file.")],
    as_json: opt.Json = False,
    rounds: opt.Rounds = None,
    max_error: opt.MaxError = None,
    refit: Annotated[
        Path | None, Option("--refit", metavar="FILE", help="Write a cluster refitted to this run.")
    ] = None,
    ddp: opt.Ddp = None,
    deterministic: opt.Deterministic = False,
    nproc: opt.Nproc = None,
    link: opt.Link = None,
    device: opt.Device = "auto",
    timeout: opt.Timeout = DEFAULT_TIMEOUT_S,
) -> None:
    """Time a plan against DDP's default and its best rival, and check its results."""
    ranks = Ranks(nproc, link, device, timeout)
    with ranks.refusing_together():
        check_outputs(refit, inputs=[_file_of(job), plan_file])
        plan = Plan.load(plan_file)
    settings = plan.settings.overridden(opt.ddp_keywords(ddp), deterministic=deterministic or None)
    options = ValidationOptions(rounds=rounds, max_error=max_error, refit=refit is not None, link=link)

    def work() -> Validation:
        from ddpsim_torch.validation.validator import validate_on_rank

        return validate_on_rank(job, plan, settings, options)

    validation = ranks.run(work)
    try:
        if refit and validation.refitted and is_first_rank():
            validation.refitted.save(refit)
    finally:
        show(validation, validation_document, as_json=as_json)
    _exit_unless(validation.passed)


def selftest(
    as_json: opt.Json = False,
    nproc: opt.Nproc = None,
    link: opt.Link = None,
    device: opt.Device = "auto",
    timeout: opt.Timeout = DEFAULT_TIMEOUT_S,
) -> None:
    """Check the guarantees of deterministic mode on the ranks."""
    from ddpsim_torch.validation import selftest as checks

    report = Ranks(nproc, link, device, timeout).run(checks.selftest)
    if as_json:
        print_json(asdict(report) | {"passed": report.passed})
    else:
        rows: list[dict[str, Any]] = [
            {"check": check.name, "result": "passed" if check.passed else "FAILED", "detail": check.detail}
            for check in report.checks
        ]
        print_rich(rows_table(rows, f"Self-test on {report.world_size} ranks, {report.backend}, {report.device}"))
        print_rich(f"Digest {report.digest}, to compare between clusters.")
    _exit_unless(report.passed)


@contextmanager
def _results_in(output: Path, job_file: str | None) -> Iterator[Path]:
    """The folder that `tune` writes to. An earlier run's files stay whole until this run has all of its own."""
    if not is_first_rank():
        yield output
        return
    make_folder(output)
    check_outputs(*(output / name for name in TUNE_FILES), inputs=[job_file])
    if not any((output / name).exists() for name in TUNE_FILES):
        yield output
        return
    apart = output / UNFINISHED
    make_folder(apart)
    check_outputs(*(apart / name for name in TUNE_FILES), inputs=[job_file])
    for name in TUNE_FILES:
        (apart / name).unlink(missing_ok=True)
    try:
        yield apart
        for name in TUNE_FILES:  # copied, so that a link or a file's permissions stay
            write_text(output / name, (apart / name).read_text(encoding="utf-8"))
        for name in TUNE_FILES:
            (apart / name).unlink()
    finally:
        if kept := [name for name in TUNE_FILES if (apart / name).exists()]:
            tell(f"This run's {', '.join(kept)} are in {apart}, apart from the earlier run's files.")
        with suppress(OSError):  # it is not empty
            apart.rmdir()


def _advice_beside(plan: Plan) -> Advice | None:
    """What else to try with the same arithmetic. It must not cost the result of the run, nor repeat its warnings."""
    with warnings.catch_warnings(), suppress(InputError):
        warnings.simplefilter("ignore", DdpsimWarning)
        return advise(plan.workload, plan.cluster, **as_ddp(plan.settings).keywords)
    return None


def _file_of(job: str) -> str | None:
    return next(filter(os.path.isfile, (job, job.rpartition(":")[0])), None)


def _save_and_show(result: Workload | Cluster, output: Path, *, as_json: bool) -> None:
    try:
        if is_first_rank():
            result.save(output)
    finally:  # a disk that filled up during the run must not cost its result
        show(result, to_document, as_json=as_json)


def _exit_unless(passed: bool) -> None:
    if not passed:
        raise typer.Exit(1)

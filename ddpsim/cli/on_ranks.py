"""The commands that run on real ranks. The backend is imported there, as starting ranks needs no torch."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ddpsim.cli import options as opt
from ddpsim.cli.output import check_outputs, is_first_rank, print_json, print_rich, show
from ddpsim.cli.rank_options import Ranks
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import Plan
from ddpsim.data.validation import Validation, ValidationOptions
from ddpsim.data.workload import Workload
from ddpsim.formats.native import to_document
from ddpsim.formats.results import validation_document
from ddpsim.views.terminal import rows_table
from ddpsim_torch.launch.environment import DEFAULT_TIMEOUT_S, launched_rank

OutputFile = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]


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
        check_outputs(output, inputs=[file_of(job)])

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
        check_outputs(refit, inputs=[file_of(job), plan_file])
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


def file_of(job: str) -> str | None:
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

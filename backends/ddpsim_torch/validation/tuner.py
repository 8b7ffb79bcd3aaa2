"""What each rank does for `ddpsim profile` and `ddpsim tune`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ddpsim.data.plan import Plan
from ddpsim.data.settings import Settings, without_caps
from ddpsim.data.validation import Validation, ValidationOptions
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError, warn
from ddpsim.planner.tuning import plan_to_run
from ddpsim.planner.verdicts import recommended, title_of
from ddpsim.strategies.ddp import DdpSettings
from ddpsim_torch.base.groups import from_rank
from ddpsim_torch.base.job import Job
from ddpsim_torch.jobs.loader import job_name, load_job
from ddpsim_torch.launch.process_group import share_refusal
from ddpsim_torch.measure.autotuner import agreed_plan, slowest_profile
from ddpsim_torch.measure.calibration.calibrator import calibrate_on_rank
from ddpsim_torch.measure.profiler import DEFAULT_STEPS
from ddpsim_torch.validation.trainer import check_trainable_here
from ddpsim_torch.validation.validator import validate_on_rank


def profile_on_rank(job: str, ddp_kwargs: dict[str, Any], steps: int | None) -> Workload:
    return _profiled(load_job(job), job_name(job), ddp_kwargs, DEFAULT_STEPS if steps is None else steps)


def tune_on_rank(
    job: str | Workload,
    folder: Path,
    settings: Settings,
    options: ValidationOptions,
    others: Sequence[Settings] = (),
    *,
    as_measured: bool = False,
) -> tuple[Plan, Validation]:
    """The plan that was written, and the validation of the one that was measured.

    A Workload is planned for as it is, and replayed. One of the `others` is measured instead if it is predicted to
    gain enough. With `as_measured`, the plan is what the measurement recommends, and `settings` must be DDP's.
    Rank 0 writes each stage's file as soon as it has it.
    """

    def keep(save: Callable[[Path], None], name: str) -> None:
        refusal = None
        if dist.get_rank() == 0:
            try:
                save(folder / name)
            except InputError as error:
                refusal = error
        share_refusal(refusal)

    loaded, ddp_kwargs = load_job(job), {}
    check_trainable_here(loaded, deterministic=options.digests or settings.deterministic)
    if isinstance(settings, DdpSettings):
        settings = settings.with_defaults(loaded.ddp_kwargs)
        ddp_kwargs = settings.ddp_kwargs
    workload = job if isinstance(job, Workload) else _profiled(loaded, job_name(job), ddp_kwargs, DEFAULT_STEPS)
    keep(workload.save, "workload.json")
    cluster = calibrate_on_rank(link=options.link)
    keep(cluster.save, "cluster.json")
    plans = [agreed_plan(workload, cluster, settings)]
    for each in others:
        try:
            plans.append(agreed_plan(workload, cluster, each))
        except InputError as error:
            warn(f"{title_of(each.strategy, first=True)} was left out: {error}.")
    plan = recommended(plans) or plans[0]
    keep((plans[0] if as_measured else plan).save, "plan.json")
    validation = validate_on_rank(loaded, plan, plan.settings, options)
    if as_measured:
        plan = from_rank(plan_to_run(validation, plans[0]), 0)
        keep(plan.save, "plan.json")
    return plan, validation


def _profiled(job: Job, name: str, ddp_kwargs: dict[str, Any], steps: int) -> Workload:
    """The keywords that the profile finds necessary, such as `find_unused_parameters`, lie under the given ones."""
    workload = slowest_profile(job, steps)
    return replace(workload, name=name, ddp_kwargs=without_caps(workload.ddp_kwargs | job.ddp_kwargs | ddp_kwargs))

"""`ddpsim.validate`: checks a plan's results on real ranks, and times it against its rivals."""

import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ddpsim.data.checks import check_type
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import DEFAULT, PLAN, YOUR_SETTING, Plan
from ddpsim.data.settings import BASELINE, Settings
from ddpsim.data.validation import (
    BUCKETS,
    DEFAULT_ROUNDS,
    GRADIENTS,
    WEIGHTS,
    Trial,
    Validation,
    ValidationOptions,
)
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.planner.refitting import refitted
from ddpsim.planner.verdicts import title_of
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.strategies.simulation import simulate_settings
from ddpsim.units import format_seconds
from ddpsim_torch.base.devices import current_device, device_of, on_device, on_device_of
from ddpsim_torch.base.groups import from_all_ranks, from_rank
from ddpsim_torch.base.job import Job
from ddpsim_torch.base.torch_internals import without_step_hooks
from ddpsim_torch.base.training_state import preserved, preserved_rng, trained_tensors
from ddpsim_torch.jobs.loader import load_job
from ddpsim_torch.jobs.replay import ReplayModel, as_replayed
from ddpsim_torch.launch.environment import DEFAULT_TIMEOUT_S
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.launch.messages import Device
from ddpsim_torch.measure.autotuner import slowest_profile
from ddpsim_torch.measure.calibration.calibrator import calibrate_on_rank
from ddpsim_torch.measure.profiler import DEFAULT_STEPS
from ddpsim_torch.validation.checks import check_results
from ddpsim_torch.validation.contenders import (
    against_ddp,
    against_sharding,
    check_memory_for,
    is_beyond_ddp,
    with_the_plans_buckets,
)
from ddpsim_torch.validation.timing import Timing, median_with_interval, observe, time_settings
from ddpsim_torch.validation.trainer import Trainer, check_trainable_here

NOTABLE_DIFFERENCE = 0.03
"""Between two times for the same thing, beyond which a note gives both."""


def validate(
    job: object,
    plan: Plan | str | os.PathLike[str],
    *,
    nproc: int | None = None,
    link: str | None = None,
    rounds: int | None = None,
    deterministic: bool | None = None,
    max_error: float | None = None,
    refit: bool = False,
    device: Device = "auto",
    timeout_s: float = DEFAULT_TIMEOUT_S,
    **ddp_kwargs: Any,
) -> Validation:
    """Times the plan against DDP's default and its best rival on real ranks, and checks its gradients.

    `job` is what the command takes, or a Job, a `(model, step)` pair, a function that returns one, or a Workload to
    replay. `nproc` starts local ranks; without it, all ranks of the running job call this and get the same result.
    Without `rounds` it takes six, and more while the outcome is inconclusive. A failed check is reported in the result,
    and a crash raises RunError. The model is left as it was.

    Where DDP would not fit, the job was recorded under FSDP2, or its model is on the meta device, the rivals are
    FSDP2's default and the job's own setting, and no device holds the whole model for them.
    """
    if isinstance(plan, str | os.PathLike):
        plan = Plan.load(plan)
    check_type("plan", plan, Plan)
    settings = plan.settings.overridden(ddp_kwargs, deterministic=deterministic)
    options = ValidationOptions(rounds=rounds, max_error=max_error, refit=refit, link=link)
    is_callers = nproc is None and not isinstance(job, str | os.PathLike | Workload)
    function = partial(validate_on_rank, job, plan, settings, options, restore=is_callers)
    return run_on_ranks(function, nproc=nproc, link=link, device=device, timeout_s=timeout_s)[0]


def validate_on_rank(
    named_job: object, plan: Plan, settings: Settings, options: ValidationOptions, *, restore: bool = False
) -> Validation:
    """`restore` leaves the job as it was. That takes a copy of it, which a model that nobody else holds is spared."""
    only_sharded = is_beyond_ddp(plan, settings)
    job = load_job(named_job, on_meta=only_sharded)
    # A script may load the weights on the first rank alone.
    if only_sharded or (settings.strategy != BASELINE and any(from_all_ranks(device_of(job.model).type == "meta"))):
        if options.refit and not isinstance(job.model, ReplayModel):
            raise InputError("refit profiles the whole model on one device; give the workload file as the job")
        contenders = against_sharding(plan, settings)
        check_memory_for(job, plan, contenders, restore=False)
        if not restore and device_of(job.model).type == "cuda":
            job.model.cpu()
        with on_device(current_device()), _preserved_beside_twins(job):
            trainer = Trainer(job, plan, only_sharded=contenders[DEFAULT])
            return from_rank(_validated(trainer, plan, contenders, options), 0)
    check_trainable_here(job, deterministic=options.digests or settings.deterministic)
    with on_device_of(job.model):
        contenders = against_ddp(job, plan, settings)
        check_memory_for(job, plan, contenders, restore=restore)
        with preserved(job.model, job.optimizer) if restore else nullcontext():
            return from_rank(_validated(Trainer(job, plan), plan, contenders, options), 0)


@contextmanager
def _preserved_beside_twins(job: Job) -> Iterator[None]:
    """Twins share the optimizer's hooks with the job, and what it trains outside the model, such as a temperature."""
    inside = set(job.model.parameters())
    outside = torch.nn.ParameterList(each for each in trained_tensors(job.model, job.optimizer) if each not in inside)
    with (
        preserved_rng([torch.empty(0, device=current_device())]),
        preserved(outside),
        without_step_hooks(job.optimizer) if job.optimizer else nullcontext(),
    ):
        yield


def _validated(trainer: Trainer, plan: Plan, contenders: dict[str, Settings], options: ValidationOptions) -> Validation:
    job, settings, default = trainer.job, contenders[PLAN], contenders[DEFAULT]
    workload, cluster, notes = _basis_for_predictions(job, plan)
    findings = check_results(trainer, settings, default, digests=options.digests or settings.deterministic)
    seen = {name: observe(trainer, each, name) for name, each in contenders.items()}
    same_buckets_as = from_rank(with_the_plans_buckets(seen, contenders), 0)

    rival = YOUR_SETTING if YOUR_SETTING in contenders else DEFAULT
    timed = partial(
        time_settings, trainer, contenders, rounds=options.rounds, rival=None if rival in same_buckets_as else rival
    )
    timing = timed(stage="Timing")
    if options.refit:
        cluster = _refitted_cluster(job, workload, contenders, timing, options.link)
        timing = timed(stage="Timing again, to judge the refit")
    trials = {
        name: Trial(
            name=name,
            measured_s=measured_s,
            interval_s=interval_s,
            speedup=timing.speedup(name, over=DEFAULT).ratio,
            speedup_interval=timing.speedup(name, over=DEFAULT).interval,
            plan_speedup=timing.speedup(PLAN, over=name),
            predicted=simulate_settings(workload, cluster, each, name),
            measured=seen[name].timeline,
            starts_inferred=seen[name].starts_inferred,
        )
        for name, each in contenders.items()
        for measured_s, interval_s in [median_with_interval(timing.rounds_s(name))]
    }

    layout = seen[PLAN].layout
    failures = findings.failures | ({BUCKETS: f"{layout.difference}."} if layout.difference else {})
    not_checked = findings.not_checked | ({BUCKETS: layout.not_checked} if layout.not_checked else {})
    missed = [
        f"The prediction for {trial.name} is off by {trial.error:+.1%}, past the limit of {options.max_error:.1%}."
        for trial in sorted(trials.values(), key=lambda trial: trial.name != PLAN)
        if options.max_error is not None and abs(trial.error) > options.max_error
    ]
    if trainer.scaler.is_enabled():
        notes.append("The step autocasts to float16, so it ran with a GradScaler, which a profile does not time.")
    if not options.refit:
        notes += _other_prediction_notes(plan, trials[PLAN])
    notes += _drift_notes(timing, workload, cluster, settings, trials[PLAN])
    if timing.rounds < DEFAULT_ROUNDS:
        notes.append(f"With fewer than {DEFAULT_ROUNDS} rounds the intervals are plain ranges, below 95% confidence.")

    def passed(check: str) -> bool | None:
        return None if check in not_checked else check not in failures

    return Validation(
        name=workload.name,
        world_size=dist.get_world_size(),
        backend="nccl" if trainer.device.type == "cuda" and "nccl" in dist.get_backend_config() else "gloo",
        link=options.link,
        rounds=timing.rounds,
        trials=tuple(trials.values()),
        rival=rival,
        stock=title_of(default.strategy),
        same_buckets_as=same_buckets_as,
        noise=timing.noise,
        gradients_match=passed(GRADIENTS),
        layout_matches=passed(BUCKETS),
        weights_match=None if isinstance(settings, DdpSettings) else passed(WEIGHTS),
        digests=findings.digests,
        not_checked=not_checked,
        failures=(*failures.values(), *missed),
        refitted=cluster if options.refit else None,
        is_replay=isinstance(job.model, ReplayModel),
        plan=plan,
        notes=tuple(notes),
    )


def _basis_for_predictions(job: Job, plan: Plan) -> tuple[Workload, Cluster, list[str]]:
    """The plan's own workload and cluster, less what this run leaves out. Its times stay, as they are under test."""
    workload, cluster, world_size, notes = plan.workload, plan.cluster, dist.get_world_size(), []
    if isinstance(job.model, ReplayModel):
        workload, replayed_s = as_replayed(workload), job.model.workload.compute_s
        notes.append(
            "This run timed a replay of the step, which really sends the gradients, but waits instead of computing and "
            "leaves out the model's own collectives. The validation's predictions are for that replay, so they differ "
            "from the plan's, which include how compute and communication slow each other."
        )
        if abs(replayed_s - workload.compute_s) > NOTABLE_DIFFERENCE * workload.compute_s:
            notes.append(
                f"The replayed workload computes for {format_seconds(replayed_s)} a step, but the plan was made for "
                f"one that takes {format_seconds(workload.compute_s)}. The predictions are the plan's."
            )
    workload = workload.scaled(accumulation_steps=job.accumulation_steps)
    if job.optimizer is None:
        workload = replace(workload, optimizer_s=0.0, host=workload.host and replace(workload.host, optimizer_s=0.0))
    elif not workload.optimizer_s:
        notes.append("The job has an optimizer that the plan's workload lacks, so predictions leave its time out.")
    if job.max_grad_norm is None:
        host = workload.host and replace(workload.host, clip_s=0.0)
        workload = replace(workload, clip_s=0.0, max_grad_norm=None, host=host)
    elif not workload.clips:
        notes.append("The job clips its gradients and the plan's workload does not, so predictions leave that out.")
    if cluster.world_size != world_size:
        notes.append(f"The plan is for {cluster.world_size} ranks, and this run has {world_size}.")
        with suppress(InputError):  # the checks still mean something when the times cannot be predicted
            cluster = cluster.resized(world_size)
    return workload, cluster, notes


def _refitted_cluster(
    job: Job, workload: Workload, contenders: dict[str, Settings], timing: Timing, link: str | None
) -> Cluster:
    measured_s = [(settings, statistics.median(timing.rounds_s(name))) for name, settings in contenders.items()]
    # A fresh profile keeps the plan's own errors about compute out of the cluster.
    live = job.model.workload if isinstance(job.model, ReplayModel) else slowest_profile(job, DEFAULT_STEPS)
    return refitted(calibrate_on_rank(link=link), replace(live, name=workload.name), measured_s)


def _other_prediction_notes(plan: Plan, trial: Trial) -> list[str]:
    if abs(trial.predicted_s - plan.step_s) <= NOTABLE_DIFFERENCE * plan.step_s:
        return []
    return [
        f"The plan itself predicts {format_seconds(plan.step_s)}, which is {plan.step_s / trial.measured_s - 1:+.1%} "
        f"off this run. The {format_seconds(trial.predicted_s)} here is for the job, ranks and keywords that ran."
    ]


def _drift_notes(timing: Timing, workload: Workload, cluster: Cluster, settings: Settings, trial: Trial) -> list[str]:
    """Tells a wrong model of the step from a machine that no longer computes as it did when it was profiled."""
    if not timing.plain_s or workload.exchanges or not workload.compute_s:
        return []
    scale = statistics.median(timing.plain_s) / workload.compute_s
    if abs(scale - 1) < NOTABLE_DIFFERENCE:
        return []
    predicted = simulate_settings(workload, cluster, settings, PLAN, compute_scale=scale)
    return [
        f"Without communication, a step took {abs(scale - 1):.0%} {'longer' if scale > 1 else 'less'} during this run "
        f"than in the plan's workload. At that speed the plan's prediction is off by "
        f"{predicted.step_s / trial.measured_s - 1:+.1%}."
    ]

"""What a plan is validated against, and whether that fits in the ranks' memory."""

import socket
from contextlib import suppress

import torch
import torch.distributed as dist

from ddpsim.data.memory_limit import fits
from ddpsim.data.plan import BEST_CAP, BEST_DDP, DEFAULT, PLAN, YOUR_SETTING, Plan
from ddpsim.data.settings import BASELINE, Settings, without_caps
from ddpsim.data.validation import STOCK_DEFAULT
from ddpsim.errors import InputError
from ddpsim.strategies import LEANEST, settings_type_of
from ddpsim.strategies.ddp import DdpSettings, as_ddp
from ddpsim.strategies.simulation import simulate_settings
from ddpsim_torch.base.devices import current_device, device_of
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.base.job import Job
from ddpsim_torch.base.torch_internals import tree_leaves
from ddpsim_torch.jobs.replay import ReplayModel, check_memory, memory_bytes_of
from ddpsim_torch.launch.process_group import share_refusal
from ddpsim_torch.runtime.ddp.runtime import agreed_runtime
from ddpsim_torch.validation.checks import memory_for_checks
from ddpsim_torch.validation.timing import Observation

_FIXED_BY_THE_JOB = ("deterministic", "param_dtype", "reduce_dtype", "compression", "broadcast_buffers")


def is_beyond_ddp(plan: Plan, settings: Settings) -> bool:
    """Whether the job was recorded as sharded, or DDP would not fit on the plan's GPU or on these ranks."""
    workload, device = plan.workload, current_device()
    if settings.strategy == BASELINE or workload.sharding is not None:
        return settings.strategy != BASELINE
    state_bytes = workload.optimizer.state_bytes if workload.optimizer else 0
    peak_bytes = _peak_bytes(plan, as_ddp(settings)) or 3 * workload.size_bytes + state_bytes
    is_too_large = peak_bytes * (_neighbours() if device.type == "cpu" else 1) > memory_bytes_of(device)
    return any(from_all_ranks(is_too_large or fits(workload, peak_bytes) is False))


def against_ddp(job: Job, plan: Plan, settings: Settings) -> dict[str, Settings]:
    """What to time, by name. The plan's rivals are DDP under the job's own keywords."""
    own_keywords = without_caps(job.ddp_kwargs)
    if isinstance(settings, DdpSettings):
        settings = settings.with_defaults(own_keywords)
        keywords = settings.ddp_kwargs | {"deterministic": settings.deterministic}
        settings = ddp = agreed_runtime(job.model, plan, keywords).settings
        rivals = [DEFAULT, BEST_CAP]
    else:
        ddp = as_ddp(settings).with_defaults(own_keywords).for_workload(plan.workload)
        rivals = [DEFAULT, BEST_DDP]
    caps = {name: plan.baseline(name).cap_kwargs for name in rivals}
    planned_against = next((each.cap_kwargs for each in plan.baselines if each.name == YOUR_SETTING), {})
    if own_caps := planned_against or DdpSettings.parse(job.ddp_kwargs).cap_kwargs:
        caps[YOUR_SETTING] = own_caps
    contenders: dict[str, Settings] = {name: ddp.with_caps(**each) for name, each in caps.items()}
    contenders[PLAN] = settings
    if ddp.needs_hook(plan.workload):
        contenders[STOCK_DEFAULT] = DdpSettings.parse(ddp.with_caps().ddp_kwargs)
    return contenders


def against_sharding(plan: Plan, settings: Settings) -> dict[str, Settings]:
    """The plan's rivals are the leanest stock strategy's default in the same arithmetic, and the job's own setting."""
    kind, workload = settings_type_of(LEANEST), plan.workload
    same = kind.parse(kind.taken({key: value for key, value in settings.keywords.items() if key in _FIXED_BY_THE_JOB}))
    own = same.for_workload(workload)
    if workload.sharding is None:
        return {DEFAULT: own, PLAN: settings}
    default = own.as_by_default()
    return {DEFAULT: default} | ({YOUR_SETTING: own} if own != default else {}) | {PLAN: settings}


def with_the_plans_buckets(seen: dict[str, Observation], contenders: dict[str, Settings]) -> tuple[str, ...]:
    """The rivals that differ from the plan in nothing but the words for their caps."""

    def what_runs(name: str) -> object:
        settings, timeline = contenders[name], seen[name].timeline
        return (
            settings.strategy,
            without_caps(settings.keywords),
            timeline and [each.params for each in timeline.buckets],
        )

    return tuple(name for name in contenders if name != PLAN and what_runs(name) == what_runs(PLAN))


def check_memory_for(job: Job, plan: Plan, contenders: dict[str, Settings], *, restore: bool) -> None:
    """Refuses a run that is sure to run out of memory. One that passes still may."""
    workload, settings, is_ddp = plan.workload, contenders[PLAN], contenders[DEFAULT].strategy == BASELINE
    device = device_of(job.model) if is_ddp else current_device()
    weights_bytes = sum(tensor.nbytes for tensor in (*job.model.parameters(), *job.model.buffers()))
    state = tree_leaves(list(job.optimizer.state.values())) if job.optimizer else []
    held_bytes = sum(each.nbytes for each in state if isinstance(each, torch.Tensor))
    is_replay = isinstance(job.model, ReplayModel)
    state_bytes = workload.optimizer.state_bytes if workload.optimizer and job.optimizer and not is_replay else 0
    host_bytes = (settings.strategy != BASELINE) * (1 + is_ddp) * workload.size_bytes // dist.get_world_size()
    if is_ddp:
        largest = max(parameter.numel() for parameter in job.model.parameters() if parameter.requires_grad)
        as_views = isinstance(settings, DdpSettings) and settings.gradient_as_bucket_view
        device_bytes = weights_bytes + (1 if as_views else 2) * workload.size_bytes
        device_bytes += max(state_bytes, held_bytes + memory_for_checks(largest))  # the checks come before any update
        if restore and device.type != "cpu":  # a large CPU model's copy goes to a file
            host_bytes += weights_bytes + held_bytes
    else:
        device_bytes = (weights_bytes + workload.size_bytes + state_bytes) // dist.get_world_size()

    neighbours, what = _neighbours(), f"validating {workload.name!r}" + " against DDP" * is_ddp
    try:
        if device.type == "cpu":
            host_bytes += device_bytes
        else:
            check_memory(device, device_bytes, what, "use more GPUs or larger ones, or a smaller model")
        way_out = "start fewer ranks on it" + ", or use the validate command, which keeps no copy" * restore
        check_memory(torch.device("cpu"), neighbours * host_bytes, f"{what} on {neighbours} ranks", way_out)
    except InputError as refusal:
        share_refusal(refusal)
    share_refusal(None)


def _peak_bytes(plan: Plan, settings: Settings) -> int | None:
    with suppress(InputError):
        return simulate_settings(plan.workload, plan.cluster, settings, DEFAULT).peak_memory_bytes
    return None


def _neighbours() -> int:
    return from_all_ranks(socket.gethostname()).count(socket.gethostname())

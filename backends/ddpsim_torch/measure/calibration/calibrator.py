"""`ddpsim.calibrate`."""

import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ddpsim.data.checks import check_number
from ddpsim.data.cluster import Backend, Cluster
from ddpsim.data.overheads import CollectiveKind, Reduction, contention_field
from ddpsim.errors import InputError
from ddpsim_torch.base.devices import clock_for, device_name, gpu_of, on_device
from ddpsim_torch.base.groups import from_all_ranks, mean_over_ranks
from ddpsim_torch.base.progress import report_progress
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.launch.environment import DEFAULT_TIMEOUT_S
from ddpsim_torch.launch.launcher import run_on_ranks
from ddpsim_torch.launch.messages import Device
from ddpsim_torch.measure.calibration.overheads import measure_ddp_costs
from ddpsim_torch.measure.calibration.probe import Start, probe_for
from ddpsim_torch.measure.calibration.sweep import FULL, LIGHT, Effort, Sweep
from ddpsim_torch.measure.calibration.unit_costs import measure_unit_costs

DEFAULT_BUDGET_S = 22.0
MAX_PASSES = 9
_WINDOW_S = 0.1
"""Ranks are compared over about the time between the points at which a step makes them wait for each other."""

_Collectives = dict[CollectiveKind, tuple[Start, Effort]]


def calibrate(
    *,
    group: dist.ProcessGroup | None = None,
    budget_s: float = DEFAULT_BUDGET_S,
    nproc: int | None = None,
    link: str | None = None,
    device: Device = "auto",
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> Cluster:
    """Measures the initialised process group. All its ranks call this and get the same Cluster.

    It repeats its sweep for up to `budget_s`, and always finishes the first pass. With `nproc` it starts that many
    local ranks instead, behind a `link` such as "1gbit" if one is given, and `timeout_s` bounds their waits.

    Example:
        cluster = ddpsim.calibrate()  # on every rank, after init_process_group
        if torch.distributed.get_rank() == 0:
            cluster.save("cluster.json")
    """
    check_number("budget_s", budget_s, high=3600, unit=" of seconds")
    if nproc is None and link is None and dist.is_initialized():
        return calibrate_on_rank(group=group, budget_s=budget_s)
    if group is not None:
        raise InputError("group names ranks that already run, and nproc starts new ones; give one of the two")
    function = partial(calibrate_on_rank, budget_s=budget_s, link=link)
    return run_on_ranks(function, nproc=nproc, link=link, device=device, timeout_s=timeout_s)[0]


def calibrate_on_rank(
    *, group: dist.ProcessGroup | None = None, budget_s: float = DEFAULT_BUDGET_S, link: str | None = None
) -> Cluster:
    backend, device = _backend_and_device(group)
    with on_device(device):
        return _measured(group, backend, device, budget_s, link)


def _measured(
    group: dist.ProcessGroup | None, backend: Backend, device: torch.device, budget_s: float, link: str | None
) -> Cluster:
    start_s = time.perf_counter()
    probe = probe_for(device)

    def go_on() -> bool:
        spent_s = mean_over_ranks([time.perf_counter() - start_s], device, group)[0]
        report_progress("Calibrating", min(int(100 * spent_s / max(budget_s, 1e-9)), 99), 100)
        return spent_s < budget_s

    go_on()
    with torch.enable_grad():
        ddp_costs = measure_ddp_costs(clock_for(device), group)
        if go_on():
            before_s = time.perf_counter()
            ddp_costs = replace(ddp_costs, units=measure_unit_costs(device, group, ddp_costs.copy_in))
            start_s += time.perf_counter() - before_s  # mostly imports, which are not to shorten the sweeps
    stock, own = (
        {kind: Sweep(start, effort, probe, device, group) for kind, (start, effort) in collectives.items()}
        for collectives in (_backend_collectives(group, backend), _own_collectives(group, device))
    )
    operations_s: list[float] = []
    for done in range(MAX_PASSES):
        if not go_on() and done:
            break
        for sweeps in (stock, own):
            operations_s.append(probe.compute(_WINDOW_S))
            for sweep in sweeps.values():
                sweep.run_pass(go_on)
    report_progress("Calibrating", 100, 100)

    # One all-gather, which under NCCL connects a ring and not every pair of ranks.
    hosts, windows, names = zip(
        *from_all_ranks((socket.gethostname(), operations_s, device_name(device)), group), strict=True
    )
    own_launch_s = ddp_costs.launch_s + ddp_costs.own_launch_s
    return Cluster(
        name=f"{names[0]} with {backend}" + (f" over {link}" if link else ""),
        world_size=dist.get_world_size(group),
        backend=backend,
        device=names[0] if backend == "nccl" else None,
        ranks_per_node=_ranks_per_node(hosts, backend),
        **_measurements(stock, ddp_costs.launch_s),
        ddp_costs=ddp_costs,
        deterministic=Reduction(**_measurements(own, own_launch_s)),
        rank_skew=_skew(windows, lasting=backend == "nccl"),
        spread=stock["all_reduce"].spread(),
        source=f"calibrated with torch {torch.__version__}",
    )


def _backend_collectives(group: dist.ProcessGroup | None, backend: Backend) -> _Collectives:
    """Gloo's reduce-scatter is its all-reduce, and only FSDP2 uses its all-gather, which there overlaps nothing."""
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    # Torch 2.13 renamed the two.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

    def started(call: Callable[..., Any], *tensors: Tensor) -> Future[Tensor]:
        future: Future[Tensor] = call(*tensors, group=group, async_op=True).get_future()
        return future

    def all_gather(flat: Tensor) -> Future[Tensor]:
        return started(gather, flat, flat.view(world_size, -1)[rank])

    def reduce_scatter(flat: Tensor) -> Future[Tensor]:
        return started(scatter, flat.view(world_size, -1)[rank], flat)

    collectives: _Collectives = {"all_reduce": (partial(started, dist.all_reduce), FULL)}
    if backend == "gloo":
        return collectives | {"all_gather": (all_gather, LIGHT._replace(sees_contention=False))}
    return collectives | {"reduce_scatter": (reduce_scatter, LIGHT), "all_gather": (all_gather, LIGHT)}


def _own_collectives(group: dist.ProcessGroup | None, device: torch.device) -> _Collectives:
    """What deterministic mode and the sharded step run."""
    communicator = Communicator(group, device)
    return {
        "all_reduce": (partial(communicator.all_reduce, count=communicator.size), FULL),
        "reduce_scatter": (partial(communicator.reduce_scatter, count=communicator.size), LIGHT),
        "all_gather": (communicator.all_gather, LIGHT),
    }


def _measurements(sweeps: dict[CollectiveKind, Sweep], launch_s: float) -> dict[str, Any]:
    """As the fields of a `Reduction`."""
    fields: dict[str, Any] = {}
    for kind, sweep in sweeps.items():
        fields[kind] = sweep.times()
        fields[contention_field(kind)] = sweep.contention(launch_s)
    return fields


def _backend_and_device(group: dist.ProcessGroup | None) -> tuple[Backend, torch.device]:
    if dist.get_rank(group) < 0:
        raise InputError("this rank is not in the group; call calibrate on the group's own ranks")
    config = dist.get_backend_config(group)
    if "nccl" in config and torch.cuda.is_available():
        return "nccl", gpu_of(group or dist.group.WORLD)
    if "gloo" not in config:
        raise InputError(f"the process group's backend is {config!r}; ddpsim measures Gloo and NCCL")
    return "gloo", torch.device("cpu")


def _ranks_per_node(hosts: tuple[str, ...], backend: str) -> int | None:
    """Gloo ranks under one host name may sit in network namespaces with a link each, so that says nothing."""
    return None if backend == "gloo" and len(set(hosts)) == 1 else max(Counter(hosts).values())


def _skew(windows: tuple[list[float], ...], *, lasting: bool) -> float:
    """How much longer the slowest rank of a window takes than the average.

    A GPU that is slower stays so. A CPU that is slower throughout one calibration need not be by the time of a step.
    """
    relative = [[seconds / (1 if lasting else statistics.median(rank)) for seconds in rank] for rank in windows]
    return max(statistics.median(max(each) / statistics.fmean(each) for each in zip(*relative, strict=True)) - 1, 0.0)

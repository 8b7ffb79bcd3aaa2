"""Measures the work around the collectives: the device's copies, and the host's hooks and launches."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpsim.data.curve import Curve
from ddpsim.data.overheads import DdpCosts
from ddpsim.units import MIB
from ddpsim_torch.base.devices import Clock
from ddpsim_torch.base.groups import mean_over_ranks
from ddpsim_torch.measure.calibration.probe import hold_back
from ddpsim_torch.runtime.ddp.runtime import install_hook

_COPY_SIZES_BYTES = (2**10, 2**16, 2**20, 2**23)
_POOL_BYTES = 2**25
"""Copies walk through this much memory, so that they find the caches as cold as in a real step."""
_TENSORS = 24
_ROUNDS = 5
_WARM_UP_ROUNDS = {"cpu": 2, "cuda": 11}
"""DDP rebuilds its buckets in the second step. On CUDA its statistics wait for the device in the first ten."""
_QUEUEING_COPIES_S = 3e-3


def measure_ddp_costs(clock: Clock, group: dist.ProcessGroup | None) -> DdpCosts:
    gradients, bucket = (torch.ones(_POOL_BYTES // 4, dtype=torch.float32, device=clock.device) for _ in range(2))
    copy_in = _copy_times(clock, gradients, bucket, lambda gradient, view: torch.mul(gradient, 0.5, out=view))
    copy_back = _copy_times(clock, gradients, bucket, Tensor.copy_)
    host = _host_costs(clock.device, group)
    copy_in, copy_back, host_s = (
        mean_over_ranks(each, clock.device, group) for each in (copy_in, copy_back, list(host.values()))
    )
    return DdpCosts(
        copy_in=Curve(points=tuple(zip(_COPY_SIZES_BYTES, copy_in, strict=True))),
        copy_back=Curve(points=tuple(zip(_COPY_SIZES_BYTES, copy_back, strict=True))),
        units=None,  # the calibrator measures those if it has the time
        **{name: max(seconds, 0.0) for name, seconds in zip(host, host_s, strict=True)},
    )


def _copy_times(clock: Clock, gradients: Tensor, bucket: Tensor, copy: Callable[[Tensor, Tensor], Any]) -> list[float]:
    def once(size_bytes: int) -> float:
        count = min(_POOL_BYTES // size_bytes, 64)
        pairs = list(zip(*(pool.view(count, -1)[:, : size_bytes // 4] for pool in (gradients, bucket)), strict=True))
        hold_back(clock.device, _QUEUEING_COPIES_S)
        started = clock.now()
        for gradient, view in pairs:
            copy(gradient, view)
        return clock.elapsed_s(started, clock.now()) / count

    rounds = [[once(size_bytes) for size_bytes in _COPY_SIZES_BYTES] for _ in range(_ROUNDS)]
    return [statistics.median(times_s) for times_s in zip(*rounds, strict=True)]


class _Scalars(nn.Module):
    """So little work that what DDP adds to it is all the host's."""

    def __init__(self, device: torch.device, *, unused: bool = False, buffers: bool = False) -> None:
        super().__init__()
        # DDP prints a warning when it searches and finds nothing.
        self.unused = nn.Parameter(torch.ones(1, device=device), requires_grad=unused)
        self.weights = nn.ParameterList(torch.ones(1, device=device) for _ in range(_TENSORS))
        for number in range(_TENSORS * buffers):
            self.register_buffer(f"buffer{number}", torch.ones(1, device=device))

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = x + weight
        return x


class _HostTimes(NamedTuple):
    forward_s: float
    backward_s: float
    """Up to the point where DDP starts to wait."""


def _host_costs(device: torch.device, group: dist.ProcessGroup | None) -> dict[str, float]:
    """By the names of `DdpCosts`. Each is the difference between two ways to run real DDP on a tiny model."""

    def ddp(*, unused: bool = False, buffers: bool = False, **keywords: Any) -> DistributedDataParallel:
        model = _Scalars(device, unused=unused, buffers=buffers)
        return DistributedDataParallel(model, process_group=group, find_unused_parameters=unused, **keywords)

    modules = {
        "plain": _Scalars(device),
        "hooked": _Scalars(device),
        "default": ddp(),
        "searching": ddp(unused=True),
        "buffers": ddp(buffers=True),
        **{name: ddp(bucket_cap_mb=1 / MIB) for name in ("per tensor", "deterministic", "fine")},
    }
    for weight in modules["hooked"].parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda _: None)
    trained = [f"weights.{number}" for number in reversed(range(_TENSORS))]
    install_hook(cast(DistributedDataParallel, modules["deterministic"]), deterministic=True)
    install_hook(cast(DistributedDataParallel, modules["fine"]), deterministic=False, groups=[trained])

    warm_up = _WARM_UP_ROUNDS[device.type]
    rounds = [[_host_times(module, device, group) for module in modules.values()] for _ in range(warm_up + _ROUNDS)]
    forward_s, backward_s = (dict(zip(modules, each, strict=True)) for each in np.median(rounds[warm_up:], axis=0).T)

    def each(times_s: dict[str, float], name: str, without: str) -> float:
        return float(times_s[name] - times_s[without]) / _TENSORS

    python_hook_s = max(each(backward_s, "hooked", "plain"), 0.0)
    return {
        "launch_s": each(backward_s, "per tensor", "default"),
        "search_s": each(forward_s, "searching", "default"),
        "step_s": float(forward_s["default"] - forward_s["plain"]),
        "buffer_s": each(forward_s, "buffers", "default"),
        # On a CPU this is a part of the copy's own time.
        "copy_launch_s": each(backward_s, "default", "plain") * (device.type != "cpu"),
        "python_hook_s": python_hook_s,
        "fine_s": each(backward_s, "fine", "default"),
        "own_launch_s": each(backward_s, "deterministic", "per tensor") - python_hook_s,
    }


def _host_times(module: nn.Module, device: torch.device, group: dist.ProcessGroup | None) -> _HostTimes:
    stamps_s: list[float] = []
    # On a CPU the threads that a collective wakes may take the core, which the sweeps count. So only this thread's
    # own time counts here. A GPU's backward runs on another thread, but nothing disturbs it.
    now = time.thread_time if device.type == "cpu" else time.perf_counter
    x = torch.ones(1, device=device, requires_grad=True)
    first = x * 1  # made before the model's own nodes, so its gradient is passed on after theirs
    x.register_hook(lambda _: stamps_s.append(now()))
    module.zero_grad()
    mean_over_ranks([0.0], device, group)
    start_s = now()
    loss = module(first)
    middle_s = now()
    loss.backward()
    return _HostTimes(middle_s - start_s, stamps_s[0] - middle_s)

"""Measures what FSDP2 adds around its collectives, by running it on tiny layers with collectives that send nothing."""

import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from ddpsim.data.curve import Curve
from ddpsim.data.overheads import UnitCosts
from ddpsim.units import MIB
from ddpsim_torch.base.groups import mean_over_ranks
from ddpsim_torch.comm.executors import resolved_group

_UNITS, _FEW, _MANY, _ROUNDS = 2, 1, 9, 5
_CALLS = 3 * _UNITS
"""Each unit is gathered twice and reduced once."""
_LARGE_BYTES = 4 * MIB


class _Unit(nn.Module):
    def __init__(self, count: int, elements: int, device: torch.device) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(elements, dtype=torch.float32, device=device) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = x + weight[0]
        return x


class _SendsNothing:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, **_: object) -> None:
        output_tensor.zero_()  # as the real one would, it writes to the fresh memory


class _Added(NamedTuple):
    """To the plain model's step."""

    call_s: float
    clip_s: float
    optimizer_s: float
    looping_optimizer_s: float


def measure_unit_costs(device: torch.device, group: dist.ProcessGroup | None, copy_in: Curve) -> UnitCosts | None:
    """None on one rank, where FSDP2 takes another path."""
    group = resolved_group(group)
    if group.size() == 1:
        return None
    mesh = DeviceMesh.from_group(group, device.type)
    few, many = (_added(mesh, device, count, group.size()) for count in (_FEW, _MANY))
    parameter_s, *updates_s = ((more - less) / (_MANY - _FEW) for more, less in zip(many, few, strict=True))
    copies = 1.0
    if device.type == "cpu":  # a GPU's allocator keeps its memory, so there a copy is a copy
        # The simulator counts the shard and the whole for each gather, and the whole for the reduction.
        counted_s = 2 * copy_in.at(_LARGE_BYTES // group.size()) + 3 * copy_in.at(_LARGE_BYTES)
        copies = 3 * (_added(mesh, device, _FEW, _LARGE_BYTES // 4).call_s - few.call_s) / counted_s
    measured = [few.call_s - _FEW * parameter_s, parameter_s, *(each / _UNITS for each in updates_s), copies]
    *means_s, copies = mean_over_ranks(measured, device, group)
    names = ("unit_s", "parameter_s", *_Added._fields[1:])
    costs_s = {name: max(seconds, 0.0) for name, seconds in zip(names, means_s, strict=True)}
    return UnitCosts(**costs_s, copies=min(max(copies, 1.0), 100.0))


def _added(mesh: DeviceMesh, device: torch.device, count: int, elements: int) -> _Added:
    plain, sharded = (nn.Sequential(*(_Unit(count, elements, device) for _ in range(_UNITS))) for _ in range(2))
    for module in (*sharded, sharded):
        unit: Any = fully_shard(module, mesh=mesh)
        unit.set_custom_all_gather(_SendsNothing())
        unit.set_custom_reduce_scatter(_SendsNothing())
    models = [
        (model, [torch.optim.AdamW(model.parameters(), foreach=each) for each in (True, False)])
        for model in (plain, sharded)
    ]
    _, *rounds = ([_step_s(*each, device) for each in models] for _ in range(1 + _ROUNDS))
    passes_s, *updates_s = (statistics.median(own[k] - base[k] for base, own in rounds) for k in range(4))
    return _Added(passes_s / _CALLS, *updates_s)


def _step_s(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], device: torch.device) -> list[float]:
    """Of the passes, clipping and each optimizer, on the host. A GPU's backward runs on another thread."""
    now = time.thread_time if device.type == "cpu" else time.perf_counter
    model.zero_grad()
    stamps_s = [now()]
    model(torch.ones(1, device=device, requires_grad=True)).backward()
    stamps_s.append(now())
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    stamps_s.append(now())
    for optimizer in optimizers:
        optimizer.step()
        stamps_s.append(now())
    return [end_s - start_s for start_s, end_s in pairwise(stamps_s)]

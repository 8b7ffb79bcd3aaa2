"""What sharding and peak memory need to know of a step: a survey's positions as seconds, and its storages as bytes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ddpsim.data.model import Activations, FrozenWeight, Levels, OptimizerState, Submodule
from ddpsim_torch.base.parameters import dtype_name
from ddpsim_torch.base.torch_internals import tree_leaves
from ddpsim_torch.base.training_state import is_elementwise, is_shardable, optimized_tensors
from ddpsim_torch.measure.survey import Allocation, Survey, listed_modules

MAX_STRETCHES = 64
"""Each phase's activations are kept as the peak and the last level of this many stretches."""


@dataclass(frozen=True)
class Timing:
    """A survey's positions as seconds from the start of their phase."""

    forward_s: Callable[[int], float]
    backward_s: Callable[[int], float]


def timing_of(
    survey: Survey, forward_s: float, backward_s: float, marks_s: Mapping[int, float], ready_s: Mapping[int, float]
) -> Timing:
    turn = survey.turn or 0
    forward = {position: at_s for position, at_s in marks_s.items() if position < turn}
    backward = {position: at_s - forward_s for position, at_s in marks_s.items() if turn < position < survey.end}
    backward |= {position: ready_s[index] for index, position in survey.arrivals.items() if index in ready_s}
    return Timing(_interpolated(forward, 0, turn, forward_s), _interpolated(backward, turn, survey.end, backward_s))


def _interpolated(known_s: Mapping[int, float], first: int, last: int, total_s: float) -> Callable[[int], float]:
    positions, times_s = np.array(sorted({**known_s, first: 0.0, last: total_s}.items())).T.copy()
    times_s = np.maximum.accumulate(times_s.clip(0.0, total_s))
    return lambda position: min(float(np.interp(position, positions, times_s)), total_s)


def first_reads(survey: Survey, names: Sequence[str]) -> list[int]:
    """For each parameter. One that no operator was seen to read, as in a fused kernel, goes with its neighbours."""
    owners = [name.rpartition(".")[0] for name in names]
    by_owner: dict[str, int] = {}
    for index, position in survey.first_reads.items():
        by_owner.setdefault(owners[index], position)
    positions = [0]
    for index, owner in enumerate(owners):
        positions.append(survey.first_reads.get(index, by_owner.get(owner, positions[-1])))
    return positions[1:]


def submodules_of(
    model: nn.Module, parameters: Sequence[nn.Parameter], survey: Survey, timing: Timing
) -> tuple[Submodule, ...]:
    indices = {parameter: index for index, parameter in enumerate(parameters)}
    submodules = []
    for name, module in listed_modules(model).items():
        own = [indices[parameter] for parameter in module.parameters() if parameter in indices]
        forward: Sequence[int] = survey.forward_spans.get(module, ())
        if not survey.forward_spans:  # compiled modules take no hooks, and only their weights tell
            forward = [survey.first_reads[index] for index in own if index in survey.first_reads]
        backward = [survey.arrivals[index] for index in own if index in survey.arrivals]
        if (entry := survey.backward_entries.get(module)) is not None:
            left = [position for position in survey.input_gradients.get(module, ()) if position >= entry]
            backward = [entry, *(backward or left[:1])]
        submodules.append(
            Submodule(
                name=name,
                kind=type(module).__name__,
                forward_s=(timing.forward_s(min(forward)), timing.forward_s(max(forward))) if forward else None,
                backward_s=(timing.backward_s(min(backward)), timing.backward_s(max(backward))) if backward else None,
            )
        )
    return tuple(submodules)


def aliases_of(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """The other names of each tied parameter, under its first."""
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return {first: tuple(others) for first, *others in names.values() if others}


def frozen_weights(model: nn.Module, trained: set[str]) -> tuple[FrozenWeight, ...]:
    aliases = aliases_of(model)
    return tuple(
        FrozenWeight(
            name=name,
            size_bytes=each.numel() * each.element_size(),
            dtype=dtype_name(each.dtype),
            aliases=aliases.get(name, ()),
        )
        for name, each in model.named_parameters()
        if name not in trained and not nn.parameter.is_lazy(each)
    )


def activations_of(survey: Survey, timing: Timing, *, saw_backward: bool) -> Activations:
    """Where only the model's forward was surveyed, the loss and backward's temporaries are allowed for."""
    turn, end = survey.turn or 0, survey.end
    counted = [each for each in survey.allocations if each.counts and each.born <= end]
    resident_bytes = sum(each.size_bytes for each in counted if is_resident(each, end))
    passing = [each for each in counted if not is_resident(each, end)]
    levels = _levels(passing, end)
    if not saw_backward:
        # An operator in backward holds the gradients of its output and of its input; the loss keeps a copy of its own.
        largest = np.zeros(end + 2, dtype=np.int64)
        for each in passing:
            if not each.is_cast:
                place = min(each.freed or turn, end) if (each.freed or end) > turn else end + 1
                largest[place] = max(largest[place], each.size_bytes)
        levels[turn + 1 :] += 2 * np.maximum.accumulate(largest[end:turn:-1])[::-1]
        levels[turn] += 3 * survey.output_bytes
    return Activations(
        forward=thinned(levels, [0, *sorted(survey.first_reads.values()), turn], timing.forward_s),
        backward=thinned(levels, [turn, *sorted(survey.arrivals.values()), end], timing.backward_s),
        resident_bytes=resident_bytes,
        cast_bytes=sum(each.size_bytes for each in passing if each.is_cast and each.born < turn < (each.freed or end)),
    )


def is_resident(allocation: Allocation, end: int) -> bool:
    return allocation.is_input and (allocation.freed is None or allocation.freed > end)


def _levels(allocations: Sequence[Allocation], end: int) -> np.ndarray:
    """The bytes alive at each position up to `end`."""
    changes = np.zeros(end + 2, dtype=np.int64)
    for each in allocations:
        changes[each.born] += each.size_bytes
        changes[min(each.freed or end + 1, end + 1)] -= each.size_bytes
    return changes.cumsum()[:-1]


def thinned(levels: np.ndarray, boundaries: list[int], time_s: Callable[[int], float]) -> Levels:
    last = len(boundaries) - 1
    kept = sorted({boundaries[place * last // MAX_STRETCHES] for place in range(MAX_STRETCHES + 1)})
    peaks = [start + int(levels[start : stop + 1].argmax()) for start, stop in pairwise(kept)]
    return tuple((time_s(position), int(levels[position])) for position in sorted({*kept, *peaks}))


def optimizer_state(optimizers: Sequence[Optimizer], survey: Survey | None) -> OptimizerState | None:
    """After a step. `survey` has seen that step after its backward, or else the temporaries follow from the kind."""
    if not optimizers:
        return None
    temporary_bytes = max(map(_usual_temporary_bytes, optimizers))
    if survey is not None:
        made = [each for each in survey.allocations if each.counts and not each.is_input and each.born > survey.end]
        temporary_bytes = int(_levels(made, survey.position).max())
    return OptimizerState(
        name=type(optimizers[0]).__name__,
        state_bytes=sum(
            tensor.numel() * tensor.element_size() for each in optimizers for tensor in state_tensors(each)
        ),
        temporary_bytes=temporary_bytes,
        elementwise=all(map(is_elementwise, optimizers)),
        loops=any(map(_loops, optimizers)),
        shardable=all(map(is_shardable, optimizers)),
    )


def state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(list(optimizer.state.values())) if isinstance(leaf, torch.Tensor)]


def _usual_temporary_bytes(optimizer: Optimizer) -> int:
    """Adam's: one denominator for all tensors at once on a GPU, and three tensors' worth in the CPU's loop."""
    tensors = [tensor for tensor in optimized_tensors(optimizer) if tensor.requires_grad]
    settings = optimizer.param_groups[0]
    if not tensors or settings.get("fused") or isinstance(optimizer, torch.optim.SGD):
        return 0
    sizes_bytes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    return min(3 * max(sizes_bytes), 2 * sum(sizes_bytes)) if _loops(optimizer) else sum(sizes_bytes)


def _loops(optimizer: Optimizer) -> bool:
    settings, first = optimizer.param_groups[0], next(iter(optimized_tensors(optimizer)), None)
    if first is None or settings.get("fused") or isinstance(optimizer, torch.optim.SGD):
        return False
    return first.is_cpu if settings.get("foreach", False) is None else not settings.get("foreach")

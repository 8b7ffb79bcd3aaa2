"""A deep model's step from a trace of a few of its layers.

Of each stack, the first and the last layer are run, and one *exemplar* for each kind of layer between them. The rest
are skipped. The whole step is then the trace with each exemplar's stretch of forward and backward repeated, once for
every layer of its kind.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf
from typing import Any

import numpy as np
from torch import Tensor, nn

from ddpsim.data.gpus import Gpu
from ddpsim.data.model import Activations, Submodule
from ddpsim.data.workload import Gradient, Workload
from ddpsim_torch.base.module_hooks import tensors_in
from ddpsim_torch.base.parameters import buffer_sizes_of, ddp_buffers, ddp_parameters, gradients_of
from ddpsim_torch.measure import anatomy
from ddpsim_torch.measure.estimation.operator_trace import OperatorTrace
from ddpsim_torch.measure.estimation.roofline import Roofline
from ddpsim_torch.measure.survey import Allocation, listed_modules

_LAYER_NUMBER = re.compile(r"(layer|block)_?(idx|id|index|num|number)|idx|index")
_INDEX = re.compile(r"\.\d+\b")


def kind_of(layer: nn.Module) -> object:
    """Equal for layers that run the same operators: their classes, shapes and settings, apart from their numbers."""
    settings = [
        (name, type(module), key, value)
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, int | str | None) and not _LAYER_NUMBER.fullmatch(key)
    ]
    return (*settings, *((name, each.shape, each.requires_grad) for name, each in layer.named_parameters()))


@contextmanager
def skipping(stack: nn.ModuleList, kept: Sequence[int]) -> Iterator[None]:
    """The other layers hand on their input. They keep their places, since models look settings up by index."""
    extras: list[Any] = []

    def remember_extras(_layer: nn.Module, _inputs: object, output: Any) -> None:
        extras[:] = [] if isinstance(output, Tensor) else [output[1:]]

    with ExitStack() as undo:
        for index, layer in enumerate(list(stack)):
            if index in kept[:-1]:
                undo.enter_context(layer.register_forward_hook(remember_extras))
            elif index not in kept:
                undo.callback(stack.__setitem__, index, layer)
                stack[index] = _Skipped(layer, extras)
        undo.enter_context(stack[-1].register_forward_pre_hook(lambda *_: extras.clear()))
        yield


class _Skipped(nn.Module):
    def __init__(self, layer: nn.Module, extras: list[Any]) -> None:
        super().__init__()
        vars(self).update(_skipped=layer, _extras=extras)  # not as a child, whose parameters would count

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_skipped"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = next(tensors_in((args, kwargs)))
        return (hidden, *self._extras[0]) if self._extras else hidden


class WholeModel:
    """What a workload says of the model itself, with all of its layers."""

    def __init__(self, model: nn.Module) -> None:
        aliases = anatomy.aliases_of(model)
        self.gradients = [replace(each, aliases=aliases.get(each.name, ())) for each in gradients_of(model)]
        self.frozen = anatomy.frozen_weights(model, {each.name for each in self.gradients})
        self.module_kinds = {name: type(module).__name__ for name, module in listed_modules(model).items()}
        self.buffer_sizes_bytes, self.buffer_count = buffer_sizes_of(model), len(ddp_buffers(model))

    def store_in_float32(self) -> None:
        """For a model that computes with 16-bit copies of master weights."""

        def widened(each: Any) -> Any:
            return replace(each, size_bytes=2 * each.size_bytes, dtype="float32") if each.dtype == "bfloat16" else each

        self.gradients, self.frozen = list(map(widened, self.gradients)), tuple(map(widened, self.frozen))


@dataclass(frozen=True)
class _TracedStack:
    """The positions of the layers that ran, by their names in forward's order."""

    forward: dict[str, range]
    backward: dict[str, range]


class TracedLayers:
    """A trace, by positions and names alone. Make it while the other layers are still skipped."""

    def __init__(
        self, model: nn.Module, trace: OperatorTrace, stacks: Sequence[Sequence[str]], gpu: Gpu, roofline: Roofline
    ) -> None:
        """`stacks` has the names of the layers that ran."""
        self._turn, self._end = trace.turn or 0, trace.end
        self._stacks = [_TracedStack(*layer_ranges(model, trace, names)) for names in stacks]
        names, parameters = zip(*ddp_parameters(model), strict=True)
        self._reads = dict(zip(names, anatomy.first_reads(trace, names), strict=True))
        self._arrivals = {names[index]: position for index, position in trace.arrivals.items()}
        in_positions = anatomy.Timing(float, float)
        self._modules = {each.name: each for each in anatomy.submodules_of(model, parameters, trace, in_positions)}

        self._work = np.zeros((self._end + 1, 2))
        """At each position, the device's and the host's seconds."""
        self._flops = np.zeros(self._end + 1)
        for each in trace.operators:
            if each.kernel is not None:
                recomputes_scores = each.kernel.kind == "attention" and each.name.endswith("backward")
                self._flops[each.position] = each.kernel.flops * (4 / 5 if recomputes_scores else 1)
                host_s = roofline.host_s(each.kernel, from_python=each.from_python)
                self._work[each.position] = roofline.device_s(each.kernel, gpu), host_s
        counted = [each for each in trace.allocations if each.counts and each.born <= self._end]
        self._resident_bytes = sum(each.size_bytes for each in counted if anatomy.is_resident(each, self._end))
        kept_until = self._shared_inputs(trace)
        self._passing = [
            (
                each.born,
                max(min((each.freed or inf) - 1, self._end), kept_until.get(each, 0)),
                each.size_bytes,
                each.is_cast,
            )
            for each in counted
            if not anatomy.is_resident(each, self._end)
        ]
        """Each storage's first and last position, its size, and whether it is a weight's cast."""

    def _shared_inputs(self, trace: OperatorTrace) -> dict[Allocation, int]:
        """What all layers of a stack read, such as T5's position bias, must not be freed by each repeat of one."""
        kept_until = {}
        for stack in self._stacks:
            (first, *_), (*_, last) = stack.forward, stack.forward.values()
            for operator in trace.operators:
                for each in operator.reads if operator.position in last else ():
                    if each.born < stack.forward[first].stop and (each.freed or 0) > self._turn:
                        kept_until[each] = stack.backward[first].start
        return kept_until

    def flops(self, exemplars: Mapping[str, str]) -> float:
        return float(self._flops[self._laid_out(exemplars)[0]].sum())

    def repeated(self, traced: Workload, whole: WholeModel, exemplars: Mapping[str, str]) -> Workload:
        """The whole model's step. `exemplars` names one for each layer between a stack's first and last, in order."""
        order, locate = self._laid_out(exemplars)
        device_s, host_s = np.concatenate([np.zeros((1, 2)), self._work[order].cumsum(axis=0)]).T.tolist()
        turn, end = locate("")[1](self._turn), len(order) - 1

        def backward_s(times_s: list[float], position: int) -> float:
            return max(times_s[position] - times_s[turn], 0.0)

        timed: list[tuple[int, Gradient]] = []
        reads = []
        for gradient in whole.gradients:
            name, moved = locate(gradient.name)
            reads.append(read := moved(self._reads[name]))
            if name not in self._arrivals:
                timed.append((end + 1, replace(gradient, unused=True, needed_s=device_s[read])))
                continue
            arrival = moved(self._arrivals[name])
            times = {"ready_s": backward_s(device_s, arrival), "host_ready_s": backward_s(host_s, arrival)}
            times |= {"needed_s": device_s[read], "host_needed_s": host_s[read]}
            timed.append((arrival, replace(gradient, **times)))  # type: ignore[arg-type]
        timed.sort(key=lambda each: each[0])

        modules = []
        for full_name, kind in whole.module_kinds.items():
            name, moved = locate(full_name)
            spans: list[Any] = [self._modules[name].forward_s, self._modules[name].backward_s]
            forward, backward = (sorted(moved(int(position)) for position in span or ()) for span in spans)
            forward_span = (device_s[forward[0]], device_s[forward[1]]) if forward else None
            backward_span = (backward_s(device_s, backward[0]), backward_s(device_s, backward[1])) if backward else None
            modules.append(Submodule(name=full_name, kind=kind, forward_s=forward_span, backward_s=backward_span))

        levels, casts = (self._levels(order, Counter(exemplars.values()), only_casts) for only_casts in (False, True))
        arrivals = [position for position, _ in timed if position <= end]
        assert traced.host is not None
        return replace(
            traced,
            forward_s=device_s[turn],
            backward_s=backward_s(device_s, -1),
            host=replace(traced.host, forward_s=host_s[turn], backward_s=backward_s(host_s, -1)),
            gradients=tuple(gradient for _, gradient in timed),
            modules=tuple(modules),
            frozen=whole.frozen,
            buffer_sizes_bytes=whole.buffer_sizes_bytes,
            buffer_count=whole.buffer_count,
            activations=Activations(
                forward=anatomy.thinned(levels, [0, *sorted(reads), turn], device_s.__getitem__),
                backward=anatomy.thinned(levels, [turn, *arrivals, end], lambda at: backward_s(device_s, at)),
                resident_bytes=self._resident_bytes,
                cast_bytes=int(casts[turn]),
            ),
        )

    def _laid_out(
        self, exemplars: Mapping[str, str]
    ) -> tuple[np.ndarray, Callable[[str], tuple[str, Callable[[int], int]]]]:
        """The trace's position at each of the whole step's; and for a name, its name in the trace and its positions."""
        swaps: list[tuple[range, list[tuple[str, range]]]] = []
        for stack in self._stacks:
            layers = [(layer, exemplar) for layer, exemplar in exemplars.items() if exemplar in stack.forward]
            for ranges, in_order in ((stack.forward, layers), (stack.backward, layers[::-1])):
                if between := sorted(list(ranges.values())[1:-1], key=lambda span: span.start):
                    pieces = [(layer, ranges[exemplar]) for layer, exemplar in in_order]
                    swaps.append((range(between[0].start, between[-1].stop), pieces))
        parts, start = [], 0
        for replaced, pieces in sorted(swaps, key=lambda swap: swap[0].start):
            parts += [("", range(start, replaced.start)), *pieces]
            start = replaced.stop
        parts.append(("", range(start, self._end + 1)))

        shifts: dict[str, list[tuple[range, int]]] = {}
        length = 0
        for layer, span in parts:
            shifts.setdefault(layer, []).append((span, length - span.start))
            length += len(span)

        def locate(name: str) -> tuple[str, Callable[[int], int]]:
            layer = next((name[: found.end()] for found in _INDEX.finditer(name) if name[: found.end()] in shifts), "")

            def moved(position: int) -> int:
                # A position that is in no piece, as where the next exemplar starts, goes to the end of the one before.
                for span, shift in (*shifts[layer], *shifts[""]):
                    if span.start <= position <= span.stop:
                        return min(position + shift, length - 1)
                span, shift = max((s for s in shifts[""] if s[0].start <= position), key=lambda s: s[0].start)
                return span.stop + shift

            return exemplars.get(layer, "") + name[len(layer) :], moved

        return np.concatenate([np.arange(span.start, span.stop) for _, span in parts]), locate

    def _levels(self, order: np.ndarray, repeats: Counter[str], only_casts: bool) -> np.ndarray:
        """The bytes alive at each position.

        What layers hand to each other is freed by the next one, in its own repeated stretch. What forward makes and
        outlives the stack, as autocast's copies do, is freed once for each repeat of the layer that made it.
        """
        copies, stack_at = np.ones(self._end + 1, dtype=np.int64), np.full(self._end + 1, -1)
        for number, stack in enumerate(self._stacks):
            for ranges in (stack.forward, stack.backward):
                for place, (name, span) in enumerate(ranges.items()):
                    stack_at[span.start : span.stop] = number
                    copies[span.start : span.stop] = repeats[name] if 0 < place < len(ranges) - 1 else 1
        first, last, sizes, is_cast = np.array(self._passing, dtype=np.int64).T
        sizes = sizes * is_cast if only_casts else sizes
        made, freed = np.zeros((2, self._end + 1), dtype=np.int64)
        np.add.at(made, first, sizes)
        outlives = (stack_at[first] != stack_at[last]) & (first < self._turn)
        np.add.at(freed, last, np.where(outlives, sizes * copies[first], sizes))
        levels: np.ndarray = np.maximum((made - freed)[order].cumsum() + freed[order], 0)
        return levels


def layer_ranges(
    model: nn.Module, trace: OperatorTrace, names: Sequence[str]
) -> tuple[dict[str, range], dict[str, range]]:
    """The positions of each of a stack's layers that ran, in forward and in backward. Each reaches to the next."""
    layers = [model.get_submodule(name) for name in names]
    starts = [*(trace.forward_spans[layer][0] for layer in layers), trace.forward_spans[layers[-1]][1] + 1]
    entries = [trace.backward_exit(layers[0]), *(trace.backward_entries.get(layer, trace.end) for layer in layers)]
    return (
        {name: range(start, stop) for name, (start, stop) in zip(names, pairwise(starts), strict=True)},
        {name: range(start, stop) for name, (stop, start) in zip(names, pairwise(entries), strict=True)},
    )

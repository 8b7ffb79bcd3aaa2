"""What a recording needs from a model under FSDP2: its step without FSDP2's own work, and where that work went.

The workload is that of one rank with the whole model, as if the plain model had been profiled. Nothing is gathered for
it: hooks go on the tensors that FSDP2 gathers into, and sizes come from the shards' global shapes.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import nn

from ddpsim.data.model import FrozenWeight
from ddpsim.data.overheads import UnitCosts
from ddpsim.data.timeline import Bucket, Span, SpanKind, Timeline
from ddpsim.data.workload import Gradient, Workload
from ddpsim_torch.base.devices import Stamp
from ddpsim_torch.base.exchange_log import Call
from ddpsim_torch.base.live_fsdp_internals import LiveUnit, is_fully_sharded, live_units
from ddpsim_torch.base.parameters import dtype_name
from ddpsim_torch.measure.stopwatch import StampedMicrobatch, StampedStep, Stopwatch
from ddpsim_torch.measure.survey import Survey
from ddpsim_torch.runtime.fsdp.live import ShardedModel

_Weight = TypeVar("_Weight", Gradient, FrozenWeight)
_LEAST_SHARE = 0.1


class _Work(NamedTuple):
    """A stretch in which FSDP2 had the thread."""

    start: Stamp
    end: Stamp
    calls: list[tuple[LiveUnit, Call]]


def has_run_sharded(model: nn.Module) -> bool:
    """Whether a forward under FSDP2 has made the tensors that it gathers into, beyond those of the root."""
    if not any(map(is_fully_sharded, model.modules())):
        return False
    root, *units = live_units(model)
    return any(each.gathered is not None for unit in units or [root] for each in unit.parameters)


class FsdpWork(ShardedModel):
    """Brackets all that FSDP2 does in a step, so that neither the stopwatch nor the survey counts it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        everything = [self.root, *self.units]
        self._shard_of = {each.gathered: each.shard for unit in everything for each in unit.parameters}
        with self.showing_gathered():
            named = dict(model.named_parameters())
        self._stored = {name: self._shard_of.get(parameter, parameter) for name, parameter in named.items()}
        names = {tensor: name for name, tensor in self._stored.items()}
        self._weights = {unit: [names[p.shard] for p in unit.parameters if p.shard in names] for unit in everything}
        self._work: list[_Work] = []
        self._calls: list[tuple[LiveUnit, Call]] | None = None
        self._reduces_every_microbatch = self.has_reduced = True
        """Whether the last backward did."""

    @contextmanager
    def showing_gathered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for unit in (self.root, *self.units):
                stack.enter_context(unit.showing_gathered())
            yield

    def shard_of(self, gathered: nn.Parameter) -> nn.Parameter:
        return self._shard_of[gathered]

    @contextmanager
    def left_out(self, stopwatch: Stopwatch, survey: Survey) -> Iterator[None]:
        @contextmanager
        def around(unit: LiveUnit) -> Iterator[None]:
            if (outer := self._calls) is not None:
                with stopwatch.taking_calls() as calls:
                    yield
                outer += [(unit, call) for call in calls]
                return
            self._calls = own = list[tuple[LiveUnit, Call]]()
            start, survey.is_paused = stopwatch.clock.now(), True
            try:
                with stopwatch.leaving_out(), stopwatch.taking_calls() as calls:
                    yield
            finally:
                self._calls, survey.is_paused = None, False
            self._work.append(_Work(start, stopwatch.clock.now(), own + [(unit, call) for call in calls]))

        survey.leave_out(each for each in self._shard_of if each is not None)
        with ExitStack() as stack:
            for unit in (self.root, *self.units):
                stack.enter_context(unit.around_own_work(around))
            yield

    def begin_evaluation(self) -> None:
        """No backward would take its work away."""
        self._work.clear()

    def end_backward(self, microbatch: StampedMicrobatch) -> StampedMicrobatch:
        self.has_reduced = all(unit.reduces for unit in (self.root, *self.units))
        self._reduces_every_microbatch &= self.has_reduced
        work, self._work = self._work, []
        return replace(microbatch, wrappers_work=work)

    def as_unsharded(self, workload: Workload, measured: Timeline) -> Workload:
        """From a workload of the gathered tensors, whose optimizer and clipping ran on the shards."""

        def stored(weight: _Weight) -> _Weight:
            tensor = self._stored[weight.name]
            return replace(weight, size_bytes=tensor.numel() * tensor.element_size(), dtype=dtype_name(tensor.dtype))

        starts_s = {module.name: module.forward_s[0] for module in workload.modules if module.forward_s}
        units = sorted(self.units, key=lambda unit: starts_s.get(self.names_of(unit)[0], workload.forward_s))
        sharding = self.sharding(units, reduces_every_microbatch=self._reduces_every_microbatch)
        ranks, count = sharding.shard_size or dist.get_world_size(), len(workload.gradients)
        host, costs = workload.host, UnitCosts()

        def whole_s(shard_s: float, each_s: float) -> float:
            """The simulator adds the cost of DTensors again, and takes a rank's share."""
            return ranks * max(shard_s - count * each_s, _LEAST_SHARE * shard_s)

        if host is not None:
            host = replace(
                host,
                clip_s=whole_s(host.clip_s, costs.clip_s) / ranks,
                optimizer_s=whole_s(host.optimizer_s, costs.of_optimizer_s(workload.optimizer)) / ranks,
            )
        sixteen_bits: Any = sharding.param_dtype if sharding.param_dtype != "float32" else None
        return replace(
            workload,
            name=self._unsharded_kind(self.model, workload.name),
            gradients=tuple(map(stored, workload.gradients)),
            frozen=tuple(map(stored, workload.frozen)),
            modules=tuple(
                replace(each, kind=self._unsharded_kind(self.model.get_submodule(each.name), each.kind))
                for each in workload.modules
            ),
            clip_s=whole_s(workload.clip_s, costs.clip_s),
            optimizer_s=whole_s(workload.optimizer_s, costs.of_optimizer_s(workload.optimizer)),
            host=host,
            param_dtype=sixteen_bits,
            sharding=replace(sharding, measured_s=measured.parts_s),
            ddp_kwargs={"broadcast_buffers": False} if workload.buffer_count else {},  # FSDP2 never does
        )

    def timeline(self, steps: Sequence[StampedStep], stopwatch: Stopwatch) -> Timeline:
        """The step of median length among these."""
        timelines = [self._timeline_of(step, stopwatch) for step in steps]
        step_s = median_low(each.step_s for each in timelines)
        return next(each for each in timelines if each.step_s == step_s)

    def _timeline_of(self, step: StampedStep, stopwatch: Stopwatch) -> Timeline:
        def at_s(stamp: Stamp) -> float:
            return stopwatch.clock.elapsed_s(step.microbatches[0].start, stamp)

        last = step.microbatches[-1]
        start_s, turn_s, end_s = at_s(last.start), at_s(last.backward_start), at_s(last.end)
        work = [each for each in last.wrappers_work if at_s(each.start) >= start_s]
        gathers: list[Bucket] = []
        reductions: list[Bucket] = []
        for each in work:
            latest: list[Bucket] = []
            for unit, call in sorted(each.calls, key=lambda pair: at_s(pair[1].start)):
                if call.kind is not None:
                    latest = gathers if call.kind == "all_gather" else reductions
                    latest.append(self._bucket(unit, call.kind == "all_gather", at_s(call.start), at_s(call.end)))
                elif latest:  # the wait for it
                    latest[-1] = replace(latest[-1], end_s=at_s(call.end))
        own = [(at_s(each.start), at_s(each.end)) for each in work]
        sending = sorted((each.start_s, each.end_s) for each in (*gathers, *reductions))
        stretches: list[tuple[SpanKind, list[tuple[float, float]]]] = [
            ("accumulation", [(0.0, start_s)]),
            ("forward", _without([(start_s, turn_s)], own)),
            ("backward", _without([(turn_s, end_s)], own)),
            ("copy", _without(own, sending)),
            ("clip", [(at_s(start), at_s(end)) for start, end in step.clip_spans]),
            ("optimizer", [(at_s(start), at_s(end)) for start, end in step.optimizer_spans]),
        ]
        spans = [Span(kind, start, end) for kind, each in stretches for start, end in each if end > start]
        return Timeline(
            step_s=max(span.end_s for span in spans),
            buckets=tuple(reductions),
            gathers=tuple(gathers),
            spans=tuple(sorted(spans, key=lambda span: span.start_s)),
            name="measured",
            strategy="fsdp",
            measured=True,
        )

    def _bucket(self, unit: LiveUnit, is_gather: bool, start_s: float, end_s: float) -> Bucket:
        names = tuple(name for name in self._weights[unit] if is_gather or self._stored[name].requires_grad)
        size_bytes = sum(self._stored[name].numel() * self._stored[name].element_size() for name in names)
        return Bucket(params=names, size_bytes=size_bytes, ready_s=start_s, start_s=start_s, end_s=end_s)

    @staticmethod
    def _unsharded_kind(module: nn.Module, kind: str) -> str:
        return kind.removeprefix("FSDP") if any(map(is_fully_sharded, module.modules())) else kind


def _without(stretches: list[tuple[float, float]], others: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """`others` are in the order of their starts."""
    left = []
    for start_s, end_s in stretches:
        for other_start_s, other_end_s in others:
            if other_start_s < end_s and other_end_s > start_s:
                left.append((start_s, other_start_s))
                start_s = other_end_s
        left.append((start_s, end_s))
    return left

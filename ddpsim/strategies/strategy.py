"""What all strategies share, and all that the planner knows of one.

A strategy is built once for a workload, a cluster and its settings, and prices there whatever does not depend on the
layout. `schedule` then writes the step for any layout, in time that grows only with the number of buckets.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from ddpsim.costs.caveats import assumed_host, assumptions, caveats
from ddpsim.costs.exchanges import buffer_broadcast_bytes, equivalent_bytes
from ddpsim.costs.microbatch_split import split_microbatches
from ddpsim.costs.prices import Price, Prices
from ddpsim.data.buckets import BucketOrder, Layout, fills_in_reverse
from ddpsim.data.cluster import Cluster
from ddpsim.data.curve import Floats
from ddpsim.data.settings import BucketSettings, Settings
from ddpsim.data.timeline import SpanKind, Timeline
from ddpsim.data.workload import DTYPE_BYTES, Workload
from ddpsim.simulator.engine import Execution, execute
from ddpsim.simulator.fast_engine import step_seconds
from ddpsim.simulator.memory import memory_levels
from ddpsim.simulator.results import draw
from ddpsim.simulator.schedule import Collective, CollectiveRole, Schedule, Stream
from ddpsim.strategies.link_queue import LinkQueue
from ddpsim.strategies.passes import Pass, Points, StepBuilder
from ddpsim.units import MIB

_Settings = TypeVar("_Settings", bound=Settings)
_BucketSettings = TypeVar("_BucketSettings", bound=BucketSettings)
_Layout = TypeVar("_Layout")
_Seconds = TypeVar("_Seconds", float, Floats)

NORM_BYTES = 8
USED_FLAG_BYTES = 4
"""For each parameter, in the map by which the ranks agree on those that any of them used."""
_CUBLAS_WORKSPACE_BYTES = 2 * (8 * 2**20 + 2**17)
"""PyTorch's default for each of the threads that run forward and backward. It is allocated as a tensor is."""
_ANY_NUMBER = 2**30


def gloo_receive_bytes(largest_bytes: float, ranks: int) -> int:
    """About what ddpsim's own reductions keep under Gloo: four messages from each peer, for each of two buckets."""
    shard_bytes = largest_bytes / ranks
    message_bytes = min(max(shard_bytes / 8, MIB / 2), 2 * MIB, 8 * MIB / ranks)
    return round(2 * (ranks - 1) * min(4 * message_bytes, shard_bytes))


class Strategy(ABC, Generic[_Settings, _Layout]):
    """`compute_scale` multiplies the compute times. `skewed=False` leaves out the cluster's own slowest rank."""

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        settings: _Settings,
        *,
        compute_scale: float = 1.0,
        skewed: bool = True,
        torch_version: str | None = None,
    ) -> None:
        self.torch_version = torch_version or workload.torch_version
        self.workload, self.cluster, self.settings = workload, cluster, settings
        self.prices = Prices(workload, cluster)
        self.compute_scale = compute_scale
        # Every collective waits for the slowest rank, so that is the rank to simulate.
        self.pass_scale = compute_scale * (self.prices.slowest_rank if skewed else 1.0)
        self.busy_share = 1.0 if workload.busy_share is None or workload.host else workload.busy_share
        # A trace without host times measured the work around its collectives as time that passed on the device.
        on_gpus = cluster.backend == "nccl" and workload.device != "cpu" and workload.ddp_costs is None
        self.host = workload.host or (assumed_host(workload) if on_gpus and self.prices.ddp.launch_s else None)
        """None where there is one clock."""
        self.all_reduce = self.prices.collective("all_reduce", own=settings.deterministic)
        self.network = Stream("network", self.all_reduce.contention.lanes)

    @property
    @abstractmethod
    def layout(self) -> _Layout:
        """The layout that the settings give."""

    @abstractmethod
    def schedule(self, layout: _Layout, *, described: bool = False) -> Schedule:
        """One step. Only a `described` one can be drawn."""

    @abstractmethod
    def lower_bound_s(self) -> float:
        """No layout makes the step shorter."""

    def notes(self) -> list[str]:
        """Caveats that are particular to this strategy."""
        return []

    def collective_prices(self) -> dict[str, Price]:
        """The collectives that carry the gradients and the weights, by name."""
        return {"all-reduce": self.all_reduce}

    def wire_share(self, dtype: str) -> float:
        """The bytes that are sent for each byte of gradients."""
        return 1.0

    def step_s(self, layout: _Layout) -> float:
        return step_seconds(self.schedule(layout))

    def execute(self, layout: _Layout) -> Execution:
        return execute(self.schedule(layout, described=True))

    def peak_memory_bytes(self, layout: _Layout) -> int | None:
        return memory_levels(self.execute(layout))[0]

    def timeline(self, execution: Execution, name: str) -> Timeline:
        drawn, workload, cluster = draw(execution, name), self.workload, self.cluster
        sent_bytes = [bucket.sent_bytes or bucket.size_bytes for bucket in drawn.buckets]
        return replace(
            drawn,
            strategy=self.settings.strategy,
            step_range_s=self.prices.step_range_s(drawn.step_s, drawn.communication_s, drawn.exposed_s),
            notes=(*caveats(workload, cluster, self.settings.deterministic, sent_bytes), *self.notes()),
            assumptions=assumptions(workload, self.collective_prices(), self.host),
        )

    def varied(self, *, cluster: Cluster | None = None, settings: _Settings | None = None, **options: Any) -> Self:
        """The same strategy for the same workload, with something else changed."""
        options["torch_version"] = self.torch_version
        return type(self)(self.workload, cluster or self.cluster, settings or self.settings, **options)

    # The rest serves the subclasses, in writing their steps.

    def clocks(self, device_s: _Seconds, host_s: _Seconds) -> tuple[_Seconds, _Seconds]:
        """A cost as the device and the host pay it. On one clock, all of it holds up compute."""
        return (device_s, host_s) if self.host else (device_s + host_s, host_s * 0.0)

    def builder(self, described: bool) -> StepBuilder:
        knows_memory = self.workload.activations is not None and (
            self.workload.optimizer or not self.workload.optimizer_s
        )
        return StepBuilder(self.host, described=described, counts_memory=described and bool(knows_memory))

    def resident_bytes(
        self, weight_bytes: float | None = None, *, state_share: float = 1.0, largest_own_bytes: float = 0.0
    ) -> dict[str, int]:
        """What a rank holds all the time, by default with all the weights.

        `largest_own_bytes` is the largest tensor that ddpsim's own collectives reduce.
        """
        workload, cluster = self.workload, self.cluster
        scratch_bytes = _CUBLAS_WORKSPACE_BYTES * (workload.gpu is not None and workload.device != "cpu")
        if cluster.backend == "gloo":
            scratch_bytes += gloo_receive_bytes(largest_own_bytes, cluster.world_size)
        if weight_bytes is None:
            weight_bytes = self._all_weight_bytes
        return {
            "weights": round(weight_bytes) + sum(workload.buffer_sizes_bytes),
            "optimizer state": round(state_share * workload.optimizer.state_bytes) if workload.optimizer else 0,
            "activations": workload.activations.resident_bytes if workload.activations else 0,
            "scratch": scratch_bytes,
        }

    def make_pass(
        self,
        kind: Literal["forward", "backward"],
        device_s: Floats | None = None,
        host_s: Floats | float = 0.0,
        *,
        cuts_s: Sequence[float] = (),
    ) -> Pass:
        """`device_s` and `host_s` are what the strategy spends on each gradient in this pass."""
        extras_s = (0.0, 0.0) if device_s is None else self.clocks(device_s, host_s + np.zeros_like(device_s))
        return Pass(
            self.workload,
            kind,
            [(at_s, collective) for phase, at_s, collective in self._exchanges if phase == kind],
            host=self.host,
            scale=self.pass_scale,
            busy_share=self.busy_share,
            device_extra_s=extras_s[0],
            host_extra_s=extras_s[1],
            cuts_s=cuts_s,
        )

    def collectives(
        self, kind: CollectiveRole, price: Price, sizes_bytes: ArrayLike, issue_s: float = 0.0
    ) -> list[Collective]:
        durations = [column.tolist() for column in price.durations(sizes_bytes)]
        return list(map(Collective, repeat(kind), repeat(self.network), *durations, repeat(issue_s)))

    def small_collective(self, label: str, size_bytes: float, price: Price | None = None) -> Collective:
        """Communication beside the gradients and weights, priced as an all-reduce: by default the backend's own."""
        [collective] = self.collectives("exchange", price or self.prices.collective("all_reduce"), [size_bytes])
        collective.label = label
        return collective

    def buffer_broadcasts(self) -> list[Collective]:
        """One for each dtype of the module's buffers."""
        world_size, backend = self.cluster.world_size, self.cluster.backend
        return [
            self.small_collective("buffer broadcast", buffer_broadcast_bytes(n, world_size=world_size, backend=backend))
            for n in self.workload.buffer_sizes_bytes
            if world_size > 1
        ]

    def past_lanes(self, collective: Collective) -> Collective:
        """With one lane it queues behind the buckets. Gloo's point-to-point traffic passes its worker threads by."""
        if self.network.lanes > 1:
            collective.stream = Stream("point to point", _ANY_NUMBER)
        return collective

    def clip_shard(self, step: StepBuilder, share: float, norm: Collective) -> None:
        """Each rank sums the squares in its shard, the ranks add up their sums, and each scales its shard."""
        work_s, issue_s = self.update_s("clip", share)
        step.compute("clip", work_s / 2, issue_s / 2)
        step.exchange(norm)
        step.compute("clip", work_s / 2, issue_s / 2)

    def update_s(self, kind: SpanKind, share: float = 1.0) -> tuple[float, float]:
        """Clipping or the optimizer over a share of the elements, on the device and on the host."""
        workload, host = self.workload, self.host
        device_s = workload.clip_s if kind == "clip" else workload.optimizer_s
        host_s = 0.0 if host is None else host.clip_s if kind == "clip" else host.optimizer_s
        return device_s * share * self.compute_scale, host_s * self.compute_scale

    def reached_s(self, backward: Pass, any_layout: _Layout) -> Floats:
        """When the device reaches each point of backward with its waits for the host, which no layout shortens."""
        if not (self.host and self.host.waits_after):
            return backward.device_s
        free_s = 0.0
        for task, times in execute(self.schedule(any_layout)).times.items():
            if task.kind == "backward":
                return backward.reached_s(times.issue_start_s - free_s)
            free_s = free_s if task.kind == "gather" else max(free_s, times.end_s)
        raise AssertionError("every step has a backward")

    @cached_property
    def _all_weight_bytes(self) -> int:
        return self.workload.size_bytes + sum(weight.size_bytes for weight in self.workload.frozen)

    @cached_property
    def _exchanges(self) -> list[tuple[str, float, Collective]]:
        """The model's own collectives, in time order."""
        world_size, found = self.cluster.world_size, list[tuple[str, float, Collective]]()
        for exchange in sorted(self.workload.exchanges, key=lambda each: each.at_s) if world_size > 1 else ():
            group_size = min(exchange.group_size or world_size, world_size)
            size = equivalent_bytes(exchange.kind, exchange.size_bytes, group_size=group_size, world_size=world_size)
            collective = self.past_lanes(self.small_collective(exchange.kind, size, self.all_reduce))
            found.append((exchange.phase, exchange.at_s, collective))
        return found

    @cached_property
    def _earlier_microbatches(self) -> tuple[float, float, float]:
        work, scale = self.workload.earlier_microbatches(), self.pass_scale
        if self.host and not self.workload.host:
            each_s = self.host.forward_s + self.host.backward_s
            work = work._replace(host_s=min(work.device_s, (self.workload.accumulation_steps - 1) * each_s))
        exchanges_s = (self.workload.accumulation_steps - 1) * sum(each.idle_s for _, _, each in self._exchanges)
        return work.device_s * scale + exchanges_s, work.host_s * scale, (work.elapsed_s - work.device_s) * scale


class Alternative(NamedTuple):
    """Keywords that may shorten the step, and when they may be used."""

    keywords: dict[str, Any]
    caveat: str


class BucketStrategy(Strategy[_BucketSettings, Layout]):
    """A strategy whose layout is buckets that fill to caps. The planner searches the caps."""

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        settings: _BucketSettings,
        *,
        order: BucketOrder | None = None,
        **options: Any,
    ) -> None:
        self.split = split_microbatches(settings.microbatches, cluster.world_size) if settings.microbatches else None
        if self.split:
            workload = workload.scaled(accumulation_steps=self.split.most)
        super().__init__(workload, cluster, settings, **options)
        self.order = order or BucketOrder(workload.gradients, settings, self.torch_version)
        self.sizes = workload.columns.sizes_bytes
        self.running_bytes = self.order.running(self.sizes)
        self.wire_sizes = self.sizes
        """The bytes that are sent for each gradient."""
        if settings.compression:
            self.wire_sizes = self.sizes * [self.wire_share(gradient.dtype) for gradient in workload.gradients]
        self.running_wire_bytes = self.order.running(self.wire_sizes) if settings.compression else self.running_bytes

    @property
    def layout(self) -> Layout:
        return self.order.layout(self.settings.caps_bytes)

    @abstractmethod
    def link_queues(self) -> list[LinkQueue]:
        """The step's communication in the textbook model, whose best cuts are where the planner starts."""

    @property
    def is_textbook(self) -> bool:
        """Whether its one link queue is the whole truth, so that the best cuts for that are the best."""
        return False

    @property
    def least_cap_bytes(self) -> int:
        """Some cap must be at least this large."""
        return 1

    def alternatives(self) -> Iterator[Alternative]:
        return iter(())

    def varied(
        self, *, cluster: Cluster | None = None, settings: _BucketSettings | None = None, **options: Any
    ) -> Self:
        order = self.order if settings is None or fills_in_reverse(settings) == self.order.reversed else None
        return super().varied(cluster=cluster, settings=settings, order=order, **options)

    def wire_share(self, dtype: str) -> float:
        return 2 / DTYPE_BYTES[dtype] if self.settings.compression else 1.0

    @property
    def fewest_buckets(self) -> Layout:
        return self.order.layout((self.order.shared_offsets[-1] + 1,) * 2)

    def notes(self) -> list[str]:
        advice = self.split.advice() if self.split else None
        return [f"{advice[0].upper()}{advice[1:]}."] if advice else []

    def earlier_microbatches(self, step: StepBuilder) -> list[Collective]:
        """All microbatches but one. They send nothing, except for the rounds of an awkward split, which it returns."""
        count, done, rounds = self.workload.accumulation_steps - 1, 0, []
        for after in [*(min(each.after, count) for each in self.split.rounds), None] if self.split else [None]:
            if (share := ((count if after is None else after) - done) / max(count, 1)) > 0:
                work_s, issue_s, lead_s = (share * seconds for seconds in self._earlier_microbatches)
                step.compute("accumulation", work_s, issue_s, busy_share=self.busy_share).lead_s = lead_s
            if after is not None:
                price, done = self.prices.collective("reduce_scatter", own=True), after
                rounds += self.collectives("reduction", price, [self._partial_sum_bytes])
                step.launch(rounds[-1])
                step.hold_meanwhile("buckets", self._partial_sum_bytes)
        return rounds

    @cached_property
    def _partial_sum_bytes(self) -> int:
        """Partial sums are never rounded, so those of 16-bit gradients travel as float32."""
        return sum(g.size_bytes * max(4 // DTYPE_BYTES[g.dtype], 1) for g in self.workload.gradients)

    def describe(self, collectives: Sequence[Collective], layout: Layout, sent_bytes: Floats) -> None:
        """Tells each bucket's collective which parameters it is for."""
        edges, gradients = self.order.edges(layout), self.workload.gradients
        names = tuple([gradients[i].name for i in self.order.indices.tolist()])
        rows = zip(collectives, layout, edges.starts.tolist(), edges.stops.tolist(), sent_bytes.tolist(), strict=True)
        for collective, (dtype, first, last), start, stop, sent in rows:
            offsets = self.order.offsets[dtype]
            collective.params, collective.size_bytes = names[start:stop], offsets[last] - offsets[first]
            collective.sent_bytes = round(sent)

    def full_points(self, backward: Pass) -> Points:
        """For each of `order.indices`, the point of backward from which a bucket that ends its launch there is full."""
        direction = slice(None, None, -1 if self.order.reversed else 1)
        by_dtype = np.split(backward.point_of[self.order.indices], self.order.firsts[1:-1])
        each = [np.maximum.accumulate(points[direction]) for points in by_dtype]
        return np.concatenate([points[direction] for points in each])

    def link_queue(self, price: Price, ready_s: Floats, end_s: float, *, sent: bool = True, **rest: Any) -> LinkQueue:
        """`ready_s` has a time for each of the workload's gradients. The other dtypes' traffic is spread evenly."""
        order = self.order
        sizes = self.sizes[order.counted]
        share = self.wire_share(order.dtypes[order.largest_dtype]) if sent else 1.0
        share *= order.shared_offsets[-1] / max(float(sizes.sum()), 1)
        return LinkQueue(price, sizes, ready_s[order.counted], end_s, share, self.busy_share, **rest)

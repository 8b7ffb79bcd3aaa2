"""What the strategies with bucket caps share: the order in which buckets fill, and the earlier microbatches."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
from typing_extensions import Self

from ddpsim.costs.cost_model import CollectiveCost
from ddpsim.costs.microbatch_split import split_microbatches
from ddpsim.data.buckets import BucketOrder, Layout
from ddpsim.data.cluster import Cluster
from ddpsim.data.curve import Floats
from ddpsim.data.settings import CAP_KEYWORDS, BucketSettings
from ddpsim.data.workload import DTYPE_BYTES, Workload, cast_ratio
from ddpsim.simulator.schedule import Collective
from ddpsim.strategies.base import Keywords, Strategy
from ddpsim.strategies.link_queue import LinkQueue
from ddpsim.strategies.passes import Pass, Points, StepBuilder

_BucketSettings = TypeVar("_BucketSettings", bound=BucketSettings)


class BucketStrategy(Strategy[_BucketSettings, Layout]):
    """A strategy whose layout is buckets that fill to caps. The planner searches the caps."""

    large_buckets: ClassVar[str] = "Large ones start too late for backward to hide them."
    """The harm that they do, for the caption of the figure over all caps."""
    frees_buckets: ClassVar[bool] = False
    """It holds a bucket only while that is sent, so smaller ones save memory."""
    searched: tuple[str, ...] = CAP_KEYWORDS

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
        self.wire_sizes = self.cast_sizes(settings.reduced_in)
        """The bytes that are sent for each gradient."""
        self.running_wire_bytes = self.order.running(self.wire_sizes) if settings.reduced_in else self.running_bytes

    @property
    def layout(self) -> Layout:
        return self.order.layout(self.settings.caps_bytes)

    @abstractmethod
    def link_queues(self) -> list[LinkQueue]:
        """The step's communication in the alpha-beta model, whose best cuts are where the planner starts."""

    @property
    def is_alpha_beta(self) -> bool:
        """Whether its one link queue is the whole truth, so that the best cuts for that are the best."""
        return False

    @property
    def least_cap_bytes(self) -> int:
        """Some cap must be at least this large."""
        return 1

    @property
    def takes_cap_list(self) -> bool:
        return True

    @property
    def runs_one_graph(self) -> bool:
        """A cut can change a compiled graph's rounding, so deterministic mode makes none."""
        return self.settings.deterministic and self.workload.compiled == "whole"

    @property
    def fixed_caps(self) -> Keywords | None:
        """The caps of the plan, where there is nothing to search."""
        return None

    def varied(self, *, cluster: Cluster | None = None, settings: Any = None, **options: Any) -> Self:
        order = self.order if settings is None or settings.fills_in_reverse == self.order.reversed else None
        return super().varied(cluster=cluster, settings=settings, order=order, **options)

    def wire_share(self, dtype: str) -> float:
        return cast_ratio(self.settings.reduced_in, dtype)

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
                cost, done = self.cost_model.collective("reduce_scatter", own=True), after
                rounds += self.collectives("reduction", cost, [self._partial_sum_bytes])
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

    def link_queue(
        self, cost: CollectiveCost, ready_s: Floats, end_s: float, dtype: str | None, **rest: Any
    ) -> LinkQueue:
        """`ready_s` has a time for each gradient, which travels in `dtype`. Minor dtypes' traffic is spread evenly."""
        order = self.order
        sizes = self.sizes[order.counted]
        share = cast_ratio(dtype, order.dtypes[order.largest_dtype])
        share *= order.shared_offsets[-1] / max(float(sizes.sum()), 1)
        return LinkQueue(cost, sizes, ready_s[order.counted], end_s, share, self.busy_share, **rest)

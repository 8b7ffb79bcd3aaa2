"""What all strategies share, and all that the planner knows of one.

A strategy is built once for a workload, a cluster and its settings, and costs there whatever does not depend on the
layout. `schedule` then writes the step for any layout, in time that grows only with the number of buckets.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from ddpsim.costs.caveats import assumed_host, assumptions, caveats
from ddpsim.costs.cost_model import CollectiveCost, CostModel
from ddpsim.costs.exchanges import buffer_broadcast_bytes, equivalent_bytes
from ddpsim.costs.own_collectives import gloo_receive_bytes, nccl_scratch_bytes
from ddpsim.data.cluster import Cluster
from ddpsim.data.curve import Floats
from ddpsim.data.overheads import CollectiveKind
from ddpsim.data.settings import Settings
from ddpsim.data.timeline import SpanKind, Timeline
from ddpsim.data.workload import DTYPE_BYTES, Workload, cast_ratio
from ddpsim.simulator.engine import Execution, execute
from ddpsim.simulator.fast_engine import step_seconds
from ddpsim.simulator.memory import memory_levels
from ddpsim.simulator.results import draw
from ddpsim.simulator.schedule import Collective, CollectiveRole, Schedule, Stream
from ddpsim.strategies.passes import Change, Pass, StepBuilder

_Settings = TypeVar("_Settings", bound=Settings)

_Layout = TypeVar("_Layout")
_Seconds = TypeVar("_Seconds", float, Floats)

Keywords = dict[str, Any]
Aim = Literal["16-bit gradients", "16-bit weights", "less memory"]
"""What the advice may want of any strategy, which each reaches by keywords of its own."""

NORM_BYTES = 8
USED_FLAG_BYTES = 4
"""For each parameter, in the map by which the ranks agree on those that any of them used."""
_CUBLAS_WORKSPACE_BYTES = 2 * (8 * 2**20 + 2**17)
"""PyTorch's default for each of the threads that run forward and backward. It is allocated as a tensor is."""
_HALVED_ACTIVATIONS = (
    "The workload was recorded in float32. With 16-bit weights its activations are taken to halve, which a loss or "
    "norm that stays in float32 does not, and its passes to take as long as before."
)
_ANY_NUMBER = 2**30


class Strategy(ABC, Generic[_Settings, _Layout]):
    """One way to train on many ranks.

    A subclass gives `settings_type`, `title` and `schedule`, and joins `STRATEGIES`. It can then be simulated, planned,
    advised, printed and saved. The rest has defaults: `layout` for a step that its settings do not fully describe, and
    the methods under "What the planner asks" for one that has anything to search.

    `compute_scale` multiplies the compute times. `skewed=False` leaves out the cluster's own slowest rank.
    """

    settings_type: ClassVar[type[Settings]]
    title: ClassVar[str]
    """Its name inside a sentence."""
    summary: ClassVar[str] = ""
    """How its step differs from DDP's, in a line."""
    script_changes: ClassVar[str] = ""
    """What a script must do beside pasting the plan's code."""
    is_stock: ClassVar[bool] = False
    """Whether PyTorch runs it without ddpsim. Such a strategy wins a tie."""
    adopts_ddp: ClassVar[bool] = False
    """Whether `ddpsim run` can give it to an unchanged script that builds DDP."""
    bucket_noun: ClassVar[str] = "bucket"
    reduction: ClassVar[CollectiveKind] = "all_reduce"
    """The collective that carries the gradients."""
    searched: tuple[str, ...] = ()
    """The keywords that the planner chooses."""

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
        self.cost_model = CostModel(workload, cluster)
        self.compute_scale = compute_scale
        # Every collective waits for the slowest rank, so that is the rank to simulate.
        self.pass_scale = compute_scale * (self.cost_model.slowest_rank if skewed else 1.0)
        self.busy_share = 1.0 if workload.busy_share is None or workload.host else workload.busy_share
        # A trace without host times measured the work around its collectives as time that passed on the device.
        on_gpus = cluster.backend == "nccl" and workload.device != "cpu" and workload.ddp_costs is None
        self.host = workload.host or (assumed_host(workload) if on_gpus and self.cost_model.ddp.launch_s else None)
        """None where there is one clock."""
        self.all_reduce = self.reduction_cost("all_reduce", own=settings.deterministic)
        self.network = Stream("network", self.all_reduce.contention.lanes)

    @property
    def layout(self) -> _Layout:
        """The layout that the settings give: None, where they say everything."""
        return cast(_Layout, None)

    @abstractmethod
    def schedule(self, layout: _Layout, *, described: bool = False) -> Schedule:
        """One step. Only a `described` one can be drawn."""

    def notes(self) -> list[str]:
        """Caveats that are particular to this strategy."""
        return []

    def collective_costs(self) -> dict[CollectiveKind, CollectiveCost]:
        """The collectives that carry the gradients and the weights, in that order."""
        return {"all_reduce": self.all_reduce}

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
        assumed = assumptions(workload, self.collective_costs(), self.host)
        if self.settings.keywords.get("param_dtype") in ("bfloat16", "float16") and self._computes_in_float32:
            assumed += (_HALVED_ACTIVATIONS,)
        return replace(
            drawn,
            strategy=self.settings.strategy,
            step_range_s=self.cost_model.step_range_s(drawn.step_s, drawn.communication_s, drawn.exposed_s),
            notes=(*caveats(workload, cluster, self.settings.deterministic, sent_bytes), *self.notes()),
            assumptions=assumed,
        )

    def varied(self, *, cluster: Cluster | None = None, settings: Any = None, **options: Any) -> Self:
        """The same strategy for the same workload, with something else changed."""
        options["torch_version"] = self.torch_version
        return type(self)(self.workload, cluster or self.cluster, settings or self.settings, **options)

    # What the planner asks.

    def lower_bound_s(self) -> float:
        """No layout makes the step shorter. By default: the passes, and a share of the update for each rank."""
        workload, share = self.workload, 1 / self.cluster.world_size
        passes_s = workload.accumulation_steps * (workload.forward_s + workload.backward_s) * self.pass_scale
        return passes_s + self.update_s("clip", share)[0] + self.update_s("optimizer", share)[0]

    def starts(self) -> list[Keywords]:
        """Where the search over settings starts: at the first, unless only a later one fits in memory."""
        return [{}]

    def stages(self) -> list[list[Keywords]]:
        """Each stage tries its keywords on the best settings so far. Earlier ones win ties."""
        return []

    def baselines(self) -> dict[str, Keywords]:
        """Other ways to set this strategy up, which a plan is shown beside: each one's name and bucket caps, if any."""
        return {}

    def bucket_count(self, layout: _Layout) -> int:
        return sum(task.kind == "reduction" for task in self.schedule(layout).tasks)

    def switches(self) -> Iterator[tuple[Keywords, str]]:
        """Keywords that may shorten the step and leave its arithmetic alone, and when each may be used."""
        return iter(())

    def edits(self) -> Iterator[tuple[str, Keywords, str]]:
        """Settings outside the search that a job under this strategy could be edited to: code, keywords and cost."""
        return iter(())

    def changes_from(self, other: _Settings) -> str:
        """What a job that has those settings must do to have these, in the imperative. Empty if nothing."""
        return ""

    @classmethod
    def levers(cls, settings: _Settings) -> Mapping[Aim, Keywords]:
        """The keywords for each aim that these settings can reach and have left open."""
        return {}

    @classmethod
    def on_more_ranks(cls, settings: _Settings) -> _Settings:
        """A plan's settings, made to save as much memory on a larger cluster as they can."""
        return settings

    def plan_notes(self) -> list[str]:
        """Caveats of the search."""
        return []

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
            is_one_graph=self.runs_one_graph,
        )

    def reduction_cost(self, kind: CollectiveKind, *, own: bool) -> CollectiveCost:
        """Of the gradients among all ranks: by the backend, or by ddpsim's `own` fixed-order sum."""
        return self.cost_model.collective(kind, own=own, narrow_share=self._narrow_share if own else 0.0)

    def hold_scratch(self, step: StepBuilder, reduction: Collective, beside_bytes: float = 0.0) -> None:
        """What a deterministic reduction allocates under NCCL while it runs. Gloo's buffers are resident."""
        if step.counts_memory and self.settings.deterministic and self.cluster.backend != "gloo":
            size_bytes = nccl_scratch_bytes(self.cluster, self.reduction, reduction.sent_bytes, self._narrow_share)
            step.hold_meanwhile("scratch", size_bytes + beside_bytes, reduction)

    def activations(self, part: Pass, param_dtype: str | None) -> list[Change]:
        """Weights that are held in 16 bits leave autocast nothing to copy, and halve a float32 model's activations."""
        known = self.workload.activations
        if not (known and known.forward and param_dtype in ("bfloat16", "float16")):
            return part.activations()
        if self._computes_in_float32:
            return part.activations(0.5)
        return part.activations(1 - known.cast_bytes / max(known.forward[-1][1], known.cast_bytes, 1))

    def cast_sizes(self, dtype: str | None) -> Floats:
        """Each gradient's bytes in this dtype, or with None, in its own."""
        sizes = self.workload.columns.sizes_bytes
        return sizes * [cast_ratio(dtype, gradient.dtype) for gradient in self.workload.gradients] if dtype else sizes

    @property
    def runs_one_graph(self) -> bool:
        """Whether forward and backward are one compiled graph each, inside which nothing can be sent or awaited."""
        return False

    def collectives(
        self, kind: CollectiveRole, cost: CollectiveCost, sizes_bytes: ArrayLike, issue_s: float = 0.0
    ) -> list[Collective]:
        durations = [column.tolist() for column in cost.durations(sizes_bytes)]
        return list(map(Collective, repeat(kind), repeat(self.network), *durations, repeat(issue_s)))

    def small_collective(self, label: str, size_bytes: float, cost: CollectiveCost | None = None) -> Collective:
        """Communication beside the gradients and weights, priced as an all-reduce: by default the backend's own."""
        [collective] = self.collectives("exchange", cost or self.cost_model.collective("all_reduce"), [size_bytes])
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
    def _computes_in_float32(self) -> bool:
        """Whether the workload was recorded with float32 weights and no autocast."""
        workload = self.workload
        dtypes = {each.dtype for each in workload.gradients} | {each.dtype for each in workload.frozen}
        has_autocast = workload.activations is not None and workload.activations.cast_bytes > 0
        return dtypes == {"float32"} and not has_autocast and workload.param_dtype is None

    @cached_property
    def _narrow_share(self) -> float:
        """Of the bytes that are reduced, the share that is 16-bit numbers."""
        sent, narrow = 0.0, 0.0
        for gradient in self.workload.gradients:
            ratio = self.wire_share(gradient.dtype)
            sent += ratio * gradient.size_bytes
            narrow += ratio * gradient.size_bytes if ratio * DTYPE_BYTES[gradient.dtype] == 2 else 0.0
        return narrow / sent if sent else 0.0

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


AnyStrategy = Strategy[Any, Any]

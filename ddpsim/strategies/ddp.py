"""DistributedDataParallel: every rank holds everything, and the gradients are all-reduced during backward.

    compute   buffers | forward | backward 0 | backward 1 | backward 2 |    | copy back | clip | optimizer
    network                                  | bucket 0 |  | bucket 1 || bucket 2 |

`schedule` is that step from top to bottom. Its options are the fields of `DdpSettings`, and `data/buckets.py` has the
rule by which caps become buckets.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, get_args

import numpy as np

from ddpsim.data.buckets import Edges, Layout
from ddpsim.data.checks import check_choice, check_number, way_out
from ddpsim.data.cluster import Cluster
from ddpsim.data.curve import Floats
from ddpsim.data.plan import YOUR_SETTING
from ddpsim.data.settings import (
    DEFAULT_CAPS_BYTES,
    MODE_KEYWORDS,
    PLACEMENT_KEYWORDS,
    WHERE_THE_PLAN_IS,
    Bucketing,
    BucketSettings,
    Settings,
    compression_for,
    spelled_keywords,
    torch_release,
    with_lists,
    without_caps,
)
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.simulator.schedule import Collective, Schedule
from ddpsim.strategies.base import USED_FLAG_BYTES, Aim, Keywords
from ddpsim.strategies.buckets import BucketStrategy
from ddpsim.strategies.link_queue import LinkQueue, earliest_finish_s
from ddpsim.strategies.passes import Change
from ddpsim.units import MIB

_SWITCHES = (
    "find_unused_parameters",
    "static_graph",
    "gradient_as_bucket_view",
    "broadcast_buffers",
    "forward_sync_buffers",
    "batched_grad_copy",
    "skip_all_reduce_unused_params",
    "init_sync",
    "check_reduction",
)
_UNMODELLED_KEYWORDS = ("delay_all_reduce_named_params", "param_to_hook_all_reduce", "mixed_precision")


@dataclass(frozen=True, kw_only=True)
class DdpSettings(BucketSettings):
    """DistributedDataParallel's own keywords, and the modes that `wrap` adds."""

    strategy = "ddp"
    shown = ("deterministic", "bucketing", "compression")

    bucketing: Bucketing = "coarse"
    find_unused_parameters: bool | None = None
    static_graph: bool | None = None
    gradient_as_bucket_view: bool | None = None
    broadcast_buffers: bool | None = None
    forward_sync_buffers: bool | None = None
    batched_grad_copy: bool | None = None
    skip_all_reduce_unused_params: bool | None = None
    init_sync: bool | None = None
    check_reduction: bool | None = None
    dim: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("bucketing", self.bucketing, get_args(Bucketing))
        if self.bucketing == "fine" and self.compression:
            raise InputError("fine-grained buckets cannot be compressed; drop compression or bucketing")
        self.check_switches(*_SWITCHES)
        if self.dim is not None:
            check_number("dim", self.dim, low=-64, high=64)
            object.__setattr__(self, "dim", int(self.dim))

    @classmethod
    def _refuse(cls, key: str, value: Any, known: list[str]) -> None:
        if key not in _UNMODELLED_KEYWORDS:
            stock = [*(name for name in known if name not in MODE_KEYWORDS), *PLACEMENT_KEYWORDS]
            raise InputError(f"{key!r} is not a DistributedDataParallel keyword; {way_out(key, stock)}")
        if value is not None:
            raise InputError(f"{key} changes DDP's step in a way that ddpsim does not model; leave it out")

    @property
    def ddp_kwargs(self) -> dict[str, Any]:
        """The keywords for DistributedDataParallel itself, as plain values."""
        return with_lists({key: value for key, value in self.keywords.items() if key not in MODE_KEYWORDS})

    @classmethod
    def taken(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Caps too. Where the others reduce in 16 bits, so does DDP if it can."""
        own = {field.name: keywords[field.name] for field in fields(cls) if field.name in keywords}
        if not own.get("compression") and not own.get("deterministic") and own.get("bucketing") != "fine":
            own["compression"] = compression_for(keywords.get("reduce_dtype"))
        return own

    @property
    def saved(self) -> dict[str, Any]:
        """DDP's own keywords stand apart from ddpsim's, so that a script can pass them on as they are."""
        modes = {key: value for key, value in self.keywords.items() if key in MODE_KEYWORDS}
        return {"ddp_kwargs": self.ddp_kwargs, **modes} if self.ddp_kwargs else modes

    @property
    def fills_in_reverse(self) -> bool:
        return self.searches_unused

    @property
    def counts_dtypes_together(self) -> bool:
        return self.bucketing == "fine"

    def forced_caps(self, torch_version: str | None) -> tuple[int, ...]:
        """Before torch 2.4 the first bucket closes at 1 MiB, whatever `bucket_cap_mb` says (pytorch#121640)."""
        return DEFAULT_CAPS_BYTES[:1] if torch_version and torch_release(torch_version) < (2, 4) else ()

    @property
    def searches_unused(self) -> bool:
        """DDP walks the graph in every step, and never rebuilds its buckets in ready order."""
        return bool(self.find_unused_parameters) and not self.static_graph

    @property
    def broadcasts_buffers(self) -> bool:
        return self.broadcast_buffers is not False if self.forward_sync_buffers is None else self.forward_sync_buffers

    def regroups(self, workload: Workload) -> bool:
        """Whether the buckets are ones that stock keywords cannot build. With one dtype, fine equals coarse."""
        return self.bucketing == "fine" and len({gradient.dtype for gradient in workload.gradients}) > 1

    def needs_hook(self, workload: Workload) -> bool:
        """Whether stock DDP with these keywords would do something else."""
        return self.deterministic or self.compression is not None or self.regroups(workload)

    def stock_ddp_kwargs(self, workload: Workload) -> dict[str, Any] | None:
        return None if self.regroups(workload) else self.ddp_kwargs

    def code(self, workload: Workload, buckets: Sequence[Sequence[str]], world_size: int) -> str:
        """Stock PyTorch where that can do it. Caps are printed in full, as rounding would move them."""
        if self.regroups(workload) or workload.compiled == "whole":  # only `wrap` cuts a graph at the buckets
            return f"ddpsim.wrap(model, plan)  {WHERE_THE_PLAN_IS}"
        if self.needs_hook(workload):
            return f"ddpsim.wrap(model{spelled_keywords(self.run_keywords)})"
        return f"DistributedDataParallel(model{spelled_keywords(self.ddp_kwargs)})"

    def for_workload(self, workload: Workload) -> "DdpSettings":
        """These settings over the workload's own keywords, such that DDP can run the workload."""
        settings = self.with_defaults(without_caps(checked_ddp_kwargs(workload.ddp_kwargs)))
        unused = next((gradient.name for gradient in workload.gradients if gradient.unused), None)
        if unused is None or settings.find_unused_parameters or settings.static_graph:
            return settings
        if settings.find_unused_parameters is False:
            raise InputError(
                f"parameter {unused!r} gets no gradient, so DDP fails with find_unused_parameters=False; "
                "freeze it, or pass find_unused_parameters=True, or static_graph=True if all steps use the same ones"
            )
        return settings.overridden({"find_unused_parameters": True})


def as_ddp(settings: Settings) -> DdpSettings:
    """DDP with its default buckets and the same arithmetic, to hold another strategy against."""
    return DdpSettings.parse(
        {key: value for key, value in settings.keywords.items() if key in (*MODE_KEYWORDS, "broadcast_buffers")}
    )


def checked_ddp_kwargs(ddp_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for DistributedDataParallel that a plan can remember, as plain values."""
    for mode in ddp_kwargs.keys() & MODE_KEYWORDS:
        raise InputError(f"{mode!r} is not a DistributedDataParallel keyword but ddpsim's own; give it on its own")
    return DdpSettings.parse(ddp_kwargs).ddp_kwargs


class Ddp(BucketStrategy[DdpSettings]):
    settings_type = DdpSettings
    title = "DDP"
    is_stock = adopts_ddp = True
    large_buckets = (
        "Large ones start too late for backward to hide them. The default can lie off the curve, since it caps its "
        "first bucket at 1 MiB."
    )

    def __init__(self, workload: Workload, cluster: Cluster, settings: DdpSettings, **options: Any) -> None:
        super().__init__(workload, cluster, settings, **options)
        costs, count = self.cost_model.ddp, len(workload.gradients)
        self._used = workload.columns.used
        self._used_bytes = int(self.sizes @ self._used)

        # For each gradient: a copy into its bucket, and unless it is a view of the bucket, a copy back.
        copies_in = np.full(count, 0 if settings.batched_grad_copy else 1)
        copies_back = self._used * (0 if settings.gradient_as_bucket_view else 1)
        hook_s = 0.0
        if self.order.fine:  # the hook that regroups takes each gradient as its own bucket, and copies it both ways
            copies_in, copies_back, hook_s = copies_in + 1, copies_back + 1, costs.fine_s or costs.launch_s
        self._forward = self.make_pass("forward")
        self._backward = self.make_pass(
            "backward", copies_in * costs.copy_in.over(self.sizes), copies_in * costs.copy_launch_s + hook_s
        )
        self._full_points = self.full_points(self._backward)
        self._backs_s, backs_host_s = self.clocks(
            copies_back * costs.copy_back.over(self.sizes), copies_back * costs.copy_launch_s
        )
        self._running_backs_s = self.order.running(self._backs_s), self.order.running(backs_host_s)

        # For each bucket: a launch, and one more pass over it for a batched copy and for compression.
        self._bucket_passes = bool(settings.batched_grad_copy) + bool(settings.compression)
        hooked = settings.deterministic or settings.compression is not None
        self._launch_s = self.all_reduce.launch_s + hooked * costs.python_hook_s
        self._launch_s += self._bucket_passes * costs.copy_launch_s

        # For each step: the buffers, bookkeeping, and finding out which parameters any rank used.
        self._broadcasts = self.buffer_broadcasts() if settings.broadcasts_buffers else []
        self._buffers_s = self.clocks(0.0, costs.buffers_s * settings.broadcasts_buffers)
        self._bookkeeping_s = self.clocks(0.0, costs.step_s + settings.searches_unused * costs.search_s * count)
        self._used_map, self._used_map_launch_s = None, 0.0
        if settings.searches_unused:
            self._used_map = self.small_collective("used-parameter map", USED_FLAG_BYTES * count)
            self._used_map_launch_s, self._used_map.issue_s = self.clocks(0.0, costs.launch_s)

    def schedule(self, layout: Layout, *, described: bool = False) -> Schedule:
        step = self.builder(described)
        edges = self.order.edges(layout)
        all_reduces, launches_s = self._all_reduces(edges)
        if described:
            self.describe(all_reduces, layout, edges.sums(self.running_wire_bytes))
            for all_reduce in all_reduces:
                self.hold_scratch(step, all_reduce)
                if self.settings.compression:
                    step.hold_meanwhile("scratch", all_reduce.sent_bytes, all_reduce)

        # 1. Rank 0's buffers go to all ranks. Earlier microbatches run under no_sync, and then the last one's forward.
        for broadcast in self._broadcasts:
            step.exchange(broadcast)
        if any(self._buffers_s):
            step.compute("copy", *self._buffers_s, "packing and unpacking buffers")
        rounds = self.earlier_microbatches(step)
        step.finish(self._forward)
        step.compute("copy", *self._bookkeeping_s, "DDP's bookkeeping")
        step.end_of("forward")

        # 2. Backward copies each gradient into its bucket. Full buckets launch strictly in order.
        step.begin(self._backward, self._backward_memory)
        step.launch_at(
            self._full_points[edges.starts if self.order.reversed else edges.stops - 1], all_reduces, launches_s
        )
        if self._used_map:
            step.launch_at(np.array([0]), [self._used_map], self._used_map_launch_s)
        step.finish(self._backward)

        # 3. DDP waits for each bucket in turn, and copies its averaged gradients back.
        step.compute_after_each(all_reduces, "copy", *self._copies_back(edges), "copy back bucket")
        step.wait(*rounds, *filter(None, [self._used_map]))
        step.end_of("backward")

        # 4. Every rank clips and updates all the weights.
        if self.workload.clips:
            step.compute("clip", *self.update_s("clip"))
        step.compute("optimizer", *self.update_s("optimizer"))
        step.hold_meanwhile(
            "optimizer temporaries", self.workload.optimizer.temporary_bytes if self.workload.optimizer else 0
        )
        step.free("gradients", self._used_bytes * self._keeps_gradients)
        step.end_of("optimizer")
        resident = self._resident_bytes(all_reduces) if step.counts_memory else {}
        return step.schedule(self.all_reduce.contention.compute_lost_share, resident)

    def _backward_memory(self) -> list[Change]:
        gradients = self._backward.allocations("gradients", self.sizes * self._used, kept=self._keeps_gradients)
        return self._backward.activations() + gradients

    @property
    def _keeps_gradients(self) -> bool:
        """Otherwise each new gradient goes at once into a bucket that it is a view of, or into the sum so far."""
        return not self.settings.gradient_as_bucket_view and self.workload.accumulation_steps == 1

    def _resident_bytes(self, all_reduces: list[Collective]) -> dict[str, int]:
        # The hook that regroups has buckets of its own.
        bucket_bytes = self.workload.size_bytes * (1 + self.order.fine)
        summed_bytes = self._used_bytes * (self.workload.accumulation_steps > 1)
        own_bytes = max(each.sent_bytes for each in all_reduces) * self.settings.deterministic
        return self.resident_bytes(largest_own_bytes=own_bytes) | {"buckets": bucket_bytes, "gradients": summed_bytes}

    def _all_reduces(self, edges: Edges) -> tuple[list[Collective], Floats | float]:
        """Each bucket's all-reduce, and how long launching it holds up the compute stream."""
        sent_bytes = edges.sums(self.running_wire_bytes)
        launch_s, issue_s = self.clocks(0.0, self._launch_s)
        launches_s: Floats | float = launch_s
        if self._bucket_passes:
            launches_s = launches_s + self._bucket_passes * self.cost_model.ddp.copy_in.over(
                edges.sums(self.running_bytes)
            )
        if self.busy_share < 1:
            launches_s = launches_s + (1 - self.busy_share) * self.all_reduce.contention.waiting_lost.over(sent_bytes)
        all_reduces = self.collectives("reduction", self.all_reduce, sent_bytes, issue_s)
        if self.settings.skip_all_reduce_unused_params:
            for k in np.flatnonzero(edges.sums(self._running_used) == 0):
                all_reduces[k].make_instant()
        return all_reduces, launches_s

    def _copies_back(self, edges: Edges) -> tuple[Floats, Floats]:
        """For each bucket, on the device and on the host."""
        device_s, host_s = map(edges.sums, self._running_backs_s)
        if self.settings.compression:
            device_s += self.cost_model.ddp.copy_back.over(edges.sums(self.running_bytes))
        return device_s, host_s

    @cached_property
    def _running_used(self) -> Floats:
        return self.order.running(self._used.astype(np.float64))

    # What the planner asks.

    def link_queues(self) -> list[LinkQueue]:
        ready_s, end_s = self._reached_s[self._backward.point_of], float(self._reached_s[-1])
        return [
            self.link_queue(
                self.all_reduce, ready_s, end_s, self.settings.reduced_in, back_s=self._backs_s[self.order.counted]
            )
        ]

    @property
    def is_alpha_beta(self) -> bool:
        contention, costs = self.all_reduce.contention, self.cost_model.ddp
        disturbed = contention.delay or contention.compute_lost or contention.compute_lost_share
        copied = self._launch_s or costs.copy_in or costs.copy_back or costs.copy_launch_s or contention.waiting_lost
        irregular = (
            len(self.order.dtypes) > 1 or self.settings.skip_all_reduce_unused_params or self._backward.exchanges
        )
        return not (contention.lanes > 1 or disturbed or copied or irregular)

    @property
    def least_cap_bytes(self) -> int:
        """torch.compile fails under DDP unless some cap reaches the 1 MiB at which it makes its first cut."""
        return MIB if self.workload.compiled else 1

    def lower_bound_s(self) -> float:
        """The step ends neither before its compute, nor before the link has carried what each gradient leaves."""
        sent_bytes = self.wire_sizes * (self._used if self.settings.skip_all_reduce_unused_params else 1)
        link_s = earliest_finish_s(self.all_reduce, self._reached_s[self._backward.point_of], sent_bytes)
        backward_s = max(link_s, float(self._reached_s[-1] + self._backs_s.sum())) + self.clocks(0.0, self._launch_s)[0]
        schedule = self.schedule(self.fewest_buckets)
        return max(_seconds_outside_backward(schedule) + backward_s, schedule.host_s, self.workload.compute_s)

    @property
    def takes_cap_list(self) -> bool:
        """DDP does from torch 2.11 on. Only `wrap` runs fine-grained buckets, and it needs no list from DDP."""
        return self.torch_version is None or torch_release(self.torch_version) >= (2, 11) or self.order.fine

    def baselines(self) -> dict[str, Keywords]:
        settings, version = self.settings, self.torch_version
        if settings.batched_grad_copy and version and torch_release(version) < (2, 12):
            raise InputError(f"batched_grad_copy needs torch 2.12, and the plan is for {version}; leave it out")
        found: dict[str, Keywords] = {
            "one bucket": {"bucket_cap_mb": self.order.shared_offsets[-1] // MIB + 1},
            "one per tensor": {"bucket_cap_mb": 1 / MIB},
        }
        if self.takes_cap_list:
            caps = self.order.caps(self.link_queues()[0].mg_wfbp_cuts())
            found["MG-WFBP"] = {"bucket_cap_mb_list": [cap / MIB for cap in caps]}
        if settings.caps_bytes != DEFAULT_CAPS_BYTES:
            found[YOUR_SETTING] = settings.cap_kwargs
        return found

    @classmethod
    def levers(cls, settings: DdpSettings) -> Mapping[Aim, Keywords]:
        found: dict[Aim, Keywords] = {"less memory": {"gradient_as_bucket_view": True}}
        if not settings.compression and settings.bucketing == "coarse":
            found["16-bit gradients"] = {"compression": "bf16"}
        return found

    def plan_notes(self) -> list[str]:
        if self.takes_cap_list:
            return []
        note = (
            f"torch {self.torch_version} has no bucket_cap_mb_list (new in 2.11), so the plan is the best single cap."
        )
        return [
            f"{note} Before 2.4 the first bucket closes at 1 MiB, whatever the cap." if self.order.forced_caps else note
        ]

    def switches(self) -> Iterator[tuple[Keywords, str]]:
        settings, gradients = self.settings, self.workload.gradients
        if not settings.gradient_as_bucket_view:
            caveat = "also saves a copy of the gradients; forbids grad.detach_()"
            yield {"gradient_as_bucket_view": True}, caveat
        if self._broadcasts or any(self._buffers_s):
            switch = "broadcast_buffers" if settings.forward_sync_buffers is None else "forward_sync_buffers"
            yield {switch: False}, "each rank then keeps its own buffers, such as batch norm's statistics"
        if not settings.searches_unused or any(gradient.intermittent for gradient in gradients):
            return
        if self._used.all():
            yield {"find_unused_parameters": False}, "only if every parameter gets a gradient in every step"
        elif self.workload.accumulation_steps == 1:
            yield {"static_graph": True}, "only if the same parameters go unused in every step"

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.settings.static_graph and self.workload.accumulation_steps > 1:
            notes.append(
                "static_graph crashes when the first backward runs under no_sync (pytorch#143580). Leave it off, or "
                "run one backward outside no_sync first."
            )
        if self._backward.exchanges and self.settings.searches_unused and self.cluster.backend == "nccl":
            notes.append(
                "Where ranks leave different parameters unused, they issue the model's collectives and DDP's buckets "
                "in different orders, which hangs NCCL. Give the model's collectives a process group of their own."
            )
        return notes

    @cached_property
    def _reached_s(self) -> Floats:
        return self.reached_s(self._backward, self.fewest_buckets)


def _seconds_outside_backward(schedule: Schedule) -> float:
    """What the device must do before backward starts, and after the gradients are back."""
    first = next(index for index, task in enumerate(schedule.tasks) if task.kind == "backward")
    before = [task.idle_s if isinstance(task, Collective) else task.work_s for task in schedule.tasks[:first]]
    after = [task.work_s for task in schedule.tasks if task.kind == "clip" or task.kind == "optimizer"]
    return sum(before) + sum(after)

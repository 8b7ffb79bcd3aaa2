"""The sharded step: every rank holds all the weights, but only its shard of the gradients and the optimizer's state.

It is a two-shot all-reduce with the update between the shots. Half of the traffic thus moves behind the next forward,
and each rank updates only its share of the weights.

    compute   update |   | forward 0 | forward 1 | backward 1 | backward 0 |             | clip
    network       | gather 0 | gather 1 |                     | reduce 1 | | reduce 0 |

With a `param_dtype` the model holds, computes with and gathers weights of that dtype, and each rank updates a master
copy of its shard in the weights' own. Caps count the weights' own bytes, so the buckets stay the same.

One list of buckets serves both directions. The step is taken from one update to the next, because that is the one
moment at which nothing is in flight.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from ddpsim.costs.cost_model import CollectiveCost
from ddpsim.data.buckets import Edges, Layout, bucket_names
from ddpsim.data.cluster import Cluster
from ddpsim.data.curve import Floats
from ddpsim.data.overheads import CollectiveKind
from ddpsim.data.settings import BucketSettings, FloatType, spelled_keywords
from ddpsim.data.workload import DTYPE_BYTES, Workload, cast_ratio
from ddpsim.errors import InputError
from ddpsim.simulator.schedule import Collective, CollectiveRole, Schedule, Stream
from ddpsim.strategies.base import USED_FLAG_BYTES, Aim, Keywords
from ddpsim.strategies.buckets import BucketStrategy
from ddpsim.strategies.link_queue import LinkQueue, earliest_finish_s
from ddpsim.strategies.passes import Change
from ddpsim.units import MIB

MEGATRON = "Megatron's size rule"
PART_ENDS = (1 / 32, 1 / 4)
"""An elementwise optimizer works in parts, cut at these shares of the bytes, so that the first gathers start early."""
_MEETING_ROUND_S = 500e-6
"""One of the log2(ranks) messages in a row by which the hosts meet, as timed between two CPU ranks over Gloo."""


@dataclass(frozen=True, kw_only=True)
class ShardedSettings(BucketSettings):
    """Buckets fill by DDP's rule, and each is also one all-gather, in reverse order."""

    strategy = "sharded"
    shown = ("deterministic", "compression", "param_dtype", "reduce_dtype", "overlap_gathers")

    param_dtype: FloatType | None = None
    reduce_dtype: FloatType | None = None
    broadcast_buffers: bool | None = None
    """As under DDP. With False, each rank keeps its own buffers."""
    overlap_gathers: bool = True
    """With False, `optimizer.step()` waits for the new weights, so that nothing has to guard their first use."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_switches("broadcast_buffers", "overlap_gathers")
        self.check_dtypes("param_dtype", "reduce_dtype")
        if self.compression and self.reduce_dtype not in (None, super().reduced_in):
            raise InputError(
                f"compression={self.compression!r} and reduce_dtype={self.reduce_dtype!r} both set the dtype in which "
                "gradients are reduced; give one of them"
            )

    @property
    def reduced_in(self) -> FloatType | None:
        return self.reduce_dtype or super().reduced_in or self.param_dtype

    def code(self, workload: Workload, buckets: Sequence[Sequence[str]], world_size: int) -> str:
        """Without a plan, `prepare` fills in reverse registration order. Where that is right, the caps are enough."""
        gradients = sorted(workload.gradients, key=lambda gradient: -(gradient.index or 0))
        unplanned = bucket_names([replace(gradient, unused=False) for gradient in gradients], self)
        if list(map(set, unplanned)) != list(map(set, buckets)):
            return super().code(workload, buckets, world_size)
        keywords = spelled_keywords({"strategy": self.strategy} | self.run_keywords)
        return f"model, optimizer = ddpsim.prepare(model, optimizer{keywords})"


class Sharded(BucketStrategy[ShardedSettings]):
    settings_type = ShardedSettings
    title = "the sharded step"
    summary = "reduce-scatter in backward, all-gather under the next forward"
    script_changes = "prepare replaces DDP, and the loop stays as it is"
    reduction = "reduce_scatter"
    large_buckets = "Large ones start too late for backward to hide them, and keep the next forward waiting."
    frees_buckets = adopts_ddp = True

    def __init__(self, workload: Workload, cluster: Cluster, settings: ShardedSettings, **options: Any) -> None:
        if all(gradient.needed_s is None for gradient in workload.gradients):
            raise InputError(
                f"the workload {workload.name!r} does not say when forward first needs each parameter (needed_s), "
                "which the sharded step is planned by; profile or estimate the model again with this ddpsim"
            )
        if workload.optimizer and not workload.optimizer.shardable:
            raise InputError(
                f"{workload.optimizer.name} is not known to update each tensor on its own, so every rank would keep "
                "all of its state; use one of torch.optim's own optimizers, or another strategy"
            )
        super().__init__(workload, cluster, settings, **options)
        if settings.cap_kwargs:
            self.searched = ()
        # Gloo's own reduce-scatter sends as much as an all-reduce, so there the step never uses it.
        costs, own = self.cost_model.ddp, settings.deterministic or cluster.backend == "gloo"
        self.reduce_scatter = self.reduction_cost("reduce_scatter", own=own)
        self.all_gather = self.cost_model.collective("all_gather", own=own)
        self.network = Stream("network", self.reduce_scatter.contention.lanes)

        guard_s = costs.python_hook_s if settings.overlap_gathers else 0.0
        self._forward = self.make_pass("forward", np.zeros_like(self.sizes), guard_s)
        self._backward = self.make_pass("backward", np.zeros_like(self.sizes), costs.python_hook_s)
        self._full_points = self.full_points(self._backward)
        self._weight_sizes = self.cast_sizes(settings.param_dtype)
        """Of each weight as the model holds it, and so of its gradient."""
        self._running_weight_bytes = self.order.running(self._weight_sizes)
        self._running_copies_s = self.order.running(costs.copy_in.over(self._weight_sizes))

        self._packs_late = cluster.backend == "gloo" and not settings.microbatches
        """Under Gloo the thread that communicates packs each bucket in its turn, and not backward."""

        # An optimizer that needs whole tensors leaves the shards uneven, and the largest sets the pace.
        self._cuts_tensors = workload.optimizer is None or workload.optimizer.elementwise
        largest_share = 0.0 if self._cuts_tensors else float(self.sizes.max() / max(self.sizes.sum(), 1))
        self._share = max(1 / cluster.world_size, largest_share)
        self._master_bytes = self._share * float(self.sizes[self._weight_sizes != self.sizes].sum())

        self._bookkeeping = [self.small_collective("gradient norms", USED_FLAG_BYTES * len(workload.gradients))]
        if settings.broadcast_buffers is not False:
            self._bookkeeping += self.buffer_broadcasts()
        self._bookkeeping_s = self.clocks(0.0, costs.launch_s + costs.buffers_s)
        self._meets = cluster.world_size > 1 and costs.launch_s > 0
        self._meeting_s = _MEETING_ROUND_S * (cluster.world_size - 1).bit_length()

    def schedule(self, layout: Layout, *, described: bool = False) -> Schedule:
        step = self.builder(described)
        edges = self.order.edges(layout)
        sizes, sent = edges.sums(self.running_bytes), edges.sums(self.running_wire_bytes)
        weights = edges.sums(self._running_weight_bytes)
        gathers, gather_launches_s = self._collectives("gather", self.all_gather, edges, weights)
        reductions, launches_s = self._collectives("reduction", self.reduce_scatter, edges, sent)
        for gather in gathers if self.host else ():
            gather.awaited = True
        if described:
            self.describe(gathers, layout, weights)
            self.describe(reductions, layout, sent)

        # 1. Each rank updates its shard in parts, and gathers each part's buckets, in the reverse of their order.
        update_s, issue_s = self.update_s("optimizer", self._share)
        update_s += (
            self.cost_model.ddp.copy_in.at(self._master_bytes) if self._master_bytes else 0.0
        )  # into the weights
        shares = sizes / sizes.sum() if sizes.any() else sizes + 1 / len(sizes)
        for part in self._parts(shares):
            share = float(shares[part].sum())
            step.compute("optimizer", update_s * share, issue_s * share)
            if step.counts_memory:
                step.hold_meanwhile("optimizer temporaries", self._temporary_bytes(sizes[part]))
            step.tasks += reversed(gathers[part])
            step.compute("copy", float(gather_launches_s[part].sum()), label="launch")
        if not self.settings.overlap_gathers:
            step.wait(*gathers)
            step.compute("copy", 0.0)
        step.end_of("optimizer")

        # 2. Forward waits for each bucket where it first needs one of its weights.
        step.begin(self._forward, lambda: self.activations(self._forward, self.settings.param_dtype))
        needed = edges.reduced(np.minimum, self._forward.point_of[self.order.indices])
        by_need = np.argsort(needed)
        step.wait_at(needed[by_need], [gathers[k] for k in by_need.tolist()])
        step.finish(self._forward)
        step.end_of("forward")

        # 3. Under accumulation that was the first microbatch's forward. Only the last one's backward communicates.
        held = weights
        if self.workload.accumulation_steps > 1:
            if self.settings.reduce_dtype and step.counts_memory:  # the microbatches add up in that dtype
                held = edges.sums(self.order.running(self.cast_sizes(self.settings.reduce_dtype)))
            step.allocate("gradients", held.sum(), share=1.0)
        rounds = self.earlier_microbatches(step)

        # 4. When a bucket's gradients are ready, they are packed into one buffer, which is reduce-scattered.
        step.begin(self._backward, self._backward_memory)
        packs_s, points = edges.sums(self._running_copies_s), self._full_points[edges.stops - 1]
        before = step.launch_at(points, reductions, launches_s + packs_s * (not self._packs_late))
        shards_bytes = np.round(self._share * sizes).tolist() if step.counts_memory else []
        for k, (computation, reduction, pack_s) in enumerate(zip(before, reductions, packs_s.tolist(), strict=True)):
            if self._packs_late:
                reduction.idle_s += pack_s
                reduction.busy_s += pack_s
                reduction.lost_s += pack_s
            if step.counts_memory:
                if k == 1:  # by now the ranks know that nobody holds the last step's gradients
                    step.free("gradients", sum(shards_bytes), task=computation)
                step.allocate("gradients", shards_bytes[k], share=1.0, task=computation)
                packer, share = (reduction, 0.0) if self._packs_late else (computation, 1.0)
                step.allocate("buckets", reduction.sent_bytes, share=share, task=packer)
                step.free("gradients", held[k], share=share, task=packer)
                # Autograd holds the gradient that completes the bucket until its hook has launched the reduction.
                self.hold_scratch(step, reduction, self._weight_sizes[self.order.indices[edges.stops[k] - 1]])
                step.free("buckets", reduction.sent_bytes, task=reduction)
        step.finish(self._backward)

        # 5. The ranks share each gradient's norm and whether it was used, and take rank 0's buffers.
        step.compute("copy", *self._bookkeeping_s, "bookkeeping")
        step.tasks += map(self.past_lanes, self._bookkeeping)
        step.wait(*rounds, *reductions, *self._bookkeeping)
        step.end_of("backward")

        # 6. Each rank clips its shard, by norms that it knows already.
        if self.workload.clips:
            step.compute("clip", *self.update_s("clip", self._share))
        else:
            step.compute("copy", 0.0)
        if len(reductions) == 1:
            step.free("gradients", sum(shards_bytes), share=0.0)

        # 7. Each rank reads its weights once, and the hosts meet to compare them.
        if self._meets:
            copies = 0.5 if self.host else 1.0  # on a CPU, the sum takes as long as a copy
            read_s = copies * float(self.cost_model.ddp.copy_in.over(weights).sum())
            step.compute("copy", *self.clocks(read_s, self.cost_model.ddp.copy_launch_s * len(weights)), "checksum")
            step.synchronize()
            step.compute("copy", *self.clocks(0.0, self._meeting_s), "meeting", busy_share=0.0)
        resident = self._resident_bytes(float(sent.max())) if step.counts_memory else {}
        resident["gradients"] = round(sum(shards_bytes))
        return step.schedule(self.reduce_scatter.contention.compute_lost_share, resident)

    def _backward_memory(self) -> list[Change]:
        kept = self.workload.accumulation_steps == 1  # or else it is added to the sum so far
        gradients = self._backward.allocations("gradients", self._weight_sizes, kept=kept)
        return self.activations(self._backward, self.settings.param_dtype) + gradients

    def _resident_bytes(self, largest_sent_bytes: float) -> dict[str, int]:
        dtype = self.settings.param_dtype
        frozen_bytes = sum(weight.size_bytes * cast_ratio(dtype, weight.dtype) for weight in self.workload.frozen)
        weight_bytes = float(self._weight_sizes.sum()) + frozen_bytes
        resident = self.resident_bytes(weight_bytes, state_share=self._share, largest_own_bytes=largest_sent_bytes)
        return resident | {"master weights": round(self._master_bytes)}

    def _temporary_bytes(self, buckets_bytes: Floats) -> float:
        """An optimizer makes temporaries for all its tensors at once (`foreach`), or for one after another."""
        whole_bytes = self.workload.optimizer.temporary_bytes if self.workload.optimizer else 0
        if not self._cuts_tensors or not whole_bytes:
            return whole_bytes
        if whole_bytes >= self.workload.size_bytes > self.sizes.max():
            return float(whole_bytes * self._share * buckets_bytes.sum() / self.workload.size_bytes)
        return float(whole_bytes * min(self._share * buckets_bytes.max() / max(self.sizes.max(), 1), 1))

    def _collectives(
        self, kind: CollectiveRole, cost: CollectiveCost, edges: Edges, sent_bytes: Floats
    ) -> tuple[list[Collective], Floats]:
        """One for each bucket, and how long launching each holds up the compute stream."""
        if not self._cuts_tensors:  # the owner of the largest tensor sends or receives it whole, for every other rank
            largest_share = edges.reduced(np.maximum, self.sizes[self.order.indices]) / edges.sums(
                self.running_bytes
            ).clip(1)
            sent_bytes = sent_bytes * (self.cluster.world_size * largest_share).clip(1)
        launch_s, issue_s = self.clocks(0.0, cost.launch_s + (kind == "reduction") * self.cost_model.ddp.copy_launch_s)
        launches_s = launch_s + (1 - self.busy_share) * cost.contention.waiting_lost.over(sent_bytes)
        return self.collectives(kind, cost, sent_bytes, issue_s), launches_s

    def _parts(self, shares: Floats) -> list[slice]:
        """The buckets of each part of the update, from the last bucket to the first."""
        count = len(shares)
        taken = np.searchsorted(np.cumsum(shares[::-1]), PART_ENDS if self._cuts_tensors else ()) + 1
        stops = sorted({0, *np.minimum(taken, count).tolist(), count})
        return [slice(count - stop, count - start) for start, stop in pairwise(stops)]

    # What the planner asks.

    def collective_costs(self) -> dict[CollectiveKind, CollectiveCost]:
        return {"reduce_scatter": self.reduce_scatter, "all_gather": self.all_gather}

    def link_queues(self) -> list[LinkQueue]:
        """With time reversed, forward is like backward: a weight is ready when forward no longer waits for it."""
        backward, forward = self._backward, self._forward
        return [
            self.link_queue(
                self.reduce_scatter, backward.device_s[backward.point_of], backward.total_s, self.settings.reduced_in
            ),
            self.link_queue(
                self.all_gather,
                self._left_s,
                forward.total_s if self.settings.overlap_gathers else 0.0,
                self.settings.param_dtype,
            ),
        ]

    def lower_bound_s(self) -> float:
        """Each pass takes as long as its compute, and as the link needs for its half of the traffic."""
        backward, forward = self._backward, self._forward
        reduced_s = earliest_finish_s(self.reduce_scatter, backward.device_s[backward.point_of], self.wire_sizes)
        gathered_s = earliest_finish_s(self.all_gather, self._left_s, self._weight_sizes)
        update_s = self.update_s("optimizer", self._share)[0]
        # The first gathers overlap the rest of the update.
        gathers_start_s = update_s * (PART_ENDS[0] if self._cuts_tensors else 1)
        forward_s = max(update_s + forward.total_s, gathers_start_s + gathered_s)
        if not self.settings.overlap_gathers:
            forward_s = max(update_s, gathers_start_s + gathered_s) + forward.total_s
        rest_s = self.workload.earlier_microbatches_s * self.pass_scale + self.update_s("clip", self._share)[0]
        return max(forward_s + max(backward.total_s, reduced_s) + rest_s, self.schedule(self.fewest_buckets).host_s)

    @property
    def fixed_caps(self) -> Keywords | None:
        return self.settings.cap_kwargs or None

    def baselines(self) -> dict[str, Keywords]:
        """Megatron's distributed optimizer fills buckets to 40 million elements, or a million for each rank if more."""
        elements = max(40_000_000, 1_000_000 * self.cluster.world_size)
        return {MEGATRON: {"bucket_cap_mb": elements * DTYPE_BYTES[self.order.dtypes[self.order.largest_dtype]] / MIB}}

    @classmethod
    def levers(cls, settings: ShardedSettings) -> Mapping[Aim, Keywords]:
        found: dict[Aim, Keywords] = {}
        if not settings.param_dtype:
            found["less memory"] = {"param_dtype": "bfloat16"}
        if not settings.reduced_in:
            found["16-bit gradients"] = {"compression": "bf16"}
            found["16-bit weights"] = {"param_dtype": "bfloat16", "reduce_dtype": "float32"}
        return found

    @cached_property
    def _left_s(self) -> Floats:
        """For each gradient, how much of forward is left when its parameter is first needed. Without overlap, none."""
        if not self.settings.overlap_gathers:
            return np.zeros_like(self.sizes)
        return self._forward.total_s - self._forward.device_s[self._forward.point_of]

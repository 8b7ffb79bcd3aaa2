"""FSDP2's `fully_shard`: every rank holds only its shard, and gathers each unit's weights while it needs them.

    compute          | forward 0 | forward 1 |          | backward 1 | backward 0 |
    network   gather 0 | gather 1 |          | gather 1 | gather 0 |  | reduce 1 | | reduce 0 |

A *unit* is the modules of one `fully_shard` call. The root is the unit of whatever is left; it is gathered first, is
never resharded before backward, and is reduced last. With a `shard_size` below the world size (HSDP), the ranks that
hold the same shard also all-reduce it. On a CPU, FSDP2 overlaps nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from ddpsim.costs.cost_model import CollectiveCost, Group
from ddpsim.data.cluster import Cluster, placement_of
from ddpsim.data.overheads import CollectiveKind, UnitCosts
from ddpsim.data.plan import YOUR_SETTING
from ddpsim.data.workload import Workload, cast_ratio
from ddpsim.errors import InputError
from ddpsim.simulator.fast_engine import step_seconds
from ddpsim.simulator.schedule import Collective, CollectiveRole, Schedule, Stream
from ddpsim.strategies.base import NORM_BYTES, Aim, Keywords, Strategy
from ddpsim.strategies.fsdp_settings import FsdpSettings
from ddpsim.strategies.fsdp_units import FsdpUnit, Unit, measured_units, spelled_units, unit_choices, workload_units
from ddpsim.strategies.passes import Change, StepBuilder

GATHERED, GRADIENTS, BUFFERS = "gathered units", "gradients", "buckets"
_SEARCHED = ("units", "shard_size", "reshard_after_forward", "forward_prefetch", "backward_prefetch")
_SEARCHED_IN_A_SCRIPT = ("units", "reshard_root", "forward_prefetch", "backward_prefetch")
"""What can be set on a model that is sharded already. Of the units, that is only whether each one reshards."""
_MOST_SHARD_SIZES, _MOST_KEPT_COUNTS = 5, 16
_FREE = UnitCosts(unit_s=0.0, parameter_s=0.0, optimizer_s=0.0, looping_optimizer_s=0.0, clip_s=0.0)


class Fsdp(Strategy[FsdpSettings, None]):
    """Its settings say everything, so it has no layout beside them. The planner tries other settings."""

    settings_type = FsdpSettings
    title = "FSDP2"
    summary = "each unit's weights are gathered when they are needed"
    is_stock = True
    bucket_noun = "unit"
    reduction = "reduce_scatter"

    def __init__(self, workload: Workload, cluster: Cluster, settings: FsdpSettings, **options: Any) -> None:
        if not workload.modules:
            raise InputError(
                f"the workload {workload.name!r} has no module tree, which FSDP's units are made from; "
                "profile or estimate the model again with this ddpsim"
            )
        super().__init__(workload, cluster, settings, **options)
        self.searched = tuple(key for key in _SEARCHED if key not in settings.keywords)
        if workload.sharding is not None:
            own = FsdpSettings().for_workload(workload)
            self.searched = tuple(key for key in _SEARCHED_IN_A_SCRIPT if getattr(settings, key) == getattr(own, key))
        world_size = cluster.world_size
        self.shard_size = settings.shard_size or world_size
        if world_size % self.shard_size:
            raise InputError(f"shard_size is {self.shard_size}; choose one that divides the {world_size} ranks")
        shards, replicas = Group(self.shard_size), Group(world_size // self.shard_size, stride=self.shard_size)
        self.all_gather = self.cost_model.collective("all_gather", group=shards)
        # The fixed-order sum runs over all ranks at once.
        self.reduce_scatter = (
            self.reduction_cost("reduce_scatter", own=True)
            if settings.deterministic
            else self.cost_model.collective("reduce_scatter", group=shards)
        )
        self.between_replicas = self.cost_model.collective("all_reduce", group=replicas) if replicas.size > 1 else None
        self.network, self._second_network = Stream("shards"), Stream("replicas")
        self._overlaps = cluster.backend != "gloo" and workload.device != "cpu"
        self._shards_inside_nodes = self.shard_size == placement_of(cluster, world_size).node_size
        self._costs = self.cost_model.ddp.units or (UnitCosts() if self.cost_model.ddp.launch_s else _FREE)

        self.units = workload_units(workload) if settings.units is None else settings.units
        self._root, *units = measured_units(
            workload, self.units, settings.reshard_after_forward, settings.param_dtype, settings.reduce_dtype
        )
        self._root.reshards |= settings.reshard_root
        self._forward_units = sorted((u for u in units if u.forward_s), key=lambda u: u.forward_s or ())
        self._backward_units = sorted((u for u in units if u.backward_s), key=lambda u: u.backward_s or ())
        self._forward = self.make_pass("forward", cuts_s=[s for u in self._forward_units for s in u.forward_s or ()])
        self._backward = self.make_pass(
            "backward", cuts_s=[s for u in self._backward_units for s in u.backward_s or ()]
        )
        self._broadcasts = [] if settings.broadcast_buffers is False else self.buffer_broadcasts()
        self._weight_bytes = sum(unit.weight_bytes for unit in (self._root, *units))

    def schedule(self, layout: None, *, described: bool = False) -> Schedule:
        step, workload = self.builder(described), self.workload

        for broadcast in self._broadcasts:
            step.exchange(broadcast)

        # 1. Every microbatch gathers, and by default reduces.
        if workload.accumulation_steps > 1:
            one = StepBuilder(None, described=False)
            self._microbatch(one, reduces=self.settings.reduce_every_microbatch)
            each, count = (
                one.schedule(self.all_gather.contention.compute_lost_share, {}),
                workload.accumulation_steps - 1,
            )
            step.compute("accumulation", count * step_seconds(each), count * each.host_s)
        self._microbatch(step)

        # 2. Each rank clips and updates its shard.
        # A recording under FSDP2 has taken the default costs of DTensors out of these two, so those go back in.
        share, costs = 1 / self.shard_size, UnitCosts() if workload.sharding else self._costs
        if workload.clips:
            self.clip_shard(step, share, self.small_collective("gradient norm", NORM_BYTES))
            step.compute("clip", *self.clocks(0.0, costs.clip_s * len(workload.gradients)))
        work_s, issue_s = self.update_s("optimizer", share)
        each_s = costs.of_optimizer_s(workload.optimizer) if work_s else 0.0
        sharded_s = self.clocks(0.0, each_s * len(workload.gradients))
        step.compute("optimizer", work_s + sharded_s[0], issue_s + sharded_s[1])
        step.hold_meanwhile(
            "optimizer temporaries", share * (workload.optimizer.temporary_bytes if workload.optimizer else 0)
        )
        if workload.accumulation_steps == 1:
            step.free(
                GRADIENTS, sum(unit.gradient_bytes // self.shard_size for unit in (self._root, *self._backward_units))
            )
        step.end_of("optimizer")
        own_bytes = (
            max(unit.reduced_bytes for unit in (self._root, *self._backward_units)) * self.settings.deterministic
        )
        resident = self.resident_bytes(self._weight_bytes * share, state_share=share, largest_own_bytes=own_bytes)
        resident[GRADIENTS] = 0
        if workload.accumulation_steps > 1:
            resident[GRADIENTS] = round(workload.size_bytes * share)
            # Deterministic mode's no_sync sums whole gradients too, so that the bits are DDP's.
            if self.settings.deterministic or not self.settings.reduce_every_microbatch:
                resident[GRADIENTS] += sum(unit.reduced_bytes for unit in (self._root, *self._backward_units))
        return step.schedule(self.all_gather.contention.compute_lost_share, resident)

    def _microbatch(self, step: StepBuilder, *, reduces: bool = True) -> None:
        root, gathers = self._root, dict[Unit, Collective]()

        def prefetch(units: Sequence[Unit]) -> None:
            for unit in units:
                if unit not in gathers:
                    gathers[unit] = self._gather(step, unit)

        def unshard(unit: Unit) -> None:
            """Waits for the gather, and copies each weight out of its buffer."""
            prefetch([unit])
            step.wait(gathers.pop(unit))
            self._copy(step, unit, unit.gathered_bytes, "copy out")
            step.allocate(GATHERED, unit.gathered_bytes)

        # Forward. A host that is ahead issues the next gather before the device has begun this unit, unasked.
        host, units = self.host, self._forward_units
        is_ahead = self._overlaps and (host is None or host.forward_s + self._python_s(units) < self.workload.forward_s)
        ahead = max(self.settings.forward_prefetch, is_ahead)
        step.begin(self._forward, lambda: self.activations(self._forward, self.settings.param_dtype))
        unshard(root)
        prefetch(units[:is_ahead])
        buffer_bytes = root.gathered_bytes
        for k, unit in enumerate(units):
            step.advance(self._forward.cut_points[2 * k])
            unshard(unit)
            step.free(GATHERED, buffer_bytes)  # a buffer is kept until the next one has been copied out
            buffer_bytes = unit.gathered_bytes
            prefetch(units[k + 1 : k + 1 + ahead])
            step.advance(self._forward.cut_points[2 * k + 1])
            step.free(GATHERED, unit.gathered_bytes * (unit.reshards or not unit.backward_s))
        step.finish(self._forward)
        step.free(GATHERED, buffer_bytes + (root.gathered_bytes if root.reshards else 0))
        step.end_of("forward")

        # Backward. Each unit that was resharded is gathered again, during the backward of the one before it.
        units, ahead = self._backward_units, self.settings.backward_prefetch
        step.begin(self._backward, self._backward_memory)
        if root.reshards:
            unshard(root)
            step.free(GATHERED, root.gathered_bytes)
        prefetch([unit for unit in units[:1] if unit.reshards])
        last: list[Collective] = []
        for k, unit in enumerate(units):
            step.advance(self._backward.cut_points[2 * k])
            if unit.reshards:
                unshard(unit)
                step.free(GATHERED, unit.gathered_bytes)
            prefetch([each for each in units[k + 1 : k + 1 + ahead] if each.reshards])
            step.advance(self._backward.cut_points[2 * k + 1])
            last = self._reduce(step, unit, last) if reduces else last
        step.finish(self._backward)
        last = self._reduce(step, root, last) if reduces else last
        step.wait(*last)
        step.compute("copy", 0.0)
        step.free(BUFFERS, last[0].sent_bytes if last else 0)
        step.end_of("backward")

    def _gather(self, step: StepBuilder, unit: Unit) -> Collective:
        """Copies the rank's shard into a buffer for the whole unit, and fills that from the other ranks."""
        self._copy(step, unit, unit.weight_bytes // self.shard_size, "copy in")
        step.allocate(GATHERED, unit.gathered_bytes)
        gather = self._launch(step, "gather", self.all_gather, unit, unit.gathered_bytes)
        gather.params, gather.size_bytes = (*unit.trained, *unit.frozen), unit.weight_bytes
        return gather

    def _reduce(self, step: StepBuilder, unit: Unit, last: list[Collective]) -> list[Collective]:
        """Reshards a unit after its backward, and reduces its gradients. `last` is the reduction before, if any."""
        step.free(GATHERED, unit.gathered_bytes * bool(unit.forward_s or unit is self._root))
        if not unit.trained:
            return last
        # One buffer serves at a time, so compute waits for the reduce-scatter before.
        step.wait(*last[:1])
        self._copy(step, unit, unit.reduced_bytes, "copy gradients", python_share=1.0)
        step.free(BUFFERS, last[0].sent_bytes if last else 0, share=0.0)
        step.allocate(BUFFERS, unit.reduced_bytes)
        step.free(GRADIENTS, unit.computed_bytes)
        step.allocate(
            GRADIENTS, unit.gradient_bytes // self.shard_size * (self.workload.accumulation_steps == 1), share=1.0
        )
        reduction = self._launch(step, "reduction", self.reduce_scatter, unit, unit.reduced_bytes)
        self.hold_scratch(step, reduction)
        reduction.params, reduction.size_bytes = tuple(unit.trained), unit.gradient_bytes
        if self.between_replicas is None:
            return [reduction]
        across = self._launch(step, "reduction", self.between_replicas, unit, unit.reduced_bytes // self.shard_size)
        across.stream, across.after = self._second_network, (reduction,)
        if self._shards_inside_nodes:  # then this is the only traffic between nodes
            across.link_s = 0.0
        return [reduction, across]

    def _launch(
        self, step: StepBuilder, kind: CollectiveRole, cost: CollectiveCost, unit: Unit, sent_bytes: int
    ) -> Collective:
        work_s, issue_s = self.clocks(0.0, cost.launch_s * bool(unit.count))
        [collective] = self.collectives(kind, cost, [sent_bytes], issue_s)
        collective.sent_bytes = sent_bytes
        if not unit.count or (self.shard_size == 1 and cost is not self.between_replicas):
            collective.make_instant()
        if work_s:
            step.compute("copy", work_s, label="launch")
        step.launch(collective)
        if self.cluster.backend == "gloo" and not (kind == "reduction" and self.settings.deterministic):
            step.hold_meanwhile("scratch", sent_bytes)  # Gloo works in a copy of the whole tensor
        if not self._overlaps:
            step.wait(collective)
            step.compute("copy", 0.0)
        return collective

    def _copy(self, step: StepBuilder, unit: Unit, size_bytes: int, label: str, python_share: float = 0.5) -> None:
        """A pass over the bytes, with its share of the collective's Python. A gather has two passes."""
        python_s = self._python_s([unit]) * python_share
        copy_s = self.cost_model.ddp.copy_in.at(size_bytes) * self._costs.copies if unit.count else 0.0
        step.compute("copy", *self.clocks(copy_s, python_s), label)

    def _python_s(self, units: Sequence[Unit]) -> float:
        return sum(self._costs.unit_s + self._costs.parameter_s * unit.count for unit in units)

    def _backward_memory(self) -> list[Change]:
        gradients = self._backward.allocations(GRADIENTS, self.cast_sizes(self.settings.param_dtype))
        return self.activations(self._backward, self.settings.param_dtype) + gradients

    def collective_costs(self) -> dict[CollectiveKind, CollectiveCost]:
        return {"reduce_scatter": self.reduce_scatter, "all_gather": self.all_gather}

    def wire_share(self, dtype: str) -> float:
        return cast_ratio(self.settings.reduce_dtype or self.settings.param_dtype, dtype)

    # What the planner asks. It keeps what the user gave, and FSDP2's default comes first in every list.

    def starts(self) -> list[Keywords]:
        """Units of their own for the embedding and the head may save what is missing."""
        if self.workload.sharding is not None:
            return [{}]
        return [self._shardings[0] | {"units": units} for units in self._unit_choices[:2]]

    def stages(self) -> list[list[Keywords]]:
        settings = self.settings
        forward = (0, 1, 2) if "forward_prefetch" in self.searched else (settings.forward_prefetch,)
        backward = (1, 2) if "backward_prefetch" in self.searched else (settings.backward_prefetch,)
        prefetches = [{"forward_prefetch": f, "backward_prefetch": b} for f, b in product(forward, backward)]
        if self.workload.sharding is not None:
            return [self._reshardings(), prefetches]
        return [self._shardings, [{"units": units} for units in self._unit_choices], prefetches]

    def baselines(self) -> dict[str, Keywords]:
        return {"FSDP2's default" if self.workload.sharding is None else YOUR_SETTING: {}}

    def changes_from(self, other: FsdpSettings) -> str:
        own, parts = self.settings, []
        if kept := sum(was and not now for was, now in zip(other.reshards, own.reshards, strict=True)):
            share = "all" if kept == len(own.reshards) else f"{kept} of the"
            parts.append(f"keep {share} {len(own.reshards)} units gathered after forward")
        if other.reshard_root and not own.reshard_root:
            parts.append("stop resharding the root")
        for phase in ("forward", "backward"):
            if (count := getattr(own, f"{phase}_prefetch")) != getattr(other, f"{phase}_prefetch"):
                parts.append(f"prefetch {count} unit(s) in {phase}")
        return " and ".join(parts)

    def edits(self) -> Iterator[tuple[str, Keywords, str]]:
        if self.workload.sharding is None:
            return
        settings, world_size = self.settings, self.cluster.world_size
        if self.workload.accumulation_steps > 1 and settings.reduce_every_microbatch:
            code = "model.set_requires_gradient_sync(is_last_microbatch)"
            yield code, {"reduce_every_microbatch": False}, "holds whole gradients between microbatches"
        for size in self._shard_sizes:
            if size != self.shard_size:
                shape = f'({world_size // size}, {size}), mesh_dim_names=("replicate", "shard")'
                code = f"fully_shard(..., mesh=init_device_mesh(..., {shape}))"
                yield code, {"shard_size": size}, f"shards over {size} ranks, and replicates over the rest"
        for units in unit_choices(self.workload):
            if [unit.modules for unit in units] != [unit.modules for unit in self.units]:
                keywords = {"units": units, "reshard_after_forward": any(settings.reshards)}
                code = f"fully_shard([model.get_submodule(name) for name in unit]) for unit in {spelled_units(units)}"
                yield code, keywords, f"with reshard_after_forward={any(settings.reshards)}"

    def _reshardings(self) -> list[Keywords]:
        """Ever more of the last units stay gathered. Backward needs those first, so they hold the memory least long."""
        root = {"reshard_root": False} if "reshard_root" in self.searched else {}
        if "units" not in self.searched or self.settings.reshard_after_forward is not None:
            return [root]
        units = self.units
        counts = sorted({len(units) * k // _MOST_KEPT_COUNTS for k in range(_MOST_KEPT_COUNTS + 1)})
        kept = tuple(replace(unit, reshard_after_forward=False) for unit in units)
        return [root | {"units": units[: len(units) - count] + kept[len(units) - count :]} for count in counts]

    def bucket_count(self, layout: None) -> int:
        return len(self.units) + 1

    @classmethod
    def levers(cls, settings: FsdpSettings) -> Mapping[Aim, Keywords]:
        found: dict[Aim, Keywords] = {}
        if not settings.param_dtype:
            found["less memory"] = {"param_dtype": "bfloat16"}
        if not settings.param_dtype and not settings.reduce_dtype:
            found["16-bit gradients"] = {"reduce_dtype": "bfloat16"}
            found["16-bit weights"] = {"param_dtype": "bfloat16", "reduce_dtype": "float32"}
        return found

    @classmethod
    def on_more_ranks(cls, settings: FsdpSettings) -> FsdpSettings:
        return replace(settings, shard_size=None)

    @cached_property
    def _unit_choices(self) -> list[tuple[FsdpUnit, ...]]:
        return list(unit_choices(self.workload)) if self.settings.units is None else [self.settings.units]

    @cached_property
    def _shard_sizes(self) -> list[int]:
        """Over all ranks first, and then over whole nodes in ever fewer numbers, down to one."""
        world_size = self.cluster.world_size
        node_size = placement_of(self.cluster, world_size).node_size
        doubled = [node_size << power for power in range(world_size.bit_length())]
        smaller = [size for size in doubled if 1 < size < world_size and not world_size % size][:_MOST_SHARD_SIZES]
        return [world_size, *reversed(smaller)]

    @cached_property
    def _shardings(self) -> list[Keywords]:
        settings = self.settings
        sizes = [settings.shard_size] if settings.shard_size else self._shard_sizes
        reshards = (True, False) if settings.reshard_after_forward is None else (settings.reshard_after_forward,)
        return [{"shard_size": size, "reshard_after_forward": each} for size, each in product(sizes, reshards)]

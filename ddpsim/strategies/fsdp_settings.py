"""FSDP2's keywords, and the stock PyTorch code that applies them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ddpsim.data.checks import MAX_RANKS, check_count
from ddpsim.data.settings import COMPRESSED_DTYPES, FloatType, Settings
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.strategies.fsdp_units import FsdpUnit, spelled_units

_UNITS_BY_NAME = "units = [[model.get_submodule(name) for name in unit] for unit in names]"


@dataclass(frozen=True, kw_only=True)
class FsdpSettings(Settings):
    """FSDP2's `fully_shard`."""

    strategy = "fsdp"
    shown = ("deterministic", "shard_size", "param_dtype", "reduce_dtype")
    saved_types: ClassVar[Mapping[str, Any]] = {"units": tuple[FsdpUnit, ...]}

    deterministic: bool = False
    reshard_after_forward: bool | None = None
    shard_size: int | None = None
    """The ranks that share one replica of the model; by default all."""
    param_dtype: FloatType | None = None
    reduce_dtype: FloatType | None = None
    broadcast_buffers: bool | None = None
    """As under DDP. With False, each rank keeps its own buffers."""
    units: tuple[FsdpUnit, ...] | None = None
    """In forward order, by default one for each repeated block. The root takes the rest, and is not listed."""
    forward_prefetch: int = 0
    """How many of the following units each one gathers early by `set_modules_to_forward_prefetch`."""
    backward_prefetch: int = 1
    """Likewise in backward, where one is FSDP2's own behaviour."""
    reshard_root: bool = False
    """Whether the root too is resharded after forward, only to be gathered again at once."""
    reduce_every_microbatch: bool = True
    """False is `set_requires_gradient_sync(False)` for all but the last, which holds whole gradients meanwhile."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_switches("reshard_after_forward", "broadcast_buffers", "reshard_root", "reduce_every_microbatch")
        if self.shard_size is not None:
            check_count("shard_size", self.shard_size, low=1, high=MAX_RANKS)
        self.check_dtypes("param_dtype", "reduce_dtype")
        if self.units is not None:
            if not isinstance(self.units, list | tuple) or not all(isinstance(u, FsdpUnit) for u in self.units):
                raise InputError(f"units is {self.units!r:.60}; leave it out, and let ddpsim.plan choose them")
            object.__setattr__(self, "units", tuple(self.units))
        check_count("forward_prefetch", self.forward_prefetch, high=64)
        check_count("backward_prefetch", self.backward_prefetch, low=1, high=64)

    @classmethod
    def taken(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Where the others compress their gradients, FSDP2 reduces in that dtype."""
        own = super().taken(keywords)
        if keywords.get("compression") in tuple(COMPRESSED_DTYPES) and not own.get("reduce_dtype"):
            own["reduce_dtype"] = COMPRESSED_DTYPES[keywords["compression"]]
        return own

    @property
    def reshards(self) -> list[bool]:
        """For each of the `units`."""
        common = self.reshard_after_forward
        return [unit.reshard_after_forward if common is None else common for unit in self.units or ()]

    def for_workload(self, workload: Workload) -> "FsdpSettings":
        """A job that was recorded under FSDP2 starts from its own setting."""
        if (own := workload.sharding) is None or self.units is not None:
            return super().for_workload(workload)
        keywords = {key: value for key, value in vars(own).items() if key not in ("strategy", "reshards", "measured_s")}
        pairs = zip(own.units, own.reshards, strict=True)
        keywords["units"] = [FsdpUnit(modules=modules, reshard_after_forward=each) for modules, each in pairs]
        return Settings.for_workload(self.with_defaults(keywords), workload)

    def as_by_default(self) -> "FsdpSettings":
        units = self.units and tuple(FsdpUnit(modules=unit.modules) for unit in self.units)
        usual = replace(self, units=units, reshard_after_forward=None, reshard_root=False)
        return replace(usual, forward_prefetch=0, backward_prefetch=1)

    def code(self, workload: Workload, buckets: Sequence[Sequence[str]], world_size: int) -> str:
        """Stock PyTorch, which has no deterministic mode."""
        if self.deterministic:
            return super().code(workload, buckets, world_size)
        if self.keeps_units_of(workload):
            return self._code_for_a_sharded_model(workload)
        shard_size, device = self.shard_size or world_size, "cpu" if workload.device == "cpu" else "cuda"
        dtypes = {"param_dtype": self.param_dtype, "reduce_dtype": self.reduce_dtype}
        policy = ", ".join(f"{key}=torch.{dtype}" for key, dtype in dtypes.items() if dtype)
        shape = f"({world_size},)"
        if shard_size < world_size:
            shape = f'({world_size // shard_size}, {shard_size}), mesh_dim_names=("replicate", "shard")'
        common = "mesh=mesh, mp_policy=policy" if policy else "mesh=mesh"
        lines = ["import torch"] if policy else []
        lines += [
            "from torch.distributed.device_mesh import init_device_mesh",
            f"from torch.distributed.fsdp import {'MixedPrecisionPolicy, ' if policy else ''}fully_shard",
            "",
            f'mesh = init_device_mesh("{device}", {shape})',
        ]
        if policy:
            lines.append(f"policy = MixedPrecisionPolicy({policy})")
        if self.units:
            lines += [
                f"names = {spelled_units(self.units)}",
                _UNITS_BY_NAME,
                "for unit in units:",
                f"    fully_shard(unit, {common}, reshard_after_forward={self.reshard_after_forward is not False})",
            ]
        lines.append(f"fully_shard(model, {common})  # make the optimizer after this")
        return "\n".join([*lines, *self._prefetching_code(0, 1)])

    def keeps_units_of(self, workload: Workload) -> bool:
        """Whether the job was recorded under FSDP2, and these settings leave its calls of `fully_shard` as they are."""
        if (own := workload.sharding) is None or self.deterministic:
            return False
        same = all(getattr(self, key) == getattr(own, key) for key in ("shard_size", "param_dtype", "reduce_dtype"))
        return same and tuple(unit.modules for unit in self.units or ()) == own.units

    def _code_for_a_sharded_model(self, workload: Workload) -> str:
        own = workload.sharding
        assert own is not None
        lines = self._prefetching_code(own.forward_prefetch, own.backward_prefetch)
        for reshards in (False, True):
            changed = [k for k, each in enumerate(self.reshards) if each == reshards != own.reshards[k]]
            is_tail = changed == list(range(len(own.units)))[-len(changed) :]
            if changed:
                which = f"units[{changed[0]}:]".replace("[0:]", "") if is_tail else f"[units[k] for k in {changed}]"
                lines += [f"for unit in {which}:", f"    unit[0].set_reshard_after_forward({reshards}, recurse=False)"]
        if lines:
            lines = [f"names = {spelled_units(self.units or ())}", _UNITS_BY_NAME, *lines]
        if self.reshard_root != own.reshard_root:
            lines.append(f"model.set_reshard_after_forward({self.reshard_root}, recurse=False)")
        return "\n".join(["# after your calls of fully_shard" if lines else "# keep fully_shard as it is", *lines])

    def _prefetching_code(self, forward: int, backward: int) -> list[str]:
        """From these counts to the settings' own."""
        prefetches = [
            f"    unit.set_modules_to_{direction}_prefetch(firsts{following}[:{count}])"
            for direction, following, count, usual in (
                ("forward", "[k + 1 :]", self.forward_prefetch, forward),
                ("backward", "[:k][::-1]", self.backward_prefetch, backward),
            )
            if count != usual
        ]
        if not self.units or not prefetches:
            return []
        return ["firsts = [unit[0] for unit in units]", "for k, unit in enumerate(firsts):", *prefetches]

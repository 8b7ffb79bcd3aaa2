"""What a workload knows of its model beyond the gradients: the inputs of sharding, and of peak memory."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

from ddpsim.data.checks import MAX_BYTES, check_count, check_number, check_seconds
from ddpsim.errors import InputError

Levels = tuple[tuple[float, int], ...]
"""`(at_s, size_bytes)` in time order, counted from the start of a phase. Each size holds until the next."""


@dataclass(frozen=True, kw_only=True)
class Submodule:
    """One node of the module tree. A weight belongs to the deepest listed module whose name its own starts with."""

    name: str
    """As `named_modules()` gives it. The root is not listed."""
    kind: str
    """The name of its class."""
    forward_s: tuple[float, float] | None = None
    """When its first call starts and its last ends, from the start of forward. None if it is never called."""
    backward_s: tuple[float, float] | None = None
    """When backward enters it and leaves it, from the start of backward. None if backward never passes through."""

    def __post_init__(self) -> None:
        for phase, span in (("forward_s", self.forward_s), ("backward_s", self.backward_s)):
            if span is not None:
                check_seconds(f"the end in {phase} of module {self.name!r}", span[1])
                check_number(f"the start in {phase} of module {self.name!r}", span[0], high=span[1])

    def faster(self, speed: float) -> "Submodule":
        forward_s, backward_s = (s and (s[0] / speed, s[1] / speed) for s in (self.forward_s, self.backward_s))
        return replace(self, forward_s=forward_s, backward_s=backward_s)


@dataclass(frozen=True, kw_only=True)
class FrozenWeight:
    """A parameter that is not trained. It takes memory, and FSDP shards and gathers it."""

    name: str
    size_bytes: int
    dtype: str = "float32"
    """Any of torch's, such as `uint8` for quantized weights."""
    aliases: tuple[str, ...] = ()
    """Its other names, if it is tied."""

    def __post_init__(self) -> None:
        check_count(f"size_bytes of the frozen weight {self.name!r}", self.size_bytes, high=MAX_BYTES)


@dataclass(frozen=True, kw_only=True)
class Activations:
    """The bytes alive during one microbatch in every tensor but weights, buffers, gradients and optimizer state."""

    forward: Levels
    backward: Levels
    resident_bytes: int = 0
    """What stays through the whole step, such as the batch. The levels come on top of it."""
    cast_bytes: int = 0
    """The part of the level at the end of forward that is autocast's copies of the weights."""

    def __post_init__(self) -> None:
        check_count("the activations' resident_bytes", self.resident_bytes, high=MAX_BYTES)
        check_count("the activations' cast_bytes", self.cast_bytes, high=MAX_BYTES)
        for phase, levels in (("forward", self.forward), ("backward", self.backward)):
            for at_s, size_bytes in levels:
                check_seconds(f"a time in the activations of {phase}", at_s)
                check_count(f"a size in the activations of {phase}", size_bytes, high=MAX_BYTES)
            for (earlier_s, _), (later_s, _) in pairwise(levels):
                if later_s < earlier_s:
                    raise InputError(f"the activations of {phase} have {later_s} after {earlier_s}; sort them by time")

    def faster(self, speed: float) -> "Activations":
        forward, backward = (tuple((s / speed, size) for s, size in each) for each in (self.forward, self.backward))
        return replace(self, forward=forward, backward=backward)


@dataclass(frozen=True, kw_only=True)
class OptimizerState:
    """What the optimizer holds for the whole model on one rank."""

    name: str
    """The name of its class."""
    state_bytes: int = 0
    temporary_bytes: int = 0
    """The most that `step()` holds beyond its state."""
    elementwise: bool = True
    """It updates each element on its own, so that a tensor can be cut into shards."""
    loops: bool = False
    """It calls many operators for each tensor, as Adam does without `foreach` or `fused`."""
    shardable: bool = True
    """It is known to update each tensor from that tensor alone, so that the ranks can share its work."""

    def __post_init__(self) -> None:
        check_count("the optimizer's state_bytes", self.state_bytes, high=MAX_BYTES)
        check_count("the optimizer's temporary_bytes", self.temporary_bytes, high=MAX_BYTES)


@dataclass(frozen=True, kw_only=True)
class GpuSpec:
    """The figures of a workload's GPU that costs and memory depend on. None is for not known."""

    memory_bytes: int | None = None
    memory_bytes_per_s: float | None = None
    multiprocessors: int | None = None

    def __post_init__(self) -> None:
        if self.memory_bytes is not None:
            check_count("the GPU's memory_bytes", self.memory_bytes, low=1, high=MAX_BYTES)
        if self.memory_bytes_per_s is not None:
            check_number("the GPU's memory_bytes_per_s", self.memory_bytes_per_s, low=1e6, high=1e18)
        if self.multiprocessors is not None:
            check_count("the GPU's multiprocessors", self.multiprocessors, low=1, high=2**20)


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """How the recorded job had sharded the model with `fully_shard`. Its plans start from this, and keep the units."""

    strategy: str
    units: tuple[tuple[str, ...], ...]
    """The modules of each call but the root's, in forward order."""
    reshards: tuple[bool, ...]
    """Each unit's `reshard_after_forward`."""
    reshard_root: bool = False
    shard_size: int | None = None
    param_dtype: str | None = None
    reduce_dtype: str | None = None
    forward_prefetch: int = 0
    backward_prefetch: int = 1
    reduce_every_microbatch: bool = True
    measured_s: dict[str, float] = field(default_factory=dict)
    """Where a typical step went, as `Timeline.parts_s` says it."""

    def __post_init__(self) -> None:
        for seconds in self.measured_s.values():
            check_seconds("a time in measured_s", seconds)
        if len(self.reshards) != len(self.units):
            raise InputError(f"reshards has {len(self.reshards)} entries; give one for each of the units")

"""What communication costs beyond its time on an idle link. Every default is zero: the alpha-beta model."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from typing_extensions import Self

from ddpsim.data.checks import check_count, check_number, check_seconds
from ddpsim.data.curve import Curve
from ddpsim.data.model import OptimizerState

CollectiveKind = Literal["all_reduce", "reduce_scatter", "all_gather"]
COLLECTIVE_KINDS: tuple[CollectiveKind, ...] = get_args(CollectiveKind)


@dataclass(frozen=True, kw_only=True)
class UnitCosts:
    """What FSDP2 adds around its collectives. `calibrate` measures them; these defaults are from one x86 server."""

    unit_s: float = 300e-6
    """Its Python each time that it gathers or reduces a unit."""
    parameter_s: float = 25e-6
    """The same for each of the unit's parameters."""
    optimizer_s: float = 60e-6
    """What the optimizer's step takes longer for each parameter, because that is a DTensor."""
    looping_optimizer_s: float = 400e-6
    """Likewise for an optimizer without `foreach` or `fused`, as is the default on a CPU."""
    clip_s: float = 25e-6
    """Likewise for clipping."""
    copies: float = 1.0
    """How many of DDP's copies into a bucket each of its own takes as long as. It copies into fresh memory."""

    def __post_init__(self) -> None:
        for name in ("unit_s", "parameter_s", "optimizer_s", "looping_optimizer_s", "clip_s"):
            check_seconds(name, getattr(self, name))
        check_number("copies", self.copies, high=1000)

    def of_optimizer_s(self, optimizer: OptimizerState | None) -> float:
        return self.looping_optimizer_s if optimizer and optimizer.loops else self.optimizer_s


@dataclass(frozen=True, kw_only=True)
class DdpCosts:
    """The work around the collectives. The two curves are the device's time, and all the rest is the host's.

    On a GPU the host usually runs ahead, and its costs then do not show. On a CPU the host is the device.
    """

    copy_in: Curve = field(default_factory=Curve)
    """Scaling one gradient into its bucket."""
    copy_back: Curve = field(default_factory=Curve)
    """Copying one averaged gradient back out. `gradient_as_bucket_view` removes it."""
    launch_s: float = 0.0
    """Starting one of the backend's collectives."""
    search_s: float = 0.0
    """The graph walk of `find_unused_parameters`, for each gradient."""
    step_s: float = 0.0
    """Bookkeeping once in each step."""
    buffers_s: float = 0.0
    """Packing and unpacking the module's buffers, once in each step in which they are broadcast."""
    buffer_s: float = 0.0
    """The same for each buffer, where `buffers_s` was not measured on the model itself."""
    copy_launch_s: float = 0.0
    """Handing one copy to the GPU, in either direction."""
    python_hook_s: float = 0.0
    """One call of a hook that is written in Python, such as a comm hook or the sharded step's hook on a gradient."""
    fine_s: float = 0.0
    """What fine-grained bucketing adds for each gradient."""
    own_launch_s: float = 0.0
    """How much longer it takes to start one of ddpsim's own collectives than one of the backend's."""
    units: UnitCosts | None = None
    """None takes the defaults, unless `launch_s` is zero and the host is thus taken to cost nothing."""

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.name.endswith("_s"):
                check_seconds(each.name, getattr(self, each.name))


@dataclass(frozen=True, kw_only=True)
class Contention:
    """How collectives get in the way of each other and of compute. Curves are over the collective's size."""

    lanes: int = 1
    """Collectives in flight at once: one under NCCL, two under Gloo."""
    hidden: Curve = field(default_factory=Curve)
    """The part of a collective that leaves the link free for another one in flight."""
    delay: Curve = field(default_factory=Curve)
    """How much longer a collective takes while compute keeps the device busy."""
    compute_lost: Curve = field(default_factory=Curve)
    """Compute time that one collective takes away, however long it runs: CPU time, or memory bandwidth."""
    waiting_lost: Curve = field(default_factory=Curve)
    """Gloo only: the delay in waking the training thread after it launches a collective, where it sleeps."""
    compute_lost_share: float = 0.0
    """The share of compute speed that is lost for as long as a collective runs: NCCL's SMs."""

    def __post_init__(self) -> None:
        check_count("lanes", self.lanes, low=1, high=64)
        check_number("compute_lost_share", self.compute_lost_share, high=1)

    def with_curves(self, change: Callable[[Curve], Curve]) -> "Contention":
        names = ("hidden", "delay", "compute_lost", "waiting_lost")
        return replace(self, **{name: change(getattr(self, name)) for name in names})  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """The collectives of one implementation: the backend's, or ddpsim's own. None stands for not measured.

    Sizes are those of the whole tensor, as nccl-tests counts them.
    """

    all_reduce: Curve
    contention: Contention = field(default_factory=Contention)
    """Of the all-reduce."""
    reduce_scatter: Curve | None = None
    reduce_scatter_contention: Contention | None = None
    all_gather: Curve | None = None
    all_gather_contention: Contention | None = None

    def times_of(self, kind: CollectiveKind) -> Curve | None:
        times: Curve | None = getattr(self, kind)
        return times

    def contention_of(self, kind: CollectiveKind) -> Contention | None:
        contention: Contention | None = getattr(self, contention_field(kind))
        return contention

    def changed(self, times: Callable[[Curve], Curve], contention: Callable[[Curve, Contention], Contention]) -> Self:
        """With these changes made to each collective that was measured. `contention` gets its old times too."""
        changes: dict[str, Any] = {}
        for kind in COLLECTIVE_KINDS:
            if (old_times := self.times_of(kind)) is not None:
                changes[kind] = times(old_times)
            if (old := self.contention_of(kind)) is not None:
                changes[contention_field(kind)] = contention(old_times or self.all_reduce, old)
        return replace(self, **changes)


def contention_field(kind: CollectiveKind) -> str:
    return "contention" if kind == "all_reduce" else f"{kind}_contention"


def spelled(kind: CollectiveKind) -> str:
    return kind.replace("_", "-")

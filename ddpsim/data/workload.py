"""One training step of a model on one rank, without DDP."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from ddpsim.data.checks import (
    MAX_BYTES,
    MAX_GRADIENTS,
    MAX_RANKS,
    check_choice,
    check_count,
    check_factor,
    check_number,
    check_seconds,
)
from ddpsim.data.clocks import HostTimes, Phase, Work, steady_step_s
from ddpsim.data.curve import Floats
from ddpsim.data.display import Displayed
from ddpsim.data.model import Activations, FrozenWeight, GpuSpec, OptimizerState, Sharding, Submodule
from ddpsim.data.overheads import DdpCosts
from ddpsim.errors import InputError

DTYPE_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "complex128": 16,
    "complex64": 8,
}
MAX_ACCUMULATION_STEPS = 100_000

ExchangeKind = Literal[
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
]


@dataclass(frozen=True, kw_only=True)
class Gradient:
    name: str
    size_bytes: int
    dtype: str = "float32"
    ready_s: float
    """Counted from the start of backward."""
    index: int | None = None
    """The parameter's place in registration order. Without it, that is the reverse of the ready order."""
    spread_s: float = 0.0
    """The standard deviation of `ready_s` over the profiled steps."""
    unused: bool = False
    """The parameter is trainable but got no gradient, so `ready_s` means nothing."""
    intermittent: bool = False
    """It got a gradient in some of the profiled steps and none in others."""
    needed_s: float | None = None
    """When forward first reads the parameter, counted from the start of forward."""
    host_ready_s: float | None = None
    """`ready_s` on the host's clock. Without it, the host is taken to be the same share of the way through."""
    host_needed_s: float | None = None
    """`needed_s` on the host's clock, likewise."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied parameter."""

    def __post_init__(self) -> None:
        try:
            check_count("size_bytes", self.size_bytes, high=MAX_BYTES)
            check_choice("dtype", self.dtype, DTYPE_BYTES)
            check_seconds("ready_s", self.ready_s)
            check_seconds("spread_s", self.spread_s)
            for name in ("needed_s", "host_ready_s", "host_needed_s"):
                if (seconds := getattr(self, name)) is not None:
                    check_seconds(name, seconds)
            if self.index is not None:
                check_count("index", self.index, high=2**31)
        except InputError as error:
            raise InputError(f"gradient {self.name!r}: {error}") from None

    def faster(self, speed: float) -> "Gradient":
        return replace(
            self,
            ready_s=self.ready_s / speed,
            spread_s=self.spread_s / speed,
            needed_s=self.needed_s and self.needed_s / speed,
            host_ready_s=self.host_ready_s and self.host_ready_s / speed,
            host_needed_s=self.host_needed_s and self.host_needed_s / speed,
        )


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """Blocking communication that the model itself does. Its own time is not part of the compute times."""

    kind: ExchangeKind
    phase: Literal["forward", "backward"]
    at_s: float
    """Compute time from the start of the phase."""
    size_bytes: int
    """One rank's piece for `all_gather`, `reduce_scatter`, `gather` and `scatter`; else the whole tensor."""
    group_size: int | None = None
    """None for the whole world, whatever its size."""

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, get_args(ExchangeKind))
        check_choice("phase", self.phase, ("forward", "backward"))
        check_seconds("at_s", self.at_s)
        check_count("size_bytes", self.size_bytes, high=MAX_BYTES)
        if self.group_size is not None:
            check_count("group_size", self.group_size, low=1, high=MAX_RANKS)


@dataclass(frozen=True, kw_only=True)
class StepBreakdown:
    """Where the time of one traced step went. The parts add up to the step."""

    compute_s: float = 0.0
    """The model's and the optimizer's kernels, or their operators on a CPU."""
    exposed_s: float = 0.0
    """Compute stood still while a collective moved its data."""
    waiting_s: float = 0.0
    """Compute stood still in a collective, beyond the time that its data takes."""
    host_s: float = 0.0
    """The device stood idle while the host ran Python and launched kernels."""
    ddp_s: float = 0.0
    """DDP's own work, on either clock."""
    data_s: float = 0.0
    """Loading the batch, and copying it to the device."""
    unexplained_s: float = 0.0

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            check_seconds(f"{name} in the breakdown", seconds)


@dataclass(frozen=True, kw_only=True)
class TracedRun:
    """What a profiler trace saw of the run that it recorded."""

    step_s: float
    world_size: int = 1
    bucket_sizes_bytes: tuple[int, ...] = ()
    """In launch order; empty if the run did not use DDP."""
    all_reduce_s: tuple[float, ...] = ()
    """Each bucket's time on the wire; empty if the trace does not show it."""
    latency_s: float = 0.0
    """The shortest collective of any kind in the trace."""
    backend: Literal["gloo", "nccl"] | None = None
    breakdown: StepBreakdown | None = None
    fitted_s: float = 0.0
    """How much the workload's step was lengthened to match this one, by idle time that its clocks do not explain."""

    def __post_init__(self) -> None:
        check_seconds("fitted_s", self.fitted_s)
        check_seconds("step_s", self.step_s)
        check_seconds("latency_s", self.latency_s)
        check_count("world_size", self.world_size, low=1, high=MAX_RANKS)
        for size_bytes in self.bucket_sizes_bytes:
            check_count("a size in bucket_sizes_bytes", size_bytes, high=MAX_BYTES)
        for seconds in self.all_reduce_s:
            check_seconds("a time in all_reduce_s", seconds)


class Columns(NamedTuple):
    """A workload's gradients as arrays, as a step sees them."""

    sizes_bytes: Floats
    used: NDArray[np.bool_]
    ready_s: Floats
    """An unused gradient counts as ready when the first real one is."""
    needed_s: Floats
    """A parameter that forward is not known to read counts as needed at its end."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Workload(Displayed):
    """One rank's training step without communication: how long it computes, and when each gradient is ready.

    `profile` and `record` measure one, `estimate` and `estimate_config` work one out without a GPU, and `Workload.load`
    reads a profiler trace. Under accumulation the times are those of the last microbatch.

    Times are on the device's clock. With `host` they leave out the device's waits for the host, which then follow
    from the two clocks. Without it, such as on the CPU, they are simply the time that passes.

    Example:
        workload = ddpsim.Workload.preset("gpt2")
        print(workload.size_bytes, workload.scaled(accumulation_steps=4).compute_s)
    """

    forward_s: float
    backward_s: float
    gradients: tuple[Gradient, ...]
    """In the order in which they become ready."""
    name: str = "workload"
    optimizer_s: float = 0.0
    clip_s: float = 0.0
    """Clipping the gradients by their global norm."""
    max_grad_norm: float | None = None
    """The norm that the step clips to, where it is known."""
    host: HostTimes | None = None
    accumulation_steps: int = 1
    microbatch_s: float | None = None
    """Forward and backward of each earlier microbatch, if they differ from the last one's."""
    buffer_sizes_bytes: tuple[int, ...] = ()
    """The module's buffers, summed for each dtype: DDP broadcasts them before forward."""
    buffer_count: int = 0
    """How many tensors those buffers are, since the host packs and unpacks each."""
    exchanges: tuple[Exchange, ...] = ()
    modules: tuple[Submodule, ...] = ()
    """In the order of `named_modules()`."""
    frozen: tuple[FrozenWeight, ...] = ()
    activations: Activations | None = None
    optimizer: OptimizerState | None = None
    batch_samples: int | None = None
    """The samples in one microbatch on one rank."""
    batch_tokens: int | None = None
    busy_share: float | None = None
    """The share of backward that occupies the device. None counts as all of it, and so does any value beside `host`."""
    spread: float = 0.0
    """The step time's standard deviation over its median; zero where it was not measured."""
    uncertainty: float = 0.0
    """The relative error to expect of times that were estimated rather than measured."""
    device: str | None = None
    """`cpu`, or the name of the GPU."""
    gpu: GpuSpec | None = None
    torch_version: str | None = None
    compiled: Literal["whole", "parts"] | None = None
    """How much of the model ran under `torch.compile`, unless cutting its graphs was turned off."""
    param_dtype: Literal["bfloat16", "float16"] | None = None
    """The weights' dtype in forward and backward, where only master copies have the gradients' own."""
    origin: Literal["profile", "trace", "estimate"] | None = None
    detail: Literal["names", "sizes", "buckets"] = "names"
    """What is real in `gradients`: names and sizes, only sizes, or only the sums of the traced buckets."""
    ddp_kwargs: dict[str, Any] = field(default_factory=dict)
    """The keywords that the job gives DDP, other than bucket sizes. Plans start from them."""
    sharding: Sharding | None = None
    """Set if the job was recorded under FSDP2. The times are still those of one rank with the whole model."""
    ddp_costs: DdpCosts | None = None
    """DDP's costs as measured on this very model. They win over the cluster's."""
    traced: TracedRun | None = None
    source: str = ""
    notes: tuple[str, ...] = ()
    """Caveats, which every plan for this workload repeats."""

    def __post_init__(self) -> None:
        for name in ("gradients", "exchanges", "buffer_sizes_bytes", "modules", "frozen", "notes"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for name in ("forward_s", "backward_s", "optimizer_s", "clip_s"):
            check_seconds(name, getattr(self, name))
        for name in ("batch_samples", "batch_tokens"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count, low=1, high=MAX_BYTES)
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, high=1e300)
        check_count("accumulation_steps", self.accumulation_steps, low=1, high=MAX_ACCUMULATION_STEPS)
        check_number("spread", self.spread, high=100)
        check_number("uncertainty", self.uncertainty, high=100)
        check_count("buffer_count", self.buffer_count, high=2**31)
        if self.microbatch_s is not None:
            check_seconds("microbatch_s", self.microbatch_s)
        if self.busy_share is not None:
            check_number("busy_share", self.busy_share, high=1)
        for size_bytes in self.buffer_sizes_bytes:
            check_count("a size in buffer_sizes_bytes", size_bytes, high=MAX_BYTES)
        for exchange in self.exchanges:
            phase_s = self.forward_s if exchange.phase == "forward" else self.backward_s
            check_number(f"at_s of the {exchange.kind} in {exchange.phase}", exchange.at_s, high=phase_s)
        self._check_gradients()

    def _check_gradients(self) -> None:
        used = [gradient for gradient in self.gradients if not gradient.unused]
        if not used:
            raise InputError("gradients has no used entry; DDP needs a model with something to train")
        if len(self.gradients) > MAX_GRADIENTS:
            raise InputError(
                f"gradients has {len(self.gradients)} entries and the limit is {MAX_GRADIENTS}; "
                "merge neighbouring gradients"
            )
        for what in ("name", "index"):
            values = Counter(getattr(gradient, what) for gradient in self.gradients)
            if 0 < values.pop(None, 0) < len(self.gradients):
                raise InputError(f"only some gradients have an {what}; give it for all of them or for none")
            if repeated := [value for value, count in values.items() if count > 1]:
                raise InputError(f"gradients repeats the {what} {repeated[0]!r}; give each its own")
        for earlier, later in pairwise(used):
            if later.ready_s < earlier.ready_s:
                raise InputError(
                    f"gradient {later.name!r} has ready_s {later.ready_s}, before the {earlier.ready_s} of "
                    f"{earlier.name!r} above it; list gradients in the order in which they become ready"
                )
        for gradient in self.gradients:
            if gradient.needed_s is not None and gradient.needed_s > self.forward_s * (1 + 1e-9):
                raise InputError(
                    f"gradient {gradient.name!r} has needed_s {gradient.needed_s}, after forward_s "
                    f"{self.forward_s}; count needed_s in seconds from the start of forward"
                )
        if used[-1].ready_s > self.backward_s * (1 + 1e-9):  # allows for rounding in a sum
            raise InputError(
                f"gradient {used[-1].name!r} has ready_s {used[-1].ready_s}, after backward_s "
                f"{self.backward_s}; count ready_s in seconds from the start of backward"
            )

    def __repr__(self) -> str:
        return f"<Workload {self.name!r}: {len(self.gradients)} gradients, {self.size_bytes} bytes>"

    @cached_property
    def size_bytes(self) -> int:
        return sum(gradient.size_bytes for gradient in self.gradients)

    @cached_property
    def columns(self) -> Columns:
        gradients, end_s = self.gradients, self.forward_s
        first_s = next(gradient.ready_s for gradient in gradients if not gradient.unused)
        return Columns(
            np.array([gradient.size_bytes for gradient in gradients], dtype=np.float64),
            np.array([not gradient.unused for gradient in gradients]),
            np.array([first_s if gradient.unused else gradient.ready_s for gradient in gradients], dtype=np.float64),
            np.minimum([end_s if gradient.needed_s is None else gradient.needed_s for gradient in gradients], end_s),
        )

    @property
    def earlier_microbatches_s(self) -> float:
        """The compute of all microbatches before the last."""
        each_s = self.forward_s + self.backward_s if self.microbatch_s is None else self.microbatch_s
        return (self.accumulation_steps - 1) * each_s

    @property
    def clips(self) -> bool:
        return self.max_grad_norm is not None or self.clip_s > 0

    @property
    def samples_per_step(self) -> int | None:
        """On one rank."""
        return self.batch_samples and self.batch_samples * self.accumulation_steps

    @property
    def tokens_per_step(self) -> int | None:
        """On one rank."""
        return self.batch_tokens and self.batch_tokens * self.accumulation_steps

    @cached_property
    def compute_s(self) -> float:
        """The whole step on one rank, with its waits for the host and its clipping, but no communication."""
        if self.host is None:
            return self.earlier_microbatches_s + self.forward_s + self.backward_s + self.clip_s + self.optimizer_s
        forward, backward = self._passes()
        clip, update = Work.of(self.clip_s, self.host.clip_s), Work.of(self.optimizer_s, self.host.optimizer_s)
        phases: dict[Phase, Work] = {
            "forward": self.earlier_microbatches().then(forward),
            "backward": backward,
            "optimizer": clip.then(update),
        }
        return steady_step_s(phases, self.host.waits_after)

    def host_marks(self, phase: Literal["forward", "backward"]) -> list[tuple[float, float]]:
        """The points of a pass that are known on both clocks, as `(device_s, host_s)`."""
        if self.host is None:
            return []
        if phase == "forward":
            host_s, pairs = self.host.forward_s, [(g.needed_s, g.host_needed_s) for g in self.gradients]
        else:
            host_s, pairs = self.host.backward_s, [(g.ready_s, g.host_ready_s) for g in self.gradients if not g.unused]
        return [(at_s, min(issued_s, host_s)) for at_s, issued_s in pairs if at_s is not None and issued_s is not None]

    def earlier_microbatches(self) -> Work:
        """All microbatches before the last, on both clocks."""
        if self.host is None or self.accumulation_steps == 1:
            return Work.of(self.earlier_microbatches_s, 0.0)
        forward, backward = self._passes()
        each = (forward.awaited() if "forward" in self.host.waits_after else forward).then(backward)
        if self.microbatch_s is not None or self.host.microbatch_s is not None:
            device_s = each.device_s if self.microbatch_s is None else self.microbatch_s
            each = Work.of(device_s, each.host_s if self.host.microbatch_s is None else self.host.microbatch_s)
        return (each.awaited() if "backward" in self.host.waits_after else each).repeated(self.accumulation_steps - 1)

    def _passes(self) -> tuple[Work, Work]:
        assert self.host is not None
        return (
            Work.of(self.forward_s, self.host.forward_s, self.host_marks("forward")),
            Work.of(self.backward_s, self.host.backward_s, self.host_marks("backward")),
        )

    def scaled(self, *, compute_speed: float = 1.0, accumulation_steps: int | None = None) -> "Workload":
        """A what-if: the same model this many times as fast on both clocks, or over other microbatches."""
        check_factor("compute_speed", compute_speed)
        if accumulation_steps is None:
            accumulation_steps = self.accumulation_steps
        if compute_speed == 1 and accumulation_steps == self.accumulation_steps:
            return self
        return replace(
            self,
            forward_s=self.forward_s / compute_speed,
            backward_s=self.backward_s / compute_speed,
            optimizer_s=self.optimizer_s / compute_speed,
            clip_s=self.clip_s / compute_speed,
            host=self.host and self.host.faster(compute_speed),
            microbatch_s=self.microbatch_s and self.microbatch_s / compute_speed,
            accumulation_steps=accumulation_steps,
            gradients=tuple(gradient.faster(compute_speed) for gradient in self.gradients),
            modules=tuple(module.faster(compute_speed) for module in self.modules),
            activations=self.activations and self.activations.faster(compute_speed),
            exchanges=tuple(replace(e, at_s=e.at_s / compute_speed) for e in self.exchanges),
            # A speed that the user states is taken as given.
            uncertainty=self.uncertainty if compute_speed == 1 else 0.0,
            traced=None,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, which `Workload.load` and every command read."""
        from ddpsim.formats.native import save

        save(self, path)

    @staticmethod
    def load(
        path: str | os.PathLike[str], *, sizes_from: "Workload | str | os.PathLike[str] | None" = None
    ) -> "Workload":
        """Read a workload file or a PyTorch profiler trace.

        `sizes_from` gives names and sizes to a trace that has no shapes: a workload, its file, a preset or a job.
        """
        from ddpsim.formats.workloads import load_workload

        if isinstance(sizes_from, str | os.PathLike):
            from ddpsim import _workload_named

            sizes_from = _workload_named(os.fspath(sizes_from))
        return load_workload(path, sizes_from=sizes_from)

    @staticmethod
    def preset(name: str) -> "Workload":
        """A bundled workload; `ddpsim presets` lists them."""
        from ddpsim.formats.workload_presets import workload_preset

        return workload_preset(name)


def cast_ratio(wanted: str | None, dtype: str) -> float:
    """The bytes in the `wanted` dtype for each byte of this one. Only real floating-point tensors are cast."""
    return DTYPE_BYTES[wanted] / DTYPE_BYTES[dtype] if wanted and "float" in dtype and dtype in DTYPE_BYTES else 1.0

"""Which strategy to use: each one's best plan, whether it fits in memory, and what else would make the step faster.

An *option* is one strategy at its best. Options compute the same thing, so the fastest one that fits is simply the
best. A *lever* is a further change that has a price, such as a larger batch or 16-bit sums, and is the user's to weigh.
"""

from dataclasses import dataclass, field
from typing import Any

from ddpsim.data.cluster import Cluster
from ddpsim.data.display import Displayed
from ddpsim.data.gpus import gpu_spec_of
from ddpsim.data.plan import Lever, Plan
from ddpsim.data.workload import Workload
from ddpsim.units import format_bytes

ALLOCATOR_SHARE = 0.05
"""PyTorch's allocator holds more than its tensors do, because freed blocks are split and cached."""
RUNTIME_BYTES = 2 * 2**30
"""The CUDA context, the libraries' workspaces and NCCL's buffers, on a large GPU."""
_MAX_RUNTIME_SHARE = 0.1
"""A small GPU has a smaller context, and fewer NCCL channels."""


@dataclass(frozen=True)
class MemoryLimit:
    """The memory of one rank's device, and how much of it tensors can have."""

    memory_bytes: int
    on_gpu: bool = True

    @staticmethod
    def of(workload: Workload) -> "MemoryLimit | None":
        """That of the workload's own GPU. None where that is not known."""
        gpu = workload.gpu or gpu_spec_of(workload.device)
        return MemoryLimit(gpu.memory_bytes, workload.device != "cpu") if gpu and gpu.memory_bytes else None

    @property
    def runtime_bytes(self) -> int:
        return min(RUNTIME_BYTES, round(_MAX_RUNTIME_SHARE * self.memory_bytes)) if self.on_gpu else 0

    @property
    def usable_bytes(self) -> int:
        return round((1 - ALLOCATOR_SHARE) * self.memory_bytes) - self.runtime_bytes

    @property
    def room(self) -> str:
        """In a sentence."""
        runtime = f", and {format_bytes(self.runtime_bytes)} for the CUDA context and NCCL" if self.on_gpu else ""
        return (
            f"Tensors may take {format_bytes(self.usable_bytes)} of the {format_bytes(self.memory_bytes)} on each "
            f"rank. That leaves {ALLOCATOR_SHARE:.0%} for the allocator{runtime}."
        )


def memory_caveat(workload: Workload, peak_memory_bytes: int | None) -> str | None:
    """The warning for a plan that cannot fit on the workload's own GPU."""
    limit = MemoryLimit.of(workload)
    if limit is None or peak_memory_bytes is None or peak_memory_bytes <= limit.usable_bytes:
        return None
    return (
        f"This plan does not fit in memory: it needs {format_bytes(peak_memory_bytes)}. {limit.room} "
        "`ddpsim advise` finds what does fit."
    )


@dataclass(frozen=True, eq=False)
class Option:
    """One strategy's fastest plan that fits; or if none fits, its plan that needs the least memory."""

    plan: Plan
    fits: bool | None
    """None where the plan's memory or the device's is not known."""

    @property
    def strategy(self) -> str:
        return self.plan.strategy

    @property
    def step_s(self) -> float:
        return self.plan.step_s

    @property
    def step_range_s(self) -> tuple[float, float] | None:
        return self.plan.step_range_s

    @property
    def peak_memory_bytes(self) -> int | None:
        return self.plan.peak_memory_bytes

    @property
    def efficiency(self) -> float:
        """One rank's step without communication, over this step. Sharing out the optimizer can lift it above 1."""
        return self.plan.workload.compute_s / self.step_s if self.step_s else 1.0

    @property
    def samples_per_s(self) -> float | None:
        """Over all ranks."""
        return self._rate(self.plan.workload.samples_per_step)

    @property
    def tokens_per_s(self) -> float | None:
        """Over all ranks."""
        return self._rate(self.plan.workload.tokens_per_step)

    def _rate(self, per_step: int | None) -> float | None:
        return per_step * self.plan.cluster.world_size / self.step_s if per_step and self.step_s else None


@dataclass(frozen=True, kw_only=True, repr=False)
class Advice(Displayed):
    verdict: str
    """The one recommendation, in a few sentences."""
    best: Plan | None
    """The fastest plan that fits and leaves the arithmetic alone."""
    options: tuple[Option, ...]
    """DDP's first. A strategy that the workload cannot be planned for is left out, with a note."""
    levers: tuple[Lever, ...] = ()
    """Largest gain first."""
    remedies: tuple[str, ...] = ()
    """When nothing fits, what would."""
    limit: MemoryLimit | None = None
    keywords: dict[str, Any] = field(default_factory=dict)
    """Those that `advise` was given."""
    notes: tuple[str, ...] = ()
    workload: Workload
    cluster: Cluster

    def __repr__(self) -> str:
        return f"<Advice for {self.workload.name!r}: {self.best.strategy if self.best else 'nothing fits'}>"

"""How much of a device's memory tensors can have."""

from dataclasses import dataclass

from ddpsim.data.gpus import gpu_spec_of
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


def fits(workload: Workload, peak_memory_bytes: int | None) -> bool | None:
    """Whether a step fits on the workload's own GPU. None where the step's memory or the device's is not known."""
    limit = MemoryLimit.of(workload)
    return None if limit is None or peak_memory_bytes is None else peak_memory_bytes <= limit.usable_bytes

"""The mean over ranks of one bucket, in place and in the background: by the fixed tree, or by the backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ddpsim_torch.comm.communicator import Callback, Communicator
from ddpsim_torch.comm.executors import executor_for, runs_on_streams
from ddpsim_torch.comm.sums.eager import as_real, sum_tree
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout


@dataclass(kw_only=True)
class Launch:
    """One bucket on its way. All ranks launch the same buckets in the same order, and then leave the parts alone
    until the future is done. The callbacks run where the reduction does: on its thread, or on its stream."""

    parts: Sequence[Tensor]
    """Contiguous vectors of one type, which travel as one and are each replaced by their mean."""
    on_start: Callback = None
    on_end: Callback = None

    def joined(self) -> Tensor:
        """Starts the reduction, with the parts as one real vector: a copy, unless there is only one."""
        if self.on_start:
            self.on_start()
        flat = self.parts[0] if len(self.parts) == 1 else torch.cat(list(self.parts))
        return as_real(flat).view(-1) if flat.is_complex() else flat

    def conclude(self, mean: Tensor) -> Tensor:
        """Puts the mean back into the parts, rounded to their type, and returns the first."""
        if mean is not self.parts[0]:
            parts = [as_real(part).view(-1) for part in self.parts]
            for part, piece in zip(parts, mean.split([part.numel() for part in parts]), strict=True):
                if piece.dtype == part.dtype:
                    part.copy_(piece)
                else:
                    sum_tree([piece], part)
        if self.on_end:
            self.on_end()
        return self.parts[0]


class TreeReducer:
    """Deterministic. All ranks build it together. It owns nothing but scratch memory, so it needs no closing."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.communicator = Communicator(group, device)

    def launch(self, launch: Launch) -> Future[Tensor]:
        return self.communicator.all_reduce(launch.joined, count=self.communicator.size, conclude=launch.conclude)

    def launch_last_microbatch(self, launch: Launch, layout: BucketLayout, sums: Accumulation) -> Future[Tensor]:
        return self.communicator.all_reduce(
            lambda: sums.last_piece(layout, launch.joined()),
            count=sums.total,
            earlier=sums.earlier_terms(layout),
            conclude=launch.conclude,
        )


class BackendReducer:
    """Stock DDP's arithmetic: divide, then the backend's own all-reduce."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = group
        self._stream_executor = executor_for(group, device) if runs_on_streams(group, device) else None

    def launch(self, launch: Launch) -> Future[Tensor]:
        if self._stream_executor:
            # An asynchronous NCCL call keeps its tensor until its work is waited for. On the side stream there is none.
            return self._stream_executor.submit((), lambda: self._reduce_here(launch))
        work = dist.all_reduce(launch.joined().div_(self._group.size()), group=self._group, async_op=True)
        future: Future[Tensor] = work.get_future().then(lambda done: launch.conclude(done.value()[0]))
        return future

    def _reduce_here(self, launch: Launch) -> Tensor:
        flat = launch.joined().div_(self._group.size())
        dist.all_reduce(flat, group=self._group)
        return launch.conclude(flat)

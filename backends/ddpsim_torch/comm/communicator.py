"""The deterministic collectives, without autograd. Every runtime and `ddpsim.collectives` go through these."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ddpsim.data.checks import check_choice
from ddpsim.errors import InputError
from ddpsim_torch.comm.executors import executor_for, resolved_group
from ddpsim_torch.comm.futures import future_on
from ddpsim_torch.comm.nodes import place_in
from ddpsim_torch.comm.operations import Operation, Sum
from ddpsim_torch.comm.shards import EarlierTerms, even_sizes, shard_of
from ddpsim_torch.comm.sums.eager import as_real, check_summable

Algorithm = Literal["auto", "one_shot", "two_shot"]
Vector = Tensor | Callable[[], Tensor]
"""A contiguous real vector, or what makes it. That is called in the collective's turn, so a queue holds no copies."""
Callback = Callable[[], None] | None
_Steps = Callable[[Tensor], tuple[Iterable[Operation], Tensor]]
_cuda_calls = 0


def calls_started() -> int:
    """This process's calls on CUDA. torch's own count of collectives misses those on private groups."""
    return _cuda_calls


class Communicator:
    """One rank's end of a group. All ranks build it together, and make the same calls in the same order.

    A call returns at once. It runs on the group's thread under Gloo, and under NCCL on a side stream, after what the
    current stream holds. Calls run in order but overlap, so wait for a result before you pass it to another call.
    Leave a call's tensors alone, and keep them alive, until you have waited for its future. On CUDA that makes the
    current stream wait, and not the host. `on_start` and `on_end` run where the call does.

    Without `background`, calls run on the caller's thread or stream, and their futures are done when they return.
    Without `fixed_order`, NCCL adds in its own order and in the vector's type, which sends less between nodes. The
    calls of a `channel` have connections of their own, so that the group's other calls do not queue behind them.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        device: torch.device,
        *,
        background: bool = True,
        fixed_order: bool = True,
        channel: str | None = None,
    ) -> None:
        self.group = resolved_group(group)  # the executor does not keep it alive
        self.rank, self.size, self.device = self.group.rank(), self.group.size(), device
        self._background = background
        self._executor = executor_for(self.group, device, channel)
        self._algorithms = self._executor.algorithms(place_in(self.group, device), fixed_order=fixed_order)

    def reduce_scatter(
        self,
        flat: Vector,
        sizes: Sequence[int] | None = None,
        *,
        out: Tensor | None = None,
        count: int = 1,
        earlier: EarlierTerms | None = None,
        on_start: Callback = None,
        on_end: Callback = None,
    ) -> Future[Tensor]:
        """The sum of this rank's shard over the ranks, times 1/`count`, rounded once to the type of `out`.

        Rank r owns the next `sizes[r]` elements, which may be none; by default the shards are even. This rank's
        shard of `flat` is overwritten, and takes the result unless `out` is given. The rest is only read.
        """

        def steps(flat: Tensor) -> tuple[Iterable[Operation], Tensor]:
            shard_sizes = self._checked_sizes(flat, sizes)
            total = shard_of(flat, shard_sizes, self.rank) if out is None else out
            if total.shape != (shard_sizes[self.rank],) or not total.is_contiguous():
                raise InputError(f"out has shape {tuple(total.shape)}; give a vector of {shard_sizes[self.rank]}")
            if self.size == 1 or not flat.numel():
                return [Sum([flat], total, count)], total
            return self._algorithms.reduce_scatter(flat, shard_sizes, total, count, earlier), total

        return self._issue(flat, steps, on_start, on_end)

    def all_gather(
        self, flat: Vector, sizes: Sequence[int] | None = None, *, on_start: Callback = None, on_end: Callback = None
    ) -> Future[Tensor]:
        """Fills `flat`, which holds this rank's shard in its place, with the other ranks'. Any type will do."""

        def steps(flat: Tensor) -> tuple[Iterable[Operation], Tensor]:
            shard_sizes = self._checked_sizes(flat, sizes)
            return self._algorithms.all_gather(flat, shard_sizes) if self.size > 1 and flat.numel() else (), flat

        return self._issue(flat, steps, on_start, on_end)

    def all_reduce(
        self,
        flat: Vector,
        *,
        count: int = 1,
        algorithm: Algorithm = "auto",
        earlier: EarlierTerms | None = None,
        on_start: Callback = None,
        on_end: Callback = None,
        conclude: Callable[[Tensor], Tensor] | None = None,
    ) -> Future[Tensor]:
        """Replaces `flat` by its sum over the ranks, times 1/`count`. Every algorithm gives the same bits.

        `conclude` runs where the call does, and makes the future's value from the result.
        """

        def steps(flat: Tensor) -> tuple[Iterable[Operation], Tensor]:
            if self.size == 1 or not flat.numel():
                return [Sum([flat], flat, count)], flat
            one_shot = self._algorithms.prefers_one_shot(flat) if algorithm == "auto" else algorithm == "one_shot"
            if one_shot and not earlier:
                return self._algorithms.one_shot(flat, count), flat
            return self._algorithms.two_shot(flat, count, earlier), flat

        return self._issue(flat, steps, on_start, on_end, conclude)

    def all_to_all(
        self, sent: Vector, sent_sizes: Sequence[int], received: Tensor, received_sizes: Sequence[int]
    ) -> Future[Tensor]:
        """Sends each rank its run of `sent`, and fills `received` with what the ranks send, in rank order.

        The sums of later calls may use `received` as `EarlierTerms` without waiting for it.
        """

        def steps(sent: Tensor) -> tuple[Iterable[Operation], Tensor]:
            if self.size == 1:
                return (), received.copy_(sent)
            return self._algorithms.all_to_all(sent, sent_sizes, received, received_sizes), received

        return self._issue(sent, steps)

    def hold(self, tensors: Iterable[Tensor]) -> None:
        """Lets the caller drop tensors that a later call's function reads, without waiting for that call."""
        self._executor.hold(tensors)

    def event(self) -> Any:
        """On CUDA, an event behind the calls so far, for which the host can wait. Elsewhere None."""
        return self._executor.event()

    def _checked_sizes(self, flat: Tensor, sizes: Sequence[int] | None) -> Sequence[int]:
        if flat.ndim != 1 or not flat.is_contiguous():
            raise InputError(f"the tensor has shape {tuple(flat.shape)} and strides {flat.stride()}; flatten it")
        if sizes is None:
            return even_sizes(flat.numel(), self.size)
        if len(sizes) != self.size or min(sizes) < 0 or sum(sizes) != flat.numel():
            raise InputError(f"sizes is {sizes!r}; give {self.size} lengths that add up to {flat.numel()}")
        return sizes

    def _issue(
        self,
        flat: Vector,
        steps: _Steps,
        on_start: Callback = None,
        on_end: Callback = None,
        conclude: Callable[[Tensor], Tensor] | None = None,
    ) -> Future[Tensor]:
        global _cuda_calls
        _cuda_calls += self.device.type == "cuda"
        results: list[Tensor] = []

        def operations() -> Iterator[Operation]:
            if on_start:
                on_start()
            listed, result = steps(flat if isinstance(flat, Tensor) else flat())
            results.append(result)
            yield from listed

        def value() -> Tensor:
            result = conclude(results.pop()) if conclude else results.pop()
            if on_end:
                on_end()
            return result

        if self._background:
            return self._executor.submit(operations(), value)
        self._executor.run(operations())
        future = future_on(self.device)
        future.set_result(value())
        return future


def all_reduce(tensor: Tensor, *, group: dist.ProcessGroup | None = None, algorithm: Algorithm = "auto") -> Tensor:
    """The sum over the group's ranks as a new contiguous tensor, for a caller that waits.

    All ranks pass the same shape, type and algorithm; that is not checked here.
    """
    check_choice("algorithm", algorithm, get_args(Algorithm))
    check_summable(tensor)
    communicator = Communicator(group, tensor.device, background=False)
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    communicator.all_reduce(as_real(total).view(-1), algorithm=algorithm)
    return total

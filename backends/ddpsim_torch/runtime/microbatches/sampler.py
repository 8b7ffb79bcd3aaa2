"""`ddpsim.MicrobatchSampler`: data chosen by step and microbatch, so that it does not depend on the ranks."""

import hashlib
import itertools
from collections.abc import Iterator, Sized

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Sampler

from ddpsim.costs.microbatch_split import split_microbatches
from ddpsim.data.checks import check_count
from ddpsim.errors import InputError
from ddpsim_torch.comm.executors import resolved_group
from ddpsim_torch.runtime.microbatches.loop import MAX_KEY


class MicrobatchSampler(Sampler[list[int]]):
    """A `DataLoader`'s `batch_sampler`, which gives this rank's microbatches in the order of `microbatches`.

    The epochs follow one another, each shuffled anew from `seed`, and each microbatch takes the next `batch_size`
    samples. So no sample is dropped or repeated within an epoch, and one step may end an epoch and begin the next.

    It runs from `start_step` up to but not including `stop_step`, or without end. A resumed job passes the step at
    which it resumes; there is no other state. Without a process group it is the only rank.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        total: int,
        *,
        start_step: int = 0,
        stop_step: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(dataset, Sized) or not len(dataset):
            raise InputError(
                f"dataset ({type(dataset).__name__}) has no length or no samples; give one that can be indexed"
            )
        check_count("batch_size", batch_size, low=1, high=MAX_KEY)
        check_count("start_step", start_step, high=MAX_KEY)
        check_count("seed", seed, high=MAX_KEY)
        if stop_step is not None:
            check_count("stop_step", stop_step, low=start_step, high=MAX_KEY)
        group = resolved_group(group) if group is not None or dist.is_initialized() else None
        rank, size = (0, 1) if group is None else (group.rank(), group.size())
        self._indices = list(split_microbatches(total, size).indices(rank))
        self._length, self._batch_size, self._total = len(dataset), int(batch_size), int(total)
        self._start_step, self._stop_step, self._seed, self._shuffle = int(start_step), stop_step, int(seed), shuffle
        self._orders: dict[int, Tensor] = {}

    def __iter__(self) -> Iterator[list[int]]:
        steps = (
            itertools.count(self._start_step) if self._stop_step is None else range(self._start_step, self._stop_step)
        )
        return (self.samples(step, index) for step in steps for index in self._indices)

    def __len__(self) -> int:
        if self._stop_step is None:
            raise TypeError(
                "a MicrobatchSampler without stop_step has no end"
            )  # the error that len() is known to raise
        return (self._stop_step - self._start_step) * len(self._indices)

    def samples(self, step: int, index: int) -> list[int]:
        """The dataset's indices for one microbatch of one step, on whichever rank."""
        first = (step * self._total + index) * self._batch_size
        samples: list[int] = []
        while missing := self._batch_size - len(samples):
            epoch, start = divmod(first + len(samples), self._length)
            stop = min(start + missing, self._length)
            samples += self._order(epoch)[start:stop].tolist() if self._shuffle else range(start, stop)
        return samples

    def _order(self, epoch: int) -> Tensor:
        if epoch not in self._orders:
            # A step that spans two epochs may go back to the first.
            self._orders = {other: order for other, order in self._orders.items() if abs(other - epoch) == 1}
            digest = hashlib.sha256(repr((self._seed, epoch)).encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "big"))
            self._orders[epoch] = torch.randperm(self._length, generator=generator, device="cpu")
        return self._orders[epoch]

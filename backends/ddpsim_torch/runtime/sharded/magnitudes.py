"""Tells all ranks how large each gradient is, so that clipping and `GradScaler` need no collective of their own."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.sums.eager import as_real, summing_type
from ddpsim_torch.runtime.replicas import wait
from ddpsim_torch.runtime.sharded.gradients import Round
from ddpsim_torch.runtime.sharded.ownership import ShardedBucket


class Magnitudes:
    """It takes one small all-reduce, in which each piece that a rank owns has a place of its own."""

    def __init__(self, buckets: Sequence[ShardedBucket], sharded: set[ShardedBucket], communicator: Communicator):
        self._communicator = communicator
        self._own = {
            bucket: [piece.index for piece in bucket.own_pieces if piece.stop > piece.start and bucket in sharded]
            for bucket in buckets
        }
        pieces = [(piece, bucket in sharded) for bucket in buckets for piece in bucket.pieces]
        owners = [[rank for rank in piece.owners if piece.sizes[rank] and is_sharded] for piece, is_sharded in pieces]
        counts = [0] * communicator.size
        for rank in (rank for ranks in owners for rank in ranks):
            counts[rank] += 1
        free = list(accumulate(counts, initial=0))
        self._mine, self._width = slice(*free[communicator.rank : communicator.rank + 2]), free[-1] + 1
        places = [[self._width - 1] * max(1, *map(len, owners)) for _ in owners]  # the last place stays zero
        for row, ranks in zip(places, owners, strict=True):
            for column, rank in enumerate(ranks):
                row[column], free[rank] = free[rank], free[rank] + 1
        self._places = torch.tensor(places, device=communicator.device)

    def of_own_pieces(self, bucket: ShardedBucket, round_: Round) -> Tensor:
        pieces = [round_.pieces[index] for index in self._own[bucket]]
        if not pieces:
            return torch.empty(2, 0, dtype=torch.float64, device=self._communicator.device)
        pieces = list(map(as_real, pieces)) if pieces[0].is_complex() else pieces
        norms = torch.stack(torch._foreach_norm(pieces, 2, dtype=summing_type(pieces[0].dtype)))
        if pieces[0].is_cpu:  # where the infinity norm takes twenty times as long
            largest = torch.stack([each for piece in pieces for each in piece.aminmax()]).view(-1, 2).abs().amax(1)
        else:
            largest = torch.stack(torch._foreach_norm(pieces, math.inf))
        return torch.stack([norms.double().square(), largest.double()])

    def share(
        self, own: list[Tensor], used: list[bool], *, counts_users: bool
    ) -> tuple[Callable[[], Tensor], list[int]]:
        """Returns what gives `Round.magnitudes`, and for each parameter how many ranks have a gradient for it.

        A rank that has them all gets no counts unless it asks, so that its host need not wait for the GPU.
        """
        vector = torch.zeros(2 * self._width + len(used), dtype=torch.float64, device=self._communicator.device)
        table, users, places = vector[: -len(used)].view(2, -1), vector[-len(used) :], self._places
        table[:, self._mine] = torch.cat(own, 1)
        users[:] = 1 if all(used) else torch.tensor(used)
        self._communicator.hold([vector])
        future = self._communicator.all_reduce(vector)

        @cache
        def magnitudes() -> Tensor:
            wait(future)
            return torch.stack([table[0][places].sum(1).sqrt(), table[1][places].amax(1)])

        if all(used) and not counts_users:
            return magnitudes, []
        wait(future)
        return magnitudes, users.long().tolist()

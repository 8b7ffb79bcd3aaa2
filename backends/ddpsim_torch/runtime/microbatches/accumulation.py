"""One rank's share of the sum over a step's microbatches, by the same tree at every world size.

`ddpsim.costs.microbatch_split` says which pieces of the tree a rank adds up. Its last piece is completed and reduced
bucket by bucket in the last backward pass. Its other pieces go ahead, cut into the same shards, and wait with the
shards' owners, who add every rank's pieces in the tree's order.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

from ddpsim.costs.microbatch_split import Split
from ddpsim.errors import RunError
from ddpsim_torch.base.parameters import in_memory_order
from ddpsim_torch.comm.communicator import Callback, Communicator
from ddpsim_torch.comm.shards import EarlierTerms
from ddpsim_torch.comm.sums.eager import Tree, as_real, summing_type

Subtree = Tensor | None
"""An unrounded sum. None stands for +0, which is what DDP sends for a parameter that was not used."""


class Segment(NamedTuple):
    """Real elements `start` to `stop` of a parameter, in its memory's order, lie in a bucket from `offset` on."""

    parameter: Tensor
    start: int
    stop: int
    offset: int


@dataclass(frozen=True, eq=False, kw_only=True)
class BucketLayout:
    """Where gradients lie in a bucket, and who owns which part. A runtime makes one for each bucket and keeps it."""

    communicator: Communicator
    segments: Sequence[Segment]
    sizes: Sequence[int]


class Accumulation:
    """One step's sums. Within a piece it keeps complete subtrees, like the set bits of a counter: at most log2."""

    def __init__(
        self, parameters: Sequence[Tensor], split: Split, rank: int, layouts: Sequence[BucketLayout] | None
    ) -> None:
        self.total = split.total
        self._split, self._rank, self._layouts = split, rank, layouts
        self._piece_ends = list(itertools.accumulate(map(len, split.pieces[rank]), initial=0))
        self._taken = 0
        self._used: set[Tensor] = set()
        self._subtrees: dict[Tensor, list[Subtree]] = {parameter: [] for parameter in parameters}
        self._finished_pieces: list[dict[Tensor, Subtree]] = []
        self._received: dict[BucketLayout, list[Tensor]] = {layout: [] for layout in layouts or ()}
        self._rounds_sent = 0
        self._futures: list[Future[Tensor]] = []

    def take_gradients(self) -> None:
        """Moves each parameter's gradient into the tree as the next leaf, and sends the rounds that are due."""
        self._taken += 1
        leaves = self._taken - self._piece_ends[len(self._finished_pieces)]
        ends_piece = self._taken == self._piece_ends[len(self._finished_pieces) + 1]
        for parameter, subtrees in self._subtrees.items():
            subtree = None if parameter.grad is None else as_real(parameter.grad.detach())
            parameter.grad = None
            if subtree is not None:
                self._used.add(parameter)
            for _ in range(len(subtrees) if ends_piece else (leaves & -leaves).bit_length() - 1):
                subtree = _added(subtrees.pop(), subtree)
            subtrees.append(subtree)
        if ends_piece:
            self._finished_pieces.append({parameter: subtrees.pop() for parameter, subtrees in self._subtrees.items()})
        self._send_rounds(sum(round_.after <= self._taken for round_ in self._split.rounds))

    def used_parameters(self) -> list[Tensor]:
        """Those that had a gradient in one of this rank's earlier microbatches."""
        return [parameter for parameter in self._subtrees if parameter in self._used]

    def reduce_scatter(
        self, layout: BucketLayout, flat: Tensor, *, out: Tensor, on_start: Callback = None, on_end: Callback = None
    ) -> Future[Tensor]:
        """This rank's shard of the mean over all microbatches, given a bucket of the last one's gradients."""
        return layout.communicator.reduce_scatter(
            partial(self.last_piece, layout, flat),
            layout.sizes,
            out=out,
            count=self.total,
            earlier=self.earlier_terms(layout),
            on_start=on_start,
            on_end=on_end,
        )

    def last_piece(self, layout: BucketLayout, last_leaves: Tensor) -> Tensor:
        """The piece's sum in the summing type, from a bucket's real vector of last leaves, which it may overwrite."""
        total = last_leaves.to(summing_type(last_leaves.dtype))
        for segment in layout.segments:
            place = _place_of(segment, total)
            for subtree in reversed(self._subtrees[segment.parameter]):
                place.add_(0.0 if subtree is None else _elements_of(segment, subtree))
        return total

    def earlier_terms(self, layout: BucketLayout) -> EarlierTerms | None:
        """What the bucket's reduction adds to the ranks' last pieces. It first sends whatever has not gone ahead."""
        rounds = len(self._split.rounds)
        if self._layouts is None:
            self._received[layout] = []
            for index in range(rounds):
                self._send(index, layout)
        elif rounds and layout not in self._received:
            raise RunError("the buckets changed in the middle of a step's microbatches; wrap the model again")
        self._send_rounds(rounds)
        tree = _tree_of(self._split)
        return None if tree is None else EarlierTerms(shards=self._received.get(layout, []), tree=tree)

    def close(self) -> None:
        """On CUDA, a step that is given up must not free memory that the side stream has yet to write."""
        for future in self._futures:
            if future.done():
                with suppress(RuntimeError):
                    future.wait()

    def _send_rounds(self, count: int) -> None:
        """Every rank sends the same rounds in the same order, with or without a piece of its own."""
        while self._layouts is not None and self._rounds_sent < count:
            for layout in self._layouts:
                self._send(self._rounds_sent, layout)
            if self._rounds_sent < len(self._finished_pieces):
                self._finished_pieces[self._rounds_sent] = {}  # each part is freed once it is packed
            self._rounds_sent += 1

    def _send(self, round_index: int, layout: BucketLayout) -> None:
        communicator, senders = layout.communicator, self._split.rounds[round_index].senders
        like = as_real(layout.segments[0].parameter.detach())
        empty = partial(like.new_empty, dtype=summing_type(like.dtype))
        own_size, ranks = layout.sizes[self._rank], range(communicator.size)
        received = empty((len(senders), own_size))
        sent: Callable[[], Tensor] = partial(empty, 0)
        sent_sizes: Sequence[int] = [0] * len(ranks)
        if self._rank in senders:
            subtrees = [self._finished_pieces[round_index][segment.parameter] for segment in layout.segments]
            communicator.hold([subtree for subtree in subtrees if subtree is not None])
            sent, sent_sizes = partial(_packed, layout, subtrees, empty), layout.sizes
        sending = set(senders)
        received_sizes = [own_size if rank in sending else 0 for rank in ranks]
        self._futures.append(communicator.all_to_all(sent, sent_sizes, received.view(-1), received_sizes))
        self._received[layout] += received.unbind()


@lru_cache(maxsize=8)
def _tree_of(split: Split) -> Tree | None:
    """The additions over all pieces, numbered as `EarlierTerms` does. None if they are those of a sum over ranks."""
    last_pieces = [pieces[-1] for pieces in split.pieces]
    if not split.rounds and all(len(piece) == split.most for piece in last_pieces[:-1]):
        return None
    earlier = [split.pieces[rank][index] for index, round_ in enumerate(split.rounds) for rank in round_.senders]
    numbers = {piece: number for number, piece in enumerate(last_pieces + earlier)}

    def tree(leaves: range) -> Tree:
        if leaves in numbers:
            return numbers[leaves]
        half = 1 << (len(leaves) - 1).bit_length() - 1
        return tree(leaves[:half]), tree(leaves[half:])

    return tree(range(split.total))


def _added(left: Subtree, right: Subtree) -> Subtree:
    """Never in place: a leaf may share memory with another gradient, or the user may have kept it."""
    if left is None:
        left, right = right, left
    return None if left is None else torch.add(left.to(summing_type(left.dtype)), 0.0 if right is None else right)


def _packed(layout: BucketLayout, subtrees: list[Subtree], empty: Callable[[int], Tensor]) -> Tensor:
    """A bucket of the subtrees, which it lets go of."""
    flat = empty(sum(layout.sizes)).zero_()
    for segment, subtree in zip(layout.segments, subtrees, strict=True):
        if subtree is not None:
            _place_of(segment, flat).copy_(_elements_of(segment, subtree))
    subtrees.clear()
    return flat


def _place_of(segment: Segment, flat: Tensor) -> Tensor:
    return flat.narrow(0, segment.offset, segment.stop - segment.start)


def _elements_of(segment: Segment, gradient: Tensor) -> Tensor:
    """A dense parameter, such as a channels-last one, keeps its order in memory in a bucket."""
    return in_memory_order(gradient, as_real(segment.parameter.detach()))[segment.start : segment.stop]

"""The collectives under NCCL: a few of NCCL's own calls, none of which adds anything, around one kernel that does.

A reduce-scatter is an all-to-all, which brings every rank's copy of a shard to its owner, and a sum of those rows.
An all-reduce is that and an all-gather. Across nodes each happens twice, so the host's work does not grow with the
world size:

1. Reduce-scatter within the node, keeping the sums unrounded.
2. Reduce-scatter those sums among the counterparts in the other nodes.
3. All-gather among the counterparts.
4. All-gather within the node.

A node is a whole subtree, so the bits are those of a sum over all ranks. Everything runs in order on one stream.
Scratch is therefore simply allocated and dropped: torch's allocator reuses a stream's memory in that stream's order.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ddpsim_torch.comm import limits
from ddpsim_torch.comm.operations import AllGather, AllToAll, BackendSum, Operation, Sum
from ddpsim_torch.comm.shards import EarlierTerms, Place, even_sizes, one_shot_extra_bytes, shard_of, slice_length
from ddpsim_torch.comm.sums.eager import summing_type


class WholeAlgorithms:
    """See `Algorithms`."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def reduce_scatter(
        self, flat: Tensor, sizes: Sequence[int], out: Tensor, count: int, earlier: EarlierTerms | None
    ) -> Iterator[Operation]:
        place = self._place
        node_size = 1 if earlier else place.node_size
        length = slice_length(max(sizes), limits.WHOLE_CHUNK_BYTES // (place.size * flat.itemsize))
        for start in range(0, max(sizes), length):
            stop = start + length
            chunk, lengths = _packed(flat, sizes, start, stop, node_size)
            if earlier:
                transposition, rows = _transposed(place.everyone, chunk, lengths, lengths[place.rank])
                yield transposition
                yield Sum([*rows, *earlier.between(start, stop)], out[start:stop], count, earlier.tree)
            elif node_size == 1:
                yield from _sum_over(place.everyone, chunk, lengths, out[start:stop], count)
            else:
                by_neighbour = [lengths[local_rank::node_size] for local_rank in range(node_size)]
                by_counterpart = by_neighbour[place.rank % node_size]
                node_sums = torch.empty(sum(by_counterpart), dtype=summing_type(flat.dtype), device=flat.device)
                yield from _sum_over(place.neighbours, chunk, list(map(sum, by_neighbour)), node_sums, 1)
                yield from _sum_over(place.counterparts, node_sums, by_counterpart, out[start:stop], count)

    def all_gather(self, flat: Tensor, sizes: Sequence[int]) -> Iterator[Operation]:
        """NCCL's own all-gather needs no scratch, and knows the nodes."""
        yield AllGather(self._place.everyone, shard_of(flat, sizes, self._place.rank), flat, sizes)

    def two_shot(self, flat: Tensor, count: int, earlier: EarlierTerms | None) -> Iterator[Operation]:
        place = self._place
        if earlier:
            sizes = even_sizes(flat.numel(), place.size)
            yield from self.reduce_scatter(flat, sizes, shard_of(flat, sizes, place.rank), count, earlier)
            yield from self.all_gather(flat, sizes)
            return
        # No caller sees who owned what, so chunks and nodes take contiguous runs, which need no packing.
        for chunk in _chunks(flat, limits.WHOLE_CHUNK_BYTES, place.size):
            if place.node_size == 1:
                yield from self._among_counterparts(chunk, chunk, count)
                continue
            sizes = even_sizes(chunk.numel(), place.node_size)
            own, wide = shard_of(chunk, sizes, place.rank % place.node_size), summing_type(chunk.dtype)
            node_sum = own if wide == own.dtype else torch.empty(own.numel(), dtype=wide, device=own.device)
            yield from _sum_over(place.neighbours, chunk, sizes, node_sum, 1)
            yield from self._among_counterparts(node_sum, own, count)
            yield AllGather(place.neighbours, own, chunk, sizes)

    def one_shot(self, flat: Tensor, count: int) -> Iterator[Operation]:
        size = self._place.size
        for chunk in _chunks(flat, limits.WHOLE_CHUNK_BYTES // size, 1):
            rows = chunk.new_empty(size, chunk.numel())
            yield AllGather(self._place.everyone, chunk, rows.view(-1), [chunk.numel()] * size)
            yield Sum(rows, chunk, count)

    def prefers_one_shot(self, flat: Tensor) -> bool:
        extra_bytes = one_shot_extra_bytes(flat, self._place.size)
        return flat.nbytes <= limits.WHOLE_ONE_SHOT_BYTES and extra_bytes <= limits.WHOLE_ONE_SHOT_EXTRA_BYTES

    def all_to_all(
        self, sent: Tensor, sent_sizes: Sequence[int], received: Tensor, received_sizes: Sequence[int]
    ) -> Iterator[Operation]:
        yield AllToAll(self._place.everyone, sent, received, sent_sizes, received_sizes)

    def _among_counterparts(self, terms: Tensor, out: Tensor, count: int) -> Iterator[Operation]:
        """All-reduces `terms` into `out`. Where no ranks share a node, the counterparts are all ranks."""
        team = self._place.counterparts
        sizes = even_sizes(out.numel(), len(team))
        own = shard_of(out, sizes, team.index(self._place.rank))
        yield from _sum_over(team, terms, sizes, own, count)
        yield AllGather(team, own, out, sizes)


class BackendAlgorithms(WholeAlgorithms):
    """Leaves the sums to NCCL, outside deterministic mode. They need no scratch, and travel in the vector's type."""

    def reduce_scatter(
        self, flat: Tensor, sizes: Sequence[int], out: Tensor, count: int, earlier: EarlierTerms | None
    ) -> Iterator[Operation]:
        assert (earlier, count) == (None, self._place.size), "only deterministic mode adds more than the ranks' terms"
        yield BackendSum(flat, sizes)
        out.copy_(shard_of(flat, sizes, self._place.rank))

    def one_shot(self, flat: Tensor, count: int) -> Iterator[Operation]:
        yield BackendSum(flat)
        if count > 1:
            flat.div_(count)

    def prefers_one_shot(self, flat: Tensor) -> bool:
        return True


def _sum_over(team: range, flat: Tensor, sizes: Sequence[int], out: Tensor, count: int) -> Iterator[Operation]:
    transposition, rows = _transposed(team, flat, sizes, out.numel())
    yield transposition
    yield Sum(rows, out, count)


def _transposed(team: range, flat: Tensor, sizes: Sequence[int], own_size: int) -> tuple[AllToAll, Tensor]:
    """The call that fetches every member's copy of this rank's shard, and the matrix that has them as rows."""
    members = len(team)
    received = torch.empty(members * own_size, dtype=flat.dtype, device=flat.device)
    uneven = () if _all_equal(sizes) else (sizes, [own_size] * members)
    return AllToAll(team, flat, received, *uneven), received.view(members, own_size)


def _chunks(flat: Tensor, most_bytes: int, ranks: int) -> Sequence[Tensor]:
    """Contiguous runs, of which all but the last divide evenly among the ranks."""
    if flat.nbytes <= most_bytes:
        return [flat]
    return torch.split(flat, ranks * slice_length(-(-flat.numel() // ranks), most_bytes // (ranks * flat.itemsize)))


def _packed(flat: Tensor, sizes: Sequence[int], start: int, stop: int, node_size: int) -> tuple[Tensor, Sequence[int]]:
    """A slice of every shard, with counterparts' slices side by side, and the slices' lengths in rank order."""
    if node_size == 1 and start == 0 and stop >= max(sizes):
        return flat, sizes
    if _all_equal(sizes):
        slices = flat.view(-1, node_size, sizes[0])[:, :, start:stop]
        return slices.transpose(0, 1).contiguous().view(-1), [slices.shape[2]] * len(sizes)
    pieces = [shard[start:stop] for shard in flat.split_with_sizes(sizes)]
    in_order = [piece for local_rank in range(node_size) for piece in pieces[local_rank::node_size]]
    return torch.cat(in_order), [piece.numel() for piece in pieces]


def _all_equal(sizes: Sequence[int]) -> bool:
    return sizes.count(sizes[0]) == len(sizes)

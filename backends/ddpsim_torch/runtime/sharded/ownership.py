"""Which rank owns which weights in the sharded step.

Each bucket of parameters lies in one flat vector, and each rank owns one stretch of it, its shard. The owner receives
the mean gradient of its shard, keeps the optimizer's state for it, updates it, and sends the result to the others.
Ownership is fixed in `prepare`. It follows from the buckets, the optimizer's kind and the world size alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from ddpsim_torch.base.parameters import in_memory_order, memory_order
from ddpsim_torch.comm.sums.eager import as_real
from ddpsim_torch.runtime.norms import ALIGNMENT_ELEMENTS


@dataclass(frozen=True, kw_only=True)
class Piece:
    """The part of one parameter that a rank owns: elements `start` to `stop`, counted in memory order."""

    parameter: nn.Parameter
    start: int
    stop: int
    offset: int
    """Where it begins in the rank's shard."""

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.parameter.numel()

    def of(self, whole: Tensor) -> Tensor:
        """This part of a tensor that has the parameter's shape."""
        return in_memory_order(whole, self.parameter)[self.start : self.stop]

    def within(self, shard: Tensor) -> Tensor:
        return shard[self.offset : self.offset + self.stop - self.start]


class ShardedBucket:
    """Parameters that travel together. Building it moves their weights into its flat vector."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], owners: Sequence[int] | None, rank: int, ranks: int):
        """`owners` gives each whole tensor to a rank. Without it, the vector is cut into equal shards."""
        self.names = tuple(parameters)
        members = list(parameters.values())
        if owners is None:
            self.sizes = [_aligned(-(-sum(_aligned(member.numel()) for member in members) // ranks))] * ranks
        else:
            self.sizes = [0] * ranks
            for member, owner in zip(members, owners, strict=True):
                self.sizes[owner] += _aligned(member.numel())
            members = [members[i] for i in sorted(range(len(members)), key=owners.__getitem__)]
        self.parameters = members
        """In the vector's order."""
        starts = list(accumulate((_aligned(member.numel()) for member in members), initial=0))
        self.offsets = dict(zip(members, starts, strict=False))
        self.size_bytes = sum(member.nbytes for member in members)
        self.weights = members[0].detach().new_zeros(sum(self.sizes))
        self.shard_start = sum(self.sizes[:rank])
        self.weight_shard = self.weights[self.shard_start : self.shard_start + self.sizes[rank]]
        self.gradient_shard = torch.zeros_like(self.weight_shard)
        self.pieces = list(self._pieces(rank))
        gaps = [
            stop - self.offsets[p] - p.numel()
            for p, stop in zip(members, [*starts[1:-1], len(self.weights)], strict=True)
        ]
        self._paddings = [self.weights.new_zeros(gap) for gap in gaps]
        for member in members:
            self.adopt(member)

    @property
    def real_sizes(self) -> list[int]:
        """The shards' sizes for a collective, which sees a complex number as two real ones."""
        return [2 * size for size in self.sizes] if self.weights.is_complex() else self.sizes

    def sizes_of(self, parameter: nn.Parameter) -> list[int]:
        """How many of the parameter's elements each rank owns."""
        ends = (min(max(end - self.offsets[parameter], 0), parameter.numel()) for end in accumulate(self.sizes))
        return [stop - start for start, stop in pairwise([0, *ends])]

    def address_of(self, parameter: nn.Parameter) -> int:
        return self.weights.data_ptr() + self.offsets[parameter] * self.weights.itemsize

    def adopt(self, parameter: nn.Parameter) -> None:
        """Moves the weight into the vector.

        It gets a storage object of its own over that memory, so that `torch.save` and safetensors see separate
        tensors, and so that other references to it can be counted.
        """
        start = self.offsets[parameter] * self.weights.itemsize
        storage = self.weights.untyped_storage()[start : start + parameter.nbytes]
        moved = self.weights.new_empty(0).set_(storage, 0, parameter.shape, dense_strides(parameter))
        parameter.data = moved.copy_(parameter.detach())

    def packed(self, gradients: Sequence[Tensor | None], dtype: torch.dtype | None = None) -> Tensor:
        """The parameters' gradients as a new vector that is laid out like the weights, with zeros for None."""
        parts = []
        for parameter, gradient, padding in zip(self.parameters, gradients, self._paddings, strict=True):
            if gradient is None:
                parts.append(self.weights.new_zeros(parameter.numel()))
            else:
                parts.append(in_memory_order(gradient, parameter))
            if len(padding):
                parts.append(padding)
        return torch.cat(parts, out=torch.empty_like(self.weights, dtype=dtype))

    def unpacked(self, vector: Tensor, parameter: nn.Parameter) -> Tensor:
        """The view that belongs to one parameter, in a vector that is laid out like the weights."""
        return shaped_like(vector[self.offsets[parameter] :], parameter)

    def _pieces(self, rank: int) -> Iterator[Piece]:
        first, last = self.shard_start, self.shard_start + self.sizes[rank]
        for parameter, offset in self.offsets.items():
            start, stop = max(first - offset, 0), min(last - offset, parameter.numel())
            if start < stop:
                yield Piece(parameter=parameter, start=start, stop=stop, offset=offset + start - first)
            elif rank == 0 and not parameter.numel():
                yield Piece(parameter=parameter, start=0, stop=0, offset=0)


def sharded_buckets(
    groups: Sequence[Mapping[str, nn.Parameter]], *, cut: bool, rank: int, ranks: int
) -> list[ShardedBucket]:
    """Where tensors cannot be `cut`, each goes to the rank with least of its bucket, and among those least in all."""
    buckets = []
    owned_bytes = [0] * ranks
    for group in groups:
        sizes_bytes = [parameter.nbytes for parameter in group.values()]
        owners, in_bucket = [0] * len(group), [0] * ranks
        for index in [] if cut else sorted(range(len(group)), key=lambda index: -sizes_bytes[index]):
            owners[index] = owner = min(zip(in_bucket, owned_bytes, range(ranks), strict=True))[2]
            in_bucket[owner] += sizes_bytes[index]
            owned_bytes[owner] += sizes_bytes[index]
        buckets.append(ShardedBucket(group, None if cut else owners, rank, ranks))
    return buckets


def dense_strides(parameter: Tensor) -> tuple[int, ...]:
    """The parameter's own strides, unless they leave gaps."""
    dense = parameter.permute(memory_order(parameter)).is_contiguous()
    return parameter.stride() if dense else torch.empty(parameter.shape, device="meta").stride()


def shaped_like(vector: Tensor, parameter: Tensor) -> Tensor:
    """The inverse of `in_memory_order`, as a view."""
    return vector.as_strided(parameter.shape, dense_strides(parameter))


def real_vector(tensor: Tensor) -> Tensor:
    return as_real(tensor).view(-1)


def _aligned(elements: int) -> int:
    return -(-elements // ALIGNMENT_ELEMENTS) * ALIGNMENT_ELEMENTS

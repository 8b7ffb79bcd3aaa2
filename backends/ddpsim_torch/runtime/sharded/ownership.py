"""Which rank owns which weights in the sharded step.

Each bucket of parameters lies in one flat vector, and each rank owns one stretch of it, its shard. The owner receives
the mean gradient of its shard, keeps the optimizer's state for it, updates it, and sends the result to the others.
Ownership is fixed at the start. It follows from the buckets, the optimizer's kind and the world size alone.
"""

import gc
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ddpsim.errors import InputError
from ddpsim_torch.base.devices import clock_for
from ddpsim_torch.base.parameters import in_memory_order, memory_order
from ddpsim_torch.base.sharding_internals import (
    is_dispatched_to_python,
    storage_handle,
    storage_use_count,
    storage_users,
)
from ddpsim_torch.comm.sums.eager import as_real
from ddpsim_torch.runtime.base import ObservedBucket
from ddpsim_torch.runtime.norms import ALIGNMENT_ELEMENTS


@dataclass(frozen=True, eq=False, kw_only=True)
class Piece:
    """The part of one parameter that this rank owns, which may be nothing: elements `start` to `stop` in memory order.

    It does not refer to the parameter, because gradients hold pieces where the garbage collector cannot see them.
    """

    name: str
    index: int
    """Counts the parameters of all buckets."""
    like: Tensor
    """On the meta device, with the parameter's shape, its strides in the bucket, and the dtype that is updated."""
    strides: tuple[int, ...]
    sizes: Sequence[int]
    """How many elements each rank owns."""
    owners: Sequence[int]
    is_mine: bool
    is_cut: bool
    start: int
    stop: int
    place: slice
    """Where it lies in this rank's shard."""

    def of(self, whole: Tensor) -> Tensor:
        """This part of a tensor that has the parameter's shape, as a vector."""
        return in_memory_order(whole, self.like)[self.start : self.stop]

    def shaped(self, vector: Tensor) -> Tensor:
        """A view in the parameter's shape, of a vector that has all of it."""
        return vector.as_strided(self.like.shape, self.strides)

    def for_optimizer(self, vector: Tensor) -> Tensor:
        """An optimizer such as Muon needs the shape, and is never given a part."""
        return vector if self.is_cut else vector.as_strided(self.like.shape, self.strides)


class ShardedBucket:
    """Parameters that travel together. Building it moves their weights into its flat vector."""

    def __init__(
        self,
        named: Mapping[str, nn.Parameter],
        owners: Sequence[int] | None,
        *,
        rank: int,
        ranks: int,
        first_index: int,
        param_dtype: torch.dtype | None,
    ) -> None:
        """`owners` gives each whole tensor to a rank. Without it, the vector is cut into equal shards."""
        self.names = tuple(named)
        members = list(named.items())
        if owners is None:
            self.sizes = [_aligned(-(-sum(_aligned(each.numel()) for each in named.values()) // ranks))] * ranks
        else:
            self.sizes = [0] * ranks
            for parameter, owner in zip(named.values(), owners, strict=True):
                self.sizes[owner] += _aligned(parameter.numel())
            members = [members[i] for i in sorted(range(len(members)), key=owners.__getitem__)]
        self.parameters = [parameter for _, parameter in members]
        """In the vector's order, as are `offsets` and `pieces`."""
        self.offsets = list(accumulate((_aligned(each.numel()) for each in self.parameters[:-1]), initial=0))
        self.size_bytes = sum(each.nbytes for each in self.parameters)
        self.shard = slice(sum(self.sizes[:rank]), sum(self.sizes[: rank + 1]))
        self.pieces = [self._piece(name, first_index + i, i, rank) for i, (name, _) in enumerate(members)]
        self.own_pieces = [piece for piece in self.pieces if piece.is_mine]

        first = self.parameters[0].detach()
        self.weights = first.new_zeros(sum(self.sizes), dtype=param_dtype if first.is_floating_point() else None)
        self.updated = self.weights[self.shard]
        """The shard that the optimizer updates: that of the weights, or a master copy if they have another dtype."""
        self.has_master = self.weights.dtype != first.dtype
        if self.has_master:
            self.updated = first.new_zeros(len(self.updated))
            for piece in self.own_pieces:
                self.updated[piece.place].copy_(piece.of(named[piece.name].detach()))

        # Each weight gets a storage object of its own over that memory, so that `torch.save` and safetensors see
        # separate tensors, and so that other references to it can be counted.
        memory, itemsize = self.weights.untyped_storage(), self.weights.itemsize
        spans = [(start, start + each.numel()) for start, each in zip(self.offsets, self.parameters, strict=True)]
        self.storages = [memory[start * itemsize : stop * itemsize] for start, stop in spans]
        for place in range(len(members)):
            self._move_in(place)
        self._addresses = list(map(Tensor.data_ptr, self.parameters))
        starts = [*self.offsets[1:], len(self.weights)]
        gaps = [start - stop for (_, stop), start in zip(spans, starts, strict=True)]
        self._paddings = [[self.weights.new_zeros(gap)] if gap else [] for gap in gaps]
        self._is_contiguous = [piece.like.is_contiguous() for piece in self.pieces]

    @property
    def real_sizes(self) -> list[int]:
        """The shards' sizes for a collective, which sees a complex number as two real ones."""
        return [2 * size for size in self.sizes] if self.weights.is_complex() else self.sizes

    def take_back_weights(self) -> bool:
        """After `parameter.data = ...`, or an RNN's `flatten_parameters`. False if one cannot go back.

        That is so if it no longer fits, if the script still holds what is in its place, or after `share_memory()`.
        """
        addresses = list(map(Tensor.data_ptr, self.parameters))
        for place, parameter in enumerate(self.parameters) if addresses != self._addresses else ():
            fitting = (self.pieces[place].like.shape, self.weights.dtype, self.weights.device)
            if (parameter.shape, parameter.dtype, parameter.device) != fitting:
                return False
            if addresses[place] != self._addresses[place]:
                storage = self.storages[place]
                if storage.data_ptr() != self._addresses[place] or storage_use_count(storage_handle(storage)) > 1:
                    return False
                self._move_in(place)
        return True

    def packed(self, gradients: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """The parameters' gradients as a new vector that is laid out like the weights, with zeros for None."""
        parts: list[Tensor] = []
        for piece, gradient, is_contiguous, padding in zip(
            self.pieces, gradients, self._is_contiguous, self._paddings, strict=True
        ):
            if gradient is None:
                parts += [self.weights.new_zeros(piece.like.numel()), *padding]
            else:
                parts += [gradient.reshape(-1) if is_contiguous else in_memory_order(gradient, piece.like), *padding]
        return torch.cat(parts, out=torch.empty_like(self.weights, dtype=dtype))

    def stamps(self, observed: list[ObservedBucket]) -> dict[str, Any]:
        """The keywords that have a collective over this bucket enter its times in the list."""
        now = clock_for(self.weights.device).now
        observed.append(seen := ObservedBucket(params=self.names, size_bytes=self.size_bytes, ready=now()))
        return {"on_start": lambda: setattr(seen, "start", now()), "on_end": lambda: setattr(seen, "end", now())}

    def _move_in(self, place: int) -> None:
        parameter, like = self.parameters[place], self.pieces[place].like
        moved = self.weights.new_empty(0).set_(self.storages[place], 0, like.shape, like.stride())
        parameter.data = moved.copy_(parameter.detach())

    def _piece(self, name: str, index: int, place: int, rank: int) -> Piece:
        parameter, offset = self.parameters[place], self.offsets[place]
        ends = [0, *(min(max(end - offset, 0), parameter.numel()) for end in accumulate(self.sizes))]
        sizes = [stop - start for start, stop in pairwise(ends)]
        owners = [owner for owner, size in enumerate(sizes) if size] or [0]
        strides, first = _dense_strides(parameter), max(offset - self.shard.start, 0) if sizes[rank] else 0
        return Piece(
            name=name,
            index=index,
            like=torch.empty_strided(parameter.shape, strides, dtype=parameter.dtype, device="meta"),
            strides=strides,
            sizes=sizes,
            owners=owners,
            is_mine=rank in owners,
            is_cut=len(owners) > 1,
            start=ends[rank],
            stop=ends[rank + 1],
            place=slice(first, first + sizes[rank]),
        )


def sharded_buckets(
    groups: Sequence[Mapping[str, nn.Parameter]], *, cut: bool, rank: int, ranks: int, param_dtype: torch.dtype | None
) -> list[ShardedBucket]:
    """Where tensors cannot be `cut`, each goes to the rank with least of its bucket, and among those least in all.

    The weights' `aliases` move along, unless the weights get another dtype.
    """
    moved_along = aliases({name: each for group in groups for name, each in group.items()})
    buckets, owned_bytes, count = [], [0] * ranks, 0
    for group in groups:
        sizes_bytes = [parameter.nbytes for parameter in group.values()]
        owners, in_bucket = [0] * len(group), [0] * ranks
        for index in [] if cut else sorted(range(len(group)), key=lambda index: -sizes_bytes[index]):
            owners[index] = owner = min(zip(in_bucket, owned_bytes, range(ranks), strict=True))[2]
            in_bucket[owner] += sizes_bytes[index]
            owned_bytes[owner] += sizes_bytes[index]
        place = {"rank": rank, "ranks": ranks, "first_index": count}
        buckets.append(ShardedBucket(group, None if cut else owners, param_dtype=param_dtype, **place))
        count += len(group)
        for name, parameter in group.items() if not buckets[-1].has_master else ():
            for alias, offset in moved_along.get(name, ()):
                alias.data = alias.new_empty(0).set_(parameter.untyped_storage(), offset, alias.shape, alias.stride())
    return buckets


def aliases(named: Mapping[str, nn.Parameter]) -> dict[str, list[tuple[Tensor, int]]]:
    """The tensors that the script keeps over each weight's memory, as from `state_dict()`, and where they start in it.

    Raises InputError for one that could not follow its weight into a bucket.
    """
    sharing: dict[int, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in named.items():
        if storage_users(parameter) > 1:
            sharing[storage_handle(parameter.untyped_storage())][name] = parameter
    found: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)
    tensors = _plain_tensors(over=sharing, besides=named.values()) if sharing else []
    numpys = _ids_held_by_numpy(tensors)
    for tensor in tensors:
        for name, parameter in sharing[storage_handle(tensor.untyped_storage())].items():
            (start, stop), (first, last) = _span(tensor), _span(parameter)
            if start < last and first < stop:
                is_within = first <= start and stop <= last == first + parameter.nbytes
                if id(tensor) in numpys or not is_within or tensor.dtype != parameter.dtype:
                    raise InputError(
                        f"a NumPy array or a larger tensor shares the memory of {name!r}, and would "
                        "keep the old values when the weight moves into its bucket; delete it, or keep a clone"
                    )
                found[name].append((tensor, (start - first) // tensor.itemsize))
    return found


def real_vector(tensor: Tensor) -> Tensor:
    return as_real(tensor).view(-1)


def _plain_tensors(over: Container[int], besides: Iterable[Tensor]) -> list[Tensor]:
    """All that Python holds over these storages. No tensor knows the others, so the garbage collector is asked."""
    known, kinds, found = set(map(id, besides)), {Tensor, nn.Parameter}, []
    for tensor in [each for each in gc.get_objects() if type(each) in kinds and id(each) not in known]:
        with suppress(NotImplementedError):  # it has no storage, as a sparse one, or one that another thread has freed
            if not is_dispatched_to_python(tensor) and storage_handle(tensor.untyped_storage()) in over:
                found.append(tensor)
    return found


def _ids_held_by_numpy(tensors: list[Tensor]) -> set[int]:
    """NumPy keeps a raw pointer. It makes the storage fixed in size, and holds a tensor out of sight."""
    fixed = tuple(each for each in tensors if not each.untyped_storage().resizable())
    holders = gc.get_referrers(*fixed) if fixed else []  # each call walks the whole heap
    in_sight = gc.get_referents(*(each for each in holders if each is not tensors and each is not fixed))
    return set(map(id, fixed)).difference(map(id, in_sight))


def _span(tensor: Tensor) -> tuple[int, int]:
    """In bytes, within its storage."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize if tensor.numel() else start


def _dense_strides(parameter: Tensor) -> tuple[int, ...]:
    """The parameter's own strides, unless they leave gaps."""
    dense = parameter.permute(memory_order(parameter)).is_contiguous()
    return parameter.stride() if dense else torch.empty(parameter.shape, device="meta").stride()


def _aligned(elements: int) -> int:
    return -(-elements // ALIGNMENT_ELEMENTS) * ALIGNMENT_ELEMENTS

"""The tensors that stand in `optimizer.state`, and for master weights in `state_dict()`.

Each has the whole shape, and one rank alone may read, copy, change or save it. `torch.distributed.checkpoint` instead
asks which boxes of the whole a rank holds, and reads or fills only those. A shard is a stretch of the tensor's memory,
which is a few boxes. So either way a checkpoint is one of whole tensors, and loads under any world size or strategy.
"""

import math
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ddpsim.errors import RunError
from ddpsim_torch.base.parameters import memory_order
from ddpsim_torch.base.sharding_internals import ranks_in_checkpoint
from ddpsim_torch.comm.peers import Key, Shelf
from ddpsim_torch.runtime.sharded.ownership import Piece
from ddpsim_torch.runtime.sharded.proxies import Sharded, ShardedTensor

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Offsets and sizes, for each dimension."""

_handed_out: "weakref.WeakValueDictionary[int, StateTensor]" = weakref.WeakValueDictionary()


class StateSource(Sharded):
    """One such tensor. Either every owner of the parameter has a part of it as a vector, or the first has all."""

    is_loaded = False
    """Whether `whole` came from `load_state_dict`, and the shards do not have it yet."""

    def __init__(
        self, shelf: Shelf, key: Key, piece: Piece, like: Tensor, device: torch.device, touched: set["StateSource"]
    ) -> None:
        """It enters itself in `touched` when it gets a whole value."""
        self.shelf, self.key, self.piece, self._touched = shelf, key, piece, touched
        self.shape, self.dtype, self.device = like.shape, like.dtype, device
        self.has_parameter_shape = like.dim() > 0 and like.shape == piece.like.shape
        self.strides = piece.strides if self.has_parameter_shape else torch.empty(like.shape, device="meta").stride()
        self.is_vector = piece.is_cut and self.has_parameter_shape
        self.boxes: dict[tuple[int, ...], Tensor] = {}

    def fetch(self) -> Tensor:
        if self.is_vector:
            return self.piece.shaped(self.shelf.fetch(self.key, self.piece.sizes, self.dtype))
        sizes = [0] * self.piece.owners[0] + [self.shape.numel()]
        values = self.shelf.fetch(self.key, sizes, self.dtype).view(self.shape)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu").copy_(values)

    def resolve(self) -> Tensor:
        self._touched.add(self)
        return super().resolve()

    def assign(self, values: Tensor) -> None:
        self._touched.add(self)
        self.whole = values

    def own(self) -> Tensor:
        """What this rank, as an owner, holds or would hold of it."""
        if self.whole is None:
            own: Tensor = self.shelf.items[self.key[0]][self.key[1]]
            return own
        return self.piece.of(self.whole) if self.is_vector else self.whole

    def cut(self) -> Tensor:
        """A copy of `own` for the optimizer to update."""
        if self.is_vector:
            return self.own().to(self.device, copy=True)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device).copy_(self.own())

    def forget_whole(self) -> None:
        self.whole, self.is_loaded, self.boxes = None, False, {}

    def list_boxes(self, *, to_fill: bool) -> None:
        """This rank's part. It is the whole tensor if some owners do not take part, as when rank 0 saves alone."""
        is_alone = (ranks_in_checkpoint() or self.shelf.peers.size) < self.shelf.peers.size
        if is_alone or (to_fill and self.is_loaded):
            self.assign(whole := self.read())
            self.boxes = {(0,) * len(self.shape): whole}
            return
        if to_fill:
            self.whole = None
        if not self.piece.is_mine:
            self.boxes = {}
        elif not self.is_vector or not self.piece.is_cut:
            self.boxes = {(0,) * len(self.shape): self.piece.shaped(self.own()) if self.is_vector else self.own()}
        else:
            order = memory_order(self.piece.like)
            back = [order.index(dimension) for dimension in range(len(order))]
            boxes = list(boxes_of([self.shape[dimension] for dimension in order], self.piece.start, self.piece.stop))
            parts = torch.split(self.own(), [math.prod(sizes) for _, sizes in boxes])
            self.boxes = {
                tuple(offsets[dimension] for dimension in back): part.view(sizes).permute(back)
                for (offsets, sizes), part in zip(boxes, parts, strict=True)
            }


class StateTensor(ShardedTensor):
    source: StateSource

    def for_state_dict(self) -> "StateTensor":
        """An alias that is fetched before the process forks, as to save in the background, if it is still alive."""
        alias: StateTensor = self.of(self.source)
        _handed_out[id(alias)] = alias
        return alias

    # What torch.distributed.checkpoint calls. It is imported late, as it takes a second to load.

    def __create_chunk_list__(self) -> list[Any]:
        self.source.list_boxes(to_fill=True)
        return self._chunks()

    def __create_write_items__(self, name: str, tensor: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        self.source.list_boxes(to_fill=False)
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                index=MetadataIndex(name, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk=chunk, properties=properties, size=self.shape),
            )
            for chunk in self._chunks()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.source.boxes[tuple(index.offset)]

    def _chunks(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(offsets), box.shape) for offsets, box in self.source.boxes.items()]


def boxes_of(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Elements `start` to `stop` of a contiguous tensor, in order: the end of a row, whole rows, a row's beginning."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, stop - index * row)
            for offsets, sizes in boxes_of(shape[1:], within, end):
                yield (index, *offsets), (1, *sizes)
            start = index * row + end


def _fetch_what_was_handed_out() -> None:
    for tensor in list(_handed_out.values()):
        with suppress(RunError):  # the child then raises, if it reads the tensor
            tensor.source.assign(tensor.source.read())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_fetch_what_was_handed_out)

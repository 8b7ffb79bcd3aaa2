"""The entries of a sharded optimizer's `state_dict()`.

`torch.distributed.checkpoint` asks a tensor which boxes of the whole it holds, and reads or fills those. A shard is a
stretch of the tensor's memory, which is a few boxes. So a checkpoint is one of whole tensors, whoever wrote it, and
loads under any other world size, plan or strategy. Any other use of these entries would mistake a part for the whole,
and raises.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ddpsim.errors import InputError
from ddpsim_torch.base.parameters import memory_order
from ddpsim_torch.base.torch_internals import PLAIN_TORCH_FUNCTION, tensor_without_memory
from ddpsim_torch.runtime.sharded.ownership import Piece

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Offsets and sizes, for each dimension."""


def refuse_as_whole(*arguments: object, **keywords: object) -> NoReturn:
    raise InputError(
        "a sharded optimizer's state_dict() holds only this rank's shards; call ddpsim.full_state(module, optimizer) "
        "on all ranks to get the whole state, or save the shards with torch.distributed.checkpoint"
    )


class OwnedElsewhere(dict[str, Any]):
    """The state of a parameter that other ranks own."""

    __reduce_ex__ = refuse_as_whole


class StateShard(Tensor):
    """One tensor of the optimizer's state, in its whole shape, of which this rank holds a piece."""

    own: Tensor
    piece: Piece

    __torch_function__ = PLAIN_TORCH_FUNCTION
    __reduce_ex__ = __deepcopy__ = data_ptr = to = refuse_as_whole

    @staticmethod
    def __new__(cls, own: Tensor, piece: Piece) -> "StateShard":
        like = own if piece.is_whole else own[:1].expand(piece.parameter.shape)
        shard: StateShard = tensor_without_memory(cls, like)
        shard.own, shard.piece = own, piece
        return shard

    @classmethod
    def __torch_dispatch__(cls, *arguments: object) -> NoReturn:
        refuse_as_whole()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StateShard(shape={tuple(self.shape)}, {self.own.numel()} elements on this rank)"

    def own_values(self, piece: Piece) -> Tensor:
        if (piece.start, piece.stop) != (self.piece.start, self.piece.stop):
            refuse_as_whole()
        return self.own

    # What torch.distributed.checkpoint calls. It is imported late, as it takes a second to load.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(offsets), view.shape) for offsets, view in self._views().items()]

    def __create_write_items__(self, name: str, shard: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.own)
        return [
            WriteItem(
                index=MetadataIndex(name, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk=chunk, properties=properties, size=self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._views()[tuple(index.offset)]

    def _views(self) -> dict[tuple[int, ...], Tensor]:
        if self.piece.is_whole:
            return {(0,) * self.dim(): self.own}
        order = memory_order(self.piece.parameter)
        back = [order.index(dimension) for dimension in range(self.dim())]
        boxes = list(boxes_of([self.shape[dimension] for dimension in order], self.piece.start, self.piece.stop))
        parts = self.own.split([math.prod(sizes) for _, sizes in boxes])
        return {
            tuple(offsets[dimension] for dimension in back): part.view(sizes).permute(back)
            for (offsets, sizes), part in zip(boxes, parts, strict=True)
        }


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

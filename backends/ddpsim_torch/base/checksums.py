"""Tells whether the ranks hold the same bits, by reading each tensor once and allocating next to nothing."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

_COLUMNS = 1021
"""A prime, so that rows of a weight which change places also change columns. With fewer, a CPU sums more slowly."""


class Summed:
    """Dense vectors on one device, which may be summed again and again."""

    def __init__(self, vectors: Iterable[Tensor]) -> None:
        self._tables, self._rests = list[Tensor](), list[Tensor]()
        for vector in vectors:
            data = vector.view(torch.uint8)
            in_rows = len(data) - len(data) % (8 * _COLUMNS)
            self._tables.append(data[:in_rows].view(torch.int64).view(-1, _COLUMNS))
            self._rests.append(data[in_rows:])

    def sums(self) -> Tensor:
        """A few kilobytes for each vector, on the device."""
        return torch.cat([*(table.sum(0).view(torch.uint8) for table in self._tables), *self._rests])


def sums_of(tensor: Tensor) -> Tensor:
    vector = tensor.detach().resolve_conj().reshape(-1)
    if vector.stride() != (1,) or vector.storage_offset() * vector.itemsize % 8:
        vector = vector.new_empty(len(vector)).copy_(vector)
    return Summed([vector]).sums()


def checksum_of(sums: Tensor, earlier: int = 0) -> int:
    """It waits for the device."""
    return zlib.crc32(sums.cpu().numpy().data, earlier)

"""DDP's rule for dealing gradients into buckets, which every strategy with bucket caps follows."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ddpsim.data.curve import Floats
from ddpsim.data.settings import BucketSettings
from ddpsim.data.workload import Gradient

Slice = tuple[int, int, int]
"""A bucket as `(dtype, start, stop)`: a slice of one list in a `BucketOrder`'s `by_dtype`."""
Layout = tuple[Slice, ...]
"""All buckets, in launch order."""
Caps = tuple[int, ...]
"""Sizes in bytes at which the buckets close, in the order in which they fill. The last one repeats."""
Cuts = tuple[int, ...]
"""Bucket boundaries among a `BucketOrder`'s `counted` gradients, from 0 to their number."""


class Edges(NamedTuple):
    """A layout as arrays: where each bucket starts and stops in a `BucketOrder`'s `indices`."""

    starts: NDArray[np.intp]
    stops: NDArray[np.intp]

    def sums(self, running: Floats) -> Floats:
        return running[self.stops] - running[self.starts]

    def reduced(self, operation: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """Such as each bucket's least value, from values in the order of `indices`."""
        in_order = np.argsort(self.starts)
        return operation.reduceat(values, self.starts[in_order])[np.argsort(in_order)]


class BucketOrder:
    """The order in which gradients fill buckets, and the layout that any caps then give.

    One layout costs time in proportion to its buckets, not to the gradients, so a search can try many.
    """

    def __init__(
        self, gradients: Sequence[Gradient], settings: BucketSettings, torch_version: str | None = None
    ) -> None:
        self.gradients = gradients
        self.reversed = settings.fills_in_reverse
        """The buckets fill in registration order, and launch in reverse."""
        count = len(gradients)
        places = [count - i if gradient.index is None else gradient.index for i, gradient in enumerate(gradients)]
        order = sorted(range(count), key=places.__getitem__)
        if not self.reversed:
            order = [i for i in range(count) if not gradients[i].unused] + [i for i in order if gradients[i].unused]
        self.count = count

        by_dtype: dict[str, list[int]] = {}
        for place, i in enumerate(order):
            by_dtype.setdefault(gradients[i].dtype, []).append(place)
        self.dtypes = list(by_dtype)
        self._places = list(by_dtype.values())
        self.by_dtype = [[order[place] for place in places] for places in self._places]
        """For each dtype, its gradients' indices in the workload."""
        self.indices = np.concatenate(self.by_dtype)
        """The same, one dtype after another."""
        self.firsts = np.cumsum([0, *map(len, self.by_dtype)])
        """Where each dtype starts in `indices`."""
        self.offsets = [self._running_bytes(indices) for indices in self.by_dtype]
        self.shared_offsets = self.offsets[0] if len(self.dtypes) == 1 else self._running_bytes(order)
        self.fine = settings.counts_dtypes_together and len(self.dtypes) > 1

        self.counters = [self.shared_offsets] if self.fine else self.offsets
        """The running byte totals that are held against the caps."""
        # Every dtype fills to the same caps, so a plan is cut to fit the largest dtype and the others follow.
        self.largest_dtype = max(range(len(self.dtypes)), key=lambda dtype: self.offsets[dtype][-1])
        self._counted_offsets = self.shared_offsets if self.fine else self.offsets[self.largest_dtype]
        self.counted = (order if self.fine else self.by_dtype[self.largest_dtype])[:: -1 if self.reversed else 1]
        """The gradients whose bytes a plan's caps count, in launch order."""
        self.forced_caps: Caps = () if self.fine else settings.forced_caps(torch_version)
        self._layouts: dict[Caps, Layout] = {}

    def layout(self, caps: Caps) -> Layout:
        if (layout := self._layouts.get(caps)) is None:
            used = self.forced_caps + caps if len(caps) == 1 else caps
            buckets = self._fine_buckets(used) if self.fine else self._coarse_buckets(used)
            if self.reversed:
                buckets.sort(key=lambda bucket: self._places[bucket[0]][bucket[1]], reverse=True)
            layout = self._layouts[caps] = tuple(buckets)
        return layout

    def members(self, bucket: Slice) -> list[int]:
        dtype, start, stop = bucket
        return self.by_dtype[dtype][start:stop]

    def names(self, bucket: Slice) -> tuple[str, ...]:
        return tuple([self.gradients[i].name for i in self.members(bucket)])

    def edges(self, layout: Layout) -> Edges:
        table = np.fromiter(chain.from_iterable(layout), np.intp, 3 * len(layout)).reshape(-1, 3)
        firsts = self.firsts[table[:, 0]]
        return Edges(firsts + table[:, 1], firsts + table[:, 2])

    def running(self, values: Floats) -> Floats:
        """From one value for each of the workload's gradients, the totals that `Edges.sums` takes."""
        return np.concatenate([[0.0], np.cumsum(values[self.indices])])

    def caps(self, cuts: Sequence[int]) -> Caps:
        stops = [len(self.counted) - cut for cut in reversed(cuts)] if self.reversed else cuts
        offsets = self._counted_offsets
        return tuple([offsets[stop] - offsets[start] for start, stop in pairwise(stops)])

    def cuts(self, caps: Caps) -> Cuts:
        stops = [0, *fill(self._counted_offsets, caps)[0]]
        return tuple([len(self.counted) - stop for stop in reversed(stops)] if self.reversed else stops)

    def nearest_layout(self, sizes_bytes: Sequence[int]) -> Layout:
        """Buckets of these sizes in launch order, or as near as the gradients allow. Caps cannot express them all."""
        left = {dtype: (0, len(indices)) for dtype, indices in enumerate(self.by_dtype)}
        buckets: list[Slice] = []
        for size_bytes in sizes_bytes:
            if not left:
                break
            options = [
                (abs(self.offsets[dtype][bucket[2]] - self.offsets[dtype][bucket[1]] - size_bytes), bucket)
                for dtype, (start, stop) in left.items()
                for bucket in self._next_buckets(dtype, start, stop, size_bytes)
            ]
            dtype, start, stop = bucket = min(options)[1]
            buckets.append(bucket)
            low, high = left.pop(dtype)
            if stop - start < high - low:
                left[dtype] = (low, start) if self.reversed else (stop, high)
        return (*buckets, *((dtype, start, stop) for dtype, (start, stop) in left.items()))

    def _next_buckets(self, dtype: int, start: int, stop: int, size_bytes: int) -> list[Slice]:
        """The next bucket of what is left of one dtype, cut just below and just above this size."""
        offsets = self.offsets[dtype]
        if self.reversed:
            cut = bisect_left(offsets, offsets[stop] - size_bytes, start, stop)
            return [(dtype, first, stop) for first in (cut - 1, cut) if start <= first < stop]
        cut = bisect_left(offsets, offsets[start] + size_bytes, start + 1, stop)
        return [(dtype, start, last) for last in (cut - 1, cut) if start < last]

    def _running_bytes(self, indices: Sequence[int]) -> list[int]:
        return list(accumulate([self.gradients[i].size_bytes for i in indices], initial=0))

    def _coarse_buckets(self, caps: Caps) -> list[Slice]:
        """Each dtype counts its own bytes, and takes the caps from their start."""
        full: list[Slice] = []
        unfilled: list[Slice] = []
        for dtype, offsets in enumerate(self.offsets):
            stops, last_is_full = fill(offsets, caps)
            full += zip([dtype] * len(stops), [0, *stops], stops, strict=False)
            if not last_is_full:
                unfilled.append(full.pop())
        if len(self.offsets) > 1:
            full.sort(key=self._last_place)
        # DDP promises no order for unfilled buckets; its hash map usually yields the dtype seen last first.
        return full + unfilled[::-1]

    def _fine_buckets(self, caps: Caps) -> list[Slice]:
        """All dtypes share one counter. When it fills, every open bucket closes, the latest to grow first."""
        buckets: list[Slice] = []
        starts = [0] * len(self._places)
        for place in fill(self.shared_offsets, caps)[0]:
            stops = [bisect_left(places, place) for places in self._places]
            closed = [(dtype, starts[dtype], stop) for dtype, stop in enumerate(stops) if stop > starts[dtype]]
            buckets += sorted(closed, key=self._last_place, reverse=True)
            starts = stops
        return buckets

    def _last_place(self, bucket: Slice) -> int:
        return self._places[bucket[0]][bucket[2] - 1]


def fill(offsets: Sequence[int], caps: Sequence[int]) -> tuple[list[int], bool]:
    """Where each bucket stops, given running byte totals from zero; and whether the last reached its cap."""
    count, stop = len(offsets) - 1, 0
    stops: list[int] = []
    for cap in chain(caps, repeat(caps[-1])):
        if stop == count:
            break
        stop = bisect_left(offsets, offsets[stop] + cap, stop + 1)
        if stop > count:
            return [*stops, count], False
        stops.append(stop)
    return stops, True


def bucket_names(gradients: Sequence[Gradient], settings: BucketSettings) -> list[tuple[str, ...]]:
    """The parameter names in each bucket that DDP settles on, in launch order."""
    order = BucketOrder(gradients, settings)
    return [order.names(bucket) for bucket in order.layout(settings.caps_bytes)]

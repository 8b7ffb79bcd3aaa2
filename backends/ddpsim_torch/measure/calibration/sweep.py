"""Times one collective over a range of sizes: alone, in a queue, and beside compute."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ddpsim.data.curve import Curve, Floats
from ddpsim.data.overheads import Contention
from ddpsim_torch.base.groups import mean_over_ranks
from ddpsim_torch.measure.calibration.probe import Probe, Start

BENDING_S = 0.012
"""The curve bends where latency gives way to bandwidth, so the sizes lie closer together up to this time."""
MAX_SIZE_BYTES = {"cpu": 2**26, "cuda": 2**28}
MAX_REPEATS = 64
QUEUE_LENGTHS = 3
"""A queue of small collectives takes a while to settle, so it is this many times as long as the other samples."""
SHORTEST_SLEEP_S = 5e-4


class Effort(NamedTuple):
    small_sizes_bytes: tuple[int, ...]
    growth: int
    """From one size to the next while the curve bends. After that they quadruple."""
    longest_s: float
    """The sizes stop growing past a collective this long: by then time is proportional to size."""
    sample_s: float
    sees_contention: bool = True


FULL = Effort((4, 2**11, 2**15, 2**17), growth=2, longest_s=0.05, sample_s=0.05)
LIGHT = Effort((4, 2**15, 2**18), growth=4, longest_s=0.02, sample_s=0.03)
"""For a reduce-scatter or an all-gather, so that the two together take less time than an all-reduce's sweep."""


def lanes_on(device: torch.device) -> int:
    """Gloo has two worker threads and NCCL one stream. Deterministic mode keeps as many buckets in flight."""
    return 1 if device.type == "cuda" else 2


@dataclass
class _Samples:
    """Seconds for each collective, one entry a pass, averaged over the ranks."""

    repeats: int
    alone: list[float] = field(default_factory=list)
    queued: list[float] = field(default_factory=list)
    beside: list[float] = field(default_factory=list)
    lost: list[float] = field(default_factory=list)
    waiting_lost: list[float] = field(default_factory=list)


class Sweep:
    """All ranks take the same steps, because every decision rests on times that they have averaged."""

    def __init__(
        self, start: Start, effort: Effort, probe: Probe, device: torch.device, group: dist.ProcessGroup | None
    ) -> None:
        self._start, self._effort, self._probe, self._device, self._group = start, effort, probe, device, group
        self._lanes = lanes_on(device)
        self._samples: dict[int, _Samples] = {}
        self._oversleep_s = _oversleep_s()
        self._choose_sizes()

    def run_pass(self, go_on: Callable[[], bool]) -> None:
        """One more sample of every size. Passes are interleaved with other work, so drift spreads over all."""
        pool = self._pool(max(self._samples))
        for size_bytes, samples in self._samples.items():
            if samples.alone and not go_on():
                return
            buffers = self._buffers(pool, size_bytes, samples.repeats)
            samples.alone.append(self._alone(buffers))
            if not self._effort.sees_contention:
                continue
            alone_s = statistics.median(samples.alone)
            if self._lanes > 1:
                count = samples.repeats * QUEUE_LENGTHS if alone_s < BENDING_S else samples.repeats + 1
                queue, gap_s = self._buffers(pool, size_bytes, count), alone_s / self._lanes / 2
                queued_s, waiting_s = self._agreed(self._queued, queue, gap_s)
                samples.queued.append(queued_s)
                samples.waiting_lost.append(waiting_s)
            beside_s, lost_s = self._agreed(self._probe.beside, self._start, buffers[: len(buffers) // 3 + 1], alone_s)
            samples.beside.append(beside_s)
            samples.lost.append(lost_s)

    def times(self) -> Curve:
        return self._curve(self._typical("alone"))

    def contention(self, launch_s: float) -> Contention | None:
        """`launch_s` is what the host takes to start one. On a CPU the probe saw that too, and it must count once."""
        if not self._effort.sees_contention:
            return None
        alone_s, on_cpu = self._typical("alone"), self._device.type == "cpu"
        return Contention(
            lanes=self._lanes,
            hidden=self._curve(alone_s - self._typical("queued")) if self._lanes > 1 else Curve(),
            delay=self._curve(self._typical("beside") - alone_s),
            compute_lost=self._curve(self._typical("lost") - launch_s * on_cpu),
            waiting_lost=self._curve(self._typical("waiting_lost")) if self._lanes > 1 else Curve(),
        )

    def spread(self) -> float:
        """The typical relative standard deviation of a size's samples."""
        repeated = [samples.alone for samples in self._samples.values() if len(samples.alone) > 1]
        return statistics.median([statistics.stdev(each) / statistics.median(each) for each in repeated] or [0.0])

    def _choose_sizes(self) -> None:
        effort, sizes = self._effort, list(self._effort.small_sizes_bytes)
        latency_s = math.inf
        for size_bytes in sizes:
            buffers = self._buffers(self._pool(size_bytes), size_bytes, 2)
            self._start(buffers[0]).wait()  # connects, and grows the scratch memory
            seconds = self._alone(buffers)
            repeats = min(max(round(effort.sample_s / max(seconds, 1e-9)), 1), MAX_REPEATS)
            self._samples[size_bytes] = _Samples(repeats)
            larger = size_bytes * (effort.growth if seconds < BENDING_S else 4)
            latency_s = min(latency_s, seconds)
            is_short = seconds < max(effort.longest_s, 4 * latency_s)  # or the curve would end before it rises
            if size_bytes == sizes[-1] and is_short and larger <= MAX_SIZE_BYTES[self._device.type]:
                sizes.append(larger)

    def _typical(self, kind: str) -> Floats:
        return _rising([statistics.median(getattr(samples, kind)) for samples in self._samples.values()])

    def _curve(self, times_s: Floats) -> Curve:
        return Curve(points=tuple(zip(self._samples, times_s.clip(min=0).tolist(), strict=True)))

    def _length(self, size_bytes: int) -> int:
        """In elements, which the ranks can share evenly."""
        world_size = dist.get_world_size(self._group)
        return -(-size_bytes // (4 * world_size)) * world_size

    def _pool(self, size_bytes: int) -> Tensor:
        return torch.zeros(self._length(size_bytes) * self._lanes, dtype=torch.float32, device=self._device)

    def _buffers(self, pool: Tensor, size_bytes: int, count: int) -> list[Tensor]:
        """Neighbours never share memory, as they may be in flight together."""
        length = self._length(size_bytes)
        distinct = min(count, len(pool) // length)
        return [pool.narrow(0, i % distinct * length, length) for i in range(count)]

    def _agreed(self, measure: Callable[..., Sequence[float]], *arguments: object) -> list[float]:
        """Begins the measurement together, and averages its results over the ranks."""
        mean_over_ranks([0.0], self._device, self._group)
        return mean_over_ranks(measure(*arguments), self._device, self._group)

    def _alone(self, buffers: Sequence[Tensor]) -> float:
        return self._agreed(lambda: [self._probe.alone(self._start, buffers)])[0]

    def _queued(self, buffers: Sequence[Tensor], gap_s: float) -> tuple[float, float]:
        """They arrive one by one, as buckets do, but faster than the lanes can clear them.

        Returns the time for each, and how much longer than its gap the issuing thread took over each.
        """
        start_s, futures = time.perf_counter(), []
        gap_s = gap_s if gap_s >= SHORTEST_SLEEP_S else 0.0
        for buffer in buffers:
            futures.append(self._start(buffer))
            if gap_s:
                time.sleep(gap_s)
        issuing_s = (time.perf_counter() - start_s) / len(buffers)
        for future in futures:
            future.wait()
        return (time.perf_counter() - start_s) / len(buffers), issuing_s - (gap_s and gap_s + self._oversleep_s)


def _oversleep_s() -> float:
    """How late a sleep ends on the quiet machine. A profile of a step that waits has that in it already."""
    times_s = []
    for _ in range(9):
        start_s = time.perf_counter()
        time.sleep(SHORTEST_SLEEP_S)
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s) - SHORTEST_SLEEP_S


def _rising(times_s: Sequence[float]) -> Floats:
    """More bytes are not faster, so neighbours that say otherwise are noise, and share their mean."""
    pools: list[list[float]] = []
    for seconds in times_s:
        pools.append([seconds])
        while len(pools) > 1 and statistics.fmean(pools[-2]) > statistics.fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return np.array([statistics.fmean(pool) for pool in pools for _ in pool])

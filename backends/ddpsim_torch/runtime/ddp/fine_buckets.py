"""Turns whatever buckets DDP has into the planned ones."""

import threading
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.futures import Future

from ddpsim_torch.base.torch_internals import GradBucket
from ddpsim_torch.comm.futures import future_on, raising

LaunchGroup = Callable[[Sequence[Tensor], Sequence[Tensor]], Future[Tensor]]
"""Starts reducing the gradients of some parameters, given the parameters and a vector for each."""


class Arrival:
    """One of DDP's buckets, which is done when every group that took a part of it is."""

    def __init__(self, buffer: Tensor, group_count: int) -> None:
        self.future = future_on(buffer.device)
        self._buffer, self._group_count = buffer, group_count
        self._done: list[Future[Tensor]] = []
        self._lock = threading.Lock()

    def count_done(self, group: Future[Tensor]) -> None:
        with self._lock:
            self._done.append(group)
            if len(self._done) < self._group_count:
                return
        try:
            for done in self._done:
                done.wait()  # raises its error, and on CUDA orders this callback's stream after it
        except RuntimeError as error:
            self.future.set_exception(error)  # type: ignore[arg-type]
        else:
            self.future.set_result(self._buffer)


class Regrouper:
    """Launches each group as soon as DDP has handed over all of its gradients.

    DDP hands over its buckets in one order on every rank, so the groups launch in one order too, whether or not it
    is the planned one, and also before DDP has rebuilt its buckets.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]]) -> None:
        self._groups = groups
        self._group_of = {parameter: index for index, group in enumerate(groups) for parameter in group}
        self._parts: dict[int, dict[Tensor, Tensor]] = {}
        self._waiting: dict[int, list[Arrival]] = {}

    def add(self, bucket: GradBucket, launch: LaunchGroup) -> Future[Tensor]:
        if bucket.index() == 0:  # the last backward may have ended in an exception
            self._parts.clear()
            self._waiting.clear()
        buffer, parameters = bucket.buffer(), bucket.parameters()
        parts = buffer.split([parameter.nbytes // buffer.itemsize for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            self._parts.setdefault(self._group_of[parameter], {})[parameter] = part
        touched = sorted({self._group_of[parameter] for parameter in parameters})
        arrival = Arrival(buffer, len(touched))
        for index in touched:
            self._waiting.setdefault(index, []).append(arrival)
            group = self._groups[index]
            if len(self._parts[index]) == len(group):
                part_of = self._parts.pop(index)
                future = launch(group, [part_of[parameter] for parameter in group])
                for waiting in self._waiting.pop(index):
                    future.add_done_callback(waiting.count_done)
        return raising(arrival.future)

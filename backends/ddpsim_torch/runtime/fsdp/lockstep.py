"""Finds ranks that take different paths through a model, where FSDP2 would mix one unit's weights with another's.

Each rank keeps a checksum of what it has done. At first the ranks compare it before every collective, so that a model
which routes its data between units is refused at once. Later they compare it once for each forward, and look at the
answer only when backward has ended, so that the host does not wait for a GPU that is behind.
"""

import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from ddpsim.errors import InputError
from ddpsim_torch.runtime.replicas import naming_a_lost_rank

_STRICT_BACKWARDS = 2


class Lockstep:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self._path = self._backwards = 0
        self._rates = 0
        self._answers: list[tuple[Tensor, torch.Event | None]] = []

    def before_collective(self, what: str) -> None:
        self._path = zlib.crc32(what.encode(), self._path)
        if self._backwards < _STRICT_BACKWARDS:
            self._ask()
            self.check()

    def after_forward(self, rates: object) -> None:
        """`rates` are the optimizers' learning rates, by which each rank would update its own shard."""
        self._rates = zlib.crc32(repr(rates).encode())
        self._path = zlib.crc32(b"training" if torch.is_grad_enabled() else b"evaluation", self._path)
        self._ask()
        if self._backwards < _STRICT_BACKWARDS or not torch.is_grad_enabled():
            self.check()

    def after_backward(self) -> None:
        self.before_collective("end of backward")
        self._backwards += 1
        self.check()

    def check(self) -> None:
        answers, self._answers = self._answers, []
        for answer, arrived in answers:
            if arrived:
                arrived.synchronize()
            path, rates, negated_path, negated_rates = answer.tolist()
            if path != -negated_path:
                raise InputError(
                    "the ranks ran different parts of the model, as with routed experts, dropped layers or an "
                    "evaluation on one rank, but FSDP2 gathers each unit on all ranks together; run the same units "
                    'everywhere, leave those that differ to the root with units=(), or use strategy="sharded"'
                )
            if rates != -negated_rates:
                raise InputError(
                    "the ranks' learning rates differ, so each would update its own shard of a weight differently; "
                    "give every rank's scheduler the same number, such as the all-reduced loss"
                )

    def _ask(self) -> None:
        """The largest value and the largest negated one match only if all ranks have the same."""
        if self._group.size() == 1:
            return
        values = torch.tensor([self._path, self._rates, -self._path, -self._rates], device="cpu")
        on_gpu = self._device.type == "cuda"
        values = values.pin_memory().to(self._device, non_blocking=True) if on_gpu else values
        with naming_a_lost_rank():
            dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        answer, arrived = values.to("cpu", non_blocking=on_gpu), torch.Event(self._device) if on_gpu else None
        if arrived:
            arrived.record()
        self._answers.append((answer, arrived))

"""Finds ranks that do different things, where FSDP2 would mix one unit's weights with another's, or splice a weight.

Each rank keeps a checksum of what it has done. At first the ranks compare it before every collective, so that a model
which routes its data between units is refused at once. Later they compare it once for each forward, and look at the
answer only when backward has ended, so that the host does not wait for a GPU that is behind.
"""

import zlib
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ddpsim.errors import InputError
from ddpsim_torch.base.checksums import checksum_of, sums_of
from ddpsim_torch.runtime.replicas import naming_a_lost_rank

_STRICT_BACKWARDS = 2
_DIFFERENCES = (
    "the ranks ran different parts of the model, as with routed experts, dropped layers, or an evaluation or an "
    "optimizer.step() on only some ranks, but FSDP2 gathers each unit on all ranks together; run the same units "
    'everywhere, leave those that differ to the root with units=(), or use strategy="sharded"',
    "the ranks' learning rates differ, so each would update its own shard of a weight differently; "
    "give every rank's scheduler the same number, such as the all-reduced loss",
    "the loop combined a weight or a gradient with a whole tensor that differs between the ranks, of which FSDP2 "
    "would take some rows from each; make it from the same seed on all ranks, or clone the parameters after prepare",
)
_expected: dict[object, list[Tensor]] = defaultdict(list)
"""By the names of a mesh, the sums of tensors that the ranks have yet to compare."""


def expect_on_all_ranks(whole: Tensor, mesh: DeviceMesh) -> None:
    """Has the next comparison check that, so that it takes no collective of its own."""
    if not whole.is_meta:
        _expected[mesh.mesh_dim_names].append(sums_of(whole))


class Lockstep:
    def __init__(self, group: dist.ProcessGroup, device: torch.device, mesh: DeviceMesh) -> None:
        self._group, self._device, self._mesh_names = group, device, mesh.mesh_dim_names
        self._path = self._backwards = self._rates = 0
        self._answers: list[tuple[Tensor, torch.Event | None]] = []
        self.lost_writes: list[Tensor] = []
        """For each unit's forward, whether it changed a gathered weight."""

    @property
    def is_strict(self) -> bool:
        return self._backwards < _STRICT_BACKWARDS

    def before_collective(self, what: str) -> None:
        self._path = zlib.crc32(what.encode(), self._path)
        if self.is_strict:
            self.compare()

    def after_forward(self, rates: object) -> None:
        """`rates` are the optimizers' learning rates, by which each rank would update its own shard."""
        self._rates = zlib.crc32(repr(rates).encode())
        self._path = zlib.crc32(b"training" if torch.is_grad_enabled() else b"evaluation", self._path)
        self._ask()
        if self.is_strict or not torch.is_grad_enabled():
            self._check()

    def after_backward(self) -> None:
        self.before_collective("end of backward")
        self._backwards += 1
        self._check()

    def compare(self) -> None:
        self._ask()
        self._check()

    def _check(self) -> None:
        answers, self._answers = self._answers, []
        for answer, arrived in answers:
            if arrived:
                arrived.synchronize()
            lost_write, *extremes = answer.tolist()
            for difference, largest, negated in zip(_DIFFERENCES, extremes[::2], extremes[1::2], strict=True):
                if largest != -negated:
                    raise InputError(difference)
            if lost_write:
                raise InputError(
                    "the model's forward changes a weight, as a clamp, max_norm or a codebook's update does, but "
                    "FSDP2 throws its gathered weights away; change it after optimizer.step(), make it a buffer, "
                    'or use strategy="sharded"'
                )

    def _ask(self) -> None:
        """The largest value and the largest negated one match only if all ranks have the same."""
        wholes = 0
        for sums in _expected.pop(self._mesh_names, ()):
            wholes = checksum_of(sums, wholes)
        checksums = [sign * each for each in (self._path, self._rates, wholes) for sign in (1, -1)]
        values, on_gpu = torch.tensor([0, *checksums], device="cpu"), self._device.type == "cuda"
        values = values.pin_memory().to(self._device, non_blocking=True) if on_gpu else values
        if self.lost_writes:
            values[0], self.lost_writes = torch.stack(self.lost_writes).any(), []
        if self._group.size() > 1:
            with naming_a_lost_rank():
                dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        answer, arrived = values.to("cpu", non_blocking=on_gpu), torch.Event(self._device) if on_gpu else None
        if arrived:
            arrived.record()
        self._answers.append((answer, arrived))

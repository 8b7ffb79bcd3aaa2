"""What keeps the ranks' copies of a model alike, under the strategies that do not have DDP to do it."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from ddpsim.errors import InputError, RunError
from ddpsim.units import MIB
from ddpsim_torch.base.devices import device_of
from ddpsim_torch.base.module_hooks import OwnHook, is_scripted
from ddpsim_torch.base.parameters import ddp_parameters, gradients_of
from ddpsim_torch.base.torch_internals import collectives_started, names_ignored_by_ddp
from ddpsim_torch.comm.communicator import Communicator, calls_started

_BROADCAST_BYTES = 64 * MIB


def check_shardable(model: nn.Module) -> object:
    """Refuses what cannot be sharded, and returns the names, shapes and dtypes that the ranks must agree on."""
    gradients_of(model)  # refuses sparse gradients and lazy parameters
    device_of(model)  # refuses several devices
    parameters = ddp_parameters(model)
    for name, parameter in parameters:
        if type(parameter.data) is not Tensor or parameter.is_sparse:
            raise InputError(f"parameter {name!r} is a {type(parameter.data).__name__} with no plain memory to shard")
    _check_separate(parameters, list(model.named_parameters()) + list(model.named_buffers()))
    return [(name, tensor.shape, tensor.dtype) for name, tensor in replicated_tensors(model)]


def _check_separate(trained: Sequence[tuple[str, Tensor]], everything: Sequence[tuple[str, Tensor]]) -> None:
    """Moving a weight into its bucket would untie it from another tensor over the same memory."""
    moved = {name for name, _ in trained}
    dense = [
        (name, each) for name, each in everything if each.layout == torch.strided and each.numel() and not each.is_meta
    ]
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes, name) for name, each in dense)
    for (_, end, first), (start, _, second) in pairwise(spans):
        if 0 < start < end and moved & {first, second}:
            raise InputError(
                f"{first!r} and {second!r} are two tensors over the same memory, which sharding would untie; "
                "tie them by assigning the one Parameter to both modules"
            )


def replicated_tensors(model: nn.Module, *, buffers: bool = True) -> list[tuple[str, Tensor]]:
    """The parameters and buffers that DDP would broadcast."""
    ignored = names_ignored_by_ddp(model)
    tensors = (*model.named_parameters(), *(model.named_buffers() if buffers else ()))
    return [each for each in tensors if each[0] not in ignored]


def broadcast(tensors: Sequence[Tensor], communicator: Communicator) -> None:
    """Gives all ranks the first rank's values. Small tensors travel together."""
    batches: dict[tuple[torch.dtype, torch.device, int], list[Tensor]] = {}
    total_bytes = 0
    for tensor in tensors if communicator.size > 1 else ():
        total_bytes += tensor.nbytes
        # Through `data`, as autograd may hold a buffer for another backward, and would take this for a change.
        batches.setdefault((tensor.dtype, tensor.device, total_bytes // _BROADCAST_BYTES), []).append(tensor.data)
    for batch in batches.values():
        vector = torch.cat([tensor.reshape(-1) for tensor in batch]).to(communicator.device)
        if len(vector):
            with naming_a_lost_rank():
                dist.broadcast(vector.view(torch.uint8), group=communicator.group, group_src=0)
            parts = vector.split([tensor.numel() for tensor in batch])
            torch._foreach_copy_(batch, [part.view(tensor.shape) for part, tensor in zip(parts, batch, strict=True)])


def used_anywhere(used_here: list[bool], communicator: Communicator) -> list[bool]:
    """For each parameter, whether any rank has a gradient for it.

    A rank that has them all knows the answer, so its host need not wait for the GPU to read it.
    """
    users = torch.ones(len(used_here), device=communicator.device, dtype=torch.float32)
    if not all(used_here):
        users.copy_(torch.tensor(used_here))
    wait(communicator.all_reduce(users))
    return used_here if all(used_here) else [count > 0 for count in users.tolist()]


def wait(future: Future[Tensor]) -> None:
    with naming_a_lost_rank():
        future.wait()


@contextmanager
def naming_a_lost_rank() -> Iterator[None]:
    """torch's futures and collectives raise a plain RuntimeError, whatever the cause."""
    try:
        yield
    except RunError:
        raise
    except RuntimeError as error:
        _, named, cause = str(error).partition("\n\nAt:")[0].rpartition("RunError: ")
        raise RunError(cause if named else f"a collective failed, as when another rank dies: {cause}") from error


class ForwardWatch:
    """Tells whether the model's forward has communicated, which its backward then does too.

    NCCL needs all ranks to issue their calls in one order, even on different communicators. Ranks that leave different
    parameters unused finish a bucket at different points of such a backward, so their buckets must wait for its end.
    """

    def __init__(self, model: nn.Module) -> None:
        self.has_communicated = False
        self._started = 0
        if not is_scripted(model):
            before, after = (OwnHook(model, partial(_count, weakref.ref(self), each)) for each in (True, False))
            for handle in (model.register_forward_pre_hook(before), model.register_forward_hook(after)):
                weakref.finalize(self, handle.remove)


def _count(noted: "weakref.ref[ForwardWatch]", is_before: bool, *arguments: object) -> None:
    if (watch := noted()) is not None and not watch.has_communicated:
        started = collectives_started() + calls_started()
        watch.has_communicated, watch._started = not is_before and started != watch._started, started

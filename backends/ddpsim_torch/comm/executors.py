"""One executor for each process group and device, shared by DDP's buckets and by collectives inside the model."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ddpsim.errors import InputError
from ddpsim_torch.comm.operations import Algorithms, Operation
from ddpsim_torch.comm.private_groups import private_gloo_group
from ddpsim_torch.comm.shards import Place
from ddpsim_torch.comm.stream_executor import StreamExecutor
from ddpsim_torch.comm.thread_executor import ThreadExecutor


class Executor(Protocol):
    """Runs operation lists among a group's ranks. Ranks outside it take no part, and nothing needs closing."""

    def algorithms(self, place: Place, *, fixed_order: bool = True) -> Algorithms:
        """The lists that suit this executor's transport. Without `fixed_order`, the backend may do the sums."""

    def run(self, operations: Iterable[Operation], *, pairwise: bool = False) -> None:
        """Returns when the caller, or on CUDA the caller's stream, may use the results. Records no autograd history.

        Both ends say `pairwise` for a list that the rest of the group does not run, such as a send and its receive.
        Such a list need not keep its place among the group's collectives.
        """

    def submit(self, operations: Iterable[Operation], conclude: Callable[[], Tensor]) -> Future[Tensor]:
        """Runs the list in the background, after those submitted before, and then `conclude` for the future's value.

        The list may be a generator, which is consumed where it runs. It may begin before earlier lists have concluded,
        but what follows its first `Finish` comes after all their operations. The caller holds its tensors until it
        has waited for the future.
        """

    def hold(self, tensors: Iterable[Tensor]) -> None:
        """Once the tensors are freed, keeps their memory from reuse until the lists submitted by then have run."""

    def event(self) -> Any:
        """Where lists run on a stream, an event behind those submitted so far."""


_executors: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, Executor]] = weakref.WeakKeyDictionary()


def resolved_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """The group, or the world for None. Refuses one that this rank is not in."""
    if not dist.is_available() or not dist.is_initialized():
        raise InputError("there is no process group; call torch.distributed.init_process_group first")
    resolved = dist.group.WORLD if group is None else group
    if isinstance(resolved, dist.ProcessGroup):
        return resolved
    if resolved == dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(f"rank {dist.get_rank()} is not in this group; call from the group's members only")
    raise InputError(f"group is {group!r}; give a group from torch.distributed.new_group, or None for all ranks")


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """The backend that carries this device's tensors, if the group has one."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return next((name for kind, name in pairs if kind == device.type), None)


def executor_for(group: dist.ProcessGroup, device: torch.device, channel: str | None = None) -> Executor:
    """The executor lives as long as the group, which the caller must hold while using it.

    A `channel` has connections of its own, so that the group's calls do not queue behind its calls. All ranks ask for
    one together. Without it, this communicates nothing.
    """
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    executors, key = _executors.setdefault(group, {}), (device, channel) if channel else device
    if key not in executors:
        _check_carried(group, device)
        # A strong reference would keep the group's connections open after destroy_process_group.
        held = cast(Callable[[], dist.ProcessGroup], weakref.ref(group))
        if runs_on_streams(group, device):
            executors[key] = StreamExecutor(held, device, channel)
        else:
            own = private_gloo_group(group, channel, device) if channel and group.size() > 1 else None
            executors[key] = ThreadExecutor(held if own is None else lambda: own, dist.get_process_group_ranks(group))
    return executors[key]


def runs_on_streams(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Gloo copies CUDA tensors through the host, which only a group of one rank is spared."""
    return device.type == "cuda" and (group.size() == 1 or backend_name(group, device) != "gloo")


def _check_carried(group: dist.ProcessGroup, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"the tensor is on {device}; deterministic communication needs it on the CPU or on CUDA")
    backend = backend_name(group, device)
    if group.size() > 1 and (backend is None or (device.type == "cuda" and backend == "gloo")):
        raise InputError(
            f"the process group ({dist.get_backend_config(group)}) cannot send tensors on {device} from rank to rank; "
            "use gloo for the CPU and nccl for CUDA, or init_process_group('cpu:gloo,cuda:nccl') for both"
        )

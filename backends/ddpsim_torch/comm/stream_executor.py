"""Runs operation lists over NCCL. The host issues a whole list at once, and streams put it in order.

NCCL has no tags and buffers nothing, so all ranks must issue one communicator's calls in one order. Collectives over
the whole group use its own communicator. Those of a node, of counterparts and of a pair of ranks each use a private
one: a send must not queue behind a bucket that its receiver will only issue after the receive.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ddpsim_torch.base.torch_internals import ALL_GATHER_METHOD, REDUCE_SCATTER_METHOD
from ddpsim_torch.comm.futures import future_on
from ddpsim_torch.comm.operations import AllGather, AllToAll, BackendSum, Exchange, Finish, Operation, Start, Sum
from ddpsim_torch.comm.private_groups import private_group
from ddpsim_torch.comm.shards import Place, shard_of
from ddpsim_torch.comm.whole_collectives import BackendAlgorithms, WholeAlgorithms

_CARRIED_TYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
"""Other types travel as bytes, because NCCL lacks some of them. These are spared the host time of that view."""


class StreamExecutor:
    """See `Executor`. A collective runs on the current stream, and an exchange on its communicator's stream.

    Waiting makes the current stream wait, not the host. A silent peer is NCCL's watchdog's to report. On the CPU the
    same code blocks instead, which lets it be tested over Gloo.
    """

    def __init__(
        self, group: Callable[[], dist.ProcessGroup], device: torch.device, channel: str | None = None
    ) -> None:
        self._group, self._size, self._device, self._channel = group, group().size(), device, channel
        self._private_groups: dict[tuple[str, range], dist.ProcessGroup] = {}
        self._streams = torch.get_device_module(device)
        # At high priority, a sum that the link is waiting for overtakes backward's kernels.
        self._side_stream = self._streams.Stream(priority=-1, **({"device": device} if device.type == "cuda" else {}))
        # The groups' own methods take a third less host time than torch.distributed's functions around them.
        self._all_to_all_options: Any = dist.AllToAllOptions()
        self._all_gather_options: Any = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
        self._broadcast_options: Any = dist.BroadcastOptions()
        self._mean_options: Any = dist.ReduceScatterOptions()
        self._mean_options.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)
        for options in (self._all_to_all_options, self._all_gather_options, self._broadcast_options):
            options.asyncOp = False
        self._mean_options.asyncOp = False

    def algorithms(self, place: Place, *, fixed_order: bool = True) -> WholeAlgorithms:
        return WholeAlgorithms(place) if fixed_order else BackendAlgorithms(place)

    def run(self, operations: Iterable[Operation], *, pairwise: bool = False) -> None:
        with torch.no_grad():
            self._issue(operations, pairwise)

    def submit(self, operations: Iterable[Operation], conclude: Callable[[], Tensor]) -> Future[Tensor]:
        future = future_on(self._device)
        self._side_stream.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._side_stream), torch.no_grad():
            self._issue(operations, pairwise=False)
            future.set_result(conclude())  # records the event that whoever waits will wait for
        return future

    def hold(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.record_stream(self._side_stream)

    def event(self) -> Any:
        return self._side_stream.record_event()

    def _issue(self, operations: Iterable[Operation], pairwise: bool) -> None:
        started: dict[Exchange, list[dist.Work]] = {}
        for operation in operations:
            if isinstance(operation, Sum):
                operation.compute()
            elif isinstance(operation, AllToAll):
                self._all_to_all(operation)
            elif isinstance(operation, AllGather):
                self._all_gather(operation)
            elif isinstance(operation, BackendSum):
                self._backend_sum(operation)
            elif isinstance(operation, Start):
                started[operation.exchange] = self._start(operation.exchange, pairwise)
            elif isinstance(operation, Finish):
                for work in started.pop(operation.exchange):
                    work.wait()
        for works in started.values():
            for work in works:
                work.wait()

    def _all_to_all(self, call: AllToAll) -> None:
        sent, received, sent_sizes, received_sizes = call.sent, call.received, call.sent_sizes, call.received_sizes
        if sent.dtype not in _CARRIED_TYPES:
            sent_sizes, received_sizes = _in_bytes(sent_sizes, sent), _in_bytes(received_sizes, sent)
            sent, received = _bytes(sent), _bytes(received)
        group: Any = self._group_of(call.team)
        _finish(group.alltoall_base(received, sent, received_sizes, sent_sizes, self._all_to_all_options))

    def _all_gather(self, call: AllGather) -> None:
        group, own, flat, sizes = self._group_of(call.team), call.own, call.flat, call.sizes
        if flat.dtype not in _CARRIED_TYPES:
            own, flat, sizes = _bytes(own), _bytes(flat), _in_bytes(sizes, flat)
        share, last = sizes[0], len(sizes) - 1
        equal_shards = sizes.count(share)
        if equal_shards > last:
            _finish(getattr(group, ALL_GATHER_METHOD)(flat, own, self._all_gather_options))
        elif equal_shards == last and sizes[last] > share:  # as `even_sizes` cuts; `own` then lies in its place
            even, rest = flat.split_with_sizes((share * len(sizes), sizes[last] - share))
            if share:
                _finish(getattr(group, ALL_GATHER_METHOD)(even, own[:share], self._all_gather_options))
            self._broadcast_options.rootRank = last
            _finish(group.broadcast([rest], self._broadcast_options))
        else:  # torch makes this one group of broadcasts
            dist.all_gather(list(flat.split_with_sizes(sizes)), own, group=group)

    def _backend_sum(self, call: BackendSum) -> None:
        group, flat, sizes = self._group_of(range(self._size)), call.flat, call.sizes
        if sizes is None:
            dist.all_reduce(flat, group=group)
            return
        own = shard_of(flat, sizes, group.rank())
        if sizes.count(sizes[0]) == len(sizes):
            _finish(getattr(group, REDUCE_SCATTER_METHOD)(own, flat, self._mean_options))
        else:  # torch makes this one group of reductions
            dist.reduce_scatter(own, list(flat.split_with_sizes(sizes)), dist.ReduceOp.AVG, group)

    def _start(self, exchange: Exchange, pairwise: bool) -> list[dist.Work]:
        if exchange.sends and exchange.receives:
            raise ValueError("under NCCL an exchange either sends or receives")
        group = self._group()
        messages = [(peer, _bytes(tensor)) for peer, tensor in exchange.sends or exchange.receives if tensor.numel()]
        if pairwise:
            return [self._post_in_pair(peer, tensor, sends=bool(exchange.sends)) for peer, tensor in messages]
        post = dist.isend if exchange.sends else dist.irecv
        calls = [dist.P2POp(post, tensor, dist.get_global_rank(group, peer), group) for peer, tensor in messages]
        return dist.batch_isend_irecv(calls) if calls else []

    def _post_in_pair(self, peer: int, tensor: Tensor, *, sends: bool) -> dist.Work:
        low, high = sorted((self._group().rank(), peer))
        pair = self._private_group("pair", range(low, high + 1, high - low))
        return (pair.send if sends else pair.recv)([tensor], int(peer == high), 0)

    def _group_of(self, team: range) -> dist.ProcessGroup:
        if self._channel:
            return self._private_group(self._channel, team)
        return self._group() if len(team) == self._size else self._private_group("team", team)

    def _private_group(self, purpose: str, members: range) -> dist.ProcessGroup:
        if (purpose, members) not in self._private_groups:
            self._private_groups[purpose, members] = private_group(self._group(), purpose, members, self._device)
        return self._private_groups[purpose, members]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _in_bytes(sizes: Sequence[int], like: Tensor) -> Sequence[int]:
    return [size * like.itemsize for size in sizes]


def _finish(work: dist.Work | None) -> None:
    """NCCL gives no work for a call on the current stream."""
    if work is not None:
        work.wait()  # only on the host

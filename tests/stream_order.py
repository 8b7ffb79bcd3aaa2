"""Runs the CUDA path on CPU tensors over Gloo, and finds the orderings that only a GPU would get wrong.

Inside `checked_streams()` every group gets the real stream executor, with stand-ins for streams, events, futures and
NCCL's works. They compute nothing differently. Each stream keeps a vector clock, every operator's reads and writes
are noted by byte range, and two that conflict with no wait between them are a race. So is freeing memory that
another stream may still use. The checker also logs what each rank gives to NCCL, for `first_deadlock`.
"""

import functools
import itertools
import sys
import threading
import weakref
from collections import defaultdict, deque
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ddpsim_torch.base.torch_internals import TorchDispatchMode, after_backward, in_backward, tree_leaves
from ddpsim_torch.comm import executors, futures
from ddpsim_torch.runtime.ddp import reducers

_GROUP_CALLS = (
    *("send", "recv", "allreduce", "broadcast", "allgather", "alltoall_base", "all_to_all_single"),
    *("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single"),
)
_checker = None


def _is_checked():
    """The thread that serves shards is not: it runs the code that a rank's own fetch does, which is."""
    return _checker is not None and threading.current_thread() is threading.main_thread()


class Call(NamedTuple):
    """One call to the backend. Ranks count within its group."""

    group: str
    rank: int
    size: int
    name: str
    peer: int | None
    stream: str
    clock: dict


class Stream:
    _numbers = itertools.count()

    def __init__(self, priority=0, name="stream"):
        self.name = f"{name} {next(self._numbers)}"
        self.clock = {self.name: 0}

    def follow(self, clock):
        self.clock.update({name: tick for name, tick in clock.items() if tick > self.clock.get(name, 0)})

    def wait_stream(self, other):
        _checker.wait(self, other.clock)

    def wait_event(self, event):
        if _is_checked():
            _checker.wait(self, event.clock)

    def synchronize(self):
        if _is_checked():
            _checker.wait(_checker.default_stream, self.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __init__(self):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or torch.cpu.current_stream()).clock)

    def wait(self, stream=None):
        _checker.wait(stream or torch.cpu.current_stream(), self.clock)

    def synchronize(self):
        if _is_checked():
            _checker.wait(_checker.host, self.clock)


class StreamFuture(Future):
    """Like a future with `devices=`: it carries an event, and runs callbacks on a stream that has waited for it."""

    def __init__(self, devices=None):
        super().__init__()
        self.event = Event()

    def set_result(self, result):
        self.event.record()
        super().set_result(result)

    def wait(self):
        value = super().wait()
        if _checker:
            _checker.wait(torch.cpu.current_stream(), self.event.clock)
            _checker.share(value, torch.cpu.current_stream())
        return value

    def add_done_callback(self, callback):
        def on_own_stream(_):
            stream = next(_checker.callback_streams)
            stream.follow(self.event.clock)
            with torch.cpu.stream(stream):
                callback(self)

        super().add_done_callback(on_own_stream)

    def then(self, callback):
        child = StreamFuture()
        self.add_done_callback(lambda done: child.set_result(callback(done)))
        return child


class Work:
    """The data moves for real, but the current stream is only after it once it has waited."""

    def __init__(self, work, clock):
        self._work, self._clock = work, clock

    def wait(self, *timeout):
        _checker.wait(torch.cpu.current_stream(), self._clock)
        with torch._C._DisableTorchDispatch():  # Gloo's reduce-scatter copies here, from memory of its own
            return self._work.wait(*timeout)

    def get_future(self):
        future = StreamFuture()
        future.set_result(self._work.get_future().wait())
        future.event.clock = self._clock
        return future


class Memory:
    def __init__(self, owner):
        self.owner, self.shared_with = owner, set()
        self.accesses = {}


class Checker(TorchDispatchMode):
    def __init__(self, without_wait):
        super().__init__()
        self.races, self.calls, self.waits = [], [], set()
        self.default_stream = Stream(name="default stream")
        self.host = Stream(name="host")
        """What the host has waited for, which whatever it issues later comes after."""
        self.callback_streams = itertools.cycle([Stream(name="callback stream") for _ in range(32)])
        self._backend_streams = defaultdict(lambda: Stream(name="NCCL's stream"))
        self._without_wait, self._memories, self._posted = without_wait, weakref.WeakKeyDictionary(), None
        self._finalizers = []

    def wait(self, stream, clock):
        if self._counts():
            stream.follow(clock)

    def record_stream(self, tensor, stream):
        if self._counts():
            self.share(tensor, stream)

    def share(self, tensor, stream):
        if isinstance(tensor, torch.Tensor):
            self._memory_of(tensor, self.default_stream).shared_with.add(stream.name)

    def _counts(self):
        """Notes which line waits, and says whether that is not the one to be left out."""
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__:
            frame = frame.f_back
        path = Path(frame.f_code.co_filename)
        if "ddpsim_torch" not in path.parts:
            return True
        self.waits.add(line := f"{path.name}:{frame.f_lineno}")
        return line != self._without_wait

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        names = (argument.name for argument in operator._schema.arguments)
        given, stream = dict(zip(names, args, strict=False)) | (kwargs or {}), torch.cpu.current_stream()
        result = operator(*args, **(kwargs or {}))
        stream.follow(self.host.clock)
        if operator.is_view or operator.namespace == "profiler":
            return result
        if operator.namespace == "c10d":
            stream, written = self._backend_call(operator, given, stream)
        else:
            changed = (each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)
            written = [[given.get(name) for name in changed], result]
            stream.clock[stream.name] += 1
        if not any(word in operator.__name__ for word in ("_like", "new_")):
            self.touch(list(given.values()), stream, str(operator), writes=False)
        self.touch(written, stream, str(operator), writes=True, allocates=True)
        return result

    def _backend_call(self, operator, given, stream):
        name, group = operator.__name__.split(".")[0], dist.ProcessGroup.unbox(given["process_group"])
        if given.get("async_op", True):
            current, stream = stream, self._backend_streams[group.group_name]
            stream.follow(current.clock)
        stream.clock[stream.name] += 1
        peer = given.get("dst", given.get("src"))
        self.calls.append(
            Call(group.group_name, group.rank(), group.size(), name, peer, stream.name, dict(stream.clock))
        )
        if given.get("async_op", True):
            if self._posted is None:  # C++ made the call, and waits for it where this cannot see
                return current, []
            self._posted.append(dict(stream.clock))
        only_reads = name == "send" or given.get("root_rank") == group.rank()
        return stream, [] if only_reads else next(iter(given.values()))

    def group_call(self, method, *args, **kwargs):
        self._posted = posted = []
        try:
            work = method(*args, **kwargs)
        finally:
            self._posted = None
        return Work(work, posted[-1] if posted else {}) if posted or "reduce_scatter" in method.__name__ else work

    def touch(self, tensors, stream, what, *, writes, allocates=False):
        for tensor in tree_leaves(tensors):
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
                continue
            if not tensor.numel() or tensor._is_zerotensor():
                continue
            start = tensor.storage_offset() * tensor.itemsize
            stop = (
                start
                + (1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))) * tensor.itemsize
            )
            accesses = self._memory_of(tensor, stream if allocates else self.default_stream).accesses
            for (name, other_start, other_stop, wrote), (tick, other) in accesses.items():
                overlap = start < other_stop and other_start < stop
                if overlap and (writes or wrote) and tick > stream.clock.get(name, 0):
                    self.races.append(f"{what} on {stream.name} does not wait for {other} on {name}")
            accesses[stream.name, start, stop, writes] = (stream.clock[stream.name], what)

    def _memory_of(self, tensor, owner):
        storage = tensor.untyped_storage()
        if storage not in self._memories:
            self._memories[storage] = Memory(owner)
            self._finalizers.append(weakref.finalize(storage, self._freed, self._memories[storage]))
        return self._memories[storage]

    def _freed(self, memory):
        """torch's allocator gives freed memory straight back to the stream that allocated it."""
        for (name, *_), (tick, what) in memory.accesses.items():
            if name not in memory.shared_with and tick > memory.owner.clock.get(name, 0):
                self.races.append(f"memory of {memory.owner.name} is freed without waiting for {what} on {name}")

    def close(self):
        for finalizer in self._finalizers:
            finalizer.detach()


@contextmanager
def checked_streams(*, without_wait=None):
    """Build models and communicators inside. `without_wait` is one of an earlier checker's `waits`, to leave out."""
    global _checker
    checker = _checker = Checker(without_wait)

    def read_on_host(method):
        def read(tensor, *args, **kwargs):
            checker.touch(tensor, torch.cpu.current_stream(), "a copy to the host", writes=False)
            return method(tensor, *args, **kwargs)

        return read

    def group_call(method):
        return lambda *args, **kwargs: checker.group_call(method, *args, **kwargs)

    patches = [
        (torch.cpu, "Stream", Stream),
        (torch.cpu, "Event", Event),
        (torch.cpu, "stream", lambda stream, real=torch.cpu.stream: real(stream) if _is_checked() else nullcontext()),
        (torch.cpu, "_current_stream", checker.default_stream),
        (torch.Tensor, "record_stream", lambda tensor, stream: checker.record_stream(tensor, stream)),
        (torch.futures, "wait_all", lambda waited: [future.wait() for future in waited]),
        (futures, "Future", StreamFuture),
        (executors, "_executors", _stream_executors),
        *((module, "runs_on_streams", lambda group, device: True) for module in (executors, reducers)),
        (
            DistributedDataParallel,
            "register_comm_hook",
            _waiting_as_ddp_does(DistributedDataParallel.register_comm_hook),
        ),
        (dist, "all_gather", _uneven_as_nccl_does(dist.all_gather)),
        *((torch.Tensor, name, read_on_host(getattr(torch.Tensor, name))) for name in ("numpy", "tolist")),
        *(
            (dist.ProcessGroup, name, group_call(getattr(dist.ProcessGroup, name)))
            for name in _GROUP_CALLS
            if hasattr(dist.ProcessGroup, name)
        ),
    ]
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(checker.close)
        for executor in (each for by_device in _stream_executors.values() for each in by_device.values()):
            executor._side_stream = Stream()
        try:
            with checker:
                yield checker
        finally:
            _checker = None


_stream_executors = weakref.WeakKeyDictionary()
"""They last from one block to the next, because a private group is made only once."""


def _waiting_as_ddp_does(register):
    """DDP waits for a hook's futures in C++, at the end of backward."""

    def register_waited_for(ddp, state, hook):
        @functools.wraps(hook)
        def waited_for(state, bucket):
            future = hook(state, bucket)
            if in_backward():
                after_backward(future.wait)
            return future

        register(ddp, state, waited_for)

    return register_waited_for


def _uneven_as_nccl_does(all_gather):
    """Gloo gathers only equal shards."""

    def gather(shards, own, group=None, async_op=False):
        if len({shard.numel() for shard in shards}) == 1:
            return all_gather(shards, own, group=group, async_op=async_op)
        shards[(group or dist.group.WORLD).rank()].copy_(own)
        for rank, shard in enumerate(shards):
            dist.broadcast(shard, group=group, group_src=rank)

    return gather


def _first_misordered(calls_by_rank):
    """Ranks must issue their collectives in one order, even on different communicators, as if each blocked the host.
    The first send or receive on a communicator does block it, until the other end has come to connect."""
    queues, connected = [deque(calls) for calls in calls_by_rank], set()
    while any(queues):
        fronts = defaultdict(list)
        for queue in queues:
            while queue and queue[0].peer is not None and _pair_of(queue[0]) in connected:
                queue.popleft()
            if queue:
                fronts[queue[0].group if queue[0].peer is None else _pair_of(queue[0])].append(queue)
        met = {key: each for key, each in fronts.items() if len(each) == (2 if type(key) is tuple else each[0][0].size)}
        if fronts and not met:
            return [(process, queue[0].group, queue[0].name) for process, queue in enumerate(queues) if queue]
        connected |= {key for key in met if type(key) is tuple}
        for queue in itertools.chain.from_iterable(met.values()):
            queue.popleft()
    return None


def _pair_of(call):
    return call.group, *sorted((call.rank, call.peer))


def first_deadlock(calls_by_rank):
    """Plays the ranks' `calls` under NCCL's rules, and returns the calls at which they get stuck, if they do.

    A communicator runs one call at a time in the order of issue, with no tags and no buffers. Sends and receives are
    taken as ungrouped, which is the worst case. Two more rules hold across communicators: see `_first_misordered`.
    """
    if misordered := _first_misordered(calls_by_rank):
        return misordered
    by_group = [defaultdict(deque) for _ in calls_by_rank]
    by_stream = [defaultdict(deque) for _ in calls_by_rank]
    for process, calls in enumerate(calls_by_rank):
        for call in calls:
            by_group[process][call.group].append(call)
            by_stream[process][call.stream].append(call)

    def running(process):
        waiting = [queue[0] for queue in by_stream[process].values() if queue]
        for call in (queue[0] for queue in by_group[process].values() if queue):
            if all(other is call or other.clock[other.stream] > call.clock.get(other.stream, 0) for other in waiting):
                yield call

    while True:
        meetings = defaultdict(list)
        for process in range(len(calls_by_rank)):
            for call in running(process):
                ends = (call.rank, call.peer) if call.name == "send" else (call.peer, call.rank)
                meetings[call.group, call.name if call.peer is None else ends].append((process, call))
        met = [each for each in meetings.values() if len(each) == (each[0][1].size if each[0][1].peer is None else 2)]
        if not met:
            stuck = [(p, q[0].group, q[0].name) for p, queues in enumerate(by_group) for q in queues.values() if q]
            return stuck or None
        for process, call in itertools.chain.from_iterable(met):
            by_group[process][call.group].popleft()
            by_stream[process][call.stream].popleft()

"""Runs operation lists on CPU tensors, over a backend whose messages have tags and block the thread that waits."""

import atexit
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ddpsim.errors import RunError
from ddpsim_torch.comm import limits
from ddpsim_torch.comm.futures import raising
from ddpsim_torch.comm.operations import Exchange, Expect, Finish, LetNextStart, Message, Operation, Start, Sum
from ddpsim_torch.comm.pipelined import PipelinedAlgorithms
from ddpsim_torch.comm.shards import Place

# Tags keep these messages apart from each other, from the user's and from the backend's collectives on the same group.
# Consecutive submitted lists differ, because how far they overlap depends on each rank's timing.
_CALLED_TAG = 0x7DD5_0000
_SUBMITTED_TAGS = (_CALLED_TAG + 1, _CALLED_TAG + 2)


class _RunningList:
    """One list on its way through the operations."""

    def __init__(self, executor: "ThreadExecutor", tag: int, operations: Iterable[Operation]) -> None:
        self._group, self._global_ranks = executor.group(), executor.global_ranks
        self._tag, self._operations = tag, iter(operations)
        self._open: dict[Exchange, list[tuple[int, dist.Work]]] = {}
        self._awaited: Exchange | None = None
        self.lets_next_start = False

    def advance(self) -> bool:
        """Waits where it last stopped, and runs on until it would have to wait again. False at the end of the list."""
        if self._awaited:
            self._finish(self._awaited)
            self._awaited = None
        for operation in self._operations:
            if isinstance(operation, Expect | Start):
                exchange = operation.exchange
                if exchange not in self._open:
                    self._open[exchange] = self._post(self._group.recv, exchange.receives)
                if isinstance(operation, Start):
                    self._open[exchange] += self._post(self._group.send, exchange.sends)
            elif isinstance(operation, Finish):
                self._awaited = operation.exchange
                return True
            elif isinstance(operation, LetNextStart):
                self.lets_next_start = True
            elif isinstance(operation, Sum):
                operation.compute()
            else:
                raise TypeError(f"{type(operation).__name__} is for the stream executor")
        return False

    def finish(self) -> None:
        for exchange in list(self._open):
            self._finish(exchange)

    def _post(self, post: Callable[..., dist.Work], messages: Sequence[Message]) -> list[tuple[int, dist.Work]]:
        works = []
        for peer, tensor in messages:
            if tensor.numel():
                try:
                    works.append((peer, post([tensor], peer, self._tag)))
                except RuntimeError as error:
                    raise self._lost(peer, error) from error
        return works

    def _finish(self, exchange: Exchange) -> None:
        for peer, work in self._open[exchange]:
            try:
                work.wait()  # for as long as the group's timeout
            except RuntimeError as error:
                raise self._lost(peer, error) from error
        del self._open[exchange]

    def _lost(self, peer: int, error: RuntimeError) -> RunError:
        return RunError(
            f"rank {self._global_ranks[peer]} failed, or did not answer within the process group's "
            f"timeout; check that it is alive and makes the same calls in the same order. The backend said: {error}"
        )


class _SubmittedList(_RunningList):
    """A submitted list, and the future that it completes."""

    def __init__(
        self, executor: "ThreadExecutor", tag: int, operations: Iterable[Operation], conclude: Callable[[], Tensor]
    ) -> None:
        super().__init__(executor, tag, operations)
        self.future: Future[Tensor] = Future()
        self._conclude = conclude

    def complete(self) -> None:
        self.finish()
        self.future.set_result(self._conclude())


class ThreadExecutor:
    """See `Executor`. Submitted lists run on one thread, which exists only while there is work.

    So that the link does not drain between buckets, up to three lists are in flight: the last messages of one, the
    one that is being summed, and the first messages of the next. Called lists run on the caller's thread under
    another tag: they share the link with the submitted ones, and neither waits for the other.
    """

    def __init__(self, group: Callable[[], dist.ProcessGroup], global_ranks: Sequence[int]) -> None:
        self.group, self.global_ranks = group, global_ranks
        self._changed = threading.Condition()
        self._queue: deque[_SubmittedList] = deque()
        self._thread: threading.Thread | None = None
        self._tags = itertools.cycle(_SUBMITTED_TAGS)
        self._exiting = False
        self._failure: str | None = None

    def algorithms(self, place: Place, *, fixed_order: bool = True) -> PipelinedAlgorithms:
        """The order is always fixed, since Gloo's own reduce-scatter sends as much as an all-reduce."""
        return PipelinedAlgorithms(place)

    def run(self, operations: Iterable[Operation], *, pairwise: bool = False) -> None:
        running = _RunningList(self, _CALLED_TAG, operations)
        with torch.no_grad():
            while running.advance():
                pass
            running.finish()

    def submit(self, operations: Iterable[Operation], conclude: Callable[[], Tensor]) -> Future[Tensor]:
        submitted = _SubmittedList(self, next(self._tags), operations, conclude)
        future = raising(submitted.future)
        with self._changed:
            self._queue.append(submitted)
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="ddpsim-reduction", daemon=True)
                atexit.register(self._stop)
                self._thread.start()
        return future

    def hold(self, tensors: Iterable[Tensor]) -> None:
        """On the CPU a list's own references do that."""

    def event(self) -> None:
        """Waiting for a future blocks the host already."""

    def _work(self) -> None:
        while self._await_work():
            with torch.no_grad():
                self._drain()

    def _await_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._exiting, limits.THREAD_IDLE_S)
            if not self._queue:
                self._thread = None
                atexit.unregister(self._stop)
            return bool(self._queue)

    def _drain(self) -> None:
        running: deque[_SubmittedList] = deque()
        try:
            current = self._start_next(running)
            while current:
                following, unfinished = None, True
                while unfinished:
                    if current.lets_next_start and not following:
                        following = self._start_next(running)
                    unfinished = current.advance()
                    _complete_before(current, running)
                current = following or self._start_next(running)
            _complete_before(None, running)
        except Exception as error:
            # The ranks no longer agree on which message is next, so every later list fails too, without waiting.
            self._failure = self._failure or f"an earlier reduction failed: {error}"
            for submitted in running:
                submitted.future.set_exception(error)  # type: ignore[arg-type]

    def _start_next(self, running: deque[_SubmittedList]) -> _SubmittedList | None:
        if not self._queue:
            return None
        running.append(self._queue.popleft())
        if self._failure:
            raise RunError(self._failure)
        running[-1].advance()
        return running[-1]

    def _stop(self) -> None:
        """A daemon thread that is inside torch when the interpreter ends aborts the process."""
        with self._changed:
            self._exiting, thread = True, self._thread
            self._changed.notify()
        if thread:
            thread.join(limits.THREAD_EXIT_S)


def _complete_before(current: _SubmittedList | None, running: deque[_SubmittedList]) -> None:
    while running and running[0] is not current:
        running[0].complete()
        running.popleft()  # only now, so that a list that fails is still there to be told

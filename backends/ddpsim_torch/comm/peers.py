"""How the hosts of a group talk beside its collectives: they meet, and they fetch each other's shards.

A read of a sharded tensor cannot start a collective, since it cannot know whether the other ranks read too. So each
rank puts its shards on a `Shelf`, and a thread answers requests for them, whether its rank trains on, sits in a barrier
or has reached the end of its script. All of it runs over private Gloo groups, which outlive `destroy_process_group`.
"""

import atexit
import itertools
import json
import multiprocessing.util
import os
import secrets
import signal
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ddpsim.errors import InputError, RunError
from ddpsim_torch.base.groups import from_all_ranks
from ddpsim_torch.base.sharding_internals import hang_up, hang_up_all_groups, light_gloo_group
from ddpsim_torch.base.signals import signals_deferred
from ddpsim_torch.comm import executors
from ddpsim_torch.comm.operations import Exchange, Finish, Operation, Start
from ddpsim_torch.comm.private_groups import agree_on_token, private_gloo_group, private_gloo_groups, private_store
from ddpsim_torch.comm.thread_executor import ThreadExecutor

Key = tuple[int | str, int | str]
"""A tensor is `shelf.items[key[0]][key[1]]`."""

FAILED_RANK_LINGERS_S = 10.0
"""A rank whose script has failed serves the others until they have asked for nothing this long."""
_HANG_UP_AFTER_S = 1.0
_REQUEST_BYTES = 256
_REQUEST_TAG = 0
_CONNECTING_TIME = timedelta(seconds=30)
_FOR_EVER = timedelta(days=3650)

_peers: "weakref.WeakKeyDictionary[dist.ProcessGroup, Peers]" = weakref.WeakKeyDictionary()
_everyone: list["Peers"] = []
before_leaving: list[Callable[[], None]] = []
"""What finishes the messages that other ranks still expect."""


class _Stock:
    """What a shelf holds. It stays until every rank has let go of its shelf, since any may still fetch from it."""

    def __init__(self, device: torch.device, *, on_streams: bool) -> None:
        self.items: dict[Any, Any] = {}
        self.edition = 0
        self.changed = threading.Condition()
        self._device, self._streams = device, torch.get_device_module(device)
        self._stream = (
            self._streams.Stream(**{"device": device} if device.type == "cuda" else {}) if on_streams else None
        )
        self._written: object = None

    def publish(self) -> None:
        with self.changed:
            if self._stream is not None:
                self._written = self._streams.current_stream(self._device).record_event()
            self.edition += 1
            self.changed.notify_all()

    def copy_to(self, out: Tensor, key: Key) -> None:
        """On a stream of its own, since the rank's may be held up by a collective that waits for the reader."""
        held = self.items[key[0]][key[1]].detach()
        if self._stream is None:
            out.copy_(held.reshape(-1).view(torch.uint8))
            return
        # A new thread is on GPU 0, where leaving the stream's block would open a context.
        with torch.cuda.device(held.get_device()), self._streams.stream(self._stream):
            self._stream.wait_event(self._written)
            out.copy_(held.reshape(-1).view(torch.uint8))
        self._stream.synchronize()


class Shelf:
    """Tensors that any rank may fetch alone. All ranks change theirs at the same points, and then `publish`."""

    def __init__(self, peers: "Peers", number: int, stock: _Stock) -> None:
        self.peers, self.number, self._stock = peers, number, stock
        self.items = stock.items

    def publish(self) -> None:
        """A rank that is asked for an edition which it has not reached yet answers when it has."""
        self._stock.publish()

    def fetch(self, key: Key, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The ranks' tensors under this key, which have `sizes` elements, as one new vector on the CPU."""
        whole = torch.empty(sum(sizes), dtype=dtype, device="cpu")
        if len(whole):
            parts = {rank: part.view(torch.uint8) for rank, part in enumerate(whole.split(list(sizes))) if len(part)}
            own = parts.pop(self.peers.rank, None)
            self.peers.ask(parts, self.number, self._stock.edition, key)
            if own is not None:
                self._stock.copy_to(own, key)
        return whole


class Peers:
    """One rank's end. Get it from `peers_of`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group: Callable[[], Any] = weakref.ref(group)
        self._pid = os.getpid()
        self._names = dist.get_process_group_ranks(group)
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._stocks: dict[int, _Stock] = {}
        self._numbers, self._tags = itertools.count(), itertools.count()
        self._forgotten: Counter[int] = Counter()
        self._gone: set[int] = set()
        self._unawaited: list[dist.Work] = []
        self._last_request_s = 0.0
        self._is_leaving = False
        if self._others:
            meetings = private_gloo_group(group, "meetings", device)
            self._meetings = ThreadExecutor(lambda: meetings, self._names)
            self._service = private_gloo_group(group, "service", device, ends_by_itself=True)
            self._thread = threading.Thread(target=self._serve, name="ddpsim-shards", daemon=True)
            self._thread.start()

    def meet(self, values: Sequence[int]) -> Future[Tensor]:
        """All ranks give as many values. The result's first row has the largest of each, and its second the smallest.

        It takes log2(ranks) messages in a row, in the background.
        """
        known = torch.tensor([values, [-value for value in values]], dtype=torch.int64, device="cpu")

        def rounds() -> Iterator[Operation]:
            for distance in (2**power for power in range((self.size - 1).bit_length())):
                heard = torch.empty_like(known)
                told, teller = (self.rank + distance) % self.size, (self.rank - distance) % self.size
                yield Start(exchange := Exchange([(told, known)], [(teller, heard)]))
                yield Finish(exchange)
                torch.maximum(known, heard, out=known)

        def extremes() -> Tensor:
            return torch.stack([known[0], -known[1]])

        if self._others:
            return self._meetings.submit(rounds(), extremes)
        future: Future[Tensor] = Future()
        future.set_result(extremes())
        return future

    def shelf(self, device: torch.device) -> Shelf:
        """All ranks make their shelves in the same order, and meet before anyone fetches."""
        number = next(self._numbers)
        self._stocks[number] = _Stock(device, on_streams=executors.runs_on_streams(self._group(), device))
        shelf = Shelf(self, number, self._stocks[number])
        weakref.finalize(shelf, self._forget, number).atexit = False
        return shelf

    def check_alive(self) -> None:
        """Raises if a shard can no longer be fetched. A save calls it before it opens its file."""
        self.ask(dict.fromkeys(self._others, torch.empty(0, dtype=torch.uint8, device="cpu")), None, 0, ("", ""))

    def ask(self, parts: dict[int, Tensor], number: int | None, edition: int, key: Key) -> None:
        """Fills each rank's part with the bytes that it holds. An answer has one more byte, which says that it did."""
        if parts and os.getpid() != self._pid:
            raise InputError(
                "a forked process cannot fetch the other ranks' shards; call optimizer.state_dict(), or clone what "
                "you need, before you start the process"
            )
        tag = 1 + next(self._tags) % 2**30
        answers = {rank: part.new_empty(len(part) + 1) for rank, part in parts.items()}
        works = []
        with signals_deferred():  # Gloo would write to a buffer that an exception had freed
            try:
                for rank, answer in answers.items():
                    works.append((rank, self._service.recv([answer], rank, tag)))
                    works.append((rank, self._send(rank, "fetch", tag, len(answer), number, edition, key)))
                for rank, work in works:  # noqa: B007
                    work.wait()
            except RuntimeError as error:
                self._unawaited += [work for _, work in works]
                raise RunError(
                    f"rank {self._names[rank]} has ended or does not answer, and its shard is gone with it; resume "
                    f"from the last checkpoint. The backend said: {error}"
                ) from error
        for rank, answer in answers.items():
            if not answer[-1]:
                raise RunError(f"rank {self._names[rank]} no longer holds its shard of this tensor; clone it earlier")
            parts[rank].copy_(answer[:-1])

    def _send(self, rank: int, *request: object) -> dist.Work:
        text = bytearray(json.dumps([self.rank, *request]).encode().ljust(_REQUEST_BYTES))
        work: dist.Work = self._service.send([torch.frombuffer(text, dtype=torch.uint8)], rank, _REQUEST_TAG)
        return work

    def _tell_all(self, *request: object) -> None:
        """It does not wait, so the garbage collector may call it on any thread."""
        for rank in self._others if os.getpid() == self._pid else ():
            with suppress(RuntimeError):
                self._unawaited.append(self._send(rank, *request))

    def _forget(self, number: int) -> None:
        if not self._is_leaving:
            self._tell_all("forget", number)
            self._note_forgotten(number)

    def _note_forgotten(self, number: int) -> None:
        self._forgotten[number] += 1
        if self._forgotten[number] == self.size:
            self._stocks.pop(number, None)

    def _serve(self) -> None:
        text = bytearray(_REQUEST_BYTES)
        request = torch.frombuffer(text, dtype=torch.uint8)
        while len(self._gone) < len(self._others):
            try:
                self._service.recv_anysource([request], _REQUEST_TAG).wait(_FOR_EVER)
            except RuntimeError:  # the others then find this rank silent, and say so
                return
            rank, kind, *arguments = json.loads(text)
            if kind == "leave":
                self._gone.add(rank)
            elif kind == "forget":
                self._note_forgotten(*arguments)
            elif (stock := self._stocks.get(arguments[2])) is None or stock.edition >= arguments[3]:
                self._answer(rank, *arguments)
            else:  # it has to wait for its edition, and must not hold up the others
                threading.Thread(target=self._answer, args=(rank, *arguments), daemon=True).start()

    def _answer(self, rank: int, tag: int, size_bytes: int, number: int | None, edition: int, key: Key) -> None:
        answer = torch.ones(size_bytes, dtype=torch.uint8, device="cpu")
        if number is not None:
            self._last_request_s = time.monotonic()
            try:
                stock = self._stocks[number]
                with stock.changed:
                    stock.changed.wait_for(lambda: stock.edition >= edition or self._is_leaving)
                stock.copy_to(answer[:-1], key)
                answer[-1] = stock.edition >= edition
            except Exception:  # whatever it is, the rank that asked must hear of it
                answer[-1] = 0
        with suppress(RuntimeError):
            self._service.send([answer], rank, tag).wait()

    def _start_leaving(self) -> None:
        self._is_leaving, self._last_request_s = True, time.monotonic()
        self._tell_all("leave")
        for stock in list(self._stocks.values()):
            with stock.changed:
                stock.changed.notify_all()

    def _is_needed(self, *, failed: bool) -> bool:
        """Whether a rank that may still fetch is alive. One that has died has said nothing, so each is asked."""
        if failed and time.monotonic() - self._last_request_s > FAILED_RANK_LINGERS_S:
            return False
        for rank in set(self._others) - self._gone if self._thread.is_alive() else ():
            with suppress(RuntimeError):
                self._unawaited.append(self._send(rank, "forget", -1))
                return True
        return False


def why_unreachable(group: dist.ProcessGroup) -> str | None:
    """All ranks call this together. A job on NCCL has never shown that its hosts can reach each other over Gloo."""
    if group in _peers or group.size() == 1:
        return None
    # Every rank is heard from, so that the short timeout is not spent on a slow one.
    agree_on_token(group, from_all_ranks(secrets.randbits(62), group)[0])
    store, fault = private_store(group, "trial"), None
    held = []  # until all have connected
    try:
        held.append(light_gloo_group(store, group.rank(), group.size(), _CONNECTING_TIME))
    except RuntimeError as error:
        said = str(error).splitlines()[0]
        fault = f"the hosts cannot connect over Gloo, for which GLOO_SOCKET_IFNAME names the interface ({said})"
    return next(filter(None, from_all_ranks(fault, group)), None)


def peers_of(group: dist.ProcessGroup, device: torch.device) -> Peers:
    """All ranks call this together."""
    if group not in _peers:
        _peers[group] = Peers(group, device)
        if group.size() > 1:
            _everyone.append(_peers[group])
            if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) != "spawn":
                # A forked rank runs no exit handlers. This runs while its exception, if any, is on its way out.
                multiprocessing.util.Finalize(None, lambda: leave(failed=any(sys.exc_info())), exitpriority=-100)
    return _peers[group]


def leave(*, failed: bool) -> None:
    """Serves this rank's shards until every rank has left, so that a last save on one rank finds them.

    To a rank that waits for this one in a collective over Gloo, it looks as if the process had ended.
    """
    leaving = [peers for peers in _everyone if not peers._is_leaving and peers._pid == os.getpid()]
    for finish in before_leaving if leaving else ():
        finish()
    for peers in leaving:
        peers._start_leaving()
    deadline_s = time.monotonic() + _HANG_UP_AFTER_S
    for peers in leaving:
        peers._thread.join(max(deadline_s - time.monotonic(), 0))
    if any(peers._thread.is_alive() for peers in leaving):
        hang_up_all_groups(group for peers in leaving if (group := peers._group()))
        for group in private_gloo_groups():
            hang_up(group)
    for peers in leaving:
        while peers._is_needed(failed=failed):
            peers._thread.join(_HANG_UP_AFTER_S)
        if peers._thread.is_alive():  # a message that woke it while the interpreter ends would abort the process
            hang_up(peers._service)
            peers._thread.join(_HANG_UP_AFTER_S / 10)


def linger_on(number: signal.Signals) -> None:
    """For a signal that another rank handles, perhaps by saving: this rank still dies of it, but serves first."""

    def serve_and_die(*arguments: object) -> None:
        leave(failed=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    if signal.getsignal(number) is signal.SIG_DFL and threading.current_thread() is threading.main_thread():
        signal.signal(number, serve_and_die)


class _AfterExitHandlers:
    """Python drops its exit handlers' arguments when all have run, so the script's own may still save or meet."""

    def __del__(self) -> None:
        leave(failed=hasattr(sys, "last_value"))


atexit.register(id, _AfterExitHandlers())

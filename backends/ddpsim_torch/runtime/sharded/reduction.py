"""Backward in the sharded step.

1. When the first bucket is complete, the ranks' hosts start a meeting, to tell whether anyone still holds a gradient of
   the last pass. If nobody does, its shards are freed.
2. Each bucket is reduce-scattered as soon as its gradients are complete, and the whole gradients are freed.
3. When the pass ends, gradients that were not cleared are added to the new shards. The ranks then tell each other which
   parameters they used, and how large each gradient is.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.futures import Future

from ddpsim.errors import InputError, RunError
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim.units import MIB
from ddpsim_torch.base.sharding_internals import any_has_backward_hooks, any_has_hooks
from ddpsim_torch.base.torch_internals import in_backward
from ddpsim_torch.comm import executors
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.runtime.base import ObservedStep
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout, Segment
from ddpsim_torch.runtime.replicas import ForwardWatch, wait
from ddpsim_torch.runtime.sharded.backward_pass import BackwardPass
from ddpsim_torch.runtime.sharded.gradients import Gradient, Round, ShardedGradient, held_by_the_script, turned_into
from ddpsim_torch.runtime.sharded.magnitudes import Magnitudes
from ddpsim_torch.runtime.sharded.meetings import Meetings
from ddpsim_torch.runtime.sharded.ownership import ShardedBucket, real_vector
from ddpsim_torch.runtime.sharded.proxies import digest

MAX_BYTES_IN_FLIGHT = 1024 * MIB
"""Backward waits for the link rather than hold more gradients than this, unless they are only two buckets."""
FETCHING_ROUNDS = 3
"""A loop that has needed whole gradients in this many steps in a row is faster under DDP."""

_COMPRESSED = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Reduction:
    """One rank's state. Its hooks go when it does."""

    def __init__(
        self,
        model: nn.Module,
        buckets: Sequence[ShardedBucket],
        sharded: Sequence[ShardedBucket],
        settings: ShardedSettings,
        communicator: Communicator,
        meetings: Meetings,
    ) -> None:
        """The gradients of buckets that are not among the `sharded` end up whole, as under DDP."""
        self.buckets, self._sharded, self._settings = buckets, set(sharded), settings
        self._communicator, self._meetings = communicator, meetings
        self.parameters = [parameter for bucket in buckets for parameter in bucket.parameters]
        self.is_armed = False
        """As under DDP, only a backward after the wrapper's forward reduces, so one rank may use the model alone."""
        self.has_unreduced = False
        self.backward_count = 0
        self.accumulation: Accumulation | None = None
        self.observed: ObservedStep | None = None
        self.on_end: Callable[[], None] = lambda: None
        self.layouts = [_layout(bucket, communicator) for bucket in buckets]
        self.round: Round | None = None
        self._earlier: Round | None = None
        self._fetching_rounds = 0
        self._modules = list(model.modules())
        self.shelf = meetings.peers.shelf(communicator.device)
        self._magnitudes = Magnitudes(buckets, self._sharded, communicator)
        self._bucket_index = [index for index, bucket in enumerate(buckets) for _ in bucket.parameters]
        self._pieces = [piece for bucket in buckets for piece in bucket.pieces]
        self._on_streams = executors.runs_on_streams(communicator.group, communicator.device)
        self.may_take_more_memory = False
        """Whether as much as DDP's is fine, as for a script that has run under DDP."""
        self.usage_differs = False
        """Whether the ranks may leave different parameters unused. It is declared, or seen in the first pass."""
        self._forward_watch = ForwardWatch(model) if self._on_streams and communicator.size > 1 else None
        self._in_flight: deque[tuple[int, Future[Tensor]]] = deque()
        self._start_pass()

        # Kept from now on, autograd's accumulators all run on this stream, whichever a branch of the model uses.
        accumulators = list(map(_accumulator, self.parameters))
        self._backward = BackwardPass(accumulators)
        hooks = ExitStack()
        for index, accumulator in enumerate(accumulators):  # as DDP's do, these run after the parameter's own hooks
            hooks.enter_context(accumulator.register_hook(partial(Reduction.on_gradient, weakref.proxy(self), index)))
        self.remove_hooks = weakref.finalize(self, hooks.close)

    def arm(self) -> None:
        self.is_armed = True

    def follow(self, output: object) -> None:
        if not in_backward() and self._has_begun:  # a backward has raised
            self._finish_reductions()
            if self._launched and self.round:
                self._meetings.end_backward()
                self.shelf.publish()
                for gradient in self.round.still_needed_by():
                    gradient.restart(None)
            self._start_pass()
        self._backward.follow(output, self._end_backward)

    def on_gradient(self, index: int, *gradients: object) -> None:
        complete = self._backward.completed_by(index, self._end_backward)
        if not self.is_armed:
            if self._settings.reduce_dtype:
                self._keep_unreduced(index)
            return
        self._has_begun = True
        if self._bucket_index[index] < self._launched:
            raise RunError(
                f"{self._pieces[index].name!r} got another gradient after its bucket was sent, as a parameter does "
                "that several reentrant checkpoints share when their number changes; checkpoint with "
                "use_reentrant=False"
            )
        for each in complete:
            self._missing[self._bucket_index[each]] -= 1
        if self._missing[self._launched] or (self._shares_order and (self.usage_differs or not self.backward_count)):
            return
        while not self._missing[self._launched]:
            self._reduce_next()

    @property
    def _shares_order(self) -> bool:
        """Whether backward has collectives of its own, among which the buckets must stand alike on all ranks."""
        return self._forward_watch is not None and self._forward_watch.has_communicated

    def _start_pass(self) -> None:
        self._missing = [*(len(bucket.parameters) for bucket in self.buckets), 1]
        self._launched, self._has_begun = 0, False
        self._used: list[bool] = []
        self._carried: list[Gradient] = []
        """Copies of the gradients that were not cleared since the last pass."""
        self._measured: dict[ShardedBucket, Tensor] = {}

    def _keep_unreduced(self, index: int) -> None:
        """As under FSDP2, microbatches add up in `reduce_dtype`, which `parameter.grad` cannot have."""
        parameter, bucket = self.parameters[index], self.buckets[self._bucket_index[index]]
        if type(parameter.grad) is Tensor and (dtype := self._summing_dtype(bucket)) != parameter.dtype:
            gradient = Gradient(self._pieces[index], parameter, dtype)
            gradient.unreduced, parameter.grad = parameter.grad.to(dtype), ShardedGradient.of(gradient)

    def _summing_dtype(self, bucket: ShardedBucket) -> torch.dtype:
        own, given = bucket.weights.dtype, self._settings.reduce_dtype
        return getattr(torch, given) if given and own.is_floating_point else own

    def _packed(self, bucket: ShardedBucket, gradients: list[Tensor | None]) -> Tensor:
        """The bucket's gradients as one real vector, in the dtype in which they travel. It lets go of them."""
        dtype = self._summing_dtype(bucket)
        if self._settings.compression and dtype.is_floating_point and dtype.itemsize > 2:
            dtype = _COMPRESSED[self._settings.compression]
        with torch.no_grad():
            packed = bucket.packed(gradients, dtype)
        gradients.clear()
        return real_vector(packed)

    # 1. The first bucket

    def _start_round(self) -> None:
        if self._earlier:  # the script has kept these for more than a step, and their owners are about to drop them
            for gradient in self._earlier.still_needed_by():
                gradient.resolve()
        self._followed: set[int] = set()
        self._earlier, number = self.round, self.round.number + 1 if self.round else 0
        self._fetching_rounds = self._fetching_rounds + 1 if self.round and self.round.was_fetched else 0
        self.round = Round(number, self.shelf, has_exact_norms=self._settings.deterministic)
        # Such a hook may look at any gradient, and under DDP would find this rank's own until backward ends.
        self._keeps_whole = any_has_backward_hooks(self._modules) or (
            self.may_take_more_memory and any_has_hooks(self.parameters)
        )
        holds = bool(self._earlier and self._earlier.still_needed_by())
        self._meetings.start_backward(holds=holds, is_slow=self._fetching_rounds >= FETCHING_ROUNDS)

    def _drop_rounds(self, *, keep_last: bool) -> None:
        self._earlier = self._earlier if keep_last else None
        for number in self.shelf.items.keys() - {each.number for each in (self.round, self._earlier) if each}:
            del self.shelf.items[number]

    # 2. Each bucket

    def _reduce_next(self) -> None:
        if not self._launched:
            self._start_round()
        assert self.round
        bucket, layout = self.buckets[self._launched], self.layouts[self._launched]
        self._launched += 1
        if self._earlier and self._meetings.nobody_holds():
            self._drop_rounds(keep_last=False)
        while len(self._in_flight) > 1 and sum(size for size, _ in self._in_flight) > MAX_BYTES_IN_FLIGHT:
            wait(self._in_flight.popleft()[1])

        gradients = self._take_gradients(bucket)
        if not self._keeps_whole:
            self._give_proxies(bucket)
        shard = self.round.shards[bucket.names] = torch.empty_like(bucket.updated)
        self.round.pieces.update({piece.index: shard[piece.place] for piece in bucket.own_pieces})
        out, stamps = real_vector(shard), bucket.stamps(self.observed.reductions) if self.observed else {}
        # Gloo's thread does the packing and the measuring itself, which takes both out of backward.
        flat: Any = partial(self._packed, bucket, gradients)
        if self._on_streams or self.accumulation:
            flat = flat()
            self._communicator.hold([flat])  # so that it is freed as soon as it has been reduced
        if not self._on_streams:
            stamps["on_end"] = partial(self._measure, bucket, self.round, self._measured, stamps.get("on_end"))
        if self.accumulation:
            future = self.accumulation.reduce_scatter(layout, flat, out=out, **stamps)
        else:
            future = self._communicator.reduce_scatter(
                flat, layout.sizes, out=out, count=self._communicator.size, **stamps
            )
        self._in_flight.append((bucket.size_bytes, future))

    def _take_gradients(self, bucket: ShardedBucket) -> list[Tensor | None]:
        """This rank's terms. What earlier passes left on the shards is added there, without travelling again."""
        gradients: list[Any] = [parameter.grad for parameter in bucket.parameters]
        self._used += [gradient is not None for gradient in gradients]
        for place in held_by_the_script(gradients):
            self._followed.add(bucket.pieces[place].index)
            gradients[place] = gradients[place].detach()
        for place in [place for place, each in enumerate(gradients) if each.__class__ is ShardedGradient]:
            kept: Gradient = gradients[place].source
            if kept.whole is not None or kept.piece is not bucket.pieces[place] or (kept.edits and not kept.round):
                gradients[place] = kept.resolve()
                continue
            gradients[place] = kept.unreduced
            if kept.round:
                self._carried.append(carried := Gradient(kept.piece, bucket.parameters[place], kept.summing_dtype))
                carried.round, carried.edits, carried.applied = kept.round, kept.edits, kept.applied
        return gradients

    def _give_proxies(self, bucket: ShardedBucket) -> None:
        dtype = self._summing_dtype(bucket)
        for piece, parameter in zip(bucket.pieces, bucket.parameters, strict=True) if bucket in self._sharded else ():
            held: Any = parameter.grad
            if held.__class__ is not ShardedGradient or held.source.piece is not piece:
                proxy: Any = ShardedGradient.of(Gradient(piece, parameter, dtype))
                if piece.index in self._followed and held.__class__ is Tensor:
                    proxy = turned_into(held, proxy)
                parameter.grad = held = proxy
            held.source.restart(self.round)

    def _measure(
        self, bucket: ShardedBucket, round_: Round, measured: dict[ShardedBucket, Tensor], then: Any = None
    ) -> None:
        if then:
            then()
        measured[bucket] = self._magnitudes.of_own_pieces(bucket, round_)

    # 3. The end of the pass

    def _end_backward(self) -> None:
        self.has_unreduced = not self.is_armed
        if not self.is_armed:
            return
        try:
            while self._launched < len(self.buckets):
                self._reduce_next()
            used, carried, measured = self._used, self._carried, self._measured
        finally:
            self._start_pass()
            self.is_armed = False
        assert self.round
        self.backward_count += 1
        if self.accumulation:
            earlier = set(self.accumulation.used_parameters())
            used = [is_used or each in earlier for is_used, each in zip(used, self.parameters, strict=True)]
        with torch.no_grad():
            anyone_holds = self._meetings.end_backward()
            self._finish_reductions()
            for bucket in self.buckets if self._keeps_whole else ():
                self._give_proxies(bucket)
            if anyone_holds:
                anyone_holds = self._add_earlier_gradients(carried, self.round)
                measured.clear()
            self._drop_rounds(keep_last=anyone_holds)
            for bucket in self.buckets:
                if bucket not in measured:
                    self._measure(bucket, self.round, measured)
            own, is_first = [measured[each] for each in self.buckets], self.backward_count == 1
            self.round.magnitudes, users = self._magnitudes.share(own, used, counts_users=is_first)
            self.shelf.publish()
            self._gather_whole_gradients(self.round)
            for parameter, count in zip(self.parameters, users, strict=False):
                if not count:
                    parameter.grad = None
        if self._shares_order and not self.usage_differs and set(users) - {0, self._communicator.size}:
            if not is_first:
                raise InputError(
                    "the ranks left different parameters unused in a model that communicates, which NCCL can only run "
                    "in one order; train under a plan for a workload whose ddp_kwargs have find_unused_parameters=True"
                )
            self.usage_differs = True
        self.on_end()

    def _finish_reductions(self) -> None:
        while self._in_flight:
            wait(self._in_flight.popleft()[1])

    def _add_earlier_gradients(self, carried: Sequence[Gradient], round_: Round) -> bool:
        """Returns whether any rank still needs the last pass's shards."""
        story = [(each.piece.index, [edit.description for edit in each.edits[each.applied :]]) for each in carried]
        holds = bool(self._earlier and self._earlier.still_needed_by())
        (largest, anyone_holds), (smallest, _) = self._meetings.meet([digest(story), holds])
        if largest == smallest:
            for gradient in carried:
                if gradient.piece.is_mine:
                    round_.pieces[gradient.piece.index].add_(gradient.own_piece())
            return bool(anyone_holds)
        by_index = {gradient.piece.index: gradient for gradient in carried}
        for bucket in self.buckets:  # the ranks have kept different values, of which DDP takes the mean
            wholes = [kept.fetch() if (kept := by_index.get(piece.index)) else None for piece in bucket.pieces]
            flat, mean = real_vector(bucket.packed(wholes, bucket.updated.dtype)), torch.empty_like(bucket.updated)
            count = self._communicator.size
            wait(self._communicator.reduce_scatter(flat, bucket.real_sizes, out=real_vector(mean), count=count))
            round_.shards[bucket.names].add_(mean)
        return True  # a slower rank may still be fetching

    def _gather_whole_gradients(self, round_: Round) -> None:
        """For an optimizer that knows nothing of shards."""
        gathers = []
        for bucket in self.buckets:
            if bucket not in self._sharded:
                vector = torch.empty_like(bucket.weights)
                vector[bucket.shard] = round_.shards.pop(bucket.names)
                gathers.append((bucket, vector, self._communicator.all_gather(real_vector(vector), bucket.real_sizes)))
        for bucket, vector, future in gathers:
            wait(future)
            for parameter, piece, offset in zip(bucket.parameters, bucket.pieces, bucket.offsets, strict=True):
                parameter.grad = piece.shaped(vector[offset:]).data
                round_.pieces.pop(piece.index, None)


def _accumulator(parameter: nn.Parameter) -> torch.autograd.graph.Node:
    """Also of a parameter that has been frozen for a while."""
    was_learning = parameter.requires_grad
    node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_(True)).node
    parameter.requires_grad_(was_learning)
    return node


def _layout(bucket: ShardedBucket, communicator: Communicator) -> BucketLayout:
    width = 2 if bucket.weights.is_complex() else 1
    places = zip(bucket.parameters, bucket.offsets, strict=True)
    segments = [Segment(each, 0, width * each.numel(), width * offset) for each, offset in places]
    return BucketLayout(communicator=communicator, segments=segments, sizes=bucket.real_sizes)

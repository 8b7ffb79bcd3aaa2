"""The sharded step: DDP's all-reduce split in two, with the optimizer between the halves.

1. During backward, each bucket is reduce-scattered as soon as its gradients are complete. Each rank receives the mean
   of its own shard, and the whole gradients are freed.
2. When backward ends, the ranks tell each other which parameters they used, and wait for the last reductions.
3. The optimizer updates this rank's shard (`sharded_optimizer.py`).
4. The buckets are all-gathered in the opposite order, which is the order in which forward needs them. Nothing waits
   for a bucket until someone uses one of its weights (`weight_guard.py`).
"""

import atexit
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.futures import Future

from ddpsim.errors import InputError, RunError
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim.units import MIB
from ddpsim_torch.base.devices import Stamp, clock_for
from ddpsim_torch.base.torch_internals import in_backward, names_ignored_by_ddp
from ddpsim_torch.comm import executors
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.runtime.base import ObservedBucket, ObservedStep
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout, Segment
from ddpsim_torch.runtime.replicas import broadcast, used_anywhere, wait
from ddpsim_torch.runtime.sharded.backward_pass import BackwardPass
from ddpsim_torch.runtime.sharded.gradient_guard import ShardedGradient
from ddpsim_torch.runtime.sharded.ownership import Piece, ShardedBucket, real_vector, shaped_like
from ddpsim_torch.runtime.sharded.weight_guard import Gather, guard_entries, is_unguardable, scripted_parameters

MAX_BYTES_IN_FLIGHT = 1024 * MIB
"""Backward waits for the link rather than hold more gradients than this, unless they are only two buckets."""

_COMPRESSED = {None: None, "fp16": torch.float16, "bf16": torch.bfloat16}

live_steps: "weakref.WeakSet[ShardedStep]" = weakref.WeakSet()


@dataclass(kw_only=True)
class _Reduction:
    """A reduce-scatter that nobody has waited for yet."""

    bucket: ShardedBucket
    future: Future[Tensor]
    packed: Tensor | None
    """Held for CUDA, whose allocator would hand it out again while the side stream still reads it."""
    addend: Tensor | None
    """Where the mean goes instead of the shard, if that holds earlier gradients to add it to."""


class ShardedStep:
    """One rank's state. The wrapper and the optimizer hold it, and its hooks go when both do."""

    def __init__(
        self,
        model: nn.Module,
        buckets: Sequence[ShardedBucket],
        optimized: set[Tensor],
        settings: ShardedSettings,
        communicator: Communicator,
    ) -> None:
        """A bucket is either wholly `optimized` or not at all. The others' gradients end up whole, as under DDP."""
        self.model, self.buckets, self.communicator = model, buckets, communicator
        self.group, self.deterministic = communicator.group, settings.deterministic
        self.parameters: Sequence[Tensor] = [parameter for bucket in buckets for parameter in bucket.parameters]
        self.device = self.parameters[0].device
        self.gathered = [bucket for bucket in reversed(buckets) if bucket.parameters[0] in optimized]
        """The buckets that the optimizer updates, in the order of their gathers."""
        self.immediate = Communicator(communicator.group, self.device, background=False)
        self.backward_count = 0
        self.accumulation: Accumulation | None = None
        self.reduces = False
        """As under DDP, only a backward after the wrapper's forward does, so one rank may use the model alone."""
        self.has_unreduced = False
        """Whether gradients from `no_sync` are waiting for a backward outside it."""
        self.observed: ObservedStep | None = None
        self._compressed = _COMPRESSED[settings.compression]
        self._bucket_index = [index for index, bucket in enumerate(buckets) for _ in bucket.parameters]
        self._layouts = [_layout(bucket, communicator) for bucket in buckets]
        self._on_streams = executors.runs_on_streams(self.group, self.device)
        self._backward = BackwardPass(self.parameters)
        self._reductions: deque[_Reduction] = deque()
        self._bytes_in_flight = 0
        self._gathers: list[Gather] = []
        self._scripted = scripted_parameters(model)
        self._has_guarded_entries = False
        self._start_pass()

        agree = partial(_set_if_any, self.immediate)
        self.placeholders: dict[Tensor, ShardedGradient] = {}
        for bucket in self.gathered:
            pieces = {piece.parameter: piece.within(bucket.gradient_shard) for piece in bucket.pieces}
            for parameter in bucket.parameters:
                piece = pieces.get(parameter, bucket.gradient_shard[:0])
                self.placeholders[parameter] = ShardedGradient(parameter, piece, agree)

        # Kept from now on, autograd's accumulators all run on this stream, whichever a branch of the model uses.
        self._accumulators = [torch.autograd.graph.get_gradient_edge(each) for each in self.parameters]
        self.hooks = ExitStack()
        for index, parameter in enumerate(self.parameters):
            hook = partial(_on_gradient, weakref.ref(self), index)
            self.hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        self.release = weakref.finalize(self, _release, self.placeholders, self.hooks)
        communicator.hold([bucket.weights for bucket in buckets])  # the model may be dropped in the middle of a gather
        live_steps.add(self)

    # 1. Backward

    def follow(self, output: object) -> None:
        if not in_backward() and any(self._missing[i] != len(b.parameters) for i, b in enumerate(self.buckets)):
            self._finish_reductions()  # of a backward that raised
            self._start_pass()
        reduces = self.reduces

        def on_reach() -> None:  # for a second backward through the same output
            self.reduces = self.reduces or reduces

        self._backward.follow(output, on_reach, self._end_backward)

    def on_gradient(self, index: int) -> None:
        complete = self._backward.completed_by(index, self._end_backward)
        if not self.reduces:
            return
        if self._bucket_index[index] < self._launched:
            name = next(name for name, each in self.model.named_parameters() if each is self.parameters[index])
            raise RunError(
                f"{name!r} got another gradient after its bucket was sent, as a parameter does that several "
                "reentrant checkpoints share when their number changes; checkpoint with use_reentrant=False"
            )
        for each in complete:
            self._missing[self._bucket_index[each]] -= 1
        while self._launched < len(self.buckets) and not self._missing[self._launched]:
            self._reduce_next()

    def _start_pass(self) -> None:
        self._missing = [len(bucket.parameters) for bucket in self.buckets]
        self._launched = 0
        self._used: list[bool] = []

    def _reduce_next(self) -> None:
        bucket, layout = self.buckets[self._launched], self._layouts[self._launched]
        self._launched += 1
        while len(self._reductions) > 1 and self._bytes_in_flight > MAX_BYTES_IN_FLIGHT:
            self._finish_oldest_reduction()

        gradients: list[Tensor | None] = []
        kept = set()
        for parameter in bucket.parameters:
            gradient, placeholder = parameter.grad, self.placeholders.get(parameter)
            self._used.append(gradient is not None)
            if placeholder is not None:
                if gradient is placeholder:  # no zero_grad since the last reduction
                    kept.add(parameter)
                    gradient = placeholder.unreduced
                placeholder.unreduced = None
                parameter.grad = placeholder
            gradients.append(gradient)

        addend = torch.empty_like(bucket.gradient_shard) if kept else None
        for piece in bucket.pieces if kept else ():
            if piece.parameter not in kept:
                piece.within(bucket.gradient_shard).zero_()
        out = real_vector(bucket.gradient_shard if addend is None else addend)
        stamps = self._stamps(bucket, self.observed.reductions) if self.observed else {}
        # Gloo's thread does the packing itself, in the bucket's turn, which takes the copy out of backward.
        pack = partial(_packed, bucket, gradients, self._compressed)
        packed = pack() if self._on_streams or self.accumulation else None
        if self.accumulation and packed is not None:
            future = self.accumulation.reduce_scatter(layout, packed, out=out, **stamps)
        else:
            flat, count = pack if packed is None else packed, self.communicator.size
            future = self.communicator.reduce_scatter(flat, layout.sizes, out=out, count=count, **stamps)
        held = packed if self._on_streams else None
        self._reductions.append(_Reduction(bucket=bucket, future=future, packed=held, addend=addend))
        self._bytes_in_flight += bucket.size_bytes

    # 2. The end of backward

    def _end_backward(self) -> None:
        self.has_unreduced = not self.reduces
        if not self.reduces:
            return
        try:
            while self._launched < len(self.buckets):
                self._reduce_next()
            used_here = self._used
        finally:
            self._start_pass()
            self.reduces = False
        self.backward_count += 1
        if self.accumulation:
            earlier = set(self.accumulation.used_parameters())
            used_here = [used or each in earlier for used, each in zip(used_here, self.parameters, strict=True)]
        ignored = names_ignored_by_ddp(self.model)
        buffers = [buffer for name, buffer in self.model.named_buffers() if name not in ignored]
        with torch.no_grad():
            used = used_anywhere(used_here, self.communicator)
            self._finish_reductions()
            self._gather_unoptimized_gradients()
            for parameter, is_used in zip(self.parameters, used, strict=True):
                if not is_used:
                    parameter.grad = None
            # DDP does this before the next forward, where it would have to queue behind the gathers.
            broadcast(buffers, self.communicator)

    def _finish_reductions(self) -> None:
        while self._reductions:
            self._finish_oldest_reduction()

    def _finish_oldest_reduction(self) -> None:
        reduction = self._reductions.popleft()
        self._bytes_in_flight -= reduction.bucket.size_bytes
        wait(reduction.future)
        if reduction.addend is not None:
            reduction.bucket.gradient_shard.add_(reduction.addend)

    def _gather_unoptimized_gradients(self) -> None:
        """For a second optimizer, which knows nothing of shards."""
        others = [bucket for bucket in self.buckets if bucket.parameters[0] not in self.placeholders]
        for bucket, (vector, future) in [(bucket, self._gather_gradients(bucket)) for bucket in others]:
            wait(future)
            for parameter in bucket.parameters:
                parameter.grad = bucket.unpacked(vector, parameter)

    def _gather_gradients(self, bucket: ShardedBucket) -> tuple[Tensor, Future[Tensor]]:
        vector = torch.empty_like(bucket.weights)
        vector[bucket.shard_start :][: len(bucket.gradient_shard)] = bucket.gradient_shard
        return vector, self.communicator.all_gather(real_vector(vector), bucket.real_sizes)

    def own_gradient(self, piece: Piece) -> Tensor | None:
        """A whole gradient, which the user may have set, is taken to be the same on all ranks."""
        gradient = piece.parameter.grad
        if isinstance(gradient, ShardedGradient):
            return gradient.piece
        return None if gradient is None else piece.of(gradient)

    def check_reduced(self, caller: str) -> None:
        if self.has_unreduced and any(_is_unreduced(parameter.grad) for parameter in self.parameters):
            raise InputError(
                f"{caller} came after a backward whose gradients no other rank has seen; "
                "run the last microbatch through the module that prepare returned, outside no_sync"
            )
        self.has_unreduced = False

    def bucket_layouts(self) -> Sequence[BucketLayout]:
        return self._layouts

    # 4. The gathers

    def gather(self, bucket: ShardedBucket) -> Gather | None:
        """Sends this rank's updated shard to the others. Returns the gather if it must be waited for right away."""
        if not self._has_guarded_entries:  # as late as this, so that layers may be compiled after prepare
            guard_entries(self.model, self.hooks)
            self._has_guarded_entries = True
        exposed = any(is_unguardable(parameter) or parameter in self._scripted for parameter in bucket.parameters)
        torch.autograd.graph.increment_version(bucket.parameters)
        stamps = self._stamps(bucket, self.observed.gathers) if self.observed else {}
        future = self.communicator.all_gather(real_vector(bucket.weights), bucket.real_sizes, **stamps)
        finish = partial(wait, future)
        if self.observed:
            finish = partial(_stamped, finish, clock_for(self.device).now, self.observed.waits)
        self._gathers.append(Gather(finish, bucket.parameters))
        return self._gathers[-1] if exposed else None

    def wait_for_weights(self) -> None:
        for gather in self._gathers:
            gather.wait()
        self._gathers.clear()

    def _stamps(self, bucket: ShardedBucket, observed: list[ObservedBucket]) -> dict[str, Any]:
        now = clock_for(self.device).now
        seen = ObservedBucket(params=bucket.names, size_bytes=bucket.size_bytes, ready=now())
        observed.append(seen)
        return {"on_start": lambda: setattr(seen, "start", now()), "on_end": lambda: setattr(seen, "end", now())}

    def whole_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        """All ranks call this together."""
        if not isinstance(parameter.grad, ShardedGradient):
            return parameter.grad
        sizes = next(bucket for bucket in self.buckets if parameter in bucket.offsets).sizes_of(parameter)
        vector = parameter.grad.piece.new_empty(parameter.numel())
        vector.split(sizes)[self.communicator.rank].copy_(parameter.grad.piece)
        wait(self.communicator.all_gather(vector.view(torch.uint8), [size * vector.itemsize for size in sizes]))
        return shaped_like(vector, parameter)


def _layout(bucket: ShardedBucket, communicator: Communicator) -> BucketLayout:
    width = 2 if bucket.weights.is_complex() else 1
    segments = [Segment(each, 0, width * each.numel(), width * offset) for each, offset in bucket.offsets.items()]
    return BucketLayout(communicator=communicator, segments=segments, sizes=bucket.real_sizes)


def _packed(bucket: ShardedBucket, gradients: list[Tensor | None], compressed: torch.dtype | None) -> Tensor:
    """The bucket's gradients as one real vector. It lets go of them."""
    narrows = bucket.weights.is_floating_point() and bucket.weights.itemsize > 2
    with torch.no_grad():
        packed = bucket.packed(gradients, compressed if narrows else None)
    gradients.clear()
    return real_vector(packed)


def _on_gradient(step: "weakref.ref[ShardedStep]", index: int, parameter: Tensor) -> None:
    if alive := step():
        alive.on_gradient(index)


def _is_unreduced(gradient: Tensor | None) -> bool:
    return (gradient.unreduced if isinstance(gradient, ShardedGradient) else gradient) is not None


def _set_if_any(communicator: Communicator, flag: Tensor) -> None:
    wait(communicator.all_reduce(flag.view(1)))
    flag.clamp_(max=1)


def _stamped(finish: Callable[[], None], now: Callable[[], Stamp], waits: list[tuple[Stamp, Stamp]]) -> None:
    before = now()
    finish()
    waits.append((before, now()))


def _release(placeholders: dict[Tensor, ShardedGradient], hooks: ExitStack) -> None:
    """It must not wait: the garbage collector may call it on the very thread that runs the gathers."""
    hooks.close()
    for parameter, placeholder in placeholders.items():
        if parameter.grad is placeholder:
            parameter.grad = None


@atexit.register
def _finish_gathers() -> None:
    """A rank that is done must not leave the others without its shard."""
    for step in list(live_steps):
        with suppress(RunError):
            step.wait_for_weights()

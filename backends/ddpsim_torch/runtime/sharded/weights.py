"""Decides which of a model's weights are guarded while they arrive (`guards.py`), and who else waits for them.

`optimizer.step()` itself waits for a weight that could be read past its guard: one that C++ holds, as a scripted
module's, one of a subclass of `nn.Parameter`, and one with an alias that did not come from `state_dict()`.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ddpsim.errors import RunError, warn
from ddpsim_torch.base import sharding_internals as internals
from ddpsim_torch.base.module_hooks import EagerOnlyHook, OwnHook, is_scripted
from ddpsim_torch.base.torch_internals import is_compiled, own_parameters
from ddpsim_torch.comm.peers import before_leaving
from ddpsim_torch.runtime.sharded.compiled import CompiledForward
from ddpsim_torch.runtime.sharded.guards import ArrivingTensor, Gather, can_guard, stand_in_for
from ddpsim_torch.runtime.sharded.ownership import ShardedBucket

_all_weights: "weakref.WeakSet[Weights]" = weakref.WeakSet()


class Weights:
    """The guards of one model. Without `overlaps`, there are none, and `optimizer.step()` waits for every gather."""

    def __init__(self, model: nn.Module, buckets: Sequence[ShardedBucket], *, overlaps: bool) -> None:
        self.overlaps = overlaps and can_guard()
        self._model = model
        self._gathers: dict[ShardedBucket, Gather] = {}
        self._bucket_of = {id(each): bucket for bucket in buckets for each in bucket.parameters}
        self._handles = {bucket: list(map(internals.storage_handle, bucket.storages)) for bucket in buckets}
        self._stand_ins: dict[ShardedBucket, list[Any]] = {}
        self._aliases: dict[ShardedBucket, list[weakref.ref[Tensor]]] = {bucket: [] for bucket in buckets}
        self._hooks, self._entry_hooks = ExitStack(), ExitStack()
        self._knows_entries = False
        self._steps_with_a_late_compile = 0
        self.compiled = CompiledForward(model, self, self._hooks)
        if not is_scripted(model):
            self._hooks.enter_context(internals.after_state_dict(model, OwnHook(model, self._note_aliases)))
        _all_weights.add(self)
        weakref.finalize(self, _finish_in_background, self._gathers).atexit = False
        internals.before_compiling(_wait_before_compiling)
        if any(bucket.weights.is_cuda for bucket in buckets):
            _wait_before_replaying()

    def expect(self, bucket: ShardedBucket, finish: Callable[[], None]) -> Gather | None:
        """Guards the bucket until `finish` has been called. Returns the gather if it must be waited for right away."""
        if bucket in self._gathers and self._gathers[bucket].has_spent_stand_ins:
            self._stand_ins.pop(bucket, None)
        gather = self._gathers[bucket] = Gather(finish, bucket.weights.device)
        aliases = self._live_aliases(bucket)
        if not self.overlaps or self._is_exposed(bucket, aliases):
            return gather
        if not self._knows_entries:  # as late as this, so that layers may be compiled after the start
            self._entry_hooks.close()
            self._wait_on_entry(self._model)
            self._knows_entries = True
        stand_ins = self._stand_ins.get(bucket)
        is_learning = [each.requires_grad for each in bucket.parameters]
        if not stand_ins or is_learning != [each.requires_grad for each in stand_ins]:
            stand_ins = self._stand_ins[bucket] = list(map(stand_in_for, bucket.parameters))
        try:
            gather.guard([*bucket.parameters, *aliases], [*stand_ins, *map(stand_in_for, aliases)])
        except RuntimeError:  # the step runs inside autocast, whose cache refers to the weights
            return gather
        return None

    def wait(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Until these have arrived, or all."""
        buckets = self._gathers if parameters is None else set(map(self._bucket_holding, parameters))
        for bucket, gather in list(self._gathers.items()):
            if bucket in buckets:
                gather.wait()

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """The parameters are plain meanwhile, without having arrived. The caller must keep every reader away."""
        with ExitStack() as stack:
            for gather in list(self._gathers.values()):
                stack.enter_context(gather.unguarded())
            yield

    def _bucket_holding(self, tensor: Any) -> ShardedBucket | None:
        """Also of a guarded tensor from `state_dict()`."""
        if (bucket := self._bucket_of.get(id(tensor))) is None and type(tensor) is ArrivingTensor:
            return next((bucket for bucket, each in self._gathers.items() if each is tensor.ddpsim_gather), None)
        return bucket

    def release(self) -> None:
        self.compiled.leave()
        self._hooks.close()
        self._entry_hooks.close()
        self._stand_ins.clear()
        _all_weights.discard(self)

    def before_compiling(self) -> None:
        """Dynamo cannot trace a guarded weight, and would compile again in every step in which it meets one."""
        self.compiled.before_compiling()
        if any(gather.is_guarding for gather in self._gathers.values()):
            self.wait()
            self._knows_entries = False
            self._steps_with_a_late_compile += 1
            if self._steps_with_a_late_compile == 3:  # then it is no module that has been compiled, but a function
                self.overlaps = False
                warn("a compiled function reads the weights, so optimizer.step() now waits for their all-gathers")

    def _is_exposed(self, bucket: ShardedBucket, aliases: Sequence[Tensor]) -> bool:
        """A parameter is held by its Python object and its accumulator, and a storage by it and by its own."""
        return (
            set(map(type, bucket.parameters)) != {nn.Parameter}
            or max(map(internals.tensor_use_count, bucket.parameters)) > 2
            or sum(map(internals.storage_use_count, self._handles[bucket])) > 2 * len(bucket.parameters) + len(aliases)
        )

    def _note_aliases(self, state: dict[str, Any], *details: object) -> None:
        """A script may keep its last checkpoint's dictionary for good, which must not end the overlap."""
        buckets = {handle: bucket for bucket, handles in self._handles.items() for handle in handles}
        for value in state.values():
            if type(value) is Tensor and value.layout == torch.strided:
                bucket = buckets.get(internals.storage_handle(value.untyped_storage()))
                if bucket is not None:
                    self._aliases[bucket].append(weakref.ref(value))

    def _live_aliases(self, bucket: ShardedBucket) -> list[Tensor]:
        """Those that can be guarded, because Python alone holds them."""
        if not self._aliases[bucket]:
            return []
        alive = {id(alias): alias for noted in self._aliases[bucket] if (alias := noted()) is not None}.values()
        self._aliases[bucket] = list(map(weakref.ref, alive))
        return [
            alias
            for alias in alive
            if type(alias) is Tensor
            and internals.tensor_use_count(alias) == 1
            and internals.storage_handle(alias.untyped_storage()) in self._handles[bucket]
        ]

    def _wait_on_entry(self, module: nn.Module) -> None:
        """For compiled modules, and for those of the user's own that may hand a weight's raw pointer to a kernel."""
        # The attribute is how the model of a replayed workload, which holds all its weights itself, opts out.
        if is_scripted(module) or getattr(module, "ddpsim_reads_weights_in_python", False):
            return
        if is_compiled(module):
            is_whole = self._bucket_of.keys() <= set(map(id, module.parameters()))
            wait = self.compiled.enter if is_whole else self._waiter(module.parameters())
            if undo := internals.around_compiled_call(module, wait, self.compiled.leave):
                self._entry_hooks.callback(undo)
            elif is_whole:
                self.compiled.watch(module, self._entry_hooks)
            else:
                self._entry_hooks.enter_context(module.register_forward_pre_hook(EagerOnlyHook(module, wait)))
            return
        # torch's own modules need no hook, and one would turn off the fast path of its transformer layers.
        if own_parameters(module) and not type(module).__module__.startswith("torch."):
            hook = EagerOnlyHook(module, self._waiter(own_parameters(module).values()))
            self._entry_hooks.enter_context(module.register_forward_pre_hook(hook))
        for child in module.children():
            self._wait_on_entry(child)

    def _waiter(self, parameters: Iterable[Tensor | None]) -> Callable[..., None]:
        held, gathers = {self._bucket_of.get(id(each)) for each in parameters}, self._gathers
        buckets = [bucket for bucket in self._handles if bucket in held]

        def wait(*inputs: object) -> None:
            for bucket in buckets:
                if bucket in gathers:
                    gathers[bucket].wait()

        return wait


def finish_all_gathers() -> None:
    """A forked child has no thread that would, and a rank that is done must not leave the others without its shard."""
    for weights in list(_all_weights):
        with suppress(RunError):
            weights.wait()


def _finish_in_background(gathers: dict[ShardedBucket, Gather]) -> None:
    """A guarded weight is never freed. The garbage collector may call this on the very thread that runs the gathers."""

    def finish() -> None:
        for gather in gathers.values():
            with suppress(RunError), torch.cuda.device(gather.gpu_index):  # or the thread would open GPU 0
                gather.wait()

    if any(gather.is_guarding for gather in gathers.values()):
        threading.Thread(target=finish, daemon=True).start()


before_leaving.append(finish_all_gathers)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=finish_all_gathers)


def _wait_before_compiling(*_: object) -> None:
    for weights in list(_all_weights):
        weights.before_compiling()


@cache
def _wait_before_replaying() -> None:
    """A CUDA graph holds the weights' addresses, and asks nobody."""
    stock = torch.cuda.CUDAGraph.replay

    @wraps(stock)
    def replay(graph: torch.cuda.CUDAGraph) -> None:
        for weights in list(_all_weights):
            weights.wait()
        stock(graph)

    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign,assignment]

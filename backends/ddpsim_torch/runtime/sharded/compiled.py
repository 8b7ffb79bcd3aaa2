"""Lets the all-gathers run on beside the forward of a model that is compiled whole.

Its graph is cut at the buckets (`graph_cuts.py`), and each piece waits for the weights that it takes. But Dynamo checks
each weight's class before it runs a graph, and would compile again for a guarded one. So the guards come off for just
that moment, from the model's entry to the graph's first piece, and then go back on.

Nothing else may read a weight in between. They come off only if the last forward went straight into one graph that
covered all of it, and if no thread is alive that runs the script's own code. Should this forward not go straight, its
first operator or compilation waits for everything. Signals wait too.
"""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from torch import nn

from ddpsim.errors import warn
from ddpsim_torch.base.dynamo_internals import (
    INDUCTOR_PACKAGE,
    inductor_threads,
    is_innermost_mode,
    runs_last_before_forward,
)
from ddpsim_torch.base.module_hooks import EagerOnlyHook, OwnHook, is_scripted
from ddpsim_torch.base.signals import signals_deferred
from ddpsim_torch.base.torch_internals import WatchingMode
from ddpsim_torch.runtime.graph_cuts import GraphWatcher, watching

_READ_NO_WEIGHTS = (
    *("ddpsim_torch.", "multiprocessing.queues.", "tqdm.", "tensorboard.", "wandb."),
    *("torch.utils.data.", "torch.distributed.elastic.", "torch.profiler.", f"{INDUCTOR_PACKAGE}."),
)
"""Packages whose threads load data, compile or log. Not all of torch: `@torch.no_grad()` wraps a script's function."""


class _Weights(Protocol):
    def wait(self, parameters: Iterable[Any] | None = None) -> None: ...

    def unguarded(self) -> AbstractContextManager[None]: ...


class _BeforeOperators(WatchingMode):
    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._callback = callback

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._callback()
        return func(*args, **kwargs or {})


class CompiledForward(GraphWatcher):
    """One model's. `hooks` takes those that it puts on the model."""

    def __init__(self, model: nn.Module, weights: _Weights, hooks: ExitStack) -> None:
        # Weakly, as hooks on the model hold this, and the guards must be finished when the step is dropped.
        self._model, self._weights, self._hooks = model, weakref.ref(weights), hooks
        self._is_in_compiled_wrapper = self._has_hooked_model = False
        self._moment, self._graph = ExitStack(), ExitStack()
        self._mode: _BeforeOperators | None = None
        self._pieces = 0
        self._has_strayed = self._went_straight = self._has_warned = False

    def begin_wrapper(self, *, is_compiled: bool) -> None:
        """If the wrapper is compiled, so is all of the model, although no module says so."""
        self._is_in_compiled_wrapper = is_compiled
        if is_compiled and is_scripted(self._model):
            self._wait()
        elif is_compiled and not self._has_hooked_model:
            self.watch(self._model, self._hooks, in_compiled_wrapper=True)
            self._has_hooked_model = True

    def end_wrapper(self) -> None:
        self._is_in_compiled_wrapper = False

    def watch(self, module: nn.Module, hooks: ExitStack, *, in_compiled_wrapper: bool = False) -> None:
        """Puts `enter` and `leave` around each call of a compiled module that holds all the weights."""

        def before(_inputs: object) -> None:
            if self._is_in_compiled_wrapper == in_compiled_wrapper:
                self.enter(is_last=runs_last_before_forward(module, first))

        kind = OwnHook if in_compiled_wrapper else EagerOnlyHook
        first, last = kind(module, before), kind(module, lambda *_: self.leave())
        hooks.enter_context(module.register_forward_pre_hook(first))
        hooks.enter_context(module.register_forward_hook(last, prepend=True, always_call=True))

    def enter(self, *, is_last: bool = True) -> None:
        """Before the compiled code. Whatever else runs first, or on another thread, could read unguarded weights."""
        self.leave()  # Ctrl-C skips the hook that does
        overlaps, self._went_straight = self._went_straight, False
        weights = self._weights()
        if weights is None or not is_last or self._mode is not None:
            self._wait()
            return
        self._has_strayed, self._pieces = False, 0
        self._graph.enter_context(watching(self))
        if overlaps and self._is_alone():
            self._moment.enter_context(signals_deferred())
            self._moment.enter_context(weights.unguarded())
        else:
            self._wait()
        self._mode = _BeforeOperators(self._stray)
        self._mode.__enter__()  # type: ignore[no-untyped-call]

    def leave(self) -> None:
        if self._mode is None:
            return
        self._graph.close()
        if is_innermost_mode(self._mode):
            mode, self._mode = self._mode, None
            mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._stray()

    def before_compiling(self) -> None:
        if self._mode is not None and not self._pieces:
            self._stray()

    def before_piece(self, inputs: Sequence[Any]) -> None:
        if not self._pieces:
            # The graph runs without the mode. Dynamo must find it back, as it restores the dispatcher's keys.
            if self._mode is not None and is_innermost_mode(self._mode):
                self._mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
                self._graph.callback(self._mode.__enter__)
            self._moment.close()
        self._pieces += 1
        self._wait(inputs)

    def after_graph(self, is_self_contained: bool) -> None:
        """Whatever follows may be compiled too, and must not meet a guarded weight."""
        self._went_straight = is_self_contained and self._pieces > 1 and not self._has_strayed
        self._graph.close()
        self._stray()

    def _is_alone(self) -> bool:
        if (thread := _possible_reader()) and not self._has_warned:
            self._has_warned = True
            warn(
                f"the thread {thread!r} could read the weights, so while it lives the compiled model waits for all of "
                "them before its forward, which is slower than planned; compile each layer on its own instead"
            )
        return thread is None

    def _stray(self) -> None:
        if not self._has_strayed:
            self._has_strayed = True
            with self._moment:
                self._wait()

    def _wait(self, inputs: Sequence[Any] | None = None) -> None:
        if weights := self._weights():
            weights.wait(inputs)


def _possible_reader() -> str | None:
    """The name of another thread that may come to read a weight. A thread is known by the first function it ran."""
    frames, compilers = sys._current_frames(), inductor_threads()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread not in compilers and thread.ident in frames:
            modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(frames[thread.ident])]
            first = next((name for name in reversed(modules) if name != "threading"), None)
            if not f"{first}.".startswith(_READ_NO_WEIGHTS):
                return thread.name
    return None

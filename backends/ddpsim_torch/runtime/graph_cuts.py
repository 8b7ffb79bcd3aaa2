"""Cuts the graphs of `torch.compile` where a plan's buckets end.

A compiled graph is one node to autograd: it needs all its weights when it starts, and hands over all its gradients when
its backward ends. Nothing overlaps with it. Cut into one piece for each bucket, it runs as the plan says:

    forward    wait 2, piece 2, wait 1, piece 1, wait 0, piece 0           (only the sharded step waits)
    backward   piece 0, reduce 0, piece 1, reduce 1, piece 2, reduce 2

Graphs are recognized by the parameters that they take, so it does not matter whether the model is compiled before or
after it is wrapped, or inside a compiled step. A model that is being measured has no plan yet, and is cut into even
pieces. Stock DDP cuts too, but only by its largest cap, and not where its buckets end.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpsim.data.buckets import bucket_names
from ddpsim.data.plan import Plan
from ddpsim.data.settings import BASELINE, BucketSettings
from ddpsim.errors import warn
from ddpsim.units import MIB
from ddpsim_torch.base import dynamo_internals as dynamo
from ddpsim_torch.base.dynamo_internals import CapturedGraph, Compiled
from ddpsim_torch.base.parameters import ddp_parameters
from ddpsim_torch.base.torch_internals import load_dynamo

EVEN_PIECES = 24
"""Each cut costs a call and the fusion across it. With this many, a bucket is ready at most 4% of the bytes late."""
_EVEN_PIECES_OF_PARTS = 8


class GraphWatcher:
    """Is told what compiled code does on this thread, inside `watching`."""

    def before_compiling(self) -> None:
        """A backend is about to get the real weights."""

    def before_piece(self, inputs: Sequence[Any]) -> None:
        """A piece is about to read these. An uncut graph is one piece."""

    def after_graph(self, is_self_contained: bool) -> None:
        """Its last piece has returned, or one has raised."""


class GraphCuts:
    """Where one model's graphs are cut, for as long as someone holds this and has not released it."""

    def __init__(
        self, parameters: Sequence[Tensor], buckets: Sequence[Sequence[Tensor]] | None, deterministic: bool
    ) -> None:
        self.deterministic, self._buckets = deterministic, buckets
        self._sizes_bytes = {parameter: parameter.nbytes for parameter in parameters}
        self._places = {id(each): place for place, each in enumerate(each for one in buckets or () for each in one)}
        self._ddp: Callable[[], DistributedDataParallel | None] = lambda: None
        self.compiled: Literal["whole", "parts"] | None = None
        """Whether any graph so far has held more than half of the model, or only less."""

    def release(self) -> None:
        """Graphs that were compiled meanwhile will be compiled again, as stock PyTorch does it."""
        if (own := weakref.ref(self)) in _in_force:
            _in_force.remove(own)
            if self.compiled:
                dynamo.forget_graphs()

    def last_as_long_as(self, wrapper: nn.Module) -> "GraphCuts":
        _of_wrappers[wrapper] = self
        return self

    def order_gradients_for(self, ddp: DistributedDataParallel) -> None:
        """Has it build the planned buckets."""
        self._ddp = weakref.ref(ddp)

    def holds_any(self, parameters: Iterator[Tensor]) -> bool:
        return any(parameter in self._sizes_bytes for parameter in parameters)

    def places_in(self, graph: CapturedGraph) -> set[int]:
        """Where the pieces begin. Backward has a gradient ready when it has come back to the parameter's first use."""
        uses = {parameter: place for parameter, place in graph.first_uses.items() if parameter in self._sizes_bytes}
        total_bytes = sum(self._sizes_bytes.values())
        is_whole = 2 * sum(self._sizes_bytes[parameter] for parameter in uses) > total_bytes
        self.compiled = "whole" if is_whole else self.compiled or "parts"
        if self.deterministic or not dynamo.cuts_are_allowed():
            return set()
        if is_whole and self._buckets is not None:
            used = ([uses[parameter] for parameter in bucket if parameter in uses] for bucket in self._buckets)
            return {min(places) for places in used if places}
        # A smaller graph may serve every layer, so it is cut as when it was measured, whatever the plan.
        piece_bytes = total_bytes / (EVEN_PIECES if is_whole else _EVEN_PIECES_OF_PARTS)
        places, held_bytes = {min(uses.values())}, 0
        for parameter in sorted(uses, key=uses.__getitem__, reverse=True):
            held_bytes += self._sizes_bytes[parameter]
            if held_bytes >= piece_bytes:
                places.add(uses[parameter])
                held_bytes = 0
        return places

    def in_planned_order(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """DDP fills its buckets in the order of its first backward, and a piece hands its gradients over in any order.

        So until then each weight enters through an alias. Autograd runs the latest node first, which gives the plan's
        order, and an alias changes no bit.
        """
        ddp = self._ddp()
        if ddp is None or dynamo.has_settled_buckets(ddp) or not torch.is_grad_enabled():
            return inputs
        weights = [each for each in inputs if id(each) in self._places and type(each) is nn.Parameter]
        weights.sort(key=lambda weight: self._places[id(weight)], reverse=True)
        aliases = {id(weight): torch.ops.aten.alias(weight) for weight in weights}
        return [aliases.get(id(each), each) for each in inputs]


_in_force: list[weakref.ref[GraphCuts]] = []
_of_wrappers: weakref.WeakKeyDictionary[nn.Module, GraphCuts] = weakref.WeakKeyDictionary()
_watchers: ContextVar[tuple[GraphWatcher, ...]] = ContextVar("watchers", default=())


def cut_graphs(
    model: nn.Module, buckets: Sequence[Sequence[Tensor]] | None = None, *, deterministic: bool = False
) -> GraphCuts:
    """Has the model's graphs cut at these buckets, given in launch order, or else into even pieces.

    The model need not be compiled yet, or ever. Graphs from before are compiled again. A cut changes what a compiler
    fuses, and with that the rounding, so `deterministic` leaves graphs whole: the bits must not depend on a plan.
    """
    load_dynamo()
    trained = [each for each in model.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)]
    cuts = GraphCuts(trained, buckets, deterministic)
    if missing := _interception_fault():
        # Stock DDP's cuts would make the bits depend on the buckets, and it fails under caps below 1 MiB.
        if deterministic or (buckets and max(sum(each.nbytes for each in bucket) for bucket in buckets) < MIB):
            dynamo.forbid_cuts()
            dynamo.forget_graphs()
        _warn_on_compile(missing)
        return cuts
    _in_force[:] = [*(each for each in _in_force if each() is not None), weakref.ref(cuts)]
    dynamo.forget_graphs()
    return cuts


def cut_graphs_for(ddp: DistributedDataParallel, plan: Plan | None, settings: BucketSettings) -> GraphCuts | None:
    """`cut_graphs` at the buckets that these settings give, for as long as the wrapper lives.

    With no plan and no promise about bits, stock DDP's own cuts stay.
    """
    if plan is None and not settings.deterministic:
        return None
    buckets = None
    if plan is not None and plan.workload.detail == "names":
        parameters = dict(ddp_parameters(ddp.module))
        buckets = [[parameters[name] for name in names] for names in bucket_names(plan.workload.gradients, settings)]
    cuts = cut_graphs(ddp.module, buckets, deterministic=settings.deterministic)
    if settings.strategy == BASELINE:
        cuts.order_gradients_for(ddp)
    return cuts.last_as_long_as(ddp)


def cuts_of(model: nn.Module) -> GraphCuts | None:
    """Those that a graph of this model would get now."""
    return next((cuts for cuts in _latest_first() if cuts.holds_any(model.parameters())), None)


@contextmanager
def watching(watcher: GraphWatcher) -> Iterator[None]:
    """The watcher sees the graphs that were compiled while any cuts were in force."""
    _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.set(tuple(each for each in _watchers.get() if each is not watcher))


def _latest_first() -> list[GraphCuts]:
    return [cuts for each in reversed(_in_force) if (cuts := each()) is not None]


@cache
def _interception_fault() -> str | None:
    return dynamo.intercept_graphs(lambda: bool(_latest_first()), _compile, lambda ddp: cuts_of(ddp) is not None)


def _warn_on_compile(missing: str) -> None:
    message = (
        f"ddpsim cannot cut compiled graphs on torch {torch.__version__} ({missing}). Training gives the same result, "
        "but less communication overlaps than planned; compile each layer on its own to get it back."
    )
    with suppress(Exception):
        dynamo.on_compile(partial(warn, message))


def _compile(graph: CapturedGraph) -> Compiled:
    for watcher in _watchers.get():
        watcher.before_compiling()
    if not graph.first_uses:
        return graph.compile((), lambda compiled: compiled)
    # Dynamo shares a graph among the models of one class, so also another model's graph reports to the watchers.
    cuts = next((each for each in _latest_first() if each.holds_any(iter(graph.first_uses))), None)
    places = cuts.places_in(graph) if cuts is not None and graph.has_backward else set()
    try:
        compiled = graph.compile(places, _as_piece)
    except Exception as error:
        if len(places) < 2 or dynamo.asks_to_trace_again(error):
            raise
        compiled = graph.compile((), _as_piece)
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        warn(
            f"a compiled graph could not be cut ({reason}), so it runs whole. Training gives the same result, but no "
            "communication overlaps with that graph; compile each layer on its own to get the overlap back."
        )
    return _as_graph(compiled, graph.is_self_contained)


def _as_piece(compiled: Compiled) -> Compiled:
    def piece(*inputs: Any) -> Any:
        for watcher in () if dynamo.is_compiling_a_graph() else _watchers.get():  # which tries each piece out
            watcher.before_piece(inputs)
        return compiled(*inputs)

    return piece


def _as_graph(compiled: Compiled, is_self_contained: bool) -> Compiled:
    def graph(*given: Any) -> Any:
        inputs: Sequence[Any] = given
        for cuts in _latest_first():
            inputs = cuts.in_planned_order(inputs)
        try:
            return compiled(*inputs)
        finally:
            for watcher in _watchers.get():
                watcher.after_graph(is_self_contained)

    return graph

"""Measuring a model under `torch.compile`, whose modules take no hooks and whose kernels are not seen."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from ddpsim.data.workload import Workload
from ddpsim_torch.base.dynamo_internals import cuts_are_allowed
from ddpsim_torch.base.torch_internals import dynamo_is_loaded, in_backward
from ddpsim_torch.measure.stopwatch import Stopwatch
from ddpsim_torch.measure.survey import Survey
from ddpsim_torch.runtime.graph_cuts import GraphCuts, GraphWatcher, cut_graphs, cuts_of, watching

_LEFT_WHOLE = (
    "The model is compiled whole and torch._dynamo.config.optimize_ddp forbids cutting its graph, so all gradients "
    "arrive at the end of backward and no communication overlaps. Leave that setting at its default."
)


class CompiledGraphs(GraphWatcher):
    """Cuts graphs into even pieces, and stamps where each begins.

    That shows when gradients can be ready and when weights are needed, wherever a plan will cut.
    """

    def __init__(self, model: nn.Module, stopwatch: Stopwatch, survey: Survey) -> None:
        self._model, self._stopwatch, self._survey = model, stopwatch, survey
        self._cuts: GraphCuts | None = None
        self._positions: dict[int, int] = {}
        """In the survey, of each piece by its first weight, since layers share a graph."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            if dynamo_is_loaded():
                self._cuts = cuts_of(self._model)
                if self._cuts is None or not self._cuts.deterministic:  # whose training must keep its bits
                    self._cuts = cut_graphs(self._model)
                    stack.callback(self._cuts.release)
                stack.enter_context(watching(self))
            yield

    def before_piece(self, inputs: Sequence[Any]) -> None:
        weights = [each for each in inputs if isinstance(each, nn.Parameter)]
        if not weights or in_backward():
            return
        if (position := self._survey.see_compiled_code(weights)) is not None:
            self._positions.setdefault(id(weights[0]), position)
        elif id(weights[0]) in self._positions:
            self._stopwatch.mark(self._positions[id(weights[0])])

    def described(self, workload: Workload) -> Workload:
        if self._cuts is None or self._cuts.compiled is None:
            return workload
        if cuts_are_allowed():
            return replace(workload, compiled=self._cuts.compiled)
        return replace(workload, notes=(*workload.notes, _LEFT_WHOLE)) if self._cuts.compiled == "whole" else workload

"""Follows autograd through a backward pass, to tell when a gradient is complete and when the pass ends.

Usually a gradient is complete when autograd has accumulated it once. There are two exceptions. An unused parameter
gets none, and must not hold up the buckets behind it. And under reentrant checkpointing each checkpoint runs a small
backward pass of its own, so a shared parameter is accumulated several times, and the real pass ends after those.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ddpsim_torch.base.module_hooks import tensors_in
from ddpsim_torch.base.sharding_internals import will_run
from ddpsim_torch.base.torch_internals import after_backward, in_backward, tree_leaves


class BackwardPass:
    """One object serves all of a model's passes. Parameters are known by their index."""

    def __init__(self, accumulators: Sequence[Node]) -> None:
        self._accumulators = accumulators
        self._accumulations = [0] * len(accumulators)
        self._expected = [1] * len(accumulators)
        self._unused_before: list[int] = []
        self._running = self._seen_from_output = self._reentrant = self._has_ended_once = False
        self._has_accumulated = False

    def follow(self, output: object, on_end: Callable[[], None]) -> None:
        """Call with what forward returned. Its gradient is the one point that is sure to lie in the outermost pass."""
        if not in_backward():
            self._reset()  # a pass that raised never ended

        def on_gradient(gradient: Tensor | None) -> None:
            if not self._running:
                self._seen_from_output = True
                self._begin(on_end)

        tensors = [tensor for tensor in tensors_in(tree_leaves(output)) if tensor.grad_fn is not None]
        for tensor in tensors:
            tensor.register_hook(on_gradient)
        if not self._has_ended_once:
            self._reentrant = self._reentrant or _has_reentrant_checkpoint(tensors)

    def completed_by(self, index: int, on_end: Callable[[], None]) -> list[int]:
        """Call when autograd has accumulated a gradient. Returns the parameters that it will not touch again."""
        if not self._running:
            self._begin(on_end)
        complete = [] if self._has_accumulated else self._sure_to_be_unused()
        self._has_accumulated = True
        self._accumulations[index] += 1
        counting = self._reentrant and not self._has_ended_once
        if not counting and self._accumulations[index] == self._expected[index]:
            complete += [index]
        return complete

    def _begin(self, on_end: Callable[[], None]) -> None:
        self._running = True
        after_backward(lambda: self._end(on_end))

    def _end(self, on_end: Callable[[], None]) -> None:
        accumulations = self._accumulations
        self._reset()
        if not any(accumulations):  # torch.autograd.grad, as for a gradient penalty
            return
        self._has_ended_once = True
        self._unused_before = [index for index, count in enumerate(accumulations) if not count]
        self._expected = list(map(max, self._expected, accumulations))
        on_end()

    def _reset(self) -> None:
        self._running = self._seen_from_output = self._has_accumulated = False
        self._accumulations = [0] * len(self._accumulators)

    def _sure_to_be_unused(self) -> list[int]:
        """Autograd is asked only about those that the last pass left out, and cannot see into checkpoints."""
        if self._reentrant or not self._seen_from_output:
            return []
        return [index for index in self._unused_before if not will_run(self._accumulators[index])]


def _has_reentrant_checkpoint(tensors: Sequence[Tensor]) -> bool:
    """By name, which torch's, DeepSpeed's and Megatron's have in common."""
    unvisited: list[torch.autograd.graph.Node | None] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            unvisited += [following for following, _ in node.next_functions]
    return False

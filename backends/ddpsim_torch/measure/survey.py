"""What one microbatch does, operator by operator: which weight it reads when, and how many bytes are alive.

Looking at every operator slows a step several times, so the survey is taken in a step that is not timed. It counts
positions, not seconds. The timed steps then stamp a few landmarks, and the positions between them are interpolated.
"""

import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import nn

from ddpsim_torch.base.compilation import has_compiled_parts
from ddpsim_torch.base.dynamo_internals import is_inside_compiled_call
from ddpsim_torch.base.module_hooks import EagerOnlyHook, eager, is_scripted, tensors_in
from ddpsim_torch.base.torch_internals import WatchingMode, in_backward
from ddpsim_torch.measure.stopwatch import on_gradient

MIN_LANDMARKS, MAX_LANDMARKS = 8, 64
FORWARD_PER_LANDMARK_S = 1e-3
"""A landmark costs about 10 µs, so a short forward gets fewer."""


class Allocation:
    """The life of one storage, in positions."""

    __slots__ = ("born", "counts", "freed", "is_cast", "is_input", "reference", "size_bytes")

    def __init__(self, size_bytes: int, born: int, *, is_input: bool = False, counts: bool = True) -> None:
        self.size_bytes, self.born = size_bytes, born
        self.freed: int | None = None
        self.is_input = is_input
        """No operator was seen to make it."""
        self.counts = counts
        """False for weights, buffers, gradients and optimizer state."""
        self.is_cast = False
        self.reference: object = None


class Survey(WatchingMode):
    """Sees operators while it is entered, modules and gradients while it is attached, and frees until `finish`."""

    def __init__(
        self, model: nn.Module, parameters: list[nn.Parameter], on_position: Callable[[int], None] | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._parameters, self._on_position = model, parameters, on_position
        self._device_type = parameters[0].device.type
        self._live: dict[int, Allocation] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._calls: Counter[nn.Module] = Counter()
        self._last_called: nn.Module | None = None
        self._called_before_a_read: dict[nn.Module, None] = {}
        self._see = eager(self._see_operator)
        self._attached_s = self._forward_s = 0.0
        self.is_paused = False
        """Operators meanwhile are not the model's."""
        self.position = 0
        self.turn: int | None = None
        """Where backward starts."""
        self.end = 0
        self.allocations: list[Allocation] = []
        self.first_reads: dict[int, int] = {}
        """By registration index, as are `arrivals`."""
        self.arrivals: dict[int, int] = {}
        self.forward_spans: dict[nn.Module, tuple[int, int]] = {}
        self.backward_entries: dict[nn.Module, int] = {}
        self.input_gradients: dict[nn.Module, list[int]] = defaultdict(list)
        self.reached_from_output: set[int] | None = None
        """The parameters that DDP's search would find behind the model's last output."""
        self.batch: torch.Size | None = None
        self.batch_is_tokens = False
        self.output_bytes = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        model = self._model
        self.leave_out([*model.parameters(), *model.buffers()])
        with ExitStack() as stack:
            for index, parameter in enumerate(self._parameters):
                if (storage := self._storage_of(parameter)) is not None:
                    self._readers[id(storage)].append(index)
                stack.enter_context(on_gradient(parameter, partial(self._on_arrival, index)))
            # Hooks that come and go would make it compile again.
            if not has_compiled_parts(model) and not is_inside_compiled_call():
                for module in filterfalse(is_scripted, listed_modules(model).values()):
                    before, after = partial(self._before_module, module), partial(self._after_module, module)
                    stack.enter_context(module.register_forward_pre_hook(EagerOnlyHook(module, before)))
                    stack.enter_context(module.register_forward_hook(EagerOnlyHook(module, after)))
            self._attached_s = time.perf_counter()
            yield

    @contextmanager
    def seeing_the_model(self) -> Iterator[None]:
        """For a caller that has no hooks of its own on the model from which to call `see_input` and `see_output`."""
        model = self._model
        with ExitStack() as stack:
            if not is_scripted(model):
                before = EagerOnlyHook(model, self.see_input)
                after = EagerOnlyHook(model, lambda _, output: self.see_output(output))
                stack.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(model.register_forward_hook(after))
            yield

    def see_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = next(tensors_in((kwargs.get("input_ids"), args, kwargs)), None)
        if self.batch is None and first is not None and not first.is_nested and first.dim() > 1 and first.numel():
            self.batch = first.shape
            self.batch_is_tokens = first.dim() == 2 and first.dtype in (torch.int32, torch.int64)

    def see_output(self, output: object) -> None:
        if self.turn is not None or not torch.is_grad_enabled():
            return
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        leaves = _leaves_behind(outputs)
        self.reached_from_output = {index for index, each in enumerate(self._parameters) if id(each) in leaves}
        has_loss = any(tensor.numel() == 1 for tensor in outputs)
        self.output_bytes = 0 if has_loss else sum(tensor.numel() * tensor.element_size() for tensor in outputs)

    def see_compiled_code(self, weights: Iterable[torch.Tensor]) -> int | None:
        """It needs its weights as it starts. Returns that position, or None if no forward is being surveyed."""
        if self.turn is not None or not self._attached_s or not torch.is_grad_enabled():
            return None
        position = self._advance()
        for weight in weights:
            self.first_reads |= dict.fromkeys(self._readers.pop(id(self._storage_of(weight)), ()), position)
        return position

    def begin_backward(self) -> None:
        self.turn, self._forward_s = self._advance(), time.perf_counter() - self._attached_s

    def end_backward(self) -> None:
        self.end = self._advance()

    def finish(self) -> None:
        """Stops following the storages that are still alive."""
        self._live.clear()
        for allocation in self.allocations:
            allocation.reference = None

    def leave_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """Their memory is counted elsewhere, even if an operator was seen to make it."""
        for tensor in tensors:
            if (storage := self._storage_of(tensor)) is not None:
                (self._live.get(id(storage)) or self._allocate(storage, 0)).counts = False

    def landmarks(self) -> dict[nn.Module, int]:
        """Modules to stamp in the timed steps, with their positions: those whose call leads up to a weight's use."""
        modules = [module for module in self._called_before_a_read if self._calls[module] == 1]
        count = min(len(modules), MAX_LANDMARKS, max(MIN_LANDMARKS, int(self._forward_s / FORWARD_PER_LANDMARK_S)))
        chosen = (modules[place * len(modules) // count] for place in range(count))
        return {module: self.forward_spans[module][0] for module in chosen}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {}) if self.is_paused else self._see(func, args, kwargs or {})

    def _see_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        position, reads_a_weight = self._advance(), False
        for tensor in tensors_in((args, kwargs) if kwargs else args):
            if (storage := self._storage_of(tensor)) is None:
                continue
            if (allocation := self._live.get(id(storage))) is None:  # a slice of a data set counts as the slice
                self._allocate(storage, min(storage.nbytes(), tensor.nbytes), is_input=True)
            elif not allocation.counts:
                reads_a_weight = True
                for index in self._readers.pop(id(storage), ()) if self.turn is None else ():
                    self.first_reads[index] = position
                    if self._last_called is not None:
                        self._called_before_a_read[self._last_called] = None
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if (storage := self._storage_of(tensor)) is None:
                continue
            if (allocation := self._live.get(id(storage))) is None:
                is_cast = reads_a_weight and "to_copy" in func.__name__
                self._allocate(storage, storage.nbytes()).is_cast = is_cast
            elif not allocation.is_input:  # `out=` may have resized it
                allocation.size_bytes = storage.nbytes()
        return result

    def _advance(self) -> int:
        self.position += 1
        if self._on_position is not None:
            self._on_position(self.position)
        return self.position

    def _storage_of(self, tensor: torch.Tensor) -> torch.UntypedStorage | None:
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
        is_plain = is_plain and not tensor.is_nested
        return tensor.untyped_storage() if is_plain and tensor.device.type == self._device_type else None

    def _allocate(self, storage: torch.UntypedStorage, size_bytes: int, *, is_input: bool = False) -> Allocation:
        allocation = self._live[id(storage)] = Allocation(size_bytes, self.position, is_input=is_input)
        allocation.reference = weakref.ref(storage, partial(self._on_free, id(storage)))
        self.allocations.append(allocation)
        return allocation

    def _on_free(self, key: int, _reference: object) -> None:
        if (allocation := self._live.pop(key, None)) is not None:
            allocation.freed = self.position + 1

    def _on_arrival(self, index: int, parameter: torch.Tensor) -> None:
        self.arrivals[index] = self._advance()
        if parameter.grad is not None:
            self.leave_out([parameter.grad])

    def _before_module(self, module: nn.Module, inputs: object) -> None:
        position = self._advance()
        if in_backward() and self.turn is not None:  # a checkpoint's recomputation
            self.backward_entries.setdefault(module, position)
            return
        self._calls[module] += 1
        self._last_called = module
        self.forward_spans.setdefault(module, (position, position))
        for tensor in tensors_in(inputs):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self.input_gradients[module].append(self._advance()))

    def _after_module(self, module: nn.Module, _inputs: object, output: object) -> None:
        if self.turn is None and module in self.forward_spans:
            self.forward_spans[module] = (self.forward_spans[module][0], self._advance())
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(partial(self._on_output_gradient, module))

    def _on_output_gradient(self, module: nn.Module, _gradient: object) -> None:
        if self.turn is not None:
            self.backward_entries.setdefault(module, self._advance())


def listed_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The tree of the modules that hold weights, without the innermost layers of repeated blocks."""
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    modules = dict(model.named_modules())
    in_a_container = {"": isinstance(model, containers)}
    listed = {}
    for name, module in list(modules.items())[1:]:
        parent = name.rpartition(".")[0]
        in_a_container[name] = in_a_container[parent] or isinstance(module, containers)
        is_inner = in_a_container[parent] and not isinstance(modules[parent], containers) and not [*module.children()]
        if not is_inner and next(module.parameters(), None) is not None:
            listed[name] = module
    return listed


def _leaves_behind(outputs: list[torch.Tensor]) -> set[int]:
    """The ids of the tensors in which a backward from these outputs would end."""
    leaves = {id(tensor) for tensor in outputs}
    waiting = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return leaves

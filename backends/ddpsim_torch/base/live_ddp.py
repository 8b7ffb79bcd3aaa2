"""Running backward on a module that a DDP wrapper holds, without the wrapper noticing.

DDP's reducer hooks each parameter for as long as it lives, and so sees every backward, also one whose forward went
past the wrapper. Under `static_graph` it counts those into its first step, and never reduces again. Under
`find_unused_parameters` it marks their parameters as used. After a forward of its own it starts all-reduces.

The hooks cannot be taken off and put back, but they hang on the C++ tensor, not on the Python object. So each
parameter gets a second C++ tensor over the same memory for a while. Optimizers and closures keep working, since the
Python object stays.
"""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ddpsim.errors import InputError
from ddpsim_torch.base.module_hooks import is_scripted
from ddpsim_torch.base.sharding_internals import swap_contents
from ddpsim_torch.base.torch_internals import hooks_of, own_parameters, set_hooks

sharded_parameters: "weakref.WeakKeyDictionary[object, list[nn.Parameter]]" = weakref.WeakKeyDictionary()
"""Each sharded step enters its own here, for as long as it runs."""


@contextmanager
def hidden_from_ddp(model: nn.Module) -> Iterator[bool]:
    """Yields whether there is a wrapper to hide from. Values and gradients carry over, and the user's hooks fire."""
    refuse_sharded(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not _may_be_wrapped(parameters):
        yield False
        return
    tables = [own_parameters(module) for module in model.modules() if is_scripted(module)]
    places = [(table, *entry) for table in tables for entry in table.items()]

    def rebind() -> None:
        for table, name, parameter in places:  # TorchScript would keep the C++ tensor that it had
            table[name] = parameter

    with ExitStack() as stack:
        stack.callback(rebind)
        torch.clear_autocast_cache()  # it refers to the C++ tensors, which then cannot be swapped
        for parameter in parameters:
            stack.enter_context(_hidden(parameter))
        stack.callback(torch.clear_autocast_cache)
        rebind()
        yield True


def _may_be_wrapped(parameters: list[nn.Parameter]) -> bool:
    """A module does not know its wrapper, so the garbage collector is asked. It cannot list frozen objects."""
    if not dist.is_initialized() or any(parameter.is_meta for parameter in parameters):
        return False
    own, objects = set(parameters), gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, DistributedDataParallel)}
    built = (each for each in objects if type(each) in kinds)
    wrappers = [each for each in built if hasattr(each, "module") and not own.isdisjoint(each.parameters())]
    if any(getattr(wrapper, "mixed_precision", None) for wrapper in wrappers):
        raise InputError(
            "the model is under a DDP with mixed_precision, whose hooks on the modules cannot be passed by; measure "
            "it before wrapping it"
        )
    return bool(wrappers or gc.get_freeze_count())


def is_under_sharded_step(model: nn.Module) -> bool:
    parameters = set(map(id, model.parameters()))
    return any(not parameters.isdisjoint(map(id, held)) for held in sharded_parameters.values())


def refuse_sharded(model: nn.Module) -> None:
    """Its weights are shards or still on their way, and each backward would start collectives."""
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    has_fsdp = not kinds.isdisjoint(("FSDPModule", "FullyShardedDataParallel"))  # importing them takes long
    if has_fsdp or is_under_sharded_step(model):
        raise InputError(
            "the model is sharded already; measure the plain model, before ddpsim.prepare or FSDP. Only ddpsim.record "
            "takes one that you have sharded with fully_shard"
        )


@contextmanager
def _hidden(parameter: nn.Parameter) -> Iterator[None]:
    hooks, other = hooks_of(parameter), parameter.data.requires_grad_()
    if hasattr(parameter, "grad_dtype") and parameter.grad_dtype != parameter.dtype:  # since torch 2.10
        other.grad_dtype = parameter.grad_dtype

    def swap() -> None:
        swap_contents(parameter, other)
        parameter.data = other.data
        parameter.requires_grad_(other.requires_grad)
        parameter.grad, other.grad = other.grad, None

    def refuse_gradients() -> RemovableHandle:
        """To the tensor that is about to be put aside, where they would be lost."""
        return get_gradient_edge(parameter).node.register_prehook(_refuse)

    with refuse_gradients():
        swap()
        set_hooks(parameter, (_without_ddps(hooks[0]), _without_ddps(hooks[1])))
        try:
            yield
        finally:
            if parameter.requires_grad:
                refuse_gradients()
            set_hooks(parameter, hooks)
            swap()


def _refuse(_gradients: object) -> None:
    raise InputError(
        "backward mixes a forward that DistributedDataParallel was to see with one that was hidden from it; to record "
        "a loop that trains the wrapper, give ddpsim.record the wrapper, and keep whole steps inside the block"
    )


def _without_ddps(hooks: Any) -> Any:
    """DDP's delayed all-reduce and its reducer for compiled autograd are Python hooks."""
    if hooks is None:
        return None
    return OrderedDict(
        (key, hook) for key, hook in hooks.items() if _module_of(hook) != DistributedDataParallel.__module__
    )


def _module_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))

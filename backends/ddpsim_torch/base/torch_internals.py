"""Every private torch name that ddpsim relies on, so that a new torch release has one file to break.

Each name here has a test in `tests/base/test_torch_internals.py`, and the layer test keeps them out of other files.
"""

import contextlib
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import FileStore, GradBucket, PrefixStore, Store
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FileStore",
    "GradBucket",
    "PrefixStore",
    "Store",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
]

# Tensors and autograd

PLAIN_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, makes its operations return plain tensors."""
READ_SCALAR: Any = torch.ops.aten._local_scalar_dense.default
"""The operator behind `Tensor.item()` and `bool(tensor)`."""
flash_attention: Any = torch.ops.aten._scaled_dot_product_flash_attention
efficient_attention: Any = torch.ops.aten._scaled_dot_product_efficient_attention
"""CUDA's two fused kernels behind `scaled_dot_product_attention`. Both run on meta tensors."""


def version_of(tensor: Tensor) -> int:
    """Grows with every change in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_lazy_zero(tensor: Tensor) -> bool:
    """Whether autograd made it as zeros that have no memory."""
    return tensor._is_zerotensor()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, has `callback` run when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def temporary_kernels(namespace: str) -> AbstractContextManager[torch.library.Library]:
    """A library whose kernels replace torch's own until the block ends."""
    library: AbstractContextManager[torch.library.Library] = torch.library._scoped_library(namespace, "IMPL")
    return library


def without_step_hooks(optimizer: torch.optim.Optimizer) -> AbstractContextManager[object]:
    """Those that are registered on this optimizer do not run meanwhile."""
    names = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    empty: dict[str, Any] = {name: OrderedDict() for name in names}
    patched: AbstractContextManager[object] = patch.multiple(optimizer, create=True, **empty)
    return patched


def hooks_of(tensor: Tensor) -> tuple[Any, Any]:
    """The tables of `register_hook` and of `register_post_accumulate_grad_hook`; None where there was no such call."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_hooks(tensor: Tensor, hooks: tuple[Any, Any]) -> None:
    tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks


def before_the_backend(
    library: torch.library.Library, operator: Any, around: Callable[[Callable[[], Any], tuple[Any, ...]], Any]
) -> None:
    """Has each call of the operator go through `around(call, arguments)`, whatever the device."""
    key = torch._C.DispatchKey.BackendSelect

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return around(lambda: operator.redispatch(keys.remove(key), *args, **kwargs), args)

    library.impl(operator, torch.compiler.disable(kernel) if dynamo_is_loaded() else kernel, key.name, with_keyset=True)


def changes_or_views_an_input(operator: Any) -> bool:
    return any(each.alias_info is not None for each in (*operator._schema.arguments, *operator._schema.returns))


class WatchingMode(TorchDispatchMode):
    """A dispatch mode that neither imports `torch.compile` nor keeps it from compiling."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@contextlib.contextmanager
def after_clipping(callback: Callable[[float], None]) -> Iterator[None]:
    """Has stock `clip_grad_norm_`, however imported, and `clip_grads_with_norm_` report `max_norm` when done."""
    scale = nn.utils.clip_grad._clip_grads_with_norm_

    def reporting(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> None:
        scale(parameters, max_norm, *args, **kwargs)
        callback(float(max_norm))

    with (
        patch.object(nn.utils.clip_grad, "_clip_grads_with_norm_", reporting),
        patch.object(nn.utils, "clip_grads_with_norm_", reporting),
    ):
        yield


@contextlib.contextmanager
def optimizing_as_on_cuda() -> Iterator[None]:
    """Has optimizers and clipping choose `foreach` for meta tensors, and accept `fused=True`."""
    with contextlib.ExitStack() as stack:
        for module in map(importlib.import_module, ("torch.optim.optimizer", "torch.utils._foreach_utils")):
            for name in ("_get_foreach_kernels_supported_devices", "_get_fused_kernels_supported_devices"):
                devices = [*getattr(module, name)(), "meta"]
                stack.enter_context(patch.object(module, name, devices.copy))
        yield


def cuda_sleep(cycles: int) -> None:
    """Keeps the current CUDA stream busy without blocking the host."""
    torch.cuda._sleep(cycles)


# Modules and torch.compile


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers. Writing to it rebinds one without running any hook."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own table of parameters, which for TorchScript writes through to C++."""
    return module._parameters


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or the module itself."""
    return getattr(module, "_orig_mod", module)


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()` or a compiled `forward`. Importing dynamo to ask takes seconds."""
    return "_orig_mod" in module._modules or bool(module._compiled_call_impl) or is_compiled_function(module.forward)


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def module_versions(state: dict[str, Any]) -> dict[str, Any]:
    """What `state_dict()` notes of each module beside the tensors, by the module's name."""
    return getattr(state, "_metadata", {})


def without_compile_prefix(name: str) -> str:
    """A dotted name as it is outside `torch.compile`'s wrappers."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def remove_import_time_folder() -> None:
    """torch 2.9 makes a temporary folder on import, and removes it at an exit that a killed process never reaches."""
    if folder := getattr(sys.modules.get("torch.distributed.nn.jit.instantiator"), "_TEMP_DIR", None):
        folder.cleanup()


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def load_dynamo() -> None:
    importlib.import_module("torch._dynamo")


# DistributedDataParallel and process groups


def names_ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is running."""
    ddp: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return ddp


def first_bucket_sizes(ddp: DistributedDataParallel) -> list[int]:
    """In bytes and in launch order, before any rebuild."""
    return [int(size) for size in str(ddp._get_ddp_logging_data()["bucket_sizes"]).split(",")]


def rebuilt_bucket_indices(ddp: DistributedDataParallel) -> list[list[int]] | None:
    """Each bucket's parameters in launch order, or None until DDP has rebuilt its buckets and logged them."""
    indices = ddp._has_rebuilt_buckets and ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices")
    return [[int(index) for index in bucket.split()] for bucket in indices.split(",")] if indices else None


def delays_all_reduce(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._delay_all_reduce_params)


def uses_python_reducer(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._use_python_reducer)


def remove_ddp_hooks(ddp: DistributedDataParallel) -> None:
    """Stops the wrapper from reducing its module's gradients."""
    ddp._remove_autograd_hooks()


FUNCTIONAL_COLLECTIVES: Any = torch.ops._c10d_functional
"""The operators behind `torch.distributed._functional_collectives`, which DTensor and compiled graphs call."""


def group_named(name: Any) -> dist.ProcessGroup:
    """The group that a functional collective names."""
    return dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name  # type: ignore[attr-defined,arg-type]


def collectives_started() -> int:
    """How many collectives this rank has started in all its groups."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(AttributeError, RuntimeError):  # a release or a backend that does not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


ALL_GATHER_METHOD: str = "all_gather_single" if hasattr(dist.ProcessGroup, "all_gather_single") else "_allgather_base"
"""A process group's all-gather into one tensor, which became public in torch 2.13."""
REDUCE_SCATTER_METHOD: str = (
    "reduce_scatter_single" if hasattr(dist.ProcessGroup, "reduce_scatter_single") else "_reduce_scatter_base"
)


def store_of(group: dist.ProcessGroup) -> Store:
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    backend = group._get_backend(device)
    timeout: timedelta = getattr(backend, "wrapped_pg", backend).options._timeout
    return timeout


def bare_process_group(
    store: Store, name: str, rank: int, global_ranks: list[int], device: torch.device, timeout: timedelta
) -> dist.ProcessGroup:
    """A group that torch.distributed's tables do not list: over NCCL for CUDA, and over Gloo for the CPU."""
    size = len(global_ranks)
    if device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout, options.global_ranks_in_group = timeout, global_ranks
        options.group_name = name  # type: ignore[assignment]
        kind, backend = dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        kind, backend = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, size, timeout)  # type: ignore[assignment]
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    group._set_group_name(name)  # type: ignore[arg-type]
    return group

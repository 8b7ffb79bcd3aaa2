"""The private torch names behind the sharded step: stand-ins for tensors, and for DDP's reducer.

Each has a test in `tests/base/test_sharding_internals.py`, so that a new torch release shows which one it broke.
"""

import importlib
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch._C._distributed_c10d import HashStore, Logger, Reducer
from torch.nn.parallel import DistributedDataParallel

# Tensors that stand for others

swap_contents: Callable[[Tensor, Tensor], None] = torch._C._swap_tensor_impl
"""Exchanges all but the Python objects: memory, gradient, hooks, and what C++ code such as DDP's reducer holds.

Raises if C++ refers weakly to either, as autocast's cache does.
"""


def tensor_without_memory(
    subclass: type,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    asks_for_sizes: bool = False,
) -> Any:
    """An instance of a subclass whose `__torch_dispatch__` does all its work. Taking its raw pointer raises.

    With `asks_for_sizes`, C++ code that only looks at its sizes or strides reaches `__torch_dispatch__` too.
    """
    tensor: Tensor = Tensor._make_wrapper_subclass(
        subclass,
        shape,
        strides=strides,
        dtype=dtype,
        device=device,
        dispatch_sizes_strides_policy="sizes" if asks_for_sizes else None,
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_dispatched_to_python(tensor: Tensor) -> bool:
    """Whether operators reach its `__torch_dispatch__`. That goes with the contents, and not with the class."""
    with without_subclass_overrides():
        return bool(tensor._python_dispatch)  # type: ignore[attr-defined]


def without_subclass_overrides() -> AbstractContextManager[None]:
    """Inside it, operations do not call a subclass's `__torch_function__`."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def point_at(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, whatever the tensor's class makes of that assignment."""
    with without_subclass_overrides():
        torch._C.TensorBase.data.__set__(tensor, values)  # type: ignore[attr-defined]


TYPE_CHECK: Any = torch.ops.aten._has_compatible_shallow_copy_type.default
"""The one operator that `other.data = tensor` runs."""


_assignment_hooks: list[Callable[[Tensor, Tensor], None]] = []
_assignment_kernels = torch.library.Library("aten", "IMPL")


def before_assignment_as_data(hook: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """Has `other.data = tensor` call `hook(other, tensor)` from now on, if either has a `__torch_dispatch__`.

    Torch would answer `TYPE_CHECK` without asking the subclass.
    """
    keys = torch._C.DispatchKey

    def kernel(keyset: Any, tensor: Tensor, source: Tensor) -> Any:
        for each in _assignment_hooks:
            each(tensor, source)
        return TYPE_CHECK.redispatch(keyset.remove(keys.PythonTLSSnapshot).remove(keys.Python), tensor, source)

    if not _assignment_hooks:
        _assignment_kernels.impl(TYPE_CHECK, kernel, "PythonTLSSnapshot", with_keyset=True)
    _assignment_hooks.append(hook)
    return _assignment_kernels


def allow_in_foreach(subclass: type) -> None:
    """Has stock clipping treat a list of such tensors in one call, as it does for DTensor."""
    importlib.import_module("torch.utils._foreach_utils")._foreach_supported_types.append(subclass)


def storage_users(tensor: Tensor) -> int:
    """How many tensors share this one's storage object, itself included."""
    storage = tensor.untyped_storage()  # held, as in torch 2.9 it counts only while Python refers to it
    return storage_use_count(storage_handle(storage)) - 1


def storage_handle(storage: torch.UntypedStorage) -> int:
    """Tells storage objects apart. It is valid while the storage lives."""
    return int(storage._cdata)


storage_use_count: Callable[[int], int] = torch._C._storage_Use_Count
"""Of a `storage_handle`: its tensors, and its Python object."""
tensor_use_count: Callable[[Tensor], int] = torch._C.TensorBase._use_count  # type: ignore[attr-defined]
"""The tensor's Python object, and whatever holds it in C++, such as autograd's accumulator or a TorchScript module."""


# Autograd and modules


def will_run(node: torch.autograd.graph.Node) -> bool:
    """From inside a backward pass, whether that pass reaches the node."""
    return bool(torch._C._will_engine_execute_node(node))


def any_has_backward_hooks(modules: Sequence[nn.Module]) -> bool:
    return bool([True for module in modules if module._backward_hooks or module._backward_pre_hooks])


def any_has_hooks(parameters: Sequence[Tensor]) -> bool:
    return bool([True for each in parameters if each._backward_hooks or each._post_accumulate_grad_hooks])


def around_compiled_call(
    module: nn.Module, before: Callable[[], None], after: Callable[[], None]
) -> Callable[[], None] | None:
    """After `module.compile()`, whose graph includes forward hooks, runs these outside it. Returns the undoing."""
    if (compiled := module._compiled_call_impl) is None:
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return compiled(*args, **kwargs)
        before()
        try:
            return compiled(*args, **kwargs)
        finally:
            after()

    module._compiled_call_impl = call
    return lambda: setattr(module, "_compiled_call_impl", compiled)


def before_compiling(hook: Callable[..., None]) -> None:
    """Has the hook run whenever `torch.compile` is about to compile, until a `torch.compiler.reset()`."""
    handler = importlib.import_module("torch._dynamo").callback_handler
    if hook not in handler.start_callbacks:
        handler.register_start_callback(hook)


def after_state_dict(module: nn.Module, hook: Callable[..., None]) -> torch.utils.hooks.RemovableHandle:
    """Unlike the public method, it takes a hook of any type."""
    handle: torch.utils.hooks.RemovableHandle = module._register_state_dict_hook(hook)
    return handle


# torch.distributed.checkpoint


def ranks_in_checkpoint() -> int | None:
    """From inside its `save` or `load`, how many ranks take part. It tells a tensor nothing of that."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in ("_save_state_dict", "_load_state_dict") and "distW" in frame.f_locals:
            return int(frame.f_locals["distW"].get_world_size())
    return None


def is_staging(frame: FrameType) -> bool:
    """Whether the frame is one that copies a state to the host for `async_save`."""
    return bool(frame.f_globals.get("__name__") == "torch.distributed.checkpoint._state_dict_stager")


# Optimizers


def step_without_hooks(optimizer: optim.Optimizer) -> Callable[..., Any]:
    """The class's `step` function, without the wrapper that runs the step hooks."""
    step: Any = type(optimizer).step
    unwrapped: Callable[..., Any] = step.__wrapped__ if getattr(step, "hooked", False) else step
    return unwrapped


# DistributedDataParallel


class DdpWithoutReducer(DistributedDataParallel):
    """Broadcasts the weights and the buffers as DDP does, and allocates no buckets."""

    def _ddp_init_helper(self, *arguments: object) -> None:
        pass


class ReducerStandIn:
    """Takes the place of both DDP's reducer and its logger, so that `no_sync`, buffers and the rest stay stock.

    `on_forward` runs at the end of each forward whose backward must reduce. Any other use, such as by `join` or
    `register_comm_hook`, calls `on_other_use`, which raises or gives the wrapper a reducer again.
    """

    def __init__(
        self, ddp: DistributedDataParallel, on_forward: Callable[[], None], on_other_use: Callable[[], Any]
    ) -> None:
        self._on_forward, self._on_other_use = on_forward, on_other_use
        self._logging_data = None
        if isinstance(vars(ddp).get("reducer"), Reducer):
            self._logging_data = ddp.logger._get_ddp_logging_data()  # type: ignore[union-attr]
            ddp._remove_autograd_hooks()
        vars(ddp).update(reducer=self, logger=self)

    def prepare_for_backward(self, outputs: object) -> None:
        self._on_forward()

    def _do_nothing(self, *arguments: object) -> bool:
        return False

    prepare_for_forward = _rebuild_buckets = set_runtime_stats_and_log = set_error_and_log = _do_nothing
    _remove_autograd_hooks = _check_reducer_finalized = _set_ddp_runtime_logging_sample_rate = _do_nothing

    def _get_ddp_logging_data(self) -> Any:
        return self._logging_data or torch._C._distributed_c10d.DDPLoggingData()

    def __getattr__(self, name: str) -> Any:
        if not (hasattr(Reducer, name) or hasattr(Logger, name)) or name.startswith("__"):
            raise AttributeError(name)
        ddp = self._on_other_use()
        return getattr(ddp.logger if hasattr(Logger, name) else ddp.reducer, name)


def rebuild_reducer(ddp: DistributedDataParallel, parameters: Sequence[Tensor]) -> None:
    """Gives the wrapper a stock reducer over the parameters that it first had. It communicates nothing."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    names = {parameter: name for name, parameter in ddp.module.named_parameters()}
    by_index = {index: names.get(parameter, "") for index, parameter in enumerate(parameters)}
    ddp._ddp_init_helper(list(parameters), [False] * len(parameters), by_index, False)
    ddp._has_rebuilt_buckets = False
    for parameter in frozen:
        parameter.requires_grad_(False)


def reduces_in_its_own_way(ddp: DistributedDataParallel) -> str | None:
    """What makes the wrapper do more than average each backward's gradients, if anything does."""
    if ddp._use_python_reducer or ddp._delay_all_reduce_params or ddp.mixed_precision is not None:
        return "a Python reducer, delayed all-reduces or DDP's own mixed precision"
    if ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"):
        return "a communication hook"
    if ddp._join_config.enable:
        return "join()"
    if ddp.static_graph:
        return "static_graph"
    return "a buffer hook" if hasattr(ddp, "buffer_hook") else None


# Process groups

_gloo_devices: list[Any] = []


def light_gloo_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """All these share the first one's network devices, each of which has a thread that polls."""
    gloo: Any = dist.ProcessGroupGloo
    if not _gloo_devices:  # torch chooses them by GLOO_SOCKET_IFNAME or the host's name
        _gloo_devices.extend(gloo(HashStore(), 0, 1, timeout).options._devices[:1])
    options = gloo._Options()
    options._devices, options._timeout, options._threads = _gloo_devices, timeout, 1
    return gloo(store, rank, size, options)


def hang_up_all_groups(others: Iterable[dist.ProcessGroup]) -> None:
    """Closes this rank's Gloo connections in every group that the program made, as the process's end would."""
    for group in {*dist.distributed_c10d._world.pg_map, *others}:
        with suppress(RuntimeError):  # it has no backend for the CPU
            if isinstance(backend := group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo):
                hang_up(backend)


def hang_up(gloo: Any) -> None:
    """Gloo has no call for it, but closes a group's connections when a receive times out."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with suppress(RuntimeError):
                gloo.recv([torch.empty(1)], peer, 0x7DD5_FFFF).wait(timedelta(milliseconds=1))

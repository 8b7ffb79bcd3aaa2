"""What DDP would reduce and broadcast for a module."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ddpsim.data.workload import Gradient
from ddpsim.errors import InputError
from ddpsim_torch.base.torch_internals import names_ignored_by_ddp


def ddp_parameters(module: nn.Module, thawed: Iterable[nn.Parameter] = ()) -> list[tuple[str, nn.Parameter]]:
    """In DDP's registration order: tied parameters once, ignored ones left out, frozen ones unless `thawed`."""
    ignored, thawed_ids = names_ignored_by_ddp(module), set(map(id, thawed))
    names = {parameter: name for name, parameter in module.named_parameters()}
    reduced = dict.fromkeys(
        parameter
        for prefix, child in module.named_modules()
        for name, parameter in child.named_parameters(recurse=False)
        # DDP joins the names like this even for the root module, whose prefix is empty.
        if (parameter.requires_grad or id(parameter) in thawed_ids) and f"{prefix}.{name}" not in ignored
    )
    return [(names[parameter], parameter) for parameter in reduced]


def gradients_of(module: nn.Module, thawed: Iterable[nn.Parameter] = ()) -> tuple[Gradient, ...]:
    """One entry for each of `ddp_parameters`, with no times."""
    parameters = ddp_parameters(module, thawed)
    if not parameters:
        raise InputError("the model has nothing to train; give at least one parameter requires_grad=True")
    for name, parameter in parameters:
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"parameter {name!r} has no shape yet; run one forward pass first, as DDP also needs")
    sparse = {
        child.weight for child in module.modules() if isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.sparse
    }
    for name, parameter in parameters:
        if parameter in sparse:
            raise sparse_refusal(name)
    return tuple(
        Gradient(
            name=name,
            size_bytes=parameter.numel() * parameter.element_size(),
            dtype=dtype_name(parameter.dtype),
            ready_s=0.0,
            index=index,
        )
        for index, (name, parameter) in enumerate(parameters)
    )


def ddp_buffers(module: nn.Module) -> list[torch.Tensor]:
    """Those that DDP broadcasts before forward."""
    ignored = names_ignored_by_ddp(module)
    return [buffer for name, buffer in module.named_buffers() if name not in ignored]


def buffer_sizes_of(module: nn.Module) -> tuple[int, ...]:
    """The bytes of `ddp_buffers`, for each dtype."""
    sizes_bytes: Counter[object] = Counter()
    for buffer in ddp_buffers(module):
        sizes_bytes[buffer.dtype] += buffer.numel() * buffer.element_size()
    return tuple(size_bytes for size_bytes in sizes_bytes.values() if size_bytes)


def memory_order(parameter: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost, as channels-last reorders them."""
    by_stride = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    reordered = not parameter.is_contiguous() and parameter.permute(by_stride).is_contiguous()
    return by_stride if reordered else list(range(parameter.dim()))


def in_memory_order(tensor: Tensor, parameter: Tensor) -> Tensor:
    """A tensor of the parameter's shape as a vector, in the order of the parameter's memory. A view where it can be."""
    return (tensor if parameter.is_contiguous() else tensor.permute(memory_order(parameter))).reshape(-1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def sparse_refusal(name: str) -> InputError:
    return InputError(
        f"parameter {name!r} has a sparse gradient, whose size changes with the data, so ddpsim cannot plan for it; "
        "build it with sparse=False, or freeze it"
    )

"""What an operator asks of a GPU and of its host, whichever GPU that is: arithmetic, memory traffic and launches."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils.flop_counter import flop_registry

from ddpsim_torch.base.module_hooks import tensors_in
from ddpsim_torch.base.parameters import dtype_name

Kind = Literal["host", "pointwise", "strided", "reduction", "product", "convolution", "attention"]

_NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FIRST_ARGUMENT_UNREAD = {"copy_", "fill_", "zero_", "bernoulli_", "zeros_like", "ones_like", "full_like", "new_zeros"}
_LOOKUPS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
_COPIES = {"clone", "_to_copy", "native_dropout", "native_dropout_backward", "zeros", *_FIRST_ARGUMENT_UNREAD}
_PRODUCTS = dict.fromkeys(("mm", "bmm", "_scaled_mm", "_int_mm", "_grouped_mm"), 0)
_PRODUCTS |= dict.fromkeys(("addmm", "addmm_", "baddbmm", "addbmm"), 1)
"""The place of the first factor among the arguments."""
_CAUSAL_FLAGS = {
    "_scaled_dot_product_flash_attention": 4,
    "_scaled_dot_product_flash_attention_backward": 11,
    "_scaled_dot_product_efficient_attention": 6,
    "_scaled_dot_product_efficient_attention_backward": 11,
}
"""The place of `is_causal` among the arguments."""
_EXTRA_READS = {"native_batch_norm": 1, "native_batch_norm_backward": 2, "native_layer_norm_backward": 2}
"""A norm passes over its input once for the statistics and again for the result."""
_MAY_BE_ARITHMETIC = re.compile(r"mm\b|linear|conv|attention|^_?linalg_(?!vector)|fft|cdist|rnn")
_TENSORS_IN_A_LAUNCH = 48
"""Of the foreach and fused optimizers: CUDA limits the size of a kernel's arguments."""


@dataclass(frozen=True, slots=True)
class Kernel:
    """One operator's work. A `host` operator, such as a view, launches nothing."""

    kind: Kind
    moved_bytes: int = 0
    flops: float = 0.0
    dtype: str = "float32"
    """One of a GPU's rates."""
    outputs: float = 0.0
    """The elements that can be computed side by side; for a reduction, those whose address takes work."""
    depth: float = 0.0
    """The length of the sum behind each of them; for a convolution, the channels of a group."""
    aligned: bool = True
    """The operands suit the fastest kernel: rows on multiples of 16 bytes, channels last, or FlashAttention's."""
    launches: int = 1
    listed_tensors: int = 0
    """Those that the host goes through for a foreach operator."""


HOST_ONLY = Kernel("host", launches=0)


def kernel_of(func: Any, args: Any, kwargs: Any, result: Any) -> Kernel:
    name = func.overloadpacket.__name__
    if func.is_view or name in _NO_KERNEL or torch.Tag.inplace_view in func.tags or "c10d" in func.namespace:
        return HOST_ONLY
    read = (args[1:] if name in _FIRST_ARGUMENT_UNREAD | _LOOKUPS else args, kwargs)
    written = args[0] if result is None and args else result  # in-place operators on lists return nothing
    moved_bytes = bytes_of(read) + bytes_of(written) * (2 if name in _LOOKUPS else 1)
    if not moved_bytes:
        return HOST_ONLY
    if name.startswith(("_foreach_", "_fused_")) and isinstance(args[0], list):
        if name.startswith("_fused_"):  # it writes the state too, which follows the weights and the gradients
            moved_bytes += bytes_of(args[2:])
        count = len(args[0])
        return Kernel("pointwise", moved_bytes, launches=math.ceil(count / _TENSORS_IN_A_LAUNCH), listed_tensors=count)
    if name in _PRODUCTS:
        return _product(args[_PRODUCTS[name]], args[_PRODUCTS[name] + 1], moved_bytes)
    if name in ("convolution", "convolution_backward"):
        return _convolution(args, result, moved_bytes)
    if name in _CAUSAL_FLAGS:
        return _attention(name, args, moved_bytes)
    if func.overloadpacket in flop_registry:
        flops = flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        return Kernel("product", moved_bytes, flops, _product_type(next(tensors_in(args)).dtype), math.inf, math.inf)
    if torch.Tag.pointwise in func.tags or name in _COPIES:
        output = next(tensors_in(written))
        operands = [each for each in tensors_in(read) if each.is_meta and each.dim()]
        in_step = all(each.shape == output.shape and each.stride() == output.stride() for each in operands)
        return Kernel("pointwise" if in_step else "strided", moved_bytes, outputs=output.numel())
    extra_reads = _EXTRA_READS.get(name, 0)
    # With channels first, a batch norm works out each element's address in both of its passes, whatever the type.
    addresses = 2 * extra_reads * args[0].numel() if "batch_norm" in name and args[0].stride(1) != 1 else 0
    return Kernel("reduction", moved_bytes + extra_reads * bytes_of(args[:1]), outputs=addresses)


def has_unknown_arithmetic(func: Any, kernel: Kernel) -> bool:
    """Whether pricing the operator by its memory traffic alone may be far too short."""
    name = func.overloadpacket.__name__
    return kernel.kind == "reduction" and (func.namespace != "aten" or bool(_MAY_BE_ARITHMETIC.search(name)))


def bytes_of(values: Any) -> int:
    """Of the meta tensors among them. What a tensor repeats by broadcasting counts once."""
    return sum(
        each.element_size() * math.prod(size for size, stride in zip(each.shape, each.stride(), strict=True) if stride)
        for each in tensors_in(values)
        if each.is_meta and each.layout == torch.strided
    )


def _product(left: torch.Tensor, right: torch.Tensor, moved_bytes: int) -> Kernel:
    """Also a grouped one, where a factor with two dimensions holds all groups side by side."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    outputs = rows * columns * (len(left) if left.dim() == right.dim() == 3 else 1)
    row_lengths = (max(left.stride()[-2:]), max(right.stride()[-2:]), columns)
    aligned = all(length * left.element_size() % 16 == 0 for length in row_lengths)
    return Kernel("product", moved_bytes, 2.0 * outputs * depth, _product_type(left.dtype), outputs, depth, aligned)


def _attention(name: str, args: Any, moved_bytes: int) -> Kernel:
    """The scores never reach memory. Backward computes them again, so it has five matrix products to forward's two."""
    is_backward, is_causal = name.endswith("backward"), any(args[_CAUSAL_FLAGS[name] :][:1])
    query, key, value = args[is_backward:][:3]
    keys_seen = key.shape[-2] / (2 if is_causal else 1)
    flops = (5 if is_backward else 2) * query.shape[:-1].numel() * keys_seen * (query.shape[-1] + value.shape[-1])
    dtype, launches = dtype_name(query.dtype), 2 if is_backward else 1
    return Kernel("attention", moved_bytes, flops, dtype, depth=keys_seen, aligned="flash" in name, launches=launches)


def _product_type(dtype: torch.dtype) -> str:
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "float16" if dtype.itemsize == 1 else dtype_name(dtype)


def _convolution(args: Any, result: Any, moved_bytes: int) -> Kernel:
    """PyTorch's own count is too high for a grouped convolution's backward. Each gradient costs one forward."""
    if isinstance(result, torch.Tensor):
        output, passes, (image, weight, *_, transposed, _, groups) = result, 1, args
    else:
        output, image, weight, *_, transposed, _, groups, wanted = args
        passes = sum(wanted[:2])
    if weight.shape[1] == 1 and groups > 1:  # a depthwise one has too little arithmetic to matter
        return Kernel("strided", moved_bytes, outputs=2 * passes * output.numel(), launches=max(passes, 1))
    flops = 2.0 * passes * (image if transposed else output).numel() * math.prod(weight.shape[1:])
    tf32 = image.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    channels_last = image.stride(1) == 1
    return Kernel(
        "convolution",
        moved_bytes,
        flops,
        "tf32" if tf32 else dtype_name(image.dtype),
        depth=len(weight) / groups,
        aligned=channels_last,
        launches=max(passes, 1),
    )

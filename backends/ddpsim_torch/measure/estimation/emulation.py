"""Makes the meta device behave as a GPU does, and keeps the time that a GPU and its host would take.

Autocast applies, attention, dropout and RMS norm use CUDA's kernels, and optimizers work on lists of tensors. That
changes the operators that run, and autocast also changes the order in which gradients become ready. The hooks are in
the dispatcher, where they also see the calls inside library layers and the recomputation of a checkpoint.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from ddpsim.data.gpus import Gpu
from ddpsim_torch.base.module_hooks import tensors_in
from ddpsim_torch.base.torch_internals import (
    READ_SCALAR,
    WatchingMode,
    changes_or_views_an_input,
    efficient_attention,
    flash_attention,
    in_backward,
    is_view,
    optimizing_as_on_cuda,
    temporary_kernels,
)
from ddpsim_torch.measure.estimation.kernels import Kernel, has_unknown_arithmetic, kernel_of
from ddpsim_torch.measure.estimation.roofline import Roofline

_KEY = "AutogradMeta"
# The operators in CUDA autocast's lists that matter for time.
_IN_16_BITS = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
)
_IN_32_BITS = (
    *("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "mse_loss", "l1_loss"),
    *("pow.Tensor_Scalar", "rsqrt", "exp", "log"),
)
_GROUPED_PRODUCT = "_grouped_mm"
_GROUPED_UNDER_AUTOCAST = (
    "Grouped products, as of experts, were priced in float32, since autocast does not cast them. With 16-bit weights "
    "they are many times faster."
)
_ATTENTION = "scaled_dot_product_attention"
_UNFUSED_ATTENTION = (
    "Attention was priced as separate operators that hold all its scores. PyTorch has no fused kernel for these "
    "inputs, as for grouped queries in float32."
)
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
ANSWERED = "Where the step tested values, all() was taken as true, as was ==, and any(), > and < as false."
_ANSWERS = {
    torch.ops.aten.all.default: True,
    torch.ops.aten.eq.Scalar: True,  # whether a mask's sum is its size
    torch.ops.aten.any.default: False,
    torch.ops.aten.gt.Scalar: False,  # whether a rotary embedding has to grow for this sequence, or may shrink
    torch.ops.aten.lt.Scalar: False,
}


class _Outcome(NamedTuple):
    """What an operator did, to be repeated for the same arguments."""

    kernel: Kernel
    device_s: float
    remake: Callable[[Any], Any] | None


class EmulatedGpu(WatchingMode):
    """A clock that advances by what each operator on meta tensors would take.

    Meta tensors have no values, so it answers the checks that libraries make on masks: `all()` holds, `any()` does not.
    """

    device = torch.device("meta")

    def __init__(self, gpu: Gpu, roofline: Roofline) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._gpu, self._roofline = gpu, roofline
        self._device_s = self._host_s = 0.0
        self._answers = WeakIdKeyDictionary()
        self._outcomes: dict[Any, _Outcome] = {}
        self._weight_casts: dict[tuple[torch.Tensor, bool], torch.Tensor] = {}
        """Autocast keeps them until its outermost block ends, also under checkpointing."""
        self.kernels: list[tuple[Kernel, bool]] = []
        """In order, each with whether Python called it."""
        self.notes: dict[str, None] = {}

    def now(self) -> float:
        return self._device_s

    def host_now(self) -> float:
        return self._host_s

    def elapsed_s(self, start: float, end: float) -> float:
        return end - start

    def synchronize(self) -> None:
        """Nothing runs."""

    @contextmanager
    def emulating(self) -> Iterator[None]:
        with (
            temporary_kernels("aten") as library,
            _autocast_for_any_device(),
            patch.object(torch, "clear_autocast_cache", self._weight_casts.clear),
            optimizing_as_on_cuda(),
            patch.object(nn.SyncBatchNorm, "forward", nn.BatchNorm2d.forward),  # its own refuses the meta device
            self,
        ):
            for name in (*_IN_16_BITS, *_IN_32_BITS):
                kernel = torch.library.get_kernel(f"aten::{name}", _KEY).call_boxed
                library.impl(name, self._autocasting(kernel, narrows=name in _IN_16_BITS), _KEY, with_keyset=True)
            unfused = torch.library.get_kernel(f"aten::{_ATTENTION}", _KEY).call_boxed
            replacements = {
                _ATTENTION: self._autocasting(partial(self._attention, unfused), narrows=True),
                "rms_norm": _rms_norm,
                "dropout": _dropout,
                _GROUPED_PRODUCT: partial(self._grouped, torch.library.get_kernel(f"aten::{_GROUPED_PRODUCT}", _KEY)),
            }
            for name, replacement in replacements.items():
                library.impl(name, replacement, _KEY, with_keyset=True)
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is READ_SCALAR and args[0] in self._answers:
            self.notes[ANSWERED] = None
            return self._answers[args[0]]
        # Most meta kernels are slow Python, and a deep model calls each with the same shapes again and again.
        key = (func, _described(args), _described(kwargs))
        outcome = self._outcomes.get(key)
        if outcome is not None and outcome.remake is not None:
            result = outcome.remake(args)
        else:
            result = _run(func, args, kwargs)
        if outcome is None:
            kernel = kernel_of(func, args, kwargs, result)
            device_s = self._roofline.device_s(kernel, self._gpu)
            outcome = self._outcomes[key] = _Outcome(kernel, device_s, _remaker(func, args, result))
            if has_unknown_arithmetic(func, kernel):
                self.notes[f"{func.overloadpacket} is priced by its memory traffic alone, which may be too short."] = (
                    None
                )
        self._advance(outcome)
        if func in _ANSWERS and result.is_meta and not result.dim():
            self._answers[result] = _ANSWERS[func]
        return result

    def _grouped(self, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled("cpu") and args[1].dtype == torch.float32:
            self.notes[_GROUPED_UNDER_AUTOCAST] = None
        return kernel.call_boxed(keys, *args, **kwargs)

    def _autocasting(self, kernel: Callable[..., Any], *, narrows: bool) -> Callable[..., Any]:
        def cast(value: Any) -> Any:
            if isinstance(value, list):
                return [cast(item) for item in value]
            if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
                return value
            if not narrows:
                return value.float()
            is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not is_view(value)
            if not is_weight or not torch.is_autocast_cache_enabled():
                return value.to(torch.get_autocast_dtype("cpu"))
            if (key := (value, torch.is_grad_enabled())) not in self._weight_casts:
                self._weight_casts[key] = value.to(torch.get_autocast_dtype("cpu"))
            return self._weight_casts[key]

        def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_autocast_enabled("cpu"):
                return kernel(keys, *args, **kwargs)
            args = tuple(map(cast, args[::-1]))[::-1]  # last first, as PyTorch's Linux builds do
            torch.set_autocast_enabled("cpu", False)  # the operators inside this one are not cast again
            try:
                return kernel(keys, *args, **kwargs)
            finally:
                torch.set_autocast_enabled("cpu", True)

        return call

    def _attention(self, unfused: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
        """Chooses among FlashAttention, the memory-efficient kernel and separate operators, as PyTorch does on CUDA."""
        defaults: list[Any] = [None, 0.0, False]
        query, key, value, mask, dropout, causal = [*args, *defaults[len(args) - 3 :]]
        is_ampere_or_later, cuda = "bfloat16" in self._gpu.flops_per_s, torch.backends.cuda
        if query.dim() == 4 and query.dtype != torch.float64:
            fits_flash = query.element_size() == 2 and mask is None and query.shape[-1] == value.shape[-1] <= 256
            if fits_flash and is_ampere_or_later and cuda.flash_sdp_enabled():
                return flash_attention(query, key, value, dropout, causal)[0]
            is_aligned = all(each.shape[-1] * each.element_size() % 16 == 0 for each in (query, value))
            if query.shape[:2] == key.shape[:2] and is_aligned and cuda.mem_efficient_sdp_enabled():
                if mask is not None:  # each call turns a boolean mask into one to add
                    mask = mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
                return efficient_attention(query, key, value, mask, True, dropout, causal)[0]
        self.notes[_UNFUSED_ATTENTION] = None
        with sdpa_kernel(SDPBackend.MATH):
            return unfused(keys, *args, **kwargs)

    def _advance(self, outcome: _Outcome) -> None:
        from_python = not in_backward() or torch.is_grad_enabled()  # the latter in a checkpoint's recomputation
        self._host_s += self._roofline.host_s(outcome.kernel, from_python=from_python)
        self._device_s += outcome.device_s
        self.kernels.append((outcome.kernel, from_python))


def _described(value: Any) -> Any:
    """All that a meta kernel's result can depend on."""
    if isinstance(value, torch.Tensor):
        return (value.shape, value.stride(), value.dtype, value.device) if value.layout == torch.strided else object()
    if isinstance(value, (list, tuple)):
        return tuple(map(_described, value))
    if isinstance(value, dict):
        return tuple((key, _described(item)) for key, item in value.items())
    return (type(value), value) if isinstance(value, _PLAIN) else object()


def _remaker(func: Any, args: Any, result: Any) -> Callable[[Any], Any] | None:
    """A quick way to the same result, if that is the first argument or new meta tensors."""
    results = result if isinstance(result, tuple) else (result,)
    if not all(each is None or (type(each) in (torch.Tensor, nn.Parameter) and each.is_meta) for each in results):
        return None
    if args and result is args[0] and torch.Tag.pointwise in func.tags:
        return lambda again: again[0]
    if result is None or changes_or_views_an_input(func) or func.namespace != "aten":
        return None
    if any(each is not None and each.layout != torch.strided for each in (*results, *tensors_in(args))):
        return None
    storages = [each.untyped_storage() for each in tensors_in(args)]
    if any(each is not None and each.untyped_storage() in storages for each in results):
        return None
    makers = [
        each is not None and partial(torch.empty_strided, each.shape, each.stride(), dtype=each.dtype, device="meta")
        for each in results
    ]

    def remake(_: Any) -> Any:
        made = tuple(make() if make else None for make in makers)
        return made if is_tuple else made[0]

    is_tuple = isinstance(result, tuple)  # the result itself must not be kept alive
    return remake


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    name = func.overloadpacket.__name__
    if name.startswith("_foreach_") and name.endswith("_") and all(each.is_meta for each in args[0]):
        return None  # there is nothing to compute, and the meta kernel would loop in Python
    if name == "rand" and not args[0]:  # a draw for whether to drop a layer, which the host makes: keep the layer
        return torch.ones((), device="cpu")
    if name == _GROUPED_PRODUCT:  # the meta kernel takes only bfloat16, and a GPU any type
        left, right = args[:2]
        groups = () if left.dim() != right.dim() else (len(left if left.dim() == 3 else args[2]),)
        return left.new_empty(*groups, left.shape[-2], right.shape[-1])
    return func(*args, **kwargs)


@contextmanager
def _autocast_for_any_device() -> Iterator[None]:
    """PyTorch refuses autocast for meta, and turns it off for CUDA without a GPU. The CPU's switch stands in."""
    construct = torch.autocast.__init__

    def on_the_cpu(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        default = torch.get_autocast_dtype("cpu" if device_type == "cpu" else "cuda")
        construct(self, "cpu", dtype or default, *args, **kwargs)

    with patch.object(torch.autocast, "__init__", on_the_cpu):
        yield


def _dropout(_keys: Any, tensor: torch.Tensor, share: float, train: bool) -> torch.Tensor:
    return torch.native_dropout(tensor, share, train)[0] if train and share > 0 else tensor


def _rms_norm(_keys: Any, tensor: torch.Tensor, shape: Any, weight: Any = None, *_: Any) -> torch.Tensor:
    """CUDA runs it with layer norm's kernels."""
    return torch.native_layer_norm(tensor, shape, weight, None, 1e-6)[0]

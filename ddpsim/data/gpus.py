"""The GPUs that ddpsim knows, and those that a user describes.

Memory, bandwidth and rates are the makers' nominal figures, without sparsity and with 32-bit accumulation.
"""

import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

from ddpsim.data.checks import MAX_BYTES, check_choice, check_count, check_number
from ddpsim.data.model import GpuSpec
from ddpsim.errors import InputError

RATE_TYPES = ("float64", "float32", "tf32", "float16", "bfloat16")
_EXAMPLE = '{"name": "L4", "memory_bytes": 24e9, "memory_bytes_per_s": 300e9, "flops_per_s": {"float32": 30e12, ...}}'


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str = "described GPU"
    memory_bytes: int
    memory_bytes_per_s: float
    flops_per_s: Mapping[str, float]
    """Of matrix products, for each type that the GPU has hardware for. Other types run at the float32 rate."""
    multiprocessors: int = 100
    tensor_core_share: float = 0.7
    """How much of the nominal 16-bit rate the best matrix product reaches, mostly for want of power."""
    float32_share: float = 0.75
    """The same for the float32 rate."""
    attention_flops_per_s: float | None = None
    """The best that PyTorch's fused attention reaches in 16 bits, where that is not FlashAttention-2's on NVIDIA."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"the GPU's name is {self.name!r}; give a word or two")
        check_number("the GPU's memory_bytes", self.memory_bytes, low=2**28, high=MAX_BYTES, unit=" of bytes")
        object.__setattr__(self, "memory_bytes", int(self.memory_bytes))
        check_number("the GPU's memory_bytes_per_s", self.memory_bytes_per_s, low=1e9, high=1e15, unit=" of bytes")
        if not isinstance(self.flops_per_s, Mapping) or "float32" not in self.flops_per_s:
            raise InputError(f"the GPU's flops_per_s is {self.flops_per_s!r}; give a rate for 'float32' at least")
        for dtype, rate in self.flops_per_s.items():
            check_choice("a type in the GPU's flops_per_s", dtype, RATE_TYPES)
            check_number(f"the GPU's flops_per_s for {dtype}", rate, low=1e10, high=1e18, unit=" of operations")
        if self.attention_flops_per_s is not None:
            check_number("the GPU's attention_flops_per_s", self.attention_flops_per_s, low=1e10, high=1e18)
        check_count("the GPU's multiprocessors", self.multiprocessors, low=1, high=2**20)
        for name in ("tensor_core_share", "float32_share"):
            check_number(f"the GPU's {name}", getattr(self, name), low=0.01, high=1)

    @property
    def spec(self) -> GpuSpec:
        return GpuSpec(
            memory_bytes=self.memory_bytes,
            memory_bytes_per_s=self.memory_bytes_per_s,
            multiprocessors=self.multiprocessors,
        )


def _gpu(
    name: str,
    gibibytes: int,
    terabytes_per_s: float,
    count: int,
    teraflops: tuple[float, ...],
    *shares: float,
    attention: float | None = None,
) -> Gpu:
    rates = {dtype: rate * 1e12 for dtype, rate in zip(RATE_TYPES, teraflops, strict=True) if rate}
    return Gpu(
        name=name,
        memory_bytes=gibibytes * 2**30,
        memory_bytes_per_s=terabytes_per_s * 1e12,
        multiprocessors=count,
        flops_per_s=rates,
        attention_flops_per_s=attention,
        **dict(zip(("tensor_core_share", "float32_share"), shares, strict=False)),
    )


# The tensor cores' shares are the best bfloat16 products in Stas Bekman's Machine Learning Engineering ("Maximum
# Achievable Matmul FLOPS"). Those of the V100 and the RTX 4090, and the float32 shares, are from a public table of
# torch benchmarks by zzc0208 and others. Where none is given, the default is assumed. PyTorch's attention on
# the MI300X is a Triton kernel, which is assumed to be as fast as FlashAttention-2's best on an H100.
GPUS = {
    "V100": _gpu("V100 SXM2", 32, 0.9, 80, (7.8, 15.7, 0, 125, 0), 0.68, 0.83),
    "V100-16GB": _gpu("V100 SXM2 16 GB", 16, 0.9, 80, (7.8, 15.7, 0, 125, 0), 0.68, 0.83),
    "A100": _gpu("A100 SXM 80 GB", 80, 2.039, 108, (19.5, 19.5, 156, 312, 312), 0.87, 0.95),
    "A100-40GB": _gpu("A100 40 GB", 40, 1.555, 108, (19.5, 19.5, 156, 312, 312), 0.87, 0.95),
    "H100": _gpu("H100 SXM", 80, 3.35, 132, (67, 67, 495, 989, 989), 0.8),
    "H100-PCIe": _gpu("H100 PCIe", 80, 2.0, 114, (51, 51, 378, 756, 756)),
    "H200": _gpu("H200 SXM", 141, 4.8, 132, (67, 67, 495, 989, 989), 0.8),
    "B200": _gpu("B200", 180, 7.7, 148, (37, 75, 1100, 2250, 2250), 0.78, 0.88),
    "L40S": _gpu("L40S", 45, 0.864, 142, (1.4, 91.6, 183, 362, 362)),  # error correction takes 3 of its 48 GB
    "RTX-4090": _gpu("RTX 4090", 24, 1.008, 128, (1.3, 82.6, 82.6, 165.2, 165.2), 0.99, 0.66),
    "RTX-PRO-6000": _gpu("RTX PRO 6000", 96, 1.792, 188, (1.97, 126, 251.9, 503.8, 503.8)),
    "MI300X": _gpu("MI300X", 192, 5.3, 304, (163.4, 163.4, 653.7, 1307.4, 1307.4), 0.51, attention=335e12),
}
# Words of a driver's names that do not tell one of these from another.
_FILLER = re.compile(r"NVIDIA|TESLA|GEFORCE|AMD|INSTINCT|BLACKWELL|WORKSTATION|EDITION|HBM\dE?|SXM\d?|OAM|[\W_]")


def gpu_called(name: str | None) -> Gpu | None:
    """By a key of `GPUS`, a name in it, or the name that a driver gives, such as "NVIDIA A100-SXM4-40GB"."""
    word = _FILLER.sub("", (name or "").upper())
    for key, gpu in GPUS.items():
        own, size = _FILLER.sub("", key.upper()), gpu.memory_bytes >> 30
        if word in (own, f"{own}{size}GB", f"{own}{size}G", own.removesuffix("B")):
            return gpu
    return None


def gpu_spec_of(name: str | None) -> GpuSpec | None:
    gpu = gpu_called(name)
    return gpu.spec if gpu else None


def chosen_gpu(gpu: str | Mapping[str, Any] | Gpu) -> Gpu:
    """What a user gave for `gpu`: a name, or the fields of `Gpu`."""
    if isinstance(gpu, Gpu):
        return gpu
    if not isinstance(gpu, Mapping):
        if isinstance(gpu, str) and (known := gpu_called(gpu)):
            return known
        raise InputError(f"gpu is {gpu!r}; choose one of {', '.join(GPUS)}, or describe yours as {_EXAMPLE}")
    for key in gpu:
        check_choice("a key of gpu", key, [field.name for field in fields(Gpu)])
    if missing := [field.name for field in fields(Gpu) if field.default is MISSING and field.name not in gpu]:
        raise InputError(f"gpu lacks {missing[0]}; describe it as {_EXAMPLE}")
    return Gpu(**gpu)

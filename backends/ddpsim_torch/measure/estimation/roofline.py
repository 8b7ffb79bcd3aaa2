"""How long a kernel takes on a GPU, and how long its host takes to launch it.

A kernel takes the longer of its arithmetic and its memory traffic, each at a share of the GPU's nominal figure. The
shares depend on what kind of kernel it is and on how well its size fills the GPU, never on the model that it is in.
"""

from dataclasses import dataclass

from ddpsim.data.gpus import Gpu
from ddpsim_torch.measure.estimation.kernels import Kernel

TILE_OUTPUTS = 128 * 128
"""Of a matrix product, that one multiprocessor computes at a time."""
FLOAT32_TILES = 4
"""In one of those, without tensor cores: cuBLAS has float32 kernels for tiles of 128 × 32."""


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """Each figure names its source.

    "Traces" are the V100 and A100 ResNet-50 traces in Holistic Trace Analysis's test data, and the H100 BERT trace in
    TraceLens's. "Fitted" figures come from the published runs, by `benchmarks/fit_roofline.py`.
    """

    operator_s: float = 1e-6
    """The host's time to dispatch any operator, a view too. Traces: from under 1 to 4 µs."""
    python_s: float = 6e-6
    """Its further time outside backward, where Python calls the operator and autograd records it. Fitted."""
    launch_s: float = 10e-6
    """The host's further time to allocate a result and launch a kernel. Traces: 12 to 18 µs in all."""
    product_launch_s: float = 25e-6
    """The same through cuBLAS or an attention kernel. Traces: 43 µs for a linear layer's three or four operators."""
    convolution_launch_s: float = 50e-6
    """The same through cuDNN. Traces: 52 µs forward, and 118 µs for backward's two."""
    listed_tensor_s: float = 2e-6
    """The host's time for each tensor of a foreach operator. Assumed."""

    kernel_s: float = 2.7e-6
    """What any kernel adds on the device. Traces: the shortest take 1.7 µs, and the next starts 1 µs later."""
    pointwise_share: float = 0.9
    """Of the memory bandwidth, for operands that lie alike. Traces: ReLU and addition."""
    reduction_share: float = 0.7
    """The same for norms, softmax, sums and all the rest. Fitted; traced batch norms reach 0.67 to 0.81."""
    strided_elements_per_s: float = 2.1e9
    """What one multiprocessor gets through when it must work out each element's address, as in a broadcast. Assumed."""

    product_share: float = 0.87
    """How near the tensor cores in a long run come to the best that the GPU was measured at. The one-GPU
    steps give 0.85, and this is fitted to the runs of `benchmarks/published_recipes.py` as well."""
    tile_s: float = 5e-6
    """How long a multiprocessor stands idle while a tile's first operands load and its result is stored. Fitted."""
    unaligned_flops_per_s: float = 0.9e12
    """One multiprocessor's limit on unaligned rows. nanoGPT gained a quarter on an A100 by padding its vocabulary."""
    float32_convolution_share: float = 0.85
    """Of the nominal rate without tensor cores. Traces: the V100's convolutions reach 0.79 to 0.93."""
    convolution_share: float = 0.5
    """Of the nominal tensor-core rate, apart from changes of layout. Traces: the A100's convolutions."""
    group_channels: float = 96
    """A convolution's tile spans this many channels, and a narrower group wastes the rest. Fitted."""
    attention_share: float = 0.7
    attention_flops_per_s: float = 2.2e12
    """One multiprocessor's limit. FlashAttention-2 reaches about 0.7 of an A100, and at best 335 TFLOP/s on an H100,
    which would be 2.6e12. The runs of `benchmarks/published_recipes.py` sustain less, and this is fitted to them."""
    attention_ramp: float = 512
    """The keys for each query at which attention reaches half of that. Assumed."""
    efficient_attention_share: float = 0.5
    """Of FlashAttention's rate, for the memory-efficient kernel, which takes masks and float32. Assumed."""

    def host_s(self, kernel: Kernel, *, from_python: bool) -> float:
        slower = {
            "product": self.product_launch_s,
            "attention": self.product_launch_s,
            "convolution": self.convolution_launch_s,
        }
        launches_s = kernel.launches * slower.get(kernel.kind, self.launch_s)
        return self.operator_s + from_python * self.python_s + launches_s + kernel.listed_tensors * self.listed_tensor_s

    def device_s(self, kernel: Kernel, gpu: Gpu) -> float:
        share = self.reduction_share if kernel.kind == "reduction" else self.pointwise_share
        memory_s = kernel.moved_bytes / (gpu.memory_bytes_per_s * share)
        uses_tensor_cores = kernel.dtype in gpu.flops_per_s and kernel.dtype not in ("float32", "float64")
        if kernel.kind in ("strided", "reduction"):
            work_s = kernel.outputs / (self.strided_elements_per_s * gpu.multiprocessors)
        else:
            work_s = kernel.flops and kernel.flops / self._flops_per_s(kernel, gpu, uses_tensor_cores)
        # Tensor cores want channels last, so cuDNN passes over the operands once more to change their layout.
        relaid = kernel.kind == "convolution" and uses_tensor_cores and not kernel.aligned
        return kernel.launches * self.kernel_s + max(work_s, memory_s) + relaid * memory_s

    def _flops_per_s(self, kernel: Kernel, gpu: Gpu, uses_tensor_cores: bool) -> float:
        nominal = gpu.flops_per_s.get(kernel.dtype, gpu.flops_per_s["float32"])
        if kernel.kind == "attention":
            return self._attention_flops_per_s(kernel, gpu)
        if kernel.kind == "convolution":
            share = self.convolution_share if uses_tensor_cores else self.float32_convolution_share
            return nominal * share * min(kernel.depth / self.group_channels, 1.0)
        # On average the last round of tiles leaves half of the multiprocessors idle. Long sums are split among them.
        tiles = kernel.outputs / TILE_OUTPUTS * max(kernel.depth / 4096, 1.0)
        if uses_tensor_cores:
            best = nominal * gpu.tensor_core_share * self.product_share
            best = best if kernel.aligned else min(best, self.unaligned_flops_per_s * gpu.multiprocessors)
        else:  # smaller tiles keep these slower units busy, and they do not run short of power
            best, tiles = nominal * gpu.float32_share, tiles * FLOAT32_TILES
        filled = 1 / (1 + gpu.multiprocessors / 2 / tiles)
        busy_s = 2 * TILE_OUTPUTS * kernel.depth * gpu.multiprocessors / best
        return best * filled / (1 + self.tile_s / busy_s)

    def _attention_flops_per_s(self, kernel: Kernel, gpu: Gpu) -> float:
        rates = gpu.flops_per_s
        fastest = max(rates.values())
        flash = gpu.attention_flops_per_s or min(
            self.attention_share * fastest, self.attention_flops_per_s * gpu.multiprocessors
        )
        # In float32 the kernel gets its precision from three TF32 products.
        nominal = rates.get(kernel.dtype, 0.0) if kernel.dtype != "float32" else rates.get("tf32", 0.0) / 3
        rate = flash * max(nominal, rates["float32"]) / fastest
        rate *= 1.0 if kernel.aligned else self.efficient_attention_share
        return 1 / (1 / rate + self.attention_ramp / kernel.depth / flash)

"""A stand-in for a model: real weights and gradients of the recorded sizes, on the recorded clock.

Where the model would compute, the replay waits. It reads each weight when forward first needed it, and hands each
gradient to autograd when it was ready, so any runtime sees what it would see in training.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpsim.data.curve import Curve
from ddpsim.data.workload import DTYPE_BYTES, Workload
from ddpsim.errors import InputError
from ddpsim.units import MIB, format_bytes
from ddpsim_torch.base.devices import CudaClock, current_device, device_of
from ddpsim_torch.base.job import Job
from ddpsim_torch.base.torch_internals import cuda_sleep, own_parameters
from ddpsim_torch.base.training_state import optimized_tensors

# DDP broadcasts once for each dtype, so each recorded buffer needs one of its own.
_BUFFER_DTYPES = (torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.int32)


class HostPacer:
    """Lets time pass as compute would, without occupying a core. What one stretch overshoots, the next makes up."""

    def __init__(self) -> None:
        self._late_s = self._begun_s = 0.0

    def restart(self) -> None:
        self._late_s = 0.0

    def begin(self) -> None:
        self._begun_s = time.perf_counter()

    def fill(self, seconds: float, made_bytes: int = 0) -> None:
        """Waits until the stretch has lasted `seconds`, including the gradient that was made in it."""
        deadline_s = self._begun_s + seconds - self._late_s
        if (left_s := deadline_s - time.perf_counter()) > 0:
            time.sleep(left_s)
        self._late_s = time.perf_counter() - deadline_s


class DevicePacer:
    """The same on a GPU, whose clock the host cannot read without waiting: it counts the time of its own kernels."""

    def __init__(self, sleep: Callable[[float], None], gradient_kernel: Curve) -> None:
        self._sleep, self._gradient_kernel, self._late_s = sleep, gradient_kernel, 0.0

    def restart(self) -> None:
        self._late_s = 0.0

    def begin(self) -> None:
        """The device's time passes only in kernels."""

    def fill(self, seconds: float, made_bytes: int = 0) -> None:
        left_s = seconds - self._late_s - (self._gradient_kernel.at(made_bytes) if made_bytes else 0.0)
        self._late_s = max(-left_s, 0.0)
        if left_s > 0:
            self._sleep(left_s)


def pacer_for(device: torch.device) -> HostPacer | DevicePacer:
    if device.type != "cuda":
        return HostPacer()
    clock, cycles = CudaClock(device), 50_000_000

    def device_s(work: Callable[[], object], repeats: int) -> float:
        work()
        cuda_sleep(cycles)  # holds the GPU back while the host issues the work, and lets its clock ramp up
        start = clock.now()
        for _ in range(repeats):
            work()
        return clock.elapsed_s(start, clock.now()) / repeats

    with torch.cuda.device(device):
        cycles_per_s = cycles / device_s(partial(cuda_sleep, cycles), 1)
        small, large = (torch.ones(size_bytes // 4, device=device) for size_bytes in (4, 128 * MIB))
        launch_s, large_s = (device_s(partial(torch.mul, tensor, 2.0), 20) for tensor in (small, large))
    # Each gradient takes two launches: its own kernel's, and the sleep's.
    kernel = Curve(latency_s=2 * launch_s, seconds_per_byte=max(large_s - launch_s, 0.0) / large.nbytes)
    return DevicePacer(lambda seconds: cuda_sleep(int(seconds * cycles_per_s)), kernel)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parameter: Tensor | None, seconds: float, model: "ReplayModel") -> Tensor:
        ctx.parameter, ctx.seconds, ctx.model = parameter, seconds, model
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        ctx.model.pacer.begin()
        gradient = None if ctx.parameter is None else ctx.parameter.detach() * ctx.model.factor
        ctx.model.pacer.fill(ctx.seconds, 0 if gradient is None else gradient.nbytes)
        return grad_x, gradient, None, None


class ReplayModel(nn.Module):
    """Has the workload's parameters under their own names."""

    ddpsim_reads_weights_in_python = True
    """So the sharded step need not wait for all of them before forward begins."""

    def __init__(self, workload: Workload, device: torch.device, *, on_meta: bool = False) -> None:
        super().__init__()
        self.workload = workload = as_replayed(workload)
        self.pacer, self.device = pacer_for(device), device
        self.factor = 1 + (dist.get_rank() if dist.is_initialized() else 0) / 7  # so that a mean differs from its parts
        generator = torch.Generator(device).manual_seed(0)
        gradients = workload.gradients
        for g in gradients[::-1] if gradients[0].index is None else sorted(gradients, key=lambda g: g.index or 0):
            count, rest = divmod(g.size_bytes, DTYPE_BYTES[g.dtype])
            if rest:
                raise InputError(f"gradient {g.name!r}: {g.size_bytes} bytes are no whole number of {g.dtype}; fix it")
            values = torch.empty(count, dtype=getattr(torch, g.dtype), device="meta" if on_meta else device)
            values = values if on_meta else values.normal_(generator=generator)
            own_parameters(self)[g.name] = nn.Parameter(values)  # register_parameter refuses dots
        for size_bytes, dtype in zip(workload.buffer_sizes_bytes, _BUFFER_DTYPES, strict=False):
            buffer = torch.zeros(size_bytes // dtype.itemsize, dtype=dtype, device=device)
            self.register_buffer(f"{dtype}_buffer".replace(".", "_"), buffer)

        used = [gradient for gradient in gradients if not gradient.unused]
        times_s = [0.0, *(gradient.ready_s for gradient in used), workload.backward_s]
        self._backward_stretches = [
            (name, max(end_s - start_s, 0.0))
            for name, start_s, end_s in zip([*(g.name for g in used), None], times_s, times_s[1:], strict=False)
        ]
        reads = ((g.name, workload.forward_s if g.needed_s is None else g.needed_s) for g in used)
        self._first_reads = sorted(reads, key=lambda read: read[1])

    def forward(self, x: Tensor) -> Tensor:
        self.pacer.restart()
        self.pacer.begin()
        done_s = 0.0
        for name, needed_s in self._first_reads:
            parameter = own_parameters(self)[name]
            if parameter is not None and type(parameter) is not nn.Parameter:  # its new values are on their way
                self.pacer.fill(needed_s - done_s)
                parameter.detach()  # waits for them, which is no part of forward's own time
                self.pacer.begin()
                done_s = needed_s
        if x.is_cuda:  # either way the graph is built within forward's time, not on top of it
            self.pacer.fill(self.workload.forward_s - done_s)
        for each, seconds in reversed(self._backward_stretches):
            parameter = None if each is None else own_parameters(self)[each]
            x = _Layer.apply(x, parameter, seconds, self)  # type: ignore[no-untyped-call]
        if not x.is_cuda:
            self.pacer.fill(self.workload.forward_s - done_s)
        return x

    def step(self, module: nn.Module) -> Tensor:
        """The loss of `module`, which is this model or a wrapper around it."""
        loss: Tensor = module(torch.ones((), device=self.device, requires_grad=True))
        return loss

    def nested(self) -> nn.Module:
        """A copy whose parameters lie in submodules, as their names say, for FSDP to make its units of."""
        root, device = _Submodule(self), device_of(self)
        for name, parameter in self.named_parameters():
            root.add(name, nn.Parameter(parameter.detach().clone()))
        for frozen in self.workload.frozen:
            count, dtype = frozen.size_bytes // DTYPE_BYTES.get(frozen.dtype, 1), getattr(torch, frozen.dtype)
            values = torch.zeros(count, dtype=dtype if frozen.dtype in DTYPE_BYTES else torch.uint8, device=device)
            root.add(frozen.name, nn.Parameter(values, requires_grad=False))
        # Forward takes the layers in the reverse of backward's order, and each lasts until the next weight is needed.
        (_, last_s), *stretches = reversed(self._backward_stretches)
        times_s = [0.0, *(needed_s for _, needed_s in self._first_reads[1:]), self.workload.forward_s]
        root.layers = [_Stretch((), 0.0, last_s)] + [
            _Stretch(tuple(str(name).split(".")), end_s - start_s, backward_s)
            for (name, backward_s), (start_s, end_s) in zip(stretches, pairwise(times_s), strict=True)
        ]
        return root


class _Stretch(NamedTuple):
    path: tuple[str, ...]
    """To its parameter, from the module that runs it. Empty for the part of backward after the last gradient."""
    forward_s: float
    backward_s: float


class _Submodule(nn.Module):
    """Runs the stretches of its own parameters, and hands the others to its children."""

    def __init__(self, replay: ReplayModel) -> None:
        super().__init__()
        self.layers: list[_Stretch] = []
        self._replay = [replay]  # in a list, or it would become a child

    def add(self, name: str, parameter: nn.Parameter) -> None:
        child, dot, rest = name.partition(".")
        if not dot:
            self.register_parameter(name, parameter)
            return
        if child not in dict(self.named_children()):
            self.add_module(child, _Submodule(self._replay[0]))
        cast(_Submodule, self.get_submodule(child)).add(rest, parameter)

    def forward(self, x: Tensor, layers: Sequence[_Stretch] | None = None) -> Tensor:
        replay = self._replay[0]
        if layers is None:
            replay.pacer.restart()
        for child, group in groupby(layers or self.layers, lambda layer: layer.path[:-1][:1]):
            if child:
                x = self.get_submodule(child[0])(x, [layer._replace(path=layer.path[1:]) for layer in group])
                continue
            for layer in group:
                replay.pacer.begin()
                parameter = self.get_parameter(layer.path[0]) if layer.path else None
                x = _Layer.apply(x, parameter, layer.backward_s, replay)  # type: ignore[no-untyped-call]
                replay.pacer.fill(layer.forward_s)
        return x


class PacedOptimizer(torch.optim.Optimizer):
    """Changes nothing. It takes `seconds` for the whole model, and a share of that for the share that it is shown."""

    def __init__(self, model: nn.Module, seconds: float, *, elementwise: bool = True) -> None:
        super().__init__((parameter for parameter in model.parameters() if parameter.requires_grad), {})
        self.ddpsim_elementwise = elementwise
        self._pacer = pacer_for(getattr(model, "device", None) or device_of(model)) if seconds else HostPacer()
        self._seconds_per_byte = seconds / max(self._shown_bytes(), 1)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        self._pacer.restart()
        self._pacer.begin()
        self._pacer.fill(self._seconds_per_byte * self._shown_bytes())
        return loss

    def _shown_bytes(self) -> int:
        return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in optimized_tensors(self))


def as_replayed(workload: Workload) -> Workload:
    """What a replay really does: it waits on one clock instead of computing, and has no collectives of its own."""
    one_clock = replace(workload, host=None, busy_share=0.0, exchanges=(), ddp_costs=None, microbatch_s=None)
    if workload.host is None or not one_clock.compute_s:
        return one_clock
    return one_clock.scaled(compute_speed=one_clock.compute_s / workload.compute_s)  # with the waits for the host


def replay_job(workload: Workload, *, on_meta: bool = False) -> Job:
    """With `on_meta` its weights take no memory, and only a twin of it can run."""
    device = current_device()
    needed_bytes = 0 if on_meta else 3 * workload.size_bytes  # weights, gradients and buckets
    way_out = "replay it on the cluster that it is meant for"
    check_memory(device, needed_bytes, f"replaying {workload.name!r} on each rank", way_out)
    model = ReplayModel(workload, device, on_meta=on_meta)
    elementwise = workload.optimizer is None or workload.optimizer.elementwise
    optimizer = PacedOptimizer(model, model.workload.optimizer_s, elementwise=elementwise)
    return Job(
        model,
        model.step,
        optimizer=optimizer if workload.optimizer_s else None,
        accumulation_steps=workload.accumulation_steps,
        max_grad_norm=(workload.max_grad_norm or 1.0) if workload.clips else None,
        ddp_kwargs=workload.ddp_kwargs,
    )


def memory_bytes_of(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def check_memory(device: torch.device, needed_bytes: int, what: str, way_out: str) -> None:
    """Refuses work that needs more than all of the device's memory, before the system kills a rank over it."""
    if needed_bytes > (total_bytes := memory_bytes_of(device)):
        raise InputError(
            f"{what} takes at least {format_bytes(needed_bytes)}, and this {'GPU' if device.type == 'cuda' else 'host'}"
            f" has {format_bytes(int(total_bytes))}; {way_out}"
        )

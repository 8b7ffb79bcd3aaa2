"""Random numbers for sharded tensors: the first rank's, as one process would draw them.

Stock DTensors draw each shard by itself, which on the CPU makes all shards equal under equal seeds, and on CUDA
overwrites every rank's generator with the first one's. Here each rank draws one whole tensor at a time and keeps its
part. Its own generator advances as it would under DDP.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ddpsim_torch.base.fsdp_internals import TRUNC_NORMAL, handle_operators, local_of
from ddpsim_torch.base.torch_internals import tree_map_only
from ddpsim_torch.runtime.fsdp.state import is_ours, own_rows, shard_like
from ddpsim_torch.runtime.replicas import naming_a_lost_rank

_OPERATORS = (
    *("normal_", "uniform_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
    *("rand_like", "randn_like", "randint_like", "normal", "bernoulli", "native_dropout"),
)
_INITIALIZERS = (TRUNC_NORMAL, "orthogonal_", "sparse_", "eye_", "dirac_")
"""Those of `nn.init` that look across the rows that they fill."""


@functools.cache
def draw_whole_tensors() -> None:
    packets = [getattr(torch.ops.aten, name) for name in _OPERATORS]
    overloads = [getattr(packet, each) for packet in packets for each in packet.overloads() if "out" not in each]
    handle_operators(overloads, is_ours, _run_operator)
    for name in _INITIALIZERS:
        setattr(nn.init, name, _filling_whole(getattr(nn.init, name)))


def _run_operator(operator: Any, args: Any, kwargs: Any) -> Any:
    """Each element of the result depends only on the same element of the operands, so other ranks' may be zeros."""
    like = next(each for each in args if isinstance(each, DTensor))

    def padded(tensor: DTensor) -> Tensor:
        if not tensor.placements[-1].is_shard(0):
            return tensor.full_tensor()
        whole = local_of(tensor).new_zeros(tensor.shape)
        own_rows(whole, tensor.device_mesh).copy_(local_of(tensor))
        return whole

    wholes = tree_map_only(DTensor, padded, args)
    device = torch.device(kwargs.get("device") or local_of(like).device)
    drawn = _as_on_first_rank(lambda: operator(*wholes, **kwargs), like.device_mesh, device, kwargs.get("generator"))
    if drawn is wholes[0]:
        return args[0].copy_(shard_like(drawn, args[0])) if not drawn.is_meta else args[0]
    return tree_map_only(Tensor, lambda each: shard_like(each, like), drawn)


def _filling_whole(initialize: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(initialize)
    def fill(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(tensor):
            return initialize(tensor, *args, **kwargs)
        if not tensor.is_meta:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            given = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None)
            _as_on_first_rank(lambda: initialize(whole, *args, **kwargs), tensor.device_mesh, whole.device, given)
            with torch.no_grad():
                tensor.copy_(shard_like(whole, tensor))
        return tensor

    return fill


def _as_on_first_rank(
    draw: Callable[[], Any], mesh: DeviceMesh, device: torch.device, generator: torch.Generator | None
) -> Any:
    if device.type == "meta" or torch.compiler.is_compiling():
        return draw()
    if generator is None:
        index = torch.cuda.current_device() if device.type == "cuda" and device.index is None else device.index
        generator = torch.cuda.default_generators[index] if device.type == "cuda" else torch.default_generator
    own = generator.get_state()
    first = own.to(mesh.device_type, copy=True)
    with naming_a_lost_rank():
        for dim in range(mesh.ndim):
            dist.broadcast(first, group=mesh.get_group(dim), group_src=0)
    drawn = draw()
    if not torch.equal(own, first := first.cpu()):
        advanced = generator.get_state()
        generator.set_state(first)
        drawn = draw()
        generator.set_state(advanced)
    return drawn

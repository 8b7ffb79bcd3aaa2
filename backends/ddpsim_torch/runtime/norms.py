"""Clipping by one global norm, however the gradients are spread over the ranks.

In deterministic mode the norm must not depend on where tensors are cut. So squares are added by a fixed tree within
short blocks that no strategy cuts, and the blocks' sums are added exactly, as integers, which any order does alike.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddpsim_torch.base.parameters import in_memory_order
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.sums.eager import as_real, summing_type
from ddpsim_torch.runtime.replicas import naming_a_lost_rank

Share = tuple[Tensor, Tensor]
"""A parameter, and this rank's part of its gradient as a vector."""

ALIGNMENT_ELEMENTS = 64
"""Sharded tensors are cut only at multiples of this. Any other cut would also move elements between the vector
loop of an optimizer's kernel and its scalar remainder, which round differently."""
_BATCH_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}
"""Enough to make few calls, and little enough to need little memory."""
_EXPONENTS = 2048
_LOW_BITS = 26
_LANES = {"cpu": 1, "cuda": 64}
"""Copies of the counters, so that a GPU's atomic additions seldom meet."""


def clip_whole_gradients(parameters: Sequence[Tensor], max_norm: float, *, exact: bool) -> Tensor:
    """For gradients that are the same on every rank."""
    pairs = [(each, gradient) for each in parameters if (gradient := each.grad) is not None]
    if not exact or not pairs:
        return nn.utils.clip_grad_norm_(parameters, max_norm)
    norm = exact_norm([(each, in_memory_order(gradient, each)) for each, gradient in pairs], pairs[0][0].device, None)
    return scale(
        [gradient for _, gradient in pairs], norm, [each for each in parameters if each.requires_grad], max_norm
    )


def scale(gradients: list[Tensor], norm: Tensor, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
    """Clips the gradients by the norm, and returns it in a dtype that all ranks derive from the parameters."""
    is_double = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in parameters)
    norm = norm if is_double else norm.float()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    # Only the CPU can look at the factor without waiting.
    if gradients and max_norm != math.inf and (factor.is_cuda or factor != 1):
        torch._foreach_mul_(gradients, factor)
    return norm


def norm_of_shares(shares: Sequence[Share], communicator: Communicator, deterministic: bool) -> Tensor:
    """The norm of gradients of which each element is on one of the communicator's ranks."""
    if deterministic:
        return exact_norm(shares, communicator.device, communicator.group)
    return quick_norm([gradient for _, gradient in shares], communicator)


def quick_norm(gradients: Sequence[Tensor], communicator: Communicator) -> Tensor:
    by_type = defaultdict(list)
    for gradient in gradients:
        by_type[as_real(gradient).dtype].append(as_real(gradient))
    squares = torch.zeros(1, dtype=torch.float64, device=communicator.device)
    for dtype, tensors in by_type.items():
        squares += torch.stack(torch._foreach_norm(tensors, 2, dtype=summing_type(dtype))).double().square().sum()
    with naming_a_lost_rank():
        communicator.all_reduce(squares).wait()
    return squares[0].sqrt()


def exact_norm(shares: Sequence[Share], device: torch.device, group: dist.ProcessGroup | None) -> Tensor:
    """The norm in float64 over all the group's shares, or with None over this rank's alone."""
    # For each binary exponent, the sums of the high and of the low bits of the significands that have it.
    counters = torch.zeros(2, _LANES[device.type] * _EXPONENTS, dtype=torch.int64, device=device)
    for sums in _block_sums(shares, device):
        bits = sums.double().view(torch.int64)
        exponents = (bits >> 52) & (_EXPONENTS - 1)
        significands = (bits & (2**52 - 1)) | (exponents.clamp(max=1) << 52)
        if _LANES[device.type] > 1:
            exponents += torch.arange(len(bits), device=device) % _LANES[device.type] * _EXPONENTS
        counters[0].index_add_(0, exponents, significands >> _LOW_BITS)
        counters[1].index_add_(0, exponents, significands & (2**_LOW_BITS - 1))
        counters[1, _EXPONENTS - 1] += bits.view(torch.float64).isnan().sum()
    counters = counters.view(2, -1, _EXPONENTS).sum(1)
    if group is not None:
        with naming_a_lost_rank():
            dist.all_reduce(counters, group=group)
    high, low = counters.double()
    powers = (torch.arange(_EXPONENTS - 1, device=device).clamp(min=1) << 52).view(torch.float64)
    total: Tensor = ((high[:-1] * 2.0**_LOW_BITS + low[:-1]) * 2.0**-52 * powers).sum()
    # The last exponent is that of infinities and NaNs, and only a NaN counts in its low bits.
    return total.sqrt().masked_fill(high[-1] > 0, math.inf).masked_fill(low[-1] > 0, math.nan)


def _block_sums(shares: Sequence[Share], device: torch.device) -> Iterator[Tensor]:
    """A block divides both the sharded step's alignment and the tensor's rows, between which FSDP cuts."""
    limit = _BATCH_ELEMENTS[device.type]
    batches: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
    filled: dict[tuple[int, torch.dtype], int] = defaultdict(int)
    for parameter, gradient in shares:
        values = as_real(gradient).view(-1)
        kind = (math.gcd(ALIGNMENT_ELEMENTS, math.prod(parameter.shape[1:])), values.dtype)
        for part in values.split(limit):
            batches[kind].append(part)
            filled[kind] += len(part)
            if filled[kind] >= limit:
                filled[kind] = 0
                yield _sums_of_squares(batches.pop(kind), kind[0])
    for (block, _), parts in batches.items():
        yield _sums_of_squares(parts, block)


def _sums_of_squares(parts: list[Tensor], block: int) -> Tensor:
    values = torch.cat(parts).to(summing_type(parts[0].dtype)).view(-1, block)
    values.mul_(values)
    while block > 1:
        block //= 2
        values = values[:, :block] + values[:, block:]
    return values.view(-1)

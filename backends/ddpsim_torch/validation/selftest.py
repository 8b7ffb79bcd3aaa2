"""`ddpsim selftest`: checks the determinism guarantees on the ranks that it is started on."""

import copy
import hashlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpsim.errors import DdpsimWarning
from ddpsim.units import MIB
from ddpsim_torch.base.devices import current_device, device_name
from ddpsim_torch.base.groups import from_all_ranks, require_group
from ddpsim_torch.base.progress import report_progress
from ddpsim_torch.comm.communicator import Algorithm, Communicator, all_reduce
from ddpsim_torch.comm.executors import backend_name, resolved_group
from ddpsim_torch.comm.nodes import place_in
from ddpsim_torch.comm.sums.reference import CANONICAL_NANS, reference_reduction
from ddpsim_torch.runtime.ddp.runtime import install_hook
from ddpsim_torch.runtime.microbatches.loop import keyed_randomness, microbatches
from ddpsim_torch.validation.samples import PERIOD, GivenGradients, awkward_values, repeated, same_bytes

_LARGEST_BYTES = {"cpu": 8 * MIB, "cuda": 512 * MIB}
"""Several chunks on a few ranks, and seconds on a slow link."""
_STEPS = 3
"""DDP's first layout, and two steps of its rebuilt one."""
_DIGEST_MICROBATCHES = 1030
"""The same for every cluster, so that digests can be compared. Few world sizes divide it."""

Cases = Iterator[tuple[str, bool]]
"""What was tried, and whether it held. All ranks run every case, so that a failure never parts them."""


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True, kw_only=True)
class SelftestReport:
    world_size: int
    backend: str
    device: str
    checks: tuple[Check, ...]
    passed: bool
    digest: str = ""
    """Of a small model's gradients. It depends on the kernels, and not on the number of ranks, up to 1030 of them."""


def selftest() -> SelftestReport:
    """All ranks of the initialised process group call it, and get the same verdicts."""
    require_group("selftest")
    group, device = resolved_group(None), current_device()
    node_size = place_in(group, device).node_size
    within_nodes = f", within nodes of {node_size} ranks first" if node_size > 1 else ""
    trials: dict[str, Callable[[torch.device], Cases]] = {
        "one-shot all-reduce equals the reference": partial(_all_reduces, "one_shot"),
        f"two-shot all-reduce equals the reference{within_nodes}": partial(_all_reduces, "two_shot"),
        "reduce-scatter and all-gather of uneven shards equal the reference": _shards,
        "gradients equal the reference under every bucket plan": _bucket_plans,
        "microbatches give the gradients of one rank": _microbatches,
    }
    if device.type == "cuda":
        trials["the host never waits for the GPU"] = _host_synchronisations
    checks = []
    for done, (name, trial) in enumerate(trials.items(), start=1):
        checks.append(_judged(name, trial(device)))
        report_progress("selftest", done, len(trials))
    return SelftestReport(
        world_size=group.size(),
        backend=backend_name(group, device) or str(dist.get_backend()),
        device=device_name(device),
        checks=tuple(checks),
        passed=all(check.passed for check in checks),
        digest=_digest(device),
    )


def _judged(name: str, cases: Cases) -> Check:
    outcomes = list(cases)
    first_failures = from_all_ranks(next((case for case, held in outcomes if not held), None))
    if failing := [rank for rank, case in enumerate(first_failures) if case]:
        detail = f"failed on {len(failing)} of {len(first_failures)} ranks; on rank {failing[0]} first for "
        return Check(name=name, passed=False, detail=f"{detail}{first_failures[failing[0]]}")
    return Check(name=name, passed=True, detail=f"{len(outcomes)} cases on every rank")


def _own_and_reduced(dtype: torch.dtype, device: torch.device, *, seed: int = 0, mean: bool) -> tuple[Tensor, Tensor]:
    """The reference is computed on the CPU, so a GPU's arithmetic is checked too."""
    contributions = [awkward_values(rank, dtype, seed) for rank in range(dist.get_world_size())]
    return contributions[dist.get_rank()].to(device), reference_reduction(contributions, mean=mean).to(device)


def _all_reduces(algorithm: Algorithm, device: torch.device) -> Cases:
    # One-shot sends the whole tensor to every peer.
    largest_bytes = _LARGEST_BYTES[device.type] // (dist.get_world_size() if algorithm == "one_shot" else 1)
    for dtype in CANONICAL_NANS:
        own, expected = _own_and_reduced(dtype, device, mean=False)
        for length in (1, PERIOD, largest_bytes // dtype.itemsize + 1):
            total = all_reduce(repeated(own, length), algorithm=algorithm)
            yield f"{length} elements of {dtype}", same_bytes(total, repeated(expected, length))


def _shards(device: torch.device) -> Cases:
    communicator, ranks = Communicator(None, device), range(dist.get_world_size())
    share = _LARGEST_BYTES[device.type] // (8 * len(ranks))
    layouts = {
        "even": [share for _ in ranks],
        "uneven and empty": [(rank + 2) % 3 * (share // 2 + 1) for rank in ranks],
    }
    for dtype, (layout, sizes) in product((torch.float32, torch.bfloat16), layouts.items()):
        own, expected = _own_and_reduced(dtype, device, mean=True)
        flat = repeated(own, sum(sizes))
        communicator.reduce_scatter(flat, sizes, count=len(ranks)).wait()
        communicator.all_gather(flat, sizes).wait()
        yield f"{layout} shards of {dtype}", same_bytes(flat, repeated(expected, sum(sizes)))


def _bucket_plans(device: torch.device) -> Cases:
    dtypes = (torch.float32, torch.bfloat16)
    tensors = list(product((7, PERIOD, MIB // 4 + 1), dtypes))
    names = [f"weights.{index}" for index in range(len(tensors))]
    plans: dict[str, tuple[float | None, list[list[str]] | None]] = {
        "DDP's default buckets": (None, None),
        "one bucket for each tensor": (1 / MIB, None),
        "regrouped buckets": (1 / MIB, [names[2::2], names[3::2], names[1:2], names[:1]]),
    }
    for plan, (cap_mb, groups) in plans.items():
        model = GivenGradients([torch.empty(length, dtype=dtype, device=device) for length, dtype in tensors])
        ddp = DistributedDataParallel(model, bucket_cap_mb=cap_mb)
        install_hook(ddp, deterministic=True, groups=groups)
        for step in range(_STEPS):
            periods = {dtype: _own_and_reduced(dtype, device, seed=step, mean=True) for dtype in dtypes}
            ddp.zero_grad()
            ddp([repeated(periods[dtype][0], length) for length, dtype in tensors]).backward()
            held = all(same_bytes(p.grad, repeated(periods[p.dtype][1], len(p))) for p in model.weights)
            yield f"{plan} in step {step}", held


def _microbatches(device: torch.device) -> Cases:
    """Each rank also computes every microbatch itself, so this fails where the ranks' kernels give different bits."""
    alone, ddp = _small_models(device)
    size = dist.get_world_size()
    # The awkward totals come when DDP's buckets are final, and so their pieces go ahead.
    for step, total in enumerate((3 * size + 1, 4 * size, 3 * size, 3 * size + 1)):
        _accumulate(ddp, total, step, device)
        leaves = []
        for index in range(total):
            with keyed_randomness((0, step, index), _gpus(device)):
                leaves.append(torch.autograd.grad(_loss(alone, device), list(alone.parameters())))
        for (name, parameter), own in zip(ddp.module.named_parameters(), zip(*leaves, strict=True), strict=True):
            case = f"{name} of {total} microbatches; do all ranks have the same hardware, libraries and thread count?"
            yield case, same_bytes(parameter.grad, reference_reduction(own, mean=True))


def _digest(device: torch.device) -> str:
    _, ddp = _small_models(device)
    _accumulate(ddp, max(_DIGEST_MICROBATCHES, dist.get_world_size()), 0, device)
    gradients = torch.cat([parameter.grad.view(-1) for parameter in ddp.parameters() if parameter.grad is not None])
    return hashlib.sha256(gradients.cpu().numpy().tobytes()).hexdigest()[:16]


def _small_models(device: torch.device) -> tuple[nn.Module, DistributedDataParallel]:
    with keyed_randomness((0, 0, 0), _gpus(device)):
        alone = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.25), nn.Linear(64, 8)).to(device)
    ddp = DistributedDataParallel(copy.deepcopy(alone))
    install_hook(ddp, deterministic=True)
    return alone, ddp


def _accumulate(ddp: DistributedDataParallel, total: int, step: int, device: torch.device) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DdpsimWarning)  # these splits are meant to be awkward
        indices = microbatches(ddp, total, step=step)
    for _ in indices:
        _loss(ddp, device).backward()


def _loss(model: nn.Module, device: torch.device) -> Tensor:
    output: Tensor = model(torch.randn(4, 32, device=device))
    return output.square().mean()


def _gpus(device: torch.device) -> list[int]:
    return [device.index] if device.type == "cuda" else []


def _host_synchronisations(device: torch.device) -> Cases:
    communicator = Communicator(None, device)
    calls: dict[str, Callable[[Tensor], Tensor]] = {
        "all-reduce": all_reduce,
        "bucket": lambda t: communicator.all_reduce(t).wait(),
    }
    mode = torch.cuda.get_sync_debug_mode()
    for (name, call), length in product(calls.items(), (PERIOD, 16 * MIB)):
        flat = torch.ones(length, dtype=torch.bfloat16, device=device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                call(flat)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        yield f"{name} of {length} elements", not any("called a synchronizing" in str(w.message) for w in caught)

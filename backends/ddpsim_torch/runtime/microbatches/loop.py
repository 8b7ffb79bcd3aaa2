"""`ddpsim.microbatches`: gradient accumulation whose bits do not depend on the number of ranks."""

import hashlib
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ddpsim.costs.microbatch_split import Split, split_microbatches
from ddpsim.data.checks import check_count
from ddpsim.errors import InputError, warn
from ddpsim_torch.base.torch_internals import uncompiled
from ddpsim_torch.base.training_state import clear_gradients
from ddpsim_torch.runtime.base import AnyRuntime, runtime_of
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation

MAX_KEY = 2**64 - 1


@dataclass
class _History:
    """What one model's earlier loops left."""

    next_step: int = 0
    has_run: bool = False
    totals: set[int] = field(default_factory=set)
    last_loop: weakref.ref[Generator[int, None, None]] | None = None


_histories: weakref.WeakKeyDictionary[AnyRuntime, _History] = weakref.WeakKeyDictionary()


def microbatches(ddp: nn.Module, total: int, *, step: int | None = None, seed: int = 0) -> Iterator[int]:
    """Yields this rank's share of the indices 0 to `total` - 1, for one optimizer step.

    Gradients start cleared. The loop's body runs one forward and one backward on an undivided loss. Afterwards each
    gradient is the mean over all `total` microbatches, with the same bits on any number of ranks up to `total`, under
    the strategies "ddp" and "sharded". A loop that is left early leaves the gradients cleared.

    A rank's indices are consecutive. Where their number is not a power of two they may come in another order, and
    ranks may get different numbers of them, so the body must not communicate between ranks itself.

    Args:
        ddp: What `prepare` or `wrap` returned, with `deterministic=True`.
        total: The microbatches of one optimizer step, over all ranks.
        step: By default it counts this model's completed loops from 0, or on from the last one given. A resumed job
            passes its own.
        seed: Inside the body torch's random numbers depend only on it, `step` and the index, and are restored after.

    Example:
        >>> for index in ddpsim.microbatches(module, 32, step=step):
        ...     module(batches[index]).mean().backward()
        >>> optimizer.step()
    """
    ddp = uncompiled(ddp)
    runtime = _checked_runtime(ddp)
    split = split_microbatches(total, runtime.group.size())
    _check_can_accumulate(ddp, split)
    check_count("seed", seed, high=MAX_KEY)
    if step is not None:
        check_count("step", step, high=MAX_KEY)
    history = _histories.setdefault(runtime, _History())
    if split.total not in history.totals and runtime.group.rank() == 0 and (advice := split.advice()):
        warn(advice)
    history.totals.add(split.total)
    if history.last_loop and (abandoned := history.last_loop()):
        abandoned.close()
    loop = _loop(ddp, runtime, history, split, history.next_step if step is None else int(step), int(seed))
    history.last_loop = weakref.ref(loop)
    return loop


def _checked_runtime(module: nn.Module) -> AnyRuntime:
    runtime = runtime_of(module)
    if runtime is not None and not runtime.runs_microbatches:
        raise InputError(
            f'microbatches cannot run under strategy "{runtime.settings.strategy}", where ranks cannot run different '
            'numbers of microbatches; use strategy "sharded" or "ddp"'
        )
    if runtime is None or not runtime.settings.deterministic:
        raise InputError(
            f"microbatches needs deterministic mode, which this {type(module).__name__} is not in; pass the result "
            "of ddpsim.wrap(model, deterministic=True), or of ddpsim.prepare(model, optimizer, deterministic=True)"
        )
    return runtime


def _check_can_accumulate(module: nn.Module, split: Split) -> None:
    if split.most > 1 and isinstance(module, DistributedDataParallel):
        if module.static_graph:
            raise InputError(
                "DDP cannot start accumulating under static_graph (pytorch#143580); leave static_graph out"
            )
        if module.skip_all_reduce_unused_params:
            raise InputError("skip_all_reduce_unused_params would drop earlier microbatches' gradients; leave it out")
    ranks = len(split.pieces)
    if split.total % ranks:
        for name, layer in module.get_submodule("module").named_modules():
            if isinstance(layer, nn.SyncBatchNorm) and layer.training:
                raise InputError(
                    f"{name!r} is a SyncBatchNorm, which needs all ranks to run the same number of microbatches, but "
                    f"total is {split.total} on {ranks} ranks; use a multiple of {ranks}, or GroupNorm or LayerNorm"
                )


@contextmanager
def _warning_of_changed_buffers(model: nn.Module) -> Iterator[None]:
    """Goes around one microbatch of the first rank, whose buffers no broadcast changes."""
    before = {name: buffer.to("cpu", copy=True) for name, buffer in model.named_buffers() if not buffer.is_sparse}
    yield
    for name, buffer in model.named_buffers():
        old = before.get(name)
        if old is not None and old.shape == buffer.shape and not old.isclose(buffer.to(old), 0, 0, True).all():
            warn(
                f"forward updates the buffer {name!r} from the microbatches that each rank sees, as under DDP, so it "
                "and what is computed from it will differ between world sizes; use GroupNorm or LayerNorm, or freeze it"
            )
            return


def _loop(
    module: nn.Module, runtime: AnyRuntime, history: _History, split: Split, step: int, seed: int
) -> Generator[int, None, None]:
    parameters, rank = list(runtime.parameters.values()), runtime.group.rank()
    gpus = sorted({parameter.device.index for parameter in parameters if parameter.is_cuda})
    accumulation = Accumulation(parameters, split, rank, runtime.bucket_layouts())
    backwards_before = runtime.backward_count
    indices = split.indices(rank)
    index = next(indices)
    clear_gradients(parameters)
    try:
        for following in indices:
            with keyed_randomness((seed, step, index), gpus), runtime.no_sync():
                yield index
            if all(parameter.grad is None for parameter in parameters):
                raise _misused(index, 0)
            accumulation.take_gradients()
            index = following
        runtime.reduce_through(accumulation if split.most > 1 else None)
        finds_unused = isinstance(module, DistributedDataParallel) and module.find_unused_parameters
        stood_in = accumulation.used_parameters() if finds_unused else []
        watching = _warning_of_changed_buffers(runtime.model) if rank == 0 and not history.has_run else nullcontext()
        history.has_run = True
        with keyed_randomness((seed, step, index), gpus), _zeros_until_used(stood_in), watching:
            yield index
        if runtime.backward_count != backwards_before + 1:
            raise _misused(index, runtime.backward_count - backwards_before)
    finally:
        runtime.reduce_through(None)
        if runtime.backward_count == backwards_before + 1:
            history.next_step = step + 1
        else:
            accumulation.close()
            clear_gradients(parameters)  # one rank's unreduced gradients would make the replicas diverge


def _misused(index: int, backward_count: int) -> InputError:
    return InputError(
        f"microbatch {index} ran backward through the wrapped model {backward_count} times; run one forward and one "
        "backward in the loop's body, without no_sync or zero_grad"
    )


@contextmanager
def keyed_randomness(key: tuple[int, int, int], gpus: Sequence[int]) -> Iterator[None]:
    """Seeds torch from (seed, step, index) on the CPU and on these GPUs, and restores it afterwards."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    generators = [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]
    with ExitStack() as restore:
        for place, generator in enumerate(generators):
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed((int.from_bytes(digest[:8], "big") + place) & MAX_KEY)
        yield


@contextmanager
def _zeros_until_used(parameters: Sequence[Tensor]) -> Iterator[None]:
    """DDP insists on a gradient for whatever an earlier microbatch used, even if the last one does not use it.

    The zeros give way to a real gradient instead of being added to it, which would turn -0 into +0.
    """
    standing = set(parameters)

    def give_way(parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and parameter in standing:
            standing.remove(parameter)
            parameter.grad = None

    with ExitStack() as handles:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
            handles.enter_context(parameter.register_hook(partial(give_way, parameter)))
        yield

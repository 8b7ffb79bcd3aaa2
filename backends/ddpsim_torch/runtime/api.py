"""`prepare`, `wrap`, `clip_grad_norm_` and `full_state`: the calls of a training script, alike under every strategy."""

import math
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.parallel import DistributedDataParallel

from ddpsim.data.checks import check_choice, check_number, check_type
from ddpsim.data.plan import Plan
from ddpsim.data.settings import Bucketing, Compression
from ddpsim.errors import InputError
from ddpsim.strategies import parse_settings
from ddpsim_torch.base.compilation import named_as_in
from ddpsim_torch.base.devices import on_device_of
from ddpsim_torch.base.groups import from_rank, group_in, placement_in, require_group
from ddpsim_torch.base.parameters import gradients_of
from ddpsim_torch.base.torch_internals import names_ignored_by_ddp, uncompiled
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.runtime.base import AnyRuntime, agreed, runtime_of
from ddpsim_torch.runtime.checkpoints import State, model_state, on_cpu, without_compile_prefixes
from ddpsim_torch.runtime.ddp.runtime import runtime_around, wrap_by
from ddpsim_torch.runtime.norms import clip_whole_gradients
from ddpsim_torch.runtime.registry import RUNTIMES, runtime_class


def prepare(
    model: nn.Module,
    optimizer: optim.Optimizer,
    plan: Plan | None = None,
    *,
    strategy: str | None = None,
    deterministic: bool | None = None,
    **keywords: Any,
) -> tuple[Any, optim.Optimizer]:
    """Sets a model and its optimizer up for a plan, and returns the module and the optimizer to train with.

    All ranks call it, with the same plan, and all start from the first rank's weights. The loop then gives stock DDP's
    result under every strategy, up to rounding. What a strategy cannot train alike is refused with an `InputError`, on
    all ranks and before anything has changed. The optimizer is the one that was given, with its groups, its state and
    its schedulers.

    Args:
        model: The plain module, on its device.
        optimizer: An optimizer over the model's parameters.
        plan: From `ddpsim.plan`, `advise` or `Plan.load`. Without one, the strategy runs with its defaults.
        strategy: `"ddp"`, `"sharded"` or `"fsdp"`. By default the plan's, or else `"ddp"`.
        deterministic: Sums gradients in a fixed order, so that their bits depend on neither plan nor strategy.
        **keywords: The strategy's settings, as `ddpsim.plan` takes them, which override the plan's: for example
            `bucket_cap_mb`, `compression`, `param_dtype` or `broadcast_buffers`. `process_group` names the ranks.

    Example:
        >>> module, optimizer = ddpsim.prepare(model, optimizer, ddpsim.Plan.load("plan.json"))
        >>> module(batch).sum().backward()
        >>> optimizer.step()
    """
    plan, placement = named_as_in(model, plan), placement_in(keywords)

    def checked() -> tuple[AnyRuntime, object]:
        _check_unprepared(model, optimizer)
        if plan is not None:
            check_type("plan", plan, Plan)
            plan.check_fits(gradients_of(model))
        given = keywords | {"deterministic": deterministic}
        settings = parse_settings(strategy, given, planned=plan.settings if plan else None)
        runtime = runtime_class(settings)(model, settings, plan, placement)
        require_group("prepare")
        return runtime, (settings.strategy, runtime.check(optimizer))

    with on_device_of(model):
        runtime = agreed(checked, "prepare", group_in(placement))
        return runtime.attach(runtime.start(optimizer)), optimizer


def wrap(
    model: nn.Module,
    plan: Plan | None = None,
    *,
    deterministic: bool | None = None,
    bucketing: Bucketing | None = None,
    compression: Compression | None = None,
    **ddp_kwargs: Any,
) -> DistributedDataParallel:
    """A real DistributedDataParallel that runs a DDP plan. It is `prepare` for a script that stays with DDP.

    All ranks call it, with the same plan. A plan for another model, or one that differs between ranks, is refused on
    every rank. If DDP later builds other buckets than planned, that warns and training goes on.

    Args:
        model: The plain module, on its device.
        plan: A plan for the `"ddp"` strategy. The keywords below override its own.
        deterministic: Sums gradients in a fixed order, so that their bits do not depend on the buckets.
        bucketing: `"fine"` lets gradients of several dtypes travel in the order in which they are ready.
        compression: `"fp16"` or `"bf16"`, the dtype in which gradients travel.
        **ddp_kwargs: DistributedDataParallel's own, such as `device_ids` or `find_unused_parameters`.

    Example:
        >>> ddp = ddpsim.wrap(model, ddpsim.Plan.load("plan.json"), device_ids=[local_rank])
    """
    modes = {"deterministic": deterministic, "bucketing": bucketing, "compression": compression}
    return wrap_by(None, model, plan, ddp_kwargs | modes)


def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients so that their 2-norm is at most `max_norm`, and returns the norm that they had.

    All ranks call it, between backward and `optimizer.step()`. The formula is that of `torch.nn.utils.clip_grad_norm_`.
    In deterministic mode the bits depend on neither plan, strategy nor world size.

    Args:
        module: What `prepare` or `wrap` returned, and not its parameters.
        max_norm: The largest norm. With `math.inf`, the norm is only measured.

    Example:
        >>> loss.backward()
        >>> norm = ddpsim.clip_grad_norm_(module, 1.0)
        >>> optimizer.step()
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module is a {type(module).__name__}; give the module that prepare returned, not parameters")
    max_norm = float(max_norm) if isinstance(max_norm, Tensor) else max_norm
    check_number("max_norm", max_norm, high=math.inf)
    with torch.no_grad():
        if runtime := runtime_of(module):
            return runtime.clip_grad_norm_(max_norm)
        return clip_whole_gradients(list(module.parameters()), max_norm, exact=False)


def full_state(module: nn.Module, optimizer: optim.Optimizer, *, rank0_only: bool = False) -> State | None:
    """The `"model"` and the `"optimizer"` as one plain process would save them, as copies on the CPU.

    All ranks call it. The result resumes under any strategy and on any number of ranks: give each part to
    `load_state_dict`, before or after `prepare`. Buffers are the first rank's.

    Args:
        module: What `prepare` or `wrap` returned.
        optimizer: Its optimizer.
        rank0_only: The other ranks get None, and never hold the whole state.

    Example:
        >>> if state := ddpsim.full_state(module, optimizer, rank0_only=True):
        ...     torch.save(state, "checkpoint.tmp")
        ...     os.replace("checkpoint.tmp", "checkpoint.pt")
    """
    if not isinstance(module, nn.Module) or not isinstance(optimizer, optim.Optimizer):
        raise InputError(
            f"full_state got a {type(module).__name__} and a {type(optimizer).__name__}; "
            "give it the module and the optimizer that prepare returned"
        )
    check_choice("rank0_only", rank0_only, (False, True))
    runtime = runtime_of(module) or runtime_around(uncompiled(module))
    if runtime is None:  # a plain model, in one process or on each rank
        if rank0_only and torch.distributed.is_initialized() and torch.distributed.get_rank():
            return None
        state = model_state(uncompiled(module), keep=True)
        return {"model": without_compile_prefixes(state), "optimizer": on_cpu(optimizer.state_dict())}
    model, keep = runtime.model, not rank0_only or runtime.group.rank() == 0
    with on_device_of(model):
        state = runtime.model_state(keep=keep)
        if not rank0_only:  # each rank's last forward has updated its own running statistics
            buffers = dict(model.named_buffers(remove_duplicate=False)).keys() - names_ignored_by_ddp(model)
            state.update(from_rank({name: state[name] for name in state if name in buffers}, 0, runtime.group))
        optimizer_state = runtime.optimizer_state(optimizer, keep=keep)
    return {"model": without_compile_prefixes(state), "optimizer": optimizer_state} if keep else None


def _check_unprepared(model: object, optimizer: object) -> None:
    runtime = runtime_of(model)
    is_wrapper = runtime is not None and runtime.model is not runtime.module
    if not isinstance(model, nn.Module) or isinstance(uncompiled(model), DistributedDataParallel) or is_wrapper:
        raise InputError(f"model is a {type(model).__name__}; give prepare the plain torch.nn.Module")
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(f"optimizer is a {type(optimizer).__name__}; give prepare a torch.optim.Optimizer")
    if runtime or any(each.holds(model, optimizer) for each in RUNTIMES.values()):
        raise InputError(
            "the model or the optimizer is prepared already; to change strategy, load ddpsim.full_state(module, "
            "optimizer) into a new model and optimizer, and prepare those"
        )
    if not any(parameter.requires_grad for parameter in set(model.parameters()) & set(optimized_tensors(optimizer))):
        gradients_of(model)  # refuses a model with nothing to train
        raise InputError("the optimizer holds none of the model's trainable parameters; build it from this model's")

"""The `"sharded"` strategy under `prepare`: what it refuses, and the module that it returns."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim

from ddpsim.data.buckets import bucket_names
from ddpsim.data.plan import Plan
from ddpsim.errors import InputError, warn
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim_torch.base.devices import device_of
from ddpsim_torch.base.live_ddp import is_under_sharded_step
from ddpsim_torch.base.parameters import ddp_parameters, gradients_of
from ddpsim_torch.base.sharding_internals import DdpWithoutReducer
from ddpsim_torch.base.torch_internals import names_ignored_by_ddp
from ddpsim_torch.base.training_state import is_shardable, optimized_tensors
from ddpsim_torch.comm.peers import why_unreachable
from ddpsim_torch.runtime.base import Layout, LayoutVerdict, ObservedStep, Runtime
from ddpsim_torch.runtime.checkpoints import State
from ddpsim_torch.runtime.graph_cuts import cut_graphs
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout
from ddpsim_torch.runtime.norms import exact_norm, scale
from ddpsim_torch.runtime.replicas import check_shardable
from ddpsim_torch.runtime.sharded.optimizer import own_gradient
from ddpsim_torch.runtime.sharded.ownership import aliases
from ddpsim_torch.runtime.sharded.proxies import ShardedTensor
from ddpsim_torch.runtime.sharded.step import Group, ShardedStep, live_steps


class ShardedDataParallel(DdpWithoutReducer):
    """What `prepare` returns for the sharded strategy: a DistributedDataParallel whose reducer is the sharded step."""

    step: ShardedStep

    def wait_for_weights(self) -> None:
        """Needed only before weights are read through a raw pointer."""
        self.step.weights.wait()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy, such as a moving average, has the same names and communicates nothing."""
        return _CopiedWrapper, (self.module,)


class _CopiedWrapper(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class ShardedRuntime(Runtime[ShardedSettings]):
    shards_optimizer = starts_with_update = runs_microbatches = True

    @classmethod
    def holds(cls, model: nn.Module, optimizer: optim.Optimizer) -> bool:
        def is_held() -> bool:
            return is_under_sharded_step(model) or any(step.optimizer is optimizer for step in live_steps)

        if is_held():
            gc.collect()  # a step that nobody holds any more refers to itself
        return is_held()

    def check(self, optimizer: optim.Optimizer) -> object:
        shapes = check_model(self.model)
        if self.settings.param_dtype:
            _check_masters(self.model, optimizer)
        buckets = [list(group) for group in bucket_groups(self.model, self.parameters, self.plan, self.settings)]
        optimized = set(optimized_tensors(optimizer))
        held = [name for name, each in self.parameters.items() if each in optimized]
        modes = [getattr(self.settings, name) for name in (*self.settings.shown, "broadcast_buffers")]
        return modes, type(optimizer).__name__, shapes, buckets, held

    def start(self, optimizer: optim.Optimizer) -> nn.Module:
        if reason := why_unreachable(self.group):
            raise InputError(f'{reason}; set it on every host, or train with strategy="ddp"')
        if not is_shardable(optimizer):
            warn(
                f"{type(optimizer).__name__} is not known to update each tensor from that tensor alone, so every rank "
                "gets whole gradients and keeps all its state, as under DDP; only torch's own optimizers are sharded"
            )
        buffers: dict[str, Any] = {"broadcast_buffers": False} if self.settings.broadcast_buffers is False else {}
        module = ShardedDataParallel(self.model, **self.placement, **buffers)
        groups = bucket_groups(self.model, self.parameters, self.plan, self.settings)
        self._cuts = cut_graphs(
            self.model, [[*each.values()] for each in groups], deterministic=self.settings.deterministic
        )
        module.step = self._step = ShardedStep(module, optimizer, groups, self.settings)
        declared = self.plan.workload.ddp_kwargs if self.plan else {}
        self._step.reduction.usage_differs = bool(declared.get("find_unused_parameters"))
        return module

    def release(self) -> None:
        self._step.release()
        self._cuts.release()
        del self._step
        vars(self.module).clear()

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        parameters = self._step.reduction.parameters
        if not self.settings.deterministic:
            return nn.utils.clip_grad_norm_(parameters, max_norm)
        owned = [
            (parameter, own_gradient(parameter.grad, piece))
            for bucket in self._step.buckets
            for parameter, piece in zip(bucket.parameters, bucket.pieces, strict=True)
            if piece.is_mine and parameter.grad is not None
        ]
        norm = exact_norm(owned, parameters[0].device, self.group)
        return scale([each.grad for each in parameters if each.grad is not None], norm, parameters, max_norm)

    def model_state(self, *, keep: bool) -> State:
        state, masters = super().model_state(keep=keep), self._step.masters.of
        exact = {parameter: master.read().to("cpu", copy=True) for parameter, master in masters.items() if keep}
        named = self.model.named_parameters(remove_duplicate=False)
        state.update({name: exact[each] for name, each in named if name in state and each in exact})
        return state

    @property
    def backward_count(self) -> int:
        return self._step.reduction.backward_count

    def bucket_layouts(self) -> Sequence[BucketLayout]:
        return self._step.reduction.layouts

    def reduce_through(self, accumulation: Accumulation | None) -> None:
        self._step.reduction.accumulation = accumulation

    def whole_gradient(self, name: str) -> Tensor | None:
        held = self.parameters[name].grad
        return held.source.exact() if isinstance(held, ShardedTensor) else held

    def whole_weight(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        master = self._step.masters.of.get(parameter)
        return parameter.detach() if master is None else master.read().to(parameter.device)

    @contextmanager
    def observed(self) -> Iterator[ObservedStep]:
        self._step.reduction.observed = seen = ObservedStep()
        try:
            yield seen
        finally:
            self._step.reduction.observed = None
        self._step.weights.wait()

    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        if self.plan is None or self.plan.workload.detail != "names":
            return LayoutVerdict(not_checked="the plan's workload does not name its gradients")
        planned = self.plan.settings
        if not isinstance(planned, ShardedSettings) or planned.cap_kwargs != self.settings.cap_kwargs:
            return LayoutVerdict(not_checked="other bucket sizes were given than the plan's")
        ran = {frozenset(names) for names in launched}
        for bucket in self.plan.buckets:
            # The parameters that the optimizer does not hold travel apart from the rest of their bucket.
            if sum(len(names) for names in ran if names.issubset(bucket.params)) != len(bucket.params):
                return LayoutVerdict(f"The bucket of {bucket.params[0]!r} to {bucket.params[-1]!r} did not run")
        return LayoutVerdict()


def check_model(model: nn.Module) -> object:
    """Refuses a model whose weights cannot move into buckets. Returns what the ranks must agree on."""
    shapes = check_shardable(model)
    if (device := device_of(model)).type not in ("cpu", "cuda"):
        raise InputError(f"the model is on the {device.type} device; move it to the CPU or a GPU first")
    if device.type == "cuda" and any(type(each) is torch.cuda.CUDAGraph for each in gc.get_objects()):
        raise InputError("a CUDA graph may hold the addresses of the weights, which would move; capture it afterwards")
    aliases(dict(ddp_parameters(model)))
    return shapes


def _check_masters(model: nn.Module, optimizer: optim.Optimizer) -> None:
    optimized = set(optimized_tensors(optimizer))
    way_out = "leave param_dtype out, and use autocast"
    if not is_shardable(optimizer):
        raise InputError(f"{type(optimizer).__name__} cannot be sharded, so it has no master weights; {way_out}")
    for name, parameter in model.named_parameters():
        if name in names_ignored_by_ddp(model):
            raise InputError(f"{name!r} is each rank's own, so it cannot have sharded master weights; {way_out}")
        if parameter.requires_grad and parameter not in optimized:
            raise InputError(f"the optimizer does not hold {name!r}, and no other sees master weights; {way_out}")
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False) and getattr(module, "affine", False):
            raise InputError(f"{name!r} keeps running statistics, which need weights of their own dtype; {way_out}")
    if kept := next(iter(aliases(dict(model.named_parameters()))), None):
        raise InputError(
            f"another tensor shares the memory of {kept!r}, as one from state_dict() does, and cannot follow it into "
            "param_dtype; delete it or keep a clone, and take it again after prepare"
        )


def bucket_groups(
    model: nn.Module, parameters: Mapping[str, nn.Parameter], plan: Plan | None, settings: ShardedSettings
) -> list[Group]:
    """The buckets in launch order. Without a recorded order, gradients are expected last parameter first."""
    if plan is None or plan.workload.detail != "names":
        names = bucket_names(gradients_of(model)[::-1], settings)
    elif isinstance(plan.settings, ShardedSettings) and plan.settings.cap_kwargs == settings.cap_kwargs:
        names = [bucket.params for bucket in plan.buckets]
    else:
        names = bucket_names(plan.workload.gradients, settings)
    return [{name: parameters[name] for name in bucket} for bucket in names]

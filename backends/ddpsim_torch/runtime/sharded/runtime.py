"""The `"sharded"` strategy: what it refuses, and how it starts."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn, optim

from ddpsim.data.buckets import bucket_names
from ddpsim.data.plan import Plan
from ddpsim.errors import InputError, warn
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim_torch.base.devices import device_of
from ddpsim_torch.base.parameters import ddp_parameters, gradients_of
from ddpsim_torch.base.torch_internals import storage_users
from ddpsim_torch.base.training_state import is_elementwise
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.runtime.base import Layout, LayoutVerdict, ObservedStep, Runtime
from ddpsim_torch.runtime.checkpoints import State
from ddpsim_torch.runtime.microbatches.accumulation import Accumulation, BucketLayout
from ddpsim_torch.runtime.norms import norm_of_shares, quick_norm, scale
from ddpsim_torch.runtime.replicas import broadcast, check_shardable, replicated_tensors
from ddpsim_torch.runtime.sharded.gradient_guard import ShardedGradient
from ddpsim_torch.runtime.sharded.module import ShardedDataParallel
from ddpsim_torch.runtime.sharded.optimizer import ShardedOptimizer
from ddpsim_torch.runtime.sharded.ownership import sharded_buckets
from ddpsim_torch.runtime.sharded.step import ShardedStep, live_steps


class ShardedRuntime(Runtime[ShardedSettings]):
    shards_optimizer = starts_with_update = runs_microbatches = True

    @classmethod
    def holds(cls, model: nn.Module, optimizer: optim.Optimizer) -> bool:
        parameters = set(model.parameters())

        def has_live_step() -> bool:
            return any(step.release.alive and not parameters.isdisjoint(step.parameters) for step in live_steps)

        if has_live_step():
            gc.collect()  # a prepared optimizer that nobody holds any more refers to itself
        return has_live_step() or ShardedOptimizer.of(optimizer) is not None

    def check(self, optimizer: optim.Optimizer) -> object:
        model, settings = self.model, self.settings
        shapes = check_shardable(model, optimizer)
        if (device := device_of(model)).type not in ("cpu", "cuda"):
            raise InputError(f"the model is on the {device.type} device; move it to the CPU or a GPU before prepare")
        buckets = [list(group) for group in _groups(model, optimizer, self.plan, settings)]
        return settings.deterministic, settings.compression, type(optimizer).__name__, shapes, buckets

    def start(self, optimizer: optim.Optimizer) -> nn.Module:
        module = _shard(self.model, optimizer, self.plan, self.settings, self.group)
        self._step = module.step
        return module

    def release(self) -> None:
        self.module.release()
        del self._step
        vars(self.module).clear()

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        step = self._step
        step.check_reduced("clip_grad_norm_")
        if not step.deterministic and all(each.grad is step.placeholders.get(each, False) for each in step.parameters):
            shards = [bucket.gradient_shard for bucket in step.buckets]  # the link is idle meanwhile, so make few calls
            return scale(shards, quick_norm(shards, step.immediate), shards, max_norm)
        pieces = (piece for bucket in step.buckets for piece in bucket.pieces)
        shares = [(piece.parameter, gradient) for piece in pieces if (gradient := step.own_gradient(piece)) is not None]
        norm = norm_of_shares(shares, step.immediate, step.deterministic)
        gradients = (parameter.grad for parameter in step.parameters)
        held = [each.piece if isinstance(each, ShardedGradient) else each for each in gradients if each is not None]
        return scale(held, norm, step.parameters, max_norm)

    def optimizer_state(self, optimizer: optim.Optimizer, *, keep: bool) -> State:
        sharded = ShardedOptimizer.of(optimizer)
        return sharded.whole_state_dict() if sharded else super().optimizer_state(optimizer, keep=keep)

    @property
    def backward_count(self) -> int:
        return self._step.backward_count

    def bucket_layouts(self) -> Sequence[BucketLayout]:
        return self._step.bucket_layouts()

    def reduce_through(self, accumulation: Accumulation | None) -> None:
        self._step.accumulation = accumulation

    def whole_gradient(self, name: str) -> Tensor | None:
        return self._step.whole_gradient(self.parameters[name])

    @contextmanager
    def observed(self) -> Iterator[ObservedStep]:
        with self.module.observed() as seen:
            yield seen
        self._step.wait_for_weights()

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


def _shard(
    model: nn.Module,
    optimizer: optim.Optimizer,
    plan: Plan | None,
    settings: ShardedSettings,
    group: dist.ProcessGroup | None,
) -> ShardedDataParallel:
    if name := next((name for name, parameter in ddp_parameters(model) if _has_alias(parameter)), None):
        warn(
            f"another tensor refers to the memory of {name!r}, as one from state_dict() or detach() does. prepare "
            "moves the weights, so that tensor will keep the old values; take it again after prepare to follow training"
        )
    communicator = Communicator(group, device_of(model))
    broadcast([tensor for _, tensor in replicated_tensors(model)], communicator)
    groups, cut = _groups(model, optimizer, plan, settings), is_elementwise(optimizer)
    buckets = sharded_buckets(groups, cut=cut, rank=communicator.rank, ranks=communicator.size)
    step = ShardedStep(model, buckets, _optimized(optimizer), settings, communicator)
    return ShardedDataParallel(step, ShardedOptimizer(optimizer, step).restore)


def _groups(
    model: nn.Module, optimizer: optim.Optimizer, plan: Plan | None, settings: ShardedSettings
) -> list[dict[str, nn.Parameter]]:
    """The buckets in launch order. Without a recorded order, gradients are expected last parameter first."""
    if plan is None or plan.workload.detail != "names":
        names = bucket_names(gradients_of(model)[::-1], settings)
    elif isinstance(plan.settings, ShardedSettings) and plan.settings.cap_kwargs == settings.cap_kwargs:
        names = [bucket.params for bucket in plan.buckets]
    else:
        names = bucket_names(plan.workload.gradients, settings)
    parameters, optimized = dict(ddp_parameters(model)), _optimized(optimizer)
    groups = (
        {name: parameters[name] for name in bucket if (parameters[name] in optimized) == is_optimized}
        for bucket in names
        for is_optimized in (True, False)
    )
    return [group for group in groups if group]


def _has_alias(parameter: Tensor) -> bool:
    """Other than its neighbours in a larger storage, such as cuDNN makes for an RNN."""
    return storage_users(parameter) > 1 and parameter.untyped_storage().nbytes() == parameter.nbytes


def _optimized(optimizer: optim.Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}

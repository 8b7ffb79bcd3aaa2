"""What validation needs of a strategy: to start it on the job's model, to look inside, and to take it off again.

The rest of this package knows only `Runtime`, so a new strategy is one more class here.
"""

import copy
import gc
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ddpsim.data.plan import Plan
from ddpsim.data.settings import Settings
from ddpsim.errors import InputError
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.strategies.fsdp import FsdpSettings
from ddpsim.strategies.sharded import ShardedSettings
from ddpsim_torch.base.devices import clock_for, device_of
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.parameters import ddp_parameters, gradients_of
from ddpsim_torch.base.torch_internals import GradBucket, remove_ddp_hooks
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.jobs.replay import PacedOptimizer, ReplayModel
from ddpsim_torch.runtime.built_buckets import built_buckets, layout_difference
from ddpsim_torch.runtime.ddp import backend_all_reduce, build_ddp, regrouped_buckets
from ddpsim_torch.runtime.ddp_hook import ObservedBucket, hook_of, observed_buckets
from ddpsim_torch.runtime.sharded import ObservedStep
from ddpsim_torch.runtime.strategies import prepare

Layout = list[tuple[str, ...]]
"""The parameters of each bucket, in launch order."""
HookInto = Callable[[str, Tensor, ExitStack], None]

_CUDA_STATISTICS_STEPS = 11
"""DDP's statistics synchronise the device during its first ten steps."""


class LayoutVerdict(NamedTuple):
    difference: str | None = None
    not_checked: str | None = None
    """Why the buckets that ran could not be compared with the planned ones."""


class Runtime(ABC):
    """The job's model and optimizer under one strategy's settings."""

    module: Any
    """What the job's step is given."""
    parameters: dict[str, nn.Parameter]
    """Those that it reduces, by name."""
    optimizer: Optimizer | None
    settling_steps: int
    """The steps that it takes before its final buckets."""
    warm_up_steps: int
    """The steps that it takes before its steady speed."""
    starts_with_update = False
    """Whether its timeline begins at the update, because the gathers that follow run on into forward."""
    reports_starts = True
    """Whether `observed` tells when a collective began, and not only when it ended."""

    @contextmanager
    def hooking(self, hook_into: HookInto) -> Iterator[None]:
        """Hands over each tensor that autograd accumulates a gradient in, and takes the hooks off afterwards."""
        with ExitStack() as hooks:
            for name, parameter in self.parameters.items():
                hook_into(name, parameter, hooks)
            yield

    def no_sync(self) -> AbstractContextManager[object]:
        manager: AbstractContextManager[object] = self.module.no_sync()
        return manager

    def whole_gradient(self, name: str) -> Tensor | None:
        """All ranks call this together, after backward."""
        return self.parameters[name].grad

    def whole_weight(self, name: str) -> Tensor:
        """All ranks call this together."""
        return self.parameters[name].detach()

    @abstractmethod
    def observed(self) -> AbstractContextManager[ObservedStep]:
        """Lists the collectives that start inside, whose stamps are complete on exit. Start it as `observable`."""

    @abstractmethod
    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        """Whether the buckets that it was seen to launch are the planned ones."""

    @abstractmethod
    def release(self) -> None:
        """Leaves a plain model, and frees the buckets although the caller may still hold this object."""


class DdpRuntime(Runtime):
    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, plan: Plan, settings: DdpSettings, *, observable: bool
    ) -> None:
        self._plan, self._settings, self._device = plan, settings, device_of(model)
        placement = {"device_ids": [self._device.index]} if self._device.type == "cuda" else {}
        if observable:  # DDP takes one hook only, so the one that observes compresses too
            settings = replace(settings, compression=None)
        self.module = build_ddp(model, settings, regrouped_buckets(plan, settings), placement)
        self.parameters = dict(ddp_parameters(model))
        self.optimizer, self.reports_starts = optimizer, settings.deterministic
        self.settling_steps = 1 + bool(settings.static_graph)
        self.warm_up_steps = _CUDA_STATISTICS_STEPS if self._device.type == "cuda" else self.settling_steps + 1

    @contextmanager
    def observed(self) -> Iterator[ObservedStep]:
        if hook_of(self.module):
            with observed_buckets(self.module) as reductions:
                yield ObservedStep(reductions=reductions)
            return
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.parameters.items()}
        seen, now, compression = ObservedStep(), clock_for(self._device).now, self._settings.compression

        def hook(group: dist.ProcessGroup, bucket: GradBucket) -> torch.futures.Future[Tensor]:
            params = tuple(names[parameter] for parameter in bucket.parameters())
            observed = ObservedBucket(params=params, size_bytes=bucket.buffer().nbytes, ready=now())
            seen.reductions.append(observed)

            def note_end(future: torch.futures.Future[Tensor]) -> Tensor:
                observed.end = now()
                return future.value()

            return backend_all_reduce((group, compression), bucket).then(note_end)

        self.module.register_comm_hook(self.module.process_group, hook)
        yield seen

    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        gradients = {gradient.name: gradient for gradient in gradients_of(self.module.module)}
        built = [[gradients[name] for name in names] for names in launched]
        if self._settings.skip_all_reduce_unused_params:  # DDP does not launch all that it has built
            built = built_buckets(self.module) or []
        if not built:
            return LayoutVerdict(not_checked="DDP did not report its buckets")
        return LayoutVerdict(layout_difference(built, self._plan.workload, self._settings))

    def release(self) -> None:
        remove_ddp_hooks(self.module)
        vars(self.module).clear()


class ShardedRuntime(Runtime):
    starts_with_update = True
    settling_steps = 0
    warm_up_steps = 2

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, plan: Plan, settings: ShardedSettings) -> None:
        assert isinstance(plan.settings, ShardedSettings)
        self._plan, self._has_planned_caps = plan, settings.cap_kwargs == plan.settings.cap_kwargs
        # The gathers follow an update, so even a job without an optimizer takes one, which does nothing.
        own = copy_of(optimizer) if optimizer else PacedOptimizer(model, 0.0)
        without_modes = replace(plan, settings=ShardedSettings.parse(plan.settings.cap_kwargs))
        self.module, self.optimizer = prepare(model, own, without_modes, **settings.keywords)
        self.parameters = dict(ddp_parameters(model))

    def whole_gradient(self, name: str) -> Tensor | None:
        gradient: Tensor | None = self.module.whole_gradient(self.parameters[name])
        return gradient

    @contextmanager
    def observed(self) -> Iterator[ObservedStep]:
        with self.module.observed() as seen:
            yield seen
        self.module.wait_for_weights()

    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        if self._plan.workload.detail != "names":
            return LayoutVerdict(not_checked="the plan's workload does not name its gradients")
        if not self._has_planned_caps:
            return LayoutVerdict(not_checked="other bucket sizes were given than the plan's")
        ran = {frozenset(names) for names in launched}
        for bucket in self._plan.buckets:
            # The parameters that the optimizer does not hold travel apart from the rest of their bucket.
            if sum(len(names) for names in ran if names.issubset(bucket.params)) != len(bucket.params):
                return LayoutVerdict(f"The bucket of {bucket.params[0]!r} to {bucket.params[-1]!r} did not run")
        return LayoutVerdict()

    def release(self) -> None:
        self.module.release()
        self.module = self.optimizer = None


class FsdpRuntime(Runtime):
    """FSDP2 cannot be taken off a model again, so it gets a copy."""

    settling_steps = 0
    warm_up_steps = 2

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, settings: FsdpSettings) -> None:
        try:
            twin = model.nested() if isinstance(model, ReplayModel) else copy.deepcopy(model)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"validating FSDP takes a copy of the model, which failed ({error}); "
                "give its workload file as the job, to replay it"
            ) from None
        twins = {parameter: twin.get_parameter(name) for name, parameter in model.named_parameters()}
        own = copy_of(optimizer, twins) if optimizer else PacedOptimizer(twin, 0.0)
        self.module, self.optimizer = prepare(twin, own, strategy="fsdp", **settings.keywords)
        self.parameters = {name: twin.get_parameter(name) for name, _ in ddp_parameters(model)}

    def no_sync(self) -> AbstractContextManager[object]:
        """Every microbatch reduces, as the plan assumes: whole gradients would take the memory that FSDP saves."""
        return nullcontext()

    @contextmanager
    def hooking(self, hook_into: HookInto) -> Iterator[None]:
        """Autograd sees the gathered parameters, which a module holds only from its unit's forward on."""
        waiting = dict(self.parameters)

        def hook_gathered(unit: nn.Module, inputs: object) -> None:
            for name, sharded in list(waiting.items()):
                if (gathered := self.module.get_parameter(name)) is not sharded:
                    hook_into(name, gathered, hooks)
                    del waiting[name]

        with ExitStack() as hooks:
            for unit in self.module.modules():
                if isinstance(unit, FSDPModule):
                    hooks.enter_context(cast(nn.Module, unit).register_forward_pre_hook(eager(hook_gathered)))
            yield

    def whole_gradient(self, name: str) -> Tensor | None:
        gradient = self.parameters[name].grad
        return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient

    def whole_weight(self, name: str) -> Tensor:
        return cast(DTensor, self.parameters[name].detach()).full_tensor()

    def observed(self) -> AbstractContextManager[ObservedStep]:
        return nullcontext(ObservedStep())

    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        return LayoutVerdict(not_checked="FSDP2 does not report its collectives")

    def release(self) -> None:
        self.module, self.optimizer, self.parameters = None, None, {}
        gc.collect()  # FSDP's modules refer to themselves


def start(
    model: nn.Module, optimizer: Optimizer | None, plan: Plan, settings: Settings, *, observable: bool
) -> Runtime:
    """All ranks call this together. The model must be under no other runtime."""
    if isinstance(settings, DdpSettings):
        return DdpRuntime(model, optimizer, plan, settings, observable=observable)
    if isinstance(settings, ShardedSettings):
        return ShardedRuntime(model, optimizer, plan, settings)
    assert isinstance(settings, FsdpSettings)
    return FsdpRuntime(model, optimizer, settings)


def copy_of(optimizer: Optimizer, twins: Mapping[nn.Parameter, nn.Parameter] | None = None) -> Optimizer:
    """Another optimizer with groups and state of its own, over the same parameters or over their `twins`."""
    parameters = {id(each): each for each in optimized_tensors(optimizer)}
    parameters |= {id(each): twin for each, twin in (twins or {}).items()}
    state, groups = copy.deepcopy((dict(optimizer.state), optimizer.param_groups), parameters)
    other = object.__new__(type(optimizer))  # copy.copy would drop a subclass's own attributes
    vars(other).update(vars(optimizer), state=defaultdict(dict, state), param_groups=groups)
    vars(other).pop("step", None)  # a scheduler's wrapper, which steps the original
    return other

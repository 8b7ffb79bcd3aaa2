"""A model that the script has sharded itself: how it did so, and the parts of a plan that can still be applied."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpsim.data.model import Sharding
from ddpsim.data.plan import Plan
from ddpsim.errors import InputError, warn
from ddpsim.strategies.fsdp_settings import FsdpSettings
from ddpsim_torch.base.compilation import named_as_in
from ddpsim_torch.base.live_fsdp_internals import LiveUnit, live_units
from ddpsim_torch.base.module_hooks import OwnHook, eager, tensors_in
from ddpsim_torch.base.parameters import ddp_parameters, dtype_name, gradients_of
from ddpsim_torch.base.torch_internals import in_backward

_WAY_OUT = "profile the plain model, or estimate it from its config, and compare the strategies with ddpsim advise"


class ShardedModel:
    """Refuses, with an `InputError`, a way of sharding that the simulator cannot describe."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.root, *self.units = everything = live_units(model)
        self.shards = [each.shard for unit in everything for each in unit.parameters]
        self._names = {module: name for name, module in model.named_modules()}
        self._holding = [unit for unit in everything if unit.parameters]
        if fault := self._fault():
            raise InputError(f"its FSDP2 model has {fault}, which ddpsim cannot simulate; {_WAY_OUT}")

    def names_of(self, unit: LiveUnit) -> tuple[str, ...]:
        return tuple(self._names[module] for module in unit.modules)

    def sharding(self, in_forward_order: Sequence[LiveUnit], *, reduces_every_microbatch: bool = True) -> Sharding:
        first, trained = self._holding[0], next(each for each in self.shards if each.requires_grad)
        computed = first.dtypes[0] or trained.dtype
        reduced, shard_size = first.dtypes[1] or computed, first.mesh.size(first.mesh.ndim - 1)
        keywords: dict[str, Any] = {
            "param_dtype": None if computed == trained.dtype else dtype_name(computed),
            "reduce_dtype": None if reduced == computed == trained.dtype else dtype_name(reduced),
        }
        return Sharding(
            strategy=FsdpSettings.strategy,
            units=tuple(map(self.names_of, in_forward_order)),
            reshards=tuple(unit.reshards for unit in in_forward_order),
            reshard_root=self.root.reshards,
            shard_size=shard_size if shard_size < first.mesh.size() else None,
            forward_prefetch=max((unit.prefetches[0] for unit in self.units), default=0),
            backward_prefetch=max([1, *(unit.prefetches[1] for unit in self.units)]),
            reduce_every_microbatch=reduces_every_microbatch,
            **keywords,
        )

    def _fault(self) -> str | None:
        if feature := next(filter(None, (unit.unusual_feature for unit in self._holding)), None):
            return feature
        inside = {module for each in self.root.modules for module in each.modules()}
        if any(unit.module not in inside for unit in self.units):
            return "no root: fully_shard was not called on the module that holds the others"
        for unit in self.units:
            if any(len(live_units(module)) > 1 for module in unit.modules):
                return f"units inside the unit {self.names_of(unit)[0]!r}"
        managed = {tensor for unit in self._holding for each in unit.parameters for tensor in each}
        if name := next((name for name, each in ddp_parameters(self.model) if each not in managed), None):
            return f"a trainable parameter that it does not shard, {name!r}"
        meshes = {(unit.mesh.mesh.shape, *unit.mesh.mesh.flatten().tolist()) for unit in self._holding}
        if len(meshes) != 1 or list(meshes.pop()[1:]) != list(range(dist.get_world_size())):
            return "a mesh other than all ranks in order"
        return None


class AppliedPlan:
    """Sets a plan's resharding and prefetching on such a model. Neither changes what is computed.

    A unit that is not resharded lists gathered weights until its backward, and keeps them past an update. The script
    may count on neither, so only a forward that trains leaves units gathered.
    """

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        plan, sharded = named_as_in(model, plan), ShardedModel(model)
        settings, by_names = plan.settings, {sharded.names_of(unit): unit for unit in sharded.units}
        if not isinstance(settings, FsdpSettings):
            raise InputError(
                f"the plan is for the {plan.strategy!r} strategy, and the script uses fully_shard; tune it"
            )
        plan.check_fits(gradients_of(model))
        units = [by_names[each.modules] for each in settings.units or () if each.modules in by_names]
        own = sharded.sharding(units)
        needs_edit = {
            "units": {each.modules for each in settings.units or ()} != by_names.keys(),
            "shard_size": (settings.shard_size or plan.cluster.world_size) < plan.cluster.world_size
            and settings.shard_size != own.shard_size,
            "param_dtype": settings.param_dtype != own.param_dtype,
            "deterministic mode": settings.deterministic,
        }
        if name := next((name for name, differs in needs_edit.items() if differs), None):
            raise InputError(
                f"the plan and the script differ in their {name}, which cannot be changed from outside; make the plan "
                "with ddpsim tune on this script, or paste the plan's code into it"
            )
        reshards = {sharded.root: settings.reshard_root} | dict(zip(units, settings.reshards, strict=True))
        self._kept = [unit for unit, wanted in reshards.items() if unit.reshards and not wanted]
        self._keeps = self._awaits_backward = False
        for unit, wanted in reshards.items():
            if wanted and not unit.reshards:
                unit.module.set_reshard_after_forward(True, recurse=False)
        modules = [unit.module for unit in units]
        for index, module in enumerate(modules):
            if settings.forward_prefetch != own.forward_prefetch:
                module.set_modules_to_forward_prefetch(modules[index + 1 :][: settings.forward_prefetch])
            if settings.backward_prefetch != own.backward_prefetch:
                module.set_modules_to_backward_prefetch(modules[:index][::-1][: settings.backward_prefetch])
        self._root = root = sharded.root.module
        self._hooks = [
            root.register_forward_pre_hook(OwnHook(root, self._before_forward), prepend=True),
            root.register_forward_hook(OwnHook(root, self._after_forward)),
            register_optimizer_step_pre_hook(eager(self._before_optimizer)),
        ]

    def _before_forward(self, _inputs: object) -> None:
        if not in_backward():
            self._keep(torch.is_grad_enabled() and self._root.training)

    def _after_forward(self, _inputs: object, output: object) -> None:
        if self._keeps and not in_backward():
            self._awaits_backward = True
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(self._on_backward)

    def _on_backward(self, _gradient: object) -> None:
        self._awaits_backward = False

    def _before_optimizer(self, *_: object) -> None:
        if self._awaits_backward and self._kept:
            warn(
                "the script runs a training forward that no backward follows before the optimizer's step, so from now "
                "on its units are resharded as it has set them"
            )
            self._keep(False)
            for hook in self._hooks[:2]:
                hook.remove()
            self._kept = []

    def _keep(self, keeps: bool) -> None:
        if keeps != self._keeps:
            self._keeps = keeps
            for unit in self._kept:
                unit.module.set_reshard_after_forward(not keeps, recurse=False)
                if not keeps:
                    unit.module.reshard()

"""The `"fsdp"` strategy: stock `fully_shard`, applied as a plan says.

The model is sharded in place, and FSDP2 runs the step. ddpsim adds what lets a loop written for DDP train alike:
`passes.py` for buffers, hooks, `no_sync` and unused parameters, `stand_ins.py` for what the loop took from the model
earlier, `state.py` for optimizers and checkpoints, `dtensors.py` and `draws.py` for what the loop does with shards, and
`lockstep.py` for ranks that differ. In deterministic mode the reduce-scatter is the fixed-order one.
"""

import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpsim.errors import InputError
from ddpsim.strategies.fsdp_settings import FsdpSettings
from ddpsim.strategies.fsdp_units import FsdpUnit, default_units
from ddpsim_torch.base.devices import device_of, gpu_of
from ddpsim_torch.base.fsdp_internals import units_of
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.sharding_internals import without_subclass_overrides
from ddpsim_torch.base.torch_internals import names_ignored_by_ddp, uncompiled
from ddpsim_torch.base.training_state import optimized_tensors
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.executors import backend_name
from ddpsim_torch.runtime.base import Layout, LayoutVerdict, Runtime
from ddpsim_torch.runtime.checkpoints import State
from ddpsim_torch.runtime.fsdp.checks import check_model, check_optimizer, check_ranks, check_units, has_forward
from ddpsim_torch.runtime.fsdp.draws import draw_whole_tensors
from ddpsim_torch.runtime.fsdp.dtensors import call_or_refuse, check_copies, mend_dtensors
from ddpsim_torch.runtime.fsdp.passes import Passes, Trained
from ddpsim_torch.runtime.fsdp.stand_ins import StandIn, redirect
from ddpsim_torch.runtime.fsdp.state import (
    MESH_NAME,
    add_loading_hooks,
    adopt,
    is_adopted,
    optimizers_of,
    refuse_saving_shards,
)
from ddpsim_torch.runtime.norms import norm_of_shares, scale
from ddpsim_torch.runtime.replicas import broadcast, check_shardable, replicated_tensors, wait

_running: "weakref.WeakSet[FsdpRuntime]" = weakref.WeakSet()


class FsdpRuntime(Runtime[FsdpSettings]):
    shards_optimizer = shards_weights = True
    is_reversible = False

    @classmethod
    def holds(cls, model: nn.Module, optimizer: optim.Optimizer) -> bool:
        return is_adopted(optimizer) or any(isinstance(module, FSDPModule) for module in model.modules())

    def check(self, optimizer: optim.Optimizer) -> object:
        model, settings, local = self.model, self.settings, self._local_parameters()
        check_ranks(settings, self.group.size())
        if not settings.reduce_every_microbatch and self.purpose == "training":
            raise InputError(
                "the plan is for a script that calls set_requires_gradient_sync itself, and prepare reduces every "
                "microbatch; use ddpsim run, or pass reduce_every_microbatch=True"
            )
        shapes = check_shardable(model)
        self._found = optimizers_of(model, optimizer)
        for each in self._found:
            check_optimizer(each, set(model.parameters()) - local, device_for(model, self.group))
        check_model(model, settings, local)
        check_units(model, units := self._units(), local)
        return settings, shapes, units

    def start(self, optimizer: optim.Optimizer) -> nn.Module:
        """A model on the meta device stays there."""
        model, settings, group = self.model, self.settings, self.group
        device, broadcasts_buffers = device_for(model, group), settings.broadcast_buffers is not False
        communicator = Communicator(group, device, background=False)
        replicated = [tensor for _, tensor in replicated_tensors(model, buffers=broadcasts_buffers)]
        broadcast([tensor for tensor in replicated if not tensor.is_meta], communicator)
        originals = dict(model.named_parameters())
        mesh = _mesh(group, device, settings.shard_size or group.size())
        self._shard(mesh, communicator)
        self._shard_communicator = Communicator(mesh.get_group(mesh.ndim - 1), device, background=False)
        """Among the ranks that share one replica of the model."""

        name_of = {parameter: name for name, parameter in model.named_parameters()}
        weights = {
            unit: [Trained(name_of[weight.sharded], unit, weight) for weight in unit.weights]
            for unit in units_of(model)
        }
        followed = {originals[each.name]: each for unit in weights.values() for each in unit}
        for original, each in followed.items():
            vars(each.weight.sharded).update(vars(original))  # such as a mark for a group with no weight decay
            each.take_hooks(original)
        redirect(followed)
        self._shards: dict[Tensor, DTensor] = {each: each for each in model.parameters() if isinstance(each, DTensor)}
        """A stand-in finds its shard here too."""
        self._local = [each for each in model.parameters() if not isinstance(each, DTensor)]
        self.parameters = {name: model.get_parameter(name) for name in self.parameters}
        self._optimizers = [weakref.ref(optimizer)]
        """In the order of their first steps, which unlike the garbage collector's is the same on all ranks."""
        while self._found:
            adopt(self._found.pop(), self._shards)
        self._weights = {each.weight.sharded: each.weight for each in followed.values()}
        add_loading_hooks(model)
        vars(model)["__deepcopy__"] = _refuse_copy

        self._passes = Passes(
            model,
            weights,
            communicator,
            mesh,
            broadcasts_buffers=broadcasts_buffers,
            keeps_whole_gradients=settings.deterministic or not settings.reduce_every_microbatch,
        )
        self._passes.learning_rates = self._learning_rates
        mend_dtensors(StandIn)
        draw_whole_tensors()
        refuse_saving_shards()
        _watch_optimizers()
        _watch_backward()
        _running.add(self)
        return model

    def release(self) -> None:
        _running.discard(self)
        vars(self.model).clear()
        vars(self).clear()
        gc.collect()  # FSDP's modules refer to themselves

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        self._passes.check_reduced("clip_grad_norm_")
        shares = [(each, each.grad.to_local().view(-1)) for each in self._shards if isinstance(each.grad, DTensor)]
        norm = norm_of_shares(shares, self._shard_communicator, self.settings.deterministic)
        # As under DDP, each rank counts the gradients of its own ignored parameters.
        if own := [gradient for each in self._local if (gradient := each.grad) is not None]:
            norm = torch.hypot(norm, nn.utils.get_total_norm(own).to(norm))
        return scale([gradient for _, gradient in shares] + own, norm, list(self._shards), max_norm)

    def model_state(self, *, keep: bool) -> State:
        check_copies()
        self._passes.lockstep.compare()
        return super().model_state(keep=keep)

    def whole_gradient(self, name: str) -> Tensor | None:
        gradient = self.parameters[name].grad
        return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient

    def whole_weight(self, name: str) -> Tensor:
        return cast(DTensor, self.parameters[name].detach()).full_tensor()

    def set_weight(self, parameter: nn.Parameter, whole: Tensor) -> None:
        if isinstance(parameter, DTensor):
            whole = distribute_tensor(whole.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.copy_(whole)

    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        return LayoutVerdict(not_checked="FSDP2 does not report its collectives")

    def before_update(self, optimizer: optim.Optimizer, *, has_closure: bool) -> None:
        """Any optimizer's. One that was built after `prepare` may list stand-ins, or have loaded whole state."""
        if self._shards.keys().isdisjoint(optimized_tensors(optimizer)):
            return
        if all(known() is not optimizer for known in self._optimizers):
            self._optimizers.append(weakref.ref(optimizer))
            adopt(optimizer, self._shards)
        self._passes.before_update(has_closure=has_closure)

    def gradient_edges(self, given: Any) -> list[Any]:
        """Where autograd accumulates a weight's gradient: in the gathered copy, and for a penalty in the shard."""
        weight = self._weights.get(given) if isinstance(given, Tensor) else None
        forms = (weight.sharded, weight.gathered) if weight else ()
        with without_subclass_overrides():
            return [get_gradient_edge(each) for each in forms if each is not None and each.requires_grad]

    def _learning_rates(self) -> list[object]:
        """Those that the host knows. Reading a tensor's would wait for the GPU."""
        groups = (group for known in self._optimizers if (each := known()) for group in each.param_groups)
        sharded = (group for group in groups if any(each in self._shards for each in group["params"]))
        return [group["lr"] for group in sharded if isinstance(group.get("lr"), float)]

    def _local_parameters(self) -> set[nn.Parameter]:
        """Those that DDP is told to ignore, such as a rank's own experts. FSDP2 leaves them alone too."""
        ignored, reduced = names_ignored_by_ddp(self.model), set(self.parameters.values())
        return {each for name, each in self.model.named_parameters() if name in ignored and each not in reduced}

    def _units(self) -> Sequence[FsdpUnit]:
        return units_for(self.model) if self.settings.units is None else self.settings.units

    def _shard(self, mesh: DeviceMesh, communicator: Communicator) -> None:
        model, settings, local = self.model, self.settings, self._local_parameters()
        computed, reduced = (name and getattr(torch, name) for name in (settings.param_dtype, settings.reduce_dtype))
        policy = MixedPrecisionPolicy(param_dtype=computed, reduce_dtype=reduced)
        shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy, ignored_params=local or None)
        for parameter in local:
            parameter.data = parameter.data if parameter.is_meta else parameter.data.to(communicator.device)
        units = []
        for unit in self._units():
            members = [model.get_submodule(name) for name in unit.modules]
            reshards = settings.reshard_after_forward
            shard(members, reshard_after_forward=unit.reshard_after_forward if reshards is None else reshards)
            units.append(cast(FSDPModule, members[0]))
        shard(model, reshard_after_forward=settings.reshard_root or None)
        for index, sharded in enumerate(units):
            if settings.forward_prefetch:
                sharded.set_modules_to_forward_prefetch(units[index + 1 :][: settings.forward_prefetch])
            if settings.backward_prefetch > 1:
                sharded.set_modules_to_backward_prefetch(units[:index][::-1][: settings.backward_prefetch])
        for sharded in (*units, cast(FSDPModule, model)) if settings.deterministic else ():
            sharded.set_custom_reduce_scatter(cast(Any, _FixedOrderReduceScatter(communicator)))
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)


def units_for(model: nn.Module) -> tuple[FsdpUnit, ...]:
    """The planner's default units, from the live model."""
    kinds = {
        name: type(uncompiled(module))
        for name, module in model.named_modules()
        if has_forward(module) and next(module.parameters(), None) is not None
    }
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return default_units(kinds, [each for each in names.values() if len(each) > 1])


def device_for(model: nn.Module, group: dist.ProcessGroup) -> torch.device:
    """Under NCCL, a model that is too large for one GPU may come on the CPU: FSDP moves it unit by unit."""
    if (device := device_of(model)).type == "cuda":
        return device
    has_gpu = backend_name(group, torch.device("cuda")) == "nccl" and torch.cuda.is_available()
    return gpu_of(group) if has_gpu else torch.device("cpu")


def _mesh(group: dist.ProcessGroup, device: torch.device, shard_size: int) -> DeviceMesh:
    if shard_size == group.size():
        # DTensor's caches take equal meshes for one, even where their groups differ or one is destroyed.
        name = MESH_NAME if group is dist.group.WORLD else f"{MESH_NAME}_{group.group_name}"
        return DeviceMesh.from_group(group, device.type, mesh_dim_names=(name,))
    shape = (group.size() // shard_size, shard_size)
    return init_device_mesh(device.type, shape, mesh_dim_names=("replicate", MESH_NAME))


def _refuse_copy(memo: object) -> NoReturn:
    raise InputError(
        "FSDP2's modules cannot be copied; keep clones of the parameters, or load "
        'ddpsim.full_state(module, optimizer)["model"] into a new model'
    )


@functools.cache
def _watch_optimizers() -> None:
    def before_step(optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for runtime in list(_running):
            runtime.before_update(optimizer, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))

    register_optimizer_step_pre_hook(eager(before_step))


@functools.cache
def _watch_backward() -> None:
    """`loss.backward(inputs=parameters)` would name shards, which the graph does not have, and compute nothing."""
    stock = torch.autograd.backward

    @functools.wraps(stock)
    def backward(*args: Any, inputs: Any = None, **kwargs: Any) -> None:
        if inputs is not None:
            given = [inputs] if isinstance(inputs, Tensor) else inputs.values() if isinstance(inputs, dict) else inputs
            edges = (
                [edge for runtime in _running for edge in runtime.gradient_edges(each)] or [each] for each in given
            )
            kwargs["inputs"] = [edge for each in edges for edge in each]
        call_or_refuse(stock, args, kwargs) if _running else stock(*args, **kwargs)

    torch.autograd.backward = backward


class _FixedOrderReduceScatter:
    """FSDP2's reduce-scatter, as the reference mean over all ranks.

    With several replicas of the model, each one's rank receives a part of the shard and leaves -0 in the rest. FSDP's
    own all-reduce between the replicas then only puts the parts together, since adding -0 changes nothing.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **options: Any) -> None:
        ranks, shards = self._communicator.size, group.size()
        parts = output_tensor.tensor_split(ranks // shards)
        sizes = [len(part) for part in parts for _ in range(shards)]
        if len(parts) > 1:
            output_tensor.fill_(-0.0)
            rows = [row.tensor_split(len(parts)) for row in input_tensor.view(shards, -1)]
            input_tensor = torch.cat([row[copy] for copy in range(len(parts)) for row in rows])
        out = parts[self._communicator.rank // shards]
        wait(self._communicator.reduce_scatter(input_tensor, sizes, out=out, count=ranks))

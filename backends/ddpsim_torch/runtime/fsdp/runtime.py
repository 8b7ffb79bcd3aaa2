"""The `"fsdp"` strategy: stock `fully_shard`, applied as a plan says.

The model is sharded in place, and FSDP2 runs the step. ddpsim adds only what lets one training loop serve every
strategy: the optimizer moves over to the sharded parameters with its state, `no_sync` exists, unused parameters behave
as under DDP, and in deterministic mode the reduce-scatter is the fixed-order one.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from ddpsim.errors import InputError
from ddpsim.strategies.fsdp import FsdpSettings
from ddpsim.strategies.fsdp_units import FsdpUnit
from ddpsim_torch.base.devices import device_of, gpu_of
from ddpsim_torch.base.module_hooks import eager
from ddpsim_torch.base.torch_internals import uncompiled
from ddpsim_torch.comm.communicator import Communicator
from ddpsim_torch.comm.executors import backend_name, resolved_group
from ddpsim_torch.runtime.base import HookInto, Layout, LayoutVerdict, Runtime
from ddpsim_torch.runtime.norms import norm_of_shares, scale
from ddpsim_torch.runtime.replicas import broadcast, check_shardable, replicated_tensors, used_anywhere, wait


class FsdpRuntime(Runtime[FsdpSettings]):
    shards_optimizer = True
    is_reversible = False

    @classmethod
    def holds(cls, model: nn.Module, optimizer: optim.Optimizer) -> bool:
        return any(isinstance(module, FSDPModule) for module in model.modules())

    def check(self, optimizer: optim.Optimizer) -> object:
        return (
            self.settings,
            check_shardable(self.model, optimizer),
            checked_fsdp(self.model, optimizer, self.settings, self.group),
        )

    def start(self, optimizer: optim.Optimizer) -> nn.Module:
        """A model on the meta device stays there."""
        model, settings, group = self.model, self.settings, self.group
        device = _device_for(model, group)
        communicator = Communicator(group, device, background=False)
        broadcast([tensor for _, tensor in replicated_tensors(model) if not tensor.is_meta], communicator)
        mesh = _mesh(group, device, settings.shard_size or group.size())
        computed, reduced = (name and getattr(torch, name) for name in (settings.param_dtype, settings.reduce_dtype))
        policy = MixedPrecisionPolicy(param_dtype=computed, reduce_dtype=reduced)
        names = {parameter: name for name, parameter in model.named_parameters()}

        units = []
        for unit in _units(model, settings):
            members = [model.get_submodule(name) for name in unit.modules]
            reshards = settings.reshard_after_forward
            reshards = unit.reshard_after_forward if reshards is None else reshards
            fully_shard(members, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy)
            units.append(cast(FSDPModule, members[0]))
        fully_shard(model, mesh=mesh, mp_policy=policy)
        for index, sharded in enumerate(units):
            if settings.forward_prefetch:
                sharded.set_modules_to_forward_prefetch(units[index + 1 :][: settings.forward_prefetch])
            if settings.backward_prefetch > 1:
                sharded.set_modules_to_backward_prefetch(units[:index][::-1][: settings.backward_prefetch])

        self.communicator = communicator
        self.shard_communicator = Communicator(mesh.get_group(mesh.ndim - 1), device, background=False)
        """Among the ranks that share one copy of the model."""
        self.parameters = {name: model.get_parameter(name) for name in self.parameters}
        self.shards = list(model.parameters())
        """While a unit is gathered, the model lists others."""
        self.units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for sharded in self.units if settings.deterministic else ():
            sharded.set_custom_reduce_scatter(cast(Any, _FixedOrderReduceScatter(communicator)))
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        _move_optimizer(optimizer, {parameter: model.get_parameter(name) for parameter, name in names.items()})
        if hasattr(model, "set_reduce_scatter_unused_params"):
            _UnusedParameters(model, optimizer, self)
        optimizer.register_step_pre_hook(lambda *_: _reshard(self.units))
        vars(model)["no_sync"] = partial(_no_sync, model)
        return model

    def release(self) -> None:
        vars(self.model).clear()
        vars(self).clear()
        gc.collect()  # FSDP's modules refer to themselves

    def no_sync(self) -> AbstractContextManager[object]:
        """Every microbatch reduces, as the plan assumes: whole gradients would take the memory that FSDP saves."""
        return nullcontext()

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        shares = [(each, each.grad.to_local().view(-1)) for each in self.shards if isinstance(each.grad, DTensor)]
        norm = norm_of_shares(shares, self.shard_communicator, self.settings.deterministic)
        return scale([gradient for _, gradient in shares], norm, self.shards, max_norm)

    @contextmanager
    def hooking(self, hook_into: HookInto) -> Iterator[None]:
        """Autograd sees the gathered parameters, which a module holds only from its unit's forward on."""
        waiting = dict(self.parameters)

        def hook_gathered(unit: nn.Module, inputs: object) -> None:
            for name, sharded in list(waiting.items()):
                if (gathered := self.model.get_parameter(name)) is not sharded:
                    hook_into(name, gathered, hooks)
                    del waiting[name]

        with ExitStack() as hooks:
            for unit in self.units:
                hooks.enter_context(cast(nn.Module, unit).register_forward_pre_hook(eager(hook_gathered)))
            yield

    def whole_gradient(self, name: str) -> Tensor | None:
        gradient = self.parameters[name].grad
        return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient

    def whole_weight(self, name: str) -> Tensor:
        return cast(DTensor, self.parameters[name].detach()).full_tensor()

    def compare_layout(self, launched: Layout) -> LayoutVerdict:
        return LayoutVerdict(not_checked="FSDP2 does not report its collectives")


def checked_fsdp(
    model: nn.Module, optimizer: optim.Optimizer, settings: FsdpSettings, group: dist.ProcessGroup | None
) -> list[FsdpUnit]:
    """Refuses what `fully_shard` would fail on halfway, or at the first step, and returns the units."""
    ranks = resolved_group(group).size()
    shard_size = settings.shard_size or ranks
    if ranks % shard_size:
        divisors = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
        raise InputError(f"shard_size is {shard_size}, which does not divide {ranks} ranks; choose from {divisors}")
    if shard_size < ranks < dist.get_world_size():
        raise InputError("a shard_size below the group's size needs new groups; give no process_group, or all ranks")
    if settings.deterministic and shard_size == 1 < ranks:
        raise InputError('with shard_size=1 FSDP shards nothing, and cannot be deterministic; use strategy="ddp"')
    if isinstance(optimizer, optim.Adafactor):
        raise InputError('Adafactor fails on the DTensors that FSDP makes; use strategy="sharded"')
    if type(model).forward is nn.Module.forward:
        raise InputError(f"FSDP needs a model with a forward, which this {type(model).__name__} lacks")
    for name, parameter in model.named_parameters():
        if parameter.dim() == 0:
            raise InputError(f"parameter {name!r} is a scalar, which FSDP cannot shard; give it the shape (1,)")
        if not parameter.is_contiguous():
            raise InputError(f"parameter {name!r} is not contiguous, which FSDP needs; do not use channels_last")
    units = _units(model, settings)
    _check_units(model, units)
    return units


def repeated_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost numbered children, as of a ModuleList, that have parameters and a sibling of their class."""
    children = {name: child for name, child in module.named_children() if next(child.parameters(), None) is not None}
    kinds = Counter(type(uncompiled(child)) for name, child in children.items() if name.isdigit())
    for name, child in children.items():
        if name.isdigit() and kinds[type(uncompiled(child))] > 1 and type(child).forward is not nn.Module.forward:
            yield prefix + name
        else:
            yield from repeated_blocks(child, f"{prefix}{name}.")


def _units(model: nn.Module, settings: FsdpSettings) -> list[FsdpUnit]:
    """By default, a block that shares a weight with another part of the model is left to the root."""
    if settings.units is not None:
        return list(settings.units)
    holders = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))

    def is_separate(block: nn.Module) -> bool:
        own = Counter(parameter for module in block.modules() for parameter in module.parameters(recurse=False))
        return all(holders[parameter] == count for parameter, count in own.items())

    return [FsdpUnit(modules=(name,)) for name in repeated_blocks(model) if is_separate(model.get_submodule(name))]


def _check_units(model: nn.Module, units: Sequence[FsdpUnit]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    unit_of: dict[nn.Module, str] = {}
    for unit in units:
        for name in unit.modules:
            if not name or name not in modules or type(modules[name]).forward is nn.Module.forward:
                raise InputError(f"the model has no submodule {name!r} with a forward; profile it and plan again")
            unit_of = dict.fromkeys(modules[name].modules(), unit.modules[0]) | unit_of
    seen: dict[Tensor, tuple[str, str]] = {}
    dtypes: dict[str, dict[torch.dtype, str]] = defaultdict(dict)
    for prefix, module in modules.items():
        unit_name = unit_of.get(module, "the root")
        for name, parameter in module.named_parameters(prefix, recurse=False):
            first_unit, first_name = seen.setdefault(parameter, (unit_name, name))
            if first_unit != unit_name:
                raise InputError(f"{first_name!r} and {name!r} are tied, so FSDP needs them in one unit; plan again")
            if parameter.requires_grad:
                dtypes[unit_name].setdefault(parameter.dtype, name)
    for found in dtypes.values():
        if len(found) > 1:
            listed = " and ".join(f"{name!r} is {dtype}" for dtype, name in found.items())
            raise InputError(f"{listed}, but FSDP trains one dtype in a unit; convert them, and set param_dtype")


def _device_for(model: nn.Module, group: dist.ProcessGroup) -> torch.device:
    """Under NCCL, a model that is too large for one GPU may come on the CPU: FSDP moves it unit by unit."""
    device, cpu = device_of(model), torch.device("cpu")
    if device.type == "cuda":
        return device
    has_gpu = backend_name(group, torch.device("cuda")) == "nccl"
    return gpu_of(group) if has_gpu and (device.type == "meta" or backend_name(group, cpu) is None) else cpu


def _mesh(group: dist.ProcessGroup, device: torch.device, shard_size: int) -> DeviceMesh:
    if shard_size == group.size():
        return DeviceMesh.from_group(group, device.type)
    return init_device_mesh(device.type, (group.size() // shard_size, shard_size), mesh_dim_names=("copy", "shard"))


def _move_optimizer(optimizer: optim.Optimizer, sharded: dict[nn.Parameter, Any]) -> None:
    def distributed(value: Any, parameter: DTensor) -> Any:
        if not isinstance(value, Tensor) or value.dim() == 0:
            return value.to(parameter.device) if isinstance(value, Tensor) and on_device else value
        mesh = parameter.device_mesh
        placements = parameter.placements if value.shape == parameter.shape else [Replicate()] * mesh.ndim
        return distribute_tensor(value, mesh, placements, src_data_rank=None)

    for group in optimizer.param_groups:
        on_device = group.get("fused") or group.get("capturable")  # where such optimizers keep their step
        for parameter in group["params"]:
            if parameter in sharded and (state := optimizer.state.pop(parameter, None)):
                moved = sharded[parameter]
                optimizer.state[moved] = {key: distributed(value, moved) for key, value in state.items()}
        group["params"] = [sharded.get(parameter, parameter) for parameter in group["params"]]


@contextmanager
def _no_sync(model: Any) -> Iterator[None]:
    """Whole gradients add up on each rank, which takes the memory that FSDP otherwise saves on them."""
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)


def _reshard(units: Sequence[FSDPModule]) -> None:
    """A forward with no backward leaves units gathered, and FSDP would use those old weights after the update."""
    for unit in units:
        unit.reshard()


class _FixedOrderReduceScatter:
    """FSDP2's reduce-scatter, as the reference mean over all ranks.

    With several copies of the model, each copy's rank receives a part of the shard and leaves -0 in the rest. FSDP's
    own all-reduce between the copies then only puts the parts together, since adding -0 changes nothing.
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


class _UnusedParameters:
    """FSDP2 reduces whichever gradients a rank has, so ranks that use different experts would add unrelated ones.

    Told to send zeros for the others, it would in turn let the optimizer decay weights that no rank has used. So the
    ranks agree on those before each update, and take their zeros away again.
    """

    def __init__(self, model: Any, optimizer: optim.Optimizer, run: FsdpRuntime) -> None:
        self._run = run
        self._used: set[int] = set()
        self._trained = [parameter for parameter in run.shards if parameter.requires_grad]
        self._unwatched = {
            parameter: (module, name)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad
        }
        self._hooks = {unit: cast(nn.Module, unit).register_forward_pre_hook(eager(self._watch)) for unit in run.units}
        model.set_reduce_scatter_unused_params(True)
        optimizer.register_step_pre_hook(self._drop_zeros)

    def _watch(self, unit: Any, inputs: object) -> None:
        """Autograd accumulates into the gathered parameters, which exist from a unit's first forward on."""
        self._hooks[unit].remove()
        for sharded, (module, name) in list(self._unwatched.items()):
            if (gathered := getattr(module, name)) is not sharded and gathered.requires_grad:
                gathered.register_post_accumulate_grad_hook(partial(_note_use, self._used, id(sharded)))
                del self._unwatched[sharded]

    def _drop_zeros(self, *arguments: object) -> None:
        if not self._used:  # the gradients are not from a backward
            return
        used_here = [id(parameter) in self._used or parameter in self._unwatched for parameter in self._trained]
        self._used.clear()
        for parameter, used in zip(self._trained, used_anywhere(used_here, self._run.communicator), strict=True):
            if not used:
                parameter.grad = None


def _note_use(used: set[int], key: int, parameter: Tensor) -> None:
    """It refers to no tensor or module, as the garbage collector cannot always see through a tensor's hooks."""
    used.add(key)

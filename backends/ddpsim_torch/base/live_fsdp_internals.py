"""The private names of FSDP2 that watching a sharded model relies on, tested in `test_under_fsdp.py`.

Each `fully_shard` call leaves a *state* on its modules, which has their hooks, and a *group* of their parameters, which
communicates. Each parameter exists twice: as the shard that the optimizer holds, and as a gathered tensor that autograd
sees, whose memory comes and goes.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn

_WORK_OF_GROUPS = ("pre_forward", "post_forward", "pre_backward", "post_backward", "unshard")
_WORK_OF_STATES = ("_root_pre_forward", "_register_pre_backward_hook", "_root_post_backward_final_callback")


class ShardedParameter(NamedTuple):
    shard: nn.Parameter
    gathered: nn.Parameter | None
    """None until its unit's first forward."""


class LiveUnit:
    """One `fully_shard` call on a model that exists."""

    def __init__(self, module: Any) -> None:
        self.module, self._state = module, module._get_fsdp_state()
        groups = getattr(self._state, "_fsdp_param_groups", None)  # since torch 2.12
        self._groups = [each for each in ([self._state._fsdp_param_group] if groups is None else groups) if each]

    @property
    def modules(self) -> Sequence[nn.Module]:
        return tuple(self._state._modules)

    @property
    def parameters(self) -> list[ShardedParameter]:
        return [
            ShardedParameter(each.sharded_param, getattr(each, "_unsharded_param", None))
            for group in self._groups
            for each in group.fsdp_params
        ]

    @property
    def mesh(self) -> Any:
        return self._groups[0].mesh_info.mesh if self._groups else None

    @property
    def dtypes(self) -> tuple[torch.dtype | None, torch.dtype | None]:
        """The policy's `param_dtype` and `reduce_dtype`."""
        return self._state._mp_policy.param_dtype, self._state._mp_policy.reduce_dtype

    @property
    def reshards(self) -> bool:
        """After forward. For the root, that is settled by the first forward."""
        return any(group.post_forward_mesh_info is not None for group in self._groups)

    @property
    def reduces(self) -> bool:
        """False under `set_requires_gradient_sync(False)`."""
        return all(group.reduce_grads for group in self._groups)

    @property
    def prefetches(self) -> tuple[int, int]:
        """How many units the script has it gather early, in forward and in backward."""
        return len(self._state._states_to_forward_prefetch), len(self._state._states_to_backward_prefetch)

    @property
    def unusual_feature(self) -> str | None:
        """What it does that the simulator has no model of."""
        for group in self._groups:
            if len(self._groups) > 1:
                return "several meshes in one unit"
            if getattr(group.mesh_info, "shard_mesh_dim", None) is None:
                return "replicate() in place of fully_shard()"
            if type(group.offload_policy).__name__ == "CPUOffloadPolicy":
                return "CPU offloading"
            if group._use_post_forward_mesh:
                return "a number as reshard_after_forward"
            if any(each.is_dtensor for each in group.fsdp_params):
                return "tensor parallelism"
            if any(hasattr(each.sharded_param._local_tensor, "fsdp_pre_all_gather") for each in group.fsdp_params):
                return "weights that are gathered in a form of their own, such as float8"
        return None

    @contextmanager
    def around_own_work(self, around: Callable[["LiveUnit"], AbstractContextManager[object]]) -> Iterator[None]:
        """Whatever FSDP2 does for a unit runs inside `around(unit)`. A prefetch nests inside another unit's work."""

        def bracketed(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                with around(self):
                    return method(*args, **kwargs)

            return call

        places = [(group, name) for group in self._groups for name in _WORK_OF_GROUPS]
        with ExitStack() as stack:
            for owner, name in (*places, *((self._state, name) for name in _WORK_OF_STATES)):
                stack.enter_context(patch.object(owner, name, bracketed(getattr(owner, name))))
            yield

    @contextmanager
    def showing_gathered(self) -> Iterator[None]:
        """The modules list whole parameters meanwhile, which hold no memory. Nothing is gathered."""
        with ExitStack() as stack:
            for each in (each for group in self._groups for each in group.fsdp_params):
                shard, place = each.sharded_param, each._module_info
                stack.callback(each._setattr_on_modules, place.module._parameters[place.param_name])
                if (gathered := getattr(each, "_unsharded_param", None)) is None:  # no forward has used its unit
                    one = torch.empty((), dtype=shard.dtype, device=shard.device)
                    gathered = vars(each).setdefault("ddpsim_stand_in", nn.Parameter(one.expand(shard.shape), False))
                each._setattr_on_modules(gathered.requires_grad_(shard.requires_grad))
            yield


def is_fully_sharded(module: object) -> bool:
    """Importing FSDP2 to ask would take a second."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def live_units(model: nn.Module) -> list[LiveUnit]:
    """In the order of `modules()`, so that a root comes before its units."""
    units = [LiveUnit(module) for module in model.modules() if is_fully_sharded(module)]
    return [unit for unit in units if unit.module is unit.modules[0]]

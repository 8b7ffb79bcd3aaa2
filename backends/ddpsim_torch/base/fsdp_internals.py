"""FSDP2's private objects, behind the few calls that ddpsim makes. The contract suite runs through each of them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

TRUNC_NORMAL = "_no_grad_trunc_normal_"
"""The function in `nn.init` that `trunc_normal_` calls, however that was imported."""


class Weight:
    """One parameter's two forms: the DTensor that the optimizer updates, and the whole one that autograd sees."""

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter

    @property
    def sharded(self) -> Any:
        return self._parameter.sharded_param

    @property
    def gathered(self) -> nn.Parameter | None:
        """The same object from the unit's first gather on. It has memory only while the unit is gathered."""
        return getattr(self._parameter, "_unsharded_param", None)

    @property
    def widened_gradient(self) -> Tensor | None:
        """Where FSDP2 adds up unreduced gradients, if it reduces them in another dtype than it computes in."""
        gradient: Tensor | None = self._parameter.unsharded_accumulated_grad
        return gradient

    @widened_gradient.setter
    def widened_gradient(self, gradient: Tensor | None) -> None:
        self._parameter.unsharded_accumulated_grad = gradient


class Unit:
    """The parameters of one `fully_shard` call."""

    def __init__(self, state: Any, group: Any) -> None:
        self._state, self._group = state, group
        self.weights = [Weight(parameter) for parameter in group.fsdp_params]

    @property
    def is_gathered(self) -> bool:
        return bool(self._group.is_unsharded)

    @property
    def needs_gather(self) -> bool:
        """Whether `unshard` would start a collective."""
        return not self._group.is_unsharded and self._group._all_gather_result is None

    def around(self, method: str, wrapper: Callable[..., Any]) -> None:
        """Has FSDP2 call `wrapper(self, original, *arguments)` in the place of one of its group's methods."""
        setattr(self._group, method, partial(wrapper, self, getattr(self._group, method)))

    def reshard(self) -> None:
        """Frees the gathered weights, whatever the unit is in the middle of."""
        self._group._to_sharded()

    def gather_before_gradients_of(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            tensor.register_hook(self._state._pre_backward)

    def wait_for_reduction(self) -> None:
        """Has the current stream wait for it, which FSDP2 does only when backward ends."""
        self._group._wait_for_post_backward()

    def notice_thawed_weights(self) -> None:
        """FSDP2 takes the gradients' dtypes from the weights that are trainable in the first forward."""
        if self._group._orig_dtype is None:
            self._group._init_mp_dtypes()


def units_of(model: nn.Module) -> list[Unit]:
    """Those that have parameters. Before torch 2.12 a state has one group, or None."""
    return [
        Unit(state, group)
        for state in _states_of(model)
        for group in (state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])
        if group is not None
    ]


def after_each_backward(model: nn.Module, callback: Callable[[], None]) -> None:
    """Calls it when the outermost pass has ended, and FSDP2 has reduced every unit."""

    def finish(original: Callable[[], None]) -> None:
        original()
        callback()

    for state in _states_of(model):
        state._root_post_backward_final_callback = partial(finish, state._root_post_backward_final_callback)


def start_from_the_root(model: nn.Module) -> None:
    """FSDP2 takes the first unit that runs for the root, and then refuses to run the model."""
    root, *others = _states_of(model)
    for state in others:
        state._lazy_init = root._lazy_init


def forget_failed_pass(model: nn.Module) -> bool:
    """After an exception in forward or backward, FSDP2 still waits for that pass to end. False if it cannot forget."""
    root = _states_of(model)[0]
    if hasattr(root, "_reset_iter_state"):
        root._reset_iter_state()
    return hasattr(root, "_reset_iter_state")


def local_of(tensor: DTensor) -> Tensor:
    """`to_local`, which autograd does not see."""
    return tensor._local_tensor


def handle_operators(operators: Iterable[Any], applies: Callable[[object], bool], handler: Callable[..., Any]) -> None:
    """Has DTensor call `handler(operator, args, kwargs)` for these, also from C++, if it applies to an argument."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers

    def handle(operator: Any, args: Any, kwargs: Any) -> Any:
        if any(map(applies, args)):
            return handler(operator, args, kwargs)
        del handlers[operator]
        try:
            return operator(*args, **kwargs)
        finally:
            handlers[operator] = handle

    handlers.update(dict.fromkeys(operators, handle))


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _states_of(model: nn.Module) -> list[Any]:
    modules: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules))

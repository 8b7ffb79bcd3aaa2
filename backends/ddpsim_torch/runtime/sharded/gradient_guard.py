"""What `parameter.grad` holds in the sharded step, where no rank has the whole gradient.

None would be a silent lie: stock clipping would find nothing to clip, and `GradScaler` nothing to unscale. So it is a
tensor of the right shape with no memory. What can be done piece by piece, it does to this rank's piece. Everything
else raises and says what to use instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor

from ddpsim.errors import InputError
from ddpsim_torch.base.torch_internals import PLAIN_TORCH_FUNCTION, in_backward, tensor_without_memory

_ELEMENTWISE = ("zero_", "mul_", "div_", "clamp_", "clamp_min_", "clamp_max_", "nan_to_num_")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class ShardedGradient(Tensor):
    """The mean gradient of one parameter, of which this rank holds `piece`."""

    piece: Tensor
    """A vector, which is empty if other ranks own the whole parameter."""
    unreduced: Tensor | None
    """What this rank's later backward passes have added, until the next reduction takes it."""
    set_if_any: Callable[[Tensor], None]
    """Sets a flag on all ranks if any has it set."""

    __torch_function__ = PLAIN_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, parameter: Tensor, piece: Tensor, set_if_any: Callable[[Tensor], None]) -> "ShardedGradient":
        gradient: ShardedGradient = tensor_without_memory(cls, parameter)
        gradient.piece, gradient.unreduced, gradient.set_if_any = piece, None, set_if_any
        return gradient

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, (target, *rest) = func.overloadpacket.__name__, args
        several = isinstance(target, list | tuple)
        if name == "add_" and in_backward() and isinstance(target, cls):  # autograd, accumulating
            target.unreduced = rest[0].clone() if target.unreduced is None else target.unreduced.add_(rest[0])
            return target
        if name in ("detach", "alias") and isinstance(target, cls):  # as in grad.data.mul_(factor)
            alias = cls(target, target.piece, target.set_if_any)
            alias.unreduced = target.unreduced
            return alias
        by_scalars = not any(isinstance(arg, list | tuple) or (isinstance(arg, Tensor) and arg.dim()) for arg in rest)
        if name != _UNSCALE and not (name.removeprefix("_foreach_") in _ELEMENTWISE and by_scalars):
            _refuse(name)
        gradients = target if several else [target]
        held = [part for each in gradients for part in (each.parts() if isinstance(each, cls) else [each])]
        for part in [held] if several else held:
            func(part, *rest, **kwargs or {})
        if name == _UNSCALE:  # or the ranks would disagree on whether to skip the step
            next(each for each in gradients if isinstance(each, cls)).set_if_any(rest[0])
        return None if several else target

    def parts(self) -> list[Tensor]:
        return [self.piece] if self.unreduced is None else [self.piece, self.unreduced]

    def data_ptr(self) -> NoReturn:
        _refuse("data_ptr")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse("saving")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)}, {len(self.piece)} elements on this rank)"


def _refuse(operation: str) -> NoReturn:
    raise InputError(
        f"{operation} needs a whole gradient, but under the sharded strategy each rank holds only its shard; "
        "use ddpsim.clip_grad_norm_(module, max_norm) to clip, with max_norm=math.inf to read the norm alone, "
        'or prepare the model with strategy="ddp"'
    )

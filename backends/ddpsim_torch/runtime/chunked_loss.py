"""A causal language model's loss, computed on a few tokens at a time so that the logits are never held whole.

The output layer hands on its input in place of the logits. The loss then makes each chunk's logits, takes their
gradients at once, and drops them, so no matrix product runs twice.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ddpsim.errors import InputError

CHUNKS = 8
IGNORED_LABEL = -100
Scaling = tuple[tuple[Callable[..., Tensor], tuple[Any, ...]], ...]
"""Functions of each logit, with their further arguments."""


def chunk_the_loss(model: Any, *, compile: bool) -> None:
    """Calls without labels, and calls in evaluation mode, keep their logits.

    The output layer's weight is read after its forward, so under FSDP2 that layer must stay in the root's unit.
    """
    head = model.get_output_embeddings()
    is_causal = getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
    if type(head) is not nn.Linear or not is_causal or model.config.is_encoder_decoder:
        raise _refusal(f"{type(model).__name__} is no causal language model with a plain linear output layer")
    loss = _ChunkedLoss(head, model.loss_function, torch.compile(_chunk_loss) if compile else _chunk_loss)
    head.forward, model.loss_function = loss.logits, loss  # type: ignore[method-assign, assignment]
    # Not a hook, since PEFT calls forward itself. Trainers read the signature to see which inputs to pass.
    model.forward = update_wrapper(partial(loss.run_model, model.forward), model.forward)


def _refusal(cause: str) -> InputError:
    return InputError(f"the loss cannot be chunked, since {cause}; leave out chunked_loss")


@dataclass(frozen=True)
class _DeferredLogits:
    """Remembers what the model does to each logit before the loss, such as Gemma's soft cap."""

    hidden: Tensor
    scaling: Scaling = ()

    def _then(self, function: Callable[..., Tensor], *numbers: Any) -> "_DeferredLogits":
        if not all(isinstance(number, Real) for number in numbers):
            raise _refusal("the model combines its logits with another tensor")
        return replace(self, scaling=(*self.scaling, (function, numbers)))

    def __mul__(self, factor: object) -> "_DeferredLogits":
        return self._then(torch.mul, factor)

    def __truediv__(self, divisor: object) -> "_DeferredLogits":
        return self._then(torch.div, divisor)

    def _unchanged(self, *_: object) -> "_DeferredLogits":
        return self

    float = contiguous = _unchanged

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.tanh:
            raise _refusal(f"the model calls {function.__name__} on its logits")
        return args[0]._then(function)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise _refusal(f"the model reads .{name} of its logits")


@dataclass
class _ChunkedLoss:
    """Stands for the model's `loss_function`."""

    head: nn.Linear
    whole_loss: Callable[..., Tensor]
    chunk_loss: Callable[..., Tensor]
    defers: bool = False

    def run_model(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.defers = kwargs.get("labels") is not None and self.head.training
        try:
            output = forward(*args, **kwargs)
        finally:
            self.defers = False
        if isinstance(output, tuple):
            return tuple(each for each in output if not isinstance(each, _DeferredLogits))
        return replace(output, logits=None) if isinstance(output.logits, _DeferredLogits) else output

    def logits(self, hidden: Tensor) -> Tensor | _DeferredLogits:
        return _DeferredLogits(hidden) if self.defers else nn.Linear.forward(self.head, hidden)

    def __call__(self, logits: Tensor | _DeferredLogits, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(logits, _DeferredLogits):
            return self.whole_loss(logits, labels, *args, **kwargs)
        ignored, targets = kwargs.get("ignore_index", IGNORED_LABEL), kwargs.get("shift_labels")
        if targets is None:
            targets = nn.functional.pad(labels, (0, 1), value=ignored)[..., 1:]
        given = kwargs.get("num_items_in_batch")
        count: Tensor = (targets != ignored).sum() if given is None else given

        def loss_of(chunk_logits: Tensor, chunk_targets: Tensor) -> Tensor:
            return self.chunk_loss(chunk_logits, chunk_targets, logits.scaling, ignored) / count

        hidden, head = logits.hidden.flatten(0, -2), self.head
        loss: Tensor = _InChunks.apply(loss_of, targets.flatten(), hidden, head.weight, head.bias)  # type: ignore[no-untyped-call]
        return loss


def _chunk_loss(logits: Tensor, targets: Tensor, scaling: Scaling, ignored: int) -> Tensor:
    for function, numbers in scaling:
        logits = function(logits, *numbers)
    return nn.functional.cross_entropy(logits.float(), targets, ignore_index=ignored, reduction="sum")


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss_of: Callable[[Tensor, Tensor], Tensor], targets: Tensor, *inputs: Any) -> Tensor:
        hidden, weight, bias = inputs
        _, wants_weight, wants_bias = ctx.needs_input_grad[2:]
        total: Tensor = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if wants_weight else None
        bias_gradient = torch.zeros_like(bias) if wants_bias else None
        for rows, labels, rows_gradient in zip(
            *(t.chunk(CHUNKS) for t in (hidden, targets, hidden_gradient)), strict=True
        ):
            logits = nn.functional.linear(rows, weight, bias).requires_grad_()
            with torch.enable_grad():
                loss = loss_of(logits, labels)
            [gradient] = torch.autograd.grad(loss, logits)
            del logits
            total += loss.detach()
            rows_gradient.copy_(gradient @ weight)
            if weight_gradient is not None and weight_gradient.dtype == gradient.dtype:
                weight_gradient.addmm_(gradient.T, rows.to(gradient.dtype))
            elif weight_gradient is not None:  # under autocast
                weight_gradient += gradient.T @ rows
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
        ctx.save_for_backward(hidden_gradient, weight_gradient, bias_gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if each is None else each * scale for each in ctx.saved_tensors)

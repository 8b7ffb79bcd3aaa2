"""`ddpsim.apply_recipe`: the changes to a Transformers model that a recipe names. Estimates make the same ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ddpsim.data.recipe import Checkpointing, Recipe, checkpointed_layers
from ddpsim.errors import InputError
from ddpsim_torch.runtime.chunked_loss import chunk_the_loss


def apply_recipe(
    model: nn.Module,
    *,
    checkpointing: Checkpointing = False,
    compile: bool = False,
    fused_norm: bool = False,
    chunked_loss: bool = False,
) -> None:
    """Changes a Transformers model in place to train as `estimate_config` prices it with the same keywords.

    Call it once, after adding LoRA and before applying a strategy. The parameters and their names stay as they are,
    and so do the loss and its gradients, up to rounding. With `chunked_loss`, a training call that is given `labels`
    returns no logits.

        model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen2.5-7B")
        ddpsim.apply_recipe(model, checkpointing=0.5, chunked_loss=True)
    """
    Recipe(checkpointing=checkpointing, compile=compile, fused_norm=fused_norm, chunked_loss=chunked_loss)
    inner, stacks = transformers_model(model), layer_stacks(model)
    if (checkpointing or compile) and not stacks:
        raise InputError(f"{type(inner).__name__} has no list of layers; leave out checkpointing and compile")
    if chunked_loss:
        chunk_the_loss(inner, compile=compile)
    elif compile:
        inner.loss_function = torch.compile(inner.loss_function)
    if fused_norm:
        fuse_norms(model)
    inner.config.get_text_config().use_cache = False  # a recomputed layer would add its keys to the cache again
    for stack in stacks.values():
        for layer, chosen in zip(stack, checkpointed_layers(checkpointing, len(stack)), strict=True):
            if chosen:
                layer.forward = checkpointed(layer.forward, by_operator=checkpointing == "ops")
            if compile:
                layer.compile()


def transformers_model(model: nn.Module) -> Any:
    """The model itself, or the one inside PEFT's wrapper."""
    for module in model.modules():
        if hasattr(type(module), "loss_function"):
            return module
    raise InputError(f"the model is a {type(model).__name__}; give a Transformers model, with or without LoRA")


def layer_stacks(model: nn.Module) -> dict[str, nn.ModuleList]:
    """The outermost lists of layers, by name: a decoder's, and an encoder's too where there is one."""
    stacks: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        is_inner = name.startswith(tuple(f"{outer}." for outer in stacks))
        if not is_inner and isinstance(module, nn.ModuleList) and module and all([*m.children()] for m in module):
            stacks[name] = module
    return stacks


def checkpointed(forward: Callable[..., Any], *, by_operator: bool) -> Callable[..., Any]:
    """A layer's forward, which keeps only its inputs for backward, or also its costliest results."""
    if by_operator:
        return partial(checkpoint, forward, use_reentrant=False, context_fn=_keeping_costly_results)
    return partial(checkpoint, forward, use_reentrant=False)


def _keeping_costly_results() -> Any:
    """Attention and every second matrix product, which is torchtitan's policy."""
    matmuls = {False: 0, True: 0}

    def policy(context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        name = operator.__name__.partition(".")[0]
        keeps = "scaled_dot_product" in name
        if name in ("mm", "addmm"):
            matmuls[context.is_recompute] += 1
            keeps = matmuls[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def fuse_norms(model: nn.Module) -> None:
    """Transformers spells RMS norms out in six operators. Those that compute what `F.rms_norm` does now call it."""
    offsets: dict[type, float | None] = {}
    for norm in model.modules():
        eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        is_spelled_out = not isinstance(norm, nn.LayerNorm | nn.RMSNorm) and "Norm" in type(norm).__name__
        if is_spelled_out and eps and [name for name, _ in norm.named_parameters()] == ["weight"]:
            if type(norm) not in offsets:
                offsets[type(norm)] = _weight_offset(norm, eps)
            if (offset := offsets[type(norm)]) is not None:
                norm.forward = partial(_rms_norm, norm, eps, offset)


def _weight_offset(norm: Any, eps: float) -> float | None:
    """What the norm adds to its weight, which is 1 in Gemma. None if a trial shows that it is no plain RMS norm."""
    if norm.weight.dim() != 1 or norm.forward.__code__.co_argcount != 2:
        return None
    weight = torch.linspace(0.5, 2.0, len(norm.weight), device="cpu")
    tokens = torch.stack([weight.cos(), weight.square()])[None]
    result = torch.func.functional_call(norm, {"weight": weight}, tokens)
    for offset in (0.0, 1.0):
        if torch.allclose(result, nn.functional.rms_norm(tokens, weight.shape, weight + offset, eps), atol=1e-5):
            return offset
    return None


def _rms_norm(norm: Any, eps: float, offset: float, hidden: Tensor) -> Tensor:
    weight = norm.weight + offset if offset else norm.weight
    return nn.functional.rms_norm(hidden, weight.shape, weight.to(hidden.dtype), eps)

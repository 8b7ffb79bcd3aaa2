"""`ddpsim.estimate_config`."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ddpsim.data.gpus import Gpu, chosen_gpu
from ddpsim.data.recipe import AUTOCAST_TYPES, Checkpointing, Recipe, checkpointed_layers
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.formats.model_configs import read_json_object
from ddpsim_torch.base.job import Job
from ddpsim_torch.base.module_hooks import tensors_in
from ddpsim_torch.measure.estimation.emulation import EmulatedGpu
from ddpsim_torch.measure.estimation.estimator import as_estimate, emulate
from ddpsim_torch.measure.estimation.fusion import fuse
from ddpsim_torch.measure.estimation.hugging_face import Architecture, Config, with_lora
from ddpsim_torch.measure.estimation.operator_trace import OperatorTrace
from ddpsim_torch.measure.estimation.repeated_layers import TracedLayers, WholeModel, kind_of, layer_ranges, skipping
from ddpsim_torch.measure.estimation.roofline import Roofline
from ddpsim_torch.runtime.recipes import apply_recipe, checkpointed, layer_stacks, transformers_model

_Kind = tuple[int, bool]
"""A layer's kind within its stack, and whether it is checkpointed."""


def estimate_config(
    config: Config,
    *,
    gpu: str | Mapping[str, Any] = "A100",
    batch: int = 1,
    seq: int | None = None,
    precision: str = "bf16",
    checkpointing: Checkpointing = False,
    compile: bool = False,
    fused_norm: bool = False,
    chunked_loss: bool = False,
    lora_rank: int | None = None,
    lora_targets: Sequence[str] | None = None,
    optimizer: str = "adamw",
    max_grad_norm: float | None = 1.0,
) -> Workload:
    """A language model's training step from its Hugging Face config alone, with no GPU and no weights.

        workload = ddpsim.estimate_config("Qwen/Qwen2.5-7B", gpu="H100", batch=2, seq=4096, checkpointing=0.5)

    Args:
        config: A `config.json`, a folder with one, a name on the hub, or a dict.
        gpu: As for `estimate`, or the path of a JSON file with such a dict.
        batch: The sequences in one microbatch on one rank.
        seq: The tokens in each: 2048 by default, or as many as the model has positions if that is fewer.
        precision: "bf16" and "fp16" are autocast over float32 weights, "tf32" and "fp32" have none, and "bf16-weights"
            keeps everything in bfloat16. "bf16-master" computes with bfloat16 weights and updates float32 ones, and
            needs a strategy with `param_dtype`.
        checkpointing: True for every layer, a number for that share of them, or "ops" to keep attention and every
            second matrix product.
        compile: Each layer and the loss run under `torch.compile`.
        fused_norm: Each RMS norm is one kernel.
        chunked_loss: The logits are never held whole.
        lora_rank: Only LoRA adapters of this rank are trained.
        lora_targets: The names of the modules to adapt, by default PEFT's choice.
        optimizer: "adamw" or "adamw-fused".
        max_grad_norm: None turns clipping off.
    """
    recipe = Recipe(
        batch=batch,
        seq=seq,
        precision=precision,
        checkpointing=checkpointing,
        compile=compile,
        fused_norm=fused_norm,
        chunked_loss=chunked_loss,
        lora_rank=lora_rank,
        lora_targets=lora_targets,  # type: ignore[arg-type]
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
    )
    hardware = gpu_for(gpu, recipe)
    return ConfigEstimator(Architecture(config), hardware).estimate(recipe)


def gpu_for(gpu: str | Mapping[str, Any] | Gpu, recipe: Recipe) -> Gpu:
    hardware = chosen_gpu(read_json_object(gpu) if isinstance(gpu, str) and os.path.isfile(gpu) else gpu)
    if recipe.matmul_dtype == "bfloat16" and "bfloat16" not in hardware.flops_per_s:
        raise InputError(f"the {hardware.name} has no bfloat16; choose the precision fp16 or fp32")
    return hardware


class _Model:
    """The model on the meta device, with those parts of a recipe that change its modules."""

    def __init__(self, architecture: Architecture, recipe: Recipe) -> None:
        is_16_bit = recipe.precision in ("bf16-weights", "bf16-master")
        module = architecture.build(torch.bfloat16 if is_16_bit else torch.float32)
        self.name, self.weights = type(module).__name__, sum(each.numel() for each in module.parameters())
        self.lora_keywords = architecture.lora_keywords(module, recipe) if recipe.lora_rank else {}
        self.module = with_lora(module, self.lora_keywords) if recipe.lora_rank else module
        if recipe.precision == "bf16-master":  # the strategy casts the adapters, as it does all weights
            for weight in self.module.parameters():
                weight.data = weight.data.bfloat16()
        self.stacks = layer_stacks(self.module)
        self.kinds: dict[str, list[int]] = {}
        settings = architecture.text_config.to_dict().values()
        for name, stack in self.stacks.items():
            listed = [each for each in settings if isinstance(each, list) and len(each) == len(stack)]
            kinds = [(kind_of(layer), *(repr(each[k]) for each in listed)) for k, layer in enumerate(stack)]
            self.kinds[name] = [kinds.index(kind) for kind in kinds]
        apply_recipe(self.module, fused_norm=recipe.fused_norm, chunked_loss=recipe.chunked_loss)
        self.whole = WholeModel(self.module)
        self.updates: dict[tuple[str, float | None], Workload] = {}
        """A trace with each optimizer and norm to clip to. Later traces leave those out, as no batch changes them."""
        if recipe.chunked_loss:  # the loss reads the output layer's weight, so that cannot be a unit of FSDP's
            names = {each: name for name, each in self.module.named_modules()}
            del self.whole.module_kinds[names[module.get_output_embeddings()]]
        if recipe.precision == "bf16-master":
            self.whole.store_in_float32()


@dataclass(frozen=True)
class _Trace:
    workload: Workload
    """Of the layers that ran."""
    layers: TracedLayers
    exemplars: dict[str, dict[_Kind, int]]
    """For each stack, the index of the layer that stands for each kind."""
    notes: tuple[str, ...]


class ConfigEstimator:
    """Estimates one model under many recipes. Those that differ only in the share of checkpointing share a trace."""

    def __init__(self, architecture: Architecture, gpu: Gpu, roofline: Roofline | None = None) -> None:
        self.architecture, self.gpu, self._roofline = architecture, gpu, roofline or Roofline()
        self._models: dict[Hashable, _Model] = {}
        self._traces: dict[Hashable, _Trace] = {}

    def estimate(self, recipe: Recipe) -> Workload:
        recipe = replace(recipe, seq=self.architecture.sequence_length(recipe.seq))
        model, trace, exemplars = self._traced(recipe)
        workload = trace.layers.repeated(trace.workload, model.whole, exemplars)
        workload = _with_whole_update(workload, model.updates[recipe.optimizer, recipe.max_grad_norm])
        workload = as_estimate(workload, self.gpu, trace.notes)
        return replace(
            workload,
            name=model.name,
            param_dtype="bfloat16" if recipe.precision == "bf16-master" else None,
            source=f"{workload.source}: {model.weights:,} parameters, {recipe}",
            notes=(*workload.notes, *self.architecture.notes),
        )

    def model_flops(self, recipe: Recipe) -> float:
        """Of one sequence's matrix products and attention in forward and backward, with nothing computed twice."""
        _, trace, exemplars = self._traced(replace(recipe, batch=1, checkpointing=False, compile=False))
        return trace.layers.flops(exemplars)

    def layer_count(self, recipe: Recipe) -> int:
        """In the deepest stack."""
        return max(map(len, self._model(recipe).stacks.values()), default=0)

    def lora_keywords(self, recipe: Recipe) -> dict[str, Any]:
        return self._model(recipe).lora_keywords

    def _model(self, recipe: Recipe) -> _Model:
        weights = recipe.precision if recipe.precision.startswith("bf16-") else None
        key = (weights, recipe.lora_rank, recipe.lora_targets, recipe.fused_norm, recipe.chunked_loss)
        if key not in self._models:
            with self.architecture.explained():
                self._models[key] = _Model(self.architecture, recipe)
        return self._models[key]

    def _traced(self, recipe: Recipe) -> tuple[_Model, _Trace, dict[str, str]]:
        """Also the exemplar of each layer between a stack's first and last."""
        model = self._model(recipe)
        if (recipe.checkpointing or recipe.compile) and not model.stacks:
            raise InputError(f"{model.name} has no list of layers; leave out checkpointing and compile")
        kinds = {
            name: list(zip(each, checkpointed_layers(recipe.checkpointing, len(each)), strict=True))
            for name, each in model.kinds.items()
        }
        needed = tuple((each[0], frozenset(each[1:-1]), each[-1]) for each in kinds.values())
        key = (replace(recipe, checkpointing="ops" if recipe.checkpointing == "ops" else False), needed)
        if key not in self._traces:
            with self.architecture.explained():
                self._traces[key] = self._trace(model, recipe, kinds)
        trace = self._traces[key]
        exemplars = {
            f"{name}.{index}": f"{name}.{trace.exemplars[name][kind]}"
            for name, each in kinds.items()
            for index, kind in enumerate(each[1:-1], 1)
        }
        return model, trace, exemplars

    def _trace(self, model: _Model, recipe: Recipe, kinds: Mapping[str, Sequence[_Kind]]) -> _Trace:
        exemplars = {name: {kind: each.index(kind, 1) for kind in each[1:-1]} for name, each in kinds.items()}
        emulated, module, inner = EmulatedGpu(self.gpu, self._roofline), model.module, transformers_model(model.module)
        with ExitStack() as undo:
            names = []
            for name, stack in model.stacks.items():
                kept = sorted({0, *exemplars[name].values(), len(stack) - 1})
                names.append([f"{name}.{index}" for index in kept])
                for index in kept:
                    if kinds[name][index][1]:
                        forward = checkpointed(stack[index].forward, by_operator=recipe.checkpointing == "ops")
                        undo.enter_context(patch.object(stack[index], "forward", forward))
                undo.enter_context(skipping(stack, kept))
            undo.enter_context(_matmul_precision("tf32" if recipe.precision == "tf32" else "ieee"))

            def start_trace(*arguments: Any) -> OperatorTrace:
                trace = OperatorTrace(emulated, *arguments)
                undo.callback(setattr, inner, "loss_function", inner.loss_function)
                inner.loss_function = trace.watching_loss(inner.loss_function)
                return trace

            trained = [each for each in module.parameters() if each.requires_grad]
            optimizer = torch.optim.AdamW(trained, fused=recipe.optimizer == "adamw-fused" or None)
            tokens = torch.zeros(recipe.batch, recipe.seq or 0, dtype=torch.long, device="meta")
            step = partial(_step, self.architecture, recipe, tokens)
            job, update = Job(module, step), (recipe.optimizer, recipe.max_grad_norm)
            if update not in model.updates:
                job = replace(job, optimizer=optimizer, max_grad_norm=recipe.max_grad_norm)
            workload, trace = emulate(job, emulated, start_trace)
            model.updates.setdefault(update, workload)
            if recipe.compile:
                _compile(module, trace, names)
            layers = TracedLayers(module, trace, names, self.gpu, self._roofline)
        return _Trace(workload, layers, exemplars, tuple(emulated.notes))


def _step(architecture: Architecture, recipe: Recipe, tokens: torch.Tensor, module: nn.Module) -> Any:
    dtype = AUTOCAST_TYPES.get(recipe.precision)
    with torch.autocast("cuda", getattr(torch, dtype) if dtype else None, enabled=dtype is not None):
        if not architecture.takes_labels:
            return next(tensors_in(module(input_ids=tokens))).mean()
        labels = tokens[:, 0] if architecture.head == "SequenceClassification" else tokens
        return module(input_ids=tokens, labels=labels).loss


def _compile(model: nn.Module, trace: OperatorTrace, stacks: Sequence[Sequence[str]]) -> None:
    """Each layer is a graph, whose gradients all arrive at the end of its backward. The loss is one more."""
    regions = []
    for names in stacks:
        forward, backward = layer_ranges(model, trace, names)
        regions += [(forward[name], backward[name]) for name in names]
    for index, position in trace.arrivals.items():
        trace.arrivals[index] = next((span.stop - 1 for _, span in regions if position in span), position)
    if bounds := trace.loss_bounds:
        regions.append((range(bounds[0], bounds[1]), range(trace.turn or 0, bounds[-1])))
    fuse(trace.operators, regions)


def _with_whole_update(workload: Workload, traced: Workload) -> Workload:
    """Clipping and the optimizer cost the device by the byte, and the host by the tensor."""
    used, traced_used = ([each.size_bytes for each in w.gradients if not each.unused] for w in (workload, traced))
    by_bytes, by_count = sum(used) / sum(traced_used), len(used) / len(traced_used)
    host, state = traced.host, traced.optimizer
    assert host is not None
    assert workload.host is not None
    assert state is not None
    return replace(
        workload,
        clip_s=traced.clip_s * by_bytes,
        optimizer_s=traced.optimizer_s * by_bytes,
        max_grad_norm=traced.max_grad_norm,
        host=replace(workload.host, clip_s=host.clip_s * by_count, optimizer_s=host.optimizer_s * by_count),
        optimizer=replace(
            state,
            state_bytes=round(state.state_bytes * by_bytes),
            temporary_bytes=round(state.temporary_bytes * by_bytes),
        ),
    )


@contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before

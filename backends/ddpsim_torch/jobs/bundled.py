"""Builds the bundled jobs. Their weights are the same on every rank, and their data differs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from ddpsim_torch.base.devices import current_device
from ddpsim_torch.base.job import Job
from ddpsim_torch.jobs.models.bert import BERT
from ddpsim_torch.jobs.models.decoder import Decoder
from ddpsim_torch.jobs.models.gpt2 import GPT2
from ddpsim_torch.jobs.models.resnet import ResNet

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class _Recipe:
    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    optimizer: Callable[[Iterator[nn.Parameter]], Optimizer] | None = None
    autocast_on_gpu: bool = False


def _images(count: int, side: int, classes: int) -> Batch:
    return torch.randn(count, 3, side, side), torch.randint(classes, (count,))


def _tokens(count: int, length: int, vocabulary: int) -> Batch:
    return torch.randint(vocabulary, (count, length)), torch.randint(vocabulary, (count, length))


_MOMENTUM = partial(SGD, lr=0.01, momentum=0.9)
_FUSED_ADAMW = partial(AdamW, fused=True)
_RECIPES = {
    "resnet18": _Recipe(partial(ResNet, (2, 2, 2, 2), classes=1000), partial(_images, 64, 224, 1000), _MOMENTUM),
    "resnet50": _Recipe(
        partial(ResNet, (3, 4, 6, 3), bottleneck=True, classes=1000), partial(_images, 64, 224, 1000), _MOMENTUM
    ),
    "gpt2": _Recipe(
        partial(GPT2, layers=12, width=768, heads=12, vocabulary=50257, positions=1024),
        partial(_tokens, 8, 1024, 50257),
        AdamW,
        autocast_on_gpu=True,
    ),
    "bert-large": _Recipe(
        partial(BERT, layers=24, width=1024, heads=16, vocabulary=30522, positions=512),
        partial(_tokens, 8, 512, 30522),
        AdamW,
        autocast_on_gpu=True,
    ),
    "decoder-7b": _Recipe(
        partial(Decoder, layers=32, width=4096, hidden=11008, heads=32, vocabulary=32000, dtype=torch.bfloat16),
        partial(_tokens, 1, 2048, 32000),
        _FUSED_ADAMW,  # the default's temporaries, as large as the weights, would not fit in 80 GB
    ),
    "resnet-mini": _Recipe(partial(ResNet, (2, 2, 2, 2), width=40, classes=100), partial(_images, 24, 64, 100)),
    "gpt2-mini": _Recipe(
        partial(GPT2, layers=5, width=256, heads=4, vocabulary=1024, positions=128),
        partial(_tokens, 4, 128, 1024),
        _FUSED_ADAMW,
    ),
    "bert-mini": _Recipe(
        partial(BERT, layers=4, width=256, heads=4, vocabulary=4096, positions=128), partial(_tokens, 4, 128, 4096)
    ),
}


def bundled_job(name: str, device: torch.device | None = None, *, on_meta: bool = False) -> Job:
    """One of `BUNDLED_JOBS`, by default on this rank's device. The meta device stands for a GPU.

    `on_meta` leaves only the model there, and the batch on the device.
    """
    recipe, device = _RECIPES[name], device or current_device()
    gpus = [device] if device.type == "cuda" else []
    seed = torch.cuda.manual_seed if gpus else torch.default_generator.manual_seed
    with torch.random.fork_rng(gpus), device:
        seed(0)
        with torch.device("meta") if on_meta else device:
            model = recipe.model()
        seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
        batch = recipe.batch()
    autocast = recipe.autocast_on_gpu and device.type != "cpu"
    lacks_bfloat16 = bool(gpus) and not torch.cuda.is_bf16_supported(including_emulation=False)

    def step(module: nn.Module) -> torch.Tensor:
        if not autocast:
            return module(*batch)  # type: ignore[no-any-return]
        with torch.autocast("cuda", torch.float16 if lacks_bfloat16 else torch.bfloat16):
            return module(*batch)  # type: ignore[no-any-return]

    return Job(model, step, optimizer=recipe.optimizer(model.parameters()) if recipe.optimizer else None)

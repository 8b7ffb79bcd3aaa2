"""How a language model is trained on one rank, whatever the strategy."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ddpsim.data.checks import check_choice, check_count, check_number
from ddpsim.errors import InputError

PRECISIONS = ("bf16", "fp16", "tf32", "fp32", "bf16-weights", "bf16-master")
AUTOCAST_TYPES = {"bf16": "bfloat16", "fp16": "float16"}
"""The precisions that train float32 weights under autocast."""
OPTIMIZERS = ("adamw", "adamw-fused")

Checkpointing = bool | float | Literal["ops"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keywords of `estimate_config`, which explains them."""

    batch: int = 1
    seq: int | None = None
    precision: str = "bf16"
    checkpointing: Checkpointing = False
    compile: bool = False
    fused_norm: bool = False
    chunked_loss: bool = False
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] | None = None
    optimizer: str = "adamw"
    max_grad_norm: float | None = 1.0

    def __post_init__(self) -> None:
        check_count("batch", self.batch, low=1, high=2**16)
        for name, most in (("seq", 2**22), ("lora_rank", 2**12)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), low=1, high=most)
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        checkpointed_layers(self.checkpointing, 0)
        for name in ("compile", "fused_norm", "chunked_loss"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} is {getattr(self, name)!r}; give True or False")
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, low=1e-12, high=1e12, unit=", or None not to clip,")
        if (targets := self.lora_targets) is not None:
            if not isinstance(targets, list | tuple) or not targets or not all(isinstance(t, str) for t in targets):
                raise InputError(f'lora_targets is {targets!r}; give a list of names, such as ["q_proj", "v_proj"]')
            if self.lora_rank is None:
                raise InputError("lora_targets is given without lora_rank; give the adapters' rank too")
            object.__setattr__(self, "lora_targets", tuple(targets))

    @property
    def keywords(self) -> dict[str, Any]:
        return asdict(self) | {"lora_targets": self.lora_targets and list(self.lora_targets)}

    @property
    def matmul_dtype(self) -> str:
        """Which of a GPU's rates its matrix products run at."""
        return {"fp16": "float16", "tf32": "tf32", "fp32": "float32"}.get(self.precision, "bfloat16")

    def __str__(self) -> str:
        choices = {
            f"LoRA of rank {self.lora_rank}": self.lora_rank,
            describe_checkpointing(self.checkpointing): self.checkpointing,
            "compiled": self.compile,
            "fused norms": self.fused_norm,
            "a chunked loss": self.chunked_loss,
            "fused AdamW" if self.optimizer == "adamw-fused" else "AdamW": True,
            "clipping": self.max_grad_norm,
        }
        chosen = (words for words, value in choices.items() if value)
        return ", ".join([f"{self.batch} × {self.seq} tokens", self.precision, *chosen])


def checkpointed_layers(checkpointing: Checkpointing, layers: int) -> list[bool]:
    """Which layers of a stack are checkpointed: the nearest count to the share, evenly spread from the first."""
    share = 1.0 if checkpointing == "ops" else checkpointing
    if not isinstance(share, int | float) or not 0 <= share <= 1:
        raise InputError(
            f'checkpointing is {checkpointing!r}; give True, False, a share of the layers from 0 to 1, or "ops"'
        )
    count = round(share * layers)
    return [index * count % layers < count for index in range(layers)]


def applying_code(keywords: Mapping[str, Any]) -> str:
    """The call that changes a model as these keywords of a recipe say, or nothing if they change nothing."""
    names = ("checkpointing", "compile", "fused_norm", "chunked_loss")
    changes = ", ".join(f"{name}={keywords[name]!r}" for name in names if keywords.get(name))
    return f"ddpsim.apply_recipe(model, {changes})" if changes else ""


def describe_checkpointing(checkpointing: Checkpointing) -> str:
    if isinstance(checkpointing, str):
        return "per-operator checkpointing"
    if 0 < checkpointing < 1:
        return f"checkpointing of {checkpointing:.0%} of the layers"
    return "checkpointing" if checkpointing else "no checkpointing"

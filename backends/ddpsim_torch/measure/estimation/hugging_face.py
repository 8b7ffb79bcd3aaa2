"""A Hugging Face config as a model on the meta device. It is built from Transformers' own classes, so no weights are
downloaded and no code from a repository runs.
"""

import copy
import importlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ddpsim.data.recipe import Recipe
from ddpsim.errors import InputError
from ddpsim.formats.files import reading
from ddpsim.formats.model_configs import CONFIG_NAME, checked_model_config, read_model_config

Config = str | os.PathLike[str] | Mapping[str, Any]

DEFAULT_SEQ = 2048
_HEADS = {
    "CausalLM": "CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
    "TokenClassification": "TOKEN_CLASSIFICATION",
    "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
}
"""How Transformers' names for an auto class and for its table of architectures end."""
_SCAN_WEIGHT = re.compile(r"\b(A_log|time_decay|igate_preact)\b")
"""Of Mamba and gated delta layers, RWKV and xLSTM, which real runs compute with kernels from other packages."""
_QUANTIZED = "The config describes quantized weights. They were estimated as ordinary ones, which take more room."


class Architecture:
    """The model that a config describes, with the head that it is trained with."""

    def __init__(self, config: Config) -> None:
        self.source = os.fspath(config) if isinstance(config, str | os.PathLike) else None
        """The path, or the name on the hub."""
        self.name = self.source or "the config"
        if isinstance(config, Mapping):
            with reading(self.name):
                self.fields, is_quantized = checked_model_config(dict(config))
        elif name := self.source:
            self.fields, is_quantized = read_model_config(name if os.path.exists(name) else _downloaded(name))
        else:
            raise InputError(f"config is {config!r:.60}; give a path, a name on the hub, or a dict")
        self.notes = [_QUANTIZED] if is_quantized else []
        self._transformers = _extra("transformers", "a Hugging Face config")
        self.drops_outer_config = False
        """Whether `config` is the `text_config` of the one that was given."""
        self.overrides: dict[str, Any] = {"use_cache": False}
        """What is set in `config` beyond what was given."""
        with self.explained():
            self.config, self.head = self._config_and_head()
            for key, value in self.overrides.items():
                setattr(self.config, key, value)
        self.text_config = self.config.get_text_config() if self.head == "ImageTextToText" else self.config
        self.dropped_parts: list[str] = []
        """The modules of a multimodal class that `build` removes."""
        self.unties_head = False
        """Whether `build` gives the output layer a weight of its own."""

    def explained(self) -> AbstractContextManager[None]:
        """Turns whatever Transformers raises into an InputError that names the config."""
        return _explained(self.name, self._transformers)

    @property
    def takes_labels(self) -> bool:
        return self.head in _HEADS

    def sequence_length(self, seq: int | None) -> int:
        with self.explained():
            return _sequence_length(self.text_config, seq)

    def build(self, dtype: torch.dtype) -> Any:
        """With fused attention where the architecture has it, which is Transformers' default."""
        with torch.device("meta"):
            if self.takes_labels:
                auto_class = getattr(self._transformers, f"AutoModelFor{self.head}")
                model = auto_class.from_config(copy.deepcopy(self.config), dtype=dtype, trust_remote_code=False)
            else:
                model = getattr(self._transformers, self.head)(copy.deepcopy(self.config)).to(dtype)
        model.tie_weights()
        # T5's configs overwrite this flag, and its output layer is untied only when the weights are loaded.
        output = model.get_output_embeddings()
        is_tied = output is not None and output.weight is model.get_input_embeddings().weight
        self.unties_head = is_tied and self.fields.get("tie_word_embeddings") is False
        if self.unties_head:
            output.weight = nn.Parameter(output.weight.detach().clone())
        if self.head == "ImageTextToText":
            parts = model.base_model.named_children()
            self.dropped_parts = [name for name, part in parts if part not in (model.get_decoder(), output)]
            for name in self.dropped_parts:
                setattr(model.base_model, name, None)
        if any(_SCAN_WEIGHT.search(name) for name, _ in model.named_parameters()):
            raise InputError(
                f"a {self.config.model_type} trains with scan kernels from other packages, and only Transformers' "
                "fallback without them can be estimated, which takes many times the time and memory; profile the real "
                "model with ddpsim.profile"
            )
        return model.train()

    def lora_keywords(self, model: Any, recipe: Recipe) -> dict[str, Any]:
        """Of `LoraConfig`. The default targets are PEFT's, or else the linear layers apart from the output layer."""
        defaults = _extra("peft", "LoRA").utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        names = {name: module for name, module in model.named_modules() if module is not model.get_output_embeddings()}
        linear = {
            name.rpartition(".")[2]
            for name, module in names.items()
            if isinstance(module, nn.Linear | self._transformers.Conv1D)
        }
        for target in recipe.lora_targets or ():
            if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
                raise InputError(f"lora_targets has {target!r}, which names no module; choose from {sorted(linear)}")
        targets = recipe.lora_targets or defaults.get(self.text_config.model_type) or sorted(linear)
        return {"r": recipe.lora_rank, "target_modules": list(targets)}

    def _class_for(self, config: Any, head: str) -> Any:
        return getattr(self._transformers, f"MODEL_FOR_{_HEADS[head]}_MAPPING").get(type(config), None)

    def _config_and_head(self) -> tuple[Any, str]:
        """The head is a key of `_HEADS`, or the name of a class whose labels ddpsim cannot make up."""
        transformers, model_type = self._transformers, self.fields["model_type"]
        if model_type not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"Transformers {transformers.__version__} does not know the model_type {model_type!r}, and ddpsim runs "
                "no remote code; upgrade Transformers, or build the model on the meta device and call ddpsim.estimate"
            )
        config = whole = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(self.fields))
        named = str((self.fields.get("architectures") or [""])[0])
        if getattr(whole, "text_config", None) is not None:
            config = whole.text_config
            if isinstance(is_tied := getattr(whole, "tie_word_embeddings", None), bool):
                self.overrides["tie_word_embeddings"] = is_tied
            self.notes.append(f"Only the language model of this {model_type} was estimated, without its other parts.")
        heads = [head for head in _HEADS if named.endswith(head)]
        if getattr(config, "is_encoder_decoder", False):
            heads = [head for head in heads if "Classification" in head] + ["Seq2SeqLM"]
        else:
            heads += ["CausalLM"] if named.endswith("LMHeadModel") else ["MaskedLM", "CausalLM"]
        head = next((head for head in heads if self._class_for(config, head)), None)
        if head is None and config is not whole and self._class_for(whole, "ImageTextToText"):
            return whole, "ImageTextToText"
        if head is None:
            raise InputError(
                f"a {model_type} is not a language model, so ddpsim cannot make up its batch; build it on the meta "
                "device and call ddpsim.estimate with a step of your own"
            )
        if head == "SequenceClassification":
            self.overrides["problem_type"] = "regression" if config.num_labels == 1 else "single_label_classification"
            self.overrides["pad_token_id"] = getattr(config, "pad_token_id", None) or 0
        self.drops_outer_config = config is not whole
        chosen = self._class_for(config, head).__name__
        if config is not whole or named in ("", chosen):
            return config, head
        is_bare = named == getattr(transformers.MODEL_MAPPING.get(type(config), None), "__name__", None)
        if is_bare or named.endswith("ForPreTraining") or not hasattr(transformers, named):
            self.notes.append(f"The config names {named}. It was estimated as {chosen}, whose loss ddpsim knows.")
            return config, head
        self.notes.append(f"ddpsim cannot make up labels for {named}, so the mean of its output stands for the loss.")
        return config, named


def with_lora(model: nn.Module, keywords: Mapping[str, Any]) -> Any:
    """PEFT keeps the adapters in float32."""
    peft = _extra("peft", "LoRA")
    with torch.device("meta"):
        return peft.get_peft_model(model, peft.LoraConfig(**keywords))


def _extra(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        extra = "peft" if package == "peft" else "transformers"
        raise InputError(f"{purpose} needs {package}; install it with: pip install 'ddpsim[{extra}]'") from None


def _downloaded(name: str) -> str:
    if name.endswith(".json") or Path(name).is_absolute() or name.startswith("."):
        raise InputError(f"{name}: there is no such file or folder; check the path")
    hub = _extra("huggingface_hub", "a name on the Hugging Face hub")
    try:
        return str(hub.hf_hub_download(name, CONFIG_NAME))
    except Exception as error:  # its own errors, and those of whichever HTTP library it uses
        raise InputError(
            f"{name} is no file or folder, and the Hugging Face hub gave no {CONFIG_NAME} for it ({_gist(error)}); "
            f"check the name, log in with `hf auth login` if the model is gated, or give the path of its {CONFIG_NAME}"
        ) from None


@contextmanager
def _explained(name: str, transformers: Any) -> Iterator[None]:
    """A wrong field can raise anything, anywhere in Transformers. Its advice is for a real run, so it is silenced."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InputError) else error
        if cause is None:
            raise InputError(f"{name}: {error}") from None
        raise InputError(
            f"{name}: Transformers {transformers.__version__} cannot build this model and run it without weights "
            f"({_gist(cause)}); check the config's fields, or profile the real model with ddpsim.profile"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _sequence_length(config: Any, seq: int | None) -> int:
    positions = getattr(config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return seq or DEFAULT_SEQ
    is_rotary = any("rope" in key or "rotary" in key for key in config.to_dict())
    if seq is not None and seq > positions and not is_rotary:
        raise InputError(f"seq is {seq}, and the model has {positions} positions; give at most that many")
    return seq or min(DEFAULT_SEQ, positions - positions % 8 or positions)  # RoBERTa's 514 hold 512 tokens

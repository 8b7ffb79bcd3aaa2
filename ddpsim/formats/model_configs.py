"""A Hugging Face `config.json`: telling one from other files and reading it, without torch or Transformers."""

import json
import re
from pathlib import Path
from typing import Any

from ddpsim.data.checks import check_count
from ddpsim.errors import InputError
from ddpsim.formats.files import PathLike, read_text, reading
from ddpsim.units import MIB, format_bytes

CONFIG_NAME = "config.json"
MAX_CONFIG_BYTES = 16 * MIB
MAX_LAYERS = 512

_LAYER_COUNT = re.compile(r"(num|n)_(hidden_|decoder_)?layers?|(en|de)coder_layers")
_OTHER_COUNT = re.compile(r"(num|n)_\w*(experts|labels|heads)")
# These name code or kernels to fetch, or weights that only their own library can train.
_LEFT_OUT = re.compile(r"auto_map|custom_pipelines|quantization_config|.*_implementation.*")


def is_model_config(name: str) -> bool:
    """Whether `name` is a model's config, or a folder with one. A broken `config.json` counts, to be refused later."""
    path = Path(name)
    try:
        if path.is_dir():
            return (path / CONFIG_NAME).is_file()
        if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
            return False
        text = read_text(path)
    except (InputError, OSError, ValueError):
        return path.name == CONFIG_NAME
    is_ddpsims = re.search(r'"format"\s*:\s*"ddpsim\.|"traceEvents"', text)
    return not is_ddpsims and (path.name == CONFIG_NAME or bool(re.search(r'"(model_type|architectures)"\s*:', text)))


def looks_like_hub_name(name: str) -> bool:
    """Whether it reads as `owner/model`, and not as a file that is missing from a folder that is there."""
    owner, _, model = name.partition("/")
    is_a_file = model.endswith((".json", ".gz", ".txt", ".log", ".csv", ".py"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_a_file and not Path(owner, model).exists()


def read_model_config(path: PathLike) -> tuple[dict[str, Any], bool]:
    """The config without whatever would fetch code, and whether it described quantized weights."""
    file = Path(path, CONFIG_NAME) if Path(path).is_dir() else Path(path)
    with reading(file):
        if file.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"is larger than {format_bytes(MAX_CONFIG_BYTES)}; give the model's {CONFIG_NAME} alone")
        return checked_model_config(read_json_object(file))


def checked_model_config(config: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The same for a config that has been read."""
    if not isinstance(config.get("model_type"), str):
        raise InputError(f'has no "model_type"; give the {CONFIG_NAME} of a Transformers model, not of an adapter')
    return _checked(config), _is_quantized(config)


def _is_quantized(config: dict[str, Any]) -> bool:
    parts = (value for value in config.values() if isinstance(value, dict))
    return bool(config.get("quantization_config")) or any(map(_is_quantized, parts))


def read_json_object(path: PathLike) -> dict[str, Any]:
    with reading(path):
        text = read_text(path)
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"is not valid JSON ({error}); mend it, or copy it again") from None
        if not isinstance(value, dict):
            raise InputError(f"holds a {type(value).__name__}; give a JSON object")
        return value


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    """Counts are checked here because Transformers would build that many of each before anything else could refuse."""
    for key, value in config.items():
        if value is not None and _LAYER_COUNT.fullmatch(key):
            check_count(key, value, low=1, high=MAX_LAYERS)
        elif isinstance(value, int) and _OTHER_COUNT.fullmatch(key):
            check_count(key, value, high=100_000)
    kept = {key: value for key, value in config.items() if not _LEFT_OUT.fullmatch(key)}
    return {key: _checked(value) if isinstance(value, dict) else value for key, value in kept.items()}

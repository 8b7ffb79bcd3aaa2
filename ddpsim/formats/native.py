"""ddpsim's own JSON files."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from ddpsim.data.checks import way_out
from ddpsim.data.cluster import Cluster
from ddpsim.data.plan import Plan
from ddpsim.data.settings import Settings
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.formats.files import PathLike, read_text, reading, write_text
from ddpsim.strategies import settings_type_of

VERSION = 1
MAX_NESTING = 32
FORMATS: dict[type, str] = {Workload: "ddpsim.workload", Cluster: "ddpsim.cluster", Plan: "ddpsim.plan"}
_RESULT_FIELDS = frozenset({"step_s", "passed", "validation", "rows"})

Saved = TypeVar("Saved", Workload, Cluster, Plan)
Checked = TypeVar("Checked")


def save(value: Workload | Cluster | Plan, path: PathLike) -> None:
    write_text(path, json.dumps(to_document(value), indent=1) + "\n")


def load(kind: type[Saved], path: PathLike) -> Saved:
    with reading(path):
        return convert(fields_of(kind, parse_json(read_text(path))), kind)


def to_document(value: Workload | Cluster | Plan) -> dict[str, Any]:
    return {"format": FORMATS[type(value)], "version": VERSION, **to_plain(value)}


def to_plain(value: Any) -> Any:
    """Data classes as JSON values, leaving out fields that hold their default."""
    if isinstance(value, Settings):
        return to_plain(value.saved)
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: to_plain(item) for field, item in fields if item != _default_of(field)}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    return value.item() if hasattr(value, "item") else value  # numpy scalars


def parse_json(text: str) -> Any:
    too_deep = InputError(f"nests deeper than the limit of {MAX_NESTING} levels; check that it is the right file")
    try:
        # The standard parser reads NaN and Infinity, so that the range checks can name their field.
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"is not valid JSON ({error}); if it was cut short, write it again") from None
    level = [document]
    for _ in range(MAX_NESTING + 1):
        containers = (item.values() if isinstance(item, dict) else item for item in level if _is_nested(item))
        level = [item for container in containers for item in container if _is_nested(item)]
    if level:
        raise too_deep
    return document


def fields_of(kind: type, document: Any) -> dict[str, Any]:
    """A document's fields, once its `format` and `version` are known to be right."""
    expected = FORMATS[kind]
    found = document.get("format") if isinstance(document, dict) else None
    if found != expected:
        if found in FORMATS.values():
            raise InputError(f"format is {found!r} where {expected!r} is needed; check the order of the files")
        if found is None and isinstance(document, dict) and not _RESULT_FIELDS.isdisjoint(document):
            raise InputError("is a result as --json prints it, which is not read back; use a file that -o wrote")
        problem = 'is JSON but has no "format"' if found is None else f"format is {found!r:.60}"
        raise InputError(f'{problem}; a {kind.__name__.lower()} file has "format": "{expected}"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise InputError(f'version is {version!r}; write "version": {VERSION}')
    if version > VERSION:
        raise InputError(f"version is {version}, and this ddpsim reads up to {VERSION}; upgrade ddpsim")
    return {key: value for key, value in document.items() if key not in ("format", "version")}


def convert(fields: Any, kind: type[Checked]) -> Checked:
    """Builds a data class from JSON values, refusing wrong types, wrong ranges and unknown fields."""
    try:
        value = msgspec.convert(_with_whole_numbers(fields), kind, dec_hook=_read_settings)
    except msgspec.ValidationError as error:
        message, _, place = str(error).partition(" - at `$")
        if ";" not in message:  # msgspec's own messages offer no way out
            message = re.sub(r"^Object missing", "lacks the", message) + "; correct it as docs/reference.md shows"
        place = place.strip(".`")
        raise InputError(f"{place}: {message}" if place else message) from None
    except (OverflowError, UnicodeError) as error:
        raise InputError(f"holds a value that cannot be used ({error}); correct it") from None
    _refuse_unknown_fields(fields, value, "")
    return value


def _read_settings(_: type, written: Any) -> Settings:
    if not isinstance(written, dict) or not isinstance(stock := written.get("ddp_kwargs", {}), dict):
        raise InputError("the settings and their ddp_kwargs must be objects; make the plan again")
    keywords = {key: value for key, value in written.items() if key not in ("strategy", "ddp_kwargs")}
    settings_type = settings_type_of(written.get("strategy"))
    typed = {
        key: msgspec.convert(keywords[key], kind) for key, kind in settings_type.saved_types.items() if key in keywords
    }
    return settings_type.parse(stock | keywords | typed)


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InputError(f"the field {key!r} stands twice in one object; keep one")
        fields[key] = value
    return fields


def _with_whole_numbers(value: Any) -> Any:
    """JSON does not tell 4096 from 4096.0 or 4.096e3, so sizes may be written in any of these ways."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(item) for item in value]
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _refuse_unknown_fields(written: Any, value: Any, place: str) -> None:
    """A misspelt optional field would otherwise silently take its default."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Settings):
        known = value.__dataclass_fields__
        for key, item in written.items():
            if key not in known:
                raise InputError(f"{place}{key} is not a known field; {way_out(key, known)}")
            if _is_nested(item):
                _refuse_unknown_fields(item, getattr(value, key), f"{place}{key}.")
    elif isinstance(value, tuple):
        for position, (item, converted) in enumerate(zip(written, value, strict=True)):
            _refuse_unknown_fields(item, converted, f"{place.rstrip('.')}[{position}].")

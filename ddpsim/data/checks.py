"""Range checks for the data classes, with limits set well above real use."""

import difflib
import numbers
from collections.abc import Collection

from ddpsim.errors import InputError

MAX_SECONDS = 1e6
MAX_BYTES = 2**46
MAX_GRADIENTS = 100_000
MAX_RANKS = 2**20
MAX_FACTOR = 1e6


def check_number(field: str, value: object, *, low: float = 0, high: float, unit: str = "") -> None:
    is_number = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if not is_number or not low <= value <= high:  # type: ignore[operator]  # NaN fails both comparisons
        raise InputError(f"{field} is {value!r}; give a number{unit} from {low:g} to {high:g}")


def check_seconds(field: str, value: object) -> None:
    check_number(field, value, high=MAX_SECONDS, unit=" of seconds")


def check_factor(field: str, value: object) -> None:
    check_number(field, value, low=1 / MAX_FACTOR, high=MAX_FACTOR, unit=" to multiply by,")


def check_count(field: str, value: object, *, low: int = 0, high: int) -> None:
    is_whole = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not is_whole or not low <= value <= high:  # type: ignore[operator]
        raise InputError(f"{field} is {value!r}; give a whole number from {low} to {high}")


def check_choice(field: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise InputError(f"{field} is {value!r}; choose one of {', '.join(map(repr, choices))}")


def check_type(field: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        name = kind.__name__
        if value is None and name in ("Plan", "Timeline"):
            raise InputError(f"{field} is None, as advice.best is where nothing fits; give a ddpsim.{name}")
        loading = f", and read a file with ddpsim.{name}.load(path)" if hasattr(kind, "load") else ""
        raise InputError(
            f"{field} is a {type(value).__name__}, not a ddpsim.{name}; check the order of the arguments{loading}"
        )


def way_out(name: str, known: Collection[str], otherwise: str = "") -> str:
    """The end of an error about an unknown name: the nearest known one, or else all of them."""
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"did you mean {close[0]}?" if close else otherwise or f"choose from {', '.join(known)}"

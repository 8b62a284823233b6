"""Readers that turn a setting's value, typed or as text, into plain JSON, or say what is wrong with it."""

import math
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from neuroprofile.checks import require_choice, require_count, require_number

Kind = Callable[[str, Any], Any]


def _numeric(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str):
        with suppress(ValueError, ZeroDivisionError, OverflowError):
            top, _, bottom = value.partition("/")
            return float(Fraction(top) / Fraction(bottom)) if bottom else float(value)
    return value


def whole(at_least: int = 1) -> Kind:
    def read(name: str, value: Any) -> int:
        parsed = int(value) if isinstance(value, str) and value.isdecimal() else _numeric(value)
        parsed = int(parsed) if isinstance(parsed, float) and parsed.is_integer() else parsed
        require_count(name, parsed, at_least=at_least)
        return int(parsed)

    return read


def number(at_most: float = math.inf) -> Kind:
    """A positive number, which may be written as a fraction such as 1/255."""

    def read(name: str, value: Any) -> float:
        require_number(name, parsed := _numeric(value), above=0, at_most=at_most)
        return float(parsed)

    return read


def choice(*options: str) -> Kind:
    def read(name: str, value: Any) -> str:
        require_choice(name, value, options)
        return value

    return read


def flag(name: str, value: Any) -> bool:
    word = str(value).lower()
    require_choice(name, word, ("true", "false", "yes", "no", "on", "off", "1", "0"))
    return word in ("true", "yes", "on", "1")


def text(name: str, value: Any) -> str:
    if not str(value):
        raise ValueError(f"{name} is empty. Give it a value or leave it out.")
    return str(value)


def path(name: str, value: Any) -> str:
    """Absolute, since notebooks run in another directory."""
    return str(Path(text(name, value)).expanduser().absolute())


def names(name: str, value: Any) -> list[str]:
    items = [
        str(item).strip() for item in (value if isinstance(value, list | tuple) else str(value).split(","))
    ]
    if len(items) < 2 or "" in items or len(set(items)) < len(items):
        raise ValueError(f"{name} must be two or more different names, separated by commas, not {value!r}.")
    return items


def shape(name: str, value: Any) -> list[int]:
    sizes = value if isinstance(value, list | tuple) else str(value).replace("x", ",").split(",")
    if len(sizes) not in (2, 3):
        raise ValueError(f"{name} must be HEIGHT,WIDTH or HEIGHT,WIDTH,CHANNELS, not {value!r}.")
    return [whole()(name, size) for size in sizes]

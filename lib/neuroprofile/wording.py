"""Numbers, lists and tables as a reader sees them."""

import re
from typing import Any

import pandas as pd

# XML cannot hold these, and a terminal would obey some of them.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def as_text(table: pd.DataFrame, formats: dict[str, str] | str = ".3g") -> pd.DataFrame:
    """Every cell as text. `formats` gives a format spec for each column, or one for all that hold floats."""

    def cell(value: Any, column: str) -> str:
        if isinstance(value, str):
            return value
        if pd.isna(value):
            return "-"
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(formats, dict) and column in formats:
            return format(value, formats[column])
        return format(
            value, "," if isinstance(value, int) else formats if isinstance(formats, str) else ".3g"
        )

    return pd.DataFrame(
        {str(name): [cell(v, name) for v in table[name].astype(object)] for name in table.columns}
    )


def listed(items: Any, most: int = 6) -> str:
    """Items as in a sentence: "a, b and c"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]])) or "none"


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def percent(share: float, digits: int = 0) -> str:
    return "an unknown share" if pd.isna(share) else f"{share:.{digits}%}"


def span(values: Any, spec: str) -> str:
    """The range of some numbers, as "low to high"."""
    known = pd.Series(values, dtype=float).dropna()
    if known.empty:
        return "not measurable"
    low, high = format(known.min(), spec), format(known.max(), spec)
    return low if low == high else f"{low} to {high}"

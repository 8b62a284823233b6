"""Text and tables as a notebook shows them and the report repeats them. Users' text stays text."""

import re
from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd

_NO_MATH = "tex2jax_ignore mathjax_ignore"


@dataclass(frozen=True, repr=False)
class Paragraph:
    lead: str
    text: str

    def __repr__(self) -> str:
        return f"{self.lead} {self.text}".strip()

    def _repr_html_(self) -> str:
        return (
            f'<p class="{_NO_MATH}" style="max-width:48em"><b>{escape(self.lead)}</b> {escape(self.text)}</p>'
        )


@dataclass(frozen=True, repr=False)
class Table:
    cells: pd.DataFrame
    caption: str

    def __repr__(self) -> str:
        return f"{self.caption}\n{self.cells.to_string(index=False)}"

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            table = self.cells.to_html(index=False, border=0, classes=_NO_MATH.split())
        return Paragraph("", self.caption)._repr_html_() + table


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


def column_kinds(cells: pd.DataFrame) -> list[str]:
    """How to set each column of text: as a "number", a "word" or wrapping "prose"."""

    def kind(column: pd.Series) -> str:
        if all(re.fullmatch(r"([-+≤≥\d.,e%° ()]|to)*", cell) for cell in column):
            return "number"
        return "prose" if max(map(len, column)) > 26 else "word"

    return [kind(column) for _, column in cells.items()]


def listed(items: Any, most: int = 6) -> str:
    """Items as in a sentence: "a, b and c"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]])) or "none"


def percent(share: float, digits: int = 0) -> str:
    return "an unknown share" if pd.isna(share) else f"{share:.{digits}%}"


def span(values: Any, spec: str) -> str:
    """The range of some numbers, as "low to high"."""
    known = pd.Series(values, dtype=float).dropna()
    if known.empty:
        return "not measurable"
    low, high = format(known.min(), spec), format(known.max(), spec)
    return low if low == high else f"{low} to {high}"

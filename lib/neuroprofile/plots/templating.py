"""What the templates of the study's report and of the audit's page share."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from neuroprofile.display import as_text, counted, listed, percent, span

_PROSE_LETTERS = 16  # the least width of a column of sentences; chosen by eye
_LONGEST_UNWRAPPED = 26  # letters; a column with a longer cell is set as prose; chosen by eye


def new_environment(own_templates: BaseLoader) -> Environment:
    """A Jinja environment over a page's own templates and the shared ones, with the shared filters.

    Text is escaped, and an unknown name is an error.
    """
    environment = Environment(
        loader=ChoiceLoader([own_templates, PackageLoader("neuroprofile.plots")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "counted": counted,
        "listed": listed,
        "percent": percent,
        "span": span,
        "log": np.log,
        "as": format,
        "rows": lambda table: table.to_dict("records"),
        "letters": _letters,
        "unbroken": _unbroken,
    }
    environment.tests["known"] = pd.notna
    environment.globals["listing"] = _listing
    return environment


def cells_of(table: pd.DataFrame, formats: dict[str, str] | str, csv: str | None) -> dict[str, Any]:
    """A table as text, for the templates' `table` macro. `csv` names the saved table that it comes from."""
    cells = as_text(table, formats)
    kinds = [_kind(column) if len(column) else "word" for _, column in cells.items()]
    return {"columns": list(cells), "kinds": kinds, "rows": cells.to_numpy().tolist(), "csv": csv}


def tidy(body: str) -> Markup:
    """Join rendered HTML into one line, without the space that a line break leaves before punctuation."""
    joined = re.sub(r"\n\s*(?=[.,;:)](?!\w))", "", body)
    return Markup(" ".join(joined.split()))


def _kind(column: pd.Series) -> str:
    """How to set a column of text: as a "number", a "word" or wrapping "prose"."""
    if all(re.fullmatch(r"([-+≤≥\d.,e%° ()]|to)*", cell) for cell in column):
        return "number"
    return "prose" if max(map(len, column)) > _LONGEST_UNWRAPPED else "word"


def _letters(table: dict[str, Any]) -> int:
    """The least width in letters of a table from `cells_of`, given that its cells wrap between words."""
    total = 0
    for heading, kind, *cells in zip(table["columns"], table["kinds"], *table["rows"], strict=True):
        words = ["x" * _PROSE_LETTERS] if kind == "prose" else " ".join(cells).split()
        heading_words = re.split(r"\s|(?<=-)(?=[a-z])", heading)  # a browser also wraps after a hyphen
        total += 1 + max(map(len, [*heading_words, *words]))
    return total


def _unbroken(text: str) -> Markup:
    """Escape text, and keep each number such as 3e-08 on one line. A browser would break it at the hyphen."""
    if isinstance(text, Markup):
        return text
    return Markup(re.sub(r"[\d.]*\de-\d+", r'<span class="unbroken">\g<0></span>', str(escape(text))))


def _listing(items: Iterable[Any], caller: Callable[[Any], str], most: int = 6) -> Markup:
    """Render the body of a Jinja `call` block for each item, and join the results as in "a, b and c"."""
    return Markup(listed((caller(item).strip() for item in items), most))

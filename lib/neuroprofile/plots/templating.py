"""What the templates of the study's report and of the audit's page share."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from neuroprofile.display import as_text, counted, listed, percent, span

_PROSE_LETTERS = 16  # the least width of a column of sentences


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
    """On one line, and without the space that a template's line break leaves before punctuation."""
    return Markup(" ".join(re.sub(r"\n\s*(?=[.,;:)](?!\w))", "", body).split()))


def _kind(column: pd.Series) -> str:
    """How to set a column of text: as a "number", a "word" or wrapping "prose"."""
    if all(re.fullmatch(r"([-+≤≥\d.,e%° ()]|to)*", cell) for cell in column):
        return "number"
    return "prose" if max(map(len, column)) > 26 else "word"


def _letters(note: dict[str, Any]) -> int:
    """The least width of a table, whose cells wrap between words."""
    total = 0
    for heading, kind, *cells in zip(note["columns"], note["kinds"], *note["rows"], strict=True):
        words = ["x" * _PROSE_LETTERS] if kind == "prose" else " ".join(cells).split()
        total += 1 + max(map(len, ["", *heading.split(), *words]))
    return total


def _listing(items: Iterable[Any], caller: Callable[[Any], str], most: int = 6) -> Markup:
    """The body of a `call` block for each item, as in "a, b and c"."""
    return Markup(listed((caller(item).strip() for item in items), most))

"""The Jinja environment of the study's report."""

from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from neuroprofile.display import FLOAT_FORMAT, as_text
from neuroprofile.plots.templating import new_environment
from neuroprofile.study.names import display_name
from neuroprofile.study.tables import SET_TITLES

# These columns hold the study's own names, and never a user's.
_NAME_COLUMNS = ("set", "family", "change", "images", "detector", "baseline", "ours")


def report_environment() -> Environment:
    """The shared environment over the study's templates, with filters that give tables a reader's names."""
    environment = new_environment(PackageLoader("neuroprofile.study"))
    environment.filters |= {
        "plain": display_name,
        "named": lambda table: table.rename(columns=display_name),
        "plainly": _with_display_names,
        "with_set_titles": lambda table: table.replace({"set": SET_TITLES}),
        "columns": _columns,
    }
    return environment


def _with_display_names(table: pd.DataFrame) -> pd.DataFrame:
    renamed = table.copy()
    for column in table.columns.intersection(_NAME_COLUMNS):
        renamed[column] = table[column].map(display_name, na_action="ignore")
    return renamed


def _columns(
    table: pd.DataFrame, headings: dict[Any, str], formats: dict[str, str] | str = FLOAT_FORMAT
) -> pd.DataFrame:
    """Some columns of a table as text, under the headings that a reader sees.

    Args:
        table: A saved table. A column that it lacks is left out, since an earlier release may have saved it.
        headings: Maps a column to its heading. A pair of columns becomes one interval, as in "0.1 to 0.3".
        formats: As for `as_text`, by the names of the columns in `table`.
    """
    text = as_text(table, formats)
    shown = {}
    for source, heading in headings.items():
        names = [source] if isinstance(source, str) else list(source)
        if set(names) <= set(text):
            shown[heading] = [
                "-" if "-" in cells else " to ".join(cells) for cells in text[names].values.tolist()
            ]
    return pd.DataFrame(shown)

"""The Jinja environment of the study's report."""

import pandas as pd
from jinja2 import Environment, PackageLoader

from neuroprofile.plots.templating import new_environment
from neuroprofile.study.names import display_name

# These columns hold the study's own names, and never a user's.
_NAME_COLUMNS = ("set", "family", "change", "detector", "score", "rival", "baseline", "best baseline")


def report_environment() -> Environment:
    """The shared environment over the study's templates, with filters that apply `display_name`."""
    environment = new_environment(PackageLoader("neuroprofile.study"))
    environment.filters |= {
        "plain": display_name,
        "named": lambda table: table.rename(columns=display_name),
        "headed": lambda table: table.rename(columns=lambda name: display_name(name).replace("_", " ")),
        "plainly": _with_display_names,
    }
    return environment


def _with_display_names(table: pd.DataFrame) -> pd.DataFrame:
    renamed = table.copy()
    for column in table.columns.intersection(_NAME_COLUMNS):
        renamed[column] = table[column].map(display_name, na_action="ignore")
    return renamed

"""CSV tables that are read back exactly, and are safe to open in a spreadsheet.

A spreadsheet runs a cell that starts with =, +, - or @ as a formula, and class names and file names come from users.
So writing puts an apostrophe before such text, and reading takes it off again.
"""

import csv
import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from numpy.lib import NumpyVersion

from neuroprofile.storage.files import legible, write_text

# Text that already starts with apostrophes gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r\n]")
# Later versions of pandas read floats exactly by default, and warn about the option.
_EXACT_FLOATS = {"float_precision": "round_trip"} if NumpyVersion(pd.__version__) < "3.1.0" else {}
# These columns hold text, even if it looks like a number: a class may be called "007".
_TEXT_COLUMNS = (
    "class_name",
    "label_name",
    "prediction_name",
    "taken_for_name",
    "likelier_name",
    "file",
    "text",
    "changed_text",
    "match_text",
    "trait",
    "how",
    "change",
    "column",
    "slice",
)


def csv_text(table: pd.DataFrame, *, header: bool = True) -> str:
    """The table as CSV, without its index."""
    escaped = _with_text_mapped(table, _escaped)
    # The shortest digits of a float32 would be read back as another float64.
    float32_columns = escaped.select_dtypes("float32").columns
    escaped = escaped.astype(dict.fromkeys(float32_columns, float))
    options = {"index": False, "header": header, "lineterminator": "\n"}
    text = escaped.to_csv(**options)
    if "\r" in text:
        # Before Python 3.13 the csv module leaves a carriage return unquoted, where it ends the row.
        return escaped.to_csv(**options, quoting=csv.QUOTE_NONNUMERIC)
    return text


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_text(path, csv_text(table))


def read_table(path: Path) -> pd.DataFrame:
    """The inverse of `write_table`. Only an empty cell is missing, since a class may be called "NA"."""
    text_types = dict.fromkeys(_TEXT_COLUMNS, str)
    try:
        table = pd.read_csv(path, dtype=text_types, keep_default_na=False, na_values=[""], **_EXACT_FLOATS)
    except ValueError as error:
        raise ValueError(f"{path} is empty or damaged: {error}") from error
    return _with_text_mapped(table, unescaped)


def _escaped(text: str) -> str:
    return legible(f"'{text}" if _FORMULA.match(text) else text)


def unescaped(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _with_text_mapped(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """A copy with `change` applied to each text. A column in which nothing changes keeps its type."""
    result = table.copy()
    for name, column in table.items():
        if pd.api.types.is_numeric_dtype(column):
            continue
        replacements = {text: change(text) for text in column.unique() if isinstance(text, str)}
        if any(old != new for old, new in replacements.items()):
            result[name] = column.map(lambda value, known=replacements: known.get(value, value))
    return result

"""CSV tables that are read back exactly, and are safe to open in a spreadsheet."""

import csv
import re
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.lib import NumpyVersion

from neuroprofile.storage.files import legible, write_text

# Text that already starts with apostrophes gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r\n]")
# Later versions read floats exactly unasked, and warn of the option.
_EXACT_FLOATS = {"float_precision": "round_trip"} if NumpyVersion(pd.__version__) < "3.1.0" else {}
_NAMES = [
    f"{column}_name" for column in ("class", "label", "prediction", "taken_for", "likelier", "match_label")
]
_NAMES += ["file", "match_file", "how", "change", "column", "slice"]


def csv_text(table: pd.DataFrame, *, header: bool = True) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe, which `read_table` takes off."""
    guarded = _on_text(table, lambda text: legible(f"'{text}" if _FORMULA.match(text) else text))
    # The shortest digits of a float32 would be read back as another float64.
    guarded = guarded.astype(dict.fromkeys(guarded.select_dtypes("float32").columns, float))
    options = {"index": False, "header": header, "lineterminator": "\n"}
    text = guarded.to_csv(**options)
    # Before Python 3.13 the csv module leaves a carriage return unquoted, where it ends the row.
    return guarded.to_csv(**options, quoting=csv.QUOTE_NONNUMERIC) if "\r" in text else text


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_text(path, csv_text(table))


def read_table(path: Path) -> pd.DataFrame:
    # Only an empty cell is missing: a class may be called "NA" or "007".
    options = {"keep_default_na": False, "na_values": [""]} | _EXACT_FLOATS
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(_NAMES, str), **options)
    except ValueError as error:
        raise ValueError(f"{path} is empty or damaged: {error}") from error
    return _on_text(table, lambda text: text[1:] if text.startswith("'") and _FORMULA.match(text) else text)


def _on_text(table: pd.DataFrame, change: Any) -> pd.DataFrame:
    result = table.copy()
    for name in table.columns:
        if not pd.api.types.is_numeric_dtype(table[name]):
            words = {word: change(word) for word in table[name].unique() if isinstance(word, str)}
            if any(word != new for word, new in words.items()):
                result[name] = table[name].map(lambda value, words=words: words.get(value, value))
    return result

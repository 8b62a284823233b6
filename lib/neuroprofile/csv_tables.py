"""CSV tables in which text stays text when a spreadsheet opens them."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.files import write_text

# Text that already starts with apostrophes gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def csv_text(table: pd.DataFrame, *, header: bool = True) -> str:
    guarded = _on_text(table, lambda text: f"'{text}" if _FORMULA.match(text) else text)
    return guarded.to_csv(index=False, header=header, lineterminator="\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_text(path, csv_text(table))


def read_table(path: Path) -> pd.DataFrame:
    # Only an empty cell is missing: a class may be called "NA" or "007".
    table = pd.read_csv(path, keep_default_na=False, na_values=[""], dtype={"class_name": str})
    return _on_text(table, lambda text: text[1:] if text.startswith("'") and _FORMULA.match(text) else text)


def _on_text(table: pd.DataFrame, change: Any) -> pd.DataFrame:
    result = table.copy()
    for name in table.columns:
        if not pd.api.types.is_numeric_dtype(table[name]):
            words = {word: change(word) for word in table[name].unique() if isinstance(word, str)}
            if any(word != new for word, new in words.items()):
                result[name] = table[name].map(lambda value, words=words: words.get(value, value))
    return result

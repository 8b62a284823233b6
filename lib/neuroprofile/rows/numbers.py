"""From a table's cells to float32, with a refusal for every cell that is missing, no number, or ambiguous."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.display import short

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
# A comma here may as well separate thousands.
_LIKE_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
NAME_THE_FEATURES = "name the features with feature_columns= (on the command line: --feature-columns)"


def floats_of(cells: pd.DataFrame) -> np.ndarray:
    """The cells as float32 (rows, columns), with NaN for any that is no number. A comma is a decimal mark."""
    floats = np.empty(cells.shape, np.float32)
    with np.errstate(over="ignore"):  # too large a number becomes infinite, which the caller refuses
        for position, (_, column) in enumerate(cells.items()):
            floats[:, position] = _column_floats(column)
    return floats


def require_numbers(floats: np.ndarray, cells: pd.DataFrame, origin: object) -> None:
    """Refuse the first of the `cells` that did not become a finite number. Their index has the rows' numbers."""
    is_finite = np.isfinite(floats)
    if is_finite.all():
        return
    row, column = np.unravel_index(is_finite.argmin(), is_finite.shape)
    cell = cells.iloc[row, column]
    place = f"Row {cells.index[row]} of {origin}, counted from 0,"
    heading = cells.columns[column]
    if pd.isna(cell) is True or not str(cell).strip():
        raise ValueError(f"{place} has no value in the column {heading!r}. Fill it in, or remove the row.")
    raise ValueError(
        f"{place} has {short(cell, 40)!r} in the column {heading!r}, which is not a finite number. "
        f"Write it as a plain number. If the model does not take this column, {NAME_THE_FEATURES}."
    )


class DecimalMarks:
    """Checks that the commas in a table's numbers are decimal marks, and do not separate thousands.

    That shows only in the table as a whole. So `add` each block of rows, and then call `check`.
    """

    def __init__(self) -> None:
        self._with_point = ""
        self._with_comma = ""
        self._has_clear_comma = False

    def add(self, cells: pd.DataFrame) -> None:
        """Take note of the marks in some cells, all of which are numbers."""
        for heading, column in cells.items():
            if column.dtype.kind != "O":
                continue
            texts = [cell for cell in column.tolist() if isinstance(cell, str)]
            joined = "".join(texts)
            if "." in joined and not self._with_point:
                self._with_point = next(
                    f"{text!r} in the column {heading!r}" for text in texts if "." in text
                )
            if "," in joined and not self._has_clear_comma:
                with_comma = [text for text in texts if "," in text]
                self._with_comma = f"{with_comma[0]!r} in the column {heading!r}"
                self._has_clear_comma = not all(map(_LIKE_THOUSANDS.fullmatch, with_comma))

    def check(self, origin: object, separator: str | None) -> None:
        """Semicolons between cells are what spreadsheets write where the comma is the decimal mark."""
        remedy = "Write all numbers with a decimal point, and with no mark between thousands."
        if self._with_comma and self._with_point:
            raise ValueError(
                f"There is {self._with_comma} of {origin}, but also {self._with_point}, "
                f"so the decimal mark is not clear. {remedy}"
            )
        if self._with_comma and not self._has_clear_comma and separator != ";":
            raise ValueError(
                f"The comma of {self._with_comma} of {origin} may mark decimals or thousands. {remedy}"
            )


def _column_floats(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float32, na_value=np.nan)
    values = column.to_numpy(object)
    with suppress(ValueError, TypeError, OverflowError):
        return values.astype(float)
    return np.array([_cell_float(cell) for cell in values], float)


def _cell_float(cell: Any) -> float:
    if isinstance(cell, str):
        text = cell.strip().replace(",", ".").replace("\N{MINUS SIGN}", "-")
        cell = _TRUTH_VALUES.get(text.lower(), text)
    try:
        return float(cell)
    except (ValueError, TypeError, OverflowError):
        return np.nan

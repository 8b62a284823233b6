"""From a table's cells to float32, with a refusal for every cell that is missing, no number, or ambiguous."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.display import short

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
# The mark in such a number may as well separate thousands.
_LIKE_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*")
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
    """Checks that the points or commas in a table's numbers are decimal marks, and do not separate thousands.

    That shows only in the table as a whole. So `add` each block of rows, and then call `check`.
    """

    def __init__(self) -> None:
        self._examples: dict[str, str] = {}  # for each mark that occurs, a number with it
        self._are_decimal: set[str] = set()  # the marks that occur where they cannot separate thousands

    def add(self, cells: pd.DataFrame) -> None:
        """Take note of the marks in some cells, all of which are numbers."""
        for heading, column in cells.items():
            if column.dtype.kind != "O":
                continue
            texts = [cell for cell in column.tolist() if isinstance(cell, str)]
            joined = "".join(texts)
            for mark in ",.":
                if mark in joined and mark not in self._are_decimal:
                    marked = [text for text in texts if mark in text]
                    self._examples.setdefault(mark, f"{marked[0]!r} in the column {heading!r}")
                    if not all(map(_LIKE_THOUSANDS.fullmatch, marked)):
                        self._are_decimal.add(mark)

    def check(self, origin: object, separator: str | None) -> None:
        """Spreadsheets write semicolons between cells where the comma is the decimal mark."""
        remedy = "Save the table with commas between cells, decimal points, and no mark between thousands."
        if len(self._examples) > 1:
            raise ValueError(
                f"There is {self._examples[',']} of {origin}, but also {self._examples['.']}, "
                f"so the decimal mark is not clear. {remedy}"
            )
        unusual = "." if separator == ";" else ","
        if unusual in self._examples and unusual not in self._are_decimal:
            raise ValueError(
                f"The mark in {self._examples[unusual]} of {origin} may be for decimals or thousands. {remedy}"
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

"""Quick DataFrames of one row of scores, for a server that scores one input at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import lock_for_a_module

_FILLING = lock_for_a_module()


class OneRow:
    """Makes tables like `example`, which has one row, with other numbers in them.

    Building a DataFrame from its columns costs more than any detector does for one input, and copying one takes a
    fifth of that time. So this keeps one table, overwrites its numbers in place, and hands out copies. Text is slow
    to overwrite, so that stays as in `example`. Any thread may call it.
    """

    def __init__(self, example: pd.DataFrame) -> None:
        self._table = example.copy()
        self._cells = {}
        for name in example.select_dtypes(["number", "bool"]):
            column = self._table[name]
            # `Series.array` is the table's own memory. NumPy writes to it quicker, but has no nullable types.
            is_plain = isinstance(column.dtype, np.dtype)
            self._cells[name] = np.asarray(column.array) if is_plain else column.array

    def table(self, columns: Mapping[str, Any]) -> pd.DataFrame:
        """From an array of one value for each numeric column."""
        with _FILLING:
            for name, cell in self._cells.items():
                cell[0] = columns[name][0]
            return self._table.copy()

"""The columns of a test set that `--by` names. Each of their values is a slice, with figures of its own."""

import pandas as pd

from neuroprofile.data.input_set import InputSet
from neuroprofile.data.labels import column_named

MAX_SLICES = 100  # of one column; one with more values probably identifies patients or scenes
BLANK = "(blank)"


def slice_columns(data: InputSet, by: list[str] | None) -> pd.DataFrame:
    """The columns `by` as text, with a row for each input of the set."""
    columns = pd.DataFrame({name: column_of(data, name, "--by").replace("", BLANK) for name in by or ()})
    for name, count in columns.nunique().items():
        if count > MAX_SLICES:
            raise ValueError(
                f"The column {name} has {count:,} values, and --by takes at most {MAX_SLICES}. "
                "Bin the values into ranges. If they identify patients or scenes, use --group instead."
            )
    return columns


def column_of(data: InputSet, name: str, flag: str) -> pd.Series:
    """A column of the set, as text. `flag` is the option that asked for it."""
    if data.columns is None:
        raise ValueError(
            f"{flag} needs a test set with columns: a table that lists its files, or a data set."
        )
    return data.columns[column_named(name, data.columns, "the set")]

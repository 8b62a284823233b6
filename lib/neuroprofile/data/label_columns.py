"""The labels in a table: one column of names or numbers, or a one-hot column for each class."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.data.labels import (
    LABELS,
    as_numbers,
    bare,
    classes_fitting,
    encode_labels,
    label_among,
)
from neuroprofile.display import listed

_WORDS_AS_NUMBERS = {"true": "1", "false": "0", "": "0"}
_UNLABELLED = "-1"  # as the test splits on the Hugging Face Hub have it


def label_columns(
    columns: pd.DataFrame, wanted: str | None, classes: list[str] | None, origin: Any
) -> list[str]:
    """The heading of the labels, or the headings of the classes if each has a column of 0 and 1, or none.

    `columns` holds text. `wanted` is the heading that the user gave, and "" asks for no labels.
    """
    heading = label_among(list(columns), wanted, origin)
    if wanted is not None or (heading and bare(heading) == "label"):
        return [heading] if heading else []
    flags = _class_columns(columns, classes)
    if not heading:
        return flags
    # A class may itself be called "y" or "target".
    is_a_class = heading in flags and len(flags) > 2 and is_one_hot(columns[flags])
    return flags if is_a_class else [heading]


def is_one_hot(flags: pd.DataFrame) -> bool:
    return bool((_marks(flags).sum(axis=1) == 1).all())


def label_fields(
    columns: pd.DataFrame,
    stated_names: dict[str, list[str]],
    wanted: str | None,
    classes: list[str] | None,
    origin: Any,
) -> dict[str, Any]:
    """Keyword arguments for a loaded set, from a table's `columns` of text: those of `encode_labels`, and `columns`.

    `stated_names` has the names that the file states for its columns of indices. `classes` are the user's.
    """
    shown = columns.copy()
    for heading in stated_names.keys() & set(columns):
        by_index = {str(k): name for k, name in enumerate(stated_names[heading])} | {_UNLABELLED: ""}
        shown[heading] = [by_index.get(text, text) for text in columns[heading]]
    headings = label_columns(columns, wanted, classes, origin)
    if not headings:
        return {"class_names": classes, "columns": shown}

    if len(headings) > 1:
        own_names = [_class_in(heading) for heading in headings]
        values = np.array(own_names, object)[_one_hot_indices(columns[headings], origin)]
    else:
        own_names = stated_names.get(headings[0], [])
        # If the user's names share none with the file's, they are other names for the same indices.
        if own_names and classes and not _among(own_names, classes):
            indices = columns[headings[0]].replace(_UNLABELLED, "")
            values = as_numbers(indices)
        else:
            values = _unpacked(shown[headings[0]].to_numpy(object), origin)
    return encode_labels(values, classes or own_names or None, origin) | {"columns": shown}


def _class_columns(columns: pd.DataFrame, classes: list[str] | None) -> list[str]:
    """Two or more columns of 0 and 1. If some are headed as classes, the others are further facts."""
    flags = [heading for heading in columns if _is_flag(columns[heading])]
    prefixed = [heading for heading in flags if _class_in(heading) != heading]
    named = _among(flags, classes or [])
    return next((headings for headings in (prefixed, named, flags) if len(headings) > 1), [])


def _is_flag(column: pd.Series) -> bool:
    texts = column.unique()
    return any(texts) and bool(np.isin(_flag_values(texts), (0, 1)).all())


def _flag_values(texts: Iterable[str]) -> np.ndarray:
    return as_numbers(_WORDS_AS_NUMBERS.get(text.lower(), text) for text in texts)


def _marks(flags: pd.DataFrame) -> np.ndarray:
    """(rows, columns), True where a cell is 1."""
    texts = pd.unique(flags.to_numpy().ravel())
    return flags.isin(texts[_flag_values(texts) == 1]).to_numpy()


def _class_in(heading: str) -> str:
    """Without the prefix that pandas' `get_dummies` gives, as in label_cat."""
    prefix, _, name = heading.partition("_")
    return name if name and prefix.lower() in LABELS else heading


def _among(names: list[str], classes: list[str]) -> list[str]:
    fitting = classes_fitting(names, classes)
    return [name for name in names if fitting[name]]


def _one_hot_indices(flags: pd.DataFrame, origin: Any) -> np.ndarray:
    """The position of the one marked column in each row."""
    marks = _marks(flags)
    faulty = np.flatnonzero(marks.sum(axis=1) != 1)
    if len(faulty):
        marked = listed(flags.columns[marks[faulty[0]]])
        raise ValueError(
            f"The columns {listed(flags, 12)} of {origin} are not one-hot: row {faulty[0]} marks {marked}. "
            "Multi-label and unlabelled rows are not supported, so give each image one class. "
            "If the labels are in another column, name it with --label-column."
        )
    return marks.argmax(axis=1)


def _unpacked(values: np.ndarray, origin: Any) -> np.ndarray:
    """Cells that all hold lists become their one item, or rows of numbers. Other cells stay as they are."""
    if not all(str(text).startswith("[") and text.endswith("]") for text in values):
        return values
    rows = [re.findall(r"'[^']*'|\"[^\"]*\"|[^\s,]+", text[1:-1]) for text in values]
    lengths = set(map(len, rows))
    if max(lengths) <= 1:
        return np.array([row[0].strip("'\"") if row else "" for row in rows], object)
    numbers = as_numbers(item for row in rows for item in row)
    if len(lengths) == 1 and not np.isnan(numbers).any():
        return numbers.reshape(len(rows), -1)
    row = next(k for k, items in enumerate(rows) if len(items) > 1)
    raise ValueError(
        f"Row {row} of {origin} has the labels {values[row][:80]}. "
        "Multi-label rows are not supported, so give each image one class."
    )

"""The labels in a table: one column of names or numbers, or a one-hot column for each class."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.data.input_set import GivenLabels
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


def written_labels(
    columns: pd.DataFrame,
    stated_names: dict[str, list[str]],
    class_names: list[str],
    label_column: str | None,
    path: Path | str,
) -> GivenLabels | None:
    """The labels in a table's `columns` of text, as they were written. Unlike an audit's, some may be missing.

    `stated_names` has the names that the file gives to its class indices.
    """
    name = path.name if isinstance(path, Path) else path
    if label_column is None:
        columns = columns[without_predictions(list(columns))]
    headings = label_columns(columns, label_column, class_names, path)
    if not headings:
        return None
    if len(headings) > 1:
        # Columns of 0 and 1 that name no class are further facts.
        names = [heading.partition("_")[2] for heading in headings]
        if not any(classes_fitting(headings + names, class_names).values()):
            return None
        labels = label_fields(columns, stated_names, None, class_names, path)["labels"]
        return GivenLabels(
            values=np.array(class_names, object)[labels], origin=f"the one-hot columns of {name}"
        )

    values = columns[headings[0]]
    origin = f"the column {headings[0]!r} of {name}"
    if own_names := stated_names.get(headings[0]):
        values = values.replace("-1", "")  # as the unlabelled splits on the Hugging Face Hub have it
        if any(classes_fitting(own_names, class_names).values()):
            by_index = {str(index): each for index, each in enumerate(own_names)}
            values = values.map(lambda text: by_index.get(text, text))
    return GivenLabels(values=values.to_numpy(object), origin=origin)


def without_predictions(headings: list[str]) -> list[str]:
    """In a table of scores, class_name is the model's prediction, and must not pass for the label."""
    is_scores = "prediction" in headings
    return [heading for heading in headings if not (is_scores and bare(heading) == "classname")]


def prefixed_classes(headings: Iterable[str]) -> list[str]:
    """The headings that pandas' `get_dummies` makes of a column of labels, such as label_cat and label_dog."""
    return [heading for heading in headings if _class_in(heading) != heading]


def _class_columns(columns: pd.DataFrame, classes: list[str] | None) -> list[str]:
    """Two or more columns of 0 and 1. If some are headed as classes, the others are further facts."""
    flags = [heading for heading in columns if _is_flag(columns[heading])]
    prefixed = prefixed_classes(flags)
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
            "Multi-label and unlabelled rows are not supported, so give each input one class. "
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
        "Multi-label rows are not supported, so give each input one class."
    )

"""The labels of a batch, as an array (inputs,) of output indices, `NO_CLASS` and `UNLABELLED`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.data.input_set import GivenLabels
from neuroprofile.data.labels import as_numbers
from neuroprofile.data.tables import cell_text
from neuroprofile.detectors.tuning import NO_CLASS
from neuroprofile.display import listed
from neuroprofile.serving.bulk import Inputs
from neuroprofile.serving.score_log import label_indices
from neuroprofile.serving.scoring import Scorer
from neuroprofile.serving.watch.spot_checks import UNLABELLED


def encoded(values: np.ndarray, class_names: list[str], sources: Sequence[object], origin: str) -> np.ndarray:
    """Labels as people write them, in any mix of class names, indices, "OOD" and blanks.

    A message calls the labels `origin`, and the inputs by their `sources`.
    """
    codes, distinct = pd.factorize(values)
    texts = [cell_text(value) for value in distinct]
    is_number = ~np.isnan(as_numbers(texts))
    labels = np.full(len(distinct) + 1, UNLABELLED)  # the last is for the code -1 of a missing value
    # `label_indices` takes either numbers or names.
    for group in (np.flatnonzero(is_number), np.flatnonzero(~is_number)):
        try:
            indices, has_label = label_indices(distinct[group], class_names)
        except ValueError:
            code = next((code for code in group if not _fits(distinct[code], class_names)), group[0])
            raise ValueError(
                f"In {origin}, {sources[int((codes == code).argmax())]!r} has the label {texts[code]!r}, which fits "
                f"no one class. A label is a class name ({listed(map(repr, class_names), 12)}), an index from 0 to "
                f'{len(class_names) - 1}, or "OOD" for an input of no class.'
            ) from None
        labels[group[has_label]] = indices[has_label]
    return labels[codes]


def _fits(value: object, class_names: list[str]) -> bool:
    try:
        label_indices(np.array([value], object), class_names)
    except ValueError:
        return False
    return True


def label_texts(labels: np.ndarray, class_names: list[str]) -> np.ndarray:
    """The inverse of `encoded`."""
    names = dict(enumerate(class_names))
    names[NO_CLASS] = "-1" if "OOD" in class_names else "OOD"
    names[UNLABELLED] = ""
    return np.array([names[label] for label in labels.tolist()], object)


def own_labels(
    scorer: Scorer, inputs: Inputs, label_column: str | None, audit_settings: Mapping[str, Any]
) -> tuple[np.ndarray, str] | None:
    """The labels that come with the inputs, and where they stand. None if there are none.

    They are read as those of the test set were, by the label_column and the label_offset of `audit_settings`.
    """
    label_offset = audit_settings.get("label_offset")
    audits_column = audit_settings.get("label_column")
    class_names = scorer.dataset.class_names
    try:
        given = None
        if audits_column and label_column is None:
            with suppress(ValueError):  # new inputs need not have that column
                given = _given(scorer, inputs, audits_column)
        else:
            given = _given(scorer, inputs, label_column)
        if given is None:
            return None
        values = _with_offset(given.values, label_offset) if label_offset else given.values
        labels = encoded(values, class_names, inputs.sources, given.origin)
    except ValueError as error:
        raise ValueError(
            f"{error} To score the inputs without their labels, give --ignore-labels."
        ) from error
    return (labels, given.origin) if (labels != UNLABELLED).any() else None


def _given(scorer: Scorer, inputs: Inputs, label_column: str | None) -> GivenLabels | None:
    """An array file's labels were read with its images. Any others are still to be read."""
    data = inputs.data
    if data is None or data.labels is None:
        files = inputs.files.names if inputs.files else []
        return scorer.kind.labels_in(inputs.path, files, scorer.dataset.class_names, label_column)
    values = data.labels
    if data.labels_are_names:
        values = np.array(data.class_names, object)[values]
    elif data.labels_are_text:
        values = values.astype(str)
    return GivenLabels(values=values.astype(object), origin=f"the labels of {inputs.path.name}")


def _with_offset(values: np.ndarray, offset: int) -> np.ndarray:
    numbers = as_numbers(map(cell_text, values))
    is_index = numbers >= 0
    values = values.copy()
    values[is_index] = numbers[is_index] + offset
    return values

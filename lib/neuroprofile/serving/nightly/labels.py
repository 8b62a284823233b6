"""The labels of a batch, as an array (inputs,) of output indices, `NO_CLASS` and `UNLABELLED`."""

from contextlib import suppress

import numpy as np

from neuroprofile.data.input_set import GivenLabels
from neuroprofile.data.labels import as_numbers
from neuroprofile.data.tables import cell_text
from neuroprofile.detectors.tuning import NO_CLASS
from neuroprofile.serving.bulk import Inputs
from neuroprofile.serving.reviewed import UNLABELLED, label_indices
from neuroprofile.serving.scoring import Scorer


def label_texts(labels: np.ndarray, class_names: list[str]) -> np.ndarray:
    """The inverse of `label_indices`."""
    names = dict(enumerate(class_names))
    names[NO_CLASS] = "-1" if "OOD" in class_names else "OOD"
    names[UNLABELLED] = ""
    return np.array([names[label] for label in labels.tolist()], object)


def own_labels(scorer: Scorer, inputs: Inputs, label_column: str | None) -> tuple[np.ndarray, str] | None:
    """The labels that come with the inputs, and where they stand. None if there are none.

    They are read as those of the test set were, by the label_column and the label_offset of the folder.
    """
    label_offset = scorer.settings.get("label_offset")
    audits_column = scorer.settings.get("label_column")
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
        labels = label_indices(values, class_names, inputs.sources, given.origin)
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
        return scorer.kind.labels_in(inputs.path, files, scorer.dataset, label_column, scorer.settings)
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

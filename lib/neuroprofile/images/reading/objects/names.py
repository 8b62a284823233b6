"""The class names that a data set carries, as long as they still describe the labels that it yields."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroprofile.data.labels import distinct_names
from neuroprofile.images.reading.objects.items import fields_of
from neuroprofile.images.reading.objects.sources import Source, has_index, is_a

# Where tf.data's directory loader, torchvision and Keras's iterators keep the names.
_NAME_ATTRIBUTES = ("class_names", "class_to_idx", "class_indices")


def names_of(source: Source, column: str, values: np.ndarray, is_label: bool) -> list[str] | None:
    """The name of each number in a column, whose `values` are what the items gave, in order.

    The names may come from a data set inside a wrapper. Since a wrapper or a transform can renumber the classes,
    they count only if the data set that has them gives the same rows the same numbers.
    """
    if values.dtype.kind not in "biuf":
        return None
    numbers = values.argmax(axis=1) if values.ndim == 2 and values.shape[1] > 1 else values.ravel()
    owner = source.dataset
    rows = np.arange(len(values)) if source.rows is None else np.array(source.rows)
    is_wrapped = False
    while True:
        names = _own_names(owner, column, is_label)
        inner = getattr(owner, "dataset", None)
        if names or inner is None:
            break
        if is_a(owner, "torch", "Subset") and len(rows) == len(values):
            rows = np.asarray(owner.indices)[rows]
            is_wrapped |= type(owner).__name__ != "Subset"
        elif has_index(owner) and has_index(inner) and len(owner) == len(inner):
            is_wrapped = True
        else:
            return None
        owner = inner
    if not names:
        return None
    if not len(rows) == len(values) == len(numbers):
        return None if is_wrapped else names

    first_of_each_class = np.unique(numbers, return_index=True)[1]
    for position in first_of_each_class:
        stored = _stored_number(owner, column, rows[position].item(), is_wrapped)
        if stored is not None and not np.array_equal(stored, numbers[position]):
            return None
    return names


def _own_names(dataset: Any, column: str, is_label: bool) -> list[str] | None:
    """The names that this very data set states for a column's numbers."""
    features = _own_attribute(dataset, "features")
    names = getattr(features.get(column), "names", None) if isinstance(features, Mapping) else None
    if not names and is_label and not getattr(dataset, "target_transform", None):
        candidates = (_own_attribute(dataset, attribute) for attribute in _NAME_ATTRIBUTES)
        names = next((found for found in candidates if found is not None and len(found)), None)
    if names is None:
        return None
    if isinstance(names, Mapping):
        names = sorted(names, key=names.__getitem__)
    return distinct_names(map(str, names))


def _own_attribute(dataset: Any, name: str) -> Any:
    """None also where a wrapper's __getattr__ would pass the question on to the data set inside."""
    return None if inspect.getattr_static(dataset, name, None) is None else getattr(dataset, name)


def _stored_number(dataset: Any, column: str, row: Any, is_wrapped: bool) -> Any:
    """What the data set itself holds in a row, or None if nothing can have changed it or it does not tell."""
    if is_a(dataset, "datasets", "Dataset"):
        return dataset.with_format(None).select_columns(column)[row][column]
    if is_a(dataset, "torchvision", "DatasetFolder") and len(dataset.samples) == len(dataset):
        return dataset.samples[row][1]
    if is_a(dataset, "torchvision", "VisionDataset") and len(getattr(dataset, "targets", ())) == len(dataset):
        return dataset.targets[row]
    return fields_of(dataset[row]).get(column, -1) if is_wrapped else None

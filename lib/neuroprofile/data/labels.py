"""Turning labels, as people store them (numbers, names or one-hot rows), into class indices."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.display import listed
from neuroprofile.storage.files import legible

# A larger number is an identifier and no class index. Arrays with an entry for each class would not fit in memory.
MAX_CLASSES = 1_000_000
# The usual headings of a column of labels, as `bare` gives them, the likeliest first.
LABELS = ("label", "labels", "labelid", "class", "classid", "target", "y", "category", "digit", "classname")
# These take precedence, because beside them "label" or "target" may be a prediction or an attack's target.
_TRUE_LABELS = ("truelabel", "trueclass", "groundtruth", "gt")
# Splits "n01440764 tench, Tinca tinca" into its synset and synonyms, and drops the number of "crane (134)".
_SYNONYM_SEPARATOR = re.compile(r",|(?<=^n\d{8}) | \(\d+\)$")


def encode_labels(values: np.ndarray, class_names: list[str] | None, origin: object) -> dict[str, Any]:
    """Turn labels into class indices.

    Words are looked up in `class_names`, or else numbered in sorted order. Numbers are indices already, unless they
    are class names themselves (see `spelled_as_class_names`).

    Args:
        values: Labels of shape (n,) or (n, 1), or one-hot rows of shape (n, classes).
        class_names: The name of each class, if known.
        origin: What messages call the source of the labels.

    Returns:
        Keyword arguments for a loaded set: `class_names` and, unless all the labels are blank, `labels` (int64, of
        shape (n,)), `labels_are_names` (they were not indices) and `labels_are_text` (they were stored as text).
    """
    if values.ndim == 2 and values.shape[1] > 1:
        values = _indices_of_one_hot(values, origin)
    texts = _as_texts(values)
    is_blank = (texts == "") | pd.isna(values).ravel()
    if is_blank.all():
        return {"class_names": class_names}
    if is_blank.any():
        raise ValueError(
            f"The label in row {is_blank.argmax()} of {origin} is missing. Label that row or remove it."
        )

    numbers = as_numbers(texts)
    is_word = np.isnan(numbers)
    names = spelled_as_class_names(values, class_names)
    # Without class names, a few words among numbers are more likely "NA" or "Total" than classes.
    if not names and is_word.any() and (class_names or len(set(texts[is_word])) > len(set(texts[~is_word]))):
        names = texts.tolist()
    if names:
        class_names = class_names or _in_usual_order(set(names))
        labels = index_by_name(names, class_names, origin)
    else:
        n_classes = len(class_names) if class_names else MAX_CLASSES
        is_index = (numbers >= 0) & (numbers < n_classes) & (numbers == np.rint(numbers))
        if not is_index.all():
            row = is_index.argmin()
            raise ValueError(
                f"The labels of {origin} include '{texts[row]}' in row {row}. Use integer labels from 0 to "
                f"{n_classes - 1:,}, or give class names that cover every label."
            )
        labels = numbers.astype(np.int64)
    return {
        "labels": labels,
        "class_names": class_names,
        "labels_are_names": bool(names),
        "labels_are_text": _are_text(values),
    }


def spelled_as_class_names(values: np.ndarray, class_names: list[str] | None) -> list[str] | None:
    """Each label's class name, if the classes are named by numbers and every label is one of those. Otherwise None.

    Keras sorts such names as text (0, 1, 10, 2), so the text "2" is then not the index 2. Labels that are stored
    as numbers stay indices wherever they can be, since that is how arrays and data sets number their classes.
    """
    if not class_names:
        return None
    name_numbers = as_numbers(class_names)
    if np.isnan(name_numbers).all():
        return None
    texts = _as_texts(values).tolist()
    numbers = as_numbers(texts)
    if not _are_text(values) and np.isin(numbers, range(len(class_names))).all():
        return None
    if set(texts) <= set(class_names):
        return texts
    # Compare by value, since a spreadsheet drops the zero of 07, and pandas may write 7.0.
    by_number = pd.Series(class_names, name_numbers)
    is_clear = by_number.index.notna() & ~by_number.index.duplicated(keep=False)
    names = by_number[is_clear].reindex(numbers)
    return None if names.hasnans else names.tolist()


def index_by_name(labels: Sequence[str], class_names: list[str], origin: object) -> np.ndarray:
    """The class index of each label, of shape (n,). Every label must fit exactly one class: see `classes_fitting`."""
    fitting = classes_fitting(labels, class_names)
    for label in sorted(fitting):
        if len(fitting[label]) > 1:
            meant = listed(repr(class_names[index]) for index in sorted(fitting[label]))
            raise ValueError(
                f"The label {label!r} of {origin} is ambiguous: it matches the classes {meant}. Write one "
                "of those names in full."
            )
    unknown = sorted(label for label in fitting if not fitting[label])
    if unknown:
        raise ValueError(
            f"The labels of {origin} include {listed(map(repr, unknown))}, "
            f"which are not among the class names {listed(map(repr, class_names), 20)}."
        )
    return np.array([min(fitting[label]) for label in labels], np.int64)


def classes_fitting(labels: Iterable[str], class_names: list[str]) -> dict[str, set[int]]:
    """For each distinct label, the indices of the classes that it may mean.

    That is the class of exactly this name. Failing that, it is every class that has the label as a synonym or an
    ImageNet synset, in any letter case.
    """
    by_name = {}
    by_synonym = defaultdict(set)
    for index, name in enumerate(map(_normalised, class_names)):
        by_name[name] = {index}
        for synonym in (name, *_SYNONYM_SEPARATOR.split(name)):
            by_synonym[_folded(synonym)].add(index)
    return {label: by_name.get(_normalised(label)) or by_synonym[_folded(label)] for label in set(labels)}


def distinct_names(names: Iterable[str]) -> list[str]:
    """Class names, with the index added to any that occurs twice. ImageNet has "crane (134)" and "crane (517)"."""
    names = list(names)
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def label_among(columns: list[str], wanted: str | None, origin: object) -> str | None:
    """The heading of the labels: `wanted`, or else the likeliest usual one. A `wanted` of "" asks for no labels."""
    if wanted is not None:
        return wanted and column_named(wanted, columns, origin)
    usual = [name for heading in _TRUE_LABELS + LABELS for name in columns if bare(name) == heading]
    return usual[0] if usual else None


def column_named(wanted: str, columns: Iterable[str], origin: object) -> str:
    """The heading that equals `wanted`, or else the only one that does so without letter case and punctuation."""
    if wanted in columns:
        return wanted
    similar = [name for name in columns if bare(name) == bare(wanted)]
    if len(similar) != 1:
        raise ValueError(f"There is no column {wanted!r} in {origin}. It has: {listed(columns, 20)}.")
    return similar[0]


def bare(heading: str) -> str:
    """A heading in lower case, with only its letters and digits: "Class ID" becomes "classid"."""
    return re.sub(r"[\W_]", "", heading.lower())


def as_numbers(texts: Iterable[str]) -> np.ndarray:
    """Each text as a float64, or NaN if it is no number. The decimal mark may be a point or a comma."""
    return np.asarray(pd.to_numeric([text.replace(",", ".") for text in texts], errors="coerce"), float)


def counts_up(numbers: Sequence[float] | np.ndarray) -> bool:
    """Whether these are 0, 1, 2, ... or 1, 2, 3, ..., as the numbers of rows and columns are."""
    return len(numbers) > 1 and numbers[0] in (0, 1) and all(np.diff(numbers) == 1)


def _in_usual_order(names: set[str]) -> list[str]:
    """Sorted as text, as Keras and PyTorch sort class folders. But transformers' LABEL_10 is output 10."""
    if all(re.fullmatch(r"LABEL_[0-9]+", name) for name in names):
        return sorted(names, key=lambda name: int(name.removeprefix("LABEL_")))
    return sorted(names)


def _indices_of_one_hot(rows: np.ndarray, origin: object) -> np.ndarray:
    """The position of the 1 in each row of an (n, classes) array."""
    is_one_hot = np.isin(rows, (0, 1)).all(axis=1) & ((rows == 1).sum(axis=1) == 1)
    if not is_one_hot.all():
        raise ValueError(
            f"The labels of {origin} are vectors, but the one in row {is_one_hot.argmin()} is not one-hot. "
            "Multi-label rows and soft labels are not supported: give each input one class."
        )
    return rows.argmax(axis=1)


def _are_text(values: np.ndarray) -> bool:
    return isinstance(values.flat[0], str | bytes)


def _as_texts(values: np.ndarray) -> np.ndarray:
    """Labels of any type as a flat array of strings. False and True become "0" and "1"."""
    if values.dtype == bool:
        values = values.astype(np.uint8)
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    return np.array([_normalised(str(value)).strip() for value in values.flat])


def _normalised(name: str) -> str:
    """In Unicode's composed form, because macOS stores an accent apart from its letter and a keyboard does not."""
    return unicodedata.normalize("NFC", legible(name))


def _folded(name: str) -> str:
    """In lower case and with single spaces, so that "Great_White_Shark" equals "great white shark"."""
    return " ".join(_normalised(name).lower().replace("_", " ").split())

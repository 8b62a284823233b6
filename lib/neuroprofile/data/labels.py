"""Labels as people store them (numbers, names or one-hot rows), and how they match class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from neuroprofile.display import listed
from neuroprofile.storage.files import PathLike, legible

MAX_CLASSES = 1_000_000
# The headings of a column of labels, the likeliest first.
LABELS = ("label", "labels", "labelid", "class", "classid", "target", "y", "category", "digit", "classname")
_TRUE_LABELS = ("truelabel", "trueclass", "groundtruth", "gt")


def encode_labels(
    values: np.ndarray, class_names: list[str] | None, origin: PathLike
) -> tuple[np.ndarray | None, list[str] | None]:
    """The index of each label, and the class names. `values` is (n,), (n, 1), or one-hot rows (n, classes).

    Names follow `class_names`, or else sort. Numbers are indices already, unless they are class names themselves.
    """
    if values.ndim == 2 and values.shape[1] > 1:
        values = _indices_of_one_hot(values, origin)
    texts = _as_texts(values)
    blank = (texts == "") | pd.isna(values).ravel()
    if blank.all():
        return None, class_names
    if blank.any():
        raise ValueError(f"The labels of {origin} lack one in row {blank.argmax()}. Label or remove it.")
    spelled_out = spelled_as_class_names(values, class_names)
    if class_names and spelled_out:
        return index_by_name(spelled_out, class_names, origin), class_names
    numbers = as_numbers(texts)
    is_name = np.isnan(numbers)
    # A few words among numbers are more likely "NA" or "Total" than classes.
    if is_name.any() and (class_names or len(set(texts[is_name])) > len(set(texts[~is_name]))):
        class_names = class_names or sorted(set(texts.tolist()))
        return index_by_name(texts.tolist(), class_names, origin), class_names
    count = len(class_names) if class_names else MAX_CLASSES
    wrong = ~((numbers >= 0) & (numbers < count) & (numbers == np.rint(numbers)))
    if wrong.any():
        seen = f"The labels of {origin} include '{texts[wrong][0]}' in row {wrong.argmax()}."
        remedy = "or give class names that cover every label"
        raise ValueError(f"{seen} Label with whole numbers from 0 to {count - 1:,}, {remedy}.")
    return numbers.astype(np.int64), class_names


def are_names(values: np.ndarray, class_names: list[str] | None) -> bool:
    """Whether `encode_labels` takes these labels for names, and not for indices."""
    if values.ndim == 2 and values.shape[1] > 1:
        return False
    distinct = pd.unique(values.ravel()) if values.dtype == object else np.unique(values)
    has_words = np.isnan(as_numbers(_as_texts(distinct))).any()
    return bool(has_words or spelled_as_class_names(distinct, class_names))


def are_text(values: np.ndarray) -> bool:
    return values.size > 0 and isinstance(values.flat[0], str | bytes)


def _indices_of_one_hot(rows: np.ndarray, origin: PathLike) -> np.ndarray:
    is_one_hot = np.isin(rows, (0, 1)).all(axis=1) & ((rows == 1).sum(axis=1) == 1)
    if not is_one_hot.all():
        found = f"The labels of {origin} are rows, but not one-hot, first in row {is_one_hot.argmin()}."
        raise ValueError(
            f"{found} Multi-label rows and soft labels are not supported: give each image one class."
        )
    return rows.argmax(axis=1)


def _as_texts(values: np.ndarray) -> np.ndarray:
    if values.dtype == bool:
        values = values.astype(np.uint8)
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    return np.array([_composed(str(value)).strip() for value in values.flat])


def spelled_as_class_names(values: np.ndarray, class_names: list[str] | None) -> list[str] | None:
    """Each label's class name, if numbers name the classes and every label is one of those numbers.

    Keras sorts such names as text (0, 1, 10, 2), so the text "2" is then not the index 2. Labels that are stored
    as numbers stay indices wherever they can be, since that is how arrays and data sets number their classes.
    """
    if not class_names:
        return None
    name_values = as_numbers(class_names)
    if np.isnan(name_values).all():
        return None
    texts = _as_texts(values).tolist()
    numbers = as_numbers(texts)
    if not are_text(values) and np.isin(numbers, range(len(class_names))).all():
        return None
    if set(texts) <= set(class_names):
        return texts
    # A spreadsheet drops the zero of 07, and pandas may write 7.0.
    counts = Counter(name_values.tolist())
    by_value = {x: name for x, name in zip(name_values.tolist(), class_names, strict=True) if counts[x] == 1}
    if not set(numbers.tolist()) <= by_value.keys():
        return None
    return [by_value[number] for number in numbers.tolist()]


def distinct_names(names: Iterable[str]) -> list[str]:
    """A name that several classes have gets each one's number: ImageNet has two cranes."""
    counts = Counter(names := list(names))
    return [f"{name} ({k})" if counts[name] > 1 else name for k, name in enumerate(names)]


def as_numbers(texts: Iterable[str]) -> np.ndarray:
    """Each text as a number, with a decimal point or comma, or as NaN if it is none."""
    return np.asarray(pd.to_numeric([text.replace(",", ".") for text in texts], errors="coerce"), float)


def bare(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def column_named(wanted: str, columns: Iterable[str], origin: object) -> str:
    """In any letter case and spacing."""
    found = [name for name in columns if name == wanted] or [x for x in columns if bare(x) == bare(wanted)]
    if len(found) != 1:
        raise ValueError(f"There is no column {wanted!r} in {origin}. It has: {listed(columns, 20)}.")
    return found[0]


def label_among(columns: list[str], wanted: str | None, origin: object) -> str | None:
    """The column of labels: `wanted`, or else one with a usual heading. A `wanted` of "" asks for none."""
    if wanted is not None:
        return wanted and column_named(wanted, columns, origin)
    usual = [name for heading in (*_TRUE_LABELS, *LABELS) for name in columns if bare(name) == heading]
    return usual[0] if usual else None


def classes_fitting(labels: Iterable[str], class_names: list[str]) -> dict[str, set[int]]:
    """For each label, the index of the class of that name, or else of all those with such a synonym or synset."""
    by_name = {_composed(name): k for k, name in enumerate(class_names)}
    by_synonym: dict[str, set[int]] = {}
    for name, k in by_name.items():
        for synonym in (name, *re.split(r",|(?<=^n\d{8}) | \(\d+\)$", name)):
            by_synonym.setdefault(_loosely(synonym), set()).add(k)
    fitting = {}
    for label in set(labels):
        name = _composed(label)
        fitting[label] = {by_name[name]} if name in by_name else by_synonym.get(_loosely(name), set())
    return fitting


def index_by_name(labels: Sequence[str], class_names: list[str], origin: PathLike) -> np.ndarray:
    """The position of each label among the class names, or else of the one class with such a synonym or synset."""
    fitting = classes_fitting(labels, class_names)
    for label in sorted(fitting):
        if len(fitting[label]) > 1:
            meant = listed(repr(class_names[k]) for k in sorted(fitting[label]))
            raise ValueError(f"The label {label!r} of {origin} fits the classes {meant}. Write one of those.")
    unknown = sorted(label for label in fitting if not fitting[label])
    if unknown:
        said = f"{listed(map(repr, unknown))}, which are not among the class names"
        raise ValueError(f"The labels of {origin} include {said} {listed(map(repr, class_names), 20)}.")
    return np.array([min(fitting[label]) for label in labels], np.int64)


def _loosely(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").split())


def _composed(name: str) -> str:
    # macOS stores an accent apart from its letter; a keyboard types them as one.
    return unicodedata.normalize("NFC", legible(name))


def counts_up(numbers: np.ndarray) -> bool:
    return len(numbers) > 1 and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())

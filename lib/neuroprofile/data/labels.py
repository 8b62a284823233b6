"""Labels as people store them (numbers, names or one-hot rows), and the file that holds an image file's labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.data.dataset import ImageSet
from neuroprofile.display import listed
from neuroprofile.files import PathLike, legible

MAX_CLASSES = 1_000_000
# The headings of a column of labels, the likeliest first.
LABELS = ("label", "labels", "labelid", "class", "classid", "target", "y", "category", "digit", "classname")
_TRUE_LABELS = ("truelabel", "trueclass", "groundtruth", "gt")
IMAGES_WORD = re.compile(r"images?|imgs?|data|features|inputs|(?<![a-z0-9])x(?=train|test|val|[^a-z]|$)")


def encode_labels(
    values: np.ndarray, class_names: list[str] | None, origin: PathLike
) -> tuple[np.ndarray | None, list[str] | None]:
    """The index of each label, and the class names. Numbers are indices already; names sort unless given."""
    if values.ndim == 2 and values.shape[1] > 1:
        if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise ValueError(f"The labels of {origin} are rows, but not one-hot. Give each image one class.")
        values = values.argmax(axis=1)
    values = values.astype(np.uint8) if values.dtype == bool else values
    values = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
    texts = np.array([_composed(str(value)).strip() for value in values.flat])
    if (blank := (texts == "") | pd.isna(values).ravel()).all():
        return None, class_names
    if blank.any():
        raise ValueError(f"The labels of {origin} lack one in row {blank.argmax()}. Label or remove it.")
    numbers = as_numbers(texts)
    is_name = np.isnan(numbers)
    if class_names and numbers.max() >= len(class_names) and set(texts) <= set(class_names):
        is_name[:] = True
    # A few words among numbers are more likely "NA" or "Total" than classes.
    if is_name.any() and (class_names or len(set(texts[is_name])) > len(set(texts[~is_name]))):
        class_names = class_names or sorted(set(texts.tolist()))
        return index_by_name(texts.tolist(), class_names, origin), class_names
    count = len(class_names) if class_names else MAX_CLASSES
    if (wrong := ~((numbers >= 0) & (numbers < count) & (numbers == np.rint(numbers)))).any():
        seen = f"The labels of {origin} include '{texts[wrong][0]}' in row {wrong.argmax()}."
        remedy = "or give class names that cover every label"
        raise ValueError(f"{seen} Label with whole numbers from 0 to {count - 1:,}, {remedy}.")
    return numbers.astype(np.int64), class_names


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


def index_by_name(labels: Sequence[str], class_names: list[str], origin: PathLike) -> np.ndarray:
    """The position of each label among the class names, or else of the one class with such a synonym or synset."""
    exact, loose = {_composed(name): k for k, name in enumerate(class_names)}, dict[str, set[int]]()
    for name, k in exact.items():
        for synonym in (name, *re.split(r",|(?<=^n\d{8}) | \(\d+\)$", name)):
            loose.setdefault(_loosely(synonym), set()).add(k)
    written = {label: _composed(label) for label in set(labels)}
    found = {x: {exact[y]} if y in exact else loose.get(_loosely(y), set()) for x, y in written.items()}
    if shared := next((label for label in sorted(found) if len(found[label]) > 1), None):
        meant = listed(repr(class_names[k]) for k in sorted(found[shared]))
        raise ValueError(f"The label {shared!r} of {origin} fits the classes {meant}. Write one of those.")
    if unknown := sorted(label for label in found if not found[label]):
        said = f"{listed(map(repr, unknown))}, which are not among the class names"
        raise ValueError(f"The labels of {origin} include {said} {listed(map(repr, class_names), 20)}.")
    return np.array([min(found[label]) for label in labels], np.int64)


def renamed(
    data: ImageSet, class_names: list[str], origin: PathLike = "the set", synsets: Mapping[str, str] = {}
) -> ImageSet:
    """A set whose labels are names, numbered by these. `synsets` has the class name for such as n01440764."""
    assert data.labels is not None and data.class_names
    used, places = np.unique(data.labels, return_inverse=True)
    names = [synsets.get(data.class_names[k], data.class_names[k]) for k in used]
    return replace(data, labels=index_by_name(names, class_names, origin)[places], class_names=class_names)


def _loosely(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").split())


def _composed(name: str) -> str:
    # macOS stores an accent apart from its letter; a keyboard types them as one.
    return unicodedata.normalize("NFC", legible(name))


def labels_beside(path: Path) -> Path | None:
    """The file with the labels of this file's images, if its folder has one."""
    name = labels_among(path.name, (other.name for other in path.parent.iterdir() if other.is_file()))
    return path.with_name(name) if name else None


def labels_among(images_name: str, names: Iterable[str]) -> str | None:
    """The name that has a word such as `labels` or `y` where `images_name` has one such as `images` or `x`."""
    name, by_key = images_name.lower(), {_key(other): other for other in sorted(names)}
    words = "labels", "y", "label", "targets", "target", "classes"
    spans = (found.span() for found in IMAGES_WORD.finditer(name))
    partners = [_key(name[:start] + word + name[end:]) for start, end in spans for word in words]
    return next((by_key[partner] for partner in partners if partner in by_key), None)


def _key(name: str) -> str:
    # Mirrors punctuate one name in several ways, and an IDX file's name counts its axes.
    return re.sub(r"\.gz$|(?<=idx)\d|[-_. ]", "", name.lower())

"""Labels as people store them (numbers, names or one-hot rows), and the file that holds an image file's labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.display import listed
from neuroprofile.files import PathLike, legible

MAX_CLASSES = 1_000_000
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
    # A few words among numbers are more likely "NA" or "Total" than classes.
    if is_name.any() and (class_names or len(set(texts[is_name])) > len(set(texts[~is_name]))):
        class_names = class_names or sorted(set(texts.tolist()))
        return index_by_name(texts.tolist(), class_names, origin), class_names
    count = len(class_names) if class_names else MAX_CLASSES
    if (wrong := ~((numbers >= 0) & (numbers < count) & (numbers == np.rint(numbers)))).any():
        raise ValueError(
            f"The labels of {origin} include '{texts[wrong][0]}' in row {wrong.argmax()}. Label with whole "
            f"numbers from 0 to {count - 1:,}, or give class names that cover every label."
        )
    return numbers.astype(np.int64), class_names


def distinct_names(names: Iterable[str]) -> list[str]:
    """A name that several classes have gets each one's number: ImageNet has two cranes."""
    counts = Counter(names := list(names))
    return [f"{name} ({k})" if counts[name] > 1 else name for k, name in enumerate(names)]


def as_numbers(texts: Iterable[str]) -> np.ndarray:
    """Each text as a number, with a decimal point or comma, or as NaN if it is none."""
    return np.asarray(pd.to_numeric([text.replace(",", ".") for text in texts], errors="coerce"), float)


def index_by_name(labels: Sequence[str], class_names: list[str], origin: PathLike) -> np.ndarray:
    """The position of each label among the class names."""
    positions = {_composed(name): position for position, name in enumerate(class_names)}
    if unknown := sorted(label for label in set(labels) if _composed(label) not in positions):
        found = f"{listed(map(repr, unknown))}, which are not among the class names"
        raise ValueError(f"The labels of {origin} include {found} {listed(map(repr, class_names), 20)}.")
    return np.array([positions[_composed(label)] for label in labels], np.int64)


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
    partners = [
        _key(name[: found.start()] + word + name[found.end() :])
        for found in IMAGES_WORD.finditer(name)
        for word in ("labels", "y", "label", "targets", "target", "classes")
    ]
    return next((by_key[partner] for partner in partners if partner in by_key), None)


def _key(name: str) -> str:
    # Mirrors punctuate one name in several ways, and an IDX file's name counts its axes.
    return re.sub(r"\.gz$|(?<=idx)\d|[-_. ]", "", name.lower())

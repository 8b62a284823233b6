"""Numbers as text files spell them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from neuroprofile.data.arrays import MAX_CLASSES
from neuroprofile.files import legible

# Stricter than float(), which also takes "1_0" and the digits of other scripts.
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)


def parse_number(text: str, *, decimal_comma: bool = False) -> float | None:
    text = text.strip()
    if decimal_comma and not text.endswith(","):
        text = text.replace(",", ".")
    return float(text) if _NUMBER.fullmatch(text) else None


Labelling = tuple[np.ndarray | None, list[str] | None]

_MISSING_MARKS = {"?", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"}


def checked_class_names(class_names: Iterable[str] | None) -> list[str] | None:
    if class_names is None:
        return None
    names = [str(name) for name in class_names]
    if isinstance(class_names, str) or not names:
        raise ValueError(f"class_names must be a list with a name for each class, not {class_names!r}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"class_names repeats {quoted(repeated)}. Give each class its own name.")
    return names


def encode_labels(values: np.ndarray, class_names: list[str] | None, path: Path) -> Labelling:
    """Labels as found in a file (numbers, one-hot rows or text) to indices and class names."""
    if values.ndim == 2:
        values = values[:, 0] if values.shape[1] == 1 else _from_one_hot(values, path)
    if values.ndim != 1 or values.dtype.kind not in "biufSU":
        raise ValueError(
            f"{path} has labels of shape {values.shape} and type {values.dtype}. Save one whole number, "
            "name or one-hot row for each image."
        )
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    if values.dtype.kind == "U":
        return _from_text([_composed(text.strip()) for text in values.tolist()], class_names, path)
    return _as_indices(values, class_names, path), class_names


def index_by_name(texts: Sequence[str], class_names: list[str], path: Path) -> np.ndarray:
    positions = {_composed(name): position for position, name in enumerate(class_names)}
    indices = {text: positions.get(_composed(text)) for text in set(texts)}
    if unknown := sorted(text for text, index in indices.items() if index is None):
        raise ValueError(
            f"{path} has the labels {quoted(unknown)}, which are not among the class names "
            f"{quoted(class_names)}. Correct the labels or the class names."
        )
    return np.array([indices[text] for text in texts], dtype=np.int64)


def quoted(names: Sequence[str], most: int = 20) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def _composed(name: str) -> str:
    """macOS stores an accent in a folder's name apart from its letter; a keyboard types them as one."""
    return unicodedata.normalize("NFC", legible(name))


def _from_text(texts: list[str], class_names: list[str] | None, path: Path) -> Labelling:
    numbers = {text: parse_number(text, decimal_comma=True) for text in set(texts)}
    if set(numbers) == {""}:
        return None, class_names
    marks = {text for text in numbers if text.lower() in _MISSING_MARKS}
    words = {text for text, number in numbers.items() if number is None} - marks - {""}
    # Among names, "NA" or "None" is a class like any other. Among numbers, it marks a missing label.
    among_numbers = not words and len(marks) < len(numbers)
    missing = {""} | (marks - set(class_names or ()) if among_numbers else set())
    if (row := next((row for row, text in enumerate(texts) if text in missing), None)) is not None:
        raise ValueError(f"{path} has no label in row {row} ({texts[row]!r}). Label or remove such rows.")
    if not words and not marks:
        return _as_indices(np.array([numbers[text] for text in texts]), class_names, path), class_names
    names = class_names or sorted(numbers)
    return index_by_name(texts, names, path), names


def _from_one_hot(values: np.ndarray, path: Path) -> np.ndarray:
    hot = values == 1
    valid = (hot.sum(axis=1) == 1) & (hot | (values == 0)).all(axis=1)
    if not valid.all():
        raise ValueError(
            f"{path} has labels of shape {values.shape}, and row {np.argmin(valid)} is not one-hot. "
            "Save one class for each image."
        )
    return hot.argmax(axis=1)


def _as_indices(values: np.ndarray, class_names: list[str] | None, path: Path) -> np.ndarray:
    numbers = values.astype(np.float64)
    valid = (numbers >= 0) & (numbers < MAX_CLASSES) & (numbers == np.rint(numbers))
    if not valid.all():
        row = int(np.argmin(valid))
        raise ValueError(
            f"{path} has the label {numbers[row]:g} in row {row}. Label with names, or with the network's "
            f"output indices: whole numbers from 0, below {MAX_CLASSES:,}."
        )
    labels = np.array(numbers, dtype=np.int64)
    if class_names is not None and labels.max() >= len(class_names):
        raise ValueError(
            f"{path} has labels up to {labels.max()}, but the class names {quoted(class_names)} cover only "
            f"0 to {len(class_names) - 1}. Give a name for every label, counting from 0."
        )
    return labels


LABEL_WORDS = ("labels", "label", "y", "targets", "target", "classes")

_SPLIT = "train|test|valid|val"
_IMAGE_WORD = re.compile(
    rf"images?|imgs?|pixels|features|inputs|data|(?<![a-z])x(?![a-z])|^x(?={_SPLIT})|(?<=train)x|(?<=test)x"
)


def names_images(name: str) -> bool:
    return _IMAGE_WORD.search(name.lower()) is not None


def labels_among(images_name: str, names: Iterable[str]) -> str | None:
    name, by_key = images_name.lower(), {_key(other): other for other in sorted(names)}
    partners = (
        _key(name[: found.start()] + word + name[found.end() :])
        for found in _IMAGE_WORD.finditer(name)
        for word in LABEL_WORDS
    )
    return next((by_key[partner] for partner in partners if partner in by_key), None)


def labels_beside(path: Path) -> Path | None:
    name = labels_among(path.name, (other.name for other in path.parent.iterdir() if other.is_file()))
    return None if name is None else path.with_name(name)


def _key(name: str) -> str:
    """Mirrors spell one file in several ways, and an IDX file's name counts its axes."""
    return re.sub(r"\.gz$|(?<=idx)\d|[-_. ]", "", name.lower())

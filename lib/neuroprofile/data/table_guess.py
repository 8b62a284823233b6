"""Finding the label column by its values, in a table whose header does not name it."""

import math
from pathlib import Path

import numpy as np

from neuroprofile.data.layout import GIVE_SHAPE, Shape, ShapeNeeded, folded_shape, unfoldable

_MOST_CLASSES_WITH_ONE_IMAGE_EACH = 20
_NEIGHBOURS = 3  # reaches the same channel of the next pixel
_DECISIVE_CONTRAST = 0.3
_NAME_IT = "Add a header that names the label column `label`."


def count_extra_columns(count: int, shape: Shape | None, path: Path) -> int:
    """How many of a row's fields are not pixels: none, a label, or a row number and a label."""
    extras = [extra for extra in range(3) if count > extra and folded_shape(count - extra, shape)]
    if not extras:
        raise unfoldable(path, count, shape)
    if extras[:2] == [0, 1] and shape is None:
        raise ShapeNeeded(
            f"{path} has rows of {count} values, which make a square image with or without a label. "
            f"{GIVE_SHAPE}"
        )
    return extras[0]


def identifies_rows(texts: list[str]) -> bool:
    """Whether a lone extra column is an identifier. In a short table, labels may all differ too."""
    return len(set(texts)) == len(texts) > _MOST_CLASSES_WITH_ONE_IMAGE_EACH


def label_is_first(first: np.ndarray, middle: np.ndarray, last: np.ndarray) -> bool | None:
    """Which end column holds the labels, or None if that is not clear. NaN stands for text."""
    ends = (first, last)
    # Mostly text: one damaged field does not turn a column of pixels into labels.
    is_text = [bool(np.isnan(end).mean() > 0.5) for end in ends]
    if is_text[0] != is_text[1]:
        return is_text[0]
    is_whole = [bool((end == np.rint(end)).all()) for end in ends]
    if not any(is_whole):
        return None
    if not all(is_whole):
        return is_whole[0]

    for winner, other_neighbour in ((0, middle[:, -1]), (1, middle[:, 0])):
        if _is_varied(ends[winner]) and _is_background(ends[1 - winner], other_neighbour):
            return winner == 0

    # A pixel takes much the same values as the pixels next to it, and a label does not.
    contrast = [_contrast(first, middle[:, :_NEIGHBOURS]), _contrast(last, middle[:, -_NEIGHBOURS:])]
    winner = int(contrast[1] > contrast[0])
    margin = max(_DECISIVE_CONTRAST, 1 / math.sqrt(len(first))) if _is_compact(ends[1 - winner]) else 0
    is_clear = contrast[winner] > max(_DECISIVE_CONTRAST, contrast[1 - winner] + margin)
    return winner == 0 if is_clear and _is_compact(ends[winner]) else None


def unclear_label(path: Path, shape: Shape | None) -> ValueError:
    cause = f"{path} seems to have a label in its first or last column, and the values do not show which."
    if shape is None:
        return ShapeNeeded(f"{cause} {_NAME_IT} Or are the images not square? {GIVE_SHAPE}")
    return ValueError(f"{cause} {_NAME_IT}")


def _contrast(column: np.ndarray, neighbours: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance from a column to the most similar of its neighbours."""
    distances = []
    for neighbour in neighbours.T:
        points = np.union1d(column, neighbour)
        ours, theirs = (np.searchsorted(np.sort(values), points, "right") for values in (column, neighbour))
        distances.append(np.abs(ours - theirs).max() / len(column))
    return float(min(distances))


def _is_background(corner: np.ndarray, neighbour: np.ndarray) -> bool:
    """Whether a column is nearly always one value, which the pixel next to it mostly shares."""
    value = np.median(corner)
    return bool(np.mean(corner == value) >= 0.8 and np.mean(neighbour == value) >= 0.4)


def _is_varied(column: np.ndarray) -> bool:
    """Whether the values could number several classes, none of which fills most rows."""
    return _is_compact(column) and np.unique_counts(column).counts.max() <= 0.6 * len(column)


def _is_compact(column: np.ndarray) -> bool:
    """Whether the values could number classes: they are small, or fill much of their range."""
    return bool(column.max() < max(32, 4 * len(np.unique(column))))

"""Sets of images with what is known about them, and the range of their pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, ValueRange, as_many_as_fit, evenly, extremes, require_finite
from neuroprofile.display import Summarised
from neuroprofile.files import legible

_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))


@dataclass(frozen=True, repr=False, eq=False)
class ImageSet(Summarised):
    """`images` is (n, height, width, channels), and `class_names[label]` names a label.

    `sources` holds each picture's path within its folder. Without it, the row number identifies an image.
    `levels` says how 16-bit pictures were read, and `caution` why that may be wrong. `columns` has a listing's or a
    data set's other columns, as text. `sizes` is (n, 2): each picture's own height and width, once it has been read.
    `index` has each image's row label, if the set came from a DataFrame or a Series.
    """

    images: Any  # an ndarray, or if loaded lazily something that gives one when sliced
    labels: np.ndarray | None = None
    class_names: list[str] | None = None
    sources: list[str] | None = None
    levels: str | None = None
    caution: str | None = None
    labels_are_names: bool = False
    columns: pd.DataFrame | None = None
    sizes: np.ndarray | None = None
    index: pd.Index | None = None
    labels_are_text: bool = False  # as in a table, where 2 may be an index or the name of a class

    def split(self) -> "Split":
        """All of it. Images without labels get 0. Listed files are in a folder's order, so that no draw differs."""
        rows = np.arange(len(self.images))
        whole = Split(self.images, 0 * rows if self.labels is None else self.labels, rows)
        if self.columns is None or not self.sources:
            return whole
        paths = [(name.split("/")[:-1], name) for name in self.sources]
        if all(folders == paths[0][0] for folders, _ in paths):  # as if each class had a folder
            known = self.class_names if self.labels_are_names else None
            names = np.take(known, whole.labels, mode="clip") if known else whole.labels
            paths = [([str(label)], name) for label, name in zip(names, self.sources, strict=True)]
        return whole[sorted(rows, key=paths.__getitem__)]

    def _summary(self) -> dict[str, str]:
        size = " x ".join(map(str, self.images.shape[1:]))
        facts = {"images": f"{len(self.images):,} of {size}, {self.images.dtype}"}
        if self.levels:
            facts["16-bit values"] = self.levels
        facts["labels"] = "none" if self.labels is None else f"{len(np.unique(self.labels))} distinct"
        if self.class_names is not None:
            facts["classes"] = ", ".join(f"{label} = {name}" for label, name in enumerate(self.class_names))
        return facts


def file_names(sources: Sequence[str] | None, rows: Iterable[int]) -> list[str]:
    """For a table: the name of each of these pictures, or "" in a set that has no files."""
    return [legible(sources[row]) if sources else "" for row in rows]


@dataclass(frozen=True, repr=False)
class Dataset(Summarised):
    """What a run knows of its images and its model, stored as data/dataset.json."""

    name: str
    is_paper_data: bool
    class_names: list[str]
    image_shape: list[int]
    value_range: list[Any]
    model_name: str | None  # None for a network that the run trained
    input_scale: float
    weights: str
    preprocess: dict[str, Any] = field(default_factory=dict)  # what departs from the defaults of `Preprocess`

    @property
    def n_classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.image_shape)

    @property
    def values(self) -> ValueRange:
        return ValueRange(*self.value_range)

    @property
    def titles(self) -> list[str]:
        """Each class by number and name, for axes and tables."""
        return [name if name == str(k) else f"{k} {name}" for k, name in enumerate(self.class_names)]

    def titled(self, table: pd.DataFrame, *columns: str) -> pd.DataFrame:
        """With titles for the numbers in these columns, by default "class". Class -1 stands for all."""
        titles = dict(enumerate(self.titles)) | {-1: "all"}
        return table.assign(**{name: table[name].map(titles) for name in columns or ["class"]})

    def _summary(self) -> dict[str, str]:
        size, pixels = " x ".join(map(str, self.shape)), f"{self.values.low:g} to {self.values.high:g}"
        return {"name": self.name, "images": size, "pixels": pixels, "classes": f"{self.n_classes:,}"}


@dataclass(frozen=True)
class Split:
    """`rows` are the images' places in the original split, of which a run may use a part."""

    images: Array
    labels: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Any) -> "Split":
        """Some of the images, chosen by a slice, index array or mask. Their pixels are read only when used."""
        places = np.arange(len(self))[chosen]
        return Split(Rows(self.images, places), self.labels[places], self.rows[places])

    def evenly_by_class(self, size: int, seed: int) -> "Split":
        """`size` of the images, in order, with as many of each class as can be, so that a rare one is not lost."""
        order = np.lexsort((np.random.default_rng(seed).random(len(self)), self.labels))
        ranks = np.arange(len(self)) - np.searchsorted(self.labels[order], self.labels[order])
        return self[np.sort(order[np.argsort(ranks, kind="stable")[:size]])]

    def examples(self, most: int = 10) -> "Split":
        """The first image of each class, or of `most` classes from the first to the last."""
        return self[evenly(np.unique(self.labels, return_index=True)[1], most)]


def are_thumbnails(image_shape: tuple[int, ...]) -> bool:
    """Only such images are copied into a run folder."""
    return image_shape[0] * image_shape[1] <= 64 * 64


def pixel_range_of(images: Array) -> tuple[float, float]:
    """A usual range of which the images fill over half, and otherwise their own."""
    sample = pixel_sample(images)
    low, high = ValueRange.of(sample)[:2] if sample.size else (0.0, 1.0)
    for start, end in _USUAL_RANGES:
        if start <= low and high <= end and high - low > (end - start) / 2:
            return start, end
    return (low, high) if high > low else (min(low, 0.0), max(high, 1.0))


def scale_problem(images: Array, known: Sequence[float], owner: str) -> str | None:
    """If the pixels are on another scale than from `known[0]` to `known[1]`. Dark or bright images are not."""
    if not (sample := pixel_sample(images, 64)).size:
        return None
    (lows, highs, whole), usual = extremes(sample), np.ptp(known)
    span, are_bytes = highs.max() - lows.min(), whole and lows.min() >= 0 and highs.max() <= 255
    is_near_1 = 0 < span < min(6, usual / 10) and (not whole or len(sample) >= 10)
    if not (is_near_1 or 128 <= span < usual / 20 or (span >= 2 * usual and not (are_bytes and usual >= 64))):
        return None
    found = f"from {lows.min():g} to {highs.max():g}, and not from {known[0]:g} to {known[1]:g}"
    return f"These pixels run {found}. Give images on the scale of {owner}."


def pixel_sample(images: Array, most: int = 1000) -> np.ndarray:
    """At most `most` evenly spaced images, as float32. NaN and infinity are refused."""
    rows = np.array(evenly(range(len(images)), as_many_as_fit(images.shape[1:], most, 2**23)), np.int64)
    sample = np.asarray(images[rows], np.float32)
    if not np.isfinite(sample).all():
        row = rows[np.argmin(np.isfinite(sample).reshape(len(rows), -1).all(axis=1))]
        require_finite(images[row : row + 1], "Images", row)
    return sample

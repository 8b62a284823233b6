"""Labelled sets, and the description of a data set that a result folder stores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, ValueRange, evenly
from neuroprofile.display import Summarised
from neuroprofile.storage.files import legible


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

"""Labelled sets, and the description of a data set that a result folder stores."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, ValueRange, evenly
from neuroprofile.display import Summarised
from neuroprofile.storage.files import legible

IMAGES = "images"  # the kind of input that is meant where none is named


def file_names(sources: Sequence[str] | None, rows: Iterable[int]) -> list[str]:
    """For a table: the file that each of these rows came from, or "" in a set that has no files."""
    return [legible(sources[row]) if sources else "" for row in rows]


@dataclass(frozen=True, repr=False)
class Dataset(Summarised):
    """What a run or an audit records about its data and its model, stored as data/dataset.json."""

    name: str
    is_paper_data: (
        bool  # whether the data is Fashion-MNIST, so that the results can be compared with the paper's
    )
    class_names: list[str]  # in the order of the model's outputs
    image_shape: list[int]  # of one input
    value_range: list[Any]  # the fields of a `ValueRange`
    model_name: str | None  # None for a network that the run trained
    input_scale: float  # the inputs are multiplied by this before the model gets them
    weights: str  # identifies the model's weights
    preprocess: dict[str, Any] = field(default_factory=dict)  # what departs from the defaults of `Preprocess`
    kind: str = IMAGES  # a key of `changes.kinds.KINDS`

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
        return [
            name if name == str(index) else f"{index} {name}" for index, name in enumerate(self.class_names)
        ]

    def titled(self, table: pd.DataFrame, *columns: str) -> pd.DataFrame:
        """A table with `titles` in place of the class indices in `columns`, by default "class". -1 becomes "all"."""
        titles = dict(enumerate(self.titles)) | {-1: "all"}
        return table.assign(**{name: table[name].map(titles) for name in columns or ["class"]})

    def stored(self) -> dict[str, Any]:
        """The content of data/dataset.json. A run is always of images, and its format has no kind."""
        return {name: value for name, value in asdict(self).items() if (name, value) != ("kind", IMAGES)}

    def _summary(self) -> dict[str, str]:
        return {
            "name": self.name,
            "images": " x ".join(map(str, self.shape)),
            "pixels": f"{self.values.low:g} to {self.values.high:g}",
            "classes": f"{self.n_classes:,}",
        }


@dataclass(frozen=True)
class Split:
    """A labelled set, such as the training set, or a part of one."""

    images: Array  # the inputs, along the first axis; they may be read only when sliced
    labels: np.ndarray  # (n,) class indices
    rows: np.ndarray  # (n,) each input's position in the set as it was loaded

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Any) -> "Split":
        """A subset, chosen by a slice, an array of indices or a mask. Its inputs are not copied."""
        positions = np.arange(len(self))[chosen]
        return Split(Rows(self.images, positions), self.labels[positions], self.rows[positions])

    def evenly_by_class(self, size: int, seed: int) -> "Split":
        """A random subset of `size` inputs, in their order, with classes as balanced as their counts allow.

        It takes one input from each class in turn, so that a rare class is not lost.
        """
        tie_breaks = np.random.default_rng(seed).random(len(self))
        by_class = np.lexsort((tie_breaks, self.labels))
        sorted_labels = self.labels[by_class]
        rank_in_class = np.arange(len(self)) - np.searchsorted(sorted_labels, sorted_labels)
        chosen = by_class[np.argsort(rank_in_class, kind="stable")[:size]]
        return self[np.sort(chosen)]

    def examples(self, most: int = 10) -> "Split":
        """The first input of each class. Of more than `most` classes, that many evenly spaced ones are taken."""
        _, first_of_each_class = np.unique(self.labels, return_index=True)
        return self[evenly(first_of_each_class, most)]

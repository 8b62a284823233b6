"""The images under study: what is known of them all, and one labelled part of them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroprofile.arrays import Array, Rows, ValueRange, evenly
from neuroprofile.summary import Summarised

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Dataset(Summarised):
    """A run stores these fields as data/dataset.json."""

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

    def titled(self, table: "pd.DataFrame", *columns: str) -> "pd.DataFrame":
        """With titles for the numbers in these columns, by default "class". Class -1 stands for all."""
        titles = dict(enumerate(self.titles)) | {-1: "all"}
        return table.assign(**{name: table[name].map(titles) for name in columns or ["class"]})

    def _summary(self) -> dict[str, str]:
        return {
            "name": self.name,
            "images": " x ".join(map(str, self.shape)),
            "pixels": f"{self.values.low:g} to {self.values.high:g}",
            "classes": f"{self.n_classes:,}",
        }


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

    def examples(self, most: int = 10) -> "Split":
        """The first image of each class, or of `most` classes from the first to the last."""
        return self[evenly(np.unique(self.labels, return_index=True)[1], most)]


def are_thumbnails(image_shape: tuple[int, ...]) -> bool:
    """Only such images are copied into a run folder."""
    return image_shape[0] * image_shape[1] <= 64 * 64

"""A set of images as it was read, with its labels and the files that it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.data.dataset import Split
from neuroprofile.data.labels import index_by_name, spelled_as_class_names
from neuroprofile.display import Summarised
from neuroprofile.storage.files import PathLike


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


def are_thumbnails(image_shape: tuple[int, ...]) -> bool:
    """Only such images are copied into a run folder."""
    return image_shape[0] * image_shape[1] <= 64 * 64


def numbers_as_names(data: ImageSet, class_names: list[str] | None) -> ImageSet:
    """A set that was loaded without `class_names`, with the labels that it would have had with them.

    This matters only where its labels are numbers written as text, and those numbers are the class names.
    """
    if data.labels is None or data.labels_are_names or not data.labels_are_text:
        return data
    names = spelled_as_class_names(data.labels.astype(str), class_names)
    if not names or not class_names:
        return data
    return replace(data, labels=index_by_name(names, class_names, "the set"))


def renamed(
    data: ImageSet, class_names: list[str], origin: PathLike = "the set", synsets: Mapping[str, str] = {}
) -> ImageSet:
    """A set whose labels are names, numbered by these. `synsets` has the class name for such as n01440764."""
    assert data.labels is not None and data.class_names
    used, places = np.unique(data.labels, return_inverse=True)
    names = [synsets.get(data.class_names[k], data.class_names[k]) for k in used]
    return replace(data, labels=index_by_name(names, class_names, origin)[places], class_names=class_names)

"""A set of inputs as it was read, with its labels and the files that it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.data.dataset import Split
from neuroprofile.data.labels import index_by_name, spelled_as_class_names
from neuroprofile.display import Summarised
from neuroprofile.storage.files import PathLike


class FileList(NamedTuple):
    """Inputs that each have a file of their own. `names` are their paths from `folder`."""

    folder: Path
    names: list[str]


class GivenLabels(NamedTuple):
    """A label for each input as it was written, or "" for none. `origin` says where they stand, for messages."""

    values: np.ndarray
    origin: str


@dataclass(frozen=True, repr=False, eq=False)
class InputSet(Summarised):
    """Inputs as they were read, with whatever else their source gave. Only `images` is required.

    Attributes:
        images: The inputs (n, ...). An ndarray, or if loaded lazily something that gives one when sliced.
        labels: (n,) class indices.
        class_names: The name of each class index.
        sources: Each input's file, as a path within its folder. Without them, the row number identifies an input.
        levels: How the values of 16-bit pictures were scaled.
        caution: Why that scaling may be wrong.
        labels_are_names: Whether the source gave names, so that the indices hold only for these `class_names`.
        columns: The further columns of a listing or a data set, as text.
        sizes: (n, 2). Each picture's own height and width, once it has been read.
        index: Each input's row label, if the source was a DataFrame or a Series.
        excerpts: The start of each text, by which tables name it.
        feature_names: The headings of the columns that the rows of a table were taken from.
        labels_are_text: Whether the labels were stored as text, where 2 may be an index or the name of a class.
    """

    images: Any
    labels: np.ndarray | None = None
    class_names: list[str] | None = None
    sources: list[str] | None = None
    levels: str | None = None
    caution: str | None = None
    labels_are_names: bool = False
    columns: pd.DataFrame | None = None
    sizes: np.ndarray | None = None
    index: pd.Index | None = None
    labels_are_text: bool = False
    excerpts: list[str] | None = None
    feature_names: list[str] | None = None

    @property
    def names(self) -> list[str] | None:
        """What tells a reader which input a row of a table is about, besides its number."""
        return self.sources or self.excerpts

    def split(self) -> Split:
        """The whole set as a `Split`. Inputs without labels get the label 0.

        The files of a listing are put in the order that class folders would give, so that both give the same figures.
        """
        rows = np.arange(len(self.images))
        labels = np.zeros_like(rows) if self.labels is None else self.labels
        whole = Split(images=self.images, labels=labels, rows=rows)
        if self.columns is None or not self.sources:
            return whole
        folders = [path.split("/")[:-1] for path in self.sources]
        if all(folder == folders[0] for folder in folders):  # sort them as if each class had a folder
            has_names = self.labels_are_names and self.class_names
            names = np.take(self.class_names or [], labels, mode="clip") if has_names else labels
            folders = [[str(name)] for name in names]
        sort_keys = list(zip(folders, self.sources, strict=True))
        return whole[sorted(rows, key=sort_keys.__getitem__)]

    def _summary(self) -> dict[str, str]:
        """What is shown when the set is printed."""
        size = " x ".join(map(str, self.images.shape[1:]))
        facts = {"images": f"{len(self.images):,} of {size}, {self.images.dtype}"}
        if self.levels:
            facts["16-bit values"] = self.levels
        facts["labels"] = "none" if self.labels is None else f"{len(np.unique(self.labels))} distinct"
        if self.class_names is not None:
            facts["classes"] = ", ".join(f"{label} = {name}" for label, name in enumerate(self.class_names))
        return facts


def numbers_as_names(data: InputSet, class_names: list[str] | None) -> InputSet:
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
    data: InputSet, class_names: list[str], origin: PathLike = "the set", synsets: Mapping[str, str] = {}
) -> InputSet:
    """A set whose labels are names, renumbered to follow `class_names`.

    `synsets` has the class name for each ImageNet synset, such as n01440764. Messages call the set `origin`.
    """
    assert data.labels is not None and data.class_names
    used, positions = np.unique(data.labels, return_inverse=True)
    names = [synsets.get(data.class_names[label], data.class_names[label]) for label in used]
    return replace(data, labels=index_by_name(names, class_names, origin)[positions], class_names=class_names)

"""Images with what is known about them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuroprofile.files import legible
from neuroprofile.summary import Summarised


@dataclass(frozen=True, repr=False, eq=False)
class ImageSet(Summarised):
    """`images` is (n, height, width, channels), and `class_names[label]` names a label.

    `sources` holds each picture's path within its folder. Without it, the row number identifies an image.
    `levels` says how 16-bit pictures were read, and `caution` why that may be wrong.
    """

    images: Any  # an ndarray, or if loaded lazily something that gives one when sliced
    labels: np.ndarray | None = None
    class_names: list[str] | None = None
    sources: list[str] | None = None
    levels: str | None = None
    caution: str | None = None

    def _summary(self) -> dict[str, str]:
        size = " x ".join(map(str, self.images.shape[1:]))
        facts = {"images": f"{len(self.images):,} of {size}, {self.images.dtype}"}
        if self.levels:
            facts["16-bit values"] = self.levels
        if self.labels is None:
            facts["labels"] = "none"
        else:
            facts["labels"] = f"{len(np.unique(self.labels))} distinct"
        if self.class_names is not None:
            facts["classes"] = ", ".join(f"{label} = {name}" for label, name in enumerate(self.class_names))
        return facts


def file_names(sources: Sequence[str] | None, rows: Iterable[int]) -> list[str]:
    """For a table: the name of each of these pictures, or "" in a set that has no files."""
    return [legible(sources[row]) if sources else "" for row in rows]

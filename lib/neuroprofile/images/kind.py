"""Images as a kind of input: the implementation of `changes.kinds.InputKind`, which documents each method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from neuroprofile.arrays import Array, as_images, as_many_as_fit
from neuroprofile.changes.families import Family, Fill
from neuroprofile.changes.kinds import TuningSet
from neuroprofile.data.dataset import Split
from neuroprofile.images import synthetic
from neuroprofile.images.augmentation import AUGMENTATIONS, augmented
from neuroprofile.images.catalogue import DEFAULT_FAMILIES
from neuroprofile.images.duplicates import find_duplicates
from neuroprofile.images.pixel_range import pixel_range_of, scale_problem
from neuroprofile.images.reading.arrays import MAX_CHANNELS
from neuroprofile.images.resampling import fill_for
from neuroprofile.models.classifier import Classifier, as_inputs
from neuroprofile.trace import Traceable

MAX_OOD_VALUES = (
    10_000_000  # pixel values among the synthetic OOD images, which bounds the time to trace them
)


@dataclass
class Images:
    """What the images of one data set look like.

    Attributes:
        shape: (height, width, channels), or (height, width).
        pixel_range: the values of black and of white.
        fill: what geometric transformations and augmentations bring in from beyond the border.
    """

    shape: tuple[int, ...]
    pixel_range: tuple[float, float]
    fill: Fill
    augmentations = tuple(AUGMENTATIONS)

    @classmethod
    def load(cls, given: Any, net: Traceable) -> Array:
        """A `Classifier` also takes a path, and has its images resized and cropped."""
        return as_images(as_inputs(net, given) if isinstance(net, Classifier) else given)

    @classmethod
    def default_families(cls) -> Mapping[str, Family]:
        return DEFAULT_FAMILIES

    @classmethod
    def duplicates(cls, test: Split, train: Split | None) -> tuple[np.ndarray, list[str]]:
        duplicates = find_duplicates(test, train)
        duplicates.require_unseen_images()
        return duplicates.is_kept, duplicates.notes()

    @classmethod
    def tuning_set(cls, held_out: Split, seed: int) -> TuningSet:
        return synthetic.tuning_set(held_out, seed)

    @classmethod
    def describing(cls, inputs: Array, *, fill: Fill | None = None) -> Self:
        _require_channels_last(inputs.shape[1:])
        fill = fill_for(inputs) if fill is None else fill
        return cls(shape=inputs.shape[1:], pixel_range=pixel_range_of(inputs), fill=fill)

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], *, fill: Fill) -> Self:
        black, white = stored["pixels"].tolist()
        return cls(shape=tuple(stored["shape"].tolist()), pixel_range=(black, white), fill=fill)

    def arrays(self) -> dict[str, Any]:
        return {"shape": self.shape, "pixels": self.pixel_range}

    def require_shape(self, inputs: Array, owner: str) -> None:
        """Grey images may come with or without an axis of channels."""
        shape = inputs.shape[1:]
        _require_channels_last(shape)
        if (*shape, 1)[:3] != (*self.shape, 1)[:3]:
            raise ValueError(f"These images have the shape {shape}, but {owner} have {self.shape}.")

    def require_scale(self, inputs: Array, owner: str) -> None:
        if problem := scale_problem(inputs, self.pixel_range, owner):
            raise ValueError(problem)

    def augmented(self, inputs: np.ndarray, augmentation: str) -> np.ndarray:
        return augmented(inputs, augmentation, self.fill)

    def ood_inputs(self, most: int, seed: int) -> np.ndarray:
        count = as_many_as_fit(self.shape, most, MAX_OOD_VALUES)
        return synthetic.noise_images(self.shape, count, self.pixel_range, seed)


def _require_channels_last(shape: tuple[int, ...]) -> None:
    if len(shape) == 3 and shape[0] <= MAX_CHANNELS < shape[2]:
        raise ValueError(f"Images of shape {shape} have their channels first. Put them last.")

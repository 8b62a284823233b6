"""Test-time augmentation of images: a mirror image or a small shift, which should leave the prediction as it is."""

from typing import NamedTuple

import numpy as np

from neuroprofile.changes.families import Fill
from neuroprofile.changes.kinds import AS_GIVEN
from neuroprofile.images.resampling import padded


class Augmentation(NamedTuple):
    """A mirroring from left to right, and then a shift by one step or none along each axis."""

    mirrored: bool
    right: int
    down: int


# Stored error models name these and are scored with them, so a change here needs a new format version.
AUGMENTATIONS = {
    "flip and shift": Augmentation(mirrored=True, right=1, down=1),
    "flip": Augmentation(mirrored=True, right=0, down=0),
    "shift": Augmentation(mirrored=False, right=1, down=1),
    "shift back": Augmentation(mirrored=False, right=-1, down=-1),
    "shift across": Augmentation(mirrored=False, right=1, down=-1),
}
STEPS_PER_SIDE = 32  # so that a step is one pixel of a CIFAR image, and the same share of a larger one


def augmented(images: np.ndarray, name: str, fill: Fill) -> np.ndarray:
    """Images (images, height, width, ...) under one of `AUGMENTATIONS`, as float32. Only whole pixels move."""
    if name == AS_GIVEN:
        return images
    augmentation = AUGMENTATIONS[name]
    height, width = images.shape[1:3]
    step = max(1, round(min(height, width) / STEPS_PER_SIDE))
    larger = padded(images[:, :, ::-1] if augmentation.mirrored else images, step, fill)
    top = step * (1 - augmentation.down)
    left = step * (1 - augmentation.right)
    return np.ascontiguousarray(larger[:, top : top + height, left : left + width])

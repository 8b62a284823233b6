"""Changes that are drawn at random rather than searched for: controls and training batches."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from neuroprofile.metamorphic.affine import apply_changes, transform
from neuroprofile.metamorphic.families import PARAMETERS, Batch, Family, Perturbation, Rotation

TrainingBatches = Iterator[tuple[np.ndarray, np.ndarray]]
_HALF_BATCH, _IMAGES_PER_CHANGE = 64, 4


def apply_steps(
    family: Family, images: np.ndarray, labels: np.ndarray, steps: np.ndarray, fill: float
) -> np.ndarray:
    """Give each image the change at its own row number in the family's grid."""
    changes = list(family.grid(images.shape[1:]).itertuples(index=False))
    result = np.empty(images.shape, np.float32)
    for step in np.unique(steps):
        rows = np.flatnonzero(steps == step)
        result[rows] = family.apply(Batch(images[rows], rows, labels[rows], fill), changes[step])
    return result


class ThereAndBack(Perturbation):
    """Each turn followed by its opposite: the blur and lost corners of two rotations, with no rotation left."""

    unit = Rotation.unit

    def __init__(self, rotation: Rotation, fill: float) -> None:
        def there_and_back(images: np.ndarray, angle: float) -> np.ndarray:
            return transform(transform(images, rotate=angle, fill=fill), rotate=-angle, fill=fill)

        super().__init__(there_and_back, rotation.angles())


def drawn_from(images: np.ndarray, labels: np.ndarray, seed: int) -> TrainingBatches:
    """Endless half batches, drawn with replacement."""
    generator = np.random.default_rng(seed)
    while True:
        rows = generator.integers(len(images), size=_HALF_BATCH)
        yield images[rows].astype(np.float32), labels[rows]


def randomly_changed(
    source: TrainingBatches, grids: Sequence[pd.DataFrame], fill: float, seed: int
) -> TrainingBatches:
    """Plain augmentation: a random grid, then a random change from it, for every few images."""
    generator = np.random.default_rng(seed)
    options = [grid[PARAMETERS].to_numpy() for grid in grids]
    for images, labels in source:
        picks = generator.integers(len(options), size=len(images) // _IMAGES_PER_CHANGE)
        changes = np.repeat([generator.choice(options[pick]) for pick in picks], _IMAGES_PER_CHANGE, axis=0)
        yield apply_changes(images, changes, fill), labels


def side_by_side(first: TrainingBatches, second: TrainingBatches) -> TrainingBatches:
    for (images, labels), (more_images, more_labels) in zip(first, second, strict=True):
        yield np.concatenate([images, more_images]), np.concatenate([labels, more_labels])

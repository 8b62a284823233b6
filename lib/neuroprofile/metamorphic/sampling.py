"""Changes that are drawn at random rather than searched for: controls and training batches."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from neuroprofile.metamorphic.affine import apply_changes, transform
from neuroprofile.metamorphic.families import PARAMETERS, Batch, Family, Perturbation, Rotation
from neuroprofile.trace import Trace, Traceable

TrainingBatches = Iterator[tuple[np.ndarray, np.ndarray]]
_HALF_BATCH, _IMAGES_PER_CHANGE, _DEALS = 64, 4, 5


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


def survivors(
    net: Traceable,
    images: np.ndarray,
    labels: np.ndarray,
    family: Family,
    steps: np.ndarray,
    fill: float,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, Trace]:
    """For each of `steps`, a random image that is still classified correctly after it: rows, steps and trace.

    A step is dealt again when its image fails, or the survivors would have met the milder changes.
    """
    generator = np.random.default_rng(seed)
    kept = []
    for _ in range(_DEALS):
        rows = generator.integers(max(1, len(images)), size=len(steps))
        trace = net.trace(apply_steps(family, images[rows], labels[rows], steps, fill))
        right = trace.predictions == labels[rows]
        kept.append((rows[right], steps[right], trace.activations[right], trace.logits[right]))
        steps = steps[~right]
    rows, steps, activations, logits = map(np.concatenate, zip(*kept, strict=True))
    return rows, steps, Trace(activations, logits)


class ThereAndBack(Perturbation):
    """Each turn followed by its opposite: the blur of two rotations, with no rotation left and no corner lost."""

    unit = Rotation.unit

    def __init__(self, rotation: Rotation, fill: float) -> None:
        def there_and_back(images: np.ndarray, angle: float) -> np.ndarray:
            height, width = images.shape[1:3]
            room = math.ceil((math.hypot(height, width) - min(height, width)) / 2) + 1
            padded = np.pad(images, [(0, 0), (room, room), (room, room), (0, 0)], constant_values=fill)
            return transform(transform(padded, rotate=angle, fill=fill), rotate=-angle, fill=fill)[
                :, room:-room, room:-room
            ]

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

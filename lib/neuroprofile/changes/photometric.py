"""Changes of pixel values in place. Strengths are in units of the data's value range."""

import math

import numpy as np

from neuroprofile.arrays import ValueRange
from neuroprofile.changes.families import Batch
from neuroprofile.changes.geometric import REFLECT, transform


def pixel_noise(batch: Batch, strength: float, *, values: ValueRange, seed: int) -> np.ndarray:
    """A random change whose L2 norm is at most the strength. Each image keeps one seeded direction."""
    size = batch.images[0].size
    draws = np.array([np.random.default_rng([seed, row]).standard_normal(size) for row in batch.rows])
    draws *= strength * values.span / np.linalg.norm(draws, axis=1, keepdims=True)
    return in_range(batch.images + draws.reshape(batch.images.shape), batch.images, values)


def there_and_back(batch: Batch, angle: float) -> np.ndarray:
    """A turn followed by its opposite: the blur of two rotations, with no rotation left and no corner lost."""
    height, width = batch.images.shape[1:3]
    room = math.ceil((math.hypot(height, width) - min(height, width)) / 2) + 1
    margins = [(0, 0), (room, room), (room, room), (0, 0)]
    images = batch.images.astype(np.float32)
    if batch.fill == REFLECT:
        turned = np.pad(images, margins, "symmetric")
    else:
        turned = np.pad(images, margins, constant_values=batch.fill)
    for turn in (angle, -angle):
        turned = transform(turned, rotate=turn, fill=batch.fill)
    return turned[:, room:-room, room:-room]


def in_range(changed: np.ndarray, original: np.ndarray, values: ValueRange) -> np.ndarray:
    """A test pixel may lie outside the training range already; clipping must not move it past the bound."""
    original = original.astype(np.float32, copy=False)
    low, high = np.minimum(original, values.low), np.maximum(original, values.high)
    return changed.clip(low, high).astype(np.float32)

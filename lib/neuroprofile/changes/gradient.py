"""Changes that follow the gradient of the loss."""

import numpy as np

from neuroprofile.arrays import ValueRange
from neuroprofile.changes.families import Batch
from neuroprofile.changes.photometric import in_range
from neuroprofile.models.base import Gradient


def attack(
    batch: Batch, strength: float, *, gradient: Gradient, values: ValueRange, steps: int
) -> np.ndarray:
    """Steps along the gradient's sign, no pixel moving further than `strength` of the value range.

    One step is FGSM. More are PGD, from the image itself and with steps that add up to 2.5 times the strength.
    """
    start = attacked = batch.images.astype(np.float32)
    bound = strength * values.span
    for _ in range(steps):
        moved = attacked + bound * min(1, 2.5 / steps) * np.sign(gradient(attacked, batch.labels))
        attacked = in_range(moved.clip(start - bound, start + bound), start, values)
    return attacked

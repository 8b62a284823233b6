"""Families that change pixel values in place. Strengths are in units of the data's value range."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neuroprofile.arrays import ValueRange
from neuroprofile.metamorphic.families import Batch, Ladder


class PixelNoise(Ladder):
    """A random change whose L2 norm is at most the strength. Each image keeps one seeded direction."""

    unit = "L2 norm (pixel range = 1)"

    def __init__(self, strengths: np.ndarray, values: ValueRange, seed: int) -> None:
        super().__init__(strengths)
        self.values, self.seed = values, seed

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        size = batch.images[0].size
        draws = np.array(
            [np.random.default_rng([self.seed, row]).standard_normal(size) for row in batch.rows]
        )
        draws *= change.strength * self.values.span / np.linalg.norm(draws, axis=1, keepdims=True)
        return _in_range(batch.images + draws.reshape(batch.images.shape), batch.images, self.values)


class GradientAttack(Ladder):
    """Steps along the sign of the loss gradient, no pixel moving further than the strength.

    One step is FGSM. More are PGD, from the image itself and with steps that add up to 2.5 times the strength.
    """

    unit = "largest pixel change (range = 1)"

    def __init__(
        self,
        gradient: Callable[[np.ndarray, np.ndarray], np.ndarray],
        strengths: np.ndarray,
        values: ValueRange,
        steps: int,
    ) -> None:
        super().__init__(strengths)
        self.gradient, self.values, self.steps = gradient, values, steps

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        start = attacked = batch.images.astype(np.float32)
        bound = change.strength * self.values.span
        for _ in range(self.steps):
            moved = attacked + bound * min(1, 2.5 / self.steps) * np.sign(
                self.gradient(attacked, batch.labels)
            )
            attacked = _in_range(moved.clip(start - bound, start + bound), start, self.values)
        return attacked


def _in_range(changed: np.ndarray, original: np.ndarray, values: ValueRange) -> np.ndarray:
    """A test pixel may lie outside the training range already; clipping must not move it past the bound."""
    original = original.astype(np.float32, copy=False)
    return changed.clip(np.minimum(original, values.low), np.maximum(original, values.high)).astype(
        np.float32
    )

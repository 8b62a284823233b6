"""Gradient attacks, and the two controls that the study sets beside its attacks and rotations."""

import math

import numpy as np

from neuroprofile.arrays import ValueRange
from neuroprofile.changes.families import Batch
from neuroprofile.images.corruptions import clipped
from neuroprofile.images.resampling import padded, transform
from neuroprofile.models.base import Gradient

# PGD's steps add up to this many times its bound, so that it can cross the whole ball (Madry et al., 2018).
PGD_TOTAL_STEP = 2.5


def attack(batch: Batch, strength: float, gradient: Gradient, values: ValueRange, steps: int) -> np.ndarray:
    """An L-infinity attack: FGSM (Goodfellow et al., 2015) with one step, and PGD without a random start with more.

    Each step follows the sign of the loss's `gradient`. No pixel moves by more than `strength` times the range.
    """
    original = batch.images.astype(np.float32)
    bound = strength * values.span
    step_size = bound * min(1, PGD_TOTAL_STEP / steps)
    attacked = original
    for _ in range(steps):
        moved = attacked + step_size * np.sign(gradient(attacked, batch.labels))
        attacked = clipped(moved.clip(original - bound, original + bound), original, values)
    return attacked


def pixel_noise(batch: Batch, strength: float, *, values: ValueRange, seed: int) -> np.ndarray:
    """Noise whose L2 norm is at most `strength` times the range. Each image keeps its direction at all strengths."""
    n_values = batch.images[0].size
    noise = np.array([np.random.default_rng([seed, row]).standard_normal(n_values) for row in batch.rows])
    noise *= strength * values.span / np.linalg.norm(noise, axis=1, keepdims=True)
    return clipped(batch.images + noise.reshape(batch.images.shape), batch.images, values)


def rotated_and_back(batch: Batch, angle: float) -> np.ndarray:
    """A rotation followed by its opposite, which leaves only the blur of interpolating twice."""
    height, width = batch.images.shape[1:3]
    # Wide enough that the rotation cuts off no corner.
    margin = math.ceil((math.hypot(height, width) - min(height, width)) / 2) + 1
    rotated = transform(padded(batch.images, margin, batch.fill), rotate=angle, fill=batch.fill)
    restored = transform(rotated, rotate=-angle, fill=batch.fill)
    return restored[:, margin:-margin, margin:-margin]

"""Changes that the error model never learns from, for colour images of 0 to 255."""

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.spatial.transform import Rotation

from neuroprofile.changes.families import Batch, StrengthFamily


def _pixelated(batch: Batch, share: float) -> np.ndarray:
    side = batch.images.shape[1]
    cells = round(side * (1 - share) * (32 / side) ** 0.5)
    kept = ((np.arange(side) * cells // side + 0.5) * side / cells).astype(int)
    return batch.images[:, kept][:, :, kept]


def _speckled(batch: Batch, share: float) -> np.ndarray:
    draws = np.array([np.random.default_rng(row).random(batch.images.shape[1:]) for row in batch.rows])
    return np.where(draws < share, 255 * (draws < share / 2), batch.images)


def _recoloured(batch: Batch, degrees: float) -> np.ndarray:
    turn = Rotation.from_rotvec(np.full(3, degrees / 3**0.5), degrees=True).as_matrix()
    return (batch.images @ turn).clip(0, 255)


def _shaken(batch: Batch, length: float) -> np.ndarray:
    pixels = round(length * (batch.images.shape[2] / 32) ** 0.5)
    return uniform_filter1d(batch.images.astype(np.float32), pixels, axis=2)


def _posterised(batch: Batch, step: float) -> np.ndarray:
    return ((batch.images // step + 0.5) * step).clip(0, 255)


STRANGE = {
    "pixelation": StrengthFamily(_pixelated, [0.1, 0.25, 0.4], "resolution lost"),
    "speckles": StrengthFamily(_speckled, [0.01, 0.03, 0.06], "share of values"),
    "hue": StrengthFamily(_recoloured, [30, 75, 150], "degrees"),
    "motion blur": StrengthFamily(_shaken, [2, 4, 6], "pixels at a side of 32"),
    "posterising": StrengthFamily(_posterised, [16, 40, 64], "levels merged"),
}

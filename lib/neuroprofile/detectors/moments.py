"""Range, mean and standard deviation of each neuron within each class, in two passes over batches."""

from typing import NamedTuple

import numpy as np

from neuroprofile.arrays import Array, batches, require_finite
from neuroprofile.compiling import compiled
from neuroprofile.detectors.bins import for_kernels


class Moments(NamedTuple):
    """Arrays of shape (classes, neurons)."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray


def class_moments(activations: Array, classes: np.ndarray, n_classes: int) -> Moments:
    shape = (n_classes, activations.shape[1])
    low, high, total, squares = (
        np.full(shape, np.inf),
        np.full(shape, -np.inf),
        np.zeros(shape),
        np.zeros(shape),
    )
    for part in batches(activations.shape):
        batch = for_kernels(activations[part])
        require_finite(batch, "Activations", part.start)
        _extend(batch, classes[part], low, high, total)
    sizes = np.bincount(classes, minlength=n_classes)[:, None]
    mean = total / sizes
    # A power of two near the range: dividing by it is exact, and keeps the squares from overflowing.
    unit = np.ldexp(1.0, np.frexp(high - low)[1])
    for part in batches(activations.shape):
        _add_squares(for_kernels(activations[part]), classes[part], mean, unit, squares)
    return Moments(low, high, mean, np.where(low == high, 0.0, np.sqrt(squares / sizes) * unit))


@compiled()
def _extend(
    batch: np.ndarray, classes: np.ndarray, low: np.ndarray, high: np.ndarray, total: np.ndarray
) -> None:
    for i, k in enumerate(classes):
        for j in range(batch.shape[1]):
            low[k, j] = min(low[k, j], batch[i, j])
            high[k, j] = max(high[k, j], batch[i, j])
            total[k, j] += batch[i, j]


@compiled(error_model="numpy")
def _add_squares(
    batch: np.ndarray, classes: np.ndarray, mean: np.ndarray, unit: np.ndarray, squares: np.ndarray
) -> None:
    for i, k in enumerate(classes):
        for j in range(batch.shape[1]):
            squares[k, j] += ((batch[i, j] - mean[k, j]) / unit[k, j]) ** 2

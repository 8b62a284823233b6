"""Where each activation falls among its class's bins: the compiled inner loops of `ProfileModel`.

All histograms lie end to end in one flat table. A neuron owns `size + 1` slots from its `offset`: one for
each bin from `first`, then one for everything outside them.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from neuroprofile.arrays import Array, batches, compiled, for_kernels, require_finite


class Bins(NamedTuple):
    """Arrays of shape (classes, neurons). A `width` of 0 marks a constant neuron; `first` is its value."""

    width: ndarray
    first: ndarray
    size: ndarray
    offset: ndarray
    truncate: bool


@compiled(error_model="numpy")
def _locate(row: ndarray, k: int, bins: Bins, slots: ndarray) -> bool:
    """Fill `slots` for one profile, and say whether it is finite. No branches, so that it vectorises."""
    width, first, size, offset = bins.width[k], bins.first[k], bins.size[k], bins.offset[k]
    broken = 0
    for j in range(len(row)):
        value = np.float64(row[j])
        broken += value - value != 0  # true of NaN and infinity
        ratio = value / width[j]
        number = np.trunc(ratio) if bins.truncate else np.floor(ratio)
        same = 0.0 if value == first[j] else -1.0
        place = number - first[j] if width[j] > 0 else same
        outside = np.float64(size[j])
        slots[j] = offset[j] + np.int32(place if (place >= 0) & (place < outside) else outside)
    return broken == 0


@compiled()
def locate(batch: ndarray, classes: ndarray, bins: Bins) -> ndarray:
    """The slot of each activation, (rows, neurons)."""
    slots = np.empty(batch.shape, np.uint32)
    for i in range(len(batch)):
        _locate(batch[i], classes[i], bins, slots[i])
    return slots


@compiled()
def count_into(counts: ndarray, batch: ndarray, classes: ndarray, bins: Bins) -> None:
    slots = np.empty(batch.shape[1], np.uint32)
    for i in range(len(batch)):
        _locate(batch[i], classes[i], bins, slots)
        for slot in slots:
            counts[slot] += 1


@compiled()
def sum_slots(table: ndarray, batch: ndarray, classes: ndarray, bins: Bins) -> ndarray:
    """Each row's sum of `table` over its slots; NaN for a row that is not finite."""
    totals = np.empty(len(batch))
    n = batch.shape[1]
    slots = np.empty(n, np.uint32)
    for i in range(len(batch)):
        finite = _locate(batch[i], classes[i], bins, slots)
        a = b = c = d = 0.0  # four chains, since one would wait for each addition
        for j in range(0, n - 3, 4):
            a += table[slots[j]]
            b += table[slots[j + 1]]
            c += table[slots[j + 2]]
            d += table[slots[j + 3]]
        for j in range(n - n % 4, n):
            a += table[slots[j]]
        totals[i] = (a + b) + (c + d) if finite else np.nan
    return totals


def class_moments(activations: Array, classes: ndarray, n_classes: int) -> tuple[ndarray, ...]:
    """The minimum, maximum and standard deviation of each neuron within each class, all (classes, neurons)."""
    shape = (n_classes, activations.shape[1])
    low, high = np.full(shape, np.inf), np.full(shape, -np.inf)
    total, squares = np.zeros(shape), np.zeros(shape)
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
    return low, high, np.where(low == high, 0.0, np.sqrt(squares / sizes) * unit)


@compiled()
def _extend(batch: ndarray, classes: ndarray, low: ndarray, high: ndarray, total: ndarray) -> None:
    for i, k in enumerate(classes):
        for j in range(batch.shape[1]):
            low[k, j] = min(low[k, j], batch[i, j])
            high[k, j] = max(high[k, j], batch[i, j])
            total[k, j] += batch[i, j]


@compiled(error_model="numpy")
def _add_squares(batch: ndarray, classes: ndarray, mean: ndarray, unit: ndarray, squares: ndarray) -> None:
    for i, k in enumerate(classes):
        for j in range(batch.shape[1]):
            squares[k, j] += ((batch[i, j] - mean[k, j]) / unit[k, j]) ** 2

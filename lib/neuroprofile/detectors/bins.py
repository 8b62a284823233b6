"""Where each activation falls among its class's bins: the compiled inner loops of `ProfileModel`.

All histograms lie end to end in one flat table. A neuron owns `size + 1` slots from its `offset`: one for
each bin from `first`, then one for everything outside them.
"""

from typing import NamedTuple

import numpy as np

from neuroprofile.compiling import compiled


class Bins(NamedTuple):
    """Arrays of shape (classes, neurons). A `width` of 0 marks a constant neuron; `first` is its value."""

    width: np.ndarray
    first: np.ndarray
    size: np.ndarray
    offset: np.ndarray
    truncate: bool


def for_kernels(batch: np.ndarray) -> np.ndarray:
    """The batch in one of the two layouts that are compiled. Both conversions are exact."""
    small = batch.dtype.kind == "f" and batch.dtype.itemsize <= 4
    view = np.ascontiguousarray(batch, dtype=np.float32 if small else np.float64).view()
    view.flags.writeable = False  # or numba would compile again for memory-mapped input
    return view


@compiled(error_model="numpy")
def _locate(row: np.ndarray, k: int, bins: Bins, slots: np.ndarray) -> bool:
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
def locate(batch: np.ndarray, classes: np.ndarray, bins: Bins) -> np.ndarray:
    """The slot of each activation, (rows, neurons)."""
    slots = np.empty(batch.shape, np.uint32)
    for i in range(len(batch)):
        _locate(batch[i], classes[i], bins, slots[i])
    return slots


@compiled()
def count_into(counts: np.ndarray, batch: np.ndarray, classes: np.ndarray, bins: Bins) -> None:
    slots = np.empty(batch.shape[1], np.uint32)
    for i in range(len(batch)):
        _locate(batch[i], classes[i], bins, slots)
        for slot in slots:
            counts[slot] += 1


@compiled()
def sum_slots(table: np.ndarray, batch: np.ndarray, classes: np.ndarray, bins: Bins) -> np.ndarray:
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

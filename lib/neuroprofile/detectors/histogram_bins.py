"""The bins of the paper's histograms, and the loops that count activations into them and look them up.

In every function, `batch` is (inputs, neurons) as `arrays.for_kernels` gives it, and `classes` is (inputs,): the
index of each row's class. The compiled loops do not check their indices.
"""

from typing import NamedTuple, Self

import numpy as np

from neuroprofile.arrays import Array, batches, compiled, for_kernels, require_finite


class Bins(NamedTuple):
    """The bins of each class and neuron. All arrays are (classes, neurons).

    An activation x falls in the bin numbered floor(x / width). All histograms lie end to end in one flat table
    of *slots*. A neuron owns `size + 1` slots: one for each of its bins, and then one for all other values.

    Attributes:
        width: of a bin. It is 0 for a neuron that is constant in the class.
        first: the number of the lowest bin, or the value of a constant neuron.
        size: how many bins there are.
        offset: the neuron's first slot.
        truncate: whether x / width is rounded towards zero instead of down.
    """

    width: np.ndarray
    first: np.ndarray
    size: np.ndarray
    offset: np.ndarray
    truncate: bool

    @classmethod
    def laid_out(cls, width: np.ndarray, first: np.ndarray, size: np.ndarray, *, truncate: bool) -> Self:
        """These bins, with the offsets that put their histograms end to end."""
        size = size.astype(np.int32)
        n_slots = size + 1
        ends = n_slots.cumsum(dtype=np.int32).reshape(size.shape)
        return cls(width=width, first=first, size=size, offset=ends - n_slots, truncate=truncate)


def find_slots(batch: np.ndarray, classes: np.ndarray, bins: Bins) -> np.ndarray:
    """The slot of each activation, (inputs, neurons)."""
    width = bins.width.take(classes, axis=0)
    first = bins.first.take(classes, axis=0)
    size = bins.size.take(classes, axis=0)
    rounded = np.trunc if bins.truncate else np.floor
    with np.errstate(all="ignore"):
        numbers = rounded(batch / width)
    # A constant neuron has one bin, which holds its exact value.
    places = np.where(width > 0, numbers - first, batch != first)
    inside = (places >= 0) & (places < size)
    return bins.offset.take(classes, axis=0) + np.where(inside, places, size).astype(np.int32)


@compiled(error_model="numpy")
def _fill_slots(profile: np.ndarray, k: int, bins: Bins, slots: np.ndarray) -> bool:
    """`find_slots` for one `profile` (neurons,) of class `k`, written into `slots`. Returns whether it is finite.

    The loop has no early exit, so that the compiler can vectorise it.
    """
    width = bins.width[k]
    first = bins.first[k]
    size = bins.size[k]
    offset = bins.offset[k]
    n_not_finite = 0
    for j in range(len(profile)):
        value = np.float64(profile[j])
        n_not_finite += value - value != 0  # true of NaN and infinity
        ratio = value / width[j]
        number = np.trunc(ratio) if bins.truncate else np.floor(ratio)
        place_if_constant = 0.0 if value == first[j] else -1.0
        place = number - first[j] if width[j] > 0 else place_if_constant
        outside = np.float64(size[j])
        slots[j] = offset[j] + np.int32(place if (place >= 0) & (place < outside) else outside)
    return n_not_finite == 0


@compiled()
def count_into(counts: np.ndarray, batch: np.ndarray, classes: np.ndarray, bins: Bins) -> None:
    """Add 1 to `counts` (slots,) for each activation."""
    slots = np.empty(batch.shape[1], np.uint32)
    for i in range(len(batch)):
        _fill_slots(batch[i], classes[i], bins, slots)
        for slot in slots:
            counts[slot] += 1


@compiled()
def sum_slots(table: np.ndarray, batch: np.ndarray, classes: np.ndarray, bins: Bins) -> np.ndarray:
    """(inputs,): the sum of `table` (slots,) over each row's slots, or NaN for a row that is not finite."""
    totals = np.empty(len(batch))
    n_neurons = batch.shape[1]
    n_in_fours = n_neurons - n_neurons % 4
    slots = np.empty(n_neurons, np.uint32)
    for i in range(len(batch)):
        finite = _fill_slots(batch[i], classes[i], bins, slots)
        # Four partial sums, because a single one would wait for each addition to finish.
        a = b = c = d = 0.0
        for j in range(0, n_in_fours, 4):
            a += table[slots[j]]
            b += table[slots[j + 1]]
            c += table[slots[j + 2]]
            d += table[slots[j + 3]]
        for j in range(n_in_fours, n_neurons):
            a += table[slots[j]]
        totals[i] = (a + b) + (c + d) if finite else np.nan
    return totals


def sum_slots_in_numpy(table: np.ndarray, batch: np.ndarray, classes: np.ndarray, bins: Bins) -> np.ndarray:
    """`sum_slots` without compilation. It adds in the same order, so that the result is the same to the bit."""
    values = table.take(find_slots(batch, classes, bins))
    n_fours, n_left_over = divmod(batch.shape[1], 4)
    # A column for each partial sum. The neurons that are left over go under the first.
    addends = np.zeros((len(batch), n_fours + n_left_over, 4))
    addends[:, :n_fours] = values[:, : 4 * n_fours].reshape(len(batch), n_fours, 4)
    addends[:, n_fours:, 0] = values[:, 4 * n_fours :]
    # Unlike sum, cumsum always adds from first to last.
    partial_sums = addends.cumsum(axis=1)[:, -1]
    pairs = partial_sums[:, 0::2] + partial_sums[:, 1::2]
    return np.where(np.isfinite(batch).all(axis=1), pairs[:, 0] + pairs[:, 1], np.nan)


def class_moments(activations: Array, classes: np.ndarray, n_classes: int) -> tuple[np.ndarray, ...]:
    """The minimum, maximum and standard deviation of each neuron within each class, all (classes, neurons).

    It reads `activations` (inputs, neurons) twice, a batch at a time: a single pass would lose the precision of
    a small deviation around a large mean.
    """
    shape = (n_classes, activations.shape[1])
    low = np.full(shape, np.inf)
    high = np.full(shape, -np.inf)
    total = np.zeros(shape)
    for part in batches(activations.shape):
        batch = for_kernels(activations[part])
        require_finite(batch, "Activations", part.start)
        _update_range_and_total(batch, classes[part], low, high, total)
    sizes = np.bincount(classes, minlength=n_classes)[:, None]
    mean = total / sizes

    # A power of two near the range: dividing by it is exact, and keeps the squares from overflowing.
    _, exponent = np.frexp(high - low)
    unit = np.ldexp(1.0, exponent)
    squares = np.zeros(shape)
    for part in batches(activations.shape):
        _add_squares(for_kernels(activations[part]), classes[part], mean, unit, squares)
    std = np.where(low == high, 0.0, np.sqrt(squares / sizes) * unit)
    return low, high, std


@compiled()
def _update_range_and_total(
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

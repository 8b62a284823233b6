"""The monitor's view of a profile: measured from rest, scaled to unit length, and binned alike for all classes."""

from typing import NamedTuple

import numpy as np

from neuroprofile.compiling import compiled

# Bin 0 is for a neuron at rest; the others hold equal shares of its other values.
ACTIVE_BINS = 7
_RESTING_SHARE = 0.01


class SharedBins(NamedTuple):
    """`rest` is (neurons,). `edges` is (neurons, ACTIVE_BINS + 1); its outer two serve only for drawing."""

    rest: np.ndarray
    edges: np.ndarray

    @classmethod
    def fit(cls, sample: np.ndarray) -> "SharedBins":
        # A silent ReLU gives 0, but batch normalisation moves that to either end of the neuron's range.
        low, high = sample.min(axis=0), sample.max(axis=0)
        at_low, at_high = (sample == low).mean(axis=0), (sample == high).mean(axis=0)
        piled = np.maximum(at_low, at_high) > max(_RESTING_SHARE, 1 / len(sample))
        rest = np.where(piled, np.where(at_low >= at_high, low, high), 0).astype(np.float32)
        edges = np.zeros((len(rest), ACTIVE_BINS + 1), np.float32)
        for neuron, values in enumerate(np.ascontiguousarray(directions(sample, rest).T)):
            if len(active := np.sort(values[values != 0])):
                edges[neuron] = active[np.linspace(0, len(active) - 1, ACTIVE_BINS + 1).round().astype(int)]
        return cls(rest, edges)


@compiled()
def _direction(row: np.ndarray, rest: np.ndarray, out: np.ndarray) -> None:
    squares = 0.0
    for j in range(len(row)):
        squares += (np.float64(row[j]) - rest[j]) ** 2
    scale = 1 / np.sqrt(squares) if squares > 0 else 0.0
    for j in range(len(row)):
        out[j] = (np.float64(row[j]) - rest[j]) * scale


@compiled(inline="always")
def _active_bin(value: np.float32, edges: np.ndarray, neuron: int) -> int:
    number = 0
    for edge in range(1, ACTIVE_BINS):
        number += value > edges[neuron, edge]
    return number


@compiled()
def directions(batch: np.ndarray, rest: np.ndarray) -> np.ndarray:
    result = np.empty(batch.shape, np.float32)
    for i in range(len(batch)):
        _direction(batch[i], rest, result[i])
    return result


@compiled()
def bin_numbers(unit: np.ndarray, edges: np.ndarray) -> np.ndarray:
    numbers = np.zeros(unit.shape, np.uint8)
    for i in range(len(unit)):
        for j in range(unit.shape[1]):
            if unit[i, j] != 0:
                numbers[i, j] = 1 + _active_bin(unit[i, j], edges, j)
    return numbers


@compiled()
def count_by_group(numbers: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """(groups, neurons, bins)."""
    counts = np.zeros((n_groups, numbers.shape[1], ACTIVE_BINS + 1), np.uint16)
    for i, group in enumerate(groups):
        for j in range(numbers.shape[1]):
            counts[group, j, numbers[i, j]] += 1
    return counts


@compiled()
def sum_active(
    batch: np.ndarray, rows: np.ndarray, bins: SharedBins, by_bin: np.ndarray, by_value: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For some rows, two sums over the neurons not at rest, which after a ReLU are few.

    The first adds rows of `by_bin` (neurons, ACTIVE_BINS, any), and the second rows of `by_value` (neurons, any)
    times the neuron's value.
    """
    binned = np.zeros((len(rows), by_bin.shape[2]), np.float32)
    weighted = np.zeros((len(rows), by_value.shape[1]), np.float32)
    unit = np.empty(batch.shape[1], np.float32)
    active, numbers = np.empty(batch.shape[1] + 1, np.uint32), np.empty(batch.shape[1], np.uint32)
    for i, row in enumerate(rows):
        _direction(batch[row], bins.rest, unit)
        n = 0
        for j in range(len(unit)):  # without a branch, which would be mispredicted a fifth of the time
            active[n] = j
            n += unit[j] != 0
        for a in range(n):
            numbers[a] = _active_bin(unit[active[a]], bins.edges, active[a])
        for a in range(n):
            neuron, number = active[a], numbers[a]
            for column in range(binned.shape[1]):
                binned[i, column] += by_bin[neuron, number, column]
            value = unit[neuron]
            for column in range(weighted.shape[1]):
                weighted[i, column] += value * by_value[neuron, column]
    return binned, weighted

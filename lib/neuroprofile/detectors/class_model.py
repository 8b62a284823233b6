"""What the monitor knows of one class: histograms for groups of similar profiles, and its main directions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.cluster import KMeans
from sklearn.utils.extmath import randomized_svd

from neuroprofile.detectors.shared_bins import SharedBins, bin_numbers, count_by_group, directions, sum_active

GROUP_SIZE, MOST_GROUPS = 45, 128
_GROUPING_DIRECTIONS = 64
# Imaginary counts: spread over a group's bins as its class is, and added to each of the class's bins.
_GROUP_PRIOR, _CLASS_PRIOR = 0.2, 0.1


@dataclass(frozen=True)
class ClassModel:
    """`counts` is (groups, neurons, bins), `mean` (neurons,) and `basis` (neurons, directions), orthonormal."""

    counts: np.ndarray
    mean: np.ndarray
    basis: np.ndarray

    @classmethod
    def fit(cls, profiles: np.ndarray, bins: SharedBins, components: int, seed: int) -> "ClassModel":
        unit = directions(profiles, bins.rest)
        mean = unit.mean(axis=0)
        centred = unit - mean
        rank = min(max(components, _GROUPING_DIRECTIONS), *unit.shape)
        axes = randomized_svd(centred, rank, n_iter=3, random_state=seed)[2].T
        places = centred @ axes[:, :_GROUPING_DIRECTIONS]
        n_groups = min(max(1, len(np.unique(places.round(5), axis=0)) // GROUP_SIZE), MOST_GROUPS)
        groups = KMeans(n_groups, init="random", n_init=1, max_iter=12, random_state=seed).fit_predict(places)
        # With as many directions as neurons or rows, nothing would be left over to measure.
        kept = min(components, min(unit.shape) // 4)
        return cls(
            count_by_group(bin_numbers(unit, bins.edges), groups, n_groups), mean, axes[:, :kept].copy()
        )

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The whole class's histograms, (neurons, bins)."""
        counts = self.counts.sum(axis=0) + _CLASS_PRIOR
        return counts / counts.sum(axis=1, keepdims=True)

    def group_probabilities(self, groups: np.ndarray | slice) -> np.ndarray:
        counts = self.counts[groups] + (_GROUP_PRIOR * self.probabilities).astype(np.float32)
        return counts / counts.sum(axis=-1, keepdims=True)


class ClassScorer:
    """A class's tables, laid out so that scoring reads one short row for each neuron that is not at rest."""

    def __init__(self, model: ClassModel, bins: SharedBins, pooled_costs: np.ndarray) -> None:
        self.bins = bins
        costs = np.concatenate(
            [pooled_costs[None], -np.log(model.group_probabilities(slice(None)))], dtype=np.float32
        )
        self.at_rest = costs[:, :, 0].sum(axis=1, dtype=np.float64)
        self.by_bin = np.ascontiguousarray((costs[:, :, 1:] - costs[:, :, :1]).transpose(1, 2, 0))
        self.by_value = np.ascontiguousarray(np.column_stack([model.mean, model.basis]), np.float32)
        self.of_mean = model.mean.astype(np.float64) @ self.by_value

    def measure(self, batch: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For some rows: the best group, its cost over the pooled cost, and the length of the residual."""
        binned, weighted = sum_active(batch, rows, self.bins, self.by_bin, self.by_value)
        costs = binned + self.at_rest
        # A profile has length 1, unless every neuron is at rest.
        from_mean = weighted.any(axis=1) | binned.any(axis=1)
        from_mean = from_mean - 2.0 * weighted[:, 0] + self.of_mean[0]
        explained = ((weighted[:, 1:] - self.of_mean[1:]) ** 2).sum(axis=1)
        best = costs[:, 1:].argmin(axis=1)
        ratio = costs[np.arange(len(rows)), best + 1] / costs[:, 0]
        return best, ratio, np.sqrt(np.maximum(from_mean - explained, 0))

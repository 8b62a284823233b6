"""What the monitor learns about one class in one layer, and how it compares new activations with that.

A *profile* is the vector of a layer's activations for one input. Every profile is first measured from the
neurons' resting values and scaled to length 1, which gives its *unit profile*. Without that scaling, weak
activations would look typical, and misclassified inputs tend to have weak activations.

A class is described in three ways: by histograms of each neuron within k-means clusters (*groups*), by its
principal components, and by *prototypes*, which are the means of a few similar profiles.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from neuroprofile import arrays
from neuroprofile.arrays import batches, compiled, sample_rows

# Stored monitors are scored with the next three constants, so a change needs a new format version.
# Bins of equal frequency for each neuron, besides bin 0 for its resting value; chosen by trial.
ACTIVE_BINS = 7
GROUP_PSEUDOCOUNT = 0.2  # spread over a group's bins like the class's histogram; chosen by trial
CLASS_PSEUDOCOUNT = 0.1  # added to each bin of a class's histogram; chosen by trial

MIN_RESTING_SHARE = 0.01  # of inputs at a neuron's extreme, above which that is its resting value; by trial
GROUP_SIZE = 45  # profiles in a group, on average; chosen by trial
MAX_GROUPS = 128  # for each class, which bounds the time to score an input
GROUPING_COMPONENTS = 64  # principal components in which k-means finds the groups; chosen by trial
PROTOTYPE_SIZE = 4  # profiles behind a prototype, on average; chosen by trial
MAX_PROTOTYPE_VALUES = 2**17  # prototypes times neurons for each class, which is 512 KiB of float32
PROTOTYPE_ITERATIONS = 3  # of k-means; prototypes only have to cover the class, so it need not converge


class SharedBins(NamedTuple):
    """The histogram bins of each neuron, which all classes share.

    Attributes:
        rest: (neurons,), the value of each neuron when it is silent.
        edges: (neurons, ACTIVE_BINS + 1), quantiles of the neuron's other values in the unit profiles.
            The outermost two serve only for drawing: the first and last bins are open-ended.
    """

    rest: np.ndarray
    edges: np.ndarray

    @classmethod
    def fit(cls, profiles: np.ndarray) -> Self:
        """Find the bins from `profiles` (inputs, neurons) of all classes."""
        rest = _resting_values(profiles)
        by_neuron = np.hstack([unit_profiles(profiles[part], rest).T for part in batches(profiles.shape)])
        edges = np.zeros((len(rest), ACTIVE_BINS + 1), np.float32)
        for neuron, values in enumerate(np.ascontiguousarray(by_neuron)):
            active = np.sort(values[values != 0])
            if len(active):
                positions = np.linspace(0, len(active) - 1, ACTIVE_BINS + 1)
                edges[neuron] = active[positions.round().astype(int)]
        return cls(rest=rest, edges=edges)

    def numbers(self, unit: np.ndarray) -> np.ndarray:
        """The bin of each value of `unit` (inputs, neurons): 0 at rest, and otherwise 1 to ACTIVE_BINS."""
        return np.where(unit != 0, 1 + _edges_passed(unit, self.inner_edges()), 0)

    def inner_edges(self) -> np.ndarray:
        """(ACTIVE_BINS - 1, neurons): the edges that separate two active bins."""
        return np.ascontiguousarray(self.edges.T[1:-1])


def _resting_values(profiles: np.ndarray) -> np.ndarray:
    """(neurons,): the extreme value at which a neuron's activations pile up, or 0 if there is none.

    A silent ReLU gives 0, but a batch normalisation after it moves that to either end of the neuron's range.
    """
    low = profiles.min(axis=0)
    high = profiles.max(axis=0)
    share_at_low = (profiles == low).mean(axis=0)
    share_at_high = (profiles == high).mean(axis=0)
    piles_up = np.maximum(share_at_low, share_at_high) > max(MIN_RESTING_SHARE, 1 / len(profiles))
    commoner_end = np.where(share_at_low >= share_at_high, low, high)
    return np.where(piles_up, commoner_end, 0).astype(np.float32)


def unit_profiles(profiles: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """`profiles` (inputs, neurons) minus `rest`, at length 1, as float32. A row that is all at rest stays 0."""
    moved = np.subtract(profiles, rest, dtype=np.float64)
    lengths = np.sqrt(np.vecdot(moved, moved))
    moved *= 1 / np.maximum(lengths, 1e-300)[:, None]
    return moved.astype(np.float32)


def _edges_passed(unit: np.ndarray, inner_edges: np.ndarray) -> np.ndarray:
    """(inputs, neurons): how many of its neuron's inner edges each value exceeds."""
    return (unit[:, None] > inner_edges).sum(axis=1, dtype=np.uint8)


@dataclass(frozen=True)
class ClassModel:
    """The unit profiles of one class, in summary. Stored monitors name their arrays after these fields.

    Attributes:
        counts: (groups, neurons, bins), the histogram of each neuron within each group.
        mean: (neurons,), the mean unit profile.
        basis: (neurons, components), the first principal components, which are orthonormal.
        prototypes: (prototypes, neurons).
    """

    counts: np.ndarray
    mean: np.ndarray
    basis: np.ndarray
    prototypes: np.ndarray

    @classmethod
    def fit(cls, profiles: np.ndarray, bins: SharedBins, components: int, seed: int) -> Self:
        """Summarise `profiles` (inputs, neurons), keeping at most `components` principal components."""
        # scikit-learn takes seconds to import, and scoring does without it.
        from sklearn.cluster import KMeans
        from sklearn.utils.extmath import randomized_svd

        unit = unit_profiles(profiles, bins.rest)
        mean = unit.mean(axis=0)
        centred = unit - mean
        rank = min(max(components, GROUPING_COMPONENTS), *unit.shape)
        _, _, axes = randomized_svd(centred, rank, n_iter=3, random_state=seed)

        projected = centred @ axes.T[:, :GROUPING_COMPONENTS]
        n_distinct = len(np.unique(projected.round(5), axis=0))
        n_groups = min(max(1, n_distinct // GROUP_SIZE), MAX_GROUPS)
        k_means = KMeans(n_groups, init="random", n_init=1, max_iter=12, random_state=seed)
        groups = k_means.fit_predict(projected)

        # With as many components as neurons or inputs, no residual would be left to measure.
        n_kept = min(components, min(unit.shape) // 4)
        return cls(
            counts=_count_by_group(bins.numbers(unit), groups, n_groups),
            mean=mean,
            basis=axes.T[:, :n_kept].copy(),
            prototypes=_find_prototypes(unit, seed),
        )

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The smoothed histograms of the whole class, (neurons, bins)."""
        counts = self.counts.sum(axis=0) + CLASS_PSEUDOCOUNT
        return counts / counts.sum(axis=1, keepdims=True)

    def group_probabilities(self, groups: int | slice) -> np.ndarray:
        """The smoothed histograms of one group, (neurons, bins), or of several, (groups, neurons, bins)."""
        counts = self.counts[groups] + (GROUP_PSEUDOCOUNT * self.probabilities).astype(np.float32)
        return counts / counts.sum(axis=-1, keepdims=True)


def _count_by_group(bin_numbers: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """Histograms (groups, neurons, bins), from `bin_numbers` (inputs, neurons) and `groups` (inputs,)."""
    n_neurons = bin_numbers.shape[1]
    n_bins = ACTIVE_BINS + 1
    cells = (groups[:, None] * n_neurons + np.arange(n_neurons)) * n_bins + bin_numbers
    counts = np.bincount(cells.ravel(), minlength=n_groups * n_neurons * n_bins)
    return counts.astype(np.uint16).reshape(n_groups, n_neurons, n_bins)


def _find_prototypes(unit: np.ndarray, seed: int) -> np.ndarray:
    """The centres (prototypes, neurons) of many small k-means clusters of `unit` (inputs, neurons)."""
    n_inputs, n_neurons = unit.shape
    n_centres = max(1, min(n_inputs // PROTOTYPE_SIZE, MAX_PROTOTYPE_VALUES // n_neurons))
    centres = unit[sample_rows(np.arange(n_inputs), n_centres, seed)]
    for _ in range(PROTOTYPE_ITERATIONS):
        # The centre c nearest to x is the one with the greatest x.c - |c|^2 / 2.
        nearest = (unit @ centres.T - np.vecdot(centres, centres) / 2).argmax(axis=1)
        members = np.unique(nearest)[:, None] == nearest
        sizes = members.sum(axis=1, dtype=np.float32)
        centres = members.astype(np.float32) @ unit / sizes[:, None]
    # The centre of a single profile would store that training input. Some centre always has several.
    return centres[sizes >= min(2, n_inputs)]


class Fit(NamedTuple):
    """How well some unit profiles fit a class. Each array is (inputs,).

    A *cost* is a negative log-likelihood under per-neuron histograms, summed over the neurons.

    Attributes:
        group: the group under whose histograms the profile costs least.
        ratio: that cost, divided by the cost under the histograms of all classes pooled.
        residual: the profile's distance from the subspace of the class's principal components.
        prototype_distance: its distance from the nearest prototype, or NaN if that was not asked for.
    """

    group: np.ndarray
    ratio: np.ndarray
    residual: np.ndarray
    prototype_distance: np.ndarray | float


class ClassScorer:
    """A `ClassModel`, laid out for fast scoring.

    After a ReLU most neurons are at rest. So a cost is computed as the cost of a profile that is all at rest,
    plus one short row of a table for each active neuron.

    Args:
        pooled_costs: (neurons, bins), -ln(probability) under the histograms of all classes pooled.
    """

    def __init__(self, model: ClassModel, bins: SharedBins, pooled_costs: np.ndarray) -> None:
        self._bins = bins
        self._inner_edges = bins.inner_edges()
        self._prototypes = model.prototypes
        self._half_squares = np.vecdot(model.prototypes, model.prototypes) / 2

        # (1 + groups, neurons, bins): the pooled histograms, and then those of each group.
        group_costs = -np.log(model.group_probabilities(slice(None)))
        costs = np.concatenate([pooled_costs[None], group_costs], dtype=np.float32)
        self._resting_costs = costs[:, :, 0].sum(axis=1, dtype=np.float64)
        # (neurons * ACTIVE_BINS, 1 + groups): what each active bin costs more than the resting bin.
        extra_costs = (costs[:, :, 1:] - costs[:, :, :1]).transpose(1, 2, 0)
        self._extra_costs = np.ascontiguousarray(extra_costs).reshape(-1, len(costs))
        self._first_bins = ACTIVE_BINS * np.arange(len(model.mean))

        # (neurons, 1 + components): one product with these gives all that the residual needs.
        self._axes = np.ascontiguousarray(np.column_stack([model.mean, model.basis]), np.float32)
        self._projected_mean = model.mean.astype(np.float64) @ self._axes

    def measure(self, batch: np.ndarray, rows: np.ndarray, *, with_prototypes: bool) -> Fit:
        """Compare the `rows` of `batch` (inputs, neurons) with the class."""
        if len(batch) > arrays.FEW_ROWS:
            unit, extra, projected = _sum_active(batch, rows, self._bins, self._extra_costs, self._axes)
        else:
            unit = unit_profiles(batch.take(rows, axis=0), self._bins.rest)
            table_rows = self._first_bins + _edges_passed(unit, self._inner_edges)
            is_active = (unit != 0).astype(np.float32)
            extra = np.vecmat(is_active, self._extra_costs.take(table_rows, axis=0))
            projected = np.vecmat(unit, self._axes)

        costs = extra + self._resting_costs
        group_costs = costs[:, 1:]
        ratio = group_costs.min(axis=1) / costs[:, 0]

        # Both distances use |x - y|^2 = |x|^2 - 2 x.y + |y|^2. |x|^2 is 1, or 0 if every neuron is at rest.
        squared_length = unit.any(axis=1)
        squared_from_mean = squared_length - 2.0 * projected[:, 0] + self._projected_mean[0]
        explained = np.square(projected[:, 1:] - self._projected_mean[1:]).sum(axis=1)
        residual = np.sqrt(np.maximum(squared_from_mean - explained, 0.0))

        prototype_distance: np.ndarray | float = np.nan
        if with_prototypes:
            closeness = (unit @ self._prototypes.T - self._half_squares).max(axis=1)
            squared_distance = squared_length - 2.0 * closeness
            prototype_distance = np.sqrt(np.maximum(squared_distance, 0.0, dtype=np.float64))
        return Fit(
            group=group_costs.argmin(axis=1),
            ratio=ratio,
            residual=residual,
            prototype_distance=prototype_distance,
        )


@compiled()
def _sum_active(
    batch: np.ndarray, rows: np.ndarray, bins: SharedBins, extra_costs: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first step of `ClassScorer.measure` for many rows, which visits only the active neurons.

    Returns:
        The unit profiles (rows, neurons), their extra costs (rows, 1 + groups), and their products with
        `axes` (rows, 1 + components).
    """
    n_neurons = batch.shape[1]
    units = np.empty((len(rows), n_neurons), np.float32)
    extra = np.zeros((len(rows), extra_costs.shape[1]), np.float32)
    projected = np.zeros((len(rows), axes.shape[1]), np.float32)
    active = np.empty(n_neurons + 1, np.uint32)
    table_rows = np.empty(n_neurons, np.uint32)
    for i, row in enumerate(rows):
        unit = units[i]
        squares = 0.0
        for j in range(n_neurons):
            squares += (np.float64(batch[row, j]) - bins.rest[j]) ** 2
        scale = 1 / np.sqrt(squares) if squares > 0 else 0.0
        for j in range(n_neurons):
            unit[j] = (np.float64(batch[row, j]) - bins.rest[j]) * scale

        # List the active neurons without a branch, which the processor would often mispredict.
        n_active = 0
        for j in range(n_neurons):
            active[n_active] = j
            n_active += unit[j] != 0

        for a in range(n_active):
            neuron = active[a]
            passed = 0
            for edge in range(1, ACTIVE_BINS):
                passed += unit[neuron] > bins.edges[neuron, edge]
            table_rows[a] = neuron * ACTIVE_BINS + passed

        for a in range(n_active):
            neuron = active[a]
            table_row = table_rows[a]
            value = unit[neuron]
            for column in range(extra.shape[1]):
                extra[i, column] += extra_costs[table_row, column]
            for column in range(projected.shape[1]):
                projected[i, column] += value * axes[neuron, column]
    return units, extra, projected

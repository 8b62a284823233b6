"""The novelty of one layer's activations: measured from rest, scaled to unit length, and compared with their class."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from neuroprofile import arrays
from neuroprofile.arrays import batches, compiled, for_kernels, require_finite, sample_rows
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.trace import Trace

# Stored monitors are scored with these: a change needs a new format version.
ACTIVE_BINS = 7  # bin 0 is for a neuron at rest; these hold equal shares of its other values
# Imaginary counts: spread over a group's bins as its class is, and added to each bin of a class and of the pool.
_GROUP_PRIOR, _CLASS_PRIOR, _POOLED_PRIOR = 0.2, 0.1, 0.5

_RESTING_SHARE = 0.01
GROUP_SIZE, MOST_GROUPS, _GROUPING_DIRECTIONS = 45, 128, 64
_PROTOTYPE_SIZE, _PROTOTYPE_VALUES = 4, 2**17  # the usual rows behind each, and the most values for a class
_TEMPERATURE = 0.2  # of the soft maximum over the losing logits, as a share of the usual spread of the logits
# Caps on the rows used for bin edges, for a class, and for the spread of each term: they bound memory.
_EDGE_ROWS, _CLASS_ROWS, _SPARE_ROWS = 20_000, 8_000, 2_000
_FEWEST_VALUES = 2**18  # worth a thread of their own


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
        units = np.hstack([directions(sample[part], rest).T for part in batches(sample.shape)])
        for neuron, values in enumerate(np.ascontiguousarray(units)):
            if len(active := np.sort(values[values != 0])):
                edges[neuron] = active[np.linspace(0, len(active) - 1, ACTIVE_BINS + 1).round().astype(int)]
        return cls(rest, edges)


@dataclass(frozen=True)
class ClassModel:
    """`counts` is (groups, neurons, bins), `mean` (neurons,) and `basis` (neurons, directions), orthonormal.

    Each row of `prototypes` is the mean of a few profiles that are alike.
    """

    counts: np.ndarray
    mean: np.ndarray
    basis: np.ndarray
    prototypes: np.ndarray

    @classmethod
    def fit(cls, profiles: np.ndarray, bins: SharedBins, components: int, seed: int) -> "ClassModel":
        # scikit-learn takes seconds to import, and scoring does without it.
        from sklearn.cluster import KMeans
        from sklearn.utils.extmath import randomized_svd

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
        counts = count_by_group(bin_numbers(unit, bins.edges), groups, n_groups)
        return cls(counts, mean, axes[:, :kept].copy(), _prototypes(unit, seed))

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
        self.bins, self.prototypes = bins, model.prototypes
        self.halves = np.vecdot(self.prototypes, self.prototypes) / 2
        group_costs = -np.log(model.group_probabilities(slice(None)))
        costs = np.concatenate([pooled_costs[None], group_costs], dtype=np.float32)
        self.at_rest = costs[:, :, 0].sum(axis=1, dtype=np.float64)
        self.by_bin = np.ascontiguousarray((costs[:, :, 1:] - costs[:, :, :1]).transpose(1, 2, 0))
        self.by_value = np.ascontiguousarray(np.column_stack([model.mean, model.basis]), np.float32)
        self.of_mean = model.mean.astype(np.float64) @ self.by_value

    def measure(self, batch: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """For some rows: the best group, its cost over the pooled one, the residual, and the way to a prototype."""
        if len(batch) > arrays.FEW_ROWS:
            unit, binned, weighted = sum_active(batch, rows, self.bins, self.by_bin, self.by_value)
        else:
            unit = directions(batch[rows], self.bins.rest)
            costs = self.by_bin[np.arange(unit.shape[1]), bin_numbers(unit, self.bins.edges).astype(int) - 1]
            binned = np.vecmat((unit != 0).astype(np.float32), costs)
            weighted = np.vecmat(unit, self.by_value)
        costs = binned + self.at_rest
        # A profile has length 1, unless every neuron is at rest.
        length = weighted.any(axis=1) | binned.any(axis=1)
        from_mean = length - 2.0 * weighted[:, 0] + self.of_mean[0]
        explained = ((weighted[:, 1:] - self.of_mean[1:]) ** 2).sum(axis=1)
        best = costs[:, 1:].argmin(axis=1)
        ratio = costs[np.arange(len(rows)), best + 1] / costs[:, 0]
        nearest = length - 2.0 * (unit @ self.prototypes.T - self.halves).max(axis=1)
        return best, ratio, *np.sqrt(np.maximum([from_mean - explained, nearest], 0))


class Scales(NamedTuple):
    """Novelty and doubt are linear in the raw terms, with mean 0 and deviation 1 on ordinary inputs.

    Stored monitors hold these fields in this order.
    """

    temperature: float
    ratio_weight: float
    residual_weight: float
    novelty_offset: float
    doubt_weight: float
    doubt_offset: float

    @classmethod
    def fit(cls, ratio: np.ndarray, residual: np.ndarray, logits: np.ndarray, *, use_residual: bool) -> Self:
        known = ~np.isnan(ratio)
        ratio, residual = (term[known] if known.any() else np.zeros(1) for term in (ratio, residual))
        weights = np.array([per_deviation(ratio), per_deviation(residual) if use_residual else 0])
        weights *= per_deviation(weights @ (ratio, residual))
        temperature = _TEMPERATURE * float(np.median(logits.std(axis=1))) or 1.0
        narrowness = _narrowness(logits, temperature)
        doubt_weight = per_deviation(narrowness)
        offsets = -(weights @ (ratio, residual)).mean(), -doubt_weight * narrowness.mean()
        return cls(temperature, weights[0], weights[1], offsets[0], doubt_weight, offsets[1])

    def novelty(self, ratio: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return self.ratio_weight * ratio + self.residual_weight * residual + self.novelty_offset

    def doubt(self, logits: np.ndarray) -> np.ndarray:
        return self.doubt_weight * _narrowness(logits, self.temperature) + self.doubt_offset


class LayerModel:
    """The models of all classes for one layer. It reads a trace's `activations`, under each input's predicted class."""

    scales: Scales

    def __init__(self, bins: SharedBins, classes: dict[int, ClassModel]) -> None:
        self.bins, self.classes = bins, classes
        pooled = np.sum([model.counts.sum(axis=0) for model in classes.values()], axis=0) + _POOLED_PRIOR
        self._pooled_costs = -np.log(pooled / pooled.sum(axis=1, keepdims=True))
        self._scorers = {k: ClassScorer(model, bins, self._pooled_costs) for k, model in classes.items()}

    @classmethod
    def fit(cls, trace: Trace, labels: np.ndarray, spare: np.ndarray, components: int, seed: int) -> Self:
        values, every_row = trace.activations, np.arange(len(trace))
        for part in batches(values.shape):
            require_finite(values[part], "Activations", part.start)
        bins, classes = SharedBins.fit(for_kernels(values[sample_rows(every_row, _EDGE_ROWS, seed)])), {}
        # BLAS's idle threads would spin against those of k-means.
        with threadpool_limits(1, "blas"):
            for k in np.unique(labels).tolist():
                fitted = sample_rows(np.setdiff1d(every_row[labels == k], spare), _CLASS_ROWS, seed)
                classes[k] = ClassModel.fit(for_kernels(values[fitted]), bins, components, seed)
        model, usual = cls(bins, classes), ordinary(trace, spare)
        _, ratio, residual, _ = model._measure(usual)
        model.scales = Scales.fit(ratio, residual, usual.logits, use_residual=components > 0)
        return model

    def terms(self, trace: Trace) -> np.ndarray:
        """(inputs, 4): the novelty, the ratio, and the logarithms of the residual and the way to a prototype."""
        _, ratio, residual, nearest = self._measure(trace)
        lengths = np.log(np.array([residual * bool(self.scales.residual_weight), nearest]) + 1e-3)
        return np.nan_to_num(np.array([self.scales.novelty(ratio, residual), ratio, *lengths]).T, nan=UNSEEN)

    def contributions(self, trace: Trace) -> np.ndarray:
        best, scales = self._measure(trace)[0], self.scales
        shares = np.empty(trace.activations.shape)
        neurons = np.arange(shares.shape[1])
        for row, k in enumerate(trace.predictions):
            model, (unit, numbers) = self._model_of(k), self._binned(trace, row)
            pooled = self._pooled_costs[neurons, numbers]
            own = -np.log(model.group_probabilities(best[row])[neurons, numbers])
            residual = unit - model.mean - model.basis @ (model.basis.T @ (unit - model.mean))
            shares[row] = scales.ratio_weight * (own - pooled) / pooled.sum()
            shares[row] += scales.residual_weight * residual**2 / (np.linalg.norm(residual) or 1)
        return shares + (scales.ratio_weight + scales.novelty_offset) / len(neurons)

    def histograms(self, one: Trace, shares: np.ndarray, top: int) -> pd.DataFrame:
        """Of the neurons with the greatest `shares` for one input."""
        model = self._model_of(one.predictions[0])
        group, (unit, numbers) = model.group_probabilities(self._measure(one)[0][0]), self._binned(one, 0)
        tables = [
            {
                "neuron": neuron,
                "contribution": shares[neuron],
                "value": unit[neuron],
                "in_bin": np.arange(ACTIVE_BINS + 1) == numbers[neuron],
                "left": np.append(0, self.bins.edges[neuron, :-1]),
                "right": np.append(0, self.bins.edges[neuron, 1:]),
                "probability": model.probabilities[neuron],
                "group_probability": group[neuron],
            }
            for neuron in np.argsort(-shares, kind="stable")[:top]
        ]
        return pd.concat(map(pd.DataFrame, tables), ignore_index=True)

    def arrays(self, prefix: str = "") -> dict[str, Any]:
        own = {"classes": list(self.classes), "scales": self.scales, **self.bins._asdict()}
        for k, model in self.classes.items():
            own |= {f"{name}_{k}": getattr(model, name) for name in ClassModel.__annotations__}
        return {prefix + name: values for name, values in own.items()}

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], prefix: str = "") -> Self:
        bins = SharedBins(stored[f"{prefix}rest"], stored[f"{prefix}edges"])
        classes = {}
        for k in stored[f"{prefix}classes"].tolist():
            counts, mean, basis = (stored[f"{prefix}{name}_{k}"] for name in ("counts", "mean", "basis"))
            # Files before version 3 have no prototypes, and no weights for them.
            classes[k] = ClassModel(counts, mean, basis, stored.get(f"{prefix}prototypes_{k}", mean[None]))
        # The compiled loops do not check their indices.
        expected = (len(bins.rest), ACTIVE_BINS + 1)
        shapes = [(m.counts.shape[1:], (len(m.mean), ACTIVE_BINS + 1)) for m in classes.values()]
        if bins.edges.shape != expected or any(pair != (expected, expected) for pair in shapes):
            raise ValueError("This monitor's file is damaged: its arrays disagree on the number of neurons.")
        model = cls(bins, classes)
        model.scales = Scales(*stored[f"{prefix}scales"].tolist())
        return model

    def _measure(self, trace: Trace) -> tuple[np.ndarray, ...]:
        """`ClassScorer.measure` under each input's predicted class; NaN for a class without a model."""
        predictions, shape = trace.predictions, trace.activations.shape
        found = np.full((4, len(trace)), [[0], [np.nan], [np.nan], [np.nan]])

        def measure(part: slice) -> None:
            batch = for_kernels(trace.activations[part])
            require_finite(batch, "Activations", part.start)
            # A class at a time, so that its tables stay in the processor's cache.
            for k in self._scorers.keys() & set(predictions[part].tolist()):
                (rows,) = (predictions[part] == k).nonzero()
                found[:, rows + part.start] = self._scorers[k].measure(batch, rows)

        # Large batches use the cache best, but each core should get one.
        share = max(_FEWEST_VALUES, -(-len(trace) // arrays.usable_cores()) * shape[1])
        arrays.for_each_batch(shape, measure, min(share, arrays.BATCH_VALUES))
        return found[0].astype(np.int64), *found[1:]

    def _binned(self, trace: Trace, row: int) -> tuple[np.ndarray, np.ndarray]:
        unit = directions(for_kernels(trace.activations[row : row + 1]), self.bins.rest)
        return unit[0], bin_numbers(unit, self.bins.edges)[0]

    def _model_of(self, k: int) -> ClassModel:
        if k not in self.classes:
            raise ValueError(f"Class {k} had no training rows. That makes its inputs suspect, not a neuron.")
        return self.classes[k]


def _prototypes(unit: np.ndarray, seed: int) -> np.ndarray:
    """Three rounds of k-means. A centre with only one row is dropped, since it would be that row."""
    count = max(1, min(len(unit) // _PROTOTYPE_SIZE, _PROTOTYPE_VALUES // unit.shape[1]))
    centres = unit[sample_rows(np.arange(len(unit)), count, seed)]
    for _ in range(3):
        nearest = (unit @ centres.T - np.vecdot(centres, centres) / 2).argmax(axis=1)
        members = np.unique(nearest)[:, None] == nearest
        centres = members.astype(np.float32) @ unit / members.sum(axis=1, keepdims=True, dtype=np.float32)
    # With fewer centres than rows, one has several.
    return centres[members.sum(axis=1) >= min(2, len(unit))]


def spare_rows(labels: np.ndarray, seed: int) -> np.ndarray:
    """Training rows to keep out of the groups, whose own rows fit too well to show what is ordinary."""
    share = min(0.1, _SPARE_ROWS / len(labels))
    classes = (np.flatnonzero(labels == k) for k in np.unique(labels))
    return np.concatenate([sample_rows(members, int(len(members) * share), seed) for members in classes])


def ordinary(trace: Trace, spare: np.ndarray) -> Trace:
    """The `spare` rows of a training trace, or all of one too small to spare any."""
    return trace[spare] if len(spare) > 1 else trace


def per_deviation(values: np.ndarray) -> float:
    return float(1 / values.std()) if values.std() > 1e-6 else 1.0


def _narrowness(logits: np.ndarray, temperature: float) -> np.ndarray:
    """How narrowly the top logit beats a soft maximum of the others, on a log scale."""
    behind = np.sort(logits.astype(np.float64), axis=1)
    behind = (behind[:, :-1] - behind[:, -1:]) / temperature
    lead = temperature * (np.log(behind.shape[1]) - np.logaddexp.reduce(behind, axis=1))
    return -np.log1p(np.maximum(lead, 0))


def directions(batch: np.ndarray, rest: np.ndarray) -> np.ndarray:
    moved = batch.astype(np.float64) - rest
    return (moved * (1 / np.sqrt(np.vecdot(moved, moved)).clip(1e-300))[:, None]).astype(np.float32)


def bin_numbers(unit: np.ndarray, edges: np.ndarray) -> np.ndarray:
    passed = unit[:, None] > np.ascontiguousarray(edges.T[1:ACTIVE_BINS])
    return (1 + passed.sum(axis=1, dtype=np.uint8)) * (unit != 0)


def count_by_group(numbers: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    shape = n_groups, numbers.shape[1], ACTIVE_BINS + 1
    places = (groups[:, None] * shape[1] + np.arange(shape[1])) * shape[2] + numbers
    return np.bincount(places.ravel(), minlength=np.prod(shape)).astype(np.uint16).reshape(shape)


@compiled()
def sum_active(
    batch: np.ndarray, rows: np.ndarray, bins: SharedBins, by_bin: np.ndarray, by_value: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For some rows, their directions, and two sums over the neurons not at rest, which after a ReLU are few.

    The first adds rows of `by_bin` (neurons, ACTIVE_BINS, any), and the second rows of `by_value` (neurons, any)
    times the neuron's value.
    """
    binned = np.zeros((len(rows), by_bin.shape[2]), np.float32)
    weighted = np.zeros((len(rows), by_value.shape[1]), np.float32)
    units = np.empty((len(rows), batch.shape[1]), np.float32)
    active, numbers = np.empty(batch.shape[1] + 1, np.uint32), np.empty(batch.shape[1], np.uint32)
    for i, row in enumerate(rows):
        unit, squares, n = units[i], 0.0, 0
        for j in range(len(unit)):
            squares += (np.float64(batch[row, j]) - bins.rest[j]) ** 2
        scale = 1 / np.sqrt(squares) if squares > 0 else 0.0
        for j in range(len(unit)):
            unit[j] = (np.float64(batch[row, j]) - bins.rest[j]) * scale
        for j in range(len(unit)):  # without a branch, which would be mispredicted a fifth of the time
            active[n] = j
            n += unit[j] != 0
        for a in range(n):
            neuron, number = active[a], 0
            for edge in range(1, ACTIVE_BINS):
                number += unit[neuron] > bins.edges[neuron, edge]
            numbers[a] = number
        for a in range(n):
            neuron, number = active[a], numbers[a]
            for column in range(binned.shape[1]):
                binned[i, column] += by_bin[neuron, number, column]
            value = unit[neuron]
            for column in range(weighted.shape[1]):
                weighted[i, column] += value * by_value[neuron, column]
    return units, binned, weighted

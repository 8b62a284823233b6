"""What the monitor knows of one layer: a model of each class in shared bins, and the scale of its novelty."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from neuroprofile.arrays import BATCH_VALUES, batches, for_each_batch, require_finite, usable_cores
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.bins import for_kernels
from neuroprofile.detectors.class_model import ClassModel, ClassScorer
from neuroprofile.detectors.scales import Scales
from neuroprofile.detectors.shared_bins import ACTIVE_BINS, SharedBins, bin_numbers, directions
from neuroprofile.seeds import sample_rows
from neuroprofile.trace import Trace

# Caps on the rows used for bin edges, for a class, and for the spread of each term: they bound memory.
_EDGE_ROWS, _CLASS_ROWS, _SPARE_ROWS = 20_000, 8_000, 2_000
# Stored monitors are scored with this and with the priors of class_model: a change needs a new format version.
_POOLED_PRIOR = 0.5
_FEWEST_VALUES = 2**18  # worth a thread of their own


def spare_rows(labels: np.ndarray, seed: int) -> np.ndarray:
    """Training rows to keep out of the groups, whose own rows fit too well to show what is ordinary."""
    share = min(0.1, _SPARE_ROWS / len(labels))
    classes = (np.flatnonzero(labels == k) for k in np.unique(labels))
    return np.concatenate([sample_rows(members, int(len(members) * share), seed) for members in classes])


def ordinary(trace: Trace, spare: np.ndarray) -> Trace:
    return trace[spare] if len(spare) > 1 else trace


class LayerModel:
    """It reads the `activations` of a trace, under each input's predicted class."""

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
        model.scales = Scales.fit(*model._measure(usual)[1:], usual.logits, use_residual=components > 0)
        return model

    def novelty(self, trace: Trace) -> np.ndarray:
        return np.nan_to_num(self.scales.novelty(*self._measure(trace)[1:]), nan=UNSEEN)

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
        arrays = {"classes": list(self.classes), "scales": self.scales, **self.bins._asdict()}
        for k, model in self.classes.items():
            arrays |= {f"counts_{k}": model.counts, f"mean_{k}": model.mean, f"basis_{k}": model.basis}
        return {prefix + name: values for name, values in arrays.items()}

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], prefix: str = "") -> Self:
        bins = SharedBins(stored[f"{prefix}rest"], stored[f"{prefix}edges"])
        classes = {
            k: ClassModel(*(stored[f"{prefix}{name}_{k}"] for name in ("counts", "mean", "basis")))
            for k in stored[f"{prefix}classes"].tolist()
        }
        # The compiled loops do not check their indices.
        expected = (len(bins.rest), ACTIVE_BINS + 1)
        shapes = [(m.counts.shape[1:], (len(m.mean), ACTIVE_BINS + 1)) for m in classes.values()]
        if bins.edges.shape != expected or any(pair != (expected, expected) for pair in shapes):
            raise ValueError("This monitor's file is damaged: its arrays disagree on the number of neurons.")
        model = cls(bins, classes)
        model.scales = Scales(*stored[f"{prefix}scales"].tolist())
        return model

    def _measure(self, trace: Trace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`ClassScorer.measure` under each input's predicted class; NaN for a class without a model."""
        predictions, shape = trace.predictions, trace.activations.shape
        best, (ratio, residual) = np.zeros(len(trace), np.int64), np.full((2, len(trace)), np.nan)

        def measure(part: slice) -> None:
            batch = for_kernels(trace.activations[part])
            require_finite(batch, "Activations", part.start)
            # A class at a time, so that its tables stay in the processor's cache.
            for k in self._scorers.keys() & set(np.unique(predictions[part]).tolist()):
                rows = np.flatnonzero(predictions[part] == k)
                places = rows + part.start
                best[places], ratio[places], residual[places] = self._scorers[k].measure(batch, rows)

        # Large batches use the cache best, but each core should get one.
        share = max(_FEWEST_VALUES, -(-len(trace) // usable_cores()) * shape[1])
        for_each_batch(shape, measure, min(share, BATCH_VALUES))
        return best, ratio, residual

    def _binned(self, trace: Trace, row: int) -> tuple[np.ndarray, np.ndarray]:
        unit = directions(for_kernels(trace.activations[row : row + 1]), self.bins.rest)
        return unit[0], bin_numbers(unit, self.bins.edges)[0]

    def _model_of(self, k: int) -> ClassModel:
        if k not in self.classes:
            raise ValueError(
                f"Class {k} had no training rows. That alone makes its inputs suspect: no neuron does."
            )
        return self.classes[k]

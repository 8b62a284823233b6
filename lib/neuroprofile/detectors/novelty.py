"""The novelty of one layer's activations: how badly they fit the training inputs of the predicted class.

Novelty is the standardised sum of two terms, the cost ratio and the residual, which `class_model.Fit` defines.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from neuroprofile import arrays
from neuroprofile.arrays import Array, batches, for_kernels, require_finite, sample_rows
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.class_model import (
    ACTIVE_BINS,
    ClassModel,
    ClassScorer,
    Fit,
    SharedBins,
    unit_profiles,
)
from neuroprofile.trace import Trace

# Stored monitors are scored with the next two constants, so a change needs a new format version.
POOLED_PSEUDOCOUNT = 0.5  # added to each bin of the histograms of all classes pooled (Jeffreys's prior)
DISTANCE_OFFSET = 1e-3  # added to a distance between unit profiles, so that its logarithm is finite

RELATIVE_TEMPERATURE = 0.2  # of the doubt's soft maximum, in standard deviations of the logits; by trial
MAX_EDGE_ROWS = 20_000  # training inputs that place the bin edges; bounds memory
MAX_CLASS_ROWS = 8_000  # training inputs of one class; bounds memory, and keeps the counts within 16 bits
MAX_SPARE_ROWS = 2_000  # training inputs that are set aside to standardise the terms; bounds memory
MAX_SPARE_SHARE = 0.1  # of a small training set, so that most of it is left for the class models
MIN_VALUES_PER_THREAD = 2**18  # activations; a smaller batch is not worth starting a thread for
MIN_DEVIATION = 1e-6  # a term that varies less is constant up to rounding, and is not rescaled


class Scales(NamedTuple):
    """Linear maps that give novelty and doubt the mean 0 and the standard deviation 1 on typical inputs.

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
        """From the terms (inputs,) and the logits (inputs, classes) of typical inputs. NaN terms are ignored."""
        known = ~np.isnan(ratio)
        terms = np.array([ratio[known], residual[known]]) if known.any() else np.zeros((2, 1))
        # Give both terms the same spread, and then standardise their sum.
        weights = np.array([inverse_std(terms[0]), inverse_std(terms[1]) if use_residual else 0])
        weights *= inverse_std(weights @ terms)

        temperature = RELATIVE_TEMPERATURE * float(np.median(logits.std(axis=1))) or 1.0
        raw_doubt = _raw_doubt(logits, temperature)
        doubt_weight = inverse_std(raw_doubt)
        return cls(
            temperature=temperature,
            ratio_weight=weights[0],
            residual_weight=weights[1],
            novelty_offset=-(weights @ terms).mean(),
            doubt_weight=doubt_weight,
            doubt_offset=-doubt_weight * raw_doubt.mean(),
        )

    def novelty(self, ratio: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return self.ratio_weight * ratio + self.residual_weight * residual + self.novelty_offset

    def doubt(self, logits: np.ndarray) -> np.ndarray:
        """(inputs,): how narrowly the top logit beats the others, standardised."""
        return self.doubt_weight * _raw_doubt(logits, self.temperature) + self.doubt_offset


def _raw_doubt(logits: np.ndarray, temperature: float) -> np.ndarray:
    """-ln(1 + margin), where the margin is the top logit minus a soft maximum of the other logits z.

    With the temperature T, that soft maximum is T ln(mean(exp(z / T))).
    """
    ordered = logits.astype(np.float64)
    ordered.sort(axis=1)
    others = (ordered[:, :-1] - ordered[:, -1:]) / temperature
    margin = temperature * (np.log(others.shape[1]) - np.logaddexp.reduce(others, axis=1))
    return -np.log1p(np.maximum(margin, 0.0))


class LayerModel:
    """The models of all classes in one layer.

    The methods take the layer's `activations` (inputs, neurons) and the network's `predictions` (inputs,), and
    compare each input with the model of its predicted class.
    """

    scales: Scales

    def __init__(self, bins: SharedBins, classes: dict[int, ClassModel]) -> None:
        self.bins = bins
        self.classes = classes
        pooled = np.sum([model.counts.sum(axis=0) for model in classes.values()], axis=0) + POOLED_PSEUDOCOUNT
        self._pooled_costs = -np.log(pooled / pooled.sum(axis=1, keepdims=True))
        self._scorers = {k: ClassScorer(model, bins, self._pooled_costs) for k, model in classes.items()}

    @classmethod
    def fit(cls, trace: Trace, labels: np.ndarray, spare: np.ndarray, components: int, seed: int) -> Self:
        """Fit the classes to `trace.activations` under `labels`, and the scales to the rows `spare`."""
        activations = trace.activations
        for part in batches(activations.shape):
            require_finite(activations[part], "Activations", part.start)
        edge_rows = sample_rows(np.arange(len(trace)), MAX_EDGE_ROWS, seed)
        bins = SharedBins.fit(for_kernels(activations[edge_rows]))

        classes = {}
        # BLAS's idle threads would spin against those of k-means.
        with threadpool_limits(1, "blas"):
            for k in np.unique(labels).tolist():
                members = np.setdiff1d(np.flatnonzero(labels == k), spare)
                profiles = for_kernels(activations[sample_rows(members, MAX_CLASS_ROWS, seed)])
                classes[k] = ClassModel.fit(profiles, bins, components, seed)

        model = cls(bins, classes)
        typical = typical_inputs(trace, spare)
        fit = model._measure(typical.activations, typical.predictions)
        model.scales = Scales.fit(fit.ratio, fit.residual, typical.logits, use_residual=components > 0)
        return model

    def terms(self, activations: Array, predictions: np.ndarray, *, with_prototypes: bool) -> np.ndarray:
        """(inputs, 4): the novelty, the cost ratio, the log residual and the log distance to a prototype.

        A term that was not computed is `UNSEEN`: every term for a class without a model, and the last one
        unless `with_prototypes` is set.
        """
        fit = self._measure(activations, predictions, with_prototypes=with_prototypes)
        # A monitor without principal components holds the residual constant, so that tuning cannot use it.
        residual = fit.residual if self.scales.residual_weight else 0 * fit.residual
        novelty = self.scales.novelty(fit.ratio, fit.residual)
        terms = np.array([novelty, fit.ratio, residual, fit.prototype_distance])
        terms[2:] = np.log(terms[2:] + DISTANCE_OFFSET)
        # fmin replaces NaN, and every real term is far below UNSEEN.
        return np.fmin(terms, UNSEEN).T

    def contributions(self, activations: Array, predictions: np.ndarray) -> np.ndarray:
        """Each neuron's share of the novelty, (inputs, neurons). A row sums to the input's novelty."""
        groups = self._measure(activations, predictions).group.astype(int)
        scales = self.scales
        shares = np.empty(activations.shape)
        neurons = np.arange(shares.shape[1])
        for row, k in enumerate(predictions):
            model = self._model_of(k)
            unit, bin_numbers = self._binned(activations, row)

            pooled_costs = self._pooled_costs[neurons, bin_numbers]
            group_costs = -np.log(model.group_probabilities(groups[row])[neurons, bin_numbers])
            shares[row] = scales.ratio_weight * (group_costs - pooled_costs) / pooled_costs.sum()

            centred = unit - model.mean
            residual = centred - model.basis @ (model.basis.T @ centred)
            shares[row] += scales.residual_weight * residual**2 / (np.linalg.norm(residual) or 1)
        # The shares so far leave out the 1 in ratio = 1 + (group - pooled) / pooled, and the offset.
        return shares + (scales.ratio_weight + scales.novelty_offset) / len(neurons)

    def histograms(self, one: Trace, shares: np.ndarray, top: int) -> pd.DataFrame:
        """For a trace of one input, a row for each bin of the `top` neurons with the greatest `shares`."""
        model = self._model_of(one.predictions[0])
        group = int(self._measure(one.activations, one.predictions).group[0])
        group_probabilities = model.group_probabilities(group)
        unit, bin_numbers = self._binned(one.activations, 0)
        tables = []
        for neuron in np.argsort(-shares, kind="stable")[:top]:
            columns = {
                "neuron": neuron,
                "contribution": shares[neuron],
                "value": unit[neuron],
                "in_bin": np.arange(ACTIVE_BINS + 1) == bin_numbers[neuron],
                "left": np.append(0, self.bins.edges[neuron, :-1]),
                "right": np.append(0, self.bins.edges[neuron, 1:]),
                "probability": model.probabilities[neuron],
                "group_probability": group_probabilities[neuron],
            }
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    def arrays(self, prefix: str = "") -> dict[str, Any]:
        """The arrays that `from_arrays` needs, under names that start with `prefix`."""
        stored = {"classes": list(self.classes), "scales": self.scales, **self.bins._asdict()}
        for k, model in self.classes.items():
            for name in ClassModel.__annotations__:
                stored[f"{name}_{k}"] = getattr(model, name)
        return {prefix + name: values for name, values in stored.items()}

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], prefix: str = "") -> Self:
        """The inverse of `arrays`. It checks the shapes, because the compiled loops do not check their indices."""
        bins = SharedBins(rest=stored[f"{prefix}rest"], edges=stored[f"{prefix}edges"])
        shapes = {bins.edges.shape}
        classes = {}
        for k in stored[f"{prefix}classes"].tolist():
            fields = {name: stored[f"{prefix}{name}_{k}"] for name in ClassModel.__annotations__}
            classes[k] = ClassModel(**fields)
            shapes.add(classes[k].counts.shape[1:])
            shapes.add((len(classes[k].mean), ACTIVE_BINS + 1))
        if shapes != {(len(bins.rest), ACTIVE_BINS + 1)}:
            raise ValueError("This monitor's file is damaged: its arrays disagree on the number of neurons.")
        model = cls(bins, classes)
        model.scales = Scales(*stored[f"{prefix}scales"].tolist())
        return model

    def _measure(self, activations: Array, predictions: np.ndarray, *, with_prototypes: bool = False) -> Fit:
        """How each input fits its predicted class. A class without a model gets the group 0, and otherwise NaN."""
        n_inputs, n_neurons = activations.shape
        results = np.full((len(Fit._fields), n_inputs), np.nan)
        results[0] = 0

        def measure_batch(part: slice) -> None:
            """Fill the columns `part` of `results`."""
            batch = for_kernels(activations[part])
            require_finite(batch, "Activations", part.start)
            classes = predictions[part]
            # A class at a time, so that its tables stay in the processor's cache.
            for k in self._scorers.keys() & set(classes.tolist()):
                (rows,) = (classes == k).nonzero()
                fit = self._scorers[k].measure(batch, rows, with_prototypes=with_prototypes)
                for result, values in zip(results[:, part], fit, strict=True):
                    result[rows] = values

        if n_inputs * n_neurons <= MIN_VALUES_PER_THREAD:
            measure_batch(slice(0, n_inputs))
        else:
            # Large batches use the cache best, but each core should get one.
            values_per_core = math.ceil(n_inputs / arrays.usable_cores()) * n_neurons
            batch_values = min(max(MIN_VALUES_PER_THREAD, values_per_core), arrays.BATCH_VALUES)
            arrays.for_each_batch(activations.shape, measure_batch, batch_values)
        return Fit._make(results)

    def _binned(self, activations: Array, row: int) -> tuple[np.ndarray, np.ndarray]:
        """One input's unit profile and its bin numbers, both (neurons,)."""
        unit = unit_profiles(for_kernels(activations[row : row + 1]), self.bins.rest)
        return unit[0], self.bins.numbers(unit)[0]

    def _model_of(self, k: int) -> ClassModel:
        if k not in self.classes:
            raise ValueError(f"Class {k} had no training rows. That makes its inputs suspect, not a neuron.")
        return self.classes[k]


def spare_rows(labels: np.ndarray, seed: int) -> np.ndarray:
    """A stratified sample of training rows to keep out of the class models.

    The rows that a model was fitted to fit it too well to show the novelty of a typical input.
    """
    share = min(MAX_SPARE_SHARE, MAX_SPARE_ROWS / len(labels))
    samples = []
    for k in np.unique(labels):
        members = np.flatnonzero(labels == k)
        samples.append(sample_rows(members, int(len(members) * share), seed))
    return np.concatenate(samples)


def typical_inputs(trace: Trace, spare: np.ndarray) -> Trace:
    """The `spare` rows of a training trace, or the whole trace if it was too small to spare two."""
    return trace[spare] if len(spare) > 1 else trace


def inverse_std(values: np.ndarray) -> float:
    """The factor that gives `values` the standard deviation 1, or 1 if they are constant."""
    deviation = values.std()
    return float(1 / deviation) if deviation > MIN_DEVIATION else 1.0

"""A suspicion score for single inputs, with calibrated p-values. docs/monitor.md gives the reasoning."""

import json
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import BATCH_VALUES, Array, batches, for_each_batch, require_finite, usable_cores
from neuroprofile.checks import output_indices, require_count
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.bins import for_kernels
from neuroprofile.detectors.calibration import Calibration
from neuroprofile.detectors.class_model import ClassModel, ClassScorer
from neuroprofile.detectors.scales import Scales
from neuroprofile.detectors.shared_bins import ACTIVE_BINS, SharedBins, bin_numbers, directions
from neuroprofile.files import PathLike, opened_archive, save_archive
from neuroprofile.seeds import sample_rows
from neuroprofile.summary import Summarised
from neuroprofile.trace import Trace

FORMAT, FORMAT_VERSION = "neuroprofile monitor", 1
# Caps on the rows used for bin edges, for a class, and for the spread of each term: they bound memory.
_EDGE_ROWS, _CLASS_ROWS, _SPARE_ROWS = 20_000, 8_000, 2_000
# Stored monitors are scored with these and with the priors of class_model: a change needs a new format version.
_POOLED_PRIOR, _SHARPNESS = 0.5, 2.0
_FEWEST_VALUES = 2**18  # worth a thread of their own


class PooledCalibrationWarning(UserWarning):
    """Some classes had too few held-out inputs for a false-alarm guarantee of their own."""


class Monitor(Summarised):
    """Scores how suspect an input is, from unchanged training data alone. No training row is kept.

    *Novelty* is the profile's cost under the histograms of the best-fitting group in its predicted class,
    relative to its cost under all classes pooled, plus the part of it that the class's main directions leave
    unexplained. *Doubt* is how narrowly the top logit won. The score is a soft maximum of the two.

    Args:
        use_logits: False scores by novelty alone.
        components: how many main directions a class has. With 0, novelty comes from the histograms alone.
    """

    calibration_: Calibration | None

    def __init__(self, *, use_logits: bool = True, components: int = 64, seed: int = 0) -> None:
        require_count("components", components, at_least=0)
        require_count("seed", seed, at_least=0)
        self.use_logits, self.components, self.seed = bool(use_logits), int(components), int(seed)

    def fit(self, trace: Trace, labels: Any) -> Self:
        """Learn from training inputs under their labels, which are output indices. Drops any calibration."""
        _require_trace(trace)
        if 0 in trace.activations.shape:
            raise ValueError(
                f"There is nothing to fit: the activations have shape {trace.activations.shape}."
            )
        n_classes = trace.logits.shape[1]
        labels = output_indices(labels, len(trace), n_classes)
        for part in batches(trace.activations.shape):
            require_finite(trace.activations[part], "Activations", part.start)
        every_row = np.arange(len(trace))
        bins = SharedBins.fit(for_kernels(trace.activations[sample_rows(every_row, _EDGE_ROWS, self.seed)]))
        models, spare = {}, []
        for k in np.unique(labels).tolist():
            members = every_row[labels == k]
            # A group's own rows fit it too well to show what ordinary scores look like.
            spare.append(
                sample_rows(members, int(len(members) * min(0.1, _SPARE_ROWS / len(trace))), self.seed)
            )
            fitted = sample_rows(np.setdiff1d(members, spare[-1]), _CLASS_ROWS, self.seed)
            models[k] = ClassModel.fit(
                for_kernels(trace.activations[fitted]), bins, self.components, self.seed
            )
        self._adopt(n_classes, bins, models, None)
        usual = trace[np.concatenate(spare) if sum(map(len, spare)) > 1 else every_row]
        self._scales = Scales.fit(*self._measure(usual)[1:], usual.logits, use_residual=self.components > 0)
        return self

    def calibrate(self, trace: Trace, *, min_class_size: int = 100) -> Self:
        """Learn ordinary scores from held-out inputs, right or wrong, by predicted class.

        A class with under `min_class_size` of them is listed in `pooled_classes_`, with a warning.
        """
        require_count("min_class_size", min_class_size)
        scores = self.score(trace)
        if len(scores) == 0:
            raise ValueError("There are no held-out inputs to calibrate on.")
        self.calibration_ = Calibration(scores, trace.predictions, self.n_classes_, min_class_size)
        if len(pooled := self.pooled_classes_):
            warnings.warn(
                f"Classes {', '.join(map(str, pooled))} have under {min_class_size} held-out inputs, so they are "
                "calibrated on all inputs pooled and have no false-alarm guarantee of their own.",
                PooledCalibrationWarning,
                stacklevel=2,
            )
        return self

    @property
    def pooled_classes_(self) -> np.ndarray:
        return self._calibrated().pooled_classes

    def score(self, trace: Trace) -> np.ndarray:
        """(inputs,); higher is more suspect. It needs no calibration."""
        novelty, doubt = self.parts(trace)
        return (
            np.logaddexp(_SHARPNESS * novelty, _SHARPNESS * doubt) / _SHARPNESS
            if self.use_logits
            else novelty
        )

    def p_value(self, trace: Trace) -> np.ndarray:
        """(inputs,). Flagging those at or under r gives a share r of false alarms, on inputs like the held-out."""
        return self._calibrated().p_value(self.score(trace), trace.predictions)

    def parts(self, trace: Trace) -> tuple[np.ndarray, np.ndarray]:
        """Novelty and doubt, each (inputs,), in standard deviations of training inputs."""
        _, ratio, residual = self._measure(trace)
        novelty = np.nan_to_num(self._scales.novelty(ratio, residual), nan=UNSEEN)
        return novelty, self._scales.doubt(trace.logits)

    def contributions(self, trace: Trace) -> np.ndarray:
        """Each neuron's share of the novelty, (inputs, neurons). Rows sum to it."""
        best, scales = self._measure(trace)[0], self._scales
        shares = np.empty(trace.activations.shape)
        neurons = np.arange(shares.shape[1])
        for row, k in enumerate(trace.predictions):
            model, (unit, numbers) = self._model_of(k), self._binned(trace.activations, row)
            pooled = self._pooled_costs[neurons, numbers]
            own = -np.log(model.group_probabilities(best[row])[neurons, numbers])
            residual = unit - model.mean - model.basis @ (model.basis.T @ (unit - model.mean))
            shares[row] = scales.ratio_weight * (own - pooled) / pooled.sum()
            shares[row] += scales.residual_weight * residual**2 / (np.linalg.norm(residual) or 1)
        return shares + (scales.ratio_weight + scales.novelty_offset) / len(neurons)

    def explain(self, trace: Trace, *, row: int = 0, top: int = 4) -> pd.DataFrame:
        """The `top` neurons behind one input's novelty, with a row for each bin of their histograms.

        Columns: neuron, contribution, the input's value (in its unit-length profile) and bin; the bin's left and
        right; its probability in the predicted class, and group_probability in the group that fits best.
        """
        require_count("top", top)
        if not -len(trace) <= row < len(trace):
            raise ValueError(f"There is no row {row} in a trace of {len(trace)} inputs.")
        one = trace[row]
        shares, model = self.contributions(one)[0], self._model_of(one.predictions[0])
        group = model.group_probabilities(self._measure(one)[0][0])
        unit, numbers = self._binned(one.activations, 0)
        tables = [
            {
                "neuron": neuron,
                "contribution": shares[neuron],
                "value": unit[neuron],
                "in_bin": np.arange(ACTIVE_BINS + 1) == numbers[neuron],
                "left": np.append(0, self._bins.edges[neuron, :-1]),
                "right": np.append(0, self._bins.edges[neuron, 1:]),
                "probability": model.probabilities[neuron],
                "group_probability": group[neuron],
            }
            for neuron in np.argsort(-shares, kind="stable")[:top]
        ]
        return pd.concat(map(pd.DataFrame, tables), ignore_index=True)

    def save(self, path: PathLike) -> None:
        self._require_fitted()
        arrays = {
            "options": json.dumps(
                {"use_logits": self.use_logits, "components": self.components, "seed": self.seed}
            ),
            "n_classes": self.n_classes_,
            "classes": list(self._models),
            "scales": self._scales,
            **self._bins._asdict(),
        }
        for k, model in self._models.items():
            arrays |= {f"counts_{k}": model.counts, f"mean_{k}": model.mean, f"basis_{k}": model.basis}
        if held := self.calibration_:
            arrays |= {
                "held_scores": held.scores,
                "held_classes": held.classes,
                "min_class_size": held.min_class_size,
            }
        save_archive(path, FORMAT, FORMAT_VERSION, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            monitor, n_classes = cls(**json.loads(str(stored["options"]))), int(stored["n_classes"])
            bins = SharedBins(stored["rest"], stored["edges"])
            models = {
                k: ClassModel(*(stored[f"{name}_{k}"] for name in ("counts", "mean", "basis")))
                for k in stored["classes"].tolist()
            }
            # The compiled loops do not check their indices.
            expected = (len(bins.rest), ACTIVE_BINS + 1)
            shapes = [(m.counts.shape[1:], (len(m.mean), ACTIVE_BINS + 1)) for m in models.values()]
            if bins.edges.shape != expected or any(pair != (expected, expected) for pair in shapes):
                raise ValueError(f"{path} is damaged: its arrays disagree on the number of neurons.")
            held = None
            if "held_scores" in stored:
                held = Calibration(
                    stored["held_scores"], stored["held_classes"], n_classes, int(stored["min_class_size"])
                )
            monitor._adopt(n_classes, bins, models, held)
            monitor._scales = Scales(*stored["scales"].tolist())
        return monitor

    def _adopt(
        self, n_classes: int, bins: SharedBins, models: dict[int, ClassModel], held: Calibration | None
    ) -> None:
        pooled = np.sum([model.counts.sum(axis=0) for model in models.values()], axis=0) + _POOLED_PRIOR
        self._pooled_costs = -np.log(pooled / pooled.sum(axis=1, keepdims=True))
        self._scorers = {k: ClassScorer(model, bins, self._pooled_costs) for k, model in models.items()}
        self.n_classes_, self._bins, self._models, self.calibration_ = n_classes, bins, models, held

    def _measure(self, trace: Trace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`ClassScorer.measure` under each input's predicted class; NaN for a class without a model."""
        self._require_fitted()
        _require_trace(trace)
        given, fitted = (
            (trace.activations.shape[1], trace.logits.shape[1]),
            (len(self._bins.rest), self.n_classes_),
        )
        if given != fitted:
            raise ValueError(
                f"This trace has {given[0]} neurons and {given[1]} classes, but the monitor was fitted on "
                f"{fitted[0]} and {fitted[1]}. Use the same model and layer."
            )
        predictions = trace.predictions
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
        share = max(_FEWEST_VALUES, -(-len(trace) // usable_cores()) * given[0])
        for_each_batch(trace.activations.shape, measure, min(share, BATCH_VALUES))
        return best, ratio, residual

    def _binned(self, activations: Array, row: int) -> tuple[np.ndarray, np.ndarray]:
        unit = directions(for_kernels(activations[row : row + 1]), self._bins.rest)
        return unit[0], bin_numbers(unit, self._bins.edges)[0]

    def _model_of(self, k: int) -> ClassModel:
        if k not in self._models:
            raise ValueError(
                f"Class {k} had no training rows. That alone makes its inputs suspect: no neuron does."
            )
        return self._models[k]

    def _calibrated(self) -> Calibration:
        self._require_fitted()
        if self.calibration_ is None:
            raise ValueError("This Monitor is not calibrated. Call calibrate(held_out_trace) first.")
        return self.calibration_

    def _require_fitted(self) -> None:
        if not hasattr(self, "_models"):
            raise ValueError("This Monitor is not fitted. Call fit(train_trace, train_labels) first.")

    def _summary(self) -> dict[str, str]:
        facts = {"uses logits": "yes" if self.use_logits else "no"}
        if not hasattr(self, "_models"):
            return facts | {"fitted": "no"}
        held = self.calibration_
        return facts | {
            "classes": f"{len(self._models):,}",
            "neurons": f"{len(self._bins.rest):,}",
            "groups": f"{sum(len(model.counts) for model in self._models.values()):,}",
            "calibration inputs": f"{len(held.scores):,}" if held else "none",
            **({"classes without their own guarantee": f"{len(held.pooled_classes):,}"} if held else {}),
        }


def _require_trace(trace: Any) -> None:
    if not isinstance(trace, Trace):
        raise ValueError(f"A Monitor takes a Trace, such as net.trace(images), not a {type(trace).__name__}.")

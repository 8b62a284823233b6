"""The monitor: an out-of-distribution detector that reads a network's activations and logits.

`novelty.py` scores each layer, `blend.py` or tuned weights combine the layers with the logits, and
`calibration.py` turns the result into a p-value. The *profile* is the activations of the penultimate layer.
"""

import copy
import json
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile.arrays import Array, Made, evenly
from neuroprofile.changes.kinds import kind_for
from neuroprofile.checks import output_indices, require_count
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.blend import Blend, faintness, has_class_model, linear
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, UNSEEN, Calibration
from neuroprofile.detectors.novelty import LayerModel, spare_rows, typical_inputs
from neuroprofile.detectors.tuning import TuningSet, fit_weights, tuning_set
from neuroprofile.display import Summarised
from neuroprofile.storage.archives import fields_from, fields_of, opened_archive, save_archive
from neuroprofile.storage.files import PathLike
from neuroprofile.storage.migrations.monitor import to_current
from neuroprofile.trace import Signature, Trace, Traceable, logit_gap, require_traceable

FORMAT = "neuroprofile monitor"
FORMAT_VERSION = 3
PROFILE = "(profile)"  # the name of the penultimate layer, if it is not among a trace's named layers

# Stored monitors are scored with the next two constants, so a change needs a new format version.
SHARPNESS = 2.0  # inverse temperature of the soft maximum of novelty and doubt; chosen by trial
MAX_FEATURES = 256  # that are read of each earlier layer; bounds time and memory

COMPARED_ROWS = 100  # a layer that equals the profile in so many rows is taken to be the profile


class PooledCalibrationWarning(UserWarning):
    """Some classes had too few held-out inputs for a false-alarm guarantee of their own."""


class Monitor(Summarised):
    """Scores how unlike the training inputs an input is, inside the network. It keeps no training input.

    The score is a soft maximum of two parts, so either is enough to raise it:

    - *Novelty* measures how badly the activations fit the predicted class. It adds their negative
      log-likelihood under per-neuron histograms of the class, relative to that under all classes pooled, to
      their distance from the class's principal components. Each of `trace.layers` adds a novelty of its own.
    - *Doubt* measures how narrowly the top logit beats the others.

    Call `fit`, optionally `tune`, and then `calibrate`, each on different inputs.

    Args:
        use_logits: False scores by novelty alone.
        components: the most principal components of a class. With 0, novelty comes from the histograms alone.
        seed: for the samples and the clustering in `fit`, and the transformations in `tune`.

    Example:
        >>> import numpy as np
        >>> from neuroprofile import Monitor, Trace
        >>> labels = np.arange(800) % 2
        >>> centres = np.repeat(np.eye(2), 4, axis=1)
        >>> activations = centres[labels] + np.random.default_rng(0).normal(0, 0.1, (800, 8))
        >>> trace = Trace(activations, activations[:, [0, 4]])
        >>> monitor = Monitor().fit(trace[:400], labels[:400]).calibrate(trace[400:])
        >>> unfamiliar = Trace([[1, -1, 1, -1, 0, 1, -1, 1]], [[1, 0]])
        >>> (monitor.p_value(unfamiliar) <= 0.05).tolist()
        [True]
    """

    calibration_: Calibration | None
    viewed_: Calibration | None  # for scores whose logits are averaged over test-time augmentations

    # A monitor with earlier layers has these too. A column is one of `_novelty_by_layer`.
    _blend: Blend
    _column_names: list[str]
    _depth_order: np.ndarray  # the columns, from the network's input to its output
    _limits: np.ndarray  # the novelty above which each column is an outlier

    def __init__(self, *, use_logits: bool = True, components: int = 64, seed: int = 0) -> None:
        require_count("components", components, at_least=0)
        require_count("seed", seed, at_least=0)
        self.use_logits = bool(use_logits)
        self.components = int(components)
        self.seed = int(seed)

    def fit(self, trace: Trace, labels: ArrayLike) -> Self:
        """Learn the activations of each class. This discards any earlier tuning and calibration.

        Args:
            trace: of training inputs.
            labels: (inputs,), the true classes, as indices of the network's outputs.

        Returns:
            This monitor.
        """
        _require_trace(trace)
        if 0 in trace.activations.shape:
            raise ValueError(
                f"There is nothing to fit: the activations have shape {trace.activations.shape}."
            )
        labels = output_indices(labels, len(trace), trace.logits.shape[1])
        spare = spare_rows(labels, self.seed)

        profile = LayerModel.fit(trace, labels, spare, self.components, self.seed)
        earlier = {}
        for name in further_layers(trace):
            earlier[name] = LayerModel.fit(at_layer(trace, name), labels, spare, self.components, self.seed)
        self._set_models(trace.signature, profile, earlier)
        if not earlier:
            return self

        typical = typical_inputs(trace, spare)
        by_layer = self._novelty_by_layer(typical)
        self._blend = Blend.fit(by_layer, typical.logits)
        self._limits = _outlier_limits(by_layer)

        by_depth = [*trace.layers, PROFILE]
        profile_name = next(name for name in by_depth if name not in earlier)
        self._column_names = [*earlier, profile_name]
        self._depth_order = np.argsort([by_depth.index(name) for name in self._column_names])
        return self

    def tune(self, net: Traceable, images: Any, labels: Any) -> Self:
        """Learn the weights of terms and layers from held-out images. Calibrate afterwards, on others."""
        require_traceable(net)
        kind = kind_for(net, images)
        net = kind.adapted(net)
        images = kind.load(images, net)
        labels = output_indices(labels, len(images), self._require_fitted().classes)
        if not len(images):
            raise ValueError("There are no held-out inputs to tune on.")
        examples = tuning_set(kind, Split(images, labels, np.arange(len(images))), self.seed)
        return self.learn(examples, net.trace(examples.images))

    def learn(self, examples: TuningSet, trace: Trace, viewed: np.ndarray | None = None) -> Self:
        """The second half of `tune`: fit the weights to `examples`, of which `trace` is the trace.

        `viewed` is as for `assess`. If no example is misclassified, the weights stay as they are.
        """
        return self._learn(examples, trace, self._terms(trace, with_prototypes=True), viewed)

    def _learn(
        self, examples: TuningSet, trace: Trace, terms: np.ndarray, viewed: np.ndarray | None = None
    ) -> Self:
        """`learn`, given the `_terms` of the trace, which take most of its time."""
        wrong = trace.predictions != examples.labels
        known = has_class_model(terms[..., 0])
        if not (known & ~wrong & (examples.kinds == "unchanged")).any():
            raise ValueError("The network gets none of these inputs right, so they show nothing usual.")
        features = self._tuning_features(terms, trace.logits if viewed is None else viewed)
        if wrong[known].any():
            self._weights = fit_weights(features[known], examples.kinds[known], wrong[known])
        self.calibration_ = None
        self.viewed_ = None
        return self

    def calibrate(self, trace: Trace, *, min_class_size: int = 100, viewed: np.ndarray | None = None) -> Self:
        """Record the scores of held-out inputs by predicted class, for the p-values.

        Args:
            trace: of inputs that were used neither to fit nor to tune, whether classified correctly or not.
            min_class_size: a class with fewer of them is ranked among all classes. It is then listed in
                `pooled_classes_`, with a warning.
            viewed: as for `assess`.

        Returns:
            This monitor.
        """
        require_count("min_class_size", min_class_size)
        terms = self._terms(trace)
        if len(terms) == 0:
            raise ValueError("There are no held-out inputs to calibrate on.")

        def calibration_for(logits: np.ndarray) -> Calibration:
            scores = self._score(terms, logits)
            return Calibration(scores, trace.predictions, self._signature.classes, min_class_size)

        self.calibration_ = calibration_for(trace.logits)
        self.viewed_ = None if viewed is None else calibration_for(viewed)
        self._limits = _outlier_limits(terms[..., 0])
        if len(self.pooled_classes_):
            classes = ", ".join(map(str, self.pooled_classes_))
            warnings.warn(
                f"Classes {classes} have under {min_class_size} held-out inputs, so they are calibrated on "
                "all inputs pooled and have no false-alarm guarantee of their own.",
                PooledCalibrationWarning,
                stacklevel=2,
            )
        return self

    @property
    def pooled_classes_(self) -> np.ndarray:
        """The classes with too few held-out inputs for a calibration of their own."""
        return self._require_calibrated().pooled_classes

    @property
    def layers_(self) -> list[str]:
        """The names of the layers that it reads, from input to output. Empty if it reads the profile alone."""
        self._require_fitted()
        if not self._earlier:
            return []
        return [self._column_names[column] for column in self._depth_order]

    def score(self, trace: Trace, viewed: np.ndarray | None = None) -> np.ndarray:
        """(inputs,), higher for more suspect inputs. It needs no calibration. `viewed` is as for `assess`."""
        return self._score(self._terms(trace), trace.logits if viewed is None else viewed)

    def p_value(self, trace: Trace) -> np.ndarray:
        """Conformal p-values, (inputs,).

        Flagging those at or under r gives a false-positive rate of at most r, on inputs like the held-out ones.
        """
        p_values, _ = self.assess(trace)
        return p_values

    def assess(self, trace: Trace, viewed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Compute the p-values and the novelty in one pass.

        Args:
            trace: of the inputs to assess.
            viewed: (inputs, classes), the logits averaged over an error model's test-time augmentations.
                They replace the trace's logits in the score, if `calibrate` was given such logits too.

        Returns:
            The p-values and the novelty, each (inputs,).
        """
        calibration = self._require_calibrated()
        terms = self._terms(trace)
        logits = trace.logits
        if self.viewed_ and viewed is not None:
            calibration = self.viewed_
            logits = viewed
        p_values = calibration.p_value(self._score(terms, logits), trace.predictions)
        return p_values, self._novelty(terms[..., 0])

    def parts(self, trace: Trace) -> tuple[np.ndarray, np.ndarray]:
        """Novelty and doubt, each (inputs,), in standard deviations of training inputs."""
        return self._novelty(self._novelty_by_layer(trace)), self._profile.scales.doubt(trace.logits)

    def layer_novelty(self, trace: Trace) -> pd.DataFrame:
        """Each layer's own novelty: a row for each input, and a column for each of `layers_`."""
        self._require_layers()
        return pd.DataFrame(self._novelty_by_layer(trace), columns=self._column_names)[self.layers_]

    def first_odd_layer(self, trace: Trace) -> np.ndarray:
        """(inputs,): the name of the earliest layer whose novelty is an outlier, or "" if none is.

        Up to 5% of typical inputs get a name.
        """
        self._require_layers()
        return self._first_outlier(self._novelty_by_layer(trace))

    def contributions(self, trace: Trace) -> np.ndarray:
        """Each neuron's share of the novelty, (inputs, neurons).

        A row sums to the input's novelty: what the earlier layers add is spread evenly over the neurons.
        """
        return self._contributions(trace, self._novelty_by_layer(trace))

    def explain(self, trace: Trace, *, row: int = 0, top: int = 4) -> pd.DataFrame:
        """Show the neurons that add most to one input's novelty.

        Args:
            trace: holds the input.
            row: which input of the trace to explain.
            top: how many neurons to show.

        Returns:
            A row for each bin of each neuron's histogram. The columns are the `neuron`, its `contribution`, its
            `value` in the input's unit-length profile, whether that lies `in_bin`, the bin's `left` and `right`
            edges, its `probability` in the predicted class, and its `group_probability` in the class's cluster
            that fits the input best. A monitor with layers adds the input's `first_odd_layer`.
        """
        require_count("top", top)
        if not -len(trace) <= row < len(trace):
            raise ValueError(f"There is no row {row} in a trace of {len(trace)} inputs.")
        one = trace[row]
        by_layer = self._novelty_by_layer(one)
        table = self._profile.histograms(one, self._contributions(one, by_layer)[0], top)
        if self._earlier:
            table["first_odd_layer"] = self._first_outlier(by_layer)[0]
        return table

    def save(self, path: PathLike) -> None:
        """Write the monitor, with its tuning and calibration, as an .npz file of plain arrays."""
        self._require_fitted()
        options = {"use_logits": self.use_logits, "components": self.components, "seed": self.seed}
        stored = {
            "options": json.dumps(options),
            "signature": json.dumps(self._signature),
            **self._profile.arrays(),
        }
        if self._earlier:
            stored["layer_names"] = json.dumps(self._column_names)
            stored["limits"] = self._limits
            stored["order"] = self._depth_order
            stored |= fields_of(self._blend, "blend")
        for column, model in enumerate(self._earlier.values()):
            stored |= model.arrays(f"layer_{column}_")
        for name, calibration in (("held", self.calibration_), ("viewed", self.viewed_)):
            if calibration:
                stored[f"{name}_scores"] = calibration.scores
                stored[f"{name}_classes"] = calibration.classes
                stored["min_class_size"] = calibration.min_class_size
        stored["weights"] = self._weights
        save_archive(path, FORMAT, FORMAT_VERSION, stored)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote, in this release or an earlier one. It runs no code from the file."""
        with opened_archive(path, FORMAT, FORMAT_VERSION) as archive:
            stored = to_current(archive)
            monitor = cls(**json.loads(str(stored["options"])))
            signature = Signature(*json.loads(str(stored["signature"])))

            column_names = json.loads(str(stored.get("layer_names", "[]")))
            earlier = {}
            for column, name in enumerate(column_names[:-1]):
                earlier[name] = LayerModel.from_arrays(stored, f"layer_{column}_")
            monitor._set_models(signature, LayerModel.from_arrays(stored), earlier)
            if earlier:
                monitor._blend = fields_from(stored, Blend, "blend")
                monitor._column_names = column_names
                monitor._depth_order = stored["order"]
                monitor._limits = stored["limits"]

            monitor._weights = stored["weights"]
            monitor.calibration_ = _stored_calibration(stored, "held", signature.classes)
            monitor.viewed_ = _stored_calibration(stored, "viewed", signature.classes)
        return monitor

    def _set_models(self, signature: Signature, profile: LayerModel, earlier: dict[str, LayerModel]) -> None:
        """Become a monitor with these layers that is neither tuned nor calibrated."""
        self._signature = signature._replace(layers={name: signature.layers[name] for name in earlier})
        self._profile = profile
        self._earlier = earlier
        self._weights = np.empty(0)  # once tuned, (2, features + 1)
        self.calibration_ = None
        self.viewed_ = None

    @property
    def _is_tuned(self) -> bool:
        return self._weights.size > 0

    def _terms(self, trace: Trace, *, with_prototypes: bool | None = None) -> np.ndarray:
        """(inputs, layers, 4): `LayerModel.terms` of each earlier layer, and last of the profile.

        Only tuned weights use the prototypes, so by default an untuned monitor does not search them.
        """
        _require_trace(trace)
        self._require_fitted().require(trace.signature, "the monitor")
        if with_prototypes is None:
            with_prototypes = self._is_tuned
        predictions = trace.predictions
        terms = []
        for name, model in self._earlier.items():
            features = _bounded_features(trace.layers[name])
            terms.append(model.terms(features, predictions, with_prototypes=with_prototypes))
        terms.append(self._profile.terms(trace.activations, predictions, with_prototypes=with_prototypes))
        return np.stack(terms, axis=1)

    def _novelty_by_layer(self, trace: Trace) -> np.ndarray:
        """(inputs, layers): the novelty of each earlier layer, and last of the profile."""
        return self._terms(trace, with_prototypes=False)[..., 0]

    def _novelty(self, by_layer: np.ndarray) -> np.ndarray:
        return self._blend.novelty(by_layer) if self._earlier else by_layer[:, -1]

    def _tuning_features(self, terms: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The inputs of the tuned weights, (inputs, 3 * layers + 3), all higher for more suspect inputs.

        They are each layer's terms but its novelty, and then doubt, faintness and the negated logit gap.
        """
        from_logits = np.array([self._profile.scales.doubt(logits), faintness(logits), -logit_gap(logits)])
        if not self.use_logits:
            from_logits[:] = 0
        from_layers = terms[..., 1:].swapaxes(0, 1)
        return np.concatenate([*from_layers, from_logits.T], axis=1)

    def _score(self, terms: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """(inputs,): the score under the tuned weights if there are any, and otherwise under the fixed ones."""
        by_layer = terms[..., 0]
        if self._is_tuned:
            features = self._tuning_features(terms, logits)
            scores = np.logaddexp(linear(features, self._weights[0]), linear(features, self._weights[1]))
            return np.where(has_class_model(by_layer), scores, UNSEEN)

        novelty = self._novelty(by_layer)
        if not self.use_logits:
            return novelty
        doubt = self._profile.scales.doubt(logits)
        if self._earlier:
            return self._blend.score(novelty, doubt, logits)
        return np.logaddexp(SHARPNESS * novelty, SHARPNESS * doubt) / SHARPNESS

    def _first_outlier(self, by_layer: np.ndarray) -> np.ndarray:
        is_outlier = (by_layer > self._limits)[:, self._depth_order]
        first_column = self._depth_order[is_outlier.argmax(axis=1)]
        # A class without training inputs is an outlier in no particular layer, so it is put down to the profile.
        first_column[~has_class_model(by_layer)] = -1
        return np.where(is_outlier.any(axis=1), np.array(self._column_names)[first_column], "")

    def _contributions(self, trace: Trace, by_layer: np.ndarray) -> np.ndarray:
        shares = self._profile.contributions(trace.activations, trace.predictions)
        if self._earlier:
            profile_weight = self._blend.novelty_weights[-2]
            shares *= profile_weight
            from_earlier_layers = self._novelty(by_layer) - shares.sum(axis=1)
            shares += from_earlier_layers[:, None] / shares.shape[1]
        return shares

    def _require_fitted(self) -> Signature:
        if not hasattr(self, "_profile"):
            raise ValueError("This Monitor is not fitted. Call fit(train_trace, train_labels) first.")
        return self._signature

    def _require_calibrated(self) -> Calibration:
        self._require_fitted()
        if self.calibration_ is None:
            raise ValueError("This Monitor is not calibrated. Call calibrate(held_out_trace) first.")
        return self.calibration_

    def _require_layers(self) -> None:
        if not self.layers_:
            raise ValueError('This needs traces with layers: fit with Classifier(model, layers="auto").')

    def _summary(self) -> dict[str, str]:
        facts = {"uses logits": "yes" if self.use_logits else "no"}
        if not hasattr(self, "_profile"):
            return facts | {"fitted": "no"}
        models = self._profile.classes.values()
        facts["classes"] = f"{len(models):,}"
        facts["neurons"] = f"{self._signature.neurons:,}"
        if self._earlier:
            facts["further layers"] = ", ".join(self._earlier)
        facts["groups"] = f"{sum(len(model.counts) for model in models):,}"
        facts["weights"] = "tuned" if self._is_tuned else "fixed"
        if self.calibration_ is None:
            return facts | {"calibration inputs": "none"}
        facts["calibration inputs"] = f"{len(self.calibration_.scores):,}"
        facts["classes without their own guarantee"] = f"{len(self.pooled_classes_):,}"
        return facts


def without_layers(monitor: Monitor) -> Monitor:
    """The monitor that a fit on the profile alone would give, before any tuning or calibration."""
    other = copy.copy(monitor)
    other._set_models(monitor._signature, monitor._profile, {})
    return other


def without_logits(monitor: Monitor) -> Monitor:
    """The monitor that `use_logits=False` would give, before any tuning or calibration."""
    other = copy.copy(monitor)
    other.use_logits = False
    other._set_models(monitor._signature, monitor._profile, monitor._earlier)
    return other


def tuned_copies(monitors: Sequence[Monitor], examples: TuningSet, trace: Trace) -> list[Monitor]:
    """A copy of each monitor after `learn`. The monitors must share one fit and read the same layers."""
    terms = monitors[0]._terms(trace, with_prototypes=True)
    return [copy.copy(monitor)._learn(examples, trace, terms) for monitor in monitors]


def shared_scores(monitors: Sequence[Monitor], trace: Trace) -> list[np.ndarray]:
    """Each monitor's `score`, in the time of one. The monitors must share one fit and read the same layers."""
    terms = monitors[0]._terms(trace, with_prototypes=True)
    return [monitor._score(terms, trace.logits) for monitor in monitors]


def further_layers(trace: Trace) -> list[str]:
    """The names of `trace.layers`, without any that merely duplicates the profile."""
    rows = np.array(evenly(range(len(trace)), COMPARED_ROWS))
    profiles = trace.activations[rows]
    return [name for name, values in trace.layers.items() if not np.array_equal(values[rows], profiles)]


def at_layer(trace: Trace, name: str) -> Trace:
    """A trace whose activations are the features that the monitor reads of the layer `name`."""
    return Trace(_bounded_features(trace.layers[name]), trace.logits)


def _bounded_features(values: Array) -> Array:
    """At most MAX_FEATURES evenly spaced columns of a layer's `values` (inputs, features)."""
    if values.shape[1] <= MAX_FEATURES:
        return values
    return _ChosenColumns(values, _spaced_columns(values.shape[1]))


@cache
def _spaced_columns(n_features: int) -> np.ndarray:
    return np.array(evenly(range(n_features), MAX_FEATURES))


class _ChosenColumns(Made):
    """`values[:, columns]`, read only when it is sliced, because the layer may lie on disk."""

    def __init__(self, values: Array, columns: np.ndarray) -> None:
        super().__init__((len(values), len(columns)), values.dtype)
        self._values = values
        self._columns = columns

    def _make(self, rows: np.ndarray) -> np.ndarray:
        return self._values[rows][:, self._columns]


def _outlier_limits(by_layer: np.ndarray) -> np.ndarray:
    """(layers,): the novelty above which a layer is an outlier.

    The layers share the false-positive rate evenly (Bonferroni's correction).
    """
    n_layers = by_layer.shape[1]
    known = by_layer[has_class_model(by_layer)]
    if not len(known):
        return np.zeros(n_layers)
    return np.quantile(known, 1 - FALSE_ALARM_RATE / n_layers, axis=0, method="higher")


def _stored_calibration(stored: dict[str, np.ndarray], name: str, n_classes: int) -> Calibration | None:
    if f"{name}_scores" not in stored:
        return None
    min_class_size = int(stored["min_class_size"])
    return Calibration(stored[f"{name}_scores"], stored[f"{name}_classes"], n_classes, min_class_size)


def _require_trace(trace: object) -> None:
    if not isinstance(trace, Trace):
        raise ValueError(f"A Monitor takes a Trace, such as net.trace(inputs), not a {type(trace).__name__}.")

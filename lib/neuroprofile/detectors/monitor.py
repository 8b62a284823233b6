"""The monitor: how unfamiliar an input is, from the novelty of each layer and the doubt in the logits."""

import copy
import json
import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Made, as_images, evenly
from neuroprofile.checks import output_indices, require_count
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, UNSEEN, Calibration
from neuroprofile.detectors.novelty import LayerModel, ordinary, per_deviation, spare_rows
from neuroprofile.detectors.tuning import TuningSet, fit_weights
from neuroprofile.display import Summarised
from neuroprofile.files import PathLike, fields_from, fields_of, opened_archive, save_archive
from neuroprofile.models.classifier import Classifier, as_inputs
from neuroprofile.trace import Signature, Trace, Traceable, require_traceable

FORMAT, FORMAT_VERSION = "neuroprofile monitor", 3
PROFILE = "(profile)"  # its name, where it is none of the trace's layers
# Stored monitors are scored with these: a change needs a new format version.
_SHARPNESS, _NOVELTY_HANDICAP, _MOST_FEATURES = 2.0, 0.5, 256


class PooledCalibrationWarning(UserWarning):
    """Some classes had too few held-out inputs for a false-alarm guarantee of their own."""


class Monitor(Summarised):
    """Scores how suspect an input is, by what training inputs did in the network. No training row is kept.

    *Novelty* is the profile's cost under the histograms of the best-fitting group in its predicted class,
    relative to its cost under all classes pooled, plus the part of it that the class's main directions leave
    unexplained. Each of `trace.layers` adds a novelty of its own. *Doubt* is how narrowly the top logit won.
    The score is a soft maximum, so either is enough to raise it. `tune` fits its weights to the network.

    Args:
        use_logits: False scores by novelty alone.
        components: how many main directions a class has. With 0, novelty comes from the histograms alone.
    """

    calibration_: Calibration | None
    viewed_: Calibration | None  # for logits that are averaged over views

    def __init__(self, *, use_logits: bool = True, components: int = 64, seed: int = 0) -> None:
        require_count("components", components, at_least=0)
        require_count("seed", seed, at_least=0)
        self.use_logits, self.components, self.seed = bool(use_logits), int(components), int(seed)

    def fit(self, trace: Trace, labels: Any) -> Self:
        """Learn from training inputs under their labels, which are output indices. Drops all that came after."""
        _require_trace(trace)
        if 0 in (shape := trace.activations.shape):
            raise ValueError(f"There is nothing to fit: the activations have shape {shape}.")
        labels = output_indices(labels, len(trace), trace.logits.shape[1])
        spare = spare_rows(labels, self.seed)

        def fitted(layer: Trace) -> LayerModel:
            return LayerModel.fit(layer, labels, spare, self.components, self.seed)

        profile = fitted(trace)
        further = {name: fitted(at_layer(trace, name)) for name in further_layers(trace)}
        self._adopt(trace.signature, profile, further)
        if further:
            usual = ordinary(trace, spare)
            by_layer = self._by_layer(usual)
            self._blend, self._limits = Blend.fit(by_layer, usual.logits), _odd_limits(by_layer)
            # The names of the columns of `_by_layer`, and their order from input to output.
            self._names = [*further, next((name for name in trace.layers if name not in further), PROFILE)]
            self._order = np.argsort([[*trace.layers, PROFILE].index(name) for name in self._names])
        return self

    def tune(self, net: Traceable, images: Any, labels: Any) -> Self:
        """Learn the weights of terms and layers from held-out images. Calibrate afterwards, on others."""
        require_traceable(net)
        images = as_images(as_inputs(net, images) if isinstance(net, Classifier) else images)
        labels = output_indices(labels, len(images), self._require_fitted().classes)
        if not len(images):
            raise ValueError("There are no held-out images to tune on.")
        examples = TuningSet.of(Split(images, labels, np.arange(len(images))), self.seed)
        return self.learn(examples, net.trace(examples.images))

    def learn(self, examples: TuningSet, trace: Trace, viewed: np.ndarray | None = None) -> Self:
        """The second half of `tune`. `viewed` is as for `assess`."""
        terms, wrong = self._terms(trace), trace.predictions != examples.labels
        known = terms[:, -1, 0] < UNSEEN
        if not (known & ~wrong & (examples.kinds == "unchanged")).any():
            raise ValueError("The network gets none of these images right, so they show nothing usual.")
        columns = self._columns(terms, trace.logits if viewed is None else viewed)
        if wrong[known].any():
            self._weights = fit_weights(columns[known], examples.kinds[known], wrong[known])
        self.calibration_ = self.viewed_ = None
        return self

    def calibrate(self, trace: Trace, *, min_class_size: int = 100, viewed: np.ndarray | None = None) -> Self:
        """Learn ordinary scores from held-out inputs, right or wrong, by predicted class.

        A class with under `min_class_size` of them is listed in `pooled_classes_`, with a warning. `viewed` is as
        for `assess`.
        """
        require_count("min_class_size", min_class_size)
        if len(terms := self._terms(trace)) == 0:
            raise ValueError("There are no held-out inputs to calibrate on.")
        by_class = trace.predictions, self._signature.classes, min_class_size
        self.calibration_ = Calibration(self._score(terms, trace.logits), *by_class)
        self.viewed_ = None if viewed is None else Calibration(self._score(terms, viewed), *by_class)
        self._limits = _odd_limits(terms[..., 0])
        if len(pooled := self.pooled_classes_):
            found = f"Classes {', '.join(map(str, pooled))} have under {min_class_size} held-out inputs"
            effect = "are calibrated on all inputs pooled and have no false-alarm guarantee of their own."
            warnings.warn(f"{found}, so they {effect}", PooledCalibrationWarning, stacklevel=2)
        return self

    @property
    def pooled_classes_(self) -> np.ndarray:
        return self._calibrated().pooled_classes

    @property
    def layers_(self) -> list[str]:
        """The names of the layers that it reads, from input to output. Empty if it reads the profile alone."""
        self._require_fitted()
        return [self._names[k] for k in self._order] if self._further else []

    def score(self, trace: Trace, viewed: np.ndarray | None = None) -> np.ndarray:
        """(inputs,); higher is more suspect. It needs no calibration. `viewed` is as for `assess`."""
        return self._score(self._terms(trace), trace.logits if viewed is None else viewed)

    def p_value(self, trace: Trace) -> np.ndarray:
        """(inputs,). Flagging those at or under r gives a share r of false alarms, on inputs like the held-out."""
        return self.assess(trace)[0]

    def assess(self, trace: Trace, viewed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The p-values and the novelty, each (inputs,), for the price of one.

        `viewed` are the logits averaged over an error model's views. They count if it was calibrated with such.
        """
        held_out, terms, logits = self._calibrated(), self._terms(trace), trace.logits
        if self.viewed_ and viewed is not None:
            held_out, logits = self.viewed_, viewed
        return held_out.p_value(self._score(terms, logits), trace.predictions), self._novelty(terms[..., 0])

    def parts(self, trace: Trace) -> tuple[np.ndarray, np.ndarray]:
        """Novelty and doubt, each (inputs,), in standard deviations of training inputs."""
        return self._novelty(self._by_layer(trace)), self._profile.scales.doubt(trace.logits)

    def layer_novelty(self, trace: Trace) -> pd.DataFrame:
        """Each layer's own novelty: a row for each input, and a column for each of `layers_`."""
        if not (names := self.layers_):
            raise ValueError('This needs traces with layers: fit with Classifier(model, layers="auto").')
        return pd.DataFrame(self._by_layer(trace), columns=self._names)[names]

    def first_odd_layer(self, trace: Trace) -> np.ndarray:
        """(inputs,): the name of the earliest layer that looks odd, or "". Up to 5% of ordinary inputs get a name."""
        return self._first_odd(self.layer_novelty(trace)[self._names].to_numpy())

    def contributions(self, trace: Trace) -> np.ndarray:
        """Each neuron's share of the novelty, (inputs, neurons). Rows sum to it: all share what other layers add."""
        return self._contributions(trace, self._by_layer(trace))

    def explain(self, trace: Trace, *, row: int = 0, top: int = 4) -> pd.DataFrame:
        """The `top` neurons behind one input's novelty, with a row for each bin of their histograms.

        Columns: neuron, contribution, the input's value (in its unit-length profile) and bin; the bin's left and
        right; its probability in the predicted class, and group_probability in the group that fits best.
        With layers, also the input's first_odd_layer.
        """
        require_count("top", top)
        if not -len(trace) <= row < len(trace):
            raise ValueError(f"There is no row {row} in a trace of {len(trace)} inputs.")
        one = trace[row]
        by_layer = self._by_layer(one)
        table = self._profile.histograms(one, self._contributions(one, by_layer)[0], top)
        return table.assign(first_odd_layer=self._first_odd(by_layer)[0]) if self._further else table

    def save(self, path: PathLike) -> None:
        self._require_fitted()
        options = {"use_logits": self.use_logits, "components": self.components, "seed": self.seed}
        arrays: dict[str, Any] = {"options": json.dumps(options), "signature": json.dumps(self._signature)}
        arrays |= self._profile.arrays()
        if self._further:
            arrays |= {"layer_names": json.dumps(self._names), "limits": self._limits, "order": self._order}
            arrays |= fields_of(self._blend, "blend")
        for k, model in enumerate(self._further.values()):
            arrays |= model.arrays(f"layer_{k}_")
        for name, held in (("held", self.calibration_), ("viewed", self.viewed_)):
            if held:
                arrays |= {f"{name}_scores": held.scores, f"{name}_classes": held.classes}
                arrays["min_class_size"] = held.min_class_size
        arrays["weights"] = self._weights
        save_archive(path, FORMAT, FORMAT_VERSION, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            monitor = cls(**json.loads(str(stored["options"])))
            if "signature" in stored:
                signature = Signature(*json.loads(str(stored["signature"])))
            else:  # early files of format 1
                signature = Signature("", len(stored["rest"]), int(stored["n_classes"]), {})
            names = json.loads(str(stored.get("layer_names", "[]")))
            models = [LayerModel.from_arrays(stored, f"layer_{k}_") for k in range(len(names) - 1)]
            further = dict(zip(names[:-1], models, strict=True))
            monitor._adopt(signature, LayerModel.from_arrays(stored), further)
            if further:
                monitor._blend, monitor._limits = fields_from(stored, Blend, "blend"), stored["limits"]
                monitor._names, monitor._order = names, stored["order"]
            # Format 2 always has layers, and its "held" arrays are of the profile alone.
            held = "layers_held" if stored["format_version"] == 2 else "held"
            sizes = signature.classes, int(stored.get("min_class_size", 0))
            monitor.calibration_, monitor.viewed_ = (
                Calibration(stored[f"{x}_scores"], stored[f"{x}_classes"], *sizes)
                if f"{x}_scores" in stored
                else None
                for x in (held, "viewed")
            )
            monitor._weights = stored.get("weights", monitor._weights)
        return monitor

    def _adopt(self, signature: Signature, profile: LayerModel, further: dict[str, LayerModel]) -> None:
        self._signature = signature._replace(layers={name: signature.layers[name] for name in further})
        self._profile, self._further, self.calibration_, self.viewed_ = profile, further, None, None
        self._weights = np.empty(0)

    def _terms(self, trace: Trace) -> np.ndarray:
        """(inputs, layers, terms): `LayerModel.terms` of each further layer, and last of the profile."""
        _require_trace(trace)
        self._require_fitted().require(trace.signature, "the monitor")
        further = [model.terms(at_layer(trace, name)) for name, model in self._further.items()]
        return np.stack([*further, self._profile.terms(trace)], axis=1)

    def _by_layer(self, trace: Trace) -> np.ndarray:
        return self._terms(trace)[..., 0]

    def _columns(self, terms: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """What tuning weighs."""
        second, first = np.partition(logits, -2, axis=1)[:, -2:].T
        from_logits = np.array([self._profile.scales.doubt(logits), _faintness(logits), second - first])
        return np.column_stack([*terms[..., 1:].swapaxes(0, 1), from_logits.T * self.use_logits])

    def _novelty(self, by_layer: np.ndarray) -> np.ndarray:
        return self._blend.novelty(by_layer) if self._further else by_layer[:, -1]

    def _score(self, terms: np.ndarray, logits: np.ndarray) -> np.ndarray:
        if self._weights.size:
            columns = self._columns(terms, logits)
            scores = np.logaddexp(*(_linear(columns, weights) for weights in self._weights))
            return np.where(terms[:, -1, 0] < UNSEEN, scores, UNSEEN)
        novelty = self._novelty(terms[..., 0])
        if not self.use_logits:
            return novelty
        doubt = self._profile.scales.doubt(logits)
        if self._further:
            return self._blend.score(novelty, doubt, logits)
        return np.logaddexp(_SHARPNESS * novelty, _SHARPNESS * doubt) / _SHARPNESS

    def _first_odd(self, by_layer: np.ndarray) -> np.ndarray:
        odd = (by_layer > self._limits)[:, self._order]
        # A class without training rows is odd in no particular layer, so it is put down to the profile.
        first = np.where(by_layer[:, -1] < UNSEEN, self._order[odd.argmax(axis=1)], -1)
        return np.where(odd.any(axis=1), np.array(self._names)[first], "")

    def _contributions(self, trace: Trace, by_layer: np.ndarray) -> np.ndarray:
        shares = self._profile.contributions(trace)
        if self._further:
            shares *= self._blend.novelty_weights[-2]
            shares += (self._novelty(by_layer) - shares.sum(axis=1))[:, None] / shares.shape[1]
        return shares

    def _calibrated(self) -> Calibration:
        self._require_fitted()
        if self.calibration_ is None:
            raise ValueError("This Monitor is not calibrated. Call calibrate(held_out_trace) first.")
        return self.calibration_

    def _require_fitted(self) -> Signature:
        if not hasattr(self, "_profile"):
            raise ValueError("This Monitor is not fitted. Call fit(train_trace, train_labels) first.")
        return self._signature

    def _summary(self) -> dict[str, str]:
        facts = {"uses logits": "yes" if self.use_logits else "no"}
        if not hasattr(self, "_profile"):
            return facts | {"fitted": "no"}
        held, models = self.calibration_, self._profile.classes
        return facts | {
            "classes": f"{len(models):,}",
            "neurons": f"{self._signature.neurons:,}",
            **({"further layers": ", ".join(self._signature.layers)} if self._further else {}),
            "groups": f"{sum(len(model.counts) for model in models.values()):,}",
            "weights": "tuned" if self._weights.size else "fixed",
            "calibration inputs": f"{len(held.scores):,}" if held else "none",
            **({"classes without their own guarantee": f"{len(held.pooled_classes):,}"} if held else {}),
        }


class Blend(NamedTuple):
    """Joins the layers: novelty is linear in each layer's own, and strangeness in novelty and faintness.

    Both have mean 0 and deviation 1 on ordinary inputs. The last of each array of weights is a constant.
    """

    novelty_weights: np.ndarray
    strangeness_weights: np.ndarray

    @classmethod
    def fit(cls, by_layer: np.ndarray, logits: np.ndarray) -> "Blend":
        """The profile, which is the last column, weighs as much as all other layers together."""
        known = by_layer[:, -1] < UNSEEN
        by_layer, logits = (by_layer[known], logits[known]) if known.any() else (0 * by_layer, logits)
        others = by_layer[:, :-1]
        weight = per_deviation(others.mean(axis=1)) / others.shape[1]
        novelty = _standardising(by_layer, np.append(np.full(others.shape[1], weight), 1))
        terms = np.column_stack([_linear(by_layer, novelty), _faintness(logits)])
        return cls(novelty, _standardising(terms, np.array([1, per_deviation(terms[:, 1])])))

    def novelty(self, by_layer: np.ndarray) -> np.ndarray:
        return np.where(by_layer[:, -1] < UNSEEN, _linear(by_layer, self.novelty_weights), UNSEEN)

    def score(self, novelty: np.ndarray, doubt: np.ndarray, logits: np.ndarray) -> np.ndarray:
        strangeness = _linear(np.column_stack([novelty, _faintness(logits)]), self.strangeness_weights)
        return np.logaddexp.reduce([novelty - _NOVELTY_HANDICAP, doubt, strangeness]).clip(max=UNSEEN)


def without_layers(monitor: Monitor) -> Monitor:
    """What a fit on the profile alone would give, before any tuning or calibration."""
    other = copy.copy(monitor)
    other._adopt(monitor._signature, monitor._profile, {})
    return other


def further_layers(trace: Trace) -> list[str]:
    """The names of the layers that are not the profile over again."""
    rows = np.array(evenly(range(len(trace)), 100))
    return [name for name, x in trace.layers.items() if not np.array_equal(x[rows], trace.activations[rows])]


def at_layer(trace: Trace, name: str) -> Trace:
    """The trace with that layer as its profile. Of a wide one, evenly chosen features bound time and memory."""
    values = trace.layers[name]
    if values.shape[1] > _MOST_FEATURES:
        values = _SomeFeatures(values, evenly(range(values.shape[1]), _MOST_FEATURES))
    return Trace(values, trace.logits)


class _SomeFeatures(Made):
    def __init__(self, values: Any, features: list[int]) -> None:
        super().__init__((len(values), len(features)), values.dtype)
        self._values, self._features = values, features

    def _make(self, rows: np.ndarray) -> np.ndarray:
        return self._values[rows][:, self._features]


def _odd_limits(by_layer: np.ndarray) -> np.ndarray:
    """The novelty above which each layer looks odd. The layers share the false-alarm rate evenly."""
    known = by_layer[by_layer[:, -1] < UNSEEN]
    share = 1 - FALSE_ALARM_RATE / by_layer.shape[1]
    return np.quantile(known if len(known) else 0 * by_layer, share, axis=0, method="higher")


def _faintness(logits: np.ndarray) -> np.ndarray:
    """How little the top logit stands out from their mean, on a log scale."""
    return -np.log1p(logits.max(axis=1) - logits.mean(axis=1, dtype=np.float64))


def _linear(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return columns @ weights[:-1] + weights[-1]


def _standardising(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    total = columns @ weights
    return np.append(weights, -total.mean()) * per_deviation(total)


def _require_trace(trace: Any) -> None:
    if not isinstance(trace, Trace):
        raise ValueError(f"A Monitor takes a Trace, such as net.trace(images), not a {type(trace).__name__}.")

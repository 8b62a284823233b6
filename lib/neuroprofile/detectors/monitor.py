"""The monitor's further layers, and how their novelties join that of the profile."""

import copy
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Made, evenly
from neuroprofile.checks import output_indices, require_count
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, UNSEEN, Calibration
from neuroprofile.detectors.novelty import LayerModel, ordinary, per_deviation, spare_rows
from neuroprofile.display import Summarised
from neuroprofile.files import PathLike, fields_from, fields_of, opened_archive, save_archive
from neuroprofile.trace import Signature, Trace

PROFILE = "(profile)"
# Stored monitors are scored with these: a change needs a new format version.
_MOST_FEATURES, _NOVELTY_HANDICAP = 256, 0.5


class Blend(NamedTuple):
    """Novelty is linear in each layer's own, and strangeness in novelty and faintness. Constants come last.

    Both have mean 0 and deviation 1 on ordinary inputs.
    """

    novelty_weights: np.ndarray
    strangeness_weights: np.ndarray

    @classmethod
    def fit(cls, by_layer: np.ndarray, logits: np.ndarray) -> "Blend":
        """The profile, which is the last column, weighs as much as all other layers together."""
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


@dataclass(frozen=True)
class LayerStack:
    """`names` are those of `models`, and then the profile's. `order` sorts them from input to output.

    A layer looks odd where its novelty passes its limit.
    """

    names: list[str]
    models: list[LayerModel]
    blend: Blend
    limits: np.ndarray
    order: np.ndarray

    @classmethod
    def fit(
        cls,
        trace: Trace,
        labels: np.ndarray,
        spare: np.ndarray,
        profile: LayerModel,
        components: int,
        seed: int,
    ) -> Self | None:
        """None if the trace has no layer but its profile."""
        if not (names := further_layers(trace)):
            return None
        models = [LayerModel.fit(at_layer(trace, name), labels, spare, components, seed) for name in names]
        usual = ordinary(trace, spare)
        by_layer = _novelties(usual, names, models, profile)
        known = by_layer[:, -1] < UNSEEN
        by_layer, logits = (
            (by_layer[known], usual.logits[known]) if known.any() else (0 * by_layer, usual.logits)
        )
        names.append(next((name for name in trace.layers if name not in names), PROFILE))
        order = np.argsort([[*trace.layers, PROFILE].index(name) for name in names])
        return cls(names, models, Blend.fit(by_layer, logits), limits_for(by_layer), order)

    def first_odd(self, by_layer: np.ndarray) -> np.ndarray:
        """A class without training rows is odd in no particular layer, so it is put down to the profile."""
        odd = (by_layer > self.limits)[:, self.order]
        first = np.where(by_layer[:, -1] < UNSEEN, self.order[odd.argmax(axis=1)], -1)
        return np.where(odd.any(axis=1), np.array(self.names)[first], "")

    def novelties(self, trace: Trace, profile: LayerModel) -> np.ndarray:
        """(inputs, names)."""
        return _novelties(trace, self.names[:-1], self.models, profile)

    def arrays(self) -> dict[str, Any]:
        arrays = {
            "layer_names": json.dumps(self.names),
            "limits": self.limits,
            "order": self.order,
        } | fields_of(self.blend, "blend")
        for k, model in enumerate(self.models):
            arrays |= model.arrays(f"layer_{k}_")
        return arrays

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray]) -> Self:
        names = json.loads(str(stored["layer_names"]))
        models = [LayerModel.from_arrays(stored, f"layer_{k}_") for k in range(len(names) - 1)]
        return cls(names, models, fields_from(stored, Blend, "blend"), stored["limits"], stored["order"])


def further_layers(trace: Trace) -> list[str]:
    """The names of the layers that are not the profile over again."""
    rows = np.array(evenly(range(len(trace)), 100))
    return [
        name for name in trace.layers if not np.array_equal(trace.layers[name][rows], trace.activations[rows])
    ]


def limits_for(by_layer: np.ndarray) -> np.ndarray:
    """The layers share the false-alarm rate evenly."""
    known = by_layer[by_layer[:, -1] < UNSEEN]
    share = 1 - FALSE_ALARM_RATE / by_layer.shape[1]
    return np.quantile(known if len(known) else 0 * by_layer, share, axis=0, method="higher")


class _SomeFeatures(Made):
    def __init__(self, values: Any, features: list[int]) -> None:
        super().__init__((len(values), len(features)), values.dtype)
        self._values, self._features = values, features

    def _make(self, rows: np.ndarray) -> np.ndarray:
        return self._values[rows][:, self._features]


def at_layer(trace: Trace, name: str) -> Trace:
    """With that layer as its profile. Of a wide one, an even selection of features bounds time and memory."""
    values = trace.layers[name]
    if values.shape[1] > _MOST_FEATURES:
        values = _SomeFeatures(values, evenly(range(values.shape[1]), _MOST_FEATURES))
    return Trace(values, trace.logits)


def _novelties(trace: Trace, names: list[str], models: list[LayerModel], profile: LayerModel) -> np.ndarray:
    others = [model.novelty(at_layer(trace, name)) for name, model in zip(names, models, strict=True)]
    return np.column_stack([*others, profile.novelty(trace)])


def _faintness(logits: np.ndarray) -> np.ndarray:
    """How little the top logit stands out from their mean, on a log scale."""
    return -np.log1p(logits.max(axis=1) - logits.mean(axis=1, dtype=np.float64))


def _linear(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return columns @ weights[:-1] + weights[-1]


def _standardising(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    total = columns @ weights
    return np.append(weights, -total.mean()) * per_deviation(total)


# Version 2 adds the layers. A monitor without them is still written as version 1.
FORMAT, FORMAT_VERSION = "neuroprofile monitor", 2
_SHARPNESS = 2.0  # stored monitors are scored with it: a change needs a new format version


class PooledCalibrationWarning(UserWarning):
    """Some classes had too few held-out inputs for a false-alarm guarantee of their own."""


class MissingLayersWarning(UserWarning):
    """A monitor that knows more layers was given the profile alone, and answers from that."""


class Monitor(Summarised):
    """Scores how suspect an input is, from unchanged training data alone. No training row is kept.

    *Novelty* is the profile's cost under the histograms of the best-fitting group in its predicted class,
    relative to its cost under all classes pooled, plus the part of it that the class's main directions leave
    unexplained. Each of `trace.layers` adds a novelty of its own. *Doubt* is how narrowly the top logit won.
    The score is a soft maximum, so either is enough to raise it.

    Args:
        use_logits: False scores by novelty alone.
        components: how many main directions a class has. With 0, novelty comes from the histograms alone.
    """

    calibration_: Calibration | None  # of the score from the profile alone
    _layer_calibration: Calibration | None
    _stack: LayerStack | None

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
        labels = output_indices(labels, len(trace), trace.logits.shape[1])
        spare = spare_rows(labels, self.seed)
        profile = LayerModel.fit(trace, labels, spare, self.components, self.seed)
        stack = LayerStack.fit(trace, labels, spare, profile, self.components, self.seed)
        self._adopt(profile, stack, trace.signature)
        return self

    def calibrate(self, trace: Trace, *, min_class_size: int = 100) -> Self:
        """Learn ordinary scores from held-out inputs, right or wrong, by predicted class.

        A class with under `min_class_size` of them is listed in `pooled_classes_`, with a warning.
        """
        require_count("min_class_size", min_class_size)
        stack = self._stack_for(trace)
        if len(trace) == 0:
            raise ValueError("There are no held-out inputs to calibrate on.")

        def calibration(stack: LayerStack | None) -> Calibration:
            return Calibration(self._score(trace, stack), trace.predictions, self.n_classes_, min_class_size)

        self.calibration_, self._layer_calibration = calibration(None), calibration(stack) if stack else None
        if stack:
            self._stack = replace(stack, limits=limits_for(stack.novelties(trace, self._profile)))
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

    @property
    def layers_(self) -> list[str]:
        """The names of the layers that it reads, from input to output. Empty if it reads the profile alone."""
        self._require_fitted()
        return [self._stack.names[k] for k in self._stack.order] if self._stack else []

    def score(self, trace: Trace) -> np.ndarray:
        """(inputs,); higher is more suspect. It needs no calibration."""
        return self._score(trace, self._stack_for(trace))

    def p_value(self, trace: Trace) -> np.ndarray:
        """(inputs,). Flagging those at or under r gives a share r of false alarms, on inputs like the held-out."""
        plain, stack = self._calibrated(), self._stack_for(trace)
        if (held := self._layer_calibration if stack else plain) is None:
            raise ValueError(
                "This Monitor was calibrated on a trace without layers. Calibrate it on one with them."
            )
        return held.p_value(self._score(trace, stack), trace.predictions)

    def parts(self, trace: Trace) -> tuple[np.ndarray, np.ndarray]:
        """Novelty and doubt, each (inputs,), in standard deviations of training inputs."""
        return self._novelty(trace, self._stack_for(trace)), self._profile.scales.doubt(trace.logits)

    def layer_novelty(self, trace: Trace) -> pd.DataFrame:
        """Each layer's own novelty: a row for each input, and a column for each of `layers_`."""
        stack = _required(self._stack_for(trace))
        return pd.DataFrame(stack.novelties(trace, self._profile), columns=stack.names)[self.layers_]

    def first_odd_layer(self, trace: Trace) -> np.ndarray:
        """(inputs,): the name of the earliest layer that looks odd, or "". Up to 5% of ordinary inputs get a name."""
        stack = _required(self._stack_for(trace))
        return stack.first_odd(stack.novelties(trace, self._profile))

    def contributions(self, trace: Trace) -> np.ndarray:
        """Each neuron's share of the novelty, (inputs, neurons). Rows sum to it: all share what other layers add."""
        stack = self._stack_for(trace)
        shares = self._profile.contributions(trace)
        if stack:
            shares *= stack.blend.novelty_weights[-2]
            shares += (self._novelty(trace, stack) - shares.sum(axis=1))[:, None] / shares.shape[1]
        return shares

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
        shares = self.contributions(one)[0]
        table = self._profile.histograms(one, shares, top)
        return (
            table.assign(first_odd_layer=self.first_odd_layer(one)[0])
            if self._stack and one.layers
            else table
        )

    def save(self, path: PathLike) -> None:
        self._require_fitted()
        options = {"use_logits": self.use_logits, "components": self.components, "seed": self.seed}
        arrays = {"options": json.dumps(options), "n_classes": self.n_classes_, **self._profile.arrays()}
        arrays["signature"] = json.dumps(self._signature)
        if self._stack:
            arrays |= self._stack.arrays()
        for name, held in (("held", self.calibration_), ("layers_held", self._layer_calibration)):
            if held:
                arrays |= {f"{name}_scores": held.scores, f"{name}_classes": held.classes}
                arrays["min_class_size"] = held.min_class_size
        save_archive(path, FORMAT, FORMAT_VERSION if self._stack else 1, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with opened_archive(path, FORMAT, FORMAT_VERSION) as stored:
            monitor, n_classes = cls(**json.loads(str(stored["options"]))), int(stored["n_classes"])
            signature = Signature("", len(stored["rest"]), n_classes, {})
            if "signature" in stored:
                signature = Signature(*json.loads(str(stored["signature"])))
            stack = LayerStack.from_arrays(stored) if stored["format_version"] > 1 else None
            monitor._adopt(LayerModel.from_arrays(stored), stack, signature)

            def calibration(name: str) -> Calibration | None:
                if f"{name}_scores" not in stored:
                    return None
                scores, classes = stored[f"{name}_scores"], stored[f"{name}_classes"]
                return Calibration(scores, classes, n_classes, int(stored["min_class_size"]))

            monitor.calibration_, monitor._layer_calibration = calibration("held"), calibration("layers_held")
        return monitor

    def _adopt(self, profile: LayerModel, stack: LayerStack | None, signature: Signature) -> None:
        names = stack.names[:-1] if stack else []
        self._signature = signature._replace(layers={name: signature.layers[name] for name in names})
        self.n_classes_, self._profile, self._stack = signature.classes, profile, stack
        self.calibration_ = self._layer_calibration = None

    def _stack_for(self, trace: Trace) -> LayerStack | None:
        """The layers to score this trace with, once it is known to be of the right model."""
        self._require_fitted()
        _require_trace(trace)
        expected = self._signature if trace.layers else self._signature._replace(layers={})
        expected.require(trace.signature, "the monitor")
        if self._stack and not trace.layers:
            warnings.warn(
                "This trace has no layers, so the monitor reads the profile alone. For its full score, trace with "
                f"layers={list(self._signature.layers)}.",
                MissingLayersWarning,
                stacklevel=3,
            )
        return self._stack if trace.layers else None

    def _novelty(self, trace: Trace, stack: LayerStack | None) -> np.ndarray:
        return (
            stack.blend.novelty(stack.novelties(trace, self._profile))
            if stack
            else self._profile.novelty(trace)
        )

    def _score(self, trace: Trace, stack: LayerStack | None) -> np.ndarray:
        novelty = self._novelty(trace, stack)
        if not self.use_logits:
            return novelty
        doubt = self._profile.scales.doubt(trace.logits)
        if stack:
            return stack.blend.score(novelty, doubt, trace.logits)
        return np.logaddexp(_SHARPNESS * novelty, _SHARPNESS * doubt) / _SHARPNESS

    def _calibrated(self) -> Calibration:
        self._require_fitted()
        if self.calibration_ is None:
            raise ValueError("This Monitor is not calibrated. Call calibrate(held_out_trace) first.")
        return self.calibration_

    def _require_fitted(self) -> None:
        if not hasattr(self, "_profile"):
            raise ValueError("This Monitor is not fitted. Call fit(train_trace, train_labels) first.")

    def _summary(self) -> dict[str, str]:
        facts = {"uses logits": "yes" if self.use_logits else "no"}
        if not hasattr(self, "_profile"):
            return facts | {"fitted": "no"}
        held, models = self.calibration_, self._profile.classes
        return facts | {
            "classes": f"{len(models):,}",
            "neurons": f"{self._signature.neurons:,}",
            **({"further layers": ", ".join(self._signature.layers)} if self._stack else {}),
            "groups": f"{sum(len(model.counts) for model in models.values()):,}",
            "calibration inputs": f"{len(held.scores):,}" if held else "none",
            **({"classes without their own guarantee": f"{len(held.pooled_classes):,}"} if held else {}),
        }


def without_layers(monitor: Monitor) -> Monitor:
    """What a fit on the profile alone would give, uncalibrated."""
    other = copy.copy(monitor)
    other._adopt(monitor._profile, None, monitor._signature)
    return other


def _required(stack: LayerStack | None) -> LayerStack:
    if stack is None:
        raise ValueError(
            'This needs traces with layers, to fit and to score: Classifier(model, layers="auto").'
        )
    return stack


def _require_trace(trace: Any) -> None:
    if not isinstance(trace, Trace):
        raise ValueError(f"A Monitor takes a Trace, such as net.trace(images), not a {type(trace).__name__}.")

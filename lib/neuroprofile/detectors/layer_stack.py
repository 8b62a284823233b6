"""The monitor's further layers, and how their novelties join that of the profile."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from neuroprofile.arrays import Made, evenly
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.detectors.layer_model import LayerModel, ordinary
from neuroprofile.detectors.scales import per_deviation
from neuroprofile.files import fields_from, fields_of
from neuroprofile.trace import Trace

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

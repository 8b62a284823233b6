"""What the error model keeps of a trace: the logits, and a summary of bounded width for each layer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from neuroprofile.arrays import require_finite
from neuroprofile.detectors.layer_gaussians import narrowed, narrowing, rooted
from neuroprofile.trace import Trace

_MOST_FEATURES = 128


class Reading(NamedTuple):
    """`logits` (inputs, classes) have a mean of 0 in each row. `summaries` has the layers side by side."""

    logits: np.ndarray
    summaries: np.ndarray

    def some(self, rows: np.ndarray | slice) -> "Reading":
        return Reading(self.logits[rows], self.summaries[rows])

    @classmethod
    def end_to_end(cls, readings: Sequence["Reading"]) -> "Reading":
        return cls(*map(np.concatenate, zip(*readings, strict=True)))

    @classmethod
    def mean(cls, readings: Sequence["Reading"]) -> "Reading":
        return cls(*(sum(parts) / len(parts) for parts in zip(*readings, strict=True)))  # type: ignore[arg-type]


class Sketch(NamedTuple):
    """How one layer is summarised: its root, narrowed, less `centre` and over `spread`."""

    projection: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, seed: int) -> "Sketch":
        projection = narrowing(values.shape[1], _MOST_FEATURES, seed)
        features = narrowed(rooted(values), projection)
        return cls(
            projection, features.mean(axis=0), np.array(np.sqrt(features.var(axis=0).mean()) or 1, np.float32)
        )

    def of(self, values: np.ndarray) -> np.ndarray:
        return (narrowed(rooted(values), self.projection) - self.centre) / self.spread


def layers_in(trace: Trace, names: Iterable[str], first_row: int = 0) -> list[np.ndarray]:
    """The layers of these names, and then the profile."""
    layers = [np.asarray(values) for values in (*(trace.layers[name] for name in names), trace.activations)]
    for values in layers:
        require_finite(values, "Activations", first_row)
    return layers


def read(trace: Trace, layers: Sequence[np.ndarray], sketches: Sequence[Sketch]) -> Reading:
    summaries = [sketch.of(values) for sketch, values in zip(sketches, layers, strict=True)]
    logits = trace.logits - trace.logits.mean(axis=1, keepdims=True)
    return Reading(logits.astype(np.float32), np.hstack(summaries))

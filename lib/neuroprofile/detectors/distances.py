"""The paper's distance on traces: as a detector, and as the rows of distances.csv."""

from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Rows
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.histograms import ProfileModel
from neuroprofile.stats.passing import threshold
from neuroprofile.trace import Trace


class Density(Protocol):
    classes_: np.ndarray

    def fit(self, activations: Any, labels: Any) -> Self: ...

    def distance(self, activations: Any, classes: Any) -> np.ndarray: ...


class Distance:
    """A density, which may be fitted already, as a `Detector`."""

    def __init__(self, density: Density) -> None:
        self.density = density

    def fit(self, trace: Trace, labels: Any) -> Self:
        self.density.fit(trace.activations, labels)
        return self

    def score(self, trace: Trace) -> np.ndarray:
        return np.nan_to_num(distance_of(self.density, trace), nan=UNSEEN)


def distance_of(density: Density, trace: Trace) -> np.ndarray:
    """Each input's distance under its predicted class, or NaN if that class has no profile."""
    distances = np.full(len(trace), np.nan)
    rows, *scored = _scorable(density, trace)
    distances[rows] = density.distance(*scored)
    return distances


def distance_table(
    profiles: ProfileModel,
    trace: Trace,
    name: str,
    origin: Split | None = None,
    *,
    leave_one_out: bool = False,
) -> pd.DataFrame:
    """A row for each input of the set `name`. `origin` has the images that the inputs are, or were made from."""
    table = pd.DataFrame(
        {
            "set": name,
            "source": np.arange(len(trace)) if origin is None else np.asarray(origin.rows),
            "label": pd.array([None] * len(trace) if origin is None else np.asarray(origin.labels), "Int64"),
            "prediction": trace.predictions,
        }
    )
    rows, *scored = _scorable(profiles, trace)
    table["distance"] = pd.Series(profiles.distance(*scored, leave_one_out=leave_one_out), rows)
    table["empty_bins"] = pd.Series(profiles.empty_bins(*scored, leave_one_out=leave_one_out), rows, "Int64")
    return table


def worked_examples(profiles: ProfileModel, trace: Trace, test: pd.DataFrame) -> pd.DataFrame:
    """A row for each of an input's three most active neurons. `test` has the distances of test images."""
    rows = []
    for image in _scorable(profiles, trace)[0]:
        k, activations = trace.predictions[image], trace.activations[image]
        costs, usual = profiles.contributions([activations], [k])[0], test.distance[test.prediction == k]
        totals = costs.sum(), threshold(usual) if len(usual) else np.nan
        busiest = np.argsort(-activations, kind="stable")[:3]
        rows += [(image, k, neuron, activations[neuron], costs[neuron], *totals) for neuron in busiest]
    columns = ["image", "prediction", "neuron", "activation", "cost", "distance", "threshold"]
    return pd.DataFrame(rows, columns=columns)


def _scorable(density: Density, trace: Trace) -> tuple[np.ndarray, Rows, np.ndarray]:
    """The rows whose predicted class has a profile, their activations and those classes."""
    predictions = trace.predictions
    rows = np.flatnonzero(np.isin(predictions, density.classes_))
    return rows, Rows(trace.activations, rows), predictions[rows]

"""Rows of distances.csv from a trace."""

from typing import Any, Protocol

import numpy as np
import pandas as pd

from neuroprofile.arrays import Rows
from neuroprofile.profiles.histograms import ProfileModel
from neuroprofile.trace import Trace


class Density(Protocol):
    classes_: np.ndarray

    def distance(self, activations: Any, classes: Any) -> np.ndarray: ...


def distance_of(density: Density, trace: Trace) -> np.ndarray:
    """Each input's distance under its predicted class, or NaN if that class has no profile."""
    distances, predictions = np.full(len(trace), np.nan), trace.predictions
    scored = np.flatnonzero(np.isin(predictions, density.classes_))
    distances[scored] = density.distance(Rows(trace.activations, scored), predictions[scored])
    return distances


def counted_rows(trace: Trace, labels: np.ndarray, correct_only: bool) -> np.ndarray:
    """The rows of a split that take part in the paper's sets."""
    return np.flatnonzero((trace.predictions == labels) | (not correct_only))


def distance_table(
    profiles: ProfileModel,
    trace: Trace,
    name: str,
    *,
    source: np.ndarray | None = None,
    label: np.ndarray | None = None,
    leave_one_out: bool = False,
) -> pd.DataFrame:
    """Each input's distance under its predicted class. One whose class has no profile stays unscored."""
    predictions = trace.predictions
    table = pd.DataFrame(
        {
            "set": name,
            "source": np.arange(len(trace)) if source is None else np.asarray(source),
            "label": pd.array([None] * len(trace) if label is None else np.asarray(label), dtype="Int64"),
            "prediction": predictions,
        }
    )
    scored = np.flatnonzero(np.isin(predictions, profiles.classes_))
    arguments = (Rows(trace.activations, scored), predictions[scored])
    table["distance"] = pd.Series(profiles.distance(*arguments, leave_one_out=leave_one_out), scored)
    empty_bins = profiles.empty_bins(*arguments, leave_one_out=leave_one_out)
    table["empty_bins"] = pd.Series(empty_bins, scored, dtype="Int64")
    return table


def percentile_among(held_out: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
    """For each row of `table`, the percentage of its predicted class's held-out distances at or under its own."""
    result = np.full(len(table), np.nan)
    for k, group in held_out.dropna(subset="distance").groupby("prediction"):
        rows = ((table.prediction == k) & table.distance.notna()).to_numpy()
        ranks = np.searchsorted(np.sort(group.distance), table.distance[rows], side="right")
        result[rows] = 100 * ranks / len(group)
    return result

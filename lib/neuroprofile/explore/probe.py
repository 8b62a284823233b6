"""What a network and its detectors make of one changed test image."""

import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.changes.families import Change, Fill
from neuroprofile.changes.suite import CASE_COLUMNS, Suite
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.detectors.histograms import ProfileModel, distance_of, options_of
from neuroprofile.detectors.monitor import Monitor
from neuroprofile.images.resampling import apply_change
from neuroprofile.models.classifier import Classifier
from neuroprofile.trace import Trace

_ROTATION_STEPS = (3, 5, 10, 15, 30)


@dataclass(frozen=True, eq=False)
class Reading:
    """One changed image. `activations`, `costs` and `novelty_shares` have a value for each neuron.

    What a missing detector, or one that never saw the predicted class, would give is NaN or None.
    """

    image: np.ndarray
    label: int
    prediction: int
    confidence: float
    activations: np.ndarray
    distance: float
    costs: np.ndarray | None
    p_value: float
    novelty_shares: np.ndarray | None
    risk: float


@dataclass(frozen=True, eq=False)
class Probe:
    """A network, its test images and its detectors. A `row` is a place in `testing`."""

    dataset: Dataset
    testing: Split
    net: Classifier
    fill: Fill
    sets: Sequence[str]
    distances: pd.DataFrame  # "set", "prediction" and "distance", for the images of those sets
    profiles: ProfileModel | None
    monitor: Monitor | None
    errors: ErrorModel | None
    no_monitor: str  # what to say if there is none
    fitted_on: Callable[[int, int], np.ndarray] | None  # a class's training activations of one neuron

    def distances_of(self, k: int) -> dict[str, np.ndarray]:
        """For each set, the distances of its images that were predicted as class `k`."""
        own = self.distances[self.distances.prediction == k]
        return {name: own.distance[own["set"] == name].to_numpy() for name in self.sets}

    def read(self, row: int, change: Change) -> Reading:
        image = self._changed(row, change)
        trace = self.net.trace(image)
        k = int(trace.predictions[0])
        profiles = self.profiles if self.profiles and k in self.profiles.classes_ else None
        monitor = self.monitor if self.monitor and self.monitor.parts(trace)[0][0] != UNSEEN else None
        return Reading(
            image=image[0],
            label=int(self.testing.labels[row]),
            prediction=k,
            confidence=float(trace.probabilities.max()),
            activations=trace.activations[0],
            distance=float(self._distances(trace)[0]),
            costs=profiles.contributions(trace.activations, [k])[0] if profiles else None,
            p_value=float(self._p_values(image)[0]),
            novelty_shares=monitor.contributions(trace)[0] if monitor else None,
            risk=float(self.errors.risk(image)[0]) if self.errors else np.nan,
        )

    def whole_rotation(self, row: int, change: Change, step: int) -> pd.DataFrame:
        """Angle, distance, confidence and "fails" from -180° to 180°, at the shift and scale of `change`."""
        angles = np.arange(-180, 181, step)
        turned = [self._changed(row, change._replace(rotate=float(angle))) for angle in angles]
        trace = self.net.trace(np.concatenate(turned))
        curve = pd.DataFrame({"angle": angles, "distance": self._distances(trace)})
        fails = trace.predictions != self.testing.labels[row]
        return curve.assign(confidence=trace.probabilities.max(axis=1), fails=fails)

    def rotation_step_within(self, seconds: float) -> int:
        """The finest step at which a whole rotation takes about that long here, or else the coarsest."""
        coarsest = _ROTATION_STEPS[-1]
        # The least of three, since the first call also compiles.
        taken = min(timeit.repeat(lambda: self.whole_rotation(0, Change(), coarsest), repeat=3, number=1))
        return next((step for step in _ROTATION_STEPS if taken * coarsest / step <= seconds), coarsest)

    def refitted(self, k: int, neuron: int, c: float) -> ProfileModel:
        """A model of one neuron in class `k`, fitted as `profiles` was but for the bin width `c`."""
        assert self.fitted_on
        values = self.fitted_on(k, neuron)
        # Counts stay shares of the class: the printed normalization needs every other class too.
        options: dict[str, Any] = options_of(self.profiles) | {"c": c, "normalization": "class"}
        return ProfileModel(**options).fit(values[:, None], np.full(len(values), k))

    def failures(self, suites: Mapping[str, Suite]) -> pd.DataFrame:
        """The suites' cases, each with its "image" and "p_value". Those of "evasion_suite" are family "evasion"."""
        tables = []
        for name, suite in suites.items():
            images = suite.images[:]
            p_values = [p for part in batches(images.shape) for p in self._p_values(images[part])]
            table = suite.cases.assign(image=list(images), p_value=np.array(p_values))
            tables.append(table.assign(family="evasion") if name == "evasion_suite" else table)
        return pd.concat(tables or [pd.DataFrame(columns=[*CASE_COLUMNS, "p_value"])], ignore_index=True)

    def _p_values(self, images: np.ndarray) -> np.ndarray:
        if not self.monitor:
            return np.full(len(images), np.nan)
        if self.errors and self.monitor.viewed_:
            _, viewed, trace = self.errors.score_batch(images)
            return self.monitor.assess(trace, viewed)[0]
        return self.monitor.p_value(self.net.trace(images))

    def _distances(self, trace: Trace) -> np.ndarray:
        return distance_of(self.profiles, trace) if self.profiles else np.full(len(trace), np.nan)

    def _changed(self, row: int, change: Change) -> np.ndarray:
        return apply_change(self.testing.images[row : row + 1], change, self.fill)

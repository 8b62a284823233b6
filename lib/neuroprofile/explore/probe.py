"""What a run's network, profiles and monitor make of one changed test image."""

import timeit
from dataclasses import dataclass

import numpy as np
import pandas as pd

from neuroprofile.changes.geometric import Change, apply_change
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.distances import distance_of
from neuroprofile.detectors.histograms import ProfileModel, options_of
from neuroprofile.run.folder import Run
from neuroprofile.trace import Trace

SETS = ("train", "test", "noise", "rotation")
_ROTATION_STEPS = (3, 5, 10, 15, 30)


@dataclass(frozen=True, eq=False)
class Reading:
    """One changed image. `activations`, `costs` and `novelty_shares` have a value for each neuron.

    Where the predicted class has no profile, `distance` is NaN and `costs` None. Without a monitor, `p_value`
    is NaN. `novelty_shares` is None then too, and also for a class that the monitor never saw.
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


class Probe:
    """Everything of a run that the explorer needs, read once. A `row` is a place in `testing`."""

    def __init__(self, run: Run) -> None:
        self.dataset, self.testing = run.dataset, run.split("test")
        self.net, self.profiles = run.classifier(layers=True), run.profiles()
        self._fill = run.fill(run.settings_of("04_derive_data").border)
        self.monitor = run.monitor() if run.manifest.stands("08_monitor") else None
        table = run.table("distances").dropna(subset="distance")
        self.distances = table[table["set"].isin(SETS)]
        self._sorted = {
            key: np.sort(group.distance) for key, group in self.distances.groupby(["prediction", "set"])
        }
        self._fitted = run.counted("train", run.settings_of("03_density").correct_only)[0]
        self._fitted_places = np.searchsorted(run.split("train").rows, self._fitted.rows)
        self._activations = run.trace("train").activations

    def rows_of(self, label: int) -> np.ndarray:
        return np.flatnonzero(self.testing.labels == label)

    def distances_of(self, k: int) -> dict[str, np.ndarray]:
        """For each set, the sorted distances of its images that were predicted as class `k`."""
        return {name: self._sorted.get((k, name), np.empty(0)) for name in SETS}

    def read(self, row: int, change: Change) -> Reading:
        image = self._changed(row, change)
        trace = self.net.trace(image)
        k = int(trace.predictions[0])
        has_profile = k in self.profiles.classes_
        return Reading(
            image=image[0],
            label=int(self.testing.labels[row]),
            prediction=k,
            confidence=float(trace.probabilities.max()),
            activations=trace.activations[0],
            distance=float(distance_of(self.profiles, trace)[0]),
            costs=self.profiles.contributions(trace.activations, [k])[0] if has_profile else None,
            p_value=float(self.monitor.p_value(trace)[0]) if self.monitor else np.nan,
            novelty_shares=self._novelty_shares(trace),
        )

    def whole_rotation(self, row: int, change: Change, step: int) -> pd.DataFrame:
        """Angle, distance, confidence and "fails" from -180° to 180°, at the shift and scale of `change`."""
        angles = np.arange(-180, 181, step)
        turned = [self._changed(row, change._replace(rotate=float(angle))) for angle in angles]
        trace = self.net.trace(np.concatenate(turned))
        return pd.DataFrame(
            {
                "angle": angles,
                "distance": distance_of(self.profiles, trace),
                "confidence": trace.probabilities.max(axis=1),
                "fails": trace.predictions != self.testing.labels[row],
            }
        )

    def rotation_step_within(self, seconds: float) -> int:
        """The finest step at which a whole rotation takes about that long here, or else the coarsest."""
        coarsest = _ROTATION_STEPS[-1]
        # The least of three, since the first call also compiles.
        taken = min(timeit.repeat(lambda: self.whole_rotation(0, Change(), coarsest), repeat=3, number=1))
        return next((step for step in _ROTATION_STEPS if taken * coarsest / step <= seconds), coarsest)

    def refitted(self, k: int, neuron: int, c: float) -> ProfileModel:
        """A model of one neuron in class `k`, fitted as the run's was but for the bin width `c`."""
        # Counts stay shares of the class: the printed normalization needs every other class too.
        options = options_of(self.profiles)
        options.update(c=c, normalization="class")
        model = ProfileModel(**options)
        rows = self._fitted_places[self._fitted.labels == k]
        return model.fit(self._activations[rows, neuron][:, None], np.full(len(rows), k))

    def _changed(self, row: int, change: Change) -> np.ndarray:
        return apply_change(self.testing.images[row : row + 1], change, self._fill)

    def _novelty_shares(self, trace: Trace) -> np.ndarray | None:
        if self.monitor is None or self.monitor.parts(trace)[0][0] == UNSEEN:
            return None
        return self.monitor.contributions(trace)[0]

"""The explorer's computations: what a network and its detectors make of one transformed test image.

Nothing here draws. An image's *distance* is the paper's score: the negative log-likelihood, in nats, of its
activations under the histograms of its predicted class.
"""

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

_ROTATION_STEPS = (3, 5, 10, 15, 30)  # degrees, from fine to coarse; each divides 180, so a curve includes 0


@dataclass(frozen=True, eq=False)
class Reading:
    """The results for one transformed image.

    A detector's results are NaN or None if the detector is missing, or was never fitted on the predicted class.
    """

    image: np.ndarray  # (height, width, channels), after the transformation
    label: int
    prediction: int
    confidence: float  # the probability of the predicted class
    activations: np.ndarray  # (neurons,)
    distance: float
    distance_shares: np.ndarray | None  # (neurons,), which sum to the distance
    p_value: float  # from the monitor
    novelty_shares: np.ndarray | None  # (neurons,), which sum to the monitor's novelty
    risk: float  # the error model's probability that the prediction is wrong


@dataclass(frozen=True, eq=False)
class Probe:
    """A network, its test images and its detectors. The methods name an image by its `row` in `testing`.

    Attributes:
        dataset: The class names, the image shape and the range of the pixels.
        testing: The test images and their labels.
        net: The network.
        fill: The value of the pixels that a transformation brings in from outside the image.
        sets: The names of the sets of images, such as "test", with which an image's distance is compared.
        distances: A row for each image of those sets, with its "set", "prediction" and "distance".
        profiles: The paper's histograms, if the folder has them.
        monitor: The out-of-distribution detector, if the folder has one.
        errors: The error model, if the folder has one.
        no_monitor: The text to show if there is no monitor.
        fitted_on: Takes a class and a neuron, and gives the activations that their histogram was fitted on. It is
            None for an audit, which does not keep them.
    """

    dataset: Dataset
    testing: Split
    net: Classifier
    fill: Fill
    sets: Sequence[str]
    distances: pd.DataFrame
    profiles: ProfileModel | None
    monitor: Monitor | None
    errors: ErrorModel | None
    no_monitor: str
    fitted_on: Callable[[int, int], np.ndarray] | None

    def distances_of(self, class_index: int) -> dict[str, np.ndarray]:
        """For each set, the distances of its images that were predicted as this class."""
        rows = self.distances[self.distances.prediction == class_index]
        return {name: rows.distance[rows["set"] == name].to_numpy() for name in self.sets}

    def read(self, row: int, change: Change) -> Reading:
        """Transform one test image, and run the network and every detector on it."""
        batch = self._transformed(row, change)
        trace = self.net.trace(batch)
        prediction = int(trace.predictions[0])

        distance_shares = None
        if self.profiles and prediction in self.profiles.classes_:
            distance_shares = self.profiles.contributions(trace.activations, [prediction])[0]
        novelty_shares = None
        if self.monitor:
            novelty, _ = self.monitor.parts(trace)
            if novelty[0] != UNSEEN:
                novelty_shares = self.monitor.contributions(trace)[0]
        return Reading(
            image=batch[0],
            label=int(self.testing.labels[row]),
            prediction=prediction,
            confidence=float(trace.probabilities.max()),
            activations=trace.activations[0],
            distance=float(self._distances(trace)[0]),
            distance_shares=distance_shares,
            p_value=float(self._p_values(batch)[0]),
            novelty_shares=novelty_shares,
            risk=float(self.errors.risk(batch)[0]) if self.errors else np.nan,
        )

    def whole_rotation(self, row: int, change: Change, step: int) -> pd.DataFrame:
        """Rotate one test image from -180° to 180° in steps of `step` degrees, at the shift and scale of `change`.

        Returns:
            A row for each "angle", with the "distance", the "confidence", and whether the prediction "fails".
        """
        angles = np.arange(-180, 181, step)
        rotated = [self._transformed(row, change._replace(rotate=float(angle))) for angle in angles]
        trace = self.net.trace(np.concatenate(rotated))
        return pd.DataFrame(
            {
                "angle": angles,
                "distance": self._distances(trace),
                "confidence": trace.probabilities.max(axis=1),
                "fails": trace.predictions != self.testing.labels[row],
            }
        )

    def rotation_step_within(self, seconds: float) -> int:
        """The finest step at which `whole_rotation` should take at most that long here, or else the coarsest step."""
        coarsest = _ROTATION_STEPS[-1]
        # The fastest of three calls counts, since the first also compiles.
        timings = timeit.repeat(lambda: self.whole_rotation(0, Change(), coarsest), repeat=3, number=1)
        for step in _ROTATION_STEPS:
            if min(timings) * coarsest / step <= seconds:
                return step
        return coarsest

    def refitted(self, class_index: int, neuron: int, c: float) -> ProfileModel:
        """A model of one neuron in one class, fitted with the options of `profiles` but with the bin width `c`."""
        assert self.fitted_on
        activations = self.fitted_on(class_index, neuron)
        # Counts are divided by the size of this class, since the other normalization needs every class.
        options: dict[str, Any] = options_of(self.profiles) | {"c": c, "normalization": "class"}
        labels = np.full(len(activations), class_index)
        return ProfileModel(**options).fit(activations[:, None], labels)

    def failures(self, suites: Mapping[str, Suite]) -> pd.DataFrame:
        """The cases of all the suites in one table, each with its "image" and the monitor's "p_value".

        The cases of the suite "evasion_suite", which were searched for to evade the monitor, get the family "evasion".
        """
        if not suites:
            return pd.DataFrame(columns=[*CASE_COLUMNS, "p_value"])
        tables = []
        for name, suite in suites.items():
            images = suite.images[:]
            p_values = np.empty(len(images))
            for part in batches(images.shape):
                p_values[part] = self._p_values(images[part])
            table = suite.cases.assign(image=list(images), p_value=p_values)
            if name == "evasion_suite":
                table["family"] = "evasion"
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def _p_values(self, images: np.ndarray) -> np.ndarray:
        """The monitor's p-value for each image, with test-time augmentation if it was calibrated with that."""
        if not self.monitor:
            return np.full(len(images), np.nan)
        if self.errors and self.monitor.viewed_:
            _, averaged_logits, trace = self.errors.score_batch(images)
            p_values, _ = self.monitor.assess(trace, averaged_logits)
            return p_values
        return self.monitor.p_value(self.net.trace(images))

    def _distances(self, trace: Trace) -> np.ndarray:
        if not self.profiles:
            return np.full(len(trace), np.nan)
        return distance_of(self.profiles, trace)

    def _transformed(self, row: int, change: Change) -> np.ndarray:
        """One transformed test image, as a batch of the shape (1, height, width, channels)."""
        return apply_change(self.testing.images[row : row + 1], change, self.fill)

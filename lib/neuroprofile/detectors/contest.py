"""Detectors side by side, each calibrated in the same way."""

import timeit
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from neuroprofile.detectors.base import Detector
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, Calibration
from neuroprofile.trace import Trace


class Contestants:
    def __init__(self, detectors: Mapping[str, Detector], held_out: Trace, min_class_size: int) -> None:
        self.detectors, self.names = detectors, list(detectors)
        classes, n_classes = held_out.predictions, held_out.logits.shape[1]
        self._calibrations = {
            name: Calibration(detector.score(held_out), classes, n_classes, min_class_size)
            for name, detector in detectors.items()
        }

    def score(self, trace: Trace) -> pd.DataFrame:
        """A column for each detector."""
        return pd.DataFrame({name: detector.score(trace) for name, detector in self.detectors.items()})

    def flags(self, scores: pd.DataFrame, predictions: np.ndarray) -> pd.DataFrame:
        """Which of those scores are flagged at 5% false alarms."""
        return pd.DataFrame(
            {name: self._flags(name, scores[name].to_numpy(), predictions) for name in scores}
        )

    def flagger(self, name: str) -> Callable[[Trace], np.ndarray]:
        return lambda trace: self._flags(name, self.detectors[name].score(trace), trace.predictions)

    def seconds_per_input(self, trace: Trace) -> pd.Series:
        def timed(detector: Detector) -> float:
            # A new trace for each try, since a baseline remembers its work on the last.
            return seconds_for(lambda: detector.score(trace[:])) / len(trace)

        return pd.Series({name: timed(detector) for name, detector in self.detectors.items()})

    def _flags(self, name: str, scores: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return self._calibrations[name].p_value(scores, predictions) <= FALSE_ALARM_RATE


def seconds_for(work: Callable[[], object]) -> float:
    """The faster of two tries."""
    return min(timeit.repeat(work, repeat=2, number=1))

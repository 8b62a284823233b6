"""All the detectors of a run behind one interface, each calibrated in the same way."""

import time
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from neuroprofile.metamorphic.challenges import FIVE_SETS, ORDINARY
from neuroprofile.profiles.baselines import Baselines
from neuroprofile.profiles.conformal import UNSEEN, Calibration
from neuroprofile.profiles.histograms import ProfileModel
from neuroprofile.profiles.monitor import Monitor
from neuroprofile.stats.detection import auroc
from neuroprofile.study.distances import distance_of
from neuroprofile.trace import Trace

FALSE_ALARM_RATE = 0.05


def mean_auroc(sets: pd.Series) -> Callable[[np.ndarray], float]:
    """The contest's own measure, as a function of the scores of rows that belong to `sets`."""
    ordinary = (sets == ORDINARY).to_numpy()
    masks = [mask for name in FIVE_SETS if (mask := (sets == name).to_numpy()).any()]
    return lambda scores: float(
        np.mean([auroc(scores[ordinary], scores[mask]) for mask in masks] or [np.nan])
    )


class Detectors:
    def __init__(
        self,
        monitors: Mapping[str, Monitor],
        profiles: ProfileModel,
        baselines: Baselines,
        held_out: Trace,
        min_class_size: int,
    ) -> None:
        self._baselines = baselines
        self._own: dict[str, Callable[[Trace], np.ndarray]] = {
            name: each.score for name, each in monitors.items()
        }
        self._own["distance"] = lambda trace: np.nan_to_num(distance_of(profiles, trace), nan=UNSEEN)
        self.names = [*self._own, *baselines.names]
        self._calibrations = {
            name: Calibration(
                scores.to_numpy(), held_out.predictions, held_out.logits.shape[1], min_class_size
            )
            for name, scores in self.score(held_out).items()
        }

    def score(self, trace: Trace) -> pd.DataFrame:
        """A column for each detector."""
        return pd.DataFrame(
            {name: score(trace) for name, score in self._own.items()} | self._baselines.score(trace)
        )

    def score_one(self, name: str, trace: Trace) -> np.ndarray:
        return self._own[name](trace) if name in self._own else self._baselines.score_one(name, trace)

    def flags(self, name: str, scores: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return self._calibrations[name].p_value(scores, predictions) <= FALSE_ALARM_RATE

    def flagger(self, name: str) -> Callable[[Trace], np.ndarray]:
        return lambda trace: self.flags(name, self.score_one(name, trace), trace.predictions)


def seconds_for(work: Callable[..., object], *arguments: object) -> float:
    """The faster of two tries."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)

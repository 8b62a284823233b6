"""Fitting every baseline, and giving each its best options on the design inputs."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from neuroprofile.profiles.baselines.common import Detector
from neuroprofile.profiles.baselines.confidence import confidence_candidates
from neuroprofile.profiles.baselines.distance_surprise import DistanceSurprise
from neuroprofile.profiles.baselines.index import NeighbourIndex
from neuroprofile.profiles.baselines.likelihood_surprise import likelihood_candidates
from neuroprofile.profiles.baselines.mahalanobis import mahalanobis_candidates
from neuroprofile.profiles.baselines.neighbours import Neighbours, neighbour_candidates
from neuroprofile.summary import Summarised
from neuroprofile.trace import Trace

# Past this, a covariance for each class takes gigabytes and hours, and the baselines that need one are left out.
MOST_NEURONS_FOR_COVARIANCE = 4096


class Baselines(Summarised):
    """Tuned detectors. `chosen`, `fit_seconds` and `stored_bytes` are keyed by `names`.

    The costs are those of each detector on its own with its chosen options, without the tuning. Every
    detector that reads activations gives its highest score to a class that had no training rows.
    """

    def __init__(self, detectors: Iterable[Detector]) -> None:
        self._detectors = {detector.name: detector for detector in detectors}
        self.names = list(self._detectors)
        self.chosen = {name: detector.options for name, detector in self._detectors.items()}
        self.fit_seconds = {name: detector.fit_seconds for name, detector in self._detectors.items()}
        self.stored_bytes = {name: detector.stored_bytes for name, detector in self._detectors.items()}

    def score(self, trace: Trace) -> dict[str, np.ndarray]:
        """(inputs,) scores from every detector. One search serves both that look for neighbours."""
        searchers = [detector for detector in self._detectors.values() if isinstance(detector, Neighbours)]
        depth, scopes = max(each.k for each in searchers), {each.scope for each in searchers}
        found = searchers[0].index.cosine_distances(trace, depth, scopes)
        shared = {each.name: each.score_from(found, trace) for each in searchers}
        return {name: shared[name] if name in shared else self.score_one(name, trace) for name in self.names}

    def score_one(self, name: str, trace: Trace) -> np.ndarray:
        """(inputs,) scores from one detector, doing only the work that it needs."""
        if name not in self._detectors:
            raise ValueError(f"There is no baseline {name!r}. Choose from {', '.join(self.names)}.")
        return self._detectors[name].score(trace)

    def _summary(self) -> dict[str, str]:
        return self.chosen


def tune_baselines(
    train: Trace, labels: Any, design: Trace, objective: Callable[[np.ndarray], float], *, fast: bool = False
) -> Baselines:
    """Fit on every row of `train` under its label, and keep the options that maximise `objective`.

    `objective` takes (inputs,) scores for the rows of `design`. Each grid starts with its customary
    options, which win a tie and stand if the objective is NaN. `fast` leaves out the two surprise scores.
    """
    detectors = _best(confidence_candidates(design), objective)
    narrow = train.activations.shape[1] <= MOST_NEURONS_FOR_COVARIANCE
    if narrow:
        detectors += _best(mahalanobis_candidates(train, labels, design), objective)
    if narrow and not fast:
        detectors += _best(likelihood_candidates(train, labels, design), objective)
    index = NeighbourIndex(train, labels)
    if not fast:
        detectors.append(DistanceSurprise(index))
    return Baselines(detectors + _best(neighbour_candidates(index, train, design), objective))


def _best(
    candidates: Iterable[tuple[Detector, np.ndarray]], objective: Callable[[np.ndarray], float]
) -> list[Detector]:
    """The best candidate of each name. The others are dropped as they come, and their memory with them."""
    best: dict[str, tuple[float, Detector]] = {}
    for detector, scores in candidates:
        merit = float(np.nan_to_num(objective(scores), nan=-np.inf))
        if detector.name not in best or merit > best[detector.name][0]:
            best[detector.name] = merit, detector
    return [detector for _, detector in best.values()]

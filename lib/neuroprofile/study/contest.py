"""Detectors side by side, each calibrated in the same way."""

import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from neuroprofile.arrays import Array, batches
from neuroprofile.changes.geometric import Fill
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, Calibration, Detector
from neuroprofile.detectors.features import viewed
from neuroprofile.study.baselines import (
    FEATURE_COUNTS,
    FORMULAS,
    Baseline,
    Confidence,
    DistanceSurprise,
    Energy,
    LikelihoodSurprise,
    Mahalanobis,
    Neighbours,
)
from neuroprofile.trace import Trace, Traceable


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


# Past this, a covariance for each class takes gigabytes and hours, and the baselines that need one are left out.
MOST_NEURONS_FOR_COVARIANCE = 4096


def rivals(n_neurons: int, *, fast: bool = False) -> Iterator[Baseline]:
    """Each baseline, unfitted, once for each option that needs a fit. `fast` leaves out the surprise scores."""
    narrow = n_neurons <= MOST_NEURONS_FOR_COVARIANCE
    yield from map(Confidence, FORMULAS)
    yield Energy()
    if narrow:
        yield from (Mahalanobis(unit_length) for unit_length in (False, True))
    if narrow and not fast:
        # A limit that the layer never reaches would repeat the work done for no limit.
        yield from (LikelihoodSurprise(count) for count in FEATURE_COUNTS if (count or 0) < n_neurons)
    if not fast:
        yield DistanceSurprise()
    yield Neighbours()


def tune(
    baselines: Iterable[Baseline],
    train: Trace,
    labels: Any,
    design: Trace,
    objective: Callable[[np.ndarray], float],
) -> dict[str, Baseline]:
    """Fit on every row of `train`, and keep for each name the variant whose scores maximise `objective`.

    The customary options come first: they win a tie, and stand if the objective is NaN.
    """
    best: dict[str, tuple[float, Baseline]] = {}
    for baseline in baselines:
        start = perf_counter()
        baseline.fit(train, labels)
        baseline.fit_seconds = perf_counter() - start
        for variant in baseline.variants():
            scores = variant.score(design) if variant.options != "none" else None
            merit = -np.inf if scores is None else float(np.nan_to_num(objective(scores), nan=-np.inf))
            if variant.name not in best or merit > best[variant.name][0]:
                best[variant.name] = merit, variant
    return {name: variant for name, (_, variant) in best.items()}


def describe(tuned: Mapping[str, Baseline]) -> pd.DataFrame:
    return pd.DataFrame({"baseline": list(tuned), "options": [each.options for each in tuned.values()]})


def costs(tuned: Mapping[str, Baseline]) -> pd.DataFrame:
    """Of each on its own, with its chosen options and without the tuning."""
    rows = [(each.fit_seconds, each.stored_bytes / 1e6) for each in tuned.values()]
    return pd.DataFrame(rows, list(tuned), ["fit_seconds", "stored_mb"])


def logits_of_views(net: Traceable, images: Array, views: Sequence[str], fill: Fill) -> list[np.ndarray]:
    parts = list(batches(images.shape))
    return [
        np.vstack([net.trace(viewed(images[part], view, fill)).logits for part in parts]) for view in views
    ]


def confidence(logits: np.ndarray) -> np.ndarray:
    return softmax(logits.astype(float), axis=1).max(axis=1)


def thresholded_accuracy(sureness: np.ndarray, held_out: np.ndarray, held_out_accuracy: float) -> float:
    """ATC (Garg et al., 2022): the share above the threshold at which that share is right for held-out inputs."""
    return float((sureness >= np.quantile(held_out, 1 - held_out_accuracy)).mean())

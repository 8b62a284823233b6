"""Tuning the baselines, and setting detectors and estimates of accuracy against each other."""

import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from neuroprofile.arrays import Array, batches
from neuroprofile.changes.families import Fill
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, Calibration, Detector
from neuroprofile.images.augmentation import augmented
from neuroprofile.study import baselines
from neuroprofile.study.baselines import Baseline
from neuroprofile.trace import Trace, Traceable

Tuned = dict[str, Baseline]
Rival = Callable[[Trace, np.ndarray], Iterator[Baseline]]
MOST_NEURONS_FOR_COVARIANCE = 4096  # past this, a covariance for each class takes gigabytes and hours


def rivals(n_neurons: int, *, fast: bool = False) -> Iterator[Rival]:
    """Each rival, once for each option that needs a new fit. `fast` leaves out the surprise scores."""
    yield baselines.from_logits
    if n_neurons <= MOST_NEURONS_FOR_COVARIANCE:
        yield from (partial(baselines.mahalanobis, unit_length=unit) for unit in (False, True))
        counts = [] if fast else [count for count in (300, 10, 50, None) if (count or 0) < n_neurons]
        yield from (partial(baselines.likelihood_surprise, features=count) for count in counts)
    if not fast:
        yield baselines.distance_surprise
    yield baselines.neighbours


def tune(entrants: Iterable[Rival], train: Trace, labels: Any, design: Trace, objective: Callable) -> Tuned:
    """Fit on `train`, sorted by class, and keep each name's variant whose `design` scores maximise `objective`.

    The customary options win a tie, and stand if the objective is NaN.
    """
    best: dict[str, tuple[float, Baseline]] = {}
    for rival in entrants:
        fitting, start = 0.0, timeit.default_timer()
        for variant in rival(train, labels):
            variant.fit_seconds = fitting = fitting + timeit.default_timer() - start
            merit = np.nan if variant.options == "none" else objective(variant.score(design))
            if variant.name not in best or merit > best[variant.name][0]:
                best[variant.name] = np.nan_to_num(merit, nan=-np.inf), variant
            start = timeit.default_timer()
    return {name: variant for name, (_, variant) in best.items()}


def describe(tuned: Tuned) -> pd.DataFrame:
    """Each baseline's chosen options, and with those its size and its time to fit, without the tuning."""
    rows = [(name, each.options, each.fit_seconds, each.stored_bytes / 1e6) for name, each in tuned.items()]
    return pd.DataFrame(rows, columns=["baseline", "options", "fit_seconds", "stored_mb"])


class Contestants:
    """Detectors side by side, each calibrated on the `held_out` inputs as the monitor is."""

    def __init__(self, detectors: Mapping[str, Detector], held_out: Trace, min_class_size: int) -> None:
        self.detectors = detectors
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
        p_values = {n: self._calibrations[n].p_value(scores[n].to_numpy(), predictions) for n in scores}
        return pd.DataFrame(p_values) <= FALSE_ALARM_RATE

    def flagger(self, name: str) -> Callable[[Trace], np.ndarray]:
        """It keeps none of the other detectors in memory."""
        score, held_out = self.detectors[name].score, self._calibrations[name]
        return lambda trace: held_out.p_value(score(trace), trace.predictions) <= FALSE_ALARM_RATE

    def seconds_per_input(self, trace: Trace) -> pd.Series:
        def timed(detector: Detector) -> float:
            # A new trace for each try, since a baseline remembers its work on the last.
            return seconds_for(lambda: detector.score(trace[:])) / len(trace)

        return pd.Series({name: timed(detector) for name, detector in self.detectors.items()})


def seconds_for(work: Callable[[], object]) -> float:
    """The faster of two tries."""
    return min(timeit.repeat(work, repeat=2, number=1))


def logits_of_views(net: Traceable, images: Array, views: Sequence[str], fill: Fill) -> list[np.ndarray]:
    parts = list(batches(images.shape))
    return [np.vstack([net.trace(augmented(images[p], view, fill)).logits for p in parts]) for view in views]


def confidence(logits: np.ndarray) -> np.ndarray:
    return softmax(logits.astype(float), axis=1).max(axis=1)


def thresholded_accuracy(sureness: np.ndarray, held_out: np.ndarray, held_out_accuracy: float) -> float:
    """ATC (Garg et al., 2022): the share above the threshold at which that share is right for held-out inputs."""
    return float((sureness >= np.quantile(held_out, 1 - held_out_accuracy)).mean())

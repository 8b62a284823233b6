"""The monitor of an audit and the paper's profiles, which both learn what is usual for each class."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.audit.inputs import from_each_class
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.detectors.features import doubt
from neuroprofile.detectors.histograms import ProfileModel
from neuroprofile.detectors.monitor import Monitor
from neuroprofile.stats.acceptance import FEWEST_OF_A_KIND
from neuroprofile.stats.detection import contest
from neuroprofile.stats.estimates import Estimate, share
from neuroprofile.trace import Trace

FEWEST_PER_CLASS = 4
TOO_FEW = f"The monitor needs {FEWEST_PER_CLASS} images of a class to learn from, on average. Give more with --train."
CANNOT_FLAG = "There are too few held-out images for the monitor to flag anything at 5% false alarms."
_TO_LEARN_FROM = 0.7  # of the held-out images, where there are no training images


class Known(NamedTuple):
    """Labelled inputs to learn from, and others to calibrate on."""

    trace: Trace
    labels: np.ndarray
    calibration: Trace

    @classmethod
    def among(cls, held_out: Trace, labels: np.ndarray, seed: int) -> "Known":
        learning = from_each_class(labels, _TO_LEARN_FROM, seed)
        return cls(held_out[learning], labels[learning], held_out[~learning])

    def monitor(self, n_classes: int, seed: int) -> Monitor | None:
        """None if there are too few inputs for this many classes."""
        if not are_enough(self.labels, n_classes):
            return None
        return Monitor(seed=seed).fit(self.trace, self.labels).calibrate(self.calibration)

    def profiles(self) -> ProfileModel | None:
        right = self.trace.predictions == self.labels
        return ProfileModel().fit(self.trace[right].activations, self.labels[right]) if right.any() else None


def are_enough(labels: np.ndarray, n_classes: int) -> bool:
    return len(labels) >= FEWEST_PER_CLASS * n_classes


def why_no_flags(monitor: Monitor | None) -> str | None:
    if monitor is None or monitor.calibration_ is None:
        return TOO_FEW
    return CANNOT_FLAG if 1 / (1 + len(monitor.calibration_.scores)) > FALSE_ALARM_RATE else None


def why_no_contest(monitor: Monitor | None, n_unfamiliar: int) -> str | None:
    if n_unfamiliar < FEWEST_OF_A_KIND:
        return f"It takes {FEWEST_OF_A_KIND} unfamiliar images."
    return None if monitor else TOO_FEW


def strangeness(monitor: Monitor, name: str, trace: Trace, sources: pd.DataFrame) -> pd.DataFrame:
    """`sources`, which has a row for each input of the set `name`, with its scores."""
    novelty, p_values = monitor.parts(trace)[0], monitor.p_value(trace)
    return sources.assign(set=name, novelty=novelty, doubt=doubt(trace.logits), p_value=p_values)


def strangers(scores: pd.DataFrame, *, seed: int) -> pd.DataFrame:
    """How well novelty, and low confidence, tell the two sets apart, with novelty's lead."""
    scores = scores.assign(source=np.arange(len(scores)), confidence=scores.doubt)
    entrants, against = ["novelty", "confidence"], {"unfamiliar": "test"}
    table = contest(scores, detectors=entrants, negatives=against, mean_of=[], reference="novelty", seed=seed)
    return table.assign(key=["novelty.auroc", "novelty.confidence_auroc"])


def flagged(scores: pd.DataFrame, monitor: Monitor) -> Estimate:
    if reason := why_no_flags(monitor):
        return Estimate(left_out=reason)
    return share(scores.p_value[scores["set"] == "unfamiliar"] <= FALSE_ALARM_RATE)

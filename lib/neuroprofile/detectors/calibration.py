"""From raw scores to ranks and p-values that hold on held-out inputs."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from neuroprofile.trace import Trace

# The score of an input predicted as a class that training never showed: finite, and above any other.
UNSEEN = float(np.finfo(np.float32).max)
# The rate at which the study flags, wherever it needs one.
FALSE_ALARM_RATE = 0.05


class Detector(Protocol):
    """The monitor, the paper's distance or a baseline. Scores are finite, and higher for the more suspect."""

    @property
    def score(self) -> Callable[[Trace], np.ndarray]: ...


class Calibration:
    """A score's rank among those of held-out inputs with the same predicted class.

    A class with under `min_class_size` held-out inputs is ranked among all of them instead.
    """

    def __init__(self, scores: np.ndarray, classes: np.ndarray, n_classes: int, min_class_size: int) -> None:
        order = np.argsort(scores, kind="stable")
        self.scores, self.classes, self.min_class_size = scores[order], classes[order], min_class_size
        self.counts = np.bincount(classes, minlength=n_classes)
        self.pooled_classes = np.flatnonzero(self.counts < min_class_size)

    def ranks(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """(3, inputs): how many held-out scores lie under each score, at or under it, and there are in all."""
        ranks = np.empty((3, len(scores)))
        for k in np.unique(classes):
            rows = classes == k
            known = self.scores if self.counts[k] < self.min_class_size else self.scores[self.classes == k]
            ranks[:2, rows] = [known.searchsorted(scores[rows], side) for side in ("left", "right")]
            ranks[2, rows] = len(known)
        return ranks

    def p_value(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        under, _, n = self.ranks(scores, classes)
        # Ties count against flagging, and the input counts itself: both keep the rate a bound.
        return (1 + n - under) / (1 + n)

    def percentile(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """The percentage of held-out scores at or under each; NaN without a score, or any to rank it among."""
        _, at_or_under, n = self.ranks(scores, classes)
        return 100 * at_or_under / np.where((n > 0) & ~np.isnan(scores), n, np.nan)

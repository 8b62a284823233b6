"""Turns a detector's raw scores into p-values and percentiles, by ranking them among held-out scores."""

from collections.abc import Callable
from typing import Literal, Protocol

import numpy as np

from neuroprofile.trace import Trace

# The score of an input that is predicted as a class without training inputs: finite, and above any other score.
UNSEEN = float(np.finfo(np.float32).max)
# The conventional significance level. It is the false-positive rate wherever the user gives none.
FALSE_ALARM_RATE = 0.05


class Detector(Protocol):
    """Anything that gives each input of a trace a finite score, which is higher for more suspect inputs."""

    @property
    def score(self) -> Callable[[Trace], np.ndarray]: ...


class Calibration:
    """Ranks new scores among the scores of held-out inputs with the same predicted class.

    Args:
        scores: (held-out inputs,), higher for more suspect inputs.
        classes: (held-out inputs,), the predicted class of each.
        n_classes: how many classes the network has.
        min_class_size: a class with fewer held-out inputs is ranked among those of all classes instead.

    Attributes:
        counts: (classes,), the number of held-out inputs of each class.
        pooled_classes: the classes that have fewer than `min_class_size`.
    """

    def __init__(self, scores: np.ndarray, classes: np.ndarray, n_classes: int, min_class_size: int) -> None:
        order = np.argsort(scores, kind="stable")
        self.scores = scores[order]
        self.classes = classes[order]
        self.min_class_size = min_class_size
        self.counts = np.bincount(classes, minlength=n_classes)
        self.pooled_classes = np.flatnonzero(self.counts < min_class_size)

        # For each class, the sorted scores that its inputs are ranked among.
        grouped = self.scores[np.argsort(self.classes, kind="stable")]
        self._references = np.split(grouped, self.counts.cumsum()[:-1])
        for k in self.pooled_classes:
            self._references[k] = self.scores
        self._reference_sizes = np.array([len(reference) for reference in self._references])

    def p_value(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Split-conformal p-values, (inputs,): (1 + the held-out scores at least as high) / (1 + all of them).

        If a new input is exchangeable with the held-out inputs of its class, its p-value is at most r with
        probability at most r (Vovk, Gammerman and Shafer, 2005). Counting ties, and the input itself, keeps
        that a bound.
        """
        n_held_out = self._reference_sizes[classes]
        n_lower = self._ranks(scores, classes, "left")
        return (1 + n_held_out - n_lower) / (1 + n_held_out)

    def percentile(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """The percentage of held-out scores at or under each score, (inputs,).

        It is NaN for a score that is NaN, and for a class without held-out scores.
        """
        n_held_out = self._reference_sizes[classes]
        can_rank = (n_held_out > 0) & ~np.isnan(scores)
        return 100 * self._ranks(scores, classes, "right") / np.where(can_rank, n_held_out, np.nan)

    def _ranks(self, scores: np.ndarray, classes: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
        """How many held-out scores lie under each score ("left"), or at or under it ("right")."""
        ranks = np.empty(len(scores))
        for k in set(classes.tolist()):
            in_class = classes == k
            ranks[in_class] = self._references[k].searchsorted(scores[in_class], side)
        return ranks

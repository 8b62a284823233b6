"""Conformal p-values: a score's rank among those of held-out inputs with the same predicted class."""

import numpy as np

# The score of an input predicted as a class that training never showed: finite, and above any other.
UNSEEN = float(np.finfo(np.float32).max)


class Calibration:
    """A class with under `min_class_size` held-out inputs is ranked among all of them instead."""

    def __init__(self, scores: np.ndarray, classes: np.ndarray, n_classes: int, min_class_size: int) -> None:
        order = np.argsort(scores, kind="stable")
        self.scores, self.classes, self.min_class_size = scores[order], classes[order], min_class_size
        self.counts = np.bincount(classes, minlength=n_classes)
        self.pooled_classes = np.flatnonzero(self.counts < min_class_size)

    def p_value(self, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        p_values = np.empty(len(scores))
        for k in np.unique(classes):
            known = self.scores if self.counts[k] < self.min_class_size else self.scores[self.classes == k]
            # Ties count against flagging, and the input counts itself: both keep the rate a bound.
            at_least_as_high = len(known) - np.searchsorted(known, scores[classes == k], side="left")
            p_values[classes == k] = (1 + at_least_as_high) / (1 + len(known))
        return p_values

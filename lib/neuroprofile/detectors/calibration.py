"""From raw scores to statements that hold on held-out inputs: p-values, a batch's accuracy, a threshold."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy import stats

from neuroprofile.stats.acceptance import SURE, safe_threshold
from neuroprofile.trace import Trace

# The score of an input predicted as a class that training never showed: finite, and above any other.
UNSEEN = float(np.finfo(np.float32).max)
# The rate at which the study flags, wherever it needs one.
FALSE_ALARM_RATE = 0.05
FEWEST_WRONG = 10  # to tell anything from luck
_SPANS = 3  # into which a family's examples are cut by strength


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


class Accuracy(NamedTuple):
    """An estimate, and its 95% interval."""

    value: float
    low: float
    high: float


class RiskCalibration(NamedTuple):
    """How the risk fared on examples that it had not learnt from.

    `risks` and `wrong` belong to the unchanged images, and `usual` is their mean distance in each layer, with
    deviation `spread`. `curve` is (2, points): mean risks of batches, and the error rates that went with them.
    `slip` is how far a batch's error rate lay from that curve, for each unit of `drift`. Unchanged images with the
    same number in `groups` count as one.
    """

    risks: np.ndarray
    wrong: np.ndarray
    usual: np.ndarray
    spread: np.ndarray
    curve: np.ndarray
    slip: np.ndarray
    groups: np.ndarray

    @classmethod
    def fit(
        cls,
        risks: np.ndarray,
        wrong: np.ndarray,
        distances: np.ndarray,
        families: list[Any],
        groups: np.ndarray,
    ) -> Self:
        """`families` has the rows of each, from the mildest change on. All other rows are unchanged images."""
        own = np.setdiff1d(np.arange(len(risks)), np.concatenate([[], *families]))
        spans = [rows for family in families for rows in np.array_split(family, _SPANS) if len(rows)]
        batches = np.array([(risks[rows].mean(), wrong[rows].mean()) for rows in (own, *spans)])
        spread, curve = np.maximum(distances[own].std(axis=0), 1e-6), _curve(batches[0], batches[1:])
        fitted = cls(
            risks[own], wrong[own], distances[own].mean(axis=0), spread, curve, np.array(1.0), groups
        )
        if not spans:
            return fitted
        misses = batches[1:, 1] - np.interp(batches[1:, 0], *curve)
        drifts = np.array([fitted.drift(risks[rows], distances[rows]) for rows in spans])
        # Chance is left in the misses. With few examples it widens the interval, as it should.
        quantile = stats.t.ppf((1 + SURE) / 2, len(families))
        slip = quantile * math.sqrt(misses @ misses / max(drifts @ drifts, 1e-6))
        # A model that hardly erred has not shown how its risk misses.
        return fitted._replace(slip=np.array(max(slip, FEWEST_WRONG / (FEWEST_WRONG + wrong.sum()))))

    def drift(self, risks: np.ndarray, distances: np.ndarray) -> float:
        """How far a batch is from the unchanged images, in risk and in the layers."""
        in_layers = np.sqrt((((distances.mean(axis=0) - self.usual) / self.spread) ** 2).mean())
        return math.hypot(risks.mean() - self.risks.mean(), 0.1 * in_layers)

    def accuracy(self, risks: np.ndarray, distances: np.ndarray) -> Accuracy:
        """The interval allows for chance in this batch, chance in the held-out images, and the drift."""
        normal, n = stats.norm.ppf((1 + SURE) / 2), len(self.risks)
        in_batch = (risks * (1 - risks)).sum() / len(risks) ** 2
        # One more error than was seen, or a model that was never wrong would be known exactly.
        in_held_out = ((np.bincount(self.groups, self.wrong - self.risks) ** 2).sum() + 1) / n**2
        by_chance = normal * math.sqrt(in_batch + in_held_out)
        half = math.hypot(by_chance, self.slip * self.drift(risks, distances))
        value, half = 1 - float(np.interp(risks.mean(), *self.curve)), half + 0.5 / len(risks)
        return Accuracy(value, max(0.0, value - half), min(1.0, value + half))

    def threshold(self, max_error: float) -> float:
        """The greatest risk under which the errors seen are few enough; else 0."""
        return safe_threshold(self.risks, self.wrong, max_error, self.groups) or 0.0


def _curve(unchanged: np.ndarray, changed: np.ndarray) -> np.ndarray:
    """Each batch is a mean risk and an error rate.

    One image seldom shows that it was changed, so risks run high on unchanged images and low on changed ones.
    A whole batch does show it.
    """
    rises = np.maximum(changed[:, 0] - unchanged[0], 0)
    points = [np.zeros(2), unchanged, np.ones(2)]
    if rises.any():
        points.insert(2, np.maximum(np.average(changed, axis=0, weights=rises), unchanged))
    return np.transpose(points)

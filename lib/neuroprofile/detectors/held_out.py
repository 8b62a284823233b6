"""What an error model keeps of its held-out inputs. Thresholds and alarms rest on this record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit

from neuroprofile.stats.acceptance import missed_threshold, one_per_group, safe_threshold
from neuroprofile.stats.estimates import effective_size

# The label of a wrong prediction in a file from before format 4, which says only that it was wrong.
UNKNOWN_LABEL = -2
# A good model could afford to accept every prediction, but then noise would be accepted too.
MAX_THRESHOLD = 0.5
N_REFERENCE_FOLDS = (
    10  # so that each fold is standardised by moments that are nearly as good as the final ones
)
# A class's variance is pooled with so many imaginary inputs that have the mean variance. Chosen by trial.
PRIOR_DEGREES_OF_FREEDOM = 10
# Class means are taken to explain at least this share of the variance, so that a large class gets its own mean.
MIN_BETWEEN_SHARE = 0.02
MIN_VARIANCE = 1e-18  # keeps a score that never varies from being divided by 0


class RiskScores(NamedTuple):
    """The error model's scores, each (inputs,).

    `unfamiliarity` is the profile's distance to the nearest class, in standard deviations of clean held-out inputs.
    """

    risks: np.ndarray
    unfamiliarity: np.ndarray
    predictions: np.ndarray

    def some(self, rows: slice | np.ndarray) -> "RiskScores":
        return RiskScores(*(column[rows] for column in self))

    @classmethod
    def joined(cls, parts: Iterable["RiskScores"]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def unbounded(self) -> np.ndarray:
        """(2, inputs): the log odds of the risk, and the unfamiliarity."""
        return np.array([logit(self.risks), self.unfamiliarity])


class ClassMoments(NamedTuple):
    """The mean and the standard deviation of the two scores within each predicted class.

    Both are (2, classes + 1). The last column serves any class that had no inputs.
    """

    means: np.ndarray
    deviations: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, classes: np.ndarray) -> Self:
        """From `values` (2, inputs) and `classes` (inputs,)."""
        moments = [_shrunk_moments(score, classes) for score in values]
        return cls(*np.swapaxes(moments, 0, 1))

    def standardised(self, values: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """(2, inputs): the z-scores of `values` within their classes."""
        columns = np.minimum(classes, self.means.shape[1] - 1)
        return (values - self.means[:, columns]) / self.deviations[:, columns]


@dataclass(frozen=True, eq=False)
class HeldOutRecord:
    """How the risk performed on clean, labelled inputs that it was not fitted on.

    Attributes:
        risks, unfamiliarity, predictions: (inputs,), their scores. An error model of release 0.1 did not keep
            `predictions`, so there it is empty.
        labels: (inputs,), the true classes. A negative one is of no class, or is `UNKNOWN_LABEL`.
        wrong: (inputs,), whether each prediction was wrong.
        groups: (inputs,); inputs with the same number are not independent, and count as one.
        curve, reach, slip: how the risk performed on transformed inputs. `shift.with_validation` describes them.
    """

    risks: np.ndarray
    unfamiliarity: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray
    wrong: np.ndarray
    groups: np.ndarray
    curve: np.ndarray
    reach: np.ndarray
    slip: np.ndarray

    @classmethod
    def of(cls, scores: RiskScores, labels: np.ndarray, groups: np.ndarray | None = None) -> Self:
        """The record of some inputs, which knows nothing yet of transformed ones."""
        wrong = scores.predictions != labels
        return cls(
            **scores._asdict(),
            labels=labels,
            wrong=wrong,
            groups=np.arange(len(labels)) if groups is None else groups,
            curve=np.array([[0, scores.risks.mean(), 1], [0, wrong.mean(), 1]]),
            reach=np.zeros(2),
            slip=np.array(1.0),
        )

    def threshold(self, max_error: float, max_missed: Mapping[int, float] | None = None) -> float:
        """The greatest risk that is certified on inputs like the held-out ones, or 0 if there is none.

        Args:
            max_error: the limit on the error rate among accepted predictions.
            max_missed: for some classes, the limit on the share of their members that are accepted as another class.
                With these, no label may be `UNKNOWN_LABEL`.
        """
        ceiling = max(MAX_THRESHOLD, max_error)
        threshold = safe_threshold(self.risks, self.wrong, max_error, self.groups, at_most=ceiling) or 0.0
        for label, limit in (max_missed or {}).items():
            members = np.flatnonzero(self.labels == label)
            members = members[one_per_group(self.groups[members])]
            threshold = min(threshold, missed_threshold(self.risks[members], self.wrong[members], limit))
        return threshold

    def stand_in_risk(self, tested: ArrayLike | None) -> float:
        """What a prediction without a risk counts as: the median risk of those that name a class without test inputs.

        `tested` is (classes,), whether each class had a test input, or None if all had.
        """
        risks = self.risks[:0] if tested is None else self.risks[~np.asarray(tested)[self.predictions]]
        return float(np.median(risks)) if len(risks) else MAX_THRESHOLD

    def classes_of(self, predictions: np.ndarray) -> np.ndarray:
        """The classes by which to compare some predictions with the record: all one, if it has no predictions."""
        return predictions if self.has_predictions else np.zeros(len(predictions), int)

    def class_sizes(self, n_classes: int) -> np.ndarray:
        """(n_classes,) or longer: the effective number of held-out inputs that were predicted as each class."""
        return np.bincount(self.classes, minlength=n_classes) * self.size / len(self.risks)

    def scaled(self, batch: RiskScores) -> np.ndarray:
        """(2, inputs): the two scores in standard deviations of the held-out ones, over all classes."""
        return batch.unbounded() / self._spreads[:, None]

    def standardised(self, batch: RiskScores) -> np.ndarray:
        """(2, inputs): the two scores as z-scores within the predicted class, so that hard classes look usual."""
        return self._moments.standardised(batch.unbounded(), self.classes_of(batch.predictions))

    def ranks(self, standardised: np.ndarray) -> np.ndarray:
        """(2, inputs), between 0 and 1: the mid-rank of each `standardised` score among the held-out ones.

        They are uniformly distributed while inputs are like the held-out ones.
        """
        doubled_ranks = []
        for values, reference in zip(standardised, self._reference, strict=True):
            doubled_ranks.append(reference.searchsorted(values) + reference.searchsorted(values, "right") + 1)
        return np.array(doubled_ranks) / (2 * len(self.risks) + 2)

    @property
    def has_predictions(self) -> bool:
        return bool(self.predictions.size)

    @cached_property
    def classes(self) -> np.ndarray:
        """`classes_of` the held-out predictions."""
        return self.predictions if self.has_predictions else np.zeros(len(self.risks), int)

    @cached_property
    def size(self) -> float:
        """The effective number of independent held-out inputs."""
        return effective_size(self.groups)

    @cached_property
    def _spreads(self) -> np.ndarray:
        """(2,): the standard deviation of each of `RiskScores.unbounded`, over all classes."""
        return np.sqrt(self._values.var(axis=1) + MIN_VARIANCE)

    @cached_property
    def _values(self) -> np.ndarray:
        return RiskScores(self.risks, self.unfamiliarity, self.classes).unbounded()

    @cached_property
    def _moments(self) -> ClassMoments:
        return ClassMoments.fit(self._values, self.classes)

    @cached_property
    def _reference(self) -> np.ndarray:
        """(2, inputs): the standardised scores of the held-out inputs, each sorted.

        Each fold is standardised by the moments of the others. Where classes are small, an input lies much nearer
        to a mean that it is part of than a new input does, and every stream would then look shifted.
        """
        folds = np.unique(self.groups, return_inverse=True)[1] % N_REFERENCE_FOLDS
        if not folds.any():  # all in one group, on which no threshold can be certified anyway
            folds = np.arange(len(folds)) % N_REFERENCE_FOLDS
        parts = []
        for fold in np.unique(folds):
            inside = folds == fold
            moments = ClassMoments.fit(self._values[:, ~inside], self.classes[~inside])
            parts.append(moments.standardised(self._values[:, inside], self.classes[inside]))
        return np.sort(np.hstack(parts))


def _shrunk_moments(values: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each class, shrunk towards those of all classes. Both are (classes + 1,).

    These are empirical Bayes estimates in a one-way random-effects model (Efron and Morris, 1975, for the means;
    Smyth, 2004, for the variances). A class gets (within variance / between variance) imaginary inputs at the overall
    mean, so the less that the classes differ, the more their means are shrunk.
    """
    counts = np.append(np.bincount(classes), 0)
    sums = np.bincount(classes, values, len(counts))
    residuals = values - (sums / counts.clip(1))[classes]
    squares = np.bincount(classes, residuals**2, len(counts))
    total_variance = values.var() + MIN_VARIANCE
    # One imaginary residual with the total variance, in case every class has a single input.
    within_variance = (squares.sum() + total_variance) / (len(values) - np.count_nonzero(counts) + 1)
    between_variance = max(total_variance - within_variance, MIN_BETWEEN_SHARE * total_variance)

    n_imaginary = within_variance / between_variance
    means = (sums + n_imaginary * values.mean()) / (counts + n_imaginary)
    pooled_squares = squares + PRIOR_DEGREES_OF_FREEDOM * within_variance
    variances = pooled_squares / (counts - 1 + PRIOR_DEGREES_OF_FREEDOM)
    return means, np.sqrt(variances)

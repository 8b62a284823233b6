"""What a batch of scores says without labels: how far it has shifted, its accuracy, and a threshold for it.

These are heuristics. Their constants were chosen by trial, on images that no reported figure comes from.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from scipy.special import expit, logit, ndtri

from neuroprofile.stats.acceptance import SURE, safe_threshold
from neuroprofile.stats.estimates import effective_size

FEWEST_WRONG = 10  # wrong predictions; fewer cannot tell anything from luck
_STRENGTH_BINS = 3  # into which the examples of a family of transformations are cut
_NO_SHIFT_RISE = 0.03  # of the mean rank above one half; this much may come from other class shares
_FULL_SHIFT_RISE = 0.1  # likewise; this much is certainly a shift
_MIN_REACH = (0.05, 0.3)  # in risk and in unfamiliarity
# At least 70% of out-of-distribution (OOD) inputs are taken to rank in the riskiest fifth, where 20% of others do.
_OOD_EXCESS = 0.5
_OOD_WEIGHT = 0.4  # the part of the greatest possible share of OOD inputs that a threshold allows for
_FLATTENING = 0.35  # of the log odds, for each unit by which the error rate has risen


class Accuracy(NamedTuple):
    """An estimate, and its 95% interval. From 0 to 1 means that there is no telling."""

    value: float
    low: float
    high: float


class RiskScores(NamedTuple):
    """The error model's scores, each (images,).

    `unfamiliarity` is the profile's distance to the nearest class, in standard deviations of clean held-out images.
    """

    risks: np.ndarray
    unfamiliarity: np.ndarray
    predictions: np.ndarray

    def some(self, rows: Any) -> "RiskScores":
        return RiskScores(*(column[rows] for column in self))

    @classmethod
    def joined(cls, parts: Any) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class HeldOutRecord:
    """How the risk performed on examples that it was not fitted on. New batches are compared with this.

    A *validation batch* is the transformed examples of one family, in one bin of strength. The *rise* of a batch is
    how far its mean risk and its mean unfamiliarity lie above those of the clean held-out images.

    Attributes:
        risks, unfamiliarity, predictions: (images,), the scores of the clean held-out images. A file from before
            format 3 has no `predictions`, and then all classes are judged together.
        wrong: (images,), whether each of those predictions was wrong.
        groups: (images,); images with the same number are not independent, and count as one.
        curve: (2, points), a piecewise linear map from the mean risk of a batch to its error rate.
        reach: (2,), the greatest rise among the validation batches.
        slip: a scalar. A 95% bound on how far the estimated error rate misses, for each unit of `_drift`.
    """

    risks: np.ndarray
    unfamiliarity: np.ndarray
    predictions: np.ndarray
    wrong: np.ndarray
    groups: np.ndarray
    curve: np.ndarray
    reach: np.ndarray
    slip: np.ndarray

    @classmethod
    def fit(cls, scores: RiskScores, wrong: np.ndarray, families: list[Any], groups: np.ndarray) -> Self:
        """Summarise cross-validated scores.

        Args:
            scores: of the clean held-out images, and then of their transformed copies.
            wrong: (examples,), for the same rows.
            families: for each family of transformations, its rows from the mildest to the strongest.
            groups: (clean images,), as the attribute.
        """
        clean_rows = np.arange(len(groups))
        batches = [
            rows for family in families for rows in np.array_split(family, _STRENGTH_BINS) if len(rows)
        ]
        # (1 + batches, 2): the mean risk and the error rate of the clean images, and then of each batch.
        points = np.array(
            [(scores.risks[rows].mean(), wrong[rows].mean()) for rows in (clean_rows, *batches)]
        )
        record = cls(
            **scores.some(clean_rows)._asdict(),
            wrong=wrong[clean_rows],
            groups=groups,
            curve=_error_curve(points[0], points[1:]),
            reach=np.zeros(2),
            slip=np.array(1.0),
        )
        if not batches:
            return record

        estimates = [record._error_rates(scores.some(rows))[0] for rows in batches]
        misses = points[1:, 1] - estimates
        rises = np.array([record._rise(scores.some(rows)) for rows in batches])
        drifts = np.array([_drift(rise) for rise in rises])
        # The misses include sampling noise. With few examples that widens the interval, as it should.
        quantile = scipy.stats.t.ppf((1 + SURE) / 2, len(families))
        slip = quantile * math.sqrt(misses @ misses / max(drifts @ drifts, 1e-6))
        # A model that was hardly ever wrong has not shown how far its risk can miss.
        least_slip = FEWEST_WRONG / (FEWEST_WRONG + wrong.sum())
        return replace(record, reach=rises.max(axis=0), slip=np.array(max(min(slip, 10), least_slip)))

    def threshold(self, max_error: float) -> float:
        """The greatest risk that is shown to be safe on images like the held-out ones, or 0 if there is none."""
        # A good model could afford to accept every prediction, but then noise would be accepted too.
        ceiling = max(0.5, max_error)
        return safe_threshold(self.risks, self.wrong, max_error, self.groups, at_most=ceiling) or 0.0

    def ranks(self, batch: RiskScores) -> np.ndarray:
        """(2, images), from 0 to 1: the mid-rank of each risk and each unfamiliarity among the held-out ones.

        The scores are first standardised by predicted class, so that a batch of hard classes does not look shifted.
        """
        doubled_ranks = []
        for values, reference in zip(self._standardised(batch), self._reference, strict=True):
            doubled_ranks.append(reference.searchsorted(values) + reference.searchsorted(values, "right") + 1)
        return np.array(doubled_ranks) / (2 * len(self.risks) + 2)

    def accuracy(self, batch: RiskScores) -> Accuracy:
        """Estimate a batch's accuracy.

        The interval allows for sampling noise in the batch and in the held-out images, for the batch's shift, and
        for inputs that may be out of distribution.
        """
        n = len(batch.risks)
        error, error_by_curve = self._error_rates(batch)
        misses = np.bincount(self.groups, self.wrong - self.risks)
        # One more error than was seen, or a model that was never wrong would be known exactly.
        held_out_variance = (misses @ misses + 1) / len(self.risks) ** 2
        batch_variance = batch.risks @ (1 - batch.risks) / n**2
        sampling_margin = ndtri((1 + SURE) / 2) * math.sqrt(batch_variance + held_out_variance)
        shift_margin = self.slip * _drift(self._rise(batch))
        margin = math.hypot(sampling_margin, shift_margin) + 0.5 / n + self._extrapolation(batch)

        low = 1 - error - margin
        if ood_share := self._ood_share(batch):
            low = min(low, (1 - self.wrong.mean()) * (1 - ood_share))
        high = 1 - error_by_curve + margin
        return Accuracy(value=float(1 - error), low=max(0.0, float(low)), high=min(1.0, float(high)))

    def threshold_for(self, batch: RiskScores, max_error: float) -> float:
        """The greatest risk under which this batch's error rate should stay within `max_error`, or 0.

        The risks are recalibrated to the batch. Their log odds are flattened as its estimated error rate rises, and
        then all moved by one offset, so that the mean probability is that error rate.
        """
        error, _ = self._error_rates(batch)
        if ood_share := self._ood_share(batch):
            error = max(error, self.wrong.mean() + _OOD_WEIGHT * ood_share)
        extra_error = max(0, error - self.wrong.mean())
        error = float(np.clip(error, 1e-6, 1 - 1e-6))

        risks = np.sort(batch.risks)
        log_odds = logit(risks) * (1 - _FLATTENING * extra_error)
        offset = scipy.optimize.brentq(lambda offset: expit(log_odds + offset).mean() - error, -60, 60)
        expected_errors = expit(log_odds + offset).cumsum()
        safe_risks = risks[expected_errors <= max_error * np.arange(1, len(risks) + 1)]
        if len(safe_risks) == len(risks):
            return 1.0
        return float(safe_risks.max(initial=0.0))

    def unfamiliarity_limit(self, batch: RiskScores) -> float:
        """The held-out images' 99th percentile if clearly over 1% of the batch exceeds it, and otherwise infinity.

        The network may well be confident about such inputs, so their risk alone would accept them.
        """
        limit = float(np.quantile(self.unfamiliarity, 0.99))
        share_beyond = (batch.unfamiliarity > limit).mean()
        return limit if share_beyond > 0.01 + 0.3 * self._standard_error(batch) else np.inf

    def shift(self, batch: RiskScores) -> float:
        """How clearly a batch has shifted: from 0, where only the class shares may have changed, to 1."""
        by_chance = 2 * self._standard_error(batch) / math.sqrt(12)  # a uniform rank has the variance 1/12
        rise = self.ranks(batch).mean(axis=1).max() - 0.5 - by_chance
        return float(np.interp(rise, [_NO_SHIFT_RISE, _FULL_SHIFT_RISE], [0, 1]))

    @cached_property
    def size(self) -> float:
        """The effective number of independent held-out images."""
        return effective_size(self.groups)

    def _error_rates(self, batch: RiskScores) -> tuple[float, float]:
        """The batch's estimated error rate, and the lower estimate that `curve` alone gives.

        The first assumes that a shift leaves the true class shares as they were. Then no class can be predicted
        correctly much more often than it was on the held-out images, and any excess counts as errors.
        """
        n = len(batch.risks)
        mean_risk = float(batch.risks.mean())
        by_curve = float(np.interp(mean_risk, *self.curve))
        if not self.predictions.size:
            return by_curve, by_curve
        n_classes = 1 + max(self.predictions.max(), batch.predictions.max())
        # One more than was seen, since among many classes most were hardly seen at all.
        usually_right = (np.bincount(self.predictions, ~self.wrong, n_classes) + 1) * n / len(self.wrong)
        claimed_right = np.bincount(batch.predictions, 1 - batch.risks, n_classes)
        excess = (claimed_right - np.maximum(usually_right + 0.5, 2)).clip(0).sum() / n
        return by_curve + self.shift(batch) * max(0, mean_risk + excess - by_curve), by_curve

    def _ood_share(self, batch: RiskScores) -> float:
        """The greatest share of the batch that may be out of distribution, from its excess in the riskiest fifth."""
        risk_ranks = self.ranks(batch)[0]
        excess = (risk_ranks > 0.8).mean() - 0.2
        # Whether a rank is in the top fifth has the standard deviation 0.4, so this is 2.5 standard errors.
        return min(1, excess / _OOD_EXCESS) if excess > self._standard_error(batch) else 0

    def _standard_error(self, batch: RiskScores) -> float:
        """Of the batch's mean of a score with variance 1, against the held-out images of the same classes."""
        classes, counts = np.unique(batch.predictions if self.predictions.size else 0, return_counts=True)
        shares = counts / counts.sum()
        held_out_counts = np.bincount(self._classes, minlength=classes[-1] + 1)[classes]
        effective_counts = held_out_counts * self.size / len(self.risks)
        return math.sqrt(1 / len(batch.risks) + (shares**2 / (effective_counts + 1)).sum())

    def _extrapolation(self, batch: RiskScores) -> float:
        """From 0, for a rise that the validation batches reached, to 1 for twice that."""
        times_reach = (self._rise(batch) / np.maximum(self.reach, _MIN_REACH)).max()
        return self.shift(batch) * float(np.clip(times_reach - 1, 0, 1))

    def _rise(self, batch: RiskScores) -> np.ndarray:
        """(2,): the rise of the mean risk and of the mean unfamiliarity, shrunk towards 0 by one standard error."""
        means = np.mean([batch.risks, batch.unfamiliarity], axis=1)
        rises = means - [self.risks.mean(), self.unfamiliarity.mean()]
        standard_errors = np.array([self.risks.std(), 1]) / math.sqrt(len(batch.risks))
        return rises - rises.clip(-standard_errors, standard_errors)

    def _standardised(self, batch: RiskScores) -> np.ndarray:
        """(2, images): the log odds of the risk, and the unfamiliarity, as z-scores within the predicted class."""
        last_class = self._class_moments.shape[2] - 1
        means, deviations = self._class_moments[:, :, np.minimum(batch.predictions, last_class)]
        return (np.array([logit(batch.risks), batch.unfamiliarity]) - means) / deviations

    @cached_property
    def _classes(self) -> np.ndarray:
        return self.predictions if self.predictions.size else np.zeros_like(self.groups)

    @cached_property
    def _class_moments(self) -> np.ndarray:
        """(mean and standard deviation, the two scores of `_standardised`, classes + 1)."""
        moments = [
            _shrunk_moments(values, self._classes) for values in (logit(self.risks), self.unfamiliarity)
        ]
        return np.swapaxes(moments, 0, 1)

    @cached_property
    def _reference(self) -> np.ndarray:
        """(2, images): the standardised scores of the held-out images, each sorted."""
        return np.sort(self._standardised(RiskScores(self.risks, self.unfamiliarity, self._classes)))


def _shrunk_moments(values: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each class, shrunk towards those of all classes (empirical Bayes).

    Both are (classes + 1,). The last entry has no values of its own, and serves any class that is not among `classes`.
    """
    counts = np.append(np.bincount(classes), 0)
    sums = np.bincount(classes, values, len(counts))
    residuals = values - (sums / counts.clip(1))[classes]
    squares = np.bincount(classes, residuals**2, len(counts))
    within_variance = (squares.sum() + values.var()) / (len(values) - np.count_nonzero(counts) + 1)
    between_variance = max(values.var() - within_variance, values.var() / 50, 1e-18)
    # Pseudo-examples at the overall mean: the less that the classes differ, the more of them.
    n_pseudo = 1e-9 + within_variance / between_variance
    means = (sums + n_pseudo * values.mean()) / (counts + n_pseudo)
    # Ten pseudo-examples with the pooled variance, less one degree of freedom for the mean.
    deviations = np.sqrt((squares + 10 * within_variance) / (counts + 9))
    return means, deviations + 1e-9


def _drift(rise: np.ndarray) -> float:
    """The rise of the risk and of the unfamiliarity as one length, in which the second counts a tenth."""
    return math.hypot(rise[0], 0.1 * rise[1])


def _error_curve(clean: np.ndarray, transformed: np.ndarray) -> np.ndarray:
    """`HeldOutRecord.curve`, from the (mean risk, error rate) of the clean images and of each validation batch.

    One image seldom shows that it was transformed, so risks are too high on clean images and too low on transformed
    ones. The mean risk of a batch does show it. The curve runs from (0, 0) to (1, 1), through the clean point and
    through the batches' mean, in which each batch is weighted by the rise of its risk.
    """
    rises = np.maximum(transformed[:, 0] - clean[0], 0)
    points = [np.zeros(2), clean]
    if rises.any():
        points.append(np.maximum(np.average(transformed, axis=0, weights=rises), clean))
    points.append(np.ones(2))
    return np.transpose(points)

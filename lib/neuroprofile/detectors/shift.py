"""Guesses about a batch without labels: its accuracy, and a threshold that suits it.

No method can guarantee either (Garg et al., "Leveraging unlabeled data to predict out-of-distribution performance",
2022). These are heuristics, and a watch with the default settings accepts nothing on their word. Their constants were
chosen by trial, on images that no reported figure comes from.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import expit, logit

from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.stats.acceptance import SURE
from neuroprofile.stats.effect_sizes import Z_95

FEWEST_WRONG = 10  # wrong predictions; fewer cannot tell anything from luck
UNIFORM_STD = math.sqrt(1 / 12)  # of a rank that is uniformly distributed
_STRENGTH_BINS = 3  # into which the examples of a family of transformations are cut
_NO_SHIFT_RISE = 0.03  # of the mean rank above one half; this much may come from other class shares
_FULL_SHIFT_RISE = 0.1  # likewise; this much is certainly a shift
_MIN_REACH = (0.05, 0.3)  # in risk and in unfamiliarity
_UNFAMILIARITY_WEIGHT = 0.1  # in `drift`, beside a weight of 1 for the risk
_MAX_SLIP = 10  # which already makes the interval run from 0 to 1 under a slight shift
# At least 70% of out-of-distribution (OOD) inputs are taken to rank in the riskiest fifth, where 20% of others do.
_OOD_EXCESS = 0.5
_OOD_WEIGHT = 0.4  # the part of the greatest possible share of OOD inputs that a threshold allows for
_FLATTENING = 0.35  # of the log odds, for each unit by which the error rate has risen


class Accuracy(NamedTuple):
    """An estimated rate, and its 95% interval. From 0 to 1 means that there is no telling."""

    value: float
    low: float
    high: float


UNKNOWN = Accuracy(value=math.nan, low=0.0, high=1.0)


def with_validation(
    record: HeldOutRecord, scores: RiskScores, wrong: np.ndarray, families: Sequence[np.ndarray]
) -> HeldOutRecord:
    """The record, with how the risk performed on transformed inputs.

    A *validation batch* is the transformed examples of one family, in one bin of strength. These fields are set:

    - curve: (2, points), a piecewise linear map from the mean risk of a batch to its error rate.
    - reach: (2,), the greatest `Shift.rise` among the validation batches.
    - slip: a 95% bound on how far the estimated error rate misses, for each unit of `Shift.drift`.

    Args:
        record: of the clean inputs.
        scores: the cross-validated scores of all examples.
        wrong: (examples,), for the same rows.
        families: for each family of transformations, its rows from the mildest to the strongest.
    """
    batches = [rows for family in families for rows in np.array_split(family, _STRENGTH_BINS) if len(rows)]
    if not batches:
        return record
    points = np.array([(scores.risks[rows].mean(), wrong[rows].mean()) for rows in batches])
    record = replace(record, curve=_error_curve(record.curve[:, 1], points))

    shifts = [Shift(record, scores.some(rows)) for rows in batches]
    misses = points[:, 1] - [shift.error_rate() for shift in shifts]
    drifts = np.array([shift.drift() for shift in shifts])
    # The misses include sampling noise. With few examples that widens the interval, as it should.
    quantile = scipy.stats.t.ppf((1 + SURE) / 2, len(families))
    slip = quantile * math.sqrt(misses @ misses / max(drifts @ drifts, 1e-6))
    # A model that was hardly ever wrong has not shown how far its risk can miss.
    least_slip = FEWEST_WRONG / (FEWEST_WRONG + wrong.sum())
    return replace(
        record,
        reach=np.max([shift.rise() for shift in shifts], axis=0),
        slip=np.array(np.clip(slip, least_slip, _MAX_SLIP)),
    )


class Shift:
    """How a batch of at least one input differs from the held-out inputs, and what that suggests.

    Attributes:
        ranks: (2, inputs), the `HeldOutRecord.ranks` of the batch's risks and unfamiliarities.
        standard_error: of the difference between the batch's mean score and that of the held-out inputs of the same
            classes, for a score with the variance 1.
    """

    def __init__(self, held_out: HeldOutRecord, batch: RiskScores) -> None:
        self._held_out = held_out
        self._batch = batch
        self._n = len(batch.risks)
        self._classes = held_out.classes_of(batch.predictions)
        self._usual_error = float(held_out.wrong.mean())
        self.ranks = held_out.ranks(held_out.standardised(batch))

        classes, counts = np.unique(self._classes, return_counts=True)
        effective_counts = held_out.class_sizes(classes[-1] + 1)[classes]
        held_out_variance = ((counts / self._n) ** 2 / (effective_counts + 1)).sum()
        self.standard_error = math.sqrt(1 / self._n + held_out_variance)

    def accuracy(self) -> Accuracy:
        """Estimate the batch's accuracy.

        The interval allows for sampling noise in the batch and in the held-out inputs, for the batch's shift, and
        for inputs that may be out of distribution.
        """
        held_out = self._held_out
        risks = self._batch.risks
        misses = np.bincount(held_out.groups, held_out.wrong - held_out.risks)
        # One more error than was seen, or a model that was never wrong would be known exactly.
        held_out_variance = (misses @ misses + 1) / len(held_out.risks) ** 2
        batch_variance = risks @ (1 - risks) / self._n**2
        sampling_margin = Z_95 * math.sqrt(batch_variance + held_out_variance)
        shift_margin = held_out.slip * self.drift()
        margin = math.hypot(sampling_margin, shift_margin) + 0.5 / self._n + self._extrapolation()

        value = 1 - self.error_rate()
        low = value - margin
        if ood_share := self._ood_share():
            low = min(low, (1 - self._usual_error) * (1 - ood_share))
        high = 1 - self._error_by_curve() + margin
        return Accuracy(value=float(value), low=max(0.0, float(low)), high=min(1.0, float(high)))

    def threshold(self, max_error: float) -> float:
        """The greatest risk under which the batch's error rate should stay within `max_error`, or 0.

        The risks are recalibrated to the batch. Their log odds are flattened as its estimated error rate rises, and
        then all moved by one offset, so that the mean probability is that error rate.
        """
        error = self.error_rate()
        if ood_share := self._ood_share():
            error = max(error, self._usual_error + _OOD_WEIGHT * ood_share)
        extra_error = max(0, error - self._usual_error)
        error = float(np.clip(error, 1e-6, 1 - 1e-6))

        risks = np.sort(self._batch.risks)
        log_odds = logit(risks) * (1 - _FLATTENING * extra_error)
        offset = scipy.optimize.brentq(lambda offset: expit(log_odds + offset).mean() - error, -60, 60)
        expected_errors = expit(log_odds + offset).cumsum()
        safe_risks = risks[expected_errors <= max_error * np.arange(1, self._n + 1)]
        if len(safe_risks) == self._n:
            return 1.0
        return float(safe_risks.max(initial=0.0))

    def unfamiliarity_limit(self) -> float:
        """The held-out inputs' 99th percentile if clearly over 1% of the batch exceeds it, and otherwise infinity.

        The network may well be confident about such inputs, so their risk alone would accept them.
        """
        limit = float(np.quantile(self._held_out.unfamiliarity, 0.99))
        share_beyond = (self._batch.unfamiliarity > limit).mean()
        # Whether an input is beyond the limit has the standard deviation 0.1, so this is 3 standard errors.
        return limit if share_beyond > 0.01 + 0.3 * self.standard_error else math.inf

    def clarity(self) -> float:
        """How clearly the batch has shifted: from 0, where only the class shares may have changed, to 1."""
        by_chance = 2 * self.standard_error * UNIFORM_STD
        rank_rise = self.ranks.mean(axis=1).max() - 0.5 - by_chance
        return float(np.interp(rank_rise, [_NO_SHIFT_RISE, _FULL_SHIFT_RISE], [0, 1]))

    def error_rate(self) -> float:
        """The batch's estimated error rate.

        A shift is taken to leave the true class shares as they were. Then no class can be predicted correctly much
        more often than it was on the held-out inputs, and any excess counts as errors.
        """
        held_out = self._held_out
        n_classes = 1 + max(held_out.classes.max(), self._classes.max())
        # One more than was seen, since among many classes most were hardly seen at all.
        right_counts = np.bincount(held_out.classes, ~held_out.wrong, n_classes) + 1
        usually_right = right_counts * self._n / len(held_out.wrong)
        claimed_right = np.bincount(self._classes, 1 - self._batch.risks, n_classes)
        excess = (claimed_right - np.maximum(usually_right + 0.5, 2)).clip(0).sum() / self._n
        by_curve = self._error_by_curve()
        return by_curve + self.clarity() * max(0, self._batch.risks.mean() + excess - by_curve)

    def rise(self) -> np.ndarray:
        """(2,): by how much the mean risk and the mean unfamiliarity have risen, less one standard error."""
        held_out = self._held_out
        means = np.mean([self._batch.risks, self._batch.unfamiliarity], axis=1)
        rises = means - [held_out.risks.mean(), held_out.unfamiliarity.mean()]
        standard_errors = np.array([held_out.risks.std(), 1]) / math.sqrt(self._n)
        return rises - rises.clip(-standard_errors, standard_errors)

    def drift(self) -> float:
        """The `rise` as one length."""
        risk_rise, unfamiliarity_rise = self.rise()
        return math.hypot(risk_rise, _UNFAMILIARITY_WEIGHT * unfamiliarity_rise)

    def _error_by_curve(self) -> float:
        return float(np.interp(self._batch.risks.mean(), *self._held_out.curve))

    def _ood_share(self) -> float:
        """The greatest share of the batch that may be out of distribution, from its excess in the riskiest fifth."""
        excess = (self.ranks[0] > 0.8).mean() - 0.2
        # Whether a rank is in the top fifth has the standard deviation 0.4, so this is 2.5 standard errors.
        return min(1, excess / _OOD_EXCESS) if excess > self.standard_error else 0

    def _extrapolation(self) -> float:
        """From 0, for a rise that the validation batches reached, to 1 for twice that."""
        times_reach = (self.rise() / np.maximum(self._held_out.reach, _MIN_REACH)).max()
        return self.clarity() * float(np.clip(times_reach - 1, 0, 1))


def _error_curve(clean: np.ndarray, transformed: np.ndarray) -> np.ndarray:
    """`HeldOutRecord.curve`, from the (mean risk, error rate) of the clean inputs and of each validation batch.

    One input seldom shows that it was transformed, so risks are too high on clean inputs and too low on transformed
    ones. The mean risk of a batch does show it. The curve runs from (0, 0) to (1, 1), through the clean point and
    through the batches' mean, in which each batch is weighted by the rise of its risk.
    """
    rises = np.maximum(transformed[:, 0] - clean[0], 0)
    points = [np.zeros(2), clean]
    if rises.any():
        points.append(np.maximum(np.average(transformed, axis=0, weights=rises), clean))
    points.append(np.ones(2))
    return np.transpose(points)

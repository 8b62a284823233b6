"""What a batch says as a whole, without labels: how far it has shifted, its accuracy, and a threshold for it.

The constants were chosen on images that no reported figure comes from.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from scipy.special import expit, logit, ndtri

from neuroprofile.stats.acceptance import SURE, safe_threshold
from neuroprofile.stats.estimates import effective_size

FEWEST_WRONG = 10  # to tell anything from luck
_SPANS = 3  # into which a family's examples are cut by strength
# A mean rank up to the first above one half may come from other class shares. At the second, it is a shift.
_INNOCENT, _SHIFTED = 0.03, 0.1
_LEAST_REACH = (0.05, 0.3)  # in risk and in unfamiliarity
_STRANGERS_EXCESS = 0.5  # at least 70% of them are taken to lie in the riskiest fifth
_FEARED = 0.4  # the part of those that a threshold reckons with
_FLATTENING = 0.35  # of the log odds, for each unit by which the error rate has risen


class Accuracy(NamedTuple):
    """An estimate, and its 95% interval. From 0 to 1 means that there is no telling."""

    value: float
    low: float
    high: float


class Evidence(NamedTuple):
    """A row for each image. `unfamiliarity` is the profile's distance to the nearest class, in usual deviations."""

    risks: np.ndarray
    unfamiliarity: np.ndarray
    predictions: np.ndarray

    def some(self, rows: Any) -> "Evidence":
        return Evidence(*(column[rows] for column in self))

    @classmethod
    def joined(cls, parts: Any) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class Baseline:
    """How the risk fared on examples that it had not learnt from.

    The first five belong to the unchanged images, of which those with one number in `groups` count as one. `curve`
    is (2, points): mean risks of batches, and the error rates that went with them. `reach` is the greatest rise
    of the mean risk and unfamiliarity among those batches, and `slip` how far they missed for each unit of rise.
    One from a file before version 3 has no `predictions`, and so judges all classes together.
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
    def fit(cls, evidence: Evidence, wrong: np.ndarray, families: list[Any], groups: np.ndarray) -> Self:
        """The unchanged images come first. `families` has the rows of each, from the mildest change on."""
        own = np.arange(len(groups))
        spans = [rows for family in families for rows in np.array_split(family, _SPANS) if len(rows)]
        batches = np.array([(evidence.risks[rows].mean(), wrong[rows].mean()) for rows in (own, *spans)])
        curve = _curve(batches[0], batches[1:])
        fitted = cls(*evidence.some(own), wrong[own], groups, curve, np.zeros(2), np.array(1.0))
        if not spans:
            return fitted
        misses = batches[1:, 1] - [fitted._error(evidence.some(rows))[0] for rows in spans]
        rises = np.array([fitted._rise(evidence.some(rows)) for rows in spans])
        drifts = np.array([*map(_drift, rises)])
        # Chance is left in the misses. With few examples it widens the interval, as it should.
        quantile = scipy.stats.t.ppf((1 + SURE) / 2, len(families))
        slip = quantile * math.sqrt(misses @ misses / max(drifts @ drifts, 1e-6))
        # A model that hardly erred has not shown how its risk misses.
        slip = max(min(slip, 10), FEWEST_WRONG / (FEWEST_WRONG + wrong.sum()))
        return replace(fitted, reach=rises.max(axis=0), slip=np.array(slip))

    @classmethod
    def from_version_2(cls, stored: Mapping[str, np.ndarray]) -> Self:
        """It kept only the mean and deviation of the unfamiliarity, and nothing of its reach."""
        risks, wrong, curve, slip = (stored[f"record_{name}"] for name in ("risks", "wrong", "curve", "slip"))
        rows = np.arange(len(risks))
        return cls(risks, ndtri((rows + 0.5) / len(rows)), rows[:0], wrong, rows, curve, np.zeros(2), slip)

    def threshold(self, max_error: float) -> float:
        """The greatest risk that is shown to be safe on images like the held-out ones; else 0."""
        # A good model has errors to spare, but noise must not get in on that account.
        ceiling = max(0.5, max_error)
        return safe_threshold(self.risks, self.wrong, max_error, self.groups, at_most=ceiling) or 0.0

    def ranks(self, batch: Evidence) -> np.ndarray:
        """(2, images), from 0 to 1: each risk and unfamiliarity among the held-out ones of its predicted class.

        By class, so that a batch of hard classes does not look like a shift.
        """
        pairs = zip(self._standardised(batch), self._usual, strict=True)
        twice = np.array([y.searchsorted(x) + y.searchsorted(x, "right") + 1 for x, y in pairs])
        return twice / (2 * len(self.risks) + 2)

    def accuracy(self, batch: Evidence) -> Accuracy:
        """The interval allows for chance in this batch and in the held-out images, and for the batch's shift."""
        (error, innocent), n, rise = self._error(batch), len(batch.risks), self._rise(batch)
        # One more error than was seen, or a model that was never wrong would be known exactly.
        misses = np.bincount(self.groups, self.wrong - self.risks)
        in_held_out = (misses @ misses + 1) / len(self.risks) ** 2
        by_chance = ndtri((1 + SURE) / 2) * math.sqrt(batch.risks @ (1 - batch.risks) / n**2 + in_held_out)
        half = math.hypot(by_chance, self.slip * _drift(rise)) + 0.5 / n
        half += self._beyond(batch)
        strangers = self._strangers(batch)
        low = min(1 - error - half, (1 - self.wrong.mean()) * (1 - strangers) if strangers else 1)
        return Accuracy(float(1 - error), max(0.0, float(low)), min(1.0, float(1 - innocent + half)))

    def following(self, batch: Evidence, max_error: float) -> float:
        """The greatest risk under which this batch's errors should stay within `max_error`; else 0.

        All log odds are moved until they add up to the batch's estimated errors, and flattened as those rise.
        """
        (error, _), risks = self._error(batch), np.sort(batch.risks)
        if strangers := self._strangers(batch):
            error = max(error, self.wrong.mean() + _FEARED * strangers)
        rise, error = max(0, error - self.wrong.mean()), float(np.clip(error, 1e-6, 1 - 1e-6))
        odds = logit(risks) * (1 - _FLATTENING * rise)
        offset = scipy.optimize.brentq(lambda offset: expit(odds + offset).mean() - error, -60, 60)
        chances = expit(odds + offset)
        within = np.flatnonzero(chances.cumsum() <= max_error * np.arange(1, len(risks) + 1))
        return 1.0 if len(within) == len(risks) else float(risks[within[-1]]) if len(within) else 0.0

    def most_unfamiliar(self, batch: Evidence) -> float:
        """The limit of the usual 99%, if clearly more than 1% of the batch is beyond it: such may well seem sure."""
        limit = float(np.quantile(self.unfamiliarity, 0.99))
        return limit if (batch.unfamiliarity > limit).mean() > 0.01 + 0.3 * self._noise(batch) else np.inf

    @cached_property
    def size(self) -> float:
        return effective_size(self.groups)

    def _error(self, batch: Evidence) -> tuple[float, float]:
        """The error rate, and the same if any change of the class shares is a real one.

        No class can be right much more often than it was on the held-out images, if its share is the same.
        """
        mean, n = float(batch.risks.mean()), len(batch.risks)
        innocent = float(np.interp(mean, *self.curve))
        if not self.predictions.size:
            return innocent, innocent
        length = 1 + max(self.predictions.max(), batch.predictions.max())
        # One more than was seen, since among many classes most were hardly seen at all.
        usual = (np.bincount(self.predictions, ~self.wrong, length) + 1) * n / len(self.wrong)
        claimed = np.bincount(batch.predictions, 1 - batch.risks, length)
        excess = (claimed - np.maximum(usual + 0.5, 2)).clip(0).sum() / n
        return innocent + self.shift(batch) * max(0, mean + excess - innocent), innocent

    def shift(self, batch: Evidence) -> float:
        """From 0, where only the class shares may have changed, to 1."""
        by_chance = 2 * self._noise(batch) / math.sqrt(12)
        rise = self.ranks(batch).mean(axis=1).max() - 0.5 - by_chance
        return float(np.interp(rise, [_INNOCENT, _SHIFTED], [0, 1]))

    def _strangers(self, batch: Evidence) -> float:
        """The share that may be of no class. They look like changed images: an excess in the riskiest fifth."""
        excess = (self.ranks(batch)[0] > 0.8).mean() - 0.2
        return min(1, excess / _STRANGERS_EXCESS) if excess > self._noise(batch) else 0  # 2.5 standard errors

    def _noise(self, batch: Evidence) -> float:
        """A mean's standard error, in deviations. A batch of few classes rests on their few held-out images."""
        classes, counts = np.unique(batch.predictions if self.predictions.size else 0, return_counts=True)
        held = np.bincount(self._classes, minlength=classes[-1] + 1)[classes] * self.size / len(self.risks)
        return math.sqrt(1 / len(batch.risks) + ((counts / counts.sum()) ** 2 / (held + 1)).sum())

    def _beyond(self, batch: Evidence) -> float:
        """From 0, within what validation has seen, to 1 at twice as far."""
        times = (self._rise(batch) / np.maximum(self.reach, _LEAST_REACH)).max()
        return self.shift(batch) * float(np.clip(times - 1, 0, 1))

    def _rise(self, batch: Evidence) -> np.ndarray:
        """Of the mean risk and unfamiliarity, less one standard error."""
        rises = np.mean(batch[:2], axis=1) - [self.risks.mean(), self.unfamiliarity.mean()]
        by_chance = np.array([self.risks.std(), 1]) / math.sqrt(len(batch.risks))
        return rises - rises.clip(-by_chance, by_chance)

    def _standardised(self, batch: Evidence) -> np.ndarray:
        centres, spreads = self._by_class[:, :, np.minimum(batch.predictions, self._by_class.shape[2] - 1)]
        return (np.array([logit(batch.risks), batch.unfamiliarity]) - centres) / spreads

    @cached_property
    def _classes(self) -> np.ndarray:
        return self.predictions if self.predictions.size else 0 * self.groups

    @cached_property
    def _by_class(self) -> np.ndarray:
        """(mean and deviation, the two scores, classes). The last class stands for any that was never predicted."""
        counts, facts = np.append(np.bincount(self._classes), 0), []
        for values in (logit(self.risks), self.unfamiliarity):
            sums = np.bincount(self._classes, values, len(counts))
            offsets = values - (sums / counts.clip(1))[self._classes]
            squares = np.bincount(self._classes, offsets**2, len(counts))
            within = (squares.sum() + values.var()) / (len(values) - np.count_nonzero(counts) + 1)
            # Imaginary images draw a class towards the others: the more, the less that classes differ.
            prior = 1e-9 + within / max(values.var() - within, values.var() / 50, 1e-18)
            spreads = np.sqrt((squares + 10 * within) / (counts + 9))
            facts.append(((sums + prior * values.mean()) / (counts + prior), spreads + 1e-9))
        return np.swapaxes(facts, 0, 1)

    @cached_property
    def _usual(self) -> np.ndarray:
        return np.sort(self._standardised(Evidence(self.risks, self.unfamiliarity, self._classes)))


def _drift(rise: np.ndarray) -> float:
    return math.hypot(rise[0], 0.1 * rise[1])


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

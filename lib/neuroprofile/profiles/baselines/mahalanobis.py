"""Squared Mahalanobis distance under the predicted class, alone or less that under all classes together.

Dead neurons make every covariance singular, so each is shrunk toward a multiple of the identity. That
leaves its eigenvectors alone, and one decomposition serves every shrinkage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from neuroprofile.profiles.baselines.common import (
    Candidates,
    TrainingClasses,
    read_rows,
    squared_lengths,
    unit_rows,
)
from neuroprofile.trace import Trace

SHRINKAGES = (0.01, 0.0001, 0.001, 0.1, 0.3, 0.6, 0.9)


class Spread:
    """A (neurons, neurons) covariance of at most this rank, kept as axes over the neurons that vary."""

    def __init__(self, covariance: np.ndarray, rank: int) -> None:
        varies = covariance.diagonal() > 0
        self.live, self.dead = np.flatnonzero(varies), np.flatnonzero(~varies)
        variances, axes = np.linalg.eigh(covariance[np.ix_(self.live, self.live)])
        kept = slice(max(0, len(self.live) - rank), None)
        self.variances, self.axes = np.maximum(variances[kept], 0), axes[:, kept].astype(np.float32)
        self.nbytes = sum(array.nbytes for array in (self.live, self.dead, self.variances, self.axes))

    def distances(self, offsets: np.ndarray, shrinkages: np.ndarray, target: float) -> np.ndarray:
        """(inputs, shrinkages), for `offsets` (inputs, neurons), shrinking toward the variance `target`."""
        live = offsets.take(self.live, axis=1)
        along = np.square(live @ self.axes, dtype=np.float64)
        elsewhere = squared_lengths(offsets.take(self.dead, axis=1)).astype(np.float64)
        if len(self.variances) < len(self.live):
            elsewhere += np.maximum(squared_lengths(live) - along.sum(axis=1), 0)
        floors = shrinkages * target
        return along @ (1 / (np.outer(self.variances, 1 - shrinkages) + floors)) + elsewhere[:, None] / floors


class ClassGaussians:
    """Each class's mean and covariance, the covariance tied across classes, and the Gaussian of all rows."""

    def __init__(self, train: Trace, labels: Any, *, unit_length: bool = False) -> None:
        start = perf_counter()
        self.classes, self.unit_length = TrainingClasses(train, labels), unit_length
        self.means: dict[int, np.ndarray] = {}
        self.spreads: dict[int, Spread] = {}
        within = np.zeros((self.classes.n_neurons,) * 2)
        for k, rows in self.classes.members.items():
            values = self._scaled(read_rows(train, rows))
            self.means[k] = values.mean(axis=0, dtype=np.float64).astype(np.float32)
            values -= self.means[k]
            scatter = (values.T @ values).astype(np.float64)
            self.spreads[k] = Spread(scatter / len(rows), len(rows) - 1)
            within += scatter / len(train)

        shares = np.array([len(rows) for rows in self.classes.members.values()]) / len(train)
        means = np.array(list(self.means.values()))
        self.overall_mean = (shares @ means).astype(np.float32)
        offsets = (means - self.overall_mean).astype(np.float64)
        total = within + (offsets.T * shares) @ offsets
        self.tied, self.overall = Spread(within, len(train) - len(means)), Spread(total, len(train) - 1)
        # One target for all classes, since a class of one row has no variance of its own to offer.
        self.target = float(within.diagonal().mean() or total.diagonal().mean() or 1)
        self.fit_seconds = perf_counter() - start

    def distances(self, trace: Trace, shrinkages: Sequence[float], *, tied: bool = False) -> np.ndarray:
        """(inputs, shrinkages), from the mean of the predicted class."""
        amounts = _checked(shrinkages)

        def from_class(k: int, values: np.ndarray) -> np.ndarray:
            spread = self.tied if tied else self.spreads[k]
            return spread.distances(self._scaled(values) - self.means[k], amounts, self.target)

        return self.classes.score_by_class(trace, from_class, len(amounts))

    def overall_distances(self, trace: Trace, shrinkages: Sequence[float]) -> np.ndarray:
        """(inputs, shrinkages), from the mean of all rows. Zero for an unseen class, to keep its score."""
        amounts = _checked(shrinkages)

        def from_all(_: int, values: np.ndarray) -> np.ndarray:
            return self.overall.distances(self._scaled(values) - self.overall_mean, amounts, self.target)

        return self.classes.score_by_class(trace, from_all, len(amounts)) * self.classes.seen(trace)[:, None]

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return unit_rows(values) if self.unit_length else values


@dataclass(frozen=True)
class Mahalanobis:
    gaussians: ClassGaussians
    shrinkage: float = SHRINKAGES[0]
    relative: bool = False
    tied: bool = False

    @property
    def name(self) -> str:
        return "relative_mahalanobis" if self.relative else "mahalanobis"

    @property
    def options(self) -> str:
        text = f"{'tied' if self.tied else 'per-class'} covariance, shrinkage {self.shrinkage:g}"
        return text + (", unit-length profiles" if self.gaussians.unit_length else "")

    @property
    def fit_seconds(self) -> float:
        return self.gaussians.fit_seconds

    @property
    def stored_bytes(self) -> int:
        fitted = self.gaussians
        needed: list[np.ndarray | Spread] = [*fitted.means.values()]
        needed += [fitted.tied] if self.tied else fitted.spreads.values()
        needed += [fitted.overall_mean, fitted.overall] if self.relative else []
        return sum(part.nbytes for part in needed)

    def score(self, trace: Trace) -> np.ndarray:
        scores = self.gaussians.distances(trace, [self.shrinkage], tied=self.tied)
        if self.relative:
            scores -= self.gaussians.overall_distances(trace, [self.shrinkage])
        return scores[:, 0]


def mahalanobis_candidates(train: Trace, labels: Any, design: Trace) -> Candidates:
    for unit_length in (False, True):
        gaussians = ClassGaussians(train, labels, unit_length=unit_length)
        own, tied = (gaussians.distances(design, SHRINKAGES, tied=choice) for choice in (False, True))
        overall = gaussians.overall_distances(design, SHRINKAGES)
        for i, shrinkage in enumerate(SHRINKAGES):
            yield Mahalanobis(gaussians, shrinkage), own[:, i]
            yield Mahalanobis(gaussians, shrinkage, relative=True, tied=True), tied[:, i] - overall[:, i]
            yield Mahalanobis(gaussians, shrinkage, relative=True), own[:, i] - overall[:, i]


def _checked(shrinkages: Sequence[float]) -> np.ndarray:
    if not all(0 < shrinkage <= 1 for shrinkage in shrinkages):
        raise ValueError(f"Shrinkage must be above 0 and at most 1, not {list(shrinkages)}.")
    return np.array(shrinkages, dtype=np.float64)

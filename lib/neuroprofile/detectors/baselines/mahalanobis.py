"""Squared Mahalanobis distance under the predicted class, alone or less that under all classes together.

Dead neurons make every covariance singular, so each is shrunk toward a multiple of the identity. That leaves
its principal axes alone, so one PCA serves every shrinkage, where `ShrunkCovariance` would invert for each.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from sklearn.preprocessing import normalize

from neuroprofile.checks import require_number
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.baselines.common import Baseline, TrainingClasses, principal_axes, squared_lengths
from neuroprofile.trace import Trace

SHRINKAGES = (0.01, 0.0001, 0.001, 0.1, 0.3, 0.6, 0.9)


class Spread:
    """The covariance of `centred` rows, of at most this rank, as axes over the neurons that vary."""

    def __init__(self, centred: np.ndarray, rank: int) -> None:
        varies = centred.any(axis=0)
        self.live, self.dead = np.flatnonzero(varies), np.flatnonzero(~varies)
        live = centred.take(self.live, axis=1) if len(self.dead) else centred
        variances, self.axes = principal_axes(live, min(rank, len(self.live)))
        self.variances = variances * (len(centred) - 1) / len(centred)

    def distances(self, offsets: np.ndarray, shrinkages: np.ndarray, target: float) -> np.ndarray:
        """(inputs, shrinkages), for `offsets` (inputs, neurons), shrinking toward the variance `target`."""
        live = offsets.take(self.live, axis=1)
        along = np.square(live @ self.axes, dtype=np.float64)
        elsewhere = squared_lengths(offsets.take(self.dead, axis=1)).astype(np.float64)
        if len(self.variances) < len(self.live):
            elsewhere += np.maximum(squared_lengths(live) - along.sum(axis=1), 0)
        floors = shrinkages * target
        return along @ (1 / (np.outer(self.variances, 1 - shrinkages) + floors)) + elsewhere[:, None] / floors


@dataclass
class Mahalanobis(Baseline):
    """With `tied`, all classes share one covariance."""

    unit_length: bool = False
    shrinkage: float = SHRINKAGES[0]
    relative: bool = False
    tied: bool = False

    @property
    def name(self) -> str:
        return "relative_mahalanobis" if self.relative else "mahalanobis"

    @property
    def options(self) -> str:
        text = f"{'tied' if self.tied else 'per-class'} covariance, shrinkage {self.shrinkage:g}"
        return text + (", unit-length profiles" if self.unit_length else "")

    @property
    def stored_bytes(self) -> int:
        used = self._kinds
        arrays = {
            id(a): a for kind in used for mean, s in self._gaussians[kind].values() for a in (mean, s.axes)
        }
        return sum(array.nbytes for array in arrays.values())

    def fit(self, trace: Trace, labels: Any) -> Self:
        self._classes = classes = TrainingClasses(trace, labels)
        centre, overall = self._of_all(trace)
        rows, means = classes.in_order(trace, self._scaled), {}
        for k, block in classes.blocks.items():
            means[k] = rows[block].mean(axis=0, dtype=np.float64).astype(np.float32)
            rows[block] -= means[k]
        tied = Spread(rows, len(rows) - len(means))
        self._gaussians = {
            "own": {k: (means[k], Spread(rows[b], len(rows[b]) - 1)) for k, b in classes.blocks.items()},
            "tied": {k: (mean, tied) for k, mean in means.items()},
            "overall": dict.fromkeys(means, (centre, overall)),
        }
        # One target for all classes, since a class of one row has no variance of its own to offer.
        self._target = (tied.variances.sum() or overall.variances.sum()) / classes.n_neurons or 1.0
        self._remembered = lru_cache(maxsize=3)(self._distances)  # the variants share this work
        return self

    def score(self, trace: Trace) -> np.ndarray:
        require_number("Shrinkage", self.shrinkage, above=0, at_most=1)
        amounts = SHRINKAGES if self.shrinkage in SHRINKAGES else (self.shrinkage,)
        own, *overall = (
            self._remembered(trace, kind, amounts)[:, amounts.index(self.shrinkage)] for kind in self._kinds
        )
        return np.where(own == UNSEEN, UNSEEN, own - sum(overall))

    def variants(self) -> Iterator[Self]:
        for shrinkage in SHRINKAGES:
            for relative, tied in ((False, False), (True, True), (True, False)):
                yield self.but(shrinkage=shrinkage, relative=relative, tied=tied)

    def _of_all(self, train: Trace) -> tuple[np.ndarray, Spread]:
        rows = self._classes.in_order(train, self._scaled)
        centre = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        rows -= centre  # a second copy would set the study's peak memory
        return centre, Spread(rows, len(rows) - 1)

    @property
    def _kinds(self) -> list[str]:
        return ["tied" if self.tied else "own"] + ["overall"] * self.relative

    def _distances(self, trace: Trace, kind: str, shrinkages: tuple[float, ...]) -> np.ndarray:
        def from_mean(k: int, values: np.ndarray) -> np.ndarray:
            mean, spread = self._gaussians[kind][k]
            return spread.distances(self._scaled(values) - mean, np.array(shrinkages), self._target)

        return self._classes.by_class(trace, from_mean, len(shrinkages))

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return normalize(values) if self.unit_length else values

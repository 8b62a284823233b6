"""Cosine distance to the k-th nearest training row, alone or combined with the logit gap."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from time import perf_counter

import numpy as np

from neuroprofile.profiles.baselines.common import Candidates
from neuroprofile.profiles.baselines.index import SCOPES, NeighbourIndex
from neuroprofile.profiles.conformal import UNSEEN
from neuroprofile.trace import Trace

KS = (10, 1, 5, 50)
WEIGHTS = (1.0, 0.1, 0.25, 0.5, 2.0, 4.0)
HEAD_STARTS = (None, 0.0, 1.0)
# Enough training rows for a mean and a deviation to about 3%, at a small part of the cost of all.
STANDARDISING_ROWS = 1000
# Keeps logarithms finite, at about the rounding error of a float32 cosine.
LOG_OFFSET = 1e-6


@dataclass(frozen=True)
class Standardiser:
    """A quantity, or its logarithm, in standard deviations from its mean on training data."""

    log: bool
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def fit(cls, values: np.ndarray, *, log: bool) -> "Standardiser":
        formed = cls(log)(values)
        return cls(log, float(formed.mean()), float(formed.std()) if np.ptp(formed) > 0 else 1.0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return ((np.log(values + LOG_OFFSET) if self.log else values) - self.mean) / self.deviation


@dataclass(frozen=True)
class Neighbours:
    """`scope` is "all" to search every training row, or "class" for those of the predicted class."""

    index: NeighbourIndex
    k: int = KS[0]
    scope: str = "all"
    name = "neighbours"

    @property
    def options(self) -> str:
        return f"k = {self.k} among {SCOPES[self.scope]}"

    @property
    def fit_seconds(self) -> float:
        return self.index.fit_seconds

    @property
    def stored_bytes(self) -> int:
        return self.index.directions.nbytes

    def score(self, trace: Trace) -> np.ndarray:
        return self.score_from(self.index.cosine_distances(trace, self.k, [self.scope]), trace)

    def score_from(self, found: Mapping[str, np.ndarray], trace: Trace) -> np.ndarray:
        """The score, given the result of a search that others may share."""
        return np.where(
            self.index.classes.seen(trace), self._of(found[self.scope][:, self.k - 1], trace), UNSEEN
        )

    def _of(self, distances: np.ndarray, trace: Trace) -> np.ndarray:
        return distances


@dataclass(frozen=True, kw_only=True)
class NeighboursGap(Neighbours):
    """The standardised neighbour distance, less `weight` times the standardised logit gap.

    With a `head_start` for the gap, their soft maximum replaces their sum, as it does in the monitor.
    """

    distance: Standardiser
    gap: Standardiser
    weight: float
    head_start: float | None = None
    standardising_seconds: float = 0.0
    name = "neighbours_gap"

    @property
    def options(self) -> str:
        distance, gap = ("log" if part.log else "raw" for part in (self.distance, self.gap))
        joined = "summed" if self.head_start is None else f"soft maximum with head start {self.head_start:g}"
        return f"{super().options}, {distance} distance, {gap} gap with weight {self.weight:g}, {joined}"

    @property
    def fit_seconds(self) -> float:
        return self.index.fit_seconds + self.standardising_seconds

    def _of(self, distances: np.ndarray, trace: Trace) -> np.ndarray:
        far, narrow = self.distance(distances), -self.weight * self.gap(trace.logit_gap)
        return far + narrow if self.head_start is None else np.logaddexp(far, narrow + self.head_start)


def neighbour_candidates(index: NeighbourIndex, train: Trace, design: Trace) -> Candidates:
    began = perf_counter()
    # The index is in class order, so even steps through it sample the classes in proportion.
    places = np.linspace(0, len(train), min(len(train), STANDARDISING_ROWS), endpoint=False, dtype=int)
    usual = index.left_out_distances(train, places, max(KS))
    gaps = [Standardiser.fit(train.logit_gap, log=log) for log in (False, True)]
    seconds = perf_counter() - began

    found = index.cosine_distances(design, max(KS), SCOPES)
    for scope, k in product(SCOPES, KS):
        distances = [Standardiser.fit(usual[scope][:, k - 1], log=log) for log in (False, True)]
        combined = [
            NeighboursGap(
                index,
                k,
                scope,
                distance=distance,
                gap=gap,
                weight=weight,
                head_start=start,
                standardising_seconds=seconds,
            )
            for distance, gap, weight, start in product(distances, gaps, WEIGHTS, HEAD_STARTS)
        ]
        for detector in (Neighbours(index, k, scope), *combined):
            yield detector, detector.score_from(found, design)

"""Cosine distance to the k-th nearest training row, alone or joined with the logit gap and earlier layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.preprocessing import normalize

from neuroprofile.arrays import batches
from neuroprofile.checks import require_choice, require_count
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.baselines.common import Baseline, TrainingClasses, squared_lengths
from neuroprofile.detectors.layer_stack import at_layer, further_layers
from neuroprofile.trace import Trace

SCOPES = {"all": "all training rows", "class": "the predicted class"}
KS = (10, 1, 5, 50)
WEIGHTS = (1.0, 0.1, 0.25, 0.5, 2.0, 4.0)
HEAD_STARTS = (None, 0.0, 1.0)
LAYER_WEIGHTS = (1.0, 0.5)
# Enough training rows for a mean and a deviation to about 3%, at a small part of the cost of all.
STANDARDISING_ROWS = 1000
# Keeps logarithms finite, at about the rounding error of a float32 cosine.
LOG_OFFSET = 1e-6
# BLAS needs some hundreds of inputs at a time to run at full speed against 60,000 rows.
PRODUCT_VALUES = 2**24


class Joining(NamedTuple):
    """The standardised distance, less `weight` times the standardised logit gap.

    With a `head_start` for the gap, their soft maximum replaces their sum, as it does in the monitor.
    """

    log_distance: bool
    log_gap: bool
    weight: float
    head_start: float | None

    def __str__(self) -> str:
        distance, gap = ("log" if log else "raw" for log in self[:2])
        joined = "summed" if self.head_start is None else f"soft maximum with head start {self.head_start:g}"
        return f"{distance} distance, {gap} gap with weight {self.weight:g}, {joined}"


@dataclass
class Neighbours(Baseline):
    """`scope` is "all" to search every training row, or "class" for those of the predicted class.

    With a `gap`, `layers` weighs the mean distance in earlier layers, within the class, against the profile's.
    """

    k: int = KS[0]
    scope: str = "all"
    gap: Joining | None = None
    layers: float = 0.0

    @property
    def name(self) -> str:
        return "neighbours" if not self.gap else "neighbours_layers" if self.layers else "neighbours_gap"

    @property
    def options(self) -> str:
        layers = f", earlier layers with weight {self.layers:g}" if self.layers else ""
        return f"k = {self.k} among {SCOPES[self.scope]}{layers}" + (f", {self.gap}" if self.gap else "")

    @property
    def stored_bytes(self) -> int:
        return self._rows.nbytes + sum(each.stored_bytes for each in self._earlier.values() if self.layers)

    def fit(self, trace: Trace, labels: Any) -> Self:
        require_count("k", self.k)
        require_choice("scope", self.scope, SCOPES)
        self._classes, self._depth = TrainingClasses(trace, labels), max(*KS, self.k)
        self._rows = self._classes.shared(trace)
        lengths = np.sqrt(squared_lengths(self._rows))
        self._to_unit = 1 / np.where(lengths > 0, lengths, 1)
        self._remembered = lru_cache(maxsize=2)(self._search)  # the variants share this work
        # Even steps through rows in class order sample the classes in proportion. Each passes over itself.
        places = np.linspace(0, len(trace), min(len(trace), STANDARDISING_ROWS), endpoint=False, dtype=int)
        own = {k: places[(places >= b.start) & (places < b.stop)] for k, b in self._classes.blocks.items()}
        self._usual_gaps = trace.logit_gap
        self._usual = {
            scope: np.vstack([self._nearest(self._rows[own[k]], k, scope)[:, 1:] for k in own])
            for scope in SCOPES
        }
        began = perf_counter()
        self._earlier = {
            name: Neighbours(self.k).fit(at_layer(trace, name), labels) for name in further_layers(trace)
        }
        self._seconds_on_earlier = perf_counter() - began
        self._remembered_earlier = lru_cache(maxsize=1)(self._search_earlier)
        return self

    def score(self, trace: Trace) -> np.ndarray:
        distances = self._remembered(trace, self.scope)[:, self.k - 1]
        if self.gap is None:
            return distances
        far = _standardised(distances, self._usual[self.scope][:, self.k - 1], self.gap.log_distance)
        if self.layers:
            earlier = [
                _standardised(
                    found[:, self.k - 1], each._usual["class"][:, self.k - 1], self.gap.log_distance
                )
                for each, found in zip(self._earlier.values(), self._remembered_earlier(trace), strict=True)
            ]
            far = (far + self.layers * np.mean(earlier, axis=0)) / np.hypot(1, self.layers)
        narrow = -self.gap.weight * _standardised(trace.logit_gap, self._usual_gaps, self.gap.log_gap)
        start = self.gap.head_start
        joined = far + narrow if start is None else np.logaddexp(far, narrow + start)
        return np.where(distances == UNSEEN, UNSEEN, joined)

    def variants(self) -> Iterator[Self]:
        joinings = [Joining(*each) for each in product((False, True), (False, True), WEIGHTS, HEAD_STARTS)]
        on_profile = max(0.0, self.fit_seconds - self._seconds_on_earlier)
        for scope, k, gap in product(SCOPES, KS, [None, *joinings]):
            yield self.but(k=k, scope=scope, gap=gap, layers=0.0, fit_seconds=on_profile)
            # Only logarithms put the distances of different layers on one scale.
            for weight in LAYER_WEIGHTS if self._earlier and gap and gap.log_distance else ():
                yield self.but(k=k, scope=scope, gap=gap, layers=weight)

    def _search_earlier(self, trace: Trace) -> list[np.ndarray]:
        return [each._search(at_layer(trace, name), "class") for name, each in self._earlier.items()]

    def _search(self, trace: Trace, scope: str) -> np.ndarray:
        return self._classes.by_class(
            trace, lambda k, values: self._nearest(values, k, scope), self._depth + 1
        )

    def _nearest(self, queries: np.ndarray, k: int, scope: str) -> np.ndarray:
        """(queries, depth + 1) distances, the nearest first. Where rows run out, the farthest repeats.

        scikit-learn's `NearestNeighbors` takes 1.6 to 4 times as long as this product, which would slow the
        study and overstate this rival's cost.
        """
        block = slice(None) if scope == "all" else self._classes.blocks[k]
        known = self._rows[block]
        count, found = min(self._depth + 1, len(known)), np.empty((len(queries), self._depth + 1))
        for part in batches((len(queries), len(known)), PRODUCT_VALUES):
            cosines = normalize(queries[part]) @ known.T
            cosines *= self._to_unit[block]
            cosines.partition(-count, axis=1)
            found[part, :count] = np.sort(np.maximum(1 - cosines[:, -count:], 0), axis=1)
            del cosines  # before the next is made
        found[:, count:] = found[:, count - 1 : count]
        return found


def _standardised(values: np.ndarray, usual: np.ndarray, log: bool) -> np.ndarray:
    """A quantity, or its logarithm, in standard deviations from its mean on training data."""
    values, usual = values.astype(np.float64), usual.astype(np.float64)
    if log:
        values, usual = np.log(values + LOG_OFFSET), np.log(usual + LOG_OFFSET)
    return (values - usual.mean()) / (usual.std() if np.ptp(usual) > 0 else 1.0)

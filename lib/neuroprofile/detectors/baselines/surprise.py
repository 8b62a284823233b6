"""The two kinds of surprise adequacy: by likelihood and by distance."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from neuroprofile.arrays import batches
from neuroprofile.detectors.baselines.common import (
    Baseline,
    TrainingClasses,
    principal_axes,
    read_rows,
    squared_lengths,
)
from neuroprofile.detectors.baselines.neighbours import PRODUCT_VALUES
from neuroprofile.trace import Trace

FEATURE_COUNTS = (300, 10, 50, None)
BANDWIDTHS = (1.0, 0.5, 2.0, 4.0)
# Variances under this share of the largest are within float32's rounding of zero.
NEGLIGIBLE_VARIANCE = 1e-7
# Smaller terms add nothing to a sum that holds a 1, and subnormal results are slow.
LOWEST_EXPONENT = -60
# Keeps the ratio finite where two classes share a row.
SMALLEST_MARGIN = 1e-12


class _Kernels:
    """One class's rows on its most varying neurons, whitened, so that the kernel has their covariance.

    scikit-learn's `KernelDensity` walks a tree, which in hundreds of dimensions is far slower than one product.
    """

    def __init__(self, values: np.ndarray, features: int | None) -> None:
        n = len(values)
        mean = values.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = values - mean
        variances = squared_lengths(centred.T)
        varying = int((variances > NEGLIGIBLE_VARIANCE * variances.max()).sum())
        if varying:
            # A covariance estimated from under two rows per neuron is mostly noise.
            self.neurons = np.argsort(-variances, kind="stable")[: min(features or varying, varying, n // 2)]
            centred = centred.take(self.neurons, axis=1)
            spreads, axes = principal_axes(centred, len(self.neurons))
            spreads = np.maximum(spreads, NEGLIGIBLE_VARIANCE * spreads[0])
        else:
            # Equal rows have no covariance, so a unit kernel on every neuron stands in.
            self.neurons, spreads, axes = np.arange(len(mean)), np.ones(len(mean)), np.eye(len(mean))
        self.mean, self.whitener = mean[self.neurons], (axes / np.sqrt(spreads)).astype(np.float32)
        self.points = centred @ self.whitener
        self.half_squares = squared_lengths(self.points) / 2
        self.scotts_factor = n ** (-1 / (len(self.neurons) + 4))
        self.log_volume = np.log(n) + np.log(2 * np.pi * spreads).sum() / 2

    def surprise(self, values: np.ndarray, bandwidth: float) -> np.ndarray:
        queries = (values.take(self.neurons, axis=1) - self.mean) @ self.whitener
        width = bandwidth * self.scotts_factor
        # Measured from each input's nearest point, so that the sum of kernels never underflows.
        kernels = queries @ self.points.T
        kernels -= self.half_squares
        best = kernels.max(axis=1)
        kernels -= best[:, None]
        np.maximum(np.divide(kernels, width**2, out=kernels), LOWEST_EXPONENT, out=kernels)
        log_sum = np.log(np.exp(kernels, out=kernels).sum(axis=1), dtype=np.float64)
        nearest = squared_lengths(queries.astype(np.float64)) / 2 - best
        return nearest / width**2 - log_sum + self.log_volume + len(self.neurons) * np.log(width)


@dataclass
class LikelihoodSurprise(Baseline):
    """Minus the log of the predicted class's kernel density, on at most `features` neurons, or all that vary.

    `bandwidth` is a multiple of Scott's.
    """

    features: int | None = FEATURE_COUNTS[0]
    bandwidth: float = BANDWIDTHS[0]
    name = "likelihood_surprise"

    @property
    def options(self) -> str:
        neurons = f"up to {self.features}" if self.features else "all varying"
        return f"{neurons} neurons, {self.bandwidth:g} x Scott's bandwidth"

    @property
    def stored_bytes(self) -> int:
        return sum(each.points.nbytes + each.whitener.nbytes for each in self._kernels.values())

    def fit(self, trace: Trace, labels: Any) -> Self:
        self._classes = TrainingClasses(trace, labels)
        members = self._classes.members
        self._kernels = {k: _Kernels(read_rows(trace, members[k]), self.features) for k in members}
        return self

    def score(self, trace: Trace) -> np.ndarray:
        return self._classes.by_class(trace, lambda k, x: self._kernels[k].surprise(x, self.bandwidth))[:, 0]

    def variants(self) -> Iterator[Self]:
        return (self.but(bandwidth=bandwidth) for bandwidth in BANDWIDTHS)


class DistanceSurprise(Baseline):
    """The way to the nearest training row of the predicted class, over that row's way to another class.

    That second way, the row's margin, is found when first needed and then remembered.
    """

    name = "distance_surprise"

    @property
    def stored_bytes(self) -> int:
        return self._rows.nbytes + self.margins.nbytes

    def fit(self, trace: Trace, labels: Any) -> Self:
        self._classes = TrainingClasses(trace, labels)
        self._rows = self._classes.shared(trace)
        # With a single class there is no margin to measure, and the plain distance remains.
        self.margins = np.full(len(trace), np.nan if len(self._classes.blocks) > 1 else 1.0)
        return self

    def score(self, trace: Trace) -> np.ndarray:
        return self._classes.by_class(trace, self._surprise)[:, 0]

    def _surprise(self, k: int, values: np.ndarray) -> np.ndarray:
        block = self._classes.blocks[k]
        places, distances = _nearest(values, self._rows[block])
        places += block.start
        if len(unknown := np.unique(places[np.isnan(self.margins[places])])):
            others = filter(len, (self._rows[: block.start], self._rows[block.stop :]))
            margins = np.min([_nearest(self._rows[unknown], rows)[1] for rows in others], axis=0)
            self.margins[unknown] = np.maximum(margins, SMALLEST_MARGIN)
        return distances / self.margins[places]


def _nearest(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's `pairwise_distances_argmin` works in float64, and takes twice as long as this product."""
    places, half_squares = np.empty(len(values), np.intp), squared_lengths(rows) / 2
    for part in batches((len(values), len(rows)), PRODUCT_VALUES):
        closeness = values[part] @ rows.T
        closeness -= half_squares
        places[part] = closeness.argmax(axis=1)
        del closeness  # before the next is made
    # That expansion loses small distances to rounding, so the winner's is taken directly.
    return places, np.linalg.norm(values - rows[places], axis=1)

"""Likelihood-based surprise: minus the log of a Gaussian kernel density of the predicted class."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from neuroprofile.profiles.baselines.common import Candidates, TrainingClasses, read_rows, squared_lengths
from neuroprofile.trace import Trace

FEATURE_COUNTS = (300, 10, 50, None)
BANDWIDTHS = (1.0, 0.5, 2.0, 4.0)
# Variances under this share of the largest are within float32's rounding of zero.
NEGLIGIBLE_VARIANCE = 1e-7
# Smaller terms add nothing to a sum that holds a 1, and subnormal results are slow.
LOWEST_EXPONENT = -60


class KernelDensity:
    """One class's rows on its most varying neurons, whitened, so that the kernel has their covariance."""

    def __init__(self, values: np.ndarray, features: int | None) -> None:
        n = len(values)
        mean = values.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = values - mean
        variances = np.einsum("ij,ij->j", centred, centred)
        varying = int((variances > NEGLIGIBLE_VARIANCE * variances.max()).sum())
        if varying:
            # A covariance estimated from under two rows per neuron is mostly noise.
            self.neurons = np.argsort(-variances, kind="stable")[: min(features or varying, varying, n // 2)]
            centred = centred.take(self.neurons, axis=1)
            spreads, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64) / (n - 1))
            spreads = np.maximum(spreads, NEGLIGIBLE_VARIANCE * spreads[-1])
        else:
            # Equal rows have no covariance, so a unit kernel on every neuron stands in.
            self.neurons, spreads, axes = np.arange(len(mean)), np.ones(len(mean)), np.eye(len(mean))
        self.mean, self.whitener = mean[self.neurons], (axes / np.sqrt(spreads)).astype(np.float32)
        self.points = centred @ self.whitener
        self.half_squares = squared_lengths(self.points) / 2
        self.scotts_factor = n ** (-1 / (len(self.neurons) + 4))
        self.log_volume = np.log(n) + np.log(2 * np.pi * spreads).sum() / 2
        kept = (self.neurons, self.mean, self.whitener, self.points, self.half_squares)
        self.nbytes = sum(array.nbytes for array in kept)

    def surprise(self, values: np.ndarray, bandwidths: Sequence[float]) -> np.ndarray:
        """(inputs, bandwidths), each bandwidth being a multiple of Scott's."""
        queries = (values.take(self.neurons, axis=1) - self.mean) @ self.whitener
        # Measured from each input's nearest point, so that the sum of kernels never underflows.
        closeness = queries @ self.points.T
        closeness -= self.half_squares
        best = closeness.max(axis=1)
        closeness -= best[:, None]
        nearest = squared_lengths(queries.astype(np.float64)) / 2 - best

        scores, kernels = [], np.empty_like(closeness)
        for bandwidth in bandwidths:
            width = bandwidth * self.scotts_factor
            np.maximum(np.divide(closeness, width**2, out=kernels), LOWEST_EXPONENT, out=kernels)
            log_sum = np.log(np.exp(kernels, out=kernels).sum(axis=1), dtype=np.float64)
            scores.append(nearest / width**2 - log_sum + self.log_volume + len(self.neurons) * np.log(width))
        return np.column_stack(scores)


class ClassDensities:
    """A density for each class, on at most `features` neurons; on all that vary if that is None."""

    def __init__(self, train: Trace, labels: Any, *, features: int | None) -> None:
        start = perf_counter()
        self.classes, self.features = TrainingClasses(train, labels), features
        self.densities = {
            k: KernelDensity(read_rows(train, rows), features) for k, rows in self.classes.members.items()
        }
        self.fit_seconds = perf_counter() - start

    def surprise(self, trace: Trace, bandwidths: Sequence[float]) -> np.ndarray:
        """(inputs, bandwidths), under the predicted class."""
        return self.classes.score_by_class(
            trace, lambda k, values: self.densities[k].surprise(values, bandwidths), len(bandwidths)
        )


@dataclass(frozen=True)
class LikelihoodSurprise:
    fitted: ClassDensities
    bandwidth: float = BANDWIDTHS[0]
    name = "likelihood_surprise"

    @property
    def options(self) -> str:
        neurons = f"up to {self.fitted.features}" if self.fitted.features else "all varying"
        return f"{neurons} neurons, {self.bandwidth:g} x Scott's bandwidth"

    @property
    def fit_seconds(self) -> float:
        return self.fitted.fit_seconds

    @property
    def stored_bytes(self) -> int:
        return sum(density.nbytes for density in self.fitted.densities.values())

    def score(self, trace: Trace) -> np.ndarray:
        return self.fitted.surprise(trace, [self.bandwidth])[:, 0]


def likelihood_candidates(train: Trace, labels: Any, design: Trace) -> Candidates:
    for features in FEATURE_COUNTS:
        # A limit that the layer never reaches would repeat the work done for no limit.
        if features is None or features < train.activations.shape[1]:
            fitted = ClassDensities(train, labels, features=features)
            for bandwidth, scores in zip(BANDWIDTHS, fitted.surprise(design, BANDWIDTHS).T, strict=True):
                yield LikelihoodSurprise(fitted, bandwidth), scores

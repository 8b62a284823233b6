"""A Gaussian for each class in one layer, all with the same covariance."""

from typing import NamedTuple

import numpy as np
from scipy import sparse


class Gaussians(NamedTuple):
    """`whitening` is (features, features), and `means` (classes, features), already whitened."""

    whitening: np.ndarray
    means: np.ndarray

    @classmethod
    def fit(cls, counts: np.ndarray, sums: np.ndarray, squares: np.ndarray, ridge: np.ndarray) -> "Gaussians":
        """From each class's count and sum, and the sum of outer products. `ridge` is added to the variances."""
        own = sums / np.maximum(counts, 1)[:, None]
        within = (squares - sums.T @ own) / max(1, counts.sum() - np.count_nonzero(counts))
        variances, axes = np.linalg.eigh(within + np.diag(ridge))
        whitening = axes / np.sqrt(np.maximum(variances, ridge.min()))
        # One imaginary input at the overall mean gives a rare or absent class a mean too.
        means = (sums + sums.sum(axis=0) / max(1, counts.sum())) / (counts + 1)[:, None]
        return cls(whitening.astype(np.float32), (means @ whitening).astype(np.float32))

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Squared Mahalanobis distances, (inputs, classes)."""
        white = features @ self.whitening
        lengths = np.einsum("ij,ij->i", white, white)[:, None]
        return np.maximum(lengths - 2 * white @ self.means.T + (self.means**2).sum(axis=1), 0)


def class_sums(features: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    members = (np.ones(len(labels), features.dtype), (labels, np.arange(len(labels))))
    return (sparse.csr_array(members, shape=(n_classes, len(labels))) @ features).astype(np.float64)


def narrowing(width: int, most: int, seed: int) -> np.ndarray:
    """A projection of a wide layer to `most` features, or an empty array if it is narrow enough.

    It is random, since directions chosen on few images would make those look more usual than new ones.
    """
    if width <= most:
        return np.empty((0, 0), np.float32)
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((width, most)))[0].astype(np.float32)


def narrowed(features: np.ndarray, projection: np.ndarray) -> np.ndarray:
    return features @ projection if projection.size else features


def rooted(values: np.ndarray) -> np.ndarray:
    """Activations have long tails, which the root brings nearer to a Gaussian's."""
    values = np.asarray(values, np.float32)
    return np.copysign(np.sqrt(abs(values)), values)

"""The two surprise adequacy scores, which compare an input's activations with those of the training inputs.

Kim, Feldt and Yoo, "Guiding Deep Learning System Testing Using Surprise Adequacy", ICSE 2019.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import logsumexp
from sklearn.metrics import pairwise_distances_argmin_min, pairwise_distances_chunked

from neuroprofile.study.baselines.base import Baseline, class_slices, covariance_of, score_by_class, variants
from neuroprofile.trace import Trace

BANDWIDTHS = (1, 0.5, 2, 4)  # the multiples of Scott's bandwidth that tuning tries
NEGLIGIBLE_VARIANCE = 1e-7  # as a share of the largest variance: about the precision of float32
WORKING_MEMORY = 16  # MiB of pairwise distances at a time
LEAST_MARGIN = 1e-12  # avoids a division by zero where two classes share a training input


def fit_likelihood_surprise(train: Trace, labels: np.ndarray, features: int | None) -> Iterator[Baseline]:
    """Likelihood-based surprise adequacy (LSA): -log f_c(x).

    f_c is a Gaussian kernel density estimate from the training activations of the predicted class c. It reads
    the `features` neurons that vary most in the class. With None, it reads all that vary.
    """
    densities = {}
    for label, members in class_slices(labels).items():
        densities[label] = _KernelDensity(train.activations[members], features)

    def score(trace: Trace, bandwidth: float) -> np.ndarray:
        def surprise(label: int, activations: np.ndarray) -> np.ndarray:
            return densities[label].negative_log_density(activations, bandwidth)

        return score_by_class(trace, densities, surprise)[:, 0]

    size = sum(density.points.nbytes + density.whitener.nbytes for density in densities.values())
    yield from variants(
        "likelihood_surprise", score, {"bandwidth": BANDWIDTHS}, stored_bytes=size, features=features or "all"
    )


class _KernelDensity:
    """A Gaussian kernel density estimate from n `rows` (n, neurons), on d of their neurons.

    f(x) = mean_i N(x; x_i, h^2 S), where S is the rows' covariance. Scott's rule gives h = n^(-1 / (d + 4)), as in
    `scipy.stats.gaussian_kde`. That class needs a regular S, and scikit-learn's `KernelDensity` walks a tree, which
    is too slow in hundreds of dimensions.
    """

    def __init__(self, rows: np.ndarray, features: int | None) -> None:
        n_rows = len(rows)
        variances = rows.var(axis=0, dtype=float)
        n_varying = (variances > NEGLIGIBLE_VARIANCE * variances.max()).sum()
        # A covariance from fewer than two rows per neuron is mostly noise.
        n_kept = min(features or n_rows, n_varying, n_rows // 2)
        if n_kept == 0:  # the rows are all equal
            n_kept = len(variances)
        self.neurons = np.argsort(-variances, kind="stable")[:n_kept]
        self.mean = rows.mean(axis=0, dtype=float).astype(np.float32)[self.neurons]
        centred = rows[:, self.neurons] - self.mean

        if n_varying:
            eigenvalues, axes = covariance_of(centred, ddof=1)
            eigenvalues = eigenvalues.clip(NEGLIGIBLE_VARIANCE * eigenvalues[0])
        else:
            eigenvalues = np.ones(n_kept)
            axes = np.eye(n_kept)
        # After whitening, S is the identity, and the kernel depends only on the Euclidean distance.
        self.whitener = (axes / np.sqrt(eigenvalues)).astype(np.float32)
        self.points = centred @ self.whitener
        self.scotts_bandwidth = n_rows ** (-1 / (len(self.neurons) + 4))
        self.log_normaliser = np.log(n_rows) + np.log(2 * np.pi * eigenvalues).sum() / 2

    def negative_log_density(self, activations: np.ndarray, bandwidth: float) -> np.ndarray:
        """(inputs,): -log f(x), where h is `bandwidth` times Scott's."""
        queries = (activations[:, self.neurons] - self.mean) @ self.whitener
        width = bandwidth * self.scotts_bandwidth
        chunks = pairwise_distances_chunked(queries, self.points, working_memory=WORKING_MEMORY, squared=True)
        log_sums = np.concatenate([logsumexp(squares / (-2 * width**2), axis=1) for squares in chunks])
        return self.log_normaliser + len(self.neurons) * np.log(width) - log_sums


def fit_distance_surprise(train: Trace, labels: np.ndarray) -> Iterator[Baseline]:
    """Distance-based surprise adequacy (DSA): |x - a| / |a - b|.

    a is the training input of the predicted class that is nearest to x, and b is the training input of any other
    class that is nearest to a. We call |a - b| the margin of a. With one class alone, every margin is 1.
    """
    rows = train.activations
    slices = class_slices(labels)
    # Finding every margin would compare all pairs of training inputs, so each is found when it is first needed.
    margins = np.full(len(rows), np.nan if len(slices) > 1 else 1.0)

    def surprise(label: int, activations: np.ndarray) -> np.ndarray:
        members = slices[label]
        nearest_in_class, distances = pairwise_distances_argmin_min(activations, rows[members])
        nearest = members.start + nearest_in_class
        unknown = np.unique(nearest[np.isnan(margins[nearest])])
        if len(unknown):
            margins[unknown] = _distance_to_other_classes(rows[unknown], rows, members)
        return distances / margins[nearest].clip(LEAST_MARGIN)

    def score(trace: Trace) -> np.ndarray:
        return score_by_class(trace, slices, surprise)[:, 0]

    yield Baseline(name="distance_surprise", score=score, stored_bytes=rows.nbytes)


def _distance_to_other_classes(queries: np.ndarray, rows: np.ndarray, own_class: slice) -> np.ndarray:
    """(queries,): the distance to the nearest of the `rows` before or after the slice `own_class`."""
    nearest = []
    for others in (rows[: own_class.start], rows[own_class.stop :]):
        if len(others):
            _, distances = pairwise_distances_argmin_min(queries, others)
            nearest.append(distances)
    return np.min(nearest, axis=0)

"""A permutation p-value for the Epps-Singleton statistic, whose chi-square law fails on a small sample.

The statistic compares the means of four waves of the values, scaled by the pooled interquartile range.
Relabelling changes neither, so a draw costs one sum over the smaller group.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import iqr

from neuroprofile.arrays import batches

FREQUENCIES = np.array([0.4, 0.8])
WAVES = 2 * len(FREQUENCIES)
PAIRS = np.triu_indices(WAVES)
# Just above the rounding error of a wave's variance, so that tied data still give a solvable system.
RIDGE = 1e-13
# Equal splits of tied data differ by rounding, and must count as equally extreme.
TIE_TOLERANCE = 1e-7


class SplitStatistic:
    """The Epps-Singleton statistic for any split of pooled values whose interquartile range is not zero."""

    def __init__(self, pooled: np.ndarray) -> None:
        angles = np.outer((pooled - np.median(pooled)) / (iqr(pooled) / 2), FREQUENCIES)
        waves = np.hstack([np.cos(angles), np.sin(angles)])
        waves -= waves.mean(axis=0)
        self.terms = np.hstack([waves, waves[:, PAIRS[0]] * waves[:, PAIRS[1]]])
        self.totals = self.terms.sum(axis=0)

    def __call__(self, members: np.ndarray) -> np.ndarray:
        """(splits,) statistics, for `members` (splits, size): the positions of one group's values."""
        splits, size = members.shape
        n = len(self.terms)
        rest = n - size
        starts = np.arange(splits + 1) * size
        sums = csr_array((np.ones(members.size), members.ravel(), starts), shape=(splits, n)) @ self.terms
        mean, error = _mean_and_its_covariance(sums, size)
        rest_mean, rest_error = _mean_and_its_covariance(self.totals - sums, rest)
        gap = mean - rest_mean
        statistic = (gap * np.linalg.solve(error + rest_error, gap[..., None])[..., 0]).sum(axis=1)
        if max(size, rest) < 25:  # Epps and Singleton's small-sample factor, where SciPy applies it
            statistic /= 1 + n**-0.45 + 10.1 * (size**-1.7 + rest**-1.7)
        return statistic


def permutation_p_value(a: np.ndarray, b: np.ndarray, *, draws: int, seed: int) -> float:
    """The share of splits, among the observed one and `draws` random ones, that are at least as extreme."""
    smaller, larger = sorted((a, b), key=len)
    size, n = len(smaller), len(a) + len(b)
    statistic = SplitStatistic(np.concatenate([np.sort(smaller), np.sort(larger)]))
    observed = statistic(np.arange(size)[None])[0]
    threshold = observed - TIE_TOLERANCE * max(observed, 1)
    generator = np.random.default_rng(seed)
    as_extreme = 0
    for part in batches((draws, size), 2**19):
        members = [generator.choice(n, size, replace=False, shuffle=False) for _ in range(draws)[part]]
        as_extreme += int((statistic(np.array(members)) >= threshold).sum())
    return (1 + as_extreme) / (1 + draws)


def _mean_and_its_covariance(sums: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """(splits, waves) and (splits, waves, waves), from a group's sums of waves and of their products."""
    mean = sums[:, :WAVES] / size
    products = np.empty((len(sums), WAVES, WAVES))
    products[:, PAIRS[0], PAIRS[1]] = products[:, PAIRS[1], PAIRS[0]] = sums[:, WAVES:] / size
    return mean, (products - mean[:, :, None] * mean[:, None, :] + RIDGE * np.eye(WAVES)) / size

"""Tests of whether two samples share a distribution, reported together with their effect sizes.

The main test is Epps and Singleton's (1986), which compares the samples' empirical characteristic functions.
Its chi-square approximation fails on a small sample, so there its p-value comes from permutations.
"""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from neuroprofile.arrays import batches
from neuroprofile.display import Summarised
from neuroprofile.stats.effect_sizes import as_sample, cliffs_delta, cohens_d, delta_interval, delta_size

DRAWS = 1999  # permutations; with the observed split that makes 2,000, so the smallest p-value is 0.0005
PERMUTE_UNDER = 2000  # values in the smaller sample, under which the chi-square p-value is not trusted
AD_FLOOR = 0.001  # SciPy's table for the Anderson-Darling test has no lower p-value
AD_CAP = 0.25  # nor a higher one
EXACT_RANKSUM_UP_TO = 200  # values in a sample; beyond this the exact null distribution is slow to build
FREQUENCIES = np.array([0.4, 0.8])  # at which the characteristic functions are compared, as in SciPy
WAVES = 2 * len(FREQUENCIES)  # a cosine and a sine for each frequency; also the test's degrees of freedom
RIDGE = 1e-13  # just above the rounding error of a wave's variance, so that tied data give a solvable system
TIE_TOLERANCE = 1e-7  # equal splits of tied data differ by rounding, and must count as equally extreme
PERMUTATION_BATCH_VALUES = 2**19  # indices that are drawn at once, which is 4 MiB

# The row and the column of each distinct entry in the waves' covariance matrix.
_ROWS, _COLUMNS = np.triu_indices(WAVES)
# The start of each warning of SciPy's that bears on a result, and the note that replaces it.
_NOTES = {
    "Estimated covariance": "Epps-Singleton's covariance is singular, so its chi-square p is unreliable.",
    "p-value floored": f"Anderson-Darling's p is at most {AD_FLOOR}.",
    "p-value capped": f"Anderson-Darling's p is at least {AD_CAP}.",
    "ks_2samp: Exact calculation": "Kolmogorov-Smirnov's p is asymptotic.",
}


@dataclass(frozen=True, repr=False)
class Comparison(Summarised):
    """What `compare` found. A figure that the samples cannot give is NaN, and `note` says why.

    Attributes:
        n_train, n_other: the sizes of the samples.
        es_statistic, es_p: the Epps-Singleton statistic, and its p-value by the chi-square approximation.
        es_p_valid: the p-value to decide by. It comes from permutations if a sample is small.
        ks_p: the p-value of the Kolmogorov-Smirnov test.
        ad_p: that of the Anderson-Darling test, clipped to the range from 0.001 to 0.25.
        ranksum_p: that of the Wilcoxon rank-sum test, corrected for ties.
        cliffs_delta, delta_low, delta_high: Cliff's delta and its 95% interval. Negative if `other` is larger.
        size: the conventional word for that delta, from "negligible" to "large".
        cohens_d: Cohen's d, with the same sign convention.
    """

    n_train: int
    n_other: int
    es_statistic: float = math.nan
    es_p: float = math.nan
    es_p_valid: float = math.nan
    ks_p: float = math.nan
    ad_p: float = math.nan
    ranksum_p: float = math.nan
    cliffs_delta: float = math.nan
    delta_low: float = math.nan
    delta_high: float = math.nan
    size: str = ""
    cohens_d: float = math.nan
    note: str = ""

    def _summary(self) -> dict[str, str]:
        delta = f"{self.cliffs_delta:.3f} ({self.size})"
        if not math.isnan(self.delta_low):
            delta += f", 95% interval {self.delta_low:.3f} to {self.delta_high:.3f}"
        method = "by permutation" if min(self.n_train, self.n_other) < PERMUTE_UNDER else "by chi-square"
        ad_relation = {AD_FLOOR: "<=", AD_CAP: ">="}.get(self.ad_p, "=")
        figures = [
            ("Cliff's delta", self.cliffs_delta, delta),
            ("Cohen's d", self.cohens_d, f"{self.cohens_d:.3f}"),
            ("Epps-Singleton", self.es_p_valid, f"p = {self.es_p_valid:.2g} {method}"),
            ("Kolmogorov-Smirnov", self.ks_p, f"p = {self.ks_p:.2g}"),
            ("Anderson-Darling", self.ad_p, f"p {ad_relation} {self.ad_p:.2g}"),
            ("rank-sum", self.ranksum_p, f"p = {self.ranksum_p:.2g}"),
        ]
        facts = {"sizes": f"{self.n_train:,} against {self.n_other:,}"}
        for name, value, text in figures:
            if not math.isnan(value):
                facts[name] = text
        if self.note:
            facts["note"] = self.note
        return facts


def compare(train: ArrayLike, other: ArrayLike, *, seed: int = 0, draws: int = DRAWS) -> Comparison:
    """Test whether two independent samples share a distribution, and measure how far apart they lie.

    Args:
        train: a flat sample of finite numbers, such as the distances of training images.
        other: another, of any size.
        seed: for the permutations.
        draws: the number of permutations, which are used if a sample has under 2,000 values. `es_p_valid`
            cannot then fall under 1 / (draws + 1).

    Returns:
        The p-values of four tests, and two effect sizes.

    Example:
        >>> from neuroprofile import compare
        >>> result = compare(range(50), range(25, 75))
        >>> result.cliffs_delta, result.size, result.es_p_valid < 0.05
        (-0.75, 'large', True)
    """
    a = as_sample(train, "The training values")
    b = as_sample(other, "The other values")
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}.")
    if len(a) == 0 or len(b) == 0:
        return Comparison(
            n_train=len(a), n_other=len(b), note="A sample is empty, so nothing can be compared."
        )

    all_equal = min(a.min(), b.min()) == max(a.max(), b.max())
    with warnings.catch_warnings(record=True, action="always") as caught:
        tests, notes = ({}, []) if all_equal else _tests_of_varying_samples(a, b, draws=draws, seed=seed)
        tests["ks_p"] = float(scipy.stats.ks_2samp(a, b).pvalue)
    for warning in caught:
        notes += [note for start, note in _NOTES.items() if str(warning.message).startswith(start)]

    d = cohens_d(a, b)
    if all_equal:
        notes.append("All values are equal, which rules out Cohen's d and all tests but Kolmogorov-Smirnov.")
    elif math.isnan(d):
        notes.append("Cohen's d needs a sample that varies.")
    delta = cliffs_delta(a, b)
    delta_low, delta_high = delta_interval(a, b)
    if math.isnan(delta_low):
        notes.append("Delta's interval needs 2 values in each sample.")
    return Comparison(
        n_train=len(a),
        n_other=len(b),
        cliffs_delta=delta,
        delta_low=delta_low,
        delta_high=delta_high,
        size=delta_size(delta),
        cohens_d=d,
        note=" ".join(notes),
        **tests,
    )


def _tests_of_varying_samples(
    a: np.ndarray, b: np.ndarray, *, draws: int, seed: int
) -> tuple[dict[str, float], list[str]]:
    """The tests that need two different values, by the fields of `Comparison`, and a note on each that is skipped."""
    tests = {}
    notes = []
    # Mann and Whitney's form of the rank-sum test, because `scipy.stats.ranksums` does not correct for ties.
    method = "auto" if max(len(a), len(b)) <= EXACT_RANKSUM_UP_TO else "asymptotic"
    tests["ranksum_p"] = float(scipy.stats.mannwhitneyu(a, b, method=method).pvalue)

    smaller_size = min(len(a), len(b))
    if smaller_size < 5:
        notes.append("Epps-Singleton needs 5 values in each sample.")
    elif scipy.stats.iqr(np.concatenate([a, b])) == 0:
        notes.append("Epps-Singleton needs an interquartile range above zero.")
    elif np.ptp(a) == np.ptp(b) == 0:
        notes.append("Epps-Singleton needs a sample that varies.")
    else:
        result = scipy.stats.epps_singleton_2samp(a, b)
        tests["es_statistic"] = float(result.statistic)
        tests["es_p"] = tests["es_p_valid"] = float(result.pvalue)
        if smaller_size < PERMUTE_UNDER:
            tests["es_p_valid"] = permutation_p_value(a, b, draws=draws, seed=seed)

    if len(a) + len(b) < 4:
        notes.append("Anderson-Darling needs 4 values in all.")
    else:
        tests["ad_p"] = float(np.clip(scipy.stats.anderson_ksamp([a, b]).pvalue, AD_FLOOR, AD_CAP))
    return tests, notes


def permutation_p_value(a: np.ndarray, b: np.ndarray, *, draws: int, seed: int) -> float:
    """The Epps-Singleton p-value from `draws` random splits of the pooled values.

    It is (1 + the splits whose statistic is at least the observed one) / (1 + draws), which is valid at any
    sample size if the values are exchangeable (Phipson and Smyth, 2010).
    """
    smaller, larger = sorted((a, b), key=len)
    size = len(smaller)
    # Sorting makes the result independent of the order of the values.
    pooled = np.concatenate([np.sort(smaller), np.sort(larger)])
    statistic = SplitStatistic(pooled)
    (observed,) = statistic(np.arange(size)[None])
    threshold = observed - TIE_TOLERANCE * max(observed, 1)

    generator = np.random.default_rng(seed)
    n_as_extreme = 0
    for part in batches((draws, size), PERMUTATION_BATCH_VALUES):
        splits = [
            generator.choice(len(pooled), size, replace=False, shuffle=False) for _ in range(draws)[part]
        ]
        n_as_extreme += int((statistic(np.array(splits)) >= threshold).sum())
    return (1 + n_as_extreme) / (1 + draws)


class SplitStatistic:
    """The Epps-Singleton statistic for any split of `pooled` values into two groups.

    Each value x, in units of half the interquartile range, gives four *waves*: cos(t x) and sin(t x) at two
    frequencies t. The statistic is g' S^-1 g, where g is the difference of the groups' mean waves and S is the
    covariance of g. The waves do not depend on the split, so each split costs only one sum over one group.
    The interquartile range must not be zero.
    """

    def __init__(self, pooled: np.ndarray) -> None:
        scaled = (pooled - np.median(pooled)) / (scipy.stats.iqr(pooled) / 2)
        angles = np.outer(scaled, FREQUENCIES)
        waves = np.hstack([np.cos(angles), np.sin(angles)])
        waves -= waves.mean(axis=0)
        # A row for each value: its waves, and then their pairwise products.
        self._terms = np.hstack([waves, waves[:, _ROWS] * waves[:, _COLUMNS]])
        self._totals = self._terms.sum(axis=0)

    def __call__(self, members: np.ndarray) -> np.ndarray:
        """The statistics (splits,). Each row of `members` (splits, size) has the positions of one group's values."""
        n_splits, size = members.shape
        n = len(self._terms)
        other_size = n - size
        row_starts = np.arange(n_splits + 1) * size
        membership = scipy.sparse.csr_array(
            (np.ones(members.size), members.ravel(), row_starts), (n_splits, n)
        )
        sums = membership @ self._terms

        mean, covariance = _mean_and_its_covariance(sums, size)
        other_mean, other_covariance = _mean_and_its_covariance(self._totals - sums, other_size)
        gap = mean - other_mean
        solved = np.linalg.solve(covariance + other_covariance, gap[..., None])[..., 0]
        statistic = (gap * solved).sum(axis=1)
        if max(size, other_size) < 25:  # Epps and Singleton's small-sample correction, where SciPy applies it
            statistic /= 1 + n**-0.45 + 10.1 * (size**-1.7 + other_size**-1.7)
        return statistic


def _mean_and_its_covariance(sums: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A group's mean waves (splits, waves) and their covariance (splits, waves, waves), from its summed terms."""
    moments = sums / size
    mean = moments[:, :WAVES]
    products = np.empty((len(sums), WAVES, WAVES))
    products[:, _ROWS, _COLUMNS] = products[:, _COLUMNS, _ROWS] = moments[:, WAVES:]
    covariance = products - mean[:, :, None] * mean[:, None, :] + RIDGE * np.eye(WAVES)
    return mean, covariance / size

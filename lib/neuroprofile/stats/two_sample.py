"""The tests of whether two samples share a distribution.

Epps-Singleton's chi-square law fails on a small sample, so there its p-value comes from permutations.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from neuroprofile.arrays import batches
from neuroprofile.display import Summarised
from neuroprofile.stats.effect_sizes import as_sample, cliffs_delta, cohens_d, delta_interval, delta_size

DRAWS, PERMUTE_UNDER = 1999, 2000
AD_FLOOR, AD_CAP = 0.001, 0.25
EXACT_RANKSUM_UP_TO = 200  # beyond this size the exact law is slow to build
FREQUENCIES = np.array([0.4, 0.8])
WAVES = 2 * len(FREQUENCIES)
PAIRS = np.triu_indices(WAVES)
RIDGE = 1e-13  # just above the rounding error of a wave's variance, so that tied data give a solvable system
TIE_TOLERANCE = 1e-7  # equal splits of tied data differ by rounding, and must count as equally extreme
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

    `es_p` comes from the chi-square law; decide by `es_p_valid`. `ad_p` is clipped to 0.001 and 0.25.
    `delta_low` and `delta_high` bound a 95% interval. Effect sizes are negative when `other` is larger.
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
        figures = {
            "Cliff's delta": (self.cliffs_delta, delta),
            "Cohen's d": (self.cohens_d, f"{self.cohens_d:.3f}"),
            "Epps-Singleton": (self.es_p_valid, f"p = {self.es_p_valid:.2g} {method}"),
            "Kolmogorov-Smirnov": (self.ks_p, f"p = {self.ks_p:.2g}"),
            "Anderson-Darling": (self.ad_p, f"p {ad_relation} {self.ad_p:.2g}"),
            "rank-sum": (self.ranksum_p, f"p = {self.ranksum_p:.2g}"),
        }
        facts = {"sizes": f"{self.n_train:,} against {self.n_other:,}"}
        facts |= {name: text for name, (value, text) in figures.items() if not math.isnan(value)}
        return facts | ({"note": self.note} if self.note else {})


def compare(train: Any, other: Any, *, seed: int = 0, draws: int = DRAWS) -> Comparison:
    """Test whether two flat samples share a distribution, and measure how far apart they lie.

    When the smaller has under 2,000 values, `es_p_valid` comes from `draws` permutations made with
    `seed`, and cannot fall under 1 / (draws + 1).
    """
    a, b = as_sample(train, "The training values"), as_sample(other, "The other values")
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}.")
    if not (len(a) and len(b)):
        return Comparison(len(a), len(b), note="A sample is empty, so nothing can be compared.")

    notes: list[str] = []
    varies = min(a.min(), b.min()) < max(a.max(), b.max())
    with warnings.catch_warnings(record=True, action="always") as caught:
        figures = _tests(a, b, notes, draws=draws, seed=seed) if varies else {}
        figures["ks_p"] = float(scipy.stats.ks_2samp(a, b).pvalue)
    for warning in caught:
        notes += [note for start, note in _NOTES.items() if str(warning.message).startswith(start)]
    figures["cohens_d"] = cohens_d(a, b)
    if not varies:
        notes.append("All values are equal, which rules out Cohen's d and all tests but Kolmogorov-Smirnov.")
    elif math.isnan(figures["cohens_d"]):
        notes.append("Cohen's d needs a sample that varies.")
    delta = figures["cliffs_delta"] = cliffs_delta(a, b)
    figures["delta_low"], figures["delta_high"] = delta_interval(a, b)
    if math.isnan(figures["delta_low"]):
        notes.append("Delta's interval needs 2 values in each sample.")
    return Comparison(len(a), len(b), size=delta_size(delta), note=" ".join(notes), **figures)


def _tests(a: np.ndarray, b: np.ndarray, notes: list[str], *, draws: int, seed: int) -> dict[str, float]:
    """All but Kolmogorov-Smirnov, by the fields of `Comparison`. One that cannot be made adds to `notes`."""
    # Mann-Whitney's form of the rank-sum test, because `scipy.stats.ranksums` does not correct for ties.
    method = "auto" if max(len(a), len(b)) <= EXACT_RANKSUM_UP_TO else "asymptotic"
    figures = {"ranksum_p": float(scipy.stats.mannwhitneyu(a, b, method=method).pvalue)}
    smaller = min(len(a), len(b))
    needs = {
        "5 values in each sample": smaller >= 5,
        "an interquartile range above zero": scipy.stats.iqr(np.concatenate([a, b])) > 0,
        "a sample that varies": np.ptp(a) > 0 or np.ptp(b) > 0,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        notes.append(f"Epps-Singleton needs {unmet[0]}.")
    else:
        statistic, p = map(float, scipy.stats.epps_singleton_2samp(a, b))
        valid = permutation_p_value(a, b, draws=draws, seed=seed) if smaller < PERMUTE_UNDER else p
        figures |= {"es_statistic": statistic, "es_p": p, "es_p_valid": valid}
    if len(a) + len(b) < 4:
        notes.append("Anderson-Darling needs 4 values in all.")
    else:
        figures["ad_p"] = float(np.clip(scipy.stats.anderson_ksamp([a, b]).pvalue, AD_FLOOR, AD_CAP))
    return figures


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


class SplitStatistic:
    """The Epps-Singleton statistic for any split of pooled values whose interquartile range is not zero.

    It compares the means of four waves of the values, scaled by that range. Relabelling changes neither,
    so a split costs one sum over the smaller group.
    """

    def __init__(self, pooled: np.ndarray) -> None:
        angles = np.outer((pooled - np.median(pooled)) / (scipy.stats.iqr(pooled) / 2), FREQUENCIES)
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
        chosen = scipy.sparse.csr_array((np.ones(members.size), members.ravel(), starts), shape=(splits, n))
        sums = chosen @ self.terms
        mean, error = _mean_and_its_covariance(sums, size)
        rest_mean, rest_error = _mean_and_its_covariance(self.totals - sums, rest)
        gap = mean - rest_mean
        statistic = (gap * np.linalg.solve(error + rest_error, gap[..., None])[..., 0]).sum(axis=1)
        if max(size, rest) < 25:  # Epps and Singleton's small-sample factor, where SciPy applies it
            statistic /= 1 + n**-0.45 + 10.1 * (size**-1.7 + rest**-1.7)
        return statistic


def _mean_and_its_covariance(sums: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """(splits, waves) and (splits, waves, waves), from a group's sums of waves and of their products."""
    mean = sums[:, :WAVES] / size
    products = np.empty((len(sums), WAVES, WAVES))
    products[:, PAIRS[0], PAIRS[1]] = products[:, PAIRS[1], PAIRS[0]] = sums[:, WAVES:] / size
    return mean, (products - mean[:, :, None] * mean[:, None, :] + RIDGE * np.eye(WAVES)) / size

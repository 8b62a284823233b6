"""Effect sizes, which say how far apart two samples lie: Cliff's delta with its interval, and Cohen's d."""

import math

import numpy as np
import scipy
from numpy.typing import ArrayLike

from neuroprofile.arrays import as_array, require_finite

# The conventional word for each range of |delta|, with that range's upper limit (Romano et al., 2006).
SIZE_LIMITS = {"negligible": 0.147, "small": 0.33, "medium": 0.474, "large": math.inf}
Z_95 = float(scipy.special.ndtri(0.975))  # the half-width of a 95% normal interval, in standard errors


def cliffs_delta(a: ArrayLike, b: ArrayLike) -> float:
    """Cliff's delta (Cliff, 1993): P(a > b) - P(a < b) over all pairs of values, computed in O(n log n).

    Args:
        a: a flat sample of finite numbers.
        b: another, of any size.

    Returns:
        A number from -1, if all of `a` lies under all of `b`, to 1. It is NaN if a sample is empty.

    Example:
        >>> from neuroprofile import cliffs_delta
        >>> round(cliffs_delta([1, 2, 3], [2, 3, 4]), 3)
        -0.556
    """
    a = as_sample(a, "The first sample's values")
    b = as_sample(b, "The second sample's values")
    if len(a) == 0 or len(b) == 0:
        return math.nan
    wins, losses = _wins_and_losses(np.sort(a), np.sort(b))
    return float((wins - losses).sum() / (len(a) * len(b)))


def delta_interval(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """The asymmetric 95% interval for Cliff's delta of two independent samples (Cliff, 1996).

    With d for delta, s^2 for its consistent variance estimate, and z = 1.96, the ends are

        (d (1 - d^2) +- z s sqrt((1 - d^2)^2 + z^2 s^2)) / (1 - d^2 + z^2 s^2).

    They are NaN if a sample has fewer than two values.
    """
    m = len(a)
    n = len(b)
    if min(m, n) < 2:
        return math.nan, math.nan
    a = np.sort(a)
    b = np.sort(b)
    wins, losses = _wins_and_losses(a, b)
    delta = float((wins - losses).sum() / (m * n))
    if abs(delta) == 1:
        # Without overlap the variance is zero. Use the score interval for min(m, n) pairs that all agree.
        bound = (min(m, n) - Z_95**2) / (min(m, n) + Z_95**2)
        return (bound, 1.0) if delta > 0 else (-1.0, -bound)

    # The variances of the row means, column means and entries of the matrix sign(a_i - b_j).
    wins_of_b, losses_of_b = _wins_and_losses(b, a)
    row_variance = np.var((wins - losses) / n, ddof=1)
    column_variance = np.var((wins_of_b - losses_of_b) / m, ddof=1)
    entry_variance = ((wins + losses).sum() - m * n * delta**2) / ((m - 1) * (n - 1))
    variance = ((n - 1) * row_variance + (m - 1) * column_variance + entry_variance) / (m * n)

    complement = 1 - delta**2
    # The lower limit on the variance keeps samples that are all ties from claiming certainty.
    scaled_variance = Z_95**2 * max(float(variance), complement / (m * n - 1))
    centre = delta * complement
    half_width = math.sqrt(scaled_variance * (complement**2 + scaled_variance))
    denominator = complement + scaled_variance
    return max(-1.0, (centre - half_width) / denominator), min(1.0, (centre + half_width) / denominator)


def delta_size(delta: float) -> str:
    """The conventional word for a Cliff's delta of either sign, or "" for NaN."""
    for word, limit in SIZE_LIMITS.items():
        if abs(delta) < limit:
            return word
    return ""


def cohens_d(a: np.ndarray, b: np.ndarray) -> float:
    """Cohen's d: mean(a) - mean(b), in pooled standard deviations. NaN if a sample is empty or neither varies."""
    if len(a) == 0 or len(b) == 0:
        return math.nan
    # Working in units of the wider range keeps the squares from overflowing or vanishing.
    unit = float(max(np.ptp(a), np.ptp(b)))
    if unit == 0:
        return math.nan
    squares = sum(np.square((sample - sample.mean()) / unit).sum() for sample in (a, b))
    pooled_std = math.sqrt(squares / (len(a) + len(b) - 2))
    return float(a.mean() - b.mean()) / unit / pooled_std


def as_sample(values: ArrayLike, name: str) -> np.ndarray:
    """`values` as a flat array of finite floats, which may be empty. Error messages call them `name`."""
    sample = np.asarray(as_array(values, name), dtype=np.float64)
    if sample.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {sample.shape}.")
    require_finite(sample, name)
    return sample


def _wins_and_losses(values: np.ndarray, sorted_others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `values`, how many of the others lie under it, and how many above it."""
    n_under = np.searchsorted(sorted_others, values, side="left")
    n_above = len(sorted_others) - np.searchsorted(sorted_others, values, side="right")
    return n_under, n_above

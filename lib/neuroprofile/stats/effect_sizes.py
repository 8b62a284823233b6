"""How far apart two samples lie: Cliff's delta, with its interval, and Cohen's d."""

import math
from typing import Any

import numpy as np
import scipy

from neuroprofile.arrays import as_array, require_finite

SIZE_LIMITS = {"negligible": 0.147, "small": 0.33, "medium": 0.474, "large": math.inf}
Z_95 = float(scipy.special.ndtri(0.975))


def cliffs_delta(a: Any, b: Any) -> float:
    """P(a > b) - P(a < b) over all pairs, in O(n log n). NaN if a sample is empty."""
    a, b = as_sample(a, "The first sample's values"), as_sample(b, "The second sample's values")
    if not (len(a) and len(b)):
        return math.nan
    wins, losses = _wins_and_losses(np.sort(a), np.sort(b))
    return float((wins - losses).sum() / (len(a) * len(b)))


def delta_interval(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Cliff's asymmetric 95% interval, from his consistent variance. NaN with under two values a side."""
    a, b = np.sort(a), np.sort(b)
    m, n = len(a), len(b)
    if min(m, n) < 2:
        return math.nan, math.nan
    wins, losses = _wins_and_losses(a, b)
    delta = float((wins - losses).sum() / (m * n))
    if abs(delta) == 1:
        # Without overlap the variance is zero. Use the score interval for min(m, n) pairs that all agree.
        bound = (min(m, n) - Z_95**2) / (min(m, n) + Z_95**2)
        return (bound, 1.0) if delta > 0 else (-1.0, -bound)

    between_a = np.var((wins - losses) / n, ddof=1)
    between_b = np.var(np.subtract(*_wins_and_losses(b, a)) / m, ddof=1)
    between_pairs = ((wins + losses).sum() - m * n * delta**2) / ((m - 1) * (n - 1))
    variance = ((n - 1) * between_a + (m - 1) * between_b + between_pairs) / (m * n)
    room = 1 - delta**2
    # The lower limit keeps samples that are all ties from claiming certainty.
    spread = Z_95**2 * max(float(variance), room / (m * n - 1))
    centre, reach = delta * room, math.sqrt(spread * (room**2 + spread))
    return max(-1.0, (centre - reach) / (room + spread)), min(1.0, (centre + reach) / (room + spread))


def delta_size(delta: float) -> str:
    """The conventional word for a delta of either sign; empty for NaN."""
    return next((word for word, limit in SIZE_LIMITS.items() if abs(delta) < limit), "")


def cohens_d(a: np.ndarray, b: np.ndarray) -> float:
    """The difference of means in pooled standard deviations. NaN if a sample is empty or neither varies."""
    if not (len(a) and len(b)) or np.ptp(a) == np.ptp(b) == 0:
        return math.nan
    # Working in units of the wider range keeps the squares from overflowing or vanishing.
    unit = max(np.ptp(a), np.ptp(b))
    squares = sum(np.square((sample - sample.mean()) / unit).sum() for sample in (a, b))
    return float(a.mean() - b.mean()) / float(unit) / math.sqrt(squares / (len(a) + len(b) - 2))


def as_sample(values: Any, name: str) -> np.ndarray:
    """`values` as a one-dimensional array of finite floats, which may be empty."""
    sample = np.asarray(as_array(values, name), dtype=np.float64)
    if sample.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {sample.shape}.")
    require_finite(sample, name)
    return sample


def _wins_and_losses(values: np.ndarray, sorted_rivals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, how many rivals lie below it and how many above."""
    below = np.searchsorted(sorted_rivals, values, side="left")
    return below, len(sorted_rivals) - np.searchsorted(sorted_rivals, values, side="right")

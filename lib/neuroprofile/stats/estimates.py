"""A share, or a difference of two, with its 95% interval. Several rows may come from one source image."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

_NO_ROWS = "There are no such images."


class Estimate(NamedTuple):
    """A figure and its 95% interval. One that could not be computed is NaN, and says why in `left_out`."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    left_out: str = ""

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def share(flags: Any, sources: Any = None, *, otherwise: str = _NO_ROWS) -> Estimate:
    """The share of true flags, with Wilson's interval. Rows of one source count as one, which errs on the wide side."""
    if len(flags) == 0:
        return Estimate(left_out=otherwise)
    value, n = float(np.mean(flags)), len(flags) if sources is None else int(effective_size(sources))
    low = scipy.stats.binomtest(math.floor(value * n + 1e-9), n).proportion_ci(method="wilson").low
    high = scipy.stats.binomtest(math.ceil(value * n - 1e-9), n).proportion_ci(method="wilson").high
    return Estimate(value, min(value, float(low)), max(value, float(high)))


def effective_size(sources: Any) -> float:
    """How many sources there are, or fewer if some have many more rows than others (Kish's measure)."""
    counts = np.unique(sources, return_counts=True)[1].astype(float)
    return float(len(counts) if np.ptp(counts) <= 1 else counts.sum() ** 2 / (counts @ counts))


def paired_difference(first: Any, second: Any, sources: Any = None) -> Estimate:
    """The share of `first` minus that of `second`, two flags for each row, with the variance between sources.

    As in Bonett and Price's interval, one imaginary source goes each way. Otherwise a few images on which the
    two agree would show that they always do. Without `sources`, each row is one.
    """
    if len(first) == 0:
        return Estimate(left_out=_NO_ROWS)
    numbers = np.arange(len(first)) if sources is None else pd.factorize(np.asarray(sources))[0]
    differences = np.asarray(first, float) - np.asarray(second, float)
    counts = np.bincount(numbers)
    sums = np.append(np.bincount(numbers, differences), [counts.mean(), -counts.mean()])
    counts = np.append(counts, [counts.mean()] * 2)
    value, centre = float(differences.mean()), sums.sum() / counts.sum()
    half = scipy.stats.norm.ppf(0.975) * np.linalg.norm(sums - centre * counts) / counts.sum()
    return Estimate(value, max(-1, min(value, centre - half)), min(1, max(value, centre + half)))


def clearly_first(low: Any, high: Any) -> int:
    """How many of these intervals, the greatest value first, must be named together to lie above all the others."""
    apart = np.minimum.accumulate(np.array(low))[:-1] > np.maximum.accumulate(np.array(high)[::-1])[-2::-1]
    return int(np.append(apart, True).argmax()) + 1

"""A proportion, or a paired difference of two, with its 95% confidence interval.

Rows need not be independent: `sources` names the cluster of each row, such as the image that it was transformed
from, or the patient that it shows. Different clusters are taken to be independent.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile.stats.effect_sizes import Z_95

_NO_ROWS = "There are no such inputs."
_ROUNDING = 1e-9  # keeps a count such as 0.29 * 100 = 28.999... from being rounded to the wrong whole number


class Estimate(NamedTuple):
    """A figure and its 95% interval. One that could not be computed is NaN, and says why in `left_out`."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    left_out: str = ""

    def columns(self, name: str) -> dict[str, float]:
        """The figure as the three cells `name`, `name_low` and `name_high` of a table's row."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def share(flags: ArrayLike, sources: ArrayLike | None = None, *, otherwise: str = _NO_ROWS) -> Estimate:
    """The proportion of true `flags` (rows,), with Wilson's score interval (Wilson, 1927).

    With `sources` (rows,), the sample size is their `effective_size`. That treats the rows of a cluster as
    perfectly correlated, so the interval errs on the wide side. `otherwise` is the reason to give if there
    are no rows.
    """
    flags = np.asarray(flags)
    if len(flags) == 0:
        return Estimate(left_out=otherwise)
    value = float(flags.mean())
    n = len(flags) if sources is None else int(effective_size(sources))
    # The count need not be whole, so each end rounds it outwards.
    low, _ = wilson_interval(math.floor(value * n + _ROUNDING) / n, n)
    _, high = wilson_interval(math.ceil(value * n - _ROUNDING) / n, n)
    return Estimate(value=value, low=min(value, low), high=max(value, high))


def wilson_interval(proportion: float, n: float, z: float = Z_95) -> tuple[float, float]:
    """Wilson's score interval, in Newcombe's form (1998). SciPy's takes a millisecond, and only whole counts."""
    denominator = 2 * (n + z**2)
    centre = (2 * n * proportion + z**2) / denominator
    half_width = z / denominator * math.sqrt(4 * n * proportion * (1 - proportion) + z**2)
    low = centre - half_width if proportion > 0 else 0.0
    high = centre + half_width if proportion < 1 else 1.0
    return low, high


def effective_size(sources: ArrayLike) -> float:
    """The number of clusters in `sources` (rows,), or fewer if their sizes differ by more than one row.

    It is then Kish's effective sample size, sum(size)^2 / sum(size^2) (Kish, 1965).
    """
    _, sizes = np.unique(sources, return_counts=True)
    if np.ptp(sizes) <= 1:
        return float(len(sizes))
    return float(sizes.sum()) ** 2 / float(sizes @ sizes)


def paired_difference(first: ArrayLike, second: ArrayLike, sources: ArrayLike | None = None) -> Estimate:
    """The proportion of true flags in `first` minus that in `second`. Both are (rows,), and describe the same rows.

    The interval is a Wald interval with the cluster-robust variance. Without `sources`, each row is a cluster.
    As in Bonett and Price's adjusted interval (2012), one imaginary cluster is added in each direction.
    Otherwise a few rows on which the two agree would show that they always do.
    """
    differences = np.asarray(first, float) - np.asarray(second, float)
    if len(differences) == 0:
        return Estimate(left_out=_NO_ROWS)
    clusters = np.arange(len(differences)) if sources is None else pd.factorize(np.asarray(sources))[0]
    real_sizes = np.bincount(clusters)
    mean_size = real_sizes.mean()
    sums = np.append(np.bincount(clusters, weights=differences), [mean_size, -mean_size])
    sizes = np.append(real_sizes, [mean_size, mean_size])

    centre = sums.sum() / sizes.sum()
    half_width = Z_95 * np.linalg.norm(sums - centre * sizes) / sizes.sum()
    value = float(differences.mean())
    low = min(value, centre - half_width)
    high = max(value, centre + half_width)
    return Estimate(value=value, low=max(-1, low), high=min(1, high))


def clearly_first(low: ArrayLike, high: ArrayLike) -> int:
    """The smallest k such that the first k intervals all lie above all the others, or else their number.

    `low` and `high` are the ends of intervals, ordered by their estimates with the greatest first.
    """
    lowest_so_far = np.minimum.accumulate(np.asarray(low))
    highest_from_here = np.maximum.accumulate(np.flip(np.asarray(high)))[::-1]
    has_gap_after = np.append(lowest_so_far[:-1] > highest_from_here[1:], True)
    return int(has_gap_after.argmax()) + 1

"""A figure with its 95% interval, from rows of which several may come from one source image."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.stats.detection import source_weights, wilson_interval, with_interval

_DRAWS = 1000


class Estimate(NamedTuple):
    """One that could not be computed is NaN, and says why in `left_out`."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    left_out: str = ""

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def share(flags: Any, sources: Any = None, *, otherwise: str = "There are no such images.") -> Estimate:
    """Wilson's interval. Copies of one source count as one image, which errs on the wide side."""
    if len(flags) == 0:
        return Estimate(left_out=otherwise)
    value, n = float(np.mean(flags)), len(flags if sources is None else np.unique(sources))
    low, high = (
        wilson_interval(math.floor(value * n + 1e-9), n),
        wilson_interval(math.ceil(value * n - 1e-9), n),
    )
    return Estimate(value, min(value, low[0]), max(value, high[1]))


def paired_difference(first: Any, second: Any, sources: Any, *, seed: int) -> Estimate:
    """The share of `first` minus that of `second`, two flags for each row, by a bootstrap over sources."""
    numbers, distinct = pd.factorize(np.asarray(sources), sort=True)
    differences = np.asarray(first, float) - np.asarray(second, float)
    sums, counts = np.bincount(numbers, differences), np.bincount(numbers)
    draws = [
        sums @ weights / (counts @ weights) for _, weights in source_weights(len(distinct), _DRAWS, seed)
    ]
    return Estimate(*with_interval(np.concatenate(draws)))

"""The share of a set that passes a threshold which was itself estimated, with an interval that allows for that."""

import math

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches

QUANTILE, DRAWS = 0.95, 1000


def share_passing(distances: pd.DataFrame, name: str, *, seed: int) -> tuple[float, float, float]:
    """The share of set `name` under the 95th percentile of its class's test images, and its 95% interval.

    Both samples are redrawn. The test images matter most: a percentile rests on the few above it.
    """
    generator = np.random.default_rng(seed)
    scored = distances.dropna(subset="distance")
    test, other = (
        dict(list(scored[scored["set"] == each].groupby("prediction").distance)) for each in ("test", name)
    )
    passed, n = np.zeros(1 + DRAWS), 0
    for k in sorted(test.keys() & other.keys()):
        values = test[k].to_numpy()
        draws = (
            generator.choice(values, (part.stop - part.start, len(values)))
            for part in batches((DRAWS, len(values)))
        )
        redrawn = np.concatenate([np.quantile(draw, QUANTILE, axis=1) for draw in draws])
        passed += np.searchsorted(np.sort(other[k]), [np.quantile(test[k], QUANTILE), *redrawn])
        n += len(other[k])
    if n == 0:
        return math.nan, math.nan, math.nan
    low, high = np.percentile(generator.binomial(n, passed[1:] / n) / n, [2.5, 97.5])
    return passed[0] / n, low, high

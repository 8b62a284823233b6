"""The one threshold of the study: a distance passes as ordinary when it lies under it."""

import math
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches

QUANTILE, DRAWS = 0.95, 1000


def threshold(test_distances: Any) -> Any:
    """The 95th percentile of a class's test images, along the last axis."""
    return np.quantile(test_distances, QUANTILE, axis=-1)


def relative_distances(distances: pd.DataFrame) -> pd.DataFrame:
    """The rows whose class has a threshold, with each one's "ratio" to it and whether it "passes"."""
    scored = distances.dropna(subset="distance")
    by_class = scored[scored["set"] == "test"].groupby("prediction").distance
    limit = scored.prediction.map({k: threshold(values) for k, values in by_class}).astype(float)
    return scored.assign(ratio=scored.distance / limit, passes=scored.distance < limit)[limit.notna()]


def share_passing(distances: pd.DataFrame, name: str, *, seed: int) -> tuple[float, float, float]:
    """The share of set `name` that passes, and a 95% interval that allows for the threshold being an estimate.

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
        redrawn = np.concatenate([threshold(draw) for draw in draws])
        passed += np.searchsorted(np.sort(other[k]), [threshold(values), *redrawn])
        n += len(other[k])
    if n == 0:
        return math.nan, math.nan, math.nan
    low, high = np.percentile(generator.binomial(n, passed[1:] / n) / n, [2.5, 97.5])
    return passed[0] / n, low, high

"""How many ordinary inputs split-conformal p-values should flag, and whether they did.

With n calibration scores, flagging p <= rate flags whatever exceeds the k-th largest of them, where
k = floor(rate * (n + 1)). The share beyond that score follows Beta(k, n + 1 - k), so the count among new
inputs is beta-binomial: wider than binomial, because the threshold is itself a draw.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import convolve
from scipy.stats import betabinom

from neuroprofile.stats.samples import as_classes, as_sample

ALL_CLASSES = -1
MISS_CHANCE = 0.05
COLUMNS = ["rate", "class", "n", "flagged", "share", "low", "high", "within", "own_calibration"]


def false_alarm_table(
    classes: Any, p_values: Any, calibration_counts: Any, rates: Sequence[float], *, min_class_size: int
) -> pd.DataFrame:
    """For each rate, a row for all inputs (class -1) and then one per class.

    `classes` and `p_values` are (inputs,), and `calibration_counts` is (classes,). `low` and `high` bound
    the count `flagged`: at 95% overall, and at 95% for all the classes together. A class with under
    `min_class_size` calibration inputs borrowed the threshold of the pool. Its bounds assume that it
    resembles the pool, which nothing guarantees, and `own_calibration` is False for it and overall.
    """
    counts = as_sample(calibration_counts, "Calibration counts").astype(int)
    classes, p_values = as_classes(classes, len(counts), "Classes"), as_sample(p_values, "P-values")
    if len(classes) != len(p_values):
        raise ValueError(f"There are {len(classes)} classes for {len(p_values)} p-values. Give one for each.")
    own = counts >= max(min_class_size, 1)
    checked = np.bincount(classes, minlength=len(counts))

    rows = []
    for rate in rates:
        flagged = np.bincount(classes[p_values <= rate], minlength=len(counts))
        laws = [_flag_law(n if own[k] else counts.sum(), checked[k], rate) for k, n in enumerate(counts)]
        # The pooled classes share one threshold, so they count as one group.
        pooled = _flag_law(counts.sum(), checked[~own].sum(), rate)
        overall = reduce(convolve, [laws[k] for k in np.flatnonzero(own)], pooled)
        rows.append(
            (rate, ALL_CLASSES, *_judged(overall, flagged.sum(), MISS_CHANCE), not checked[~own].any())
        )
        for k, law in enumerate(laws):
            rows.append((rate, k, *_judged(law, flagged[k], MISS_CHANCE / len(counts)), bool(own[k])))
    return pd.DataFrame(rows, columns=COLUMNS)


def _flag_law(n_calibration: int, n_checked: int, rate: float) -> np.ndarray:
    """The chances of 0 to `n_checked` flags."""
    if min(n_calibration, n_checked) < 0 or not 0 <= rate <= 1:
        raise ValueError(
            f"Counts cannot be negative and the rate must be from 0 to 1, but they are {n_calibration}, "
            f"{n_checked} and {rate}."
        )
    # Counting the possible p-values rounds as flagging does; floor(0.29 * 100) would be 28.
    ranks = n_calibration + 1
    k = int((np.arange(1, ranks + 1) / ranks <= rate).sum())
    flags = np.arange(n_checked + 1)
    if k in (0, ranks):
        return (flags == (n_checked if k else 0)).astype(float)
    return betabinom.pmf(flags, n_checked, k, ranks - k)


def _central_counts(law: np.ndarray, miss_chance: float) -> tuple[int, int]:
    cumulative = np.cumsum(law) / law.sum()
    return int(np.argmax(cumulative >= miss_chance / 2)), int(np.argmax(cumulative >= 1 - miss_chance / 2))


def _judged(law: np.ndarray, flagged: int, miss_chance: float) -> tuple[int, int, float, int, int, bool]:
    n, (low, high) = len(law) - 1, _central_counts(law, miss_chance)
    return n, flagged, flagged / n if n else np.nan, low, high, bool(low <= flagged <= high)

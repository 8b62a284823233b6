"""How sparse, skewed and far from normal each class's activations are."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from neuroprofile.arrays import Array, as_array, batches, require_finite
from neuroprofile.stats.samples import as_classes

# The kurtosis half of D'Agostino and Pearson's test is unreliable on fewer.
MIN_IMAGES = 20
HELD_VALUES = 2**24
TESTED_VALUES = 2**17
COLUMNS = ["class", "n", "neurons", "constant", "zero_share", "median_skew", "non_normal_share"]


def describe_neurons(activations: Any, labels: Any, n_classes: int, *, alpha: float = 0.005) -> pd.DataFrame:
    """A row per class, from all of `activations` (images, neurons) and `labels` (images,).

    `constant` counts the neurons with one value. Of the others, `median_skew` is the median skewness and
    `non_normal_share` the share that D'Agostino and Pearson's test rejects at `alpha` (NaN under 20 images).
    """
    activations, labels = as_array(activations, "Activations"), as_classes(labels, n_classes, "Labels")
    if activations.ndim != 2 or len(activations) != len(labels):
        raise ValueError(
            f"Activations must have the shape (images, neurons) with a row for each of the {len(labels)} "
            f"labels, not {activations.shape}."
        )
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}.")
    for part in batches(activations.shape):
        require_finite(activations[part], "Activations", part.start)
    rows = [(k, *_describe(activations, np.flatnonzero(labels == k), alpha)) for k in range(n_classes)]
    return pd.DataFrame(rows, columns=COLUMNS)


def _describe(activations: Array, rows: np.ndarray, alpha: float) -> tuple[float, ...]:
    n, neurons = len(rows), activations.shape[1]
    if n == 0:
        return 0, neurons, 0, math.nan, math.nan, math.nan
    zeros = 0
    skews: list[float] = []
    rejected: list[bool] = []
    for values in _neuron_blocks(activations, rows):
        zeros += int(np.count_nonzero(values == 0))
        low, span = values.min(axis=1, keepdims=True), np.ptp(values, axis=1, keepdims=True)
        if (varying := span[:, 0] > 0).any():
            # Shape ignores location and scale, and on 0..1 fourth powers neither overflow nor cancel.
            scaled = (values[varying] - low[varying]) / span[varying]
            skews.extend(stats.skew(scaled, axis=1))
            if n >= MIN_IMAGES:
                rejected.extend(stats.normaltest(scaled, axis=1).pvalue < alpha)
    median_skew = float(np.median(skews)) if skews else math.nan
    non_normal = float(np.mean(rejected)) if rejected else math.nan
    return n, neurons, neurons - len(skews), zeros / (n * neurons), median_skew, non_normal


def _neuron_blocks(activations: Array, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Small (neurons, images) blocks. A class too large to hold is read in several passes."""
    n, neurons = len(rows), activations.shape[1]
    for columns in batches((neurons, n), HELD_VALUES):
        held = np.empty((n, columns.stop - columns.start), activations.dtype)
        for part in batches((n, neurons)):
            held[part] = activations[rows[part]][:, columns]
        for block in batches(held.T.shape, TESTED_VALUES):
            yield np.ascontiguousarray(held.T[block], dtype=np.float64)

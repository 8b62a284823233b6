"""Tables by class from `distances`: a row for each image, with its set, prediction and distance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd
import scipy

from neuroprofile.arrays import Array, batches, child_seed
from neuroprofile.stats.effect_sizes import cliffs_delta, cohens_d, delta_size
from neuroprofile.stats.two_sample import DRAWS, Comparison, compare

QUANTILE, _BOOTSTRAP_DRAWS = 0.95, 1000
DRAWS_PER_CLASS = 40  # enough for the smallest permutation p to be 0.025 after Bonferroni's correction
# The fewest images for a class to count, and for a 1st percentile of noise that is more than their minimum.
MIN_IMAGES, MIN_NOISE_IMAGES = 5, 100
# The kurtosis half of D'Agostino and Pearson's test is unreliable on fewer images.
MIN_IMAGES_FOR_NORMALITY, NORMALITY_LEVEL = 20, 0.005
HELD_VALUES, TESTED_VALUES = 2**24, 2**17
_NEURON_COLUMNS = ["class", "n", "neurons", "constant", "zero_share", "median_skew", "non_normal_share"]


def summarise(distances: pd.DataFrame, class_names: list[str], sets: Sequence[str]) -> pd.DataFrame:
    """Count, mean, sample standard deviation and range. A class without images keeps its row."""
    rows = []
    for name, k, values in _cells(distances, len(class_names), sets):
        mean, low, high = (values.mean(), values.min(), values.max()) if len(values) else (math.nan,) * 3
        std = values.std(ddof=1) if len(values) > 1 else math.nan
        rows.append((name, k, class_names[k], len(values), mean, std, low, high))
    return pd.DataFrame(rows, columns=["set", "class", "class_name", "n", "mean", "std", "min", "max"])


def compare_sets(
    distances: pd.DataFrame, class_names: list[str], sets: Sequence[str], seed: int
) -> pd.DataFrame:
    """Each set against "train", class by class, with `es_p_valid` corrected within each set."""
    train = _samples(distances, "train", len(class_names))
    draws = max(DRAWS, DRAWS_PER_CLASS * len(class_names) - 1)
    rows = [
        {"set": name, "class": k, "class_name": class_names[k]}
        | asdict(compare(train[k], values, seed=child_seed(seed, f"{name} {k}"), draws=draws))
        for name, k, values in _cells(distances, len(class_names), sets)
    ]
    table = pd.DataFrame(rows, columns=["set", "class", "class_name", *(f.name for f in fields(Comparison))])
    place = list(table.columns).index("es_p_valid")
    # Bonferroni counts every planned test, made or not.
    table.insert(place + 1, "es_p_bonferroni", np.minimum(table.es_p_valid * len(class_names), 1.0))
    table.insert(place + 2, "es_p_bh", table.groupby("set").es_p_valid.transform(benjamini_hochberg))
    return table


def benjamini_hochberg(p: Any) -> np.ndarray:
    """P-values adjusted for the false discovery rate. NaN marks a test that could not be made, and stays NaN."""
    adjusted = np.array(p, dtype=np.float64)
    if (made := ~np.isnan(adjusted)).any():
        adjusted[made] = scipy.stats.false_discovery_control(adjusted[made])
    return adjusted


def class_deltas(distances: pd.DataFrame, n_classes: int, sets: Sequence[str]) -> pd.DataFrame:
    """The effect sizes of `compare_sets`, without the cost of its tests."""
    train = _samples(distances, "train", n_classes)
    rows = []
    for name, k, values in _cells(distances, n_classes, sets):
        delta = cliffs_delta(train[k], values)
        rows.append((name, k, len(values), delta, delta_size(delta), cohens_d(train[k], values)))
    return pd.DataFrame(rows, columns=["set", "class", "n_other", "cliffs_delta", "size", "cohens_d"])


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
    test, other = (dict(list(scored[scored.set == x].groupby("prediction").distance)) for x in ("test", name))
    passed, n = np.zeros(1 + _BOOTSTRAP_DRAWS), 0
    for k in sorted(test.keys() & other.keys()):
        values = test[k].to_numpy()
        parts = batches((_BOOTSTRAP_DRAWS, len(values)))
        draws = (generator.choice(values, (part.stop - part.start, len(values))) for part in parts)
        redrawn = np.concatenate([threshold(draw) for draw in draws])
        passed += np.searchsorted(np.sort(other[k]), [threshold(values), *redrawn])
        n += len(other[k])
    if n == 0:
        return math.nan, math.nan, math.nan
    low, high = np.percentile(generator.binomial(n, passed[1:] / n) / n, [2.5, 97.5])
    return passed[0] / n, low, high


def share_inside(distances: pd.DataFrame, class_names: list[str], sets: Sequence[str]) -> pd.DataFrame:
    """Shares of images that lie within their class's training range, under the 95th percentile of its
    test images, and under the 1st percentile of its noise.

    A share is NaN where either side has no images, or where the class has under 100 noise images.
    """
    n_classes = len(class_names)
    train, test, noise = (_samples(distances, name, n_classes) for name in ("train", "test", "noise"))
    rows = []
    for name, k, values in _cells(distances, n_classes, sets):
        inside = under_test = under_noise = math.nan
        if len(values) and len(train[k]):
            inside = np.mean((values >= train[k].min()) & (values <= train[k].max()))
        if len(values) and len(test[k]):
            under_test = np.mean(values < threshold(test[k]))
        if len(values) and len(noise[k]) >= MIN_NOISE_IMAGES:
            under_noise = np.mean(values < np.percentile(noise[k], 1))
        rows.append((name, k, class_names[k], len(values), inside, under_test, under_noise))
    shares = ["inside_train_range", "under_test_p95", "under_noise_p1"]
    return pd.DataFrame(rows, columns=["set", "class", "class_name", "n", *shares])


def _samples(distances: pd.DataFrame, set_name: str, n_classes: int) -> list[np.ndarray]:
    """One set's distances for each predicted class."""
    rows = distances[distances["set"] == set_name].dropna(subset="distance")
    classes, values = rows.prediction.to_numpy(), rows.distance.to_numpy(dtype=float)
    return [values[classes == k] for k in range(n_classes)]


def _cells(distances: pd.DataFrame, n_classes: int, sets: Sequence[str]) -> Iterator[tuple[str, int, Any]]:
    for name in dict.fromkeys(sets):
        for k, values in enumerate(_samples(distances, name, n_classes)):
            yield name, k, values


def describe_neurons(activations: Array, labels: np.ndarray, n_classes: int) -> pd.DataFrame:
    """A row per class, from all of `activations` (images, neurons) and `labels` (images,).

    `constant` counts the neurons with one value. Of the others, `median_skew` is the median skewness and
    `non_normal_share` the share that D'Agostino and Pearson's test rejects at 0.005 (NaN under 20 images).
    """
    rows = [(k, *_describe(activations, np.flatnonzero(labels == k))) for k in range(n_classes)]
    return pd.DataFrame(rows, columns=_NEURON_COLUMNS)


def _describe(activations: Array, rows: np.ndarray) -> tuple[float, ...]:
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
            skews.extend(scipy.stats.skew(scaled, axis=1))
            if n >= MIN_IMAGES_FOR_NORMALITY:
                rejected.extend(scipy.stats.normaltest(scaled, axis=1).pvalue < NORMALITY_LEVEL)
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

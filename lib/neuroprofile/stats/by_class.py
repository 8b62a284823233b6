"""The study's tables, class by class: how the distances of each set of images compare with the training images'.

Most functions read `distances`, as `detectors.histograms.distance_table` makes it. It has a row for each image,
with the name of its `set` (such as "train", "test", "noise" or "rotation"), its `prediction` and its `distance`.
An image counts towards its predicted class, and one without a distance is left out.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from neuroprofile.arrays import Array, batches, child_seed
from neuroprofile.stats.effect_sizes import cliffs_delta, cohens_d, delta_size
from neuroprofile.stats.two_sample import DRAWS, Comparison, compare

QUANTILE = 0.95  # of a class's test distances; as a threshold, it gives a false-positive rate of 5%
BOOTSTRAP_DRAWS = 1000  # a usual number for a 95% percentile interval
DRAWS_PER_CLASS = 40  # permutations, so that the smallest p-value is 0.025 after Bonferroni's correction
MIN_IMAGES = 5  # for a class to count, which is the fewest that the Epps-Singleton test takes
MIN_NOISE_IMAGES = 100  # with fewer, their 1st percentile is little more than their minimum
MIN_IMAGES_FOR_NORMALITY = 20  # the kurtosis half of D'Agostino and Pearson's test is unreliable on fewer
NORMALITY_LEVEL = 0.005  # the significance level at which a neuron counts as not normal
HELD_VALUES = 2**24  # activations of one class that are in memory at once, which is 64 MiB of float32
TESTED_VALUES = 2**17  # activations that SciPy tests at once, since it makes several copies of them


def summarise(distances: pd.DataFrame, class_names: list[str], sets: Sequence[str]) -> pd.DataFrame:
    """The count, mean, sample standard deviation and range of the distances, for each set and class.

    A class without images keeps its row.
    """
    table = []
    for name, k, values in _by_set_and_class(distances, len(class_names), sets):
        row = {"set": name, "class": k, "class_name": class_names[k], "n": len(values)}
        if len(values):
            std = values.std(ddof=1) if len(values) > 1 else math.nan
            row |= {"mean": values.mean(), "std": std, "min": values.min(), "max": values.max()}
        table.append(row)
    return pd.DataFrame(table, columns=["set", "class", "class_name", "n", "mean", "std", "min", "max"])


def compare_sets(
    distances: pd.DataFrame, class_names: list[str], sets: Sequence[str], seed: int
) -> pd.DataFrame:
    """`compare` each set with the set "train", class by class.

    Returns:
        A row for each set and class, with the fields of `Comparison`. `es_p_bonferroni` and `es_p_bh` are
        `es_p_valid`, corrected for the number of classes by Bonferroni's and by Benjamini and Hochberg's method.
    """
    n_classes = len(class_names)
    train = _by_class(distances, "train", n_classes)
    draws = max(DRAWS, DRAWS_PER_CLASS * n_classes - 1)
    rows = []
    for name, k, values in _by_set_and_class(distances, n_classes, sets):
        comparison = compare(train[k], values, seed=child_seed(seed, f"{name} {k}"), draws=draws)
        rows.append({"set": name, "class": k, "class_name": class_names[k], **asdict(comparison)})
    columns = ["set", "class", "class_name", *(field.name for field in fields(Comparison))]
    table = pd.DataFrame(rows, columns=columns)

    position = columns.index("es_p_valid")
    # Bonferroni's correction counts every planned test, whether or not it could be made.
    table.insert(position + 1, "es_p_bonferroni", np.minimum(table.es_p_valid * n_classes, 1.0))
    table.insert(position + 2, "es_p_bh", table.groupby("set").es_p_valid.transform(benjamini_hochberg))
    return table


def benjamini_hochberg(p: ArrayLike) -> np.ndarray:
    """P-values adjusted for the false discovery rate (Benjamini and Hochberg, 1995).

    NaN marks a test that could not be made. It stays NaN, and does not count as a test.
    """
    adjusted = np.array(p, dtype=np.float64)
    was_made = ~np.isnan(adjusted)
    if was_made.any():
        adjusted[was_made] = scipy.stats.false_discovery_control(adjusted[was_made])
    return adjusted


def class_deltas(distances: pd.DataFrame, n_classes: int, sets: Sequence[str]) -> pd.DataFrame:
    """The effect sizes of `compare_sets`, without the cost of its tests."""
    train = _by_class(distances, "train", n_classes)
    rows = []
    for name, k, values in _by_set_and_class(distances, n_classes, sets):
        delta = cliffs_delta(train[k], values)
        rows.append((name, k, len(values), delta, delta_size(delta), cohens_d(train[k], values)))
    return pd.DataFrame(rows, columns=["set", "class", "n_other", "cliffs_delta", "size", "cohens_d"])


def threshold(test_distances: ArrayLike) -> Any:
    """The distance from which an image is flagged: the 95th percentile of its class's test distances.

    It is taken along the last axis. An image under the threshold is said to *pass*.
    """
    return np.quantile(np.asarray(test_distances), QUANTILE, axis=-1)


def relative_distances(distances: pd.DataFrame) -> pd.DataFrame:
    """The rows whose class has a `threshold`, with each distance's `ratio` to it and whether the image `passes`."""
    scored = distances.dropna(subset="distance")
    thresholds = {k: threshold(values) for k, values in _present_classes(scored, "test").items()}
    limit = scored.prediction.map(thresholds).astype(float)
    return scored.assign(ratio=scored.distance / limit, passes=scored.distance < limit)[limit.notna()]


def share_passing(distances: pd.DataFrame, name: str, *, seed: int) -> tuple[float, float, float]:
    """The share of the set `name` that lies under its class's `threshold`, and the ends of its 95% interval.

    The interval comes from a bootstrap of both that set and the test images. The test images matter most,
    because their 95th percentile rests on the few that lie above it. All is NaN if the sets share no class.
    """
    generator = np.random.default_rng(seed)
    test = _present_classes(distances, "test")
    other = _present_classes(distances, name)
    n_images = 0
    n_passing = np.zeros(1 + BOOTSTRAP_DRAWS)  # under the observed thresholds, and then under each resample's
    for k in sorted(test.keys() & other.keys()):
        size = len(test[k])
        thresholds = [threshold(test[k])]
        for draws in batches((BOOTSTRAP_DRAWS, size)):
            resamples = generator.choice(test[k], (draws.stop - draws.start, size))
            thresholds.extend(threshold(resamples))
        n_passing += np.searchsorted(np.sort(other[k]), thresholds)
        n_images += len(other[k])
    if n_images == 0:
        return math.nan, math.nan, math.nan

    shares = n_passing / n_images
    # Resampling the set itself, at given thresholds, makes its count binomial.
    resampled_shares = generator.binomial(n_images, shares[1:]) / n_images
    low, high = np.percentile(resampled_shares, [2.5, 97.5])
    return shares[0], low, high


def share_inside(distances: pd.DataFrame, class_names: list[str], sets: Sequence[str]) -> pd.DataFrame:
    """For each set and class, the share of images that each of three limits would not flag.

    Returns:
        The shares `inside_train_range`, `under_test_p95` and `under_noise_p1`, which is the 1st percentile of the
        class's noise images. A share is NaN where either side has no images, or there are under 100 of noise.
    """
    n_classes = len(class_names)
    train = _by_class(distances, "train", n_classes)
    test = _by_class(distances, "test", n_classes)
    noise = _by_class(distances, "noise", n_classes)
    table = []
    for name, k, values in _by_set_and_class(distances, n_classes, sets):
        row = {"set": name, "class": k, "class_name": class_names[k], "n": len(values)}
        if len(values) and len(train[k]):
            row["inside_train_range"] = np.mean((values >= train[k].min()) & (values <= train[k].max()))
        if len(values) and len(test[k]):
            row["under_test_p95"] = np.mean(values < threshold(test[k]))
        if len(values) and len(noise[k]) >= MIN_NOISE_IMAGES:
            row["under_noise_p1"] = np.mean(values < np.percentile(noise[k], 1))
        table.append(row)
    shares = ["inside_train_range", "under_test_p95", "under_noise_p1"]
    return pd.DataFrame(table, columns=["set", "class", "class_name", "n", *shares])


def _present_classes(distances: pd.DataFrame, set_name: str) -> dict[int, np.ndarray]:
    """One set's distances, for each class that has some."""
    rows = distances[distances["set"] == set_name].dropna(subset="distance")
    return {k: values.to_numpy(dtype=float) for k, values in rows.groupby("prediction").distance}


def _by_class(distances: pd.DataFrame, set_name: str, n_classes: int) -> list[np.ndarray]:
    """One set's distances for every class, in order."""
    present = _present_classes(distances, set_name)
    return [present.get(k, np.empty(0)) for k in range(n_classes)]


def _by_set_and_class(
    distances: pd.DataFrame, n_classes: int, sets: Sequence[str]
) -> Iterator[tuple[str, int, np.ndarray]]:
    """The set's name, the class and its distances, for every class of each distinct set."""
    for name in dict.fromkeys(sets):
        for k, values in enumerate(_by_class(distances, name, n_classes)):
            yield name, k, values


def describe_neurons(activations: Array, labels: np.ndarray, n_classes: int) -> pd.DataFrame:
    """How far the neurons' activations are from normally distributed, within each class.

    Args:
        activations: (images, neurons), which may lie on disk.
        labels: (images,), class indices.
        n_classes: how many rows to return.

    Returns:
        A row for each class. `zero_share` is the share of activations that are 0, and `constant` counts the
        neurons with a single value. Over the other neurons, `median_skew` is the median skewness, and
        `non_normal_share` is the share that D'Agostino and Pearson's test rejects at 0.005 (NaN under 20 images).
    """
    table = []
    for k in range(n_classes):
        rows = np.flatnonzero(labels == k)
        row = {"class": k, "n": len(rows), "neurons": activations.shape[1], "constant": 0}
        if len(rows):
            row |= _describe_class(activations, rows)
        table.append(row)
    columns = ["class", "n", "neurons", "constant", "zero_share", "median_skew", "non_normal_share"]
    return pd.DataFrame(table, columns=columns)


def _describe_class(activations: Array, rows: np.ndarray) -> dict[str, Any]:
    """The last four columns of `describe_neurons`, from the `rows` of one class."""
    n_zeros = 0
    skews: list[float] = []
    rejected: list[bool] = []
    for block in _neuron_blocks(activations, rows):
        n_zeros += int(np.count_nonzero(block == 0))
        varying = block[np.ptp(block, axis=1) > 0]
        if not len(varying):
            continue
        # Skewness and kurtosis ignore location and scale, and on 0..1 fourth powers neither overflow nor cancel.
        scaled = varying - varying.min(axis=1, keepdims=True)
        scaled /= scaled.max(axis=1, keepdims=True)
        skews.extend(scipy.stats.skew(scaled, axis=1))
        if len(rows) >= MIN_IMAGES_FOR_NORMALITY:
            rejected.extend(scipy.stats.normaltest(scaled, axis=1).pvalue < NORMALITY_LEVEL)
    n_neurons = activations.shape[1]
    return {
        "constant": n_neurons - len(skews),
        "zero_share": n_zeros / (len(rows) * n_neurons),
        "median_skew": np.median(skews) if skews else math.nan,
        "non_normal_share": np.mean(rejected) if rejected else math.nan,
    }


def _neuron_blocks(activations: Array, rows: np.ndarray) -> Iterator[np.ndarray]:
    """`activations[rows]` as small blocks (neurons, images). A class too large to hold is read several times."""
    n_images = len(rows)
    n_neurons = activations.shape[1]
    for neurons in batches((n_neurons, n_images), HELD_VALUES):
        held = np.empty((n_images, neurons.stop - neurons.start), activations.dtype)
        for part in batches((n_images, n_neurons)):
            held[part] = activations[rows[part]][:, neurons]
        for block in batches(held.T.shape, TESTED_VALUES):
            yield np.ascontiguousarray(held.T[block], dtype=np.float64)

"""Tables with a row for each set and predicted class, from a table of distances.

`distances` needs the columns set, prediction and distance. Images without a distance are left out.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields

import numpy as np
import pandas as pd

from neuroprofile.seeds import child_seed
from neuroprofile.stats.corrections import benjamini_hochberg, bonferroni
from neuroprofile.stats.effect_sizes import cliffs_delta, cohens_d, delta_size
from neuroprofile.stats.passing import threshold
from neuroprofile.stats.samples import samples_by_class
from neuroprofile.stats.two_sample import DRAWS, Comparison, compare

# Enough for the smallest permutation p to be 0.025 after Bonferroni's correction.
DRAWS_PER_CLASS = 40
# The fewest images for a class to count, and for a 1st percentile of noise that is more than their minimum.
MIN_IMAGES, MIN_NOISE_IMAGES = 5, 100


def summarise(distances: pd.DataFrame, class_names: list[str], sets: Sequence[str]) -> pd.DataFrame:
    """Count, mean, sample standard deviation and range. A class without images keeps its row."""
    rows = []
    for name, k, values in _cells(distances, len(class_names), sets):
        mean, low, high = (values.mean(), values.min(), values.max()) if len(values) else (math.nan,) * 3
        std = values.std(ddof=1) if len(values) > 1 else math.nan
        rows.append((name, k, class_names[k], len(values), mean, std, low, high))
    return pd.DataFrame(rows, columns=["set", "class", "class_name", "n", "mean", "std", "min", "max"])


def compare_sets(
    distances: pd.DataFrame, class_names: list[str], sets: Sequence[str], *, seed: int
) -> pd.DataFrame:
    """Each set against "train", class by class, with `es_p_valid` corrected within each set."""
    train = samples_by_class(distances, "train", len(class_names))
    draws = max(DRAWS, DRAWS_PER_CLASS * len(class_names) - 1)
    rows = [
        {"set": name, "class": k, "class_name": class_names[k]}
        | asdict(compare(train[k], values, seed=child_seed(seed, f"{name} {k}"), draws=draws))
        for name, k, values in _cells(distances, len(class_names), sets)
    ]
    table = pd.DataFrame(rows, columns=["set", "class", "class_name", *(f.name for f in fields(Comparison))])
    by_set = table.groupby("set")["es_p_valid"]
    place = list(table.columns).index("es_p_valid")
    table.insert(place + 1, "es_p_bonferroni", by_set.transform(bonferroni))
    table.insert(place + 2, "es_p_bh", by_set.transform(benjamini_hochberg))
    return table


def class_deltas(distances: pd.DataFrame, n_classes: int, sets: Sequence[str]) -> pd.DataFrame:
    """The effect sizes of `compare_sets`, without the cost of its tests."""
    train = samples_by_class(distances, "train", n_classes)
    rows = []
    for name, k, values in _cells(distances, n_classes, sets):
        delta = cliffs_delta(train[k], values)
        rows.append((name, k, len(values), delta, delta_size(delta), cohens_d(train[k], values)))
    return pd.DataFrame(rows, columns=["set", "class", "n_other", "cliffs_delta", "size", "cohens_d"])


def share_inside(distances: pd.DataFrame, class_names: list[str], sets: Sequence[str]) -> pd.DataFrame:
    """Shares of images that lie within their class's training range, under the 95th percentile of its
    test images, and under the 1st percentile of its noise.

    A share is NaN where either side has no images, or where the class has under 100 noise images.
    """
    n_classes = len(class_names)
    train, test, noise = (samples_by_class(distances, name, n_classes) for name in ("train", "test", "noise"))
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


def _cells(
    distances: pd.DataFrame, n_classes: int, sets: Sequence[str]
) -> Iterator[tuple[str, int, np.ndarray]]:
    for name in dict.fromkeys(sets):
        for k, values in enumerate(samples_by_class(distances, name, n_classes)):
            yield name, k, values

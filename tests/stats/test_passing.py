import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from neuroprofile.stats.by_class import relative_distances, share_inside, share_passing


def table(generator, n_test=200):
    test = pd.DataFrame({"set": "test", "prediction": 0, "distance": generator.normal(size=n_test)})
    return pd.concat(
        [test, pd.DataFrame({"set": "noise", "prediction": 0, "distance": generator.normal(1.5, 1, 5000)})]
    )


def test_each_image_meets_its_own_class_threshold():
    test = pd.DataFrame(
        {"set": "test", "prediction": [0] * 21 + [1] * 21, "distance": [*range(21), *range(100, 121)]}
    )
    other = pd.DataFrame(
        {"set": "noise", "prediction": [0, 0, 1, 1, 2], "distance": [18.5, 19.5, 50, np.nan, 0]}
    )
    assert share_passing(pd.concat([test, other]), "noise", seed=0)[0] == pytest.approx(2 / 3)
    assert np.isnan(share_passing(test, "noise", seed=0)).all()


def test_every_table_of_shares_uses_the_same_threshold():
    # The 95th percentile of 0, 10, ..., 100 is 95, between two images. A distance at it does not pass.
    sets = {"train": [0.0] * 11, "test": np.arange(0.0, 101, 10), "noise": [89.0, 91, 94.9, 95, 99]}
    distances = pd.concat(
        pd.DataFrame({"set": name, "prediction": 0, "distance": sets[name]}) for name in sets
    )
    noise = relative_distances(distances.reset_index(drop=True)).query("set == 'noise'")
    assert noise.ratio.to_numpy() == pytest.approx(np.divide(sets["noise"], 95))
    assert noise.passes.tolist() == [True, True, True, False, False]
    assert share_passing(distances, "noise", seed=0)[0] == 0.6
    assert share_inside(distances, ["a"], ["noise"]).under_test_p95.tolist() == [0.6]


def test_the_interval_covers_the_truth_although_the_threshold_is_estimated():
    generator, truth = np.random.default_rng(0), norm.cdf(norm.ppf(0.95) - 1.5)
    intervals = [share_passing(table(generator), "noise", seed=0)[1:] for _ in range(40)]
    assert sum(low <= truth <= high for low, high in intervals) >= 33

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from neuroprofile.stats.passing import share_passing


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


def test_the_interval_covers_the_truth_although_the_threshold_is_estimated():
    generator, truth = np.random.default_rng(0), norm.cdf(norm.ppf(0.95) - 1.5)
    intervals = [share_passing(table(generator), "noise", seed=0)[1:] for _ in range(40)]
    assert sum(low <= truth <= high for low, high in intervals) >= 33

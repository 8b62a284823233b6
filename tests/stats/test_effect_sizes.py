import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from neuroprofile.stats.effect_sizes import cliffs_delta, cohens_d, delta_interval, delta_size

pytestmark = pytest.mark.filterwarnings("error")
samples = st.lists(st.integers(-5, 5), min_size=2, max_size=20)


def test_delta_by_hand():
    assert cliffs_delta([1, 2, 3], [2, 3, 4]) == pytest.approx(-5 / 9)


def test_delta_needs_no_table_of_pairs():
    values = np.arange(300_000)
    assert cliffs_delta(values + 0.5, values) == pytest.approx(1 / 300_000)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(samples, samples)
def test_delta_counts_pairs_and_lies_in_its_interval(a, b):
    delta = cliffs_delta(a, b)
    assert delta == pytest.approx(np.mean([np.sign(x - y) for x in a for y in b]))
    low, high = delta_interval(a, b)
    assert -1 <= low <= delta <= high <= 1 and low < high
    assert delta_interval(b, a) == pytest.approx((-high, -low))


def test_interval_from_the_whole_table_of_pairs():
    a, b = [1, 4, 4, 6, 9, 12], [0, 2, 4, 5, 7]
    signs = np.sign(np.subtract.outer(a, b))
    d, z = signs.mean(), stats.norm.ppf(0.975)
    rows, columns = signs.mean(axis=1).var(ddof=1), signs.mean(axis=0).var(ddof=1)
    variance = (4 * rows + 5 * columns + ((signs - d) ** 2).sum() / 20) / 30
    for end in delta_interval(a, b):
        # Each end is z errors from d, with the error rescaled to what it would be at that end.
        assert abs(d - end) == pytest.approx(z * math.sqrt(variance * (1 - end**2) / (1 - d**2)))


def test_interval_covers_the_true_delta():
    generator = np.random.default_rng(0)
    truth = 2 * stats.norm.cdf(1 / math.sqrt(2)) - 1
    intervals = [delta_interval(generator.normal(1, 1, 200), generator.normal(0, 1, 40)) for _ in range(600)]
    assert 0.92 < np.mean([low < truth < high for low, high in intervals]) < 0.98


def test_interval_without_overlap_narrows_with_the_smaller_sample():
    assert delta_interval(range(100), range(200, 209)) == pytest.approx((-1, -0.4017), abs=1e-4)
    assert delta_interval(range(1000, 2000), range(900)) == pytest.approx((0.9915, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("delta", "word"),
    [(0.146, "negligible"), (-0.147, "small"), (0.33, "medium"), (-0.474, "large"), (math.nan, "")],
)
def test_size_goes_by_absolute_value(delta, word):
    assert delta_size(delta) == word


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_cohens_d_is_the_t_statistic_rescaled(scale):
    a, b = np.array([3.0, 5, 9, 10]), np.array([1.0, 2, 6])
    expected = stats.ttest_ind(a, b).statistic * math.sqrt(1 / 4 + 1 / 3)
    assert cohens_d(a * scale, b * scale) == pytest.approx(expected)


def test_undefined_effects_are_nan():
    assert np.isnan([cliffs_delta([], [1]), cohens_d(np.empty(0), np.arange(2))]).all()
    assert np.isnan(cohens_d(np.full(3, 0.1), np.full(3, 0.7)))
    assert np.isnan(delta_interval([1], [1, 2])).all()


@pytest.mark.parametrize(
    ("bad", "cause"), [([1, math.nan], "NaN"), ([[1, 2]], "one-dimensional"), (["a"], "numbers")]
)
def test_bad_samples_are_refused(bad, cause):
    with pytest.raises(ValueError, match=cause):
        cliffs_delta([1, 2], bad)

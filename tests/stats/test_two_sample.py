import math
from dataclasses import asdict
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from neuroprofile.stats.two_sample import (
    SplitStatistic,
    compare,
    permutation_p_value,
)

pytestmark = pytest.mark.filterwarnings("error")


def missing(result):
    return {name for name, value in asdict(result).items() if isinstance(value, float) and math.isnan(value)}


ES = {"es_statistic", "es_p", "es_p_valid"}


@pytest.mark.parametrize(("m", "n"), [(5, 7), (24, 24), (24, 25), (9, 6000), (900, 3000)])
def test_split_statistic_is_scipys(m, n):
    generator = np.random.default_rng(m)
    pooled = np.concatenate([generator.gamma(2, 300, m) + 400, generator.gamma(3, 100, n) + 200])
    splits = np.array([np.arange(m), generator.permutation(m + n)[:m]])
    expected = [stats.epps_singleton_2samp(pooled[s], np.delete(pooled, s)).statistic for s in splits]
    np.testing.assert_allclose(SplitStatistic(pooled)(splits), expected, rtol=1e-6)


def test_permutation_p_approaches_that_of_all_splits():
    pooled = np.array([0.3, 1.1, 1.9, 2.2, 4.5, 2.0, 3.1, 3.9, 5.2, 6.4, 7.7])
    splits = [list(split) for split in combinations(range(11), 5)]
    first, second = [pooled[s] for s in splits], [np.delete(pooled, s) for s in splits]
    statistics = stats.epps_singleton_2samp(np.array(first), np.array(second), axis=1).statistic
    exact = np.mean(statistics >= statistics[0])
    assert permutation_p_value(pooled[:5], pooled[5:], draws=9999, seed=0) == pytest.approx(exact, abs=0.015)


def test_permutation_p_keeps_its_level_where_chi_square_does_not():
    generator = np.random.default_rng(0)
    pairs = [(generator.normal(size=600), generator.normal(size=9)) for _ in range(100)]
    assert np.mean([stats.epps_singleton_2samp(a, b).pvalue <= 0.05 for a, b in pairs]) > 0.5
    valid = [permutation_p_value(a, b, draws=39, seed=seed) for seed, (a, b) in enumerate(pairs)]
    assert np.mean(np.array(valid) <= 0.05) < 0.12


def test_identical_tied_samples_give_p_of_one():
    assert compare([0, 1] * 10, [0, 1] * 10).es_p_valid == 1


def test_figures_are_scipys():
    generator = np.random.default_rng(1)
    a, b = generator.normal(size=300), generator.normal(0.25, size=80)
    result = compare(a, b)
    assert (result.n_train, result.n_other, result.note) == (300, 80, "")
    assert (result.es_statistic, result.es_p) == pytest.approx(tuple(stats.epps_singleton_2samp(a, b)))
    assert result.ks_p == pytest.approx(stats.ks_2samp(a, b).pvalue)
    assert result.ranksum_p == pytest.approx(stats.ranksums(a, b).pvalue, rel=0.01)
    assert 0.001 < result.ad_p < 0.25
    assert result.delta_low < result.cliffs_delta < result.delta_high
    assert result.cliffs_delta < 0 and result.cohens_d < 0


def test_seed_and_draws_are_used():
    generator = np.random.default_rng(2)
    a, b = generator.normal(size=60), generator.normal(size=30)
    assert compare(a, b, seed=1) == compare(list(a), list(b), seed=1)
    assert compare(a, b, seed=1).es_p_valid != compare(a, b, seed=2).es_p_valid
    assert compare(a, b + 9).es_p_valid == 1 / 2000
    assert compare(a, b + 9, draws=99).es_p_valid == 1 / 100


def test_large_samples_keep_the_chi_square_p():
    generator = np.random.default_rng(3)
    a, b = generator.normal(size=(2, 2000))
    assert compare(a, b).es_p_valid == compare(a, b).es_p
    assert compare(a, b[1:], draws=9).es_p_valid in np.arange(1, 11) / 10


@pytest.mark.parametrize(
    ("a", "b", "undefined", "reason"),
    [
        (range(20), [1, 5, 30], ES, "5 values"),
        ([0] * 9 + [1], [0] * 9 + [2], ES, "interquartile range"),
        ([1] * 8, [2] * 8, ES | {"cohens_d"}, "varies"),
        ([3] * 8, [3] * 8, ES | {"ad_p", "ranksum_p", "cohens_d"}, "All values are equal"),
        ([1, 2], [3], ES | {"ad_p", "delta_low", "delta_high"}, "4 values"),
    ],
)
def test_what_cannot_be_computed_is_nan_with_a_reason(a, b, undefined, reason):
    result = compare(a, b)
    assert missing(result) == undefined
    assert reason in result.note


def test_an_empty_sample_gives_only_its_sizes():
    result = compare([1, 2, 3], [])
    assert (result.n_train, result.n_other, len(missing(result))) == (3, 0, 10)
    assert "empty" in repr(result) and "nan" not in repr(result)


def test_rank_sum_corrects_for_ties():
    assert compare([0] * 20, [0] * 15 + [1] * 5).ranksum_p == pytest.approx(0.02, abs=0.002)


def test_clipped_anderson_darling_shows_as_a_bound():
    far, same = compare(range(50), range(100, 150)), compare(range(50), range(50))
    assert (far.ad_p, same.ad_p) == (0.001, 0.25)
    assert "at most 0.001" in far.note and "p <= 0.001" in repr(far)
    assert "at least 0.25" in same.note and "p &gt;= 0.25" in same._repr_html_()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_non_finite_values_are_refused(bad):
    with pytest.raises(ValueError, match="first in row 2"):
        compare(range(9), [1, 2, bad, 4, 5])


@settings(derandomize=True, deadline=None, max_examples=80)
@given(*[st.lists(st.integers(0, 3) | st.integers(-1000, 1000), max_size=12)] * 2)
def test_any_samples_give_p_values_or_a_note(a, b):
    result = compare(a, b, draws=19)
    for p in (result.es_p, result.es_p_valid, result.ks_p, result.ad_p, result.ranksum_p):
        assert 0 <= p <= 1 or (math.isnan(p) and result.note)

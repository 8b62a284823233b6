import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom

from neuroprofile.stats.acceptance import images_needed, missed_threshold, safe_threshold


def calibrated(n, seed):
    generator = np.random.default_rng(seed)
    risks = expit(generator.normal(-4, 2.1, n))
    return risks, generator.random(n) < risks


def test_a_threshold_worked_by_hand():
    def threshold(wrong_at, n):
        return safe_threshold(np.arange(1, n + 1), np.arange(1, n + 1) == wrong_at, 0.1)

    # 0.9^29 is the first power under 0.05. One error takes 46 images, so the tests stop before an earlier one.
    assert [threshold(0, 28), threshold(0, 29), threshold(36, 57), threshold(46, 57)] == [None, 29, 35, 57]
    assert threshold(1, 120) == 120  # more images get later starts


@pytest.mark.parametrize("n", [300, 3000])
def test_the_threshold_misses_at_most_one_time_in_twenty(n):
    # The error rate under a score t is 0.04 + t / 50, so it passes 5% at one half, and slowly: the hard case.
    generator, misses = np.random.default_rng(0), 0
    for _ in range(1000):
        values = generator.random(n)
        misses += (safe_threshold(values, generator.random(n) < 0.04 + values / 25, 0.05) or 0) > 0.5
    assert misses <= 50


def test_as_many_images_as_it_asks_for_do_show_a_threshold():
    few = calibrated(100, 0)
    assert safe_threshold(*few, 0.02) is None
    more = [calibrated(images_needed(*few, 0.02), seed) for seed in range(20)]
    assert sum(safe_threshold(*sample, 0.02) is not None for sample in more) >= 14
    assert images_needed(np.full(100, 0.3), np.arange(100) % 3 == 0, 0.02) is None


def test_the_limit_on_misses_allows_as_many_as_a_binomial_test_does():
    scores = np.arange(1, 201) / 256
    missed = np.arange(200) % 4 == 0
    n_allowed = max(count for count in range(50) if binom.cdf(count, 200, 0.1) <= 0.05)
    assert (missed & (scores <= missed_threshold(scores, missed, 0.1))).sum() == n_allowed
    assert missed_threshold(scores[:28], np.zeros(28, bool), 0.1) == 0
    assert missed_threshold(scores[:29], np.zeros(29, bool), 0.1) == np.inf

import numpy as np
import pytest
from scipy import stats

from neuroprofile.arrays import ValueRange
from neuroprofile.study.derived import NOISE_KINDS, Noise


def noise(kind, like, seed=0, n=200):
    return Noise(like, n, kind, ValueRange.of(like), seed)[:]


def test_uniform_noise_draws_every_value_equally_often(toy):
    assert stats.chisquare(np.bincount(noise("uniform", toy[1]).ravel(), minlength=256)).pvalue > 0.01


@pytest.mark.parametrize("kind", NOISE_KINDS)
def test_noise_is_seeded_and_keeps_the_range_of_the_data(kind):
    like = np.random.default_rng(0).uniform(-1, 0.5, (20, 5, 4, 3)).astype(np.float32)
    drawn = noise(kind, like)
    assert like.min() <= drawn.min() < -0.9 and 0.4 < drawn.max() <= like.max()
    assert np.array_equal(drawn, noise(kind, like)) and not np.array_equal(drawn, noise(kind, like, seed=1))


def test_filling_by_column_transposes_the_same_draws():
    like = np.arange(32, dtype=np.uint8).reshape(2, 4, 4, 1)
    assert np.array_equal(noise("by_column", like), noise("uniform", like).swapaxes(1, 2))


def test_shuffling_keeps_an_images_pixels(toy):
    like = toy[1][:1]
    shuffled = noise("shuffled", like, n=1)
    assert sorted(shuffled.ravel()) == sorted(like.ravel()) and not np.array_equal(shuffled, like)


def test_noise_read_in_any_order_is_one_generators_draws_in_turn():
    like = np.zeros((1, 1024, 1024, 1), np.uint8)  # four to a batch
    drawn = Noise(like, 10, "uniform", ValueRange(0, 255, True), 3)
    expected = np.random.default_rng(3).integers(0, 255, drawn.shape, endpoint=True)
    for rows in ([9], [5, 0, 8], [3, 4]):
        assert np.array_equal(drawn[rows], expected[rows])

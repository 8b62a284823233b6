import numpy as np
import pytest

from neuroprofile.arrays import ValueRange
from neuroprofile.changes.families import Batch
from neuroprofile.images.attacks import attack, pixel_noise, rotated_and_back

BYTES = ValueRange(0, 255, True)


def batch_of(images):
    return Batch(images, np.arange(len(images)), np.zeros(len(images), int), 0)


def test_pixel_noise_keeps_its_bound_and_the_range(toy):
    images = toy[1]
    noisy = pixel_noise(batch_of(images), 0.5, values=BYTES, seed=0)
    norms = np.linalg.norm((noisy - images).reshape(80, -1), axis=1) / 255
    assert norms.min() > 0.3 and norms.max() <= 0.5 + 1e-6 and noisy.min() >= 0 and noisy.max() <= 255


def test_an_image_gets_the_same_noise_in_any_batch(toy):
    batch, some = batch_of(toy[1]), np.array([7, 3])
    whole, part = (pixel_noise(each, 0.5, values=BYTES, seed=0) for each in (batch, batch.some(some)))
    assert np.array_equal(part, whole[some])


@pytest.mark.parametrize("steps", [1, 5])
def test_an_attack_on_a_linear_loss_ends_in_the_corner_of_its_box(steps):
    def gradient(images, labels):
        return np.reshape([2, 1, -1, 0], images.shape)

    batch = batch_of(np.array([[[[100], [250], [3], [7]]]], np.uint8))
    attacked = attack(batch, 10 / 255, gradient=gradient, values=BYTES, steps=steps)
    assert attacked.ravel() == pytest.approx([110, 255, 0, 7])


def test_there_and_back_undoes_a_quarter_turn_and_blurs_otherwise():
    image = np.random.default_rng(0).random((1, 9, 9, 1), np.float32)
    assert np.array_equal(rotated_and_back(batch_of(image), 90), image)
    assert rotated_and_back(batch_of(image), 45)[0, 3:6, 3:6].std() < 0.7 * image[0, 3:6, 3:6].std()
    assert rotated_and_back(batch_of(np.ones((1, 9, 20, 1), np.float32)), 45).min() > 0.4

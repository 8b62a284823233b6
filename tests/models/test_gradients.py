import numpy as np
import pytest
from scipy.special import softmax

from neuroprofile import Classifier
from neuroprofile.models.classifier import fine_tuned, loss_gradient
from neuroprofile.models.keras import keras
from neuroprofile.study.fine_tuning import random_batches

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")


def linear_net(scale=1.0):
    model = keras.Sequential(
        [keras.Input((2, 2, 1)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    )
    model.set_weights([np.random.default_rng(0).normal(size=(4, 3)), np.zeros(3)])
    return Classifier(model, input_scale=scale)


def test_the_gradient_points_as_that_of_cross_entropy_even_when_softmax_saturates():
    images = np.random.default_rng(1).random((6, 2, 2, 1), np.float32)
    net, labels = linear_net(), np.arange(6) % 3
    weights = net.model.get_weights()[0]
    expected = (softmax(images.reshape(6, 4) @ weights, axis=1) - np.eye(3)[labels]) @ weights.T
    found = loss_gradient(net, (2, 2, 1))(images, labels).reshape(6, 4)
    unit = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (found, expected)]
    assert unit[0] == pytest.approx(unit[1], abs=1e-5)
    certain = linear_net(scale=1e4)
    assert (loss_gradient(certain, (2, 2, 1))(images, certain.predict(images)) != 0).all()


def test_a_model_that_takes_integers_has_no_gradient():
    stack = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3)]
    net = Classifier(keras.Sequential([keras.Input((2, 2, 1), dtype="uint8"), *stack]))
    assert loss_gradient(net, (2, 2, 1)) is None


def test_fine_tuning_lowers_the_loss_of_a_copy():
    images, labels = np.random.default_rng(1).random((50, 2, 2, 1)), np.zeros(50, np.int64)
    net = linear_net()
    before = net.trace(images).probabilities
    tuned = fine_tuned(net, (2, 2, 1), random_batches(images, labels, 0), steps=30, seed=0)
    assert (tuned.trace(images).probabilities[:, 0] > before[:, 0]).all()
    assert np.array_equal(net.trace(images).probabilities, before)

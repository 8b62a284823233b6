from dataclasses import replace

import numpy as np
import pytest

from neuroprofile import Classifier
from neuroprofile.study import networks
from neuroprofile.study.recipe import Recipe
from neuroprofile.study.training import cache_key, train_network, untrained_network

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")
RECIPE = Recipe(
    network="mlp",
    width=16,
    activation="relu",
    batch_norm=False,
    epochs=3,
    batch_size=8,
    learning_rate=0.01,
    seed=0,
)


@pytest.mark.parametrize("shape", [(3, 2, 1), (200, 90, 3)])
def test_our_network_takes_any_image_size_and_lists_its_hidden_layers(shape, toy_dataset):
    net = Classifier(
        untrained_network(replace(RECIPE, network="cnn"), replace(toy_dataset, image_shape=shape))
    )
    assert net.trace(np.zeros((1, *shape))).activations.shape == (1, 16)
    assert net.model.count_params() < 50_000
    assert net.hidden_layers(shape) == ["conv1", "conv2", "profile"]


def test_a_network_is_trained_once_and_its_history_is_its_own(toy_dataset, toy_split, tmp_path, monkeypatch):
    given = RECIPE, toy_dataset, toy_split[:60], toy_split[60:]
    net, history = train_network(*given, caches=[tmp_path / "own", tmp_path / "shared"])
    assert history.epoch.tolist() == [1, 2, 3]
    accuracy = (net.predict(toy_split.images[60:]) == toy_split.labels[60:]).mean()
    assert history.test_accuracy.iloc[-1] == pytest.approx(accuracy)
    monkeypatch.delattr(networks, "fit")
    for cache in ("shared", "other"):
        again, same_history = train_network(*given, caches=[tmp_path / "other", tmp_path / cache])
        assert again.identity() == net.identity() and same_history.equals(history)


@pytest.mark.parametrize("suffix", [".keras", ".csv"])
@pytest.mark.release
def test_a_damaged_file_in_the_cache_is_made_again(toy_dataset, toy_split, tmp_path, suffix):
    given = RECIPE, toy_dataset, toy_split[:60], toy_split[60:]
    net, history = train_network(*given, caches=[tmp_path])
    (damaged,) = tmp_path.glob(f"*{suffix}")
    damaged.write_bytes(damaged.read_bytes()[:-20])
    again, same_history = train_network(*given, caches=[tmp_path])
    assert again.identity() == net.identity() and same_history.equals(history)


def test_other_settings_images_or_labels_make_another_network(toy_dataset, toy_split):
    dataset, train, test = toy_dataset, toy_split[:60], toy_split[60:]
    keys = {
        cache_key(RECIPE, dataset, train, test),
        cache_key(replace(RECIPE, seed=1), dataset, train, test),
        cache_key(RECIPE, replace(dataset, input_scale=1.0), train, test),
        cache_key(RECIPE, dataset, replace(train, images=train.images[::-1]), test),
        cache_key(RECIPE, dataset, replace(train, labels=train.labels[::-1]), test),
    }
    assert len(keys) == 5 and cache_key(RECIPE, dataset, toy_split[:60], test) in keys


def test_another_optimizer_makes_another_network(toy_dataset, toy_split, monkeypatch):
    before = cache_key(RECIPE, toy_dataset, toy_split, toy_split)
    monkeypatch.setattr(networks, "FusedAdam", networks.keras.optimizers.Adam)
    assert cache_key(RECIPE, toy_dataset, toy_split, toy_split) != before

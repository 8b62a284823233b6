"""Training the study's own networks, with a cache so that no network is trained twice.

A cache is a folder with three files for each network, named by `cache_key`: the model (.keras), its training
history (.csv), and the checksums of both (.sha256). TensorFlow is imported only when it is needed.
"""

import inspect
import shutil
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from neuroprofile.arrays import content_hash
from neuroprofile.checks import needing
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.models.classifier import Classifier
from neuroprofile.models.preprocessor import preprocess_of
from neuroprofile.storage.files import digest, hash_of, write_text, written_whole
from neuroprofile.storage.tables import read_table, write_table
from neuroprofile.study.recipe import Recipe


def untrained_network(recipe: Recipe, dataset: Dataset) -> Any:
    """A Keras model of the recipe's architecture for the data, with random weights."""
    return _import_networks().build(recipe, dataset.shape, dataset.n_classes)


def cache_key(recipe: Recipe, dataset: Dataset, train: Split, test: Split) -> str:
    """A hash of everything that determines a network and its history: the recipe, the data and the code."""
    networks = _import_networks()
    code = [inspect.getsource(networks), inspect.getsource(networks.FusedAdam)]
    data = [content_hash(array) for array in (train.images, train.labels, test.images, test.labels)]
    return hash_of(recipe, dataset.n_classes, dataset.input_scale, code, data)


def train_network(
    recipe: Recipe, dataset: Dataset, train: Split, test: Split, *, caches: Sequence[Path]
) -> tuple[Classifier, pd.DataFrame]:
    """Train a network, unless one of the caches has it already.

    Args:
        recipe: What to train.
        dataset: The image shape, the number of classes and the scale of the pixels.
        train: The images to train on.
        test: Images to measure after each epoch. They have no influence on the network.
        caches: At least one folder. Afterwards, each of them has the network.

    Returns:
        The network, and a row for each "epoch" with the loss and the accuracy on both splits.
    """
    key = cache_key(recipe, dataset, train, test)
    hits = [cache for cache in caches if _has_network(cache, key)]
    source = hits[0] if hits else caches[0]
    model_file = source / f"{key}.keras"
    history_file = source / f"{key}.csv"
    if not hits:
        with written_whole(model_file) as scratch:
            history = _import_networks().fit(recipe, dataset, train, test, scratch)
            write_table(history_file, history)
    for cache in caches:
        if cache not in hits:
            cache_network(model_file, history_file, cache, key)
    return Classifier(model_file, preprocess=preprocess_of(dataset)), read_table(history_file)


def cache_network(model_file: Path, history_file: Path, cache: Path, key: str) -> None:
    """Copy a trained network into a cache. The checksums come last, so an interrupted copy counts as missing."""
    for path in (model_file, history_file):
        with written_whole(cache / f"{key}{path.suffix}") as scratch:
            shutil.copyfile(path, scratch)
    write_text(cache / f"{key}.sha256", _checksums(cache, key))


def _has_network(cache: Path, key: str) -> bool:
    """Whether the cache has this network. A damaged or exchanged file counts as a missing one."""
    if not all((cache / f"{key}{suffix}").is_file() for suffix in (".keras", ".csv", ".sha256")):
        return False
    return (cache / f"{key}.sha256").read_bytes() == _checksums(cache, key).encode()


def _checksums(cache: Path, key: str) -> str:
    """The checksums of a network's model and history, in the format of `sha256sum`."""
    return "".join(f"{digest(cache / name)}  {name}\n" for name in (f"{key}.keras", f"{key}.csv"))


def _import_networks() -> ModuleType:
    """The module that needs TensorFlow. If that is not installed, the error says how to install it."""
    with needing("keras"):
        from neuroprofile.study import networks
    return networks

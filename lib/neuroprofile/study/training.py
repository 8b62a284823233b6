"""Our own networks: what to train, and the cache that spares training it twice."""

import inspect
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import pandas as pd

from neuroprofile.arrays import content_hash
from neuroprofile.checks import needing
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.images.preprocess import preprocess_of
from neuroprofile.models.classifier import Classifier
from neuroprofile.storage.files import digest, hash_of, write_text, written_whole
from neuroprofile.storage.tables import read_table, write_table


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All but `seed` are the settings of the same names."""

    network: str
    width: int
    activation: str
    batch_norm: bool
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int

    @classmethod
    def of(cls, settings: Any, *, seed: int) -> Self:
        return cls(**{f.name: getattr(settings, f.name) for f in fields(cls) if f.name != "seed"}, seed=seed)

    def untrained(self, dataset: Dataset) -> Any:
        return _networks().build(self, dataset.shape, dataset.n_classes)

    def key(self, dataset: Dataset, train: Split, test: Split) -> str:
        """A hash of all that a trained network follows from: data, settings and training code."""
        code = inspect.getsource(_networks()), inspect.getsource(_networks().FusedAdam)
        data = [content_hash(array) for array in (train.images, train.labels, test.images, test.labels)]
        return hash_of(self, dataset.n_classes, dataset.input_scale, code, data)


def train_network(
    recipe: Recipe, dataset: Dataset, train: Split, test: Split, *, caches: Sequence[Path]
) -> tuple[Classifier, pd.DataFrame]:
    """The trained network, and a row per epoch. `test` is only watched: it selects nothing.

    A network that one of the folders `caches` has is not trained again. Afterwards each of them has it.
    """
    key = recipe.key(dataset, train, test)
    having = [cache for cache in caches if _has_network(cache, key)]
    source = (having or caches)[0]
    model, history = source / f"{key}.keras", source / f"{key}.csv"
    if not having:
        with written_whole(model) as scratch:
            write_table(history, _networks().fit(recipe, dataset, train, test, scratch))
    for cache in caches:
        if cache not in having:
            cache_network(model, history, cache, key)
    return Classifier(model, preprocess=preprocess_of(dataset)), read_table(history)


def cache_network(model: Path, history: Path, cache: Path, key: str) -> None:
    for path in (model, history):
        with written_whole(cache / f"{key}{path.suffix}") as scratch:
            shutil.copyfile(path, scratch)
    write_text(cache / f"{key}.sha256", _checksums(cache, key))


def _networks() -> Any:
    with needing("keras"):
        from neuroprofile.study import networks
    return networks


def _has_network(cache: Path, key: str) -> bool:
    """A damaged or exchanged file counts as a missing one."""
    files = [cache / f"{key}{suffix}" for suffix in (".sha256", ".keras", ".csv")]
    return all(map(Path.is_file, files)) and files[0].read_bytes() == _checksums(cache, key).encode()


def _checksums(cache: Path, key: str) -> str:
    return "".join(f"{digest(cache / name)}  {name}\n" for name in (f"{key}.keras", f"{key}.csv"))

"""How many images each step of an audit takes. None depends on the model, so two audits can be paired."""

import math
from typing import Any, NamedTuple

import numpy as np

from neuroprofile.arrays import as_many_as_fit
from neuroprofile.data.dataset import are_thumbnails

# For each size: the most images, and the most pixel values among them, which stand in for the time of a pass.
_USUAL = {
    "train_size": (10_000, 120_000_000),
    "unfamiliar_size": (2000, 45_000_000),
    "copies": (1000, 30_000_000),
    "errors_size": (1000, 12_000_000),
    "search_size": (500, 310_000),
    "check_size": (256, 7_200_000),
}
_FEWEST_SEARCHED, _TRAINING_PER_CLASS, _COPIES_OF_AN_IMAGE, _MOST_FITTED_ON = 50, 10, 4, 5000


class Sizes(NamedTuple):
    train_size: int
    unfamiliar_size: int
    copies: int
    errors_size: int
    search_size: int
    check_size: int
    approximate: bool

    @classmethod
    def under(cls, settings: Any, shape: tuple[int, ...], n_test: int, n_classes: int) -> "Sizes":
        usual = {name: as_many_as_fit(shape, *limits) for name, limits in _USUAL.items()}
        usual["train_size"] = max(usual["train_size"], _TRAINING_PER_CLASS * n_classes)
        usual["search_size"] = max(usual["search_size"], _FEWEST_SEARCHED)
        usual["copies"] = min(usual["copies"], _COPIES_OF_AN_IMAGE * n_test)
        approximate = not are_thumbnails(shape) if settings.approximate is None else settings.approximate
        return cls(
            **{name: getattr(settings, name, None) or usual[name] for name in usual}, approximate=approximate
        )


def share_to_fit_on(n_test: int) -> float:
    return min(0.5, _MOST_FITTED_ON / n_test)


def from_each_class(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask that holds this share of every class, as nearly as can be."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    chosen = np.zeros(len(labels), bool)
    chosen[
        order[(np.arange(math.ceil(share * len(labels))) / share).astype(int).clip(max=len(labels) - 1)]
    ] = True
    return chosen


def evenly_by_class(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """`size` rows, in order, with as many of each class as can be, so that a rare one is not lost."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    ranks = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.argsort(ranks, kind="stable")[:size]])

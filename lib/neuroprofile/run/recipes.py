"""Trying the usual ways to preprocess images on a model, in case one fits better than the one given."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from neuroprofile.arrays import ValueRange
from neuroprofile.models.classifier import Classifier, with_preprocess
from neuroprofile.models.preprocess import Preprocess

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CAFFE = {"mean": (103.939, 116.779, 123.68), "bgr": True}
_PLAIN: dict[str, Any] = {"mean": None, "std": None, "bgr": False}
_CLEAR = 2.5  # standard errors of a paired difference
_LEVEL = 0.02  # accuracies this near are told apart by their loss


class Fit(NamedTuple):
    """Of a preprocessing, with a loss and a flag for each image."""

    preprocess: Preprocess
    losses: np.ndarray
    right: np.ndarray


def fit_of(net: Classifier, preprocess: Preprocess, images: np.ndarray, labels: np.ndarray) -> Fit:
    try:
        trace = with_preprocess(net, preprocess).trace(images)
    except ValueError:  # the logits overflowed
        return Fit(preprocess, np.full(len(labels), np.inf), np.zeros(len(labels), bool))
    losses = -log_softmax(trace.logits, axis=1)[np.arange(len(labels)), labels]
    return Fit(preprocess, losses, trace.predictions == labels)


def better_fit(net: Classifier, given: Fit, images: np.ndarray, labels: np.ndarray) -> Fit | None:
    others = dict.fromkeys(_usual(given.preprocess, ValueRange.of(images), images.shape[-1] == 3))
    fits = [fit_of(net, other, images, labels) for other in others if other != given.preprocess]
    better = [fit for fit in fits if _clearly_better(fit, given)]
    top = max((fit.right.mean() for fit in better), default=0)
    level = [fit for fit in better if fit.right.mean() >= top - _LEVEL]
    return min(level, key=lambda fit: fit.losses.mean(), default=None)


def as_flags(preprocess: Preprocess, instead_of: Preprocess | None = None) -> str:
    """With those that take back what `instead_of` has."""
    scale = preprocess.scale
    words = [f"--input-scale {'1/255' if math.isclose(scale, 1 / 255) else format(scale, 'g')}"]
    for name, neutral in (("mean", 0), ("std", 1)):
        if (values := getattr(preprocess, name)) or getattr(instead_of, name, None):
            words.append(f"--{name} {','.join(f'{value:g}' for value in values or [neutral])}")
    if preprocess.bgr or getattr(instead_of, "bgr", False):
        words.append("--bgr" if preprocess.bgr else "--no-bgr")
    return " ".join(words)


def _usual(given: Preprocess, values: ValueRange, colour: bool) -> Iterator[Preprocess]:
    unit, full = (1 / 255, 1.0) if values.high > 2 else (1.0, 255.0)
    recipes: list[dict[str, Any]] = [{"scale": scale} for scale in (1.0, 1 / 255, 255.0) if scale <= full]
    recipes.append({"scale": unit, "mean": 0.5, "std": 0.5})
    if colour:
        recipes += [{"scale": unit, **_IMAGENET}, {"scale": full, **_CAFFE}]
        recipes += [{"scale": unit, "bgr": True}, {"scale": full, "bgr": True}]
    yield from (replace(given, **_PLAIN | recipe) for recipe in recipes)
    if given.mean or given.std:
        yield replace(given, scale=unit)
    if colour:
        yield replace(given, bgr=not given.bgr)


def _clearly_better(fit: Fit, given: Fit) -> bool:
    won, lost = (fit.right & ~given.right).sum(), (given.right & ~fit.right).sum()
    if won - lost > _CLEAR * math.sqrt(won + lost):
        return True
    # Accuracy barely moves when a network of ReLUs gets pixels 255 times too large, but the loss does. A larger
    # scale always lowers the loss of a model that makes no errors, so that must also mend some.
    gain, ratio = (won - lost) / len(fit.right), fit.preprocess.scale / given.preprocess.scale
    mended = (ratio > 10 and gain > 0.01) or (ratio < 0.1 and gain >= -0.05)
    return mended and fit.losses.mean() < 0.8 * given.losses.mean()

"""Signs that a model or its images are misread. Each stops the work, unless the setting `despite` names its kind."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy.special import log_softmax

from neuroprofile.arrays import ValueRange, extremes
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.images.pixel_range import scale_problem
from neuroprofile.models.classifier import Classifier, has_sigmoids, with_preprocess
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.trace import Trace

Sign = tuple[str, str]  # its kind, and what was seen with the remedy

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CAFFE = {"mean": (103.939, 116.779, 123.68), "bgr": True}
_PLAIN: dict[str, Any] = {"mean": None, "std": None, "bgr": False}
_CLEAR = 2.5  # standard errors of a paired difference
_LEVEL = 0.02  # accuracies this near are told apart by their loss
_LEAST_KAPPA, _MOST_WITH_TWO_LABELS, _MOST_SPANS_AWAY = 0.1, 0.1, 2


def overruled(signs: Iterable[Sign], despite: Collection[str] | None) -> list[str]:
    """A sentence for the page on each sign, if the user has overruled them all."""
    said = []
    for kind, text in signs:
        if kind not in (despite or ()):
            raise ValueError(f"{text} If it is meant so, add --despite {kind}.")
        said.append(f"You chose to go on, with --despite {kind}. {text}")
    return said


def in_pixels(sets: dict[str, Split], values: ValueRange) -> Iterator[Sign]:
    """`values` is the range of the first set."""
    (first, own), *others = sets.items()
    for name, split in others:
        if problem := scale_problem(split.images, values[:2], f"the {first} set"):
            yield "pixels", f"The {name} set: {problem}"
    if own.images.dtype != np.uint8:
        low, high, _ = extremes(own.images)
        row = (beyond := np.maximum(values.low - low, high - values.high)).argmax()
        if beyond[row] > _MOST_SPANS_AWAY * values.span:
            seen = f"from {low[row]:g} to {high[row]:g}, and the rest {values.low:g} to {values.high:g}"
            yield "pixels", f"Row {own.rows[row]} of the {first} set has pixels {seen}. Is it an image?"


def in_answers(net: Classifier, sample: Split, trace: Trace, data: Dataset, offset: Any) -> Iterator[Sign]:
    """In the model's `trace` of some labelled images. `offset` is as for `in_labels`."""
    labels, several = sample.labels, ((trace.logits > 0).sum(axis=1) > 1).mean()
    if has_sigmoids(net, data.shape) and several > _MOST_WITH_TWO_LABELS:
        seen = f"The model has independent sigmoids, and gives {several:.0%} of the images several labels."
        yield "sigmoids", f"{seen} A multi-label model cannot be judged by one label an image."
    given = _Fit.of(net.preprocess, trace.logits, labels)
    if best := _better_fit(net, given, sample.images[:], labels):
        flags, used = as_flags(best.preprocess, net.preprocess), as_flags(net.preprocess)
        seen = f"accuracy is {best.right.mean():.1%} against {given.right.mean():.1%}"
        losses = f"loss {best.loss:.3g} against {given.loss:.3g}"
        yield "preprocessing", f"{flags} fits this model better than {used}: {seen}, and {losses}."
    else:
        yield from in_labels(trace.predictions, labels, data.class_names, offset)


def in_labels(predictions: np.ndarray, labels: np.ndarray, names: list[str], offset: Any) -> Iterator[Sign]:
    """Whether the labels fit when they are counted otherwise, or else the accuracy is near chance.

    `offset` is what was added to the labels, or None if they were names.
    """
    right = predictions == labels
    readings = {} if offset is None else {f"give --label-offset {offset + by}": labels + by for by in (1, -1)}
    if offset is None and all(name.isdecimal() for name in names):
        order = sorted(names, key=int)
        readings[f"give --classes {','.join(order)}"] = np.array([*map(order.index, names)])[labels]
    # Each half of the images is renumbered as suits the other half, or any model would seem to gain.
    halves, matched = np.argsort(np.argsort(labels, kind="stable")) % 2 == 0, labels.copy()
    for half in (halves, ~halves):
        matched[half] = _matching(predictions[~half], labels[~half], len(names))[labels[half]]
    order = [names[k] for k in np.argsort(_matching(predictions, labels, len(names)))]
    advice = "give --classes" if offset is None else "renumber the labels, since its outputs stand for"
    readings[f"{advice} {','.join(order)}"] = matched
    remedy = max(readings, key=lambda each: (predictions == readings[each]).sum())
    seen, best = f"The model gets {right.mean():.1%} of {len(labels)} images right", readings[remedy]
    if _wins(predictions == best, right) and not _is_near_chance(predictions, best):
        other = f"{(predictions == best).mean():.1%} with the classes numbered otherwise"
        yield "classes", f"{seen}, but {other}, as after a background class or another sorting: {remedy}."
    elif _is_near_chance(predictions, labels):
        causes = "the classes' order (--classes) and the preprocessing (--input-scale, --mean, --std)"
        yield "chance", f"{seen}, which is near chance. Check {causes}."


def _matching(predictions: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    """The output for each label, one to one, under which most predictions are right. On a tie a label stays."""
    seen, places = np.unique([labels, predictions], return_inverse=True)
    counts, outputs = np.eye(len(seen)) / (len(seen) + 1), np.arange(n_classes)
    np.add.at(counts, tuple(places.reshape(2, -1)), 1)
    outputs[seen] = seen[scipy.optimize.linear_sum_assignment(counts, maximize=True)[1]]
    return outputs


def _is_near_chance(predictions: np.ndarray, labels: np.ndarray) -> bool:
    """By Cohen's kappa, so that always naming the commonest class counts as chance."""
    by_chance = np.bincount(predictions, minlength=labels.max() + 1)[labels].mean() / len(labels)
    return bool((predictions == labels).mean() - by_chance <= _LEAST_KAPPA * (1 - by_chance))


def _wins(right: np.ndarray, others_right: np.ndarray) -> bool:
    won, lost = (right & ~others_right).sum(), (others_right & ~right).sum()
    return bool(won - lost > _CLEAR * math.sqrt(won + lost))


class _Fit(NamedTuple):
    preprocess: Preprocess
    loss: float
    right: np.ndarray
    is_near_chance: bool

    @classmethod
    def of(cls, preprocess: Preprocess, logits: np.ndarray, labels: np.ndarray) -> "_Fit":
        loss, answers = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean(), logits.argmax(1)
        return cls(preprocess, loss, answers == labels, _is_near_chance(answers, labels))

    def beats(self, given: "_Fit") -> bool:
        # Accuracy barely moves when a network of ReLUs gets pixels 255 times too large, but the loss does. A larger
        # scale always lowers the loss of a model that makes no errors, so that must also mend some.
        gain, ratio = self.right.mean() - given.right.mean(), self.preprocess.scale / given.preprocess.scale
        is_rescaled = (ratio > 10 and gain > 0.01) or (ratio < 0.1 and gain >= -0.05)
        mended = is_rescaled and self.loss < 0.8 * given.loss
        return not self.is_near_chance and (mended or _wins(self.right, given.right))


def _better_fit(net: Classifier, given: _Fit, images: np.ndarray, labels: np.ndarray) -> _Fit | None:
    fits = []
    for other in dict.fromkeys(_usual(given.preprocess, ValueRange.of(images), images.shape[-1] == 3)):
        with suppress(ValueError):  # the logits overflowed
            if other != given.preprocess:
                fits.append(_Fit.of(other, with_preprocess(net, other).trace(images).logits, labels))
    better = [fit for fit in fits if fit.beats(given)]
    top = max((fit.right.mean() for fit in better), default=0)
    return min((x for x in better if x.right.mean() >= top - _LEVEL), key=lambda x: x.loss, default=None)


def as_flags(preprocess: Preprocess, instead_of: Preprocess | None = None) -> str:
    """With those that take back what `instead_of` has."""
    scale = preprocess.scale
    is_fraction = scale < 0.1 and math.isclose(1 / scale, round(1 / scale))
    words = [f"--input-scale 1/{round(1 / scale)}" if is_fraction else f"--input-scale {scale:g}"]
    for name, neutral in (("mean", 0), ("std", 1)):
        if (values := getattr(preprocess, name)) or getattr(instead_of, name, None):
            words.append(f"--{name} {','.join(f'{value:g}' for value in values or [neutral])}")
    if preprocess.bgr or getattr(instead_of, "bgr", False):
        words.append("--bgr" if preprocess.bgr else "--no-bgr")
    return " ".join(words)


def _usual(given: Preprocess, values: ValueRange, colour: bool) -> Iterator[Preprocess]:
    white = 2 ** max(8, 2 * math.ceil(math.log2(values.high + 1) / 2)) - 1 if values.high > 2 else 1
    unit, full = 1 / white, 255 / white
    scales = 1.0, unit, full, 1 / 255, 1 / values.high if values.high > 2 else 1.0
    recipes: list[dict[str, Any]] = [{"scale": scale} for scale in scales]
    recipes.append({"scale": unit, "mean": 0.5, "std": 0.5})
    if colour:
        recipes += [{"scale": unit, **_IMAGENET}, {"scale": full, **_CAFFE}]
        recipes += [{"scale": unit, "bgr": True}, {"scale": full, "bgr": True}]
    yield from (replace(given, **_PLAIN | recipe) for recipe in recipes)
    if given.mean or given.std:
        yield replace(given, scale=unit)
    if colour:
        yield replace(given, bgr=not given.bgr)

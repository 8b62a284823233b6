"""Input checks: whether the preprocessing, the class order and the pixel range suit a user's model.

A failed check stops an audit or a run before any long work, unless the setting `despite` names it.
The checks of the labels, and the paired test that all checks use, are in `data.label_checks`.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from scipy.special import entr, log_softmax

from neuroprofile.arrays import ValueRange, extremes
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.data.label_checks import (
    MIN_SKILL,
    Failure,
    enforce,
    is_more_accurate,
    is_near_chance,
    paired_z,
)
from neuroprofile.images.pixel_range import scale_problem
from neuroprofile.images.preprocess import Preprocess
from neuroprofile.models.classifier import with_preprocess
from neuroprofile.models.traced_sample import TracedSample

MAX_Z_OF_A_TIE = 2.0  # standard errors of a paired difference, within which two accuracies count as equal
# Overfitting or a few unlucky images can explain a smaller ratio of two log losses.
MIN_LOSS_RATIO = 4.0
# In nats an image. The ratio of two smaller losses can hang on a single error.
MIN_EXCESS_LOSS = 1.0
# How far an image may lie outside its set's pixel range, in widths of that range.
MAX_SPANS_OUTSIDE = 2

IMAGENET_MEAN = (0.485, 0.456, 0.406)  # torchvision's, for RGB from 0 to 1
IMAGENET_STD = (0.229, 0.224, 0.225)
CAFFE_MEAN = (103.939, 116.779, 123.68)  # Keras's "caffe" mode, for BGR from 0 to 255


def check_inputs(
    sets: Mapping[str, Split],
    dataset: Dataset,
    sample: TracedSample | None,
    settings: Any,
    *,
    labels_are_names: bool,
    skip: Collection[str] = (),
    usual_accuracy: float | None = None,
) -> list[Failure]:
    """Run the checks that are not in `skip`, and report their failures as `enforce` does.

    `dataset` describes the first of the `sets`. Without a model there is no `sample`, and only pixels are checked.
    `usual_accuracy` is as for `check_model`.
    """
    warnings = enforce(check_pixels(sets, dataset.values), settings.despite)
    if sample is not None:
        label_offset = None if labels_are_names else settings.label_offset or 0
        failures = check_model(sample, dataset, label_offset, usual_accuracy)
        warnings += enforce((each for each in failures if each.check not in skip), settings.despite)
    return warnings


def check_pixels(sets: Mapping[str, Split], values: ValueRange) -> Iterator[Failure]:
    """Find sets, and images of the first set, that are far from the first set's pixel range `values`."""
    first_name, *other_names = sets
    for name in other_names:
        owner = f"the {first_name} set"
        problem = scale_problem(sets[name].images, values[:2], owner, labelled=name != "unfamiliar")
        if problem:
            yield Failure("pixels", f"The {name} set: {problem}")

    first = sets[first_name]
    if first.images.dtype == np.uint8:
        return
    lows, highs, _ = extremes(first.images)
    outside = np.maximum(values.low - lows, highs - values.high)
    worst = outside.argmax()
    if outside[worst] > MAX_SPANS_OUTSIDE * values.span:
        yield Failure(
            "pixels",
            f"Row {first.rows[worst]} of the {first_name} set has pixels from {lows[worst]:g} to "
            f"{highs[worst]:g}, but the other rows range from {values.low:g} to {values.high:g}. Check that "
            "this row is an image on the same scale.",
        )


def check_model(
    sample: TracedSample, dataset: Dataset, label_offset: int | None, usual_accuracy: float | None = None
) -> Iterator[Failure]:
    """Check the kind of output, the preprocessing and the labels. The last two arguments are `check_labels`'s.

    With a `usual_accuracy`, an audit of another source has confirmed the output and the preprocessing already.
    """
    is_confirmed = usual_accuracy is not None
    if not is_confirmed and (failure := sample.check_sigmoids()):
        yield failure

    # Predictions under a wrong preprocessing say nothing about the labels.
    failure = None if is_confirmed else check_preprocessing(sample)
    failure = failure or sample.check_labels(dataset.class_names, label_offset, usual_accuracy)
    if failure:
        yield failure


@dataclass(frozen=True)
class _Fit:
    """How well a model does on a sample under one preprocessing. The arrays have the shape (n,)."""

    preprocess: Preprocess
    correct: np.ndarray
    losses: np.ndarray
    accuracy: float
    log_loss: float

    @classmethod
    def of(cls, preprocess: Preprocess, logits: np.ndarray, sample: TracedSample) -> Self:
        labels = sample.split.labels
        correct = logits.argmax(axis=1) == labels
        losses = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
        return cls(
            preprocess=preprocess,
            correct=correct,
            losses=losses,
            accuracy=float(sample.weights.natural @ correct),
            log_loss=float(sample.weights.natural @ losses),
        )


def _is_better(new: _Fit, old: _Fit, sample: TracedSample) -> bool:
    """Whether `new` beats uniform guessing, and either is more accurate than `old` or cures its saturation.

    A lower log loss alone proves nothing: an overconfident model often gets one from a wrong preprocessing.
    Nor does accuracy alone: pixels that are far too large drown a bad bias, at the cost of a huge log loss.
    """
    n_classes = sample.trace.logits.shape[1]
    if new.log_loss >= math.log(n_classes):
        return False
    if is_near_chance(new.correct, sample.weights, n_classes):
        return False
    if _cures_saturation(new, old, sample):
        return True
    # Worse probabilities are outweighed only by a large gain in accuracy.
    halves_errors = 1 - new.accuracy <= (1 - old.accuracy) / 2
    if new.log_loss >= old.log_loss and not halves_errors:
        return False
    return is_more_accurate(new.correct, old.correct, sample.weights)


def _cures_saturation(new: _Fit, old: _Fit, sample: TracedSample) -> bool:
    """Whether `old` makes its errors with extreme confidence, and `new` is as accurate with useful probabilities.

    This finds pixels that are too large, under which a ReLU network keeps most of its predictions.
    """
    weights = sample.weights
    loss_of_errors = weights.natural @ np.where(old.correct, 0, old.losses)
    if loss_of_errors < max(MIN_LOSS_RATIO * new.log_loss, new.log_loss + MIN_EXCESS_LOSS):
        return False

    # Shrinking the pixels flattens any model's outputs. They must still say more than the class prior does.
    prior = np.bincount(sample.split.labels, weights.natural)
    if new.log_loss >= (1 - MIN_SKILL) * entr(prior).sum():
        return False

    if any(paired_z(old.correct, new.correct, weighting) > MAX_Z_OF_A_TIE for weighting in weights):
        return False
    # A new scale alone moves a few borderline predictions either way. Any other change must lose no accuracy.
    is_rescaling = new.preprocess == replace(old.preprocess, scale=new.preprocess.scale)
    return is_rescaling or new.accuracy >= old.accuracy


def check_preprocessing(sample: TracedSample) -> Failure | None:
    """Fail if a usual preprocessing is better than the given one, and would itself pass this check."""
    images = sample.split.images[:]
    values = ValueRange.of(images)
    in_colour = images.shape[-1] == 3
    given = _Fit.of(sample.net.preprocess, sample.trace.logits, sample)

    @cache
    def fit_of(preprocess: Preprocess) -> _Fit | None:
        if preprocess == given.preprocess:
            return given
        try:
            logits = with_preprocess(sample.net, preprocess).trace(images).logits
        except ValueError:  # the logits overflowed
            return None
        return _Fit.of(preprocess, logits, sample)

    # Follow the advice to its end, so that a user who takes it is not stopped again.
    best = given
    visited = set()
    while best.preprocess not in visited:
        visited.add(best.preprocess)
        fits = map(fit_of, _usual_preprocessings(best.preprocess, values, in_colour))
        better = [fit for fit in fits if fit and _is_better(fit, best, sample)]
        if not better:
            return _advice(best, given) if _is_better(best, given, sample) else None
        best = min(better, key=lambda fit: fit.log_loss)
    return None  # the advice would be circular


def _advice(best: _Fit, given: _Fit) -> Failure:
    return Failure(
        "preprocessing",
        f"{_as_flags(best.preprocess, given.preprocess)} fits this model better than "
        f"{_as_flags(given.preprocess, Preprocess())}: accuracy is {best.accuracy:.1%} against "
        f"{given.accuracy:.1%}, and log loss {best.log_loss:.3g} against {given.log_loss:.3g}.",
    )


def _usual_preprocessings(given: Preprocess, values: ValueRange, in_colour: bool) -> list[Preprocess]:
    """Common conventions for pixels in the range `values`, all with the resizing and cropping of `given`."""
    if values.high > 2:
        even_bits = 2 * math.ceil(math.log2(values.high + 1) / 2)
        white = 2 ** max(8, even_bits) - 1
        brightest = values.high
    else:
        white = 1
        brightest = 1
    to_unit = 1 / white
    to_bytes = 255 / white

    plain = replace(given, mean=None, std=None, bgr=False)
    usual = [replace(plain, scale=scale) for scale in (1, to_unit, to_bytes, 1 / 255, 1 / brightest)]
    usual.append(replace(plain, scale=to_unit, mean=0.5, std=0.5))
    usual.append(replace(given, scale=to_unit))
    if in_colour:
        usual.append(replace(plain, scale=to_unit, mean=IMAGENET_MEAN, std=IMAGENET_STD))
        usual.append(replace(plain, scale=to_bytes, mean=CAFFE_MEAN, bgr=True))
        usual.append(replace(plain, scale=to_unit, bgr=True))
        usual.append(replace(plain, scale=to_bytes, bgr=True))
        usual.append(replace(given, bgr=not given.bgr))
    return usual


def _as_flags(preprocess: Preprocess, replaced: Preprocess) -> str:
    """The command's flags for `preprocess`, including those that undo what `replaced` has set."""
    divisor = 1 / preprocess.scale
    if divisor > 10 and math.isclose(divisor, round(divisor)):
        flags = [f"--input-scale 1/{round(divisor)}"]
    else:
        flags = [f"--input-scale {preprocess.scale:g}"]
    if preprocess.mean or replaced.mean:
        flags.append("--mean " + ",".join(f"{value:g}" for value in preprocess.mean or [0]))
    if preprocess.std or replaced.std:
        flags.append("--std " + ",".join(f"{value:g}" for value in preprocess.std or [1]))
    if preprocess.bgr:
        flags.append("--bgr")
    elif replaced.bgr:
        flags.append("--no-bgr")
    return " ".join(flags)

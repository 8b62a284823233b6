"""Input checks: whether the preprocessing, the class order and the pixel range suit a user's model.

A failed check stops an audit or a run before any long work, unless the setting `despite` names it.

The checks on the model compare two ways of scoring the same images, such as two preprocessings. Accuracy alone
would favour one that predicts only the commonest class, and balanced accuracy alone one that over-predicts a
rare class. So an alternative counts as more accurate only if it wins a paired test on both.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from scipy.special import entr, log_softmax

from neuroprofile.arrays import ValueRange, extremes
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.images.pixel_range import scale_problem
from neuroprofile.images.preprocess import Preprocess
from neuroprofile.models.classifier import Classifier, has_sigmoids, with_preprocess
from neuroprofile.trace import Trace

# Standard errors of a paired difference. The first gives p = 0.001, which allows for about ten alternatives.
MIN_Z = 3.0
MAX_Z_OF_A_TIE = 2.0
# A model is near chance up to this share of the way from guessing to a perfect score.
MIN_SKILL = 0.1
# Overfitting or a few unlucky images can explain a smaller ratio of two log losses.
MIN_LOSS_RATIO = 4.0
# In nats an image. The ratio of two smaller losses can hang on a single error.
MIN_EXCESS_LOSS = 1.0
# Sigmoids that were trained on one label an image seldom give an image two.
MAX_MULTI_LABEL_SHARE = 0.1
# How far an image may lie outside its set's pixel range, in widths of that range.
MAX_SPANS_OUTSIDE = 2

IMAGENET_MEAN = (0.485, 0.456, 0.406)  # torchvision's, for RGB from 0 to 1
IMAGENET_STD = (0.229, 0.224, 0.225)
CAFFE_MEAN = (103.939, 116.779, 123.68)  # Keras's "caffe" mode, for BGR from 0 to 255


class Failure(NamedTuple):
    """A failed check: its name in `despite`, and a message with the evidence and the remedy."""

    check: str
    message: str


@dataclass(frozen=True)
class Weights:
    """Two weightings of a labelled sample, each of shape (n,) with a sum of 1.

    Under `natural` each class has its share of the whole set, so a weighted mean of correct predictions
    estimates accuracy. Under `balanced` all classes count equally, which gives balanced accuracy.
    """

    natural: np.ndarray
    balanced: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, all_labels: np.ndarray) -> Self:
        """For the `labels` of a sample that was drawn class by class from a set with `all_labels`."""
        balanced = 1 / np.bincount(labels)[labels]
        natural = balanced * np.bincount(all_labels)[labels]
        return cls(natural=natural / natural.sum(), balanced=balanced / balanced.sum())

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.natural, self.balanced))


@dataclass(frozen=True)
class TracedSample:
    """A stratified sample of a labelled set, with the model's trace of it."""

    net: Classifier
    split: Split
    weights: Weights
    trace: Trace

    @classmethod
    def draw(cls, net: Classifier, labelled: Split, *, size: int, seed: int) -> Self:
        split = labelled.evenly_by_class(size, seed)
        weights = Weights.of(split.labels, labelled.labels)
        return cls(net=net, split=split, weights=weights, trace=net.trace(split.images))


def check_inputs(
    sets: Mapping[str, Split],
    dataset: Dataset,
    sample: TracedSample | None,
    settings: Any,
    *,
    labels_are_names: bool,
    skip: Collection[str] = (),
) -> list[str]:
    """Run the checks that are not in `skip`, and report their failures as `enforce` does.

    `dataset` describes the first of the `sets`. Without a model there is no `sample`, and only pixels are checked.
    """
    warnings = enforce(check_pixels(sets, dataset.values), settings.despite)
    if sample is not None:
        label_offset = None if labels_are_names else settings.label_offset or 0
        failures = check_model(sample, dataset, label_offset)
        warnings += enforce((each for each in failures if each.check not in skip), settings.despite)
    return warnings


def enforce(failures: Iterable[Failure], despite: Collection[str] | None) -> list[str]:
    """Raise a ValueError at the first failure that `despite` does not name. Otherwise return a warning for each."""
    warnings = []
    for check, message in failures:
        if check not in (despite or ()):
            raise ValueError(f"{message} If it is meant so, add --despite {check}.")
        warnings.append(f"You chose to go on, with --despite {check}. {message}")
    return warnings


def check_pixels(sets: Mapping[str, Split], values: ValueRange) -> Iterator[Failure]:
    """Find sets, and images of the first set, that are far from the first set's pixel range `values`."""
    first_name, *other_names = sets
    for name in other_names:
        problem = scale_problem(sets[name].images, (values.low, values.high), f"the {first_name} set")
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
            f"{highs[worst]:g}, and the rest {values.low:g} to {values.high:g}. Is it an image?",
        )


def check_model(sample: TracedSample, dataset: Dataset, label_offset: int | None) -> Iterator[Failure]:
    """Check the kind of output, the preprocessing and the labels. `label_offset` is as for `check_labels`."""
    multi_label_share = np.mean((sample.trace.logits > 0).sum(axis=1) > 1)
    if has_sigmoids(sample.net, dataset.shape) and multi_label_share > MAX_MULTI_LABEL_SHARE:
        yield Failure(
            "sigmoids",
            f"The model has independent sigmoids, and gives {multi_label_share:.0%} of the images several "
            "labels. A multi-label model cannot be judged by one label an image.",
        )

    # Predictions under a wrong preprocessing say nothing about the labels.
    failure = check_preprocessing(sample) or check_labels(
        sample.trace.predictions, sample.split.labels, sample.weights, dataset.class_names, label_offset
    )
    if failure:
        yield failure


def paired_z(correct: np.ndarray, other_correct: np.ndarray, weights: np.ndarray) -> float:
    """McNemar's statistic with weighted images: sum(w d) / sqrt(sum((w d)^2)). All shapes are (n,).

    d is 1 where only `correct` holds, -1 where only `other_correct` does, and 0 elsewhere.
    """
    differences = weights * (correct.astype(float) - other_correct)
    standard_error = np.linalg.norm(differences)
    return float(differences.sum() / standard_error) if standard_error else 0.0


def is_more_accurate(correct: np.ndarray, other_correct: np.ndarray, weights: Weights) -> bool:
    """Whether `correct` has both a significantly higher accuracy and a significantly higher balanced accuracy."""
    return all(paired_z(correct, other_correct, weighting) > MIN_Z for weighting in weights)


def is_near_chance(correct: np.ndarray, weights: Weights, n_classes: int) -> bool:
    """Whether both accuracy and balanced accuracy are close to that of uniform guessing, or below it."""
    chance = 1 / n_classes
    return all(weighting @ correct <= chance + MIN_SKILL * (1 - chance) for weighting in weights)


def check_labels(
    predictions: np.ndarray,
    labels: np.ndarray,
    weights: Weights,
    class_names: list[str],
    label_offset: int | None,
) -> Failure | None:
    """Fail if the model is more accurate with the classes numbered otherwise, or else if it is near chance.

    `predictions` and `labels` have the shape (n,). `label_offset` is what was added to the labels, or None if
    they were given as names.
    """
    n_classes = len(class_names)
    correct = predictions == labels
    seen = f"The model's accuracy on {len(labels)} images is {weights.natural @ correct:.1%}"

    renumberings = _renumberings(predictions, labels, class_names, label_offset)
    remedy = max(renumberings, key=lambda each: weights.natural @ (predictions == renumberings[each]))
    renumbered = predictions == renumberings[remedy]
    if is_more_accurate(renumbered, correct, weights) and not is_near_chance(renumbered, weights, n_classes):
        return Failure(
            "classes",
            f"{seen}, but {weights.natural @ renumbered:.1%} with the classes numbered otherwise, "
            f"as after a background class or another sorting: {remedy}.",
        )
    if is_near_chance(correct, weights, n_classes):
        return Failure(
            "chance",
            f"{seen}, which is near chance or below it. Check the order of the classes (--classes) "
            "and the preprocessing (--input-scale, --mean, --std).",
        )
    return None


def _renumberings(
    predictions: np.ndarray, labels: np.ndarray, class_names: list[str], label_offset: int | None
) -> dict[str, np.ndarray]:
    """The labels under other plausible numberings, each by the remedy that would give it."""
    renumberings = {}
    if label_offset is not None:
        for step in (1, -1):
            renumberings[f"give --label-offset {label_offset + step}"] = labels + step
    elif all(name.isdecimal() for name in class_names):
        by_number = sorted(class_names, key=int)
        outputs = np.array([by_number.index(name) for name in class_names])
        renumberings[f"give --classes {','.join(by_number)}"] = outputs[labels]

    # Two-fold cross-fitting: on the images that chose it, the best permutation would flatter any model.
    n_classes = len(class_names)
    first_fold = np.zeros(len(labels), bool)
    first_fold[np.argsort(labels, kind="stable")[::2]] = True
    permuted = labels.copy()
    for fold in (first_fold, ~first_fold):
        outputs = _best_permutation(predictions[~fold], labels[~fold], n_classes)
        permuted[fold] = outputs[labels[fold]]

    outputs = _best_permutation(predictions, labels, n_classes)
    order = ",".join(class_names[label] for label in np.argsort(outputs))
    remedy = "give --classes" if label_offset is None else "renumber the labels, since its outputs stand for"
    renumberings[f"{remedy} {order}"] = permuted
    return renumberings


def _best_permutation(predictions: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    """The output for each label, one to one, under which most predictions are correct. Shape (n_classes,)."""
    present = np.union1d(labels, predictions)
    # The diagonal sums to less than one image, so it only breaks ties, in favour of the given order.
    confusion = np.eye(len(present)) / (len(present) + 1)
    np.add.at(confusion, (np.searchsorted(present, labels), np.searchsorted(present, predictions)), 1)
    _, columns = scipy.optimize.linear_sum_assignment(confusion, maximize=True)
    outputs = np.arange(n_classes)
    outputs[present] = present[columns]
    return outputs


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

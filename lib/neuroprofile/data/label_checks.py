"""The input checks that need only labels and predictions, and what all input checks share.

The checks on the model compare two ways of scoring the same images, such as two preprocessings. Accuracy alone
would favour one that predicts only the commonest class, and balanced accuracy alone one that over-predicts a
rare class. So an alternative counts as more accurate only if it wins a paired test on both.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy

# Standard errors of a paired difference. This gives p = 0.001, which allows for about ten alternatives.
MIN_Z = 3.0
# A model is near chance up to this share of the way from guessing to a perfect score.
MIN_SKILL = 0.1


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


def enforce(failures: Iterable[Failure], despite: Collection[str] | None) -> list[Failure]:
    """Raise a ValueError at the first failure that `despite` does not name. Otherwise return them as warnings."""
    warnings = []
    for check, message in failures:
        if check not in (despite or ()):
            raise ValueError(f"{message} If this is intended, add --despite {check}.")
        warnings.append(
            Failure(check, f"An input check failed, and was overridden with --despite {check}. {message}")
        )
    return warnings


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
    usual_accuracy: float | None = None,
) -> Failure | None:
    """Fail if the model is more accurate with the classes numbered otherwise, or else if it is near chance.

    `predictions` and `labels` have the shape (n,). `label_offset` is what was added to the labels, or None if
    they were given as names.

    `usual_accuracy` is the model's on another source, if that is known. A shift may then bring the model near chance,
    and make it confuse classes systematically. So only a numbering that regains half of the lost accuracy fails.
    """
    n_classes = len(class_names)
    correct = predictions == labels
    seen = f"The model's accuracy on {len(labels)} inputs is {weights.natural @ correct:.1%}"

    renumberings = _renumberings(predictions, labels, class_names, label_offset)
    remedy = max(renumberings, key=lambda each: weights.natural @ (predictions == renumberings[each]))
    renumbered = predictions == renumberings[remedy]
    is_better = is_more_accurate(renumbered, correct, weights)
    if usual_accuracy is not None:
        is_better &= weights.natural @ renumbered >= (weights.natural @ correct + usual_accuracy) / 2
    if is_better and not is_near_chance(renumbered, weights, n_classes):
        return Failure(
            "classes",
            f"{seen}, but {weights.natural @ renumbered:.1%} with the classes numbered differently. The model may "
            f"have a background class, or sort its classes in another order. To fix this, {remedy}.",
        )
    if usual_accuracy is None and is_near_chance(correct, weights, n_classes):
        return Failure(
            "chance",
            f"{seen}, which is near chance or below it. Check the labels, the order of the classes (--classes) "
            "and any scaling of numeric inputs (--input-scale, --mean, --std).",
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

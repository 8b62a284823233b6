"""What looks wrong with a run's model and images, without being provably so."""

from collections.abc import Iterator

import numpy as np

from neuroprofile.arrays import ValueRange, as_many_as_fit
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.models.classifier import Classifier, output_caveat
from neuroprofile.run.recipes import as_flags, better_fit, fit_of
from neuroprofile.seeds import sample_rows


def doubts(dataset: Dataset, train: Split, test: Split, net: Classifier | None, seed: int) -> Iterator[str]:
    trained_on, tested_on = dataset.values, ValueRange.of(test.images)
    if not 0.1 < tested_on.span / trained_on.span < 10:
        yield (
            f"Training pixels run from {trained_on.low:g} to {trained_on.high:g}, but test pixels from "
            f"{tested_on.low:g} to {tested_on.high:g}. Were the two sets saved on the same scale?"
        )
    yield from order_doubts(dataset)
    if net:
        size = max(128, as_many_as_fit(dataset.shape, 512, 2**23))
        yield from model_doubts(
            net, train[sample_rows(np.arange(len(train)), size, seed)], "training", dataset
        )


def order_doubts(dataset: Dataset) -> Iterator[str]:
    if misplaced := [(k, n) for k, n in enumerate(dataset.class_names) if n.isdigit() and int(n) != k]:
        yield (
            f"The class named {misplaced[-1][1]} is output {misplaced[-1][0]}: names are sorted as text, as Keras "
            "sorts them. If the model or the test labels count differently, give the order with --classes."
        )


def model_doubts(net: Classifier, sample: Split, kind: str, dataset: Dataset) -> Iterator[str]:
    if caveat := output_caveat(net, dataset.shape):
        yield caveat
    images, labels, named = sample.images[:], sample.labels, f"{len(sample)} {kind} images"
    given = fit_of(net, net.preprocess, images, labels)
    about_chance = 1.2 / dataset.n_classes
    if (best := better_fit(net, given, images, labels)) and best.right.mean() >= about_chance:
        flags, used = as_flags(best.preprocess, net.preprocess), as_flags(net.preprocess)
        yield (
            f"{flags} fits this model better than {used if used.count('--') > 1 else used.split()[1]}: on "
            f"{named}, accuracy is {best.right.mean():.1%} against {given.right.mean():.1%}, "
            f"and loss {best.losses.mean():.3g} against {given.losses.mean():.3g}."
        )
    elif given.right.mean() < about_chance:
        yield (
            f"The model gets only {given.right.mean():.0%} of {named} right, which is about "
            "chance or less. Are the classes in the order of its outputs (--classes), and the pixels as it wants them "
            "(--input-scale, --mean, --std)?"
        )

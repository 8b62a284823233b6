"""A user's model and images, checked against each other before any long work, and kept in the folder."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from neuroprofile.arrays import Rows, ValueRange, sample_rows
from neuroprofile.data.arrays import mapped_images
from neuroprofile.data.dataset import Dataset, ImageSet, Split, are_thumbnails
from neuroprofile.data.loading import load_for_shape
from neuroprofile.files import legible
from neuroprofile.models.classifier import Classifier, output_caveat, with_preprocess
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.runs.folder import Outputs
from neuroprofile.runs.settings import preprocess_under

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CAFFE = {"mean": (103.939, 116.779, 123.68), "bgr": True}
_PLAIN: dict[str, Any] = {"mean": None, "std": None, "bgr": False}
_CLEAR = 2.5  # standard errors of a paired difference
_LEVEL = 0.02  # accuracies this near are told apart by their loss


def users_model(model: Any, settings: Any, trust: bool, preprocess: Preprocess | None = None) -> Classifier:
    """Preprocessed as `settings` say, or else as `preprocess` does, or else as the model itself does."""
    net = model if isinstance(model, Classifier) else Classifier(model, trust=trust)
    return with_preprocess(net, preprocess_under(vars(settings), preprocess or net.preprocess))


def users_images(
    given: Mapping[str, Any], settings: Any, net: Classifier | None, preprocess: Preprocess
) -> list[ImageSet]:
    """Labelled sets, which all get the shape and the classes of the first. `given` has each by its name."""
    load = partial(load_for_shape, shape=settings.image_shape, preprocess=preprocess)
    (first_name, source), *others = given.items()
    wanted, known = (net.input_shape, net.class_names) if net else (None, None)
    first = load(source, wanted, class_names=settings.classes)
    if known and not settings.classes and set(first.class_names or ()) <= set(known):
        first = load(source, wanted, class_names=known)
    sets = [first, *(load(each, first.images.shape[1:], class_names=first.class_names) for _, each in others)]
    for name, data in zip(given, sets, strict=True):
        if data.labels is None:
            raise ValueError(f"{name} has no labels. Add a label column or array, or use a folder per class.")
        if data.class_names != first.class_names:
            raise ValueError(
                f"{name} names its classes, but {first_name} numbers them. List the names in the order of the "
                "numbers with --classes."
            )
    return sets


def checked_names(settings: Any, net: Any, sets: list[ImageSet], n_outputs: int | None) -> list[str]:
    """A name for each class, if the labels and the names fit the model's outputs."""
    names = settings.classes or sets[0].class_names or (net.class_names if net else None)
    labels = np.concatenate([data.labels for data in sets if data.labels is not None])
    low, high = int(labels.min()), int(labels.max())
    n_classes = n_outputs or (len(names) if names else high + 1)
    if names and len(names) != n_classes:
        raise ValueError(
            f"The model has {n_classes} outputs, but there are {len(names)} classes ({', '.join(names[:12])}). "
            "Name one class for each output, in order, with --classes."
        )
    if high >= n_classes:
        found = f"The labels run from {low} to {high}, but the model has {n_classes} outputs."
        raise ValueError(f"{found} Number them from 0 to {n_classes - 1}.")
    if low == high:
        raise ValueError("All the images have one label. A classifier needs at least two classes.")
    return list(names or map(str, range(n_classes)))


def keep_split(to: Outputs, name: str, data: ImageSet, size: int | None, seed: int, on_file: bool) -> Split:
    """A seeded sample. It is copied into the folder now, so that pictures are decoded only once.

    Large images stay where they are, if they are `on_file`.
    """
    rows = sample_rows(np.arange(len(data.images)), size, seed)
    split = Split(Rows(data.images, rows), np.asarray(data.labels)[rows], rows)
    to.write_array(f"data/{name}_labels", split.labels)
    to.write_array(f"data/{name}_rows", rows)
    if data.sources and name == "test":
        to.write("data/test_files", {"names": [*map(legible, data.sources)]})
    if on_file and not are_thumbnails(split.images.shape[1:]):
        return split
    return replace(split, images=mapped_images(to.write_array(f"data/{name}_images", split.images)))


def keep_model(outputs: Outputs, net: Classifier, dataset: Dataset) -> None:
    """With what is known of the images. A model that cannot be saved is known by its identity there."""
    outputs.write("data/dataset", asdict(dataset))
    if not net.backend.reference:
        with suppress(ValueError):
            outputs.write_with(net.backend.save, f"model{net.backend.suffix}")


def order_warnings(dataset: Dataset) -> Iterator[str]:
    if misplaced := [(k, n) for k, n in enumerate(dataset.class_names) if n.isdigit() and int(n) != k]:
        yield (
            f"The class named {misplaced[-1][1]} is output {misplaced[-1][0]}: names are sorted as text, as Keras "
            "sorts them. If the model or the test labels count differently, give the order with --classes."
        )


def model_warnings(net: Classifier, sample: Split, kind: str, dataset: Dataset) -> Iterator[str]:
    """Whether another usual preprocessing fits the model better, or it does no better than chance."""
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

"""A user's model and images, checked against each other before any long work, and kept in the folder."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import sample_rows
from neuroprofile.data.arrays import mapped_images
from neuroprofile.data.dataset import Dataset, ImageSet, Split, are_thumbnails
from neuroprofile.data.loading import load_for_shape
from neuroprofile.data.repeats import left_out, originals
from neuroprofile.display import listed
from neuroprofile.files import legible
from neuroprofile.models.classifier import Classifier, with_preprocess
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.runs.folder import Outputs
from neuroprofile.runs.settings import preprocess_under


def users_model(model: Any, settings: Any, trust: bool, preprocess: Preprocess | None = None) -> Classifier:
    """Preprocessed as `settings` say, or else as `preprocess` does, or else as the model itself does."""
    net = model if isinstance(model, Classifier) else Classifier(model, trust=trust, preprocess=Preprocess())
    if not isinstance(model, Classifier) and not preprocess:
        if net.backend.preprocess_problem and not (settings.input_scale or settings.resize):
            raise ValueError(f"{net.backend.preprocess_problem} Give --resize, --input-scale and the others.")
        preprocess = net.backend.preprocess
    return with_preprocess(net, preprocess_under(vars(settings), preprocess or net.preprocess))


def users_images(
    given: Mapping[str, Any], settings: Any, net: Classifier | None, preprocess: Preprocess
) -> list[ImageSet]:
    """Labelled sets, which all get the shape and the classes of the first. `given` has each by its name."""
    load = partial(load_for_shape, shape=settings.image_shape, preprocess=preprocess)
    (first_name, source), *others = given.items()
    wanted, known = (net.input_shape, net.class_names) if net else (None, None)
    first = load(source, wanted, class_names=None if settings.label_offset else settings.classes)
    if known and not settings.classes and set(first.class_names or ()) <= set(known):
        first = load(source, wanted, class_names=known)
    sets = [first, *(load(each, first.images.shape[1:], class_names=first.class_names) for _, each in others)]
    for name, data in zip(given, sets, strict=True):
        if data.labels is None:
            raise ValueError(f"{name} has no labels. Add a label column or array, or use a folder per class.")
        if settings.label_offset and data.labels_are_names:
            raise ValueError("--label-offset is for labels that are numbers. Order names with --classes.")
        if data.class_names != first.class_names:
            remedy = "List the names in the order of the numbers with --classes."
            raise ValueError(f"{name} names its classes, but {first_name} numbers them. {remedy}")
    return [replace(data, labels=data.split().labels + (settings.label_offset or 0)) for data in sets]


def checked_names(settings: Any, net: Any, sets: list[ImageSet], n_outputs: int | None) -> list[str]:
    """A name for each class, if the labels and the names fit the model's outputs."""
    own = net.class_names if net and len(net.class_names or ()) == n_outputs else None
    names = settings.classes or sets[0].class_names or own
    labels = np.concatenate([data.labels for data in sets if data.labels is not None])
    low, high = int(labels.min()), int(labels.max())
    n_classes = n_outputs or (len(names) if names else high + 1)
    within = {Path(source).parent for source in sets[-1].sources or () if source.count("/") > 1}
    if len({each.parts[1] for each in within}) == n_outputs != len(names or ()):
        raise ValueError(f"The classes lie one level down, as in {min(within)}. Name the folder above them.")
    if names and len(names) != n_classes:
        found = f"{n_classes} outputs, but there are {len(names)} classes ({', '.join(names[:12])})"
        raise ValueError(f"The model has {found}. Name each in order, any background too, with --classes.")
    if low < 0 or high >= n_classes:
        found = f"The labels run from {low} to {high}, but the model has {n_classes} outputs."
        raise ValueError(f"{found} Number them from 0 to {n_classes - 1}, or shift them with --label-offset.")
    if low == high:
        raise ValueError("All the images have one label. A classifier needs at least two classes.")
    return list(names or map(str, range(n_classes)))


def sample_of(data: ImageSet, size: int | None, seed: int) -> Split:
    return data.split()[sample_rows(np.arange(len(data.images)), size, seed)]


def repeats_in(test: Split, train: ImageSet | None, settings: Any) -> tuple[np.ndarray, list[str]]:
    """As `repeats.originals`, and what to tell the user."""
    if "repeats" in (settings.despite or ()):
        said = "You chose to go on, with --despite repeats. Repeated and training images count as tests."
        return np.arange(len(test)), [said]
    found = originals(test, train.split() if train else None)
    return found, left_out(found)


def untested(labels: np.ndarray, dataset: Dataset) -> list[str]:
    """A sentence on the classes that have no test image, if there are any."""
    if not (names := [dataset.class_names[k] for k in np.setdiff1d(range(dataset.n_classes), labels)]):
        return []
    return [f"No test image is of class {listed(names)}, so no figure or threshold holds for such answers."]


def keep_split(outputs: Outputs, name: str, split: Split, data: ImageSet, *, on_file: bool) -> Split:
    """Some of `data`, copied into the folder now. Large images stay where they are, if they are `on_file`."""
    outputs.write_array(f"data/{name}_labels", split.labels)
    outputs.write_array(f"data/{name}_rows", split.rows)
    if data.sources and name == "test":
        outputs.write("data/test_files", {"names": [*map(legible, data.sources)]})
    if on_file and not are_thumbnails(split.images.shape[1:]):
        return split
    return replace(split, images=mapped_images(outputs.write_array(f"data/{name}_images", split.images)))


def keep_model(outputs: Outputs, net: Classifier, dataset: Dataset) -> None:
    """With what is known of the images. A model that cannot be saved is known by its identity there."""
    outputs.write("data/dataset", asdict(dataset))
    if not net.backend.reference:
        with suppress(ValueError):
            outputs.write_with(net.backend.save, f"model{net.backend.suffix}")

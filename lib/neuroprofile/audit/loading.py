"""A user's model and images, checked against each other before any long work, and kept in the folder."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import sample_rows
from neuroprofile.audit.settings import preprocess_under
from neuroprofile.data.dataset import Dataset, Split, file_names
from neuroprofile.display import listed
from neuroprofile.images.duplicates import find_duplicates
from neuroprofile.images.image_set import ImageSet, are_thumbnails, numbers_as_names, renamed
from neuroprofile.images.preprocess import Preprocess
from neuroprofile.images.reading.arrays import mapped_images
from neuroprofile.images.reading.loading import load_for_shape
from neuroprofile.models.classifier import Classifier, with_preprocess
from neuroprofile.storage.files import legible
from neuroprofile.storage.folder import Outputs

_BACKGROUND = re.compile(r"(?i)_*(background|dummy|\?+)_*")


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
    options = {"shape": settings.image_shape, "preprocess": preprocess, "label_column": settings.label_column}
    classes, sets = None if settings.label_offset else settings.classes, dict[str, ImageSet]()
    wanted = net.input_shape if net else None
    for name, source in given.items():
        data = sets[name] = load_for_shape(source, wanted, class_names=classes, **options)
        wanted = next(iter(sets.values())).images.shape[1:]
        if data.labels is None:
            remedy = "Add a label column or array, or use a folder per class."
            if data.columns is not None:
                remedy = f"Name their column with --label-column: it has {listed(data.columns, 20)}."
            raise ValueError(f"{name} has no labels. {remedy}")
    result: Any = [*sets.values()] if classes else _in_one_numbering(sets, net)
    if not classes and not settings.label_offset:
        known = result[0].class_names or (net.class_names if net else None)
        result = [numbers_as_names(data, known) for data in result]
    if settings.label_offset and any(data.labels_are_names for data in result):
        raise ValueError("--label-offset is for labels that are numbers. Order names with --classes.")
    offset = settings.label_offset or 0
    names = settings.classes or [""]
    if net and _BACKGROUND.fullmatch(names[0]) and len(names) == _n_outputs(net, result[0]) + 1:
        result = [replace(x, labels=x.labels - x.labels_are_names, class_names=names[1:]) for x in result]
    return [replace(data, labels=data.labels + offset) for data in result]


def _in_one_numbering(sets: dict[str, ImageSet], net: Classifier | None) -> list[ImageSet]:
    """Names follow the model's own if they are among those, and else the first set's."""
    first_name, first = next(iter(sets.items()))
    names, synsets = first.class_names, net.backend.synsets if net else {}
    if net and names and net.class_names:
        try:
            renamed(first, net.class_names, first_name, synsets)
            names = net.class_names
        except ValueError:
            if len(names) != len(net.class_names) and not all(map(str.isdecimal, names)):
                raise
    if net and names and all(map(str.isdecimal, names)) and len(names) < _n_outputs(net, first):
        names = None  # folders 0, 217 and 482 are some of the outputs
    result = []
    for name, data in sets.items():
        if data.class_names and names:
            data = renamed(data, names, name, synsets if names != first.class_names else {})
        elif data.class_names and all(map(str.isdecimal, data.class_names)):
            data = replace(data, labels=np.array(data.class_names, int)[data.labels], labels_are_names=False)
        elif data.class_names:
            remedy = "List the names in the order of the numbers with --classes."
            raise ValueError(f"{name} names its classes, but {first_name} numbers them. {remedy}")
        result.append(replace(data, class_names=names))
    return result


def _n_outputs(net: Classifier, data: ImageSet) -> int:
    return net.trace(data.images[:0]).logits.shape[1]


def checked_names(settings: Any, net: Any, sets: list[ImageSet], n_outputs: int | None) -> list[str]:
    """A name for each class, if the labels and the names fit the model's outputs."""
    own = net.class_names if net and len(net.class_names or ()) == n_outputs else None
    names = sets[0].class_names or settings.classes or own
    labels = np.concatenate([data.labels for data in sets if data.labels is not None])
    low, high = int(labels.min()), int(labels.max())
    n_classes = n_outputs or (len(names) if names else high + 1)
    within = {Path(source).parent for source in sets[-1].sources or () if source.count("/") > 1}
    if sets[-1].columns is None and len({each.parts[1] for each in within}) == n_outputs != len(names or ()):
        raise ValueError(f"The classes lie one level down, as in {min(within)}. Name the folder above them.")
    if names and len(names) != n_classes:
        found = f"{n_classes} outputs, but there are {len(names)} classes ({', '.join(names[:12])})"
        raise ValueError(f"The model has {found}. Name each in order, any background too, with --classes.")
    if low < 0 or high >= n_classes:
        found = f"The labels run from {low} to {high}, but the model has {n_classes} outputs."
        offset = (settings.label_offset or 0) - (low if low < 0 else high - n_classes + 1)
        raise ValueError(f"{found} Number them from 0 to {n_classes - 1}, or give --label-offset {offset}.")
    if low == high:
        raise ValueError("All the images have one label. A classifier needs at least two classes.")
    return list(names or map(str, range(n_classes)))


def sample_of(data: ImageSet, size: int | None, seed: int) -> Split:
    return data.split()[sample_rows(np.arange(len(data.images)), size, seed)]


class DuplicateCheck(NamedTuple):
    """`originals` is as in `Duplicates`, and `table` lists each duplicate beside its match."""

    originals: np.ndarray
    table: pd.DataFrame | None
    notes: list[str]


def check_duplicates(
    test: Split, testing: ImageSet, training: ImageSet | None, class_names: list[str], settings: Any
) -> DuplicateCheck:
    """Look for duplicates in `test`, a sample of `testing`. Under --despite repeats, all stay and there is no table."""
    if "repeats" in (settings.despite or ()):
        note = "You chose to go on, with --despite repeats. Repeated and training images count as tests."
        return DuplicateCheck(originals=np.arange(len(test)), table=None, notes=[note])
    train = training.split() if training else None
    duplicates = find_duplicates(test, train)
    duplicates.require_unseen_images()

    pairs = duplicates.pairs
    rows = {"test": test.rows, "train": train.rows if train else np.empty(0, int)}
    files = {"test": testing.sources, "train": training.sources if training else None}
    sources = test.rows[pairs.position]
    match_sources = []
    match_files = []
    for match_set, position in zip(pairs.match_set, pairs.match_position, strict=True):
        row = rows[match_set][position]
        match_sources.append(row)
        match_files += file_names(files[match_set], [row])
    table = pd.DataFrame(
        {
            "source": sources,
            "file": file_names(testing.sources, sources),
            "label": pairs.label,
            "label_name": [class_names[label] for label in pairs.label],
            "match_set": pairs.match_set,
            "match_source": match_sources,
            "match_file": match_files,
            "match_label": pairs.match_label,
            "match_label_name": [class_names[label] for label in pairs.match_label],
            "identical": pairs.identical,
        }
    )
    return DuplicateCheck(originals=duplicates.originals, table=table, notes=duplicates.notes())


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

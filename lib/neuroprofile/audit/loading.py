"""Opening a user's model and labelled sets, with the labels numbered as the model's outputs. The study does so too."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import Array, sample_rows
from neuroprofile.audit.settings import preprocess_under
from neuroprofile.changes.kinds import kind_for, kind_named
from neuroprofile.data.dataset import IMAGES, Dataset, Split
from neuroprofile.data.input_set import InputSet, numbers_as_names, renamed
from neuroprofile.data.labels import label_among
from neuroprofile.display import listed
from neuroprofile.models.classifier import Classifier, as_opened, with_preprocess
from neuroprofile.models.opening import open_backend
from neuroprofile.models.preprocessor import Preprocessor, preprocessor_with
from neuroprofile.storage.files import legible
from neuroprofile.storage.folder import Outputs
from neuroprofile.storage.mapped import mapped_array

# How lists of class names call a first entry that stands for no class, as in TensorFlow's 1,001 names for ImageNet.
BACKGROUND = re.compile(r"(?i)_*(background|dummy|\?+)_*")


def load_model(model: Any, settings: Any, trust: bool, preprocess: Preprocessor | None = None) -> Classifier:
    """A `Classifier` that preprocesses as the settings say, or else as `preprocess`, or else as the model itself."""
    if isinstance(model, Classifier):
        net = model
    else:
        backend = open_backend(model, trust=trust)
        if backend.preprocess_problem and not (preprocess or settings.input_scale or settings.resize):
            raise ValueError(f"{backend.preprocess_problem} Give --resize, --input-scale and the others.")
        net = as_opened(backend)
    if preprocess and net.input_kind != IMAGES:
        preprocess = preprocessor_with(net.input_kind, preprocess.departures())
    return with_preprocess(net, preprocess_under(vars(settings), preprocess or net.preprocess))


def load_labelled_sets(
    sources: Mapping[str, Any],
    settings: Any,
    net: Classifier | None,
    preprocess: Preprocessor,
    shape: Sequence[int | None] | None = None,
) -> list[InputSet]:
    """Read labelled sets, so that all have the shape of the first, and labels that are output indices.

    Args:
        sources: each set's path or object, under the title that messages give it.
        settings: have the options classes, label_column, label_offset and image_shape.
        net: the model, or None if one is still to be trained.
        preprocess: says how to resize and crop.
        shape: that of one input. By default it is the one that the model asks for.
    """
    offset = settings.label_offset or 0
    class_names = None if offset else settings.classes
    if net and not shape:
        shape = net.input_shape
    by_title: dict[str, InputSet] = {}
    for title, source in sources.items():
        data = kind_for(net).read_set(
            source,
            shape,
            preprocess,
            vars(settings),
            class_names=class_names,
            label_column=settings.label_column,
        )
        _require_labels(title, data, settings.label_column, kind_for(net).name)
        if not by_title:
            shape = data.images.shape[1:]
        if data.feature_names:
            settings.feature_columns = data.feature_names  # by which all later tables are read
        by_title[title] = data

    sets = list(by_title.values()) if class_names else _in_one_numbering(by_title, net)
    if offset and any(data.labels_are_names for data in sets):
        raise ValueError(
            "--label-offset is for labels that are numbers, but these are names. Give their order with --classes."
        )
    if not class_names and not offset:
        known_names = sets[0].class_names or (net.class_names if net else None)
        sets = [numbers_as_names(data, known_names) for data in sets]
    if net and settings.classes:
        sets = _without_spare_background(sets, settings.classes, net)
    return [replace(data, labels=np.asarray(data.labels) + offset) for data in sets]


def count_outputs(net: Classifier, inputs: Array) -> int:
    return net.trace(inputs[:1]).logits.shape[1]


def checked_names(
    settings: Any, net: Classifier | None, sets: list[InputSet], n_outputs: int | None
) -> list[str]:
    """A name for each class. Labels or names that do not fit the model's `n_outputs` are refused."""
    models_names = net.class_names if net and len(net.class_names or ()) == n_outputs else None
    names = sets[0].class_names or settings.classes or models_names
    labels = np.concatenate([np.asarray(data.labels) for data in sets])
    lowest = int(labels.min())
    highest = int(labels.max())
    n_classes = n_outputs or (len(names) if names else highest + 1)

    if n_outputs != len(names or ()):
        _require_class_folders_at_the_top(sets[-1], n_outputs)
    if names and len(names) != n_classes:
        raise ValueError(
            f"The model has {n_classes} outputs, but there are {len(names)} classes ({', '.join(names[:12])}). "
            "List the name of every output in order with --classes, including any background class."
        )
    if lowest < 0 or highest >= n_classes:
        excess = lowest if lowest < 0 else highest - n_classes + 1
        raise ValueError(
            f"The labels run from {lowest} to {highest}, but the model has {n_classes} outputs. Number them from 0 "
            f"to {n_classes - 1}, or give --label-offset {(settings.label_offset or 0) - excess}."
        )
    if lowest == highest:
        raise ValueError("All the inputs have one label. A classifier needs at least two classes.")
    return list(names or map(str, range(n_classes)))


def sample_of(data: InputSet, size: int | None, seed: int) -> Split:
    """A random sample of a set, in order. All of it if `size` is None."""
    return data.split()[sample_rows(np.arange(len(data.images)), size, seed)]


def untested(labels: np.ndarray, dataset: Dataset) -> list[str]:
    """A note on the classes that are missing from a test set's `labels`, if there are any."""
    names = [dataset.class_names[label] for label in np.setdiff1d(range(dataset.n_classes), labels)]
    if not names:
        return []
    noun = kind_named(dataset.kind).noun
    return [
        f"The test set lacks {len(names):,} of the {dataset.n_classes:,} classes: {listed(map(repr, names))}. "
        f"The results and thresholds do not cover predictions of a class without test {noun}s."
    ]


def keep_split(
    outputs: Outputs, name: str, split: Split, data: InputSet, *, on_file: bool, kind: str = IMAGES
) -> Split:
    """Copy `split`, a part of `data`, into the folder, and return it as read from there.

    Of large images that are `on_file`, only the rows and labels are kept. So it is with every other `kind` of input,
    since only the explorer and the export read the copy.
    """
    outputs.write_array(f"data/{name}_labels", split.labels)
    outputs.write_array(f"data/{name}_rows", split.rows)
    if data.sources and name == "test":
        outputs.write("data/test_files", {"names": [legible(source) for source in data.sources]})
    if kind != IMAGES or (on_file and not kind_named().are_small(split.images.shape[1:])):
        return split
    return replace(split, images=mapped_array(outputs.write_array(f"data/{name}_images", split.images)))


def keep_model(outputs: Outputs, net: Classifier, dataset: Dataset) -> None:
    """Store `dataset`, and the model if it has no name to be opened by again. `dataset` has its identity."""
    outputs.write("data/dataset", dataset.stored())
    if not net.backend.reference:
        with suppress(ValueError):  # it cannot be saved without its own code
            outputs.write_with(net.backend.save, f"model{net.backend.suffix}")


def _require_labels(title: str, data: InputSet, label_column: str | None, kind: str) -> None:
    headings = [] if data.columns is None else list(data.columns)
    # In a table of scores, class_name is the prediction. Taken for the label, it would give an accuracy of 100%.
    is_table_of_scores = {"prediction", "risk"} <= set(headings)
    if is_table_of_scores and not label_column and label_among(headings, None, title) == "class_name":
        raise ValueError(
            f"{title} is a table of scores without labels. Add the true classes as a column label."
        )
    if data.labels is None:
        remedy = "Give a table with a column of labels, or a pair (inputs, labels)."
        if kind == IMAGES:
            remedy = "Add a label column or array, or put the files in one folder for each class."
        if data.columns is not None:
            remedy = (
                f"Name the column of labels with --label-column. The columns are {listed(data.columns, 20)}."
            )
        raise ValueError(f"{title} has no labels. {remedy}")


def _require_class_folders_at_the_top(data: InputSet, n_outputs: int | None) -> None:
    """Refuse a folder such as data/, whose train/ and test/ were taken for the classes."""
    nested = {Path(source).parent for source in data.sources or () if source.count("/") > 1}
    if data.columns is None and len({folder.parts[1] for folder in nested}) == n_outputs:
        raise ValueError(
            f"The class folders are one level down, as in {min(nested)}. Give the folder that directly contains them."
        )


def _in_one_numbering(sets: dict[str, InputSet], net: Classifier | None) -> list[InputSet]:
    """Each set numbers its own class names when it is read. This numbers all of them alike."""
    first_title, first = next(iter(sets.items()))
    names = _shared_names(first_title, first, net)
    # Folders such as n01440764 are translated only into the model's own names.
    synsets = net.backend.synsets if net and names != first.class_names else {}
    result = []
    for title, data in sets.items():
        if data.class_names and names:
            data = renamed(data, names, title, synsets)
        elif data.class_names and _are_numbers(data.class_names):
            data = replace(data, labels=np.array(data.class_names, int)[data.labels], labels_are_names=False)
        elif data.class_names:
            raise ValueError(
                f"{title} names its classes, but {first_title} numbers them. "
                "List the names in the order of the numbers with --classes."
            )
        result.append(replace(data, class_names=names))
    return result


def _shared_names(title: str, first: InputSet, net: Classifier | None) -> list[str] | None:
    """The model's own names if the first set's are among them, and else the first set's. None for plain numbers."""
    names = first.class_names
    if not (net and names):
        return names
    if net.class_names:
        try:
            renamed(first, net.class_names, title, net.backend.synsets)
            names = net.class_names
        except ValueError:
            # A full set of other names may be a translation, and numbers may be output indices.
            if len(names) != len(net.class_names) and not _are_numbers(names):
                raise
    if _are_numbers(names) and len(names) < count_outputs(net, first.images):
        return None  # folders such as 0, 217 and 482 are some of the outputs
    return names


def _without_spare_background(sets: list[InputSet], names: list[str], net: Classifier) -> list[InputSet]:
    """Drop a first name such as "background", if the model has no output for it."""
    if not BACKGROUND.fullmatch(names[0]) or len(names) != count_outputs(net, sets[0].images) + 1:
        return sets
    return [
        replace(
            data,
            labels=np.asarray(data.labels) - 1 if data.labels_are_names else data.labels,
            class_names=names[1:],
        )
        for data in sets
    ]


def _are_numbers(names: list[str]) -> bool:
    return all(name.isdecimal() for name in names)

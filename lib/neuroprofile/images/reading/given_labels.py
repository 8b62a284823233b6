"""The labels that come with pictures to score. Unlike an audit's, some or all of them may be missing."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.data.input_set import GivenLabels
from neuroprofile.data.label_columns import label_columns, label_fields
from neuroprofile.data.labels import bare, classes_fitting, label_among
from neuroprofile.data.tables import as_texts, is_parquet, read_parquet
from neuroprofile.images.reading.folders import has_labels, tables_in
from neuroprofile.images.reading.listing import read_listing
from neuroprofile.images.reading.loading import is_listing
from neuroprofile.images.reading.pictures import is_picture


def given_labels(
    path: Path, files: list[str], class_names: list[str], label_column: str | None
) -> GivenLabels | None:
    """The labels of a folder, a listing or a Parquet file of pictures. `files` are those of a folder, in order."""
    if path.is_dir():
        return _of_folder(path, files, class_names, label_column)
    if is_listing(path):
        listing = read_listing(path)
        return _of_columns(listing.columns, listing.class_names, class_names, label_column, path)
    if is_picture(path) or not is_parquet(path):
        return None
    first_row = read_parquet(path, first_row_only=True)
    heading = label_among(list(first_row.cells), label_column, path)
    if not heading:
        return None
    columns = as_texts(pd.read_parquet(path, columns=[heading]))
    return _of_columns(columns, first_row.class_names, class_names, heading, path)


def _of_folder(
    folder: Path, files: list[str], class_names: list[str], label_column: str | None
) -> GivenLabels | None:
    """From a table such as metadata.csv, or else from the subfolders, if every one of those names a class."""
    for path in tables_in(folder):
        listing = read_listing(path)
        if not has_labels(listing, folder, label_column, class_names):
            continue
        if given := _of_columns(listing.columns, listing.class_names, class_names, label_column, path):
            listed_files = (
                os.path.relpath(folder / name, folder) for name in listing.files(allow_missing=True)
            )
            by_file = dict(zip(listed_files, given.values, strict=True))
            values = [by_file.get(os.path.normpath(name), "") for name in files]
            return given._replace(values=np.array(values, object))

    subfolders = np.array([name.partition("/")[0] for name in files], object)
    fitting = classes_fitting(subfolders, class_names)
    is_class = [len(classes) == 1 for name, classes in fitting.items() if name.lower() != "ood" or classes]
    if not is_class or not all(is_class):
        return None
    return GivenLabels(values=subfolders, origin="the names of the subfolders")


def _of_columns(
    columns: pd.DataFrame,
    stated_names: dict[str, list[str]],
    class_names: list[str],
    label_column: str | None,
    path: Path,
) -> GivenLabels | None:
    """From a table's `columns` of text. `stated_names` has the names that the file gives to its class indices."""
    if (
        "prediction" in columns and label_column is None
    ):  # a table of scores, whose class_name is the model's own
        columns = columns[[heading for heading in columns if bare(heading) != "classname"]]
    headings = label_columns(columns, label_column, class_names, path)
    if not headings:
        return None
    if len(headings) > 1:
        # Columns of 0 and 1 that name no class are further facts.
        names = [heading.partition("_")[2] for heading in headings]
        if not any(classes_fitting(headings + names, class_names).values()):
            return None
        labels = label_fields(columns, stated_names, None, class_names, path)["labels"]
        return GivenLabels(
            values=np.array(class_names, object)[labels], origin=f"the one-hot columns of {path.name}"
        )

    values = columns[headings[0]]
    origin = f"the column {headings[0]!r} of {path.name}"
    if own_names := stated_names.get(headings[0]):
        values = values.replace("-1", "")  # as the unlabelled splits on the Hugging Face Hub have it
        if any(classes_fitting(own_names, class_names).values()):
            by_index = {str(index): name for index, name in enumerate(own_names)}
            values = values.map(lambda text: by_index.get(text, text))
    return GivenLabels(values=values.to_numpy(object), origin=origin)

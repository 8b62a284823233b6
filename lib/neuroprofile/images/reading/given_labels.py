"""The labels that come with pictures to score. Unlike an audit's, some or all of them may be missing."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.data.input_set import GivenLabels
from neuroprofile.data.label_columns import written_labels
from neuroprofile.data.labels import classes_fitting, label_among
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
        return written_labels(listing.columns, listing.class_names, class_names, label_column, path)
    if is_picture(path) or not is_parquet(path):
        return None
    first_row = read_parquet(path, n_rows=1)
    heading = label_among(list(first_row.cells), label_column, path)
    if not heading:
        return None
    columns = as_texts(pd.read_parquet(path, columns=[heading]))
    return written_labels(columns, first_row.class_names, class_names, heading, path)


def _of_folder(
    folder: Path, files: list[str], class_names: list[str], label_column: str | None
) -> GivenLabels | None:
    """From a table such as metadata.csv, or else from the subfolders, if every one of those names a class."""
    for path in tables_in(folder):
        listing = read_listing(path)
        if not has_labels(listing, folder, label_column, class_names):
            continue
        if given := written_labels(listing.columns, listing.class_names, class_names, label_column, path):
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

"""Folders of pictures that may keep their labels in a table, as Hugging Face, Roboflow and FiftyOne export them."""

import os
from pathlib import Path

import pandas as pd

from neuroprofile.data.input_set import InputSet
from neuroprofile.data.label_columns import is_one_hot, label_columns, label_fields
from neuroprofile.data.labels import bare
from neuroprofile.display import counted, listed
from neuroprofile.images.reading.embedded import has_pictures_inside
from neuroprofile.images.reading.listing import Listing, read_listing
from neuroprofile.images.reading.listing_layout import lists_files
from neuroprofile.images.reading.options import ReadOptions
from neuroprofile.images.reading.pictures import load_pictures, picture_set, pictures_in
from neuroprofile.storage.files import legible

_ROBOFLOW_TABLE = "_classes.csv"
_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", _ROBOFLOW_TABLE)
# Beside class folders, these may as well be a coordinate or a coarser grouping.
_VAGUE_HEADINGS = ("y", "category", "target")


def load_folder(folder: Path, options: ReadOptions) -> InputSet:
    """A folder's pictures. Labels in a table such as metadata.csv overrule the names of its subfolders."""
    classes = options.class_names
    label_column = options.label_column
    if label_column == "":
        if tables_in(folder):
            return picture_set(folder, pictures_in(folder), options.channels, options.framing)
        return load_pictures(folder, options)

    listings = [read_listing(path) for path in tables_in(folder)]
    labelled = [listing for listing in listings if has_labels(listing, folder, label_column, classes)]
    if len(labelled) > 1:
        raise ValueError(
            f"There are labels in {listed(x.origin for x in labelled)}. Give the path of one of these files "
            "instead of the folder."
        )
    if not labelled:
        _refuse_tables_below(folder, classes)
        return load_pictures(folder, options)

    listing = labelled[0]
    files = _files_of_whole_folder(listing, folder)
    fields = label_fields(listing.columns, listing.class_names, label_column, classes, listing.origin)
    subfolders = [legible(file.partition("/")[0]) for file in files if "/" in file]
    indices, names = pd.factorize(pd.Series(subfolders), sort=True)
    if not fields["class_names"] and len(names) > 1 and list(indices) == list(fields["labels"]):
        # The table's numbers are those of the class folders, so these name the classes.
        fields |= {"class_names": list(names), "labels_are_names": True}
    return picture_set(folder, files, options.channels, options.framing, **fields)


def tables_in(folder: Path) -> list[Path]:
    paths = [folder / name for name in _TABLES]
    if (folder / "data").is_dir():
        paths.append(folder / "labels.json")  # FiftyOne's. Elsewhere that name often holds only class names.
    tables = [path for path in paths if path.is_file() and path.stat().st_size]
    return [path for path in tables if not has_pictures_inside(path) and lists_files(path)]


def has_labels(listing: Listing, folder: Path, wanted: str | None, classes: list[str] | None) -> bool:
    """Whether the table has the labels, and not just further facts about pictures in class folders."""
    headings = label_columns(listing.columns, wanted, classes, listing.origin)
    values = listing.columns[headings]
    if not (values != "").any(axis=None):
        return False
    is_vague = len(headings) > 1 or bare(headings[0]) in _VAGUE_HEADINGS
    if wanted or not is_vague or listing.origin.endswith(_ROBOFLOW_TABLE):
        return True
    if len({file.partition("/")[0] for file in pictures_in(folder) if "/" in file}) < 2:
        return True
    if len(headings) > 1 and not is_one_hot(values):
        return False

    subfolders = [os.path.relpath(folder / file, folder).partition(os.sep)[0] for file in listing.files()]
    labels = list(values.itertuples(index=False, name=None))
    pairs = set(zip(subfolders, labels, strict=True))
    if len(pairs) == len(set(subfolders)) == len(set(labels)):
        return False
    raise ValueError(
        f"The labels may be the subfolders of {folder}, or {listed(headings)} in {listing.origin}, and "
        "these disagree. Give the path of that file to use its labels, or rename it to use the subfolders."
    )


def _refuse_tables_below(folder: Path, classes: list[str] | None) -> None:
    """A subfolder whose own table has labels is a set, and its name is no class."""
    for subfolder in sorted(path for path in folder.iterdir() if path.is_dir()):
        if subfolder.name.startswith("."):
            continue
        for path in tables_in(subfolder):
            if path.name == _ROBOFLOW_TABLE or _has_label_heading(read_listing(path), classes):
                raise ValueError(
                    f"The labels are in {path}, so the subfolders of {folder} are not classes. Give the "
                    "path of one subfolder, or merge the tables into one metadata.csv above them."
                )


def _has_label_heading(listing: Listing, classes: list[str] | None) -> bool:
    headings = label_columns(listing.columns, None, classes, listing.origin)
    return len(headings) == 1 and bare(headings[0]) not in _VAGUE_HEADINGS


def _files_of_whole_folder(listing: Listing, folder: Path) -> list[str]:
    """Each row's path within the folder, if the table lists all the folder's pictures and no others."""
    pictures = pictures_in(folder)
    files = listing.files()
    if set(files) != set(pictures):
        files = [Path(os.path.relpath(folder / file, folder)).as_posix() for file in files]
    differing = sorted(set(files) ^ set(pictures))
    if differing:
        raise ValueError(
            f"{listing.origin} and its folder differ by {counted(len(differing), 'image')}: "
            f"{listed(differing)}. Correct the table, or give its path instead of the folder's to use only "
            "the images that it lists."
        )
    return files

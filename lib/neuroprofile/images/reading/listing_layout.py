"""The layout of a listing: whether a table is one at all, where its header is, and which column has the files."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.data.delimited import SAMPLE_ROWS, Layout, looks_like_header, sniff
from neuroprofile.data.labels import LABELS, as_numbers, bare
from neuroprofile.data.streams import first_text
from neuroprofile.data.tables import TableSource, is_json, is_parquet, unnamed_columns
from neuroprofile.display import listed
from neuroprofile.images.reading.finder import Finder
from neuroprofile.images.reading.pictures import is_picture

# Headings, as `bare` gives them, of a column of files: file, path, image_id, File Name, ...
_FILE_HEADING = re.compile(r"(?=.)(image|img|picture|photo)?(file)?(name|path|id)?s?")
# And of a column of pixels: pixel1, px1, r1, 1x1, r1c1, 1, ...
_PIXEL_HEADING = re.compile(r"(pix[a-z]*|px?|[rgb]|\d+x|r\d+c)?\d+")
# A table of pixels may also have a column of ids or file names. If no such file exists, these tell it from a listing
# whose files are missing. It has pixels if it has so many headings of pixels (2 x 2),
_MIN_PIXEL_HEADINGS = 4
# or so many numbers in a row beside a heading such as "id" (4 x 4),
_MIN_PIXELS_BESIDE_AN_ID = 16
# or so many beside names such as "a.png" (8 x 8). All three were chosen by judgement.
_MIN_PIXELS_BESIDE_A_NAME = 64
# Only so many columns are searched for files, and so many characters of a cell, to keep a table of pixels cheap.
_MAX_COLUMNS = 50
_MAX_NAME_LENGTH = 1024


class _FileEvidence(NamedTuple):
    """Why a column may have the files. The weightiest reason comes first, so the greatest tuple wins."""

    files_exist: bool
    is_headed_file: bool
    has_picture_suffix: bool
    words_name_files: bool  # as opposed to numbers, which name files by chance more easily
    has_name_heading: bool  # such as "path" or "image", but not "id"
    has_file_heading: bool  # any that `_FILE_HEADING` matches


def lists_files(source: TableSource) -> bool:
    """Whether a table names picture files, as opposed to holding pixels. Only a file's start is read."""
    if not isinstance(source, Path):
        return isinstance(source, pd.DataFrame) or not pd.api.types.is_numeric_dtype(source)
    text = first_text(source)
    if is_parquet(source) or is_json(text):
        return True
    finder = Finder(source.parent)
    layout = layout_of(text, finder)
    first_row = layout.sample[0] if layout.sample else []
    n_numbers = np.isfinite(as_numbers(first_row)).sum()
    if sum(bool(_PIXEL_HEADING.fullmatch(bare(heading))) for heading in layout.header) >= _MIN_PIXEL_HEADINGS:
        n_numbers = _MIN_PIXELS_BESIDE_A_NAME

    header = layout.header or default_header(first_row, finder)
    for column, heading in enumerate(header[:_MAX_COLUMNS]):
        evidence = _file_evidence(
            heading, [row[column] for row in layout.sample if column < len(row)], finder
        )
        if (
            evidence.words_name_files
            or (evidence.has_file_heading and n_numbers < _MIN_PIXELS_BESIDE_AN_ID)
            or (evidence.has_picture_suffix and n_numbers < _MIN_PIXELS_BESIDE_A_NAME)
        ):
            return True
    return False


def layout_of(text: str, finder: Finder) -> Layout:
    """The layout of a listing in delimited text. A row that names a picture is neither a title nor a header."""
    return sniff(text, finder.names_a_picture, lambda cells: _is_header(cells[:_MAX_COLUMNS], finder))


def default_header(first_row: list[str], finder: Finder) -> list[str]:
    """The headings of a listing that has none. Two columns are the files and the labels, in either order."""
    if len(first_row) != 2:
        return unnamed_columns(len(first_row))
    is_file_last = _may_be_path(first_row[1], finder) and not _may_be_path(first_row[0], finder)
    return ["label", "file"] if is_file_last else ["file", "label"]


def file_column(texts: pd.DataFrame, finder: Finder, origin: str) -> str:
    """The heading of the column that most likely has the files. A tie is refused."""
    evidence = {
        heading: _file_evidence(heading, sample(texts[heading].tolist()), finder) for heading in texts
    }
    best, *tied = [heading for heading in texts if evidence[heading] == max(evidence.values())]
    if tied:
        raise ValueError(
            f"{origin} has the columns {listed(texts, 20)}, and it is not clear which holds the file names. "
            "Rename that column to `file`, and give each image one row."
        )
    return best


def has_picture_column(texts: pd.DataFrame, finder: Finder) -> bool:
    """Whether a column names pictures that exist, or that have a picture's suffix."""
    evidence = (
        _file_evidence(heading, texts[heading].tolist(), finder) for heading in list(texts)[:_MAX_COLUMNS]
    )
    return any(each.files_exist or each.has_picture_suffix for each in evidence)


def sample(cells: list[str]) -> list[str]:
    """Evenly spaced cells of a column: at least `SAMPLE_ROWS`, or all."""
    return cells[:: max(1, len(cells) // SAMPLE_ROWS)]


def _file_evidence(heading: str, cells: list[str], finder: Finder) -> _FileEvidence:
    """What a column's heading and some of its cells show."""
    name = bare(heading)
    cells = [cell[:_MAX_NAME_LENGTH] for cell in cells if cell] or [""]
    has_file_heading = _is_file_heading(heading)
    has_words = name not in LABELS and np.isnan(as_numbers(cells)).mean() > 0.5
    # Numbers name files only under a heading that says so: a label of 3 is not the file 3.png.
    files_exist = (has_words or has_file_heading) and bool(finder.places(cells))
    return _FileEvidence(
        files_exist=files_exist,
        is_headed_file=name == "file",
        has_picture_suffix=is_picture(cells[-1]),
        words_name_files=files_exist and has_words,
        has_name_heading=has_file_heading and not name.endswith("id"),
        has_file_heading=has_file_heading,
    )


def _is_header(cells: list[str], finder: Finder) -> bool:
    """Whether a listing's first row is a header. A heading may look like a path, and a label like a heading."""
    if _is_file_heading(cells[0]):
        return True
    if _may_be_path(cells[0], finder) or any(map(is_picture, cells)):
        return False
    if any(_is_file_heading(cell) or bare(cell) in LABELS for cell in cells):
        return True
    return looks_like_header(cells) and not any(_may_be_path(cell, finder) for cell in cells)


def _may_be_path(cell: str, finder: Finder) -> bool:
    return "/" in cell or "\\" in cell or finder.names_a_picture(cell)


def _is_file_heading(heading: str) -> bool:
    return bool(_FILE_HEADING.fullmatch(bare(heading)))

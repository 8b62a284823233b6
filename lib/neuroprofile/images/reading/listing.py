"""Listings: tables with a row for each picture file, its label, and any further columns."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.data import streams
from neuroprofile.data.label_columns import label_fields
from neuroprofile.data.labels import LABELS, as_numbers, bare
from neuroprofile.data.streams import read_text
from neuroprofile.display import counted, listed
from neuroprofile.images.framing import Framing
from neuroprofile.images.image_set import ImageSet
from neuroprofile.images.reading import arrays
from neuroprofile.images.reading.finder import Finder
from neuroprofile.images.reading.pictures import is_picture, picture_set
from neuroprofile.images.reading.table_formats import (
    Table,
    has_pictures_inside,
    is_parquet,
    parse_json,
    read_parquet,
)

_FILE = re.compile(r"(image|img|picture|photo)?(file)?(name|path|id)?s?")
_PIXEL = re.compile(r"(pix[a-z]*|px?|[rgb]|\d+x|r\d+c)?\d+")
_SAMPLE = 50  # rows that show a table's layout
# A table whose files are not found is one of pixels if a row has this many numbers: beside an id, or a file name.
_BESIDE_AN_ID, _BESIDE_A_NAME = 16, 64


@dataclass(frozen=True)
class Listing:
    """A listing without its blank rows. `origin` is what messages call it, and its paths count from `folder`.

    `names` has each row's file as written, and `columns` the other cells as text. `class_names` is as in a
    `Table`. `index` has the rows' labels in the DataFrame or Series, if the listing is one.
    """

    origin: str
    folder: Path
    names: list[str]
    columns: pd.DataFrame
    class_names: dict[str, list[str]]
    index: pd.Index | None

    def files(self, *, allow_missing: bool = False) -> list[str]:
        """Each row's path from `folder`. With `allow_missing`, a file that is not found keeps its listed name."""
        # Where two rows differ only in letter case, one row's file must not stand in for the other's.
        spellings = set(self.names)
        case_matters = len({name.lower() for name in spellings}) < len(spellings)
        finder = Finder(self.folder, ignore_case=not case_matters)
        subfolder = self._subfolder(finder)
        files = [finder.find(name, subfolder) for name in self.names]
        missing = [f"{self.names[row][:80]!r} (row {row})" for row, file in enumerate(files) if not file]
        if missing and not (allow_missing and any(files)):
            found = f"{counted(len(missing), 'missing picture')} among {len(files):,}: {listed(missing, 10)}"
            raise ValueError(f"{self.origin} lists {found}. Paths count from {self.folder.absolute()}.")
        return [
            file or os.path.join(subfolder, self.names[row] or f"(no name in row {row})")  # noqa: PTH118
            for row, file in enumerate(files)
        ]

    def _subfolder(self, finder: Finder) -> str:
        """Where the files lie. Of several folders, it is the one named as the listing is: test/ for test.csv."""
        places = finder.places(_sample(self.names)) or [""]
        namesakes = [place for place in places if place.lower() == f"{Path(self.origin).stem.lower()}/"]
        places = namesakes or places
        if len(places) > 1:
            raise ValueError(
                f"The files of {self.origin} may be in {listed(places)}. List each with its folder."
            )
        return places[0]


def is_listing(source: Any) -> bool:
    """Whether this is a DataFrame, a Series or a table of file names, and not one of pixels or of pictures.

    Only a file's start is read.
    """
    if has_pictures_inside(source):
        return False
    if isinstance(source, pd.Series):
        return not pd.api.types.is_numeric_dtype(source)
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, pd.DataFrame)
    path = Path(source).expanduser()
    if not path.is_file():
        return False
    if is_picture(path) or streams.first_bytes(path).startswith(arrays.ARRAY_SIGNATURES):
        return False
    with streams.unzipped(path) as stream:
        start = stream.read(2**16)
    text = start.decode(json.detect_encoding(start), "replace")
    if text.lstrip().startswith(("PAR1", "{", "[")):
        return True
    finder = Finder(path.parent)
    separator, first, header = _layout(text, finder)
    rows = [*islice(_rows(text, separator), first, first + _SAMPLE)] or [[]]
    numbers = len(rows[0]) - np.isnan(as_numbers(rows[0])).sum()
    numbers += _BESIDE_A_NAME * (sum(bool(_PIXEL.fullmatch(bare(name))) for name in header) >= 4)
    for k, name in enumerate(header[:_SAMPLE]):
        values = [row[k] for row in rows if len(row) > k] or [""]
        is_found, _, is_named, is_text, _, is_headed = _likeness(name, values, finder)
        if (is_found and (is_text or numbers < _BESIDE_AN_ID)) or (is_headed and numbers < _BESIDE_AN_ID):
            return True
        if is_named and numbers < _BESIDE_A_NAME:
            return True
    return False


def read_listing(source: Any) -> Listing:
    """A listing's cells, and which column has the files. Whether all of those exist is not checked yet."""
    in_memory = isinstance(source, pd.DataFrame | pd.Series)
    origin = origin_of(source)
    folder = Path() if in_memory else Path(source).expanduser().parent
    table = read_table(source)
    texts = as_texts(table.cells, keep_blank_rows=True)
    is_filled = (texts.to_numpy() != "").any(axis=1)
    if not is_filled.any():
        raise ValueError(f"{origin} lists no images.")
    file_column = _file_column(texts[is_filled], Finder(folder), origin)

    # A row that has only its index is blank, unless the index has the files.
    index_heading = _text(source.index.name) if _has_index_column(source) else ""
    if index_heading and index_heading != file_column:
        is_filled = (texts.drop(columns=index_heading).to_numpy() != "").any(axis=1)
    texts = texts[is_filled].reset_index(drop=True)
    names = texts.pop(file_column).tolist()
    return Listing(
        origin=origin,
        folder=folder,
        names=names,
        columns=texts,
        class_names=table.class_names,
        index=source.index[is_filled] if in_memory else None,
    )


def listed_files(source: Any, *, allow_missing: bool = False) -> tuple[Path, list[str], pd.DataFrame]:
    """The folder that paths count from, each row's file, and the other columns as text.

    All the files must exist, or with `allow_missing` at least one.
    """
    listing = read_listing(source)
    return listing.folder, listing.files(allow_missing=allow_missing), listing.columns


def load_listing(
    source: Any, classes: list[str] | None, channels: int | None, framing: Framing, label_column: str | None
) -> ImageSet:
    listing = read_listing(source)
    files = listing.files()
    fields = label_fields(listing.columns, listing.class_names, label_column, classes, listing.origin)
    return picture_set(listing.folder, files, channels, framing, index=listing.index, **fields)


def origin_of(source: Any) -> str:
    """What messages call a table."""
    if isinstance(source, pd.DataFrame | pd.Series):
        return f"the {type(source).__name__}"
    return str(Path(source).expanduser())


def read_table(source: Any) -> Table:
    """The cells of a Series, a DataFrame, or a file of delimited text, JSON or Parquet."""
    if isinstance(source, pd.Series):
        return Table(cells=source.reset_index(drop=True).to_frame("file"), class_names={})
    if isinstance(source, pd.DataFrame):
        return Table(cells=source.reset_index(drop=not _has_index_column(source)), class_names={})
    path = Path(source).expanduser()
    if is_parquet(path):
        return read_parquet(path)
    text = read_text(path).rstrip("\x1a")
    if text.lstrip().startswith(("{", "[")):
        return parse_json(text, path)
    return Table(cells=_parse_delimited(text, path), class_names={})


def as_texts(table: pd.DataFrame, *, keep_blank_rows: bool = False) -> pd.DataFrame:
    """Every cell as text, without blank rows or nameless columns, so that all kinds of table read alike."""
    table = table.astype(object).rename(columns=_text)
    table = table.loc[:, table.columns != ""]
    if table.columns.has_duplicates:
        raise ValueError(f"Two columns are named {table.columns[table.columns.duplicated()][0]}. Rename one.")
    cells = {heading: [_text(cell) for cell in table[heading]] for heading in table}
    table = pd.DataFrame(cells, index=pd.RangeIndex(len(table)), dtype=object)
    if keep_blank_rows:
        return table
    table = table[(table != "").any(axis=1)]
    if table.empty:
        raise ValueError("The table lists no images.")
    return table.reset_index(drop=True)


def _text(cell: Any) -> str:
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # Hugging Face's, for a file on disk
        cell = cell["path"]
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return str(cell).strip()


def _has_index_column(source: Any) -> bool:
    """A DataFrame's index counts as a column if it has a name of its own."""
    return isinstance(source, pd.DataFrame) and source.index.name not in (None, *source)


def _sample(values: list[str]) -> list[str]:
    return values[:: max(1, len(values) // _SAMPLE)]


def _file_column(texts: pd.DataFrame, finder: Finder, origin: str) -> str:
    likeness = {heading: _likeness(heading, _sample(texts[heading].tolist()), finder) for heading in texts}
    best = max(likeness.values())
    likeliest = [heading for heading in texts if likeness[heading] == best]
    if len(likeliest) > 1:
        found = f"{origin} has the columns {listed(texts, 20)}."
        raise ValueError(f"{found} Name the one with the files `file`, and give each picture a row.")
    return likeliest[0]


def _parse_delimited(text: str, path: Path) -> pd.DataFrame:
    try:
        separator, first, header = _layout(text, Finder(path.parent))
        rows = list(islice(_rows(text, separator, strict=True), first, None))
    except csv.Error as error:
        raise ValueError(f"{path} has a stray quote: {error}. Remove or double it.") from error
    width = len(header)
    for row in rows:
        if any(row[width:]):
            raise ValueError(f"{path} has more values than columns in {row}. Quote those with {separator!r}.")
    padded = [(row + [""] * width)[:width] for row in rows]
    return pd.DataFrame(padded, columns=header, dtype=object)


def _rows(text: str, separator: str, strict: bool = False) -> Iterable[list[str]]:
    stream = io.StringIO(text, newline="")
    rows = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)
    return ([field.strip() for field in row] for row in rows if any(map(str.strip, row)))


def _layout(text: str, finder: Finder) -> tuple[str, int, list[str]]:
    """The separator, the first row of data, and the columns' names. Titles are narrower than the rows."""
    tables = {x: [*islice(_rows(text[: 2**16], x), _SAMPLE)] or [[""]] for x in "\t;|, "}
    separator = max("\t;|,", key=lambda x: (sum(len(row) > 1 for row in tables[x]), len(tables[x][-1])))
    if len(last := tables[separator][-1]) == 1 and not (finder.places(last) or is_picture(last[0])):
        separator = " "
    rows = tables[separator]
    widths = [max((n + 1 for n, cell in enumerate(row) if cell), default=0) for row in rows]
    top = next(n for n, width in enumerate(widths) if width >= mode(reversed(widths)))
    cells = rows[top][:_SAMPLE]
    is_path = [is_picture(x) or "/" in x.replace("\\", "/") or bool(finder.places([x])) for x in cells]
    are_words = len(cells) > 1 and not any(is_path) and np.isnan(as_numbers(cells[:2])).all()
    are_usual = any(_is_file_heading(x) or bare(x) in LABELS for x in cells)
    are_usual &= not any(map(is_picture, cells))
    if are_words or (are_usual and not is_path[0]) or _is_file_heading(cells[0]):
        return separator, top + 1, rows[top]
    if (width := max(widths[top:])) == 2:
        return separator, top, ["label", "file"] if is_path[:2] == [False, True] else ["file", "label"]
    return separator, top, [f"column {n + 1}" for n in range(width)]


def _likeness(heading: str, values: list[str], finder: Finder) -> tuple[bool, ...]:
    """How much a column is like one of files, the weightiest sign first. A label of 3 is not the file 3.png."""
    values, is_headed = [value[:1024] for value in values if value] or [""], _is_file_heading(heading)
    is_text = bare(heading) not in LABELS and np.isnan(as_numbers(values)).mean() > 0.5
    is_found = (is_text or is_headed) and bool(finder.places(values))
    is_id = bare(heading).endswith("id")
    by_name = bare(heading) == "file", is_picture(values[-1])
    return is_found, *by_name, is_found and is_text, is_headed and not is_id, is_headed


def _is_file_heading(name: str) -> bool:
    return bool(bare(name) and _FILE.fullmatch(bare(name)))

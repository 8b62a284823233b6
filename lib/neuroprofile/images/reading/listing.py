"""Listings: tables with a row for each picture file, its label, and any further columns."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.data.delimited import SAMPLE_ROWS
from neuroprofile.data.input_set import InputSet
from neuroprofile.data.label_columns import label_fields
from neuroprofile.data.tables import (
    Table,
    TableSource,
    as_texts,
    cell_text,
    has_index_column,
    is_parquet,
    origin_of,
    read_parquet,
    read_table,
    unnamed_columns,
)
from neuroprofile.display import counted, listed
from neuroprofile.images.reading.finder import Finder
from neuroprofile.images.reading.json_listings import table_from_json
from neuroprofile.images.reading.listing_layout import (
    default_header,
    file_column,
    has_picture_column,
    layout_of,
    sample,
)
from neuroprofile.images.reading.options import ReadOptions
from neuroprofile.images.reading.pictures import picture_set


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
            raise ValueError(
                f"{self.origin} lists {counted(len(missing), 'missing image')} among {len(files):,}: "
                f"{listed(missing, 10)}. Paths are relative to {self.folder.absolute()}."
            )
        return [
            file or os.path.join(subfolder, self.names[row] or f"(no name in row {row})")  # noqa: PTH118
            for row, file in enumerate(files)
        ]

    def _subfolder(self, finder: Finder) -> str:
        """Where the files lie. Of several folders, it is the one named as the listing is: test/ for test.csv."""
        places = finder.places(sample(self.names)) or [""]
        namesakes = [place for place in places if place.lower() == f"{Path(self.origin).stem.lower()}/"]
        places = namesakes or places
        if len(places) > 1:
            raise ValueError(
                f"The files of {self.origin} may be in {listed(places)}. Include the folder in each file's path."
            )
        return places[0]


def load_listing(source: TableSource, options: ReadOptions) -> InputSet:
    """The pictures that a listing names, with its labels. All the files must exist."""
    listing = read_listing(source)
    files = listing.files()
    fields = label_fields(
        listing.columns, listing.class_names, options.label_column, options.class_names, listing.origin
    )
    return picture_set(
        listing.folder, files, options.channels, options.framing, index=listing.index, **fields
    )


def names_pictures(source: TableSource) -> bool:
    """Whether the first rows of a table have a column of picture files."""
    if isinstance(source, Path):
        cells = (read_parquet(source, n_rows=SAMPLE_ROWS) if is_parquet(source) else read_cells(source)).cells
    else:
        cells = read_cells(source.head(SAMPLE_ROWS)).cells
    return has_picture_column(as_texts(cells.head(SAMPLE_ROWS)), _finder_for(source))


def read_listing(source: TableSource) -> Listing:
    """A listing's cells, and which column has the files. Whether all of those exist is not checked yet."""
    origin = origin_of(source)
    finder = _finder_for(source)
    table = read_cells(source)
    texts = as_texts(table.cells)
    is_filled = (texts.to_numpy() != "").any(axis=1)
    if not is_filled.any():
        raise ValueError(f"{origin} lists no images.")
    if list(texts) == unnamed_columns(2):
        texts.columns = default_header(texts.iloc[0].tolist(), finder)
    heading = file_column(texts[is_filled], finder, origin)

    # A row that has only its index is blank, unless the index has the files.
    index: Any = None if isinstance(source, Path) else source.index
    if has_index_column(source) and cell_text(index.name) not in ("", heading):
        is_filled = (texts.to_numpy()[:, 1:] != "").any(axis=1)
    texts = texts[is_filled].reset_index(drop=True)
    names = texts.pop(heading).tolist()
    return Listing(
        origin=origin,
        folder=finder.folder,
        names=names,
        columns=texts,
        class_names=table.class_names,
        index=None if index is None else index[is_filled],
    )


def read_cells(source: TableSource) -> Table:
    """A table of pictures or of their files, in any format."""
    return read_table(source, table_from_json, partial(layout_of, finder=_finder_for(source)))


def _finder_for(source: TableSource) -> Finder:
    """Paths count from a file's folder, and for a table in memory from the working folder."""
    return Finder(source.parent if isinstance(source, Path) else Path())

"""Tables that hold the pictures themselves, as the Parquet files on the Hugging Face Hub do."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from neuroprofile.data.input_set import InputSet
from neuroprofile.data.label_columns import label_fields
from neuroprofile.data.labels import bare
from neuroprofile.data.tables import TableSource, as_texts, is_parquet, origin_of, read_parquet
from neuroprofile.display import listed
from neuroprofile.images.reading.decoding import decoded
from neuroprofile.images.reading.listing import read_cells
from neuroprofile.images.reading.objects.reading import load_data_set
from neuroprofile.images.reading.options import ReadOptions


class _Items:
    """A column of pictures as a data set that can be indexed, so that each is decoded only when it is needed."""

    def __init__(self, cells: list[Any]) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, row: int) -> dict[str, Any]:
        cell = self._cells[row]
        return {"image": {"bytes": cell} if isinstance(cell, bytes) else cell}


def has_pictures_inside(source: TableSource) -> bool:
    """Whether this is a Parquet file, a DataFrame or a Series that holds pictures, and not just their paths."""
    if not isinstance(source, Path):
        return bool(_picture_columns(pd.DataFrame(source)))
    return is_parquet(source) and bool(_picture_columns(read_parquet(source, n_rows=1).cells))


def load_embedded(source: TableSource, options: ReadOptions) -> InputSet:
    """The pictures in a Parquet file, a DataFrame or a Series, with the labels in its other columns."""
    origin = origin_of(source)
    table = read_cells(source)
    headings = _picture_columns(table.cells)
    chosen = [heading for heading in headings if bare(str(heading)) in ("image", "img")] or headings
    if len(chosen) > 1:
        raise ValueError(
            f"There are embedded images in the columns {listed(headings)} of {origin}. Rename the column to "
            "classify to `image`."
        )
    cells = table.cells[chosen[0]].tolist()
    for row, cell in enumerate(cells):
        if not (isinstance(cell, bytes) or _holds_picture(cell)):
            raise ValueError(
                f"Row {row} of {origin} has no embedded image, unlike the other rows. Remove it."
            )

    columns = as_texts(table.cells.drop(columns=headings))
    fields = label_fields(columns, table.class_names, options.label_column, options.class_names, origin)
    data = load_data_set(_Items(cells), ReadOptions(channels=options.channels, framing=options.framing))
    paths: list[Any] = [cell.get("path") if isinstance(cell, dict) else None for cell in cells]
    are_identifying = all(paths) and len(set(paths)) == len(paths)
    index = None if isinstance(source, Path) else source.index
    return replace(data, sources=paths if are_identifying else None, index=index, **fields)


def _picture_columns(cells: pd.DataFrame) -> list[Any]:
    """The headings of the columns whose first cell holds a picture."""
    return [heading for heading, column in cells.items() if len(column) and _holds_picture(column.iloc[0])]


def _holds_picture(cell: Any) -> bool:
    """Whether this is a Pillow picture, a picture file's bytes, or Hugging Face's {"bytes": ..., "path": ...}."""
    if isinstance(cell, dict):
        return isinstance(cell.get("bytes"), bytes)
    if not isinstance(cell, bytes):
        return isinstance(cell, Image.Image)
    try:
        return decoded(cell, "A cell", lambda picture: True)
    except ValueError:  # such as a checksum
        return False

"""Tables that hold the pictures themselves, as the Parquet files on the Hugging Face Hub do."""

from dataclasses import replace
from typing import Any

import pandas as pd

from neuroprofile.data.label_columns import label_fields
from neuroprofile.data.labels import bare
from neuroprofile.display import listed
from neuroprofile.images.framing import Framing
from neuroprofile.images.image_set import ImageSet
from neuroprofile.images.reading.listing import as_texts, origin_of, read_table
from neuroprofile.images.reading.objects import load_data_set
from neuroprofile.images.reading.table_formats import holds_picture, picture_columns


class _Items:
    """A column of pictures as a data set that can be indexed, so that each is decoded only when it is needed."""

    def __init__(self, cells: list[Any]) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, row: int) -> dict[str, Any]:
        cell = self._cells[row]
        return {"image": {"bytes": cell} if isinstance(cell, bytes) else cell}


def load_embedded(
    source: Any, classes: list[str] | None, channels: int | None, framing: Framing, label_column: str | None
) -> ImageSet:
    """The pictures in a Parquet file, a DataFrame or a Series, with the labels in its other columns."""
    origin = origin_of(source)
    table = read_table(source)
    headings = picture_columns(table.cells)
    chosen = [heading for heading in headings if bare(str(heading)) in ("image", "img")] or headings
    if len(chosen) > 1:
        found = f"There are pictures inside the columns {listed(headings)} of {origin}."
        raise ValueError(f"{found} Name the one to classify `image`.")
    cells = table.cells[chosen[0]].tolist()
    for row, cell in enumerate(cells):
        if not (isinstance(cell, bytes) or holds_picture(cell)):
            raise ValueError(f"Row {row} of {origin} has no picture inside, as the others do. Remove it.")

    columns = as_texts(table.cells.drop(columns=headings), keep_blank_rows=True)
    fields = label_fields(columns, table.class_names, label_column, classes, origin)
    data = load_data_set(_Items(cells), None, channels, framing, "", None)
    paths: list[Any] = [cell.get("path") if isinstance(cell, dict) else None for cell in cells]
    are_identifying = all(paths) and len(set(paths)) == len(paths)
    index = source.index if isinstance(source, pd.DataFrame | pd.Series) else None
    return replace(data, sources=paths if are_identifying else None, index=index, **fields)

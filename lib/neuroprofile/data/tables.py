"""Reading a table from a DataFrame, a Series, or a file of delimited text, JSON or Parquet."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from neuroprofile.checks import needing
from neuroprofile.data.delimited import Layout, sniff
from neuroprofile.data.labels import distinct_names
from neuroprofile.data.streams import first_bytes, read_text, unzipped

TableSource: TypeAlias = Path | pd.DataFrame | pd.Series


class Table(NamedTuple):
    """A table as it was read. Without a header, its columns are those of `unnamed_columns`."""

    cells: pd.DataFrame
    # For each column of class indices whose names the file states, those names.
    class_names: dict[str, list[str]] = {}  # noqa: RUF012


def read_table(
    source: TableSource, from_json: Callable[[Any, Path], Table], layout_of: Callable[[str], Layout] = sniff
) -> Table:
    """Read a table. A file's content shows its format, whatever its suffix.

    Args:
        source: A file, a DataFrame, or a Series, which becomes the column "file".
        from_json: Makes a table of a JSON file's parsed content. JSON Lines arrive as a list of records.
        layout_of: Detects the layout of delimited text.
    """
    if isinstance(source, pd.Series):
        return Table(source.reset_index(drop=True).to_frame("file"))
    if isinstance(source, pd.DataFrame):
        return Table(source.reset_index(drop=not has_index_column(source)))
    if is_parquet(source):
        return read_parquet(source)
    text = read_text(source)
    if is_json(text):
        return from_json(parse_json(text, source), source)
    return Table(_parse_delimited(text, layout_of(text), source))


def origin_of(source: TableSource) -> str:
    """What messages call a table."""
    return str(source) if isinstance(source, Path) else f"the {type(source).__name__}"


def has_index_column(source: Any) -> bool:
    """A DataFrame's index counts as a column if it has a name of its own."""
    return isinstance(source, pd.DataFrame) and source.index.name not in (None, *source)


def unnamed_columns(count: int) -> list[str]:
    """The headings of a table that has no header."""
    return [f"column {number + 1}" for number in range(count)]


def is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def is_parquet(path: Path) -> bool:
    return first_bytes(path).startswith(b"PAR1")


def read_parquet(path: Path, *, n_rows: int | None = None, typed: bool = False) -> Table:
    """A Parquet file, with the names of each ClassLabel column if Hugging Face's `datasets` wrote it.

    Args:
        path: The file, gzipped or not.
        n_rows: Read no more than so many rows.
        typed: Whether columns of numbers stay arrays. Otherwise each cell is a Python object.
    """
    with needing("parquet"):
        from pyarrow import ArrowException, parquet
    try:
        with unzipped(path) as stream, parquet.ParquetFile(stream) as file:
            schema = file.schema_arrow
            content = next(file.iter_batches(n_rows), schema.empty_table()) if n_rows else file.read()
    except ArrowException as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = description.get("info", {}).get("features", {})
    class_names = {
        column: distinct_names(feature["names"])
        for column, feature in features.items()
        if isinstance(feature, dict) and isinstance(feature.get("names"), list)
    }
    cells = content.to_pandas() if typed else pd.DataFrame(content.to_pydict(), dtype=object)
    return Table(cells=cells, class_names=class_names)


def as_texts(table: pd.DataFrame) -> pd.DataFrame:
    """Every cell as text, without nameless columns, so that tables of all formats can be treated alike."""
    table = table.astype(object).rename(columns=cell_text)
    table = table.loc[:, table.columns != ""]
    if table.columns.has_duplicates:
        raise ValueError(f"Two columns are named {table.columns[table.columns.duplicated()][0]}. Rename one.")
    texts = {heading: list(map(cell_text, table[heading])) for heading in table}
    return pd.DataFrame(texts, index=range(len(table)), dtype=object)


def cell_text(cell: Any) -> str:
    """A cell as a CSV file would have it: "" if it is missing, and "3" for 3.0."""
    if isinstance(cell, str):
        return cell.strip()
    # This is how Hugging Face refers to a file on disk.
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        cell = cell["path"]
    if pd.isna(cell) is True:  # for a list, `isna` gives an array
        return ""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return str(cell).strip()


def _parse_delimited(text: str, layout: Layout, path: Path) -> pd.DataFrame:
    """Short rows are padded, since some programs leave out the blank cells at the end of a row."""
    header = layout.header or unnamed_columns(max(map(len, layout.sample), default=0))
    width = len(header)
    rows = []
    for _, cells in layout.rows(text, path):
        if any(map(str.strip, cells[width:])):
            raise ValueError(
                f"{path} has more values than columns in {cells}. Put quotes around any value that contains "
                f"{layout.separator!r}."
            )
        rows.append(cells[:width] + [""] * (width - len(cells)))
    return pd.DataFrame(rows, columns=header, dtype=object)


def parse_json(text: str, path: Path) -> Any:
    """The one value in a text, or the list of them if each line has its own."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"{path} is not valid JSON: {error}. Repair it.") from error
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}, is not valid JSON: {error.msg}. Repair it.") from error
    return records

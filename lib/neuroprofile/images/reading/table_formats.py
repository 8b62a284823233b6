"""Listings in JSON and Parquet, which may also state the names of their classes."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from PIL import Image

from neuroprofile.checks import needing
from neuroprofile.data import streams
from neuroprofile.data.labels import distinct_names
from neuroprofile.images.reading.decoding import decoded
from neuroprofile.images.reading.pictures import is_picture

_WRITE_RECORDS = 'List a record for each picture, such as {"file": "a.png", "label": "cat"}.'


class Table(NamedTuple):
    """`class_names` has, for each column of class indices whose names the file states, those names."""

    cells: pd.DataFrame
    class_names: dict[str, list[str]]


def is_parquet(path: Path) -> bool:
    return streams.first_bytes(path).startswith(b"PAR1")


def read_parquet(path: Path, *, first_row_only: bool = False) -> Table:
    """A Parquet file, with the names of each ClassLabel column if Hugging Face's `datasets` wrote it."""
    with needing("parquet"):
        from pyarrow import ArrowException, parquet
    try:
        with parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            content = next(file.iter_batches(1), schema.empty_table()) if first_row_only else file.read()
    except ArrowException as error:
        raise ValueError(f"{path} is cut short or damaged ({error}). Download or copy it again.") from error
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = description.get("info", {}).get("features", {})
    class_names = {
        column: distinct_names(feature["names"])
        for column, feature in features.items()
        if isinstance(feature, dict) and isinstance(feature.get("names"), list)
    }
    return Table(cells=pd.DataFrame(content.to_pydict(), dtype=object), class_names=class_names)


def has_pictures_inside(source: Any) -> bool:
    """Whether this is a Parquet file, a DataFrame or a Series that holds pictures, and not just their paths."""
    if isinstance(source, pd.DataFrame | pd.Series):
        return bool(picture_columns(pd.DataFrame(source)))
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if not path.is_file() or is_picture(path) or not is_parquet(path):
        return False
    return bool(picture_columns(read_parquet(path, first_row_only=True).cells))


def picture_columns(cells: pd.DataFrame) -> list[Any]:
    """The headings of the columns whose first cell holds a picture."""
    return [heading for heading, column in cells.items() if len(column) and holds_picture(column.iloc[0])]


def holds_picture(cell: Any) -> bool:
    """Whether this is a Pillow picture, a picture file's bytes, or Hugging Face's {"bytes": ..., "path": ...}."""
    if isinstance(cell, dict):
        return isinstance(cell.get("bytes"), bytes)
    if not isinstance(cell, bytes):
        return isinstance(cell, Image.Image)
    try:
        return decoded(cell, "A cell", lambda picture: True)
    except ValueError:  # such as a checksum
        return False


def parse_json(text: str, path: Path) -> Table:
    """JSON Lines, any layout of pandas' `to_json`, a map from files to labels, or FiftyOne's labels.json."""
    content = _parsed(text, path)
    if isinstance(content, dict) and _is_fiftyone(content):
        return _fiftyone_table(content, path)
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        found = f"{path} is in COCO's format, whose annotations are not one row for each picture."
        raise ValueError(f"{found} {_WRITE_RECORDS}")
    cells = _from_list(content) if isinstance(content, list) else _from_dict(content)
    if cells is None:
        raise ValueError(f"{path} is valid JSON, but holds no list of records or rows. {_WRITE_RECORDS}")
    return Table(cells=cells, class_names={})


def _parsed(text: str, path: Path) -> Any:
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


def _is_fiftyone(content: dict[str, Any]) -> bool:
    maps = [key for key, value in content.items() if isinstance(value, dict)]
    return maps == ["labels"]


def _fiftyone_table(content: dict[str, Any], path: Path) -> Table:
    """A label there is an index into "classes", a name, or a dict that has one of those under "label"."""
    labels = []
    for file, label in content["labels"].items():
        entries = label if isinstance(label, list) else [label]
        if len(entries) > 1:
            found = f"The record of {file} in {path} has {len(entries)} labels (multi-label, or detections)."
            raise ValueError(f"{found} Give each image one class.")
        entry = entries[0] if entries else None
        labels.append(entry.get("label") if isinstance(entry, dict) else entry)
    cells = pd.DataFrame({"file": list(content["labels"]), "label": labels}, dtype=object)
    names = content.get("classes")
    if not names or not isinstance(names, list):
        return Table(cells=cells, class_names={})
    names = distinct_names(map(str, names))
    indices = {name: k for k, name in enumerate(names)}
    cells["label"] = pd.Series([indices.get(x, x) if isinstance(x, str) else x for x in labels], dtype=object)
    return Table(cells=cells, class_names={"label": names})


def _from_list(items: list[Any]) -> pd.DataFrame | None:
    """Records, file names, or rows without a header."""
    if _are_all(items, dict):
        return pd.DataFrame(items, dtype=object)
    if _are_all(items, str):
        return pd.DataFrame({"file": items}, dtype=object)
    if not _are_all(items, list):
        return None
    cells = pd.DataFrame(items, dtype=object)
    if cells.shape[1] != 2:
        return cells.rename(columns=lambda k: f"column {k + 1}")
    is_file_last = is_picture(str(cells.iloc[0, 1]))
    return cells.set_axis(["label", "file"] if is_file_last else ["file", "label"], axis=1)


def _from_dict(content: dict[str, Any]) -> pd.DataFrame | None:
    values = list(content.values())
    if any(isinstance(value, str) and is_picture(value) for value in values):
        is_numbered = all(map(str.isdecimal, content))  # a Series of paths, or else JSON Lines of one line
        return _from_list(values if is_numbered else [content])
    if _are_all(values, dict):
        return _from_dict_of_dicts(content)
    lists = [value for value in values if isinstance(value, list)]
    if not lists:
        has_inner_maps = any(isinstance(value, dict) for value in values)
        return (
            None if has_inner_maps else pd.DataFrame({"file": list(content), "label": values}, dtype=object)
        )
    if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):  # orient="split"
        rows = content["data"]
        fits = _are_all(rows, list) and all(len(row) == len(content["columns"]) for row in rows)
        return pd.DataFrame(rows, columns=content["columns"], dtype=object) if fits else None
    if len(lists) == 1:  # such as {"data": [...]}
        return _from_list(lists[0])
    if all(map(is_picture, content)):
        return pd.DataFrame({"file": list(content), "label": values}, dtype=object)
    are_columns = len(lists) == len(values) and len(set(map(len, lists))) == 1
    has_records = any(isinstance(cell, dict) for column in lists for cell in column[:1])
    return pd.DataFrame(content, dtype=object) if are_columns and not has_records else None


def _from_dict_of_dicts(content: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """The outer keys are columns, as pandas writes by default, unless they are row numbers or files."""
    are_rows = all(key.isdecimal() or is_picture(key) for key in content)
    if are_rows:
        cells = pd.DataFrame(list(content.values()), index=list(content), dtype=object)
    else:
        cells = pd.DataFrame(content, dtype=object)
    are_row_numbers = all(map(str.isdecimal, cells.index))
    return cells.reset_index(drop=are_row_numbers)


def _are_all(items: list[Any], kind: type) -> bool:
    return all(isinstance(item, kind) for item in items)

"""The layouts that a listing may have in JSON."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.data.labels import distinct_names
from neuroprofile.data.tables import Table, unnamed_columns
from neuroprofile.images.reading.pictures import is_picture

_WRITE_RECORDS = 'It must list a record for each image, such as {"file": "a.png", "label": "cat"}.'
# Cells keep their Python types, so that one missing label does not turn the others into floats.
_frame = partial(pd.DataFrame, dtype=object)


def table_from_json(content: Any, path: Path) -> Table:
    """A listing from a list of records, any layout of pandas' `to_json`, a map from files to labels, or FiftyOne."""
    if isinstance(content, list):
        cells = _from_list(content)
    elif [key for key, value in content.items() if isinstance(value, dict)] == ["labels"]:
        return _fiftyone_table(content, path)
    elif {"images", "annotations"} <= content.keys():
        raise ValueError(
            f"{path} is in COCO's format, which does not have one annotation for each image. {_WRITE_RECORDS}"
        )
    else:
        cells = _from_dict(content)
    if cells is None:
        raise ValueError(f"{path} is valid JSON, but holds no list of records or rows. {_WRITE_RECORDS}")
    return Table(cells)


def _fiftyone_table(content: dict[str, Any], path: Path) -> Table:
    """FiftyOne's labels.json. A label there is an index into "classes", a name, or a dict with one under "label"."""
    classes = content.get("classes")
    names = distinct_names(map(str, classes)) if isinstance(classes, list) else []
    indices = {name: index for index, name in enumerate(names)}
    labels = []
    for file, label in content["labels"].items():
        if isinstance(label, list):
            if len(label) > 1:
                raise ValueError(
                    f"The record of {file} in {path} has {len(label)} labels (multi-label, or detections). "
                    "Give each image one class."
                )
            label = label[0] if label else None
        if isinstance(label, dict):
            label = label.get("label")
        labels.append(indices.get(label, label) if isinstance(label, str) else label)
    cells = _frame({"file": list(content["labels"]), "label": labels})
    return Table(cells=cells, class_names={"label": names} if names else {})


def _from_list(items: list[Any]) -> pd.DataFrame | None:
    """Records, file names, or rows without a header. None for anything else."""
    if _are_all(items, dict):
        return _frame(items)
    if _are_all(items, str):
        return _frame({"file": items})
    if _are_all(items, list):
        return _frame(items, columns=unnamed_columns(max(map(len, items))))
    return None


def _from_dict(content: dict[str, Any]) -> pd.DataFrame | None:
    """The table in a JSON object, or None if it has no known layout."""
    values = list(content.values())
    if any(isinstance(value, str) and is_picture(value) for value in values):
        is_numbered = all(map(str.isdecimal, content))  # a Series of paths, or else JSON Lines of one line
        return _from_list(values if is_numbered else [content])
    if _are_all(values, dict):
        return _from_dict_of_dicts(content)

    headings = content.get("columns")
    rows = content.get("data")
    if isinstance(headings, list) and isinstance(rows, list):  # orient="split"
        fits = _are_all(rows, list) and all(len(row) == len(headings) for row in rows)
        return _frame(rows, columns=headings) if fits else None
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == 1:  # such as {"data": [...]}
        return _from_list(lists[0])
    is_flat = not any(isinstance(value, list | dict) for value in values)
    if is_flat or (lists and all(map(is_picture, content))):  # from files to labels
        return _frame({"file": list(content), "label": values})
    are_columns = lists == values and len(set(map(len, lists))) == 1
    has_records = any(isinstance(cell, dict) for column in lists for cell in column[:1])
    return _frame(content) if are_columns and not has_records else None


def _from_dict_of_dicts(content: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """The outer keys are columns, as pandas writes by default, unless they are row numbers or files."""
    are_rows = all(key.isdecimal() or is_picture(key) for key in content)
    cells = _frame(list(content.values()), index=list(content)) if are_rows else _frame(content)
    are_row_numbers = all(map(str.isdecimal, cells.index))
    return cells.reset_index(drop=are_row_numbers)


def _are_all(items: list[Any], kind: type) -> bool:
    return all(isinstance(item, kind) for item in items)

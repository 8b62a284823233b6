"""Tables whose format needs no guessing, with their cells untouched: those in memory, in JSON and in Parquet.

The readers of texts and of rows share these, and the handling of a pair (inputs, labels).
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import as_array
from neuroprofile.data.labels import bare, distinct_names, encode_labels
from neuroprofile.data.streams import first_text
from neuroprofile.data.tables import Table, cell_text, has_index_column, parse_json, unnamed_columns
from neuroprofile.display import listed

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
# Headings, as `bare` gives them, of a saved index or another column that only identifies a row.
_IDENTIFIER = re.compile(r"|unnamed\d+|(index)?level\d+|(row|sample)?(id|idx|index)|row")


def path_of(source: Any) -> Path | None:
    """The file that a source names, or None if the source is in memory."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113, because `Path.is_file` raises for a long name
        cause = "is not a regular file" if os.path.exists(path) else "does not exist"  # noqa: PTH110
        raise ValueError(f"{str(path)[:200]} {cause}. Name a file, or pass the inputs in a list.")
    return path


def name_of(source: Any) -> str:
    """What messages call a source."""
    return str(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"


def suffix_of(path: Path) -> str:
    """In lower case, and without a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def explaining_os_errors(source: Any) -> Iterator[None]:
    """Turn a system error in the block into a ValueError that names the source."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{name_of(source)} cannot be read: {error.strerror or error}.") from error


def is_identifier(heading: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(bare(heading)))


def is_json_file(path: Path) -> bool:
    """A bracket at the start is not enough, since a text may begin with one."""
    return suffix_of(path) in _JSON_SUFFIXES or bool(_JSON_START.match(first_text(path)))


def json_table(text: str, path: Path) -> Table:
    """JSON Lines, or JSON with a list of rows or a dict of columns. That covers what pandas writes."""
    content = parse_json(text, path)
    if isinstance(content, dict):
        if isinstance(content.get("data"), list) and "columns" in content:
            return _with_text_headings(
                pd.DataFrame(content["data"], columns=content["columns"], dtype=object)
            )
        lists = [value for value in content.values() if isinstance(value, list)]
        if len(lists) == 1 and _are_records(lists[0]):  # such as {"version": 1, "data": [...]}
            content = lists[0]
        elif all(isinstance(value, dict) for value in content.values()):
            cells = pd.DataFrame(content, dtype=object)
            is_by_row = all(map(str.isdigit, content)) and not all(map(str.isdigit, cells.index))
            return _with_text_headings(cells.T if is_by_row else cells)
        elif len(lists) < len(content):  # JSON Lines with one line
            content = [content]
    if isinstance(content, dict) or _are_records(content):
        return _of_columns_or_records(content, path)
    rows = content if isinstance(content, list) else [content]
    cells = pd.DataFrame([row if isinstance(row, list) else [row] for row in rows], dtype=object)
    return Table(cells.set_axis(unnamed_columns(cells.shape[1]), axis=1))


def table_in_memory(source: Any) -> Table | None:
    """A DataFrame, a Hugging Face data set, a dict of columns or a list of records. None for anything else."""
    if isinstance(source, pd.DataFrame):
        if isinstance(source.columns, pd.MultiIndex):
            raise ValueError(
                "The DataFrame has several levels of column names (a MultiIndex). Give each column one name."
            )
        return _with_text_headings(source.reset_index(drop=not has_index_column(source)))
    if is_hugging_face(source):
        plain = source.with_format(None)
        content = plain[:] if hasattr(plain, "__len__") else list(plain)  # an IterableDataset has no length
        class_names = {
            heading: distinct_names(feature.names)
            for heading, feature in (source.features or {}).items()
            if getattr(feature, "names", None)
        }
        return _of_columns_or_records(content, name_of(source))._replace(class_names=class_names)
    if isinstance(source, Mapping) and any(map(is_hugging_face, source.values())):
        raise ValueError(
            f"The data set has the splits {listed(source)}. Pick one, as in dataset[{list(source)[-1]!r}]."
        )
    if isinstance(source, Mapping) or _are_records(source):
        return _of_columns_or_records(source, name_of(source))
    return None


def is_hugging_face(source: Any) -> bool:
    """Whether this is a Dataset or an IterableDataset. The package is not imported to find out."""
    return hasattr(source, "with_format") and hasattr(source, "features")


def paired_label_fields(
    inputs: Any, labels: Any, n_inputs: int, class_names: list[str] | None
) -> dict[str, Any]:
    """The keyword arguments of `encode_labels` for the labels of a pair (inputs, labels)."""
    are_indexed = all(isinstance(part, pd.Series | pd.DataFrame) for part in (inputs, labels))
    if are_indexed and not inputs.index.equals(labels.index) and set(inputs.index) == set(labels.index):
        raise ValueError(
            "The inputs and the labels have the same index in different orders. "
            "Pass labels.loc[inputs.index] to match them by index, or labels.to_numpy() to match them by position."
        )
    values = np.asarray(as_array(labels, "Labels") if hasattr(labels, "detach") else labels)
    if values.shape[:1] != (n_inputs,) or values.ndim > 2:
        raise ValueError(
            f"There are {n_inputs:,} inputs, but labels of shape {values.shape}. Give one label for each input."
        )
    return encode_labels(values, class_names, "the inputs")


def _are_records(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and bool(rows) and all(isinstance(row, Mapping) for row in rows)


def _of_columns_or_records(content: Any, origin: object) -> Table:
    try:
        cells = pd.DataFrame(dict(content) if isinstance(content, Mapping) else list(content), dtype=object)
    except ValueError as error:
        raise ValueError(
            f"The entries {listed(content)} of {origin} are not columns of one length. "
            "Give one table, with a row for each input."
        ) from error
    return _with_text_headings(cells)


def _with_text_headings(cells: pd.DataFrame) -> Table:
    return Table(cells.reset_index(drop=True).rename(columns=cell_text))

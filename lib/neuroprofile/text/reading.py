"""Reading a set of texts, with its labels and further columns. Every text arrives as it was written, in its row."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.data.input_set import GivenLabels, InputSet
from neuroprofile.data.label_columns import label_fields, without_predictions, written_labels
from neuroprofile.data.records import (
    explaining_os_errors,
    is_hugging_face,
    is_json_file,
    json_table,
    name_of,
    paired_label_fields,
    path_of,
    suffix_of,
    table_in_memory,
)
from neuroprofile.data.streams import first_bytes, first_text, read_text
from neuroprofile.data.tables import Table, as_texts, is_parquet, read_parquet
from neuroprofile.text.delimited import delimited_table, has_text_heading
from neuroprofile.text.headings import is_text_heading, label_heading, text_heading_in

# So many items of a list are looked at to tell whether it holds texts.
_SAMPLE_SIZE = 20
# A key, or an item of a list such as the headings that pandas writes. The start of a file cannot be parsed.
_JSON_NAME = re.compile(r'[{\[,]\s*"([\w ]+)"')
# How a zip (also .xlsx and .npz), an .xls file and a .npy file begin.
_BINARY_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x93NUMPY")


class TextSet(NamedTuple):
    """A set of texts, and the heading of the column that they stood in. That is None if there was no table."""

    data: InputSet
    heading: str | None


def read_texts(
    source: Any,
    *,
    text_column: str | None = None,
    label_column: str | None = "",
    class_names: list[str] | None = None,
) -> InputSet:
    """Read a set of texts. A missing text becomes "", and keeps its row.

    Args:
        source: A list, an array or a Series of strings, a pair (texts, labels), a DataFrame, a Hugging Face data
            set, or a CSV, TSV, JSON Lines, JSON or Parquet file, or a .txt file with a text on each line.
        text_column: The heading of the texts. By default, the only usual one, such as "text", or else the only
            column with words. The columns of a file without a header are called "column 1", "column 2" and so on.
        label_column: The heading of the labels. None stands for a usual one, and "" for none. A pair keeps its labels.
        class_names: The name of each class, in the order of the model's outputs.

    Returns:
        A set whose `images` are strings, in an array (texts,) of dtype object.

    Example:
        >>> from neuroprofile.text.reading import read_texts
        >>> data = read_texts((["Too salty.", "NA"], ["bad", "good"]))
        >>> data.images.tolist(), data.labels.tolist()
        (['Too salty.', 'NA'], [0, 1])
    """
    return read_text_set(
        source, text_column=text_column, label_column=label_column, class_names=class_names
    ).data


def read_text_set(
    source: Any,
    *,
    text_column: str | None = None,
    label_column: str | None = "",
    class_names: list[str] | None = None,
) -> TextSet:
    """`read_texts`, which also tells which column it took the texts from."""
    given, labels = source if _is_pair(source) else (source, None)
    origin = name_of(given)
    table = _table_of(given, text_column, label_column if labels is None else "")
    heading = None
    fields: dict[str, Any] = {"class_names": class_names}
    if table is None:
        texts = _as_strings(given, origin)
    else:
        wanted = label_column if labels is None else ""
        heading = text_heading_in(table.cells, text_column, wanted, origin)
        texts = _as_strings(table.cells[heading], f"the column {heading!r} of {origin}")
        columns = as_texts(table.cells.drop(columns=heading))
        if wanted is None:
            wanted = label_heading(list(columns), None, origin)
        if wanted is None and without_predictions(list(columns)) != list(columns):
            wanted = ""
        fields = label_fields(columns, table.class_names, wanted, class_names, origin)
    if labels is not None:
        fields |= paired_label_fields(given, labels, len(texts), class_names)
    index = given.index if isinstance(given, pd.DataFrame | pd.Series) else None
    return TextSet(data=InputSet(texts, index=index, **fields), heading=heading)


def labels_of(
    source: Any,
    label_column: str | None,
    *,
    class_names: list[str] | None = None,
    text_column: str | None = None,
) -> GivenLabels | None:
    """The labels in a table of texts as they were written, with "" where there is none. None if it has no labels.

    `text_column` shows that the first row of a file is a header, if none of its headings is a usual one.
    """
    table = _table_of(source, text_column, label_column)
    if table is None:
        return None
    origin = name_of(source)
    columns = as_texts(table.cells)
    wanted = label_heading(list(columns), label_column, origin)
    return written_labels(columns, table.class_names, class_names or [], wanted, path_of(source) or origin)


def holds_texts(source: Any) -> bool:
    """Whether a source is plainly texts: strings in a list or a pair, or a table with a usual heading of texts.

    It reads only the start of a file, and never raises.
    """
    with suppress(Exception):
        given = source[0] if _is_pair(source) else source
        if path := path_of(given):
            if is_parquet(path):
                return any(map(is_text_heading, read_parquet(path, n_rows=1).cells))
            start = first_text(path)
            if is_json_file(path):
                return any(map(is_text_heading, _JSON_NAME.findall(start)))
            return has_text_heading(start)
        if is_hugging_face(given):
            return any(map(is_text_heading, given.features))
        if isinstance(given, pd.DataFrame | Mapping):
            return any(is_text_heading(str(heading)) for heading in given)
        if isinstance(given, list | tuple | np.ndarray | pd.Series):  # an iterator would be used up
            sample = [item for item in islice(given, _SAMPLE_SIZE) if pd.isna(item) is not True]
            if sample and isinstance(sample[0], Mapping):
                return holds_texts(sample[0])
            # A list of files is more likely another kind of input.
            return bool(sample) and all(isinstance(item, str) for item in sample) and not _is_file(sample[0])
    return False


def _is_file(text: str) -> bool:
    with suppress(ValueError, RuntimeError):
        return bool(path_of(text))
    return False


def _is_pair(source: Any) -> bool:
    """Whether this is (texts, labels), and not two texts or two records."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    if isinstance(source, list) and all(isinstance(part, tuple | list) and len(part) == 2 for part in source):
        return False  # these may as well be two rows of (text, label)
    return isinstance(source[0], Iterable) and not isinstance(source[0], str | bytes | Mapping)


def _table_of(source: Any, text_column: str | None, label_column: str | None) -> Table | None:
    """A source's cells, or None if it is a plain sequence."""
    path = path_of(source)
    if path is None:
        table = table_in_memory(source)
    else:
        with explaining_os_errors(path):
            if first_bytes(path).startswith(_BINARY_SIGNATURES):
                raise ValueError(f"{path} is not a text file. Save the texts as CSV, JSON Lines or Parquet.")
            if is_parquet(path):
                table = read_parquet(path)
            elif is_json_file(path) and (suffix_of(path) != ".txt" or text_column or holds_texts(path)):
                table = json_table(read_text(path, unicode_only=True), path)
            else:
                table = delimited_table(read_text(path, unicode_only=True), path, text_column, label_column)
    if table is None:
        return None
    cells = table.cells.loc[:, table.cells.columns != ""]
    if cells.columns.has_duplicates:
        twice = cells.columns[cells.columns.duplicated()][0]
        raise ValueError(f"Two columns of {name_of(source)} are named {twice!r}. Rename one.")
    if not len(cells):
        raise ValueError(f"There are no texts in {name_of(source)}. Give at least one.")
    return table._replace(cells=cells)


def _as_strings(values: Any, origin: str) -> np.ndarray:
    """An array (texts,) of the very strings that were given, so that none is copied."""
    if isinstance(values, bytes | set | frozenset) or not isinstance(values, Iterable):
        raise ValueError(f"Texts cannot be read from {origin}. Give a list of strings, a table or a file.")
    texts = []
    for row, value in enumerate(values):
        if isinstance(value, bytes):
            with suppress(UnicodeDecodeError):
                value = value.decode()
        if isinstance(value, str):
            texts.append(str(value))
        elif pd.isna(value) is True:  # for a list, `isna` gives an array
            texts.append("")
        else:
            raise ValueError(
                f"Row {row} of {origin} is of the type {type(value).__name__}, and not a text. "
                "Give one string for each row, and any labels apart from them, as in (texts, labels)."
            )
    if not texts:
        raise ValueError(f"There are no texts in {origin}. Give at least one.")
    return np.array(texts, object)

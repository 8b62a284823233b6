"""Reading rows of numbers, with their labels and further columns, from an array or a table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import as_array, batches
from neuroprofile.data.array_files import first_rows, is_array_file, read_arrays
from neuroprofile.data.delimited import sniff
from neuroprofile.data.input_set import GivenLabels, InputSet
from neuroprofile.data.label_columns import label_fields, written_labels
from neuroprofile.data.records import (
    explaining_os_errors,
    is_hugging_face,
    is_json_file,
    json_table,
    name_of,
    paired_label_fields,
    path_of,
    table_in_memory,
)
from neuroprofile.data.streams import read_start, read_text
from neuroprofile.data.tables import as_texts, has_index_column, is_parquet, read_parquet, unnamed_columns
from neuroprofile.rows.columns import Wanted, are_positions, feature_headings, label_headings
from neuroprofile.rows.delimited import blocks_of, layout_of
from neuroprofile.rows.numbers import DecimalMarks, floats_of, require_numbers

# So many rows show what a table's columns hold.
_SAMPLE_ROWS = 200
# So much of a file is read for a sample. It holds 200 rows of some thousands of numbers.
_SAMPLE_BYTES = 4 * 2**20
# A sum of fewer rows than this equals the next row by chance too often.
_MIN_SUMMED_ROWS = 3


class _Blocks(NamedTuple):
    """A table in blocks of rows, so that a large file's cells are never all strings at once."""

    sample: pd.DataFrame  # the first rows
    blocks: Iterator[pd.DataFrame]  # all the rows, which can be gone through once
    class_names: dict[str, list[str]]  # as in a `Table`
    index_headings: list[str]  # the heading of a DataFrame's named index, if it has one
    separator: str | None  # None unless the table is delimited text


def read_rows(
    source: Any,
    *,
    feature_columns: Sequence[str] | None = None,
    other_columns: Collection[str] = (),
    n_features: int | None = None,
    label_column: str | None = "",
    class_names: list[str] | None = None,
) -> tuple[InputSet, list[str] | None]:
    """Read rows of numbers. A missing value is refused.

    Args:
        source: An array, a tensor or nested lists, a DataFrame, a pair (rows, labels), or a .npy, .npz, CSV, TSV,
            JSON Lines or Parquet file.
        feature_columns: The headings of the features, in the model's order. A source without headings must have
            as many columns. By default, the features are all columns but the labels and an index or ID.
        other_columns: Headings that are wanted for slices or groups. They are not features if they hold no numbers,
            or if leaving them out gives `n_features`.
        n_features: How many features the model takes, if that is known.
        label_column: The heading of the labels. None stands for a usual one, and "" for none. The columns of a file
            without a header are called "column 1", "column 2" and so on. A pair or an .npz file keeps its labels.
        class_names: The name of each class, in the order of the model's outputs.

    Returns:
        A set whose `images` are float32 of shape (rows, features), or (rows, ...) for an array with more axes. And
        the headings of the features, or None if the source has none.

    Example:
        >>> import pandas as pd
        >>> from neuroprofile.rows.reading import read_rows
        >>> table = pd.DataFrame({"mass": [2, 3], "label": ["a", "b"], "length": [0.5, 1.5]})
        >>> data, headings = read_rows(table, label_column=None)
        >>> data.images.tolist(), data.labels.tolist(), headings
        ([[2.0, 0.5], [3.0, 1.5]], [0, 1], ['mass', 'length'])
    """
    if isinstance(feature_columns, str):
        raise ValueError(f"feature_columns must be a list of headings, not {feature_columns!r}.")
    wanted = Wanted(
        feature_columns=None if feature_columns is None else list(map(str, feature_columns)),
        other_columns=other_columns,
        n_features=n_features,
        label_column=label_column,
    )
    given, labels = source if _is_pair(source) else (source, None)
    origin = name_of(given)
    with explaining_os_errors(given):
        path = path_of(given)
        if path and is_array_file(path):
            given, own_labels = read_arrays(path)
            labels = own_labels if labels is None else labels
        if labels is not None:
            wanted = replace(wanted, label_column="")
        table = _table_of(given, wanted, origin)
        if table:
            data, headings = _from_table(table, wanted, class_names, origin)
        else:
            data, headings = InputSet(_from_array(given, wanted.width, origin), class_names=class_names), None
    if labels is not None:
        data = replace(data, **paired_label_fields(given, labels, len(data.images), class_names))
    return replace(data, index=given.index if isinstance(given, pd.DataFrame) else None), headings


def labels_of(
    source: Any,
    label_column: str | None,
    *,
    class_names: list[str] | None = None,
    feature_columns: Sequence[str] | None = None,
    n_features: int | None = None,
) -> GivenLabels | None:
    """The labels in a table of numbers as they were written, with "" where there is none. None if it has no labels.

    `feature_columns` keeps a feature that is called "class" or "y" from passing for the labels. `n_features` does
    the same for "column 4" in a table that has no column to spare.
    """
    path = path_of(source)
    if label_column == "" or (path and is_array_file(path)):
        return None
    wanted = Wanted(feature_columns=feature_columns, label_column=label_column or "")
    origin = name_of(source)
    table = _table_of(source, wanted, origin)
    headings = label_headings(table.sample, wanted, origin) if table else []
    if not table or not headings:
        return None
    if label_column and table.sample.shape[1] == n_features:
        raise ValueError(
            f"The model takes all {n_features} columns of {origin} as features, so {label_column!r} cannot hold "
            "the labels."
        )
    columns = as_texts(pd.concat(block[headings] for block in table.blocks))
    heading = headings[0] if len(headings) == 1 else None
    return written_labels(columns, table.class_names, class_names or [], heading, path or origin)


def flat_sample(source: Any) -> np.ndarray | None:
    """The first rows of a table or a 2-D array, as floats (rows, columns), with NaN for a cell that is no number.

    All columns are included, also the labels. Any other source gives None. It reads only the start of a file, and
    never raises.
    """
    with suppress(Exception):
        given = source[0] if _is_pair(source) else source
        if path := path_of(given):
            given = _start_of(path)
        elif is_hugging_face(given):
            given = list(islice(given.with_format(None), _SAMPLE_ROWS))
        if isinstance(given, pd.DataFrame):
            return floats_of(given.head(_SAMPLE_ROWS))
        if isinstance(given, list | tuple):
            given = given[:_SAMPLE_ROWS] if np.ndim(given[0]) < 2 else None
        if table := table_in_memory(given):
            return floats_of(table.cells.head(_SAMPLE_ROWS))
        if np.ndim(given) == 2 if isinstance(given, list | tuple) else len(given.shape) == 2:
            return np.array(_dense(given[:_SAMPLE_ROWS], "Rows"), np.float32)
    return None


def _start_of(path: Path) -> Any:
    """A file's first rows, as an array or a DataFrame."""
    if is_array_file(path):
        return first_rows(path, _SAMPLE_ROWS)
    if is_parquet(path):
        return read_parquet(path, n_rows=_SAMPLE_ROWS, typed=True).cells
    text = read_start(path, _SAMPLE_BYTES)
    if "\0" in text:
        return None
    if is_json_file(path):
        return json_table(text, path).cells
    try:
        layout = layout_of(text, path)
    except ValueError:  # whether the first row is a header matters little to a sample
        layout = sniff(text)
    rows = [cells for _, cells in islice(layout.rows(text, path), _SAMPLE_ROWS)]
    return pd.DataFrame(rows, dtype=object) if rows else None


def _is_pair(source: Any) -> bool:
    """Whether this is (rows, labels), and not two inputs."""
    if not isinstance(source, tuple | list) or len(source) != 2 or isinstance(source[0], Mapping):
        return False
    rows, labels = source
    if isinstance(source, tuple) and not isinstance(rows, tuple | list):
        return not np.isscalar(rows) or isinstance(rows, str)
    return _n_axes(rows) > 1 and (isinstance(source, tuple) or _n_axes(labels) < 2)


def _n_axes(values: Any) -> int:
    """As `np.ndim`, but without converting nested lists."""
    if isinstance(values, list | tuple):
        return 1 + _n_axes(values[0]) if values else 1
    return len(getattr(values, "shape", ()))


def _table_of(source: Any, wanted: Wanted, origin: str) -> _Blocks | None:
    """A source's cells, or None if it is a plain array."""
    path = path_of(source)
    separator = None
    if path is None:
        if isinstance(source, np.ndarray) and source.dtype.names:
            source = pd.DataFrame(source)
        elif _n_axes(source) == 2 and not isinstance(source, pd.DataFrame):
            is_mixed = isinstance(source, np.ndarray) and source.dtype.kind in "OU"
            if is_mixed or wanted.label_column:
                source = pd.DataFrame(np.asarray(source), columns=unnamed_columns(len(source[0])))
        table = table_in_memory(source)
        if table is None:
            return None
    elif is_parquet(path):
        table = read_parquet(path, typed=True)
        source = table.cells
        table = table._replace(cells=source.reset_index(drop=not has_index_column(source)))
    elif is_json_file(path):
        table = json_table(read_text(path), path)
    else:
        table = None
        text = read_text(path)
        layout = layout_of(text, path, wanted.names)
        separator = layout.separator
        blocks = blocks_of(text, layout, path)
    if table is not None:
        blocks = iter([table.cells])

    first = next(blocks, pd.DataFrame())
    if first.empty:
        raise ValueError(f"There are no rows in {origin}. Give at least one.")
    headings = first.columns[first.columns != ""]
    if headings.has_duplicates:
        raise ValueError(
            f"Two columns of {origin} are named {headings[headings.duplicated()][0]!r}. Rename one."
        )
    sample = first.head(_SAMPLE_ROWS)
    for position in np.flatnonzero(first.columns == ""):
        # Only a saved index comes without a heading, and it comes first.
        if position and sample.iloc[:, position].astype(str).str.strip().any():
            raise ValueError(
                f"Column {position + 1} of {origin} has values, but no heading. Name or remove it."
            )
    return _Blocks(
        sample=sample[headings],
        blocks=chain([first], blocks),
        class_names={} if table is None else table.class_names,
        index_headings=[str(source.index.name)] if has_index_column(source) else [],
        separator=separator,
    )


def _from_table(
    table: _Blocks, wanted: Wanted, class_names: list[str] | None, origin: str
) -> tuple[InputSet, list[str] | None]:
    labels = label_headings(table.sample, wanted, origin)
    features = feature_headings(table.sample, labels, table.index_headings, wanted, origin)
    headings = list(table.sample)
    further = [heading for heading in headings if heading not in features]
    further += wanted.others_among(features)

    parts = []
    further_parts = []
    marks = DecimalMarks()
    for block in table.blocks:
        cells = block[features]
        floats = floats_of(cells)
        require_numbers(floats, cells, origin)
        marks.add(cells)
        parts.append(floats)
        further_parts.append(block[further].copy())  # a view would keep the whole block alive
    marks.check(origin, table.separator)
    rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
    if table.separator and _ends_with_totals(rows):
        raise ValueError(
            f"The last row of {origin} is the sum of the others, and so not an input. Remove it."
        )

    columns = as_texts(pd.concat(further_parts))
    fields = label_fields(columns, table.class_names, "", class_names, origin)
    if labels and wanted.label_column != "":
        heading = labels[0] if len(labels) == 1 else None
        fields = label_fields(columns[labels], table.class_names, heading, class_names, origin) | {
            "columns": fields["columns"]
        }
    return InputSet(rows, **fields), None if are_positions(features) else features


def _ends_with_totals(rows: np.ndarray) -> bool:
    """Whether a spreadsheet's row of totals is at the end. It must be unlike any input, so not merely 0 and 1."""
    if len(rows) <= _MIN_SUMMED_ROWS or rows.shape[1] < 2 or np.isin(rows[-1], (0, 1)).all():
        return False
    return np.allclose(rows[-1], rows[:-1].sum(axis=0, dtype=float), rtol=1e-3)


def _from_array(given: Any, width: int | None, origin: str) -> np.ndarray:
    """An array as float32. One that has this type already is not copied."""
    try:
        array = _dense(given, f"The values of {origin}")
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"Rows cannot be read from {origin}: {error} Give the same count of numbers in every row, "
            "with none missing, or give a DataFrame or a file."
        ) from error
    if array.ndim < 2 or not array.size:
        raise ValueError(
            f"Rows need the shape (rows, features), but {origin} has the shape {array.shape}. "
            "For one row, pass row[None]. For one feature, pass values[:, None]."
        )
    if array.ndim == 2 and width not in (None, array.shape[1]):
        raise ValueError(
            f"There are {array.shape[1]} columns in {origin}, but the model takes {width}. Give only its features. "
            f"If one column has the labels, name it, as in label_column='column {array.shape[1]}'."
        )
    with np.errstate(over="ignore"):  # too large a number becomes infinite, and is refused below
        rows = np.asarray(array, np.float32)
    for batch in batches(rows.shape):
        is_finite = np.isfinite(rows[batch])
        if not is_finite.all():
            row, column, *_ = np.unravel_index(is_finite.argmin(), is_finite.shape)
            raise ValueError(
                f"Row {batch.start + row} of {origin}, counted from 0, has NaN or infinity in 'column {column + 1}'. "
                "Fill in the value, or remove the row."
            )
    return rows


def _dense(values: Any, name: str) -> Any:
    """`as_array`, also for SciPy's sparse matrices, and with NaN for what a masked array hides."""
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.float32), np.nan)
    return as_array(values.toarray() if hasattr(values, "toarray") else values, name)

"""Parsing a table's rows, a chunk at a time."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.data.pixels import as_float32, as_pixels
from neuroprofile.data.table_dialect import Dialect, split_fields, trimmed
from neuroprofile.data.text_lines import numbered_lines

CHUNK_VALUES = 2**21
# Rows reach pandas unquoted, with ASCII's unit separator between their fields.
_JOINT = "\x1f"


def read_rows(
    path: Path, dialect: Dialect, pixel_columns: list[int], text_columns: list[int]
) -> tuple[np.ndarray, dict[int, list[str]]]:
    """The pixel columns as an array (rows, columns), and each text column as it is written."""
    blocks: list[np.ndarray] = []
    texts: dict[int, list[str]] = {column: [] for column in text_columns}
    rows, first_row = _even_rows(path, dialect), 0
    while chunk := dict(islice(rows, max(16, CHUNK_VALUES // dialect.width))):
        frame = pd.read_csv(
            io.BytesIO("\n".join(chunk.values()).encode()),
            sep=_JOINT,
            header=None,
            dtype=dict.fromkeys(text_columns, str),
            decimal=dialect.decimal,
            quoting=csv.QUOTE_NONE,
            na_filter=False,
            skip_blank_lines=False,
            low_memory=False,
        )
        values = _numbers(frame[pixel_columns], dialect)
        if not (finite := np.isfinite(as_float32(values))).all():
            row, position = np.argwhere(~finite)[0]
            line, column = list(chunk)[row], pixel_columns[position]
            text = chunk[line].split(_JOINT)[column]
            raise not_a_pixel(path, f"line {line} (row {first_row + row})", column, text)
        blocks.append(as_pixels(values, path))
        for column in text_columns:
            texts[column] += frame[column].tolist()
        first_row += len(chunk)
    if not blocks:
        raise ValueError(f"{path} has a header and no images. Write one image a line below it.")
    return np.concatenate(blocks), texts


def not_a_pixel(path: Path, place: str, column: int, text: str) -> ValueError:
    return ValueError(
        f"{path}, {place}, column {column + 1}: a pixel must be a finite number, not {text.strip()[:40]!r}. "
        "Remove or repair such rows. If this column holds the labels, name it `label` in a header."
    )


def _numbers(frame: pd.DataFrame, dialect: Dialect) -> np.ndarray:
    """NaN stands for a field that is no number."""
    values = frame.to_numpy()
    if values.dtype.kind in "iuf":
        return values
    # pandas leaves a column as text for one bad field, or for a decimal mark that the first rows lacked.
    codes, distinct = pd.factorize(np.array([str(value) for value in values.flat], dtype=object))
    return np.array([dialect.number(text) for text in distinct], np.float64)[codes].reshape(values.shape)


def _even_rows(path: Path, dialect: Dialect) -> Iterator[tuple[int, str]]:
    """Rows of exactly the table's width, by line number. pandas would pad or cut a ragged row unasked."""
    separator, width = dialect.separator, dialect.width
    for number, line in numbered_lines(path):
        if number < dialect.first_line or not line.strip(f'{separator}" \t'):
            continue
        line = line.replace(_JOINT, " ")
        if separator != " " and '"' not in line and line.count(separator) == width - 1:
            yield number, line.replace(separator, _JOINT)
            continue
        fields = split_fields(line, separator)
        if len(trimmed(fields)) <= width <= len(fields):
            yield number, _JOINT.join(fields[:width])
        elif not line.startswith("#"):
            raise ValueError(
                f"{path}, line {number}: {len(trimmed(fields))} values, where the table has {width} columns. "
                "Repair or remove that line; if it is the last, the file may be cut short."
            )

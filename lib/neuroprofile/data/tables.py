"""Images from a CSV or TSV table, one a row."""

from pathlib import Path

import numpy as np

from neuroprofile.data import table_guess
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.labels import encode_labels
from neuroprofile.data.layout import Shape, arrange, folded_shape, unfoldable
from neuroprofile.data.pixels import as_float32, as_pixels
from neuroprofile.data.table_dialect import Dialect, sniff_dialect
from neuroprofile.data.table_header import PixelOrder, Roles, column_roles, names_pixels, pixel_order
from neuroprofile.data.table_rows import not_a_pixel, read_rows

# The pixels as flat rows, the columns that they came from, and each row's label as written.
Content = tuple[np.ndarray, list[int], list[str] | None]


def load_table(path: Path, class_names: list[str] | None, shape: Shape | None) -> ImageSet:
    dialect = sniff_dialect(path)
    header = dialect.header
    roles = column_roles(header, path) if header else Roles(list(range(dialect.width)))
    if len(roles.pixels) < 2:
        raise ValueError(f"{path} has no columns of pixels. Write one image a line, with a column a pixel.")
    has_label_column = roles.label is not None or roles.stranger is not None
    if has_label_column or (header and names_pixels(header[roles.pixels[0]])):
        rows, columns, texts = _read_by_name(path, dialect, roles)
    else:
        rows, columns, texts = _read_by_position(path, dialect, roles.pixels, shape)

    order = pixel_order([header[column] for column in columns]) if header else PixelOrder()
    if order.positions is not None and order.positions != sorted(order.positions):
        rows = rows.take(order.positions, axis=1)
    if order.grid is not None:
        rows = rows.reshape(len(rows), *order.grid, *[1] * (3 - len(order.grid)))
    elif folded_shape(len(columns), shape) is None:
        raise unfoldable(path, len(columns), shape)
    images = np.ascontiguousarray(arrange(rows, path, shape or order.grid, interleaved=order.interleaved))
    if texts is None:
        return ImageSet(images, None, class_names)
    return ImageSet(images, *encode_labels(np.array(texts), class_names, path))


def _read_by_name(path: Path, dialect: Dialect, roles: Roles) -> Content:
    label = roles.stranger if roles.label is None else roles.label
    rows, texts = read_rows(path, dialect, roles.pixels, [] if label is None else [label])
    if label is None or (label == roles.stranger and table_guess.identifies_rows(texts[label])):
        return rows, roles.pixels, None
    return rows, roles.pixels, texts[label]


def _read_by_position(path: Path, dialect: Dialect, columns: list[int], shape: Shape | None) -> Content:
    extras = table_guess.count_extra_columns(len(columns), shape, path)
    if extras == 0:
        return read_rows(path, dialect, columns, [])[0], columns, None
    if len(columns) - extras < 2:
        raise unfoldable(path, len(columns), shape)

    # Either end may be the label, and in a file sorted by class only the whole column shows which.
    first, inner, last = columns[extras - 1], columns[extras:-1], columns[-1]
    middle, texts = read_rows(path, dialect, inner, [*columns[:extras], last])
    if extras == 2 and len(set(texts[columns[0]])) < len(middle):
        raise unfoldable(path, len(columns), shape)
    ends = {
        column: np.array([dialect.number(text) for text in texts[column]], dtype=np.float64)
        for column in (first, last)
    }
    counts_rows = extras == 1 and table_guess.identifies_rows(texts[first]) and _is_index(ends[first])
    label_first = counts_rows or table_guess.label_is_first(ends[first], middle, ends[last])
    if label_first is None:
        raise table_guess.unclear_label(path, shape)

    label, pixel = (first, last) if label_first else (last, first)
    if not (finite := np.isfinite(as_float32(ends[pixel]))).all():
        row = int(np.argmin(finite))
        raise not_a_pixel(path, f"row {row}", pixel, texts[pixel][row])
    end = as_pixels(ends[pixel][:, None], path)
    rows = np.hstack([middle, end] if label_first else [end, middle])
    return rows, sorted([*inner, pixel]), None if counts_rows else texts[label]


def _is_index(values: np.ndarray) -> bool:
    """Whether a column counts the rows, or is text such as file names."""
    return bool(np.isnan(values).all() or (np.diff(values) == 1).all())

"""Tables with one image to a row and a column for each pixel, as Kaggle distributes MNIST."""

import math
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from statistics import mode

import numpy as np

from neuroprofile.data.delimited import Layout, sniff, trimmed
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.data.input_set import InputSet
from neuroprofile.data.labels import LABELS, as_numbers, bare, counts_up
from neuroprofile.data.streams import first_text, read_text
from neuroprofile.images.reading.arrays import GIVE_SHAPE, folded_shape, image_set
from neuroprofile.images.reading.options import ReadOptions, Shape

# Headings, as `bare` gives them, of columns that only identify a row. A nameless column is one.
_IDENTIFIER = re.compile(r"|unnamed\d+|(image|img|sample|row|file)?(id|idx|index|name|path)|file|image|row")
# A colour within a heading, as in r0 or pixel12_green.
_COLOUR = re.compile(r"(?<![a-z])(red|green|blue|r|g|b)(?![a-z])")
# Headings that give a pixel's row and column, such as 1x2, pixel_1_2 or r1c2.
_COORDINATES = re.compile(r"\d+(x\d+){1,2}|pixel_\d+_\d+|r(ow)?_?\d+_?c(ol)?_?\d+")

# The next three serve tables whose header does not name the labels. They were chosen by judgement.
# Up to so many rows, a column of 0, 1, 2, ... may be the labels of one image from each class.
_MAX_ROWS_OF_EXAMPLES = 20
# Numbers that are taken for labels are below this.
_MAX_UNNAMED_CLASSES = 100
# A column with over this share of zeros is an image's black background.
_BACKGROUND_SHARE = 0.6


def load_pixel_table(path: Path, options: ReadOptions) -> InputSet:
    """The images in a table, with their labels if it has a column of them."""
    if re.search(r"[\0-\x08]", first_text(path)[:512]):  # control characters, so this is no text
        raise ValueError(
            f"{path} is in an unknown format. Use IDX, .npy, .npz, CSV or a folder of image files."
        )
    text = read_text(path)
    layout = sniff(text)
    if not layout.sample:
        raise ValueError(
            f"{path} has no rows of pixels. Write one image on each line, with commas between the pixels."
        )
    header = [heading.lower() for heading in trimmed(layout.header)]
    width = len(header) or mode(map(len, layout.sample))

    columns, label_column = _columns_by_heading(header, path) if header else (list(range(width)), None)
    if len(columns) < 2:
        raise ValueError(
            f"{path} has no columns of pixels. Write one image on each line, with a column for each pixel."
        )
    are_surely_pixels = header and header[columns[0]].startswith(("pix", "px", "1x1"))
    if label_column is None and not are_surely_pixels:
        rows = (cells for _, cells in _whole_rows(text, layout, width, path))
        columns, label_column = _columns_by_values(rows, columns, options.shape, path)

    pixels_in = itemgetter(*columns)
    flat_images = []
    labels = []
    for line, cells in _whole_rows(text, layout, width, path):
        flat_images.append(_pixel_values(pixels_in(cells), layout.separator, f"{path}, line {line}"))
        if label_column is not None:
            labels.append(cells[label_column])
    images = np.array(flat_images)
    if _ends_with_totals(images):
        images = images[:-1]
        labels = labels[:-1]
    if header:
        images = _arranged(images, list(pixels_in(header)), options.shape)
    if images.ndim > 2:
        options = options._replace(shape=options.shape or images.shape[1:])
    return image_set(images, np.array(labels, object) if labels else None, path, options)


def _whole_rows(text: str, layout: Layout, width: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row. One with too few or too many values is refused."""
    for line, cells in layout.rows(text, path):
        if len(cells) < width or trimmed(cells[width:]):
            raise ValueError(
                f"{path}, line {line}: {len(trimmed(cells))} values, where the table has {width}. Repair or "
                "remove that line, and check that the file is not truncated."
            )
        yield line, cells


def _columns_by_heading(header: list[str], path: Path) -> tuple[list[int], int | None]:
    """The positions of the pixels, whose headings differ only in numbers and colours, and that of the labels."""
    names = list(map(bare, header))
    patterns = {
        column: re.sub(r"\d+", "#", _COLOUR.sub("r", header[column]))
        for column, name in enumerate(names)
        if name not in LABELS and not _IDENTIFIER.fullmatch(name)
    }
    usual_pattern = mode(patterns.values() or [""])
    pixels = [column for column in patterns if patterns[column] == usual_pattern]
    if 2 * len(pixels) <= len(patterns):  # no pattern has a majority, so the headings tell nothing
        pixels = list(patterns)

    label_name = next((name for name in LABELS if name in names), None)
    label_columns = [column for column, name in enumerate(names) if name == label_name]
    if len(label_columns) == 1:
        return pixels, label_columns[0]
    doubtful = label_columns or sorted(patterns.keys() - pixels)
    if doubtful:
        raise ValueError(
            f"{path} has the columns {[header[column] for column in doubtful[:20]]} beside its pixels. "
            "Rename the column of labels to `label`, or remove these columns. Replace one-hot columns by "
            "one column of labels."
        )
    return pixels, None


def _columns_by_values(
    rows: Iterable[list[str]], columns: list[int], shape: Shape | None, path: Path
) -> tuple[list[int], int | None]:
    """The positions of the pixels and of the labels, where no heading tells.

    There may be one or two columns more than an image has pixels. They can be row numbers, which come first, and
    labels, which come next or last.
    """
    fitting = [n for n in range(min(3, len(columns) - 1)) if folded_shape(len(columns) - n, shape)]
    if fitting in ([], [0], [0, 2]):  # no image fits, or one fits all the columns and none fits one fewer
        return columns, None
    n_spare = fitting[0]

    end_columns = columns[:3] + columns[-2:]
    ends = np.array(list(map(itemgetter(*end_columns), rows)))
    numbers = as_numbers(ends.flat).reshape(ends.shape)
    start = 1 if len(ends) > 2 and counts_up(numbers[:, 0]) else 0  # past the row numbers
    if n_spare == start == 1 and len(ends) > _MAX_ROWS_OF_EXAMPLES:
        return columns[1:], None
    is_first = _are_labels(ends[:, start], other_end=numbers[:, -2:])
    is_last = _are_labels(ends[:, -1], other_end=numbers[:, start : start + 2])
    if n_spare == start + 1 and is_first != is_last:
        pixels = columns[start:]
        label_column = pixels.pop(0 if is_first else -1)
        return pixels, label_column
    message = f"{path} may have labels in its first or last column. Add a header that names it `label`."
    raise (
        ValueError(message)
        if shape
        else ShapeNeeded(f"{message} If the file has no labels, the image shape is needed. {GIVE_SHAPE}")
    )


def _are_labels(texts: np.ndarray, other_end: np.ndarray) -> bool:
    """Whether a column at one end of the rows, of shape (n,), has the labels. `other_end` is (n, 2).

    Labels recur. They are words, or else small whole numbers in rows whose other end is black background.
    """
    if len(set(texts)) == len(texts):
        return False
    numbers = as_numbers(texts)
    if np.isnan(numbers).all():
        return True
    are_small = np.isin(numbers, range(_MAX_UNNAMED_CLASSES)).all()
    return bool(are_small and np.mean(numbers == 0) < _BACKGROUND_SHARE < np.mean(other_end == 0))


def _pixel_values(texts: tuple[str, ...], separator: str, place: str) -> np.ndarray:
    """One row's pixels as float32. Messages call the row `place`."""
    try:
        values = np.array(texts, np.float32)
    except ValueError:
        # Allow decimal commas, except in a table that commas separate: there "1,234" may well mean thousands.
        values = as_numbers("" if separator in text else text for text in texts).astype(np.float32)
    is_finite = np.isfinite(values)
    if not is_finite.all():
        raise ValueError(
            f"{place}: a pixel must be a finite number, not {texts[is_finite.argmin()][:40]!r}. "
            "Repair or remove that line, or if it is a label, name its column `label`."
        )
    return values


def _ends_with_totals(rows: np.ndarray) -> bool:
    """Whether the last row is the sum of three or more others, up to a spreadsheet's rounding."""
    return (
        len(rows) > 3 and rows[-1].any() and np.allclose(rows[-1], rows[:-1].sum(axis=0, dtype=float), 1e-3)
    )


def _arranged(rows: np.ndarray, headings: list[str], shape: Shape | None) -> np.ndarray:
    """Flat rows, (n, pixels), sorted by the numbers in their headings, so that pixel10 comes after pixel2.

    If the headings give coordinates or colours, the rows are also folded into images.
    """
    positions = [tuple(map(int, re.findall(r"\d{1,9}", heading))) for heading in headings]
    colours = ["rgb".index(match[0][0]) for match in map(_COLOUR.search, headings) if match]
    grid = None
    if all(map(_COORDINATES.fullmatch, headings)):
        grid = tuple(len(set(axis)) for axis in zip(*positions, strict=False))
    elif len(colours) == len(headings) and len(set(colours)) == 3:
        positions = [(*position, colour) for position, colour in zip(positions, colours, strict=True)]
        grid = folded_shape(len(headings), shape)

    if len(set(positions)) < len(positions) or (grid is None and len(positions[0]) > 1):
        return rows  # the headings give no clear order
    rows = rows.take(sorted(range(len(headings)), key=positions.__getitem__), axis=1)
    return rows.reshape(-1, *grid) if grid and math.prod(grid) == len(headings) else rows

"""The lines of a text file, whatever its encoding, line ends and compression."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.data.arrays import (
    GIVE_SHAPE,
    MAX_LINE_BYTES,
    Shape,
    ShapeNeeded,
    arrange,
    as_float32,
    as_pixels,
    check_unpacked_size,
    estimated_unzipped_size,
    first_bytes,
    folded_shape,
    unfoldable,
    unzipped,
)
from neuroprofile.data.dataset import ImageSet
from neuroprofile.data.labels import encode_labels, parse_number, quoted


def is_text(start: bytes) -> bool:
    return not re.search(r"[\0-\x08\x0e-\x19\x1b-\x1f]", start.decode(_encoding(start), "ignore"))


def numbered_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line without its ending, numbered from 1 as an editor shows it."""
    check_unpacked_size(path, estimated_unzipped_size(path))
    encoding = _encoding(first_bytes(path))
    number = total = 0
    with unzipped(path) as stream, io.TextIOWrapper(stream, encoding, "replace") as text:
        while line := text.readline(MAX_LINE_BYTES + 1):
            number, total = number + 1, total + len(line)
            check_unpacked_size(path, total)
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(
                    f"{path}, line {number}: over the limit of {MAX_LINE_BYTES >> 20} MiB for a line. "
                    "Write one image a line, or use a .npy file."
                )
            if "\0" in line:
                raise ValueError(f"{path}, line {number}: zero bytes, so the file is damaged. Save it again.")
            if encoding == "latin-1" and not line.isascii():
                line = _decoded(line.encode("latin-1"))
            yield number, line.rstrip("\n\x1a").lstrip("\ufeff")


def _encoding(start: bytes) -> str:
    """UTF-16 or UTF-32, by the mark or the first Latin character. Else Latin-1, which leaves the bytes as they are."""
    found = (json.detect_encoding(part) for part in (start, start[start.find(0) // 2 * 2 :]))
    return next((name for name in found if not name.startswith("utf-8")), "latin-1")


def _decoded(line: bytes) -> str:
    """By the line, since a table's first accent may come past any sample that a detector could be given."""
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")


_SEPARATORS = "\t;|, "  # on a tie the earlier wins, since a comma may be a decimal mark
_DECIMAL_COMMA_SEPARATORS = "\t;|"
_SAMPLE_LINES = 30
_SAMPLE_CHARACTERS = 2000
_LONG_COUNT = 32


@dataclass(frozen=True)
class Dialect:
    separator: str
    decimal: str
    header: list[str] | None
    width: int
    first_line: int

    def number(self, text: str) -> float | None:
        return _number(text, self.separator)


def split_fields(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split(None if separator == " " else separator)
    try:
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # an unclosed quote in a very long line; the caller reports the wrong width
        return [line]


def trimmed(fields: list[str]) -> list[str]:
    """Without the empty fields that trailing separators leave."""
    end = len(fields)
    while end and not fields[end - 1].strip():
        end -= 1
    return fields[:end]


def sniff_dialect(path: Path) -> Dialect:
    with closing(numbered_lines(path)) as lines:
        sample = dict(islice((entry for entry in lines if re.search(r"\w", entry[1])), _SAMPLE_LINES))
    # Not csv.Sniffer, which takes a decimal comma, or a semicolon in every label, for the separator.
    separator = max(_SEPARATORS, key=lambda candidate: _numbers_found(list(sample.values()), candidate))
    rows = {number: trimmed(split_fields(line, separator)) for number, line in sample.items()}
    widths = Counter(len(fields) for fields in rows.values() if _is_data(fields, separator))
    if not widths:
        raise _no_rows(path)
    width = max(widths, key=lambda length: (widths[length], length))

    start = next(number for number, fields in rows.items() if not _is_title(fields, width, separator))
    below = [fields for number, fields in rows.items() if number > start]
    decimal = "," if separator != "," and re.search(r"\d,\d", [*sample.values()][-1]) else "."
    if not _is_header(rows[start], separator):
        return Dialect(separator, decimal, None, width, start)
    if not below:
        raise _no_rows(path)
    # np.savetxt writes its header as a comment.
    header = [name.strip() for name in split_fields(sample[start].lstrip("# "), separator)]
    header = header[: max(width, len(trimmed(header)))]
    if len(header) == width - 1 and _counts_up([fields[0].strip() for fields in below if fields]):
        header.insert(0, "")  # R writes no name above the row numbers
    return Dialect(separator, decimal, header, len(header), start + 1)


def _no_rows(path: Path) -> ValueError:
    return ValueError(
        f"{path} has no rows of pixel values. Write one image a line, with a number for each pixel, "
        "separated by commas, semicolons or tabs."
    )


def _number(text: str, separator: str) -> float | None:
    return parse_number(text, decimal_comma=separator in _DECIMAL_COMMA_SEPARATORS)


def _numbers_found(lines: list[str], separator: str) -> int:
    fields = (field for line in lines for field in split_fields(line[:_SAMPLE_CHARACTERS], separator))
    return sum(_number(field, separator) is not None for field in fields)


def _census(fields: list[str], separator: str) -> tuple[int, int]:
    """How many of a row's first fields are numbers, and how many are words."""
    filled = [field for field in fields[:_SAMPLE_CHARACTERS] if field.strip()]
    numbers = sum(_number(field, separator) is not None for field in filled)
    return numbers, len(filled) - numbers


def _is_data(fields: list[str], separator: str) -> bool:
    numbers, words = _census(fields, separator)
    return numbers > max(1, words)


def _is_title(fields: list[str], width: int, separator: str) -> bool:
    numbers, words = _census(fields, separator)
    is_comment = bool(fields) and fields[0].startswith("#")
    return len(fields) < width - 1 and (is_comment or words >= numbers)


def _is_header(fields: list[str], separator: str) -> bool:
    numbers, words = _census(fields, separator)
    if words > numbers:
        return True
    # pandas names columns 0, 1, 2, ..., and a nameless column of labels joined to either end is another 0.
    names = [field.strip() for field in fields if _number(field, separator) is not None]
    if len(names) > _LONG_COUNT and names[:2] == ["0", "0"]:
        names = names[1:]
    elif len(names) > _LONG_COUNT and names[-1] == "0":
        names = names[:-1]
    return len(names) >= 4 and _counts_up(names)


def _counts_up(texts: list[str]) -> bool:
    return len(texts) > 1 and any(
        all(text == str(count) for count, text in enumerate(texts, first)) for first in (0, 1)
    )


# Best first, for a table that has several.
_LABEL_NAMES = (
    *("label", "labels", "labelid", "class", "classid", "classindex", "classlabel", "target", "y"),
    *("category", "digit", "labelname", "classname"),
)
_IDENTIFIER = re.compile(
    r"unnamed\d+|level\d|(image|img|sample|row|file)?(id|idx|index|name|path|no|number)|file|image|row"
)
_CHANNEL = re.compile(r"(?<![a-z])(red|green|blue|r|g|b)(?![a-z])")
_COORDINATES = re.compile(r"\d+(x\d+){1,2}|pixel_\d+_\d+|r(ow)?_?\d+_?c(ol)?_?\d+")


@dataclass(frozen=True)
class Roles:
    """Column numbers. `stranger` is a lone column of unknown meaning: the label, or an identifier."""

    pixels: list[int]
    label: int | None = None
    stranger: int | None = None


@dataclass(frozen=True)
class PixelOrder:
    """`positions` puts the pixel columns in row-major order, which folds to `grid` if the names give one."""

    positions: list[int] | None = None
    grid: tuple[int, ...] | None = None
    interleaved: bool = False


def column_roles(header: list[str], path: Path) -> Roles:
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    best = next((name for name in _LABEL_NAMES if name in names), None)
    if best is not None and names.count(best) > 1:
        raise ValueError(f"{path} has several columns named {best!r}. Keep the one with the labels.")
    rest = [
        column
        for column, name in enumerate(names)
        if name not in _LABEL_NAMES and not _IDENTIFIER.fullmatch(name) and (name or column > 0)
    ]
    pixels = _numbered_alike(rest, header) or rest
    if best is not None:
        return Roles(pixels, label=names.index(best))
    strangers = sorted(set(rest) - set(pixels))
    if len(strangers) > 1:
        raise ValueError(
            f"{path} has the columns {quoted([header[column] for column in strangers])} beside its pixels. "
            "Name the one with the labels `label`, or remove them."
        )
    return Roles(pixels, stranger=strangers[0] if strangers else None)


def names_pixels(name: str) -> bool:
    """Whether a name says that its column is a pixel, as `V1` or `0` does not."""
    name = name.lower()
    return name.startswith(("pix", "px")) or bool(_COORDINATES.fullmatch(name) or _CHANNEL.search(name))


def pixel_order(names: list[str]) -> PixelOrder:
    names = [name.lower() for name in names]
    numbers = [tuple(int(digits) for digits in re.findall(r"\d{1,9}", name)) for name in names]
    if all(_COORDINATES.fullmatch(name) for name in names):
        grid = tuple(len(set(axis)) for axis in zip(*numbers, strict=False))
        return PixelOrder(_sorting(numbers), grid if math.prod(grid) == len(names) else None)
    channels = [found.group()[0] for name in names if (found := _CHANNEL.search(name))]
    if all(channels.count(channel) * 3 == len(names) for channel in "rgb"):
        keys = [(*place, "rgb".index(channel)) for place, channel in zip(numbers, channels, strict=True)]
        positions = _sorting(keys)
        return PixelOrder(positions, interleaved=positions is not None)
    # Some tools sort columns as text: pixel1, pixel10, pixel100.
    return PixelOrder(_sorting(numbers) if all(len(place) == 1 for place in numbers) else None)


def _sorting(keys: list[tuple[int, ...]]) -> list[int] | None:
    return sorted(range(len(keys)), key=keys.__getitem__) if len(set(keys)) == len(keys) else None


def _numbered_alike(columns: list[int], header: list[str]) -> list[int]:
    """The columns whose names differ only in their numbers and colour, if most are of that kind."""
    patterns = [re.sub(r"\d+", "#", _CHANNEL.sub("r", header[column].lower())) for column in columns]
    for pattern, count in Counter(patterns).most_common(1):
        if "#" in pattern and count > len(columns) / 2:
            return [column for column, other in zip(columns, patterns, strict=True) if other == pattern]
    return []


_MOST_CLASSES_WITH_ONE_IMAGE_EACH = 20
_NEIGHBOURS = 3  # reaches the same channel of the next pixel
_DECISIVE_CONTRAST = 0.3
_NAME_IT = "Add a header that names the label column `label`."


def count_extra_columns(count: int, shape: Shape | None, path: Path) -> int:
    """How many of a row's fields are not pixels: none, a label, or a row number and a label."""
    extras = [extra for extra in range(3) if count > extra and folded_shape(count - extra, shape)]
    if not extras:
        raise unfoldable(path, count, shape)
    if extras[:2] == [0, 1] and shape is None:
        raise ShapeNeeded(
            f"{path} has rows of {count} values, which make a square image with or without a label. "
            f"{GIVE_SHAPE}"
        )
    return extras[0]


def identifies_rows(texts: list[str]) -> bool:
    """Whether a lone extra column is an identifier. In a short table, labels may all differ too."""
    return len(set(texts)) == len(texts) > _MOST_CLASSES_WITH_ONE_IMAGE_EACH


def label_is_first(first: np.ndarray, middle: np.ndarray, last: np.ndarray) -> bool | None:
    """Which end column holds the labels, or None if that is not clear. NaN stands for text."""
    ends = (first, last)
    # Mostly text: one damaged field does not turn a column of pixels into labels.
    is_text = [bool(np.isnan(end).mean() > 0.5) for end in ends]
    if is_text[0] != is_text[1]:
        return is_text[0]
    is_whole = [bool((end == np.rint(end)).all()) for end in ends]
    if not any(is_whole):
        return None
    if not all(is_whole):
        return is_whole[0]

    for winner, other_neighbour in ((0, middle[:, -1]), (1, middle[:, 0])):
        if _is_varied(ends[winner]) and _is_background(ends[1 - winner], other_neighbour):
            return winner == 0

    # A pixel takes much the same values as the pixels next to it, and a label does not.
    contrast = [_contrast(first, middle[:, :_NEIGHBOURS]), _contrast(last, middle[:, -_NEIGHBOURS:])]
    winner = int(contrast[1] > contrast[0])
    margin = max(_DECISIVE_CONTRAST, 1 / math.sqrt(len(first))) if _is_compact(ends[1 - winner]) else 0
    is_clear = contrast[winner] > max(_DECISIVE_CONTRAST, contrast[1 - winner] + margin)
    return winner == 0 if is_clear and _is_compact(ends[winner]) else None


def unclear_label(path: Path, shape: Shape | None) -> ValueError:
    cause = f"{path} seems to have a label in its first or last column, and the values do not show which."
    if shape is None:
        return ShapeNeeded(f"{cause} {_NAME_IT} Or are the images not square? {GIVE_SHAPE}")
    return ValueError(f"{cause} {_NAME_IT}")


def _contrast(column: np.ndarray, neighbours: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance from a column to the most similar of its neighbours."""
    distances = []
    for neighbour in neighbours.T:
        points = np.union1d(column, neighbour)
        ours, theirs = (np.searchsorted(np.sort(values), points, "right") for values in (column, neighbour))
        distances.append(np.abs(ours - theirs).max() / len(column))
    return float(min(distances))


def _is_background(corner: np.ndarray, neighbour: np.ndarray) -> bool:
    """Whether a column is nearly always one value, which the pixel next to it mostly shares."""
    value = np.median(corner)
    return bool(np.mean(corner == value) >= 0.8 and np.mean(neighbour == value) >= 0.4)


def _is_varied(column: np.ndarray) -> bool:
    """Whether the values could number several classes, none of which fills most rows."""
    return _is_compact(column) and np.unique_counts(column).counts.max() <= 0.6 * len(column)


def _is_compact(column: np.ndarray) -> bool:
    """Whether the values could number classes: they are small, or fill much of their range."""
    return bool(column.max() < max(32, 4 * len(np.unique(column))))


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
    if label is None or (label == roles.stranger and identifies_rows(texts[label])):
        return rows, roles.pixels, None
    return rows, roles.pixels, texts[label]


def _read_by_position(path: Path, dialect: Dialect, columns: list[int], shape: Shape | None) -> Content:
    extras = count_extra_columns(len(columns), shape, path)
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
    counts_rows = extras == 1 and identifies_rows(texts[first]) and _is_index(ends[first])
    label_first = counts_rows or label_is_first(ends[first], middle, ends[last])
    if label_first is None:
        raise unclear_label(path, shape)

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

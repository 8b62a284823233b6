"""Tables of images, one a row: CSV and its like, gzipped or not."""

import csv
import json
import math
import re
import zlib
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from statistics import mode

import numpy as np

from neuroprofile.data import streams
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.data.labels import LABELS, as_numbers, bare, counts_up
from neuroprofile.data.streams import read_text
from neuroprofile.images.image_set import ImageSet
from neuroprofile.images.reading import arrays
from neuroprofile.images.reading.arrays import GIVE_SHAPE, Shape, folded_shape

_SEPARATORS = "\t;|, "  # best first, since a comma may be a decimal mark
_IDENTIFIER = re.compile(r"|unnamed\d+|(image|img|sample|row|file)?(id|idx|index|name|path)|file|image|row")
_COLOUR = re.compile(r"(?<![a-z])(red|green|blue|r|g|b)(?![a-z])")
_COORDINATES = re.compile(r"\d+(x\d+){1,2}|pixel_\d+_\d+|r(ow)?_?\d+_?c(ol)?_?\d+")


def load_table(path: Path, class_names: list[str] | None, shape: Shape | None) -> ImageSet:
    """The images in a table, with their labels if it has a column of them."""
    table = _Table(path)
    pixels, label = _named_columns(table.header, path) if table.header else (list(range(table.width)), None)
    if len(pixels) < 2:
        raise ValueError(f"{path} has no columns of pixels. Write one image a line, with a column a pixel.")
    if label is None and not (table.header and table.header[pixels[0]].startswith(("pix", "px", "1x1"))):
        pixels, label = _unnamed_columns(table, pixels, shape)
    rows, labels, pixels_in = [], [], itemgetter(*pixels)
    for line, fields in table.rows():
        rows.append(_pixel_values(pixels_in(fields), table.separator, f"{path}, line {line}"))
        labels += [] if label is None else [fields[label]]
    has_last = len(rows) > 3 and rows[-1].any()
    if has_last and np.allclose(rows[-1], np.sum(rows[:-1], axis=0, dtype=float), 1e-3):
        rows, labels = rows[:-1], labels[:-1]  # a spreadsheet's row of totals
    images = np.array(rows)
    if table.header:
        images = _ordered(images, [table.header[column] for column in pixels], shape)
    shape = shape or (images.shape[1:] if images.ndim > 2 else None)
    return arrays.image_set(images, np.array(labels, object) if labels else None, path, class_names, shape)


class _Table:
    """A table's `header` (in lower case, or empty), `width` and rows, without its titles and blank rows."""

    def __init__(self, path: Path) -> None:
        start = streams.first_bytes(path)
        if re.search(r"[\0-\x08]", start.decode(json.detect_encoding(start), "ignore")):
            raise ValueError(f"{path} is in an unknown format. Use IDX, .npy, .npz, CSV or pictures.")
        streams.check_unpacked_size(path, _unzipped_size(path))
        numbered = enumerate(read_text(path).splitlines(), 1)
        self.path, self.lines = path, {n: line for n, line in numbered if line.strip(f'{_SEPARATORS}"\x1a')}
        first = list(self.lines.items())[:50]
        # Only what follows a digit counts, so that punctuation in names and titles does not mislead.
        marks = ["".join(re.findall(rf'\d"?([{_SEPARATORS}]+)', line.strip())) for _, line in first]
        no_rows = ValueError(f"{path} has no rows of pixels. Write one image a line, separated by commas.")
        if not (marks := sorted(filter(None, marks), key=len)):
            raise no_rows
        sniffer = csv.Sniffer()
        sniffer.preferred = list(_SEPARATORS)
        self.separator = sniffer.sniff(marks[len(marks) // 2], _SEPARATORS).delimiter

        head = {n: _trimmed(self._fields(line.removeprefix("# "))) for n, line in first}
        widest = max(map(len, head.values()))
        top = next(n for n, fields in head.items() if len(fields) >= widest - 1 or not _mostly_words(fields))
        below = [fields for n, fields in head.items() if n > top and fields]
        self.header = [name.strip().lower() for name in head[top]] if _is_header(head[top]) else []
        self.lines = {n: line for n, line in self.lines.items() if n >= top + bool(self.header)}
        if not self.lines:
            raise no_rows
        self.width = mode(map(len, below or [head[top]]))
        if len(self.header) == self.width - 1 > 0 and counts_up(as_numbers(fields[0] for fields in below)):
            self.header.insert(0, "")  # R writes no name above the row numbers
        self.width = len(self.header) or self.width

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and fields."""
        for number, line in self.lines.items():
            fields = self._fields(line)
            if not len(_trimmed(fields)) <= self.width <= len(fields):
                found = f"line {number}: {len(_trimmed(fields))} values, where the table has {self.width}"
                raise ValueError(f"{self.path}, {found}. Repair or remove it. Is the file cut short?")
            yield number, fields[: self.width]

    def _fields(self, line: str) -> list[str]:
        # Line by line, so that a stray quote cannot swallow rows. pandas would also pad a short row unasked.
        try:
            return next(csv.reader([line.strip(" ")], delimiter=self.separator, skipinitialspace=True))
        except csv.Error:  # a huge field, which is then reported as a ragged row
            return [line]


def _unzipped_size(path: Path) -> float:
    """Estimated from how well the file's start is packed, since gzip records the size only modulo 4 GiB."""
    with path.open("rb") as file:
        packed = file.read(2**16)
    try:
        return path.stat().st_size * len(zlib.decompressobj(wbits=31).decompress(packed)) / len(packed)
    except zlib.error:
        return path.stat().st_size


def _trimmed(fields: list[str]) -> list[str]:
    """Without the empty fields that trailing separators leave."""
    return fields[: next((end for end in range(len(fields), 0, -1) if fields[end - 1].strip()), 0)]


def _mostly_words(fields: list[str]) -> bool:
    return 2 * np.isnan(as_numbers(fields)).sum() >= len(fields)


def _is_header(fields: list[str]) -> bool:
    """pandas names columns 0, 1, 2, ..., and a nameless column of labels joined to them is a second 0."""
    numbers = as_numbers(fields)
    numbers = numbers[~np.isnan(numbers)]
    distinct = np.unique(numbers)
    is_numbered = len(distinct) >= max(4, len(numbers) - (len(numbers) > 32)) and counts_up(distinct)
    return is_numbered or _mostly_words([field for field in fields if field.strip()])


def _named_columns(header: list[str], path: Path) -> tuple[list[int], int | None]:
    """The columns of pixels, which are those named alike, and the column of labels."""
    names = [*map(bare, header)]
    rest = [k for k, name in enumerate(names) if name not in LABELS and not _IDENTIFIER.fullmatch(name)]
    patterns = {k: re.sub(r"\d+", "#", _COLOUR.sub("r", header[k])) for k in rest}
    usual = mode(patterns.values() or [""])
    alike = [k for k in rest if patterns[k] == usual]
    pixels = alike if 2 * len(alike) > len(rest) else rest
    best = next((name for name in LABELS if name in names), None)
    doubtful = [k for k, name in enumerate(names) if name == best] if best else sorted({*rest} - {*pixels})
    if len(doubtful) > bool(best):
        found = f"{path} has the columns {[header[k] for k in doubtful[:20]]} beside its pixels."
        remedy = "In the header, name only the one with the labels `label`, or remove them."
        raise ValueError(f"{found} {remedy} Replace one-hot columns by one column of labels.")
    return pixels, names.index(best) if best else None


def _unnamed_columns(table: _Table, columns: list[int], shape: Shape | None) -> tuple[list[int], int | None]:
    """The same where no name tells. Columns too many for an image are row numbers, and a label at either end."""
    spare = [count for count in range(min(3, len(columns) - 1)) if folded_shape(len(columns) - count, shape)]
    if spare in ([], [0], [0, 2]):
        return columns, None
    ends = np.array([[fields[k] for k in columns[:3] + columns[-2:]] for _, fields in table.rows()])
    values = as_numbers(ends.flat).reshape(ends.shape)
    numbered = int(len(values) > 2 and counts_up(values[:, 0]))
    if spare[0] == numbered == 1 and len(values) > 20:  # fewer could be one image of each class
        return columns[1:], None
    first = _is_label(ends[:, numbered], values[:, numbered], values[:, -2:])
    last = _is_label(ends[:, -1], values[:, -1], values[:, numbered : numbered + 2])
    if spare[0] == numbered + 1 and first != last:
        label = columns[numbered if first else -1]
        return [column for column in columns[numbered:] if column != label], label
    message = f"{table.path} may have labels in its first or last column. Add a header that names it `label`."
    raise ValueError(message) if shape else ShapeNeeded(f"{message} Or has it none? {GIVE_SHAPE}")


def _is_label(texts: np.ndarray, values: np.ndarray, other_end: np.ndarray) -> bool:
    """Labels repeat, and are words, or small whole numbers in rows whose other end is black background."""
    are_small = np.isin(values, range(100)).all() and np.mean(values == 0) < 0.6
    are_classes = np.isnan(values).all() or (are_small and np.mean(other_end == 0) > 0.6)
    return bool(are_classes) and len(set(texts)) < len(texts)


def _pixel_values(texts: tuple[str, ...], separator: str, place: str) -> np.ndarray:
    try:
        values = np.array(texts, np.float32)
    except ValueError:
        # Between commas, "1,234" may well mean thousands.
        values = as_numbers("" if separator in text else text for text in texts).astype(np.float32)
    if not (finite := np.isfinite(values)).all():
        found = f"{place}: a pixel must be a finite number, not {texts[finite.argmin()][:40]!r}."
        raise ValueError(f"{found} Repair or remove that line, or if it is a label, name its column `label`.")
    return values


def _ordered(rows: np.ndarray, names: list[str], shape: Shape | None) -> np.ndarray:
    """Flat rows in the order that their columns' names give, and folded if those give the layout too."""
    places, grid = [tuple(map(int, re.findall(r"\d{1,9}", name))) for name in names], None
    colours = ["rgb".index(found[0][0]) for name in names if (found := _COLOUR.search(name))]
    if all(map(_COORDINATES.fullmatch, names)):
        grid = tuple(len(set(axis)) for axis in zip(*places, strict=False))
    elif len(colours) == len(names) and len(set(colours)) == 3:
        places = [(*place, colour) for place, colour in zip(places, colours, strict=True)]
        grid = folded_shape(len(names), shape)
    if len(set(places)) < len(places) or (grid is None and len(places[0]) > 1):
        return rows
    rows = rows.take(sorted(range(len(names)), key=places.__getitem__), axis=1)
    return rows.reshape(-1, *grid) if grid and math.prod(grid) == len(names) else rows

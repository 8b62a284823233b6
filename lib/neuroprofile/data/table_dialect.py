"""How a table is written: its separator, its header and where its rows of numbers begin."""

import csv
import re
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from neuroprofile.data.number_text import parse_number
from neuroprofile.data.text_lines import numbered_lines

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

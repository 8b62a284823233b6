"""Delimited text (CSV and its like) as people save it: with any usual separator, perhaps under title rows.

`sniff` detects the layout from the first rows, and `Layout.rows` then reads them all. The `csv` module does the
parsing. `pandas.read_csv` would pad a short row without a word, and so hide that a file is cut short.
"""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from statistics import mode
from typing import NamedTuple

import numpy as np

from neuroprofile.data.labels import as_numbers, counts_up

# So many rows show a table's layout. A round number that leaves room for a few titles.
SAMPLE_ROWS = 50
# Of two that fit equally well, the earlier is taken. Spaces separate only where none of these does.
SEPARATORS = "\t;|,"
# The separator is looked for in so many characters of each line, since a row of pixels can have millions.
_LINE_PREVIEW = 4096
# No cell holds this many numbers between spaces, not even a file's name with a date and a time in it.
_MIN_NUMBERS_PER_CELL = 8
# Where such characters separate nothing: in quotes, and as decimal commas beside another separator (0,5;0,25).
_NOT_SEPARATING = re.compile(r'"[^"]*"|,(?=\d[\deE+-]*[\t;|])|(?<=[\t;|]) *-?\d+,')
# Fewer cells than this may count 0, 1, 2 by chance. Chosen by judgement, as is the next.
_MIN_NUMBERED_COLUMNS = 4
# In a header with more numbers than this, one may occur twice.
_WIDE_HEADER = 32


class Layout(NamedTuple):
    """How a table is laid out in its text."""

    separator: str
    header: list[str]  # empty if the table has none
    n_skipped: int  # the titles and the header, not counting blank rows
    sample: list[list[str]]  # the first rows of data, without blank cells at their ends

    def rows(self, text: str, origin: object) -> Iterator[tuple[int, list[str]]]:
        """The line number and the cells of each row of data. Blank rows are left out."""
        try:
            yield from islice(_rows(text, self.separator, strict=True), self.n_skipped, None)
        except csv.Error as error:
            raise ValueError(f"{origin} has a stray quote: {error}. Remove or double it.") from error


def looks_like_header(cells: list[str]) -> bool:
    """Whether a row has more words than numbers, or numbers the columns 0, 1, 2, ... as pandas does."""
    values = as_numbers(filter(None, cells))
    numbers = values[~np.isnan(values)]
    if 2 * len(numbers) < len(values):
        return len(cells) > 1
    # A nameless column of labels that pandas joined to numbered columns is a second 0.
    n_repeats = 1 if len(numbers) > _WIDE_HEADER else 0
    distinct = np.unique(numbers)
    return len(distinct) >= max(_MIN_NUMBERED_COLUMNS, len(numbers) - n_repeats) and counts_up(distinct)


def sniff(
    text: str,
    is_value: Callable[[str], bool] = lambda cell: False,
    is_header: Callable[[list[str]], bool] = looks_like_header,
) -> Layout:
    """Detect a table's separator, title rows and header.

    Args:
        text: The table, or its start.
        is_value: Whether the caller knows a text to be one cell of data, such as the name of a file. Such a text is
            neither a title nor split at its spaces.
        is_header: Whether the first row under the titles is a header, for a caller that knows more about headings.
    """
    lines = list(islice(filter(str.strip, lines_of(text)), SAMPLE_ROWS))
    separator = _separator(lines, is_value)
    start = "".join(line.removeprefix("# ") for line in lines)  # NumPy writes a header as a comment
    rows = []
    with suppress(csv.Error):  # `Layout.rows` reports it
        for _, cells in _rows(start, separator):
            rows.append([cell.strip() for cell in cells])
    if not rows:
        return Layout(separator=separator, header=[], n_skipped=0, sample=[])

    sample = list(map(trimmed, rows))
    width = mode(map(len, reversed(sample)))  # a tie goes to the later rows
    top = 0
    while len(sample[top]) < width and _may_be_title(sample[top], is_value):
        top += 1
    header = []
    if is_header(rows[top]):
        header = rows[top]
        top += 1
    elif top and len(sample[top - 1]) == width - 1 and is_header(rows[top - 1]):
        # R writes no heading above its row numbers, so its header is one cell short and has passed for a title.
        has_row_numbers = counts_up(as_numbers(row[0] for row in sample[top:]))
        header = ["", *rows[top - 1]] if has_row_numbers else []
    return Layout(separator=separator, header=header, n_skipped=top, sample=sample[top:])


def trimmed(cells: list[str]) -> list[str]:
    """A row without the blank cells that trailing separators leave."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _separator(lines: list[str], is_value: Callable[[str], bool]) -> str:
    """The separator that occurs in the most lines. A tie goes to the one that the last line has most often."""
    previews = "\n".join(line[:_LINE_PREVIEW].strip("\r\n") for line in lines)
    masked = _NOT_SEPARATING.sub(lambda match: re.sub(r'[\t;|,"\n]', "", match[0]), previews)
    lines = masked.split("\n")
    last = lines[-1]  # this is no title, but it may be cut short
    n_lines = {mark: sum(mark in line for line in lines) for mark in SEPARATORS}
    best = max(SEPARATORS, key=lambda mark: (n_lines[mark], last.count(mark)))
    # In a row of many numbers between spaces, a comma or a semicolon is part of the label.
    n_spaced_numbers = np.isfinite(as_numbers(last.split(" "))).sum()
    if n_spaced_numbers >= _MIN_NUMBERS_PER_CELL * (last.count(best) + 1):
        return " "
    return best if best in last or 2 * n_lines[best] > len(lines) or is_value(last) else " "


def _may_be_title(cells: list[str], is_value: Callable[[str], bool]) -> bool:
    """Whether a narrow row is a title, and not a damaged row of data, which must be reported."""
    n_words = np.isnan(as_numbers(cells)).sum()
    is_text = len(cells) == 1 or 2 * n_words >= len(cells) or looks_like_header(cells)
    return is_text and not any(map(is_value, cells))


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not blank."""
    reader = csv.reader(lines_of(text), delimiter=separator, skipinitialspace=True, strict=strict)
    return ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def lines_of(text: str) -> Iterator[str]:
    """Lines with their ends. StringIO would take four bytes a character, and `splitlines` also splits at U+2028."""
    return map(re.Match.group, re.finditer(r"[^\r\n]*(?:\r\n?|\n)|.+", text))

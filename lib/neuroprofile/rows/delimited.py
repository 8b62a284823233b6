"""A table of numbers in a CSV or TSV file, as blocks of rows whose cells are still text."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd

from neuroprofile.data.delimited import Layout, lines_of, sniff, trimmed
from neuroprofile.data.labels import as_numbers, bare, label_among
from neuroprofile.data.tables import unnamed_columns
from neuroprofile.display import counted

# So many cells are held as strings at one time, which takes about 30 MB.
_BLOCK_CELLS = 500_000
# How programs write a missing value, as `bare` gives it. A row of these is no header.
_MISSING = {"", "na", "nan", "null", "none", "inf", "true", "false"}
# Fewer cells than this count 0, 1, ... by chance too often.
_MIN_NUMBERED_COLUMNS = 3


def layout_of(text: str, path: Path, named: Collection[str] = ()) -> Layout:
    """A table's layout, with a heading for every column. `named` are headings that the user gave."""

    def is_header(cells: list[str]) -> bool:
        is_word = np.isnan(as_numbers(cells))
        words = [
            cell for cell, word in zip(cells, is_word, strict=True) if word and bare(cell) not in _MISSING
        ]
        is_known = label_among(words, None, path) or any(word in named for word in words)
        return (
            bool(is_known) or len(words) > np.sum(~is_word) or (cells[0] == "" and _are_numbered(cells[1:]))
        )

    layout = sniff(text, is_header=is_header)
    if not layout.sample:
        raise ValueError(f"{path} has no rows. Write one input on each line.")
    if layout.header:
        return layout
    first, *rest = layout.sample
    if rest and len(first) > 1 and _are_numbered(first):
        # pandas writes this header for columns without names, and a decimal point in every float.
        has_fractions = not all(cell.lstrip("-").isdigit() for cell in rest[0][:-1])
        if len(first) < _MIN_NUMBERED_COLUMNS or not has_fractions:
            raise ValueError(
                f"The first row of {path} counts 0, 1, ..., and may be a header or an input. "
                "Give the file a header with names, such as x1 and x2."
            )
        return layout._replace(header=first, n_skipped=layout.n_skipped + 1, sample=rest)
    return layout._replace(header=unnamed_columns(mode(map(len, layout.sample))))


def blocks_of(text: str, layout: Layout, path: Path) -> Iterator[pd.DataFrame]:
    """The rows of data, some thousands at a time. Each block's index has the numbers of its rows."""
    rows = _whole_rows(text, layout, path)
    start = 0
    while block := list(islice(rows, max(1, _BLOCK_CELLS // len(layout.header)))):
        index = range(start, start + len(block))
        yield pd.DataFrame(np.array(block, object), index=index, columns=layout.header, dtype=object)
        start += len(block)


def _are_numbered(cells: list[str]) -> bool:
    return cells == [str(number) for number in range(len(cells))]


def _whole_rows(text: str, layout: Layout, path: Path) -> Iterator[list[str]]:
    """Each row's cells. A row of empty cells is kept unless it is at the end, so that no later row moves up."""
    width = len(layout.header)
    n_needed = len(trimmed(layout.header))
    is_spaced = layout.separator == " "
    lines = map(str.strip, lines_of(text)) if is_spaced else lines_of(text)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)
    n_skipped = 0
    n_empty = 0
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                is_row = len(cells) > 1 or width == 1  # and not merely a blank line
                n_empty += is_row and n_skipped == layout.n_skipped
            elif n_skipped < layout.n_skipped:
                n_skipped += 1
            elif len(cells) < n_needed or trimmed(cells[width:]):
                raise ValueError(
                    f"{path}, line {reader.line_num}, has {counted(len(cells), 'value')}, "
                    f"where the table has {n_needed}. Repair or remove it. Is the file cut short?"
                )
            else:
                yield from [[""] * width] * n_empty
                n_empty = 0
                yield cells[:width] + [""] * (width - len(cells))
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}, has a stray quote: {error}. Remove it.") from error

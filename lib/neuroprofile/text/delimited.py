"""Texts in a CSV, TSV or plain text file, with every cell exactly as it was written.

A text may hold any separator, and look like a title or a heading. So, unlike in a table of numbers, the layout is
not guessed from the shape of the rows. The header is the row that has known headings, it shows the separator, and
every row below it must have as many cells.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.data.delimited import SAMPLE_ROWS, SEPARATORS, lines_of, trimmed
from neuroprofile.data.labels import as_numbers, bare
from neuroprofile.data.records import suffix_of
from neuroprofile.data.tables import Table, unnamed_columns
from neuroprofile.display import counted, short
from neuroprofile.text.headings import NAME_THE_COLUMN, is_text_heading, label_heading

# The header is looked for in so many lines, which leaves room for a few titles.
_HEADER_LINES = 10
# A longer cell is a text, and no heading.
_MAX_HEADING_LENGTH = 100
# The largest limit that the csv module takes on every platform.
_MAX_FIELD_LENGTH = 2**31 - 1
_UNNAMED = re.compile(r"column ?\d+", re.IGNORECASE)
# A cell as a program quotes it: between quotes, and with every quote inside doubled.
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_OTHER_FORMATS = "Or save the table as JSON Lines or Parquet."


class _Layout(NamedTuple):
    separator: str
    header: list[str]  # as written, and empty if the table has none
    n_skipped: int  # the lines above the first row of data
    width: int


def delimited_table(text: str, path: Path, text_column: str | None, label_column: str | None) -> Table:
    """The table in a file's `text`. The columns that the user named help to find its header."""
    named = [name for name in (text_column, label_column) if name]
    with _long_fields():
        if suffix_of(path) == ".txt" and not _is_table(text, named):
            return Table(pd.DataFrame({"column 1": _plain_lines(text, path, named)}, dtype=object))
        layout = _layout(text, path, named)
        rows = _tsv_rows(text, layout, path) if layout.separator == "\t" else _rows(text, layout, path)
    header = [heading.strip() for heading in layout.header]
    if len(header) > 1 and header in rows:
        raise ValueError(f"{path} repeats its header in row {rows.index(header)}. Remove that row.")
    cells = pd.DataFrame(rows, columns=header or unnamed_columns(layout.width), dtype=object)
    is_padded = any(heading.strip() and heading.endswith(" ") for heading in layout.header)
    return Table(cells.map(str.strip) if is_padded else cells)


def has_text_heading(start: str) -> bool:
    """Whether a file that starts so has a header with a usual heading of texts."""
    layout = _known_header(start, [])
    return layout is not None and any(map(is_text_heading, layout.header))


@contextmanager
def _long_fields() -> Iterator[None]:
    """Lift the csv module's limit of 128 KiB on a cell. It holds for the whole process, so it is put back."""
    limit = csv.field_size_limit(_MAX_FIELD_LENGTH)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _is_table(text: str, named: list[str]) -> bool:
    """Whether a .txt file is a table, as spreadsheets save one, and not a text to a line."""
    layout = _known_header(text, named)
    if layout and any(not _UNNAMED.fullmatch(name) for name in named):
        return True
    if layout and layout.width > 1 and (layout.separator == "\t" or _n_known(layout.header, named) > 1):
        return True
    return all("\t" in line.strip() for line in islice(filter(str.strip, lines_of(text)), SAMPLE_ROWS))


def _plain_lines(text: str, path: Path, named: list[str]) -> list[str]:
    lines = [line.rstrip("\r\n") for line in lines_of(text)]
    while lines and not lines[-1].strip():
        lines.pop()
    if lines and not named and lines[0].isalpha() and is_text_heading(lines[0]):
        raise _unclear_header(path, lines[:1])
    return lines


def _layout(text: str, path: Path, named: list[str]) -> _Layout:
    says_no_header = any(map(_UNNAMED.fullmatch, named))
    layout = _known_header(text, named)
    if layout and not (says_no_header and _n_known(layout.header, named) < min(2, layout.width + 1)):
        above = _split_lines(text, layout.separator, layout.n_skipped - 1)
        are_titles = all(len(trimmed(cells)) < len(trimmed(layout.header)) for cells in above)
        if not are_titles and _n_known(layout.header, named) < 2:
            raise ValueError(
                f"Line {layout.n_skipped} of {path} looks like a header. If it is, remove the lines above it. "
                "If the file has no header, name the texts by position, as in --text-column 'column 1'."
            )
        if layout.width == 1 and suffix_of(path) == ".tsv":
            return layout._replace(separator="\t")
        return layout

    separator, sample = _even_split(text, path)
    if not sample:
        raise ValueError(f"{path} has no texts.")
    first = sample[0]
    if first == [str(number) for number in range(len(first))]:  # as pandas heads columns without names
        return _Layout(separator=separator, header=[], n_skipped=1, width=len(first))
    has_number = not np.isnan(as_numbers(first)).all()
    recurs = any(_recurs(first, sample[1:], column) for column in range(len(first)))
    if not says_no_header and not (len(first) > 1 and (has_number or recurs)):
        raise _unclear_header(path, first)
    return _Layout(separator=separator, header=[], n_skipped=0, width=len(first))


def _unclear_header(path: Path, first: list[str]) -> ValueError:
    return ValueError(
        f"It is not clear which column of {path} has the texts, or whether its first row is a header: "
        f"{[short(cell, 40) for cell in first[:10]]}. {NAME_THE_COLUMN}: by its heading, or if there is no "
        "header by its position, as in 'column 1'."
    )


def _known_header(text: str, named: list[str]) -> _Layout | None:
    """The layout under the line that has the most known headings, or None if no line has one."""
    best = None
    best_rank = (0, 0, 0)
    for separator in reversed(SEPARATORS):  # the comma comes first, and so serves a single column
        lines = _split_lines(text, separator, SAMPLE_ROWS)
        for number, cells in enumerate(lines[:_HEADER_LINES]):
            below = lines[number + 1 :]
            # A word that recurs in its column may be a class, such as "question".
            once = [
                cell
                for column, cell in enumerate(cells)
                if cell in named or not _recurs(cells, below, column)
            ]
            n_known = _n_known(cells if cells in below else once, named)
            rank = (n_known, -number, len(cells))
            if n_known and rank > best_rank:
                best = _Layout(separator=separator, header=cells, n_skipped=number + 1, width=len(cells))
                best_rank = rank
    return best


def _n_known(cells: list[str], named: list[str]) -> int:
    """How many cells are usual headings of texts or of labels, or headings that the user named."""
    wanted = set(map(bare, named))
    headings = [cell for cell in cells if len(cell) <= _MAX_HEADING_LENGTH]
    return sum(
        bare(cell) in wanted or is_text_heading(cell) or bool(label_heading([cell], None, ""))
        for cell in headings
        # `bare` drops separators, so that "review,text" would pass for "review_text".
        if cell.strip() in named or not set(cell) & set(SEPARATORS)
    )


def _recurs(cells: list[str], below: list[list[str]], column: int) -> bool:
    return bool(cells[column]) and any(row[column : column + 1] == [cells[column]] for row in below)


def _split_lines(text: str, separator: str, count: int) -> list[list[str]]:
    """The cells of the first lines. Each is split by itself, so that a stray quote affects no other."""
    return [next(csv.reader([line], delimiter=separator), []) for line in islice(lines_of(text), count)]


def _even_split(text: str, path: Path) -> tuple[str, list[list[str]]]:
    """For a file without known headings, the separator that splits most of the first rows alike, and those rows."""
    samples = {}
    shares = {}
    for separator in SEPARATORS:
        rows = filter(None, csv.reader(lines_of(text), delimiter=separator))
        sample = samples[separator] = list(islice(rows, SAMPLE_ROWS))
        if sample and len(sample[0]) > 1:
            shares[separator] = np.mean([len(cells) == len(sample[0]) for cells in sample])
    by_suffix = "\t" if suffix_of(path) == ".tsv" else ","
    best = "\t" if by_suffix == "\t" else max(shares, key=shares.__getitem__, default=by_suffix)
    return best, samples[best]


def _rows(text: str, layout: _Layout, path: Path, quoting: Any = csv.QUOTE_MINIMAL) -> list[list[str]]:
    """The rows of data, each of the table's width. Empty rows at the end are left out."""
    # A header such as "label, text" shows that the space belongs to the separator.
    is_spaced = any(heading.strip() and heading.startswith(" ") for heading in layout.header[1:])
    lines = islice(lines_of(text.rstrip("\r\n")), layout.n_skipped, None)
    reader = csv.reader(
        lines, delimiter=layout.separator, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    rows = []
    line = layout.n_skipped + 1
    try:
        for cells in reader:
            if len(cells) == layout.width:
                rows.append(cells)
            elif layout.width == 1 and not cells:  # in a single column, a blank line is an empty text
                rows.append([""])
            elif len(cells) > 1 or any(map(str.strip, cells)):
                raise ValueError(
                    f"{path}, line {line}, has {counted(len(cells), 'cell')}, where the table has {layout.width}. "
                    f"Is the file cut short? Quote each text that has {layout.separator!r} or a line break. "
                    f"{_OTHER_FORMATS}"
                )
            line = layout.n_skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}, has a stray quote: {error}. Put the text in quotes, and double those inside it. "
            f"{_OTHER_FORMATS}"
        ) from error
    while layout.width > 1 and rows and not any(rows[-1]):
        rows.pop()
    return rows


def _tsv_rows(text: str, layout: _Layout, path: Path) -> list[list[str]]:
    """The rows of a TSV file, whose quotes may be quoting, as pandas writes, or part of the texts, as in GLUE."""
    literal = None
    with suppress(ValueError):
        literal = _rows(text, layout, path, csv.QUOTE_NONE)
    if literal is None:
        return _rows(text, layout, path)
    with_quotes = [cell for cells in literal for cell in cells if '"' in cell]
    if not any(cell.startswith('"') for cell in with_quotes):
        return literal

    unclear = ValueError(
        f"It is not clear whether the quotes in {path} belong to the texts, as in {short(with_quotes[0], 40)}. "
        "Is the file cut short? If not, save it as CSV, JSON Lines or Parquet."
    )
    wrapped = [cell for cell in with_quotes if _QUOTED_CELL.fullmatch(cell)]
    n_escaped = sum('""' in cell for cell in wrapped)
    # A program that quotes leaves no bare quote in a line, unless a text goes on in the next.
    if len(wrapped) < len(with_quotes):
        if _is_written_by_csv(text, layout):
            raise unclear
        if n_escaped and 2 * len(wrapped) >= len(with_quotes):  # a quoted file with some damage
            raise unclear
        return literal
    header_line = next(islice(lines_of(text), max(layout.n_skipped - 1, 0), None))
    has_quoted_header = layout.header and '"' in header_line
    has_quoted_column = any(
        all(cell.startswith('"') for cell in column) for column in zip(*literal, strict=True)
    )
    if n_escaped or has_quoted_header:
        return _rows(text, layout, path)
    # Excel also quotes exactly those cells that have a comma.
    with_commas = [cell for cells in literal for cell in cells if "," in cell]
    if has_quoted_column or with_commas == wrapped:
        raise unclear
    return literal


def _is_written_by_csv(text: str, layout: _Layout) -> bool:
    """Whether every quote in the file can be read as quoting a whole cell."""
    whole_cell = rf"(?<![^\r\n{layout.separator}]){_QUOTED_CELL.pattern}(?![^\r\n{layout.separator}])"
    return '"' not in re.sub(whole_cell, "", text)

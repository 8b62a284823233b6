"""Listings: tables with a row for each picture file, its label, and any further columns."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.checks import needing
from neuroprofile.data import arrays
from neuroprofile.data.dataset import ImageSet
from neuroprofile.data.labels import as_numbers, bare, encode_labels, label_among
from neuroprofile.data.pictures import Framing, is_picture, picture_set
from neuroprofile.data.tables import read_text
from neuroprofile.display import counted, listed

_FILE = re.compile(r"(image|img|picture|photo)?(file)?(name|path|id)?s?")
_PIXEL = re.compile(r"(pix[a-z]*|px?|[rgb]|\d+x|r\d+c)?\d+")
_SAMPLE, _MOST_NUMBERS = 50, 15  # rows that show a table's layout; numbers in a row beside a missing file


class _Finder:
    """Finds a picture under `folder` whatever the letter case, the kind of slash, or a missing extension."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._entries = folder, cache(self._list)

    def find(self, name: str, within: str = "") -> str | None:
        name = os.path.join(within, name.replace("\\", "/"))  # noqa: PTH118
        if is_picture(name) and os.path.isfile(os.path.join(self.folder, name)):  # noqa: PTH113, PTH118
            return name.removeprefix("./")
        found = "/" * name.startswith("/")
        *folders, last = name.lstrip("/").split("/")
        for part in folders:
            found += self._entries(found).get(f"{part}/".lower(), [f"{part}/"])[0]
        if len(files := self._entries(found).get(last.lower(), [])) > 1:
            raise ValueError(f"{name} may be {listed(files)} in {self.folder}. List the whole name.")
        return (found + files[0]).removeprefix("./") if files else None

    def places(self, names: list[str]) -> list[str]:
        """Where some of these lie: here, or else in folders directly below, as a listing beside images/ has it."""
        below = [entry[0] for key, entry in self._entries("").items() if key.endswith("/")]
        found = [place for place in ("", *below) if any(self.find(name, place) for name in names if name)]
        return [""] if "" in found else found

    def _list(self, folder: str) -> dict[str, list[str]]:
        entries: dict[str, list[str]] = {}
        for _, folders, files in islice(os.walk(self.folder / folder), 1):
            entries |= {f"{name}/".lower(): [f"{name}/"] for name in sorted(folders) if name[0] != "."}
            for name in filter(is_picture, sorted(files)):
                for key in (name, name.rpartition(".")[0]):
                    entries.setdefault(key.lower(), []).append(name)
        return entries


def is_listing(source: Any) -> bool:
    """Whether this is a DataFrame, or a table of file names and not of pixels. Only a file's start is read."""
    if not isinstance(source, str | os.PathLike) or not (path := Path(source).expanduser()).is_file():
        return isinstance(source, pd.DataFrame)
    if is_picture(path) or arrays.first_bytes(path).startswith(arrays.ARRAY_SIGNATURES):
        return False
    with arrays.unzipped(path) as stream:
        start = stream.read(2**16)
    text = start.decode(json.detect_encoding(start), "replace")
    return text.lstrip().startswith(("PAR1", "{")) or _layout(text, _Finder(path.parent)) is not None


def listed_files(source: Any) -> tuple[Path, list[str], pd.DataFrame]:
    """The folder that paths count from, each row's file, and the other columns as text. All files must exist."""
    path = None if isinstance(source, pd.DataFrame) else Path(source).expanduser()
    finder, origin = _Finder(path.parent if path else Path()), path or "The DataFrame"
    table = as_texts(_read(path, finder) if path else source.reset_index(drop=not source.index.name))
    sample = table.iloc[:: max(1, len(table) // _SAMPLE)]
    places = {
        name: finder.places(values) for name in table if _may_name_files(name, values := [*sample[name]])
    }
    columns = [name for name in places if places[name]]
    columns = columns or [
        name for name in places if _is_file_heading(name) or is_picture(sample[name].iloc[0])
    ]
    chosen = [*filter(_is_file_heading, columns)] or columns
    if len(chosen := [name for name in chosen if not bare(name).endswith("id")] or chosen) != 1:
        raise ValueError(f"{origin} has the columns {listed(table, 20)}. Name the one with the files `file`.")
    names, options = table.pop(chosen[0]), places[chosen[0]] or [""]
    options = [each for each in options if path and each.lower() == f"{path.stem.lower()}/"] or options
    if len(options) > 1:
        raise ValueError(f"The files of {origin} may be in {listed(options)}. List each with its folder.")
    files: Any = [finder.find(name, options[0]) for name in names]
    if missing := [repr(name) for name, file in zip(names, files, strict=True) if not file]:
        found = f"{origin} lists {counted(len(missing), 'missing picture')} among {len(files):,}"
        raise ValueError(f"{found}: {listed(missing, 10)}. Paths count from {finder.folder.absolute()}.")
    return finder.folder, files, table


def load_listing(
    source: Any, classes: list[str] | None, channels: int | None, framing: Framing, label_column: str | None
) -> ImageSet:
    folder, files, columns = listed_files(source)
    origin, labels, named = "the DataFrame" if isinstance(source, pd.DataFrame) else source, None, False
    if name := label_among([*columns], label_column, origin):
        labels, classes = encode_labels(columns[name].to_numpy(object), classes, origin)
        named = bool(np.isnan(as_numbers(columns[name].unique())).any())
    facts = {"labels": labels, "class_names": classes, "labels_are_names": named, "columns": columns}
    return picture_set(folder, files, channels, framing, **facts)


def as_texts(table: pd.DataFrame) -> pd.DataFrame:
    """Every cell as text, without empty rows or nameless columns, so that all kinds of table read alike."""

    def text(value: Any) -> str:
        if pd.isna(value) is True:
            return ""
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

    table = table.astype(object).rename(columns=text)
    table = table.loc[:, table.columns != ""]
    if table.columns.has_duplicates:
        raise ValueError(f"Two columns are named {table.columns[table.columns.duplicated()][0]}. Rename one.")
    table = pd.DataFrame({name: [*map(text, table[name])] for name in table}, dtype=object)
    if (table := table[(table != "").any(axis=1)]).empty:
        raise ValueError("The table lists no images.")
    return table.reset_index(drop=True)


def _read(path: Path, finder: _Finder) -> pd.DataFrame:
    if arrays.first_bytes(path).startswith(b"PAR1"):
        with needing("parquet"):
            from pyarrow import parquet
        return pd.DataFrame(parquet.read_table(path).to_pydict(), dtype=object)
    text = read_text(path).rstrip("\x1a")
    try:
        if text.lstrip().startswith("{"):
            return pd.DataFrame([json.loads(line) for line in text.split("\n") if line.strip()], dtype=object)
        separator, first, header = _layout(text, finder) or (",", 0, [])
        rows = [*islice(_rows(text, separator, strict=True), first, None)]
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} is not JSON Lines, or has a stray quote: {error}.") from error
    if long := next((row for row in rows if any(row[len(header) :])), None):
        raise ValueError(
            f"{path} has more values than columns in the row {long}. Quote those with {separator!r}."
        )
    return pd.DataFrame(
        [(row + [""] * len(header))[: len(header)] for row in rows], columns=header, dtype=object
    )


def _rows(text: str, separator: str, strict: bool = False) -> Iterable[list[str]]:
    rows = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict
    )
    return ([field.strip() for field in row] for row in rows if any(map(str.strip, row)))


def _layout(text: str, finder: _Finder) -> tuple[str, int, list[str]] | None:
    """The separator under which a column names pictures, the first row of those, and the columns' names."""
    for exists in (True, False):
        for separator in (*sorted("\t;|,", key=text[:4096].count, reverse=True)[:2], " "):
            rows = [row[:200] for row in islice(_rows(text[: 2**16], separator), _SAMPLE)]
            if found := _header(rows, finder if exists else None):
                return separator, *found
    return None


def _header(rows: list[list[str]], finder: _Finder | None) -> tuple[int, list[str]] | None:
    """Without a `finder`, it is enough that a column looks like file names."""
    for k in range(max(map(len, rows), default=0)):
        cells = [row[k] if k < len(row) else "" for row in rows]
        top = next((n for n, cell in enumerate(cells) if _is_file_heading(cell)), None)
        heading, names = ("", cells) if top is None else (cells[top], cells[top + 1 :])
        numbers = len(rows[-1]) - np.isnan(as_numbers(rows[-1])).sum()
        of_pixels = top is not None and sum(bool(_PIXEL.fullmatch(bare(x))) for x in rows[top]) >= 4
        is_narrow = numbers <= _MOST_NUMBERS and not of_pixels
        if not _may_name_files(heading if is_narrow else "", names):
            continue
        if not (finder.places(names) if finder else is_narrow and (heading or is_picture(cells[-1]))):
            continue
        if top is not None:
            return top + 1, rows[top]
        first = next(n for n, x in enumerate(cells) if is_picture(x) or (finder and finder.places([x])))
        width = max(n + 1 for row in rows[first:] for n, cell in enumerate(row) if cell)
        above = [n for n in range(first) if sum(map(bool, rows[n])) >= max(2, width - 1)]
        if above:
            return above[-1] + 1, rows[above[-1]]
        return first, [
            "file" if n == k else "label" if width == 2 else f"column {n + 1}" for n in range(width)
        ]
    return None


def _is_file_heading(name: str) -> bool:
    return bool(bare(name) and _FILE.fullmatch(bare(name)))


def _may_name_files(heading: str, values: list[str]) -> bool:
    """Numbers do only under such a heading: a label of 3 is not the file 3.png."""
    values = [value for value in values if value and len(value) < 1024]
    return bool(values) and (_is_file_heading(heading) or np.isnan(as_numbers(values)).mean() > 0.5)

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
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.checks import needing
from neuroprofile.data import arrays
from neuroprofile.data.dataset import ImageSet
from neuroprofile.data.labels import LABELS, as_numbers, bare, encode_labels, label_among
from neuroprofile.data.pictures import Framing, is_picture, picture_set
from neuroprofile.data.tables import read_text
from neuroprofile.display import counted, listed

_FILE = re.compile(r"(image|img|picture|photo)?(file)?(name|path|id)?s?")
_PIXEL = re.compile(r"(pix[a-z]*|px?|[rgb]|\d+x|r\d+c)?\d+")
_SAMPLE = 50  # rows that show a table's layout
# A table whose files are not found is one of pixels if a row has this many numbers: beside an id, or a file name.
_BESIDE_AN_ID, _BESIDE_A_NAME = 16, 64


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
    if text.lstrip().startswith(("PAR1", "{", "[")):
        return True
    separator, first, header = _layout(text, finder := _Finder(path.parent))
    rows = [*islice(_rows(text, separator), first, first + _SAMPLE)] or [[]]
    numbers = len(rows[0]) - np.isnan(as_numbers(rows[0])).sum()
    numbers += _BESIDE_A_NAME * (sum(bool(_PIXEL.fullmatch(bare(name))) for name in header) >= 4)
    for k, name in enumerate(header[:_SAMPLE]):
        values = [row[k] for row in rows if len(row) > k] or [""]
        is_found, _, is_named, is_text, _, is_headed = _likeness(name, values, finder)
        if (is_found and (is_text or numbers < _BESIDE_AN_ID)) or (is_headed and numbers < _BESIDE_AN_ID):
            return True
        if is_named and numbers < _BESIDE_A_NAME:
            return True
    return False


def listed_files(source: Any) -> tuple[Path, list[str], pd.DataFrame]:
    """The folder that paths count from, each row's file, and the other columns as text. All files must exist."""
    path = None if isinstance(source, pd.DataFrame) else Path(source).expanduser()
    finder, origin = _Finder(path.parent if path else Path()), path or "The DataFrame"
    table = _read(path, finder) if path else source.reset_index(drop=source.index.name in (None, *source))
    table = as_texts(table)
    sample = table.iloc[:: max(1, len(table) // _SAMPLE)]
    likeness = {name: _likeness(name, [*sample[name]], finder) for name in table}
    chosen, *others = [name for name in table if likeness[name] == max(likeness.values())]
    if others:
        raise ValueError(f"{origin} has the columns {listed(table, 20)}. Name the one with the files `file`.")
    names, options = table.pop(chosen), finder.places([*sample[chosen]]) or [""]
    options = [each for each in options if path and each.lower() == f"{path.stem.lower()}/"] or options
    if len(options) > 1:
        raise ValueError(f"The files of {origin} may be in {listed(options)}. List each with its folder.")
    files: Any = [finder.find(name, options[0]) for name in names]
    if missing := [f"{names[k][:80]!r} (row {k})" for k, file in enumerate(files) if not file]:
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
        if (start := text.lstrip()[0]) in "{[":
            lines = filter(str.strip, text.split("\n"))
            records = json.loads(text) if start == "[" else map(json.loads, lines)
            return pd.DataFrame([*map(dict, records)], dtype=object)
        separator, first, header = _layout(text, finder)
        rows = [*islice(_rows(text, separator, strict=True), first, None)]
    except (ValueError, TypeError, csv.Error) as error:
        raise ValueError(f"{path} is not JSON records, or has a stray quote: {error}.") from error
    if long := next((row for row in rows if any(row[len(header) :])), None):
        raise ValueError(f"{path} has more values than columns in {long}. Quote those with {separator!r}.")
    filled = [(row + [""] * len(header))[: len(header)] for row in rows]
    return pd.DataFrame(filled, columns=header, dtype=object)


def _rows(text: str, separator: str, strict: bool = False) -> Iterable[list[str]]:
    stream = io.StringIO(text, newline="")
    rows = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)
    return ([field.strip() for field in row] for row in rows if any(map(str.strip, row)))


def _layout(text: str, finder: _Finder) -> tuple[str, int, list[str]]:
    """The separator, the first row of data, and the columns' names. Titles are narrower than the rows."""
    tables = {x: [*islice(_rows(text[: 2**16], x), _SAMPLE)] or [[""]] for x in "\t;|, "}
    separator = max("\t;|,", key=lambda x: (sum(len(row) > 1 for row in tables[x]), len(tables[x][-1])))
    if len(last := tables[separator][-1]) == 1 and not (finder.places(last) or is_picture(last[0])):
        separator = " "
    rows = tables[separator]
    widths = [max((n + 1 for n, cell in enumerate(row) if cell), default=0) for row in rows]
    top = next(n for n, width in enumerate(widths) if width >= mode(reversed(widths)))
    cells = rows[top][:_SAMPLE]
    is_path = [is_picture(x) or "/" in x.replace("\\", "/") or bool(finder.places([x])) for x in cells]
    are_words = len(cells) > 1 and not any(is_path) and np.isnan(as_numbers(cells[:2])).all()
    are_usual = any(_is_file_heading(x) or bare(x) in LABELS for x in cells)
    are_usual &= not any(map(is_picture, cells))
    if are_words or (are_usual and not is_path[0]) or _is_file_heading(cells[0]):
        return separator, top + 1, rows[top]
    if (width := max(widths[top:])) == 2:
        return separator, top, ["label", "file"] if is_path[:2] == [False, True] else ["file", "label"]
    return separator, top, [f"column {n + 1}" for n in range(width)]


def _likeness(heading: str, values: list[str], finder: _Finder) -> tuple[bool, ...]:
    """How much a column is like one of files, the weightiest sign first. A label of 3 is not the file 3.png."""
    values, is_headed = [value[:1024] for value in values if value] or [""], _is_file_heading(heading)
    is_text = bare(heading) not in LABELS and np.isnan(as_numbers(values)).mean() > 0.5
    is_found = (is_text or is_headed) and bool(finder.places(values))
    is_id = bare(heading).endswith("id")
    by_name = bare(heading) == "file", is_picture(values[-1])
    return is_found, *by_name, is_found and is_text, is_headed and not is_id, is_headed


def _is_file_heading(name: str) -> bool:
    return bool(bare(name) and _FILE.fullmatch(bare(name)))

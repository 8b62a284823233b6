"""The table of scores as a reviewer returns it: with labels, and perhaps sorted, filtered and rounded."""

import lzma
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.data.delimited import sniff
from neuroprofile.data.labels import as_numbers, bare
from neuroprofile.data.streams import read_text
from neuroprofile.data.tables import cell_text, is_parquet, read_parquet
from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.display import counted, listed
from neuroprofile.serving.reviewed import UNLABELLED, label_indices
from neuroprofile.serving.score_files import COMPRESSORS
from neuroprofile.storage.files import legible
from neuroprofile.storage.tables import unescaped

# Only these columns are kept in memory.
_READ_COLUMNS = ("source", "label", "spot_check", "prediction", "unfamiliarity")
_OTHER_COLUMNS = (
    *("class_name", "confidence", "distance", "percentile", "p_value", "flagged", "risk", "novelty"),
    *("accepted", "spot_check_probability"),
)
# A spreadsheet saves TRUE in its user's language.
_TRUE_WORDS = ("true", "1", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
_WHOLE_NUMBER = re.compile(r"(\d+)[.,]00?")  # a row number with the decimals that a spreadsheet gave it
# An unfamiliarity that was rounded to a whole number, or to two digits, is still within these of the true one.
_ABSOLUTE_ROUNDING = 0.5
_RELATIVE_ROUNDING = 0.05
MAX_DIFFERING = 0.01  # of the rows, since another processor may break a near tie the other way


class ReturnedTable(NamedTuple):
    """What a returned table says of each input of the batch. The arrays are (inputs,).

    Attributes:
        is_listed: whether the table has a row for the input.
        labels: `UNLABELLED` where it gives none.
        is_marked: the column spot_check. It gives the sample's size, and never decides who is in the sample.
        predictions, unfamiliarity: NaN where the table has none. They show whether the inputs are the same.
        added_columns: the headings that the reviewer added.
    """

    path: Path
    is_listed: np.ndarray
    labels: np.ndarray
    is_marked: np.ndarray
    predictions: np.ndarray
    unfamiliarity: np.ndarray
    added_columns: list[str]

    def require_same_inputs(self, rows: np.ndarray, scores: RiskScores, sources: Sequence[object]) -> None:
        """Refuse a table of other inputs that have the same names. `rows` are the inputs that got these `scores`."""
        unread = np.setdiff1d(np.flatnonzero(self.is_listed), rows)
        if len(unread):
            raise ValueError(
                f"{self.path} has a row for {listed(repr(sources[row]) for row in unread)}, which cannot be read now. "
                "The spot checks depend on the whole batch, so restore what is missing."
            )
        predictions = self.predictions[rows]
        differs = ~np.isnan(predictions) & (predictions != scores.predictions)
        tolerance = _ABSOLUTE_ROUNDING + _RELATIVE_ROUNDING * np.abs(scores.unfamiliarity)
        differs |= np.abs(self.unfamiliarity[rows] - scores.unfamiliarity) > tolerance
        if differs.sum() > MAX_DIFFERING * self.is_listed.sum():
            raise ValueError(
                f"{self.path} is from other inputs, or from another audit: the prediction or the "
                f"unfamiliarity differs in {differs.sum():,} of its {counted(self.is_listed.sum(), 'row')}, "
                f"first for {sources[rows[differs.argmax()]]!r}. Pass the inputs and the audit that the "
                "table was made from, and edit only its 'label' column."
            )


def read_returned_table(path: Path, sources: Sequence[object], class_names: list[str]) -> ReturnedTable:
    """Read a table, and join it to the inputs that have these `sources`: their files, or their row numbers."""
    cells, headings = _read_cells(path)
    if cells.empty:
        raise ValueError(f"{path} has no rows. Pass the table of scores, with its 'label' column filled in.")
    keys = pd.Index(map(_key, cells["source"]))
    own_keys = pd.Index(map(_key, sources))
    is_foreign = ~keys.isin(own_keys)
    if is_foreign.any():
        raise ValueError(
            f"{path} is from other inputs: {is_foreign.sum():,} of its {counted(len(keys), 'source')} are "
            f"not among the inputs being scored. For example, the table has {keys[is_foreign][0]!r}, and "
            f"the first input is {own_keys[0]!r}. Pass the folder or file that the table was made from, and "
            "remove any row that does not describe an input, such as a total."
        )
    labels = label_indices(cells["label"].to_numpy(object), class_names, keys, str(path))
    labelled = pd.DataFrame({"key": keys, "label": labels})[labels != UNLABELLED].drop_duplicates()
    conflicts = labelled.key[labelled.key.duplicated()]
    if len(conflicts):
        raise ValueError(f"{path} gives {conflicts.iloc[0]!r} two different labels. Keep the right one.")

    by_input = cells.set_axis(keys)[~keys.duplicated()].reindex(index=own_keys, columns=_READ_COLUMNS)
    known_headings = {bare(name) for name in (*_READ_COLUMNS, *_OTHER_COLUMNS, "")}
    return ReturnedTable(
        path=path,
        is_listed=own_keys.isin(keys),
        labels=labelled.set_index("key").label.reindex(own_keys, fill_value=UNLABELLED).to_numpy(int),
        is_marked=np.array([cell_text(cell).lower() in _TRUE_WORDS for cell in by_input["spot_check"]]),
        predictions=as_numbers(map(cell_text, by_input["prediction"])),
        unfamiliarity=as_numbers(map(cell_text, by_input["unfamiliarity"])),
        added_columns=[heading for heading in headings if bare(heading) not in known_headings],
    )


def require_nothing_lost(out: Path | None, returned: ReturnedTable | None, sources: Sequence[object]) -> None:
    """Refuse to replace a file that holds a reviewer's work, unless the new table will hold that too."""
    if out is None or not out.is_file():
        return
    if returned and out.samefile(returned.path):
        if returned.added_columns:
            raise ValueError(
                f"--out {out} would lose the columns that were added to that table: "
                f"{listed(returned.added_columns)}. Choose another file."
            )
        return
    labelled = set()
    with suppress(ValueError):  # it is no table with labels
        cells, _ = _read_cells(out)
        labelled = {_key(source) for source in cells["source"][cells["label"].map(cell_text) != ""]}
    if returned:
        labelled -= {_key(sources[row]) for row in np.flatnonzero(returned.labels != UNLABELLED).tolist()}
    if labelled:
        raise ValueError(
            f"--out {out} holds {counted(len(labelled), 'label')}, which would be lost if it were "
            "overwritten. Pass that file as --labels, or choose another file."
        )


def _key(source: object) -> str:
    """A source in a form that survives a spreadsheet."""
    text = unicodedata.normalize("NFC", legible(cell_text(source)))
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def _read_cells(path: Path) -> tuple[pd.DataFrame, list[str]]:
    """Those of `_READ_COLUMNS` that a table has, and all its headings."""
    if not path.is_file():
        raise ValueError(
            f"{path} is not a file. Pass the table of scores, with its 'label' column filled in."
        )
    if path.suffix.lower() == ".xlsx":
        raise ValueError(f"{path} is a spreadsheet workbook, which cannot be read. Save it as CSV.")
    if is_parquet(path):
        headings = list(read_parquet(path, n_rows=1).cells)
        places = _places(headings, path)
        cells = pd.read_parquet(path, columns=[headings[place] for place in places.values()])
        return cells.set_axis(list(places), axis=1).astype(object), headings

    text = _unpacked_text(path)
    layout = sniff(text, is_header=lambda cells: "source" in map(bare, cells))
    places = _places(layout.header, path)
    columns: dict[str, list[str]] = {name: [] for name in places}
    for line, row in layout.rows(text, path):
        if any(map(str.strip, row[len(layout.header) :])):
            raise ValueError(f"{path} has more values than columns in line {line}. Save it again as CSV.")
        for name, place in places.items():
            # Some programs leave out the blank cells at the end of a row.
            columns[name].append(unescaped(row[place]) if place < len(row) else "")
    return pd.DataFrame(columns, dtype=object), layout.header


def _places(headings: list[str], path: Path) -> dict[str, int]:
    """The position among the `headings` of each of `_READ_COLUMNS` that is there."""
    bare_headings = [bare(heading) for heading in headings]
    for name in ("source", "label"):
        if bare_headings.count(name) != 1:
            raise ValueError(
                f"{path} must have one column named {name}, but its columns are: {listed(headings, 20)}. "
                "Pass the table that --spot-checks wrote, with its 'label' column filled in."
            )
    return {name: bare_headings.index(bare(name)) for name in _READ_COLUMNS if bare(name) in bare_headings}


def _unpacked_text(path: Path) -> str:
    """Also in the compressed formats that `--out` can write, of which `read_text` knows only gzip."""
    suffix = path.suffix.lower()
    if suffix not in COMPRESSORS or suffix == ".gz":
        return read_text(path)
    with tempfile.TemporaryDirectory() as folder:
        unpacked = Path(folder, path.stem)
        with COMPRESSORS[suffix](path) as packed, unpacked.open("wb") as plain:
            try:
                shutil.copyfileobj(packed, plain)
            except (EOFError, OSError, lzma.LZMAError) as error:
                raise ValueError(f"{path} cannot be unpacked ({error}). Copy it again.") from error
        return read_text(unpacked)

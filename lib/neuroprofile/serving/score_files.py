"""Writing a table of scores a batch at a time, in the format that its file name promises."""

import bz2
import gzip
import lzma
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from neuroprofile.checks import needing
from neuroprofile.storage.files import legible, writing, written_whole
from neuroprofile.storage.tables import csv_text

WriteBatch = Callable[[pd.DataFrame], None]

COMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_PARQUET_SUFFIXES = {".parquet", ".parq", ".pq"}
# A reader would take a file with one of these suffixes for something other than CSV.
_OTHER_SUFFIXES = {
    *(".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".xml", ".html", ".yaml", ".yml", ".md"),
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    *(".feather", ".arrow", ".ipc", ".orc", ".avro", ".db", ".sqlite", ".sqlite3", ".duckdb"),
    *(".npy", ".npz", ".h5", ".hdf", ".hdf5", ".pkl", ".pickle", ".pt", ".mat", ".dta", ".rds"),
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".zst", ".zstd", ".lz4", ".lzma", ".br", ".gzip", ".snappy"),
}
# A few megabytes of scores. A row group for every batch would make the file's index grow in memory.
ROWS_PER_GROUP = 50_000


def table_writer(path: Path | None) -> AbstractContextManager[WriteBatch]:
    """A context that yields a function to call with each batch of rows. The file appears when the context ends.

    Without a `path`, CSV goes to the standard output. A name whose format cannot be written is refused by this
    call, before the context is entered.
    """
    if path is None:
        return _csv_on_standard_output()
    suffix = path.suffix.lower()
    if suffix in _PARQUET_SUFFIXES:
        with needing("parquet"):
            import pyarrow.parquet  # noqa: F401
        return _parquet_file(path)
    content_suffix = Path(path.stem).suffix.lower() if suffix in COMPRESSORS else suffix
    if content_suffix in _OTHER_SUFFIXES | _PARQUET_SUFFIXES:
        raise ValueError(
            f"Scores cannot be written to {path.name}, because its format is not supported. End the name "
            "with .csv, .csv.gz, .csv.bz2, .csv.xz or .parquet."
        )
    return _csv_file(path, COMPRESSORS.get(suffix, open))


class _CsvWriter:
    """Writes the header with the first batch. `name` is what an error calls the stream."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._needs_header = True

    def write(self, batch: pd.DataFrame) -> None:
        with writing(self._name):
            print(csv_text(batch, header=self._needs_header), end="", file=self._stream, flush=True)
        self._needs_header = False


@contextmanager
def _csv_on_standard_output() -> Iterator[WriteBatch]:
    yield _CsvWriter(sys.stdout, "The standard output").write


@contextmanager
def _csv_file(path: Path, open_file: Callable[..., Any]) -> Iterator[WriteBatch]:
    with written_whole(path) as scratch, open_file(scratch, "wt", encoding="utf-8", newline="") as stream:
        yield _CsvWriter(stream, str(path)).write


class _ParquetWriter:
    """Gathers batches into row groups. The first group fixes the types of the columns."""

    def __init__(self, open_writer: Callable[[Any], Any]) -> None:
        self._open_writer = open_writer
        self._writer: Any = None
        self._batches: list[pd.DataFrame] = []
        self._n_rows = 0

    def write(self, batch: pd.DataFrame) -> None:
        self._batches.append(batch)
        self._n_rows += len(batch)
        if self._n_rows >= ROWS_PER_GROUP:
            self.flush()

    def flush(self) -> None:
        """Write the gathered batches as one row group."""
        import pyarrow

        if not self._batches:
            return
        rows = pd.concat(self._batches, ignore_index=True)
        # Parquet holds only UTF-8, and a file name need not be that.
        for name in rows.columns:
            if pd.api.types.is_string_dtype(rows[name]):
                rows[name] = rows[name].map(legible)
        group = pyarrow.Table.from_pandas(rows, preserve_index=False)
        if self._writer is None:
            self._writer = self._open_writer(group.schema)
        self._writer.write_table(group.cast(self._writer.schema))
        self._batches = []
        self._n_rows = 0

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


@contextmanager
def _parquet_file(path: Path) -> Iterator[WriteBatch]:
    """The `table_writer` for Parquet."""
    import pyarrow.parquet

    with written_whole(path) as scratch, scratch.open("wb") as stream:
        writer = _ParquetWriter(partial(pyarrow.parquet.ParquetWriter, stream))
        try:
            yield writer.write
            writer.flush()
        finally:
            writer.close()

"""Files that appear whole or not at all: JSON, CSV tables that are safe in a spreadsheet, and array archives."""

import csv
import hashlib
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock
from numpy.lib import NumpyVersion

# Text that already starts with apostrophes gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r\n]")
# Later versions read floats exactly unasked, and warn of the option.
_EXACT_FLOATS = {"float_precision": "round_trip"} if NumpyVersion(pd.__version__) < "3.1.0" else {}
_NAMES = [f"{column}_name" for column in ("class", "label", "prediction", "taken_for", "likelier")]
_NAMES += ["file", "match_file", "match_label_name", "how", "change", "column", "slice"]

PathLike = str | os.PathLike[str]
MAX_ARCHIVE_BYTES = 32 * 2**30
_ZIP_END = 22  # bytes of the record that ends an archive without a comment


class NotWritten(OSError):
    """Names the file, as the system's own error for a full disk does not."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def legible(name: str) -> str:
    """A file's name as text. Bytes that are not UTF-8 are spelt out, as in caf\\xe9.png."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (NotWritten, BrokenPipeError):
        raise
    except OSError as error:
        raise NotWritten(f"{path} cannot be written: {error.strerror or error}.") from error


@contextmanager
def written_whole(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends without an error."""
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Name a file to write.")
    if target.exists() and not target.is_file():  # a pipe or a device, which must not be replaced
        with writing(path):
            yield target
        return
    target = target.resolve()  # through a link, not over it
    with writing(path), scratch_folder(target.parent) as folder:
        scratch = folder / target.name  # the same name, because writers choose their format by it
        yield scratch
        scratch.replace(target)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, for files that will be renamed into place. It ends with the block.

    The folder is locked while it is in use, and the system frees the lock of a killed process. So a scratch
    folder whose lock is free has been abandoned, and the next call for the same `parent` removes it.
    """
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_scratch(parent)
    folder = parent / f".neuroprofile-{uuid.uuid4().hex}.partial"
    with _owning_scratch(folder):  # locked before it exists, so that it never looks abandoned
        folder.mkdir()
        yield folder


def _remove_abandoned_scratch(parent: Path) -> None:
    for folder in parent.glob(".neuroprofile-*.partial"):
        # A folder that is in use raises a timeout, and another user's a permission error. Both are left alone.
        with suppress(OSError), _owning_scratch(folder):
            pass


@contextmanager
def _owning_scratch(folder: Path) -> Iterator[None]:
    """Hold a scratch folder's lock, without waiting for it. Afterwards remove the folder and the lock file."""
    lock_file = folder.with_suffix(".lock")
    lock = FileLock(lock_file)
    lock.acquire(timeout=0)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            lock_file.unlink()


def mapped_file(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """A new .npy file of float32, to fill a batch at a time."""
    with writing(path):
        path.unlink(missing_ok=True)  # an earlier one may still be mapped
        array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
        if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some later write
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array


def write_text(path: PathLike, text: str) -> None:
    with written_whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(path: PathLike, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: it is not valid JSON ({error}).") from error


def deeper(folder: Path, above: tuple[Path, ...]) -> tuple[Path, ...]:
    """The folders that a walk is in, once it has entered this one. A link back to any of them is refused."""
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):
        raise ValueError(f"{folder} is a link to {real}, which holds it: a loop. Remove the link.")
    return (*above, real)


def hash_of(*parts: Any) -> str:
    """SHA-256 of plain values: anything that JSON holds, and other objects by their repr."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def digest(path: Path, above: tuple[Path, ...] = ()) -> str:
    """SHA-256 of a file, or of the names and contents of a folder's visible files."""
    if not path.is_dir():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    total, above = hashlib.sha256(), deeper(path, above)
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if not child.name.startswith((".", "__pycache__")):
            total.update(os.fsencode(child.name) + digest(child, above).encode())
    return total.hexdigest()


def save_archive(path: PathLike, kind: str, version: int, arrays: Mapping[str, Any]) -> None:
    """Write arrays as a compressed .npz that names its kind and format version."""
    with written_whole(path) as scratch, scratch.open("wb") as stream:
        content = {"format": kind, "format_version": version, **arrays}
        np.savez_compressed(stream, allow_pickle=False, **content)


def require_readable(path: PathLike, stated: int, newest: int) -> None:
    if stated > newest:
        raise ValueError(f"{path} has format version {stated}, and we read {newest}. Upgrade neuroprofile.")


@contextmanager
def opened_archive(path: PathLike, kind: str, version: int) -> Iterator[Mapping[str, np.ndarray]]:
    """Yield the arrays of a `save_archive` file. One that the block finds missing is reported as damage."""
    if not Path(path).is_file():
        raise ValueError(f"{path} does not exist: expected a {kind} file.")
    try:
        arrays = _arrays_in(Path(path))
    except MemoryError:
        raise
    except Exception as error:  # one flipped bit can make zipfile or NumPy raise almost any kind
        raise ValueError(f"{path} cannot be read as a {kind} file: {str(error) or repr(error)}.") from error
    if str(arrays.get("format")) != kind:
        raise ValueError(f"{path} is not a {kind} file (its format is {arrays.get('format', 'not stated')}).")
    try:
        require_readable(path, int(arrays["format_version"]), version)
        yield arrays
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks the array {error}.") from error


def _arrays_in(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
            raise ValueError(f"it unpacks to over {MAX_ARCHIVE_BYTES >> 30} GiB")
        # Damage to the directory can hide members, and zipfile does not count them.
        file.seek(-_ZIP_END, os.SEEK_END)
        end = file.read()
        if end.startswith(b"PK\5\6") and int.from_bytes(end[10:12], "little") != min(len(members), 0xFFFF):
            raise ValueError("its list of arrays is damaged")
        for member in members:
            with archive.open(member) as stream:
                name = member.filename.removesuffix(".npy")
                arrays[name] = np.lib.format.read_array(stream, allow_pickle=False)
                stream.read()  # only its end brings the checksum
    return arrays


def fields_of(record: Any, prefix: str) -> dict[str, np.ndarray]:
    """A named tuple of arrays, for `save_archive`."""
    return {f"{prefix}_{name}": values for name, values in record._asdict().items()}


def fields_from(stored: Mapping[str, np.ndarray], kind: Any, prefix: str) -> Any:
    return kind(*(stored[f"{prefix}_{name}"] for name in kind._fields))


def csv_text(table: pd.DataFrame, *, header: bool = True) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe, which `read_table` takes off."""
    guarded = _on_text(table, lambda text: legible(f"'{text}" if _FORMULA.match(text) else text))
    # The shortest digits of a float32 would be read back as another float64.
    guarded = guarded.astype(dict.fromkeys(guarded.select_dtypes("float32").columns, float))
    options = {"index": False, "header": header, "lineterminator": "\n"}
    text = guarded.to_csv(**options)
    # Before Python 3.13 the csv module leaves a carriage return unquoted, where it ends the row.
    return guarded.to_csv(**options, quoting=csv.QUOTE_NONNUMERIC) if "\r" in text else text


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_text(path, csv_text(table))


def read_table(path: Path) -> pd.DataFrame:
    # Only an empty cell is missing: a class may be called "NA" or "007".
    options = {"keep_default_na": False, "na_values": [""]} | _EXACT_FLOATS
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(_NAMES, str), **options)
    except ValueError as error:
        raise ValueError(f"{path} is empty or damaged: {error}") from error
    return _on_text(table, lambda text: text[1:] if text.startswith("'") and _FORMULA.match(text) else text)


def _on_text(table: pd.DataFrame, change: Any) -> pd.DataFrame:
    result = table.copy()
    for name in table.columns:
        if not pd.api.types.is_numeric_dtype(table[name]):
            words = {word: change(word) for word in table[name].unique() if isinstance(word, str)}
            if any(word != new for word, new in words.items()):
                result[name] = table[name].map(lambda value, words=words: words.get(value, value))
    return result

"""Array archives: .npz files that name their kind and format version."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.storage.files import PathLike, written_whole

# Far above any file that we write. A small hostile file could otherwise unpack until memory runs out.
MAX_ARCHIVE_BYTES = 32 * 2**30
# The ZIP format's "end of central directory" record, which ends an archive that has no comment.
_END_RECORD_BYTES = 22
_END_RECORD_SIGNATURE = b"PK\5\6"
_END_RECORD_COUNT = slice(10, 12)  # the bytes that hold the number of members
_MAX_COUNT = 0xFFFF  # which those two bytes hold for any larger archive


def save_archive(path: PathLike, kind: str, version: int, arrays: Mapping[str, Any]) -> None:
    """Write arrays as a compressed .npz that names its kind and format version."""
    with written_whole(path) as scratch, scratch.open("wb") as stream:
        content = {"format": kind, "format_version": version, **arrays}
        np.savez_compressed(stream, allow_pickle=False, **content)


def require_readable(path: PathLike, stated: int, newest: int) -> None:
    """Refuse a file whose format version is newer than the `newest` that this release knows."""
    if stated > newest:
        raise ValueError(
            f"{path} has format version {stated}, but this release reads only versions up to {newest}. "
            "Upgrade neuroprofile."
        )


@contextmanager
def opened_archive(path: PathLike, kind: str, version: int) -> Iterator[Mapping[str, np.ndarray]]:
    """Yield the arrays of a `save_archive` file of this `kind`, whose format version is at most `version`.

    If the block asks for an array that the file lacks, the file is reported as damaged.
    """
    arrays = arrays_in(path, f"a {kind} file")
    if str(arrays.get("format")) != kind:
        raise ValueError(f"{path} is not a {kind} file (its format is {arrays.get('format', 'not stated')}).")
    try:
        require_readable(path, int(arrays["format_version"]), version)
        yield arrays
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks the array {error}.") from error


def arrays_in(path: PathLike, expected: str) -> dict[str, np.ndarray]:
    """Every array of an .npz file. `expected` says in a message what the file should have been."""
    if not Path(path).is_file():
        raise ValueError(f"{path} does not exist: expected {expected}.")
    try:
        return _verified_arrays(Path(path))
    except MemoryError:
        raise
    except Exception as error:  # one flipped bit can make zipfile or NumPy raise almost any kind
        raise ValueError(f"{path} cannot be read as {expected}: {str(error) or repr(error)}.") from error


def _verified_arrays(path: Path) -> dict[str, np.ndarray]:
    """Unlike `np.load`, this verifies the checksum of each."""
    arrays = {}
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
            raise ValueError(f"it unpacks to over {MAX_ARCHIVE_BYTES >> 30} GiB")
        # Damage to the directory can hide members, and zipfile does not count them.
        file.seek(-_END_RECORD_BYTES, os.SEEK_END)
        end_record = file.read()
        stated_count = int.from_bytes(end_record[_END_RECORD_COUNT], "little")
        if end_record.startswith(_END_RECORD_SIGNATURE) and stated_count != min(len(members), _MAX_COUNT):
            raise ValueError("its list of arrays is damaged")
        for member in members:
            with archive.open(member) as stream:
                name = member.filename.removesuffix(".npy")
                arrays[name] = np.lib.format.read_array(stream, allow_pickle=False)
                stream.read()  # zipfile compares the checksum only at a member's end
    return arrays


def fields_of(record: Any, prefix: str) -> dict[str, np.ndarray]:
    """The arrays of a named tuple, for `save_archive`, each named `prefix`_field."""
    return {f"{prefix}_{name}": values for name, values in record._asdict().items()}


def fields_from(stored: Mapping[str, np.ndarray], kind: Any, prefix: str) -> Any:
    """The inverse of `fields_of`. `kind` is the class of the named tuple."""
    return kind(*(stored[f"{prefix}_{name}"] for name in kind._fields))

"""Files of arrays: IDX (the format of MNIST), .npy and .npz."""

import io
import math
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from neuroprofile.data.label_files import INPUTS_WORD, labels_among, labels_beside
from neuroprofile.data.streams import check_unpacked_size, first_bytes, unzipped
from neuroprofile.storage import mapped
from neuroprofile.storage.files import writing

# An IDX file begins with one of these, which gives its type. Then come the number of axes in one byte, the length of
# each axis in four, and the values. All are big-endian.
_IDX_TYPES = {
    b"\0\0\x08": "u1",
    b"\0\0\x09": "i1",
    b"\0\0\x0b": ">i2",
    b"\0\0\x0c": ">i4",
    b"\0\0\x0d": ">f4",
    b"\0\0\x0e": ">f8",
}
# How a .npy file, a zip and an empty zip begin. An .npz file is a zip of .npy files.
_NUMPY_SIGNATURES = (b"\x93NUMPY", b"PK\3\4", b"PK\5\6")
# An IDX file is unpacked in such blocks, so that memory grows with what it holds and not with what its header claims.
_BLOCK_BYTES = 4 * 2**20


def is_array_file(path: Path) -> bool:
    return first_bytes(path).startswith((*_NUMPY_SIGNATURES, *_IDX_TYPES))


def read_arrays(path: Path, lazy: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
    """The inputs in an IDX, .npy or .npz file, with the labels from that file or from the one beside it."""
    inputs, labels = _read(path, lazy)
    if labels is None:
        label_file = labels_beside(path)
        if label_file:
            labels, _ = _read(label_file, lazy=False)
    return inputs, labels


def first_rows(path: Path, count: int) -> np.ndarray | None:
    """The first rows of a file's main array if that has two axes, and otherwise None. The rest is not unpacked."""
    if first_bytes(path)[:3] in _IDX_TYPES:
        return None
    loaded = np.load(path, mmap_mode="r")
    if isinstance(loaded, np.ndarray):
        return loaded[:count] if loaded.ndim == 2 else None
    with loaded as archive, archive.zip.open(f"{_choose_keys(list(archive), path)[0]}.npy") as member:
        version = npy.read_magic(member)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_by_column, dtype = read_header(member)
        if len(shape) != 2:
            return None
        count = min(count, shape[0])
        if not is_by_column:
            return np.frombuffer(member.read(count * shape[1] * dtype.itemsize), dtype).reshape(count, -1)
        columns = []
        for _ in range(shape[1]):
            columns.append(np.frombuffer(member.read(count * dtype.itemsize), dtype))
            member.seek((shape[0] - count) * dtype.itemsize, io.SEEK_CUR)
        return np.column_stack(columns)


def read_idx(path: Path, lazy: bool = False) -> np.ndarray:
    """The array in an IDX file, gzipped or not. With `lazy`, a large one is unpacked to a temporary file."""
    start = first_bytes(path)
    try:
        dtype = np.dtype(_IDX_TYPES[start[:3]])
        shape = struct.unpack_from(f">{start[3]}I", start, 4)
    except (LookupError, struct.error):
        raise ValueError(f"{path} does not begin with an IDX header. Download or save it again.") from None
    promised = math.prod(shape) * dtype.itemsize
    check_unpacked_size(path, promised)

    to_disk = lazy and promised > mapped.LARGE_BYTES
    with unzipped(path) as stream, tempfile.TemporaryFile() if to_disk else io.BytesIO() as content:
        stream.read(4 + 4 * len(shape))  # the header
        while block := stream.read(_BLOCK_BYTES):
            with writing(f"A temporary file in {tempfile.gettempdir()}"):
                content.write(block)
            if content.tell() > promised:
                break
        if content.tell() != promised or not promised:
            held = "more" if content.tell() > promised else f"only {content.tell():,}"
            raise ValueError(
                f"The header of {path} states {promised:,} bytes, but the file holds {held}. Copy it again."
            )
        content.seek(0)
        if to_disk:
            return np.memmap(content, dtype, "r", shape=shape)
        return np.frombuffer(content.read(), dtype).reshape(shape).copy()


def _read(path: Path, lazy: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """A file's main array, and the labels if it holds them too."""
    if first_bytes(path)[:3] in _IDX_TYPES:
        return read_idx(path, lazy), None
    with _explaining_damage(path):
        loaded = np.load(path, mmap_mode="r")
    if isinstance(loaded, np.ndarray):
        return loaded, None

    with loaded as archive:
        sizes = {member.filename: member.file_size for member in archive.zip.infolist()}
        check_unpacked_size(path, sum(sizes.values()))
        inputs_key, labels_key = _choose_keys([key for key in archive if f"{key}.npy" in sizes], path)
        member = f"{inputs_key}.npy"
        with _explaining_damage(path):
            labels = archive[labels_key] if labels_key else None
            if not lazy or sizes[member] <= mapped.LARGE_BYTES:
                return archive[inputs_key], labels
            # The mapping stays valid after the file is deleted.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                return np.load(archive.zip.extract(member, folder), mmap_mode="r"), labels


def _choose_keys(keys: list[str], path: Path) -> tuple[str, str | None]:
    """The names of the inputs and of the labels, among the arrays of an .npz file."""
    if not keys:
        raise ValueError(
            f"{path} is a zip archive without NumPy arrays. Unpack it, or if it is a spreadsheet, save it as CSV."
        )
    if len(keys) == 1:
        return keys[0], None
    if keys == ["arr_0", "arr_1"]:  # from np.savez(name, inputs, labels)
        return "arr_0", "arr_1"
    inputs = [key for key in keys if key.lower() in ("x", "images")]
    inputs = inputs or [key for key in keys if INPUTS_WORD.search(key.lower())]
    inputs = inputs or [key for key in keys if key.lower() == "rows"]
    if len(inputs) != 1:
        raise ValueError(
            f"{path} holds the arrays {', '.join(keys[:20])}, and it is not clear which are the inputs. "
            "Save each set in a file of its own: np.savez(name, x=inputs, y=labels)."
        )
    usual_labels = (key for key in keys if key.lower().removesuffix("s") in ("y", "label", "target"))
    return inputs[0], labels_among(inputs[0], keys) or next(usual_labels, None)


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    """NumPy parses a file's header as Python source, so a damaged one raises errors of all kinds."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} cannot be read ({error}). It may be truncated, gzipped or too large, or hold an object "
            "array, whose loading could run code. Save it again, with the inputs as one numeric array and "
            "any text labels converted with .astype(str)."
        ) from error

"""Images and labels from files of arrays: IDX, .npy and .npz."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from neuroprofile.data import limits, on_disk
from neuroprofile.data.idx import is_idx, read_idx
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.labels import encode_labels, listed
from neuroprofile.data.layout import Shape, arrange
from neuroprofile.data.pairing import LABEL_WORDS, labels_among, labels_beside, names_images
from neuroprofile.data.pixels import as_pixels, pixels_on_disk
from neuroprofile.data.streams import first_bytes, is_gzipped

_NPY, _ZIP = b"\x93NUMPY", b"PK"
# NumPy parses a file's header as Python source, so damage there raises all sorts.
_DAMAGE = (ValueError, EOFError, OverflowError, SyntaxError, TypeError, tokenize.TokenError)


def is_array_file(start: bytes) -> bool:
    return is_idx(start) or start.startswith((_NPY, _ZIP + b"\3\4", _ZIP + b"\5\6"))


def load_array_file(path: Path, class_names: list[str] | None, shape: Shape | None, lazy: bool) -> ImageSet:
    values, found_labels = _read(path, lazy)
    images = arrange(values, path, shape)
    limits.check_image_size(path, *images.shape[1:3])
    labels_path, labels = path, None
    if found_labels is None and (beside := labels_beside(path)) is not None:
        labels_path, found_labels = beside, _read(beside)[0]
    if found_labels is not None:
        if found_labels.shape[:1] != (len(images),):
            raise ValueError(
                f"{path} has {len(images):,} images, but the labels in {labels_path.name} have the shape "
                f"{found_labels.shape}. Save one label for each image."
            )
        labels, class_names = encode_labels(found_labels, class_names, labels_path)
    convert = pixels_on_disk if lazy and on_disk.is_large_and_mapped(images) else as_pixels
    return ImageSet(convert(images, path), labels, class_names)


def _read(path: Path, lazy: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
    """A file's main array, and the labels if it holds them too. With `lazy`, a large one is unpacked to disk."""
    start = first_bytes(path)
    if not start.startswith((_NPY, _ZIP)):
        return read_idx(path, lazy), None
    if is_gzipped(path):
        raise ValueError(f"{path} is a gzipped NumPy file. Unzip it first.")
    if start.startswith(_ZIP):
        return _read_npz(path, lazy)
    with _explained(path):
        return np.load(path, mmap_mode="r", allow_pickle=False), None


def _read_npz(path: Path, lazy: bool) -> tuple[np.ndarray, np.ndarray | None]:
    with _explained(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    limits.check_unpacked_size(path, sum(member.file_size for member in members))
    keys = [member.filename.removesuffix(".npy") for member in members if member.filename.endswith(".npy")]
    images_key, labels_key = _choose_keys(keys, path)
    with _explained(path), np.load(path, allow_pickle=False) as arrays:
        labels = None if labels_key is None else np.asarray(arrays[labels_key])
        if lazy and arrays.zip.getinfo(f"{images_key}.npy").file_size > on_disk.LARGE_BYTES:
            with arrays.zip.open(f"{images_key}.npy") as stream:
                return on_disk.unpacked_npy(stream), labels
        return np.asarray(arrays[images_key]), labels


def _choose_keys(keys: list[str], path: Path) -> tuple[str, str | None]:
    if not keys:
        raise ValueError(
            f"{path} is a zip archive without NumPy arrays. Unpack zipped pictures and name their folder; "
            "save a spreadsheet as CSV."
        )
    if len(keys) == 1:
        return keys[0], None
    if sorted(keys) == ["arr_0", "arr_1"]:
        return "arr_0", "arr_1"
    candidates = [key for key in keys if key.lower() in ("x", "images")] or list(filter(names_images, keys))
    if len(candidates) != 1:
        raise ValueError(
            f"{path} holds the arrays {listed(keys)}, and it is not clear which are the images to read. Save "
            "each set in a file of its own: np.savez('train.npz', x=images, y=labels)."
        )
    plainly_named = next((key for key in keys if key.lower() in LABEL_WORDS), None)
    return candidates[0], labels_among(candidates[0], keys) or plainly_named


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise ValueError(
            f"{path} needs more memory than is free, or else its header is damaged ({error})."
        ) from error
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        if "object" in str(error).lower() and isinstance(error, ValueError):
            raise ValueError(
                f"{path} holds an object array, which is refused because loading one can run code. Save "
                "images of one size as numbers, and text labels with .astype(str)."
            ) from error
        raise ValueError(f"{path} is cut short or damaged ({error}). Save or copy it again.") from error

"""How large an input may be. The limits lie well above real use, and docs/image-files.md states them."""

import gzip
import io
import math
import mmap
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import numpy as np

from neuroprofile.arrays import Array, Made, batches, require_finite
from neuroprofile.data.dataset import ImageSet
from neuroprofile.data.labels import (
    LABEL_WORDS,
    encode_labels,
    labels_among,
    labels_beside,
    names_images,
    quoted,
)
from neuroprofile.files import writing

MAX_FILE_BYTES = 256 * 2**30
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_IMAGE_PIXELS = 2**27
MAX_LINE_BYTES = 64 * 2**20
MAX_CLASSES = 1_000_000


def check_file_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is {size / 2**30:,.0f} GiB, over the limit of {MAX_FILE_BYTES >> 30} GiB for a file. "
            "Use a sample of the images."
        )


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Use fewer or smaller "
            "images, or a plain .npy file of uint8 or float32, which stays on disk."
        )


def check_image_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_IMAGE_PIXELS:
        raise too_many_pixels(path)


def too_many_pixels(path: Path) -> ValueError:
    return ValueError(f"{path}: an image is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")


BLOCK_BYTES = 2**22


def is_gzipped(path: Path) -> bool:
    """By content, not by name: browsers unpack a download and leave its .gz in place."""
    with path.open("rb") as stream:
        return stream.read(2) == b"\x1f\x8b"


@contextmanager
def unzipped(path: Path) -> Iterator[BinaryIO]:
    check_file_size(path)
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as stream:
            yield cast(BinaryIO, stream)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is cut short or damaged ({error}). Download or copy it again.") from error


def estimated_unzipped_size(path: Path) -> int:
    """From how well the file's start is packed, since gzip records the size only modulo 4 GiB."""
    size = path.stat().st_size
    if not is_gzipped(path):
        return size
    with path.open("rb") as stream:
        packed = stream.read(2**16)
    try:
        return size * len(zlib.decompressobj(wbits=31).decompress(packed)) // len(packed)
    except zlib.error:  # reading the file will report the damage
        return size


def first_bytes(path: Path) -> bytes:
    """Enough of the unzipped file to tell its format."""
    with unzipped(path) as stream:
        start = stream.read(512)
    if not start:
        raise ValueError(f"{path} is empty. Download or save it again.")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise ValueError(f"{path} is a web page, not data: its download probably failed. Download it again.")
    return start


LARGE_BYTES = 2**26


class OnDisk(Made):
    """A read-only mapped array as `dtype`. The pages that a batch touched are given back, so memory stays flat."""

    def __init__(self, mapped: np.ndarray, dtype: Any) -> None:
        super().__init__(mapped.shape, dtype)
        self._mapped = mapped

    def _make(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            batch = np.asarray(self._mapped[rows], self.dtype)
        if hasattr(mmap, "MADV_DONTNEED") and (mapping := mapping_of(self._mapped)):
            mapping.madvise(mmap.MADV_DONTNEED)
        return batch


def mapping_of(array: Any) -> mmap.mmap | None:
    while array is not None and not isinstance(array, mmap.mmap):
        array = getattr(array, "base", None)
    return array


def is_large_and_mapped(array: np.ndarray) -> bool:
    return array.nbytes > LARGE_BYTES and mapping_of(array) is not None


def unpacked_npy(stream: IO[bytes]) -> np.ndarray:
    """A member of an archive, mapped from a temporary file that lasts as long as the array."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with writing(path := Path(folder, "unpacked.npy")), path.open("wb") as file:
            shutil.copyfileobj(stream, file)
        return np.load(path, mmap_mode="r", allow_pickle=False)


def mapped_images(path: Path) -> Array:
    mapped = np.load(path, mmap_mode="r")
    return OnDisk(mapped, mapped.dtype) if is_large_and_mapped(mapped) else mapped


def as_pixels(values: np.ndarray, path: Path) -> np.ndarray:
    """uint8 for whole numbers in 0..255, else float32. An array that already has that type is not copied."""
    dtype = _pixel_type(values, path)
    if values.dtype == dtype:
        return values
    check_unpacked_size(path, values.size * dtype.itemsize)
    return np.array(values, dtype=dtype, order="C")


def pixels_on_disk(mapped: np.ndarray, path: Path) -> OnDisk:
    """The same, converted a batch at a time."""
    return OnDisk(mapped, _pixel_type(OnDisk(mapped, mapped.dtype), path))


def _pixel_type(values: Array, path: Path) -> np.dtype:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{path} holds values of type {values.dtype}. Save the pixels as plain numbers.")
    all_bytes = True
    for rows in batches(values.shape) if values.dtype != np.uint8 else ():
        batch = np.asarray(values[rows])
        all_bytes = all_bytes and _are_bytes(batch)
        if not all_bytes:
            require_finite(as_float32(batch), f"The pixels of {path}", rows.start)
    return np.dtype(np.uint8 if all_bytes else np.float32)


def as_float32(values: np.ndarray) -> np.ndarray:
    """A value too large for float32 becomes infinite, for the caller to report."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def _are_bytes(batch: np.ndarray) -> bool:
    in_range = batch.min() >= 0 and batch.max() <= 255
    return bool(in_range and (batch.dtype.kind != "f" or (batch == np.rint(batch)).all()))


Shape = tuple[int, ...]

MAX_CHANNELS = 4
GIVE_SHAPE = "Give `shape` (on the command line: --set image_shape=H,W,C)."

# In photographs the right reading of a flat colour row is about half as rough as the wrong one.
_DECISIVE_ROUGHNESS = 0.7
_FEWEST_VALUES_TO_JUDGE = 500


class ShapeNeeded(ValueError):
    """The images can be read in more than one way, and giving `shape` would settle it."""


def checked_shape(shape: Sequence[int] | None) -> Shape | None:
    if shape is None:
        return None
    lengths = np.asarray(shape)
    if lengths.shape not in ((2,), (3,)) or lengths.dtype.kind not in "iu" or lengths.min() < 1:
        raise ValueError(
            f"shape must be (height, width) or (height, width, channels) in positive whole numbers, "
            f"not {shape!r}."
        )
    return tuple(lengths.tolist())


def folded_shape(count: int, shape: Shape | None) -> Shape | None:
    """The (height, width, channels) that a flat row of `count` values makes, if any."""
    if shape is None:
        grey, colour = math.isqrt(count), math.isqrt(count // 3)
        options: list[Shape] = [(grey, grey, 1), (colour, colour, 3)]
        options = [option for option in options if option[0] > 1]
    else:
        options = [shape] if len(shape) == 3 else [(*shape, depth + 1) for depth in range(MAX_CHANNELS)]
    return next((option for option in options if math.prod(option) == count), None)


def unfoldable(path: Path, count: int, shape: Shape | None) -> ValueError:
    if shape is None:
        return ShapeNeeded(f"{path} has rows of {count} values, which make no square image. {GIVE_SHAPE}")
    return ValueError(f"{path} has rows of {count} values, which do not fit the shape {shape}. Correct it.")


def arrange(array: np.ndarray, path: Path, shape: Shape | None, *, interleaved: bool = False) -> np.ndarray:
    """`interleaved` says that flat colour rows are known to run pixel by pixel, not plane by plane."""
    if not 2 <= array.ndim <= 4 or array.size == 0:
        raise ValueError(
            f"{path} holds an array of shape {array.shape}, not images. Name the file with the images: "
            "(n, height, width), with channels first or last, or one flat row each."
        )
    is_one_image = shape is not None and _fits((*array.shape, 1), shape) and shape[0] > 1
    if array.ndim == 2 and not is_one_image:
        return _fold(array, path, shape, interleaved)
    if shape is not None:
        return _fit(array, path, shape)
    if array.ndim == 4:
        return _channels_last(array, path)
    if array.shape[2] in (1, 3, 4) and array.shape[1] > 4 * array.shape[2]:
        raise ShapeNeeded(
            f"{path} holds an array of shape {array.shape}, whose last axis could be the width or the "
            f"channels. {GIVE_SHAPE}"
        )
    return array[..., None]


def _fits(found: Shape, shape: Shape) -> bool:
    return found[: len(shape)] == shape


def _fit(array: np.ndarray, path: Path, shape: Shape) -> np.ndarray:
    if array.ndim == 2:
        readings = [array[None, ..., None]]
    elif array.ndim == 3:
        readings = [array[..., None], array[None], np.moveaxis(array, 0, -1)[None]]
        if array.shape[1] == shape[0] * shape[1]:
            readings.append(array.reshape(len(array), *shape[:2], -1))
    else:
        readings = [array, np.moveaxis(array, 1, -1)]
    for images in readings:
        if _fits(images.shape[1:], shape):
            return images
    raise ValueError(
        f"{path} holds an array of shape {array.shape}, which does not fit the shape {shape}. Correct the "
        "shape, or resize the images: only picture files are resized on loading."
    )


def _channels_last(array: np.ndarray, path: Path) -> np.ndarray:
    readings = [images for images in (array, np.moveaxis(array, 1, -1)) if images.shape[3] <= MAX_CHANNELS]
    if len(readings) == 2:
        readings = [images for images in readings if images.shape[1] == images.shape[2]]
    if len(readings) != 1:
        raise ShapeNeeded(
            f"{path} holds an array of shape {array.shape}, whose channels could be first or last. "
            f"{GIVE_SHAPE}"
        )
    return readings[0]


def _fold(rows: np.ndarray, path: Path, shape: Shape | None, interleaved: bool) -> np.ndarray:
    folded = folded_shape(rows.shape[1], shape)
    if folded is None:
        raise unfoldable(path, rows.shape[1], shape)
    height, width, channels = folded
    by_pixel = rows.reshape(-1, height, width, channels)
    if channels == 1 or interleaved:
        return by_pixel
    by_plane = np.moveaxis(rows.reshape(-1, channels, height, width), 1, -1)
    if (natural := _clearly_natural(by_pixel, by_plane)) is not None:
        return natural
    if shape is None:
        raise ShapeNeeded(
            f"{path} has rows of {height} x {width} colour images, which could be interleaved (RGBRGB...) or "
            f"planar (RR...GG...BB...). {GIVE_SHAPE} They are then read as interleaved; save planar images "
            "as an array of shape (n, 3, height, width)."
        )
    return by_pixel


def _clearly_natural(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """The one of two readings that looks like pictures, if the difference is beyond doubt."""
    rows = next(batches(first.shape, 2**18))
    samples = [images[rows].astype(np.float64) for images in (first, second)]
    if samples[0].size < _FEWEST_VALUES_TO_JUDGE or not np.isfinite(samples[0]).all():
        return None
    # Grey pictures stored in colour look smooth either way, but only one reading has equal channels.
    grey = [bool((sample == sample[..., :1]).all()) for sample in samples]
    if grey[0] != grey[1]:
        return first if grey[0] else second
    roughness = [sum(np.abs(np.diff(sample, axis=axis)).sum() for axis in (1, 2)) for sample in samples]
    if min(roughness) < _DECISIVE_ROUGHNESS * max(roughness):
        return first if roughness[0] < roughness[1] else second
    return None


_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _TYPES and 1 <= start[3] <= 4


def byte_header(shape: tuple[int, ...]) -> bytes:
    """The header of an IDX file that holds unsigned bytes in this shape."""
    return struct.pack(f">HBB{len(shape)}I", 0, 0x08, len(shape), *shape)


def read_idx(path: Path, lazy: bool = False) -> np.ndarray:
    start = first_bytes(path)
    if not is_idx(start) or len(start) < 4 + 4 * start[3]:
        raise ValueError(f"{path} does not begin with an IDX header. Download or save it again.")
    dtype, shape = np.dtype(_TYPES[start[2]]), struct.unpack_from(f">{start[3]}I", start, 4)
    promised = math.prod(shape) * dtype.itemsize
    if promised == 0:
        raise ValueError(f"{path} holds no values: its header gives the shape {shape}. Save it again.")
    check_unpacked_size(path, promised)

    # Memory grows with what the file holds, not with what its header promises.
    to_disk = lazy and promised > LARGE_BYTES
    with unzipped(path) as stream, tempfile.TemporaryFile() if to_disk else io.BytesIO() as content:
        stream.read(4 + 4 * len(shape))
        while content.tell() <= promised and (block := stream.read(BLOCK_BYTES)):
            with writing(f"A temporary file in {tempfile.gettempdir()}"):
                content.write(block)
        if content.tell() != promised:
            held = "more" if content.tell() > promised else f"only {content.tell():,}"
            raise ValueError(
                f"{path} is damaged: its header promises {promised:,} bytes for the shape {shape}, and it holds "
                f"{held}. Download or save it again."
            )
        content.seek(0)
        if to_disk:
            return np.memmap(content, dtype, "r", shape=shape)
        values = np.empty(shape, dtype)
        content.readinto(values.reshape(-1).view(np.uint8).data)
        return values


_NPY, _ZIP = b"\x93NUMPY", b"PK"
# NumPy parses a file's header as Python source, so damage there raises all sorts.
_DAMAGE = (ValueError, EOFError, OverflowError, SyntaxError, TypeError, tokenize.TokenError)


def is_array_file(start: bytes) -> bool:
    return is_idx(start) or start.startswith((_NPY, _ZIP + b"\3\4", _ZIP + b"\5\6"))


def load_array_file(path: Path, class_names: list[str] | None, shape: Shape | None, lazy: bool) -> ImageSet:
    values, found_labels = _read(path, lazy)
    images = arrange(values, path, shape)
    check_image_size(path, *images.shape[1:3])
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
    convert = pixels_on_disk if lazy and is_large_and_mapped(images) else as_pixels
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
    check_unpacked_size(path, sum(member.file_size for member in members))
    keys = [member.filename.removesuffix(".npy") for member in members if member.filename.endswith(".npy")]
    images_key, labels_key = _choose_keys(keys, path)
    with _explained(path), np.load(path, allow_pickle=False) as arrays:
        labels = None if labels_key is None else np.asarray(arrays[labels_key])
        if lazy and arrays.zip.getinfo(f"{images_key}.npy").file_size > LARGE_BYTES:
            with arrays.zip.open(f"{images_key}.npy") as stream:
                return unpacked_npy(stream), labels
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
            f"{path} holds the arrays {quoted(keys)}, and it is not clear which are the images to read. Save "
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

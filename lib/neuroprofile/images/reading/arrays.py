"""Arrays of images in IDX, .npy and .npz files: reading them, finding their layout, and the limits on size."""

import io
import math
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import Array, Made, batches, require_finite
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.data.labels import are_names, are_text, encode_labels
from neuroprofile.data.streams import check_unpacked_size, first_bytes, unzipped
from neuroprofile.images.image_set import ImageSet
from neuroprofile.images.reading.label_files import IMAGES_WORD, labels_among, labels_beside
from neuroprofile.storage.files import PathLike, writing

MAX_IMAGE_PIXELS = 2**27
MAX_CHANNELS = 4
LARGE_BYTES = 2**26  # larger arrays stay on disk when read lazily
GIVE_SHAPE = "Give `shape` (on the command line: --set image_shape=H,W,C)."
_IDX_TYPES = {b"\0\0\x08": "u1", b"\0\0\x09": "i1", b"\0\0\x0b": ">i2", b"\0\0\x0c": ">i4"}
_IDX_TYPES |= {b"\0\0\x0d": ">f4", b"\0\0\x0e": ">f8"}
ARRAY_SIGNATURES = (b"\x93NUMPY", b"PK\3\4", b"PK\5\6", *_IDX_TYPES)

Shape = tuple[int, ...]


class OrderNeeded(ShapeNeeded):
    """Flat colour rows run pixel by pixel or plane by plane. The shape of a model's input does not say which."""


def read_arrays(path: Path, lazy: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """An IDX, .npy or .npz file's images, and their labels from that file or the one beside it."""
    images, labels = _read(path, lazy)
    if labels is None and (beside := labels_beside(path)):
        labels = _read(beside, False)[0]
    return images, labels


def image_set(
    array: np.ndarray,
    labels: np.ndarray | None,
    origin: PathLike,
    class_names: list[str] | None,
    shape: Shape | None,
    lazy: bool = False,
) -> ImageSet:
    """Images in any usual layout and labels in any usual form, as an ImageSet. Messages name `origin`."""
    images = _channels_last(array, origin, shape)
    if images.shape[1] * images.shape[2] > MAX_IMAGE_PIXELS:
        raise ValueError(f"An image in {origin} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Shrink it.")
    if labels is None:
        return ImageSet(as_pixels(images, origin, lazy), class_names=class_names)
    if labels.shape[:1] != images.shape[:1] or labels.ndim > 2:
        raise ValueError(f"{origin}: {len(images):,} images, but labels of shape {labels.shape}.")
    indices, class_names = encode_labels(labels, class_names, origin)
    return ImageSet(
        images=as_pixels(images, origin, lazy),
        labels=indices,
        class_names=class_names,
        labels_are_names=indices is not None and are_names(labels, class_names),
        labels_are_text=are_text(labels),
    )


def _channels_last(array: np.ndarray, origin: PathLike, shape: Shape | None) -> np.ndarray:
    """The one reading of an array as (n, height, width, channels) that `shape`, or else its own shape, allows."""
    found = f"The array of {origin} has shape {array.shape}"
    if not 2 <= array.ndim <= 4 or array.size == 0 or array.dtype.kind not in "biuf":
        wanted = "(n, height, width), with channels first or last, or one flat row each"
        raise ValueError(f"{found} and type {array.dtype}, so it is not images. Give numbers: {wanted}.")
    if array.ndim == 2:
        if folded := folded_shape(array.shape[1], shape):
            if shape is None and folded[2] > 1:
                orders = "H,W,3 if they run pixel by pixel (RGBRGB...), and as 3,H,W if plane by plane"
                raise OrderNeeded(f"{found}: flat colour rows. {GIVE_SHAPE} Write it as {orders}.")
            images = array.reshape(-1, *folded)
            return np.moveaxis(images, 1, -1) if folded[0] <= MAX_CHANNELS < folded[2] else images
        readings, likely = [array[None, ..., None]], []
    elif array.ndim == 3:
        readings = [array[..., None], array[None], np.moveaxis(array, 0, -1)[None]]
        may_be_channels = array.shape[2] in (1, 3, 4) and array.shape[1] > 4 * array.shape[2]
        likely = [] if may_be_channels else readings[:1]
    else:
        readings = [array, np.moveaxis(array, 1, -1)]
        likely = [each for each in readings if each.shape[3] <= MAX_CHANNELS]
        likely = [each for each in likely if len(likely) == 1 or each.shape[1] == each.shape[2]]
    if shape is None:
        if len(likely) != 1:
            raise ShapeNeeded(f"{found}, which does not show the height, width and channels. {GIVE_SHAPE}")
        return likely[0]
    if fitting := [each for each in readings if each.shape[1 : 1 + len(shape)] == shape]:
        return fitting[0]
    raise ValueError(f"{found}, which does not fit the shape {shape}. Correct that, or resize the images.")


def folded_shape(count: int, shape: Shape | None) -> Shape | None:
    """The (height, width, channels) that a flat row of `count` values makes: `shape`, or without it a square."""
    if shape is None:
        options: list[Shape] = [(side, side, c) for c in (1, 3) if (side := math.isqrt(count // c)) > 1]
    else:
        options = [shape] if len(shape) == 3 else [(*shape, c + 1) for c in range(MAX_CHANNELS)]
    return next((option for option in options if math.prod(option) == count), None)


def as_pixels(values: np.ndarray, origin: PathLike, lazy: bool = False) -> Array:
    """uint8 for whole numbers in 0..255, else float32. An array that already has that type is not copied."""
    on_disk = lazy and _is_large_file(values)
    dtype: np.dtype = np.dtype(np.uint8)
    source = _OnDisk(values, values.dtype) if on_disk else values
    for rows in batches(values.shape) if values.dtype != np.uint8 else ():
        batch = np.asarray(source[rows])
        if not 0 <= batch.min() <= batch.max() <= 255 or (batch != batch.astype(np.uint8)).any():
            dtype = np.dtype(np.float32)
            require_finite(batch.astype(dtype, copy=False), f"The pixels of {origin}", rows.start)
    if on_disk:
        return _OnDisk(values, dtype)
    if values.dtype == dtype:
        return values
    check_unpacked_size(origin, values.size * dtype.itemsize)
    return np.array(values, dtype, order="C")


def mapped_images(path: Path) -> Array:
    """The array in a .npy file, left on disk."""
    mapped = np.load(path, mmap_mode="r")
    return _OnDisk(mapped, mapped.dtype) if _is_large_file(mapped) else mapped


def _is_large_file(array: np.ndarray) -> bool:
    return array.nbytes > LARGE_BYTES and getattr(array, "mode", None) == "r"


class _OnDisk(Made):
    """A read-only memmap as `dtype`. The pages that a batch touched are given back, so memory stays flat."""

    def __init__(self, mapped: Any, dtype: Any) -> None:
        super().__init__(mapped.shape, dtype)
        self._mapped = mapped

    def _make(self, rows: np.ndarray) -> np.ndarray:
        batch = np.asarray(self._mapped[rows], self.dtype)
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapped._mmap.madvise(mmap.MADV_DONTNEED)
        return batch


def read_idx(path: Path, lazy: bool = False) -> np.ndarray:
    """The array in an IDX file, gzipped or not. With `lazy`, a large one is unpacked to a temporary file."""
    start = first_bytes(path)
    if start[:3] not in _IDX_TYPES or len(start) < 4 or len(start) < 4 + 4 * start[3]:
        raise ValueError(f"{path} does not begin with an IDX header. Download or save it again.")
    dtype, shape = np.dtype(_IDX_TYPES[start[:3]]), tuple(np.frombuffer(start, ">u4", start[3], 4).tolist())
    check_unpacked_size(path, promised := math.prod(shape) * dtype.itemsize)
    to_disk = lazy and promised > LARGE_BYTES
    with unzipped(path) as stream, tempfile.TemporaryFile() if to_disk else io.BytesIO() as content:
        stream.read(4 + 4 * len(shape))
        # In blocks, so that memory grows with what the file holds and not with what its header promises.
        while content.tell() <= promised and (block := stream.read(2**22)):
            with writing(f"A temporary file in {tempfile.gettempdir()}"):
                content.write(block)
        if content.tell() != promised or not promised:
            held = "more" if content.tell() > promised else f"only {content.tell():,}"
            raise ValueError(f"{path} promises {promised:,} bytes, and holds {held}. Copy it again.")
        content.seek(0)
        if to_disk:
            return np.memmap(content, dtype, "r", shape=shape)
        return np.frombuffer(content.read(), dtype).reshape(shape).copy()


def _read(path: Path, lazy: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """A file's main array, and the labels if it holds them too."""
    if first_bytes(path)[:3] in _IDX_TYPES:
        return read_idx(path, lazy), None
    with _blaming(path):
        archive = np.load(path, mmap_mode="r")
    if isinstance(archive, np.ndarray):
        return archive, None
    with archive:
        sizes = {each.filename: each.file_size for each in archive.zip.infolist()}
        check_unpacked_size(path, sum(sizes.values()))
        images, labels = _chosen_keys([key for key in archive if f"{key}.npy" in sizes], path)
        with _blaming(path):
            found = archive[labels] if labels else None
            if not lazy or sizes[f"{images}.npy"] <= LARGE_BYTES:
                return archive[images], found
            # The mapping outlives the file's name.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                return np.load(archive.zip.extract(f"{images}.npy", folder), mmap_mode="r"), found


def _chosen_keys(keys: list[str], path: Path) -> tuple[str, str | None]:
    """Which arrays of an .npz file are the images and the labels."""
    if not keys:
        raise ValueError(f"{path} is a zip without NumPy arrays. Unpack pictures; save a spreadsheet as CSV.")
    if len(keys) == 1 or keys == ["arr_0", "arr_1"]:
        return keys[0], keys[1] if keys[1:] else None
    images = [key for key in keys if key.lower() in ("x", "images")]
    images = images or [key for key in keys if IMAGES_WORD.search(key.lower())]
    if len(images) != 1:
        found = f"{path} holds the arrays {', '.join(keys[:20])}, and it is not clear which are the images."
        raise ValueError(f"{found} Save each set in a file of its own: np.savez(name, x=images, y=labels).")
    plain = (key for key in keys if key.lower().removesuffix("s") in ("y", "label", "target"))
    return images[0], labels_among(images[0], keys) or next(plain, None)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # NumPy parses a header as Python source, so damage raises all kinds
        found = f"{path} is cut short, gzipped, too large or an object array, which could run code ({error})."
        remedy = "Save it again: images of one size as numbers, and text labels with .astype(str)."
        raise ValueError(f"{found} {remedy}") from error

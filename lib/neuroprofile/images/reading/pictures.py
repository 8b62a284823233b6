"""Picture files and folders of them, decoded when they are sliced."""

# A Path for each of 50,000 small pictures would take seconds.
# ruff: noqa: PTH118, PTH122, PTH123
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import Made, evenly, for_each_batch, require_finite
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.data.input_set import InputSet
from neuroprofile.data.labels import index_by_name
from neuroprofile.display import listed
from neuroprofile.images.framing import Framing
from neuroprofile.images.reading.arrays import GIVE_SHAPE
from neuroprofile.images.reading.decoding import (
    MODES,
    Decoded,
    decoded,
    depth_facts,
    formats_by_suffix,
    pixels_of,
)
from neuroprofile.images.reading.options import ReadOptions
from neuroprofile.storage.files import PathLike, deeper, legible

# So many of a set's deep pictures are decoded in advance, to see how many bits they use.
DEPTH_SAMPLE = 32
# These count as pictures, so that a folder's are reported and not passed over like a stray README.
_UNREADABLE = {".avif", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".psd", ".svg"}
# The usual words for a part of a data set.
_SPLIT_NAME = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|eval|dev|holdout)(?![a-z])")


def _suffix(path: PathLike) -> str:
    return os.path.splitext(path)[1].lower()


def is_picture(path: PathLike) -> bool:
    return _suffix(path) in formats_by_suffix() or _suffix(path) in _UNREADABLE


def _may_be_deep(path: str) -> bool:
    """Whether a picture may have over 8 bits to a value, as far as its suffix or a PNG's header shows."""
    kind = formats_by_suffix().get(_suffix(path))
    if kind == "PNG":
        with open(path, "rb", buffering=0) as file:
            return file.read(25)[24:] == b"\x10"
    return kind in ("TIFF", "PPM", "JPEG2000")


class _Pictures(Made):
    """The files `names` under `folder`, decoded when sliced. Without `channels`, grey unless one has colour.

    `peak` is the greatest 16-bit value in a sample of them, if they have such values.
    """

    def __init__(self, folder: Path, names: list[str], channels: int | None, framing: Framing) -> None:
        self._folder = folder
        self._names = names
        self._framing = framing
        self._pixels_of = partial(pixels_of, channels=channels, framing=framing)
        self.sizes = np.zeros((len(names), 2), np.int32)
        self._first = self._decode(0)
        peaks = self._peaks_of_deep_pictures()
        self.peak = max((peak for peak in peaks if peak is not None), default=None)
        if not channels:
            has_colour = any(self._read(row).pixels.shape[2] > 1 for row in range(len(names)))
            channels = 3 if has_colour else 1
        shape = (len(names), *self._first.pixels.shape[:2], channels)
        super().__init__(shape, np.float32 if peaks else np.uint8)

    def _peaks_of_deep_pictures(self) -> list[int | None]:
        """The `peak` of a sample of the pictures that need float32. Even one among 8-bit pictures is found."""
        candidates = [0, *(row for row in range(1, len(self._names)) if _may_be_deep(self._path(row)))]
        spread_out_first = dict.fromkeys([*evenly(candidates, DEPTH_SAMPLE), *candidates])
        peaks = []
        for row in spread_out_first:
            picture = self._read(row)
            if picture.pixels.dtype.kind == "f":
                peaks.append(picture.peak)
            if len(peaks) == DEPTH_SAMPLE:
                break
        return peaks

    def _make(self, rows: np.ndarray) -> np.ndarray:
        """Decode these rows, on several threads."""
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def fill(part: slice) -> None:
            """Decode one thread's share of the rows into `result`."""
            for place, row in enumerate(rows[part], part.start):
                pixels = self._read(row).pixels
                if pixels.shape[:2] != self.shape[1:3]:
                    remedy = "Add a --crop." if self._framing else GIVE_SHAPE
                    raise ShapeNeeded(
                        f"{self._folder} has images of several sizes: {self._names[0]} is {self.shape[1:3]} "
                        f"and {self._names[row]} is {pixels.shape[:2]}. {remedy}"
                    )
                require_finite(pixels[None], f"The pixels of {self._path(row)}")
                result[place] = pixels  # grey among colour is repeated in each channel

        # A tiny picture costs mostly Python, for which threads would only queue.
        for_each_batch(result.shape, fill, 2**17 if self.sizes[0].prod() > 2**12 else result.size)
        return result

    def _read(self, row: int) -> Decoded:
        return self._decode(row) if row else self._first

    def _decode(self, row: int) -> Decoded:
        path = self._path(row)
        # From a stream, since Pillow maps an uncompressed TIFF file without regard to its orientation.
        with open(path, "rb") as file:
            picture = decoded(file, path, self._pixels_of)
        self.sizes[row] = picture.size
        return picture

    def _path(self, row: int) -> str:
        return os.path.join(self._folder, self._names[row])


def load_pictures(path: Path, options: ReadOptions) -> InputSet:
    """One picture, a flat folder or a folder per class, to be decoded when `images` is sliced."""
    folder = path if path.is_dir() else path.parent
    files = pictures_in(path) if path.is_dir() else [path.name]
    class_names = options.class_names
    labels = None
    subfolders = [file.partition("/")[0] for file in files if "/" in file]
    if subfolders:
        if len(subfolders) < len(files):
            raise ValueError(f"{path} has {files[0]} outside its class folders. Move it into one.")
        if _are_splits(set(subfolders), files, class_names or []):
            raise ValueError(
                f"{path} holds the splits {listed(sorted(set(subfolders)))}, not classes. "
                "Give the path of one split."
            )
        # An empty folder keeps its place among the classes, as it does in Keras.
        class_names = class_names or [legible(entry.name) for entry in _visible(path) if entry.is_dir()]
        labels = index_by_name(subfolders, class_names, path)
    return picture_set(
        folder,
        files,
        options.channels,
        options.framing,
        labels=labels,
        class_names=class_names,
        labels_are_names=True,
    )


def _are_splits(subfolders: set[str], files: list[str], class_names: list[str]) -> bool:
    """Whether the subfolders are such as train/ and test/, to judge by their names or by the class folders in them."""
    second_level = {file.split("/")[1] for file in files if file.count("/") > 1}
    if not second_level:
        return len(subfolders) > 1 and all(_SPLIT_NAME.fullmatch(name.lower()) for name in subfolders)
    return (
        all(_SPLIT_NAME.search(name.lower()) for name in subfolders)
        or second_level <= set(class_names) - subfolders
    )


def picture_set(
    folder: Path, files: list[str], channels: int | None, framing: Framing, **facts: Any
) -> InputSet:
    """The picture `files` under `folder`, to be decoded when sliced. `facts` are further fields of the set."""
    if channels not in (None, *MODES):
        raise ValueError(
            f"The images in {folder} cannot be converted to {channels} channels, only to 1 to 4 channels."
        )
    images = _Pictures(folder, files, channels, framing)
    depth = depth_facts(images.peak, framing.bits, folder.name or "this folder")
    return InputSet(images, sources=files, sizes=images.sizes, **depth, **facts)


def pictures_in(folder: Path) -> list[str]:
    """The paths within a folder of all its pictures, in sorted order. Hidden files and folders are skipped."""
    names = _pictures_under(folder, "", ())
    if not names:
        raise ValueError(
            f"{folder} holds no image files. Give a folder of image files, or the path of a "
            "file that holds the images."
        )
    return names


def _pictures_under(folder: Path, prefix: str, above: tuple[Path, ...]) -> list[str]:
    """The pictures at any depth, a folder's own first."""
    above = deeper(folder, above)  # refuses a link that leads in a circle
    entries = _visible(folder)
    pictures = [prefix + entry.name for entry in entries if not entry.is_dir() and is_picture(entry.name)]
    for child in filter(os.DirEntry.is_dir, entries):
        pictures += _pictures_under(folder / child.name, f"{prefix}{child.name}/", above)
    return pictures


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]

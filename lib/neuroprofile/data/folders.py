"""Pictures from a folder per class, from a flat folder, or on their own."""

import math
import os
from pathlib import Path

import numpy as np

from neuroprofile.arrays import batches
from neuroprofile.data import limits
from neuroprofile.data.framing import Framing
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.labels import index_by_name, listed
from neuroprofile.data.layout import GIVE_SHAPE, ShapeNeeded
from neuroprofile.data.picture_batches import Pictures
from neuroprofile.data.picture_files import is_picture
from neuroprofile.data.pixels import as_pixels
from neuroprofile.files import deeper, legible
from neuroprofile.progress import progress

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_FEWEST_FOR_A_BAR = 2000


def load_picture(
    path: Path, class_names: list[str] | None, channels: int | None, framing: Framing
) -> ImageSet:
    return ImageSet(Pictures(path.parent, [path.name], channels, framing), None, class_names, [path.name])


def load_folder(
    folder: Path, class_names: list[str] | None, channels: int | None, framing: Framing
) -> ImageSet:
    entries = _visible(folder)
    loose = [entry.name for entry in entries if not entry.is_dir() and is_picture(entry.name)]
    above = deeper(folder, ())
    by_class = {entry.name: _pictures_under(folder, entry.name, above) for entry in entries if entry.is_dir()}
    filled = [name for name, pictures in by_class.items() if pictures]
    _check_arrangement(folder, loose, filled)
    sources, labels = loose, None
    if filled:
        # An empty folder keeps its place among the classes, as it does in Keras.
        class_names = class_names or [*map(legible, by_class)]
        sources = [source for name in filled for source in by_class[name]]
        labels = index_by_name(filled, class_names, folder)
        labels = np.repeat(labels, [len(by_class[name]) for name in filled])
    return ImageSet(Pictures(folder, sources, channels, framing), labels, class_names, sources)


def decoded(pictures: Pictures, origin: Path, resized: bool) -> np.ndarray:
    size = math.prod(pictures.shape) * pictures.dtype.itemsize
    # Full-size photographs are the usual way to pass the limit, and a smaller shape is the remedy.
    if not resized and size > limits.MAX_UNPACKED_BYTES:
        raise ShapeNeeded(
            f"The pictures in {origin} are over the limit of {limits.MAX_UNPACKED_BYTES >> 30} GiB "
            f"at full size. {GIVE_SHAPE} They are then resized to it."
        )
    limits.check_unpacked_size(origin, size)
    images = np.empty(pictures.shape, pictures.dtype)
    with progress("Reading pictures" if len(images) >= _FEWEST_FOR_A_BAR else None, len(images)) as bar:
        for part in batches(images.shape):
            images[part] = pictures[part]
            bar.update(part.stop - part.start)
    return as_pixels(images, origin)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [each for each in entries if each.name[0] != "." and each.name not in ("__MACOSX", "@eaDir")]
    return sorted(shown, key=lambda entry: entry.name)


def _pictures_under(root: Path, relative: str, above: tuple[Path, ...]) -> list[str]:
    """A folder's own come first. Names stay text, since 50,000 Path objects take seconds."""
    above, entries = deeper(root / relative, above), _visible(root / relative)
    pictures = [f"{relative}/{each.name}" for each in entries if not each.is_dir() and is_picture(each.name)]
    for child in filter(os.DirEntry.is_dir, entries):
        pictures += _pictures_under(root, f"{relative}/{child.name}", above)
    return pictures


def _check_arrangement(folder: Path, loose: list[str], filled: list[str]) -> None:
    if not loose and not filled:
        raise ValueError(
            f"{folder} holds no pictures. Name a folder of pictures, a folder with one folder per class, or "
            "the IDX, CSV or NumPy file itself."
        )
    if loose and filled:
        raise ValueError(
            f"{folder} has pictures both in class folders and outside them, such as {loose[0]}. Move "
            "each picture into its class's folder, or out of this one."
        )
    if len(filled) > 1 and {name.lower() for name in filled} <= _SPLITS:
        raise ValueError(f"{folder} holds the sets {listed(filled)}, not classes. Name one of those folders.")

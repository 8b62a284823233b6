"""Pictures from a folder per class, from a flat folder, or on their own."""

import math
import os
from pathlib import Path
from typing import NoReturn

import numpy as np

from neuroprofile.arrays import batches
from neuroprofile.data import limits
from neuroprofile.data.framing import Framing
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.labels import index_by_name, listed
from neuroprofile.data.layout import GIVE_SHAPE, ShapeNeeded
from neuroprofile.data.picture_batches import Pictures
from neuroprofile.data.pictures import is_picture
from neuroprofile.data.pixels import as_pixels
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
    entries = [folder / name for name in _visible([entry.name for entry in folder.iterdir()])]
    loose = [entry for entry in entries if is_picture(entry) and not entry.is_dir()]
    by_class = {entry.name: _pictures_under(entry) for entry in entries if entry.is_dir()}
    filled = [name for name, pictures in by_class.items() if pictures]
    _check_arrangement(folder, loose, filled)

    paths, labels = loose, None
    if filled:
        # An empty folder keeps its place among the classes, as it does in Keras.
        class_names = class_names or list(by_class)
        paths = [path for name in filled for path in by_class[name]]
        labels = index_by_name([name for name in filled for _ in by_class[name]], class_names, folder)
    sources = [path.relative_to(folder).as_posix() for path in paths]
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


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name not in ("__MACOSX", "@eaDir"))


def _pictures_under(folder: Path) -> list[Path]:
    def fail(error: OSError) -> NoReturn:
        raise error

    pictures: list[Path] = []
    for parent, children, files in os.walk(folder, onerror=fail):
        children[:] = _visible(children)
        pictures += filter(is_picture, (Path(parent, name) for name in _visible(files)))
    return pictures


def _check_arrangement(folder: Path, loose: list[Path], filled: list[str]) -> None:
    if not loose and not filled:
        raise ValueError(
            f"{folder} holds no pictures. Name a folder of pictures, a folder with one folder per class, or "
            "the IDX, CSV or NumPy file itself."
        )
    if loose and filled:
        raise ValueError(
            f"{folder} has pictures both in class folders and outside them, such as {loose[0].name}. Move "
            "each picture into its class's folder, or out of this one."
        )
    if len(filled) > 1 and {name.lower() for name in filled} <= _SPLITS:
        raise ValueError(f"{folder} holds the sets {listed(filled)}, not classes. Name one of those folders.")

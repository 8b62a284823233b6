"""Pictures from a folder per class, from a flat folder, or on their own."""

import os
from pathlib import Path
from typing import NoReturn

import numpy as np

from neuroprofile.data import limits
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.labels import index_by_name, listed
from neuroprofile.data.layout import GIVE_SHAPE, Shape, ShapeNeeded
from neuroprofile.data.pictures import is_picture, read_picture
from neuroprofile.data.pixels import as_pixels
from neuroprofile.progress import progress

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_FEWEST_FOR_A_BAR = 2000


def load_picture(path: Path, class_names: list[str] | None, shape: Shape | None) -> ImageSet:
    return ImageSet(_read_all([path], path, shape), None, class_names, [path.name])


def load_folder(folder: Path, class_names: list[str] | None, shape: Shape | None) -> ImageSet:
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
    return ImageSet(_read_all(paths, folder, shape), labels, class_names, sources)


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


def _read_all(paths: list[Path], origin: Path, shape: Shape | None) -> np.ndarray:
    pictures: list[np.ndarray] = []
    with progress("Reading pictures" if len(paths) >= _FEWEST_FOR_A_BAR else None, len(paths)) as bar:
        for path in paths:
            pictures.append(read_picture(path, shape))
            if pictures[-1].shape[:2] != pictures[0].shape[:2]:
                first, other = ("{} x {}".format(*pictures[index].shape) for index in (0, -1))
                raise ShapeNeeded(
                    f"{origin} has pictures of several sizes: {paths[0].relative_to(origin)} is {first} and "
                    f"{path.relative_to(origin)} is {other}. {GIVE_SHAPE} They are then resized to it."
                )
            # Full-size photographs are the usual way to pass the limit, and a smaller shape is the remedy.
            size = pictures[-1].nbytes * len(paths)
            if shape is None and size > limits.MAX_UNPACKED_BYTES:
                raise ShapeNeeded(
                    f"The pictures in {origin} are over the limit of {limits.MAX_UNPACKED_BYTES >> 30} GiB "
                    f"at full size. {GIVE_SHAPE} They are then resized to it."
                )
            limits.check_unpacked_size(origin, size)
            bar.update()
    return as_pixels(_stacked(pictures), origin)


def _stacked(pictures: list[np.ndarray]) -> np.ndarray:
    """Grey among colour is repeated in each channel. Empties the list, to hold each picture only once."""
    channels = max(picture.shape[2] for picture in pictures)
    dtype = np.result_type(*{picture.dtype for picture in pictures})
    images = np.empty((len(pictures), *pictures[0].shape[:2], channels), dtype)
    for row in reversed(range(len(images))):
        images[row] = pictures.pop()
    return images

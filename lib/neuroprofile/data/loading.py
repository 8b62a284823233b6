"""One way in for every kind of image file."""

import errno
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from neuroprofile.arrays import Array, as_array, end_to_end
from neuroprofile.data.arrays import (
    MAX_CHANNELS,
    Shape,
    ShapeNeeded,
    check_image_size,
    checked_shape,
    first_bytes,
    is_array_file,
    load_array_file,
)
from neuroprofile.data.dataset import ImageSet
from neuroprofile.data.labels import checked_class_names
from neuroprofile.data.pictures import (
    Framing,
    decoded,
    framed,
    is_picture,
    load_folder,
    load_picture,
    pixels_of,
)
from neuroprofile.data.tables import is_text
from neuroprofile.files import PathLike

if TYPE_CHECKING:
    from neuroprofile.models.preprocess import Preprocess
if TYPE_CHECKING:
    from neuroprofile.models.preprocess import Preprocess
if TYPE_CHECKING:
    from neuroprofile.models.preprocess import Preprocess


def load_images(
    path: PathLike,
    *,
    class_names: Iterable[str] | None = None,
    shape: Sequence[int] | None = None,
    preprocess: "Preprocess | None" = None,
    lazy: bool = False,
) -> ImageSet:
    """Read an IDX, .npy, .npz, CSV or picture file, or a folder of pictures. Values are not rescaled.

    Text labels and folder names follow `class_names`, or else sorted order; integer labels stay as they are.
    `shape` is (height, width) or (height, width, channels). It folds flat rows and settles ambiguous
    layouts, and pictures are converted to it. `ShapeNeeded` is raised where giving it would help.
    A `preprocess` resizes and crops the images instead, if it says how. With `lazy`, pictures and large
    arrays are read only when `images` is sliced.
    """
    return load_with_channels(path, class_names, shape, None, preprocess, lazy=lazy)


def load_with_channels(
    path: PathLike,
    class_names: Iterable[str] | None,
    shape: Sequence[int] | None,
    channels: int | None,
    preprocess: "Preprocess | None",
    *,
    lazy: bool,
) -> ImageSet:
    """Pictures are converted to `channels`, unless `shape` has another number."""
    source, names, lengths = Path(path).expanduser(), checked_class_names(class_names), checked_shape(shape)
    framing = preprocess.framing if preprocess else Framing()
    if lengths is not None:
        check_image_size(source, *lengths[:2])
    try:
        if not _holds_pictures(source):
            data = _load_file(source, names, lengths, lazy)
            images = framed(data.images, framing)
            return replace(data, images=images if lazy or images is data.images else np.asarray(images))
        channels = (*lengths[2:], channels)[0] if lengths else channels
        channels = channels or (preprocess.channels if preprocess else None)
        framing = framing or replace(framing, resize=lengths and lengths[:2])
        data = (load_folder if source.is_dir() else load_picture)(source, names, channels, framing)
        data = replace(data, levels=data.images.levels, caution=data.images.caution)
        if data.caution:
            warnings.warn(data.caution, stacklevel=3)
        return data if lazy else replace(data, images=decoded(data.images, source, bool(framing)))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"{source} does not fit") from error
        remedy = " Check the path and its permissions." * isinstance(
            error, PermissionError | FileNotFoundError
        )
        raise ValueError(
            f"{error.filename or source} cannot be read ({error.strerror or error}).{remedy}"
        ) from error


def _holds_pictures(path: Path) -> bool:
    if not path.is_dir() and not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {cause}. Name a file of images, or a folder of pictures.")
    return path.is_dir() or (not is_array_file(first_bytes(path)) and is_picture(path))


def _load_file(path: Path, class_names: list[str] | None, shape: Shape | None, lazy: bool) -> ImageSet:
    start = first_bytes(path)
    if is_array_file(start):
        return load_array_file(path, class_names, shape, lazy)
    if is_text(start):
        # Imported here because pandas takes longer to load than the rest of this package.
        from neuroprofile.data.tables import load_table

        return load_table(path, class_names, shape)
    raise ValueError(
        f"{path} is damaged, or in a format that cannot be read. Use IDX, .npy, .npz, CSV, a picture such as "
        ".png or .jpg, or a folder of pictures."
    )


def load_for_shape(
    path: PathLike,
    wanted: Sequence[int | None] | None,
    *,
    shape: Sequence[int] | None = None,
    class_names: list[str] | None = None,
    preprocess: "Preprocess | None" = None,
) -> ImageSet:
    """Lazily. Pictures are converted to `wanted`; other files use it only if they cannot be read without it.

    An explicit `shape` wins. Of `wanted`, only a whole (height, width) and a number of channels count.
    """
    load = partial(load_images, path, class_names=class_names, preprocess=preprocess, lazy=True)
    size, channels = _size_and_channels(wanted or ())
    if shape:
        return load(shape=shape)
    if size is None:
        return load_with_channels(path, class_names, None, channels, preprocess, lazy=True)
    fallback = (*size, channels or 1)
    if Path(path).is_dir() or (Path(path).is_file() and is_picture(Path(path))):
        return load(shape=fallback)
    try:
        return load()
    except ShapeNeeded:
        return load(shape=fallback)


def _size_and_channels(wanted: Sequence[int | None]) -> tuple[list[int] | None, int | None]:
    sides, channels = list(wanted), None
    if len(sides) == 3 and (ends := [end for end in (2, 0) if 0 < (sides[end] or 0) <= MAX_CHANNELS]):
        channels = sides.pop(ends[0])
    known = [side for side in sides if side]
    return known if len(known) == len(sides) == 2 else None, channels


def images_for(given: Any, shape: tuple[int, ...], preprocess: "Preprocess") -> ImageSet:
    """Of this shape (height, width, channels). Pictures are converted to it, as files are."""
    if isinstance(given, str | os.PathLike):
        data, origin = load_for_shape(given, shape, preprocess=preprocess), f"The images in {given}"
    elif isinstance(given, Image.Image):
        framing = preprocess.framing or replace(preprocess.framing, resize=shape[:2])
        data, origin = ImageSet(pixels_of(given, shape[2], framing)[None]), "The pictures"
    elif isinstance(given, list | tuple) and all(map(_is_a_whole_image, given)):
        return _joined([images_for(each, shape, preprocess) for each in given], given, shape)
    else:
        data, origin = ImageSet(framed(_as_batch(given, shape), preprocess.framing)), "These images"
    if data.images.shape[1:] != shape:
        raise ValueError(f"{origin} have shape {data.images.shape[1:]}, but the model was tested on {shape}.")
    return data


def _is_a_whole_image(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Image.Image) or getattr(item, "ndim", 0) > 1


def _joined(sets: list[ImageSet], given: Sequence[Any], shape: tuple[int, ...]) -> ImageSet:
    """If all are picture files, each keeps its path as given."""
    images = end_to_end([data.images for data in sets] or [np.empty((0, *shape), np.uint8)])
    named = sets and all(data.sources for data in sets)
    sources = [
        os.path.join(path, name) if os.path.isdir(path) else os.fspath(path)  # noqa: PTH112, PTH118
        for path, data in zip(given, sets, strict=True)
        for name in data.sources or ()
    ]
    return ImageSet(images, sources=sources if named else None)


def _as_batch(given: Any, shape: tuple[int, ...]) -> Array:
    array = as_array(given, "Images")
    if array.ndim == 2:
        return array[:][None, :, :, None]
    if array.ndim == 3:
        is_one = array.shape[2] == shape[2] and (shape[2] > 1 or array.shape[1:] != shape[:2])
        return array[:][None] if is_one else array[:][..., None]
    if array.ndim != 4:
        raise ValueError(f"Images must have the shape (n, height, width, channels), not {array.shape}.")
    return array

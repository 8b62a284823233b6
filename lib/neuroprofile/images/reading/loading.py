"""One way in for every kind of images: files, folders, listings, data sets, and arrays or pictures in memory."""

import errno
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import Array, as_array, end_to_end, in_memory
from neuroprofile.data import streams
from neuroprofile.data.labels import distinct_names
from neuroprofile.images.framing import Framing, framed
from neuroprofile.images.image_set import ImageSet
from neuroprofile.images.reading import arrays
from neuroprofile.images.reading.embedded import load_embedded
from neuroprofile.images.reading.folders import load_folder
from neuroprofile.images.reading.listing import is_listing, load_listing
from neuroprofile.images.reading.objects import is_data_set, load_data_set
from neuroprofile.images.reading.pictures import is_picture, load_pictures
from neuroprofile.images.reading.pixel_tables import load_table
from neuroprofile.images.reading.table_formats import has_pictures_inside
from neuroprofile.images.reading.uploads import is_upload, pixels_of_upload


def load_images(
    path: Any,
    *,
    class_names: Iterable[str] | None = None,
    shape: Sequence[int] | None = None,
    preprocess: Any = None,
    lazy: bool = False,
    label_column: str | None = None,
) -> ImageSet:
    """Read an IDX, .npy, .npz, CSV or picture file, a folder, a listing or a data set. Values are not rescaled.

    Text labels and folder names follow `class_names`, or else sorted order; integer labels stay as they are.
    `shape` is (height, width) or (height, width, channels). It folds flat rows and settles ambiguous
    layouts, and pictures are converted to it. `ShapeNeeded` is raised where giving it would help.
    A `Preprocess` resizes and crops the images instead, if it says how. With `lazy`, pictures and large
    arrays are read only when `images` is sliced. `label_column` names a listing's column of labels.
    """
    if (data := _load(path, class_names, shape, preprocess, lazy, None, label_column)).caution:
        warnings.warn(data.caution, stacklevel=2)
    if lazy or isinstance(data.images, np.ndarray):
        return data
    streams.check_unpacked_size(path, math.prod(data.images.shape) * data.images.dtype.itemsize)
    images = in_memory(data.images)
    return replace(data, images=arrays.as_pixels(images, path) if data.sources else images)


def load_for_shape(
    path: Any,
    wanted: Sequence[int | None] | None,
    *,
    shape: Sequence[int] | None = None,
    class_names: list[str] | None = None,
    preprocess: Any = None,
    label_column: str | None = "",
    check_each_depth: bool = False,
) -> ImageSet:
    """Lazily load a set, an array of images or a tuple (images, labels), for a model whose input is `wanted`.

    Pictures are converted to `wanted`; arrays and tables use it only if they cannot be read without it.
    An explicit `shape` wins. Of `wanted`, only a whole (height, width) and a number of channels count.
    `check_each_depth` is as in `Framing`.
    """
    sides, channels = list(() if shape else wanted or ()), None
    if len(sides) == 3 and (ends := [end for end in (2, 0) if 0 < (sides[end] or 0) <= arrays.MAX_CHANNELS]):
        channels = sides.pop(ends[0])
    fallback: Any = (*sides, channels or 1) if len(sides) == 2 and all(sides) else None
    if _holds_pictures(path):
        data = _load(
            path, class_names, shape or fallback, preprocess, True, channels, label_column, check_each_depth
        )
        if data.caution:
            raise ValueError(data.caution)
        return data
    try:
        return _load(path, class_names, shape or None, preprocess, True)
    except arrays.ShapeNeeded as error:
        if fallback is None or isinstance(error, arrays.OrderNeeded):
            raise
        return _load(path, class_names, fallback, preprocess, True)


def images_for(given: Any, shape: tuple[int, ...], preprocess: Any) -> ImageSet:
    """A set, picture, upload or array, or a list of them, as images of `shape` (height, width, channels)."""
    if is_upload(given):
        data, origin = ImageSet(pixels_of_upload(given, shape, preprocess.framing)[None]), "The pictures"
    elif (is_path := isinstance(given, str | os.PathLike)) or _holds_pictures(given):
        data = load_for_shape(given, shape, preprocess=preprocess, check_each_depth=True)
        origin = f"The images in {given}" if is_path else "These images"
    elif isinstance(given, list | tuple) and all(
        isinstance(x, str | os.PathLike) or is_upload(x) or getattr(x, "ndim", 0) > 1 for x in given
    ):
        return _joined([images_for(each, shape, preprocess) for each in given], given, shape)
    else:
        data, origin = ImageSet(framed(_as_batch(given, shape), preprocess.framing)), "These images"
    if data.images.shape[1:] != shape:
        raise ValueError(f"{origin} have shape {data.images.shape[1:]}, but the model was tested on {shape}.")
    return data


def _load(
    source: Any,
    classes: Any,
    shape: Any,
    preprocess: Any,
    lazy: bool,
    channels: Any = None,
    label: Any = "",
    check_each_depth: bool = False,
) -> ImageSet:
    """Pictures are always read lazily, and get `channels` unless `shape` has another number."""
    names, lengths = _checked_names(classes), _checked_shape(shape)
    framing = replace(preprocess.framing if preprocess else Framing(), check_each_depth=check_each_depth)
    try:
        if _holds_pictures(source):
            channels = lengths[2] if lengths and lengths[2:] else channels
            channels = channels or (preprocess.channels if preprocess else None)
            framing = framing or replace(framing, resize=lengths and lengths[:2])
            if _is_picture_path(source):
                path = Path(source).expanduser()
                if path.is_dir():
                    return load_folder(path, names, channels, framing, label)
                return load_pictures(path, names, channels, framing)
            if has_pictures_inside(source):
                return load_embedded(source, names, channels, framing, label)
            if is_listing(source):
                return load_listing(source, names, channels, framing, label)
            return load_data_set(source, names, channels, framing, label, preprocess)
        data = _load_arrays(source, names, lengths, lazy)
        return replace(data, images=framed(data.images, framing))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"{source} does not fit") from error
        raise ValueError(f"{error.filename or source} cannot be read: {error.strerror or error}.") from error


def _holds_pictures(source: Any) -> bool:
    return (
        _is_picture_path(source) or is_listing(source) or has_pictures_inside(source) or is_data_set(source)
    )


def _is_picture_path(source: Any) -> bool:
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    return path is not None and (path.is_dir() or (is_picture(path) and path.is_file()))


def _load_arrays(source: Any, names: list[str] | None, shape: arrays.Shape | None, lazy: bool) -> ImageSet:
    if not isinstance(source, str | os.PathLike):
        is_pair = isinstance(source, tuple | list) and len(source) == 2 and np.ndim(source[1]) < 3
        images, labels = source if is_pair else (source, None)
        if labels is not None:
            labels = np.asarray(as_array(labels, "Labels") if hasattr(labels, "detach") else labels)
        images = np.asarray(as_array(images, "The images given"))
        return arrays.image_set(images, labels, "the images given", names, shape)
    if not (path := Path(source).expanduser()).is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {cause}. Name a file of images, or a folder of pictures.")
    if streams.first_bytes(path).startswith(arrays.ARRAY_SIGNATURES):
        return arrays.image_set(*arrays.read_arrays(path, lazy), path, names, shape, lazy)
    return load_table(path, names, shape)


def _checked_names(class_names: Iterable[str] | None) -> list[str] | None:
    names = [] if class_names is None else distinct_names(map(str, class_names))
    if class_names is not None and (isinstance(class_names, str) or not names):
        raise ValueError(f"class_names must be a list of names, not {class_names!r}.")
    return names or None


def _checked_shape(shape: Sequence[int] | None) -> arrays.Shape | None:
    if shape is None:
        return None
    lengths = np.asarray(shape)
    if lengths.shape not in ((2,), (3,)) or lengths.dtype.kind not in "iu" or lengths.min() < 1:
        raise ValueError(f"shape must be (height, width) or (height, width, channels), not {shape!r}.")
    if math.prod(lengths[:2].tolist()) > arrays.MAX_IMAGE_PIXELS:
        raise ValueError(f"shape {shape!r} is over the limit of {arrays.MAX_IMAGE_PIXELS:,} pixels.")
    return tuple(lengths.tolist())


def _joined(sets: list[ImageSet], given: Sequence[Any], shape: tuple[int, ...]) -> ImageSet:
    """Several sets as one. If all are picture files, each keeps its path as given."""
    images = end_to_end([data.images for data in sets] or [np.empty((0, *shape), np.uint8)])
    sources = [
        os.path.join(path, name) if os.path.isdir(path) else os.fspath(path)  # noqa: PTH112, PTH118
        for path, data in zip(given, sets, strict=True)
        for name in (data.sources or () if data.columns is None else ())
    ]
    return ImageSet(images, sources=sources if 0 < len(sources) == len(images) else None)


def _as_batch(given: Any, shape: tuple[int, ...]) -> Array:
    """One image or several, with or without an axis of channels, as (n, height, width, channels)."""
    array = as_array(given, "Images")
    if array.ndim == 2:
        return array[:][None, :, :, None]
    if array.ndim == 3:
        is_one = array.shape[2] == shape[2] and (shape[2] > 1 or array.shape[1:] != shape[:2])
        return array[:][None] if is_one else array[:][..., None]
    if array.ndim != 4:
        raise ValueError(f"Images must have the shape (n, height, width, channels), not {array.shape}.")
    return array

"""The entry points for reading images, and the table of formats that they choose from."""

import errno
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, as_array, end_to_end, in_memory
from neuroprofile.data.array_files import is_array_file
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.data.input_set import FileList, InputSet
from neuroprofile.data.labels import distinct_names
from neuroprofile.data.records import is_hugging_face
from neuroprofile.data.streams import check_unpacked_size
from neuroprofile.data.tables import TableSource
from neuroprofile.images.framing import Framing, framed
from neuroprofile.images.reading import arrays
from neuroprofile.images.reading.array_files import load_array_file
from neuroprofile.images.reading.embedded import has_pictures_inside, load_embedded
from neuroprofile.images.reading.folders import load_folder
from neuroprofile.images.reading.listing import load_listing, names_pictures
from neuroprofile.images.reading.listing_layout import lists_files
from neuroprofile.images.reading.objects.reading import is_data_set, load_data_set
from neuroprofile.images.reading.options import ReadOptions, Shape
from neuroprofile.images.reading.pictures import is_picture, load_pictures, picture_set
from neuroprofile.images.reading.pixel_tables import load_pixel_table
from neuroprofile.images.reading.uploads import is_upload, pixels_of_upload
from neuroprofile.models.layouts import MAX_CHANNELS


class Format(NamedTuple):
    """One way in which images are stored. Both functions get a path as a `Path` that exists."""

    source_type: Any  # as for `isinstance`
    recognises: Callable[[Any], bool]  # may read a file's start, and no more
    read: Callable[[Any, ReadOptions], InputSet]
    # Pictures are converted to the wanted shape as they are decoded. Arrays must fit it.
    holds_pictures: bool


# The first format that recognises a source reads it.
FORMATS = (
    Format(Path, Path.is_dir, load_folder, holds_pictures=True),
    Format(Path, is_picture, load_pictures, holds_pictures=True),
    Format(Path, is_array_file, load_array_file, holds_pictures=False),
    Format(TableSource, has_pictures_inside, load_embedded, holds_pictures=True),
    Format(TableSource, lists_files, load_listing, holds_pictures=True),
    Format(Path, Path.is_file, load_pixel_table, holds_pictures=False),
    Format(object, is_data_set, load_data_set, holds_pictures=True),
    Format(object, lambda source: True, arrays.load_arrays, holds_pictures=False),
)


def load_images(
    path: Any,
    *,
    class_names: Iterable[str] | None = None,
    shape: Sequence[int] | None = None,
    preprocess: Any = None,
    lazy: bool = False,
    label_column: str | None = None,
) -> InputSet:
    """Read a set of images with their labels. Pixel values are not rescaled.

    Args:
        path: A folder, a picture, an IDX, .npy or .npz file, a table of pixels, a listing of picture files (also as
            a DataFrame or a Series), a data set object, an array, or a pair (images, labels).
        class_names: The name of each class, in the order of the model's outputs. Without them, text labels and
            folder names are numbered in sorted order. Integer labels stay as they are.
        shape: (height, width) or (height, width, channels). Pictures are converted to it. For arrays it folds flat
            rows, and settles which axis has the channels.
        preprocess: A `Preprocess`. If it has `resize` or `crop`, these apply in place of `shape`.
        lazy: Whether to read pictures and large arrays only when `images` is sliced.
        label_column: The heading of a listing's labels, or "" for none. By default, a usual one such as "label".

    Returns:
        A set whose `images` have the shape (n, height, width, channels), as uint8 or float32.

    Raises:
        ShapeNeeded: If the images can be read in several ways, and `shape` would settle it.

    Example:
        >>> data = load_images((np.zeros((2, 28, 28)), ["dog", "cat"]))
        >>> data.images.shape, data.labels.tolist(), data.class_names
        ((2, 28, 28, 1), [1, 0], ['cat', 'dog'])
    """
    options = _checked_options(class_names, shape, preprocess, label_column=label_column, lazy=lazy)
    source, image_format = _recognise(path)
    data = _read(source, image_format, options)
    if data.caution:
        warnings.warn(data.caution, stacklevel=2)
    if lazy or isinstance(data.images, np.ndarray):
        return data
    check_unpacked_size(path, math.prod(data.images.shape) * data.images.dtype.itemsize)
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
) -> InputSet:
    """Read a set lazily, as `load_images` does, for a model whose input has the shape `wanted`.

    `wanted` has its channels first or last, and None for a length that is free. Pictures are converted to it. Arrays
    and tables of pixels use it only if they cannot be read without it. An explicit `shape` overrules it.
    `check_each_depth` is as in `Framing`. Doubt about the depth of 16-bit pictures is an error here.
    """
    model_shape, channels = _shape_and_channels(None if shape else wanted)
    options = _checked_options(
        class_names, shape or None, preprocess, check_each_depth, label_column=label_column, channels=channels
    )
    for_model = options._replace(shape=options.shape or _checked_shape(model_shape))
    source, image_format = _recognise(path)
    if not image_format.holds_pictures:
        try:
            return _read(source, image_format, options)
        except ShapeNeeded as error:
            if not model_shape or isinstance(error, arrays.OrderNeeded):
                raise
    data = _read(source, image_format, for_model)
    if data.caution:
        raise ValueError(data.caution)
    return data


def images_for(given: Any, shape: Shape, preprocess: Any) -> InputSet:
    """New images to score, in the (height, width, channels) that the model was tested on.

    `given` is anything that `load_images` reads, one image as an array, an upload, or a list of such things.
    """
    origin = "These images"
    if is_upload(given):
        origin = "The images"
        data = InputSet(pixels_of_upload(given, shape, preprocess.framing)[None])
    elif isinstance(given, list | tuple) and all(map(_holds_whole_images, given)):
        return _joined(given, shape, preprocess)
    elif not isinstance(given, np.ndarray) and (_is_path(given) or _recognise(given)[1].holds_pictures):
        origin = f"The images in {given}" if _is_path(given) else origin
        data = load_for_shape(given, shape, preprocess=preprocess, check_each_depth=True)
    else:
        data = InputSet(framed(_as_batch(given, shape), preprocess.framing))
    if data.images.shape[1:] != shape:
        raise ValueError(f"{origin} have shape {data.images.shape[1:]}, but the model was tested on {shape}.")
    return data


def pictures_for(files: FileList, shape: Shape, preprocess: Any) -> InputSet:
    """Picture files to score, in memory. It is an error if any cannot be read in the model's `shape`."""
    data = picture_set(files.folder, files.names, shape[2], preprocess.framing.for_scoring(shape))
    if data.images.shape[1:] != shape:
        raise ValueError(
            f"{files.folder / files.names[0]} has the shape {data.images.shape[1:]} after resizing, "
            f"but the model was tested on {shape}. Audit with a --crop."
        )
    return replace(data, images=data.images[:])


def is_listing(source: Any) -> bool:
    """Whether `load_images` would read this as a listing of picture files."""
    if _is_path(source) and not Path(source).expanduser().is_file():
        return False
    return _recognise(source)[1].read is load_listing


def holds_pictures(source: Any) -> bool:
    """Whether a source holds or lists pictures, as opposed to numbers or texts.

    `load_images` takes every DataFrame for a listing and every data set for pictures, so those are looked into.
    """
    try:
        source, image_format = _recognise(source)
        if is_hugging_face(source):
            first_row: dict[str, Any] = next(iter(source.with_format(None)), {})
            return not all(map(pd.api.types.is_scalar, first_row.values()))
        return names_pictures(source) if image_format.read is load_listing else image_format.holds_pictures
    except ValueError:
        return False  # reading it will say what is wrong


def _recognise(source: Any) -> tuple[Any, Format]:
    """The source, as a `Path` if it names one, and its format."""
    with _explaining_os_errors(source):
        if _is_path(source):
            source = Path(source).expanduser()
            if not (source.is_file() or source.is_dir()):
                cause = "is not a regular file" if source.exists() else "does not exist"
                raise ValueError(
                    f"{source} {cause}. Give a file that holds the images, or a folder of image files."
                )
        candidates = (each for each in FORMATS if isinstance(source, each.source_type))
        return source, next(each for each in candidates if each.recognises(source))


def _read(source: Any, image_format: Format, options: ReadOptions) -> InputSet:
    """Read a source, and resize and crop its images."""
    with _explaining_os_errors(source):
        if not image_format.holds_pictures:
            data = image_format.read(source, options)
            return replace(data, images=framed(data.images, options.framing))
        shape = options.shape or ()
        channels = shape[2] if len(shape) == 3 else options.channels
        channels = channels or (options.preprocess and options.preprocess.channels)
        framing = options.framing or replace(options.framing, resize=shape[:2] or None)
        return image_format.read(source, options._replace(channels=channels, framing=framing))


@contextmanager
def _explaining_os_errors(source: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"{source} does not fit") from error
        raise ValueError(f"{error.filename or source} cannot be read: {error.strerror or error}.") from error


def _checked_options(
    class_names: Any, shape: Any, preprocess: Any, check_each_depth: bool = False, **others: Any
) -> ReadOptions:
    """The user's arguments as `ReadOptions`, of which `others` are further fields."""
    names = None
    if class_names is not None:
        names = distinct_names(map(str, class_names))
        if isinstance(class_names, str) or not names:
            raise ValueError(f"class_names must be a list of names, not {class_names!r}.")
    framing = replace(preprocess.framing if preprocess else Framing(), check_each_depth=check_each_depth)
    return ReadOptions(
        class_names=names, shape=_checked_shape(shape), framing=framing, preprocess=preprocess, **others
    )


def _checked_shape(shape: Sequence[int] | None) -> Shape | None:
    """Two or three positive whole numbers, as a tuple."""
    if shape is None:
        return None
    lengths = np.asarray(shape)
    if lengths.shape not in ((2,), (3,)) or lengths.dtype.kind not in "iu" or lengths.min() < 1:
        raise ValueError(f"shape must be (height, width) or (height, width, channels), not {shape!r}.")
    if math.prod(lengths[:2].tolist()) > arrays.MAX_IMAGE_PIXELS:
        raise ValueError(f"shape {shape!r} is over the limit of {arrays.MAX_IMAGE_PIXELS:,} pixels.")
    return tuple(lengths.tolist())


def _shape_and_channels(input_shape: Sequence[int | None] | None) -> tuple[Any, int | None]:
    """A model's (height, width, channels) and its channels. Either is None if its input does not fix it."""
    sides = list(input_shape or ())
    channels = None
    for axis in (2, 0):
        if len(sides) == 3 and sides[axis] in range(1, MAX_CHANNELS + 1):
            channels = sides.pop(axis)
    if len(sides) == 2 and all(sides):
        return (*sides, channels or 1), channels
    return None, channels


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _holds_whole_images(item: Any) -> bool:
    """Whether an item of a list is an image or a set, and not a row of a nested list of numbers."""
    return _is_path(item) or is_upload(item) or getattr(item, "ndim", 0) > 1


def _joined(items: Sequence[Any], shape: Shape, preprocess: Any) -> InputSet:
    """The images of several items as one set. If all are picture files, each keeps its path as it was given."""
    parts = []
    sources = []
    for item in items:
        data = images_for(item, shape, preprocess)
        parts.append(data.images)
        if data.sources and data.columns is None:
            is_folder = os.path.isdir(item)  # noqa: PTH112
            sources += [os.path.join(item, name) if is_folder else os.fspath(item) for name in data.sources]  # noqa: PTH118
    images = end_to_end(parts or [np.empty((0, *shape), np.uint8)])
    return InputSet(images, sources=sources if 0 < len(sources) == len(images) else None)


def _as_batch(given: Any, shape: Shape) -> Array:
    """One image or several, with or without an axis of channels, as (n, height, width, channels)."""
    array = as_array(given, "Images")
    if array.ndim == 2:
        return array[:][None, :, :, None]
    if array.ndim == 3:
        is_one_image = array.shape[2] == shape[2] and (shape[2] > 1 or array.shape[1:] != shape[:2])
        return array[:][None] if is_one_image else array[:][..., None]
    if array.ndim != 4:
        raise ValueError(f"Images must have the shape (n, height, width, channels), not {array.shape}.")
    return array

"""From an array in any usual layout and type to images of shape (n, height, width, channels), uint8 or float32."""

import math
from typing import Any

import numpy as np

from neuroprofile.arrays import Array, as_array, batches, require_finite
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.data.input_set import InputSet
from neuroprofile.data.labels import encode_labels
from neuroprofile.data.streams import check_unpacked_size
from neuroprofile.images.reading.options import ReadOptions, Shape
from neuroprofile.models.layouts import MAX_CHANNELS
from neuroprofile.storage.mapped import OnDisk, is_large_file

# Height times width. A larger image is taken for a damaged header: in float32 and colour it would need 1.5 GiB.
MAX_IMAGE_PIXELS = 2**27
GIVE_SHAPE = "Give `shape` (on the command line: --set image_shape=H,W,C)."


class OrderNeeded(ShapeNeeded):
    """Flat colour rows run pixel by pixel or plane by plane. The shape of a model's input does not say which."""


def load_arrays(source: Any, options: ReadOptions) -> InputSet:
    """Images in memory, alone or in a pair (images, labels). Each may be an array, a tensor or a nested list."""
    is_pair = isinstance(source, tuple | list) and len(source) == 2 and np.ndim(source[1]) < 3
    images, labels = source if is_pair else (source, None)
    if labels is not None:
        labels = np.asarray(as_array(labels, "Labels") if hasattr(labels, "detach") else labels)
    images = np.asarray(as_array(images, "The images given"))
    return image_set(images, labels, "the images given", options)


def image_set(array: np.ndarray, labels: np.ndarray | None, origin: object, options: ReadOptions) -> InputSet:
    """A set from images in any usual layout, and labels in any usual form. Messages call them `origin`."""
    images = _channels_last(array, origin, options.shape)
    if math.prod(images.shape[1:3]) > MAX_IMAGE_PIXELS:
        raise ValueError(f"An image in {origin} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Shrink it.")
    fields: dict[str, Any] = {"class_names": options.class_names}
    if labels is not None:
        if labels.shape[:1] != images.shape[:1] or labels.ndim > 2:
            raise ValueError(f"{origin}: {len(images):,} images, but labels of shape {labels.shape}.")
        fields = encode_labels(labels, options.class_names, origin)
    return InputSet(as_pixels(images, origin, options.lazy), **fields)


def folded_shape(n_values: int, shape: Shape | None) -> Shape | None:
    """The (height, width, channels) of an image that is stored as a flat row of `n_values`, or None if none fits.

    It must agree with `shape`. Without that, it must be a square, grey or in colour.
    """
    if shape is None:
        sides = {channels: math.isqrt(n_values // channels) for channels in (1, 3)}
        candidates: list[Shape] = [(side, side, channels) for channels, side in sides.items() if side > 1]
    elif len(shape) == 2:
        candidates = [(*shape, channels) for channels in range(1, MAX_CHANNELS + 1)]
    else:
        candidates = [shape]
    return next((each for each in candidates if math.prod(each) == n_values), None)


def as_pixels(values: np.ndarray, origin: object, lazy: bool = False) -> Array:
    """Images as uint8 if all values are whole numbers in 0..255, and otherwise as float32. NaN is refused.

    An array that has the right type is not copied. With `lazy`, a large memory-mapped one stays on disk.
    """
    on_disk = lazy and is_large_file(values)
    dtype: type = np.uint8
    if values.dtype != np.uint8:
        source = OnDisk(values, values.dtype) if on_disk else values
        for rows in batches(values.shape):
            batch = source[rows]
            if not 0 <= batch.min() <= batch.max() <= 255 or (batch != batch.astype(np.uint8)).any():
                dtype = np.float32
                require_finite(batch.astype(dtype, copy=False), f"The pixels of {origin}", rows.start)
    if on_disk:
        return OnDisk(values, dtype)
    if values.dtype == dtype:
        return values
    check_unpacked_size(origin, values.size * np.dtype(dtype).itemsize)
    return np.array(values, dtype, order="C")


def _channels_last(array: np.ndarray, origin: object, shape: Shape | None) -> np.ndarray:
    """A view of the array as (n, height, width, channels): the one that fits `shape`, or else the only likely one."""
    subject = f"The array of {origin} has shape {array.shape}"
    if not 2 <= array.ndim <= 4 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{subject} and type {array.dtype}, so it does not hold images. Give a numeric array of shape (n, "
            "height, width), with an optional channel axis first or last, or one flattened image in each row."
        )

    folded = folded_shape(array.shape[1], shape) if array.ndim == 2 else None
    if folded:
        if shape is None and folded[2] > 1:
            raise OrderNeeded(
                f"{subject}, which looks like flattened colour images. {GIVE_SHAPE} Write it as H,W,3 if "
                "the channels are interleaved (RGBRGB...), and as 3,H,W if they follow one another."
            )
        images = array.reshape(-1, *folded)
        has_channels_first = folded[0] <= MAX_CHANNELS < folded[2]
        return np.moveaxis(images, 1, -1) if has_channels_first else images

    possible, likely = _layouts(array)
    if shape is None:
        if len(likely) != 1:
            raise ShapeNeeded(f"{subject}, which does not show the height, width and channels. {GIVE_SHAPE}")
        return likely[0]
    for images in possible:
        if images.shape[1 : 1 + len(shape)] == shape:
            return images
    raise ValueError(
        f"{subject}, which does not fit the shape {shape}. Correct that shape, or resize the images."
    )


def _layouts(array: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """All views of an array as (n, height, width, channels), and those that its own shape makes likely."""
    if array.ndim == 2:  # one grey image
        return [array[None, ..., None]], []
    if array.ndim == 3:  # grey images, or one image with its channels last or first
        grey_images = array[..., None]
        _, width, channels = array.shape
        may_be_one_image = channels in (1, 3, 4) and width > 4 * channels
        possible = [grey_images, array[None], np.moveaxis(array, 0, -1)[None]]
        return possible, [] if may_be_one_image else [grey_images]
    possible = [array, np.moveaxis(array, 1, -1)]
    likely = [images for images in possible if images.shape[3] <= MAX_CHANNELS]
    if len(likely) > 1:  # tiny images, which are most often square
        likely = [images for images in likely if images.shape[1] == images.shape[2]]
    return possible, likely

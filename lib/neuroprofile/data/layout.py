"""Arranging an array of any usual layout as (n, height, width, channels), without copying it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from neuroprofile.arrays import batches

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

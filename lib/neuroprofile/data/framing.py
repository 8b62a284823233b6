"""Resizing and centre-cropping, pixel for pixel as torchvision does it to a Pillow picture, or as Keras does."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from neuroprofile.arrays import Array, Made, as_images, for_each_batch, require_finite

INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", "keras")


@dataclass(frozen=True)
class Framing:
    """`resize` is the shorter side or (height, width), and `crop` the side of a square or (height, width).

    `bits` is how many of their bits 16-bit picture files use.
    """

    resize: Any = None
    crop: Any = None
    interpolation: str = "bilinear"
    bits: int | None = None

    def __bool__(self) -> bool:
        return bool(self.resize or self.crop)

    def size(self, height: int, width: int) -> tuple[int, ...]:
        """Of a picture afterwards."""
        return _pair(self.crop) if self.crop else self._resized(height, width)

    def of(self, picture: Image.Image) -> np.ndarray:
        """(height, width, channels). A crop that is larger than the picture gets a black border."""
        height, width = self._resized(picture.height, picture.width)
        if self.resize and not self.gives_fractions:
            picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        pixels = np.atleast_3d(np.asarray(picture))
        if self.gives_fractions:
            pixels = _interpolated(_interpolated(pixels, height, 0), width, 1)
        for axis, length in enumerate(_pair(self.crop) if self.crop else ()):
            pixels = _centre(pixels, length, axis)
        return pixels

    def of_array(self, image: np.ndarray) -> np.ndarray:
        """Of uint8 or float32."""
        if not self:
            return image
        planes = np.moveaxis(np.atleast_3d(image), -1, 0)
        return np.dstack([self.of(Image.fromarray(plane)) for plane in planes])

    @property
    def gives_fractions(self) -> bool:
        return bool(self.resize) and self.interpolation == "keras"

    def _resized(self, height: int, width: int) -> tuple[int, ...]:
        if not isinstance(self.resize, int):
            return tuple(self.resize or (height, width))
        shorter = min(height, width)
        return self.resize * height // shorter, self.resize * width // shorter


def framed(images: Array, framing: Framing) -> Array:
    """Arrays that have the final size stay as they are: they may be framed already, and changed since."""
    if not framing or framing.size(*as_images(images).shape[1:3]) == images.shape[1:3]:
        return images
    return _Framed(images, framing)


class _Framed(Made):
    def __init__(self, images: Array, framing: Framing) -> None:
        shape = (len(images), *framing.size(*images.shape[1:3]), *images.shape[3:])
        whole = images.dtype == np.uint8 and not framing.gives_fractions
        super().__init__(shape, np.uint8 if whole else np.float32)
        self._images, self._framing = images, framing

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def frame(part: slice) -> None:
            for place in range(part.start, part.stop):
                image = np.asarray(self._images[rows[place : place + 1]], self.dtype)
                require_finite(image, "Images", rows[place])
                result[place] = self._framing.of_array(image[0]).reshape(self.shape[1:])

        for_each_batch((len(rows), *self._images.shape[1:]), frame, 2**18)
        return result


def _interpolated(pixels: np.ndarray, length: int, axis: int) -> np.ndarray:
    """Between the two nearest pixels, with no smoothing first, as tf.image.resize does by default."""
    last = pixels.shape[axis] - 1
    places = ((np.arange(length) + 0.5) * pixels.shape[axis] / length - 0.5).clip(0, last)
    before = places.astype(int)
    share = np.expand_dims((places - before).astype(np.float32), (1 - axis, 2))
    return pixels.take(before, axis) * (1 - share) + pixels.take(np.minimum(before + 1, last), axis) * share


def _centre(pixels: np.ndarray, length: int, axis: int) -> np.ndarray:
    if (spare := pixels.shape[axis] - length) >= 0:
        return pixels.take(round(spare / 2) + np.arange(length), axis)
    margins = [(0, 0)] * 3
    margins[axis] = -spare // 2, (1 - spare) // 2
    return np.pad(pixels, margins)


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)

"""Resizing and centre-cropping, pixel for pixel as torchvision does it to a Pillow picture."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from neuroprofile.arrays import Array, Made, as_images, for_each_batch, require_finite

INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming")


@dataclass(frozen=True)
class Framing:
    """`resize` is the shorter side or (height, width), and `crop` the side of a square or (height, width)."""

    resize: Any = None
    crop: Any = None
    interpolation: str = "bilinear"

    def __bool__(self) -> bool:
        return bool(self.resize or self.crop)

    def size(self, height: int, width: int) -> tuple[int, ...]:
        """Of a picture afterwards."""
        return _pair(self.crop) if self.crop else self._resized(height, width)

    def of(self, picture: Image.Image) -> Image.Image:
        """A crop that is larger than the picture gets a black border."""
        height, width = self._resized(picture.height, picture.width)
        if self.resize:
            picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if not self.crop:
            return picture
        high, wide = _pair(self.crop)
        top, left = (
            round(spare / 2) if spare > 0 else -(-spare // 2) for spare in (height - high, width - wide)
        )
        return picture.crop((left, top, left + wide, top + high))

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
        super().__init__(shape, np.uint8 if images.dtype == np.uint8 else np.float32)
        self._images, self._framing = images, framing

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def frame(part: slice) -> None:
            for place in range(part.start, part.stop):
                image = np.asarray(self._images[rows[place : place + 1]], self.dtype)
                require_finite(image, "Images", rows[place])
                planes = np.moveaxis(np.atleast_3d(image[0]), -1, 0)
                done = [np.asarray(self._framing.of(Image.fromarray(plane))) for plane in planes]
                result[place] = np.dstack(done).reshape(self.shape[1:])

        for_each_batch((len(rows), *self._images.shape[1:]), frame, 2**18)
        return result


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)

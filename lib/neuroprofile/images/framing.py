"""Resizing and centre-cropping, as torchvision or Keras does it, in memory that the aspect ratio does not affect."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from neuroprofile.arrays import Array, Made, as_images, for_each_batch, require_finite

INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", "keras")
# Up to this ratio of its sides, which covers panoramas, a picture is enlarged whole, exactly as in torchvision.
MAX_ORDINARY_ASPECT_RATIO = 16
# Without a crop, a longer strip may be enlarged to this many pixels: 64 MiB in Pillow.
MAX_STRIP_PIXELS = 2**24
# From this ratio of height to width on, the height is reduced first, in a step of its own.
TALL_ASPECT_RATIO = 100
# Source pixels to keep around an enlarged region. Lanczos, the widest filter, reaches 3.
FILTER_MARGIN = 4


@dataclass(frozen=True)
class Framing:
    """How images are resized and then centre-cropped, and how 16-bit picture files are read.

    `resize` is the shorter side or (height, width), and `crop` the side of a square or (height, width).
    `bits` is how many bits such files use. Without it, their values must show that they use all 16: those of
    every single picture under `check_each_depth`, and otherwise those of the set as a whole.
    """

    resize: Any = None
    crop: Any = None
    interpolation: str = "bilinear"
    bits: int | None = None
    check_each_depth: bool = False

    def __bool__(self) -> bool:
        return bool(self.resize or self.crop)

    @property
    def gives_fractions(self) -> bool:
        return bool(self.resize) and self.interpolation == "keras"

    def for_scoring(self, shape: tuple[int, ...]) -> Self:
        """For new pictures, each judged by itself. Without a resize or a crop, they get the model's `shape`."""
        return replace(self, resize=self.resize if self else shape[:2], check_each_depth=True)

    def size(self, height: int, width: int) -> tuple[int, ...]:
        """The height and width of an image after framing."""
        crop = (self.crop, self.crop) if isinstance(self.crop, int) else self.crop
        return tuple(crop or self._resized_size(height, width))

    def of(self, picture: Image.Image) -> np.ndarray:
        """A picture, framed, as (height, width, channels). A crop that is larger gets a black border."""
        if not self:
            return np.atleast_3d(np.asarray(picture))
        resized = self._resized_size(picture.height, picture.width)
        final = self.size(picture.height, picture.width)
        if not self.crop and self._enlarges_a_strip(picture) and math.prod(resized) > MAX_STRIP_PIXELS:
            raise ValueError(
                f"An image of {picture.height} x {picture.width} pixels would be resized to "
                f"{resized[0]} x {resized[1]}. Add a --crop, or give --resize a height and a width."
            )
        rows = _central(resized[0], final[0])
        columns = _central(resized[1], final[1])
        return _padded(self._resized_region(picture, resized, rows, columns), final)

    def of_array(self, image: np.ndarray) -> np.ndarray:
        """The same for an array of uint8 or float32, with any number of channels."""
        planes = np.moveaxis(np.atleast_3d(image), -1, 0)
        return np.dstack([self.of(Image.fromarray(plane)) for plane in planes])

    def _resized_size(self, height: int, width: int) -> tuple[int, ...]:
        if not isinstance(self.resize, int):
            return tuple(self.resize or (height, width))
        shorter = min(height, width)
        return self.resize * height // shorter, self.resize * width // shorter

    def _enlarges_a_strip(self, picture: Image.Image) -> bool:
        shorter, longer = sorted(picture.size)
        enlarges = isinstance(self.resize, int) and self.resize > shorter
        return enlarges and longer > MAX_ORDINARY_ASPECT_RATIO * shorter

    def _resized_region(
        self, picture: Image.Image, size: tuple[int, ...], rows: slice, columns: slice
    ) -> np.ndarray:
        """These rows and columns of the picture once it is resized to `size`, which is (height, width)."""
        if self.gives_fractions:
            return _keras_region(np.atleast_3d(np.asarray(picture)), size, rows, columns)
        if self.resize:
            method = Image.Resampling[self.interpolation.upper()]
            if self.crop and self._enlarges_a_strip(picture):
                return _enlarged_region(picture, size, rows, columns, method)
            height, width = size
            # Pillow may change the width first, which would widen every row of a tall strip.
            if picture.height > TALL_ASPECT_RATIO * picture.width and height < picture.height:
                picture = picture.resize((picture.width, height), method)
            picture = picture.resize((width, height), method)
        return np.ascontiguousarray(np.atleast_3d(np.asarray(picture))[rows, columns])


def framed(images: Array, framing: Framing) -> Array:
    """Images that are framed when sliced. Those of the final size stay: they may be framed already."""
    if not framing or framing.size(*as_images(images).shape[1:3]) == images.shape[1:3]:
        return images
    return _Framed(images, framing)


class _Framed(Made):
    def __init__(self, images: Array, framing: Framing) -> None:
        shape = (len(images), *framing.size(*images.shape[1:3]), *images.shape[3:])
        whole = images.dtype == np.uint8 and not framing.gives_fractions
        super().__init__(shape, np.uint8 if whole else np.float32)
        self._images = images
        self._framing = framing

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def frame(part: slice) -> None:
            for place in range(part.start, part.stop):
                image = np.asarray(self._images[rows[place : place + 1]], self.dtype)
                require_finite(image, "Images", rows[place])
                result[place] = self._framing.of_array(image[0]).reshape(self.shape[1:])

        for_each_batch((len(rows), *self._images.shape[1:]), frame, 2**18)
        return result


def _central(length: int, wanted: int) -> slice:
    """The `wanted` central positions out of `length`, or all of them if there are fewer."""
    start = max(0, round((length - wanted) / 2))
    return slice(start, start + min(length, wanted))


def _padded(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """The pixels in the middle of a black image of `size`."""
    if pixels.shape[:2] == size:
        return pixels
    missing = np.subtract(size, pixels.shape[:2])
    margins = [(count // 2, (count + 1) // 2) for count in missing]
    return np.pad(pixels, [*margins, (0, 0)])


def _enlarged_region(
    picture: Image.Image, size: tuple[int, ...], rows: slice, columns: slice, method: Image.Resampling
) -> np.ndarray:
    """Part of the picture as enlarged to `size`, without the rest. Rounding may differ from enlarging it all."""
    top, bottom = np.array([rows.start, rows.stop]) * picture.height / size[0]
    left, right = np.array([columns.start, columns.stop]) * picture.width / size[1]
    # Pillow holds a box in float32, which is too coarse far along a strip. So the surroundings are cut out first.
    x = max(0, int(left) - FILTER_MARGIN)
    y = max(0, int(top) - FILTER_MARGIN)
    x_end = min(picture.width, math.ceil(right) + FILTER_MARGIN)
    y_end = min(picture.height, math.ceil(bottom) + FILTER_MARGIN)
    surroundings = picture.crop((x, y, x_end, y_end))
    region_size = (columns.stop - columns.start, rows.stop - rows.start)
    region = surroundings.resize(region_size, method, box=(left - x, top - y, right - x, bottom - y))
    return np.atleast_3d(np.asarray(region))


def _keras_region(pixels: np.ndarray, size: tuple[int, ...], rows: slice, columns: slice) -> np.ndarray:
    """Part of an image as resized to `size` by tf.image.resize's default: bilinear, without antialiasing."""
    height, width, channels = pixels.shape
    above, below, down = _neighbours(height, size[0], rows)
    left, right, across = _neighbours(width, size[1], columns)
    flat = pixels.reshape(-1, channels)
    down = down[:, None, None]
    across = across[:, None].repeat(channels, axis=1)  # NumPy is slow to broadcast along an axis of three

    def between_rows(source_columns: np.ndarray) -> np.ndarray:
        upper = flat.take(above[:, None] * width + source_columns, axis=0)
        lower = flat.take(below[:, None] * width + source_columns, axis=0)
        return upper * (1 - down) + lower * down

    return between_rows(left) * (1 - across) + between_rows(right) * across


def _neighbours(length: int, new_length: int, wanted: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each wanted position on a resized axis: the source pixels before and after it, and the latter's weight."""
    centres = np.arange(wanted.start, wanted.stop) + 0.5
    places = (centres * length / new_length - 0.5).clip(0, length - 1)
    before = places.astype(int)
    after = np.minimum(before + 1, length - 1)
    return before, after, (places - before).astype(np.float32)


def are_thumbnails(image_shape: tuple[int, ...]) -> bool:
    """Whether images have at most 64 x 64 pixels. Only such small ones are copied into a run folder."""
    return image_shape[0] * image_shape[1] <= 64 * 64

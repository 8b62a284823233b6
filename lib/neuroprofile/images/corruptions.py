"""Corruptions, which change pixel values and move no pixel: blur, noise, exposure, compression and occlusion."""

import io
import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import scipy
from PIL import Image

from neuroprofile.arrays import Array, ValueRange
from neuroprofile.changes.families import Batch, StrengthFamily
from neuroprofile.checks import require_count, require_number
from neuroprofile.images.framing import are_thumbnails
from neuroprofile.images.pixel_range import pixel_range_of


@dataclass(frozen=True, kw_only=True)
class Corruption(StrengthFamily):
    """A corruption at evenly spaced strengths. Its results are clipped to the range of pixel values.

    Args:
        limit: the greatest strength. Each corruption has a default.
        steps: the number of strengths, for each sign.
        pixel_range: the values of black and of white. By default they are read off the images.
    """

    limit: float | None = None
    steps: int = 10
    pixel_range: tuple[float, float] | None = None
    signs: ClassVar[tuple[int, ...]] = (1,)
    default_limit: ClassVar[float]
    max_limit: ClassVar[float] = 1  # beyond this, a strength has no meaning

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        if self.limit is not None:
            require_number("limit", self.limit, above=0, at_most=self.max_limit)
        if self.pixel_range is not None:
            if np.shape(self.pixel_range) != (2,):
                raise ValueError(f"pixel_range must be a pair, such as (0, 255), not {self.pixel_range!r}.")
            require_number("The start of pixel_range", self.pixel_range[0])
            require_number("The end of pixel_range", self.pixel_range[1], above=self.pixel_range[0])

    def default_limit_for(self, shape: tuple[int, ...]) -> float:
        return self.default_limit

    def strengths_for(self, shape: tuple[int, ...]) -> np.ndarray:
        limit = self.limit or self.default_limit_for(shape)
        return np.outer(limit * np.arange(1, self.steps + 1) / self.steps, self.signs).ravel().round(10)

    def fitted_to(self, inputs: Array) -> Self:
        return self if self.pixel_range else replace(self, pixel_range=pixel_range_of(inputs))

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        if self.pixel_range is None:
            raise ValueError(f"Give {type(self).__name__} a pixel_range, such as (0, 255).")
        images = batch.images.astype(np.float32).reshape(*batch.images.shape[:3], -1)
        if change.strength:
            values = ValueRange(*self.pixel_range, whole=False)
            images = clipped(self._corrupted(images, change.strength, values, batch.rows), images, values)
        return images.reshape(batch.images.shape)

    @abstractmethod
    def _corrupted(
        self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray
    ) -> np.ndarray:
        """`images` are float32 (images, height, width, channels), and `rows` are those of their `Batch`."""


@dataclass(frozen=True, kw_only=True)
class RandomCorruption(Corruption):
    """Each image keeps one random draw through all strengths, so that a stronger corruption contains a milder one."""

    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("seed", self.seed, at_least=0)

    def _generators(self, rows: np.ndarray) -> list[np.random.Generator]:
        return [np.random.default_rng([self.seed, row]) for row in rows]


class Blur(Corruption):
    """Gaussian blur, whose strength is its standard deviation in pixels. The arguments are those of `Corruption`.

    The default limit is a fifth of the square root of the shorter side: 1.1 pixels at 32, and 3 at 224.

    Example:
        >>> Blur(limit=2, steps=4).grid((32, 32, 3)).strength.tolist()
        [0.5, 1.0, 1.5, 2.0]
    """

    unit = "deviation (pixels)"
    wording = "{strength:.2g} pixels"
    max_limit = math.inf

    def default_limit_for(self, shape: tuple[int, ...]) -> float:
        return round(math.sqrt(min(shape[:2])) / 5, 1)

    def _corrupted(
        self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray
    ) -> np.ndarray:
        return scipy.ndimage.gaussian_filter(images, strength, mode="reflect", axes=(1, 2))


class GaussianNoise(RandomCorruption):
    """Independent noise on every value. The arguments are those of `Corruption`, and `seed`.

    The strength is its standard deviation as a share of the pixel range, by default up to 0.1.

    Example:
        >>> GaussianNoise(steps=2, seed=1).grid((32, 32, 3)).strength.tolist()
        [0.05, 0.1]
    """

    unit = "deviation (pixel range = 1)"
    wording = "{percent:.3g}% of the range"
    default_limit = 0.1

    def _corrupted(
        self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray
    ) -> np.ndarray:
        noise = [
            generator.standard_normal(images.shape[1:], np.float32) for generator in self._generators(rows)
        ]
        return images + np.float32(strength * values.span) * np.reshape(noise, images.shape)


class Brightness(Corruption):
    """Multiplies each value's distance from black by 1 + strength. The arguments are those of `Corruption`.

    Example:
        >>> Brightness(steps=2).grid((32, 32, 3)).strength.tolist()
        [0.3, -0.3, 0.6, -0.6]
    """

    unit = "change of brightness (share)"
    default_limit = 0.6
    signs = (1, -1)

    def in_words(self, change: Any) -> str:
        return f"{100 * abs(change.strength):.3g}% {'brighter' if change.strength > 0 else 'darker'}"

    def _corrupted(
        self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray
    ) -> np.ndarray:
        return values.low + (images - values.low) * np.float32(max(0, 1 + strength))


class Contrast(Corruption):
    """Multiplies each value's distance from the image's mean by 1 + strength. The arguments are those of `Corruption`.

    Example:
        >>> Contrast(steps=1).grid((32, 32, 3)).strength.tolist()
        [0.7, -0.7]
    """

    unit = "change of contrast (share)"
    default_limit = 0.7
    signs = (1, -1)

    def in_words(self, change: Any) -> str:
        return f"{100 * abs(change.strength):.3g}% {'more' if change.strength > 0 else 'less'}"

    def _corrupted(
        self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray
    ) -> np.ndarray:
        mean = images.mean(axis=(1, 2, 3), keepdims=True)
        return mean + (images - mean) * np.float32(max(0, 1 + strength))


class Jpeg(Corruption):
    """JPEG compression at a quality of 100 - strength. The arguments are those of `Corruption`.

    By default the quality goes down to 20 for images of up to 64 x 64 pixels, and to 10 for larger ones.

    Example:
        >>> Jpeg(steps=2).grid((32, 32, 3)).strength.tolist()
        [40.0, 80.0]
    """

    unit = "quality lost (of 100)"
    max_limit = 99

    def default_limit_for(self, shape: tuple[int, ...]) -> float:
        return 80 if are_thumbnails(shape) else 90

    def in_words(self, change: Any) -> str:
        return f"quality {_jpeg_quality(change.strength)}"

    def _corrupted(
        self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray
    ) -> np.ndarray:
        """JPEG has only RGB and grey, so any other number of channels is compressed channel by channel."""
        as_bytes = ((images - values.low) * (255 / values.span)).round().clip(0, 255).astype(np.uint8)
        for image in as_bytes:
            pictures = [image] if image.shape[2] == 3 else image.transpose(2, 0, 1)
            for picture in pictures:
                file = io.BytesIO()
                Image.fromarray(picture).save(file, "JPEG", quality=_jpeg_quality(strength))
                picture[...] = Image.open(file)
        return values.low + as_bytes * np.float32(values.span / 255)


class Occlusion(RandomCorruption):
    """A grey square at a random place inside the image. The arguments are those of `Corruption`, and `seed`.

    The strength is the square's side as a share of the image's shorter side, by default up to 0.4.

    Example:
        >>> Occlusion(steps=2).grid((32, 32, 3)).strength.tolist()
        [0.2, 0.4]
    """

    unit = "side of the square (share)"
    wording = "{percent:.3g}% of the side"
    default_limit = 0.4

    def _corrupted(
        self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray
    ) -> np.ndarray:
        size = np.array(images.shape[1:3])
        side = max(1, round(min(1, strength) * size.min()))
        occluded = images.copy()
        for image, generator in zip(occluded, self._generators(rows), strict=True):
            top, left = (generator.random(2) * (size - side + 1)).astype(int)
            image[top : top + side, left : left + side] = values.low + values.span / 2
        return occluded


def clipped(corrupted: np.ndarray, original: np.ndarray, values: ValueRange) -> np.ndarray:
    """`corrupted` as float32, clipped to `values`. A pixel that lay outside the range already may stay where it was."""
    original = original.astype(np.float32, copy=False)
    return corrupted.clip(np.minimum(original, values.low), np.maximum(original, values.high)).astype(
        np.float32
    )


def _jpeg_quality(strength: float) -> int:
    return max(1, round(100 - strength))

"""Changes that move no pixel: blur, noise, exposure, compression, occlusion and gradient attacks."""

import io
import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import scipy
from PIL import Image

from neuroprofile.arrays import Array, ValueRange
from neuroprofile.changes.families import Batch, Ladder
from neuroprofile.changes.geometric import padded, transform
from neuroprofile.checks import require_count, require_number
from neuroprofile.data.dataset import are_thumbnails, pixel_range_of
from neuroprofile.data.framing import Framing
from neuroprofile.models.base import Gradient


@dataclass(frozen=True, kw_only=True)
class PixelFamily(Ladder):
    """`steps` even strengths up to `limit`. Unless given, `pixel_range` (black, white) is read off the images."""

    limit: float | None = None
    steps: int = 10
    pixel_range: tuple[float, float] | None = None
    signs: ClassVar[tuple[int, ...]] = (1,)
    greatest: ClassVar[float] = 1
    usual: ClassVar[float]  # the limit, if none is given

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        if self.limit is not None:
            require_number("limit", self.limit, above=0, at_most=self.greatest)
        if self.pixel_range is not None:
            if np.shape(self.pixel_range) != (2,):
                raise ValueError(f"pixel_range must be a pair, such as (0, 255), not {self.pixel_range!r}.")
            require_number("The start of pixel_range", self.pixel_range[0])
            require_number("The end of pixel_range", self.pixel_range[1], above=self.pixel_range[0])

    def levels(self, shape: tuple[int, ...]) -> np.ndarray:
        outward = (self.limit or self.usual_limit(shape)) * np.arange(1, self.steps + 1) / self.steps
        return np.outer(outward, self.signs).ravel().round(10)

    def suited(self, images: Array) -> Self:
        return self if self.pixel_range else replace(self, pixel_range=pixel_range_of(images))

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        if self.pixel_range is None:
            raise ValueError(f"Give {type(self).__name__} a pixel_range, such as (0, 255).")
        images = batch.images.astype(np.float32).reshape(*batch.images.shape[:3], -1)
        if change.strength:
            values = ValueRange(*self.pixel_range, whole=False)
            images = in_range(self._changed(images, change.strength, values, batch.rows), images, values)
        return images.reshape(batch.images.shape)

    def usual_limit(self, shape: tuple[int, ...]) -> float:
        return self.usual

    @abstractmethod
    def _changed(self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class SeededFamily(PixelFamily):
    """Each image keeps one random draw through all strengths, so a stronger change contains a milder one."""

    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("seed", self.seed, at_least=0)

    def _generators(self, rows: np.ndarray) -> list[np.random.Generator]:
        return [np.random.default_rng([self.seed, row]) for row in rows]


class Blur(PixelFamily):
    """Gaussian blur. The usual limit is a fifth of the root of the shorter side: 1.1 pixels at 32, and 3 at 224."""

    unit = "deviation (pixels)"
    wording = "{strength:.2g} pixels"
    greatest = math.inf

    def usual_limit(self, shape: tuple[int, ...]) -> float:
        return round(math.sqrt(min(shape[:2])) / 5, 1)

    def _changed(self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray) -> Any:
        return scipy.ndimage.gaussian_filter(images, strength, mode="reflect", axes=(1, 2))


class GaussianNoise(SeededFamily):
    """Noise on every value, with a deviation of up to a tenth of the pixel range."""

    unit = "deviation (pixel range = 1)"
    wording = "{percent:.3g}% of the range"
    usual = 0.1

    def _changed(self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray) -> Any:
        draws = [each.standard_normal(images.shape[1:], np.float32) for each in self._generators(rows)]
        return images + np.float32(strength * values.span) * np.reshape(draws, images.shape)


class Brightness(PixelFamily):
    """Multiplies each value's distance from black by 1 + strength, up to 0.6 either way."""

    unit = "change of brightness (share)"
    usual = 0.6
    signs = (1, -1)

    def worded(self, strength: float) -> str:
        return f"{100 * abs(strength):.3g}% {'brighter' if strength > 0 else 'darker'}"

    def _changed(self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray) -> Any:
        return values.low + (images - values.low) * np.float32(max(0, 1 + strength))


class Contrast(PixelFamily):
    """Multiplies each value's distance from the image's mean by 1 + strength, up to 0.7 either way."""

    unit = "change of contrast (share)"
    usual = 0.7
    signs = (1, -1)

    def worded(self, strength: float) -> str:
        return f"{100 * abs(strength):.3g}% {'more' if strength > 0 else 'less'}"

    def _changed(self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray) -> Any:
        mean = images.mean(axis=(1, 2, 3), keepdims=True)
        return mean + (images - mean) * np.float32(max(0, 1 + strength))


class Jpeg(PixelFamily):
    """Compression at a quality of 100 - strength: down to 20 for thumbnails, and to 10 for larger images."""

    unit = "quality lost (of 100)"
    greatest = 99

    def usual_limit(self, shape: tuple[int, ...]) -> float:
        return 80 if are_thumbnails(shape) else 90

    def worded(self, strength: float) -> str:
        return f"quality {max(1, round(100 - strength))}"

    def _changed(self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray) -> Any:
        levels = ((images - values.low) * (255 / values.span)).round().clip(0, 255).astype(np.uint8)
        quality = max(1, round(100 - strength))
        for image in levels:
            for picture in [image] if image.shape[2] == 3 else image.transpose(2, 0, 1):
                stream = io.BytesIO()
                Image.fromarray(picture).save(stream, "JPEG", quality=quality)
                picture[...] = Image.open(stream)
        return values.low + levels * np.float32(values.span / 255)


class Occlusion(SeededFamily):
    """A grey square somewhere inside the image, whose side is up to 0.4 of the shorter side."""

    unit = "side of the square (share)"
    wording = "{percent:.3g}% of the side"
    usual = 0.4

    def _changed(self, images: np.ndarray, strength: float, values: ValueRange, rows: np.ndarray) -> Any:
        size, covered = np.array(images.shape[1:3]), images.copy()
        side = max(1, round(min(1, strength) * size.min()))
        for image, generator in zip(covered, self._generators(rows), strict=True):
            top, left = (generator.random(2) * (size - side + 1)).astype(int)
            image[top : top + side, left : left + side] = values.low + values.span / 2
        return covered


def pixel_noise(batch: Batch, strength: float, *, values: ValueRange, seed: int) -> np.ndarray:
    """A random change whose L2 norm is at most the strength. Each image keeps one seeded direction."""
    size = batch.images[0].size
    draws = np.array([np.random.default_rng([seed, row]).standard_normal(size) for row in batch.rows])
    draws *= strength * values.span / np.linalg.norm(draws, axis=1, keepdims=True)
    return in_range(batch.images + draws.reshape(batch.images.shape), batch.images, values)


def attack(batch: Batch, strength: float, gradient: Gradient, values: ValueRange, steps: int) -> np.ndarray:
    """Steps along the gradient's sign, no pixel moving further than `strength` of the value range.

    One step is FGSM. More are PGD, from the image itself and with steps that add up to 2.5 times the strength.
    """
    start = attacked = batch.images.astype(np.float32)
    bound = strength * values.span
    for _ in range(steps):
        moved = attacked + bound * min(1, 2.5 / steps) * np.sign(gradient(attacked, batch.labels))
        attacked = in_range(moved.clip(start - bound, start + bound), start, values)
    return attacked


def there_and_back(batch: Batch, angle: float) -> np.ndarray:
    """A turn followed by its opposite: the blur of two rotations, with no rotation left and no corner lost."""
    height, width = batch.images.shape[1:3]
    room = math.ceil((math.hypot(height, width) - min(height, width)) / 2) + 1
    turned = padded(batch.images, room, batch.fill)
    for turn in (angle, -angle):
        turned = transform(turned, rotate=turn, fill=batch.fill)
    return turned[:, room:-room, room:-room]


def in_range(changed: np.ndarray, original: np.ndarray, values: ValueRange) -> np.ndarray:
    """`changed`, clipped to the range. A pixel that lay outside it before the change may stay where it was."""
    original = original.astype(np.float32, copy=False)
    low, high = np.minimum(original, values.low), np.maximum(original, values.high)
    return changed.clip(low, high).astype(np.float32)


def without_content(
    shape: tuple[int, ...], count: int, pixel_range: tuple[float, float], seed: int, finest: float = 0
) -> np.ndarray:
    """Images of no class: blank frames, and noise of up to `finest` cells a side or of single pixels."""
    generator, images = np.random.default_rng(seed), np.empty((count, *(*shape, 1)[:3]), np.float32)
    for image in images:
        power = generator.choice([0, generator.random(), 1], p=[0.2, 0.5, 0.3])
        side = max(1, round((finest or max(shape[:2])) ** power))
        cells = generator.uniform(*pixel_range, (side, side, generator.choice([1, image.shape[2]])))
        image[:] = Framing(resize=shape[:2]).of_array(cells.astype(np.float32))
    return images.reshape(count, *shape)

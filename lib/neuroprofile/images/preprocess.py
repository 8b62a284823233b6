"""`Preprocess`: from pictures to what a model takes. It implements `models.preprocessor.Preprocessor`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from neuroprofile.arrays import Array, ValueRange, as_array
from neuroprofile.checks import numbers_of, require_choice, require_count, require_number
from neuroprofile.images.framing import INTERPOLATIONS, Framing, framed
from neuroprofile.images.reading.loading import load_for_shape
from neuroprofile.models.base import Backend
from neuroprofile.models.layouts import layouts_for
from neuroprofile.models.probe import Shape

# The sizes of CIFAR, MNIST, scikit-learn's digits, Tiny ImageNet and ImageNet. Stored identities depend on the order.
PROBE_SIDES = (32, 28, 8, 64, 224)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """How images become a model's input. They are resized, centre-cropped, and then normalised.

    The model gets `(pixels * scale - mean) / std`. A transformation under test is applied just before that arithmetic.

    Args:
        scale: the factor for the pixel values, such as 1 / 255.
        mean: one number, or one for each channel.
        std: likewise.
        bgr: reverse the channels before the arithmetic. `mean` and `std` are then in BGR order too.
        resize: the length of the shorter side, or (height, width).
        crop: the side of a square, or (height, width).
        interpolation: "bilinear", "bicubic", "nearest", "lanczos", "box" or "hamming" as in Pillow, or "keras".
        bits: how many bits a 16-bit picture file uses. Its values up to 2**bits - 1 become 0 to 255.

    Example:
        >>> preprocess = Preprocess(scale=1 / 255, resize=10, crop=8)
        >>> net = Classifier("mine.onnx", preprocess=preprocess)
        >>> net.trace(np.zeros((2, 30, 40, 1), dtype=np.uint8)).logits.shape  # the model takes 8 x 8 pixels
        (2, 10)
    """

    scale: float = 1.0
    mean: Any = None
    std: Any = None
    bgr: bool = False
    resize: Any = None
    crop: Any = None
    interpolation: str = "bilinear"
    bits: int | None = None

    def __post_init__(self) -> None:
        require_number("scale", self.scale, above=0)
        require_choice("interpolation", self.interpolation, INTERPOLATIONS)
        if self.bgr not in (True, False):
            raise ValueError(f"bgr must be True or False, not {self.bgr!r}.")
        if self.bits is not None and self.bits not in range(1, 17):
            raise ValueError(f"bits must be a whole number from 1 to 16, not {self.bits!r}.")
        # As plain Python values, since an identity hashes their repr. The class is frozen, hence `vars`.
        vars(self).update(
            scale=float(self.scale),
            mean=numbers_of("mean", self.mean, above=-np.inf),
            std=numbers_of("std", self.std, above=0),
            bgr=bool(self.bgr),
            resize=_checked_size("resize", self.resize),
            crop=_checked_size("crop", self.crop),
            bits=self.bits and int(self.bits),
        )
        if self.mean and self.std and len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(
                f"mean has {len(self.mean)} values, but std has {len(self.std)}. Give one value for each channel."
            )

    @property
    def framing(self) -> Framing:
        return Framing(self.resize, self.crop, self.interpolation, self.bits)

    @property
    def channels(self) -> int | None:
        """How many channels the images must have, if the settings imply a number."""
        n_values = max(len(self.mean or ()), len(self.std or ()))
        if n_values > 1:
            return n_values
        return 3 if self.bgr else None

    def departures(self) -> dict[str, Any]:
        """The fields that differ from their defaults. A field added later thus changes no stored identity."""
        values = vars(self)
        return {
            field.name: values[field.name] for field in fields(self) if values[field.name] != field.default
        }

    def for_further_inputs(self, values: ValueRange) -> Self:
        """Beside deep pictures that were bright, a dark one is no sign of fewer bits."""
        # 16-bit pictures give fractions. So does Keras's resizing of 8-bit ones, where they prove nothing.
        were_deep = not values.whole and self.interpolation != "keras"
        return replace(self, bits=16) if were_deep and not self.bits else self

    def load(self, given: Any, backend: Backend, runs_on: Callable[[Shape], bool]) -> Array:
        """Images as a `Classifier` traces them: read, if `given` is a path, then resized and cropped."""
        if isinstance(given, str | os.PathLike):
            return load_for_shape(given, backend.input_shape, preprocess=self).images
        array = as_array(given, "Images")
        if array.ndim < 2:
            raise ValueError(f"Images must have the shape (n, height, width, channels), not {array.shape}.")
        if array.ndim < 4 and self._is_one_image(array.shape, backend, runs_on):
            raise ValueError(f"{array.shape} is one image: the batch axis is missing. Pass image[None].")
        return framed(array, self.framing)

    def _is_one_image(self, shape: Shape, backend: Backend, runs_on: Callable[[Shape], bool]) -> bool:
        """Whether an array of two or three axes would do as one image, and will not do as a batch."""
        has_channel_axis = len(shape) == 3 and shape[2] in (1, 3, 4) and shape[1] > 4
        if has_channel_axis and (self.channels or self.framing):
            return True
        if not (has_channel_axis or layouts_for(backend, shape)):
            return False
        if self.framing:
            return len(shape) == 2
        return not runs_on(shape[1:]) and (has_channel_axis or backend.input_shape is not None)

    def probe_shapes(self) -> list[Shape]:
        """The size that this gives, and then common sizes, each in colour and in grey."""
        sizes = filter(None, (self.crop or self.resize, *PROBE_SIDES))
        return [(*np.broadcast_to(size, 2).tolist(), channels) for size in sizes for channels in (3, 1)]

    def normalised(self, batch: np.ndarray) -> np.ndarray:
        """`(batch * scale - mean) / std`, for a float32 batch with its channels last."""
        channels = self.channels
        if channels and batch.shape[3:] != (channels,):
            raise ValueError(
                f"This preprocessing is for channels-last images with {channels} channels, but these have "
                f"the shape {batch.shape[1:]}. Convert them, or give a single mean and std."
            )
        if self.bgr:
            batch = batch[..., ::-1]
        batch = batch * self.scale
        if self.mean:
            batch = batch - _along_a_row(self.mean, batch.shape[2:3])
        if self.std:
            batch = batch / _along_a_row(self.std, batch.shape[2:3])
        return batch

    def undoing(self, sample: list[np.ndarray]) -> Callable[[np.ndarray], np.ndarray] | None:
        """A function that turns a data set's float images back into pixels, or None if they seem to be pixels.

        A PyTorch or TensorFlow data set may give images that are already scaled, or normalised too. That is judged
        from the values in a `sample` of them.
        """

        def unnormalised(image: np.ndarray) -> np.ndarray:
            pixels = (image * np.float32(self.std or 1) + np.float32(self.mean or 0)) / self.scale
            return pixels[..., ::-1] if self.bgr else pixels

        low = min(image.min() for image in sample)
        high = max(image.max() for image in sample)
        # About 1,000 values of each image.
        pixels = np.concatenate([unnormalised(image).ravel()[:: 1 + image.size // 1000] for image in sample])
        # Signed pixels that are still to be normalised, such as a CT scan's, would lie far beyond this.
        is_in_range = abs(pixels).max() < 2 * max(255, 1 / self.scale)
        were_whole = all(np.array_equal(image, image.round()) for image in sample)
        become_whole = abs(pixels - pixels.round()).max() < 0.01
        if is_in_range and become_whole and not were_whole:
            return unnormalised
        if low > -0.1 and high < 1.1:  # on 0..1, which bicubic resizing overshoots a little
            return (lambda image: image / self.scale) if self.scale < 1 else None
        return unnormalised if is_in_range and low < 0 else None

    def gradient_before(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient at the model's input, as a direction among pixels. `scale` would only change its length."""
        if self.std:
            gradient = gradient / _along_a_row(self.std, gradient.shape[2:3])
        return gradient[..., ::-1] if self.bgr else gradient


@lru_cache(16)
def _along_a_row(values: tuple[float, ...], width: Shape) -> float | np.ndarray:
    """One number, or each channel's repeated across the width, since NumPy is slow to broadcast an axis of three."""
    return values[0] if len(values) == 1 else np.tile(np.array(values, np.float32), (*width, 1))


def _checked_size(name: str, given: Any) -> int | tuple[int, ...] | None:
    """One length, or (height, width)."""
    if given is None:
        return None
    lengths = np.ravel(given).tolist()
    if len(lengths) not in (1, 2):
        raise ValueError(f"{name} must be one length, or (height, width), not {given!r}.")
    for length in lengths:
        require_count(name, length)
    return int(lengths[0]) if len(lengths) == 1 else tuple(lengths)

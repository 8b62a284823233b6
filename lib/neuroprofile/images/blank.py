"""Blank frames, such as those of a covered lens: images of one plain colour, apart from sensor noise.

A network predicts some class for such a frame, often with high confidence. So they are found by a rule on the pixels,
which `serving/export` repeats in the exported graph.

An image's *contrast* is the widest range of values within any one of its channels. An image is *plain* if that is a
small share of the pixel range. A plain image is *blank*, unless the data set has plain images like it, as one of
faultless surfaces or of night scenes does. An image without any contrast is always blank.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from neuroprofile.arrays import Array, batches, evenly

# As a share of the pixel range: 32 levels of 255. Gaussian noise with a deviation of 3 levels spans about 27 in a
# picture of 224 x 224 pixels.
MAX_PLAIN_CONTRAST = 1 / 8
COVERED_LENS_LEVELS = 4  # the sensor noise of a covered lens, which is no smaller if the data set is dim
MAX_SAMPLE_SIZE = 1000  # images of a data set that are searched for plain ones, which bounds the time
# Fewer plain images than this, in number or as a share of the sample, are taken for accidents.
MIN_PLAIN_IMAGES = 3
MIN_PLAIN_SHARE = 0.005
# The most extreme of a data set's plain images may be accidents too, so this share is ignored at each end.
TRIMMED_SHARE = 0.02
GLANCE_SIDE = 4  # pixels along each side of the grid at which `_may_be_plain` looks


@dataclass(frozen=True)
class PlainImages:
    """The bounds within which a data set's own plain images lie.

    Attributes:
        darkest: (channels,), the lowest value in each channel.
        brightest: (channels,), the highest.
        min_contrast: their contrast is above this.
    """

    darkest: np.ndarray
    brightest: np.ndarray
    min_contrast: float

    @classmethod
    def among(cls, images: Array, pixel_range: tuple[float, float]) -> Self | None:
        """From a sample of a data set, or None if it has hardly any plain images."""
        rows = np.array(evenly(range(len(images)), MAX_SAMPLE_SIZE))
        parts = [_channel_extremes(images[rows[part]]) for part in batches((len(rows), *images.shape[1:]))]
        lows, highs = np.concatenate(parts, axis=1)
        contrasts = (highs - lows).max(axis=1)
        is_plain = (contrasts > 0) & (contrasts <= plain_contrast(pixel_range))
        if is_plain.sum() < max(MIN_PLAIN_IMAGES, MIN_PLAIN_SHARE * len(rows)):
            return None

        least_contrast = np.quantile(contrasts[is_plain], TRIMMED_SHARE, method="higher")
        darkest = np.quantile(lows[is_plain], TRIMMED_SHARE, axis=0, method="higher")
        brightest = np.quantile(highs[is_plain], 1 - TRIMMED_SHARE, axis=0, method="lower")
        # New images reach a little beyond those of a sample.
        margin = np.median(contrasts[is_plain]) / 2
        return cls(
            darkest=darkest - margin, brightest=brightest + margin, min_contrast=float(least_contrast / 2)
        )

    def arrays(self) -> dict[str, Any]:
        """Named arrays for an .npz file."""
        return {"plain_colours": [self.darkest, self.brightest], "plain_contrast": self.min_contrast}

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray]) -> Self | None:
        """The inverse of `arrays`, or None if the file has no such arrays."""
        if "plain_colours" not in stored:
            return None
        darkest, brightest = stored["plain_colours"]
        return cls(darkest=darkest, brightest=brightest, min_contrast=float(stored["plain_contrast"]))


def plain_contrast(pixel_range: tuple[float, float]) -> float:
    """The highest contrast of a plain image, in pixel values."""
    black, white = pixel_range
    span = white - black
    counts_levels = black >= 0 and span > 2 * COVERED_LENS_LEVELS and span % 1 == 0
    return float(max(MAX_PLAIN_CONTRAST * span, COVERED_LENS_LEVELS if counts_levels else 0))


def are_blank(images: np.ndarray, pixel_range: tuple[float, float], usual: PlainImages | None) -> np.ndarray:
    """(images,): whether each is a blank frame.

    Args:
        images: (images, height, width, channels), or without the channels.
        pixel_range: the data set's values of black and of white.
        usual: the data set's own plain images, if it has any.
    """
    max_contrast = plain_contrast(pixel_range)
    if len(images) == 1 and not _may_be_plain(images[0], max_contrast):
        return np.zeros(1, bool)
    lows, highs = _channel_extremes(images)
    contrasts = (highs - lows).max(axis=1)
    is_plain = contrasts <= max_contrast
    if usual is None:
        return is_plain
    has_usual_colour = ((lows >= usual.darkest) & (highs <= usual.brightest)).all(axis=1)
    return is_plain & ~(has_usual_colour & (contrasts > usual.min_contrast))


def _may_be_plain(image: np.ndarray, max_contrast: float) -> bool:
    """Whether a few pixels of the first channel are alike. They seldom are, which saves reading the whole image."""
    height, width = image.shape[:2]
    plane = image[..., 0] if image.ndim == 3 else image
    grid = plane[:: height // GLANCE_SIDE + 1, :: width // GLANCE_SIDE + 1]
    values = grid.ravel().tolist()  # for so few, Python's min and max are quicker than NumPy's
    return max(values) - min(values) <= max_contrast


def _channel_extremes(images: np.ndarray) -> np.ndarray:
    """(2, images, channels): the lowest and the highest value in each channel, as float32."""
    if images.ndim == 3:
        images = images[..., None]
    # One axis at a time, since NumPy reduces whole rows of pixels many times faster.
    return np.array([images.min(axis=1).min(axis=1), images.max(axis=1).max(axis=1)], np.float32)

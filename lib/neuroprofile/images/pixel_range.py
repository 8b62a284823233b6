"""The range of an image set's pixel values, estimated from a sample of it."""

from collections.abc import Sequence

import numpy as np

from neuroprofile.arrays import Array, ValueRange, as_many_as_fit, evenly, extremes, require_finite

_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))


def pixel_range_of(images: Array) -> tuple[float, float]:
    """A usual range of which the images fill over half, and otherwise their own."""
    sample = pixel_sample(images)
    low, high = ValueRange.of(sample)[:2] if sample.size else (0.0, 1.0)
    for start, end in _USUAL_RANGES:
        if start <= low and high <= end and high - low > (end - start) / 2:
            return start, end
    return (low, high) if high > low else (min(low, 0.0), max(high, 1.0))


def scale_problem(images: Array, known: Sequence[float], owner: str) -> str | None:
    """If the pixels are on another scale than from `known[0]` to `known[1]`. Dark or bright images are not."""
    if not (sample := pixel_sample(images, 64)).size:
        return None
    (lows, highs, whole), usual = extremes(sample), np.ptp(known)
    span, are_bytes = highs.max() - lows.min(), whole and lows.min() >= 0 and highs.max() <= 255
    is_near_1 = 0 < span < min(6, usual / 10) and (not whole or len(sample) >= 10)
    if not (is_near_1 or 128 <= span < usual / 20 or (span >= 2 * usual and not (are_bytes and usual >= 64))):
        return None
    found = f"from {lows.min():g} to {highs.max():g}, and not from {known[0]:g} to {known[1]:g}"
    return f"These pixels run {found}. Give images on the scale of {owner}."


def pixel_sample(images: Array, most: int = 1000) -> np.ndarray:
    """At most `most` evenly spaced images, as float32. NaN and infinity are refused."""
    rows = np.array(evenly(range(len(images)), as_many_as_fit(images.shape[1:], most, 2**23)), np.int64)
    sample = np.asarray(images[rows], np.float32)
    if not np.isfinite(sample).all():
        row = rows[np.argmin(np.isfinite(sample).reshape(len(rows), -1).all(axis=1))]
        require_finite(images[row : row + 1], "Images", row)
    return sample

"""The range of an image set's pixel values, estimated from a sample of it."""

from collections.abc import Sequence

import numpy as np

from neuroprofile.arrays import Array, ValueRange, as_many_as_fit, evenly, require_finite

# The ranges that pixels are usually scaled to.
_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
# A sample has at most so many values: 32 MiB as float32.
_MAX_SAMPLE_VALUES = 2**23
# Pixels that were scaled to 0..1 or standardised span less than this. With ImageNet's means and deviations, 4.8.
_MAX_NORMALISED_SPAN = 6
# The brightest pixel of a picture reaches this share of white. Darker frames are not told from a covered lens.
_MIN_PEAK = 0.25


def pixel_range_of(images: Array) -> tuple[float, float]:
    """The lowest and highest pixel value: a usual range if the images fill over half of it, or else their own."""
    sample = pixel_sample(images)
    if not sample.size:
        return _USUAL_RANGES[0]
    low, high, _ = ValueRange.of(sample)
    for start, end in _USUAL_RANGES:
        if start <= low and high <= end and high - low > (end - start) / 2:
            return start, end
    if low == high:
        return min(low, 0.0), max(high, 1.0)
    return low, high


def scale_problem(images: Array, known: Sequence[float], owner: str, *, labelled: bool = False) -> str | None:
    """A message if the pixels are on another scale than `known`, the (low, high) of what it calls `owner`.

    Images that are merely dark or bright must pass, so only the three usual mistakes are looked for. Blank frames
    pass too, unless they are `labelled` as members of classes. The factors in these rules were chosen by judgement.
    """
    sample = pixel_sample(images, 64)
    if not sample.size:
        return None
    low = float(sample.min())
    high = float(sample.max())
    are_whole = images.dtype.kind != "f" or np.array_equal(sample, sample.round())
    span = high - low
    known_span = known[1] - known[0]

    are_narrow = 0 < span < min(_MAX_NORMALISED_SPAN, known_span / 10)
    are_normalised = are_narrow and (labelled or _lie_where_normalised_pixels_do(sample, known))
    have_too_few_bits = 128 <= span < known_span / 20 and (labelled or high <= 255)
    # Bytes may well be brighter than a dim set of bytes.
    may_be_bright = are_whole and low >= 0 and high <= 255 and known_span >= 64
    are_too_large = span >= 2 * known_span and not may_be_bright
    if are_normalised or have_too_few_bits or are_too_large:
        return (
            f"The pixel values range from {low:g} to {high:g}, but {known[0]:g} to {known[1]:g} is "
            f"expected. Give images on the same scale as {owner}."
        )
    return None


def _lie_where_normalised_pixels_do(sample: np.ndarray, known: Sequence[float]) -> bool:
    """Whether a narrow band of values is that of pictures divided by 255 or standardised, and not of blank frames."""
    black, white = known
    is_known_normalised = white - black < _MAX_NORMALISED_SPAN
    if sample.min() < 0:
        return not is_known_normalised and sample.min() > -_MAX_NORMALISED_SPAN
    divided_white = min(white, 255) / 255
    highest = np.float32(1 / 255 if is_known_normalised else 1)
    # The sensor noise of a covered lens may take only the two lowest levels.
    return _MIN_PEAK * divided_white < sample.max() <= highest and len(np.unique(sample)) > 2


def pixel_sample(images: Array, most: int = 1000) -> np.ndarray:
    """At most `most` evenly spaced images, as float32. NaN and infinity are refused."""
    size = as_many_as_fit(images.shape[1:], most, _MAX_SAMPLE_VALUES)
    rows = np.array(evenly(range(len(images)), size), np.int64)
    sample = np.asarray(images[rows], np.float32)
    if images.dtype.kind == "f" and not np.isfinite(sample).all():
        for row in rows:
            require_finite(images[row : row + 1], "Images", row)
    return sample

"""What a set of images says of how to change them: which values are black and white, and what lies outside."""

from collections.abc import Sequence

import numpy as np

from neuroprofile.arrays import Array, as_many_as_fit, evenly, require_finite
from neuroprofile.changes.geometric import REFLECT, Fill

_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
# A background is plain if this share of the outermost pixels lies this near to one value, as a share of the range.
_PLAIN_SHARE, _NEAR = 0.6, 0.02


def pixel_range_of(images: Array) -> tuple[float, float]:
    """A usual range of which the images fill over half, and otherwise their own."""
    sample = _sample(images)
    low, high = (float(sample.min()), float(sample.max())) if sample.size else (0.0, 1.0)
    for start, end in _USUAL_RANGES:
        if start <= low and high <= end and high - low > (end - start) / 2:
            return start, end
    return (low, high) if high > low else (min(low, 0.0), max(high, 1.0))


def fill_for(images: Array) -> Fill:
    """A plain background goes on beyond the border. Any other is reflected, or the filling would be the test."""
    sample = _sample(images)
    sample = sample.reshape(*sample.shape[:3], -1)
    rim = np.vstack(
        [edges.reshape(-1, sample.shape[3]) for edges in (sample[:, [0, -1]], sample[:, :, [0, -1]])]
    )
    usual = float(np.median(rim))
    # In every channel: one value cannot continue a coloured background, and a reflection can.
    plain = (abs(rim - usual) <= _NEAR * np.ptp(sample)).all(axis=1)
    return usual if plain.mean() >= _PLAIN_SHARE else REFLECT


def scale_caution(images: Array, known: Sequence[float], owner: str) -> str | None:
    """For images whose pixels span far less, or more, than from `known[0]` to `known[1]`."""
    sample = _sample(images, 64)
    if sample.size == 0 or 0.05 * np.ptp(known) < np.ptp(sample) < 2 * np.ptp(known):
        return None
    return (
        f"These pixels run from {sample.min():g} to {sample.max():g}, and not from {known[0]:g} to {known[1]:g}. "
        f"Give images on the scale of {owner}."
    )


def _sample(images: Array, most: int = 1000) -> np.ndarray:
    rows = np.array(evenly(range(len(images)), as_many_as_fit(images.shape[1:], most, 2**23)), np.int64)
    sample = np.asarray(images[rows], np.float32)
    if not np.isfinite(sample).all():
        row = rows[np.argmin(np.isfinite(sample).reshape(len(rows), -1).all(axis=1))]
        require_finite(images[row : row + 1], "Images", row)
    return sample

"""Affine transformations of a batch of images, as one product with a sparse matrix of bilinear weights."""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from neuroprofile.arrays import Array, as_images, batches, require_finite
from neuroprofile.changes.families import REFLECT, Change, Fill, require_fill
from neuroprofile.checks import require_number
from neuroprofile.images.pixel_range import pixel_sample

# A background counts as plain if this share of the border pixels has about one value. Chosen by trial.
PLAIN_SHARE = 0.6
# "About one value", as a share of the range of pixel values.
PLAIN_TOLERANCE = 0.02
VALUES_IN_A_BATCH = 2**19  # 2 MB as float32, which stays in the processor's cache


def transform(
    images: ArrayLike | Array,
    *,
    rotate: float = 0.0,
    shift: tuple[float, float] = (0.0, 0.0),
    scale: tuple[float, float] = (1.0, 1.0),
    fill: Fill = 0.0,
) -> np.ndarray:
    """Scale, then rotate, then shift images, in one pass of bilinear interpolation.

    Args:
        images: (images, height, width, channels) or (images, height, width).
        rotate: degrees counter-clockwise, about the centre.
        shift: pixels to the right, and pixels down.
        scale: the factors for the width and for the height.
        fill: the value of what comes in from beyond the border, or "reflect" to mirror the image there.

    Returns:
        A float32 array of the same shape.

    Example:
        >>> transform([[[1, 2], [3, 4]]], rotate=90).tolist()
        [[[2.0, 4.0], [1.0, 3.0]]]
    """
    images = as_images(images)
    require_number("rotate", rotate)
    require_fill(fill)
    _require_pair("shift", shift, above=-np.inf)
    _require_pair("scale", scale, above=0)
    change = Change(rotate=rotate, shift_x=shift[0], shift_y=shift[1], scale_x=scale[0], scale_y=scale[1])
    return apply_change(images, change, fill)


def apply_change(images: Array, change: Change, fill: Fill) -> np.ndarray:
    """As `transform`, for arguments that are known to be sound."""
    height, width = images.shape[1:3]
    matrix = _sampling_matrix(change, height, width, reflect=fill == REFLECT)
    result = np.empty(images.shape, np.float32)
    for part in batches(images.shape, VALUES_IN_A_BATCH):
        batch = images[part]
        require_finite(batch, "Images", part.start)
        result[part] = _resample(matrix, batch, fill)
    return result


def mean_displacement(change: Change, shape: tuple[int, ...]) -> float:
    """How many pixels an affine transformation moves the pixels of an image of this shape, on average."""
    offsets = _offsets_from_centre(*shape[:2])
    moved = _linear_part(change) @ offsets + [[change.shift_x], [change.shift_y]]
    return float(np.hypot(*(moved - offsets)).mean())


def padded(images: np.ndarray, margin: int, fill: Fill) -> np.ndarray:
    """The images as float32, with `margin` pixels of `fill` on every side."""
    images = np.asarray(images, np.float32)
    margins = [(0, 0), (margin, margin), (margin, margin), (0, 0)][: images.ndim]
    if fill == REFLECT:
        return np.pad(images, margins, mode="symmetric")
    return np.pad(images, margins, constant_values=fill)


def fill_for(images: Array) -> Fill:
    """The value of the images' plain background, or "reflect" if they have none.

    Any other fill would itself look like a corruption, and cause failures that the transformation does not.
    """
    sample = pixel_sample(images)
    sample = sample.reshape(*sample.shape[:3], -1)
    edges = sample[:, [0, -1]], sample[:, :, [0, -1]]
    border = np.vstack([pixels.reshape(-1, sample.shape[3]) for pixels in edges])
    background = float(np.median(border))
    # In every channel: one value cannot continue a coloured background, and a reflection can.
    is_plain = (abs(border - background) <= PLAIN_TOLERANCE * np.ptp(sample)).all(axis=1)
    return background if is_plain.mean() >= PLAIN_SHARE else REFLECT


def _require_pair(name: str, pair: tuple[float, float], *, above: float) -> None:
    if np.shape(pair) != (2,):
        raise ValueError(f"{name} must be a pair (x, y), not {pair!r}.")
    for value in pair:
        require_number(name, value, above=above)


def _linear_part(change: Change) -> np.ndarray:
    """The 2 x 2 matrix that scales and rotates (x, y) offsets from the centre. y points down, hence the signs."""
    cos = np.cos(np.radians(change.rotate))
    sin = np.sin(np.radians(change.rotate))
    return np.array([[cos, sin], [-sin, cos]]) * (change.scale_x, change.scale_y)


def _offsets_from_centre(height: int, width: int) -> np.ndarray:
    """(2, pixels): every pixel's x and y."""
    y, x = np.indices((height, width)).reshape(2, -1)
    return np.stack([x - (width - 1) / 2, y - (height - 1) / 2])


def _sampling_matrix(change: Change, height: int, width: int, *, reflect: bool) -> "scipy.sparse.csr_array":
    """(pixels, pixels + 1): for each output pixel, the bilinear weights of the four input pixels around its source.

    The last column stands for everything beyond the border.
    """
    offsets = _offsets_from_centre(height, width) - [[change.shift_x], [change.shift_y]]
    sources = np.linalg.inv(_linear_part(change)) @ offsets + [[(width - 1) / 2], [(height - 1) / 2]]
    if not reflect:  # so that a huge shift does not lose the weights' precision
        sources = sources.clip(-2, max(height, width) + 1)
    # Rounding makes rotations by 90° exact, although cos(90°) is not quite 0.
    x, y = sources.round(9)[:, :, None]
    columns = np.floor(x) + np.array([0, 1, 0, 1])
    rows = np.floor(y) + np.array([0, 0, 1, 1])
    weights = (1 - abs(x - columns)) * (1 - abs(y - rows))
    if reflect:
        columns = _mirrored(columns, width)
        rows = _mirrored(rows, height)

    n_pixels = height * width
    is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    indices = np.where(is_inside, rows * width + columns, n_pixels).astype(np.int32)
    row_starts = np.arange(0, 4 * n_pixels + 1, 4, dtype=np.int32)
    entries = weights.astype(np.float32).ravel(), indices.ravel(), row_starts
    return scipy.sparse.csr_array(entries, shape=(n_pixels, n_pixels + 1))


def _mirrored(coordinates: np.ndarray, length: int) -> np.ndarray:
    """Coordinates beyond either end of an axis, reflected back onto it."""
    coordinates = coordinates % (2 * length)
    return np.minimum(coordinates, 2 * length - 1 - coordinates)


def _resample(matrix: "scipy.sparse.csr_array", batch: np.ndarray, fill: Fill) -> np.ndarray:
    """Apply a sampling matrix to every channel of every image at once."""
    n_pixels = matrix.shape[0]
    by_pixel = batch.reshape(len(batch), n_pixels, -1).transpose(1, 0, 2)
    with_fill = np.empty((n_pixels + 1, *by_pixel.shape[1:]), np.float32)
    with_fill[:-1] = by_pixel
    with_fill[-1] = by_pixel[0] if fill == REFLECT else fill  # a reflection gives this row no weight
    planes = with_fill.reshape(n_pixels + 1, -1)
    result = matrix @ planes
    # In float32 the weights can sum to a hair over 1.
    np.clip(result, planes.min(axis=0), planes.max(axis=0), out=result)
    return result.reshape(by_pixel.shape).transpose(1, 0, 2).reshape(batch.shape)

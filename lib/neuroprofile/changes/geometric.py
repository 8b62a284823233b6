"""Scaling, rotation and translation of a batch of images, as one sparse matrix product."""

from typing import Any, Final, Literal, NamedTuple

import numpy as np
import scipy

from neuroprofile.arrays import Array, as_images, batches, require_finite
from neuroprofile.checks import require_number
from neuroprofile.data.dataset import pixel_sample

REFLECT: Final = "reflect"
# What comes in from outside an image: one value, or the image itself, mirrored at its border.
Fill = float | Literal["reflect"]
# A background is plain if this share of the outermost pixels lies this near to one value, as a share of the range.
_PLAIN_SHARE, _NEAR = 0.6, 0.02


class Change(NamedTuple):
    """An affine change: scaling, then a turn in degrees counter-clockwise, then a shift in pixels."""

    rotate: float = 0.0
    shift_x: float = 0.0
    shift_y: float = 0.0
    scale_x: float = 1.0
    scale_y: float = 1.0

    @classmethod
    def of(cls, row: Any) -> "Change":
        """From a row of a grid, of a table of failures or of a suite."""
        return cls(*(getattr(row, name) for name in cls._fields))

    def linear_part(self) -> np.ndarray:
        """The 2 x 2 map of (x, y) offsets from the centre. y points down, hence the signs."""
        cos, sin = np.cos(np.radians(self.rotate)), np.sin(np.radians(self.rotate))
        return np.array([[cos, sin], [-sin, cos]]) * (self.scale_x, self.scale_y)

    def displacement(self, shape: tuple[int, ...]) -> float:
        """How far this change moves the pixels of an image of this shape, on average."""
        offsets = _offsets(*shape[:2])
        moved = self.linear_part() @ offsets + [[self.shift_x], [self.shift_y]]
        return float(np.hypot(*(moved - offsets)).mean())

    def __str__(self) -> str:
        parts = [
            (self.rotate, "°", "anticlockwise", "clockwise"),
            (self.shift_x, " px", "right", "left"),
            (self.shift_y, " px", "down", "up"),
            (100 * (self.scale_x - 1), "%", "wider", "narrower"),
            (100 * (self.scale_y - 1), "%", "taller", "shorter"),
        ]
        words = (f"{abs(x):.4g}{unit} {more if x > 0 else less}" for x, unit, more, less in parts if x)
        return ", ".join(words) or "unchanged"


def padded(images: np.ndarray, margin: int, fill: Fill) -> np.ndarray:
    margins = [(0, 0), (margin, margin), (margin, margin), (0, 0)][: images.ndim]
    border: Any = {"mode": "symmetric"} if fill == REFLECT else {"constant_values": fill}
    return np.pad(np.asarray(images, np.float32), margins, **border)


def transform(
    images: Any,
    *,
    rotate: float = 0.0,
    shift: tuple[float, float] = (0.0, 0.0),
    scale: tuple[float, float] = (1.0, 1.0),
    fill: Fill = 0.0,
) -> np.ndarray:
    """Scale, then rotate, then shift images (n, height, width[, channels]) in one bilinear pass.

    `rotate` is in degrees, counter-clockwise about the centre. `shift` (in pixels) and `scale` are
    (x, y), with x to the right and y down. What comes in from outside has the value `fill`; with
    `fill="reflect"` it is the image, mirrored at its border.
    """
    images = as_images(images)
    require_number("rotate", rotate)
    require_fill(fill)
    for name, pair, above in (("shift", shift, -np.inf), ("scale", scale, 0)):
        if np.shape(pair) != (2,):
            raise ValueError(f"{name} must be a pair (x, y), not {pair!r}.")
        for value in pair:
            require_number(name, value, above=above)
    matrix = _sampling_matrix(Change(rotate, *shift, *scale), *images.shape[1:3], reflect=fill == REFLECT)
    result = np.empty(images.shape, np.float32)
    for part in batches(images.shape, 2**19):
        batch = images[part]
        require_finite(batch, "Images", part.start)
        result[part] = _resample(matrix, batch, fill)
    return result


def fill_for(images: Array) -> Fill:
    """A plain background goes on beyond the border. Any other is reflected, or the filling would be the test."""
    sample = pixel_sample(images)
    sample = sample.reshape(*sample.shape[:3], -1)
    edges = sample[:, [0, -1]], sample[:, :, [0, -1]]
    rim = np.vstack([pair.reshape(-1, sample.shape[3]) for pair in edges])
    usual = float(np.median(rim))
    # In every channel: one value cannot continue a coloured background, and a reflection can.
    plain = (abs(rim - usual) <= _NEAR * np.ptp(sample)).all(axis=1)
    return usual if plain.mean() >= _PLAIN_SHARE else REFLECT


def require_fill(fill: Any) -> None:
    if not isinstance(fill, str):
        require_number("fill", fill)
    elif fill != REFLECT:
        raise ValueError(f'fill must be a number or "{REFLECT}", not {fill!r}.')


def apply_change(images: Any, change: Change, fill: Fill) -> np.ndarray:
    return transform(images, rotate=change.rotate, shift=change[1:3], scale=change[3:5], fill=fill)


def _offsets(height: int, width: int) -> np.ndarray:
    """Every pixel's (x, y) from the centre, (2, pixels)."""
    y, x = np.indices((height, width)).reshape(2, -1)
    return np.stack([x - (width - 1) / 2, y - (height - 1) / 2])


def _sampling_matrix(change: Change, height: int, width: int, *, reflect: bool) -> Any:
    """Four weights a pixel. The extra last column stands for everything outside the image."""
    offsets = _offsets(height, width) - [[change.shift_x], [change.shift_y]]
    source = np.linalg.inv(change.linear_part()) @ offsets + [[(width - 1) / 2], [(height - 1) / 2]]
    # Rounding makes quarter turns exact, although cos(90°) is not quite 0.
    x, y = (source if reflect else source.clip(-2, max(height, width) + 1)).round(9)[:, :, None]
    column, row = np.floor(x) + np.array([0, 1, 0, 1]), np.floor(y) + np.array([0, 0, 1, 1])
    weights = (1 - abs(x - column)) * (1 - abs(y - row))
    if reflect:
        column, row = _mirrored(column, width), _mirrored(row, height)
    pixels = height * width
    inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
    index = np.where(inside, row * width + column, pixels).astype(np.int32)
    starts = np.arange(0, 4 * pixels + 1, 4, dtype=np.int32)
    entries = weights.astype(np.float32).ravel(), index.ravel(), starts
    return scipy.sparse.csr_array(entries, (pixels, pixels + 1))


def _mirrored(places: np.ndarray, length: int) -> np.ndarray:
    places = places % (2 * length)
    return np.minimum(places, 2 * length - 1 - places)


def _resample(matrix: Any, batch: np.ndarray, fill: Fill) -> np.ndarray:
    pixels = matrix.shape[0]
    flat = batch.reshape(len(batch), pixels, -1)
    columns = np.empty((pixels + 1, len(batch), flat.shape[2]), np.float32)
    columns[:-1], columns[-1] = flat.transpose(1, 0, 2), flat[:, 0] if fill == REFLECT else fill
    planes = columns.reshape(pixels + 1, -1)
    result = matrix @ planes
    # In float32 the weights can sum to a hair over 1.
    np.clip(result, planes.min(axis=0), planes.max(axis=0), out=result)
    return result.reshape(pixels, len(batch), -1).transpose(1, 0, 2).reshape(batch.shape)

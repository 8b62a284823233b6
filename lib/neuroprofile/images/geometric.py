"""The geometric families: rotation, translation, scaling, and all three at once."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.changes.families import PARAMETERS, Batch, Change, Family
from neuroprofile.checks import require_choice, require_count, require_number
from neuroprofile.images.resampling import apply_change, mean_displacement

MAX_GRID = 100_000  # rows; each may cost a forward pass for every image
# The default translation is that of the paper's images, in proportion: up to 3 pixels of 28, in steps of 1.
REFERENCE_SIDE = 28
REFERENCE_SHIFT = 3


class GeometricFamily(Family):
    """A family of affine transformations, each of which is described by the `PARAMETERS` in its row of the grid."""

    unit = "mean displacement (pixels)"

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        return apply_change(batch.images, Change.of(change), batch.fill)


@dataclass(frozen=True, kw_only=True)
class Rotation(GeometricFamily):
    """Rotations about the centre.

    Args:
        limit: the largest angle, in degrees.
        step: the difference between angles, in degrees.
        direction: "both", or only "ccw" (counter-clockwise) or "cw".

    Example:
        >>> Rotation(limit=20, step=10).angles().tolist()
        [10.0, -10.0, 20.0, -20.0]
    """

    limit: float = 30
    step: float = 1
    direction: str = "both"
    unit = "degrees"

    def __post_init__(self) -> None:
        require_number("limit", self.limit, above=0, at_most=360)
        require_number("step", self.step, above=0, at_most=self.limit)
        require_choice("direction", self.direction, ("both", "ccw", "cw"))

    def angles(self) -> np.ndarray:
        """In degrees counter-clockwise, from the smallest on."""
        signs = {"both": (1, -1), "ccw": (1,), "cw": (-1,)}[self.direction]
        return np.outer(_multiples(self.step, self.limit), signs).ravel()

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        # By angle and not by displacement, which falls again beyond 180°.
        angles = self.angles()
        return pd.DataFrame([Change(rotate=angle) for angle in angles]).assign(strength=abs(angles))


@dataclass(frozen=True, kw_only=True)
class Translation(GeometricFamily):
    """Shifts along x, along y, and along both.

    Args:
        limit: the largest shift along an axis, in pixels. By default 3 for every 28 pixels of that side.
        step: the difference between shifts, in pixels. By default about 1 for every 28.

    Example:
        >>> Translation(limit=2).shifts(side=28).tolist()
        [-2.0, -1.0, 0.0, 1.0, 2.0]
    """

    limit: float | None = None
    step: float | None = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            require_number("limit", self.limit, above=0)
        if self.step is not None:
            require_number("step", self.step, above=0, at_most=self.limit or np.inf)

    def shifts(self, side: int) -> np.ndarray:
        """The shifts along an axis of this many pixels, ascending and with 0."""
        if self.limit:
            limit = self.limit
            n_steps = max(1, round(limit / max(1, side / REFERENCE_SIDE)))
            default_step = limit / n_steps  # which reaches the given limit exactly
        else:
            limit = max(self.step or 1, round(REFERENCE_SHIFT * side / REFERENCE_SIDE))
            default_step = max(1, limit // REFERENCE_SHIFT)  # whole pixels
        positive = _multiples(self.step or default_step, limit)
        return np.concatenate([-positive[::-1], [0.0], positive])

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        pairs = itertools.product(self.shifts(shape[1]), self.shifts(shape[0]))
        return _by_displacement((Change(shift_x=x, shift_y=y) for x, y in pairs), shape)


@dataclass(frozen=True, kw_only=True)
class Scaling(GeometricFamily):
    """Scaling about the centre, with one factor for the width and another for the height.

    Args:
        low: the smallest factor.
        high: the largest factor.
        step: the difference between factors, counted from 1.

    Example:
        >>> Scaling(low=0.9, high=1.2, step=0.1).factors().tolist()
        [0.9, 1.0, 1.1, 1.2]
    """

    low: float = 0.8
    high: float = 1.2
    step: float = 0.05

    def __post_init__(self) -> None:
        require_number("low", self.low, above=0)
        require_number("high", self.high, above=0)
        require_number("step", self.step, above=0)
        if not (self.factors() != 1).any():
            raise ValueError(
                f"No factor other than 1 lies between low={self.low:g} and high={self.high:g} in steps of "
                f"{self.step:g} from 1. Widen the range or shorten the step."
            )

    def factors(self) -> np.ndarray:
        """The factors for one axis, ascending."""
        smaller = 1 - _multiples(self.step, 1 - self.low)[::-1]
        larger = 1 + _multiples(self.step, self.high - 1)
        factors = np.concatenate([smaller, [1.0], larger]).round(10)
        return factors[(factors >= self.low) & (factors <= self.high)]

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        pairs = itertools.product(self.factors(), self.factors())
        return _by_displacement((Change(scale_x=x, scale_y=y) for x, y in pairs), shape)


@dataclass(frozen=True, kw_only=True)
class Combination(GeometricFamily):
    """Rotation, translation and scaling at once.

    The full grid is too large to search, so every image tries the same random sample of it.

    Args:
        rotation: the angles to draw from.
        translation: the shifts to draw from.
        scaling: the factors to draw from.
        budget: the size of the sample.
        seed: seeds the sample.

    Example:
        >>> len(Combination(rotation=Rotation(limit=10), budget=50).grid((28, 28, 1)))
        50
    """

    rotation: Rotation = field(default_factory=Rotation)
    translation: Translation = field(default_factory=Translation)
    scaling: Scaling = field(default_factory=Scaling)
    budget: int = 200
    seed: int = 0
    is_dense = False

    def __post_init__(self) -> None:
        require_count("budget", self.budget)
        require_count("seed", self.seed, at_least=0)

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        """The sample, ordered by mean displacement."""
        angles = np.append(self.rotation.angles(), 0.0)
        factors = self.scaling.factors()
        # In the order of `PARAMETERS`.
        axes = [
            angles,
            self.translation.shifts(shape[1]),
            self.translation.shifts(shape[0]),
            factors,
            factors,
        ]
        sizes = [len(axis) for axis in axes]
        total = int(np.prod(sizes))
        # One spare, in case the sample includes the identity.
        drawn = np.random.default_rng(self.seed).choice(total, min(total, self.budget + 1), replace=False)
        columns = [axis[index] for axis, index in zip(axes, np.unravel_index(drawn, sizes), strict=True)]
        changes = [Change(*row) for row in zip(*columns, strict=True)]
        changes = [change for change in changes if change != Change()]
        return _by_displacement(changes[: self.budget], shape)


def _multiples(step: float, limit: float) -> np.ndarray:
    """step, 2 step, 3 step, ... up to `limit`, rounded so that 3 * 0.1 is 0.3."""
    count = int(limit / step + 1e-9)
    _require_small(count)
    return (np.arange(1, count + 1) * float(step)).round(10)


def _require_small(count: int) -> None:
    if count > MAX_GRID:
        raise ValueError(
            f"This grid has over {MAX_GRID:,} transformations. Use a larger step or a smaller budget."
        )


def _by_displacement(changes: Iterable[Change], shape: tuple[int, ...]) -> pd.DataFrame:
    """A grid of these transformations, without the identity. Its strength is their mean displacement."""
    changes = list(itertools.islice(changes, MAX_GRID + 1))
    _require_small(len(changes))
    rows = [(*change, round(mean_displacement(change, shape), 9)) for change in changes if change != Change()]
    grid = pd.DataFrame(rows, columns=[*PARAMETERS, "strength"])
    # On a tie, the transformation with fewer negative parameters goes first.
    grid["negative"] = (grid[PARAMETERS] < np.array(Change())).sum(axis=1)
    ascending = [True, True] + [False] * len(PARAMETERS)
    grid = grid.sort_values(["strength", "negative", *PARAMETERS], ascending=ascending, ignore_index=True)
    return grid.drop(columns="negative")

"""Families of changes: the grids that a search walks, from the mildest change outward."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, require_finite
from neuroprofile.changes.geometric import Change, Fill, apply_change
from neuroprofile.checks import require_choice, require_count, require_number

PARAMETERS = list(Change._fields)
MAX_GRID = 100_000


class Batch(NamedTuple):
    """Images about to be changed, with their rows in the searched set and their labels."""

    images: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    fill: Fill

    def some(self, places: np.ndarray) -> "Batch":
        return Batch(self.images[places], self.rows[places], self.labels[places], self.fill)


class Family(ABC):
    """The one interface of all families. One that only moves pixels needs just a `grid`."""

    unit = "mean displacement (pixels)"

    @abstractmethod
    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        """The changes for images of this shape, mildest first: `PARAMETERS` and `strength`."""

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        """The images after one row of `grid`."""
        return apply_change(batch.images, Change.of(change), batch.fill)

    def suited(self, images: Array) -> Self:
        """With whatever it leaves to the images settled, once for all of them."""
        return self


@dataclass(frozen=True, kw_only=True)
class Rotation(Family):
    """Turns of `step` degrees at a time up to `limit`: "both" ways, or only "ccw" or "cw"."""

    limit: float = 30
    step: float = 1
    direction: str = "both"
    unit = "degrees"

    def __post_init__(self) -> None:
        require_number("limit", self.limit, above=0, at_most=360)
        require_number("step", self.step, above=0, at_most=self.limit)
        require_choice("direction", self.direction, ("both", "ccw", "cw"))

    def angles(self) -> np.ndarray:
        signs = {"both": (1, -1), "ccw": (1,), "cw": (-1,)}[self.direction]
        return np.outer(_multiples(self.step, self.limit), signs).ravel()

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        # By angle, which orders as displacement does up to a half turn and keeps going the same way after it.
        angles = self.angles()
        return pd.DataFrame([Change(rotate=angle) for angle in angles]).assign(strength=abs(angles))


@dataclass(frozen=True, kw_only=True)
class Translation(Family):
    """Shifts of up to `limit` pixels along x and y, in steps of `step`.

    The defaults are 3 and 1 at 28 x 28, and in proportion (in whole pixels) for other sizes.
    """

    limit: float | None = None
    step: float | None = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            require_number("limit", self.limit, above=0)
        if self.step is not None:
            require_number("step", self.step, above=0, at_most=self.limit or np.inf)

    def shifts(self, side: int) -> np.ndarray:
        """The shifts along an axis of this many pixels, with 0."""
        limit = self.limit or max(self.step or 1, round(3 * side / 28))
        whole_step = max(1, limit // 3)
        # A limit that was asked for is reached exactly.
        step = self.step or (limit / max(1, round(limit / max(1, side / 28))) if self.limit else whole_step)
        outward = _multiples(step, limit)
        return np.concatenate([-outward[::-1], [0.0], outward])

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        pairs = itertools.product(self.shifts(shape[1]), self.shifts(shape[0]))
        return _by_displacement((Change(shift_x=x, shift_y=y) for x, y in pairs), shape)


@dataclass(frozen=True, kw_only=True)
class Scaling(Family):
    """Factors from `low` to `high`, in steps of `step` from 1, for x and y apart."""

    low: float = 0.8
    high: float = 1.2
    step: float = 0.05

    def __post_init__(self) -> None:
        require_number("low", self.low, above=0)
        require_number("high", self.high, above=0)
        require_number("step", self.step, above=0)
        if not (self.factors() != 1).any():
            steps = f"between low={self.low:g} and high={self.high:g} in steps of {self.step:g} from 1"
            raise ValueError(f"No factor other than 1 lies {steps}. Widen the range or shorten the step.")

    def factors(self) -> np.ndarray:
        down, up = _multiples(self.step, 1 - self.low), _multiples(self.step, self.high - 1)
        factors = np.concatenate([1 - down[::-1], [1.0], 1 + up]).round(10)
        return factors[(factors >= self.low) & (factors <= self.high)]

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        pairs = itertools.product(self.factors(), self.factors())
        return _by_displacement((Change(scale_x=x, scale_y=y) for x, y in pairs), shape)


@dataclass(frozen=True, kw_only=True)
class Combination(Family):
    """All three at once. The full grid is too large, so every image tries the same seeded `budget` of it."""

    rotation: Rotation = field(default_factory=Rotation)
    translation: Translation = field(default_factory=Translation)
    scaling: Scaling = field(default_factory=Scaling)
    budget: int = 200
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("budget", self.budget)
        require_count("seed", self.seed, at_least=0)

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        factors = self.scaling.factors()
        shifts = (self.translation.shifts(shape[1]), self.translation.shifts(shape[0]))
        axes = (np.append(self.rotation.angles(), 0.0), *shifts, factors, factors)
        sizes = [len(axis) for axis in axes]
        total = int(np.prod(sizes))
        # One spare, in case the draw includes no change at all.
        drawn = np.random.default_rng(self.seed).choice(total, min(total, self.budget + 1), replace=False)
        values = (axis[index] for axis, index in zip(axes, np.unravel_index(drawn, sizes), strict=True))
        changes = [change for row in zip(*values, strict=True) if (change := Change(*row)) != Change()]
        return _by_displacement(changes[: self.budget], shape)


class Ladder(Family):
    """The changes `change(batch, strength)`, tried from the nearest to zero outward, positive first."""

    unit, wording = "strength", "strength {strength:.3g}"
    greatest: ClassVar[float] = np.inf  # beyond this, a strength has no meaning

    def __init__(self, change: Callable[[Batch, float], Any], strengths: Iterable[float], unit: str) -> None:
        self._change, self.strengths, self.unit = change, list(strengths), unit

    def levels(self, shape: tuple[int, ...]) -> Iterable[float]:
        """The strengths for images of this shape, in any order."""
        return self.strengths

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        ordered = sorted(set(map(float, self.levels(shape))), key=lambda value: (abs(value), -value))
        return pd.DataFrame([Change()] * len(ordered)).assign(strength=ordered)

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        return self._change(batch, change.strength)

    def worded(self, strength: float) -> str:
        return self.wording.format(strength=strength, percent=100 * strength)


class Perturbation(Ladder):
    """Your own change: `function(images, strength)` takes a float32 batch and returns one like it.

    Strengths are tried from the nearest to zero outward, positive first.
    """

    def __init__(self, function: Callable[[np.ndarray, float], Any], strengths: Iterable[float]) -> None:
        if not callable(function):
            raise ValueError(f"function must be callable as function(images, strength), not {function!r}.")
        values = list(strengths) if np.iterable(strengths) else []
        if not values:
            raise ValueError(f"strengths must be a list of at least one number, not {strengths!r}.")
        for strength in values:
            require_number("Each strength", strength)
        super().__init__(lambda batch, strength: self.changed(batch.images, strength), values, Ladder.unit)
        self.function = function

    def changed(self, images: np.ndarray, strength: float) -> np.ndarray:
        # A float copy: the function may work in place, and uint8 would wrap around.
        try:
            changed = np.asarray(self.function(images.astype(np.float32), strength), np.float32)
        except Exception as error:  # the user's code may raise any kind
            name = getattr(self.function, "__name__", "function")
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"{name}(images, {strength:g}) failed: {cause}") from error
        if changed.shape != images.shape:
            shapes = f"{images.shape} into {changed.shape}"
            raise ValueError(f"The function turned images of shape {shapes}. It must keep their shape.")
        require_finite(changed, f"At strength {strength:g} the function's images")
        return changed


def change_text(row: Any) -> str:
    """A row's change in a few short lines, to go under its picture."""
    if (change := Change.of(row)) == Change() and row.strength:
        return f"{row.strength:.3g}"
    return str(change).replace(", ", "\n")


def _multiples(step: float, limit: float) -> np.ndarray:
    count = int(limit / step + 1e-9)
    _require_small(count)
    return (np.arange(1, count + 1) * float(step)).round(10)


def _require_small(count: int) -> None:
    if count > MAX_GRID:
        raise ValueError(f"This grid has over {MAX_GRID:,} changes. Use a larger step or a smaller budget.")


def _by_displacement(changes: Iterable[Change], shape: tuple[int, ...]) -> pd.DataFrame:
    changes = list(itertools.islice(changes, MAX_GRID + 1))
    _require_small(len(changes))
    rows = [(*change, round(change.displacement(shape), 9)) for change in changes if change != Change()]
    table = pd.DataFrame(rows, columns=[*PARAMETERS, "strength"])
    # On a tie, the change with fewer negative parts goes first.
    table["negative"] = (table[PARAMETERS] < np.array(Change())).sum(axis=1)
    keys = ["strength", "negative", *PARAMETERS]
    ordered = table.sort_values(keys, ascending=[True, True] + [False] * len(PARAMETERS), ignore_index=True)
    return ordered.drop(columns="negative")

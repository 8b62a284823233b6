"""Families of transformations.

A family is one type of transformation, such as rotation or blur, at every strength that is to be tried. Its *grid*
is a table with a row for each of those, from the mildest to the strongest. The failure search walks through the
grid in that order, and transformed copies draw from it at random.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Final, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, require_finite, working_dtype
from neuroprofile.checks import require_number

REFLECT: Final = "reflect"
# What a geometric family brings in from beyond an input's border: one value, or the input's own mirror image.
Fill = float | Literal["reflect"]


class Change(NamedTuple):
    """The geometric parameters that every grid, table of failures and stored suite has as columns.

    They stand for a scaling, then a rotation in degrees counter-clockwise, then a shift to the right and down.
    The defaults change nothing, and a family that is not geometric leaves them so.
    """

    rotate: float = 0.0
    shift_x: float = 0.0
    shift_y: float = 0.0
    scale_x: float = 1.0
    scale_y: float = 1.0

    @classmethod
    def of(cls, row: Any) -> Self:
        """From a table's row, which has the parameters as attributes."""
        return cls(*(getattr(row, name) for name in cls._fields))

    def __str__(self) -> str:
        amounts = [
            (self.rotate, "°", "anticlockwise", "clockwise"),
            (self.shift_x, " px", "right", "left"),
            (self.shift_y, " px", "down", "up"),
            (100 * (self.scale_x - 1), "%", "wider", "narrower"),
            (100 * (self.scale_y - 1), "%", "taller", "shorter"),
        ]
        phrases = [
            f"{abs(amount):.4g}{unit} {positive if amount > 0 else negative}"
            for amount, unit, positive, negative in amounts
            if amount
        ]
        return ", ".join(phrases) or "unchanged"


PARAMETERS = list(Change._fields)


class Batch(NamedTuple):
    """Inputs that are about to be transformed.

    Attributes:
        images: (inputs, ...).
        rows: (inputs,), a number for each that seeds a random family, so that an input keeps its draw.
        labels: (inputs,), which an attack needs.
        fill: for a geometric family.
    """

    images: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    fill: Fill

    def some(self, chosen: np.ndarray) -> "Batch":
        return Batch(
            images=self.images[chosen], rows=self.rows[chosen], labels=self.labels[chosen], fill=self.fill
        )


class Family(ABC):
    """One type of transformation, at every strength that is to be tried.

    Attributes:
        unit: what the grid's column "strength" measures, for an axis.
        is_dense: whether neighbouring rows of the grid are so alike that a search may interpolate between them.
    """

    unit: str
    is_dense: ClassVar[bool] = True

    @abstractmethod
    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        """The transformations for inputs of this shape, mildest first, in the columns `PARAMETERS` and "strength"."""

    @abstractmethod
    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        """The batch's inputs under one row of `grid`, which has the columns as attributes."""

    def fitted_to(self, inputs: Array) -> Self:
        """This family with the options that depend on the data, such as its range of values, read off `inputs`."""
        return self

    def in_words(self, change: Any) -> str:
        """One row of `grid` as a reader would say it, such as "3° clockwise"."""
        return str(Change.of(change))


class StrengthFamily(Family):
    """A family whose only parameter is a strength. Strengths are tried from zero outward, the positive one first.

    Args:
        function: gives the transformed inputs for a `Batch` and a strength.
        strengths: in any order.
        unit: what a strength measures.
    """

    unit = "strength"
    wording = "strength {strength:.3g}"  # may also use {percent}

    def __init__(
        self, function: Callable[[Batch, float], np.ndarray], strengths: Iterable[float], unit: str
    ) -> None:
        self._function = function
        self.strengths = list(strengths)
        self.unit = unit

    def strengths_for(self, shape: tuple[int, ...]) -> Iterable[float]:
        """The strengths for inputs of this shape, in any order."""
        return self.strengths

    def grid(self, shape: tuple[int, ...]) -> pd.DataFrame:
        distinct = {float(strength) for strength in self.strengths_for(shape)}
        ordered = sorted(distinct, key=lambda strength: (abs(strength), -strength))
        return pd.DataFrame([Change()] * len(ordered)).assign(strength=ordered)

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        return self._function(batch, change.strength)

    def in_words(self, change: Any) -> str:
        return self.wording.format(strength=change.strength, percent=100 * change.strength)


class Perturbation(StrengthFamily):
    """A transformation of your own, which should keep an input's label.

    Args:
        function: `function(inputs, strength)` takes a float32 batch, as loaded, and returns one of the same shape.
            For text it takes a list of strings, and returns as many. It may work in place.
        strengths: the strengths to try. They are tried from zero outward, the positive one first.

    Example:
        >>> import numpy as np
        >>> glare = Perturbation(lambda images, strength: np.minimum(images + 255 * strength, 255), [0.1, 0.2])
        >>> glare.strengths
        [0.1, 0.2]
    """

    def __init__(self, function: Callable[[Any, float], Any], strengths: Iterable[float]) -> None:
        if not callable(function):
            raise ValueError(f"function must be callable as function(inputs, strength), not {function!r}.")
        self.function = function
        self.strengths = list(strengths) if np.iterable(strengths) else []
        if not self.strengths:
            raise ValueError(f"strengths must be a list of at least one number, not {strengths!r}.")
        for strength in self.strengths:
            require_number("Each strength", strength)

    def apply(self, batch: Batch, change: Any) -> np.ndarray:
        return self.transformed(batch.images, change.strength)

    def transformed(self, inputs: np.ndarray, strength: float) -> np.ndarray:
        """The function's result, checked to be finite and of the same shape."""
        are_texts = inputs.dtype == object
        try:
            # A copy: the function may work in place, and uint8 would wrap around.
            given = inputs.tolist() if are_texts else inputs.astype(np.float32)
            result = np.asarray(self.function(given, strength), working_dtype(inputs))
        except Exception as error:  # the user's code may raise any kind
            name = getattr(self.function, "__name__", "function")
            raise ValueError(
                f"{name}(inputs, {strength:g}) failed: {type(error).__name__}: {error}"
            ) from error
        if are_texts and (result.shape != inputs.shape or not all(isinstance(text, str) for text in result)):
            raise ValueError(
                f"The function was given a list of {len(inputs)} texts, and must return as many strings."
            )
        if result.shape != inputs.shape:
            raise ValueError(
                f"The function received inputs of shape {inputs.shape} and returned the shape "
                f"{result.shape}. It must keep their shape."
            )
        require_finite(result, f"At strength {strength:g} the function's results")
        return result


def require_fill(fill: Fill) -> None:
    if not isinstance(fill, str):
        require_number("fill", fill)
    elif fill != REFLECT:
        raise ValueError(f'fill must be a number or "{REFLECT}", not {fill!r}.')


def change_text(row: Any) -> str:
    """A row of any family's grid in a few short lines, for a caption."""
    change = Change.of(row)
    if change == Change() and row.strength:
        return f"{row.strength:.3g}"
    return str(change).replace(", ", "\n")


def require_grids(settings: Any, *families: Callable[[Any], object]) -> None:
    """Refuse settings from which one of these functions cannot build its family of transformations."""
    for family in families:
        try:
            family(settings)
        except ValueError as error:
            name = family.__name__.replace("_", " ")
            raise ValueError(f"The settings of the {name} conflict: {error}") from error

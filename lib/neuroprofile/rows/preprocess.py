"""Rows of numbers on their way to a model."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from neuroprofile.arrays import Array, ValueRange, as_array
from neuroprofile.checks import numbers_of, require_number
from neuroprofile.models.base import Backend
from neuroprofile.models.probe import Shape


@dataclass(frozen=True, kw_only=True)
class RowPreprocess:
    """The `Preprocessor` for rows: the model gets `(rows * scale - mean) / std`.

    `mean` and `std` have one value, or one for each feature along the last axis.
    """

    scale: float = 1.0
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        require_number("scale", self.scale, above=0)
        # As plain Python values, since an identity hashes their repr. The class is frozen, hence `vars`.
        vars(self).update(
            scale=float(self.scale),
            mean=numbers_of("mean", self.mean, above=-np.inf),
            std=numbers_of("std", self.std, above=0),
        )

    def load(self, given: Any, backend: Backend, runs_on: Callable[[Shape], bool]) -> Array:
        return as_rows(given)

    def for_further_inputs(self, values: ValueRange) -> Self:
        return self

    def normalised(self, batch: np.ndarray) -> np.ndarray:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values and len(values) not in (1, batch.shape[-1]):
                raise ValueError(
                    f"{name} has {len(values)} values, but a row has {batch.shape[-1]} features."
                )
        centred = batch * self.scale - np.array(self.mean or 0, np.float32)
        return centred / np.array(self.std or 1, np.float32)

    def departures(self) -> dict[str, Any]:
        values = vars(self)
        return {each.name: values[each.name] for each in fields(self) if values[each.name] != each.default}

    def probe_shapes(self) -> list[Shape]:
        return []


def as_rows(given: Any) -> Array:
    """An array, a tensor, a DataFrame or nested lists as a numeric array (n, features) or (n, ...)."""
    rows = as_array(given, "Rows")
    if rows.ndim < 2 or 0 in rows.shape[1:]:
        raise ValueError(f"Rows need the shape (n, features), not {rows.shape}. For one, pass [row].")
    return rows

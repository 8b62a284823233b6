"""Transformed copies of inputs. Each has a transformation of its own, and is computed only when it is read."""

from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Made, Rows, working_dtype
from neuroprofile.changes.families import Batch, Change, Family, Fill
from neuroprofile.data.dataset import Split
from neuroprofile.trace import Trace

# A grid's columns, with the values that change nothing.
_NO_CHANGE = Change()._asdict() | {"strength": 0.0}


class TransformedInputs(Made):
    """A lazy array: each input of `originals` under its own row of `changes`.

    Args:
        originals: the inputs before the transformation.
        family: applies the rows of `changes`.
        changes: a row of the family's grid for each input. A column that it lacks changes nothing.
        fill: for a geometric family.
        seeds: (inputs,), for a random family. By default each input's position.
    """

    def __init__(
        self,
        originals: Split,
        family: Family,
        changes: pd.DataFrame,
        fill: Fill,
        seeds: np.ndarray | None = None,
    ) -> None:
        super().__init__(originals.images.shape, working_dtype(originals.images))
        self._originals = originals
        self._family = family
        self._fill = fill
        self._seeds = self.rows if seeds is None else seeds
        columns = [changes.get(name, np.full(len(changes), neutral)) for name, neutral in _NO_CHANGE.items()]
        self._changes = np.column_stack(columns)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        """The inputs that share a transformation go through the family together."""
        batch = Batch(
            images=self._originals.images[rows],
            rows=self._seeds[rows],
            labels=self._originals.labels[rows],
            fill=self._fill,
        )
        result = np.empty(batch.images.shape, self.dtype)
        distinct_changes, change_of_input = np.unique(self._changes[rows], axis=0, return_inverse=True)
        for number, values in enumerate(distinct_changes):
            change = SimpleNamespace(**dict(zip(_NO_CHANGE, values, strict=True)))
            sharing = np.flatnonzero(change_of_input == number)
            result[sharing] = self._family.apply(batch.some(sharing), change)
        return result


class Copies(NamedTuple):
    """Transformed copies of some of a split's inputs.

    Attributes:
        places: (copies,), the position of each one's original in the split.
        images: (copies, ...), the transformed inputs.
        changes: a row of the family's grid for each copy.
        trace: the network's trace of the copies, if it is known already.
    """

    places: np.ndarray
    images: Array
    changes: pd.DataFrame
    trace: Trace | None = None

    @classmethod
    def unchanged(cls, split: Split, trace: Trace | None = None) -> Self:
        """The split's own inputs, in the form of copies."""
        places = np.arange(len(split))
        return cls(places=places, images=split.images, changes=pd.DataFrame(_NO_CHANGE, places), trace=trace)

    @classmethod
    def drawn(
        cls, split: Split, family: Family, count: int, fill: Fill, seed: int, among: np.ndarray | None = None
    ) -> Self:
        """`count` copies, each under a random row of the family's grid.

        The originals are the split's inputs, or those at the positions `among`, in random order. None is used a
        second time before all have been used once.
        """
        generator = np.random.default_rng(seed)
        grid = family.grid(split.images.shape[1:])
        places = np.resize(generator.permutation(len(split) if among is None else among), count)
        # Sorted, so that a batch holds few different transformations.
        changes = grid.iloc[np.sort(generator.integers(len(grid), size=count))]
        images = TransformedInputs(
            split[places], family, changes, fill, generator.integers(2**31, size=count)
        )
        return cls(places=places, images=images, changes=changes.reset_index(drop=True))

    def some(self, rows: np.ndarray) -> "Copies":
        """The copies at these positions."""
        return Copies(
            places=self.places[rows],
            images=Rows(self.images, rows),
            changes=self.changes.iloc[rows],
            trace=None if self.trace is None else self.trace[rows],
        )


def in_words(changes: pd.DataFrame, family: Family) -> list[str]:
    """Each row of a family's grid as a reader would say it."""
    return [family.in_words(row) for row in changes.itertuples()]

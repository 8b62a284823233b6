"""Changed copies of images, each under a change of its own, which are made only when they are read."""

from collections import namedtuple
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Made, Rows
from neuroprofile.changes.families import Batch, Family, Ladder
from neuroprofile.changes.geometric import Change, Fill
from neuroprofile.data.dataset import Split
from neuroprofile.trace import Trace

_UNCHANGED = Change()._asdict() | {"strength": 0.0}
_Row = namedtuple("_Row", list(_UNCHANGED))  # type: ignore[misc]


class Changed(Made):
    """Each image of `origin` after its row of `changes`, made only when sliced.

    A grid's column that `changes` lacks means no such change. `places` are the images' rows in a searched
    set, which seed a random family.
    """

    def __init__(
        self, origin: Split, family: Family, changes: pd.DataFrame, fill: Fill, places: Any = None
    ) -> None:
        super().__init__(origin.images.shape, np.float32)
        self.origin, self.family, self.fill = origin, family, fill
        self.places = self.rows if places is None else places
        columns = [changes.get(name, np.full(len(changes), usual)) for name, usual in _UNCHANGED.items()]
        self.changes = np.column_stack(columns)

    def _make(self, index: np.ndarray) -> np.ndarray:
        batch = Batch(self.origin.images[index], self.places[index], self.origin.labels[index], self.fill)
        result = np.empty(batch.images.shape, np.float32)
        distinct, which = np.unique(self.changes[index], axis=0, return_inverse=True)
        for number, change in enumerate(distinct):
            rows = np.flatnonzero(which == number)
            result[rows] = self.family.apply(batch.some(rows), _Row(*change))
        return result


class Copies(NamedTuple):
    """`places` are the rows of their originals in a split, and `changes` has a row for each.

    `trace` is the network's of them, where that is known already.
    """

    places: np.ndarray
    images: Array
    changes: pd.DataFrame
    trace: Trace | None = None

    @classmethod
    def unchanged(cls, split: Split, trace: Trace | None = None) -> Self:
        places = np.arange(len(split))
        return cls(places, split.images, pd.DataFrame(_UNCHANGED, places), trace)

    @classmethod
    def drawn(
        cls, split: Split, family: Family, count: int, fill: Fill, seed: int, among: Any = None
    ) -> Self:
        """`count` copies, each under a change drawn from the grid: evenly from the images, or the places `among`."""
        generator, grid = np.random.default_rng(seed), family.grid(split.images.shape[1:])
        places = np.resize(generator.permutation(len(split) if among is None else among), count)
        # In order, so that a batch holds few different changes.
        changes = grid.iloc[np.sort(generator.integers(len(grid), size=count))]
        images = Changed(split[places], family, changes, fill, generator.integers(2**31, size=count))
        return cls(places, images, changes.reset_index(drop=True))

    def some(self, rows: np.ndarray) -> "Copies":
        trace = None if self.trace is None else self.trace[rows]
        return Copies(self.places[rows], Rows(self.images, rows), self.changes.iloc[rows], trace)


def in_words(changes: pd.DataFrame, family: Family) -> list[str]:
    """Each row's change, as a reader would say it."""
    if isinstance(family, Ladder):
        return [*map(family.worded, changes.strength)]
    return [str(Change.of(row)) for row in changes.itertuples()]

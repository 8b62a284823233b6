"""Images that each have a change of their own."""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Made
from neuroprofile.changes.families import Batch, Family, Ladder
from neuroprofile.changes.geometric import Change, Fill
from neuroprofile.data.dataset import Split, file_names
from neuroprofile.trace import Trace


def at_random(split: Split, family: Family, count: int, fill: Fill, seed: int) -> tuple[np.ndarray, Changed]:
    """The sources of `count` copies, taken evenly, and those copies, each under a change drawn from the grid."""
    generator, grid = np.random.default_rng(seed), family.grid(split.images.shape[1:])
    sources = np.resize(generator.permutation(len(split)), count)
    # In order, so that a batch holds few different changes.
    changes = grid.iloc[np.sort(generator.integers(len(grid), size=count))]
    return sources, Changed(split[sources], family, changes, fill, generator.integers(2**31, size=count))


_UNCHANGED = Change()._asdict() | {"strength": 0.0}
_Row = namedtuple("_Row", list(_UNCHANGED))  # type: ignore[misc]


class Changed(Made):
    """Each image of `origin` after its row of `changes`, made only when sliced.

    A grid's column that `changes` lacks means no such change. `places` are the images' rows in a searched
    set, which seed a random family.
    """

    def __init__(
        self,
        origin: Split,
        family: Family,
        changes: pd.DataFrame,
        fill: Fill,
        places: np.ndarray | None = None,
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
    """Test images after a change each. `places` are their rows in the split, and `changes` words each one."""

    places: np.ndarray
    images: Array
    changes: pd.DataFrame

    @classmethod
    def unchanged(cls, split: Split) -> "Copies":
        places = np.arange(len(split))
        return cls(places, split.images, pd.DataFrame({"strength": 0.0, "how": ""}, index=places))

    @classmethod
    def drawn(cls, split: Split, family: Family, count: int, fill: Fill, seed: int) -> "Copies":
        places, images = at_random(split, family, count, fill, seed)
        rows = pd.DataFrame(images.changes, columns=[*Change._fields, "strength"])
        return cls(places, images, pd.DataFrame({"strength": rows.strength, "how": in_words(rows, family)}))


def outcomes_of(copies: Copies, trace: Trace, split: Split, files: Sequence[str] | None) -> pd.DataFrame:
    sources, labels = split.rows[copies.places], split.labels[copies.places]
    answers = {
        "source": sources,
        "file": file_names(files, sources),
        "label": labels,
        "prediction": trace.predictions,
        "right": trace.predictions == labels,
        "confidence": trace.probabilities.max(axis=1),
    }
    return pd.DataFrame(answers).join(copies.changes)


def in_words(changes: pd.DataFrame, family: Family) -> list[str]:
    def worded(row: Any) -> str:
        return family.worded(row.strength) if isinstance(family, Ladder) else str(Change.of(row))

    return [worded(row) for row in changes.itertuples()]

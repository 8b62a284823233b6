"""Images that each have a change of their own."""

from collections import namedtuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Made
from neuroprofile.changes.families import Batch, Family
from neuroprofile.changes.geometric import Change, Fill
from neuroprofile.data.dataset import Split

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

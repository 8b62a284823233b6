"""The training rows held in memory for exact nearest-neighbour search by matrix products."""

from collections.abc import Collection
from time import perf_counter
from typing import Any

import numpy as np

from neuroprofile.arrays import batches
from neuroprofile.profiles.baselines.common import TrainingClasses, read_rows, squared_lengths, unit_rows
from neuroprofile.trace import Trace

SCOPES = {"all": "all training rows", "class": "the predicted class"}
# BLAS needs some hundreds of inputs at a time to run at full speed against 60,000 rows.
PRODUCT_VALUES = 2**25


class NeighbourIndex:
    """`directions` (rows, neurons) and `lengths` (rows,) of the training rows, in `blocks` by class."""

    def __init__(self, train: Trace, labels: Any) -> None:
        start = perf_counter()
        self.classes = TrainingClasses(train, labels)
        members = self.classes.members
        self.order = np.concatenate(list(members.values()))
        self.labels = np.repeat(list(members), [len(rows) for rows in members.values()])
        self.blocks = {k: slice(*np.searchsorted(self.labels, [k, k + 1])) for k in members}
        self.directions = np.empty(train.activations.shape, np.float32)
        self.lengths = np.empty(len(train), np.float32)
        for part in batches(self.directions.shape):
            values = read_rows(train, self.order[part])
            self.directions[part], self.lengths[part] = unit_rows(values), np.sqrt(squared_lengths(values))
        self.fit_seconds = perf_counter() - start

    def cosine_distances(self, trace: Trace, depth: int, scopes: Collection[str]) -> dict[str, np.ndarray]:
        """For each scope, (inputs, depth) distances to the nearest training rows, the nearest first.

        Where there are under `depth` rows the farthest repeats, and where there are none the distance is 2.
        """
        return self._search(trace, np.arange(len(trace)), self.classes.predictions(trace), depth, scopes)

    def left_out_distances(self, train: Trace, places: np.ndarray, depth: int) -> dict[str, np.ndarray]:
        """The same for the training rows at these places of the index, each passing over itself."""
        found = self._search(train, self.order[places], self.labels[places], depth + 1, SCOPES)
        return {scope: distances[:, 1:] for scope, distances in found.items()}

    def _search(
        self, trace: Trace, rows: np.ndarray, classes: np.ndarray, depth: int, scopes: Collection[str]
    ) -> dict[str, np.ndarray]:
        if depth < 1 or not set(scopes) <= set(SCOPES):
            raise ValueError(
                f"k must be at least 1 and the scope 'all' or 'class', not {depth} and {scopes}."
            )
        found = {scope: np.full((len(rows), depth), 2.0) for scope in scopes}
        by_class = np.argsort(classes, kind="stable")
        for part in batches((len(rows), max(self.directions.shape)), PRODUCT_VALUES):
            chosen = by_class[part]
            queries = unit_rows(read_rows(trace, rows[chosen]))
            cosines = queries @ self.directions.T if "all" in scopes else None
            for k in self.blocks.keys() & set(classes[chosen].tolist()) if "class" in scopes else ():
                own, block = slice(*np.searchsorted(classes[chosen], [k, k + 1])), self.blocks[k]
                within = queries[own] @ self.directions[block].T if cosines is None else cosines[own, block]
                found["class"][chosen[own]] = _nearest(within, depth)
            # Last, since reordering whole rows mixes the classes' columns.
            if cosines is not None:
                found["all"][chosen] = _nearest(cosines, depth)
        return found


def _nearest(cosines: np.ndarray, depth: int) -> np.ndarray:
    """(inputs, depth) smallest distances. Reorders each row of `cosines` in place, to spare a copy."""
    available = min(depth, cosines.shape[1])
    cosines.partition(-available, axis=1)
    distances = np.sort(np.maximum(1 - cosines[:, -available:], 0), axis=1)
    return np.pad(distances, ((0, 0), (0, depth - available)), mode="edge")

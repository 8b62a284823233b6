"""Distance-based surprise: the way to the nearest training row of the predicted class, divided by the way
from that row to the nearest of another class."""

from collections.abc import Sequence

import numpy as np

from neuroprofile.arrays import batches
from neuroprofile.profiles.baselines.index import PRODUCT_VALUES, NeighbourIndex
from neuroprofile.trace import Trace

# Keeps the ratio finite where two classes share a row.
SMALLEST_MARGIN = 1e-12


class DistanceSurprise:
    """A row's margin, its distance to the other classes, is found when first needed and then remembered."""

    name = "distance_surprise"
    options = "none"

    def __init__(self, index: NeighbourIndex) -> None:
        self.index, self.fit_seconds = index, index.fit_seconds
        # With a single class there is no margin to measure, and the plain distance remains.
        self.margins = np.full(len(index.lengths), np.nan if len(index.blocks) > 1 else 1.0)
        self.stored_bytes = index.directions.nbytes + index.lengths.nbytes + self.margins.nbytes

    def score(self, trace: Trace) -> np.ndarray:
        return self.index.classes.score_by_class(trace, self._surprise)[:, 0]

    def _surprise(self, k: int, values: np.ndarray) -> np.ndarray:
        block = self.index.blocks[k]
        nearest, distances = self._nearest(values, [block])
        unknown = np.unique(nearest[np.isnan(self.margins[nearest])])
        others = [slice(0, block.start), slice(block.stop, len(self.margins))]
        for part in batches((len(unknown), len(self.margins)), PRODUCT_VALUES):
            margins = self._nearest(self._rows(unknown[part]), others)[1]
            self.margins[unknown[part]] = np.maximum(margins, SMALLEST_MARGIN)
        return distances / self.margins[nearest]

    def _nearest(self, values: np.ndarray, blocks: Sequence[slice]) -> tuple[np.ndarray, np.ndarray]:
        """(inputs,) places of the nearest rows within these blocks, and the Euclidean distances to them."""
        places, distances = np.zeros(len(values), np.intp), np.full(len(values), np.inf)
        for block in (block for block in blocks if block.stop > block.start):
            lengths = self.index.lengths[block]
            # The nearest y has the largest x.y - |y|^2 / 2.
            closeness = values @ self.index.directions[block].T
            closeness -= lengths / 2
            closeness *= lengths
            best = block.start + closeness.argmax(axis=1)
            # That expansion loses small distances to rounding, so the winner's is taken directly.
            exact = np.linalg.norm(values - self._rows(best), axis=1)
            places, distances = np.where(exact < distances, best, places), np.minimum(exact, distances)
        return places, distances

    def _rows(self, places: np.ndarray) -> np.ndarray:
        return self.index.directions[places] * self.index.lengths[places, None]

"""The one walk through a family's grid, from the mildest change outward."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.interpolate import RBFInterpolator

from neuroprofile.changes.families import PARAMETERS, Batch, Family, Ladder
from neuroprofile.trace import Trace, Traceable, label_margin

# Says which inputs a detector flags. A failure that it flags does not end the search.
Flagger = Callable[[Trace], np.ndarray]

# The fewest pixel values that make a call to the network worthwhile, and a call to detectors as well.
_CALL_VALUES, _FLAGGED_CALL_VALUES = 2**17, 2**21
# The approximate search tries about one change in this many first. It then tries another only where the
# interpolated margin is under this share of the median margin of the unchanged images. Both were chosen on
# other images and another network than the benchmark's.
_COARSE_EVERY, _SLACK = 7, 0.1


def traced(net: Traceable, images: np.ndarray) -> Trace:
    trace = net.trace(images)
    if not isinstance(trace, Trace) or len(trace) != len(images):
        raise ValueError(f"net.trace must return a neuroprofile.Trace with a row per image, not {trace!r}.")
    return trace


class Walk:
    """One chunk of images on its way through a grid.

    `chosen` (goals, images) is the grid's row of each mildest failure so far, or its length if there is none.
    """

    def __init__(
        self,
        net: Traceable,
        batch: Batch,
        family: Family,
        grid: pd.DataFrame,
        flaggers: Sequence[Flagger | None],
        keep_images: bool,
    ) -> None:
        self.net, self.batch, self.family, self.grid, self.flaggers = net, batch, family, grid, flaggers
        self.changes = list(grid.itertuples(index=False))
        unchanged = traced(net, batch.images)
        self.correct = unchanged.predictions == batch.labels
        self.start_margins = label_margin(unchanged.logits, batch.labels)
        self.chosen = np.full((len(flaggers), len(batch.images)), len(grid))
        self.predictions = np.zeros_like(self.chosen)
        self.changed = np.empty((len(flaggers), *batch.images.shape) if keep_images else 0, np.float32)

    def exact(self) -> None:
        self._run(np.arange(len(self.grid)), lambda step: self.chosen.max(axis=0) > step)

    def coarse_then_fine(self) -> None:
        points, origin = self._coordinates()
        coarse = _spread_out(points, origin, max(2, len(points) // _COARSE_EVERY))
        size = self.grid["strength"].abs().to_numpy()
        reached = np.append(size, np.inf)
        # An image that failed one way is still tried the other way, where a milder failure may lie.
        margins = self._run(coarse, lambda step: reached[self.chosen.max(axis=0)] >= size[step])
        known = np.column_stack([self.start_margins, np.nan_to_num(margins, nan=0.0)])
        nodes = np.vstack([origin, points[coarse]])
        weights = RBFInterpolator(nodes, np.eye(len(nodes)), kernel="linear")(points)
        slack = _SLACK * np.median(self.start_margins[self.correct]) if self.correct.any() else 0.0
        fine = np.setdiff1d(np.arange(len(points)), coarse)
        self._run(fine, lambda step: (self.chosen.max(axis=0) > step) & (known @ weights[step] < slack))

    def _coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The grid as points, with each axis scaled to 1, and where no change would lie."""
        if isinstance(self.family, Ladder):
            offsets = self.grid[["strength"]].to_numpy()
        else:
            offsets = self.grid[PARAMETERS].to_numpy() - (0, 0, 0, 1, 1)
        return offsets / np.maximum(abs(offsets).max(axis=0), 1e-12), np.zeros(offsets.shape[1])

    def _run(self, steps: np.ndarray, wanted: Callable[[int], np.ndarray]) -> np.ndarray:
        """Try `steps` in order on the images that `wanted` picks. Return margins (images, steps), or NaN."""
        margins = np.full((len(self.correct), len(steps)), np.nan, np.float32)
        for pending in self._calls(steps, wanted):
            rows = np.concatenate([rows for _, rows in pending])
            columns = np.concatenate([np.full(len(rows), column) for column, rows in pending])
            changed = np.concatenate([self._apply(steps[column], rows) for column, rows in pending])
            trace = traced(self.net, changed)
            margins[rows, columns] = label_margin(trace.logits, self.batch.labels[rows])
            self._note_failures(trace, changed, rows, steps[columns])
        return margins

    def _note_failures(self, trace: Trace, changed: np.ndarray, rows: np.ndarray, steps: np.ndarray) -> None:
        predictions = trace.predictions
        for goal, flagged in enumerate(self.flaggers):
            wrong = np.flatnonzero(
                (predictions != self.batch.labels[rows]) & (steps < self.chosen[goal, rows])
            )
            if flagged and len(wrong):
                wrong = wrong[~flagged(trace[wrong])]
            mildest = wrong[np.unique(rows[wrong], return_index=True)[1]]
            self.chosen[goal, rows[mildest]] = steps[mildest]
            self.predictions[goal, rows[mildest]] = predictions[mildest]
            if self.changed.size:
                self.changed[goal, rows[mildest]] = changed[mildest]

    def _calls(
        self, steps: np.ndarray, wanted: Callable[[int], np.ndarray]
    ) -> Iterator[list[tuple[int, np.ndarray]]]:
        """Group steps, since a call to the network for a handful of images is mostly overhead."""
        pending: list[tuple[int, np.ndarray]] = []
        enough = _FLAGGED_CALL_VALUES if any(self.flaggers) else _CALL_VALUES
        for column, step in enumerate(steps):
            if len(rows := np.flatnonzero(self.correct & wanted(step))):
                pending.append((column, rows))
            if sum(len(rows) for _, rows in pending) * self.batch.images[0].size >= enough:
                yield pending
                pending = []
        if pending:
            yield pending

    def _apply(self, step: int, rows: np.ndarray) -> np.ndarray:
        return self.family.apply(self.batch.some(rows), self.changes[step])


def _spread_out(points: np.ndarray, origin: np.ndarray, count: int) -> np.ndarray:
    """The indices, ascending, of up to `count` points, each the farthest from the origin and those before."""
    gap = np.linalg.norm(points - origin, axis=1)
    picked: list[int] = []
    while len(picked) < count and gap.max() > 0:
        picked.append(int(gap.argmax()))
        gap = np.minimum(gap, np.linalg.norm(points - points[picked[-1]], axis=1))
    return np.sort(np.array(picked, dtype=np.int64))

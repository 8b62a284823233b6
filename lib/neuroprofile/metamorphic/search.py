"""The search for each image's mildest failing change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import RBFInterpolator

from neuroprofile.arrays import Array, as_images, batches
from neuroprofile.checks import output_indices
from neuroprofile.metamorphic.families import PARAMETERS, Batch, Combination, Family, Ladder
from neuroprofile.progress import progress
from neuroprofile.trace import Trace, Traceable

# Pixel values in the images searched together, and the fewest that make a call to the network worthwhile.
_CHUNK_VALUES, _CALL_VALUES = 2**22, 2**17
# The approximate search tries about one change in this many first. It then tries another only where the
# interpolated margin is under this share of the median margin of the unchanged images.
_COARSE_EVERY, _SLACK = 7, 0.1


@dataclass(frozen=True)
class Failures:
    """`table` has a row per failing image; `images` holds those images after the change."""

    table: pd.DataFrame
    images: np.ndarray
    steps: np.ndarray  # each failure's row number in the grid


def find_failures(
    net: Traceable, images: Any, labels: Any, family: Family, *, approximate: bool = False, fill: float = 0.0
) -> pd.DataFrame:
    """The mildest change of `family` that turns each correct prediction wrong.

    Returns a row per failing image: source (its row in `images`), label, prediction, rotate, shift_x,
    shift_y, scale_x and scale_y, and for a `Perturbation` its strength. `net` is anything with a
    `trace(images)` method. `fill` is the value of pixels that come in from outside the image.

    With `approximate`, a coarse pass decides where a fine one looks. Each row is still a real failure, but
    some images may be missed or get a stronger change; the table's `attrs["approximate"]` says so.
    """
    table = search(net, images, labels, family, approximate=approximate, fill=fill, keep_images=False).table
    table = table if isinstance(family, Ladder) else table.drop(columns="strength")
    table.attrs["approximate"] = bool(approximate)
    return table


def search(
    net: Traceable,
    images: Any,
    labels: Any,
    family: Family,
    *,
    approximate: bool = False,
    fill: float = 0.0,
    keep_images: bool = True,
    description: str | None = None,
) -> Failures:
    """`find_failures`, with every change's strength, the changed images and a progress bar."""
    images = as_images(images)
    if not callable(getattr(net, "trace", None)):
        raise ValueError("net needs a trace(images) method. Wrap a Keras model in neuroprofile.Classifier.")
    if not isinstance(family, Family):
        raise ValueError(f"family must be a family of changes, such as Rotation(), not {family!r}.")
    grid = family.grid(images.shape[1:])
    # A combination is a thin sample already: its changes lie too far apart to stand in for each other.
    approximate = approximate and not isinstance(family, Combination)
    n_classes = _traced(net, images[:1]).logits.shape[1] if len(images) else 0
    labels = output_indices(labels, len(images), n_classes)
    chosen, predictions = np.full(len(images), len(grid)), np.zeros(len(images), np.int64)
    kept: list[np.ndarray] = [np.empty((0, *images.shape[1:]), np.float32)]
    with progress(description, len(images)) as bar:
        for part in batches(images.shape, _CHUNK_VALUES):
            walk = _Walk(net, images, labels, part, family, grid, fill, keep_images)
            walk.coarse_then_fine() if approximate else walk.exact()
            chosen[part], predictions[part] = walk.chosen, walk.predictions
            if keep_images:
                kept.append(walk.changed[walk.chosen < len(grid)])
            bar.update(part.stop - part.start)
    failed = np.flatnonzero(chosen < len(grid))
    found = pd.DataFrame({"source": failed, "label": labels[failed], "prediction": predictions[failed]})
    table = found.join(grid.iloc[chosen[failed]].reset_index(drop=True))
    return Failures(table, np.concatenate(kept), chosen[failed])


def label_margin(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The label's logit minus the best of the others: negative for a wrong prediction."""
    others, rows = logits.astype(np.float64), np.arange(len(logits))
    others[rows, labels] = -np.inf
    return logits[rows, labels] - others.max(axis=1)


def _traced(net: Traceable, images: np.ndarray) -> Trace:
    trace = net.trace(images)
    if not isinstance(trace, Trace) or len(trace) != len(images):
        raise ValueError(f"net.trace must return a neuroprofile.Trace with a row per image, not {trace!r}.")
    return trace


class _Walk:
    """One chunk of images on its way through a grid. `chosen` is each one's mildest failure so far."""

    def __init__(
        self,
        net: Traceable,
        images: Array,
        labels: np.ndarray,
        part: slice,
        family: Family,
        grid: pd.DataFrame,
        fill: float,
        keep_images: bool,
    ) -> None:
        self.net, self.family, self.grid, self.fill = net, family, grid, fill
        self.images, self.labels, self.first_row = np.asarray(images[part]), labels[part], part.start
        self.changes = list(grid.itertuples(index=False))
        unchanged = _traced(net, self.images)
        self.predictions = unchanged.predictions
        self.correct = self.predictions == self.labels
        self.start_margins = label_margin(unchanged.logits, self.labels)
        self.chosen = np.full(len(self.images), len(grid))
        self.changed = np.empty(self.images.shape if keep_images else 0, np.float32)

    def exact(self) -> None:
        self._run(np.arange(len(self.grid)), lambda step: self.chosen > step)

    def coarse_then_fine(self) -> None:
        points, origin = self._coordinates()
        coarse = _spread_out(points, origin, max(2, len(points) // _COARSE_EVERY))
        size = self.grid["strength"].abs().to_numpy()
        reached = np.append(size, np.inf)
        # An image that failed one way is still tried the other way, where a milder failure may lie.
        margins = self._run(coarse, lambda step: reached[self.chosen] >= size[step])
        known = np.column_stack([self.start_margins, np.nan_to_num(margins, nan=0.0)])
        nodes = np.vstack([origin, points[coarse]])
        weights = RBFInterpolator(nodes, np.eye(len(nodes)), kernel="linear")(points)
        slack = _SLACK * np.median(self.start_margins[self.correct]) if self.correct.any() else 0.0
        fine = np.setdiff1d(np.arange(len(points)), coarse)
        self._run(fine, lambda step: (self.chosen > step) & (known @ weights[step] < slack))

    def _coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The grid as points, with each axis scaled to 1, and where no change would lie."""
        if isinstance(self.family, Ladder):
            offsets = self.grid[["strength"]].to_numpy()
        else:
            offsets = self.grid[PARAMETERS].to_numpy() - (0, 0, 0, 1, 1)
        return offsets / np.maximum(abs(offsets).max(axis=0), 1e-12), np.zeros(offsets.shape[1])

    def _run(self, steps: np.ndarray, wanted: Callable[[int], np.ndarray]) -> np.ndarray:
        """Try `steps` in order on the images that `wanted` picks. Return margins (images, steps), or NaN."""
        margins = np.full((len(self.images), len(steps)), np.nan, np.float32)
        for pending in self._calls(steps, wanted):
            rows = np.concatenate([rows for _, rows in pending])
            columns = np.concatenate([np.full(len(rows), column) for column, rows in pending])
            changed = np.concatenate([self._apply(steps[column], rows) for column, rows in pending])
            trace = _traced(self.net, changed)
            margins[rows, columns] = label_margin(trace.logits, self.labels[rows])
            predictions = trace.predictions
            wrong = np.flatnonzero((predictions != self.labels[rows]) & (steps[columns] < self.chosen[rows]))
            mildest = wrong[np.unique(rows[wrong], return_index=True)[1]]
            self.chosen[rows[mildest]] = steps[columns[mildest]]
            self.predictions[rows[mildest]] = predictions[mildest]
            if self.changed.size:
                self.changed[rows[mildest]] = changed[mildest]
        return margins

    def _calls(
        self, steps: np.ndarray, wanted: Callable[[int], np.ndarray]
    ) -> Iterator[list[tuple[int, np.ndarray]]]:
        """Group steps, since a call to the network for a handful of images is mostly overhead."""
        pending: list[tuple[int, np.ndarray]] = []
        for column, step in enumerate(steps):
            if len(rows := np.flatnonzero(self.correct & wanted(step))):
                pending.append((column, rows))
            if sum(len(rows) for _, rows in pending) * self.images[0].size >= _CALL_VALUES:
                yield pending
                pending = []
        if pending:
            yield pending

    def _apply(self, step: int, rows: np.ndarray) -> np.ndarray:
        batch = Batch(self.images[rows], rows + self.first_row, self.labels[rows], self.fill)
        return self.family.apply(batch, self.changes[step])


def _spread_out(points: np.ndarray, origin: np.ndarray, count: int) -> np.ndarray:
    """The indices, ascending, of up to `count` points, each the farthest from the origin and those before."""
    gap = np.linalg.norm(points - origin, axis=1)
    picked: list[int] = []
    while len(picked) < count and gap.max() > 0:
        picked.append(int(gap.argmax()))
        gap = np.minimum(gap, np.linalg.norm(points - points[picked[-1]], axis=1))
    return np.sort(np.array(picked, dtype=np.int64))

"""The search for each image's mildest failure: a walk through a family's grid, from the mildest change outward."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy

from neuroprofile.arrays import MOST_VALUES_HELD, Array, as_images, batches
from neuroprofile.changes.copies import Changed
from neuroprofile.changes.families import PARAMETERS, Batch, Combination, Family, Ladder
from neuroprofile.changes.geometric import Change, Fill, require_fill
from neuroprofile.checks import output_indices
from neuroprofile.data.dataset import Split
from neuroprofile.data.framing import framed
from neuroprofile.display import progress
from neuroprofile.models.classifier import Classifier
from neuroprofile.trace import Trace, Traceable, label_margin, require_traceable

# Says which inputs a detector flags. A failure that it flags does not end the search.
Flagger = Callable[[Trace], np.ndarray]

# The fewest pixel values that make a call to the network worthwhile, and a call to detectors as well.
_CALL_VALUES, _FLAGGED_CALL_VALUES = 2**17, 2**21
# The approximate search tries about one change in this many first. It then tries another only where the
# interpolated margin is under this share of the median margin of the unchanged images. Both were chosen on
# other images and another network than the benchmark's.
_COARSE_EVERY, _SLACK = 7, 0.1
_CHUNK_VALUES = 2**22  # pixel values in the images that are searched together


@dataclass(frozen=True)
class Failures:
    """What a search found. `failed` has a flag for each image `tried`; the rest, an entry for each failure."""

    family: Family
    tried: Split
    failed: np.ndarray
    table: pd.DataFrame  # source, label, prediction and the change
    images: Array  # after the change
    steps: np.ndarray  # the change's row in the grid

    @classmethod
    def of(cls, family: Family, tried: Split, failed: Any, steps: Any, predictions: Any, fill: Fill) -> Self:
        """From the `steps` and `predictions` of the images that `failed`. Their changed pixels are made when read."""
        origin, grid = tried[failed], family.grid(tried.images.shape[1:])
        changes = grid.iloc[steps].reset_index(drop=True)
        table = pd.DataFrame({"source": origin.rows, "label": origin.labels, "prediction": predictions})
        images = Changed(origin, family, changes, fill, places=np.flatnonzero(failed))
        return cls(family, tried, failed, table.join(changes), images, steps)

    @property
    def origin(self) -> Split:
        return self.tried[self.failed]

    def curves(self) -> pd.DataFrame:
        """The share of images that fail at or under each strength: by class, and as class -1 for all."""
        levels = np.unique(np.append(self.family.grid(self.tried.images.shape[1:]).strength.abs(), 0))
        tables = []
        for k in (-1, *np.unique(self.tried.labels)):
            own = self.table.strength[(self.table.label == k) | (k < 0)]
            n = int(((self.tried.labels == k) | (k < 0)).sum())
            rates = np.searchsorted(np.sort(own.abs()), levels, side="right") / max(1, n)
            tables.append(pd.DataFrame({"class": k, "strength": levels, "n": n, "failure_rate": rates}))
        return pd.concat(tables, ignore_index=True)


def find_failures(
    net: Traceable, images: Any, labels: Any, family: Family, *, approximate: bool = False, fill: Fill = 0.0
) -> pd.DataFrame:
    """The mildest change of `family` that turns each correct prediction wrong.

    Returns a row per failing image: source (its row in `images`), label, prediction, rotate, shift_x,
    shift_y, scale_x and scale_y, and for a family that moves no pixel its strength. `net` is anything with a
    `trace(images)` method. `fill` is the value of pixels that come in from outside the image,
    or "reflect".

    With `approximate`, a coarse pass decides where a fine one looks. Each row is still a real failure, but
    some images may be missed or get a stronger change; the table's `attrs["approximate"]` says so.
    """
    images = as_images(images)
    require_fill(fill)
    require_traceable(net)
    if not isinstance(family, Family):
        raise ValueError(f"family must be a family of changes, such as Rotation(), not {family!r}.")
    if isinstance(net, Classifier):
        images = framed(images, net.preprocess.framing)
    n_classes = 0
    if len(first := images[:2]):
        if not isinstance(trace := net.trace(first), Trace) or len(trace) != len(first):
            raise ValueError(f"net.trace must return a Trace with a row per image, not {trace!r}.")
        n_classes = trace.logits.shape[1]
    tried = Split(images, output_indices(labels, len(images), n_classes), np.arange(len(images)))
    table = search(net, tried, family, approximate=approximate, fill=fill, keep_images=False).table
    table = table if isinstance(family, Ladder) else table.drop(columns="strength")
    table.attrs["approximate"] = bool(approximate)
    return table


def search(net: Traceable, tried: Split, family: Family, **options: Any) -> Failures:
    """Each image's mildest failure, flagged or not. The `options` are those of `search_past`."""
    return search_past({"": None}, net, tried, family, **options)[""]


def search_past(
    flaggers: Mapping[str, Flagger | None],
    net: Traceable,
    tried: Split,
    family: Family,
    *,
    fill: Fill,
    approximate: bool = False,
    keep_images: bool = True,
    logits: np.ndarray | None = None,
    description: str | None = None,
) -> dict[str, Failures]:
    """For each flagger, each image's mildest failure that it misses. Images that are wrong already have none.

    Without `keep_images`, or if they are too many to hold, the changed images are made again whenever they
    are read. `logits` are those of `tried`, if known: they spare a pass over the unchanged images.
    """
    keep_images = keep_images and math.prod(tried.images.shape) <= MOST_VALUES_HELD
    family = family.suited(tried.images)
    grid = family.grid(tried.images.shape[1:])
    # A combination is a thin sample already: its changes lie too far apart to stand in for each other.
    approximate = approximate and not isinstance(family, Combination)
    chosen, predictions = np.empty((2, len(flaggers), len(tried)), np.int64)
    kept = [[np.empty((0, *tried.images.shape[1:]), np.float32)] for _ in flaggers]
    with progress(description, len(tried)) as bar:
        for part in batches(tried.images.shape, _CHUNK_VALUES):
            batch = Batch(np.asarray(tried.images[part]), np.r_[part], tried.labels[part], fill)
            before = net.trace(batch.images).logits if logits is None else logits[part]
            walk = _Walk(net, batch, before, family, grid, list(flaggers.values()), keep_images)
            walk.coarse_then_fine() if approximate else walk.exact()
            chosen[:, part], predictions[:, part] = walk.chosen, walk.predictions
            for goal, changed in enumerate(walk.changed):
                kept[goal].append(changed[walk.chosen[goal] < len(grid)])
            bar.update(len(batch.rows))

    def failures(goal: int) -> Failures:
        failed = chosen[goal] < len(grid)
        found = Failures.of(family, tried, failed, chosen[goal, failed], predictions[goal, failed], fill)
        return replace(found, images=np.concatenate(kept[goal])) if keep_images else found

    return {name: failures(goal) for goal, name in enumerate(flaggers)}


@dataclass
class _Walk:
    """One chunk of images on its way through a grid, with a goal for each flagger. `logits` are from before any change.

    `chosen` (goals, images) is the grid's row of each mildest failure so far, or its length if there is none.
    """

    net: Traceable
    batch: Batch
    logits: np.ndarray
    family: Family
    grid: pd.DataFrame
    flaggers: Sequence[Flagger | None]
    keep_images: bool

    def __post_init__(self) -> None:
        goals, images = len(self.flaggers), self.batch.images
        self.changes = list(self.grid.itertuples(index=False))
        self.correct = self.logits.argmax(axis=1) == self.batch.labels
        self.chosen = np.full((goals, len(images)), len(self.grid))
        self.predictions = np.zeros_like(self.chosen)
        self.changed = np.empty((goals, *images.shape) if self.keep_images else 0, np.float32)

    def exact(self) -> None:
        self._run(np.arange(len(self.grid)), lambda step: self.chosen.max(axis=0) > step)

    def coarse_then_fine(self) -> None:
        # The grid as points around no change, with each axis scaled to 1.
        moves = self.grid[PARAMETERS].to_numpy() - Change()
        offsets = self.grid[["strength"]].to_numpy() if isinstance(self.family, Ladder) else moves
        points = offsets / np.maximum(abs(offsets).max(axis=0), 1e-12)
        coarse = _spread_out(points, max(2, len(points) // _COARSE_EVERY))
        size = self.grid["strength"].abs().to_numpy()
        reached = np.append(size, np.inf)
        # An image that failed one way is still tried the other way, where a milder failure may lie.
        margins = self._run(coarse, lambda step: reached[self.chosen.max(axis=0)] >= size[step])
        start = label_margin(self.logits, self.batch.labels)
        known = np.column_stack([start, np.nan_to_num(margins, nan=0.0)])
        nodes = np.vstack([np.zeros(points.shape[1]), points[coarse]])
        weights = scipy.interpolate.RBFInterpolator(nodes, np.eye(len(nodes)), kernel="linear")(points)
        slack = _SLACK * np.median(start[self.correct]) if self.correct.any() else 0.0
        fine = np.setdiff1d(np.arange(len(points)), coarse)
        self._run(fine, lambda step: (self.chosen.max(axis=0) > step) & (known @ weights[step] < slack))

    def _run(self, steps: np.ndarray, wanted: Callable[[int], np.ndarray]) -> np.ndarray:
        """Try `steps` in order on the images that `wanted` picks. Return margins (images, steps), or NaN."""
        margins = np.full((len(self.correct), len(steps)), np.nan, np.float32)
        enough = _FLAGGED_CALL_VALUES if any(self.flaggers) else _CALL_VALUES
        pending: list[tuple[np.ndarray, ...]] = []
        for column, step in enumerate(steps):
            if len(rows := np.flatnonzero(self.correct & wanted(step))):
                changed = self.family.apply(self.batch.some(rows), self.changes[step])
                pending.append((rows, np.full(len(rows), column), changed))
            # Steps are grouped, since a call to the network for a handful of images is mostly overhead.
            if pending and (column == len(steps) - 1 or sum(images.size for *_, images in pending) >= enough):
                rows, columns, changed = map(np.concatenate, zip(*pending, strict=True))
                pending.clear()
                trace = self.net.trace(changed)
                margins[rows, columns] = label_margin(trace.logits, self.batch.labels[rows])
                self._note_failures(trace, changed, rows, steps[columns])
        return margins

    def _note_failures(self, trace: Trace, changed: np.ndarray, rows: np.ndarray, steps: np.ndarray) -> None:
        predictions = trace.predictions
        failed = predictions != self.batch.labels[rows]
        for goal, flagged in enumerate(self.flaggers):
            wrong = np.flatnonzero(failed & (steps < self.chosen[goal, rows]))
            if flagged and len(wrong):
                wrong = wrong[~flagged(trace[wrong])]
            mildest = wrong[np.unique(rows[wrong], return_index=True)[1]]
            self.chosen[goal, rows[mildest]] = steps[mildest]
            self.predictions[goal, rows[mildest]] = predictions[mildest]
            if self.keep_images:
                self.changed[goal, rows[mildest]] = changed[mildest]


def _spread_out(points: np.ndarray, count: int) -> np.ndarray:
    """The indices, ascending, of up to `count` points, each the farthest from the origin and those before."""
    gap = np.linalg.norm(points, axis=1)
    picked: list[int] = []
    while len(picked) < count and gap.max() > 0:
        picked.append(int(gap.argmax()))
        gap = np.minimum(gap, np.linalg.norm(points - points[picked[-1]], axis=1))
    return np.sort(np.array(picked, dtype=np.int64))

"""The inputs that the study derives from real images: noise, survivors, augmented batches and the contest's sets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Made, ValueRange, batches, child_seed
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.changes.families import PARAMETERS, Family, Fill
from neuroprofile.changes.search import Failures, search
from neuroprofile.checks import BadInput, require_choice
from neuroprofile.data.dataset import Split
from neuroprofile.images.geometric import Combination, Rotation
from neuroprofile.stats.detection import auroc
from neuroprofile.trace import Trace, Traceable, joined

NOISE_KINDS = ("uniform", "by_column", "reseeded", "gaussian", "shuffled")
Batches = Iterator[tuple[np.ndarray, np.ndarray]]
_HALF_BATCH, _IMAGES_PER_CHANGE, _DEALS = 64, 4, 5
FIVE_SETS = ["noise", "rotation_smallest", "rotation_random", "rotation_confident", "errors"]
ORDINARY, MATCHED, SURVIVORS = "ordinary", "rotation_matched", "rotation_survivors"
CONFIDENT, _ANGLES_PER_IMAGE = 0.9, 3


class Noise(Made):
    """`n` images of noise in the shape and the value range of the real images `like`, drawn when they are read.

    Kinds: "uniform", row by row from one generator; the same draws laid out "by_column"; uniform with a
    generator "reseeded" for each image; "gaussian" with the mean and std of real pixels, clipped; and the
    "shuffled" pixels of real images.
    """

    def __init__(self, like: Array, n: int, kind: str, values: ValueRange, seed: int) -> None:
        require_choice("kind", kind, NOISE_KINDS)
        super().__init__((n, *like.shape[1:]), like.dtype)
        self._like, self._kind, self._values, self._seed = like, kind, values, seed
        self._parts, self._generator = list(batches(self.shape)), np.random.default_rng(seed)
        self._states = [self._generator.bit_generator.state]  # before each batch drawn so far, and the next
        self._latest = -1, np.empty(0)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        numbers, places = np.divmod(rows, self._parts[0].stop if self._parts else 1)
        for number in np.unique(numbers):
            result[numbers == number] = self._batch(number)[places[numbers == number]]
        return result

    def _batch(self, number: int) -> np.ndarray:
        while self._latest[0] != number:
            reached = min(number, len(self._states) - 1)
            self._generator.bit_generator.state = self._states[reached]
            self._latest = reached, self._drawn(self._parts[reached]).astype(self.dtype)
            self._states[reached + 1 : reached + 2] = [self._generator.bit_generator.state]
        return self._latest[1]

    def _drawn(self, part: slice) -> np.ndarray:
        generator, values = self._generator, self._values
        n, (height, width, channels) = part.stop - part.start, self.shape[1:]
        if self._kind == "uniform":
            return self._uniform(generator, (n, height, width, channels))
        if self._kind == "by_column":
            return self._uniform(generator, (n, width, height, channels)).swapaxes(1, 2)
        if self._kind == "reseeded":
            own = (np.random.default_rng([self._seed, row]) for row in range(part.start, part.stop))
            return np.array([self._uniform(each, self.shape[1:]) for each in own])
        real = self._like[generator.integers(len(self._like), size=n)]
        if self._kind == "gaussian":
            drawn = generator.normal(real.mean(), real.std(), real.shape).clip(values.low, values.high)
            return drawn.round() if values.whole else drawn
        order = generator.permuted(np.tile(np.arange(height * width), (n, 1)), axis=1)
        shuffled = np.take_along_axis(real.reshape(n, -1, channels), order[:, :, None], axis=1)
        return shuffled.reshape(real.shape)

    def _uniform(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        low, high, whole = self._values
        if whole:
            return generator.integers(int(low), int(high), shape, endpoint=True)
        return generator.uniform(low, high, shape)


class Survivors(NamedTuple):
    origin: Split
    strengths: pd.Series
    trace: Trace


def survivors(net: Traceable, found: Failures, *, fill: Fill, seed: int) -> Survivors:
    """For each failing change, a random one of the images tried that is still classified correctly after it.

    A change is dealt again when its image fails, or the survivors would have met the milder changes.
    """
    generator, changes = np.random.default_rng(seed), found.table
    places, strengths, traces = [], [], []
    for _ in range(_DEALS):
        rows = generator.integers(max(1, len(found.tried)), size=len(changes))
        trace = net.trace(TransformedInputs(found.tried[rows], found.family, changes, fill))
        right = trace.predictions == found.tried.labels[rows]
        places.append(rows[right])
        strengths.append(changes.strength[right])
        traces.append(trace[right])
        if (changes := changes[~right]).empty:
            break
    return Survivors(found.tried[np.concatenate(places)], pd.concat(strengths), joined(traces))


def drawn_from(images: Array, labels: np.ndarray, seed: int) -> Batches:
    """Endless half batches, drawn with replacement."""
    generator = np.random.default_rng(seed)
    while True:
        rows = generator.integers(len(images), size=_HALF_BATCH)
        yield images[rows].astype(np.float32), labels[rows]


def randomly_changed(source: Batches, grids: Sequence[pd.DataFrame], fill: Fill, seed: int) -> Batches:
    """Plain augmentation: a random geometric grid, then a random change from it, for every few images."""
    generator, geometric = np.random.default_rng(seed), Combination()
    options = [grid[PARAMETERS].to_numpy() for grid in grids]
    for images, labels in source:
        picks = generator.integers(len(options), size=len(images) // _IMAGES_PER_CHANGE)
        drawn = np.repeat([generator.choice(options[pick]) for pick in picks], _IMAGES_PER_CHANGE, axis=0)
        origin = Split(images, labels, np.arange(len(labels)))
        yield TransformedInputs(origin, geometric, pd.DataFrame(drawn, columns=PARAMETERS), fill)[:], labels


def side_by_side(first: Batches, second: Batches) -> Batches:
    for (images, labels), (more_images, more_labels) in zip(first, second, strict=True):
        yield np.concatenate([images, more_images]), np.concatenate([labels, more_labels])


def split_parts(n: int, seed: int) -> dict[str, np.ndarray]:
    """Row numbers: 20% to design on, 40% to calibrate on and 40% to report on."""
    if n < 10:
        raise BadInput("The monitor needs at least 10 test images. Give more, or use --stages 01-07.")
    order = np.random.default_rng(child_seed(seed, "parts")).permutation(n)
    design, calibration, report = map(np.sort, np.split(order, [n // 5, 3 * n // 5]))
    return {"design": design, "calibration": calibration, "report": report}


def negatives_for(names: list[str]) -> dict[str, str]:
    """The set that each of these sets is told from in the contest."""
    return {name: SURVIVORS if name == MATCHED else ORDINARY for name in names}


def derive_challenges(
    net: Traceable,
    part: Split,
    rotation: Rotation,
    others: Mapping[str, Family],
    values: ValueRange,
    seed: int,
    fill: Fill,
    searcher: Traceable | None = None,
) -> tuple[pd.DataFrame, Trace]:
    """A row (set, source) for each derived input, and their trace. Noise has sources of its own, below zero.

    `searcher` is the same network without its further layers, which a search has no use for.
    """
    generator = np.random.default_rng(seed)
    images, labels, rows = part.images, part.labels, part.rows
    unchanged = net.trace(images)
    right = unchanged.predictions == labels
    sets = {ORDINARY: (rows[right], unchanged[right]), "errors": (rows[~right], unchanged[~right])}
    noise = Noise(images, len(images), "uniform", values, child_seed(seed, "noise"))
    sets["noise"] = -1 - rows, net.trace(noise)

    for name, family in {"rotation_smallest": rotation, **others}.items():
        found = search(searcher or net, part, family, fill=fill, description=name)
        sets[name] = found.table.source.to_numpy(), net.trace(found.images)

    origin, grid = part[np.tile(np.flatnonzero(right), _ANGLES_PER_IMAGE)], rotation.grid(images.shape[1:])
    steps = generator.integers(len(grid), size=len(origin))
    turned = net.trace(TransformedInputs(origin, rotation, grid.iloc[steps], fill))
    wrong = turned.predictions != origin.labels
    # Equally many failures and survivors at each angle, so that noticing the turn itself earns nothing.
    matched = np.zeros(len(origin), bool)
    for step in np.unique(steps):
        sides = [generator.permutation(np.flatnonzero((steps == step) & side)) for side in (wrong, ~wrong)]
        for side in sides:
            matched[side[: min(map(len, sides))]] = True
    chosen = {
        "rotation_random": wrong,
        "rotation_confident": wrong & (turned.probabilities.max(axis=1) > CONFIDENT),
        MATCHED: wrong & matched,
        SURVIVORS: ~wrong & matched,
    }
    sets |= {name: (origin.rows[mask], turned[mask]) for name, mask in chosen.items()}

    tables = [pd.DataFrame({"set": name, "source": sources}) for name, (sources, _) in sets.items()]
    return pd.concat(tables, ignore_index=True), joined([trace for _, trace in sets.values()])


def mean_auroc(sets: pd.Series) -> Callable[[np.ndarray], float]:
    """The contest's own measure, as a function of the scores of rows that belong to `sets`."""
    ordinary = (sets == ORDINARY).to_numpy()
    masks = [mask for name in FIVE_SETS if (mask := (sets == name).to_numpy()).any()]
    return lambda scores: float(np.mean([auroc(scores[ordinary], scores[m]) for m in masks] or [np.nan]))

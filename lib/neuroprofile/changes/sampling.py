"""Changes that are drawn or laid out rather than searched for: controls, contact sheets and training batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array
from neuroprofile.changes.changed import Changed
from neuroprofile.changes.failures import Failures
from neuroprofile.changes.families import PARAMETERS, Combination, Family, Ladder
from neuroprofile.changes.geometric import Fill
from neuroprofile.data.dataset import Split
from neuroprofile.trace import Trace, Traceable, joined

Batches = Iterator[tuple[np.ndarray, np.ndarray]]
_HALF_BATCH, _IMAGES_PER_CHANGE, _DEALS = 64, 4, 5
_BOTH_WAYS = np.array([-1.5, -1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 1, 1.5])
_ONE_WAY = np.array([0, 1, 2, 3, 4, 5, 6, 7.5, 9]) / 6
UNCHANGED = "unchanged"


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
        trace = net.trace(Changed(found.tried[rows], found.family, changes, fill))
        right = trace.predictions == found.tried.labels[rows]
        places.append(rows[right])
        strengths.append(changes.strength[right])
        traces.append(trace[right])
        if (changes := changes[~right]).empty:
            break
    return Survivors(found.tried[np.concatenate(places)], pd.concat(strengths), joined(traces))


def across_range(family: Family, example: Split, fill: Fill, *, x_only: bool = False) -> pd.DataFrame:
    """One image under changes up to half as far again as the family's bounds: "image", "beyond" and the change."""
    grid = family.grid(example.images.shape[1:])
    if isinstance(family, Ladder):
        reach = _BOTH_WAYS if grid.strength.min() < 0 else _ONE_WAY
        strengths = (reach * grid.strength.max()).clip(-family.greatest, family.greatest)
        changes = grid.iloc[[0] * len(reach)].assign(strength=strengths)
    else:
        reach = _BOTH_WAYS
        ends = pd.DataFrame([grid.min() if fraction < 0 else grid.max() for fraction in reach])
        changes = ends.mul(abs(reach), axis=0)
        changes[["scale_x", "scale_y"]] = ends[["scale_x", "scale_y"]].pow(abs(reach), axis=0)
        changes = (changes.assign(shift_y=0.0, scale_y=1.0) if x_only else changes).round(2)
    images = Changed(example[[0] * len(reach)], family, changes, fill, np.zeros(len(reach), int))[:]
    return changes.assign(image=list(images), beyond=abs(reach) > 1)


def at_random(split: Split, family: Family, count: int, fill: Fill, seed: int) -> tuple[np.ndarray, Changed]:
    """The sources of `count` copies, taken evenly, and those copies, each under a change drawn from the grid."""
    generator, grid = np.random.default_rng(seed), family.grid(split.images.shape[1:])
    sources = np.resize(generator.permutation(len(split)), count)
    # In order, so that a batch holds few different changes.
    changes = grid.iloc[np.sort(generator.integers(len(grid), size=count))]
    return sources, Changed(split[sources], family, changes, fill, generator.integers(2**31, size=count))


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
        yield Changed(origin, geometric, pd.DataFrame(drawn, columns=PARAMETERS), fill)[:], labels


def side_by_side(first: Batches, second: Batches) -> Batches:
    for (images, labels), (more_images, more_labels) in zip(first, second, strict=True):
        yield np.concatenate([images, more_images]), np.concatenate([labels, more_labels])

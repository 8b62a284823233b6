"""The sets of inputs that detectors are judged on, all derived from one part of the test images."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from neuroprofile.arrays import ValueRange
from neuroprofile.changes.changed import Changed
from neuroprofile.changes.failures import search
from neuroprofile.changes.families import Family, Rotation
from neuroprofile.changes.geometric import Fill
from neuroprofile.changes.noise import Noise
from neuroprofile.checks import BadInput
from neuroprofile.data.dataset import Split
from neuroprofile.seeds import child_seed
from neuroprofile.stats.detection import auroc
from neuroprofile.trace import Trace, Traceable, joined

FIVE_SETS = ["noise", "rotation_smallest", "rotation_random", "rotation_confident", "errors"]
ORDINARY, MATCHED, SURVIVORS = "ordinary", "rotation_matched", "rotation_survivors"
CONFIDENT, _ANGLES_PER_IMAGE = 0.9, 3


def split_parts(n: int, seed: int) -> dict[str, np.ndarray]:
    """Row numbers: 20% to design on, 40% to calibrate on and 40% to report on."""
    if n < 10:
        raise BadInput(
            "The monitor needs at least 10 test images. Give more, or leave it out with --stages 01-07."
        )
    order = np.random.default_rng(child_seed(seed, "parts")).permutation(n)
    parts = np.split(order, [n // 5, 3 * n // 5])
    return {
        name: np.sort(rows) for name, rows in zip(("design", "calibration", "report"), parts, strict=True)
    }


def negatives_for(names: list[str]) -> dict[str, str]:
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
    turned = net.trace(Changed(origin, rotation, grid.iloc[steps], fill))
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

    table = pd.concat(
        [pd.DataFrame({"set": name, "source": s}) for name, (s, _) in sets.items()], ignore_index=True
    )
    return table, joined([trace for _, trace in sets.values()])


def mean_auroc(sets: pd.Series) -> Callable[[np.ndarray], float]:
    """The contest's own measure, as a function of the scores of rows that belong to `sets`."""
    ordinary = (sets == ORDINARY).to_numpy()
    masks = [mask for name in FIVE_SETS if (mask := (sets == name).to_numpy()).any()]
    return lambda scores: float(
        np.mean([auroc(scores[ordinary], scores[mask]) for mask in masks] or [np.nan])
    )

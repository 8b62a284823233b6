"""The sets of inputs that detectors are judged on, all derived from one part of the test images."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from neuroprofile.arrays import ValueRange
from neuroprofile.metamorphic.families import Family, Rotation
from neuroprofile.metamorphic.noise import fill_with_noise
from neuroprofile.metamorphic.sampling import apply_steps
from neuroprofile.metamorphic.search import search
from neuroprofile.seeds import child_seed
from neuroprofile.trace import Trace, Traceable

FIVE_SETS = ["noise", "rotation_smallest", "rotation_random", "rotation_confident", "errors"]
ORDINARY, MATCHED, SURVIVORS = "ordinary", "rotation_matched", "rotation_survivors"
CONFIDENT, _ANGLES_PER_IMAGE = 0.9, 3


def split_parts(n: int, seed: int) -> dict[str, np.ndarray]:
    """Row numbers: 20% to design on, 40% to calibrate on and 40% to report on."""
    order = np.random.default_rng(child_seed(seed, "parts")).permutation(n)
    parts = np.split(order, [n // 5, 3 * n // 5])
    return {
        name: np.sort(rows) for name, rows in zip(("design", "calibration", "report"), parts, strict=True)
    }


def negatives_for(names: list[str]) -> dict[str, str]:
    return {name: SURVIVORS if name == MATCHED else ORDINARY for name in names}


def derive_challenges(
    net: Traceable,
    images: np.ndarray,
    labels: np.ndarray,
    rotation: Rotation,
    others: Mapping[str, Family],
    values: ValueRange,
    seed: int,
) -> tuple[pd.DataFrame, Trace]:
    """A row (set, source) for each derived input, and their trace. Noise has sources of its own, below zero."""
    generator = np.random.default_rng(seed)
    rows, unchanged = np.arange(len(images)), net.trace(images)
    right = unchanged.predictions == labels
    sets = {ORDINARY: (rows[right], unchanged[right]), "errors": (rows[~right], unchanged[~right])}
    noise = fill_with_noise(
        np.empty(images.shape, images.dtype), "uniform", images, values, child_seed(seed, "noise")
    )
    sets["noise"] = -1 - rows, net.trace(noise)

    for name, family in {"rotation_smallest": rotation, **others}.items():
        found = search(net, images, labels, family, fill=values.low, description=name)
        sets[name] = found.table.source.to_numpy(), net.trace(found.images)

    sources = np.tile(rows[right], _ANGLES_PER_IMAGE)
    steps = generator.integers(len(rotation.angles()), size=len(sources))
    turned = net.trace(apply_steps(rotation, images[sources], labels[sources], steps, values.low))
    wrong = turned.predictions != labels[sources]
    # Equally many failures and survivors at each angle, so that noticing the turn itself earns nothing.
    matched = np.zeros(len(sources), bool)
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
    sets |= {name: (sources[mask], turned[mask]) for name, mask in chosen.items()}

    table = pd.concat(
        [pd.DataFrame({"set": name, "source": s}) for name, (s, _) in sets.items()], ignore_index=True
    )
    traces = [trace for _, trace in sets.values()]
    return table, Trace(
        np.concatenate([t.activations for t in traces]), np.concatenate([t.logits for t in traces])
    )

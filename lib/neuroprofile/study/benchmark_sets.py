"""The inputs of the detectors' benchmark: the parts of the test set, and the sets that are derived from a part."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from neuroprofile.arrays import ValueRange, child_seed
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.changes.families import Family, Fill
from neuroprofile.changes.search import search
from neuroprofile.checks import BadInput
from neuroprofile.data.dataset import Split
from neuroprofile.stats.detection import auroc
from neuroprofile.study.derived import Noise
from neuroprofile.trace import Trace, Traceable, joined

# The sets whose mean AUROC is the benchmark's headline. `derive_sets` describes them.
MAIN_SETS = ["noise", "rotation_smallest", "rotation_random", "rotation_confident", "errors"]
ORDINARY = "ordinary"
MATCHED = "rotation_matched"
SURVIVORS = "rotation_survivors"

MIN_TEST_IMAGES = 10  # so that each of the three parts has at least two
CONFIDENT = 0.9  # the softmax probability above which a wrong prediction counts as confident
ANGLES_PER_IMAGE = 3  # most random rotations do not fail, so each image gets several


def split_parts(n: int, seed: int) -> dict[str, np.ndarray]:
    """Split the row numbers under `n` at random: 20% as "design", 40% as "calibration" and 40% as "report"."""
    if n < MIN_TEST_IMAGES:
        raise BadInput(
            f"The monitor needs at least {MIN_TEST_IMAGES} test images. Give more, or use --stages 01-07."
        )
    order = np.random.default_rng(child_seed(seed, "parts")).permutation(n)
    design, calibration, report = np.split(order, [n // 5, 3 * n // 5])
    return {"design": np.sort(design), "calibration": np.sort(calibration), "report": np.sort(report)}


def negatives_of(name: str) -> str:
    """The set that a detector must tell the set `name` from."""
    return SURVIVORS if name == MATCHED else ORDINARY


@dataclass(frozen=True)
class BenchmarkSets:
    """Inputs that belong to named sets. The set "ordinary" has the inputs that no detector should flag.

    Attributes:
        inputs: a row for each input, with its `set` and the `source` image that it was derived from.
        trace: the network's trace of those inputs, in the same order.
    """

    inputs: pd.DataFrame
    trace: Trace

    def mean_auroc(self, scores: np.ndarray) -> float:
        """The mean AUROC of `scores` (inputs,) over those of `MAIN_SETS` that have inputs, or NaN if none has."""
        masks = self._masks
        aurocs = [
            auroc(scores[masks[ORDINARY]], scores[masks[name]]) for name in MAIN_SETS if masks[name].any()
        ]
        return float(np.mean(aurocs)) if aurocs else np.nan

    @cached_property
    def _masks(self) -> dict[str, np.ndarray]:
        return {name: (self.inputs["set"] == name).to_numpy() for name in (ORDINARY, *MAIN_SETS)}


def derive_sets(
    net: Traceable,
    part: Split,
    rotation: Family,
    others: Mapping[str, Family],
    *,
    values: ValueRange,
    fill: Fill,
    seed: int,
    searcher: Traceable | None = None,
) -> BenchmarkSets:
    """Derive the benchmark's sets from labelled images.

    - ordinary, errors: the unchanged images that are classified correctly, and the others.
    - noise: as many images of uniform noise. Their sources are negative, since they come from no image.
    - rotation_smallest, and a set for each of `others`: each image under the mildest transformation that it fails at.
    - rotation_random: the failures among the ordinary images at random angles.
    - rotation_confident: those of them whose wrong prediction has a probability above `CONFIDENT`.
    - rotation_matched, rotation_survivors: failures and non-failures at random angles, equally many at each angle.
      A detector that notices only the rotation cannot tell these two apart.

    Args:
        net: the network, which traces every layer that a detector reads.
        part: the images.
        rotation: the angles to try.
        others: further families, by name.
        values: the range of the pixels, for the noise.
        fill: what a geometric transformation brings in from beyond the border.
        seed: for the noise and the random angles.
        searcher: the same network without its earlier layers, which makes the searches faster.
    """
    unchanged = net.trace(part.images)
    is_correct = unchanged.predictions == part.labels
    noise = Noise(part.images, len(part), "uniform", values, child_seed(seed, "noise"))
    # For each set, the sources and the trace of its inputs.
    sets = {
        ORDINARY: (part.rows[is_correct], unchanged[is_correct]),
        "errors": (part.rows[~is_correct], unchanged[~is_correct]),
        "noise": (-1 - part.rows, net.trace(noise)),
    }
    for name, family in {"rotation_smallest": rotation, **others}.items():
        failures = search(searcher or net, part, family, fill=fill, description=name)
        sets[name] = (failures.table.source.to_numpy(), net.trace(failures.images))

    generator = np.random.default_rng(seed)
    originals = part[np.tile(np.flatnonzero(is_correct), ANGLES_PER_IMAGE)]
    grid = rotation.grid(part.images.shape[1:])
    steps = generator.integers(len(grid), size=len(originals))
    rotated = net.trace(TransformedInputs(originals, rotation, grid.iloc[steps], fill))
    is_wrong = rotated.predictions != originals.labels
    is_matched = _matched(steps, is_wrong, generator)
    masks = {
        "rotation_random": is_wrong,
        "rotation_confident": is_wrong & (rotated.probabilities.max(axis=1) > CONFIDENT),
        MATCHED: is_wrong & is_matched,
        SURVIVORS: ~is_wrong & is_matched,
    }
    for name, mask in masks.items():
        sets[name] = (originals.rows[mask], rotated[mask])

    tables = [pd.DataFrame({"set": name, "source": sources}) for name, (sources, _) in sets.items()]
    traces = [trace for _, trace in sets.values()]
    return BenchmarkSets(inputs=pd.concat(tables, ignore_index=True), trace=joined(traces))


def _matched(steps: np.ndarray, is_wrong: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A mask of as many inputs as possible, with equally many wrong and right ones at each step of the grid."""
    is_matched = np.zeros(len(steps), bool)
    for step in np.unique(steps):
        wrong = generator.permutation(np.flatnonzero((steps == step) & is_wrong))
        right = generator.permutation(np.flatnonzero((steps == step) & ~is_wrong))
        n_pairs = min(len(wrong), len(right))
        is_matched[wrong[:n_pairs]] = True
        is_matched[right[:n_pairs]] = True
    return is_matched

"""Whether the paper's numbers replicate, where its claims are only about directions."""

from typing import NamedTuple

import pandas as pd

from neuroprofile.paper.evidence import printed_tables
from neuroprofile.paper.verdicts import by_class
from neuroprofile.stats.passing import threshold

_LIKE = 2  # effects within this factor of each other count as of one size


class NoiseEffect(NamedTuple):
    """In class `k`, which takes the largest `share` of the noise. Without the paper's, `replicates` is None."""

    k: int
    share: float
    mean: float
    train_mean: float
    threshold: float
    papers_mean: float
    replicates: bool | None


def noise_effect(distances: pd.DataFrame, *, is_paper_data: bool) -> NoiseEffect | None:
    """The effect is how far the mean distance of noise lies beyond that of training images."""
    noise = distances.prediction[distances["set"] == "noise"]
    k = int(noise.mode()[0])
    own = dict(list(distances[distances.prediction == k].dropna(subset="distance").groupby("set").distance))
    if not own.keys() >= {"noise", "train", "test"}:
        return None
    printed = printed_tables()[0].set_index(["class", "set"])["mean"]
    theirs = [printed[k, name] if is_paper_data else float("nan") for name in ("noise", "train")]
    ours = [own[name].mean() for name in ("noise", "train")]
    ratio = (ours[0] - ours[1]) / (theirs[0] - theirs[1])
    replicates = None if pd.isna(ratio) else bool(1 / _LIKE <= ratio <= _LIKE)
    return NoiseEffect(
        k, (noise == k).mean(), ours[0], ours[1], threshold(own["test"]), theirs[0], replicates
    )


class Agreement(NamedTuple):
    within: int
    classes: int
    verdict: str


def rotation_agreement(ranges: pd.DataFrame) -> Agreement:
    """In how many classes Table VIII's delta lies within one network's rows of `delta_ranges`."""
    rows = ranges[(ranges["set"] == "rotation") & (ranges.runs > 1)].dropna(subset="paper")
    within = rows.paper.between(rows.lowest, rows.highest)
    return Agreement(int(within.sum()), len(within), by_class(within, "", "").verdict)

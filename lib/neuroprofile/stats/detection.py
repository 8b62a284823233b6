"""How well scores tell suspect inputs from ordinary ones, with intervals. Higher scores are more suspect."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from neuroprofile.arrays import batches
from neuroprofile.stats.effect_sizes import cliffs_delta
from neuroprofile.stats.samples import as_sample, require_columns

MEAN = "mean"
SHARE_DRAWS = 10_000
COLUMNS = [
    *("detector", "set"),
    *("auroc", "auroc_low", "auroc_high"),
    *("difference", "difference_low", "difference_high", "n"),
]


def auroc(negatives: Any, positives: Any) -> float:
    """The chance that a positive outscores a negative, ties counting half. NaN if either is empty."""
    return (1 + cliffs_delta(as_sample(positives, "Positives"), as_sample(negatives, "Negatives"))) / 2


def contest(
    scores: pd.DataFrame,
    *,
    detectors: Sequence[str],
    negatives: Mapping[str, str],
    mean_of: Sequence[str],
    reference: str,
    draws: int = 1000,
    seed: int,
) -> pd.DataFrame:
    """Each detector's AUROC on each set, and the reference's AUROC minus it, with 95% bootstrap intervals.

    `scores` has the columns set and source, and one for each detector. `negatives` maps each positive set
    to the set that it is told from. Sources are resampled, so rows with the same source come and go
    together in every set: give unrelated images sources of their own. The extra set "mean" averages those
    sets in `mean_of` that have both positives and negatives. `n` counts positives.
    """
    _check_contest(scores, detectors, negatives, mean_of, reference, draws)
    sources, source_ids = pd.factorize(scores["source"], sort=True)
    rows = {name: np.flatnonzero(scores["set"] == name) for name in {*negatives, *negatives.values()}}
    sizes = {name: len(rows[name]) for name in negatives}
    playable = [name for name in negatives if sizes[name] and len(rows[negatives[name]])]

    rankings = {}
    for detector in detectors:
        values = as_sample(scores[detector].to_numpy(), f"The scores of {detector!r}")
        for negative in {negatives[name] for name in playable}:
            positives = {name: rows[name] for name in playable if negatives[name] == negative}
            rankings[detector, negative] = _Ranking(values, sources, rows[negative], positives)

    # Each (detector, set) gets the observed AUROC first, and then one for each draw.
    aurocs = {(detector, name): np.full(1 + draws, np.nan) for detector in detectors for name in negatives}
    for part, weights in _source_weights(len(source_ids), draws, seed) if playable else ():
        for (detector, _), ranking in rankings.items():
            for name, values in ranking.aurocs(weights):
                aurocs[detector, name][part] = values
    if mean_of:
        averaged = [name for name in playable if name in mean_of]
        sizes[MEAN] = sum(sizes[name] for name in averaged)
        for detector in detectors:
            parts = [aurocs[detector, name] for name in averaged]
            aurocs[detector, MEAN] = np.mean(parts, axis=0) if parts else np.full(1 + draws, np.nan)

    table = []
    for detector in detectors:
        for name, n in sizes.items():
            own = aurocs[detector, name]
            table.append((detector, name, *_estimate(own), *_estimate(aurocs[reference, name] - own), n))
    return pd.DataFrame(table, columns=COLUMNS)


def wrong_or_right(
    scores: pd.DataFrame, *, detectors: Sequence[str], mean_of: Sequence[str], reference: str, seed: int
) -> pd.DataFrame:
    """`contest` within each set: its rows where the column "wrong" is true, against its others."""
    return contest(
        scores.assign(set=scores["set"].where(scores["wrong"], "right " + scores["set"])),
        detectors=detectors,
        negatives={name: f"right {name}" for name in scores["set"].unique()},
        mean_of=mean_of,
        reference=reference,
        seed=seed,
    )


def wilson_interval(successes: int, n: int) -> tuple[float, float]:
    """A 95% interval for a share. NaN when `n` is zero."""
    if not 0 <= successes <= n:
        raise ValueError(f"Successes must lie between 0 and n, not {successes} of {n}.")
    if n == 0:
        return math.nan, math.nan
    low, high = binomtest(int(successes), int(n)).proportion_ci(method="wilson")
    return float(low), float(high)


def share_of(flags: np.ndarray) -> tuple[int, float, float, float]:
    """The number of flags, the share that are set, and its 95% interval."""
    n, count = len(flags), int(flags.sum())
    return n, count / max(1, n), *wilson_interval(count, n)


def paired_share_difference(a: Any, b: Any, *, seed: int) -> tuple[float, float, float]:
    """The share of `a` minus that of `b`, two (images,) flags on the same images, and its 95% interval."""
    a, b = as_sample(a, "The first flags"), as_sample(b, "The second flags")
    if len(a) != len(b) or not np.isin([a, b], (0, 1)).all():
        raise ValueError("Paired flags must be true or false, and equal in number.")
    if (n := len(a)) == 0:
        return math.nan, math.nan, math.nan
    # Resampling images only changes how many fall into each of three kinds.
    observed = np.array([(a > b).sum(), (a < b).sum(), (a == b).sum()])
    counts = np.vstack([observed, np.random.default_rng(seed).multinomial(n, observed / n, SHARE_DRAWS)])
    return _estimate((counts[:, 0] - counts[:, 1]) / n)


class _Ranking:
    """Where positives fall among one set of negatives. Resampling changes weights, never this order."""

    def __init__(
        self, scores: np.ndarray, sources: np.ndarray, negatives: np.ndarray, positives: dict[str, np.ndarray]
    ) -> None:
        order = negatives[np.argsort(scores[negatives])]
        self.negative_sources = sources[order]
        self.places = {
            name: (
                sources[rows],
                np.searchsorted(scores[order], scores[rows], side="left"),
                np.searchsorted(scores[order], scores[rows], side="right"),
            )
            for name, rows in positives.items()
        }

    def aurocs(self, weights: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each set's (draws,) AUROCs under `weights` (sources, draws); NaN where a draw empties a side."""
        below = np.zeros((len(self.negative_sources) + 1, weights.shape[1]))
        np.cumsum(weights[self.negative_sources], axis=0, out=below[1:])
        for name, (sources, before_ties, after_ties) in self.places.items():
            own = weights[sources]
            wins = np.einsum("rd,rd->d", own, below[before_ties] + below[after_ties]) / 2
            pairs = own.sum(axis=0) * below[-1]
            yield name, np.divide(wins, pairs, out=np.full_like(wins, np.nan), where=pairs > 0)


def _source_weights(n_sources: int, draws: int, seed: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Batches of (sources, draws) counts of how often each source was drawn. Draw 0 is the data itself."""
    generator = np.random.default_rng(seed)
    for part in batches((1 + draws, n_sources), 2**18):
        weights = np.ones((n_sources, part.stop - part.start))
        for draw in range(max(1, part.start), part.stop):
            chosen = generator.integers(n_sources, size=n_sources)
            weights[:, draw - part.start] = np.bincount(chosen, minlength=n_sources)
        yield part, weights


def _estimate(values: np.ndarray) -> tuple[float, float, float]:
    """The observed value, which comes first, and the central 95% of the draws after it."""
    drawn = values[1:][~np.isnan(values[1:])]
    low, high = np.percentile(drawn, [2.5, 97.5]) if len(drawn) else (math.nan, math.nan)
    return float(values[0]), float(low), float(high)


def _check_contest(
    scores: pd.DataFrame,
    detectors: Sequence[str],
    negatives: Mapping[str, str],
    mean_of: Sequence[str],
    reference: str,
    draws: int,
) -> None:
    require_columns(scores, ["set", "source", *detectors], "scores")
    if reference not in detectors:
        raise ValueError(f"The reference {reference!r} must be one of the detectors.")
    if unknown := [name for name in mean_of if name not in negatives]:
        raise ValueError(f"mean_of names {unknown[0]!r}, which has no entry in negatives.")
    if mean_of and MEAN in negatives:
        raise ValueError(f"The set name {MEAN!r} is taken by the average. Choose another.")
    if scores["source"].isna().any():
        raise ValueError("Every row needs a source. Give an image without one a number of its own.")
    if draws < 1:
        raise ValueError(f"draws must be at least 1, not {draws}.")

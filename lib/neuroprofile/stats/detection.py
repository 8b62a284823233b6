"""How well scores tell suspect inputs, which score higher, from ordinary ones; and how often they flag the latter."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import scipy

from neuroprofile.arrays import batches
from neuroprofile.stats.effect_sizes import as_sample, cliffs_delta

MEAN, ALL_CLASSES = "mean", -1
DRAWS, MISS_CHANCE = 1000, 0.05
_ESTIMATES = ["auroc", "auroc_low", "auroc_high", "difference", "difference_low", "difference_high"]
_ALARM_COLUMNS = ["rate", "class", "n", "flagged", "share", "low", "high", "within", "own_calibration"]


def auroc(negatives: Any, positives: Any) -> float:
    """The chance that a positive outscores a negative, ties counting half. NaN if either is empty."""
    return (1 + cliffs_delta(positives, negatives)) / 2


def contest(
    scores: pd.DataFrame,
    *,
    detectors: Sequence[str],
    negatives: Mapping[str, str],
    mean_of: Sequence[str],
    reference: str,
    seed: int,
) -> pd.DataFrame:
    """Each detector's AUROC on each set, and the reference's AUROC minus it, with 95% bootstrap intervals.

    `scores` has the columns set and source, and one for each detector. `negatives` maps each positive set
    to the set that it is told from. Sources are resampled, so rows with the same source come and go
    together in every set: give unrelated images sources of their own. The extra set "mean" averages those
    sets in `mean_of` that have both positives and negatives. `n` counts positives.
    """
    sources, source_ids = pd.factorize(scores["source"], sort=True)
    rows = {name: np.flatnonzero(scores["set"] == name) for name in {*negatives, *negatives.values()}}
    sizes = {name: len(rows[name]) for name in negatives}
    playable = [name for name in negatives if sizes[name] and len(rows[negatives[name]])]

    rankings: list[tuple[str, _Ranking]] = []
    for detector in detectors:
        values = as_sample(scores[detector].to_numpy(), f"The scores of {detector!r}")
        for negative in {negatives[name] for name in playable}:
            positives = {name: rows[name] for name in playable if negatives[name] == negative}
            rankings.append((detector, _Ranking(values, sources, rows[negative], positives)))

    # Each (detector, set) gets the observed AUROC first, and then one for each draw.
    aurocs = {(detector, name): np.full(1 + DRAWS, np.nan) for detector in detectors for name in negatives}
    for part, weights in _source_weights(len(source_ids), seed) if playable else ():
        for detector, ranking in rankings:
            for name, values in ranking.aurocs(weights):
                aurocs[detector, name][part] = values
    if mean_of:
        averaged = [name for name in playable if name in mean_of]
        sizes[MEAN] = sum(sizes[name] for name in averaged)
        for detector in detectors:
            parts = [aurocs[detector, name] for name in averaged]
            aurocs[detector, MEAN] = np.mean(parts, axis=0) if parts else np.full(1 + DRAWS, np.nan)

    table = []
    for detector in detectors:
        for name, n in sizes.items():
            own = aurocs[detector, name]
            table.append((detector, name, *_estimate(own), *_estimate(aurocs[reference, name] - own), n))
    return pd.DataFrame(table, columns=["detector", "set", *_ESTIMATES, "n"])


def wrong_or_right(scores: pd.DataFrame, **options: Any) -> pd.DataFrame:
    """`contest`, with its `options`, within each set: its rows where the column "wrong" is true, against its others."""
    sides = scores.assign(set=scores["set"].where(scores["wrong"], "right " + scores["set"]))
    against = {name: f"right {name}" for name in scores["set"].unique()}
    return contest(sides, negatives=against, **options)


class _Ranking:
    """Where positives fall among one set of negatives. Resampling changes weights, never this order."""

    def __init__(
        self, scores: np.ndarray, sources: np.ndarray, negatives: np.ndarray, positives: dict[str, np.ndarray]
    ) -> None:
        order = negatives[np.argsort(scores[negatives])]
        self.negative_sources, place = sources[order], scores[order].searchsorted
        self.places = {
            name: (sources[rows], place(scores[rows], side="left"), place(scores[rows], side="right"))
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


def _source_weights(n_sources: int, seed: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Batches of (sources, draws) counts of how often each source was drawn. Draw 0 is the data itself."""
    generator = np.random.default_rng(seed)
    for part in batches((1 + DRAWS, n_sources), 2**18):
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


def false_alarm_table(
    classes: np.ndarray, p_values: np.ndarray, counts: np.ndarray, rates: Sequence[float], min_class_size: int
) -> pd.DataFrame:
    """How many ordinary inputs were flagged at each rate, against how many should be: for all (class -1) and by class.

    `classes` and `p_values` are (inputs,); `counts` has each class's number of calibration inputs. `low` and
    `high` bound the count `flagged`: at 95% overall, and at 95% for all the classes together. A class with under
    `min_class_size` calibration inputs borrowed the threshold of the pool. Its bounds assume that it
    resembles the pool, which nothing guarantees, and `own_calibration` is False for it and overall.
    """
    own = counts >= max(min_class_size, 1)
    checked = np.bincount(classes, minlength=len(counts))
    borrowing = int(checked[~own].sum())

    rows = []
    for rate in rates:
        flagged = np.bincount(classes[p_values <= rate], minlength=len(counts))
        laws = [_flag_law(n if own[k] else counts.sum(), checked[k], rate) for k, n in enumerate(counts)]
        # The pooled classes share one threshold, so they count as one group.
        pooled = _flag_law(counts.sum(), borrowing, rate)
        overall = reduce(scipy.signal.convolve, [laws[k] for k in np.flatnonzero(own)], pooled)
        rows.append((rate, ALL_CLASSES, *_judged(overall, flagged.sum(), MISS_CHANCE), borrowing == 0))
        for k, law in enumerate(laws):
            rows.append((rate, k, *_judged(law, flagged[k], MISS_CHANCE / len(counts)), bool(own[k])))
    return pd.DataFrame(rows, columns=_ALARM_COLUMNS)


def _flag_law(n_calibration: int, n_checked: int, rate: float) -> np.ndarray:
    """The chances of 0 to `n_checked` flags by split-conformal p-values.

    The threshold is the k-th largest of n calibration scores, and the share beyond it follows Beta(k, n + 1 - k).
    So the count is beta-binomial: wider than binomial, because the threshold is itself a draw.
    """
    # Counting the possible p-values rounds as flagging does; floor(0.29 * 100) would be 28.
    ranks = n_calibration + 1
    k = int((np.arange(1, ranks + 1) / ranks <= rate).sum())
    flags = np.arange(n_checked + 1)
    if k in (0, ranks):
        return (flags == (n_checked if k else 0)).astype(float)
    return scipy.stats.betabinom.pmf(flags, n_checked, k, ranks - k)


def _judged(law: np.ndarray, flagged: int, miss_chance: float) -> tuple[int, int, float, int, int, bool]:
    """The columns from n to within, given the chances of 0 to n flags."""
    n, cumulative = len(law) - 1, np.cumsum(law) / law.sum()
    low, high = (int(np.argmax(cumulative >= level)) for level in (miss_chance / 2, 1 - miss_chance / 2))
    return n, flagged, flagged / n if n else np.nan, low, high, bool(low <= flagged <= high)

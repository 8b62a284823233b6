"""How well scores tell suspect inputs from ordinary ones, with intervals. Higher scores are more suspect."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import convolve
from scipy.stats import betabinom, binomtest

from neuroprofile.arrays import batches
from neuroprofile.stats.effect_sizes import as_classes, as_sample, cliffs_delta, require_columns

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


# How many ordinary inputs split-conformal p-values should flag, and whether they did.
#
# With n calibration scores, flagging p <= rate flags whatever exceeds the k-th largest of them, where
# k = floor(rate * (n + 1)). The share beyond that score follows Beta(k, n + 1 - k), so the count among new
# inputs is beta-binomial: wider than binomial, because the threshold is itself a draw.


ALL_CLASSES = -1
MISS_CHANCE = 0.05
_ALARM_COLUMNS = ["rate", "class", "n", "flagged", "share", "low", "high", "within", "own_calibration"]


def false_alarm_table(
    classes: Any, p_values: Any, calibration_counts: Any, rates: Sequence[float], *, min_class_size: int
) -> pd.DataFrame:
    """For each rate, a row for all inputs (class -1) and then one per class.

    `classes` and `p_values` are (inputs,), and `calibration_counts` is (classes,). `low` and `high` bound
    the count `flagged`: at 95% overall, and at 95% for all the classes together. A class with under
    `min_class_size` calibration inputs borrowed the threshold of the pool. Its bounds assume that it
    resembles the pool, which nothing guarantees, and `own_calibration` is False for it and overall.
    """
    counts = as_sample(calibration_counts, "Calibration counts").astype(int)
    classes, p_values = as_classes(classes, len(counts), "Classes"), as_sample(p_values, "P-values")
    if len(classes) != len(p_values):
        raise ValueError(f"There are {len(classes)} classes for {len(p_values)} p-values. Give one for each.")
    own = counts >= max(min_class_size, 1)
    checked = np.bincount(classes, minlength=len(counts))

    rows = []
    for rate in rates:
        flagged = np.bincount(classes[p_values <= rate], minlength=len(counts))
        laws = [_flag_law(n if own[k] else counts.sum(), checked[k], rate) for k, n in enumerate(counts)]
        # The pooled classes share one threshold, so they count as one group.
        pooled = _flag_law(counts.sum(), checked[~own].sum(), rate)
        overall = reduce(convolve, [laws[k] for k in np.flatnonzero(own)], pooled)
        rows.append(
            (rate, ALL_CLASSES, *_judged(overall, flagged.sum(), MISS_CHANCE), not checked[~own].any())
        )
        for k, law in enumerate(laws):
            rows.append((rate, k, *_judged(law, flagged[k], MISS_CHANCE / len(counts)), bool(own[k])))
    return pd.DataFrame(rows, columns=_ALARM_COLUMNS)


def _flag_law(n_calibration: int, n_checked: int, rate: float) -> np.ndarray:
    """The chances of 0 to `n_checked` flags."""
    if min(n_calibration, n_checked) < 0 or not 0 <= rate <= 1:
        raise ValueError(
            f"Counts cannot be negative and the rate must be from 0 to 1, but they are {n_calibration}, "
            f"{n_checked} and {rate}."
        )
    # Counting the possible p-values rounds as flagging does; floor(0.29 * 100) would be 28.
    ranks = n_calibration + 1
    k = int((np.arange(1, ranks + 1) / ranks <= rate).sum())
    flags = np.arange(n_checked + 1)
    if k in (0, ranks):
        return (flags == (n_checked if k else 0)).astype(float)
    return betabinom.pmf(flags, n_checked, k, ranks - k)


def _central_counts(law: np.ndarray, miss_chance: float) -> tuple[int, int]:
    cumulative = np.cumsum(law) / law.sum()
    return int(np.argmax(cumulative >= miss_chance / 2)), int(np.argmax(cumulative >= 1 - miss_chance / 2))


def _judged(law: np.ndarray, flagged: int, miss_chance: float) -> tuple[int, int, float, int, int, bool]:
    n, (low, high) = len(law) - 1, _central_counts(law, miss_chance)
    return n, flagged, flagged / n if n else np.nan, low, high, bool(low <= flagged <= high)

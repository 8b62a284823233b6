"""How well detectors separate suspect inputs from ordinary ones, and whether they keep their false-positive rate.

Every score is higher for more suspect inputs. Suspect inputs are the *positives*, and ordinary ones the
*negatives*.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from neuroprofile.arrays import batches
from neuroprofile.checks import one_label_per_row
from neuroprofile.stats.effect_sizes import as_sample, cliffs_delta

MEAN = "mean"  # the name of the extra set that averages several others
ALL_CLASSES = -1  # in place of a class, in the row for all classes together
DRAWS = 1000  # bootstrap resamples, a usual number for a 95% percentile interval
BOOTSTRAP_BATCH_VALUES = 2**18  # weights that are held at once, which is 2 MiB
MISS_CHANCE = 0.05  # that a correctly calibrated detector's count of flags falls outside its bounds


def auroc(negatives: ArrayLike, positives: ArrayLike) -> float:
    """The area under the ROC curve: the chance that a positive outscores a negative, with ties counting half.

    Args:
        negatives: the scores of ordinary inputs.
        positives: the scores of suspect inputs.

    Returns:
        A number from 0 to 1, or NaN if either sample is empty.

    Example:
        >>> from neuroprofile.stats import auroc
        >>> auroc([0.1, 0.4], [0.35, 0.8])
        0.75
    """
    return (1 + cliffs_delta(positives, negatives)) / 2


def aurc(scores: ArrayLike, wrong: ArrayLike) -> float:
    """The area under the risk-coverage curve. Lower is better.

    It is the error rate among the k predictions with the lowest scores, averaged over k from 1 to all. Tied
    predictions count as if in random order.

    Args:
        scores: (predictions,).
        wrong: (predictions,), whether each is an error.

    Returns:
        A number from 0 to 1, or NaN if there are no predictions.
    """
    errors = _errors_by_rising_score(scores, wrong)
    n_accepted = np.arange(1, len(errors) + 1)
    return float((errors.cumsum() / n_accepted).mean()) if len(errors) else math.nan


def apfd(scores: ArrayLike, wrong: ArrayLike) -> float:
    """The average percentage of faults detected, if inputs are tested from the highest score down. Higher is better.

    With n inputs and m errors, it is 1 - (the sum of the errors' positions) / (n m) + 1 / (2 n). A random order gives
    0.5 on average. The arguments, and the treatment of ties, are as for `aurc`. Without errors it is NaN.
    """
    errors = _errors_by_rising_score(scores, wrong)[::-1]
    if not errors.any():
        return math.nan
    n = len(errors)
    mean_position = np.average(np.arange(1, n + 1), weights=errors)
    return float(1 - mean_position / n + 1 / (2 * n))


def _errors_by_rising_score(scores: ArrayLike, wrong: ArrayLike) -> np.ndarray:
    """(predictions,): 1 for an error and else 0, in order of the scores. Tied predictions share their errors."""
    values = as_sample(scores, "The scores")
    is_wrong = one_label_per_row(wrong, len(values)).astype(bool)
    _, tie, tie_sizes = np.unique(values, return_inverse=True, return_counts=True)
    return np.repeat(np.bincount(tie, weights=is_wrong) / tie_sizes, tie_sizes)


def contest(
    scores: pd.DataFrame,
    *,
    detectors: Sequence[str],
    negatives: Mapping[str, str],
    mean_of: Sequence[str],
    reference: str,
    seed: int,
) -> pd.DataFrame:
    """Benchmark detectors by their AUROC, with 95% percentile intervals from a paired cluster bootstrap.

    The bootstrap resamples sources, so rows with the same source are drawn together, in every set and for every
    detector. Give unrelated inputs sources of their own.

    Args:
        scores: a row for each input, with the columns `set` and `source`, and one for each detector.
        detectors: the names of those columns.
        negatives: maps each set of positives to the set of negatives that it is compared with.
        mean_of: the sets that the extra set "mean" averages, as far as they have positives and negatives.
        reference: the detector that the others are compared with.
        seed: for the bootstrap.

    Returns:
        A row for each `detector` and `set`, with the `auroc`, the reference's AUROC minus it (`difference`),
        the intervals of both, and the number `n` of positives.
    """
    sources, distinct_sources = pd.factorize(scores["source"], sort=True)
    rows = {name: np.flatnonzero(scores["set"] == name) for name in {*negatives, *negatives.values()}}
    n_positives = {name: len(rows[name]) for name in negatives}
    measurable = [name for name in negatives if n_positives[name] and len(rows[negatives[name]])]

    rankings = []
    for detector in detectors:
        values = as_sample(scores[detector].to_numpy(), f"The scores of {detector!r}")
        for negative in {negatives[name] for name in measurable}:
            positives = {name: rows[name] for name in measurable if negatives[name] == negative}
            rankings.append((detector, _Ranking(values, sources, rows[negative], positives)))

    # aurocs[detector, set] holds the observed AUROC, and then that of each resample.
    aurocs: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.full(1 + DRAWS, np.nan))
    if rankings:
        for draws, weights in _bootstrap_weights(len(distinct_sources), seed):
            for detector, ranking in rankings:
                for name, values in ranking.aurocs(weights):
                    aurocs[detector, name][draws] = values

    averaged = [name for name in measurable if name in mean_of]
    if mean_of:
        n_positives[MEAN] = sum(n_positives[name] for name in averaged)
    if averaged:
        for detector in detectors:
            aurocs[detector, MEAN] = np.mean([aurocs[detector, name] for name in averaged], axis=0)

    table = []
    for detector in detectors:
        for name, n in n_positives.items():
            own = aurocs[detector, name]
            difference = aurocs[reference, name] - own
            table.append((detector, name, *_with_interval(own), *_with_interval(difference), n))
    figures = ["auroc", "auroc_low", "auroc_high", "difference", "difference_low", "difference_high"]
    return pd.DataFrame(table, columns=["detector", "set", *figures, "n"])


def wrong_or_right(scores: pd.DataFrame, **options: Any) -> pd.DataFrame:
    """`contest` for misclassification detection, to which the `options` are passed on.

    Within each set, the positives are the rows whose column `wrong` is true, and the negatives are the others.
    """
    sets = scores["set"].where(scores["wrong"], "right " + scores["set"])
    negatives = {name: f"right {name}" for name in scores["set"].unique()}
    return contest(scores.assign(set=sets), negatives=negatives, **options)


class _Ranking:
    """Where some sets of positives fall among one sorted set of negatives, by one detector's scores.

    A resample changes only the weight of each row, never this order. So its AUROC needs no further sorting.

    Args:
        scores: (rows,).
        sources: (rows,), numbered from 0.
        negatives: the numbers of the negatives' rows.
        positives: the numbers of the rows of each set of positives.
    """

    def __init__(
        self, scores: np.ndarray, sources: np.ndarray, negatives: np.ndarray, positives: dict[str, np.ndarray]
    ) -> None:
        order = negatives[np.argsort(scores[negatives])]
        sorted_scores = scores[order]
        self._negative_sources = sources[order]
        self._positives = {}
        for name, rows in positives.items():
            n_under = sorted_scores.searchsorted(scores[rows], side="left")
            n_at_or_under = sorted_scores.searchsorted(scores[rows], side="right")
            self._positives[name] = (sources[rows], n_under, n_at_or_under)

    def aurocs(self, weights: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Each set's AUROCs (draws,) under `weights` (sources, draws). A draw that empties a side gives NaN."""
        # Row i is the total weight of the i lowest negatives.
        cumulative = np.zeros((len(self._negative_sources) + 1, weights.shape[1]))
        np.cumsum(weights[self._negative_sources], axis=0, out=cumulative[1:])
        for name, (sources, n_under, n_at_or_under) in self._positives.items():
            positive_weights = weights[sources]
            # Averaging the two counts makes a tie count half.
            wins = (
                np.einsum("rd,rd->d", positive_weights, cumulative[n_under] + cumulative[n_at_or_under]) / 2
            )
            pairs = positive_weights.sum(axis=0) * cumulative[-1]
            yield name, wins / np.where(pairs > 0, pairs, np.nan)


def _bootstrap_weights(n_sources: int, seed: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Batches of draws, each with how often it drew each source, (sources, draws). Draw 0 is the data itself."""
    generator = np.random.default_rng(seed)
    for draws in batches((1 + DRAWS, n_sources), BOOTSTRAP_BATCH_VALUES):
        weights = np.ones((n_sources, draws.stop - draws.start))
        for draw in range(max(1, draws.start), draws.stop):
            chosen = generator.integers(n_sources, size=n_sources)
            weights[:, draw - draws.start] = np.bincount(chosen, minlength=n_sources)
        yield draws, weights


def _with_interval(values: np.ndarray) -> tuple[float, float, float]:
    """The observed value, which comes first, and the central 95% of the resampled values after it."""
    resampled = values[1:][~np.isnan(values[1:])]
    low, high = np.percentile(resampled, [2.5, 97.5]) if len(resampled) else (math.nan, math.nan)
    return values[0], low, high


def false_alarm_table(
    classes: np.ndarray, p_values: np.ndarray, counts: np.ndarray, rates: Sequence[float], min_class_size: int
) -> pd.DataFrame:
    """Check that conformal p-values flag as many ordinary inputs as they should.

    Args:
        classes: (inputs,), the predicted classes of ordinary inputs that were not used for calibration.
        p_values: (inputs,), their p-values.
        counts: (classes,), each class's number of calibration inputs.
        rates: the false-positive rates to check.
        min_class_size: a class with fewer calibration inputs was ranked among all classes pooled.

    Returns:
        For each `rate`, a row for all classes together (`class` -1) and one for each class. Of `n` inputs, a
        number were `flagged`, which should lie `within` `low` and `high`. Those bounds hold at 95% overall,
        and at 95% for all the classes at once. The bounds of a pooled class assume that it resembles the pool,
        which nothing guarantees. `own_calibration` is False for such a class, and then also overall.
    """
    n_classes = len(counts)
    has_own = counts >= max(min_class_size, 1)
    n_calibration = np.where(has_own, counts, counts.sum())
    n_checked = np.bincount(classes, minlength=n_classes)
    n_pooled = int(n_checked[~has_own].sum())

    table = []
    for rate in rates:
        n_flagged = np.bincount(classes[p_values <= rate], minlength=n_classes)
        # The total is a sum of independent counts. The pooled classes share a threshold, so they give one count.
        overall = _flag_distribution(counts.sum(), n_pooled, rate)
        class_rows = []
        for k in range(n_classes):
            distribution = _flag_distribution(n_calibration[k], n_checked[k], rate)
            check = _check_count(distribution, n_flagged[k], MISS_CHANCE / n_classes)
            class_rows.append((rate, k, *check, has_own[k]))
            if has_own[k]:
                overall = scipy.signal.convolve(overall, distribution)
        table.append((rate, ALL_CLASSES, *_check_count(overall, n_flagged.sum(), MISS_CHANCE), n_pooled == 0))
        table += class_rows
    columns = ["rate", "class", "n", "flagged", "share", "low", "high", "within", "own_calibration"]
    return pd.DataFrame(table, columns=columns)


def _flag_distribution(n_calibration: int, n_checked: int, rate: float) -> np.ndarray:
    """The probabilities that split-conformal p-values flag 0, 1, ..., `n_checked` ordinary inputs.

    The threshold is the k-th largest of n calibration scores, and the share beyond it follows Beta(k, n + 1 - k).
    So the count is beta-binomial: wider than binomial, because the threshold is itself random.
    """
    n_ranks = n_calibration + 1
    # Counting the possible p-values rounds as flagging does, whereas floor(0.29 * 100) would be 28.
    k = int((np.arange(1, n_ranks + 1) / n_ranks <= rate).sum())
    n_flags = np.arange(n_checked + 1)
    if k in (0, n_ranks):  # no input can be flagged, or every input is
        certain_count = n_checked if k else 0
        return (n_flags == certain_count).astype(float)
    return scipy.stats.betabinom.pmf(n_flags, n_checked, k, n_ranks - k)


def _check_count(distribution: np.ndarray, n_flagged: int, miss_chance: float) -> tuple[float, ...]:
    """The columns n, flagged, share, low, high and within, given the probabilities of 0 to n flags."""
    n = len(distribution) - 1
    cumulative = np.cumsum(distribution) / distribution.sum()
    low = int(np.argmax(cumulative >= miss_chance / 2))
    high = int(np.argmax(cumulative >= 1 - miss_chance / 2))
    share = n_flagged / n if n else np.nan
    return n, n_flagged, share, low, high, low <= n_flagged <= high

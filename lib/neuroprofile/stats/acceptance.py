"""Selective classification: accepting the predictions that are probably right, and rejecting the others.

`safe_threshold` chooses a threshold. The other functions compare two scores to set it on: the error model's risk,
and the network's own confidence. They read a table with a row for each prediction:

| Column | Holds |
|---|---|
| images | "unchanged" for a clean image, or "changed" for a transformed one |
| group | The cluster of rows that are not independent |
| right | Whether the prediction is correct |
| confidence | The top softmax probability |
| doubt | The log odds against the prediction, which still ranks where the confidence has rounded to 1 |
| risk | The error model's probability that the prediction is wrong |
"""

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from neuroprofile.stats.detection import wrong_or_right
from neuroprofile.stats.estimates import share

CONFIDENT = 0.9  # the softmax probability from which a prediction is called confident, by convention
MAX_ERRORS = (0.01, 0.02, 0.05)  # the error rates for which an audit reports thresholds
SURE = 0.95  # the confidence level of a certified threshold
FEWEST_OF_A_KIND = 5  # wrong predictions, and right ones, for an AUROC to be reported
MIN_ACCEPTED = 10  # predictions behind a point on a risk-coverage curve; with fewer it is mostly noise
COVERAGES = np.linspace(0.04, 1, 25)  # at which that curve has its points: every 4%
# Between the bins of a reliability diagram. They are finer near 0, where most predictions lie.
CALIBRATION_EDGES = [0.01, 0.03, 0.1, 0.3, 0.5, 0.7]
# The standard errors by which an error rate should lie under its limit, when planning a sample size. A one-sided
# 5% test with 80% power needs 1.64 + 0.84.
PLANNING_Z = 2.5
MIN_GROWTH = 1.5  # the least factor by which to advise enlarging a sample that certified no threshold


def safe_threshold(
    scores: np.ndarray,
    wrong: np.ndarray,
    max_error: float,
    groups: ArrayLike | None = None,
    *,
    at_most: float = np.inf,
) -> float | None:
    """The highest score up to which the error rate among accepted predictions is certified, or None if none is.

    With probability `SURE` over the held-out sample, the true error rate among predictions whose score is at most
    the threshold is at most `max_error`. This assumes that the inputs, or the groups, are independent and drawn
    like those to come.

    The method is Learn then Test (Angelopoulos et al., 2021). Each candidate threshold gets an exact binomial test
    of "the error rate is `max_error` or more", from the strictest candidate on. The tests share their significance
    level by Wiens's fallback procedure (2003): a few candidates get a part of it beforehand, a successful test
    passes its level on to the next, and a failed test loses it. So one wrong label among the surest predictions
    does not end the search.

    With `groups`, the tests use one random input of each group, since only those are independent. The rate that
    is then bounded weights each group equally: it is that of a random input from a random group. The rate over
    all inputs is higher if large groups have more errors, and no sample bounds it, as it may lack those groups.

    Args:
        scores: (inputs,), higher for predictions that are more likely to be wrong.
        wrong: (inputs,), whether each prediction is wrong.
        max_error: the error rate to certify.
        groups: (inputs,), the group of each input, such as its patient.
        at_most: no higher threshold is tried.
    """
    rows = np.arange(len(scores)) if groups is None else one_per_group(groups)
    rows = rows[scores[rows] <= at_most]
    if not len(rows):
        return None
    rows = rows[np.argsort(scores[rows], kind="stable")]
    sorted_scores = scores[rows]

    # A threshold cannot separate equal scores, so the candidates are the last of each run of them.
    candidates = np.flatnonzero(np.append(sorted_scores[1:] > sorted_scores[:-1], True))
    n_accepted = candidates + 1
    n_wrong = np.cumsum(wrong[rows])[candidates]
    p_values = scipy.special.bdtr(n_wrong, n_accepted, max_error)

    threshold = None
    level = 0.0
    own_levels = _initial_levels(n_accepted, max_error)
    for candidate, p_value, own_level in zip(candidates, p_values, own_levels, strict=True):
        level += own_level
        if p_value < level:
            threshold = float(sorted_scores[candidate])
        else:
            level = 0.0
    return threshold


def missed_threshold(
    scores: np.ndarray, missed: np.ndarray, max_missed: float, weights: np.ndarray | None = None
) -> float:
    """The highest score up to which at most `max_missed` of a class's members are accepted as another class, or 0.

    That share only grows with the threshold, so one exact binomial test for each count of misses is enough, at the
    confidence level `SURE` (Bates et al., "Distribution-free, risk-controlling prediction sets", 2021).

    Args:
        scores: (members,), of independent inputs that belong to the class.
        missed: (members,), whether each was predicted as another class.
        max_missed: the share to certify.
        weights: (members,), if they were sampled with unequal probabilities. The test then uses Kish's effective
            sample size, and is only approximate.
    """
    if not len(scores):
        return 0.0
    weights = np.ones(len(scores)) if weights is None else weights
    n_effective = weights.sum() ** 2 / (weights @ weights)
    order = np.argsort(scores[missed])
    n_missed = np.append(0, weights[missed][order].cumsum()) * n_effective / weights.sum()
    # The upper end of Clopper and Pearson's interval, before the first miss and after each.
    upper_ends = scipy.special.betaincinv(n_missed + 1, np.maximum(n_effective - n_missed, 1e-9), SURE)
    n_passed = int((upper_ends <= max_missed).sum())
    if n_passed == 0:
        return 0.0
    if n_passed == len(upper_ends):
        return np.inf
    # Just under the first miss that is one too many, and still so in float32.
    return float(np.nextafter(np.float32(scores[missed][order][n_passed - 1]), np.float32(0)))


def one_per_group(groups: ArrayLike) -> np.ndarray:
    """The index of one random input of each group. The draw is seeded, so that a threshold never varies."""
    groups = np.asarray(groups)
    shuffled = np.random.default_rng(0).permutation(len(groups))
    _, first_of_each = np.unique(groups[shuffled], return_index=True)
    return shuffled[first_of_each]


def _initial_levels(n_accepted: np.ndarray, max_error: float) -> np.ndarray:
    """The part of the significance level that each candidate threshold starts with.

    Equal parts go to the first candidate that could pass without an error, and to those that accept 2, 4, 8, ...
    times as many inputs. `n_accepted` is (candidates,), rising.
    """
    n_inputs = n_accepted[-1]
    n_parts = 1 + int(np.log2(max(1, n_inputs / fewest_to_show(max_error))))
    sizes = np.minimum(fewest_to_show(max_error, n_parts) * 2 ** np.arange(n_parts), n_inputs)
    parts = np.bincount(n_accepted.searchsorted(sizes), minlength=len(n_accepted))
    return parts * (1 - SURE) / n_parts


def fewest_to_show(max_error: float, starts: int = 1) -> int:
    """How many accepted predictions, none of them wrong, certify an error rate of at most `max_error`.

    It is the least n with (1 - max_error)^n <= (1 - SURE) / starts, where `starts` tests share the significance.
    """
    significance = (1 - SURE) / starts
    log_chance_right = np.log1p(-min(max_error, 0.999))  # finite even for a limit of 1
    return int(np.ceil(np.log(significance) / log_chance_right))


def images_needed(
    risks: ArrayLike, wrong: ArrayLike, max_error: float, groups: ArrayLike | None = None
) -> int | None:
    """Roughly how many held-out images like these would let `safe_threshold` certify `max_error`.

    This is advice, and no guarantee. A threshold whose error rate lies a margin m under `max_error` needs about
    z^2 max_error / m^2 accepted predictions, by the normal approximation. Dividing by its coverage gives images.

    Args:
        risks: (images,), the predicted probabilities of an error.
        wrong: (images,), whether each prediction is wrong.
        max_error: the error rate to certify.
        groups: (images,). As in `safe_threshold`, one image of each group counts, so the result is a number of groups.

    Returns:
        The number for the best threshold, to two digits. None if every threshold has too many errors.
    """
    rows = slice(None) if groups is None else one_per_group(groups)
    risks = np.asarray(risks)[rows]
    wrong = np.asarray(wrong)[rows]
    order = np.argsort(risks)
    n_images = len(risks)
    n_accepted = np.arange(1, n_images + 1)
    # So few errors give a noisy rate, so it is averaged with the rate that the risks predict.
    error_rates = (risks + wrong)[order].cumsum() / 2 / n_accepted
    margins = max_error - error_rates
    if not margins.max() > 0:
        return None

    by_approximation = PLANNING_Z**2 * max_error / margins.clip(1e-9) ** 2
    accepted_needed = np.maximum(2 * fewest_to_show(max_error), by_approximation)
    needed = max((accepted_needed * n_images / n_accepted).min(), MIN_GROWTH * n_images)
    return int(float(f"{needed:.2g}"))


def aurocs(rows: pd.DataFrame, *, seed: int) -> pd.DataFrame:
    """Each score's AUROC for detecting wrong predictions, on clean and on transformed images.

    `difference` is the risk's AUROC minus the score's. A kind of images with too few wrong or right predictions
    has no rows.
    """
    n_right = rows.right.groupby(rows.images).transform("sum")
    n_wrong = (~rows.right).groupby(rows.images).transform("sum")
    rows = rows[np.minimum(n_right, n_wrong) >= FEWEST_OF_A_KIND]
    scores = rows.assign(set=rows.images, source=rows.group, wrong=~rows.right, confidence=rows.doubt)
    table = wrong_or_right(scores, detectors=["risk", "confidence"], mean_of=[], reference="risk", seed=seed)
    return table.rename(columns={"detector": "score", "set": "images", "n": "errors"})


def curves(rows: pd.DataFrame) -> pd.DataFrame:
    """Each score's risk-coverage curve: the error rate among accepted predictions (`wrong`) by coverage."""
    points = []
    for images, of_kind in rows.groupby("images", sort=False):
        for score, values in (("risk", of_kind.risk), ("confidence", of_kind.doubt)):
            for limit in np.unique(np.quantile(values, COVERAGES, method="lower")):
                accepted = values <= limit
                if accepted.sum() >= MIN_ACCEPTED:
                    points.append((images, score, accepted.mean(), 1 - of_kind.right[accepted].mean()))
    return pd.DataFrame(points, columns=["images", "score", "accepted", "wrong"])


def thresholds(rows: pd.DataFrame, fitted_on: pd.DataFrame, risks: dict[float, float]) -> pd.DataFrame:
    """The coverage (`accepted`) and the error rate among accepted predictions (`wrong`) at certified thresholds.

    Args:
        rows: the predictions to measure on.
        fitted_on: other predictions, on which the thresholds for confidence are certified.
        risks: maps each error rate to its certified threshold for the risk, or to 0 if there is none.

    Returns:
        A row for each error rate, score and kind of images. A threshold that was not certified has no rows.
    """
    # `safe_threshold` takes a score that is higher for errors.
    negated_confidence = -fitted_on.confidence.to_numpy()
    fitted_wrong = ~fitted_on.right.to_numpy()
    table = []
    for max_error, max_risk in risks.items():
        rules = []
        if max_risk:
            rules.append(("risk", max_risk, rows.risk <= max_risk))
        negated_limit = safe_threshold(negated_confidence, fitted_wrong, max_error, fitted_on.group)
        if negated_limit is not None:
            rules.append(("confidence", -negated_limit, rows.confidence >= -negated_limit))

        for score, limit, is_accepted in rules:
            for images, of_kind in rows.assign(accepted=is_accepted).groupby("images", sort=False):
                accepted = of_kind[of_kind.accepted]
                error_rate = share(~accepted.right, accepted.group)
                table.append((max_error, score, limit, images, of_kind.accepted.mean(), *error_rate[:3]))
    columns = ["max_error", "score", "threshold", "images", "accepted", "wrong", "wrong_low", "wrong_high"]
    return pd.DataFrame(table, columns=columns)


def calibration(rows: pd.DataFrame) -> pd.DataFrame:
    """Each score's reliability diagram, with the clean images first.

    A row is a bin of `n` predictions, with the mean probability of an error that the score `stated`, and the
    share that is `wrong`.
    """
    by_risk = rows.assign(score="risk", stated=rows.risk)
    by_confidence = rows.assign(score="confidence", stated=1 - rows.confidence)
    both = pd.concat([by_risk, by_confidence])
    both = both.assign(wrong=~both.right, bin=np.digitize(both.stated, CALIBRATION_EDGES))
    bins = both.groupby(["images", "score", "bin"])
    table = bins.agg(n=("wrong", "size"), stated=("stated", "mean"), wrong=("wrong", "mean"))
    return table.reset_index().drop(columns="bin").sort_values("images", ascending=False, kind="stable")


def slipping(rows: pd.DataFrame, risk_limit: float, false_alarm_rate: float) -> pd.DataFrame:
    """The wrong predictions, with three columns that say how many safeguards each gets past.

    A prediction may be `confident`, may also have a `low_risk`, and may also be `unflagged` by the monitor. `rows`
    needs the monitor's `p_value`, and a missing one flags nothing.
    """
    failures = rows[~rows.right]
    confident = failures.confidence >= CONFIDENT
    low_risk = confident & (failures.risk <= risk_limit)
    flagged = failures.p_value <= false_alarm_rate
    return failures.assign(confident=confident, low_risk=low_risk, unflagged=low_risk & ~flagged)

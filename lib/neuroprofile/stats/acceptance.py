"""Accepting the surer predictions and passing on the rest, by the risk or by plain confidence.

Each function takes rows with the columns images ("unchanged" or "changed"), group, right, confidence, doubt
(the log odds against the prediction) and risk.
"""

from typing import Any

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from neuroprofile.stats.detection import wrong_or_right
from neuroprofile.stats.estimates import share

CONFIDENT = 0.9
MAX_ERRORS = (0.01, 0.02, 0.05)
SURE = 0.95
FEWEST_OF_A_KIND = 5  # of wrong predictions, and of right ones
_FEWEST_IN_A_RATE = 10
_BINS = [0, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 1]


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
    """Accepted images, none of them wrong."""
    return int(np.ceil(np.log((1 - SURE) / starts) / np.log1p(-min(max_error, 0.999))))


def images_needed(risks: Any, wrong: Any, max_error: float) -> int | None:
    """About how many images like these would show a threshold. None if even the surest err too often."""
    order, n = np.argsort(np.asarray(risks)), np.arange(1, len(risks) + 1)
    margins = max_error - (np.asarray(risks)[order] + np.asarray(wrong)[order]).cumsum() / 2 / n
    accepted = np.maximum(2 * fewest_to_show(max_error), 2.5**2 * max_error / margins.clip(1e-9) ** 2)
    needed = max((accepted * len(n) / n).min(), 1.5 * len(n))
    return int(float(f"{needed:.2g}")) if margins.max() > 0 else None


def aurocs(rows: pd.DataFrame, *, seed: int) -> pd.DataFrame:
    """Of each score on each kind of images that has enough wrong and right predictions, with the risk's lead."""
    enough = rows.groupby("images").right.transform(lambda right: min(right.sum(), (~right).sum()))
    rows = rows[enough >= FEWEST_OF_A_KIND]
    scores = rows.assign(set=rows.images, source=rows.group, wrong=~rows.right, confidence=rows.doubt)
    table = wrong_or_right(scores, detectors=["risk", "confidence"], mean_of=[], reference="risk", seed=seed)
    return table.rename(columns={"detector": "score", "set": "images", "n": "errors"})


def curves(rows: pd.DataFrame) -> pd.DataFrame:
    """The error rate among the accepted, as ever more are."""
    table = []
    for images, own in rows.groupby("images", sort=False):
        for score, values in (("risk", own.risk), ("confidence", own.doubt)):
            for limit in np.unique(np.quantile(values, np.linspace(0.04, 1, 25), method="lower")):
                if (accepted := values <= limit).sum() >= _FEWEST_IN_A_RATE:
                    table.append((images, score, accepted.mean(), 1 - own.right[accepted].mean()))
    return pd.DataFrame(table, columns=["images", "score", "accepted", "wrong"])


def thresholds(rows: pd.DataFrame, fitted_on: pd.DataFrame, risks: dict[float, float]) -> pd.DataFrame:
    """What each threshold accepts. Those of the risk are given; those of confidence come from `fitted_on`.

    A threshold that the images could not show has no row.
    """
    table = []
    for max_error, risk in risks.items():
        doubts, errors = -fitted_on.confidence.to_numpy(), ~fitted_on.right.to_numpy()
        least = safe_threshold(doubts, errors, max_error, fitted_on.group)
        for score, limit, sign in (("risk", risk or None, 1), ("confidence", least, -1)):
            if limit is None:
                continue
            for images, own in rows.groupby("images", sort=False):
                accepted = sign * own[score] <= limit
                wrong = share(~own.right[accepted], own.group[accepted])
                table.append((max_error, score, sign * limit, images, accepted.mean(), *wrong[:3]))
    columns = ["max_error", "score", "threshold", "images", "accepted", "wrong", "wrong_low", "wrong_high"]
    return pd.DataFrame(table, columns=columns)


def calibration(rows: pd.DataFrame) -> pd.DataFrame:
    """In bins of the chance of an error that each score states: that chance, and the share that is wrong."""
    stated = {"risk": rows.risk, "confidence": 1 - rows.confidence}
    both = pd.concat([rows.assign(score=name, stated=values) for name, values in stated.items()])
    both = both.assign(wrong=~both.right, bin=np.digitize(both.stated, _BINS[1:-1]))
    figures = {"n": ("wrong", "size"), "stated": ("stated", "mean"), "wrong": ("wrong", "mean")}
    table = both.groupby(["images", "score", "bin"]).agg(**figures)
    return table.reset_index().drop(columns="bin").sort_values("images", ascending=False, kind="stable")


def slipping(rows: pd.DataFrame, risk_limit: float, false_alarm_rate: float) -> pd.DataFrame:
    """The failures, with a flag for each check that they pass in turn. Without a p-value, nothing is odd."""
    failures = rows[~rows.right]
    confident = failures.confidence >= CONFIDENT
    low_risk = confident & (failures.risk <= risk_limit)
    unflagged = low_risk & ~(failures.p_value <= false_alarm_rate)
    return failures.assign(confident=confident, low_risk=low_risk, unflagged=unflagged)

"""Accepting the surer predictions and passing on the rest, by the risk or by plain confidence.

Each function takes rows with the columns images ("unchanged" or "changed"), group, right, confidence, doubt
(the log odds against the prediction) and risk.
"""

from typing import Any

import numpy as np
import pandas as pd
import scipy

from neuroprofile.stats.detection import wrong_or_right
from neuroprofile.stats.estimates import share

CONFIDENT = 0.9
MAX_ERRORS = (0.01, 0.02, 0.05)
SURE = 0.95
FEWEST_OF_A_KIND = 5  # of wrong predictions, and of right ones
_FEWEST_IN_A_RATE = 10
_BINS = [0, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 1]


def safe_threshold(
    scores: np.ndarray, wrong: np.ndarray, max_error: float, groups: Any = None
) -> float | None:
    """A score under which the true error rate is within `max_error`, with a chance of `SURE`, if one can be shown.

    Learn then Test, with Wiens's fallback procedure: exact binomial tests run from the strictest threshold on. The
    chance of a mistake is dealt out to a few of them beforehand, passes on while tests succeed, and is lost at a
    failure. With enough images, a wrong label among the surest does not end the search. Rows of a group count as one.
    """
    order = np.argsort(scores, kind="stable")
    scores, errors, n = scores[order], np.cumsum(wrong[order]), np.arange(1, len(order) + 1)
    if groups is not None:  # as in `effective_size`
        earlier = pd.Series(0, np.asarray(groups)[order]).groupby(level=0).cumcount().to_numpy()
        size = np.maximum.accumulate(n**2 // np.cumsum(2 * earlier + 1))
        errors, n = -(-errors * size // n), size
    ends = np.flatnonzero(np.append(scores[1:] > scores[:-1], True))  # a threshold cannot part equal scores
    sizes, p_values = n[ends], scipy.special.bdtr(errors[ends], n[ends], max_error)
    count = 1 + int(np.log2(max(1, sizes[-1] / fewest_to_show(max_error))))
    starts = np.minimum(fewest_to_show(max_error, count) * 2 ** np.arange(count), sizes[-1])
    shares = np.bincount(sizes.searchsorted(starts), minlength=len(ends)) * (1 - SURE) / count
    best, level = None, 0.0
    for end, p_value, part in zip(ends, p_values, shares, strict=False):
        best, level = (float(scores[end]), level + part) if p_value < level + part else (best, 0.0)
    return best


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

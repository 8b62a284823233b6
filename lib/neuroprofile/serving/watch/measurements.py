"""Rates and their 95% intervals, from a `labelled_sample` whose rows were chosen with unequal probabilities.

A row that was asked for and has no label may be anything. So an interval's low end counts it one way and its high end
the other (Manski's bounds, 1989), and a reviewer who picks what to return widens an interval instead of moving it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.detectors.shift import UNKNOWN, Accuracy, Shift
from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.watch.spot_checks import MIN_LABELS, is_answered, n_labels
from neuroprofile.stats.estimates import wilson_interval
from neuroprofile.stats.recalibration import Recalibration


class ErrorRate(NamedTuple):
    """A measured error rate, and its 95% interval. From 0 to 1 means that there is no telling."""

    value: float
    low: float
    high: float


class Status(NamedTuple):
    """The state of a watch. The rates describe the stream since its latest change.

    Attributes:
        alarm: "", or its reasons.
        accuracy: of all predictions, accepted or not. It comes from the labels once there are ten, and is
            otherwise a guess.
        threshold: the greatest risk that is accepted. At 0, nothing is.
        accepted: the share that was accepted of the last 200 rows, or of the last call if that was larger.
        error_rate: among accepted predictions. Its value is NaN until some of those have labels.
        labels: how many labels the two rates rest on.
    """

    alarm: str
    accuracy: Accuracy
    threshold: float
    accepted: float
    error_rate: ErrorRate
    labels: int


def accuracy(
    held_out: HeldOutRecord, sample: np.ndarray, stream: RiskScores, *, has_shifted: bool
) -> Accuracy:
    """The accuracy of a stream with these scores: from the labels if there are enough, and otherwise a guess."""
    has_labels = n_labels(sample) >= MIN_LABELS
    if has_labels and is_answered(sample):
        return labelled_accuracy(sample, stream.risks)
    guess = Shift(held_out, stream).accuracy()
    if has_labels:  # which the reviewer may have picked, so they give only bounds
        is_right = sample["label"] == sample["prediction"]
        _, low, high = _rate(sample, among=np.ones(len(sample), bool), flags=is_right)
        return Accuracy(value=min(max(low, guess.value), high), low=low, high=high)
    # After a shift, nothing but labels can show that any prediction is correct.
    return guess._replace(low=0.0) if has_shifted else guess


def labelled_accuracy(sample: np.ndarray, risks: np.ndarray) -> Accuracy:
    """The accuracy of a stream that has these `risks`.

    The recalibrated risks predict the error rate, and the labels correct that prediction by their weighted mean
    residual. This is the difference estimator of survey sampling (Sarndal, Swensson and Wretman, 1992), also known as
    prediction-powered inference (Angelopoulos et al., 2023). It is right however bad the risks are, and narrow where
    they are good. The interval is Wilson's, at the effective sample size (Korn and Graubard, 1998).
    """
    is_labelled = sample["label"] != UNLABELLED
    wrong = sample["label"] != sample["prediction"]
    recalibration = Recalibration(sample["risk"][is_labelled], wrong[is_labelled])
    predicted = recalibration.probabilities(sample["risk"])
    predicted_in_stream = recalibration.probabilities(risks)
    weights = _weights(sample)

    residuals = np.where(is_labelled, wrong - predicted, 0)
    error_rate = predicted_in_stream.mean() + weights @ residuals
    is_unanimous = is_labelled.all() and (wrong.all() or not wrong.any())
    if is_unanimous:  # or the prior would rule out an accuracy of 0 or 1
        error_rate = float(wrong[0])
    # A small sample may lack the rare errors at low risks, so its variance is averaged with the predicted one.
    variance = weights**2 @ (residuals**2 + predicted * (1 - predicted)) / 2
    variance += predicted_in_stream.var() / len(risks)
    typical = np.clip(error_rate, 1 / len(sample), 1 - 1 / len(sample))
    n_effective = typical * (1 - typical) / variance

    missing = weights * ~is_labelled
    return _interval(
        value=1 - error_rate,
        least=1 - error_rate - missing @ (1 - predicted),
        most=1 - error_rate + missing @ predicted,
        n=n_effective,
    )


def error_rate(sample: np.ndarray) -> ErrorRate:
    """The error rate among accepted predictions."""
    is_wrong = sample["label"] != sample["prediction"]
    return ErrorRate(*_rate(sample, among=sample["accepted"], flags=is_wrong))


def by_class(sample: np.ndarray, recent: np.ndarray, class_names: Sequence[str]) -> pd.DataFrame:
    """The table of `Watch.by_class`. `recent` are the latest inputs, as `ROW`s."""
    wrong = sample["label"] != sample["prediction"]
    is_unlabelled = sample["label"] == UNLABELLED
    table = []
    for label in range(len(class_names)):
        is_predicted = sample["prediction"] == label
        is_member = sample["label"] == label
        is_missed = sample["accepted"] & ~is_predicted
        in_stream = recent["prediction"] == label
        rates = {
            "share": counted_share(in_stream),
            "accepted": counted_share(recent["accepted"][in_stream]),
            "precision": _rate(sample, among=is_predicted, flags=~wrong),
            "recall": _rate_in_class(sample, is_member, is_unlabelled, flags=is_predicted),
            "wrong": _rate(sample, among=is_predicted & sample["accepted"], flags=wrong),
            "missed": _rate_in_class(sample, is_member, is_unlabelled, flags=is_missed),
        }
        row: dict[str, float] = {}
        for name, (value, low, high) in rates.items():
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        table.append(row | {"labels": int(is_member.sum())})
    return pd.DataFrame(table, index=pd.Index(class_names, name="class_name"))


def counted_share(flags: np.ndarray) -> Accuracy:
    """The share of true flags, where none is unknown. Wilson's interval describes the source of the inputs."""
    if not len(flags):
        return UNKNOWN
    value = flags.mean()
    return _interval(value=value, least=value, most=value, n=len(flags))


def _rate(sample: np.ndarray, *, among: np.ndarray, flags: np.ndarray) -> Accuracy:
    """The share of true `flags` among some rows. The flag of a row without a label is unknown."""
    rows = sample[among]
    is_labelled = rows["label"] != UNLABELLED
    if not is_labelled.any():
        return UNKNOWN
    weights = _weights(rows)
    least = weights @ (flags[among] & is_labelled)
    missing = weights @ ~is_labelled
    value = least / (1 - missing) if is_answered(rows) else math.nan
    return _interval(value=value, least=least, most=least + missing, n=1 / (weights @ weights))


def _rate_in_class(
    sample: np.ndarray, is_member: np.ndarray, is_unlabelled: np.ndarray, *, flags: np.ndarray
) -> Accuracy:
    """The share of true `flags` among a class's members. Whether a row without a label is a member is unknown."""
    if not is_member.any():
        return UNKNOWN
    weights = 1 / sample["probability"]
    members = weights @ is_member
    flagged = weights @ (is_member & flags)
    maybe_flagged = weights @ (is_unlabelled & flags)
    maybe_unflagged = weights @ (is_unlabelled & ~flags)
    return _interval(
        value=flagged / members if is_answered(sample) else math.nan,
        least=flagged / (members + maybe_unflagged),
        most=(flagged + maybe_flagged) / (members + maybe_flagged),
        n=members**2 / (weights**2 @ is_member),
    )


def _weights(rows: np.ndarray) -> np.ndarray:
    """Inverse probabilities that sum to 1. Their effective sample size is 1 / sum(weights^2) (Kish, 1965)."""
    weights = 1 / rows["probability"]
    return weights / weights.sum()


def _interval(*, value: float, least: float, most: float, n: float) -> Accuracy:
    """From the low end of Wilson's interval around `least` to the high end of that around `most`."""
    value, least, most = np.clip([value, least, most], 0, 1).tolist()
    low, _ = wilson_interval(least, float(n))
    _, high = wilson_interval(most, float(n))
    return Accuracy(value=value, low=low, high=high)

"""The watch's rules for a batch whose order is not that of time, such as one night's folder."""

from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincc

from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.detectors.shift import Shift
from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.score_log import ScoreLog
from neuroprofile.serving.watch import measurements
from neuroprofile.serving.watch.alarms import (
    FALSE_ALARM_CHANCE,
    N_TESTS,
    RANK_POWER,
    STREAM_LENGTH,
    ClassShares,
)
from neuroprofile.serving.watch.measurements import Status
from neuroprofile.serving.watch.repeats import STUCK_AFTER, Repeats
from neuroprofile.serving.watch.spot_checks import MIN_LABELS, MIN_RESPONSE, ROW, n_labels
from neuroprofile.serving.watch.stream import CLASS_SHARES, ERRORS, REASONS, RISKS, STUCK, UNFAMILIAR
from neuroprofile.serving.watch.thresholds import Thresholds


class Asked(NamedTuple):
    """The rows of a batch whose labels were asked for. All three are (those rows,).

    Attributes:
        rows: their numbers in the batch.
        probabilities: with which each was chosen.
        labels: an output index, `NO_CLASS`, or `UNLABELLED` where the label did not come.
    """

    rows: np.ndarray
    probabilities: np.ndarray
    labels: np.ndarray


NOT_ASKED = Asked(rows=np.empty(0, int), probabilities=np.empty(0), labels=np.empty(0, int))


def judge_with_labels(
    thresholds: Thresholds,
    n_classes: int,
    log: ScoreLog,
    labels: np.ndarray,
    checks: Asked | None,
    *,
    adapts: bool = False,
) -> tuple[np.ndarray, Status, Asked]:
    """`judge_batch`, on those of the `labels` that cannot bias it. Also returns that sample.

    Args:
        thresholds, n_classes, log, adapts: as for `judge_batch`.
        labels: (rows,), whatever labels there are, however they were chosen.
        checks: the spot checks, if a reviewer has been asked for any.
    """
    is_labelled = labels != UNLABELLED
    asked = Asked(rows=np.arange(len(labels)), probabilities=np.ones(len(labels)), labels=labels)
    if not is_labelled.all():
        accepted, status = judge_batch(thresholds, n_classes, log, adapts=adapts)
        if checks is not None and len(checks.rows):
            asked = _with_census(checks, labels, ~accepted) if is_labelled[~accepted].all() else checks
        elif is_labelled.mean() <= MIN_RESPONSE:
            # The bounds from so few labels are wide. They replace the guess only if they show it to be too high.
            known_error_rate = np.mean(is_labelled & (labels != log.scores.predictions))
            if 1 - known_error_rate >= status.accuracy.value:
                return accepted, status, NOT_ASKED
    return *judge_batch(thresholds, n_classes, log, asked, adapts=adapts), asked


def _with_census(checks: Asked, labels: np.ndarray, in_census: np.ndarray) -> Asked:
    """The spot checks, and the rows `in_census`, which were all certain to be asked for."""
    probabilities = np.zeros(len(labels))
    probabilities[checks.rows] = checks.probabilities
    probabilities[in_census] = 1
    rows = np.flatnonzero(probabilities)
    return Asked(rows=rows, probabilities=probabilities[rows], labels=labels[rows])


def judge_batch(
    thresholds: Thresholds, n_classes: int, log: ScoreLog, asked: Asked = NOT_ASKED, *, adapts: bool = False
) -> tuple[np.ndarray, Status]:
    """Which rows to accept, all by one threshold, and the status of the batch as a whole.

    With `adapts`, an alarm leads to a guessed threshold, as under `on_alarm="adapt"`.
    """
    scores = log.scores
    is_new, is_stuck = _repeats(thresholds.held_out, scores)
    distinct = scores.some(is_new)
    reasons = _reasons(thresholds, n_classes, distinct)
    can_accept = log.has_risk & ~is_stuck
    sample = as_sample(scores, asked)

    threshold = (
        thresholds.reweighted(distinct.predictions) if CLASS_SHARES in reasons else thresholds.certified
    )
    has_shifted = bool(reasons & {RISKS, UNFAMILIAR})
    accepted = can_accept & (scores.risks <= threshold)
    if not has_shifted and _has_too_many_errors(sample, accepted[asked.rows], thresholds.max_error):
        reasons.add(ERRORS)
        has_shifted = True
    supported = thresholds.supported(sample, scores.risks)
    if adapts and supported is None and ERRORS not in reasons:
        guessed, unfamiliarity_limit = thresholds.adapted(distinct)
        threshold = min(threshold, guessed)
        can_accept &= scores.unfamiliarity <= unfamiliarity_limit
    elif has_shifted or not threshold:
        threshold = supported or 0.0
    accepted = can_accept & (scores.risks <= threshold)
    # A guessed threshold can be wrong, and so can the calibration curve behind a supported one.
    if _has_too_many_errors(sample, accepted[asked.rows], thresholds.max_error):
        reasons.add(ERRORS)
        has_shifted = True
        threshold = 0.0
        accepted[:] = False
    sample["accepted"] = accepted[asked.rows]

    if is_stuck.any():
        reasons.add(STUCK)
    if n_labels(sample) == len(accepted):
        accuracy = measurements.counted_share(sample["prediction"] == sample["label"])
    else:
        # Labels describe every row, while a guess must count repeats once.
        described = scores if n_labels(sample) >= MIN_LABELS else distinct
        accuracy = measurements.accuracy(
            thresholds.held_out, sample, described, has_shifted=has_shifted or STUCK in reasons
        )
    status = Status(
        alarm=" ".join(reason for reason in REASONS if reason in reasons),
        accuracy=accuracy,
        threshold=threshold,
        accepted=float(accepted.mean()),
        error_rate=measurements.error_rate(sample),
        labels=n_labels(sample),
    )
    return accepted, status


def _has_too_many_errors(sample: np.ndarray, accepted: np.ndarray, max_error: float) -> bool:
    """Whether the labels show that the target is missed, if these rows of the `sample` are accepted."""
    sample = sample.copy()
    sample["accepted"] = accepted
    return measurements.error_rate(sample).low > max_error


def _repeats(held_out: HeldOutRecord, scores: RiskScores) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are new inputs, and which are in a stuck run. The frames of a video are named in their order."""
    repeats = Repeats()
    is_new = np.zeros(len(scores.risks), bool)
    is_stuck = np.zeros(len(scores.risks), bool)
    scaled_risks, scaled_unfamiliarity = held_out.scaled(scores)
    for row, values in enumerate(zip(scores.predictions, scaled_risks, scaled_unfamiliarity, strict=True)):
        is_new[row] = repeats.is_new(*values)
        if repeats.n_in_a_row >= STUCK_AFTER:
            is_stuck[row - STUCK_AFTER : row + 1] = True
    return is_new, is_stuck


def _reasons(thresholds: Thresholds, n_classes: int, scores: RiskScores) -> set[str]:
    """The alarms that the scores of distinct inputs raise."""
    are_higher = _p_values_of_higher_scores(thresholds.held_out, scores) <= FALSE_ALARM_CHANCE / N_TESTS
    reasons = set(compress((RISKS, UNFAMILIAR), are_higher))
    if _have_shares_moved(thresholds.held_out, n_classes, scores.predictions):
        reasons.add(CLASS_SHARES)
    return reasons


def _p_values_of_higher_scores(held_out: HeldOutRecord, scores: RiskScores) -> np.ndarray:
    """(2,): for the risk and for the unfamiliarity, against "they rank as on the held-out inputs".

    A stream's test must allow for a look after every input. A batch is looked at once, so a two-sample rank test
    finds a much slighter shift. Its statistic is the mean of the stream's payoff, (k + 1) * rank^k, which for uniform
    ranks has the mean 1 and the variance k^2 / (2k + 1). The held-out inputs of each predicted class add their own
    sampling variance. The null distribution is a gamma with these moments, since a small batch's is skewed.
    """
    shift = Shift(held_out, scores)
    mean_payoffs = (RANK_POWER + 1) * (shift.ranks**RANK_POWER).mean(axis=1)
    variance_of_one = RANK_POWER**2 / (2 * RANK_POWER + 1)
    variance = variance_of_one * shift.standard_error**2
    return gammaincc(1 / variance, mean_payoffs / variance)


def _have_shares_moved(held_out: HeldOutRecord, n_classes: int, predictions: np.ndarray) -> bool:
    """The stream's test, on a random sample. In a longer stream, a false alarm would become likely."""
    test = ClassShares(n_classes)
    test.start(held_out.predictions, held_out.size, position=0)
    sample = np.random.default_rng(0).permutation(predictions)[:STREAM_LENGTH]
    for position, prediction in enumerate(sample.tolist()):
        test.take(prediction, position)
        if test.is_raised:
            return True
    return False


def as_sample(scores: RiskScores, asked: Asked) -> np.ndarray:
    """The rows that were asked for, as `ROW`s."""
    sample = np.zeros(len(asked.rows), ROW)
    sample["risk"] = scores.risks[asked.rows]
    sample["prediction"] = scores.predictions[asked.rows]
    sample["probability"] = asked.probabilities
    sample["label"] = asked.labels
    return sample

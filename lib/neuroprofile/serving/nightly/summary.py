"""The result of the nightly job in words, with what to do about it."""

import math
from collections.abc import Iterator

from neuroprofile.detectors.shift import Accuracy
from neuroprofile.display import counted
from neuroprofile.serving.nightly.job import Result
from neuroprofile.serving.watch.measurements import ErrorRate
from neuroprofile.serving.watch.spot_checks import MIN_LABELS
from neuroprofile.serving.watch.stream import ERRORS, RISKS, STUCK, UNFAMILIAR
from neuroprofile.serving.watch.thresholds import MIN_LABELS_TO_OPEN

_FILL_IN = "fill in the 'label' column where spot_check is true, and pass the table back with --labels"


def summary(result: Result) -> Iterator[str]:
    """The lines that the command prints."""
    if result.accuracy:
        yield _accuracy_line(result, result.accuracy)
    if status := result.status:
        alarm = status.alarm or "none."
        yield f"Accepted: {status.accepted:.1%}, at a risk up to {status.threshold:.3g}. Alarm: {alarm}"
        if status.accepted and _is_measured(result):
            yield f"Error rate among accepted predictions: {_rate(status.error_rate)}."
    if result.accuracy:
        yield _labels_line(result)
    if result.status and not result.status.accepted:
        yield f"Nothing is accepted. {_why_nothing_is_accepted(result, result.status.alarm)}"


def why_gate_failed(result: Result, *, upper_bound_passes: bool) -> str:
    """Why the accuracy's low end is no higher, and what labels would change.

    `upper_bound_passes` says whether the gate holds for the interval's high end, so that a narrower one might pass.
    """
    assert result.accuracy
    low = f"{result.accuracy.low:.1%}"
    if _is_complete(result):
        return f"The lower bound is {low}, with every input labelled."
    if _is_measured(result):
        if n_missing := result.n_asked - result.n_used:
            return (
                f"The lower bound is {low}, counting as wrong the "
                f"{counted(n_missing, 'input')} whose label is missing."
            )
        if not upper_bound_passes:
            return (
                f"The lower bound is {low}. Even the upper bound, {result.accuracy.high:.1%}, fails the gate."
            )
        return f"The lower bound is {low}. More spot checks would narrow the interval."
    if _is_shifted(result):
        return (
            "Under this alarm only labels can measure the accuracy, so the lower bound is 0. "
            f"{_how_to_label(result)}"
        )
    return (
        f"The lower bound is {low}, estimated without labels. Labels would measure the accuracy. "
        f"{_how_to_label(result)}"
    )


def _is_complete(result: Result) -> bool:
    return result.n_used == result.n_scored


def _is_measured(result: Result) -> bool:
    return result.n_used >= MIN_LABELS or _is_complete(result)


def _is_shifted(result: Result) -> bool:
    alarm = result.status.alarm if result.status else ""
    return any(reason in alarm for reason in (RISKS, UNFAMILIAR, STUCK, ERRORS))


def _rate(rate: Accuracy | ErrorRate) -> str:
    if math.isnan(rate.value):
        return f"between {rate.low:.1%} and {rate.high:.1%}"
    return f"{rate.value:.1%} (95% interval {rate.low:.1%} to {rate.high:.1%})"


def _accuracy_line(result: Result, accuracy: Accuracy) -> str:
    """Under an alarm the estimate's value is not shown, since nothing supports it."""
    if _is_measured(result):
        # Labels that a reviewer may have picked give bounds, but no value.
        shown = accuracy if result.is_answered else accuracy._replace(value=math.nan)
        return f"Measured accuracy: {_rate(shown)}, from {counted(result.n_used, 'label')}."
    if _is_shifted(result):
        return "Estimated accuracy: unknown, because the inputs have shifted. Only labels can measure it."
    if accuracy.high - accuracy.low < 1:
        return f"Estimated accuracy: {_rate(accuracy)}."
    return "Estimated accuracy: unknown, because its 95% interval spans 0% to 100%."


def _labels_line(result: Result) -> str:
    """How many labels there are, how many of them count, and which are missing."""
    if _is_complete(result):
        return "Labels: every input has one."
    if not result.n_labels:
        line = "Labels: none, so the accuracy is not measured."
        if result.n_spot_checks:
            line += f" The table marks {counted(result.n_spot_checks, 'spot check')}: {_FILL_IN}."
        return line
    sentences = [f"Labels: {result.n_labels:,} of {counted(result.n_scored, 'input')}."]
    if n_unused := result.n_labels - result.n_used:
        sentences.append(
            f"Not used: {counted(n_unused, 'label')} outside the random sample, which could bias the estimates."
        )
    if n_missing := result.n_asked - result.n_used:
        sentences.append(f"Missing: {counted(n_missing, 'label')} of the {result.n_asked:,} in the sample.")
    if not _is_measured(result):
        sentences.append(f"It takes {MIN_LABELS} labelled spot checks to measure the accuracy.")
    if result.status and not result.is_answered:
        sentences.append(_how_to_label(result))
    return " ".join(sentences)


def _how_to_label(result: Result) -> str:
    if result.n_spot_checks and result.n_used < result.n_asked:
        return (
            "Label every spot check, including the correct predictions, and pass the whole "
            "table back with --labels."
        )
    if result.n_spot_checks and not result.n_used:
        return "Label the spot checks, and pass the table back with --labels."
    return f"Run with --spot-checks {max(100, 2 * result.n_spot_checks)}, {_FILL_IN}."


def _why_nothing_is_accepted(result: Result, alarm: str) -> str:
    """The cause, and the next step."""
    if result.is_answered and (result.n_used >= MIN_LABELS_TO_OPEN or _is_complete(result)):
        more_labels = "" if _is_complete(result) else "label more spot checks, "
        return (
            "According to the labels, no risk threshold meets the target error rate. Review the "
            f"predictions by hand, {more_labels}allow a higher --max-error, or refit the audit for these "
            "inputs with Audit.refit."
        )
    if STUCK in alarm:
        return "The inputs are duplicates of one another, as from a frozen camera. Check their source."
    if alarm:
        return (
            "Under this alarm the audit's risk threshold is no longer valid, but a new one can be set from "
            f"{MIN_LABELS_TO_OPEN} or more labels. {_how_to_label(result)}"
        )
    return (
        "No prediction has a risk low enough to meet the target error rate. Allow a higher --max-error, or "
        "repeat the audit with more test inputs."
    )

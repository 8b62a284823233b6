"""The labels of a stream: which of them still describe it, and what they say of its errors."""

import math

import numpy as np

from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.watch.alarms import onset_of_errors
from neuroprofile.serving.watch.spot_checks import (
    LatestRows,
    answered_checks,
    labelled_sample,
    n_labels,
    sampling_probability,
)
from neuroprofile.serving.watch.state import Resumable
from neuroprofile.serving.watch.thresholds import Thresholds

# These two bound the memory.
N_RECENT = 2000  # inputs
N_SPOT_CHECKS = 2000
# An alarm for errors ends when the latest spot checks meet the target. There must be so many that the target allows
# this number of errors among them.
ERRORS_TO_CLEAR = 4
MAX_CHECKS_TO_CLEAR = 400  # so that they fit in the memory, however strict the target is


class Labels(Resumable):
    """The latest inputs and spot checks of a stream, with the labels that have come for them.

    Attributes:
        recent: the latest inputs, without repeats.
        checks: the latest spot checks.
        changed_at: the position at which the scores last changed. Earlier labels are set aside.
        errors_began: while labels show too many errors, the position at which those began. Otherwise None.
        errors_tested_from: the position from which that test runs. Errors before it have been dealt with.
        threshold: what the labels support. It is 0 if they rule out every threshold, and None if they are too few.
    """

    saved = ("recent", "checks", "changed_at", "errors_began", "errors_tested_from", "threshold")

    def __init__(self, thresholds: Thresholds, spot_check_rate: float) -> None:
        self._thresholds = thresholds
        self._spot_check_rate = spot_check_rate
        self.recent = LatestRows(N_RECENT)
        self.checks = LatestRows(N_SPOT_CHECKS)
        self.changed_at = 0
        self.errors_began: int | None = None
        self.errors_tested_from = 0
        self.threshold: float | None = None

    @property
    def show_too_many_errors(self) -> bool:
        return self.errors_began is not None

    @property
    def since(self) -> int:
        """The position of the latest change, whether the scores showed it or only the labels."""
        return max(self.changed_at, self.errors_began or 0)

    def sample(self, since: int | None = None) -> np.ndarray:
        """The `labelled_sample` from a position on, by default that of the latest change."""
        since = self.since if since is None else since
        return labelled_sample(self.checks.since(since), self.recent.since(since))

    def add(self, positions: np.ndarray, labels: np.ndarray, now: int) -> None:
        """Take in labels, each for another position. `now` is the stream's next position."""
        self.recent.label(positions, labels)
        has_corrections = self.checks.label(positions, labels)
        if has_corrections and (self.errors_began or 0) >= self.errors_tested_from:
            self.errors_began = None  # until the test finds them again
        self._test_errors()
        if self.show_too_many_errors and self._meet_the_target_again():
            self.set_aside(before=int(self._latest_under_certified()["position"][0]), now=now)
            self.errors_began = None

        risks = self.recent.since(self.since)["risk"]
        self.threshold = self._thresholds.supported(self.sample(), risks)
        if self.threshold and self.since > self.changed_at:
            # The errors may have been there all along, and then the earlier labels have shown some of them too.
            by_all = self._thresholds.supported(self.sample(self.changed_at), risks)
            self.threshold = min(self.threshold, by_all or 0.0)

    def set_aside(self, *, before: int, now: int) -> None:
        """Stop using the labels from before a change."""
        self.changed_at = max(self.changed_at, before)
        self.errors_tested_from = now
        self.threshold = None

    def expire(self) -> None:
        """Give up the threshold once every label that supported it has been forgotten."""
        if self.threshold is not None and not n_labels(self.checks.since()):
            self.threshold = None

    def _test_errors(self) -> None:
        """Look for a change that left no trace in the scores. A spot check without a label counts as correct.

        The test starts afresh each time, so that the order in which labels arrive does not matter.
        """
        checks = self.checks.since(self.errors_tested_from)
        classes = np.where(checks["label"] == UNLABELLED, checks["prediction"], checks["label"])
        got_through = checks["accepted"] & (classes != checks["prediction"])
        weights = sampling_probability(0, self._spot_check_rate) / checks["probability"]
        # Each target limits the share that got through among some of the rows.
        targets = [(checks["accepted"], self._thresholds.max_error)]
        targets += [(classes == label, limit) for label, limit in self._thresholds.max_missed.items()]
        onsets = []
        for among, limit in targets:
            onset = onset_of_errors(got_through[among], weights[among], limit, self._spot_check_rate)
            if onset is not None:
                onsets.append(int(checks["position"][among][onset]))

        if onsets:
            self.errors_began = max(onsets)

    def _latest_under_certified(self) -> np.ndarray:
        """The latest spot checks that the certified threshold would accept, or none if there are too few."""
        checks = answered_checks(self.checks.since(self.since), most=N_SPOT_CHECKS)
        rows = checks[checks["risk"] <= self._thresholds.certified]
        n_needed = min(math.ceil(ERRORS_TO_CLEAR / self._thresholds.max_error), MAX_CHECKS_TO_CLEAR)
        return rows[-n_needed:] if len(rows) >= n_needed else rows[:0]

    def _meet_the_target_again(self) -> bool:
        """Whether the certified threshold would be safe once more. A skipped spot check counts as wrong."""
        rows = self._latest_under_certified()
        if not len(rows):
            return False
        thresholds = self._thresholds
        error_rate = np.average(rows["label"] != rows["prediction"], weights=1 / rows["probability"])
        limit_on_misses = thresholds.limit_on_misses(self.sample(int(rows["position"][0])))
        return bool(error_rate <= thresholds.max_error and limit_on_misses >= thresholds.certified)

"""What a watch knows of its stream, and how each row and each label changes that. This part sees only arrays."""

from collections import deque
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.serving.watch.alarms import (
    STANDARD_ERRORS,
    ClassShares,
    FurtherChange,
    HigherScores,
    onset_of_errors,
)
from neuroprofile.serving.watch.repeats import Repeats
from neuroprofile.serving.watch.spot_checks import (
    UNIFORM_SHARE,
    UNLABELLED,
    LatestRows,
    Sampler,
    labelled_sample,
    uncertainty,
)
from neuroprofile.serving.watch.state import Resumable
from neuroprofile.serving.watch.thresholds import ADAPT_WINDOW, Thresholds

RISKS = "Risks have risen."
UNFAMILIAR = "The inputs are unfamiliar."
CLASS_SHARES = "The predicted classes' shares have moved."
STUCK = "The inputs have stopped changing."
ERRORS = "Labels show too many errors."
REASONS = (RISKS, UNFAMILIAR, CLASS_SHARES, STUCK, ERRORS)

# These two bound the memory.
N_RECENT = 2000  # inputs
N_SPOT_CHECKS = 2000
N_FOR_COVERAGE = 200  # the latest rows, of which the status gives the share accepted
N_FOR_CLASS_SHARES = 500  # the most inputs before a call from which new class shares are estimated
REWEIGHT_EVERY = 100  # rows, while the class shares have moved
# An onset is estimated late, so the rows of a call are rejected from so many before it.
ONSET_MARGIN = 200
ROWS_AT_ONCE = 1000  # are held as Python objects


class Decisions(NamedTuple):
    """What a watch adds to each row, as (rows,). These are the names of its columns."""

    accepted: np.ndarray
    position: np.ndarray
    spot_check: np.ndarray
    spot_check_probability: np.ndarray


class _Row(NamedTuple):
    """One row of the stream. Its two scores come in the forms that the tests need."""

    position: int
    risk: float
    unfamiliarity: float
    prediction: int
    # In standard deviations of all held-out scores.
    scaled_risk: float
    scaled_unfamiliarity: float
    # As z-scores within the predicted class.
    standard_risk: float
    standard_unfamiliarity: float
    # The ranks of those among the held-out ones.
    risk_rank: float
    unfamiliarity_rank: float
    # The same, if the class's held-out mean was too low by chance.
    lenient_risk_rank: float
    lenient_unfamiliarity_rank: float
    uncertainty: float
    draw: float  # uniform; the row is a spot check if this is under its probability


class Stream(Resumable):
    """The state of a watch. The package's docstring gives the steps.

    Args:
        thresholds: for the audit and the target.
        n_classes: of the model.
        adapts: whether to guess a threshold under an alarm, in place of rejecting everything.
        spot_check_rate: the share of the inputs to mark for labelling.
        seed: seeds the spot checks.

    Attributes:
        n_rows: how many rows it has taken, which is the next position.
        changed_at: the position at which the scores last changed.
        errors_began: the position from which labels show too many errors, or None.
        reweighted, supported, adapted: the latest results of those methods of `thresholds`.
        coverage: the share accepted of the latest rows, or of the latest call if that is longer.
        call_began: the position of the latest call's first row.
        recent: the latest inputs, without repeats.
        checks: the latest spot checks.
    """

    saved = (
        *("n_rows", "changed_at", "errors_tested_from", "errors_began"),
        *("reweighted", "reweighted_at", "supported", "adapted", "latest_accepted", "coverage", "call_began"),
        *("repeats", "risk_test", "unfamiliarity_test", "class_test", "risk_change", "unfamiliarity_change"),
        *("sampler", "recent", "checks"),
    )

    def __init__(
        self, thresholds: Thresholds, n_classes: int, *, adapts: bool, spot_check_rate: float, seed: int
    ) -> None:
        self._thresholds = thresholds
        self._held_out = thresholds.held_out
        self._adapts = adapts
        self._spot_check_rate = spot_check_rate
        self._seed = seed
        class_sizes = np.bincount(self._held_out.predictions, minlength=n_classes) * self._held_out.size
        self._class_margins = STANDARD_ERRORS / np.sqrt(1 + class_sizes / len(self._held_out.risks))

        self.n_rows = 0
        self.changed_at = 0
        self.errors_tested_from = 0
        self.errors_began: int | None = None
        self.reweighted = thresholds.certified
        self.reweighted_at: int | None = None
        self.supported: float | None = None
        self.adapted = thresholds.certified
        self.latest_accepted: deque[bool] = deque(maxlen=N_FOR_COVERAGE)
        self.coverage: float | None = None
        self.call_began = 0
        self.repeats = Repeats()
        self.risk_test = HigherScores(self._held_out)
        self.unfamiliarity_test = HigherScores(self._held_out)
        self.class_test = ClassShares(self._held_out, n_classes)
        self.risk_change = FurtherChange()
        self.unfamiliarity_change = FurtherChange()
        self.sampler = Sampler(spot_check_rate, self._held_out.risks)
        self.recent = LatestRows(N_RECENT)
        self.checks = LatestRows(N_SPOT_CHECKS)

    @property
    def reasons(self) -> list[str]:
        """Those of the alarm, if there is one."""
        raised = {
            RISKS: self.risk_test.is_raised,
            UNFAMILIAR: self.unfamiliarity_test.is_raised,
            CLASS_SHARES: self.class_test.is_raised,
            STUCK: self.repeats.is_stuck,
            ERRORS: self.errors_began is not None,
        }
        return list(compress(raised, raised.values()))

    @property
    def since(self) -> int:
        """The position of the latest change. Nothing from before it describes the stream any more."""
        return max(self.changed_at, self.errors_began or 0)

    @property
    def has_shifted(self) -> bool:
        """Whether the held-out inputs no longer describe the stream, even when they are reweighted."""
        return self.risk_test.is_raised or self.unfamiliarity_test.is_raised or self.errors_began is not None

    @property
    def threshold(self) -> float:
        """The greatest risk that is accepted now."""
        return (
            min(self._threshold_by_evidence(), self.adapted)
            if self._is_guessing
            else self._threshold_by_evidence()
        )

    def sample(self) -> np.ndarray:
        """The `labelled_sample` since the latest change."""
        return labelled_sample(self.checks.since(self.since), self.recent.since(self.since))

    def add(self, batch: RiskScores, has_risk: np.ndarray) -> Decisions:
        """Take in the next rows. One without a risk has a stand-in in `batch`, and is never accepted."""
        first = self.n_rows
        # By position, so that a stream gets the same spot checks however it is divided into calls.
        draws = np.random.Generator(np.random.PCG64(self._seed).advance(first)).random(len(has_risk))
        thresholds = np.zeros(len(has_risk))
        probabilities = np.zeros(len(has_risk))
        threshold = self._threshold_by_evidence()
        for index, row in enumerate(self._rows(batch, draws)):
            if self.repeats.is_new(row.prediction, row.scaled_risk, row.scaled_unfamiliarity):
                self._test_scores(row)
                self._test_classes(row, batch.predictions)
                probabilities[index] = self._keep(row)
            was_open = threshold > 0
            thresholds[index] = threshold = self._threshold_by_evidence()
            if was_open and threshold == 0:
                # The caller has not yet acted on the earlier rows of this call.
                onset = self.changed_at if self.has_shifted and self.supported is None else row.position
                thresholds[max(0, onset - ONSET_MARGIN - first) : index] = 0

        accepted = has_risk & (batch.risks <= thresholds)
        self.n_rows += len(accepted)
        if self._is_guessing and len(accepted):
            accepted &= self._accepted_by_guess(batch)
        for rows in (self.recent.since(first), self.checks.since(first)):
            rows["accepted"] = accepted[rows["position"] - first]
        self.latest_accepted.extend(accepted[-N_FOR_COVERAGE:].tolist())
        if len(accepted):
            latest = accepted if len(accepted) > N_FOR_COVERAGE else self.latest_accepted
            self.coverage = int(sum(latest)) / len(latest)
            self.call_began = first
        return Decisions(
            accepted=accepted,
            position=np.arange(first, self.n_rows),
            spot_check=draws < probabilities,
            spot_check_probability=probabilities,
        )

    def add_labels(self, positions: np.ndarray, labels: np.ndarray) -> None:
        """Take in labels, each for another position. A label replaces an earlier one for its position."""
        for store in (self.recent, self.checks):
            is_held, indices = store.find(positions)
            store.since()["label"][indices] = labels[is_held]
        self._test_errors()
        self.supported = self._thresholds.supported(self.sample(), self.recent.since(self.since)["risk"])
        is_cleared = self.supported and self.supported >= self._thresholds.certified > 0
        if self.errors_began is not None and is_cleared:
            self.changed_at = self.since
            self.errors_began = None
            self.errors_tested_from = self.n_rows

    @property
    def _is_guessing(self) -> bool:
        return self._adapts and self.supported is None

    def _threshold_by_evidence(self) -> float:
        if self.repeats.is_stuck:
            return 0.0
        if self.has_shifted and not self._is_guessing:
            return self._threshold_by_labels()
        if not self._thresholds.certified:  # the held-out inputs were too few, but labels may be enough
            return self._threshold_by_labels()
        if self.risk_test.is_suspected or self.unfamiliarity_test.is_suspected:
            return self.reweighted if self._adapts else min(self.reweighted, self._thresholds.cautious)
        return self.reweighted

    def _threshold_by_labels(self) -> float:
        may_be_outdated = self.risk_change.is_suspected or self.unfamiliarity_change.is_suspected
        return 0.0 if may_be_outdated or self.supported is None else self.supported

    def _rows(self, batch: RiskScores, draws: np.ndarray) -> Iterator[_Row]:
        """All that can be computed for the whole batch at once."""
        standardised = self._held_out.standardised(batch)
        columns = [
            np.arange(self.n_rows, self.n_rows + len(draws)),
            *batch,
            *(batch.unbounded() / self._held_out.spreads[:, None]),
            *standardised,
            *self._held_out.ranks(standardised),
            *self._held_out.ranks(standardised - self._class_margins[batch.predictions]),
            uncertainty(batch.risks),
            draws,
        ]
        for start in range(0, len(draws), ROWS_AT_ONCE):
            values = [column[start : start + ROWS_AT_ONCE].tolist() for column in columns]
            yield from map(_Row._make, zip(*values, strict=True))

    def _keep(self, row: _Row) -> float:
        """Remember a new input, and return its probability of being a spot check. `add` marks it as accepted."""
        probability = self.sampler.probability(row.uncertainty)
        kept = (row.position, row.risk, row.unfamiliarity, row.prediction, False, probability, UNLABELLED)
        self.recent.append(kept)
        if row.draw < probability:
            self.checks.append(kept)
        return probability

    def _test_scores(self, row: _Row) -> None:
        was_higher = self.risk_test.is_raised or self.unfamiliarity_test.is_raised
        if self.class_test.is_suspected and not was_higher:
            # A few classes may fill the stream, and then the errors in their held-out means do not average out.
            self.risk_test.take(row.lenient_risk_rank, row.position)
            self.unfamiliarity_test.take(row.lenient_unfamiliarity_rank, row.position)
        else:
            self.risk_test.take(row.risk_rank, row.position)
            self.unfamiliarity_test.take(row.unfamiliarity_rank, row.position)
        self.risk_change.take(row.standard_risk, row.position)
        self.unfamiliarity_change.take(row.standard_unfamiliarity, row.position)

        has_changed = self.risk_change.is_raised or self.unfamiliarity_change.is_raised
        is_higher = self.risk_test.is_raised or self.unfamiliarity_test.is_raised
        if has_changed and was_higher:  # which may be a recovery
            self.risk_test.discount()
            self.unfamiliarity_test.discount()
        if has_changed or (is_higher and not was_higher):
            tests = (self.risk_test, self.unfamiliarity_test, self.risk_change, self.unfamiliarity_change)
            self._note_change(max(test.onset for test in tests if test.is_raised), row.position)

    def _test_classes(self, row: _Row, predictions_of_call: np.ndarray) -> None:
        """Reweight by the shares of the whole call, so that a call which is sorted by class loses nothing."""
        self.class_test.take(row.prediction, row.position)
        if not self.class_test.is_suspected:
            self.reweighted = self._thresholds.certified
            self.reweighted_at = None
        elif self.reweighted_at is None or self.n_rows - self.reweighted_at >= REWEIGHT_EVERY:
            earlier = self.recent.since(self.class_test.onset)
            earlier = earlier["prediction"][earlier["position"] < self.n_rows][-N_FOR_CLASS_SHARES:]
            self.reweighted = self._thresholds.reweighted(np.append(earlier, predictions_of_call))
            self.reweighted_at = self.n_rows

    def _note_change(self, onset: int, now: int) -> None:
        """Set aside the labels from before a change, and start to look for the next."""
        self.changed_at = max(self.changed_at, onset)
        self.supported = None
        self.errors_tested_from = now
        self.risk_change = FurtherChange(now)
        self.unfamiliarity_change = FurtherChange(now)

    def _test_errors(self) -> None:
        """Look for a change that left no trace in the scores. A spot check without a label counts as correct.

        It starts afresh each time, so that the order in which labels arrive does not matter.
        """
        checks = self.checks.since(self.errors_tested_from)
        checks = checks[checks["accepted"]]
        wrong = (checks["label"] != UNLABELLED) & (checks["label"] != checks["prediction"])
        weights = UNIFORM_SHARE * self._spot_check_rate / checks["probability"]
        onset = onset_of_errors(wrong, weights, self._thresholds.max_error, self._spot_check_rate)
        if onset is not None:
            self.errors_began = int(checks["position"][onset])
        elif self.errors_began in checks["position"]:  # the labels that showed it have been corrected
            self.errors_began = None

    def _accepted_by_guess(self, batch: RiskScores) -> np.ndarray:
        window = self.recent.since()[-max(ADAPT_WINDOW, len(batch.risks)) :]
        self.adapted, unfamiliarity_limit = self._thresholds.adapted(scores_of(window))
        return (batch.risks <= self.adapted) & (batch.unfamiliarity <= unfamiliarity_limit)


def scores_of(rows: np.ndarray) -> RiskScores:
    """Those of some `ROW`s."""
    return RiskScores(risks=rows["risk"], unfamiliarity=rows["unfamiliarity"], predictions=rows["prediction"])

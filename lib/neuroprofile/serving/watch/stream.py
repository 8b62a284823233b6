"""What a watch knows of its stream, and how each row and each label changes that. This part sees only arrays."""

from collections import deque
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.watch.alarms import STANDARD_ERRORS, ClassShares, FurtherChange, HigherScores
from neuroprofile.serving.watch.labels import Labels
from neuroprofile.serving.watch.repeats import Repeats
from neuroprofile.serving.watch.spot_checks import Sampler, uncertainty
from neuroprofile.serving.watch.state import Resumable
from neuroprofile.serving.watch.thresholds import ADAPT_WINDOW, Thresholds

RISKS = "Risks have risen."
UNFAMILIAR = "The inputs are unfamiliar."
CLASS_SHARES = "The predicted classes' shares have moved."
STUCK = "The inputs have stopped changing."
ERRORS = "Labels show too many errors."
REASONS = (RISKS, UNFAMILIAR, CLASS_SHARES, STUCK, ERRORS)

N_FOR_COVERAGE = 200  # the latest rows, of which the status gives the share accepted
N_FOR_CLASS_SHARES = 500  # the most inputs before a call from which new class shares are estimated
REWEIGHT_EVERY = 100  # rows, while the class shares have moved
# An onset is estimated late, so the rows of a call are rejected from so many before it.
ONSET_MARGIN = 200
ROWS_AT_ONCE = 1000  # converted to Python numbers at a time, which bounds the memory for a long log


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
        call_began: the position of the latest call's first row.
        coverage: the share accepted of the latest rows, or of the latest call if that is longer.
        risk_test, unfamiliarity_test, class_test: compare the stream with the held-out inputs, for the alarm.
        risk_change, unfamiliarity_change, class_change: compare it with its own past, to find outdated labels.
        reweighted: the certified threshold, or a lower one while the class shares have moved.
        reweighted_at: the position at which that lower one was computed.
        adapted: the latest guessed threshold, if it adapts.
    """

    saved = (
        *("n_rows", "call_began", "coverage", "latest_accepted", "repeats", "sampler", "labels"),
        *("risk_test", "unfamiliarity_test", "class_test"),
        *("risk_change", "unfamiliarity_change", "class_change"),
        *("reweighted", "reweighted_at", "adapted"),
    )

    def __init__(
        self, thresholds: Thresholds, n_classes: int, *, adapts: bool, spot_check_rate: float, seed: int
    ) -> None:
        self._thresholds = thresholds
        self._held_out = thresholds.held_out
        self._adapts = adapts
        self._seed = seed
        self._class_margins = STANDARD_ERRORS / np.sqrt(1 + self._held_out.class_sizes(n_classes))

        self.n_rows = 0
        self.call_began = 0
        self.coverage: float | None = None
        self.latest_accepted: deque[bool] = deque(maxlen=N_FOR_COVERAGE)
        self.repeats = Repeats()
        self.sampler = Sampler(spot_check_rate, self._held_out.risks)
        self.labels = Labels(thresholds, spot_check_rate)
        self.risk_test = HigherScores(self._held_out)
        self.unfamiliarity_test = HigherScores(self._held_out)
        self.class_test = ClassShares(n_classes)
        self.class_test.start(self._held_out.predictions, self._held_out.size, position=0)
        self.risk_change = FurtherChange()
        self.unfamiliarity_change = FurtherChange()
        self.class_change = ClassShares(n_classes)  # started when labels first give a threshold
        self.reweighted = thresholds.certified
        self.reweighted_at: int | None = None
        self.adapted = thresholds.certified

    @property
    def reasons(self) -> list[str]:
        """The reasons for the alarm. The list is empty if there is no alarm."""
        raised = {
            RISKS: self.risk_test.is_raised,
            UNFAMILIAR: self.unfamiliarity_test.is_raised,
            CLASS_SHARES: self.class_test.is_raised,
            STUCK: self.repeats.is_stuck,
            ERRORS: self.labels.show_too_many_errors,
        }
        return list(compress(raised, raised.values()))

    @property
    def has_shifted(self) -> bool:
        """Whether the held-out inputs no longer describe the stream, even when they are reweighted."""
        return self._scores_are_higher or self.labels.show_too_many_errors

    @property
    def threshold(self) -> float:
        """The greatest risk that is accepted now."""
        threshold = self._threshold_by_evidence()
        return min(threshold, self.adapted) if self._is_guessing else threshold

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
                self._test_class_change(row)
                probabilities[index] = self._keep(row)
            was_open = threshold > 0
            thresholds[index] = threshold = self._threshold_by_evidence()
            if was_open and threshold == 0:
                # The caller has not yet acted on the earlier rows of this call, so they can still be rejected.
                has_just_changed = self.labels.errors_tested_from == row.position
                onset = self.labels.changed_at if has_just_changed else row.position
                thresholds[max(0, onset - ONSET_MARGIN - first) : index] = 0

        accepted = has_risk & (batch.risks <= thresholds)
        self.n_rows += len(accepted)
        if self._is_guessing and len(accepted):
            accepted &= self._accepted_by_guess(batch)
        for rows in (self.labels.recent.since(first), self.labels.checks.since(first)):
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
        had_threshold = self.labels.threshold is not None
        self.labels.add(positions, labels, now=self.n_rows)
        if self.labels.threshold is not None and not had_threshold:
            predictions = self.labels.recent.since(self.labels.since)["prediction"]
            self.class_change.start(predictions, len(predictions), position=self.n_rows)

    @property
    def _scores_are_higher(self) -> bool:
        return self.risk_test.is_raised or self.unfamiliarity_test.is_raised

    @property
    def _is_guessing(self) -> bool:
        """Labels take the place of a guess as soon as they give a threshold, or show that the scores mislead."""
        return self._adapts and self.labels.threshold is None and not self.labels.show_too_many_errors

    def _threshold_by_evidence(self) -> float:
        """What the held-out inputs or the labels support now, before any guess lowers it."""
        if self.repeats.is_stuck:
            return 0.0
        if self.has_shifted and not self._is_guessing:
            return self._threshold_by_labels()
        if not self.reweighted:  # the held-out inputs support nothing, but labels may
            shares_are_in_doubt = self.class_test.is_suspected and not self.class_test.is_raised
            return 0.0 if shares_are_in_doubt else self._threshold_by_labels()
        if (self.risk_test.is_suspected or self.unfamiliarity_test.is_suspected) and not self._adapts:
            return min(self.reweighted, self._thresholds.cautious)
        return self.reweighted

    def _threshold_by_labels(self) -> float:
        if (
            self.risk_change.is_suspected
            or self.unfamiliarity_change.is_suspected
            or self.class_change.is_suspected
        ):
            return 0.0  # the labels may be outdated
        return self.labels.threshold or 0.0

    def _rows(self, batch: RiskScores, draws: np.ndarray) -> Iterator[_Row]:
        """All that can be computed for the whole batch at once."""
        standardised = self._held_out.standardised(batch)
        columns = [
            np.arange(self.n_rows, self.n_rows + len(draws)),
            *batch,
            *self._held_out.scaled(batch),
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
        self.labels.recent.append(kept)
        if row.draw < probability:
            self.labels.checks.append(kept)
            self.labels.expire()
        return probability

    def _test_scores(self, row: _Row) -> None:
        """Compare a new input's scores with the held-out ones and with the stream's past, and note any change."""
        was_higher = self._scores_are_higher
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
        if has_changed and was_higher:  # which may be a recovery
            self.risk_test.discount()
            self.unfamiliarity_test.discount()
        if has_changed or (self._scores_are_higher and not was_higher):
            tests = (self.risk_test, self.unfamiliarity_test, self.risk_change, self.unfamiliarity_change)
            self._note_change(max(test.onset for test in tests if test.is_raised), row.position)

    def _test_classes(self, row: _Row, predictions_of_call: np.ndarray) -> None:
        """Reweight by the shares of the whole call, so that a call which is sorted by class loses nothing."""
        had_moved = self.class_test.is_raised
        self.class_test.take(row.prediction, row.position)
        if self.class_test.is_raised and not had_moved and not self.has_shifted:
            self.labels.set_aside(before=self.class_test.onset, now=row.position)
        if not self.class_test.is_suspected:
            self.reweighted = self._thresholds.certified
            self.reweighted_at = None
        elif self.reweighted_at is None or self.n_rows - self.reweighted_at >= REWEIGHT_EVERY:
            earlier = self.labels.recent.since(self.class_test.onset)
            earlier = earlier["prediction"][earlier["position"] < self.n_rows][-N_FOR_CLASS_SHARES:]
            self.reweighted = self._thresholds.reweighted(np.append(earlier, predictions_of_call))
            self.reweighted_at = self.n_rows

    def _test_class_change(self, row: _Row) -> None:
        """A threshold that rests on labels holds only at the class shares that those were drawn from."""
        if self.labels.threshold is None or (self.reweighted and not self.has_shifted):
            return
        self.class_change.take(row.prediction, row.position)
        if self.class_change.is_raised:
            self._note_change(self.class_change.onset, row.position)

    def _note_change(self, onset: int, now: int) -> None:
        """Set aside the labels from before a change, and start to look for the next."""
        self.labels.set_aside(before=onset, now=now)
        self.risk_change = FurtherChange(now)
        self.unfamiliarity_change = FurtherChange(now)

    def _accepted_by_guess(self, batch: RiskScores) -> np.ndarray:
        window = self.labels.recent.since()[-max(ADAPT_WINDOW, len(batch.risks)) :]
        self.adapted, unfamiliarity_limit = self._thresholds.adapted(scores_of(window))
        return (batch.risks <= self.adapted) & (batch.unfamiliarity <= unfamiliarity_limit)


def scores_of(rows: np.ndarray) -> RiskScores:
    """The scores in an array of `ROW`s."""
    return RiskScores(risks=rows["risk"], unfamiliarity=rows["unfamiliarity"], predictions=rows["prediction"])

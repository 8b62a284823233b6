"""From the scores of a batch to its table: gather them, judge them as a whole, and write them with the decisions."""

import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.detectors.shift import Accuracy, Shift
from neuroprofile.display import counted, printable
from neuroprofile.serving.bulk import Batch, Inputs
from neuroprofile.serving.nightly.labels import label_texts
from neuroprofile.serving.nightly.returned_table import ReturnedTable
from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.score_files import WriteBatch
from neuroprofile.serving.score_log import LOGGED, read_score_log
from neuroprofile.serving.scoring import Scorer
from neuroprofile.serving.watch.batch import Asked, as_sample, judge_with_labels
from neuroprofile.serving.watch.measurements import Status, counted_share
from neuroprofile.serving.watch.spot_checks import choose_from_batch, is_answered
from neuroprofile.serving.watch.thresholds import Thresholds

SPOT_CHECK_SEED = 0  # fixed, so that the run which takes the labels finds the same sample


class Result(NamedTuple):
    """What the job found.

    Attributes:
        accuracy: None if there is neither an error model nor a label for every input.
        status: None if the folder cannot serve a watch.
        n_labels: how many of the scored inputs have a label.
        n_used: how many labels were used. The others were not chosen at random.
        n_asked: the size of the sample that those belong to.
        is_answered: whether enough of that sample is labelled to stand for all of it.
        n_spot_checks: how many rows are marked for labelling.
    """

    accuracy: Accuracy | None
    status: Status | None
    n_scored: int
    n_unreadable: int
    n_labels: int
    n_used: int
    n_asked: int
    is_answered: bool
    n_spot_checks: int


class _Gathered(NamedTuple):
    """All that stays in memory of the scored inputs: a few numbers for each. `rows` are their places in the set."""

    rows: np.ndarray
    scores: RiskScores
    has_risk: np.ndarray
    n_tables: int


@dataclass(frozen=True)
class NightlyJob:
    """One run of `neuroprofile score`.

    Attributes:
        thresholds: None if the folder cannot serve a watch.
        adapts: whether to guess a threshold under an alarm.
        n_spot_checks: how many rows to mark. None leaves that to the returned table, if there is one.
        own_labels: (inputs,), the labels that came with the inputs.
        returned: a reviewer's table, whose labels overrule those.
    """

    scorer: Scorer
    inputs: Inputs
    thresholds: Thresholds | None
    adapts: bool = False
    n_spot_checks: int | None = None
    own_labels: np.ndarray | None = None
    returned: ReturnedTable | None = None

    def run(self, batches: Iterator[Batch], write: WriteBatch, say: Callable[[str], None]) -> Result:
        """Give each batch's table to `write`, and the faults of unreadable inputs to `say`.

        No row can be decided before all are scored, so the tables wait in a temporary file.
        """
        with tempfile.TemporaryFile() as waiting:
            gathered = self._gather(batches, waiting, say)
            if self.returned:
                self.returned.require_same_inputs(gathered.rows, gathered.scores, self.inputs.sources)
            columns, result = self._judge(gathered)
            waiting.seek(0)
            start = 0
            for _ in range(gathered.n_tables):
                table = pickle.load(waiting)
                part = slice(start, start + len(table))
                write(table.assign(**{name: values[part] for name, values in columns.items()}))
                start = part.stop
        return result

    def _gather(self, batches: Iterator[Batch], waiting: IO[bytes], say: Callable[[str], None]) -> _Gathered:
        """Score everything, and put the tables into the file `waiting`."""
        rows = []
        risk_scores = []
        has_risk = []
        n_without_distance = 0
        for batch in batches:
            for fault in batch.faults:
                say(f"neuroprofile: {printable(fault)}")
            if batch.scored:
                table, scores = batch.scored
                rows.append(batch.rows)
                risk_scores.append(scores)
                has_risk.append(table.risk.notna().to_numpy())
                n_without_distance += table.distance.isna().sum()
                pickle.dump(table, waiting)
        if not rows:
            raise ValueError("None of the inputs can be read.")
        if n_without_distance and self.scorer.profiles:
            say(
                f"Warning: {n_without_distance:,} inputs have no distance, because no activation histograms "
                "were fitted for their predicted class."
            )
        return _Gathered(
            rows=np.concatenate(rows),
            scores=RiskScores.joined(risk_scores),
            has_risk=np.concatenate(has_risk),
            n_tables=len(rows),
        )

    def _judge(self, gathered: _Gathered) -> tuple[dict[str, np.ndarray], Result]:
        """The columns to add to the table, and the result."""
        labels = self._labels()[gathered.rows]
        result = Result(
            accuracy=None,
            status=None,
            n_scored=len(labels),
            n_unreadable=len(self.inputs.sources) - len(labels),
            n_labels=int((labels != UNLABELLED).sum()),
            n_used=0,
            n_asked=0,
            is_answered=False,
            n_spot_checks=0,
        )
        if self.thresholds is None:
            return {}, self._without_watch(gathered.scores, labels, result)

        n_classes = self.scorer.dataset.n_classes
        logged = pd.DataFrame(dict(zip(LOGGED, gathered.scores, strict=True)))
        logged["risk"] = logged["risk"].where(gathered.has_risk)
        log = read_score_log(logged, n_classes, self.thresholds.held_out.stand_in_risk(self.scorer.tested))
        is_chosen, probabilities = self._spot_checks(log.scores.risks, gathered.rows)
        checks = Asked(
            rows=np.flatnonzero(is_chosen), probabilities=probabilities[is_chosen], labels=labels[is_chosen]
        )
        # Until the table has come back, a spot check has a label only if the listing happened to have one.
        is_awaited = self.returned is None and (checks.labels == UNLABELLED).any()
        accepted, status, asked = judge_with_labels(
            self.thresholds, n_classes, log, labels, None if is_awaited else checks, adapts=self.adapts
        )

        columns = {"accepted": accepted}
        if self.returned or self.n_spot_checks:
            carried = (
                self.returned.labels[gathered.rows] if self.returned else np.full(len(labels), UNLABELLED)
            )
            columns["spot_check"] = is_chosen
            columns["spot_check_probability"] = probabilities
            columns["label"] = label_texts(carried, self.scorer.dataset.class_names)
        return columns, result._replace(
            accuracy=status.accuracy,
            status=status,
            n_used=status.labels,
            n_asked=len(asked.rows),
            is_answered=is_answered(as_sample(log.scores, asked)),
            n_spot_checks=len(checks.rows),
        )

    def _labels(self) -> np.ndarray:
        labels = np.full(len(self.inputs.sources), UNLABELLED) if self.own_labels is None else self.own_labels
        if self.returned:
            return np.where(self.returned.labels == UNLABELLED, labels, self.returned.labels)
        return labels

    def _spot_checks(self, risks: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `choose_from_batch`. The sample is always drawn again, since a reviewer may have edited its marks."""
        is_marked = self.returned.is_marked[rows] if self.returned else np.zeros(len(rows), bool)
        n_checks = self.n_spot_checks or int(is_marked.sum())
        if not n_checks:
            return is_marked, np.zeros(len(rows))
        is_chosen, probabilities = choose_from_batch(risks, n_checks, SPOT_CHECK_SEED)
        if n_strays := (is_marked & ~is_chosen).sum():
            warnings.warn(
                f"The table marks {counted(n_strays, 'row')} outside the random sample of {is_chosen.sum():,} "
                "spot checks. If rows were removed or the column spot_check was edited, pass the same "
                "--spot-checks as in the first run. If inputs were added, remove them.",
                stacklevel=2,
            )
        return is_chosen, probabilities

    def _without_watch(self, scores: RiskScores, labels: np.ndarray, result: Result) -> Result:
        """Such a folder can draw no sample, so labels count only if every input has one."""
        if result.n_labels == len(labels):
            accuracy = counted_share(scores.predictions == labels)
            return result._replace(
                accuracy=accuracy, n_used=len(labels), n_asked=len(labels), is_answered=True
            )
        if self.scorer.errors:
            return result._replace(accuracy=Shift(self.scorer.errors.held_out_, scores).accuracy())
        return result

"""`Watch`, the public class: tables in and out, the status, and its history."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile.arrays import content_hash, lock_for_a_module
from neuroprofile.checks import require_choice, require_count, require_number
from neuroprofile.detectors.shift import UNKNOWN
from neuroprofile.display import Summarised, counted
from neuroprofile.serving.score_log import read_labels, read_score_log
from neuroprofile.serving.watch import measurements
from neuroprofile.serving.watch.labels import N_SPOT_CHECKS
from neuroprofile.serving.watch.measurements import Status
from neuroprofile.serving.watch.spot_checks import n_labels
from neuroprofile.serving.watch.state import read_state, write_state
from neuroprofile.serving.watch.stream import Decisions, Stream, scores_of
from neuroprofile.serving.watch.thresholds import Thresholds
from neuroprofile.storage.files import PathLike, hash_of

SPOT_CHECK_RATE = 0.05
ROUNDING = 0.011  # a score that came back with two decimals has moved by less
HISTORY_STEP = 25  # the fewest rows of the stream between two rows of the history
MAX_HISTORY = 1000  # rows
_ADDED_COLUMNS = pd.Index(Decisions._fields)
_LOCK = lock_for_a_module()

# A DataFrame, a dict of columns, one record, or an iterable of records.
Table: TypeAlias = pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Watch(Summarised):
    """Decides which predictions of a stream to accept. It is made by `Audit.watch`, and any thread may call it.

    It keeps no input, and its memory does not grow.

    Args:
        thresholds: has the held-out record and the targets.
        class_names: of the model's outputs.
        tested: (classes,), whether each class had a test input. By default all had.
        score: makes a table of scores from inputs.
        on_alarm, spot_check_rate, seed, resume: as for `Audit.watch`.
    """

    def __init__(
        self,
        thresholds: Thresholds,
        class_names: Sequence[str],
        *,
        tested: ArrayLike | None = None,
        score: Callable[..., pd.DataFrame] = pd.DataFrame,
        on_alarm: str = "reject",
        spot_check_rate: float = SPOT_CHECK_RATE,
        seed: int = 0,
        resume: PathLike | None = None,
    ) -> None:
        require_choice("on_alarm", on_alarm, ("reject", "adapt"))
        if spot_check_rate != 0:
            require_number("spot_check_rate", spot_check_rate, above=0, at_most=1)
        require_count("seed", seed, at_least=0)
        limits = thresholds.max_missed
        self.max_error = thresholds.max_error
        self._held_out = thresholds.held_out
        self._class_names = list(class_names)
        self._score = score
        self._missing_risk = self._held_out.stand_in_risk(tested)
        self._settings = {
            "max_error": self.max_error,
            "max_missed": {self._class_names[label]: limit for label, limit in limits.items()} or None,
            "on_alarm": on_alarm,
            "spot_check_rate": float(spot_check_rate),
            "seed": int(seed),
        }
        self._stream = Stream(
            thresholds,
            len(class_names),
            adapts=on_alarm == "adapt",
            spot_check_rate=float(spot_check_rate),
            seed=int(seed),
        )
        self._history: list[list[Any]] = []
        self._status: Status | None = None  # until it is asked for
        if resume is not None:
            state = read_state(resume, self._audit_id(), self._settings)
            self._stream.restore(state["stream"])
            self._history = state["history"]

    @property
    def position(self) -> int:
        """The position that the next row will get, which is the number of rows so far."""
        return self._stream.n_rows

    def score(self, images: Any, **options: Any) -> pd.DataFrame:
        """Score the stream's next inputs. Returns the table of `Audit.score`, with the columns that `add` describes.

        Example:
            >>> scores = audit.watch(max_error=0.1).score(new_images)
            >>> to_review = scores[~scores.accepted | scores.spot_check]
        """
        return self.add(self._score(images, **options))

    def add(self, scores: Table) -> pd.DataFrame:
        """Take in logged scores with the columns risk, unfamiliarity and prediction, in the order of time.

        Returns:
            The same table with four more columns: `accepted`; `position`, the row's number in the stream;
            `spot_check`, whether a person should label it; and `spot_check_probability`, the chance of that.
        """
        table, batch, has_risk = read_score_log(scores, len(self._class_names), self._missing_risk)
        with _LOCK:
            decisions = self._stream.add(batch, has_risk)
            self._status = None
            self._extend_history()
        return _with_columns(table, decisions)

    def add_labels(self, labelled: Table) -> None:
        """Take in rows that this watch returned, with their true class in the column `label`.

        Labels may come at any later time, in any order and more than once. The last one for a row counts.

        Args:
            labelled: has the columns position, prediction and label. A label is a class's name or index, or "OOD" or
                -1 for an input of no class. An empty label counts as no label.

        Example:
            >>> watch = audit.watch(max_error=0.1, spot_check_rate=0.5)
            >>> scores = watch.score(test_images).assign(label=test_labels)
            >>> watch.add_labels(scores[scores.spot_check])
            >>> value, low, high = watch.status().accuracy
        """
        rows = read_labels(labelled, self._class_names)
        with _LOCK:
            self._require_own(rows)
            self._stream.add_labels(rows.position.to_numpy(), rows.label.to_numpy())
            self._status = None
            checks = self._stream.labels.checks.since()
            n_forgotten = (rows.position < checks["position"][0]).sum() if len(checks) == N_SPOT_CHECKS else 0
        if not self._settings["spot_check_rate"]:
            warnings.warn(
                "These labels are not used, because a watch needs labelled spot checks and spot_check_rate is 0.",
                stacklevel=2,
            )
        if n_forgotten:
            warnings.warn(
                f"{counted(n_forgotten, 'label')} came too late to be used, because a watch "
                f"remembers only its last {N_SPOT_CHECKS:,} spot checks. Lower "
                "spot_check_rate to what the reviewers can keep up with.",
                stacklevel=2,
            )

    def status(self) -> Status:
        """The alarm, the threshold, and how the model is doing, after the latest call."""
        with _LOCK:
            if self._status is None:
                self._status = self._measure()
            return self._status

    def by_class(self) -> pd.DataFrame:
        """A row for each class, about the stream since its latest change.

        Each of these rates has its 95% interval beside it, in NAME_low and NAME_high:

        - share: of the predictions, those that name the class.
        - accepted: of those, the share that was accepted.
        - precision: of those, the share that is correct.
        - recall: of the class's true members, the share that is predicted correctly.
        - wrong: of the accepted predictions of the class, the share that is wrong.
        - missed: of the class's true members, the share that was accepted as another class.

        The last four need labels, and are NaN without any. The column `labels` counts the labelled members.
        """
        with _LOCK:
            stream = self._stream
            return measurements.by_class(
                stream.labels.sample(), stream.labels.recent.since(stream.labels.since), self._class_names
            )

    @property
    def history(self) -> pd.DataFrame:
        """The status after every 25 rows or more, and now. Of a long stream, ever fewer of the older rows are kept."""
        with _LOCK:
            rows = [row for row in self._history if row[0] < self.position]
            if self.position:
                rows.append(self._history_row())
        rates = ["accuracy", "low", "high", "threshold", "accepted"]
        table = pd.DataFrame(rows, columns=["images", "alarm", *rates, "labels"])
        return table.astype(dict.fromkeys(rates, float))

    def save(self, path: PathLike) -> None:
        """Write the watch's whole state as JSON, for `audit.watch(resume=path)`. The file is replaced atomically."""
        with _LOCK:  # also while writing, so that an older state never replaces a newer one
            state = {"stream": self._stream.state(), "history": self._history}
            write_state(path, self._audit_id(), self._settings, state)

    def _measure(self) -> Status:
        """The status now. It takes about a millisecond, so `status` keeps it until something changes."""
        stream = self._stream
        sample = stream.labels.sample()
        # Labels describe the stream since its latest change. A guess covers at least the latest call.
        since = stream.labels.since if len(sample) else min(stream.labels.since, stream.call_began)
        recent = stream.labels.recent.since(since)
        if stream.repeats.is_stuck or not len(recent):
            accuracy = UNKNOWN
        else:
            scores = scores_of(recent)
            accuracy = measurements.accuracy(self._held_out, sample, scores, has_shifted=stream.has_shifted)
        return Status(
            alarm=" ".join(stream.reasons),
            accuracy=accuracy,
            threshold=stream.threshold,
            accepted=math.nan if stream.coverage is None else stream.coverage,
            error_rate=measurements.error_rate(sample),
            labels=n_labels(sample),
        )

    def _history_row(self) -> list[Any]:
        """The status as a row of `history`, with None for NaN so that it can be saved."""
        status = self.status()
        rates = [*status.accuracy, status.threshold, status.accepted]
        return [
            self.position,
            status.alarm,
            *(None if math.isnan(rate) else rate for rate in rates),
            status.labels,
        ]

    def _extend_history(self) -> None:
        """Add the status as a row, if it is time for one. If the history is full, thin its older half."""
        rows = self._history
        if self.position < HISTORY_STEP + (rows[-1][0] if rows else 0):
            return
        rows.append(self._history_row())
        if len(rows) >= MAX_HISTORY:
            half = MAX_HISTORY // 2
            pairs = zip(rows[0:half:2], rows[1:half:2], strict=True)
            # Of each pair of rows, the one with an alarm stays.
            rows[:half] = [max(pair, key=lambda row: len(row[1])) for pair in pairs]

    def _require_own(self, rows: pd.DataFrame) -> None:
        """Refuse labels for rows that this watch did not return, as far as it can tell."""
        positions = rows.position.to_numpy()
        is_foreign = positions >= self.position
        for store in (self._stream.labels.recent, self._stream.labels.checks):
            is_held, indices = store.find(positions)
            held = store.since()[indices]
            is_foreign[is_held] |= held["prediction"] != rows.prediction.to_numpy()[is_held]
            # A watch that was resumed from an older file has given these positions to other inputs.
            is_foreign[is_held] |= (
                abs(held["unfamiliarity"] - rows.unfamiliarity.to_numpy()[is_held]) > ROUNDING
            )
        if is_foreign.any():
            raise ValueError(
                f"This watch returned no row with position {positions[is_foreign][0]} and these scores, so "
                "none of the labels was added. Add them to the watch that scored the rows, or to one that "
                "was resumed from it."
            )

    def _audit_id(self) -> str:
        """Identifies the audit in a saved watch, by a hash of its held-out risks and its class names."""
        return hash_of(content_hash(self._held_out.risks), self._class_names)

    def _summary(self) -> dict[str, str]:
        status = self.status()
        facts = {
            "inputs": f"{self.position:,}",
            "alarm": status.alarm or "none",
            "threshold": f"{status.threshold:.3g}",
        }
        if self.position:
            facts["accepted"] = f"{status.accepted:.0%}"
            facts["labels"] = f"{status.labels:,}"
        for name, (value, low, high) in {
            "accuracy": status.accuracy,
            "error rate": status.error_rate,
        }.items():
            if not math.isnan(value):
                facts[name] = f"{value:.1%} ({low:.1%} to {high:.1%})"
        return facts


def _with_columns(table: pd.DataFrame, decisions: Decisions) -> pd.DataFrame:
    """Like `table.assign`, which would take longer than all else that is done with one row."""
    if any(name in table.columns for name in Decisions._fields):
        table = table.drop(columns=list(Decisions._fields), errors="ignore")
    added = pd.DataFrame(dict(enumerate(decisions)), index=table.index, copy=False)
    added.columns = _ADDED_COLUMNS  # pandas is slow to index new names
    return pd.concat([table, added], axis=1)

"""A watch on a stream of predictions: a threshold on the risk that follows the stream, and an alarm.

It compares the latest predictions with the error model's `HeldOutRecord`, and needs no labels. The constants here
were chosen by trial, unless a comment gives a reason.
"""

import math
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile.arrays import lock_for_a_module
from neuroprofile.detectors.error_model.regression import MIN_RISK
from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.detectors.shift import Accuracy, Shift
from neuroprofile.display import Summarised
from neuroprofile.serving.score_log import read_score_log

WINDOW = 200  # the latest images, from which the threshold and the status are computed
STEP = 25  # images between two rows of the history, and in each call of `replayed`
_SHORT_WINDOWS = (STEP, 3 * STEP)  # images; these notice a sudden shift before the whole window does
_SUDDEN_SHIFT = 2.5  # standard errors by which a short window's mean rank must exceed the whole window's
_MOST_ROWS = 1000  # of the history
_LOCK = lock_for_a_module()

# The alarm's evidence is a log likelihood ratio. At this level each of the three tests raises a false alarm once in
# 600,000 images, and so together they do in 5% of streams of 10,000.
_ALARM_STARTS = math.log(3 * 10_000 / 0.05)
_ALARM_ENDS = _ALARM_STARTS - 4
_MAX_EVIDENCE = _ALARM_STARTS + 1  # so that a long alarm ends as soon as a short one
_RANK_POWER = 6  # a bet pays this power of the rank, since errors gather at the top ranks
_STAKE = 1.2  # times the payoff
_CLASS_MEMORY = 100  # images, in the moving average of the predicted classes' shares
_REASONS = ("Risks have risen.", "The inputs are unfamiliar.", "The predicted classes' shares have moved.")


class _HistoryRow(NamedTuple):
    """A `Status` as a row of `Watch.history`, after so many `images`."""

    images: int
    alarm: str
    accuracy: float
    low: float
    high: float
    threshold: float
    accepted: float


class Status(NamedTuple):
    """`alarm` is "" or its reasons. `accuracy` and the share `accepted` are those of the last 200 images or so."""

    alarm: str
    accuracy: Accuracy
    threshold: float
    accepted: float


class Watch(Summarised):
    """Keeps the errors among accepted predictions near `max_error` when the images change. Any thread may call it.

    Made by `Audit.watch`. It needs no labels, keeps no image, and its memory does not grow.

    Args:
        held_out: how the risk performed on held-out images.
        max_error: the highest error rate to allow among the accepted predictions.
        tested: (classes,), whether each class had a test image.
        score: makes a table of scores from images.
    """

    def __init__(
        self, held_out: HeldOutRecord, max_error: float, tested: ArrayLike, score: Callable[..., pd.DataFrame]
    ) -> None:
        tested = np.asarray(tested)
        self.max_error = max_error
        self._held_out = held_out
        self._score = score
        self._n_classes = len(tested)
        self._alarm = _Alarm(held_out, self._n_classes)
        self._fixed_threshold = held_out.threshold(max_error)
        # A prediction of a class without test images has no risk. It counts as such did on the held-out images.
        untested_risks = held_out.risks[~tested[held_out.predictions]]
        self._missing_risk = float(untested_risks.mean()) if len(untested_risks) else 0.5

        self._window = RiskScores(np.empty(0), np.empty(0), np.empty(0, int))
        self._accepted = np.empty(0, bool)  # for each image of the window
        self._n_seen = 0
        self._history: list[_HistoryRow] = []
        unknown = Accuracy(value=math.nan, low=0.0, high=1.0)
        self._status = Status(alarm="", accuracy=unknown, threshold=self._fixed_threshold, accepted=math.nan)

    def score(self, images: Any, **options: Any) -> pd.DataFrame:
        """Score the stream's next images. Returns the table of `Audit.score`, with the column `accepted`."""
        return self.add(self._score(images, **options))

    def add(self, scores: Any) -> pd.DataFrame:
        """Like `score`, from logged scores: a table, a dict or records with risk, unfamiliarity and prediction."""
        table = read_score_log(scores, self._n_classes)
        if table.empty:
            return table.assign(accepted=np.empty(0, bool))
        risks = table.risk.to_numpy(float)
        batch = RiskScores(
            risks=np.nan_to_num(risks, nan=self._missing_risk).clip(MIN_RISK, 1 - MIN_RISK),
            unfamiliarity=table.unfamiliarity.to_numpy(float),
            predictions=table.prediction.to_numpy(int),
        )
        with _LOCK:
            return table.assign(accepted=self._accept(batch, risks))

    def status(self) -> Status:
        """The alarm, the estimated accuracy, the threshold and the share accepted, after the latest call."""
        return self._status

    @property
    def history(self) -> pd.DataFrame:
        """The status after every 25 images or more. Of a long stream, ever fewer of the older rows are kept."""
        with _LOCK:
            return pd.DataFrame(self._history, columns=list(_HistoryRow._fields))

    def _accept(self, batch: RiskScores, risks: np.ndarray) -> np.ndarray:
        """Update the status with a batch, and return which of its predictions are accepted, (images,).

        `risks` are the batch's as they were logged. One that is NaN there is never accepted.
        """
        latest = slice(-max(WINDOW, len(risks)), None)
        window = RiskScores.joined([self._window, batch]).some(latest)
        threshold = self._fixed_threshold
        for scores in self._informative_windows(window):
            threshold = min(threshold, Shift(self._held_out, scores).threshold(self.max_error))
        is_familiar = batch.unfamiliarity <= Shift(self._held_out, window).unfamiliarity_limit()
        is_accepted = (risks <= threshold) & is_familiar

        accepted_in_window = np.append(self._accepted, is_accepted)[latest]
        self._status = Status(
            alarm=self._alarm.update(batch),
            accuracy=Shift(self._held_out, window).accuracy(),
            threshold=threshold,
            accepted=float(accepted_in_window.mean()),
        )
        kept = np.arange(len(window.risks))[-WINDOW:]  # a slice would keep all of a large batch in memory
        self._window = window.some(kept)
        self._accepted = accepted_in_window[kept]
        self._n_seen += len(risks)
        self._extend_history()
        return is_accepted

    def _informative_windows(self, window: RiskScores) -> list[RiskScores]:
        """The window, once it is half full or shows a shift, and each short window that shows a sudden shift."""
        windows = []
        if len(window.risks) >= WINDOW / 2 or Shift(self._held_out, window).clarity():
            windows.append(window)
        if len(window.risks) > WINDOW:  # one large batch, whose order need not be that of time
            return windows
        ranks = Shift(self._held_out, window).ranks
        for n in _SHORT_WINDOWS:
            rise = ranks[:, -n:].mean(axis=1) - ranks.mean(axis=1)
            standard_error = math.sqrt(1 / 12 / n)  # a uniform rank has the variance 1/12
            if rise.max() > _SUDDEN_SHIFT * standard_error:
                windows.append(window.some(slice(-n, None)))
        return windows

    def _extend_history(self) -> None:
        """Add the status as a row. If the history is full, thin its older half."""
        rows = self._history
        if len(rows) > 1 and rows[-1].images - rows[-2].images < STEP:
            rows.pop()
        alarm, accuracy, threshold, accepted = self._status
        rows.append(_HistoryRow(self._n_seen, alarm, *accuracy, threshold, accepted))
        if len(rows) > _MOST_ROWS:
            half = _MOST_ROWS // 2
            pairs = zip(rows[0:half:2], rows[1:half:2], strict=True)
            # Of each pair of rows, the one with an alarm stays.
            rows[:half] = [max(pair, key=lambda row: len(row.alarm)) for pair in pairs]

    def _summary(self) -> dict[str, str]:
        alarm, accuracy, threshold, accepted = self._status
        facts = {"images": f"{self._n_seen:,}", "alarm": alarm or "none", "threshold": f"{threshold:.3g}"}
        if self._n_seen:
            facts["accepted"] = f"{accepted:.0%}"
            facts["accuracy"] = f"{accuracy.value:.0%} ({accuracy.low:.0%} to {accuracy.high:.0%})"
        return facts


class _Alarm:
    """Three CUSUM tests (Page, 1954), one for each of `_REASONS`.

    Each test bets on every image. Its evidence is the logarithm of its winnings, held between 0 and a cap:
    evidence = clip(evidence + log(gain), 0, cap). The first two bet that an image ranks high in its predicted class,
    by risk and by unfamiliarity, with gain = 1 + stake * (rank ** power - price). The third bets on the classes that
    were predicted lately. The prices allow for the held-out images being only a sample.
    """

    def __init__(self, held_out: HeldOutRecord, n_classes: int) -> None:
        self._held_out = held_out
        counts = np.bincount(held_out.predictions, minlength=n_classes)
        # The mean and the standard deviation of a power of a uniform rank.
        payoff_mean = 1 / (_RANK_POWER + 1)
        payoff_std = math.sqrt(1 / (2 * _RANK_POWER + 1) - 1 / (_RANK_POWER + 1) ** 2)
        self._rank_price = payoff_mean + 2 * payoff_std / math.sqrt(held_out.size)
        self._class_standard_errors = payoff_std / np.sqrt(counts * held_out.size / counts.sum() + 2)
        self._class_price = 0.02 + n_classes / held_out.size
        self._usual_shares = (counts + 0.5) / (counts + 0.5).sum()

        self._recent_shares = self._usual_shares.copy()
        self._evidence = np.zeros(3)
        self._is_raised = np.zeros(3, bool)

    def update(self, batch: RiskScores) -> str:
        """Take in a batch, and return the reasons for an alarm at its end, or "".

        A batch that is larger than a window is shuffled first, since a folder's order puts similar images together,
        which would look like a shift. An alarm at any point after its first window then counts too.
        """
        if len(batch.risks) > WINDOW:
            batch = batch.some(np.random.default_rng(0).permutation(len(batch.risks)))
        payoffs = Shift(self._held_out, batch).ranks.T ** _RANK_POWER - self._rank_price
        was_raised = np.zeros(3, bool)
        for row, (predicted, payoff) in enumerate(zip(batch.predictions, payoffs, strict=True)):
            self._bet(predicted, payoff)
            if row >= WINDOW:
                was_raised |= self._is_raised
        return " ".join(compress(_REASONS, was_raised | self._is_raised))

    def _bet(self, predicted: int, payoff: np.ndarray) -> None:
        """Update the three tests with one image. `payoff` is (2,), for its risk and its unfamiliarity."""
        class_gain = 0.1 + 0.9 * self._recent_shares[predicted] / self._usual_shares[predicted]
        self._recent_shares *= 1 - 1 / _CLASS_MEMORY
        self._recent_shares[predicted] += 1 / _CLASS_MEMORY
        if self._is_raised[2]:
            # A few classes fill the stream, so the ranks rest on the few held-out images of those classes.
            payoff = payoff - 1.5 * self._class_standard_errors[predicted]
        log_gains = np.append(np.log1p(_STAKE * payoff.clip(-0.8)), math.log(class_gain) - self._class_price)
        self._evidence = (self._evidence + log_gains).clip(0, _MAX_EVIDENCE)
        self._is_raised = self._evidence > np.where(self._is_raised, _ALARM_ENDS, _ALARM_STARTS)


def replayed(watch: Watch, before: pd.DataFrame, stream: pd.DataFrame) -> tuple[np.ndarray, int | None]:
    """Give a new watch the scores `before`, and then those of `stream`, `STEP` rows at a time.

    Returns:
        Which rows of the stream were accepted, and after how many of them an alarm was first raised, if one was.
    """
    watch.add(before)
    accepted: list[bool] = []
    first_alarm = None
    for start in range(0, len(stream), STEP):
        accepted.extend(watch.add(stream.iloc[start : start + STEP]).accepted)
        if first_alarm is None and watch.status().alarm:
            first_alarm = len(accepted)
    return np.array(accepted, bool), first_alarm

"""A watch on a stream of predictions: a threshold that follows it, and an alarm."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import lock_for_a_module
from neuroprofile.detectors.error_model.regression import MIN_RISK
from neuroprofile.detectors.shift import Accuracy, HeldOutRecord, RiskScores
from neuroprofile.display import Summarised
from neuroprofile.serving.score_log import read_score_log

WINDOW, STEP = 200, 25
# Shorter windows, which count when their ranks lie this many standard errors above the whole one's.
_RECENT, _SUDDEN = (STEP, 3 * STEP), 2.5
_ONE_AT_A_TIME = lock_for_a_module()
_MOST_ROWS = 1000  # of the history
# Each of three tests may ring by chance once in 600,000 images: together, in 5% of streams of 10,000.
_RINGS = math.log(3 * 10_000 / 0.05)
# An alarm ends when its evidence, which is capped, has fallen this far. So a long one ends as soon as a short one.
_CAP, _ENDS = _RINGS + 1, _RINGS - 4
_POWER, _BET = 6, 1.2  # the payoff is a power of the rank, since errors gather at the top
_MEMORY = 100  # images, for the classes that were predicted lately
_REASONS = "Risks have risen.", "The inputs are unfamiliar.", "The predicted classes' shares have moved."


class Status(NamedTuple):
    """`alarm` is "" or its reasons. `accuracy` and the share `accepted` are those of the last 200 images or so."""

    alarm: str
    accuracy: Accuracy
    threshold: float
    accepted: float


class Watch(Summarised):
    """Keeps the errors among accepted predictions near `max_error` when the images change. Any thread may call it.

    Made by `Audit.watch`. It needs no labels, keeps no image, and its memory does not grow.
    """

    def __init__(
        self, baseline: HeldOutRecord, max_error: float, tested: Any, score: Callable[..., pd.DataFrame]
    ) -> None:
        self.max_error, self._baseline, self._score = max_error, baseline, score
        self._alarm = _Alarm(baseline, len(tested))
        self._fixed, self._n_classes = baseline.threshold(max_error), len(tested)
        # A class without test images gets no risk. Such predictions count as they did on the held-out images.
        untested = baseline.risks[~np.asarray(tested)[baseline.predictions]]
        self._stand_in = float(untested.mean()) if len(untested) else 0.5
        self._window, self._accepted = (
            RiskScores(np.empty(0), np.empty(0), np.empty(0, int)),
            np.empty(0, bool),
        )
        self._status = Status("", Accuracy(math.nan, 0.0, 1.0), self._fixed, math.nan)
        self._seen, self._rows = 0, list[tuple[Any, ...]]()

    def score(self, images: Any, **options: Any) -> pd.DataFrame:
        """The table of `Audit.score`, with the column `accepted`."""
        return self.add(self._score(images, **options))

    def add(self, scores: Any) -> pd.DataFrame:
        """The same from logged scores: a table, a dict or records with risk, unfamiliarity and prediction."""
        table = read_score_log(scores, self._n_classes)
        risks = table.risk.to_numpy(float)
        known = np.nan_to_num(risks, nan=self._stand_in).clip(MIN_RISK, 1 - MIN_RISK)
        batch = RiskScores(known, table.unfamiliarity.to_numpy(float), table.prediction.to_numpy(int))
        with _ONE_AT_A_TIME:
            return table.assign(accepted=self._judge(batch, risks) if len(table) else np.empty(0, bool))

    def status(self) -> Status:
        return self._status

    @property
    def history(self) -> pd.DataFrame:
        """The status after every 25 images or more. Of a long stream, ever fewer of the older rows are kept."""
        with _ONE_AT_A_TIME:
            columns = ["images", "alarm", "accuracy", "low", "high", "threshold", "accepted"]
            return pd.DataFrame(self._rows, columns=columns)

    def _judge(self, batch: RiskScores, risks: np.ndarray) -> np.ndarray:
        recent = slice(-max(WINDOW, len(risks)), None)
        window = RiskScores.joined([self._window, batch]).some(recent)
        following = [self._baseline.following(view, self.max_error) for view in self._views(window)]
        threshold = min([self._fixed, *following])
        is_usual = batch.unfamiliarity <= self._baseline.most_unfamiliar(window)
        accepted = np.append(self._accepted, (risks <= threshold) & is_usual)[recent]
        alarm, accuracy = self._alarm.after(batch), self._baseline.accuracy(window)
        self._status = Status(alarm, accuracy, threshold, float(accepted.mean()))
        last = np.arange(len(accepted))[-WINDOW:]  # a copy, so that a large call is let go
        self._window, self._accepted, self._seen = window.some(last), accepted[last], self._seen + len(risks)
        if len(self._rows) > 1 and self._rows[-1][0] - self._rows[-2][0] < STEP:
            self._rows.pop()
        self._rows.append((self._seen, alarm, *accuracy, *self._status[2:]))
        if len(self._rows) > _MOST_ROWS:
            pairs = zip(*[iter(self._rows[: _MOST_ROWS // 2])] * 2, strict=True)
            # Of each pair, the one with an alarm stays.
            self._rows[: _MOST_ROWS // 2] = [max(x, key=lambda row: len(row[1])) for x in pairs]
        return accepted[-len(risks) :]

    def _views(self, window: RiskScores) -> list[RiskScores]:
        """The window, once it says more than chance would, and its end if that shows a sudden shift."""
        views = [window] if len(window.risks) >= WINDOW / 2 or self._baseline.shift(window) else []
        ranks = self._baseline.ranks(window)
        for n in _RECENT if len(window.risks) <= WINDOW else ():
            if (ranks[:, -n:].mean(axis=1) - ranks.mean(axis=1)).max() > _SUDDEN * math.sqrt(1 / 12 / n):
                views.append(window.some(slice(-n, None)))
        return views

    def _summary(self) -> dict[str, str]:
        alarm, (value, low, high), threshold, accepted = self._status
        facts = {"images": f"{self._seen:,}", "alarm": alarm or "none", "threshold": f"{threshold:.3g}"}
        shares = {"accepted": f"{accepted:.0%}", "accuracy": f"{value:.0%} ({low:.0%} to {high:.0%})"}
        return facts | (shares if self._seen else {})


class _Alarm:
    """Three CUSUM tests by betting. Each stakes on every image, and rings when its winnings are beyond chance.

    Two bet that an image ranks high in its predicted class, by risk and by unfamiliarity. The third bets on the
    classes that were predicted lately. The odds allow for the held-out images being only a sample.
    """

    def __init__(self, baseline: HeldOutRecord, n_classes: int) -> None:
        counts, self._baseline = np.bincount(baseline.predictions, minlength=n_classes), baseline
        spread = math.sqrt(1 / (2 * _POWER + 1) - 1 / (_POWER + 1) ** 2)
        self._fair = 1 / (_POWER + 1) + 2 * spread / math.sqrt(baseline.size)
        self._in_class = spread / np.sqrt(counts * baseline.size / counts.sum() + 2)
        self._usual = (counts + 0.5) / (counts + 0.5).sum()
        self._lately, self._toll = self._usual.copy(), 0.02 + n_classes / baseline.size
        self._logs, self._ringing = np.zeros(3), np.zeros(3, bool)

    def after(self, batch: RiskScores) -> str:
        """The reasons that stand at its end. For a batch that is larger than a window, those at any point of it.

        Such a batch is shuffled first: a folder's order puts like with like, which would pass for a shift.
        """
        if len(batch.risks) > WINDOW:
            batch = batch.some(np.random.default_rng(0).permutation(len(batch.risks)))
        payoffs = self._baseline.ranks(batch).T ** _POWER - self._fair
        rang = np.zeros(3, bool)
        for row, (k, payoff) in enumerate(zip(batch.predictions, payoffs, strict=True)):
            by_class = math.log(0.1 + 0.9 * self._lately[k] / self._usual[k]) - self._toll
            self._lately *= 1 - 1 / _MEMORY
            self._lately[k] += 1 / _MEMORY
            # While a few classes fill the stream, their own few held-out images are all that there is to go by.
            gains = np.log1p(_BET * (payoff - self._ringing[2] * 1.5 * self._in_class[k]).clip(-0.8))
            self._logs = (self._logs + np.append(gains, by_class)).clip(0, _CAP)
            self._ringing = self._logs > np.where(self._ringing, _ENDS, _RINGS)
            rang |= self._ringing & (row >= WINDOW)
        return " ".join(reason for reason, on in zip(_REASONS, rang | self._ringing, strict=True) if on)


def replayed(watch: Watch, before: pd.DataFrame, stream: pd.DataFrame) -> tuple[np.ndarray, int | None]:
    """What a new watch accepts of a `stream` that follows the scores `before`, and when its alarm first rings."""
    watch.add(before)
    accepted, rung = [], None
    for start in range(0, len(stream), STEP):
        accepted += [*watch.add(stream.iloc[start : start + STEP]).accepted]
        rung = rung or (len(accepted) if watch.status().alarm else None)
    return np.array(accepted, bool), rung

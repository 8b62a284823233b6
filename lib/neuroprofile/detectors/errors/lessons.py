"""Fitting the opinions and the learner, so that no example is judged by a rule that has seen its source."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from neuroprofile.changes.sampling import UNCHANGED
from neuroprofile.detectors.errors.examples import Examples
from neuroprofile.detectors.errors.learner import Learner
from neuroprofile.detectors.errors.opinions import Opinions, Sums, odds_against
from neuroprofile.detectors.errors.reading import Reading

FOLDS = 4
# Copies of one image are far from independent: together they weigh at most this many examples.
_WEIGHT_OF_A_SOURCE, UNCHANGED_SHARE = 5, 0.25
# Columns of `evidence`: the plain confidence, how many use only logits, and the first of those that use none.
CONFIDENCE, FROM_LOGITS, FROM_LAYERS = 1, 5, 6


def evidence(own: Reading, views: Sequence[Reading], opinions: Opinions) -> np.ndarray:
    """A row for each input: what the logits say, averaged over the views and alone, and then the opinions."""
    predictions, mean = own.logits.argmax(axis=1), Reading.mean([own, *views])
    from_logits = [odds_against(logits, predictions) for logits in (mean.logits, own.logits, mean.logits / 3)]
    sizes = [mean.logits.std(axis=1), mean.logits[np.arange(len(predictions)), predictions]]
    return np.column_stack([*from_logits, *sizes, opinions.of(mean, predictions)])


def oddness(columns: np.ndarray) -> np.ndarray:
    """(inputs, layers): the columns of `evidence` that hold each layer's distance to its nearest class."""
    return np.hsplit(columns[:, FROM_LAYERS + 1 :], 2)[0]


class Lessons:
    """Training images shape the opinions only: the model is too seldom wrong on them to teach the risk."""

    def __init__(self, held: Examples, train: Examples | None, views: Sequence[str], seed: int) -> None:
        self.held, self.train = held, train
        self._own, self._views = held.reading(), [held.reading(view) for view in views]
        self.wrong = self._own.logits.argmax(axis=1) != held.labels
        self.unchanged = held.families == UNCHANGED
        self._folds = (np.random.default_rng(seed).permutation(held.n_sources) % FOLDS)[held.sources]
        self._widths = [len(sketch.centre) for sketch in held.viewer.sketches]
        self._by_fold = [Sums.of(held, self._folds == fold) for fold in range(FOLDS)]

    def opinions(self) -> Opinions:
        return Opinions.fit(self._total, self._widths)

    def evidence(self, without: str | None = None) -> np.ndarray:
        """For every held-out example, from opinions that saw neither its fold nor the family `without`."""
        total, left_out = self._total.minus(self._sums(without)), self.held.families == without
        parts, order = [], []
        for fold, sums in enumerate(self._by_fold):
            rows = self._folds == fold
            opinions = Opinions.fit(total.minus(sums).plus(Sums.of(self.held, rows & left_out)), self._widths)
            parts.append(evidence(self._own.some(rows), [view.some(rows) for view in self._views], opinions))
            order.append(np.flatnonzero(rows))
        return np.vstack(parts)[np.argsort(np.concatenate(order))]

    def learner(self, columns: np.ndarray, rows: np.ndarray) -> Learner:
        """Fitted on some examples, among which the unchanged ones count for a fair share however few they are."""
        unchanged = self.unchanged[rows]
        counts = np.where(
            unchanged,
            max(1, UNCHANGED_SHARE / (1 - UNCHANGED_SHARE) * (~unchanged).sum() / unchanged.sum()),
            1.0,
        )
        counts *= min(len(counts), _WEIGHT_OF_A_SOURCE * unchanged.sum()) / counts.sum()
        return Learner.fit(columns[rows], self.wrong[rows], counts)

    def unseen_risk(self, columns: np.ndarray, learn_from: np.ndarray) -> np.ndarray:
        """For every example, from a learner fitted on those of `learn_from` that are in other folds."""
        risk = np.empty(len(columns))
        for fold in range(FOLDS):
            rows = self._folds == fold
            risk[rows] = self.learner(columns, learn_from & ~rows).risk(columns[rows])
        return risk

    def left_out_in_turn(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each family, which examples are its own, and every example's evidence without it."""
        for family in dict.fromkeys(self.held.families[~self.unchanged].tolist()):
            yield self.held.families == family, self.evidence(without=family)

    @cached_property
    def _total(self) -> Sums:
        total = Sums(*map(sum, zip(*self._by_fold, strict=True)))  # type: ignore[arg-type]
        return total.plus(Sums.of(self.train, np.ones(len(self.train.labels), bool))) if self.train else total

    def _sums(self, family: str | None) -> Sums:
        sums = Sums.of(self.held, self.held.families == family)
        return sums.plus(Sums.of(self.train, self.train.families == family)) if self.train else sums

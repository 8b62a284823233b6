"""Labelled examples of failure: images and changed copies of them, each traced when first needed."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from neuroprofile.arrays import Rows, child_seed, end_to_end, evenly
from neuroprofile.changes.copies import at_random
from neuroprofile.changes.families import Family
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.features import AS_GIVEN, Opinions, Reading, Sums, Viewer, odds_against
from neuroprofile.stats.robustness import UNCHANGED

_COPIES_OF_AN_IMAGE = 4  # in one family, at most
_TRIAL_SIZE = 1000


class Examples:
    """Every image of `split`, and then `size` changed copies for each family.

    `sources`, `labels` and `families` have an entry for each. A source is the row of the unchanged example.
    `images` has them all, even after `without`.
    """

    def __init__(
        self,
        viewer: Viewer,
        split: Split,
        families: Mapping[str, Family],
        size: int,
        seed: int,
        description: str | None = None,
    ) -> None:
        sources, images = {UNCHANGED: np.arange(len(split))}, [split.images]
        for name, family in families.items():
            count = min(size, _COPIES_OF_AN_IMAGE * len(split))
            sources[name], changed = at_random(split, family, count, viewer.fill, child_seed(seed, name))
            images.append(changed)
        self.sources = np.concatenate(list(sources.values()))
        self.labels = split.labels[self.sources]
        self.families = np.repeat(list(sources), [*map(len, sources.values())])
        self.viewer, self.n_sources, self.images = viewer, len(split), end_to_end(images)
        self._description, self._kept = description, np.ones(len(self.sources), bool)
        self._trial = np.isin(
            np.arange(len(self._kept)), evenly(range(len(self._kept)), min(size, _TRIAL_SIZE))
        )
        self._readings: dict[str, Reading] = {}
        self._tried: dict[str, np.ndarray] = {}

    def without(self, family: str) -> "Examples":
        """The others, which share their traces with these."""
        other, staying = copy.copy(self), self.families != family
        other.sources, other.labels = self.sources[staying], self.labels[staying]
        other.families, other._kept = self.families[staying], self._kept.copy()
        other._kept[self._kept] = staying
        return other

    def reading(self, view: str = AS_GIVEN) -> Reading:
        if view not in self._readings:
            description = self._description and f"{self._description}, {view}"
            self._readings[view] = self.viewer.read(self.images, view, description)
        return self._readings[view].some(slice(None) if self._kept.all() else self._kept)

    def trial_logits(self, view: str) -> np.ndarray:
        """Of a sample that is enough to choose views on, and whose labels are `trial_labels`."""
        if view == AS_GIVEN:
            return self.reading().logits[self._trial[self._kept]]
        if view not in self._tried:
            self._tried[view] = self.viewer.read(Rows(self.images, np.flatnonzero(self._trial)), view).logits
        return self._tried[view][self._kept[self._trial]]

    @property
    def trial_labels(self) -> np.ndarray:
        return self.labels[self._trial[self._kept]]


# The precision of the prior: on the constant and the first column, and on each standardised other column.
_LOOSE, _FIRM = 0.2, 10.0
_SURE = 1e-12  # no risk is 0 or 1


class Learner(NamedTuple):
    """The risk's log odds are `weights[0]`, plus the other weights times the first so many columns."""

    weights: np.ndarray

    @classmethod
    def fit(cls, columns: np.ndarray, wrong: np.ndarray, counts: np.ndarray) -> "Learner":
        """`columns[:, 0]` are the model's own log odds of an error. A row weighs as much as `counts` says.

        The prior gives an answer even without a single error to learn from.
        """
        if columns.shape[1] == 1:
            # Imaginary ties, half of them wrong. Without errors, nothing else says that doubt matters.
            columns, wrong = np.vstack([columns, [[0], [0]]]), np.append(wrong, [True, False])
            counts = np.append(counts, [1, 1])
        centre, spread = columns.mean(axis=0), np.maximum(columns.std(axis=0), 1e-3)
        design = np.column_stack([np.ones(len(columns)), (columns - centre) / spread])
        prior, precision = np.zeros(design.shape[1]), np.full(design.shape[1], _FIRM)
        prior[:2], precision[:2] = (
            (centre[0], spread[0]),
            _LOOSE / np.maximum(1, [centre[0] ** 2, spread[0] ** 2]),
        )

        def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
            odds, pull = design @ weights, precision * (weights - prior)
            loss = counts @ (np.logaddexp(0, odds) - wrong * odds) + pull @ (weights - prior) / 2
            return loss, design.T @ (counts * (expit(odds) - wrong)) + pull

        def curvature(weights: np.ndarray) -> np.ndarray:
            risk = expit(design @ weights)
            return (design.T * (counts * risk * (1 - risk))) @ design + np.diag(precision)

        found = minimize(cost, np.zeros(len(prior)), jac=True, hess=curvature, method="trust-exact").x
        if len(found) == 2:
            found[1] = max(found[1], 1e-3)  # a calibration keeps the order
        return cls(np.append(found[0] - found[1:] @ (centre / spread), found[1:] / spread))

    def risk(self, columns: np.ndarray) -> np.ndarray:
        odds = self.weights[0] + columns[:, : len(self.weights) - 1] @ self.weights[1:]
        return expit(odds).clip(_SURE, 1 - _SURE)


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

"""Fitting and validating an error model, so that no example is judged by a rule that has seen its source image."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import scipy
from scipy.special import expit, log_softmax

from neuroprofile.arrays import Rows, as_many_as_fit, child_seed, end_to_end, evenly
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.families import Family
from neuroprofile.changes.photometric import without_content
from neuroprofile.data.dataset import Split, pixel_range_of
from neuroprofile.detectors import features
from neuroprofile.detectors.features import AS_GIVEN, CONFIDENCE, Extractor, Features, Gaussians, Probes
from neuroprofile.detectors.shift import FEWEST_WRONG, Baseline, Evidence
from neuroprofile.stats.detection import auroc
from neuroprofile.stats.robustness import UNCHANGED

Traced = Mapping[str, Copies]  # by family, with their traces

FOLDS, _COPIES_OF_AN_IMAGE, _MOST_ON_TRIAL = 4, 4, 1000
_VALIDATION_COLUMNS = ["change", "n", "wrong", "mean_risk", "auroc", "confidence_auroc"]
# Copies of one image are far from independent: together they weigh at most this many examples.
_WEIGHT_OF_A_SOURCE, _UNCHANGED_SHARE = 5, 0.25
# The probes' ridge, as a share of the variance: this much for each feature per source image, and at least the floor.
_RIDGE, _RIDGE_FLOOR = 0.1, 1e-3
# The precision of the regression's prior: on the constant and the first column, and on each standardised other.
_LOOSE, _FIRM = 0.2, 10.0
# The most made strangers and their most pixel values, and what the examples weigh beside them.
_STRANGERS, _BESIDE_STRANGERS = (200, 10_000_000), 4000
_USUAL_ODDS = -7.0  # of being a stranger, as a logarithm: 95% of usual images stay under this


class Examples:
    """Images and changed copies of them, in named sets of which the unchanged images come first.

    `sources`, `labels`, `families` and `strengths` have an entry for each. A source is the row of the unchanged
    example. `trial` marks a sample that is enough to choose views on. No example is traced twice in one view.
    """

    def __init__(
        self, extractor: Extractor, labels: np.ndarray, sets: Sequence[tuple[str, Copies]], trial_size: int
    ) -> None:
        self.extractor, self.n_sources = extractor, len(labels)
        self.groups = np.arange(len(labels))  # of the sources, numbered from 0. No fold parts one
        self.sources = np.concatenate([copies.places for _, copies in sets])
        self.labels = labels[self.sources]
        self.families = np.concatenate([np.full(len(copies.places), name) for name, copies in sets])
        self.strengths = np.concatenate([copies.changes.strength.abs() for _, copies in sets])
        self.images = end_to_end([copies.images for _, copies in sets])
        self.originals = sets[0][1].images
        self.trial = np.isin(np.arange(len(self.labels)), evenly(range(len(self.labels)), trial_size))
        own = [extractor.of_trace(x.trace) if x.trace else extractor.of_images(x.images) for _, x in sets]
        self._features, self._tried = {AS_GIVEN: Features.joined(own)}, dict[str, Features]()

    def features(self, view: str = AS_GIVEN) -> Features:
        if view not in self._features:
            rest = np.flatnonzero(~self.trial)
            parts = [self.on_trial(view), *(self._traced(rest, view) for _ in rest[:1])]
            order = np.argsort(np.concatenate([np.flatnonzero(self.trial), rest]))
            self._features[view] = Features.joined(parts).some(order)
        return self._features[view]

    def on_trial(self, view: str) -> Features:
        if view in self._features:
            return self._features[view].some(self.trial)
        if view not in self._tried:
            self._tried[view] = self._traced(np.flatnonzero(self.trial), view)
        return self._tried[view]

    def _traced(self, rows: np.ndarray, view: str) -> Features:
        return self.extractor.of_images(Rows(self.images, rows), view)


def with_copies(
    extractor: Extractor, split: Split, families: Mapping[str, Family], size: int, seed: int, known: Traced
) -> Examples:
    """The images of `split`, and `size` copies for each family: those `known`, and then as many as are lacking."""
    sets = [(UNCHANGED, known.get(UNCHANGED) or Copies.unchanged(split))]
    count = min(size, _COPIES_OF_AN_IMAGE * len(split))
    for name, family in families.items():
        if rows := evenly(range(len(known[name].places)), count) if name in known else []:
            sets.append((name, known[name].some(np.array(rows))))
        if lacking := count - len(rows):
            sets.append((name, Copies.drawn(split, family, lacking, extractor.fill, child_seed(seed, name))))
    return Examples(extractor, split.labels, sets, min(size, _MOST_ON_TRIAL))


class Fitted(NamedTuple):
    """All that an error model has learnt. `fallback` is why the risk is only calibrated confidence, or empty.

    `weights` give the chance of an error, and `strangers` that of an image of no class. `usual` is the mean and
    deviation of the profile's distance on the held-out images.
    """

    extractor: Extractor
    views: list[str]
    probes: Probes
    weights: np.ndarray
    strangers: np.ndarray
    usual: np.ndarray
    baseline: Baseline
    validation: pd.DataFrame
    fallback: str

    def evidence(self, columns: np.ndarray, predictions: np.ndarray) -> Evidence:
        """From the `predictors` of some images."""
        risks = features.logistic_risk(self.weights, columns)
        if self.strangers.size:
            risks = features.either(risks, features.logistic_risk(self.strangers, columns))
        unfamiliarity = (features.profile_distances(columns) - self.usual[0]) / self.usual[1]
        return Evidence(risks, unfamiliarity, predictions)


def fit_and_validate(held: Examples, train: Examples | None, most_views: int, seed: int) -> Fitted:
    """Each family is judged by a fit without it. A risk that does not beat confidence there gives way to that."""
    views = _helpful_views(held, most_views)
    folds, names = CrossFit(held, train, views, seed), list(dict.fromkeys(held.families.tolist()))
    columns, learn_from = folds.predictors(), np.ones(len(held.labels), bool)
    risks = folds.unseen_risk(columns, learn_from)
    for name in names[1:]:
        rows = held.families == name
        risks[rows] = folds.unseen_risk(folds.predictors(without=name), ~rows)[rows]
    table, wrong = [], folds.wrong
    for name, rows in ((name, held.families == name) for name in names):
        aurocs = [auroc(each[rows & ~wrong], each[rows & wrong]) for each in (risks, columns[:, CONFIDENCE])]
        table.append((name, int(rows.sum()), wrong[rows].mean(), risks[rows].mean(), *aurocs))
    validation = pd.DataFrame(table, columns=_VALIDATION_COLUMNS)
    learnt = columns
    if fallback := _why_fall_back(validation, len(np.unique(held.sources[wrong]))):
        views, learnt, learn_from = [], columns[:, [CONFIDENCE]], folds.unchanged
        risks, folds = folds.unseen_risk(learnt, learn_from), CrossFit(held, train, [], seed)
        columns = folds.predictors()
    probes, (pixels, shape) = folds.probes(), (pixel_range_of(held.originals), held.images.shape[1:])
    made = without_content(shape, as_many_as_fit(shape, *_STRANGERS), pixels, seed)
    own, *seen = (held.extractor.of_images(made, view) for view in (AS_GIVEN, *views))
    strangers, chances = folds.strangers(columns, features.predictors(own, seen, probes))
    distances = features.profile_distances(columns)
    usual = np.array([distances[folds.unchanged].mean(), max(distances[folds.unchanged].std(), 1e-6)])
    evidence = Evidence(features.either(risks, chances), (distances - usual[0]) / usual[1], folds.predictions)
    mildest_first = np.argsort(held.strengths, kind="stable")
    families = [mildest_first[held.families[mildest_first] == name] for name in names[1:]]
    rules = probes, folds.weights(learnt, learn_from), strangers, usual
    baseline = Baseline.fit(evidence, wrong, families, held.groups)
    return Fitted(held.extractor, views, *rules, baseline, validation, fallback)


class Moments(NamedTuple):
    """The sums that probes are fitted from, so that leaving examples out is a subtraction.

    A drift is the logits of an example's source, less its own.
    """

    counts: np.ndarray
    by_class: np.ndarray
    squares: np.ndarray
    drifts: np.ndarray
    by_drift: np.ndarray
    unchanged_counts: np.ndarray
    unchanged_by_class: np.ndarray
    unchanged_squares: np.ndarray

    @classmethod
    def of(cls, examples: Examples, chosen: np.ndarray) -> Self:
        logits, layers = examples.features()
        x, labels, unchanged = layers[chosen], examples.labels[chosen], examples.families[chosen] == UNCHANGED
        drifts, n_classes = logits[examples.sources[chosen]] - logits[chosen], logits.shape[1]

        def sums(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            members = scipy.sparse.eye_array(n_classes, dtype=x.dtype, format="csr")[y].T
            return np.bincount(y, minlength=n_classes), (members @ x).astype(float), (x.T @ x).astype(float)

        of_drifts = drifts.sum(axis=0, dtype=float), (x.T @ drifts).astype(float)
        return cls(*sums(x, labels), *of_drifts, *sums(x[unchanged], labels[unchanged]))

    def plus(self, other: "Moments") -> "Moments":
        return Moments(*map(np.add, self, other))

    def minus(self, other: "Moments") -> "Moments":
        return Moments(*map(np.subtract, self, other))

    def probes(self, widths: Sequence[int]) -> Probes:
        n, n_sources = max(1, self.counts.sum()), max(1, self.unchanged_counts.sum())
        centre, drift = self.by_class.sum(axis=0) / n, self.drifts / n
        covariance = self.squares / n - np.outer(centre, centre)

        def share(width: int) -> float:
            return _RIDGE_FLOOR + _RIDGE * width / n_sources

        # A layer's variances are about 1. The constant holds a channel that is silent in every example.
        ridge = np.diag(share(len(centre)) * (np.diag(covariance).clip(0) + 0.05))
        solve = partial(scipy.linalg.solve, assume_a="sym")
        repair = solve(covariance + ridge, self.by_drift / n - np.outer(centre, drift))
        means = (self.by_class + centre) / (self.counts + 1)[:, None] - centre
        lda = solve(covariance - (means.T * self.counts / n) @ means + ridge, means.T)
        counts, sums, squares = self[-3:]
        gaussians = [
            Gaussians.fit(counts, sums[:, part], squares[part, part], np.full(width, share(width)))
            for part, width in zip(features.columns_of(widths), widths, strict=True)
        ]
        rules = (repair, drift - centre @ repair), (lda, -((means / 2 + centre) * lda.T).sum(axis=1))
        return Probes._make([*(np.vstack(rule, dtype=np.float32) for rule in rules), gaussians])


class CrossFit:
    """The held-out examples in folds, by source image.

    Training images shape the probes only: the network is too seldom wrong on them to teach the risk.
    """

    def __init__(self, held: Examples, train: Examples | None, views: Sequence[str], seed: int) -> None:
        self._held, self._examples = held, [held, train] if train else [held]
        self._own, self._views = held.features(), [held.features(view) for view in views]
        self.predictions = self._own.logits.argmax(axis=1)
        self.wrong = self.predictions != held.labels
        self.unchanged = held.families == UNCHANGED
        of_groups = np.random.default_rng(seed).permutation(held.groups.max() + 1) % FOLDS
        numbers = of_groups[held.groups[held.sources]]
        self._folds = [numbers == fold for fold in np.unique(numbers)]
        self._widths = [len(each.centre) for each in held.extractor.embeddings]
        self._by_fold = [Moments.of(held, rows) for rows in self._folds]
        of_training = [Moments.of(train, np.ones(len(train.labels), bool))] if train else []
        self._total = reduce(Moments.plus, self._by_fold + of_training)

    def probes(self) -> Probes:
        return self._total.probes(self._widths)

    def predictors(self, without: str | None = None) -> np.ndarray:
        """For every held-out example, from probes that saw neither its fold nor the family `without`."""
        family = reduce(Moments.plus, (Moments.of(each, each.families == without) for each in self._examples))
        total, left_out, parts = self._total.minus(family), self._held.families == without, []
        for rows, moments in zip(self._folds, self._by_fold, strict=True):
            probes = total.minus(moments).plus(Moments.of(self._held, rows & left_out)).probes(self._widths)
            views = [view.some(rows) for view in self._views]
            parts.append(features.predictors(self._own.some(rows), views, probes))
        return np.vstack(parts)[np.argsort(np.concatenate([*map(np.flatnonzero, self._folds)]))]

    def weights(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Fitted on some examples, among which the unchanged ones count for a fair share however few they are."""
        unchanged = self.unchanged[rows]
        fair = _UNCHANGED_SHARE / (1 - _UNCHANGED_SHARE) * (~unchanged).sum() / unchanged.sum()
        counts = np.where(unchanged, max(1, fair), 1.0)
        counts *= min(len(counts), _WEIGHT_OF_A_SOURCE * unchanged.sum()) / counts.sum()
        return fit_logistic(columns[rows], self.wrong[rows], counts)

    def unseen_risk(self, columns: np.ndarray, learn_from: np.ndarray) -> np.ndarray:
        """For every example, from weights fitted on those of `learn_from` that are in other folds."""
        risk = np.empty(len(columns))
        for rows in self._folds:
            risk[rows] = features.logistic_risk(self.weights(columns, learn_from & ~rows), columns[rows])
        return risk

    def strangers(self, columns: np.ndarray, made: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights that tell the predictors of `made` strangers from the examples', and each example's chance
        by a fit without its fold."""
        from sklearn.linear_model import LogisticRegression  # here, since it is slow to import

        centre, spread = columns.mean(axis=0), np.vstack([columns, made]).std(axis=0) + 1e-3

        def weights(rows: np.ndarray) -> np.ndarray:
            is_made = np.arange(rows.sum() + len(made)) >= rows.sum()
            counts = np.where(is_made, _STRANGERS[0] / len(made), _BESIDE_STRANGERS / rows.sum())
            design = (np.vstack([columns[rows], made]) - centre) / spread
            fit = LogisticRegression(solver="newton-cholesky").fit(design, is_made, counts)
            return np.append(fit.intercept_ - fit.coef_[0] @ (centre / spread), fit.coef_[0] / spread)

        odds = np.zeros(len(columns))
        for rows in self._folds:
            own = weights(~rows)
            odds[rows] = own[0] + columns[rows] @ own[1:]
        # Where strangers hardly stand out, this keeps their chance from drowning the risks of usual images.
        sharpness = max(1, _USUAL_ODDS / min(np.quantile(odds[self.unchanged], 0.95), -1))
        return sharpness * weights(np.ones(len(columns), bool)), expit(sharpness * odds)


def fit_logistic(columns: np.ndarray, wrong: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The weights of `logistic_risk`. A row weighs as much as `counts` says.

    The prior is `columns[:, 0]`, the network's own log odds of an error, so it takes good evidence to leave that,
    and there is an answer even without a single error to learn from.
    """
    if columns.shape[1] == 1:
        # Imaginary ties, half of them wrong. Without errors, nothing else says that doubt matters.
        columns, wrong = np.vstack([columns, [[0], [0]]]), np.append(wrong, [True, False])
        counts = np.append(counts, [1, 1])
    centre, spread = columns.mean(axis=0), np.maximum(columns.std(axis=0), 1e-3)
    design = np.column_stack([np.ones(len(columns)), (columns - centre) / spread])
    prior, precision = np.zeros(design.shape[1]), np.full(design.shape[1], _FIRM)
    prior[:2] = centre[0], spread[0]
    precision[:2] = _LOOSE / np.maximum(1, prior[:2] ** 2)

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, pull = design @ weights, precision * (weights - prior)
        loss = counts @ (np.logaddexp(0, odds) - wrong * odds) + pull @ (weights - prior) / 2
        return loss, design.T @ (counts * (expit(odds) - wrong)) + pull

    def curvature(weights: np.ndarray) -> np.ndarray:
        risk = expit(design @ weights)
        return (design.T * (counts * risk * (1 - risk))) @ design + np.diag(precision)

    found = scipy.optimize.minimize(cost, 0 * prior, jac=True, hess=curvature, method="trust-exact").x
    if len(found) == 2:
        found[1] = max(found[1], 1e-3)  # a calibration keeps the order
    return np.append(found[0] - found[1:] @ (centre / spread), found[1:] / spread)


def _helpful_views(held: Examples, most: int) -> list[str]:
    """One after another, the view whose logits most improve the average, for as long as one does."""
    chosen, labels = [AS_GIVEN], held.labels[held.trial]
    while len(chosen) <= most:
        total = np.sum([held.on_trial(name).logits for name in chosen], axis=0)
        others = (name for name in features.VIEWS if name not in chosen)
        losses = {name: _loss(total + held.on_trial(name).logits, labels) for name in others}
        if not losses or min(losses.values()) >= _loss(total, labels):
            break
        chosen.append(min(losses, key=losses.__getitem__))
    return chosen[1:]


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Cross-entropy at the best temperature, so that a view earns nothing by only softening the logits."""
    logits = logits / (logits.std(axis=1).mean() or 1)

    def at(sharpness: float) -> float:
        return float(-log_softmax(logits * np.exp(sharpness), axis=1)[np.arange(len(labels)), labels].mean())

    return float(scipy.optimize.minimize_scalar(at, bounds=(-3, 4), options={"xatol": 0.02}).fun)


def _why_fall_back(validation: pd.DataFrame, n_wrong: int) -> str:
    gains = validation.auroc - validation.confidence_auroc
    if n_wrong < FEWEST_WRONG:
        return f"Only {n_wrong} of the held-out images are ever wrong, changed or not"
    if gains.isna().all():
        return "No family has both right and wrong predictions"
    # An AUROC from few errors, or few right answers, counts for little.
    weights = validation.n * validation.wrong * (1 - validation.wrong)
    weights[0] = min(weights[0], _UNCHANGED_SHARE * weights.sum())
    gain = (gains * weights).sum() / weights.sum()
    return "" if gain > 0 else f"In validation its AUROC was {-gain:.3f} under that of the model's confidence"

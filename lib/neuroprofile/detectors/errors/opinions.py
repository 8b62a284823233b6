"""What the layers say of a prediction, by three linear rules that are fitted from sums over examples."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve

from neuroprofile.arrays import batches
from neuroprofile.changes.sampling import UNCHANGED
from neuroprofile.detectors.errors.examples import Examples
from neuroprofile.detectors.errors.reading import Reading
from neuroprofile.detectors.layer_gaussians import Gaussians, class_sums

# A ridge, as a share of the variance: this much for each feature per source image, and at least the floor.
_RIDGE, _RIDGE_FLOOR = 0.1, 1e-3
# Stored models are scored with these two: a change needs a new format version.
_SOFTENING, _SUREST = 2.0, 30.0


class Sums(NamedTuple):
    """Sums over examples, so that leaving some out is a subtraction. A drift is the source's logits less its own."""

    counts: np.ndarray
    by_class: np.ndarray
    squares: np.ndarray
    drifts: np.ndarray
    by_drift: np.ndarray
    unchanged_counts: np.ndarray
    unchanged_by_class: np.ndarray
    unchanged_squares: np.ndarray

    @classmethod
    def of(cls, examples: Examples, chosen: np.ndarray) -> "Sums":
        logits, summaries = examples.reading()
        features, labels, n_classes = summaries[chosen], examples.labels[chosen], logits.shape[1]
        drifts = logits[examples.sources[chosen]] - logits[chosen]

        def moments(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            return np.bincount(y, minlength=n_classes), class_sums(x, y, n_classes), (x.T @ x).astype(float)

        unchanged = examples.families[chosen] == UNCHANGED
        return cls(
            *moments(features, labels),
            *(drifts.sum(axis=0, dtype=float), (features.T @ drifts).astype(float)),
            *moments(features[unchanged], labels[unchanged]),
        )

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*map(np.add, self, other))

    def minus(self, other: "Sums") -> "Sums":
        return Sums(*map(np.subtract, self, other))


class Opinions(NamedTuple):
    """`repair` and `probe` are (features + 1, classes), with the constant last.

    `repair` guesses how the logits differ from those of the unchanged image. `probe` is a classifier of its own,
    which has seen changed images. `layers` know each class's unchanged images.
    """

    repair: np.ndarray
    probe: np.ndarray
    layers: list[Gaussians]

    @classmethod
    def fit(cls, sums: Sums, widths: Sequence[int]) -> "Opinions":
        n, n_sources = max(1, sums.counts.sum()), max(1, sums.unchanged_counts.sum())
        centre, drift = sums.by_class.sum(axis=0) / n, sums.drifts / n
        covariance = sums.squares / n - np.outer(centre, centre)
        # A layer's variances are about 1. The constant holds a channel that is silent in every example.
        ridge = np.diag(
            (_RIDGE_FLOOR + _RIDGE * len(centre) / n_sources) * (np.diag(covariance).clip(0) + 0.05)
        )
        repair = solve(covariance + ridge, sums.by_drift / n - np.outer(centre, drift), assume_a="sym")

        means = (sums.by_class + centre) / (sums.counts + 1)[:, None] - centre
        probe = solve(covariance - (means.T * sums.counts / n) @ means + ridge, means.T, assume_a="sym")
        layers = [
            Gaussians.fit(
                sums.unchanged_counts,
                sums.unchanged_by_class[:, part],
                sums.unchanged_squares[part, part],
                np.full(width, _RIDGE_FLOOR + _RIDGE * width / n_sources),
            )
            for part, width in zip(_parts(widths), widths, strict=True)
        ]
        return cls(
            np.vstack([repair, drift - centre @ repair], dtype=np.float32),
            np.vstack([probe, -((means / 2 + centre) * probe.T).sum(axis=1)], dtype=np.float32),
            layers,
        )

    def of(self, reading: Reading, predictions: np.ndarray) -> np.ndarray:
        """(inputs, 2 + 2 layers): the repaired logits' and the probe's odds, each layer's distance, then margin."""
        return np.vstack(
            [self._of(reading.some(part), predictions[part]) for part in batches(reading.logits.shape)]
        )

    def _of(self, reading: Reading, predictions: np.ndarray) -> np.ndarray:
        logits, summaries = reading
        repaired, probed = (summaries @ rule[:-1] + rule[-1] for rule in (self.repair, self.probe))
        odds = [odds_against(scores / _SOFTENING, predictions) for scores in (logits + repaired, probed)]
        nearest, margins = [], []
        for layer, part in zip(
            self.layers, _parts([len(each.whitening) for each in self.layers]), strict=True
        ):
            distances = layer.distances(summaries[:, part])
            nearest.append(np.log1p(distances.min(axis=1)))
            margins.append(odds_against(-distances / 2, predictions))
        return np.column_stack([*odds, *nearest, *margins])


def odds_against(logits: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """The log odds of all other classes against the predicted one, tamed where they are extreme."""
    others, rows = logits.astype(np.float64), np.arange(len(logits))
    others[rows, predictions] = -np.inf
    top = others.max(axis=1)
    odds = top + np.log(np.exp(others - top[:, None]).sum(axis=1)) - logits[rows, predictions]
    return _SUREST * np.arcsinh(odds / _SUREST)


def _parts(widths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(np.cumsum([0, *widths]))]

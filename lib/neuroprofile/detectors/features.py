"""Views: copies of an image, so slightly changed that the model should give the same answer."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp

from neuroprofile.arrays import Array, batches, require_finite
from neuroprofile.changes.geometric import Fill, transform
from neuroprofile.detectors.cross_fitting import Examples
from neuroprofile.display import progress
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.trace import Signature, Trace, Traceable, joined


def doubt(*logits: np.ndarray) -> np.ndarray:
    """Confidence in the first array's predictions, averaged over all, as log odds against. Those never round to 1."""
    mean = logsumexp(log_softmax(np.array(logits, float), axis=2), axis=0)
    return odds_against(mean, logits[0].argmax(axis=1))


AS_GIVEN = "as given"
# Whether it is mirrored left to right, and then its steps to the right and down. Stored models name these.
VIEWS = {
    "flip and shift": (True, 1, 1),
    "flip": (True, 0, 0),
    "shift": (False, 1, 1),
    "shift back": (False, -1, -1),
    "shift across": (False, 1, -1),
}
_STEPS_PER_SIDE = 32


def viewed(images: np.ndarray, view: str, fill: Fill) -> np.ndarray:
    if view == AS_GIVEN:
        return images
    mirrored, right, down = VIEWS[view]
    images = np.ascontiguousarray(images[:, :, ::-1]) if mirrored else images
    step = max(1, round(min(images.shape[1:3]) / _STEPS_PER_SIDE))
    return transform(images, shift=(right * step, down * step), fill=fill) if right or down else images


def helpful_views(logits: Mapping[str, np.ndarray], labels: np.ndarray, most: int) -> list[str]:
    """One after another, the view whose logits most improve the average, for as long as one does."""
    chosen = [AS_GIVEN]
    while len(chosen) <= most:
        total = np.sum([logits[name] for name in chosen], axis=0)
        losses = {name: _loss(total + logits[name], labels) for name in VIEWS if name not in chosen}
        if not losses or min(losses.values()) >= _loss(total, labels):
            break
        chosen.append(min(losses, key=losses.__getitem__))
    return chosen[1:]


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Cross-entropy at the best temperature, so that a view earns nothing by only softening the logits."""
    logits = logits / (logits.std(axis=1).mean() or 1)

    def at(sharpness: float) -> float:
        return float(-log_softmax(logits * np.exp(sharpness), axis=1)[np.arange(len(labels)), labels].mean())

    return float(minimize_scalar(at, bounds=(-3, 4), options={"xatol": 0.02}).fun)


class Gaussians(NamedTuple):
    """`whitening` is (features, features), and `means` (classes, features), already whitened."""

    whitening: np.ndarray
    means: np.ndarray

    @classmethod
    def fit(cls, counts: np.ndarray, sums: np.ndarray, squares: np.ndarray, ridge: np.ndarray) -> "Gaussians":
        """From each class's count and sum, and the sum of outer products. `ridge` is added to the variances."""
        own = sums / np.maximum(counts, 1)[:, None]
        within = (squares - sums.T @ own) / max(1, counts.sum() - np.count_nonzero(counts))
        variances, axes = np.linalg.eigh(within + np.diag(ridge))
        whitening = axes / np.sqrt(np.maximum(variances, ridge.min()))
        # One imaginary input at the overall mean gives a rare or absent class a mean too.
        means = (sums + sums.sum(axis=0) / max(1, counts.sum())) / (counts + 1)[:, None]
        return cls(whitening.astype(np.float32), (means @ whitening).astype(np.float32))

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Squared Mahalanobis distances, (inputs, classes)."""
        white = features @ self.whitening
        lengths = np.einsum("ij,ij->i", white, white)[:, None]
        return np.maximum(lengths - 2 * white @ self.means.T + (self.means**2).sum(axis=1), 0)


def class_sums(features: np.ndarray, labels: np.ndarray, n_classes: int) -> np.ndarray:
    members = (np.ones(len(labels), features.dtype), (labels, np.arange(len(labels))))
    return (sparse.csr_array(members, shape=(n_classes, len(labels))) @ features).astype(np.float64)


def narrowing(width: int, most: int, seed: int) -> np.ndarray:
    """A projection of a wide layer to `most` features, or an empty array if it is narrow enough.

    It is random, since directions chosen on few images would make those look more usual than new ones.
    """
    if width <= most:
        return np.empty((0, 0), np.float32)
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((width, most)))[0].astype(np.float32)


def narrowed(features: np.ndarray, projection: np.ndarray) -> np.ndarray:
    return features @ projection if projection.size else features


def rooted(values: np.ndarray) -> np.ndarray:
    """Activations have long tails, which the root brings nearer to a Gaussian's."""
    values = np.asarray(values, np.float32)
    return np.copysign(np.sqrt(abs(values)), values)


_MOST_FEATURES = 128


class Reading(NamedTuple):
    """`logits` (inputs, classes) have a mean of 0 in each row. `summaries` has the layers side by side."""

    logits: np.ndarray
    summaries: np.ndarray

    def some(self, rows: np.ndarray | slice) -> "Reading":
        return Reading(self.logits[rows], self.summaries[rows])

    @classmethod
    def end_to_end(cls, readings: Sequence["Reading"]) -> "Reading":
        return cls(*map(np.concatenate, zip(*readings, strict=True)))

    @classmethod
    def mean(cls, readings: Sequence["Reading"]) -> "Reading":
        return cls(*(sum(parts) / len(parts) for parts in zip(*readings, strict=True)))  # type: ignore[arg-type]


class Sketch(NamedTuple):
    """How one layer is summarised: its root, narrowed, less `centre` and over `spread`."""

    projection: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, seed: int) -> "Sketch":
        projection = narrowing(values.shape[1], _MOST_FEATURES, seed)
        features = narrowed(rooted(values), projection)
        return cls(
            projection, features.mean(axis=0), np.array(np.sqrt(features.var(axis=0).mean()) or 1, np.float32)
        )

    def of(self, values: np.ndarray) -> np.ndarray:
        return (narrowed(rooted(values), self.projection) - self.centre) / self.spread


def layers_in(trace: Trace, names: Iterable[str], first_row: int = 0) -> list[np.ndarray]:
    """The layers of these names, and then the profile."""
    layers = [np.asarray(values) for values in (*(trace.layers[name] for name in names), trace.activations)]
    for values in layers:
        require_finite(values, "Activations", first_row)
    return layers


def read(trace: Trace, layers: Sequence[np.ndarray], sketches: Sequence[Sketch]) -> Reading:
    summaries = [sketch.of(values) for sketch, values in zip(sketches, layers, strict=True)]
    logits = trace.logits - trace.logits.mean(axis=1, keepdims=True)
    return Reading(logits.astype(np.float32), np.hstack(summaries))


class Viewer(NamedTuple):
    net: Traceable
    signature: Signature
    sketches: list[Sketch]
    fill: Fill

    @classmethod
    def fit(cls, net: Traceable, sample: Array, fill: Fill, seed: int) -> "Viewer":
        trace = joined([net.trace(sample[part]) for part in batches(sample.shape)])
        return cls(
            net,
            trace.signature,
            [Sketch.fit(values, seed) for values in layers_in(trace, trace.layers)],
            fill,
        )

    def read(self, images: Array, view: str, description: str | None = None) -> Reading:
        with progress(description, len(images)) as bar:
            parts = []
            for part in self.signature.batches(images.shape):
                parts.append(self.read_batch(images[part], view, part.start))
                bar.update(part.stop - part.start)
        return Reading.end_to_end(parts)

    def read_batch(self, batch: np.ndarray, view: str, first_row: int) -> Reading:
        require_finite(batch, "Images", first_row)
        return self.read_trace(self.net.trace(viewed(batch, view, self.fill)), first_row)

    def read_trace(self, trace: Trace, first_row: int) -> Reading:
        self.signature.require(trace.signature, "the error model")
        return read(trace, layers_in(trace, self.signature.layers, first_row), self.sketches)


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

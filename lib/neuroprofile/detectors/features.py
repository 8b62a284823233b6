"""What the error model reads off an image: its logits and layers, over a few views, and three linear probes.

All that scoring needs is here, and all that fitting needs in cross_fitting.py.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, log_softmax, logsumexp

from neuroprofile.arrays import Array, batches, require_finite
from neuroprofile.changes.geometric import Fill, padded
from neuroprofile.trace import Signature, Trace, Traceable

# A view is a copy so slightly changed that the answer should be the same: whether it is mirrored left to right,
# and then its steps to the right and down. Stored models name these.
AS_GIVEN = "as given"
VIEWS = {
    "flip and shift": (True, 1, 1),
    "flip": (True, 0, 0),
    "shift": (False, 1, 1),
    "shift back": (False, -1, -1),
    "shift across": (False, 1, -1),
}
# Columns of `predictors`: the plain confidence, how many use only logits, and the first of those that use none.
CONFIDENCE, FROM_LOGITS, FROM_LAYERS = 1, 5, 6
# Stored models are scored with these: a change needs a new format version.
_STEPS_PER_SIDE, SOFTENING, SUREST, LEAST_RISK = 32, 2.0, 30.0, 1e-12
_MOST_FEATURES = 128  # of a layer


def viewed(images: np.ndarray, view: str, fill: Fill) -> np.ndarray:
    if view == AS_GIVEN:
        return images
    mirrored, right, down = VIEWS[view]
    step = max(1, round(min(images.shape[1:3]) / _STEPS_PER_SIDE))
    wider = padded(images[:, :, ::-1] if mirrored else images, step, fill)
    top, left = step * (1 - down), step * (1 - right)
    return np.ascontiguousarray(wider[:, top : top + images.shape[1], left : left + images.shape[2]])


class Features(NamedTuple):
    """`logits` (inputs, classes) have a mean of 0 in each row. `layers` has all the embeddings side by side."""

    logits: np.ndarray
    layers: np.ndarray

    def some(self, rows: np.ndarray | slice) -> "Features":
        return Features(self.logits[rows], self.layers[rows])

    @classmethod
    def joined(cls, parts: Sequence["Features"]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Embedding(NamedTuple):
    """One layer in a bounded width: its roots, projected if it is wide, less `centre` and over `spread`."""

    projection: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, seed: int) -> Self:
        projection = np.empty((0, 0), np.float32)
        if (width := values.shape[1]) > _MOST_FEATURES:
            # At random, since directions chosen on few images would make those look more usual than new ones.
            draws = np.random.default_rng(seed).standard_normal((width, _MOST_FEATURES))
            projection = np.linalg.qr(draws)[0].astype(np.float32)
        raw = _projected_roots(values, projection)
        return cls(projection, raw.mean(axis=0), np.array(np.sqrt(raw.var(axis=0).mean()) or 1, np.float32))

    def of(self, values: np.ndarray) -> np.ndarray:
        return (_projected_roots(values, self.projection) - self.centre) / self.spread


class Extractor(NamedTuple):
    """Takes the features of images from the network that an error model belongs to, and refuses any other."""

    net: Traceable
    signature: Signature
    embeddings: list[Embedding]
    fill: Fill

    @classmethod
    def fit(cls, net: Traceable, sample: Trace, fill: Fill, seed: int) -> Self:
        layers = _layers_in(sample, sample.signature, 0)
        return cls(net, sample.signature, [Embedding.fit(values, seed) for values in layers], fill)

    def of_images(self, images: Array, view: str = AS_GIVEN) -> Features:
        parts = []
        for part in self.signature.batches(images.shape):
            require_finite(batch := images[part], "Images", part.start)
            parts.append(self.of_trace(self.net.trace(viewed(batch, view, self.fill)), part.start))
        return Features.joined(parts)

    def of_trace(self, trace: Trace, first_row: int = 0) -> Features:
        self.signature.require(trace.signature, "the error model")
        layers = zip(self.embeddings, _layers_in(trace, self.signature, first_row), strict=True)
        logits = trace.logits - trace.logits.mean(axis=1, keepdims=True)
        return Features(logits.astype(np.float32), np.hstack([each.of(values) for each, values in layers]))


class Gaussians(NamedTuple):
    """One for each class in a layer, all with one covariance. `means` (classes, features) are already whitened."""

    whitening: np.ndarray
    means: np.ndarray

    @classmethod
    def fit(cls, counts: np.ndarray, sums: np.ndarray, squares: np.ndarray, ridge: np.ndarray) -> Self:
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


class Probes(NamedTuple):
    """Three linear rules on the layers. The first two are (features + 1, classes), with the constant last.

    `repair` guesses how the logits differ from those of the unchanged image. `classifier` has seen changed
    images. `gaussians` know each class's unchanged images, layer by layer.
    """

    repair: np.ndarray
    classifier: np.ndarray
    gaussians: list[Gaussians]

    def of(self, features: Features, predictions: np.ndarray) -> np.ndarray:
        """(inputs, 2 + 2 layers): the first two rules' odds, each layer's least distance, and each one's margin."""
        logits, layers = features
        repaired, classified = (layers @ rule[:-1] + rule[-1] for rule in (self.repair, self.classifier))
        places = columns_of([len(each.whitening) for each in self.gaussians])
        distances = np.array([*map(Gaussians.distances, self.gaussians, (layers[:, at] for at in places))])
        scores = np.array([(logits + repaired) / SOFTENING, classified / SOFTENING, *-distances / 2])
        odds = odds_against(scores, predictions)
        return np.vstack([odds[:2], np.log1p(distances.min(axis=2)), odds[2:]]).T


def predictors(own: Features, views: Sequence[Features], probes: Probes) -> np.ndarray:
    """A row for each input: what the logits say, averaged over the views and alone, and then what the probes say."""
    mean = Features(*(sum(parts[1:], parts[0]) / len(parts) for parts in zip(own, *views, strict=True)))
    predictions = own.logits.argmax(axis=1)
    from_logits = odds_against(np.array([mean.logits, own.logits, mean.logits / 3]), predictions)
    sizes = [mean.logits.std(axis=1), mean.logits[np.arange(len(predictions)), predictions]]
    parts = batches((*mean.logits.shape, len(probes.gaussians)))
    probed = [probes.of(mean.some(part), predictions[part]) for part in parts]
    return np.column_stack([*from_logits, *sizes, np.vstack(probed)])


def profile_distances(columns: np.ndarray) -> np.ndarray:
    """That of the `predictors` which holds the profile's distance to its nearest class."""
    return columns[:, (FROM_LAYERS + columns.shape[1] - 1) // 2]


def either(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The chance that a prediction is wrong, or else that its image is of no class."""
    return (first + (1 - first) * second).clip(max=1 - LEAST_RISK)


def logistic_risk(weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The log odds are `weights[0]`, plus the other weights times the first so many `predictors`."""
    return expit(weights[0] + columns[:, : len(weights) - 1] @ weights[1:]).clip(LEAST_RISK, 1 - LEAST_RISK)


def odds_against(logits: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """The log odds of all other classes against the predicted one, tamed where they are extreme.

    `logits` are (inputs, classes), or a stack of such.
    """
    others, chosen = logits.astype(np.float64), (..., np.arange(len(predictions)), predictions)
    others[chosen] = -np.inf
    top = others.max(axis=-1)
    odds = top + np.log(np.exp(others - top[..., None]).sum(axis=-1)) - logits[chosen]
    return SUREST * np.arcsinh(odds / SUREST)


def doubt(*logits: np.ndarray) -> np.ndarray:
    """Confidence in the first array's predictions, averaged over all, as log odds against. Those never round to 1."""
    mean = logsumexp(log_softmax(np.array(logits, float), axis=2), axis=0)
    return odds_against(mean, logits[0].argmax(axis=1))


def columns_of(widths: Sequence[int]) -> list[slice]:
    """Where each of some layers lies, when they stand side by side."""
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


def _projected_roots(values: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """Activations have long tails, which the root brings nearer to a Gaussian's."""
    values = np.asarray(values, np.float32)
    roots = np.copysign(np.sqrt(abs(values)), values)
    return roots @ projection if projection.size else roots


def _layers_in(trace: Trace, signature: Signature, first_row: int) -> list[np.ndarray]:
    layers = [*(np.asarray(trace.layers[name]) for name in signature.layers), np.asarray(trace.activations)]
    for values in layers:
        require_finite(values, "Activations", first_row)
    return layers

"""What the baselines share: options to tune, and reading activations class by class."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import log_softmax, logsumexp
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import normalize

from neuroprofile.arrays import Array, batches
from neuroprofile.checks import output_indices, require_choice, require_count, require_number
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.monitor import at_layer, further_layers
from neuroprofile.trace import Trace

# Sums of squares of larger values would overflow float32.
LARGEST_ACTIVATION = 1e15


class Baseline(ABC):
    """A `Detector` with a name in the contest, and options that `tune` may choose."""

    fit_seconds = 0.0

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def options(self) -> str:
        return "none"

    @property
    def stored_bytes(self) -> int:
        return 0

    def fit(self, trace: Trace, labels: Any) -> Self:
        return self

    @abstractmethod
    def score(self, trace: Trace) -> np.ndarray: ...

    def variants(self) -> Iterator[Self]:
        """This detector under each choice of the options that need no new fit, the customary ones first."""
        yield self

    def but(self, **options: Any) -> Self:
        """The same fit under other options."""
        other = copy.copy(self)
        vars(other).update(options)
        return other


class TrainingClasses:
    """Which training rows each class has, and the shape that later traces must match."""

    def __init__(self, train: Trace, labels: Any) -> None:
        self.n_neurons, self.n_classes = train.activations.shape[1], train.logits.shape[1]
        labels = output_indices(labels, len(train), self.n_classes)
        if not len(train):
            raise ValueError("The baselines need at least one training row.")
        self.members = {int(k): np.flatnonzero(labels == k) for k in np.unique(labels)}
        self.order = np.concatenate(list(self.members.values()))
        self.blocks = {k: slice(*np.searchsorted(labels[self.order], [k, k + 1])) for k in self.members}

    def shared(self, train: Trace) -> np.ndarray:
        """As `in_order`, but not to be changed: those of `sorted_by_class` come without a copy."""
        rows = train.activations
        fixed = isinstance(rows, np.ndarray) and rows.dtype == np.float32 and not rows.flags.writeable
        if not fixed or (np.diff(self.order) < 0).any():
            return self.in_order(train)
        for part in batches(rows.shape):
            read_rows(train, self.order[part])  # for its check
        return rows

    def in_order(self, train: Trace, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """The training activations in memory, with each class's at its place in `blocks`."""
        rows = np.empty(train.activations.shape, np.float32)
        for part in batches(rows.shape):
            rows[part] = change(read_rows(train, self.order[part]))
        return rows

    def by_class(self, trace: Trace, work: Callable[[int, np.ndarray], Any], columns: int = 1) -> np.ndarray:
        """(inputs, columns), from `work(class, activations)` on batches of inputs predicted as that class."""
        neurons, classes = trace.activations.shape[1], trace.logits.shape[1]
        if (neurons, classes) != (self.n_neurons, self.n_classes):
            raise ValueError(
                f"This trace has {neurons} neurons and {classes} classes, but the training trace had "
                f"{self.n_neurons} and {self.n_classes}. Use the same network and layer."
            )
        scores, predictions = np.full((len(trace), columns), UNSEEN), trace.predictions
        for k, members in self.members.items():
            rows = np.flatnonzero(predictions == k)
            # `work` may hold a value for each input and training row of the class.
            for part in batches((len(rows), max(self.n_neurons, len(members) // 4))):
                scores[rows[part]] = work(k, read_rows(trace, rows[part])).reshape(-1, columns)
        return scores


def sorted_by_class(train: Trace, labels: Any) -> tuple[Trace, np.ndarray]:
    """A read-only copy, which the baselines that keep every training row can then share."""
    classes = TrainingClasses(train, labels)
    rows, order = classes.in_order(train), classes.order
    rows.flags.writeable = False
    layers = {name: train.layers[name][order] for name in further_layers(train)}
    return Trace(rows, train.logits[order], layers=layers, identity=train.identity), np.asarray(labels)[order]


def read_rows(trace: Trace, rows: np.ndarray) -> np.ndarray:
    """A checked float32 copy of some activations, (rows, neurons)."""
    values = trace.activations[rows]
    usable = np.abs(values).max(axis=1, initial=0).astype(np.float64) <= LARGEST_ACTIVATION
    if not usable.all():
        raise ValueError(
            f"Activations hold NaN or values beyond {LARGEST_ACTIVATION:g} in row {rows[np.argmin(usable)]}. "
            "Remove or rescale such rows."
        )
    return np.asarray(values, dtype=np.float32)


def principal_axes(centred: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest sample variances, and their axes (neurons, count)."""
    if count == 0:
        return np.empty(0), np.empty((centred.shape[1], 0), np.float32)
    fitted = PCA(count, svd_solver="covariance_eigh").fit(centred)
    return fitted.explained_variance_.astype(np.float64), fitted.components_.T


def squared_lengths(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", values, values)


TEMPERATURES = (1.0, 0.1, 0.3, 3.0, 10.0)


def _ranked_log_probabilities(trace: Trace) -> np.ndarray:
    """(inputs, classes), with the predicted class last."""
    return log_softmax(np.sort(trace.logits.astype(np.float64), axis=1), axis=1)


def _log_doubt(trace: Trace) -> np.ndarray:
    """ln(1 - the largest probability)."""
    return logsumexp(_ranked_log_probabilities(trace)[:, :-1], axis=1)


def _log_gini(trace: Trace) -> np.ndarray:
    """ln(1 - sum of p squared), as the sum of p(1 - p), in which nothing cancels."""
    log_p = _ranked_log_probabilities(trace)
    others = log_p[:, :-1]
    log_rest = np.column_stack([np.log1p(-np.exp(others)), logsumexp(others, axis=1)])
    return logsumexp(log_p + log_rest, axis=1)


def _negative_gap(trace: Trace) -> np.ndarray:
    return -trace.logit_gap.astype(np.float64)


FORMULAS: dict[str, Callable[[Trace], np.ndarray]] = {
    "max_softmax": _log_doubt,
    "deep_gini": _log_gini,
    "logit_gap": _negative_gap,
}


@dataclass
class Confidence(Baseline):
    formula: str

    @property
    def name(self) -> str:
        return self.formula

    def score(self, trace: Trace) -> np.ndarray:
        return FORMULAS[self.formula](trace) if len(trace) else np.empty(0)


@dataclass
class Energy(Baseline):
    """Minus the soft maximum of the logits. Centring them treats both classes of a sigmoid output alike."""

    temperature: float = 1.0
    centred: bool = False
    name = "energy"

    @property
    def options(self) -> str:
        return f"temperature {self.temperature:g}" + (", centred logits" if self.centred else "")

    def score(self, trace: Trace) -> np.ndarray:
        logits = trace.logits.astype(np.float64)
        if self.centred:
            logits -= logits.mean(axis=1, keepdims=True)
        return -self.temperature * np.logaddexp.reduce(logits / self.temperature, axis=1)

    def variants(self) -> Iterator[Self]:
        for centred, temperature in product((False, True), TEMPERATURES):
            yield self.but(temperature=temperature, centred=centred)


# Squared Mahalanobis distance under the predicted class, alone or less that under all classes together.
#
# Dead neurons make every covariance singular, so each is shrunk toward a multiple of the identity. That leaves
# its principal axes alone, so one PCA serves every shrinkage, where `ShrunkCovariance` would invert for each.


SHRINKAGES = (0.01, 0.0001, 0.001, 0.1, 0.3, 0.6, 0.9)


class Spread:
    """The covariance of `centred` rows, of at most this rank, as axes over the neurons that vary."""

    def __init__(self, centred: np.ndarray, rank: int) -> None:
        varies = centred.any(axis=0)
        self.live, self.dead = np.flatnonzero(varies), np.flatnonzero(~varies)
        live = centred.take(self.live, axis=1) if len(self.dead) else centred
        variances, self.axes = principal_axes(live, min(rank, len(self.live)))
        self.variances = variances * (len(centred) - 1) / len(centred)

    def distances(self, offsets: np.ndarray, shrinkages: np.ndarray, target: float) -> np.ndarray:
        """(inputs, shrinkages), for `offsets` (inputs, neurons), shrinking toward the variance `target`."""
        live = offsets.take(self.live, axis=1)
        along = np.square(live @ self.axes, dtype=np.float64)
        elsewhere = squared_lengths(offsets.take(self.dead, axis=1)).astype(np.float64)
        if len(self.variances) < len(self.live):
            elsewhere += np.maximum(squared_lengths(live) - along.sum(axis=1), 0)
        floors = shrinkages * target
        return along @ (1 / (np.outer(self.variances, 1 - shrinkages) + floors)) + elsewhere[:, None] / floors


@dataclass
class Mahalanobis(Baseline):
    """With `tied`, all classes share one covariance."""

    unit_length: bool = False
    shrinkage: float = SHRINKAGES[0]
    relative: bool = False
    tied: bool = False

    @property
    def name(self) -> str:
        return "relative_mahalanobis" if self.relative else "mahalanobis"

    @property
    def options(self) -> str:
        text = f"{'tied' if self.tied else 'per-class'} covariance, shrinkage {self.shrinkage:g}"
        return text + (", unit-length profiles" if self.unit_length else "")

    @property
    def stored_bytes(self) -> int:
        used = self._kinds
        arrays = {
            id(a): a for kind in used for mean, s in self._gaussians[kind].values() for a in (mean, s.axes)
        }
        return sum(array.nbytes for array in arrays.values())

    def fit(self, trace: Trace, labels: Any) -> Self:
        self._classes = classes = TrainingClasses(trace, labels)
        centre, overall = self._of_all(trace)
        rows, means = classes.in_order(trace, self._scaled), {}
        for k, block in classes.blocks.items():
            means[k] = rows[block].mean(axis=0, dtype=np.float64).astype(np.float32)
            rows[block] -= means[k]
        tied = Spread(rows, len(rows) - len(means))
        self._gaussians = {
            "own": {k: (means[k], Spread(rows[b], len(rows[b]) - 1)) for k, b in classes.blocks.items()},
            "tied": {k: (mean, tied) for k, mean in means.items()},
            "overall": dict.fromkeys(means, (centre, overall)),
        }
        # One target for all classes, since a class of one row has no variance of its own to offer.
        self._target = (tied.variances.sum() or overall.variances.sum()) / classes.n_neurons or 1.0
        self._remembered = lru_cache(maxsize=3)(self._distances)  # the variants share this work
        return self

    def score(self, trace: Trace) -> np.ndarray:
        require_number("Shrinkage", self.shrinkage, above=0, at_most=1)
        amounts = SHRINKAGES if self.shrinkage in SHRINKAGES else (self.shrinkage,)
        own, *overall = (
            self._remembered(trace, kind, amounts)[:, amounts.index(self.shrinkage)] for kind in self._kinds
        )
        return np.where(own == UNSEEN, UNSEEN, own - sum(overall))

    def variants(self) -> Iterator[Self]:
        for shrinkage in SHRINKAGES:
            for relative, tied in ((False, False), (True, True), (True, False)):
                yield self.but(shrinkage=shrinkage, relative=relative, tied=tied)

    def _of_all(self, train: Trace) -> tuple[np.ndarray, Spread]:
        rows = self._classes.in_order(train, self._scaled)
        centre = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        rows -= centre  # a second copy would set the study's peak memory
        return centre, Spread(rows, len(rows) - 1)

    @property
    def _kinds(self) -> list[str]:
        return ["tied" if self.tied else "own"] + ["overall"] * self.relative

    def _distances(self, trace: Trace, kind: str, shrinkages: tuple[float, ...]) -> np.ndarray:
        def from_mean(k: int, values: np.ndarray) -> np.ndarray:
            mean, spread = self._gaussians[kind][k]
            return spread.distances(self._scaled(values) - mean, np.array(shrinkages), self._target)

        return self._classes.by_class(trace, from_mean, len(shrinkages))

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return normalize(values) if self.unit_length else values


SCOPES = {"all": "all training rows", "class": "the predicted class"}
KS = (10, 1, 5, 50)
WEIGHTS = (1.0, 0.1, 0.25, 0.5, 2.0, 4.0)
HEAD_STARTS = (None, 0.0, 1.0)
LAYER_WEIGHTS = (1.0, 0.5)
# Enough training rows for a mean and a deviation to about 3%, at a small part of the cost of all.
STANDARDISING_ROWS = 1000
# Keeps logarithms finite, at about the rounding error of a float32 cosine.
LOG_OFFSET = 1e-6
# BLAS needs some hundreds of inputs at a time to run at full speed against 60,000 rows.
PRODUCT_VALUES = 2**24


class Joining(NamedTuple):
    """The standardised distance, less `weight` times the standardised logit gap.

    With a `head_start` for the gap, their soft maximum replaces their sum, as it does in the monitor.
    """

    log_distance: bool
    log_gap: bool
    weight: float
    head_start: float | None

    def __str__(self) -> str:
        distance, gap = ("log" if log else "raw" for log in self[:2])
        joined = "summed" if self.head_start is None else f"soft maximum with head start {self.head_start:g}"
        return f"{distance} distance, {gap} gap with weight {self.weight:g}, {joined}"


@dataclass
class Neighbours(Baseline):
    """`scope` is "all" to search every training row, or "class" for those of the predicted class.

    With a `gap`, `layers` weighs the mean distance in earlier layers, within the class, against the profile's.
    """

    k: int = KS[0]
    scope: str = "all"
    gap: Joining | None = None
    layers: float = 0.0

    @property
    def name(self) -> str:
        return "neighbours" if not self.gap else "neighbours_layers" if self.layers else "neighbours_gap"

    @property
    def options(self) -> str:
        layers = f", earlier layers with weight {self.layers:g}" if self.layers else ""
        return f"k = {self.k} among {SCOPES[self.scope]}{layers}" + (f", {self.gap}" if self.gap else "")

    @property
    def stored_bytes(self) -> int:
        return self._rows.nbytes + sum(each.stored_bytes for each in self._earlier.values() if self.layers)

    def fit(self, trace: Trace, labels: Any) -> Self:
        require_count("k", self.k)
        require_choice("scope", self.scope, SCOPES)
        self._classes, self._depth = TrainingClasses(trace, labels), max(*KS, self.k)
        self._rows = self._classes.shared(trace)
        lengths = np.sqrt(squared_lengths(self._rows))
        self._to_unit = 1 / np.where(lengths > 0, lengths, 1)
        self._remembered = lru_cache(maxsize=2)(self._search)  # the variants share this work
        # Even steps through rows in class order sample the classes in proportion. Each passes over itself.
        places = np.linspace(0, len(trace), min(len(trace), STANDARDISING_ROWS), endpoint=False, dtype=int)
        own = {k: places[(places >= b.start) & (places < b.stop)] for k, b in self._classes.blocks.items()}
        self._usual_gaps = trace.logit_gap
        self._usual = {
            scope: np.vstack([self._nearest(self._rows[own[k]], k, scope)[:, 1:] for k in own])
            for scope in SCOPES
        }
        began = perf_counter()
        self._earlier = {
            name: Neighbours(self.k).fit(at_layer(trace, name), labels) for name in further_layers(trace)
        }
        self._seconds_on_earlier = perf_counter() - began
        self._remembered_earlier = lru_cache(maxsize=1)(self._search_earlier)
        return self

    def score(self, trace: Trace) -> np.ndarray:
        distances = self._remembered(trace, self.scope)[:, self.k - 1]
        if self.gap is None:
            return distances
        far = _standardised(distances, self._usual[self.scope][:, self.k - 1], self.gap.log_distance)
        if self.layers:
            earlier = [
                _standardised(
                    found[:, self.k - 1], each._usual["class"][:, self.k - 1], self.gap.log_distance
                )
                for each, found in zip(self._earlier.values(), self._remembered_earlier(trace), strict=True)
            ]
            far = (far + self.layers * np.mean(earlier, axis=0)) / np.hypot(1, self.layers)
        narrow = -self.gap.weight * _standardised(trace.logit_gap, self._usual_gaps, self.gap.log_gap)
        start = self.gap.head_start
        joined = far + narrow if start is None else np.logaddexp(far, narrow + start)
        return np.where(distances == UNSEEN, UNSEEN, joined)

    def variants(self) -> Iterator[Self]:
        joinings = [Joining(*each) for each in product((False, True), (False, True), WEIGHTS, HEAD_STARTS)]
        on_profile = max(0.0, self.fit_seconds - self._seconds_on_earlier)
        for scope, k, gap in product(SCOPES, KS, [None, *joinings]):
            yield self.but(k=k, scope=scope, gap=gap, layers=0.0, fit_seconds=on_profile)
            # Only logarithms put the distances of different layers on one scale.
            for weight in LAYER_WEIGHTS if self._earlier and gap and gap.log_distance else ():
                yield self.but(k=k, scope=scope, gap=gap, layers=weight)

    def _search_earlier(self, trace: Trace) -> list[np.ndarray]:
        return [each._search(at_layer(trace, name), "class") for name, each in self._earlier.items()]

    def _search(self, trace: Trace, scope: str) -> np.ndarray:
        return self._classes.by_class(
            trace, lambda k, values: self._nearest(values, k, scope), self._depth + 1
        )

    def _nearest(self, queries: np.ndarray, k: int, scope: str) -> np.ndarray:
        """(queries, depth + 1) distances, the nearest first. Where rows run out, the farthest repeats.

        scikit-learn's `NearestNeighbors` takes 1.6 to 4 times as long as this product, which would slow the
        study and overstate this rival's cost.
        """
        block = slice(None) if scope == "all" else self._classes.blocks[k]
        known = self._rows[block]
        count, found = min(self._depth + 1, len(known)), np.empty((len(queries), self._depth + 1))
        for part in batches((len(queries), len(known)), PRODUCT_VALUES):
            cosines = normalize(queries[part]) @ known.T
            cosines *= self._to_unit[block]
            cosines.partition(-count, axis=1)
            found[part, :count] = np.sort(np.maximum(1 - cosines[:, -count:], 0), axis=1)
            del cosines  # before the next is made
        found[:, count:] = found[:, count - 1 : count]
        return found


def _standardised(values: np.ndarray, usual: np.ndarray, log: bool) -> np.ndarray:
    """A quantity, or its logarithm, in standard deviations from its mean on training data."""
    values, usual = values.astype(np.float64), usual.astype(np.float64)
    if log:
        values, usual = np.log(values + LOG_OFFSET), np.log(usual + LOG_OFFSET)
    return (values - usual.mean()) / (usual.std() if np.ptp(usual) > 0 else 1.0)


FEATURE_COUNTS = (300, 10, 50, None)
BANDWIDTHS = (1.0, 0.5, 2.0, 4.0)
# Variances under this share of the largest are within float32's rounding of zero.
NEGLIGIBLE_VARIANCE = 1e-7
# Smaller terms add nothing to a sum that holds a 1, and subnormal results are slow.
LOWEST_EXPONENT = -60
# Keeps the ratio finite where two classes share a row.
SMALLEST_MARGIN = 1e-12


class _Kernels:
    """One class's rows on its most varying neurons, whitened, so that the kernel has their covariance.

    scikit-learn's `KernelDensity` walks a tree, which in hundreds of dimensions is far slower than one product.
    """

    def __init__(self, values: np.ndarray, features: int | None) -> None:
        n = len(values)
        mean = values.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = values - mean
        variances = squared_lengths(centred.T)
        varying = int((variances > NEGLIGIBLE_VARIANCE * variances.max()).sum())
        if varying:
            # A covariance estimated from under two rows per neuron is mostly noise.
            self.neurons = np.argsort(-variances, kind="stable")[: min(features or varying, varying, n // 2)]
            centred = centred.take(self.neurons, axis=1)
            spreads, axes = principal_axes(centred, len(self.neurons))
            spreads = np.maximum(spreads, NEGLIGIBLE_VARIANCE * spreads[0])
        else:
            # Equal rows have no covariance, so a unit kernel on every neuron stands in.
            self.neurons, spreads, axes = np.arange(len(mean)), np.ones(len(mean)), np.eye(len(mean))
        self.mean, self.whitener = mean[self.neurons], (axes / np.sqrt(spreads)).astype(np.float32)
        self.points = centred @ self.whitener
        self.half_squares = squared_lengths(self.points) / 2
        self.scotts_factor = n ** (-1 / (len(self.neurons) + 4))
        self.log_volume = np.log(n) + np.log(2 * np.pi * spreads).sum() / 2

    def surprise(self, values: np.ndarray, bandwidth: float) -> np.ndarray:
        queries = (values.take(self.neurons, axis=1) - self.mean) @ self.whitener
        width = bandwidth * self.scotts_factor
        # Measured from each input's nearest point, so that the sum of kernels never underflows.
        kernels = queries @ self.points.T
        kernels -= self.half_squares
        best = kernels.max(axis=1)
        kernels -= best[:, None]
        np.maximum(np.divide(kernels, width**2, out=kernels), LOWEST_EXPONENT, out=kernels)
        log_sum = np.log(np.exp(kernels, out=kernels).sum(axis=1), dtype=np.float64)
        nearest = squared_lengths(queries.astype(np.float64)) / 2 - best
        return nearest / width**2 - log_sum + self.log_volume + len(self.neurons) * np.log(width)


@dataclass
class LikelihoodSurprise(Baseline):
    """Minus the log of the predicted class's kernel density, on at most `features` neurons, or all that vary.

    `bandwidth` is a multiple of Scott's.
    """

    features: int | None = FEATURE_COUNTS[0]
    bandwidth: float = BANDWIDTHS[0]
    name = "likelihood_surprise"

    @property
    def options(self) -> str:
        neurons = f"up to {self.features}" if self.features else "all varying"
        return f"{neurons} neurons, {self.bandwidth:g} x Scott's bandwidth"

    @property
    def stored_bytes(self) -> int:
        return sum(each.points.nbytes + each.whitener.nbytes for each in self._kernels.values())

    def fit(self, trace: Trace, labels: Any) -> Self:
        self._classes = TrainingClasses(trace, labels)
        members = self._classes.members
        self._kernels = {k: _Kernels(read_rows(trace, members[k]), self.features) for k in members}
        return self

    def score(self, trace: Trace) -> np.ndarray:
        return self._classes.by_class(trace, lambda k, x: self._kernels[k].surprise(x, self.bandwidth))[:, 0]

    def variants(self) -> Iterator[Self]:
        return (self.but(bandwidth=bandwidth) for bandwidth in BANDWIDTHS)


class DistanceSurprise(Baseline):
    """The way to the nearest training row of the predicted class, over that row's way to another class.

    That second way, the row's margin, is found when first needed and then remembered.
    """

    name = "distance_surprise"

    @property
    def stored_bytes(self) -> int:
        return self._rows.nbytes + self.margins.nbytes

    def fit(self, trace: Trace, labels: Any) -> Self:
        self._classes = TrainingClasses(trace, labels)
        self._rows = self._classes.shared(trace)
        # With a single class there is no margin to measure, and the plain distance remains.
        self.margins = np.full(len(trace), np.nan if len(self._classes.blocks) > 1 else 1.0)
        return self

    def score(self, trace: Trace) -> np.ndarray:
        return self._classes.by_class(trace, self._surprise)[:, 0]

    def _surprise(self, k: int, values: np.ndarray) -> np.ndarray:
        block = self._classes.blocks[k]
        places, distances = _nearest_row(values, self._rows[block])
        places += block.start
        if len(unknown := np.unique(places[np.isnan(self.margins[places])])):
            others = filter(len, (self._rows[: block.start], self._rows[block.stop :]))
            margins = np.min([_nearest_row(self._rows[unknown], rows)[1] for rows in others], axis=0)
            self.margins[unknown] = np.maximum(margins, SMALLEST_MARGIN)
        return distances / self.margins[places]


def _nearest_row(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's `pairwise_distances_argmin` works in float64, and takes twice as long as this product."""
    places, half_squares = np.empty(len(values), np.intp), squared_lengths(rows) / 2
    for part in batches((len(values), len(rows)), PRODUCT_VALUES):
        closeness = values[part] @ rows.T
        closeness -= half_squares
        places[part] = closeness.argmax(axis=1)
        del closeness  # before the next is made
    # That expansion loses small distances to rounding, so the winner's is taken directly.
    return places, np.linalg.norm(values - rows[places], axis=1)


# A dead neuron has no variance; it gets this share of the mean variance, as every other does on top.
_VARIANCE_FLOOR = 0.01
_ROWS_PER_COMPONENT = 20


class GaussianProfiles:
    """For each class, a mixture of Gaussians whose neurons are independent within a component."""

    def __init__(self, *, components: int, seed: int) -> None:
        self.components, self.seed = components, seed

    def fit(self, activations: Array, labels: np.ndarray) -> Self:
        self.classes_ = np.unique(labels)
        self._mixtures = {}
        for k in self.classes_:
            members = np.asarray(activations[np.flatnonzero(labels == k)], dtype=np.float64)
            mixture = GaussianMixture(
                max(1, min(self.components, len(members) // _ROWS_PER_COMPONENT)),
                covariance_type="diag",
                reg_covar=_VARIANCE_FLOOR * members.var(axis=0).mean() or 1e-6,
                init_params="random_from_data",
                max_iter=20,
                random_state=self.seed,
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # twenty rounds are the budget
                self._mixtures[k] = mixture.fit(members if len(members) > 1 else members.repeat(2, axis=0))
        return self

    def distance(self, activations: Array, classes: np.ndarray) -> np.ndarray:
        """The negative log-density of each row under its class."""
        distances = np.full(len(classes), np.nan)
        for part in batches(activations.shape):
            batch = np.asarray(activations[part], dtype=np.float64)
            for k in np.unique(classes[part]):
                rows = np.flatnonzero(classes[part] == k)
                distances[part.start + rows] = -self._mixtures[k].score_samples(batch[rows])
        return distances

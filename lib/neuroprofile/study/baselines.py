"""The published detectors that the monitor is compared with. A higher score is more suspect.

Each rival is a function that fits once, on what `sorted_by_class` returns, and yields a `Baseline` for every
choice of options, the customary one first. Those share the fit, and their work on the latest trace.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax, logsumexp
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import pairwise_distances_argmin_min, pairwise_distances_chunked
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import ParameterGrid
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from neuroprofile.arrays import Array, batches, require_finite
from neuroprofile.checks import output_indices
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.monitor import at_layer, further_layers
from neuroprofile.trace import Trace

SHRINKAGES = (0.01, 0.0001, 0.001, 0.1, 0.3, 0.6, 0.9)
KS = (10, 1, 5, 50)
STANDARDISING_ROWS = 1000  # enough for a mean and a deviation to about 3%
NEGLIGIBLE_VARIANCE = 1e-7  # as a share of the largest: float32's rounding
VARIANCE_FLOOR = 0.01  # the share of the mean variance that a mixture adds to each neuron's, for dead ones
ROWS_PER_COMPONENT = 20


@dataclass
class Baseline:
    """A fitted rival under one choice of `options`, which are in words."""

    name: str
    options: str
    score: Callable[[Trace], np.ndarray]
    stored_bytes: int = 0
    fit_seconds: float = 0.0


def sorted_by_class(train: Trace, labels: Any) -> tuple[Trace, np.ndarray]:
    """A copy in memory with each class's rows together, which the rivals can share."""
    labels = output_indices(labels, len(train), train.logits.shape[1])
    order = np.argsort(labels, kind="stable")
    layers = {name: train.layers[name][order] for name in further_layers(train)}
    return Trace(train.activations[order], train.logits[order], layers=layers), labels[order]


def from_logits(train: Trace, labels: np.ndarray) -> Iterator[Baseline]:
    """Scores that need no fit. Those of probabilities are logarithms, so that confident inputs do not tie."""

    def log_p_and_rest(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
        log_p = log_softmax(np.sort(trace.logits.astype(float)), axis=1)
        others = log_p[:, :-1]
        return log_p, np.column_stack([np.log1p(-np.exp(others)), np.logaddexp.reduce(others, axis=1)])

    def energy(trace: Trace, temperature: float, centred: bool) -> np.ndarray:
        logits = trace.logits.astype(float)
        logits -= centred * logits.mean(axis=1, keepdims=True)  # treats a sigmoid's two classes alike
        return -temperature * np.logaddexp.reduce(logits / temperature, axis=1)

    yield Baseline("max_softmax", "none", lambda trace: log_p_and_rest(trace)[1][:, -1])
    yield Baseline("deep_gini", "none", lambda trace: np.logaddexp.reduce(np.add(*log_p_and_rest(trace)), 1))
    yield Baseline("logit_gap", "none", lambda trace: -trace.logit_gap.astype(float))
    yield from _variants("energy", energy, 0, {"temperature": (1, 0.1, 0.3, 3, 10), "centred": (False, True)})


def mahalanobis(train: Trace, labels: np.ndarray, unit_length: bool) -> Iterator[Baseline]:
    """The squared distance under the predicted class, alone or less that under all classes together.

    Dead neurons make a covariance singular, so each is shrunk toward a multiple of the identity. That keeps
    its axes, so one PCA serves every shrinkage.
    """
    scaled: Callable[[np.ndarray], np.ndarray] = normalize if unit_length else np.copy
    rows, blocks = scaled(train.activations), _blocks(labels)
    centre = rows.mean(axis=0, dtype=float)
    rows -= centre  # in place: a further copy would set the study's peak memory
    overall, means = _principal_axes(rows), {k: rows[b].mean(axis=0, dtype=float) for k, b in blocks.items()}
    for k, block in blocks.items():
        rows[block] -= means[k]
    tied, own = _principal_axes(rows), {k: _principal_axes(rows[block]) for k, block in blocks.items()}
    # One target for all classes, since a class of one row has no variance of its own.
    floors = np.array(SHRINKAGES) * ((tied[0].sum() or overall[0].sum()) / len(centre) or 1.0)

    def under_class(covariance: str, k: int, values: np.ndarray) -> np.ndarray:
        variances, axes = {"per-class": own[k], "tied": tied, "overall": overall}[covariance]
        offsets = scaled(values) - centre - (0 if covariance == "overall" else means[k])
        along = (offsets @ axes) ** 2
        elsewhere = ((offsets**2).sum(axis=1) - along.sum(axis=1)).clip(0) * (len(variances) < len(centre))
        shrunk = np.outer(variances, 1 - np.array(SHRINKAGES)) + floors
        return along @ (1 / shrunk) + elsewhere[:, None] / floors

    @lru_cache(3)
    def distances(trace: Trace, covariance: str) -> np.ndarray:
        return _by_class(trace, blocks, partial(under_class, covariance), len(SHRINKAGES))

    def plain(trace: Trace, shrinkage: float, covariance: str = "per-class") -> np.ndarray:
        return distances(trace, covariance)[:, SHRINKAGES.index(shrinkage)]

    def relative(trace: Trace, shrinkage: float, covariance: str) -> np.ndarray:
        found = plain(trace, shrinkage, covariance)
        return np.where(found == UNSEEN, UNSEEN, found - plain(trace, shrinkage, "overall"))

    sizes = {"tied": tied[1].nbytes, "per-class": sum(axes.nbytes for _, axes in own.values())}
    grid: dict[str, Any] = {"shrinkage": SHRINKAGES}
    yield from _variants("mahalanobis", plain, sizes["per-class"], grid, unit_length=unit_length)
    for covariance, size in sizes.items():
        grid["covariance"], stored = [covariance], size + overall[1].nbytes
        yield from _variants("relative_mahalanobis", relative, stored, grid, unit_length=unit_length)


def likelihood_surprise(train: Trace, labels: np.ndarray, features: int | None) -> Iterator[Baseline]:
    """Minus the log of the predicted class's kernel density, on its most varying `features`, or all that vary.

    The bandwidth is a multiple of Scott's. `KernelDensity` walks a tree, too slow in hundreds of dimensions.
    """
    kernels = {k: _Kernels(train.activations[block], features) for k, block in _blocks(labels).items()}

    def score(trace: Trace, bandwidth: float) -> np.ndarray:
        return _by_class(trace, kernels, lambda k, values: kernels[k].surprise(values, bandwidth))[:, 0]

    stored = sum(each.points.nbytes + each.whitener.nbytes for each in kernels.values())
    grid = {"bandwidth": (1, 0.5, 2, 4)}
    yield from _variants("likelihood_surprise", score, stored, grid, features=features or "all")


class _Kernels:
    """One class's rows, whitened so that the kernel has their covariance."""

    def __init__(self, rows: np.ndarray, features: int | None) -> None:
        n, variances = len(rows), rows.var(axis=0, dtype=float)
        varying = (variances > NEGLIGIBLE_VARIANCE * variances.max()).sum()
        # A covariance from under two rows per neuron is mostly noise. Equal rows get a unit kernel on them all.
        self.neurons = np.argsort(-variances, kind="stable")[: min(features or n, varying, n // 2) or None]
        self.mean = rows.mean(axis=0, dtype=float).astype(np.float32)[self.neurons]
        centred, d = rows[:, self.neurons] - self.mean, len(self.neurons)
        spreads, axes = _principal_axes(centred, ddof=1) if varying else (np.ones(d), np.eye(d))
        spreads = spreads.clip(NEGLIGIBLE_VARIANCE * spreads[0])
        self.whitener = (axes / np.sqrt(spreads)).astype(np.float32)
        self.points, self.scotts_factor = centred @ self.whitener, n ** (-1 / (d + 4))
        self.log_volume = np.log(n) + np.log(2 * np.pi * spreads).sum() / 2

    def surprise(self, values: np.ndarray, bandwidth: float) -> np.ndarray:
        queries, width = (values[:, self.neurons] - self.mean) @ self.whitener, bandwidth * self.scotts_factor
        chunks = pairwise_distances_chunked(queries, self.points, working_memory=16, squared=True)
        log_sums = np.concatenate([logsumexp(squares / (-2 * width**2), axis=1) for squares in chunks])
        return self.log_volume + len(self.neurons) * np.log(width) - log_sums


def distance_surprise(train: Trace, labels: np.ndarray) -> Iterator[Baseline]:
    """The distance to the nearest training row of the predicted class, over that row's to another class."""
    rows, blocks = train.activations, _blocks(labels)
    margins = np.full(len(rows), np.nan if len(blocks) > 1 else 1.0)  # each is found when first needed

    def surprise(k: int, values: np.ndarray) -> np.ndarray:
        places, distances = pairwise_distances_argmin_min(values, rows[blocks[k]])
        places = places + blocks[k].start
        if len(new := np.unique(places[np.isnan(margins[places])])):
            others = filter(len, (rows[: blocks[k].start], rows[blocks[k].stop :]))
            margins[new] = np.min([pairwise_distances_argmin_min(rows[new], each)[1] for each in others], 0)
        return distances / margins[places].clip(1e-12)  # two classes may share a row

    yield Baseline("distance_surprise", "none", lambda t: _by_class(t, blocks, surprise)[:, 0], rows.nbytes)


def neighbours(train: Trace, labels: np.ndarray) -> Iterator[Baseline]:
    """The cosine distance to the k-th nearest training row: alone, with the logit gap, and with more layers.

    Distance and gap are standardised and summed. With a head start for the gap, their soft maximum replaces
    the sum, as in the monitor.
    """
    search, gaps = _Search(train, labels, ("all", "class")), train.logit_gap

    def plain(trace: Trace, k: int, among: str) -> np.ndarray:
        return search.distances(trace, among)[:, k - 1]

    def joined(trace: Trace, k: int, among: str, head_start: float | None, **how: Any) -> np.ndarray:
        far = search.standardised(trace, k, among, how["log_distance"])
        if weight := how.get("layer_weight"):
            in_layers = np.mean([each.standardised(trace, k, "class", log=True) for each in earlier], axis=0)
            far = (far + weight * in_layers) / np.hypot(1, weight)
        narrow = -how["gap_weight"] * _standardised(trace.logit_gap, gaps, how["log_gap"])
        both = far + narrow if head_start is None else np.logaddexp(far, narrow + head_start)
        return np.where(plain(trace, k, among) == UNSEEN, UNSEEN, both)

    grid: dict[str, Any] = {"k": KS, "among": ("all", "class")}
    yield from _variants("neighbours", plain, search.nbytes, grid)
    grid |= {"log_distance": (False, True), "log_gap": (False, True), "head_start": (None, 0, 1)}
    grid |= {"gap_weight": (1, 0.1, 0.25, 0.5, 2, 4)}
    yield from _variants("neighbours_gap", joined, search.nbytes, grid)
    if earlier := [_Search(train, labels, ("class",), name) for name in further_layers(train)]:
        grid |= {"layer_weight": (1, 0.5), "log_distance": [True]}  # only logarithms put layers on one scale
        yield from _variants("neighbours_layers", joined, sum(s.nbytes for s in [search, *earlier]), grid)


class _Search:
    """Nearest neighbours in the profile or in a `layer`, among "all" training rows or those of a "class"."""

    def __init__(self, train: Trace, labels: np.ndarray, scopes: Collection[str], layer: str = "") -> None:
        self._read = lambda trace: at_layer(trace, layer) if layer else trace
        rows = normalize(np.asarray(self._read(train).activations))
        self._all, self.nbytes = NearestNeighbors(algorithm="brute").fit(rows), rows.nbytes
        self._own = {k: NearestNeighbors(algorithm="brute").fit(rows[b]) for k, b in _blocks(labels).items()}
        self.distances = lru_cache(2)(self._distances)
        # Even steps sample the classes in proportion. A row's nearest is itself, so its k-th is in column k.
        some = np.linspace(0, len(rows), min(len(rows), STANDARDISING_ROWS), endpoint=False, dtype=int)
        samples = {k: rows[some[labels[some] == k]] for k in np.unique(labels[some])}
        self._usual = {s: np.vstack([self._nearest(s, k, samples[k]) for k in samples]) for s in scopes}

    def standardised(self, trace: Trace, k: int, among: str, log: bool) -> np.ndarray:
        return _standardised(self.distances(trace, among)[:, k - 1], self._usual[among][:, k], log)

    def _distances(self, trace: Trace, among: str) -> np.ndarray:
        return _by_class(self._read(trace), self._own, partial(self._nearest, among), max(KS) + 1)

    def _nearest(self, among: str, k: int, values: np.ndarray) -> np.ndarray:
        index = self._all if among == "all" else self._own[k]
        chords, _ = index.kneighbors(normalize(values), min(max(KS) + 1, index.n_samples_fit_))
        # On unit rows this is the cosine distance, found in less memory. If rows run out, the farthest repeats.
        return np.pad(chords**2 / 2, [(0, 0), (0, max(KS) + 1 - chords.shape[1])], "edge")


def _variants(name: str, score: Callable, stored: int, grid: Mapping, **fitted: Any) -> Iterator[Baseline]:
    for options in ParameterGrid(grid):
        words = ", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in (fitted | options).items())
        yield Baseline(name, words.lower(), partial(score, **options), stored)


def _blocks(labels: np.ndarray) -> dict[int, slice]:
    if not len(labels) or (np.diff(labels) < 0).any():
        raise ValueError("The baselines need training rows in order of class. Use sorted_by_class.")
    return {k: slice(*np.searchsorted(labels, [k, k + 1])) for k in np.unique(labels)}


def _by_class(trace: Trace, classes: Collection[int], work: Callable, columns: int = 1) -> np.ndarray:
    """(inputs, columns), from `work(class, profiles)` on batches of the inputs predicted as each class."""
    scores, predictions = np.full((len(trace), columns), UNSEEN), trace.predictions
    for k in classes:
        rows = np.flatnonzero(predictions == k)
        for part in batches((len(rows), trace.activations.shape[1])):
            scores[rows[part]] = work(k, trace.activations[rows[part]]).reshape(-1, columns)
    require_finite(scores, "A baseline's scores")
    return scores


def _principal_axes(centred: np.ndarray, ddof: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Variances, largest first, and their axes (neurons, variances). Equal rows have none."""
    if not centred.any():
        return np.empty(0), np.empty((centred.shape[1], 0))
    pca, n = PCA(svd_solver="covariance_eigh").fit(centred), len(centred)
    return pca.explained_variance_.astype(float) * (n - 1) / (n - ddof), pca.components_.T


def _standardised(values: np.ndarray, usual: np.ndarray, log: bool) -> np.ndarray:
    """A quantity, or its logarithm, in standard deviations from the mean of its `usual` values."""
    values, usual = (np.log(each + 1e-6, dtype=float) if log else each for each in (values, usual))
    return (values - usual.mean(dtype=float)) / (usual.std(dtype=float) if np.ptp(usual) else 1.0)


class GaussianProfiles:
    """For each class, a mixture of Gaussians whose neurons are independent within a component."""

    def __init__(self, *, components: int, seed: int) -> None:
        self.components, self.seed = components, seed

    def fit(self, activations: Array, labels: np.ndarray) -> Self:
        self.classes_, self._mixtures = np.unique(labels), {}
        for k in self.classes_:
            members = np.asarray(activations[np.flatnonzero(labels == k)], dtype=np.float64)
            mixture = GaussianMixture(
                max(1, min(self.components, len(members) // ROWS_PER_COMPONENT)),
                covariance_type="diag",
                reg_covar=VARIANCE_FLOOR * members.var(axis=0).mean() or 1e-6,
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

"""The distance to the nearest training inputs, alone and combined with what else the monitor reads.

`neighbours` is the cosine distance d from an input's activations to those of its k-th nearest training input, among
all of them or among those of the predicted class. Sun, Ming, Zhu and Li, "Out-of-Distribution Detection with Deep
Nearest Neighbors", ICML 2022, use the Euclidean distance between unit vectors, which gives the same order.

The other two scores are ours. They give this baseline the same evidence as the monitor has. Let Z standardise a
quantity, or its logarithm, by its mean and standard deviation over training inputs, and let g be the logit gap:

    neighbours_gap = Z(d) - gap_weight Z(g)

With a `head_start` h, the soft maximum log(exp(Z(d)) + exp(h - gap_weight Z(g))) replaces that sum, as in the
monitor. `neighbours_layers` also replaces Z(d) by (Z(d) + w E) / sqrt(1 + w^2), where w is `layer_weight` and E is
the mean of Z(d) over the earlier layers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.monitor import at_layer, further_layers
from neuroprofile.study.baselines.base import Baseline, class_slices, score_by_class, variants
from neuroprofile.trace import Trace

# The options that tuning tries for each of the three scores.
NEIGHBOUR_OPTIONS: dict[str, Any] = {"k": (10, 1, 5, 50), "among": ("all", "class")}
GAP_OPTIONS = NEIGHBOUR_OPTIONS | {
    "log_distance": (False, True),
    "log_gap": (False, True),
    "head_start": (None, 0, 1),
    "gap_weight": (1, 0.1, 0.25, 0.5, 2, 4),
}
LAYER_OPTIONS = GAP_OPTIONS | {
    "layer_weight": (1, 0.5),
    "log_distance": (True,),  # only logarithms put the layers on one scale
}

# One more, because a training input's nearest neighbour is itself.
N_SEARCHED = max(NEIGHBOUR_OPTIONS["k"]) + 1
STANDARDISING_ROWS = 1000  # training inputs; enough for a mean and a standard deviation to about 3%
LOG_OFFSET = 1e-6  # keeps the logarithm of a zero distance finite


def fit_neighbours(train: Trace, labels: np.ndarray) -> Iterator[Baseline]:
    """The three scores. `neighbours_layers` is left out if the trace has no earlier layers."""
    unit_rows = normalize(train.activations)
    searches = {among: _NeighbourSearch(unit_rows, labels, among) for among in NEIGHBOUR_OPTIONS["among"]}
    layer_searches: list[_NeighbourSearch] = []
    training_gaps = train.logit_gap

    def plain(trace: Trace, k: int, among: str) -> np.ndarray:
        return searches[among].distance(trace, k)

    def combined(
        trace: Trace,
        *,
        k: int,
        among: str,
        log_distance: bool,
        log_gap: bool,
        gap_weight: float,
        head_start: float | None,
        layer_weight: float = 0,
    ) -> np.ndarray:
        """neighbours_gap, or with a `layer_weight`, neighbours_layers. The module's docstring has the formulas."""
        distance = searches[among].standardised(trace, k, log=log_distance)
        if layer_weight:
            earlier = np.mean([search.standardised(trace, k, log=True) for search in layer_searches], axis=0)
            distance = (distance + layer_weight * earlier) / np.hypot(1, layer_weight)
        doubt = -gap_weight * _standardised(trace.logit_gap, training_gaps, log=log_gap)
        scores = distance + doubt if head_start is None else np.logaddexp(distance, doubt + head_start)
        return np.where(plain(trace, k, among) == UNSEEN, UNSEEN, scores)

    size = unit_rows.nbytes
    yield from variants("neighbours", plain, NEIGHBOUR_OPTIONS, stored_bytes=size)
    yield from variants("neighbours_gap", combined, GAP_OPTIONS, stored_bytes=size)

    for layer in further_layers(train):
        layer_rows = normalize(np.asarray(at_layer(train, layer).activations))
        layer_searches.append(_NeighbourSearch(layer_rows, labels, "class", layer))
        size += layer_rows.nbytes
    if layer_searches:
        yield from variants("neighbours_layers", combined, LAYER_OPTIONS, stored_bytes=size)


class _NeighbourSearch:
    """An exact search for the nearest training inputs in one layer.

    Args:
        unit_rows: (inputs, neurons), the training activations at unit length, sorted by label.
        labels: (inputs,).
        among: "all" searches every training input, and "class" only those of the predicted class.
        layer: the earlier layer that `unit_rows` come from, or None for the penultimate one.
    """

    def __init__(
        self, unit_rows: np.ndarray, labels: np.ndarray, among: str, layer: str | None = None
    ) -> None:
        slices = class_slices(labels)
        if among == "all":
            self._indexes = dict.fromkeys(slices, _index_of(unit_rows))
        else:
            self._indexes = {label: _index_of(unit_rows[members]) for label, members in slices.items()}
        self._layer = layer
        self._latest_trace: Trace | None = None

        # Even steps through the sorted rows sample each class in proportion to its size.
        n_sampled = min(len(labels), STANDARDISING_ROWS)
        sample = np.linspace(0, len(labels), n_sampled, endpoint=False, dtype=int)
        by_class = []
        for label in np.unique(labels[sample]):
            members = sample[labels[sample] == label]
            by_class.append(self._nearest(label, unit_rows[members]))
        self._training_distances = np.vstack(by_class)

    def distance(self, trace: Trace, k: int) -> np.ndarray:
        """(inputs,): the cosine distance to the k-th nearest training input."""
        # Tuning scores one trace under hundreds of options, which all share this search.
        if trace is not self._latest_trace:
            features = trace if self._layer is None else at_layer(trace, self._layer)
            self._latest_distances = score_by_class(features, self._indexes, self._nearest, N_SEARCHED)
            self._latest_trace = trace
        return self._latest_distances[:, k - 1]

    def standardised(self, trace: Trace, k: int, *, log: bool) -> np.ndarray:
        """That distance, standardised by those of training inputs. Their column 0 is the input itself."""
        return _standardised(self.distance(trace, k), self._training_distances[:, k], log=log)

    def _nearest(self, label: int, activations: np.ndarray) -> np.ndarray:
        """(inputs, N_SEARCHED): the cosine distances, nearest first. In a small class, the farthest is repeated."""
        index = self._indexes[label]
        n_found = min(N_SEARCHED, index.n_samples_fit_)
        euclidean, _ = index.kneighbors(normalize(activations), n_found)
        # This identity holds for unit vectors. scikit-learn's own cosine metric takes more memory.
        cosine = euclidean**2 / 2
        return np.pad(cosine, [(0, 0), (0, N_SEARCHED - n_found)], "edge")


def _index_of(unit_rows: np.ndarray) -> NearestNeighbors:
    return NearestNeighbors(algorithm="brute").fit(unit_rows)


def _standardised(values: np.ndarray, reference: np.ndarray, *, log: bool) -> np.ndarray:
    """`values`, or their logarithms, in standard deviations from the mean of `reference`."""
    if log:
        values = np.log(values + LOG_OFFSET, dtype=float)
        reference = np.log(reference + LOG_OFFSET, dtype=float)
    deviation = reference.std(dtype=float) if np.ptp(reference) else 1.0
    return (values - reference.mean(dtype=float)) / deviation

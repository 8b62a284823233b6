"""What the baselines share: options to tune, and reading activations class by class."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from sklearn.decomposition import PCA

from neuroprofile.arrays import batches
from neuroprofile.checks import output_indices
from neuroprofile.detectors.base import UNSEEN
from neuroprofile.detectors.layer_stack import further_layers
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

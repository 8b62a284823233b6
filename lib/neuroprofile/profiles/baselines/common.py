"""What the baselines share: their interface, and reading activations class by class."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from neuroprofile.arrays import as_array, batches
from neuroprofile.profiles.conformal import UNSEEN
from neuroprofile.trace import Trace

# Sums of squares of larger values would overflow float32.
LARGEST_ACTIVATION = 1e15


class Detector(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def options(self) -> str: ...

    @property
    def fit_seconds(self) -> float: ...

    @property
    def stored_bytes(self) -> int: ...

    def score(self, trace: Trace) -> np.ndarray:
        """(inputs,) scores, higher for the more suspect."""


Candidates = Iterator[tuple[Detector, np.ndarray]]


class TrainingClasses:
    """Which training rows each class has, and the shape that later traces must match."""

    def __init__(self, train: Trace, labels: Any) -> None:
        labels = np.asarray(as_array(labels, "Labels"))
        self.n_neurons, self.n_classes = train.activations.shape[1], train.logits.shape[1]
        if labels.shape != (len(train),):
            raise ValueError(f"Give one label for each of the {len(train)} rows, not shape {labels.shape}.")
        if not len(train):
            raise ValueError("The baselines need at least one training row.")
        if not np.isin(labels, np.arange(self.n_classes)).all():
            raise ValueError(f"Labels must be the network's output indices, 0 to {self.n_classes - 1}.")
        self.members = {int(k): np.flatnonzero(labels == k) for k in np.unique(labels)}

    def predictions(self, trace: Trace) -> np.ndarray:
        """The predicted classes of a trace, which must come from the same network."""
        neurons, classes = trace.activations.shape[1], trace.logits.shape[1]
        if (neurons, classes) != (self.n_neurons, self.n_classes):
            raise ValueError(
                f"This trace has {neurons} neurons and {classes} classes, but the training trace had "
                f"{self.n_neurons} and {self.n_classes}. Use the same network and layer."
            )
        return trace.predictions

    def seen(self, trace: Trace) -> np.ndarray:
        """(inputs,) whether the predicted class has training rows."""
        return np.isin(self.predictions(trace), list(self.members))

    def score_by_class(
        self, trace: Trace, work: Callable[[int, np.ndarray], np.ndarray], columns: int = 1
    ) -> np.ndarray:
        """(inputs, columns), from `work(class, activations)` on batches of inputs predicted as that class."""
        predictions = self.predictions(trace)
        scores = np.full((len(trace), columns), UNSEEN)
        for k, members in self.members.items():
            rows = np.flatnonzero(predictions == k)
            # `work` may hold a value for each input and training row of the class.
            for part in batches((len(rows), max(self.n_neurons, len(members) // 4))):
                scores[rows[part]] = work(k, read_rows(trace, rows[part])).reshape(-1, columns)
        return scores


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


def squared_lengths(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", values, values)


def unit_rows(values: np.ndarray) -> np.ndarray:
    """Each row scaled to length 1. A row of zeros stays as it is."""
    lengths = np.sqrt(squared_lengths(values))
    return values / np.where(lengths > 0, lengths, 1)[:, None]

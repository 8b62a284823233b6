"""What the baselines share: their record, their grids of options, and work that is done class by class."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.decomposition import PCA
from sklearn.model_selection import ParameterGrid

from neuroprofile.arrays import batches, require_finite
from neuroprofile.checks import output_indices
from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.monitor import further_layers
from neuroprofile.trace import Trace

NO_OPTIONS = "none"  # the `options` of a baseline that has nothing to tune


@dataclass
class Baseline:
    """A fitted detector with one combination of its options.

    Attributes:
        name: the method's, as in the study's tables.
        score: maps a trace to scores (inputs,), which are higher for more suspect inputs.
        options: the combination in words, such as "among: all, k: 10".
        stored_bytes: the size of the arrays that scoring needs.
        fit_seconds: the time that fitting took, without any tuning.
    """

    name: str
    score: Callable[[Trace], np.ndarray]
    options: str = NO_OPTIONS
    stored_bytes: float = 0
    fit_seconds: float = 0.0


Fitter = Callable[[Trace, np.ndarray], Iterator[Baseline]]


def variants(
    name: str,
    score: Callable[..., np.ndarray],
    grid: Mapping[str, Sequence[Any]],
    *,
    stored_bytes: int = 0,
    **fit_options: Any,
) -> Iterator[Baseline]:
    """A `Baseline` for each combination of the options in `grid`, starting with the first value of each.

    It scores by `score(trace, **options)`. `fit_options` were fixed at fitting, and only join the description.
    """
    for options in ParameterGrid(grid):
        words = ", ".join(f"{key}: {value}" for key, value in (fit_options | options).items())
        yield Baseline(
            name=name,
            score=partial(score, **options),
            options=words.replace("_", " ").lower(),
            stored_bytes=stored_bytes,
        )


def sorted_by_class(train: Trace, labels: ArrayLike) -> tuple[Trace, np.ndarray]:
    """A copy in memory of a trace and its labels, sorted by label.

    Each class is then a slice of the copy, so that no baseline needs a further copy of a class.
    """
    labels = output_indices(labels, len(train), train.logits.shape[1])
    order = np.argsort(labels, kind="stable")
    layers = {name: train.layers[name][order] for name in further_layers(train)}
    return Trace(train.activations[order], train.logits[order], layers=layers), labels[order]


def class_slices(labels: np.ndarray) -> dict[int, slice]:
    """The rows of each class that occurs among the sorted `labels`."""
    if not len(labels) or (np.diff(labels) < 0).any():
        raise ValueError("The baselines need training rows in order of class. Use sorted_by_class.")
    return {label: slice(*np.searchsorted(labels, [label, label + 1])) for label in np.unique(labels)}


def score_by_class(
    trace: Trace, classes: Collection[int], score: Callable[[int, np.ndarray], np.ndarray], columns: int = 1
) -> np.ndarray:
    """(inputs, columns): `score(label, activations)` of batches of the inputs that are predicted as each class.

    An input whose predicted class is not among `classes` had no training inputs, and gets `UNSEEN`.
    """
    scores = np.full((len(trace), columns), UNSEEN)
    predictions = trace.predictions
    for label in classes:
        members = np.flatnonzero(predictions == label)
        for part in batches((len(members), trace.activations.shape[1])):
            rows = members[part]
            scores[rows] = score(label, trace.activations[rows]).reshape(-1, columns)
    require_finite(scores, "A baseline's scores")
    return scores


class Covariance(NamedTuple):
    """A covariance matrix as its eigendecomposition. It has fewer components than neurons if it had few rows.

    Attributes:
        variances: (components,), the eigenvalues, largest first.
        axes: (neurons, components), the eigenvectors.
    """

    variances: np.ndarray
    axes: np.ndarray


def covariance_of(centred: np.ndarray, ddof: int = 0) -> Covariance:
    """The covariance of rows (n, neurons) with mean zero, divided by n - ddof. Equal rows give no components."""
    n_rows, n_neurons = centred.shape
    if not centred.any():
        return Covariance(variances=np.empty(0), axes=np.empty((n_neurons, 0)))
    pca = PCA(svd_solver="covariance_eigh").fit(centred)
    variances = pca.explained_variance_.astype(float) * (n_rows - 1) / (n_rows - ddof)
    return Covariance(variances=variances, axes=pca.components_.T)

"""Gaussians in place of the paper's histograms, to see whether its conclusions depend on them."""

import warnings
from typing import Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from neuroprofile.arrays import Array, batches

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

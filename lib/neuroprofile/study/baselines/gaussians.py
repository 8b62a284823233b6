"""Gaussian densities, which the sensitivity analysis tries in place of the paper's histograms."""

import warnings
from typing import Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from neuroprofile.arrays import Array, batches

# The share of a class's mean variance that is added to each neuron's, since some are dead.
VARIANCE_FLOOR = 0.01
LEAST_VARIANCE = 1e-6  # scikit-learn's default, for a class in which nothing varies
ROWS_PER_COMPONENT = 20  # a smaller class gets fewer components; a rule of thumb
EM_ITERATIONS = 20  # bounds the time to fit, whether or not a mixture has converged


class GaussianProfiles:
    """For each class, a mixture of Gaussians with diagonal covariances.

    The distance of activations x from a class is -log(sum_j w_j N(x; m_j, diag(v_j))). With one component, this is
    the paper's distance with a normal curve in the place of each neuron's histogram.

    Args:
        components: the most components of a class.
        seed: for their initial means.
    """

    def __init__(self, *, components: int, seed: int) -> None:
        self.components = components
        self.seed = seed

    def fit(self, activations: Array, labels: np.ndarray) -> Self:
        """Fit to the training `activations` (inputs, neurons) and their `labels` (inputs,)."""
        self.classes_ = np.unique(labels)
        self._mixtures = {}
        for label in self.classes_:
            members = np.asarray(activations[np.flatnonzero(labels == label)], dtype=np.float64)
            if len(members) == 1:  # scikit-learn needs two rows
                members = members.repeat(2, axis=0)
            mixture = GaussianMixture(
                n_components=max(1, min(self.components, len(members) // ROWS_PER_COMPONENT)),
                covariance_type="diag",
                reg_covar=VARIANCE_FLOOR * members.var(axis=0).mean() or LEAST_VARIANCE,
                init_params="random_from_data",
                max_iter=EM_ITERATIONS,
                random_state=self.seed,
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self._mixtures[label] = mixture.fit(members)
        return self

    def distance(self, activations: Array, classes: np.ndarray) -> np.ndarray:
        """(inputs,): the negative log-density of each row of `activations` under its entry of `classes`."""
        distances = np.full(len(classes), np.nan)
        for part in batches(activations.shape):
            batch = np.asarray(activations[part], dtype=np.float64)
            for label in np.unique(classes[part]):
                rows = np.flatnonzero(classes[part] == label)
                distances[part.start + rows] = -self._mixtures[label].score_samples(batch[rows])
        return distances

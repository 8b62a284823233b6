"""A linear classifier for few labels and many neurons, whose cross-validation costs no further fit.

It is a ridge regression on one-hot labels, solved in its dual form. With the Gram matrix K of the inputs, the labels
Y and A = (K + penalty I)^-1, the dual weights are A Y. The residuals of some rows g under a fit without those rows are
(A_gg)^-1 (A Y)_g. For single rows, see Rifkin and Lippert, "Notes on regularized least squares" (2007).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
from scipy.special import log_softmax

from neuroprofile.detectors.error_model.encoding import layer_columns

# The penalties to choose from, as multiples of an input's mean squared length: from nearly none to nearly no fit.
PENALTIES = np.logspace(-2.5, 1.5, 9)
# Of the factor that turns the scores, which lie near 0 and 1, into logits: from 1 to 55.
LOG_SHARPNESS_BOUNDS = (0, 4)


class RidgeClassifier(NamedTuple):
    """Both attributes give logits.

    Attributes:
        weights: (neurons + 1, classes), fitted on all inputs. The last row is the intercept.
        out_of_fold: (inputs, classes), each input's logits under a fit without its group.
    """

    weights: np.ndarray
    out_of_fold: np.ndarray


def fit_ridge_classifier(
    values: np.ndarray, widths: Sequence[int], labels: np.ndarray, groups: np.ndarray, n_classes: int
) -> RidgeClassifier:
    """Fit it, with the penalty and the temperature under which the left-out groups are predicted best.

    Args:
        values: (inputs, neurons), of several layers side by side. Each layer is scaled to a mean variance of 1.
        widths: the number of neurons in each layer.
        labels: (inputs,).
        groups: (inputs,); those with the same number are left out together.
        n_classes: some of which may have no input.
    """
    centre = values.mean(axis=0)
    variances = values.var(axis=0)
    spreads = [np.sqrt(variances[columns].mean()) or 1 for columns in layer_columns(widths)]
    spread = np.repeat(spreads, widths)
    design = ((values - centre) / spread).astype(float)
    gram = design @ design.T
    squared_length = np.trace(gram) / len(gram) or 1
    # The added constant stands for a column that is the same in every row, and so gives the intercept.
    eigenvalues, eigenvectors = np.linalg.eigh(gram + squared_length)
    targets = np.eye(n_classes)[labels]
    rotated_targets = eigenvectors.T @ targets
    shared_groups = [rows for rows in pd.Series(groups).groupby(groups).indices.values() if len(rows) > 1]

    def solved(penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The dual weights and the out-of-fold residuals, both (inputs, classes)."""
        left_factor = eigenvectors / (eigenvalues + penalty)  # A = left_factor @ eigenvectors.T
        dual = left_factor @ rotated_targets
        residuals = dual / np.einsum("ij,ij->i", left_factor, eigenvectors)[:, None]
        for rows in shared_groups:
            residuals[rows] = np.linalg.solve(left_factor[rows] @ eigenvectors[rows].T, dual[rows])
        return dual, residuals

    dual, residuals = min(map(solved, PENALTIES * squared_length), key=lambda fit: np.square(fit[1]).sum())
    out_of_fold = targets - residuals
    sharpness = _best_sharpness(out_of_fold, labels)
    slopes = design.T @ dual / spread[:, None]
    intercepts = squared_length * dual.sum(axis=0) - centre @ slopes
    weights = sharpness * np.vstack([slopes, intercepts])
    return RidgeClassifier(weights=weights.astype(np.float32), out_of_fold=sharpness * out_of_fold)


def _best_sharpness(scores: np.ndarray, labels: np.ndarray) -> float:
    """Temperature scaling (Guo et al., 2017): the factor on `scores` that gives the least cross-entropy."""

    def loss(log_sharpness: float) -> float:
        log_probabilities = log_softmax(scores * np.exp(log_sharpness), axis=1)
        return float(-log_probabilities[np.arange(len(labels)), labels].mean())

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=LOG_SHARPNESS_BOUNDS).x))

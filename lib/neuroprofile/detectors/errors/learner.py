"""Logistic regression that starts from the model's own confidence, and leaves it only for good evidence."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

# The precision of the prior: on the constant and the first column, and on each standardised other column.
_LOOSE, _FIRM = 0.2, 10.0
_SURE = 1e-12  # no risk is 0 or 1


class Learner(NamedTuple):
    """The risk's log odds are `weights[0]`, plus the other weights times the first so many columns."""

    weights: np.ndarray

    @classmethod
    def fit(cls, columns: np.ndarray, wrong: np.ndarray, counts: np.ndarray) -> "Learner":
        """`columns[:, 0]` are the model's own log odds of an error. A row weighs as much as `counts` says.

        The prior gives an answer even without a single error to learn from.
        """
        if columns.shape[1] == 1:
            # Imaginary ties, half of them wrong. Without errors, nothing else says that doubt matters.
            columns, wrong = np.vstack([columns, [[0], [0]]]), np.append(wrong, [True, False])
            counts = np.append(counts, [1, 1])
        centre, spread = columns.mean(axis=0), np.maximum(columns.std(axis=0), 1e-3)
        design = np.column_stack([np.ones(len(columns)), (columns - centre) / spread])
        prior, precision = np.zeros(design.shape[1]), np.full(design.shape[1], _FIRM)
        prior[:2], precision[:2] = (
            (centre[0], spread[0]),
            _LOOSE / np.maximum(1, [centre[0] ** 2, spread[0] ** 2]),
        )

        def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
            odds, pull = design @ weights, precision * (weights - prior)
            loss = counts @ (np.logaddexp(0, odds) - wrong * odds) + pull @ (weights - prior) / 2
            return loss, design.T @ (counts * (expit(odds) - wrong)) + pull

        def curvature(weights: np.ndarray) -> np.ndarray:
            risk = expit(design @ weights)
            return (design.T * (counts * risk * (1 - risk))) @ design + np.diag(precision)

        found = minimize(cost, np.zeros(len(prior)), jac=True, hess=curvature, method="trust-exact").x
        if len(found) == 2:
            found[1] = max(found[1], 1e-3)  # a calibration keeps the order
        return cls(np.append(found[0] - found[1:] @ (centre / spread), found[1:] / spread))

    def risk(self, columns: np.ndarray) -> np.ndarray:
        odds = self.weights[0] + columns[:, : len(self.weights) - 1] @ self.weights[1:]
        return expit(odds).clip(_SURE, 1 - _SURE)

"""Recalibrating risks on a few labels, by Bayesian logistic regression (Platt scaling with a prior).

    log odds of an error = intercept + slope * (log odds of the risk - CENTRE)

With two parameters, the posterior can be computed on a grid. The labelled inputs may have been chosen by their risks,
since the regression is conditional on those.
"""

from functools import cache

import numpy as np
from scipy.special import expit, log_expit, logit, softmax

# Risks are put in bins, whose upper edges are these log odds. The last bin takes all higher risks.
BIN_WIDTH = 0.25
BIN_EDGES = np.arange(-12, 6 + BIN_WIDTH, BIN_WIDTH)
CENTRE = -3.0  # a risk of 5%
# The Gaussian prior was chosen by trial. Under a shift, risks tend to be too low and too far apart.
INTERCEPT_PRIOR = (CENTRE + 1, 2.0)  # the mean and the standard deviation
SLOPE_PRIOR = (0.8, 0.3)
_INTERCEPTS = np.arange(-8, 5, 0.1)
_SLOPES = np.arange(0, 1.8, 0.05)
_NEGLIGIBLE = 1e-7  # the posterior probability of a grid point that is dropped


def risk_bins(risks: np.ndarray) -> np.ndarray:
    return BIN_EDGES[:-1].searchsorted(logit(risks))


@cache
def _grid() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log prior, (points,), and the log probability of a wrong and of a right prediction, each (points, bins)."""
    intercepts, slopes = (values.ravel() for values in np.meshgrid(_INTERCEPTS, _SLOPES))
    log_prior = np.zeros(len(slopes))
    for values, (mean, deviation) in ((intercepts, INTERCEPT_PRIOR), (slopes, SLOPE_PRIOR)):
        log_prior -= ((values - mean) / deviation) ** 2 / 2
    log_odds = intercepts[:, None] + np.outer(slopes, BIN_EDGES - BIN_WIDTH / 2 - CENTRE)
    return log_prior, log_expit(log_odds), log_expit(-log_odds)


class Recalibration:
    """The posterior over calibration curves, given the `risks` of some predictions and whether each was `wrong`."""

    def __init__(self, risks: np.ndarray, wrong: np.ndarray) -> None:
        log_prior, log_wrong, log_right = _grid()
        bins = risk_bins(risks)
        n_wrong = np.bincount(bins[wrong], minlength=len(BIN_EDGES))
        n_right = np.bincount(bins[~wrong], minlength=len(BIN_EDGES))
        posterior = softmax(log_prior + log_wrong @ n_wrong + log_right @ n_right)
        is_kept = posterior > _NEGLIGIBLE
        self._posterior = posterior[is_kept]
        self._curves = np.exp(log_wrong[is_kept])

    def probabilities(self, risks: np.ndarray) -> np.ndarray:
        """The posterior probability that each prediction is wrong."""
        return (self._posterior @ self._curves)[risk_bins(risks)]

    def threshold(self, risks: np.ndarray, max_error: float, credibility: float) -> float:
        """The greatest risk at which the error rate among accepted predictions is probably within `max_error`, or 0.

        Args:
            risks: a sample of the predictions to come, which needs no labels.
            max_error: the target.
            credibility: the posterior probability with which it must be met.
        """
        counts = np.bincount(risk_bins(risks), minlength=len(BIN_EDGES))
        excess_errors = ((self._curves - max_error) * counts).cumsum(axis=1)
        is_supported = self._posterior @ (excess_errors < 0) >= credibility
        return float(expit(BIN_EDGES[is_supported]).max(initial=0.0))

"""Recalibrating risks on a few labels, by Bayesian logistic regression (Platt scaling with a prior).

    chance of an error = floor + (1 - floor) * sigmoid(intercept + slope * (log odds of the risk - CENTRE))

The floor stands for errors that the risk cannot see. With three parameters, the posterior can be computed on a grid.
The labelled inputs may have been chosen by their risks, since the regression is conditional on those.
"""

from functools import cache

import numpy as np
from scipy.special import expit, log_expit, logit, softmax

# Risks are put in bins, whose upper edges are these log odds. The last bin takes all higher risks.
BIN_WIDTH = 0.25
BIN_EDGES = np.arange(-12, 6 + BIN_WIDTH, BIN_WIDTH)
CENTRE = -3.0  # a risk of 5%
# The prior was chosen by trial. Under a shift, risks tend to be too low and too far apart.
INTERCEPT_PRIOR = (CENTRE + 1, 2.0)  # the mean and the standard deviation
SLOPE_PRIOR = (0.8, 0.3)
FLOOR_PRIOR = {0.0: 0.75, 0.01: 0.1, 0.03: 0.07, 0.08: 0.05, 0.2: 0.03}  # each value with its probability
_INTERCEPTS = np.arange(-8, 5, 0.15)
_SLOPES = np.arange(0, 1.8, 0.1)
_NEGLIGIBLE = 1e-7  # the posterior probability of a grid point that is dropped


def risk_bins(risks: np.ndarray) -> np.ndarray:
    return BIN_EDGES[:-1].searchsorted(logit(risks))


@cache
def _grid() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log prior, (points,), and the log probability of a wrong and of a right prediction, each (points, bins)."""
    intercepts, slopes, floors = (
        values.ravel() for values in np.meshgrid(_INTERCEPTS, _SLOPES, list(FLOOR_PRIOR))
    )
    log_prior = np.log([FLOOR_PRIOR[floor] for floor in floors])
    for values, (mean, deviation) in ((intercepts, INTERCEPT_PRIOR), (slopes, SLOPE_PRIOR)):
        log_prior -= ((values - mean) / deviation) ** 2 / 2
    log_odds = intercepts[:, None] + np.outer(slopes, BIN_EDGES - BIN_WIDTH / 2 - CENTRE)
    log_right = np.log1p(-floors[:, None]) + log_expit(-log_odds)
    return log_prior, np.log(-np.expm1(log_right)), log_right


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
        self._n_wrong = n_wrong
        self._n_labelled = n_wrong + n_right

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
        # No curve may fit, as when errors gather at the lowest risks. Then the labels alone must rule a threshold out.
        is_supported &= ~self._is_refuted(counts, max_error)
        return float(expit(BIN_EDGES[is_supported]).max(initial=0.0))

    def _is_refuted(self, counts: np.ndarray, max_error: float) -> np.ndarray:
        """(bins,): whether the labelled errors up to each bin put the error rate a standard error over the target.

        `counts` are the predictions in each bin, for which that bin's labels stand.
        """
        weights = counts / self._n_labelled.clip(1)
        errors = (weights * self._n_wrong).cumsum()
        standard_errors = np.sqrt((weights**2 * self._n_wrong).cumsum())
        return errors - standard_errors > max_error * counts.cumsum()

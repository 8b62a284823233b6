"""The two logistic regressions on the features: one for wrong predictions, and one for out-of-distribution inputs.

A regression's weights are an intercept, and then one weight for each feature, in order.
"""

import numpy as np
import scipy
from scipy.special import expit

MIN_RISK = 1e-12  # a risk keeps this far from 0 and from 1, so that its log odds are finite
MAX_RISK = 1 - MIN_RISK
MIN_SPREAD = 1e-3  # of a feature, so that a constant one can be standardised

# The precisions of the error regression's Gaussian prior, on standardised features. Both were chosen by trial.
LOOSE_PRECISION = 0.2  # for the intercept and the first feature, which the data may recalibrate freely
FIRM_PRECISION = 10.0  # for each other feature, which has to earn its weight
MIN_SLOPE = 1e-3  # of a regression on one feature, so that calibrating a score never reverses its order

# The total sample weights of the two classes in the OOD regression, which set its prior odds. Chosen by trial.
OOD_WEIGHT = 200
IN_DISTRIBUTION_WEIGHT = 4000


def probability(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """(inputs,), from `features` (inputs, features). Features beyond the last weight are not used."""
    log_odds = weights[0] + features[:, : len(weights) - 1] @ weights[1:]
    return expit(log_odds).clip(MIN_RISK, MAX_RISK)


def chance_of_either(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The probability of at least one of two independent events."""
    return np.minimum(first + (1 - first) * second, MAX_RISK)


def fit_error_regression(features: np.ndarray, wrong: np.ndarray, sample_weights: np.ndarray) -> np.ndarray:
    """The maximum a posteriori weights for the probability that a prediction is wrong.

    The prior's mean is the network's own opinion: the log odds of an error equal the first feature. So it takes
    evidence to depart from that, and there is a solution even without a single error to learn from. scikit-learn's
    regression can only pull weights towards 0.

    Args:
        features: (examples, features). The first column is the network's log odds of an error.
        wrong: (examples,), whether each prediction is wrong.
        sample_weights: (examples,).
    """
    is_calibration = features.shape[1] == 1
    if is_calibration:
        # Two pseudo-examples at even odds, one of them wrong. Without errors, nothing else gives the slope a sign.
        features = np.vstack([features, [[0], [0]]])
        wrong = np.append(wrong, [True, False])
        sample_weights = np.append(sample_weights, [1, 1])
    centre = features.mean(axis=0)
    spread = np.maximum(features.std(axis=0), MIN_SPREAD)
    design = np.column_stack([np.ones(len(features)), (features - centre) / spread])

    # In standardised terms, this intercept and slope give back the first feature.
    prior_mean = np.zeros(design.shape[1])
    prior_mean[:2] = [centre[0], spread[0]]
    precision = np.full(design.shape[1], FIRM_PRECISION)
    # Divided by the square of the prior's mean, so that a network with huge logits may be recalibrated as freely.
    precision[:2] = LOOSE_PRECISION / np.maximum(1, prior_mean[:2] ** 2)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = design @ weights
        pull = precision * (weights - prior_mean)
        loss = (
            sample_weights @ (np.logaddexp(0, log_odds) - wrong * log_odds)
            + pull @ (weights - prior_mean) / 2
        )
        return loss, design.T @ (sample_weights * (expit(log_odds) - wrong)) + pull

    def hessian(weights: np.ndarray) -> np.ndarray:
        risk = expit(design @ weights)
        return (design.T * (sample_weights * risk * (1 - risk))) @ design + np.diag(precision)

    start = 0 * prior_mean
    weights = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, hess=hessian, method="trust-exact"
    ).x
    if is_calibration:
        weights[1] = max(weights[1], MIN_SLOPE)
    return _for_raw_features(weights[0], weights[1:], centre, spread)


def fit_ood_regression(
    in_distribution: np.ndarray, ood: np.ndarray, centre: np.ndarray, spread: np.ndarray, ood_weight: float
) -> np.ndarray:
    """The weights for the probability that an input is out of distribution (OOD).

    Args:
        in_distribution: (examples, features), of inputs that belong to a class.
        ood: (synthetic inputs, features), of inputs that belong to no class.
        centre: (features,), for standardising.
        spread: likewise.
        ood_weight: the total sample weight of `ood`.
    """
    from sklearn.linear_model import LogisticRegression  # here, since it is slow to import

    is_ood = np.repeat([False, True], [len(in_distribution), len(ood)])
    sample_weights = np.where(is_ood, ood_weight / len(ood), IN_DISTRIBUTION_WEIGHT / len(in_distribution))
    design = (np.vstack([in_distribution, ood]) - centre) / spread
    fit = LogisticRegression(solver="newton-cholesky").fit(design, is_ood, sample_weights)
    return _for_raw_features(fit.intercept_[0], fit.coef_[0], centre, spread)


def _for_raw_features(
    intercept: float, slopes: np.ndarray, centre: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """The weights that give the same log odds on features that are not standardised."""
    return np.append(intercept - slopes @ (centre / spread), slopes / spread)

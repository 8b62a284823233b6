"""Tuning the monitor: learning what each of its terms is worth for one network.

The monitor's score is the soft maximum of two weighted sums of its terms, log(exp(a) + exp(b)). That score is fitted
as the log odds that an input is suspect, by weighted logistic regression. Suspect inputs are the misclassified and the
out-of-distribution (OOD) ones of a `TuningSet`, and ordinary inputs are its clean, correctly classified ones.
"""

import numpy as np
import scipy
from scipy.special import expit, softmax

# The relative weight in the loss of each sort of suspect input. Together they weigh as much as the ordinary ones.
# These and the next two constants were chosen by trial, on images that no reported figure comes from.
SUSPECT_WEIGHTS = {"unchanged": 0.1, "changed": 0.5, "torn": 1.0, "blotches": 1.0}
RIDGE = 1e-3  # the pull of each weight towards its starting value
INITIAL_INTERCEPT = -1.5
N_LOGIT_TERMS = 3  # the last terms come from the logits, and the first of those is the doubt


def fit_weights(terms: np.ndarray, kinds: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Fit the two weighted sums.

    One sum starts as the mean of the layers' terms, and the other as the doubt alone. No weight may be negative, so
    that being more unusual in any way never lowers the score, not even for inputs of an unforeseen sort.

    Args:
        terms: (inputs, terms), each higher for more unusual inputs.
        kinds: (inputs,), the sort of each input, as in a `TuningSet`.
        wrong: (inputs,), whether each is misclassified or OOD.

    Returns:
        (2, terms + 1): the weights of each sum, with its intercept last.
    """
    is_ordinary = (kinds == "unchanged") & ~wrong
    is_used = is_ordinary | wrong
    sample_weights = _sample_weights(kinds, wrong, is_ordinary)[is_used]
    is_suspect = wrong[is_used]
    centre = terms[is_ordinary].mean(axis=0)
    spread = terms[is_ordinary].std(axis=0).clip(1e-3)
    design = np.column_stack([(terms - centre) / spread, np.ones(len(terms))])[is_used]

    n_layer_terms = len(centre) - N_LOGIT_TERMS
    initial = np.zeros((2, design.shape[1]))
    initial[0, :n_layer_terms] = 1 / n_layer_terms
    initial[1, n_layer_terms] = 1
    initial[:, -1] = INITIAL_INTERCEPT
    is_term = np.arange(design.shape[1]) < len(centre)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted log loss plus the ridge penalty, which spares the intercepts."""
        weights = flat.reshape(2, -1)
        sums = weights @ design.T
        moved = (weights - initial) * is_term
        log_odds = np.logaddexp(*sums)
        loss = sample_weights @ (np.logaddexp(0, log_odds) - is_suspect * log_odds) + RIDGE * (moved**2).sum()
        residuals = softmax(sums, axis=0) * sample_weights * (expit(log_odds) - is_suspect)
        return loss, (residuals @ design + 2 * RIDGE * moved).ravel()

    bounds = [(0 if each else None, None) for each in is_term] * 2
    fitted = scipy.optimize.minimize(loss_and_gradient, initial.ravel(), jac=True, bounds=bounds).x.reshape(
        2, -1
    )
    # Back from standardised terms to raw ones.
    weights = fitted[:, :-1] / spread
    return np.column_stack([weights, fitted[:, -1] - weights @ centre])


def _sample_weights(kinds: np.ndarray, wrong: np.ndarray, is_ordinary: np.ndarray) -> np.ndarray:
    """(inputs,): those of the suspect inputs sum to 1, and so do those of the ordinary ones."""
    suspect = np.zeros(len(kinds))
    for kind, weight in SUSPECT_WEIGHTS.items():
        rows = wrong & (kinds == kind)
        suspect[rows] = weight / max(1, rows.sum())
    return suspect / suspect.sum() + is_ordinary / is_ordinary.sum()

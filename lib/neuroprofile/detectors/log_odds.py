"""A network's confidence as the log odds against its prediction, which still rank inputs where the softmax gives 1."""

import numpy as np
from scipy.special import log_softmax, logsumexp

# Log odds z become SCALE * asinh(z / SCALE): about z up to this size, and only logarithmically larger beyond it, so
# that no extreme input dominates a regression. Stored error models are scored with it: a change needs a new version.
LOG_ODDS_SCALE = 30.0


def log_odds_against(scores: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """log(P(another class) / P(the predicted class)) under the softmax of `scores`, compressed where it is extreme.

    Args:
        scores: logits or other class scores, (inputs, classes), or a stack of such, (..., inputs, classes).
        predictions: (inputs,), the class to give the odds against. It need not have the top score.

    Returns:
        (..., inputs).
    """
    predicted = (..., np.arange(len(predictions)), predictions)
    others = scores.astype(np.float64)
    others[predicted] = -np.inf
    # SciPy's logsumexp takes several times as long for one input.
    top = others.max(axis=-1)
    log_odds = top + np.log(np.exp(others - top[..., None]).sum(axis=-1)) - scores[predicted]
    return LOG_ODDS_SCALE * np.arcsinh(log_odds / LOG_ODDS_SCALE)


def error_log_odds(*logits: np.ndarray) -> np.ndarray:
    """(inputs,): the network's own log odds that its prediction is wrong. An audit's tables call this "doubt".

    With several arrays (inputs, classes), such as those of augmented inputs, their probabilities are averaged. The
    prediction is that of the first.
    """
    log_probabilities = log_softmax(np.array(logits, float), axis=2)
    return log_odds_against(logsumexp(log_probabilities, axis=0), logits[0].argmax(axis=1))

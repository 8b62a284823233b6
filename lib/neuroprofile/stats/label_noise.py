"""Finds labels that are probably wrong, with a model of class-conditional label noise."""

import numpy as np
import pandas as pd
import scipy
from scipy.special import softmax

from neuroprofile.arrays import batches

MAX_OTHER_CLASSES = 10  # that are considered as an input's true class, which bounds memory with many classes
EM_ITERATIONS = 6  # chosen by trial
INITIAL_NOISE_RATE = 0.03  # the share of wrong labels that the first iteration assumes
MIN_NOISE_RATE = 1e-6  # since a rate of 0 could never rise again
PRIOR_INPUTS = 3000  # imaginary inputs of each class, whose wrong labels are spread evenly; chosen by trial
LOG_SHARPNESS_BOUNDS = (-3, 4)  # of the factor on the standardised logits, which is thus 0.05 to 55


def doubtful_labels(logits: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    """The posterior probability that each label is wrong.

    The model is P(true class | input) = softmax(logits / T), and P(label | true class) = a noise matrix that
    does not depend on the input. Expectation-maximisation fits the temperature T and the matrix to the given
    labels. So a confusion that is common in this set needs less evidence from the logits.

    Args:
        logits: (inputs, classes), of a network that was not trained on these inputs.
        labels: (inputs,), the given class indices.

    Returns:
        A row for each input. `suspicion` is the probability that its label is wrong, and `likelier` is its most
        probable other class.
    """
    n_inputs, n_classes = logits.shape
    # All arrays below are (inputs, candidates). Column 0 is for the given label.
    candidates = _candidate_classes(logits, labels)
    scores = np.take_along_axis(logits, candidates, axis=1).astype(float)
    scores /= scores.std(axis=1).mean() or 1
    is_label = candidates == labels[:, None]
    # The cell of the noise matrix that each candidate belongs to.
    _, cells = np.unique(candidates * n_classes + labels[:, None], return_inverse=True)

    def uniform_noise(rate: float) -> np.ndarray:
        return np.where(is_label, 1 - rate, rate / (n_classes - 1))

    label_given_class = uniform_noise(INITIAL_NOISE_RATE)
    for _ in range(EM_ITERATIONS):
        posterior = _posterior(scores, label_given_class)
        suspicion = posterior[:, 1:].sum(axis=1)
        noise_rate = max(posterior[:, 1:].sum() / n_inputs, MIN_NOISE_RATE)
        cell_counts = np.bincount(cells.ravel(), weights=posterior.ravel())[cells]
        class_counts = np.bincount(candidates.ravel(), weights=posterior.ravel())[candidates]
        prior_counts = PRIOR_INPUTS * uniform_noise(noise_rate)
        label_given_class = (cell_counts + prior_counts) / (class_counts + PRIOR_INPUTS)

    best_other = 1 + posterior[:, 1:].argmax(axis=1)
    return pd.DataFrame({"likelier": candidates[np.arange(n_inputs), best_other], "suspicion": suspicion})


def _candidate_classes(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(inputs, candidates): each input's label, and then the other classes with the highest logits."""
    n_classes = logits.shape[1]
    n_others = min(MAX_OTHER_CLASSES, n_classes - 1)
    others = np.empty((len(labels), n_others), np.int64)
    for part in batches(logits.shape):
        is_label = np.arange(n_classes) == labels[part, None]
        highest_first = np.argsort(np.where(is_label, np.inf, -logits[part]), axis=1)
        others[part] = highest_first[:, :n_others]
    return np.column_stack([labels, others])


def _posterior(scores: np.ndarray, label_given_class: np.ndarray) -> np.ndarray:
    """P(true class | input, label), at the temperature under which the given labels are most likely."""

    def joint(log_sharpness: float) -> np.ndarray:
        class_given_input = softmax(scores * np.exp(log_sharpness), axis=1)
        return class_given_input * label_given_class + 1e-300  # never 0, for the logarithm

    def negative_log_likelihood(log_sharpness: float) -> float:
        return -np.log(joint(log_sharpness).sum(axis=1)).sum()

    best = scipy.optimize.minimize_scalar(negative_log_likelihood, bounds=LOG_SHARPNESS_BOUNDS)
    probabilities = joint(best.x)
    return probabilities / probabilities.sum(axis=1, keepdims=True)

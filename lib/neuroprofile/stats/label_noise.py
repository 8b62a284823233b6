"""Which labels are probably wrong, by a model of noisy labels that is fitted to the set itself."""

import numpy as np
import pandas as pd
import scipy
from scipy.special import softmax

from neuroprofile.arrays import batches

_CANDIDATES, _ROUNDS, _FIRST_GUESS = 10, 6, 0.03
_PRIOR = 3000  # imaginary images of each class, whose wrong labels go to all other classes alike


def doubtful_labels(logits: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    """For each image, its likeliest other class, and the "suspicion" from 0 to 1 that its label is wrong.

    The true class is taken to follow the logits at some temperature, and the label to follow the true class by a
    matrix of mix-ups. Expectation-maximisation fits both, so a mix-up that is common needs less evidence.
    The layers are not used: they added under 0.005 to the average precision.
    """
    n_classes, given = logits.shape[1], labels[:, None]
    others = []
    for part in batches(logits.shape):
        masked = np.where(np.arange(n_classes) == given[part], np.inf, -logits[part])
        likeliest = np.argsort(masked, axis=1)[:, : min(_CANDIDATES, n_classes - 1)]
        others.append(likeliest.copy())  # a view would keep the order of all classes in memory
    classes = np.hstack([given, np.vstack(others)])
    scores = np.take_along_axis(logits, classes, axis=1).astype(float)
    scores /= scores.std(axis=1).mean() or 1
    pairs = np.unique(classes * n_classes + given, return_inverse=True)[1].reshape(classes.shape)

    def evenly(rate: float) -> np.ndarray:
        return np.where(classes == given, 1 - rate, rate / (n_classes - 1))

    def joint(sharpness: float) -> np.ndarray:
        return softmax(scores * np.exp(sharpness), axis=1) * mix_ups + 1e-300

    mix_ups = evenly(_FIRST_GUESS)
    for _ in range(_ROUNDS):
        best = scipy.optimize.minimize_scalar(lambda x: -np.log(joint(x).sum(axis=1)).sum(), bounds=(-3, 4))
        chances = joint(best.x)
        chances /= chances.sum(axis=1, keepdims=True)
        seen, of_class = (np.bincount(x.ravel(), chances.ravel())[x] for x in (pairs, classes))
        rate = max(chances[:, 1:].sum() / len(labels), 1e-6)
        mix_ups = (seen + _PRIOR * evenly(rate)) / (of_class + _PRIOR)
    likelier = classes[np.arange(len(labels)), 1 + chances[:, 1:].argmax(axis=1)]
    return pd.DataFrame({"likelier": likelier, "suspicion": chances[:, 1:].sum(axis=1)})

"""The fixed weights by which an untuned monitor combines the novelty of several layers with the logits.

`by_layer` is always (inputs, layers): the novelty of each earlier layer, and last that of the penultimate layer.
"""

from typing import NamedTuple, Self

import numpy as np

from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.detectors.novelty import inverse_std

# Standard deviations that novelty alone loses in the soft maximum; chosen by trial.
# Stored monitors are scored with it, so a change needs a new format version.
NOVELTY_HANDICAP = 0.5


class Blend(NamedTuple):
    """Two linear maps, whose results have the mean 0 and the standard deviation 1 on typical inputs.

    The last entry of each array is the intercept. Stored monitors name their arrays after these fields.

    Attributes:
        novelty_weights: (layers + 1,), from each layer's novelty to the overall novelty.
        strangeness_weights: (3,), from the overall novelty and `faintness` to their standardised sum.
    """

    novelty_weights: np.ndarray
    strangeness_weights: np.ndarray

    @classmethod
    def fit(cls, by_layer: np.ndarray, logits: np.ndarray) -> Self:
        """From typical inputs. The penultimate layer weighs as much as all earlier layers together."""
        known = has_class_model(by_layer)
        if known.any():
            by_layer = by_layer[known]
            logits = logits[known]
        else:
            by_layer = np.zeros_like(by_layer)

        earlier = by_layer[:, :-1]
        n_earlier = earlier.shape[1]
        weight = inverse_std(earlier.mean(axis=1)) / n_earlier
        novelty_weights = _standardised_weights(by_layer, [weight] * n_earlier + [1])

        terms = np.column_stack([linear(by_layer, novelty_weights), faintness(logits)])
        strangeness_weights = _standardised_weights(terms, [1, inverse_std(terms[:, 1])])
        return cls(novelty_weights=novelty_weights, strangeness_weights=strangeness_weights)

    def novelty(self, by_layer: np.ndarray) -> np.ndarray:
        """The overall novelty, (inputs,)."""
        return np.where(has_class_model(by_layer), linear(by_layer, self.novelty_weights), UNSEEN)

    def score(self, novelty: np.ndarray, doubt: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """(inputs,): the log-sum-exp of novelty, of doubt, and of novelty plus faintness."""
        strangeness = linear(np.column_stack([novelty, faintness(logits)]), self.strangeness_weights)
        score = np.logaddexp.reduce([novelty - NOVELTY_HANDICAP, doubt, strangeness])
        return np.minimum(score, UNSEEN)


def has_class_model(by_layer: np.ndarray) -> np.ndarray:
    """(inputs,): whether the predicted class had training inputs."""
    return by_layer[:, -1] < UNSEEN


def faintness(logits: np.ndarray) -> np.ndarray:
    """(inputs,): -ln(1 + the top logit - the mean logit), which is high when no class stands out."""
    mean = logits.sum(axis=1, dtype=np.float64) / logits.shape[1]
    return -np.log1p(logits.max(axis=1) - mean)


def linear(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sum of `columns` (inputs, n). The last of the n + 1 `weights` is the intercept."""
    return columns @ weights[:-1] + weights[-1]


def _standardised_weights(columns: np.ndarray, weights: list[float]) -> np.ndarray:
    """`weights`, rescaled and with an intercept, so that `linear` standardises the weighted sum of `columns`."""
    total = columns @ weights
    return np.append(weights, -total.mean()) * inverse_std(total)

"""Putting the monitor's raw terms on one scale."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

# Of the soft maximum over the losing logits, as a share of the usual spread of the logits.
_TEMPERATURE = 0.2


class Scales(NamedTuple):
    """Novelty and doubt are linear in the raw terms, with mean 0 and deviation 1 on ordinary inputs.

    Stored monitors hold these fields in this order.
    """

    temperature: float
    ratio_weight: float
    residual_weight: float
    novelty_offset: float
    doubt_weight: float
    doubt_offset: float

    @classmethod
    def fit(
        cls, ratio: np.ndarray, residual: np.ndarray, logits: np.ndarray, *, use_residual: bool
    ) -> "Scales":
        known = ~np.isnan(ratio)
        ratio, residual = (term[known] if known.any() else np.zeros(1) for term in (ratio, residual))
        weights = np.array([per_deviation(ratio), per_deviation(residual) if use_residual else 0])
        weights *= per_deviation(weights @ (ratio, residual))
        temperature = _TEMPERATURE * float(np.median(logits.std(axis=1))) or 1.0
        narrowness = _narrowness(logits, temperature)
        doubt_weight = per_deviation(narrowness)
        offsets = -(weights @ (ratio, residual)).mean(), -doubt_weight * narrowness.mean()
        return cls(temperature, weights[0], weights[1], offsets[0], doubt_weight, offsets[1])

    def novelty(self, ratio: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return self.ratio_weight * ratio + self.residual_weight * residual + self.novelty_offset

    def doubt(self, logits: np.ndarray) -> np.ndarray:
        return self.doubt_weight * _narrowness(logits, self.temperature) + self.doubt_offset


def _narrowness(logits: np.ndarray, temperature: float) -> np.ndarray:
    """How narrowly the top logit beats a soft maximum of the others, on a log scale."""
    behind = np.sort(logits.astype(np.float64), axis=1)
    behind = (behind[:, :-1] - behind[:, -1:]) / temperature
    lead = temperature * (np.log(behind.shape[1]) - logsumexp(behind, axis=1))
    return -np.log1p(np.maximum(lead, 0))


def per_deviation(values: np.ndarray) -> float:
    return float(1 / values.std()) if values.std() > 1e-6 else 1.0

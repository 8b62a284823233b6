"""Scores from the logits alone. Softmax rounds to 1 for confident inputs, so they stay in log space."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy.special import log_softmax, logsumexp

from neuroprofile.detectors.baselines.common import Baseline
from neuroprofile.trace import Trace

TEMPERATURES = (1.0, 0.1, 0.3, 3.0, 10.0)


def _ranked_log_probabilities(trace: Trace) -> np.ndarray:
    """(inputs, classes), with the predicted class last."""
    return log_softmax(np.sort(trace.logits.astype(np.float64), axis=1), axis=1)


def _log_doubt(trace: Trace) -> np.ndarray:
    """ln(1 - the largest probability)."""
    return logsumexp(_ranked_log_probabilities(trace)[:, :-1], axis=1)


def _log_gini(trace: Trace) -> np.ndarray:
    """ln(1 - sum of p squared), as the sum of p(1 - p), in which nothing cancels."""
    log_p = _ranked_log_probabilities(trace)
    others = log_p[:, :-1]
    log_rest = np.column_stack([np.log1p(-np.exp(others)), logsumexp(others, axis=1)])
    return logsumexp(log_p + log_rest, axis=1)


def _negative_gap(trace: Trace) -> np.ndarray:
    return -trace.logit_gap.astype(np.float64)


FORMULAS: dict[str, Callable[[Trace], np.ndarray]] = {
    "max_softmax": _log_doubt,
    "deep_gini": _log_gini,
    "logit_gap": _negative_gap,
}


@dataclass
class Confidence(Baseline):
    formula: str

    @property
    def name(self) -> str:
        return self.formula

    def score(self, trace: Trace) -> np.ndarray:
        return FORMULAS[self.formula](trace) if len(trace) else np.empty(0)


@dataclass
class Energy(Baseline):
    """Minus the soft maximum of the logits. Centring them treats both classes of a sigmoid output alike."""

    temperature: float = 1.0
    centred: bool = False
    name = "energy"

    @property
    def options(self) -> str:
        return f"temperature {self.temperature:g}" + (", centred logits" if self.centred else "")

    def score(self, trace: Trace) -> np.ndarray:
        logits = trace.logits.astype(np.float64)
        if self.centred:
            logits -= logits.mean(axis=1, keepdims=True)
        return -self.temperature * np.logaddexp.reduce(logits / self.temperature, axis=1)

    def variants(self) -> Iterator[Self]:
        for centred, temperature in product((False, True), TEMPERATURES):
            yield self.but(temperature=temperature, centred=centred)

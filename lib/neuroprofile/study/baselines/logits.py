"""Baselines that read only the logits z, or their softmax p, and so need no fit.

Scores of probabilities are computed as logarithms. That keeps their order, and very confident inputs do not tie.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import log_softmax

from neuroprofile.study.baselines.base import Baseline, variants
from neuroprofile.trace import Trace

ENERGY_OPTIONS = {"temperature": (1, 0.1, 0.3, 3, 10), "centred": (False, True)}


def fit_logit_scores(train: Trace, labels: np.ndarray) -> Iterator[Baseline]:
    """The four scores of this file. The training set is not used."""
    yield Baseline(name="max_softmax", score=max_softmax)
    yield Baseline(name="deep_gini", score=deep_gini)
    yield Baseline(name="logit_gap", score=negated_logit_gap)
    yield from variants("energy", energy, ENERGY_OPTIONS)


def max_softmax(trace: Trace) -> np.ndarray:
    """The maximum softmax probability, as log(1 - max_c p_c).

    Hendrycks and Gimpel, "A Baseline for Detecting Misclassified and Out-of-Distribution Examples in Neural
    Networks", ICLR 2017.
    """
    log_others = _sorted_log_probabilities(trace)[:, :-1]
    return np.logaddexp.reduce(log_others, axis=1)


def deep_gini(trace: Trace) -> np.ndarray:
    """The Gini impurity of the probabilities, as log(1 - sum_c p_c^2) = log(sum_c p_c (1 - p_c)).

    Feng et al., "DeepGini: Prioritizing Massive Tests to Enhance the Robustness of Deep Neural Networks",
    ISSTA 2020.
    """
    log_p = _sorted_log_probabilities(trace)
    # The top probability may round to 1, so its complement is summed from the other classes.
    log_complements = np.column_stack([np.log1p(-np.exp(log_p[:, :-1])), max_softmax(trace)])
    return np.logaddexp.reduce(log_p + log_complements, axis=1)


def negated_logit_gap(trace: Trace) -> np.ndarray:
    """The second largest logit minus the largest. It is 0 on the decision boundary, and negative elsewhere."""
    return -trace.logit_gap.astype(float)


def energy(trace: Trace, temperature: float, centred: bool) -> np.ndarray:
    """The free energy -T log(sum_c exp(z_c / T)), at the temperature T.

    Liu, Wang, Owens and Li, "Energy-based Out-of-distribution Detection", NeurIPS 2020.

    `centred` is our addition. It first subtracts each input's mean logit, which treats the two classes of a
    single sigmoid output alike.
    """
    logits = trace.logits.astype(float)
    if centred:
        logits -= logits.mean(axis=1, keepdims=True)
    return -temperature * np.logaddexp.reduce(logits / temperature, axis=1)


def _sorted_log_probabilities(trace: Trace) -> np.ndarray:
    """(inputs, classes), with each input's predicted class last."""
    return log_softmax(np.sort(trace.logits.astype(float)), axis=1)

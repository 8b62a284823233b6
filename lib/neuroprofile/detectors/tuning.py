"""Tuning the monitor: learning what each of its terms is worth for one network.

The monitor's score is the soft maximum of two weighted sums of its terms, log(exp(a) + exp(b)). That score is fitted
as the log odds that an input is suspect, by weighted logistic regression. Suspect inputs are the misclassified and the
out-of-distribution (OOD) ones of a `TuningSet`, and ordinary inputs are its clean, correctly classified ones.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import expit, softmax

from neuroprofile.arrays import Array, as_many_as_fit, child_seed, end_to_end, evenly
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.kinds import InputKind
from neuroprofile.data.dataset import Split

# The label of an out-of-distribution (OOD) input, for which every prediction is wrong.
NO_CLASS = -1
# These bound the time of tuning, for which the number of values in the held-out inputs stands in.
MAX_TUNING_INPUTS = 2000
MAX_TUNING_VALUES = 5_000_000
MIN_TUNING_INPUTS = 150  # however large they are, or too few would be misclassified

# The relative weight in the loss of each sort of suspect input. Together they weigh as much as the ordinary ones.
# These and the next three constants were chosen by trial, on images that no reported figure comes from.
SUSPECT_WEIGHTS = {"unchanged": 0.1, "changed": 0.5}
OOD_WEIGHT = 1.0  # of each sort
RIDGE = 1e-3  # the pull of each weight towards its starting value
INITIAL_INTERCEPT = -1.5
N_LOGIT_TERMS = 3  # the last terms come from the logits, and the first of those is the doubt


class TuningSet(NamedTuple):
    """Clean, corrupted and OOD inputs, on which the monitor learns what a suspect input looks like.

    Attributes:
        images: (inputs, ...).
        labels: (inputs,), output indices, or `NO_CLASS`.
        kinds: (inputs,), "unchanged", "changed" or the name of a sort of OOD input.
    """

    images: Array
    labels: np.ndarray
    kinds: np.ndarray


def tuning_size(shape: tuple[int, ...]) -> int:
    """The most held-out inputs of this shape that `tuning_set` uses."""
    return max(MIN_TUNING_INPUTS, as_many_as_fit(shape, MAX_TUNING_INPUTS, MAX_TUNING_VALUES))


def tuning_set(kind: type[InputKind], held_out: Split, seed: int) -> TuningSet:
    """Labelled inputs that the network was not trained on, corrupted copies of them, and the kind's OOD inputs."""
    held_out = held_out[evenly(range(len(held_out)), tuning_size(held_out.images.shape[1:]))]
    parts = [("unchanged", held_out.images, held_out.labels)]
    n_copies = math.ceil(len(held_out) / 2)
    for name in kind.tuning_families:
        family = kind.families[name].fitted_to(held_out.images)
        copies = Copies.drawn(held_out, family, n_copies, 0, child_seed(seed, name))
        parts.append(("changed", copies.images, held_out.labels[copies.places]))
    for name, ood_inputs in kind.tuning_ood(held_out.images, seed).items():
        parts.append((name, ood_inputs, np.full(len(ood_inputs), NO_CLASS)))

    kinds, inputs, labels = zip(*parts, strict=True)
    sizes = [len(each) for each in labels]
    return TuningSet(images=end_to_end(inputs), labels=np.concatenate(labels), kinds=np.repeat(kinds, sizes))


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
    for kind in np.unique(kinds):
        rows = wrong & (kinds == kind)
        suspect[rows] = SUSPECT_WEIGHTS.get(kind, OOD_WEIGHT) / max(1, rows.sum())
    return suspect / suspect.sum() + is_ordinary / is_ordinary.sum()

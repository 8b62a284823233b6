"""Learning what each of the monitor's terms is worth for one network, from held-out images and changes of them."""

from typing import NamedTuple, Self

import numpy as np
import scipy
from scipy.special import expit, softmax

from neuroprofile.arrays import Array, as_many_as_fit, child_seed, end_to_end, evenly
from neuroprofile.changes.catalogue import GEOMETRIC, NATURAL
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.photometric import without_content
from neuroprofile.data.dataset import Split, pixel_range_of

# What each kind of image weighs. One that has a label counts only if the network gets it wrong.
_WEIGHTS = {"unchanged": 0.1, "changed": 0.5, "torn": 1.0, "blotches": 1.0}
_FEWEST, _MOST, _MOST_MADE, _MOST_VALUES = 150, 2000, 300, 5_000_000  # images, and pixel values among them
_RIDGE, _NO_LABEL = 1e-3, -1
_FROM_LOGITS = 3  # the last terms, of which the first is the doubt


class TuningSet(NamedTuple):
    """No image is turned, shifted, scaled or pure pixel noise, since the monitor is judged on those."""

    images: Array
    labels: np.ndarray
    kinds: np.ndarray

    @classmethod
    def of(cls, held: Split, seed: int) -> Self:
        held = held[evenly(range(len(held)), tuning_size(shape := held.images.shape[1:]))]
        parts = [("unchanged", held.images, held.labels)]
        for name in (name for name in NATURAL if name not in GEOMETRIC):
            family, count = NATURAL[name].suited(held.images), -(-len(held) // 2)
            copies = Copies.drawn(held, family, count, 0, child_seed(seed, name))
            parts.append(("changed", copies.images, held.labels[copies.places]))
        # With its quarters swapped across, a picture keeps its textures and loses its subject.
        some = held.images[evenly(range(len(held)), as_many_as_fit(shape, _MOST_MADE, _MOST_VALUES))]
        torn, none = np.roll(some, (shape[0] // 2, shape[1] // 2), (1, 2)), np.full(len(some), _NO_LABEL)
        blotches = without_content(shape, len(some), pixel_range_of(some), seed, max(shape[:2]) / 3)
        kinds, images, labels = zip(*parts, ("torn", torn, none), ("blotches", blotches, none), strict=True)
        return cls(end_to_end(images), np.concatenate(labels), np.repeat(kinds, [*map(len, labels)]))


def tuning_size(image_shape: tuple[int, ...]) -> int:
    """The most held-out images that tuning uses."""
    return max(_FEWEST, as_many_as_fit(image_shape, _MOST, _MOST_VALUES))


def fit_weights(terms: np.ndarray, kinds: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """(2, terms + 1), with the constant last: two sums, whose soft maximum is the log odds of being suspect.

    One starts from the layers and the other from the doubt. No weight is negative, so that being stranger in any
    way, as an image of an unforeseen kind may be, never lowers the score.
    """
    usual = (kinds == "unchanged") & ~wrong
    counts = sum(x * (rows := wrong & (kinds == kind)) / max(1, rows.sum()) for kind, x in _WEIGHTS.items())
    counts = (counts / np.sum(counts) + usual / usual.sum())[usual | wrong]
    centre, spread = terms[usual].mean(axis=0), terms[usual].std(axis=0).clip(1e-3)
    design = np.column_stack([(terms - centre) / spread, np.ones(len(terms))])[usual | wrong]
    wrong, is_term = wrong[usual | wrong], np.arange(design.shape[1]) < len(centre)
    prior = np.where(is_term, 0, [[-1.5], [-1.5]])
    prior[0, : -1 - _FROM_LOGITS], prior[1, -1 - _FROM_LOGITS] = 1 / (len(centre) - _FROM_LOGITS), 1

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        sums, away = flat.reshape(2, -1) @ design.T, (flat.reshape(2, -1) - prior) * is_term
        odds = np.logaddexp(*sums)
        loss = counts @ (np.logaddexp(0, odds) - wrong * odds) + _RIDGE * (away**2).sum()
        slopes = softmax(sums, axis=0) * counts * (expit(odds) - wrong) @ design + 2 * _RIDGE * away
        return loss, slopes.ravel()

    bounds = [(0 if each else None, None) for each in is_term] * 2
    found = scipy.optimize.minimize(cost, prior.ravel(), jac=True, bounds=bounds).x.reshape(2, -1)
    return np.column_stack([weights := found[:, :-1] / spread, found[:, -1] - weights @ centre])

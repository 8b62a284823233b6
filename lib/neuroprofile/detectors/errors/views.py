"""Views: copies of an image, so slightly changed that the model should give the same answer."""

from collections.abc import Mapping

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from neuroprofile.changes.geometric import Fill, transform

AS_GIVEN = "as given"
# Whether it is mirrored left to right, and then its steps to the right and down. Stored models name these.
VIEWS = {
    "flip and shift": (True, 1, 1),
    "flip": (True, 0, 0),
    "shift": (False, 1, 1),
    "shift back": (False, -1, -1),
    "shift across": (False, 1, -1),
}
_STEPS_PER_SIDE = 32


def viewed(images: np.ndarray, view: str, fill: Fill) -> np.ndarray:
    if view == AS_GIVEN:
        return images
    mirrored, right, down = VIEWS[view]
    images = np.ascontiguousarray(images[:, :, ::-1]) if mirrored else images
    step = max(1, round(min(images.shape[1:3]) / _STEPS_PER_SIDE))
    return transform(images, shift=(right * step, down * step), fill=fill) if right or down else images


def helpful_views(logits: Mapping[str, np.ndarray], labels: np.ndarray, most: int) -> list[str]:
    """One after another, the view whose logits most improve the average, for as long as one does."""
    chosen = [AS_GIVEN]
    while len(chosen) <= most:
        total = np.sum([logits[name] for name in chosen], axis=0)
        losses = {name: _loss(total + logits[name], labels) for name in VIEWS if name not in chosen}
        if not losses or min(losses.values()) >= _loss(total, labels):
            break
        chosen.append(min(losses, key=losses.__getitem__))
    return chosen[1:]


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Cross-entropy at the best temperature, so that a view earns nothing by only softening the logits."""
    logits = logits / (logits.std(axis=1).mean() or 1)

    def at(sharpness: float) -> float:
        return float(-log_softmax(logits * np.exp(sharpness), axis=1)[np.arange(len(labels)), labels].mean())

    return float(minimize_scalar(at, bounds=(-3, 4), options={"xatol": 0.02}).fun)

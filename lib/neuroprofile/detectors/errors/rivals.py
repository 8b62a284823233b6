"""What the logits alone say of the two questions that the error model answers."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from neuroprofile.arrays import Array, batches
from neuroprofile.changes.geometric import Fill
from neuroprofile.detectors.errors.opinions import odds_against
from neuroprofile.detectors.errors.views import viewed
from neuroprofile.trace import Traceable


def logits_of_views(net: Traceable, images: Array, views: Sequence[str], fill: Fill) -> list[np.ndarray]:
    parts = list(batches(images.shape))
    return [
        np.vstack([net.trace(viewed(images[part], view, fill)).logits for part in parts]) for view in views
    ]


def doubt(*logits: np.ndarray) -> np.ndarray:
    """Confidence in the first array's predictions, averaged over all, as log odds against. Those never round to 1."""
    mean = logsumexp(log_softmax(np.array(logits, float), axis=2), axis=0)
    return odds_against(mean, logits[0].argmax(axis=1))


def confidence(logits: np.ndarray) -> np.ndarray:
    return softmax(logits.astype(float), axis=1).max(axis=1)


def thresholded_accuracy(sureness: np.ndarray, held_out: np.ndarray, held_out_accuracy: float) -> float:
    """ATC (Garg et al., 2022): the share above the threshold at which that share is right for held-out inputs."""
    return float((sureness >= np.quantile(held_out, 1 - held_out_accuracy)).mean())

"""The baselines of notebook 10, which use a network's own confidence to find its errors and estimate its accuracy."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from neuroprofile.arrays import Array, batches
from neuroprofile.changes.families import Fill
from neuroprofile.images.augmentation import augmented
from neuroprofile.trace import Traceable


def confidence(logits: np.ndarray) -> np.ndarray:
    """(inputs,): the softmax probability of the predicted class, for `logits` (inputs, classes)."""
    return softmax(logits.astype(float), axis=1).max(axis=1)


def augmented_logits(
    net: Traceable, images: Array, augmentations: Sequence[str], fill: Fill
) -> list[np.ndarray]:
    """For each named test-time augmentation, the logits (images, classes) of the images under it."""
    logits = []
    for name in augmentations:
        parts = [net.trace(augmented(images[part], name, fill)).logits for part in batches(images.shape)]
        logits.append(np.vstack(parts))
    return logits


def thresholded_accuracy(confidences: np.ndarray, held_out: np.ndarray, held_out_accuracy: float) -> float:
    """Estimate accuracy without labels, by average thresholded confidence (ATC).

    The threshold t is set so that the share of held-out confidences at or above t is the held-out accuracy. The
    estimate is the share of `confidences` at or above t. Garg, Balakrishnan, Lipton, Neyshabur and Sedghi,
    "Leveraging Unlabeled Data to Predict Out-of-Distribution Performance", ICLR 2022.

    Args:
        confidences: (inputs,), of the unlabelled inputs.
        held_out: (held-out inputs,), the confidences of labelled inputs.
        held_out_accuracy: the network's accuracy on those.
    """
    threshold = np.quantile(held_out, 1 - held_out_accuracy)
    return float((confidences >= threshold).mean())

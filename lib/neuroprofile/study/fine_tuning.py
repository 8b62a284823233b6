"""The training batches of notebook 07's experiment: fine-tuning on failures, against random augmentation."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, end_to_end
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.changes.families import PARAMETERS, Fill
from neuroprofile.changes.search import Failures
from neuroprofile.data.dataset import Split
from neuroprofile.images.geometric import Combination

# An endless stream of float32 images (images, height, width, channels) and their labels (images,).
Batches = Iterator[tuple[np.ndarray, np.ndarray]]

HALF_BATCH = 64  # images; two streams together give the study's default batch size of 128
IMAGES_PER_TRANSFORMATION = 4  # share one random transformation, which saves calls to the resampler


def random_batches(images: Array, labels: np.ndarray, seed: int) -> Batches:
    """Batches of `HALF_BATCH` images, drawn with replacement."""
    generator = np.random.default_rng(seed)
    while True:
        rows = generator.integers(len(images), size=HALF_BATCH)
        yield images[rows].astype(np.float32), labels[rows]


def failure_batches(searches: Sequence[Failures], seed: int) -> Batches:
    """Random batches of the failing images that these searches found, with their true labels."""
    images = end_to_end([failures.images for failures in searches])
    labels = np.concatenate([failures.origin.labels for failures in searches])
    return random_batches(images, labels, seed)


def augmented_batches(source: Batches, grids: Iterable[pd.DataFrame], fill: Fill, seed: int) -> Batches:
    """Plain data augmentation: the images of `source`, each under a random row of a random geometric grid."""
    generator = np.random.default_rng(seed)
    geometric = Combination()  # applies any rotation, shift and scaling
    parameters = [grid[PARAMETERS].to_numpy() for grid in grids]
    for images, labels in source:
        chosen_grids = generator.integers(len(parameters), size=len(images) // IMAGES_PER_TRANSFORMATION)
        chosen_rows = [generator.choice(parameters[number]) for number in chosen_grids]
        changes = pd.DataFrame(np.repeat(chosen_rows, IMAGES_PER_TRANSFORMATION, axis=0), columns=PARAMETERS)
        originals = Split(images=images, labels=labels, rows=np.arange(len(labels)))
        yield TransformedInputs(originals, geometric, changes, fill)[:], labels


def mixed_batches(first: Batches, second: Batches) -> Batches:
    """Batches that join a batch of each stream."""
    for (images, labels), (more_images, more_labels) in zip(first, second, strict=True):
        yield np.concatenate([images, more_images]), np.concatenate([labels, more_labels])

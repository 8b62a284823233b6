"""Synthetic out-of-distribution (OOD) images, and the set of images on which the monitor is tuned."""

import math

import numpy as np

from neuroprofile.arrays import as_many_as_fit, child_seed, end_to_end, evenly
from neuroprofile.changes.copies import Copies
from neuroprofile.changes.kinds import NO_CLASS, TuningSet
from neuroprofile.data.dataset import Split
from neuroprofile.images.catalogue import DEFAULT_FAMILIES, GEOMETRIC
from neuroprofile.images.framing import Framing
from neuroprofile.images.pixel_range import pixel_range_of

# The chances that a synthetic image is blank, smooth noise, or the finest noise. Chosen by trial.
NOISE_MIX = (0.2, 0.5, 0.3)
# These bound the time of tuning, for which the number of pixel values stands in.
MAX_TUNING_IMAGES = 2000
MAX_OOD_IMAGES = 300  # of each sort
MAX_TUNING_VALUES = 5_000_000
MIN_TUNING_IMAGES = 150  # however large they are, or too few would be misclassified


def noise_images(
    shape: tuple[int, ...], count: int, pixel_range: tuple[float, float], seed: int, finest: float = 0
) -> np.ndarray:
    """(count, *shape) images of no class: blank frames, and grey or coloured noise from coarse to fine.

    Each is a square of uniformly random cells, resized to `shape`. It has at most `finest` cells a side, by default
    one for each pixel.
    """
    generator = np.random.default_rng(seed)
    height, width, channels = (*shape, 1)[:3]
    images = np.empty((count, height, width, channels), np.float32)
    for image in images:
        fineness = generator.choice([0, generator.random(), 1], p=NOISE_MIX)
        side = max(1, round((finest or max(height, width)) ** fineness))
        cells = generator.uniform(*pixel_range, (side, side, generator.choice([1, channels])))
        image[:] = Framing(resize=(height, width)).of_array(cells.astype(np.float32))
    return images.reshape(count, *shape)


def tuning_size(shape: tuple[int, ...]) -> int:
    """The most held-out images of this shape that `tuning_set` uses."""
    return max(MIN_TUNING_IMAGES, as_many_as_fit(shape, MAX_TUNING_IMAGES, MAX_TUNING_VALUES))


def tuning_set(held_out: Split, seed: int) -> TuningSet:
    """Held-out images, corrupted copies of them, and two sorts of OOD image.

    A "torn" image has its quarters swapped diagonally, so it keeps its textures and loses its subject. "Blotches" are
    smooth noise. No image is rotated, shifted, scaled or pure pixel noise, since the study judges the monitor on those.
    """
    shape = held_out.images.shape[1:]
    height, width = shape[:2]
    held_out = held_out[evenly(range(len(held_out)), tuning_size(shape))]
    parts = [("unchanged", held_out.images, held_out.labels)]
    for name, family in DEFAULT_FAMILIES.items():
        if name not in GEOMETRIC:
            count = math.ceil(len(held_out) / 2)
            copies = Copies.drawn(
                held_out, family.fitted_to(held_out.images), count, 0, child_seed(seed, name)
            )
            parts.append(("changed", copies.images, held_out.labels[copies.places]))

    n_ood = as_many_as_fit(shape, MAX_OOD_IMAGES, MAX_TUNING_VALUES)
    sample = held_out.images[evenly(range(len(held_out)), n_ood)]
    no_labels = np.full(len(sample), NO_CLASS)
    torn = np.roll(sample, (height // 2, width // 2), axis=(1, 2))
    blotches = noise_images(shape, len(sample), pixel_range_of(sample), seed, finest=max(height, width) / 3)
    parts += [("torn", torn, no_labels), ("blotches", blotches, no_labels)]

    kinds, images, labels = zip(*parts, strict=True)
    sizes = [len(each) for each in labels]
    return TuningSet(images=end_to_end(images), labels=np.concatenate(labels), kinds=np.repeat(kinds, sizes))

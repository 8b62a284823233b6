"""Synthetic out-of-distribution (OOD) images."""

import numpy as np

from neuroprofile.arrays import Array, as_many_as_fit, evenly
from neuroprofile.images.framing import Framing
from neuroprofile.images.pixel_range import pixel_range_of

# The chances that a synthetic image is blank, smooth noise, or the finest noise. Chosen by trial.
NOISE_MIX = (0.2, 0.5, 0.3)
# These bound the time of tuning, for which the number of pixel values stands in.
MAX_OOD_IMAGES = 300  # of each sort
MAX_TUNING_OOD_VALUES = 5_000_000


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


def torn_and_blotched(held_out: Array, seed: int) -> dict[str, np.ndarray]:
    """Two sorts of OOD image, for the monitor to be tuned on.

    A "torn" image has its quarters swapped diagonally, so it keeps its textures and loses its subject. "Blotches" are
    smooth noise. None is pure pixel noise, since the study judges the monitor on that.
    """
    shape = held_out.shape[1:]
    height, width = shape[:2]
    count = as_many_as_fit(shape, MAX_OOD_IMAGES, MAX_TUNING_OOD_VALUES)
    sample = held_out[evenly(range(len(held_out)), count)]
    return {
        "torn": np.roll(sample, (height // 2, width // 2), axis=(1, 2)),
        "blotches": noise_images(
            shape, len(sample), pixel_range_of(sample), seed, finest=max(height, width) / 3
        ),
    }

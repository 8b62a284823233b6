"""Two kinds of input that the study derives from real images: noise, and transformed images that do not fail."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Made, ValueRange, batches
from neuroprofile.changes.copies import TransformedInputs
from neuroprofile.changes.families import Fill
from neuroprofile.changes.search import Failures
from neuroprofile.checks import require_choice
from neuroprofile.data.dataset import Split
from neuroprofile.trace import Trace, Traceable, joined

NOISE_KINDS = ("uniform", "by_column", "reseeded", "gaussian", "shuffled")
SURVIVOR_ATTEMPTS = 5  # random images to try under a transformation; bounds the time where nearly all fail


class Noise(Made):
    """A lazy array of seeded noise images. An image is drawn when it is read, and is the same every time.

    Args:
        like: real images (images, height, width, channels), whose shape and dtype the noise takes.
        n: the number of noise images.
        kind: one of these.
            "uniform": independent uniform pixels, drawn row by row from one generator.
            "by_column": the same draws, laid out column by column.
            "reseeded": uniform pixels, from a new generator for each image.
            "gaussian": normal pixels with the mean and standard deviation of real ones, clipped to their range.
            "shuffled": real images, each with its pixels in a random order.
        values: the range of the pixels.
        seed: for all draws.
    """

    def __init__(self, like: Array, n: int, kind: str, values: ValueRange, seed: int) -> None:
        require_choice("kind", kind, NOISE_KINDS)
        super().__init__((n, *like.shape[1:]), like.dtype)
        self._like = like
        self._kind = kind
        self._values = values
        self._seed = seed
        # The images come from one stream, a batch at a time. To draw a batch again, the generator is put back
        # into the state that it had before that batch.
        self._batches = list(batches(self.shape))
        self._generator = np.random.default_rng(seed)
        self._state_before = {0: self._generator.bit_generator.state}
        self._latest_number = -1
        self._latest_batch = np.empty(0)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape[1:]), self.dtype)
        batch_size = self._batches[0].stop if self._batches else 1
        numbers, positions = np.divmod(rows, batch_size)
        for number in np.unique(numbers):
            in_batch = numbers == number
            images[in_batch] = self._batch(number)[positions[in_batch]]
        return images

    def _batch(self, wanted: int) -> np.ndarray:
        """The batch of this number. Any batches before it that were never drawn are drawn first."""
        if wanted != self._latest_number:
            first = min(wanted, max(self._state_before))
            self._generator.bit_generator.state = self._state_before[first]
            for number in range(first, wanted + 1):
                self._latest_batch = self._draw(self._batches[number]).astype(self.dtype)
                self._latest_number = number
                self._state_before[number + 1] = self._generator.bit_generator.state
        return self._latest_batch

    def _draw(self, part: slice) -> np.ndarray:
        """The images of the rows `part`, from the generator's present state."""
        generator = self._generator
        n = part.stop - part.start
        height, width, channels = self.shape[1:]
        if self._kind == "uniform":
            return self._uniform(generator, (n, height, width, channels))
        if self._kind == "by_column":
            return self._uniform(generator, (n, width, height, channels)).swapaxes(1, 2)
        if self._kind == "reseeded":
            generators = (np.random.default_rng([self._seed, row]) for row in range(part.start, part.stop))
            return np.array([self._uniform(each, self.shape[1:]) for each in generators])

        real = self._like[generator.integers(len(self._like), size=n)]
        if self._kind == "gaussian":
            pixels = generator.normal(real.mean(), real.std(), real.shape)
            pixels = pixels.clip(self._values.low, self._values.high)
            return pixels.round() if self._values.whole else pixels
        # The channels of a pixel stay together.
        order = generator.permuted(np.tile(np.arange(height * width), (n, 1)), axis=1)
        shuffled = np.take_along_axis(real.reshape(n, -1, channels), order[:, :, None], axis=1)
        return shuffled.reshape(real.shape)

    def _uniform(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        low, high, whole = self._values
        if whole:
            return generator.integers(int(low), int(high), shape, endpoint=True)
        return generator.uniform(low, high, shape)


class Survivors(NamedTuple):
    """Transformed images that are still classified correctly.

    Attributes:
        origin: the images before their transformation.
        strengths: (survivors,), indexed by the row of the failure that had the same transformation.
        trace: of the transformed images.
    """

    origin: Split
    strengths: pd.Series
    trace: Trace


def survivors(net: Traceable, found: Failures, *, fill: Fill, seed: int) -> Survivors:
    """A control group for the failures of a search: other images under the same transformations that do not fail.

    Each failure's transformation is applied to a random one of the searched images. If that image fails too,
    another is drawn. Merely dropping it would leave the survivors with milder transformations than the failures.
    """
    generator = np.random.default_rng(seed)
    unmatched = found.table
    positions = []
    strengths = []
    traces = []
    for _ in range(SURVIVOR_ATTEMPTS):
        drawn = generator.integers(max(1, len(found.tried)), size=len(unmatched))
        trace = net.trace(TransformedInputs(found.tried[drawn], found.family, unmatched, fill))
        survived = trace.predictions == found.tried.labels[drawn]
        positions.append(drawn[survived])
        strengths.append(unmatched.strength[survived])
        traces.append(trace[survived])
        unmatched = unmatched[~survived]
        if unmatched.empty:
            break
    return Survivors(
        origin=found.tried[np.concatenate(positions)], strengths=pd.concat(strengths), trace=joined(traces)
    )

"""Images of pure noise: the paper's control set, and the variants that it leaves open."""

import numpy as np

from neuroprofile.arrays import Array, Made, ValueRange, batches
from neuroprofile.checks import require_choice

NOISE_KINDS = ("uniform", "by_column", "reseeded", "gaussian", "shuffled")


class Noise(Made):
    """`n` images of noise in the shape and the value range of the real images `like`, drawn when they are read.

    Kinds: "uniform", row by row from one generator; the same draws laid out "by_column"; uniform with a
    generator "reseeded" for each image; "gaussian" with the mean and std of real pixels, clipped; and the
    "shuffled" pixels of real images.
    """

    def __init__(self, like: Array, n: int, kind: str, values: ValueRange, seed: int) -> None:
        require_choice("kind", kind, NOISE_KINDS)
        super().__init__((n, *like.shape[1:]), like.dtype)
        self._like, self._kind, self._values, self._seed = like, kind, values, seed
        self._parts, self._generator = list(batches(self.shape)), np.random.default_rng(seed)
        self._states = [self._generator.bit_generator.state]  # before each batch drawn so far, and the next
        self._latest = -1, np.empty(0)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        numbers, places = np.divmod(rows, self._parts[0].stop if self._parts else 1)
        for number in np.unique(numbers):
            result[numbers == number] = self._batch(number)[places[numbers == number]]
        return result

    def _batch(self, number: int) -> np.ndarray:
        while self._latest[0] != number:
            reached = min(number, len(self._states) - 1)
            self._generator.bit_generator.state = self._states[reached]
            self._latest = reached, self._drawn(self._parts[reached]).astype(self.dtype)
            self._states[reached + 1 : reached + 2] = [self._generator.bit_generator.state]
        return self._latest[1]

    def _drawn(self, part: slice) -> np.ndarray:
        generator, values = self._generator, self._values
        n, (height, width, channels) = part.stop - part.start, self.shape[1:]
        if self._kind == "uniform":
            return self._uniform(generator, (n, height, width, channels))
        if self._kind == "by_column":
            return self._uniform(generator, (n, width, height, channels)).swapaxes(1, 2)
        if self._kind == "reseeded":
            own = (np.random.default_rng([self._seed, row]) for row in range(part.start, part.stop))
            return np.array([self._uniform(each, self.shape[1:]) for each in own])
        real = self._like[generator.integers(len(self._like), size=n)]
        if self._kind == "gaussian":
            drawn = generator.normal(real.mean(), real.std(), real.shape).clip(values.low, values.high)
            return drawn.round() if values.whole else drawn
        order = generator.permuted(np.tile(np.arange(height * width), (n, 1)), axis=1)
        return np.take_along_axis(real.reshape(n, -1, channels), order[:, :, None], axis=1).reshape(
            real.shape
        )

    def _uniform(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        low, high, whole = self._values
        if whole:
            return generator.integers(int(low), int(high), shape, endpoint=True)
        return generator.uniform(low, high, shape)

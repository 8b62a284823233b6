"""Images of pure noise: the paper's control set, and the variants that it leaves open."""

import numpy as np

from neuroprofile.arrays import Array, ValueRange, batches
from neuroprofile.checks import require_choice

NOISE_KINDS = ("uniform", "by_column", "reseeded", "gaussian", "shuffled")


def noise_like(like: Array, n: int, kind: str, values: ValueRange, seed: int) -> np.ndarray:
    return fill_with_noise(np.empty((n, *like.shape[1:]), like.dtype), kind, like, values, seed)


def fill_with_noise(out: np.ndarray, kind: str, like: Array, values: ValueRange, seed: int) -> np.ndarray:
    """Fill `out` (n, height, width, channels) with noise in the value range of the real images `like`.

    Kinds: "uniform", row by row from one generator; the same draws laid out "by_column"; uniform with a
    generator "reseeded" for each image; "gaussian" with the mean and std of real pixels, clipped; and the
    "shuffled" pixels of real images.
    """
    require_choice("kind", kind, NOISE_KINDS)
    generator = np.random.default_rng(seed)
    height, width, channels = out.shape[1:]

    def uniform(source: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        if values.whole:
            return source.integers(int(values.low), int(values.high), shape, endpoint=True)
        return source.uniform(values.low, values.high, shape)

    for part in batches(out.shape):
        n = part.stop - part.start
        if kind == "uniform":
            out[part] = uniform(generator, (n, height, width, channels))
        elif kind == "by_column":
            out[part] = uniform(generator, (n, width, height, channels)).swapaxes(1, 2)
        elif kind == "reseeded":
            out[part] = [
                uniform(np.random.default_rng([seed, i]), out.shape[1:]) for i in range(part.start, part.stop)
            ]
        else:
            real = like[generator.integers(len(like), size=n)]
            if kind == "gaussian":
                drawn = generator.normal(real.mean(), real.std(), real.shape).clip(values.low, values.high)
                out[part] = drawn.round() if values.whole else drawn
            else:
                order = generator.permuted(np.tile(np.arange(height * width), (n, 1)), axis=1)
                pixels = real.reshape(n, -1, channels)
                out[part] = np.take_along_axis(pixels, order[:, :, None], axis=1).reshape(real.shape)
    return out

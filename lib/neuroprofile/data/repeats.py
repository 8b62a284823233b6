"""Test images that repeat each other or a training image, even after resizing or saving as JPEG.

Images of one label are compared as thumbnails. What counts as near goes by how far that label's images usually
lie apart, since those of a production line differ less than two copies of a photograph may.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import scipy

from neuroprofile.arrays import Array, batches, evenly
from neuroprofile.data.dataset import Split
from neuroprofile.display import counted

IN_TRAINING = -1
_CROWD, _STANDING_OUT = 25, 0.4
_SIDE, _FEWEST_FOR_A_SPREAD, _MOST_FOR_A_SPREAD = 16, 8, 100
# As shares of the upper quartile of a label's distances. A few different images are alike by chance, so the
# wide limit is for sets in which more than that share are alike without being equal.
_EQUAL, _NARROW, _ALIKE, _WIDE, _FAR, _BY_CHANCE, _IN_A_CHAIN = 0.001, 0.08, 0.15, 0.19, 0.4, 0.01, 0.2


def originals(test: Split, train: Split | None) -> np.ndarray:
    """For each test image, the place of the first that it repeats, or else its own; or `IN_TRAINING`."""
    own, n = np.concatenate([thumbnails for _, thumbnails in _thumbnails(test.images)]), len(test)
    spreads = _spreads(own, classes := pd.Series(test.labels).groupby(test.labels).indices)
    # To the nearest earlier test image, the nearest later one, and the nearest training image, which is node n.
    nearest, gaps = np.full((3, n), n), np.full((3, n), np.inf)
    crowds = np.full((2, n, _CROWD), np.inf)  # the smallest gaps to test images, and to training images

    def measured(pool: int, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        apart = _distances(own[rows], others) / spreads[test.labels[rows[0]]]
        crowds[pool, rows] = np.partition(np.hstack([crowds[pool, rows], apart]), _CROWD)[:, :_CROWD]
        return apart

    def compare(labels: np.ndarray, thumbnails: np.ndarray) -> None:
        for k in classes.keys() & set(labels):
            measured(1, classes[k], thumbnails[labels == k])

    for rows in classes.values():
        for some in (rows[part] for part in batches((len(rows), len(rows)))):
            apart = measured(0, some, own[rows])
            for side, allowed in enumerate((rows < some[:, None], rows > some[:, None])):
                masked = np.where(allowed, apart, np.inf)
                nearest[side, some], gaps[side, some] = rows[masked.argmin(axis=1)], masked.min(axis=1)
    if train:
        with ThreadPoolExecutor(1) as pool:  # which compares one batch while the next is read
            started = (pool.submit(compare, train.labels[at], x) for at, x in _thumbnails(train.images))
            for comparing, _ in pairwise(chain(started, [None])):
                comparing.result()  # type: ignore[union-attr]
    gaps[2] = crowds[1].min(axis=1)
    # Frames of one scene may form a chain of near neighbours. Likeness then says nothing, and only equals count.
    firsts, is_chain = _firsts(nearest, gaps <= [[_WIDE], [_WIDE], [-1]]), np.zeros(n, bool)
    for k, rows in classes.items():
        stretch = np.diag(_distances(own[few := evenly(rows, _MOST_FOR_A_SPREAD)], own[firsts[few]]))
        is_chain[rows] = (stretch > _FAR * spreads[k]).mean() > _IN_A_CHAIN
    # In a large set every image has close neighbours, but a repeat stands out from them.
    gaps[gaps > np.maximum(_EQUAL, _STANDING_OUT * crowds.max(axis=2)[[0, 0, 1]])] = np.inf
    is_common = ((gaps > _EQUAL) & (gaps <= _ALIKE) & ~is_chain).sum(axis=1)[:, None] > 2 + _BY_CHANCE * n
    return _firsts(nearest, gaps <= np.where(is_chain, _EQUAL, np.where(is_common, _WIDE, _NARROW)))


def _firsts(nearest: np.ndarray, linked: np.ndarray) -> np.ndarray:
    n = nearest.shape[1]
    ends = np.nonzero(linked)[1], nearest[linked]
    links = scipy.sparse.coo_array((np.ones(linked.sum()), ends), (n + 1, n + 1))
    groups = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return np.where(groups == groups[n], IN_TRAINING, np.unique(groups, True)[1][groups])[:n]


def left_out(found: np.ndarray) -> list[str]:
    """Sentences on the images that `originals` did not find to be their own."""
    trained, all_of_them = (found == IN_TRAINING).sum(), (found != np.arange(len(found))).sum()
    if trained > len(found) - min(len(found), 10):
        seen = f"Of {len(found):,} test images, {trained:,} are also training images"
        raise ValueError(f"{seen}. Test on others, or if they only look alike add --despite repeats.")
    counts = {"is also a training image": trained, "repeats another": all_of_them - trained}
    return [f"Left out: {counted(n, 'test image')}, as each {why}." for why, n in counts.items() if n]


def _thumbnails(images: Array) -> Iterator[tuple[slice, np.ndarray]]:
    down, across = (-(-side // _SIDE) for side in images.shape[1:3])
    height, width = images.shape[1] // down, images.shape[2] // across
    for part in batches(images.shape):
        batch = images[part][:, : height * down, : width * across]
        # An axis at a time, since NumPy is slow to average along a short one.
        rows = batch.reshape(len(batch), height, down, width * across, -1).sum(2, np.float32)
        yield part, np.sum([rows[:, :, first::across] for first in range(across)], axis=0) / (down * across)


def _spreads(own: np.ndarray, classes: dict[int, np.ndarray]) -> dict[int, float]:
    """A label with few images goes by all labels together. None is under what rounding leaves of equal images."""
    samples = {k: own[evenly(rows, _MOST_FOR_A_SPREAD)] for k, rows in classes.items()}
    pairs = {k: _distances(each, each)[np.triu_indices(len(each), 1)] for k, each in samples.items()}
    pooled, least = np.concatenate([[0], *pairs.values()]), 1e-4 * abs(own).max() * own[0].size ** 0.5 + 1e-30
    usual = {k: pairs[k] if len(classes[k]) >= _FEWEST_FOR_A_SPREAD else pooled for k in classes}
    return {k: max(least, np.quantile(each, 0.75)) for k, each in usual.items()}


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between each pair, less what blur explains: a blur adds some multiple of the image's Laplacian."""
    (a, curved_a), (b, curved_b) = (
        (x.reshape(len(x), -1), scipy.ndimage.laplace(x, axes=(1, 2)).reshape(len(x), -1))
        for x in (first.astype(float), second.astype(float))
    )
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
    along = (a * curved_a).sum(axis=1)[:, None] - (b * curved_b).sum(axis=1)
    length = (curved_a**2).sum(axis=1)[:, None] + (curved_b**2).sum(axis=1) + 2 * curved_a @ curved_b.T
    return np.sqrt((squares - along**2 / np.maximum(length, 1e-30)).clip(0))

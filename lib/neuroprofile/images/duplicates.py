"""Finding test images that are copies of a training image, or of an earlier test image.

1. A hash of the pixels finds the identical images.
2. Each other test image gets one candidate: the image whose 8 x 8 thumbnail is nearest to its own.
3. `is_same_picture` decides whether the two differ only as resizing or compression would make them differ.

The thumbnail is a block-mean perceptual hash whose means are not reduced to bits. No such hash can decide alone,
since two parts from a production line, of which one has a scratch, get the same hash.

In this module a "copy" is a duplicate, and not a transformed copy as elsewhere.

Labels play no part. The limits were chosen on a sample of the photographs in tests/release/test_real_duplicates.py.
"""

import hashlib

import numpy as np
import pandas as pd
import scipy

from neuroprofile.arrays import Array, batches
from neuroprofile.data.dataset import Split
from neuroprofile.data.duplicates import Duplicates

MIN_SIDE = 32  # pixels; at 28, different trousers of Fashion-MNIST are as alike as two copies
THUMBNAIL_SIDE = 8  # blocks
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601: the brightness that JPEG preserves best
GREY_LEVEL = 1 / 255  # of the pair's range of pixel values: what rounding to bytes may change

# How far the thumbnails of two copies may differ, as shares of their contrast.
MAX_BRIGHTNESS_DIFFERENCE = 0.05  # 95% of half-size copies stay under it
MAX_COLOUR_DIFFERENCE = 0.15  # JPEG stores colour more coarsely than brightness

# Two exposures of one scene differ by sensor noise, and copies do not. An image's *grain* is what smoothing removes
# from it, which on a plain surface is its sensor noise.
# The difference of the two grains, over the stronger grain. That is 1.41 for two exposures, whose noise is independent,
# and at most 1 for a copy, which keeps the grain or loses it.
MAX_GRAIN_RATIO = 1.2
# The difference in flat areas, over that at edges. That is 1 for sensor noise, and under 0.5 for most copies.
MAX_FLAT_TO_EDGE_RATIO = 0.75
COMPRESSION_NOISE = 1.5  # grey levels that JPEG may change in flat areas too, once the picture is shrunk

# A scratch makes one spot differ far more than the rest. The peak ratios are that spot's difference over the mean one.
# The share of an edge's height that blurring may change beside it, which is subtracted first.
EDGE_ALLOWANCE = 0.3
MAX_UNEXPLAINED_PEAK_RATIO = 10  # after subtracting that allowance
MAX_PEAK_RATIO = 50  # without subtracting it, which catches a chip in an edge


def find_duplicates(test: Split, train: Split | None = None) -> Duplicates:
    """Find the test images that are copies of a training image, or of an earlier test image that is kept.

    Each image is read once, and again if it is in a candidate pair. Only hashes and thumbnails stay in memory.
    """
    # Images are numbered through both sets, the training images first.
    splits = [train, test] if train else [test]
    n_train = len(train) if train else 0
    hashes, thumbnails = _fingerprints([split.images for split in splits])
    _, first_of_hash, hash_ids = np.unique(hashes, return_index=True, return_inverse=True)
    first_identical = first_of_hash[hash_ids]
    is_tiny = min(test.images.shape[1:3]) < MIN_SIDE
    candidates = {} if is_tiny else _nearest_earlier(thumbnails, first_query=n_train)

    def read(number: int) -> np.ndarray:
        if number < n_train:
            return splits[0].images[number : number + 1][0]
        position = number - n_train
        return test.images[position : position + 1][0]

    originals = np.arange(len(hashes))
    for number in range(n_train, len(hashes)):
        if first_identical[number] < number:
            originals[number] = originals[first_identical[number]]
        elif number in candidates:
            # If the candidate is itself a copy, compare with its original. Otherwise A ~ B and B ~ C would drop C as
            # a copy of A, however much those two differ.
            original = originals[candidates[number]]
            if is_same_picture(read(number), read(original)):
                originals[number] = original

    copies = np.flatnonzero(originals != np.arange(len(hashes)))
    matches = originals[copies]
    labels = np.concatenate([split.labels for split in splits])
    pairs = pd.DataFrame(
        {
            "position": copies - n_train,
            "label": labels[copies],
            "match_set": np.where(matches < n_train, "train", "test"),
            "match_position": np.where(matches < n_train, matches, matches - n_train),
            "match_label": labels[matches],
            "identical": hashes[copies] == hashes[matches],
        }
    )
    return Duplicates(n_test=len(test), pairs=pairs)


def is_same_picture(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two images of one size differ only as a picture and its resized or recompressed copy do.

    Resizing and compression keep the mean of a large block, and change the pixels mostly at edges, all over the
    picture. Each image is (height, width, channels) or (height, width). Their pixels may be on any common scale.
    Images with a side under `MIN_SIDE` must be identical.
    """
    if min(first.shape[:2]) < MIN_SIDE:
        return np.array_equal(np.atleast_3d(first), np.atleast_3d(second))
    pair = np.stack([np.atleast_3d(first), np.atleast_3d(second)]).astype(np.float32)
    if not _thumbnails_agree(pair):
        return False
    grey_level = GREY_LEVEL * float(np.ptp(pair))
    return not _differs_by_noise(pair, grey_level) and not _differs_locally(pair, grey_level)


def _thumbnails_agree(pair: np.ndarray) -> bool:
    """The limits are shares of the contrast, so plain pictures must agree more closely than busy ones."""
    colours = _block_means(pair)
    brightness = _brightness(colours)
    contrast = brightness.std(axis=(1, 2)).min()
    return bool(
        _root_mean_square(brightness[0] - brightness[1]) < MAX_BRIGHTNESS_DIFFERENCE * contrast
        and _root_mean_square(colours[0] - colours[1]) < MAX_COLOUR_DIFFERENCE * contrast
    )


def _differs_by_noise(pair: np.ndarray, grey_level: float) -> bool:
    """Whether the two look like separate exposures of one scene, each with its own sensor noise."""
    brightness = _brightness(pair)
    smooth = _smoothed(brightness)
    edges = _shared_edges(smooth)
    flattest_quarter, busiest_tenth = np.quantile(edges, [0.25, 0.9])
    is_flat = edges <= flattest_quarter

    # On a plain surface, a copy keeps or loses the original's grain. Another exposure has different grain.
    grain = (brightness - smooth)[:, is_flat]
    stronger_grain = abs(grain).mean(axis=1).max()
    if abs(grain[0] - grain[1]).mean() > max(grey_level, MAX_GRAIN_RATIO * stronger_grain):
        return True

    # A textured surface hides the grain. But noise is as strong in flat areas as at edges, unlike a copy's error.
    difference = abs(brightness[0] - brightness[1])
    in_flat_areas = difference[is_flat].mean()
    at_edges = difference[edges >= busiest_tenth].mean()
    return bool(in_flat_areas > max(COMPRESSION_NOISE * grey_level, MAX_FLAT_TO_EDGE_RATIO * at_edges))


def _differs_locally(pair: np.ndarray, grey_level: float) -> bool:
    """Whether one spot differs far more than the rest, as with a scratch or a stain."""
    smooth = _smoothed(pair)
    difference = abs(smooth[0] - smooth[1]).max(axis=-1)
    edges = _shared_edges(smooth).max(axis=-1)
    unexplained = difference - EDGE_ALLOWANCE * edges
    return bool(
        unexplained.max() > grey_level + MAX_UNEXPLAINED_PEAK_RATIO * difference.mean()
        or difference.max() > grey_level + MAX_PEAK_RATIO * difference.mean()
    )


def _smoothed(pair: np.ndarray) -> np.ndarray:
    """Each pixel as the mean of 3 x 3, which removes most of JPEG's ringing."""
    return scipy.ndimage.uniform_filter(pair, size=3, axes=(1, 2))


def _shared_edges(pair: np.ndarray) -> np.ndarray:
    """The range of values among the 5 x 5 pixels around each pixel, in the image of the two where it is smaller."""
    highest = scipy.ndimage.maximum_filter(pair, size=5, axes=(1, 2))
    lowest = scipy.ndimage.minimum_filter(pair, size=5, axes=(1, 2))
    return (highest - lowest).min(axis=0)


def _fingerprints(image_sets: list[Array]) -> tuple[np.ndarray, np.ndarray]:
    """For all n images of the sets: the hashes of their pixels, (n,), and their grey thumbnails, (n, 64)."""
    common_type = np.result_type(*(images.dtype for images in image_sets))  # so that 7 and 7.0 hash alike
    hashes = []
    thumbnails = []
    for images in image_sets:
        for part in batches(images.shape):
            batch = np.ascontiguousarray(images[part], common_type)
            hashes += [hashlib.sha256(image).digest() for image in batch]
            with_channels = batch.reshape(*batch.shape[:3], -1)
            thumbnails.append(_brightness(_block_means(with_channels)).reshape(len(batch), -1))
    return np.array(hashes), np.nan_to_num(np.concatenate(thumbnails), copy=False, posinf=0, neginf=0)


def _nearest_earlier(thumbnails: np.ndarray, first_query: int) -> dict[int, int]:
    """For each row from `first_query` on, the nearest earlier row, if that is near enough to be a copy."""
    max_distances = MAX_BRIGHTNESS_DIFFERENCE * thumbnails.std(axis=1)
    # Two thumbnails are at least as far apart as their means. In order of the means, only a window need be searched.
    means = thumbnails.mean(axis=1)
    order = np.argsort(means)
    sorted_means = means[order]
    # Centring changes no distance, and keeps float32 precise where all images look alike.
    points = thumbnails[order]
    points -= points.mean(axis=0)
    half_norms = (points**2).sum(axis=1) / 2

    queries = np.flatnonzero(order >= first_query)
    nearest: dict[int, int] = {}
    for part in batches((len(queries), len(points))):
        rows = order[queries[part]]
        start = np.searchsorted(sorted_means, (means[rows] - max_distances[rows]).min(), side="left")
        stop = np.searchsorted(sorted_means, (means[rows] + max_distances[rows]).max(), side="right")
        window = order[start:stop]
        # The point p that is nearest to q has the greatest q.p - |p|^2 / 2.
        closeness = points[queries[part]] @ points[start:stop].T
        closeness -= half_norms[start:stop]
        np.putmask(closeness, window >= rows[:, None], -np.inf)
        best = window[closeness.argmax(axis=1)]
        distances = _root_mean_square(thumbnails[rows] - thumbnails[best], axis=1)
        is_near = (best < rows) & (distances < max_distances[rows])
        nearest.update(zip(rows[is_near].tolist(), best[is_near].tolist(), strict=True))
    return nearest


def _block_means(images: np.ndarray) -> np.ndarray:
    """(n, height, width, channels) averaged down to (n, 8, 8, channels). A side under 8 pixels stays as it is."""
    n, height, width, channels = images.shape
    rows = _averaging_matrix(height) @ images.reshape(n, height, -1).astype(np.float32, copy=False)
    return _averaging_matrix(width) @ rows.reshape(n, -1, width, channels)


def _averaging_matrix(length: int) -> np.ndarray:
    """(blocks, length): each row averages one block of adjacent pixels."""
    n_blocks = min(THUMBNAIL_SIDE, length)
    block_of_pixel = np.arange(length) * n_blocks // length
    is_in_block = block_of_pixel == np.arange(n_blocks)[:, None]
    return (is_in_block / is_in_block.sum(axis=1, keepdims=True)).astype(np.float32)


def _brightness(images: np.ndarray) -> np.ndarray:
    """The images without their last axis, the channels."""
    if images.shape[-1] == len(LUMA_WEIGHTS):
        return images @ np.array(LUMA_WEIGHTS, np.float32)
    return images.mean(axis=-1)


def _root_mean_square(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.mean(values**2, axis=axis))

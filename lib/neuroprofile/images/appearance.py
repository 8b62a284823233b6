"""How images look to a person: the traits that describe a weak spot, and the pictures on an audit's page."""

import numpy as np
import pandas as pd
import scipy
from PIL import Image

from neuroprofile.arrays import batches
from neuroprofile.data.dataset import Split
from neuroprofile.display import inline

# Of 100, for photographs; high, so that the page's own compression hides no mild corruption.
WEBP_QUALITY = 92


def traits(split: Split, original_sizes: np.ndarray | None, pixel_range: tuple[float, float]) -> pd.DataFrame:
    """A row for each image, with its brightness, contrast and sharpness as shares of the pixel range.

    Those are the grey image's mean, standard deviation and mean absolute Laplacian. With `original_sizes`, the height
    and width of each picture by source, the table also has its size (the root of its area) and its shape (the aspect
    ratio).
    """
    black, white = pixel_range
    parts = []
    for rows in batches(split.images.shape):
        grey = (split.images[rows].mean(axis=3, dtype=np.float32) - black) / (white - black)
        sharpness = abs(scipy.ndimage.laplace(grey, axes=(1, 2))).mean(axis=(1, 2))
        parts.append(np.column_stack([grey.mean(axis=(1, 2)), grey.std(axis=(1, 2)), sharpness]))
    table = pd.DataFrame(np.vstack(parts).astype(float), columns=["brightness", "contrast", "sharpness"])
    if original_sizes is None:
        return table
    height, width = original_sizes[split.rows].T.astype(float)
    return table.assign(size=np.sqrt(height * width), shape=width / height)


def page_pictures(before: np.ndarray | None, after: np.ndarray, *, lossless: bool) -> list[str]:
    """Data addresses of RGB thumbnails: `after` alone, or else before, after, and their difference in grey."""
    pictures = [after]
    if before is not None:
        difference = abs(after.astype(int) - before).max(axis=2)
        shading = 255 - (255 * difference // max(1, difference.max())).astype(np.uint8)
        pictures = [before, after, shading]
    return [
        inline(Image.fromarray(each).save, "webp", lossless=lossless, quality=WEBP_QUALITY)
        for each in pictures
    ]

"""Telling flattened images from the rows of a table, which have the same shape."""

import math

import numpy as np

MIN_SIDE = 4  # pixels; a smaller image has too few neighbours to compare
MAX_OTHER_COLUMNS = 2  # a label and an index, beside the pixels
GREY_LEVELS = 256
MAX_DEEP_PIXEL = 2**16 - 1
# Digits of 8 x 8 pixels give a ratio of 0.3, and larger images less. Unrelated features give 1, and a signal more.
MAX_DIFFERENCE_RATIO = 0.8


def look_like_images(rows: np.ndarray) -> bool:
    """Whether the rows (n, values) are grey square images, stored line by line. NaN stands for a cell of text.

    In such a row, values that are one side apart are vertical neighbours, and so are more alike than values that
    are half a side apart. That also holds for a table with the same few features for each of several sensors. So the
    values must be those of pixels too: 256 levels on any scale, or whole numbers of 16 bits.
    """
    side = math.isqrt(rows.shape[1])
    if side < MIN_SIDE or rows.shape[1] - side**2 > MAX_OTHER_COLUMNS:
        return False
    # Without the ends, where a label or an index would stand.
    values = np.nan_to_num(rows[:, MAX_OTHER_COLUMNS:-MAX_OTHER_COLUMNS].astype(float))
    levels = np.unique(values)
    if len(levels) > GREY_LEVELS and not np.array_equal(levels, levels.round().clip(0, MAX_DEEP_PIXEL)):
        return False
    neighbours = abs(values[:, side:] - values[:, :-side]).mean()
    distant = abs(values[:, side // 2 :] - values[:, : -(side // 2)]).mean()
    return bool(neighbours < MAX_DIFFERENCE_RATIO * distant)

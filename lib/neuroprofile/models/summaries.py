"""A layer's tensor as one vector for each image: each channel's mean, then each channel's standard deviation."""

import math

import numpy as np

from neuroprofile.compiling import compiled
from neuroprofile.models.plan import Spot

_ROW_VALUES = 128


def summarised(values: np.ndarray, spot: Spot) -> np.ndarray:
    """A tensor without positions is its own summary. NumPy's mean and std would cost half a forward pass."""
    if not spot.axes:
        return values.reshape(len(values), -1).astype(np.float32)
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    summary = np.empty((len(values), 2, spot.width), np.float32)
    channels_last = values if 1 in spot.axes else values.transpose(0, *spot.axes, 1)
    if channels_last.flags.c_contiguous or 1 in spot.axes:
        # Several positions to a row, since a loop over 16 channels is too short for the vector units.
        together = math.gcd(
            math.prod(spot.shape) // spot.width, 1 << (_ROW_VALUES // spot.width).bit_length()
        )
        _over_rows(
            np.ascontiguousarray(channels_last).reshape(len(values), -1, together * spot.width), summary
        )
    else:
        _over_columns(np.ascontiguousarray(values).reshape(len(values), spot.width, -1), summary)
    return summary.reshape(len(values), -1)


# Both measure from each channel's first value, so that a large mean does not drown a small deviation.
_compiled = compiled(fastmath={"reassoc", "contract"}, error_model="numpy")


@_compiled
def _over_rows(values: np.ndarray, summary: np.ndarray) -> None:
    _, rows, length = values.shape
    width = summary.shape[2]
    count, start = rows * length // width, np.empty(length, np.float32)
    for image in range(len(values)):
        for first in range(0, length, width):
            for channel in range(width):
                start[first + channel] = values[image, 0, channel]
        total, squares = np.zeros(length, np.float32), np.zeros(length, np.float32)
        _add_rows(values[image], start, total, squares)
        for place in range(length - 1, width - 1, -1):
            total[place - width] += total[place]
            squares[place - width] += squares[place]
        for channel in range(width):
            mean = total[channel] / count
            summary[image, 0, channel] = start[channel] + mean
            summary[image, 1, channel] = math.sqrt(max(squares[channel] / count - mean * mean, 0))


@_compiled
def _add_rows(rows: np.ndarray, start: np.ndarray, total: np.ndarray, squares: np.ndarray) -> None:
    """Apart from its caller, where the compiler does not vectorise it."""
    for row in range(rows.shape[0]):
        for place in range(rows.shape[1]):
            offset = np.float32(rows[row, place]) - start[place]
            total[place] += offset
            squares[place] += offset * offset


@_compiled
def _over_columns(values: np.ndarray, summary: np.ndarray) -> None:
    width, count = values.shape[1:]
    for image in range(len(values)):
        for channel in range(width):
            start, total, squares = np.float32(values[image, channel, 0]), np.float32(0), np.float32(0)
            for position in range(count):
                offset = np.float32(values[image, channel, position]) - start
                total += offset
                squares += offset * offset
            mean = total / count
            summary[image, 0, channel] = start + mean
            summary[image, 1, channel] = np.sqrt(max(squares / count - mean * mean, 0))

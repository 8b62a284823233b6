"""Summarising a feature map by the mean and the standard deviation of each channel, on the CPU.

NumPy's own `mean` and `std` would cost half a forward pass, so large calls use Numba kernels that read each value
once. They sum offsets from a channel's first value, so that a large mean does not drown a small deviation: the
"shifted data" algorithm (Chan, Golub and LeVeque, 1983).
"""

import math
from contextvars import ContextVar

import numpy as np

from neuroprofile.arrays import FEW_ROWS, compiled
from neuroprofile.models.plan import PooledTap

# The inputs of the whole `Classifier.trace` call, of which a backend sees only one batch at a time.
INPUTS_IN_THE_CALL = ContextVar("inputs", default=0)
MIN_ROW_VALUES = 128  # a kernel's inner loop over, say, 16 channels would be too short for the vector units

_kernel = compiled(fastmath={"reassoc", "contract"}, error_model="numpy")


def summarised(values: np.ndarray, pooled: PooledTap) -> np.ndarray:
    """(inputs, 2 * channels): each channel's mean, and then each channel's standard deviation.

    `values` is (inputs, *pooled.shape). A tensor without positions is its own summary, (inputs, channels).
    """
    n_inputs = len(values)
    if not pooled.axes:
        return values.reshape(n_inputs, -1).astype(np.float32)
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    has_channels_last = 1 in pooled.axes
    if INPUTS_IN_THE_CALL.get() <= FEW_ROWS:
        if has_channels_last:
            return _without_numba(values.reshape(n_inputs, -1, pooled.width).swapaxes(1, 2))
        return _without_numba(values.reshape(n_inputs, pooled.width, -1))

    summary = np.empty((n_inputs, 2, pooled.width), np.float32)
    # PyTorch may keep the channels last in memory even where they come first in the shape.
    channels_last = values if has_channels_last else values.transpose(0, *pooled.axes, 1)
    if has_channels_last or channels_last.flags.c_contiguous:
        n_positions = math.prod(pooled.shape) // pooled.width
        positions_in_a_row = math.gcd(n_positions, 2 ** (MIN_ROW_VALUES // pooled.width).bit_length())
        rows = np.ascontiguousarray(channels_last).reshape(n_inputs, -1, positions_in_a_row * pooled.width)
        _channels_last_kernel(rows, summary)
    else:
        _channels_first_kernel(np.ascontiguousarray(values).reshape(n_inputs, pooled.width, -1), summary)
    return summary.reshape(n_inputs, -1)


def _without_numba(values: np.ndarray) -> np.ndarray:
    """The summary of `values` (inputs, channels, positions)."""
    n_positions = values.shape[2]
    # Not with BLAS, whose threads would go on spinning on the cores that the model's next layer needs.
    means = np.einsum("ijk,k->ij", values, np.full(n_positions, 1 / n_positions, np.float32))
    offsets = values - means[..., None]
    variances = np.einsum("ijk,ijk->ij", offsets, offsets) / n_positions
    return np.concatenate([means, np.sqrt(variances)], axis=1)


@_kernel
def _channels_last_kernel(values: np.ndarray, summary: np.ndarray) -> None:
    """Fill `summary` (inputs, 2, channels). Each row of `values` (inputs, rows, length) holds several positions."""
    _, n_rows, length = values.shape
    width = summary.shape[2]
    n_positions = n_rows * length // width
    shift = np.empty(length, np.float32)
    for item in range(len(values)):
        for first in range(0, length, width):
            for channel in range(width):
                shift[first + channel] = values[item, 0, channel]
        total = np.zeros(length, np.float32)
        squares = np.zeros(length, np.float32)
        _add_rows(values[item], shift, total, squares)
        # Fold the sums of a row's positions into those of its first position.
        for place in range(length - 1, width - 1, -1):
            total[place - width] += total[place]
            squares[place - width] += squares[place]
        for channel in range(width):
            mean = total[channel] / n_positions
            summary[item, 0, channel] = shift[channel] + mean
            summary[item, 1, channel] = math.sqrt(max(squares[channel] / n_positions - mean * mean, 0))


@_kernel
def _add_rows(rows: np.ndarray, shift: np.ndarray, total: np.ndarray, squares: np.ndarray) -> None:
    """Add up the rows' offsets and squared offsets. Inside its caller, this loop would not be vectorised."""
    for row in range(rows.shape[0]):
        for place in range(rows.shape[1]):
            offset = np.float32(rows[row, place]) - shift[place]
            total[place] += offset
            squares[place] += offset * offset


@_kernel
def _channels_first_kernel(values: np.ndarray, summary: np.ndarray) -> None:
    """Fill `summary` (inputs, 2, channels) from `values` (inputs, channels, positions)."""
    n_inputs, width, n_positions = values.shape
    for item in range(n_inputs):
        for channel in range(width):
            shift = np.float32(values[item, channel, 0])
            total = np.float32(0)
            squares = np.float32(0)
            for position in range(n_positions):
                offset = np.float32(values[item, channel, position]) - shift
                total += offset
                squares += offset * offset
            mean = total / n_positions
            summary[item, 0, channel] = shift + mean
            summary[item, 1, channel] = np.sqrt(max(squares / n_positions - mean * mean, 0))

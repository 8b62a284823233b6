"""Pixel values in the smaller of our two types that holds them."""

from pathlib import Path

import numpy as np

from neuroprofile.arrays import Array, batches, require_finite
from neuroprofile.data import limits
from neuroprofile.data.on_disk import OnDisk


def as_pixels(values: np.ndarray, path: Path) -> np.ndarray:
    """uint8 for whole numbers in 0..255, else float32. An array that already has that type is not copied."""
    dtype = _pixel_type(values, path)
    if values.dtype == dtype:
        return values
    limits.check_unpacked_size(path, values.size * dtype.itemsize)
    return np.array(values, dtype=dtype, order="C")


def pixels_on_disk(mapped: np.ndarray, path: Path) -> OnDisk:
    """The same, converted a batch at a time."""
    return OnDisk(mapped, _pixel_type(OnDisk(mapped, mapped.dtype), path))


def _pixel_type(values: Array, path: Path) -> np.dtype:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{path} holds values of type {values.dtype}. Save the pixels as plain numbers.")
    all_bytes = True
    for rows in batches(values.shape) if values.dtype != np.uint8 else ():
        batch = np.asarray(values[rows])
        all_bytes = all_bytes and _are_bytes(batch)
        if not all_bytes:
            require_finite(as_float32(batch), f"The pixels of {path}", rows.start)
    return np.dtype(np.uint8 if all_bytes else np.float32)


def as_float32(values: np.ndarray) -> np.ndarray:
    """A value too large for float32 becomes infinite, for the caller to report."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def _are_bytes(batch: np.ndarray) -> bool:
    in_range = batch.min() >= 0 and batch.max() <= 255
    return bool(in_range and (batch.dtype.kind != "f" or (batch == np.rint(batch)).all()))

"""Arrays that stay in their file, and are read a batch at a time."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import Array, Made

# A larger array stays on disk when it is read lazily. A round number.
LARGE_BYTES = 64 * 2**20


def mapped_array(path: Path) -> Array:
    """The array in a .npy file, left on disk."""
    mapped = np.load(path, mmap_mode="r")
    return OnDisk(mapped, mapped.dtype) if is_large_file(mapped) else mapped


def is_large_file(array: np.ndarray) -> bool:
    """Whether this is a read-only memmap of more than `LARGE_BYTES`."""
    return array.nbytes > LARGE_BYTES and getattr(array, "mode", None) == "r"


class OnDisk(Made):
    """A read-only memmap as `dtype`. The pages that a batch touched are given back, so memory stays flat."""

    def __init__(self, mapped: Any, dtype: Any) -> None:
        super().__init__(mapped.shape, dtype)
        self._mapped = mapped

    def _make(self, rows: np.ndarray) -> np.ndarray:
        batch = np.asarray(self._mapped[rows], self.dtype)
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapped._mmap.madvise(mmap.MADV_DONTNEED)
        return batch

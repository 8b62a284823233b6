"""Large arrays that stay on disk while they are read."""

import mmap
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from neuroprofile.arrays import Array, Made
from neuroprofile.files import writing

LARGE_BYTES = 2**26


class OnDisk(Made):
    """A read-only mapped array as `dtype`. The pages that a batch touched are given back, so memory stays flat."""

    def __init__(self, mapped: np.ndarray, dtype: Any) -> None:
        super().__init__(mapped.shape, dtype)
        self._mapped = mapped

    def _make(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            batch = np.asarray(self._mapped[rows], self.dtype)
        if hasattr(mmap, "MADV_DONTNEED") and (mapping := mapping_of(self._mapped)):
            mapping.madvise(mmap.MADV_DONTNEED)
        return batch


def mapping_of(array: Any) -> mmap.mmap | None:
    while array is not None and not isinstance(array, mmap.mmap):
        array = getattr(array, "base", None)
    return array


def is_large_and_mapped(array: np.ndarray) -> bool:
    return array.nbytes > LARGE_BYTES and mapping_of(array) is not None


def unpacked_npy(stream: IO[bytes]) -> np.ndarray:
    """A member of an archive, mapped from a temporary file that lasts as long as the array."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with writing(path := Path(folder, "unpacked.npy")), path.open("wb") as file:
            shutil.copyfileobj(stream, file)
        return np.load(path, mmap_mode="r", allow_pickle=False)


def mapped_images(path: Path) -> Array:
    mapped = np.load(path, mmap_mode="r")
    return OnDisk(mapped, mapped.dtype) if is_large_and_mapped(mapped) else mapped

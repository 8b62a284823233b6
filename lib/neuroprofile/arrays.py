"""Working through large, perhaps memory-mapped, arrays a batch at a time."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

BATCH_VALUES = 2**22


class Rows:
    """Chosen rows of an array, read only when sliced: `array[rows]` without the copy."""

    def __init__(self, array: Any, rows: np.ndarray) -> None:
        self.array, self.rows = array, rows
        self.shape = (len(rows), *array.shape[1:])
        self.dtype, self.ndim = array.dtype, array.ndim

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.array[self.rows[index]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype=dtype)


Array = np.ndarray | Rows


class ValueRange(NamedTuple):
    low: float
    high: float
    whole: bool

    @classmethod
    def of(cls, images: Array) -> "ValueRange":
        low, high, whole = np.inf, -np.inf, True
        for part in batches(images.shape):
            batch = images[part]
            low, high = min(low, float(batch.min())), max(high, float(batch.max()))
            whole = whole and (batch.dtype.kind != "f" or bool((batch == batch.round()).all()))
        return cls(low, high, whole)

    @property
    def span(self) -> float:
        return self.high - self.low


def as_array(values: Any, name: str) -> Array:
    """`values` as a numeric array, leaving on disk what is on disk."""
    array = values if isinstance(values, Rows) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers, not {array.dtype}.")
    return array


def as_images(values: Any) -> Array:
    images = as_array(values, "Images")
    if images.ndim not in (3, 4) or 0 in images.shape[1:]:
        raise ValueError(
            f"Images must have the shape (n, height, width, channels) or (n, height, width), not "
            f"{images.shape}. For a single image, pass image[None]."
        )
    return images


def batches(shape: tuple[int, ...], values: int = BATCH_VALUES) -> Iterator[slice]:
    """Slices over the first axis of an array of this shape, each of about `values` values."""
    size = max(1, values // max(1, int(np.prod(shape[1:]))))
    for start in range(0, shape[0], size):
        yield slice(start, min(start + size, shape[0]))


def evenly(items: Sequence[Any] | np.ndarray, most: int) -> list[Any]:
    """At most `most` items, from the first to the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def require_finite(batch: np.ndarray, name: str, first_row: int = 0) -> None:
    if batch.dtype.kind == "f" and not (finite := np.isfinite(batch)).all():
        row = first_row + int(np.argmin(finite.reshape(len(batch), -1).all(axis=1)))
        raise ValueError(f"{name} hold NaN or infinity, first in row {row}. Remove or repair such rows.")


def usable_cores() -> int:
    """The cores this process may use: OMP_NUM_THREADS if that is set."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit() and int(limit) > 0:
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each_batch(shape: tuple[int, ...], work: Callable[[slice], None], values: int = BATCH_VALUES) -> None:
    """Call `work` on every batch, on several threads. It must release the GIL to gain from them."""
    parts = list(batches(shape, values))
    if len(parts) == 1:
        work(parts[0])
        return
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(work, parts))

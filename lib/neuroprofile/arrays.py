"""Working through large, perhaps memory-mapped, arrays: a batch at a time, by seeded samples, and compiled."""

import hashlib
import math
import os
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

BATCH_VALUES = 2**22
FEW_ROWS = 64  # NumPy serves for so many, so that a server neither imports numba nor waits for it to compile
# Changed images are float32. More than this many values of them are made again whenever they are read.
MOST_VALUES_HELD = 2**25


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


class Made(Rows, ABC):
    """An array whose rows are made when they are sliced."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype, self.ndim = shape, np.dtype(dtype), len(shape)
        self.rows = np.arange(shape[0])

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = self.rows[index]
        return self._make(rows) if np.ndim(rows) else self._make(np.array([rows]))[0]

    @abstractmethod
    def _make(self, rows: np.ndarray) -> np.ndarray: ...


Array = np.ndarray | Rows


class _EndToEnd(Made):
    def __init__(self, parts: Sequence[Array]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        dtype = np.result_type(*(part.dtype for part in parts))
        super().__init__((int(self._starts[-1]), *parts[0].shape[1:]), dtype)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners):
            result[owners == owner] = self._parts[owner][rows[owners == owner] - self._starts[owner]]
        return result


def end_to_end(parts: Sequence[Array]) -> Array:
    """Arrays joined along their first axis. Those that are read only when sliced are not read now."""
    return _EndToEnd(parts) if any(isinstance(part, Rows) for part in parts) else np.concatenate(parts)


def in_memory(array: Array) -> np.ndarray:
    """The whole array, read a batch at a time."""
    if isinstance(array, np.ndarray):
        return array
    result = np.empty(array.shape, array.dtype)
    for part in batches(array.shape):
        result[part] = array[part]
    return result


def as_many_as_fit(image_shape: Sequence[int], most: int, values: int = MOST_VALUES_HELD) -> int:
    """`most` images, or fewer if they would have more than `values` values, but at least 10."""
    return min(most, max(10, values // math.prod(image_shape)))


class ValueRange(NamedTuple):
    low: float
    high: float
    whole: bool

    @classmethod
    def of(cls, images: Array) -> "ValueRange":
        """Without the most extreme image, and one more in 200, so that no single one sets it."""
        lows, highs, whole = extremes(images)
        skipped = (len(lows) >= 10) + len(lows) // 200
        low, high = np.sort(lows)[skipped], np.sort(highs)[-1 - skipped]
        low, high = (low, high) if low < high else (lows.min(), highs.max())
        return cls(float(low), float(high), whole)

    @property
    def span(self) -> float:
        return self.high - self.low


def extremes(images: Array) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each image's least and greatest value, and whether all values are whole numbers."""
    (lows, highs), whole = np.empty((2, len(images))), True
    for part in batches(images.shape):
        batch = images[part].reshape(part.stop - part.start, -1)
        lows[part], highs[part] = batch.min(axis=1), batch.max(axis=1)
        whole = whole and (batch.dtype.kind != "f" or bool((batch == batch.round()).all()))
    return lows, highs, whole


def as_array(values: Any, name: str) -> Array:
    """`values` as a numeric array, leaving on disk what is on disk."""
    if hasattr(values, "detach"):  # PyTorch's, which NumPy refuses on a GPU, with a gradient, or in bfloat16
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values
    array = values if isinstance(values, Rows) else np.asarray(values)
    if array.dtype.kind not in "biu" and array.dtype.type.__name__ == "bfloat16":
        return np.asarray(array, np.float32)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers, not {array.dtype}.")
    return array


def as_images(values: Any) -> Array:
    images = as_array(values, "Images")
    if images.ndim not in (3, 4) or 0 in images.shape[1:]:
        wanted = "(n, height, width, channels) or (n, height, width)"
        raise ValueError(f"Images need the shape {wanted}, not {images.shape}. For one, pass image[None].")
    return images


def batches(shape: tuple[int, ...], values: int = BATCH_VALUES) -> Iterator[slice]:
    """Slices over the first axis of an array of this shape, each of about `values` values."""
    size = max(1, values // max(1, math.prod(shape[1:])))
    for start in range(0, shape[0], size):
        yield slice(start, min(start + size, shape[0]))


def content_hash(array: Array) -> str:
    """SHA-256 of an array's shape and bytes. Stored audits are compared by it."""
    total = hashlib.sha256(repr(tuple(map(int, array.shape))).encode())
    for part in batches(array.shape):
        total.update(array[part].tobytes())
    return total.hexdigest()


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


def lock_for_a_module() -> Any:
    """One that a fork waits for. A child would otherwise inherit it as held, by a thread that it does not have."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def for_each_batch(shape: tuple[int, ...], work: Callable[[slice], None], values: int = BATCH_VALUES) -> None:
    """Call `work` on every batch, on several threads. It must release the GIL to gain from them."""
    parts = list(batches(shape, values))
    if len(parts) == 1:
        work(parts[0])
        return
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(work, parts))


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator for inner loops: numba's from the first call on, without the GIL, and kept on disk if it can be."""
    return lambda function: _Kernel(function, options)


class _Kernel:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """By which one kernel may call another."""
        return self._compiled._numba_type_

    @cached_property
    def _compiled(self) -> Any:
        import numba

        try:
            return numba.njit(nogil=True, cache=True, **self._options)(self._function)
        except RuntimeError:  # no folder is writable, as in a read-only container
            return numba.njit(nogil=True, **self._options)(self._function)


def child_seed(master: int, use: str) -> int:
    """An independent seed for each use. It is keyed by name, so that adding a use never changes the others."""
    sequence = np.random.SeedSequence(master, spawn_key=(zlib.crc32(use.encode()),))
    return int(sequence.generate_state(1)[0] >> 1)


def sample_rows(rows: np.ndarray, size: int | None, seed: int) -> np.ndarray:
    """At most `size` of `rows`, in their order; all of them if `size` is None."""
    if size is None or size >= len(rows):
        return rows
    return rows[np.sort(np.random.default_rng(seed).choice(len(rows), size, replace=False))]


def for_kernels(batch: np.ndarray) -> np.ndarray:
    """The batch in one of the two layouts that are compiled. Both conversions are exact."""
    small = batch.dtype.kind == "f" and batch.dtype.itemsize <= 4
    view = np.ascontiguousarray(batch, dtype=np.float32 if small else np.float64).view()
    view.flags.writeable = False  # or numba would compile again for memory-mapped input
    return view

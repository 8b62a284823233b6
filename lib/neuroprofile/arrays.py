"""Helpers for large arrays, which may lie on disk: lazy rows, batches, seeded samples and compiled loops."""

import hashlib
import json
import math
import os
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

BATCH_VALUES = 2**22  # in one batch, which is 16 MiB of float32
# Up to so many rows are scored in plain NumPy, so that a server neither imports Numba nor waits for it to compile.
FEW_ROWS = 64
# 128 MiB of float32. Transformed images with more values than this are computed again whenever they are read.
MOST_VALUES_HELD = 2**25
MIN_IMAGES_HELD = 10  # however large the images are, since fewer would give no usable estimate


class Rows:
    """`array[rows]` without the copy: the chosen rows are read only when this is indexed or converted."""

    def __init__(self, array: Any, rows: np.ndarray) -> None:
        self.array = array
        self.rows = rows
        self.shape = (len(rows), *array.shape[1:])
        self.dtype = array.dtype
        self.ndim = array.ndim

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.array[self.rows[index]]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype=dtype)


class Made(Rows, ABC):
    """A lazy array, whose rows a subclass computes whenever they are indexed."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.rows = np.arange(shape[0])
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.ndim = len(shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = self.rows[index]
        if rows.ndim == 0:
            return self._make(np.array([rows]))[0]
        return self._make(rows)

    @abstractmethod
    def _make(self, rows: np.ndarray) -> np.ndarray:
        """The rows with these numbers, as one array."""


Array = np.ndarray | Rows


class _Concatenation(Made):
    """Several arrays, joined along their first axis without being read."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        shape = (int(self._starts[-1]), *parts[0].shape[1:])
        super().__init__(shape, np.result_type(*(part.dtype for part in parts)))

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        part_of_row = np.searchsorted(self._starts, rows, side="right") - 1
        for k in np.unique(part_of_row):
            in_part = part_of_row == k
            result[in_part] = self._parts[k][rows[in_part] - self._starts[k]]
        return result


def end_to_end(parts: Sequence[Array]) -> Array:
    """`np.concatenate`, except that the result is lazy if any of the parts is."""
    if any(isinstance(part, Rows) for part in parts):
        return _Concatenation(parts)
    return np.concatenate(parts)


def in_memory(array: Array) -> np.ndarray:
    """A lazy array as a NumPy array, read a batch at a time. A NumPy array is returned as it is."""
    if isinstance(array, np.ndarray):
        return array
    result = np.empty(array.shape, array.dtype)
    for part in batches(array.shape):
        result[part] = array[part]
    return result


def as_many_as_fit(image_shape: Sequence[int], most: int, values: int = MOST_VALUES_HELD) -> int:
    """How many images of this shape to hold: `most`, or fewer if they would have more than `values` values."""
    n_fitting = values // math.prod(image_shape)
    return min(most, max(MIN_IMAGES_HELD, n_fitting))


class ValueRange(NamedTuple):
    """The usual range of a set's pixel values, and whether they are all `whole` numbers."""

    low: float
    high: float
    whole: bool

    @classmethod
    def of(cls, images: Array) -> "ValueRange":
        """The range without the most extreme images, so that no single outlier sets it.

        At each end it skips one image in 200, and one more if there are at least 10.
        """
        lows, highs, whole = extremes(images)
        n_skipped = len(images) // 200
        if len(images) >= 10:
            n_skipped += 1
        low = np.sort(lows)[n_skipped]
        high = np.sort(highs)[-1 - n_skipped]
        if not low < high:  # the other images are blank
            low = lows.min()
            high = highs.max()
        return cls(low=float(low), high=float(high), whole=whole)

    @property
    def span(self) -> float:
        return self.high - self.low


def extremes(images: Array) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each image's least and greatest value, both (images,), and whether all values are whole numbers."""
    lows = np.empty(len(images))
    highs = np.empty(len(images))
    whole = True
    for part in batches(images.shape):
        batch = images[part].reshape(part.stop - part.start, -1)
        lows[part] = batch.min(axis=1)
        highs[part] = batch.max(axis=1)
        if whole and batch.dtype.kind == "f":
            whole = np.array_equal(batch, batch.round())
    return lows, highs, whole


def as_array(values: Any, name: str) -> Array:
    """An array, a tensor or nested lists as a numeric array. Lazy and memory-mapped arrays are not read.

    `name` is what the error message calls the values.
    """
    if hasattr(values, "detach"):
        # NumPy refuses a PyTorch tensor that is on a GPU, has a gradient, or is in bfloat16.
        values = values.detach().cpu()
        if "bfloat16" in str(values.dtype):
            values = values.float()
    array = values if isinstance(values, Rows) else np.asarray(values)
    if array.dtype.type.__name__ == "bfloat16":  # as Keras and JAX give it
        return np.asarray(array, np.float32)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers, not {array.dtype}.")
    return array


def as_images(values: Any) -> Array:
    """`as_array` for a batch of images, with or without an axis of channels."""
    images = as_array(values, "Images")
    if images.ndim not in (3, 4) or 0 in images.shape[1:]:
        raise ValueError(
            f"Images need the shape (n, height, width, channels) or (n, height, width), not {images.shape}. "
            "For one, pass image[None]."
        )
    return images


def are_strings(values: Any) -> bool:
    """Whether these are texts: a list, an array or a Series whose first value that is not missing is a string."""
    is_flat = isinstance(values, list | tuple) or getattr(values, "ndim", None) == 1
    if not is_flat:
        return False
    # NaN, which is pandas' missing value, is a float.
    first = next((value for value in values if value is not None and not isinstance(value, float)), None)
    return isinstance(first, str)


def working_dtype(inputs: Array) -> np.dtype:
    """The type in which inputs are transformed and given to a model: float32, except for texts, which are objects."""
    return np.dtype(object if inputs.dtype == object else np.float32)


def require_finite(batch: np.ndarray, name: str, first_row: int = 0) -> None:
    """Refuse NaN and infinity, naming the first row that has one. `first_row` is the batch's place in its set."""
    if batch.dtype.kind != "f":
        return
    finite = np.isfinite(batch)
    if np.count_nonzero(finite) == finite.size:  # quicker than all() on a small array
        return
    row = first_row + finite.reshape(len(batch), -1).all(axis=1).argmin()
    raise ValueError(f"{name} hold NaN or infinity, first in row {row}. Remove or repair such rows.")


def batches(shape: tuple[int, ...], values: int = BATCH_VALUES) -> Iterator[slice]:
    """Slices that cover the first axis of an array of this shape, each with at most `values` values or one row."""
    row_values = max(1, math.prod(shape[1:]))
    batch_rows = max(1, values // row_values)
    for start in range(0, shape[0], batch_rows):
        yield slice(start, min(start + batch_rows, shape[0]))


def for_each_batch(shape: tuple[int, ...], work: Callable[[slice], None], values: int = BATCH_VALUES) -> None:
    """Call `work` on each slice of `batches`, on several threads. It must release the GIL to gain from them."""
    parts = list(batches(shape, values))
    if len(parts) == 1:
        work(parts[0])
        return
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(work, parts))  # reading the results raises any thread's error


def usable_cores() -> int:
    """How many cores this process may use: OMP_NUM_THREADS, if that is set to a count."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit() and int(limit) > 0:
        return int(limit)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def lock_for_a_module() -> AbstractContextManager[bool]:
    """A global lock that a fork waits for.

    A child process could otherwise inherit the lock as held, by a thread that does not exist in the child.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def content_hash(array: Array) -> str:
    """The SHA-256 of an array's shape and bytes. Stored audits are compared by it, so it must not change."""
    shape = tuple(map(int, array.shape))
    digest = hashlib.sha256(repr(shape).encode())
    for part in batches(shape):
        batch = array[part]
        digest.update(json.dumps(batch.tolist()).encode() if batch.dtype == object else batch.tobytes())
    return digest.hexdigest()


def evenly(items: Sequence[Any] | np.ndarray, most: int) -> list[Any]:
    """At most `most` evenly spaced items, from the first to the last."""
    if len(items) <= most:
        return list(items)
    positions = np.linspace(0, len(items) - 1, most)
    return [items[i] for i in positions.round().astype(int)]


def sample_rows(rows: np.ndarray, size: int | None, seed: int) -> np.ndarray:
    """A random sample of at most `size` of `rows`, in their order. A `size` of None keeps them all."""
    if size is None or size >= len(rows):
        return rows
    chosen = np.random.default_rng(seed).choice(len(rows), size, replace=False)
    return rows[np.sort(chosen)]


def child_seed(master: int, use: str) -> int:
    """An independent 31-bit seed for each use. It is keyed by name, so that adding a use changes no other seed."""
    sequence = np.random.SeedSequence(master, spawn_key=(zlib.crc32(use.encode()),))
    return int(sequence.generate_state(1)[0] >> 1)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A lazy `numba.njit(**options)`: Numba, which is slow to import, is loaded only on the function's first call.

    The compiled function releases the GIL, and is cached on disk where that is possible.
    """
    return lambda function: _LazyKernel(function, options)


class _LazyKernel:
    """A function that Numba compiles when it is first needed."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._options = options

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """Numba asks for this when it compiles another kernel that calls this one."""
        return self._compiled._numba_type_

    @cached_property
    def _compiled(self) -> Any:
        import numba

        try:
            return numba.njit(nogil=True, cache=True, **self._options)(self._function)
        except RuntimeError:  # no folder is writable, as in a read-only container
            return numba.njit(nogil=True, **self._options)(self._function)


def for_kernels(batch: np.ndarray) -> np.ndarray:
    """The batch as a contiguous, read-only array of float32 or float64.

    Numba compiles a function anew for each type of array, and counts a read-only one, as a memory-mapped file
    gives, as a type of its own. This keeps it to two types.
    """
    fits_float32 = batch.dtype.kind == "f" and batch.dtype.itemsize <= 4
    view = np.ascontiguousarray(batch, dtype=np.float32 if fits_float32 else np.float64).view()
    view.setflags(write=False)
    return view

"""Picture files as one array, decoded a batch at a time on several threads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from neuroprofile.arrays import Made, evenly, for_each_batch, require_finite
from neuroprofile.data.deep_pictures import FULL_BITS
from neuroprofile.data.framing import Framing
from neuroprofile.data.layout import GIVE_SHAPE, ShapeNeeded
from neuroprofile.data.picture_files import may_be_deep
from neuroprofile.data.pictures import greatest_level, read_picture

_VALUES_PER_THREAD = 2**17
_MOST_MEASURED, _FEWEST_SPARE_BITS = 32, 2


class Pictures(Made):
    """The files `names` under `folder`. Without `channels`, they are grey unless one of them has colour.

    `levels` says how 16-bit values were read, if there are any, and `caution` is set if that looks wrong.
    """

    def __init__(self, folder: Path, names: list[str], channels: int | None, framing: Framing) -> None:
        self._folder, self._names, self._channels, self._framing = folder, names, channels, framing
        with _pillow_quiet():
            first = self._read(0)
            depth, floats = first.shape[2], first.dtype.kind == "f"
            deep = [row for row, name in enumerate(names) if may_be_deep(folder, name)]
            for row in range(len(names)) if not channels and depth == 1 else deep:
                if (channels or depth > 1) and (floats or not deep):
                    break
                other = self._read(row)
                depth, floats = max(depth, other.shape[2]), floats or other.dtype.kind == "f"
            self.levels, self.caution = self._reading_of(deep if floats else [])
        super().__init__((len(names), *first.shape[:2], depth), np.float32 if floats else np.uint8)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def decode(part: slice) -> None:
            for place in range(part.start, part.stop):
                pixels = self._read(rows[place])
                if pixels.shape[:2] != self.shape[1:3]:
                    raise self._other_size(rows[place], pixels.shape)
                require_finite(pixels[None], f"The pixels of {self._folder / self._names[rows[place]]}")
                if pixels.dtype.kind == "f" and result.dtype.kind != "f":  # a deep file under a .jpg name
                    pixels = np.rint(pixels).clip(0, 255)
                result[place] = pixels  # grey among colour is repeated in each channel

        with _pillow_quiet():
            for_each_batch(result.shape, decode, _VALUES_PER_THREAD)
        return result

    def _read(self, row: int) -> np.ndarray:
        return read_picture(self._folder / self._names[row], self._channels, self._framing)

    def _reading_of(self, rows: list[int]) -> tuple[str | None, str | None]:
        found = [greatest_level(self._folder / self._names[row]) for row in evenly(rows, _MOST_MEASURED)]
        if (top := max((level for level in found if level is not None), default=None)) is None:
            return None, None
        levels = f"0 to {2 ** (self._framing.bits or FULL_BITS) - 1} read as 0 to 255"
        if self._framing.bits or not 0 < top.bit_length() <= FULL_BITS - _FEWEST_SPARE_BITS:
            return levels, None
        bits = max(8, top.bit_length() + top.bit_length() % 2)
        return levels, (
            f"The 16-bit pictures in {self._folder.name or 'this folder'} are dark: they have {levels}, "
            f"but those tried reach only {top}. "
            f"If they use {bits} bits, give --bits {bits} (in Python, Preprocess(bits={bits}))."
        )

    def _other_size(self, row: int, shape: tuple[int, ...]) -> ShapeNeeded:
        remedy = (
            "Add a crop (--crop N) to give them one."
            if self._framing
            else f"{GIVE_SHAPE} They are then resized to it. To keep their proportions, use --resize and --crop."
        )
        return ShapeNeeded(
            f"{self._folder} has pictures of several sizes: {self._names[0]} is {self.shape[1]} x {self.shape[2]} "
            f"and {self._names[row]} is {shape[0]} x {shape[1]}. {remedy}"
        )


@contextmanager
def _pillow_quiet() -> Iterator[None]:
    """We have a limit on size, and no use for metadata. Filters belong to the process, so this goes around threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield

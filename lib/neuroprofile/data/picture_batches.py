"""Picture files as one array, decoded a batch at a time on several threads."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from neuroprofile.arrays import Made, for_each_batch, require_finite
from neuroprofile.data.framing import Framing
from neuroprofile.data.layout import GIVE_SHAPE, ShapeNeeded
from neuroprofile.data.pictures import may_hold_floats, read_picture

_VALUES_PER_THREAD = 2**17


class Pictures(Made):
    """The files `names` under `folder`. Without `channels`, they are grey unless one of them has colour."""

    def __init__(self, folder: Path, names: list[str], channels: int | None, framing: Framing) -> None:
        self._folder, self._names, self._channels, self._framing = folder, names, channels, framing
        with _large_pictures_allowed():
            first = self._read(0)
            depth, floats = first.shape[2], first.dtype.kind == "f"
            for row, name in enumerate(names):
                if (not channels and depth == 1) or (not floats and may_hold_floats(name)):
                    other = self._read(row)
                    depth, floats = max(depth, other.shape[2]), floats or other.dtype.kind == "f"
        super().__init__((len(names), *first.shape[:2], depth), np.float32 if floats else np.uint8)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def decode(part: slice) -> None:
            for place in range(part.start, part.stop):
                pixels = self._read(rows[place])
                if pixels.shape[:2] != self.shape[1:3]:
                    raise self._other_size(rows[place], pixels.shape)
                require_finite(pixels[None], f"The pixels of {self._folder / self._names[rows[place]]}")
                result[place] = pixels  # grey among colour is repeated in each channel

        with _large_pictures_allowed():
            for_each_batch(result.shape, decode, _VALUES_PER_THREAD)
        return result

    def _read(self, row: int) -> np.ndarray:
        return read_picture(self._folder / self._names[row], self._channels, self._framing)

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


def _large_pictures_allowed() -> warnings.catch_warnings:
    """We have a limit of our own. Filters belong to the process, so this goes around the threads."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)

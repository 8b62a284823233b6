"""Pictures with over 8 bits to a value, or with signed ones, of which Pillow alone would lose or misread some."""

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import TiffImagePlugin as Tiff

from neuroprofile.data.picture_files import upright

FULL_BITS = 16
_SIGNED, _WHITE_IS_ZERO = 2, 0
_DEEP_COLOUR = re.compile(r"(RGB[AX]?);16([BLN])")
_OTHER_END = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class OverWhite(ValueError):
    """A value is greater than the bits that were given allow."""


class Levels(NamedTuple):
    """`values` is (height, width, channels). If they are 16-bit ones whose file does not say how many of those
    bits it uses, `unscaled` is set. Otherwise they are final."""

    values: np.ndarray
    unscaled: bool = False

    def pixels(self, bits: int | None) -> np.ndarray:
        """float32. The last of two or four channels is alpha."""
        if not self.unscaled:
            return self.values.astype(np.float32)
        white, colours = 2 ** (bits or FULL_BITS) - 1, 1 if self.values.shape[2] < 3 else 3
        if (top := self.values[..., :colours].max()) > white:
            raise OverWhite(f"holds the value {top}, and {bits} bits reach only {white}")
        scales = [255 / white] * colours + [1 / 257] * (self.values.shape[2] - colours)
        return (self.values * np.array(scales)).astype(np.float32)


def deep_levels(picture: Any, again: Callable[[], Any] | None) -> Levels | None:
    """None for an ordinary picture. `again` opens its file once more, if it has one."""
    raw = _raw_mode(picture)
    tags = picture.tag_v2 if picture.format == "TIFF" else {}
    depth, signed = _first(tags.get(Tiff.BITSPERSAMPLE)), _first(tags.get(Tiff.SAMPLEFORMAT)) == _SIGNED
    if again and (match := _DEEP_COLOUR.fullmatch(raw)):
        # Pillow keeps each value's high byte. Told the opposite byte order, it keeps the low one.
        low = _as_mode(again(), f"{match[1]};16{_OTHER_END[match[2]]}")
        return Levels(_array(picture).astype(np.uint16) << 8 | low, True)
    if again and raw == "LA;16B":
        return Levels(np.ascontiguousarray(_as_mode(picture, "RGBA")).view(">u2"), True)
    if picture.mode.startswith("I;16") or (picture.format, picture.mode) == ("PPM", "I"):
        scaled = bool(
            picture.format == "PPM" and picture.tile and picture.tile[0][0] != "raw"
        )  # by its own maximum
        values, white = _array(picture), 2 ** (depth or FULL_BITS) - 1
        values = white - values if tags.get(Tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else values
        return Levels(values * (255 / white)) if scaled or depth == 12 else Levels(values, True)
    if picture.mode in ("I", "F"):
        if (
            raw.endswith(("BS", "BF")) and picture.tile[0][0] == "libtiff"
        ):  # which gives the machine's byte order
            return Levels(_as_mode(picture, f"{raw[:-2]}N{raw[-1]}"))
        values = _array(picture)
        return Levels(values.view(np.uint32) if tags and picture.mode == "I" and not signed else values)
    if signed and picture.mode == "L":
        return Levels(_array(picture).view(np.int8))
    if picture.mode == "LAB" or (depth or 0) > 8:
        raise ValueError(f"its mode is {picture.mode if depth == 8 else raw}, which would be misread")
    return None


def _raw_mode(picture: Any) -> str:
    arguments = picture.tile[0][3] if getattr(picture, "tile", None) else None
    return str(_first(arguments))


def _first(values: Any) -> Any:
    return values[0] if isinstance(values, tuple) and values else values


def _as_mode(picture: Any, raw: str) -> np.ndarray:
    picture.tile = [
        tile._replace(args=raw if isinstance(tile.args, str) else (raw, *tile.args[1:]))
        for tile in picture.tile
    ]
    return _array(picture)


def _array(picture: Any) -> np.ndarray:
    return np.atleast_3d(np.asarray(upright(picture)))

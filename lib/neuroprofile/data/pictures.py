"""One picture as an array (height, width, channels)."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from neuroprofile.data.deep_pictures import OverWhite, deep_levels
from neuroprofile.data.framing import Framing
from neuroprofile.data.picture_files import read_with, upright

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


def read_picture(path: Path, channels: int | None, framing: Framing) -> np.ndarray:
    """With 1 or 3 channels unless `channels` says otherwise. uint8, or float32 where that would lose levels."""
    if channels is not None and channels not in _MODES:
        raise ValueError(f"{path} cannot be converted to {channels} channels. Give a shape with 1 to 4.")
    try:
        return read_with(path, lambda opened: pixels_of(opened(), channels, framing, opened))
    except ValueError as error:
        if isinstance(cause := error.__cause__, OverWhite):
            raise ValueError(f"{path} {cause}. Give a larger --bits.") from cause
        raise


def pixels_of(
    picture: Image.Image, channels: int | None, framing: Framing, again: Callable[[], Any] | None = None
) -> np.ndarray:
    if levels := deep_levels(picture, again):
        pixels = levels.pixels(framing.bits)
        return framing.of_array(
            _deep_with_channels(pixels if channels in (2, 4) else _inked(pixels), channels)
        )
    return framing.of(_with_channels(upright(picture), channels))


def greatest_level(path: Path) -> int | None:
    """Of a 16-bit picture that does not say how many of the bits it uses; else None."""
    levels = read_with(path, lambda opened: deep_levels(opened(), opened))
    return int(_deep_with_channels(levels.values, None).max()) if levels and levels.unscaled else None


def _inked(pixels: np.ndarray) -> np.ndarray:
    """As `_without_alpha` treats a drawing in one ink."""
    colours, alpha = pixels[..., :-1], pixels[..., -1:] / 255
    if pixels.shape[2] not in (2, 4) or np.ptp(colours, axis=(0, 1)).any() or not np.ptp(alpha):
        return pixels
    return colours * alpha + (255 if colours.mean() < 128 else 0) * (1 - alpha)


def _deep_with_channels(pixels: np.ndarray, channels: int | None) -> np.ndarray:
    colours, alpha = np.split(pixels, [1 if pixels.shape[2] < 3 else 3], axis=2)
    if channels in (1, 2) and colours.shape[2] == 3:
        colours = colours @ _LUMA
    elif channels in (3, 4):
        colours = np.broadcast_to(colours, (*pixels.shape[:2], 3))
    if channels not in (2, 4):
        return colours
    return np.dstack([colours, alpha if alpha.size else np.full_like(pixels[..., :1], 255)])


def _with_channels(picture: Image.Image, channels: int | None) -> Image.Image:
    if channels in (2, 4):
        return picture.convert("RGBA").convert(_MODES[channels])
    opaque = _without_alpha(picture) if picture.has_transparency_data else picture
    mode = _MODES[channels or (1 if _is_grey(picture) else 3)]
    return opaque if opaque.mode == mode else opaque.convert(mode)


def _without_alpha(picture: Image.Image) -> Image.Image:
    """Drop alpha as Keras does, unless that would leave a blank: a drawing in one ink on transparency."""
    with_alpha = picture.convert("RGBA")
    colours = with_alpha.convert("RGB")
    if colours.getcolors(1) is None or with_alpha.getchannel("A").getcolors(1) is not None:
        return colours
    background = "white" if np.mean(np.asarray(colours.getpixel((0, 0)))) < 128 else "black"
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), with_alpha)


def _is_grey(picture: Image.Image) -> bool:
    if picture.mode not in ("P", "PA"):
        return picture.mode in ("1", "L", "LA")
    colours = np.asarray(picture.convert("RGBA"))[..., :3]
    return bool((colours == colours[..., :1]).all())

"""One picture file as an upright array (height, width, channels)."""

import os
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from neuroprofile.data import limits
from neuroprofile.data.framing import Framing
from neuroprofile.files import PathLike

# Named one by one because Pillow also opens formats that are no pictures, or that run another program.
_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}
# These count as pictures, so that a folder's are reported and not passed over like a stray README.
_UNREADABLE_SUFFIXES = {".avif", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".psd", ".svg"}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


@cache
def _formats_by_suffix() -> dict[str, str]:
    return {suffix: name for suffix, name in Image.registered_extensions().items() if name in _FORMATS}


def is_picture(path: PathLike) -> bool:
    suffix = os.path.splitext(path)[1].lower()  # noqa: PTH122
    return suffix in _formats_by_suffix() or suffix in _UNREADABLE_SUFFIXES


def may_hold_floats(name: str) -> bool:
    return name.lower().endswith((".tif", ".tiff", ".pfm"))


def read_picture(path: Path, channels: int | None, framing: Framing) -> np.ndarray:
    """uint8 with 1 or 3 channels unless `channels` says otherwise; float32 from a 32-bit file."""
    if channels is not None and channels not in _MODES:
        raise ValueError(f"{path} cannot be converted to {channels} channels. Give a shape with 1 to 4.")
    return pixels_of(_decoded(path), channels, framing)


def pixels_of(picture: Image.Image, channels: int | None, framing: Framing) -> np.ndarray:
    picture = _to_8_bits(ImageOps.exif_transpose(picture) if picture.format else picture)
    picture = picture.convert("F") if picture.mode in ("I", "F") else _with_channels(picture, channels)
    pixels = np.atleast_3d(np.asarray(framing.of(picture)))
    return np.broadcast_to(pixels, (*pixels.shape[:2], channels or pixels.shape[2]))


def _decoded(path: Path) -> Image.Image:
    limits.check_file_size(path)
    try:
        with Image.open(path, formats=sorted(set(_formats_by_suffix().values()))) as picture:
            if picture.height * picture.width > limits.MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if picture.format == "TIFF" and getattr(picture, "n_frames", 1) > 1:
                raise ValueError("it has several pages")
            ImageOps.exif_transpose(picture, in_place=True)
            # Pillow opens a 16-bit PGM in its 32-bit mode.
            return (
                picture.convert("I;16") if (picture.format, picture.mode) == ("PPM", "I") else picture.copy()
            )
    except Image.DecompressionBombError as error:
        raise limits.too_many_pixels(path) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ValueError(
            f"{path} cannot be read as a picture ({error}). Save it again as PNG or JPEG, or remove it."
        ) from error


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit values at 255."""
    if not picture.mode.startswith("I;16"):
        return picture
    return Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))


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

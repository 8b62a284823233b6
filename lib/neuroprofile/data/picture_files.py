"""Opening a picture file upright, whatever state its metadata is in."""

import io
import os
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from neuroprofile.data import limits
from neuroprofile.files import PathLike

# Named one by one because Pillow also opens formats that are no pictures, or that run another program.
_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}
# These count as pictures, so that a folder's are reported and not passed over like a stray README.
_UNREADABLE_SUFFIXES = {".avif", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".psd", ".svg"}
_PNG, _PNG_DEPTH = b"\x89PNG\r\n\x1a\n", 24
_CHUNKS_OF_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


@cache
def _formats_by_suffix() -> dict[str, str]:
    return {suffix: name for suffix, name in Image.registered_extensions().items() if name in _FORMATS}


def _suffix(path: PathLike) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122


def is_picture(path: PathLike) -> bool:
    return _suffix(path) in _formats_by_suffix() or _suffix(path) in _UNREADABLE_SUFFIXES


def may_be_deep(folder: Path, name: str) -> bool:
    """Whether it may have over 8 bits to a value, as far as a glance shows."""
    if (kind := _formats_by_suffix().get(_suffix(name))) == "PNG":
        with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read(_PNG_DEPTH + 1)[_PNG_DEPTH:] == b"\x10"
    return kind in ("TIFF", "PPM", "JPEG2000")


def read_with(path: Path, read: Callable[[Callable[[], Any]], Any]) -> Any:
    """`read(opened)`, where each call of `opened` gives the picture, not yet decoded."""
    limits.check_file_size(path)
    # From memory, since Pillow maps an uncompressed TIFF file without regard to its orientation.
    content = path.read_bytes()
    try:
        try:
            return read(lambda: _opened(content))
        except (SyntaxError, ValueError, OSError):
            if not content.startswith(_PNG):
                raise
            return read(lambda: _opened(_without_png_metadata(content)))
    except Image.DecompressionBombError as error:
        raise limits.too_many_pixels(path) from error
    except MemoryError:
        raise
    except Exception as error:  # each decoder has kinds of its own
        cause = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(
            f"{path} cannot be read as a picture ({cause}). Save it again as PNG or JPEG, or remove it."
        ) from error


def upright(picture: Any) -> Image.Image:
    """Decoded, and turned as its EXIF block says, of which nothing else is read."""
    if picture.format != "TIFF":  # which turns as it is decoded
        picture.load()
    exif, tag = Image.Exif(), ExifTags.Base.Orientation
    with suppress(Exception):
        exif[tag] = int(picture.getexif()[tag])
    if picture.format != "TIFF" and tag not in exif:
        return picture
    if picture.format != "TIFF":
        picture = picture.copy()  # it may be the caller's
    picture.getexif = lambda: exif
    picture.info = {
        key: value for key, value in picture.info.items() if key in ("transparency", "compression")
    }
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _opened(content: bytes) -> Any:
    picture = Image.open(io.BytesIO(content), formats=sorted(set(_formats_by_suffix().values())))
    if picture.height * picture.width > limits.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    if picture.format == "TIFF" and getattr(picture, "n_frames", 1) > 1:
        raise ValueError("it has several pages")
    return picture


def _without_png_metadata(content: bytes) -> bytes:
    """Pillow gives up on a PNG at any chunk that it cannot parse. An intact EXIF block stays."""
    kept, start = [_PNG], len(_PNG)
    while start + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        chunk, start = content[start : start + 12 + length], start + 12 + length
        if kind in _CHUNKS_OF_PIXELS or (
            kind == b"eXIf" and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
        ):
            kept.append(chunk)
    return b"".join(kept)

"""A single picture that is already in memory: a Pillow image, a file's bytes, an open file or a web upload."""

from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from neuroprofile.images.framing import Framing
from neuroprofile.images.reading.decoding import decoded, pixels_of


def is_upload(given: Any) -> bool:
    return isinstance(given, Image.Image | bytes | bytearray | memoryview) or hasattr(given, "read")


def pixels_of_upload(given: Any, shape: tuple[int, ...], framing: Framing) -> np.ndarray:
    """The picture as an array of `shape`. The caller's picture stays as it was, and so does a file's position."""
    read = partial(pixels_of, channels=shape[2], framing=framing.for_scoring(shape))
    if _is_undecoded_tiff(given):
        given = given.fp  # decoding the caller's object would rotate it, and drop its orientation
    elif isinstance(given, Image.Image):
        try:
            return read(given).pixels
        except (ValueError, OSError) as error:
            raise ValueError(f"The image cannot be read: {error}") from error
    return decoded(_content(given), "The upload", read).pixels


def _is_undecoded_tiff(given: Any) -> bool:
    return getattr(given, "format", None) == "TIFF" and bool(given.tile) and given.tell() == 0


def _content(given: Any) -> Any:
    """All the bytes of a file, from its start if it can seek."""
    file = getattr(given, "file", given)  # a web framework's upload has one
    if not hasattr(file, "read"):
        return given
    if not (hasattr(file, "seekable") and file.seekable()):
        return file.read()
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    return content

"""From one picture to its pixels: upright, on the scale of 0 to 255, and with the wanted channels.

Every picture passes through `pixels_of`, whether it comes from a file, an upload or a data set.
"""

import io
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from neuroprofile.images.framing import Framing
from neuroprofile.images.reading.arrays import MAX_IMAGE_PIXELS

# Pillow's mode for each number of channels.
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Cameras store 10, 12 or 14 bits in 16-bit files. Only a value from here on shows that a file uses more.
FULL_DEPTH_FROM = 2**14
# A picture with no greater value is nearly black at any depth, as that of a covered lens is.
MAX_BLACK_PEAK = 8
# Named one by one because Pillow also opens formats that are no pictures, or that run another program.
_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}
_TAGS = ExifTags.Base
# The value of TIFF's SampleFormat for signed integers.
_SIGNED = 2
# What makes a picture upright under each EXIF orientation.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Decoded(NamedTuple):
    """A picture as an array of (height, width, channels): uint8, or float32 where that would lose levels."""

    pixels: np.ndarray
    size: tuple[int, ...]  # the upright picture's height and width, before framing
    peak: int | None = None  # its greatest value, if it is 16-bit and the file does not state its range


@cache
def formats_by_suffix() -> dict[str, str]:
    """The formats that are read."""
    return {suffix: name for suffix, name in Image.registered_extensions().items() if name in _FORMATS}


def decoded(file: Any, name: object, read: Callable[[Image.Image], Any]) -> Any:
    """What `read` makes of the picture in some bytes or a binary file. Errors call it `name`."""
    try:
        picture: Any = _opened(file if hasattr(file, "read") else io.BytesIO(file))
        if picture.height * picture.width > MAX_IMAGE_PIXELS:
            raise ValueError(f"It is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
        if picture.format == "TIFF" and picture.n_frames > 1:
            raise ValueError("It has several pages. Save each in a file of its own.")
        return read(picture)
    except MemoryError:
        raise
    except UnidentifiedImageError as error:  # whose own message names the file by its address in memory
        raise ValueError(
            f"{name} cannot be read. It is damaged, or not in a supported image format. Save it again as PNG or JPEG."
        ) from error
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an image: {error}") from error
    except Exception as error:  # each decoder has kinds of its own
        raise ValueError(f"{name} cannot be read ({error}). Save it again as PNG or JPEG.") from error


def pixels_of(picture: Any, channels: int | None, framing: Framing) -> Decoded:
    """A Pillow picture upright and framed. It has 1 or 3 channels unless `channels` says otherwise."""
    tags = getattr(picture, "tag_v2", {})
    depth = _tiff_tag(tags, _TAGS.BitsPerSample)
    sample_format = _tiff_tag(tags, _TAGS.SampleFormat)
    decoder = str(getattr(picture, "tile", ""))  # gone once the picture is decoded
    is_signed_bytes = picture.mode == "L" and sample_format == _SIGNED
    if picture.mode[0] not in "IF" and not is_signed_bytes:
        if picture.mode == "LAB" or depth > 8 or re.search(";16[BLN]", decoder):
            name = "Lab" if picture.mode == "LAB" else "16-bit colour or alpha"
            raise ValueError(f"{name} is not supported. Save it as 8-bit RGB, 16-bit grey or a .npy array.")
        upright = _upright(picture)
        return Decoded(pixels=framing.of(_with_channels(upright, channels)), size=upright.size[::-1])

    values = np.asarray(_upright(picture))
    peak = None
    if picture.mode.startswith("I;16") or (picture.format, picture.mode) == ("PPM", "I"):
        white = 2 ** (depth or 16) - 1
        if tags.get(_TAGS.PhotometricInterpretation) == 0:  # zero is white
            values = white - values
        states_its_range = depth == 12 or "'ppm" in decoder
        if not states_its_range:
            peak = int(values.max())
            white = _white_level(peak, framing)
        values = values * (255 / white)
    elif tags:  # Pillow ignores the sign of some TIFFs, and the byte order of compressed ones
        values = values.astype(f"{'uuif'[sample_format]}{depth // 8}")
        if re.search(r"libtiff.*;\d\dB[SF]", decoder):
            values = values.byteswap()
    planes = [values] * (3 if channels in (3, 4) else 1)
    if channels in (2, 4):
        planes.append(np.full(values.shape, 255))
    pixels = framing.of_array(np.dstack(planes).astype(np.float32))
    return Decoded(pixels=pixels, size=values.shape, peak=peak)


def depth_facts(peak: int | None, bits: int | None, origin: str) -> dict[str, Any]:
    """The `levels` and `caution` of an InputSet whose 16-bit pictures, if it has any, reach `peak`."""
    if peak is None:
        return {}
    levels = f"0 to {2 ** (bits or 16) - 1} read as 0 to 255"
    caution = None
    if _depth_is_in_doubt(peak, bits):
        caution = (
            f"The 16-bit images in {origin} have the values {levels}, but their largest value is only "
            f"{peak}. {_advice_on_bits(peak)}"
        )
    return {"levels": levels, "caution": caution}


def _white_level(peak: int, framing: Framing) -> int:
    """The value that becomes 255 in a 16-bit picture whose greatest value is `peak`."""
    white = 2 ** (framing.bits or 16) - 1
    if peak > white:
        raise ValueError(
            f"It holds the value {peak}, which does not fit in {framing.bits} bits. Increase --bits."
        )
    if framing.check_each_depth and _depth_is_in_doubt(peak, framing.bits):
        raise ValueError(
            f"Its 16-bit values reach only {peak} of {white}, "
            f"so the model would see it far too dark. {_advice_on_bits(peak)}"
        )
    return white


def _depth_is_in_doubt(peak: int, bits: int | None) -> bool:
    return not bits and MAX_BLACK_PEAK < peak < FULL_DEPTH_FROM


def _advice_on_bits(peak: int) -> str:
    bits = next(usual for usual in (8, 10, 12, 14) if peak < 2**usual)
    return (
        f"If the images use {bits} bits, audit with --bits {bits} (in Python, Preprocess(bits={bits})). If "
        "they use the full range, give --bits 16."
    )


def _tiff_tag(tags: Any, tag: int) -> int:
    """A tag's greatest value over the channels, or 0 without it."""
    return int(np.max(tags[tag])) if tag in tags else 0


def _opened(file: Any) -> Image.Image:
    """Pillow looks at the EXIF block while it opens a file. If it fails, it gets a second try without the block."""
    formats = sorted(set(formats_by_suffix().values()))
    try:
        return Image.open(file, formats=formats)
    except Exception:
        file.seek(0)
        content = file.read()
        stripped = _without_exif(content)
        if stripped == content:
            raise
    picture = Image.open(io.BytesIO(stripped), formats=formats)
    if picture.format in ("JPEG", "MPO"):
        picture.info["exif"] = content[content.index(b"Exif") :]  # its orientation may still be sound
    return picture


def _without_exif(content: bytes) -> bytes:
    """A picture file's content with its EXIF block hidden, or unchanged if it has none."""
    if not content.startswith(b"\x89PNG"):
        return content.replace(
            b"Exif", b"Skip", 1
        )  # in JPEG and AVIF, a block of unknown name is passed over
    before, name, after = content.partition(b"eXIf")
    if not name:
        return content
    # A PNG chunk is four bytes of length, its name, its data, and four bytes of checksum.
    length = int.from_bytes(before[-4:])
    return before[:-4] + after[length + 4 :]


def _upright(picture: Image.Image) -> Image.Image:
    """The picture under its EXIF or XMP orientation. Like a viewer, this ignores metadata that cannot be read."""
    picture.load()  # Pillow applies a TIFF's orientation here
    try:
        transposition = _TRANSPOSITIONS.get(picture.getexif().get(_TAGS.Orientation, 1))
    except Exception:  # Pillow's parser raises many kinds
        return picture
    return picture if transposition is None else picture.transpose(transposition)


def _with_channels(picture: Image.Image, channels: int | None) -> Image.Image:
    """An 8-bit picture with so many channels, or else with 1 if it is grey and 3 if not."""
    if channels in (2, 4):
        return picture.convert("RGBA").convert(MODES[channels])
    is_grey = picture.mode in ("1", "L", "LA")
    if picture.mode in ("P", "PA") and not channels:
        is_grey = not np.ptp(np.asarray(picture.convert("RGBA"))[..., :3], axis=2).any()
    if picture.has_transparency_data:
        # Alpha is dropped as Keras drops it, unless that would leave a blank: a drawing in one ink.
        with_alpha = picture.convert("RGBA")
        picture = with_alpha.convert("RGB")
        if picture.getcolors(1) and not with_alpha.getchannel("A").getcolors(1):
            paper = "white" if np.mean(np.asarray(picture.getpixel((0, 0)))) < 128 else "black"
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, paper), with_alpha)
    mode = MODES[channels or (1 if is_grey else 3)]
    return picture if picture.mode == mode else picture.convert(mode)

"""Resizing and centre-cropping, pixel for pixel as torchvision does it to a Pillow picture, or as Keras does."""

import io
import math
import os
import re
import struct
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL import TiffImagePlugin as Tiff

from neuroprofile.arrays import Array, Made, as_images, batches, evenly, for_each_batch, require_finite
from neuroprofile.data.arrays import (
    GIVE_SHAPE,
    MAX_IMAGE_PIXELS,
    MAX_UNPACKED_BYTES,
    ShapeNeeded,
    as_pixels,
    check_file_size,
    check_unpacked_size,
    too_many_pixels,
)
from neuroprofile.data.dataset import ImageSet
from neuroprofile.data.labels import index_by_name, quoted
from neuroprofile.display import progress
from neuroprofile.files import PathLike, deeper, legible

INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", "keras")


@dataclass(frozen=True)
class Framing:
    """`resize` is the shorter side or (height, width), and `crop` the side of a square or (height, width).

    `bits` is how many of their bits 16-bit picture files use.
    """

    resize: Any = None
    crop: Any = None
    interpolation: str = "bilinear"
    bits: int | None = None

    def __bool__(self) -> bool:
        return bool(self.resize or self.crop)

    def size(self, height: int, width: int) -> tuple[int, ...]:
        """Of a picture afterwards."""
        return _pair(self.crop) if self.crop else self._resized(height, width)

    def of(self, picture: Image.Image) -> np.ndarray:
        """(height, width, channels). A crop that is larger than the picture gets a black border."""
        height, width = self._resized(picture.height, picture.width)
        if self.resize and not self.gives_fractions:
            picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        pixels = np.atleast_3d(np.asarray(picture))
        if self.gives_fractions:
            pixels = _interpolated(_interpolated(pixels, height, 0), width, 1)
        for axis, length in enumerate(_pair(self.crop) if self.crop else ()):
            pixels = _centre(pixels, length, axis)
        return pixels

    def of_array(self, image: np.ndarray) -> np.ndarray:
        """Of uint8 or float32."""
        if not self:
            return image
        planes = np.moveaxis(np.atleast_3d(image), -1, 0)
        return np.dstack([self.of(Image.fromarray(plane)) for plane in planes])

    @property
    def gives_fractions(self) -> bool:
        return bool(self.resize) and self.interpolation == "keras"

    def _resized(self, height: int, width: int) -> tuple[int, ...]:
        if not isinstance(self.resize, int):
            return tuple(self.resize or (height, width))
        shorter = min(height, width)
        return self.resize * height // shorter, self.resize * width // shorter


def framed(images: Array, framing: Framing) -> Array:
    """Arrays that have the final size stay as they are: they may be framed already, and changed since."""
    if not framing or framing.size(*as_images(images).shape[1:3]) == images.shape[1:3]:
        return images
    return _Framed(images, framing)


class _Framed(Made):
    def __init__(self, images: Array, framing: Framing) -> None:
        shape = (len(images), *framing.size(*images.shape[1:3]), *images.shape[3:])
        whole = images.dtype == np.uint8 and not framing.gives_fractions
        super().__init__(shape, np.uint8 if whole else np.float32)
        self._images, self._framing = images, framing

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def frame(part: slice) -> None:
            for place in range(part.start, part.stop):
                image = np.asarray(self._images[rows[place : place + 1]], self.dtype)
                require_finite(image, "Images", rows[place])
                result[place] = self._framing.of_array(image[0]).reshape(self.shape[1:])

        for_each_batch((len(rows), *self._images.shape[1:]), frame, 2**18)
        return result


def _interpolated(pixels: np.ndarray, length: int, axis: int) -> np.ndarray:
    """Between the two nearest pixels, with no smoothing first, as tf.image.resize does by default."""
    last = pixels.shape[axis] - 1
    places = ((np.arange(length) + 0.5) * pixels.shape[axis] / length - 0.5).clip(0, last)
    before = places.astype(int)
    share = np.expand_dims((places - before).astype(np.float32), (1 - axis, 2))
    return pixels.take(before, axis) * (1 - share) + pixels.take(np.minimum(before + 1, last), axis) * share


def _centre(pixels: np.ndarray, length: int, axis: int) -> np.ndarray:
    if (spare := pixels.shape[axis] - length) >= 0:
        return pixels.take(round(spare / 2) + np.arange(length), axis)
    margins = [(0, 0)] * 3
    margins[axis] = -spare // 2, (1 - spare) // 2
    return np.pad(pixels, margins)


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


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
    check_file_size(path)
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
        raise too_many_pixels(path) from error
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
    if picture.height * picture.width > MAX_IMAGE_PIXELS:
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


_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_FEWEST_FOR_A_BAR = 2000


def load_picture(
    path: Path, class_names: list[str] | None, channels: int | None, framing: Framing
) -> ImageSet:
    return ImageSet(Pictures(path.parent, [path.name], channels, framing), None, class_names, [path.name])


def load_folder(
    folder: Path, class_names: list[str] | None, channels: int | None, framing: Framing
) -> ImageSet:
    entries = _visible(folder)
    loose = [entry.name for entry in entries if not entry.is_dir() and is_picture(entry.name)]
    above = deeper(folder, ())
    by_class = {entry.name: _pictures_under(folder, entry.name, above) for entry in entries if entry.is_dir()}
    filled = [name for name, pictures in by_class.items() if pictures]
    _check_arrangement(folder, loose, filled)
    sources, labels = loose, None
    if filled:
        # An empty folder keeps its place among the classes, as it does in Keras.
        class_names = class_names or [*map(legible, by_class)]
        sources = [source for name in filled for source in by_class[name]]
        labels = index_by_name(filled, class_names, folder)
        labels = np.repeat(labels, [len(by_class[name]) for name in filled])
    return ImageSet(Pictures(folder, sources, channels, framing), labels, class_names, sources)


def decoded(pictures: Pictures, origin: Path, resized: bool) -> np.ndarray:
    size = math.prod(pictures.shape) * pictures.dtype.itemsize
    # Full-size photographs are the usual way to pass the limit, and a smaller shape is the remedy.
    if not resized and size > MAX_UNPACKED_BYTES:
        raise ShapeNeeded(
            f"The pictures in {origin} are over the limit of {MAX_UNPACKED_BYTES >> 30} GiB "
            f"at full size. {GIVE_SHAPE} They are then resized to it."
        )
    check_unpacked_size(origin, size)
    images = np.empty(pictures.shape, pictures.dtype)
    with progress("Reading pictures" if len(images) >= _FEWEST_FOR_A_BAR else None, len(images)) as bar:
        for part in batches(images.shape):
            images[part] = pictures[part]
            bar.update(part.stop - part.start)
    return as_pixels(images, origin)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [each for each in entries if each.name[0] != "." and each.name not in ("__MACOSX", "@eaDir")]
    return sorted(shown, key=lambda entry: entry.name)


def _pictures_under(root: Path, relative: str, above: tuple[Path, ...]) -> list[str]:
    """A folder's own come first. Names stay text, since 50,000 Path objects take seconds."""
    above, entries = deeper(root / relative, above), _visible(root / relative)
    pictures = [f"{relative}/{each.name}" for each in entries if not each.is_dir() and is_picture(each.name)]
    for child in filter(os.DirEntry.is_dir, entries):
        pictures += _pictures_under(root, f"{relative}/{child.name}", above)
    return pictures


def _check_arrangement(folder: Path, loose: list[str], filled: list[str]) -> None:
    if not loose and not filled:
        raise ValueError(
            f"{folder} holds no pictures. Name a folder of pictures, a folder with one folder per class, or "
            "the IDX, CSV or NumPy file itself."
        )
    if loose and filled:
        raise ValueError(
            f"{folder} has pictures both in class folders and outside them, such as {loose[0]}. Move "
            "each picture into its class's folder, or out of this one."
        )
    if len(filled) > 1 and {name.lower() for name in filled} <= _SPLITS:
        raise ValueError(f"{folder} holds the sets {quoted(filled)}, not classes. Name one of those folders.")

"""Picture files and folders of them, decoded by Pillow, and resized as torchvision or Keras does it."""

# A Path for each of 50,000 small pictures would take seconds.
# ruff: noqa: PTH118, PTH122, PTH123
import io
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from neuroprofile.arrays import Array, Made, as_images, evenly, for_each_batch, require_finite
from neuroprofile.data.arrays import GIVE_SHAPE, MAX_IMAGE_PIXELS, ShapeNeeded
from neuroprofile.data.dataset import ImageSet
from neuroprofile.data.labels import index_by_name
from neuroprofile.display import listed
from neuroprofile.files import PathLike, deeper, legible

INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", "keras")
# Named one by one because Pillow also opens formats that are no pictures, or that run another program.
_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}
# These count as pictures, so that a folder's are reported and not passed over like a stray README.
_UNREADABLE = {".avif", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".psd", ".svg"}
_SETS = r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|eval|dev|holdout)(?![a-z])"
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_TAGS = ExifTags.Base


@dataclass(frozen=True)
class Framing:
    """How images are resized and then centre-cropped, and how many `bits` 16-bit picture files use.

    `resize` is the shorter side or (height, width), and `crop` the side of a square or (height, width).
    """

    resize: Any = None
    crop: Any = None
    interpolation: str = "bilinear"
    bits: int | None = None

    def __bool__(self) -> bool:
        return bool(self.resize or self.crop)

    @property
    def gives_fractions(self) -> bool:
        return bool(self.resize) and self.interpolation == "keras"

    def size(self, height: int, width: int) -> tuple[int, ...]:
        """The height and width of an image after framing."""
        crop = (self.crop, self.crop) if isinstance(self.crop, int) else self.crop
        return tuple(crop or self._resized(height, width))

    def of(self, picture: Image.Image) -> np.ndarray:
        """A picture, framed, as (height, width, channels). A crop that is larger gets a black border."""
        height, width = self._resized(picture.height, picture.width)
        if self.resize and not self.gives_fractions:
            picture = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        pixels = np.atleast_3d(np.asarray(picture))
        if self.gives_fractions:
            pixels = _interpolated(_interpolated(pixels, height, 0), width, 1)
        for axis, length in enumerate(self.size(height, width) if self.crop else ()):
            pixels = _centre(pixels, length, axis)
        return pixels

    def of_array(self, image: np.ndarray) -> np.ndarray:
        """The same for an array of uint8 or float32, with any number of channels."""
        planes = np.moveaxis(np.atleast_3d(image), -1, 0)
        return np.dstack([self.of(Image.fromarray(plane)) for plane in planes])

    def _resized(self, height: int, width: int) -> tuple[int, ...]:
        if not isinstance(self.resize, int):
            return tuple(self.resize or (height, width))
        shorter = min(height, width)
        return self.resize * height // shorter, self.resize * width // shorter


def framed(images: Array, framing: Framing) -> Array:
    """Images that are framed when sliced. Those of the final size stay: they may be framed already."""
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


def pixels_of(picture: Any, channels: int | None, framing: Framing) -> tuple[np.ndarray, int | None]:
    """A Pillow picture upright and framed, and its greatest value if it is 16-bit and `bits` applies to it.

    It has 1 or 3 channels unless `channels` says otherwise, and is uint8, or float32 where that would lose levels.
    """
    tags = getattr(picture, "tag_v2", {})
    depth, kind = (np.max(tags[x]) if x in tags else 0 for x in (_TAGS.BitsPerSample, _TAGS.SampleFormat))
    decoder = str(getattr(picture, "tile", ""))  # gone once the picture is decoded
    if picture.mode[0] not in "IF" and (picture.mode, kind) != ("L", 2):
        if picture.mode == "LAB" or depth > 8 or re.search(";16[BLN]", decoder):
            name = "Lab" if picture.mode == "LAB" else "16-bit colour or alpha"
            raise ValueError(f"{name} is not supported. Save it as 8-bit RGB, 16-bit grey or a .npy array.")
        return framing.of(_with_channels(_upright(picture), channels)), None
    values, top = np.asarray(_upright(picture)), None
    if picture.mode.startswith("I;16") or (picture.format, picture.mode) == ("PPM", "I"):
        white = 2 ** int(depth or 16) - 1
        values = white - values if tags.get(_TAGS.PhotometricInterpretation) == 0 else values
        if depth != 12 and "'ppm" not in decoder:  # such files state their own range
            white, top = 2 ** (framing.bits or 16) - 1, int(values.max())
            if top > white:
                raise ValueError(f"It holds the value {top}, beyond {framing.bits} bits. Raise --bits.")
        values = values * (255 / white)
    elif tags:  # Pillow ignores the sign of some TIFFs, and the byte order of compressed ones
        values = values.astype(f"{'uuif'[kind]}{depth // 8}")
        values = values.byteswap() if re.search(r"libtiff.*;\d\dB[SF]", decoder) else values
    planes = [values] * (3 if channels in (3, 4) else 1) + [np.full(values.shape, 255)] * (channels in (2, 4))
    return framing.of_array(np.dstack(planes).astype(np.float32)), top


def _upright(picture: Image.Image) -> Image.Image:
    picture.load()  # a TIFF turns as it is decoded
    if (orientation := picture.getexif().get(_TAGS.Orientation, 1)) == 1:
        return picture
    bare = picture.copy()
    bare.info.pop("exif", None)  # Pillow would write the other tags again, and fails on some cameras'
    bare.getexif()[_TAGS.Orientation] = orientation
    return ImageOps.exif_transpose(bare)


def _with_channels(picture: Image.Image, channels: int | None) -> Image.Image:
    if channels in (2, 4):
        return picture.convert("RGBA").convert(_MODES[channels])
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
    mode = _MODES[channels or (1 if is_grey else 3)]
    return picture if picture.mode == mode else picture.convert(mode)


@cache
def _formats() -> dict[str, str]:
    """The formats that are read, by suffix."""
    return {suffix: name for suffix, name in Image.registered_extensions().items() if name in _FORMATS}


def _suffix(path: PathLike) -> str:
    return os.path.splitext(path)[1].lower()


def is_picture(path: PathLike) -> bool:
    return _suffix(path) in _formats() or _suffix(path) in _UNREADABLE


def _may_be_deep(path: str) -> bool:
    """Whether a picture may have over 8 bits to a value, as far as its suffix or a PNG's header shows."""
    if (kind := _formats().get(_suffix(path))) == "PNG":
        with open(path, "rb", buffering=0) as file:
            return file.read(25)[24:] == b"\x10"
    return kind in ("TIFF", "PPM", "JPEG2000")


def decoded(file: Any, name: object, read: Callable[[Image.Image], Any]) -> Any:
    """What `read` makes of the picture in some bytes or a binary file. Errors call it `name`."""
    try:
        file = file if hasattr(file, "read") else io.BytesIO(file)
        picture: Any = Image.open(file, formats=sorted(set(_formats().values())))
        if picture.height * picture.width > MAX_IMAGE_PIXELS:
            raise ValueError(f"It is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
        if picture.format == "TIFF" and picture.n_frames > 1:
            raise ValueError("It has several pages. Save each in a file of its own.")
        return read(picture)
    except MemoryError:
        raise
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as a picture: {error}") from error
    except Exception as error:  # each decoder has kinds of its own
        raise ValueError(f"{name} cannot be read ({error}). Save it again as PNG or JPEG.") from error


class _Pictures(Made):
    """The files `names` under `folder`, decoded when sliced. Without `channels`, grey unless one has colour.

    `top` is the greatest 16-bit value in a sample of them, if they have such values.
    """

    def __init__(self, folder: Path, names: list[str], channels: int | None, framing: Framing) -> None:
        self._folder, self._names, self._channels, self._framing = folder, names, channels, framing
        self.sizes = np.zeros((len(names), 2), np.int32)
        self._first = self._decode(0)
        deep = [0, *(row for row in range(1, len(names)) if _may_be_deep(self._path(row)))]
        floats = any(self._read(row)[0].dtype.kind == "f" for row in deep)
        channels = channels or (3 if any(self._read(row)[0].shape[2] > 1 for row in range(len(names))) else 1)
        tops = [self._read(row)[1] for row in evenly(deep, 32 * floats)]
        self.top = max((top for top in tops if top is not None), default=None)
        shape = (len(names), *self._first[0].shape[:2], channels)
        super().__init__(shape, np.float32 if floats else np.uint8)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)

        def fill(part: slice) -> None:
            for place, row in enumerate(rows[part], part.start):
                pixels = self._read(row)[0]
                if pixels.shape[:2] != self.shape[1:3]:
                    first, other = self._names[0], self._names[row]
                    found = f"several sizes: {first} is {self.shape[1:3]} and {other} is {pixels.shape[:2]}"
                    remedy = "Add a --crop." if self._framing else GIVE_SHAPE
                    raise ShapeNeeded(f"{self._folder} has pictures of {found}. {remedy}")
                require_finite(pixels[None], f"The pixels of {self._path(row)}")
                result[place] = pixels  # grey among colour is repeated in each channel

        # A tiny picture costs mostly Python, for which threads would only queue.
        for_each_batch(result.shape, fill, 2**17 if self.sizes[0].prod() > 2**12 else result.size)
        return result

    def _read(self, row: int) -> tuple[np.ndarray, int | None]:
        return self._decode(row) if row else self._first

    def _decode(self, row: int) -> tuple[np.ndarray, int | None]:
        def pixels(picture: Image.Image) -> tuple[np.ndarray, int | None]:
            result = pixels_of(picture, self._channels, self._framing)
            is_turned = picture.getexif().get(_TAGS.Orientation) in (5, 6, 7, 8)
            self.sizes[row] = picture.size if is_turned else picture.size[::-1]
            return result

        # From a stream, since Pillow maps an uncompressed TIFF file without regard to its orientation.
        with open(path := self._path(row), "rb") as file:
            return decoded(file, path, pixels)

    def _path(self, row: int) -> str:
        return os.path.join(self._folder, self._names[row])


def load_pictures(path: Path, classes: list[str] | None, channels: int | None, framing: Framing) -> ImageSet:
    """One picture, a flat folder or a folder per class, to be decoded when `images` is sliced."""
    folder = path if path.is_dir() else path.parent
    sources = pictures_in(path) if path.is_dir() else [path.name]
    labels = None
    if folders := [source.partition("/")[0] for source in sources if "/" in source]:
        if len(folders) < len(sources):
            raise ValueError(f"{path} has {sources[0]} outside its class folders. Move it into one.")
        found, inner = sorted(set(folders)), {name.split("/")[1] for name in sources if name.count("/") > 1}
        are_sets = all(re.search(_SETS if inner else f"^{_SETS}$", name.lower()) for name in found)
        if (are_sets and (inner or found[1:])) or (inner and inner <= set(classes or ()) - set(found)):
            raise ValueError(f"{path} holds the sets {listed(found)}, not classes. Name one of them.")
        # An empty folder keeps its place among the classes, as it does in Keras.
        classes = classes or [legible(entry.name) for entry in _visible(path) if entry.is_dir()]
        labels = index_by_name(folders, classes, path)
    facts = {"labels": labels, "class_names": classes, "labels_are_names": True}
    return picture_set(folder, sources, channels, framing, **facts)


def picture_set(
    folder: Path, files: list[str], channels: int | None, framing: Framing, **facts: Any
) -> ImageSet:
    """`facts` are further fields of the ImageSet."""
    if channels not in (None, *_MODES):
        raise ValueError(f"Pictures in {folder} cannot be converted to {channels} channels, only 1 to 4.")
    images, levels, caution = _Pictures(folder, files, channels, framing), None, None
    if images.top is not None:
        levels = f"0 to {2 ** (framing.bits or 16) - 1} read as 0 to 255"
        if not framing.bits and 0 < images.top < 2**14:
            bits = max(8, (images.top.bit_length() + 1) // 2 * 2)
            caution = (
                f"The 16-bit pictures in {folder.name or 'this folder'} have {levels}, but reach only {images.top}. "
                f"If they use {bits} bits, audit with --bits {bits} (in Python, Preprocess(bits={bits})), else 16."
            )
    return ImageSet(images, sources=files, levels=levels, caution=caution, sizes=images.sizes, **facts)


def pictures_in(folder: Path) -> list[str]:
    if not (names := _pictures_under(folder, "", ())):
        raise ValueError(f"{folder} holds no pictures. Name a folder of them, or the file of images itself.")
    return names


def _pictures_under(folder: Path, prefix: str, above: tuple[Path, ...]) -> list[str]:
    """The pictures at any depth, a folder's own first."""
    above, entries = deeper(folder, above), _visible(folder)
    pictures = [prefix + entry.name for entry in entries if not entry.is_dir() and is_picture(entry.name)]
    for child in filter(os.DirEntry.is_dir, entries):
        pictures += _pictures_under(folder / child.name, f"{prefix}{child.name}/", above)
    return pictures


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]

"""What a table's header says: which column is the label, and how the pixel columns make an image."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from neuroprofile.data.labels import listed

# Best first, for a table that has several.
_LABEL_NAMES = (
    *("label", "labels", "labelid", "class", "classid", "classindex", "classlabel", "target", "y"),
    *("category", "digit", "labelname", "classname"),
)
_IDENTIFIER = re.compile(
    r"unnamed\d+|level\d|(image|img|sample|row|file)?(id|idx|index|name|path|no|number)|file|image|row"
)
_CHANNEL = re.compile(r"(?<![a-z])(red|green|blue|r|g|b)(?![a-z])")
_COORDINATES = re.compile(r"\d+(x\d+){1,2}|pixel_\d+_\d+|r(ow)?_?\d+_?c(ol)?_?\d+")


@dataclass(frozen=True)
class Roles:
    """Column numbers. `stranger` is a lone column of unknown meaning: the label, or an identifier."""

    pixels: list[int]
    label: int | None = None
    stranger: int | None = None


@dataclass(frozen=True)
class PixelOrder:
    """`positions` puts the pixel columns in row-major order, which folds to `grid` if the names give one."""

    positions: list[int] | None = None
    grid: tuple[int, ...] | None = None
    interleaved: bool = False


def column_roles(header: list[str], path: Path) -> Roles:
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    best = next((name for name in _LABEL_NAMES if name in names), None)
    if best is not None and names.count(best) > 1:
        raise ValueError(f"{path} has several columns named {best!r}. Keep the one with the labels.")
    rest = [
        column
        for column, name in enumerate(names)
        if name not in _LABEL_NAMES and not _IDENTIFIER.fullmatch(name) and (name or column > 0)
    ]
    pixels = _numbered_alike(rest, header) or rest
    if best is not None:
        return Roles(pixels, label=names.index(best))
    strangers = sorted(set(rest) - set(pixels))
    if len(strangers) > 1:
        raise ValueError(
            f"{path} has the columns {listed([header[column] for column in strangers])} beside its pixels. "
            "Name the one with the labels `label`, or remove them."
        )
    return Roles(pixels, stranger=strangers[0] if strangers else None)


def names_pixels(name: str) -> bool:
    """Whether a name says that its column is a pixel, as `V1` or `0` does not."""
    name = name.lower()
    return name.startswith(("pix", "px")) or bool(_COORDINATES.fullmatch(name) or _CHANNEL.search(name))


def pixel_order(names: list[str]) -> PixelOrder:
    names = [name.lower() for name in names]
    numbers = [tuple(int(digits) for digits in re.findall(r"\d{1,9}", name)) for name in names]
    if all(_COORDINATES.fullmatch(name) for name in names):
        grid = tuple(len(set(axis)) for axis in zip(*numbers, strict=False))
        return PixelOrder(_sorting(numbers), grid if math.prod(grid) == len(names) else None)
    channels = [found.group()[0] for name in names if (found := _CHANNEL.search(name))]
    if all(channels.count(channel) * 3 == len(names) for channel in "rgb"):
        keys = [(*place, "rgb".index(channel)) for place, channel in zip(numbers, channels, strict=True)]
        positions = _sorting(keys)
        return PixelOrder(positions, interleaved=positions is not None)
    # Some tools sort columns as text: pixel1, pixel10, pixel100.
    return PixelOrder(_sorting(numbers) if all(len(place) == 1 for place in numbers) else None)


def _sorting(keys: list[tuple[int, ...]]) -> list[int] | None:
    return sorted(range(len(keys)), key=keys.__getitem__) if len(set(keys)) == len(keys) else None


def _numbered_alike(columns: list[int], header: list[str]) -> list[int]:
    """The columns whose names differ only in their numbers and colour, if most are of that kind."""
    patterns = [re.sub(r"\d+", "#", _CHANNEL.sub("r", header[column].lower())) for column in columns]
    for pattern, count in Counter(patterns).most_common(1):
        if "#" in pattern and count > len(columns) / 2:
            return [column for column, other in zip(columns, patterns, strict=True) if other == pattern]
    return []

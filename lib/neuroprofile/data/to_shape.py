"""Loading images for a model, or a run, that already has a shape."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.layout import MAX_CHANNELS, ShapeNeeded
from neuroprofile.data.loading import load_images, load_with_channels
from neuroprofile.data.picture_files import is_picture
from neuroprofile.files import PathLike

if TYPE_CHECKING:
    from neuroprofile.models.preprocess import Preprocess


def load_for_shape(
    path: PathLike,
    wanted: Sequence[int | None] | None,
    *,
    shape: Sequence[int] | None = None,
    class_names: list[str] | None = None,
    preprocess: "Preprocess | None" = None,
) -> ImageSet:
    """Lazily. Pictures are converted to `wanted`; other files use it only if they cannot be read without it.

    An explicit `shape` wins. Of `wanted`, only a whole (height, width) and a number of channels count.
    """
    load = partial(load_images, path, class_names=class_names, preprocess=preprocess, lazy=True)
    size, channels = _size_and_channels(wanted or ())
    if shape:
        return load(shape=shape)
    if size is None:
        return load_with_channels(path, class_names, None, channels, preprocess, lazy=True)
    fallback = (*size, channels or 1)
    if Path(path).is_dir() or (Path(path).is_file() and is_picture(Path(path))):
        return load(shape=fallback)
    try:
        return load()
    except ShapeNeeded:
        return load(shape=fallback)


def _size_and_channels(wanted: Sequence[int | None]) -> tuple[list[int] | None, int | None]:
    sides, channels = list(wanted), None
    if len(sides) == 3 and (ends := [end for end in (2, 0) if 0 < (sides[end] or 0) <= MAX_CHANNELS]):
        channels = sides.pop(ends[0])
    known = [side for side in sides if side]
    return known if len(known) == len(sides) == 2 else None, channels

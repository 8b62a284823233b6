"""Loading images for a model, or a run, that already has a shape."""

from collections.abc import Sequence
from pathlib import Path

from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.layout import ShapeNeeded
from neuroprofile.data.loading import load_images
from neuroprofile.data.pictures import is_picture
from neuroprofile.files import PathLike


def load_for_shape(
    path: PathLike,
    wanted: Sequence[int | None] | None,
    *,
    shape: Sequence[int] | None = None,
    class_names: list[str] | None = None,
) -> ImageSet:
    """Pictures are converted to `wanted`; other files use it only if they cannot be read without it.

    An explicit `shape` wins. `wanted` is ignored unless it is a whole (height, width[, channels]).
    """
    sizes = [size for size in wanted or () if size]
    is_image = len(sizes) == len(wanted or ()) and (len(sizes) == 2 or (len(sizes) == 3 and sizes[2] <= 4))
    if shape or not is_image:
        return load_images(path, class_names=class_names, shape=shape)
    fallback = (*sizes, 1)[:3]
    if Path(path).is_dir() or (Path(path).is_file() and is_picture(Path(path))):
        return load_images(path, class_names=class_names, shape=fallback)
    try:
        return load_images(path, class_names=class_names)
    except ShapeNeeded:
        return load_images(path, class_names=class_names, shape=fallback)

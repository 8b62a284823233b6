"""Images as a program hands them over: one or many, as arrays, pictures or paths."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from neuroprofile.arrays import Array, as_array, end_to_end
from neuroprofile.data.framing import framed
from neuroprofile.data.image_set import ImageSet
from neuroprofile.data.pictures import pixels_of
from neuroprofile.data.to_shape import load_for_shape

if TYPE_CHECKING:
    from neuroprofile.models.preprocess import Preprocess


def images_for(given: Any, shape: tuple[int, ...], preprocess: "Preprocess") -> ImageSet:
    """Of this shape (height, width, channels). Pictures are converted to it, as files are."""
    if isinstance(given, str | os.PathLike):
        data, origin = load_for_shape(given, shape, preprocess=preprocess), f"The images in {given}"
    elif isinstance(given, Image.Image):
        framing = preprocess.framing or replace(preprocess.framing, resize=shape[:2])
        data, origin = ImageSet(pixels_of(given, shape[2], framing)[None]), "The pictures"
    elif isinstance(given, list | tuple) and all(map(_is_a_whole_image, given)):
        return _joined([images_for(each, shape, preprocess) for each in given], given, shape)
    else:
        data, origin = ImageSet(framed(_as_batch(given, shape), preprocess.framing)), "These images"
    if data.images.shape[1:] != shape:
        raise ValueError(f"{origin} have shape {data.images.shape[1:]}, but the model was tested on {shape}.")
    return data


def _is_a_whole_image(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Image.Image) or getattr(item, "ndim", 0) > 1


def _joined(sets: list[ImageSet], given: Sequence[Any], shape: tuple[int, ...]) -> ImageSet:
    """If all are picture files, each keeps its path as given."""
    images = end_to_end([data.images for data in sets] or [np.empty((0, *shape), np.uint8)])
    named = sets and all(data.sources for data in sets)
    sources = [
        os.path.join(path, name) if os.path.isdir(path) else os.fspath(path)  # noqa: PTH112, PTH118
        for path, data in zip(given, sets, strict=True)
        for name in data.sources or ()
    ]
    return ImageSet(images, sources=sources if named else None)


def _as_batch(given: Any, shape: tuple[int, ...]) -> Array:
    array = as_array(given, "Images")
    if array.ndim == 2:
        return array[:][None, :, :, None]
    if array.ndim == 3:
        is_one = array.shape[2] == shape[2] and (shape[2] > 1 or array.shape[1:] != shape[:2])
        return array[:][None] if is_one else array[:][..., None]
    if array.ndim != 4:
        raise ValueError(f"Images must have the shape (n, height, width, channels), not {array.shape}.")
    return array

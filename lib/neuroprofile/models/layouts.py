"""Fitting a batch of images to the shape that a model takes, without scrambling them."""

import math
from typing import Any, NamedTuple

from neuroprofile.data.layout import MAX_CHANNELS
from neuroprofile.models.survey import Shape

Declared = tuple[int | None, ...]


class ShapeMismatch(ValueError):
    """The model cannot take images of this shape."""


class Layout(NamedTuple):
    shape: Shape
    channels_moved: bool = False

    def arranged(self, batch: Any, xp: Any) -> Any:
        """`xp` is the module with the NumPy-like functions for this kind of array."""
        return xp.reshape(xp.moveaxis(batch, 3, 1) if self.channels_moved else batch, (-1, *self.shape))


def layouts_for(image_shape: Shape, wanted: Declared | None, channels_first: bool) -> list[Layout]:
    """The ways to hand these images to the model, likeliest first. `channels_first` is its framework's habit."""
    size, options = math.prod(image_shape), [Layout(image_shape)]
    if len(image_shape) == 3:
        height, width, channels = image_shape
        move = channels_first and not height <= MAX_CHANNELS < channels  # unless they are first already
        options.insert(0 if move else 1, Layout((channels, height, width), True))
        options += [Layout((size,), move), *[Layout((height, width))] * (channels == 1)]
    elif len(image_shape) == 2:
        options += [Layout((size,)), Layout((*image_shape, 1))]
        options.insert(0 if channels_first else 3, Layout((1, *image_shape)))
    elif wanted and None not in wanted and math.prod(filter(None, wanted)) == size:
        options.append(Layout(tuple(filter(None, wanted))))
    fitting = [layout for layout in options if wanted is None or _fits(layout.shape, wanted)]
    if not fitting:
        raise ShapeMismatch(
            f"The model takes inputs of shape {wanted}, but the images have shape {image_shape}. "
            "Resize or convert the images to match."
        )
    return fitting


def _fits(shape: Shape, wanted: Declared) -> bool:
    return len(shape) == len(wanted) and all(w in (None, s) for s, w in zip(shape, wanted, strict=True))

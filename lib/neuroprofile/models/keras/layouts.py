"""Fitting a batch of images to the shape that a model takes, without scrambling them."""

import math
from collections.abc import Callable

from neuroprofile.models.keras.backend import keras, tf

Shape = tuple[int | None, ...]
Arrange = Callable[[tf.Tensor], tf.Tensor]


def declared_shape(model: keras.Model) -> Shape | None:
    """The shape of one input, if the model states it. A subclassed model does not."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    if len(inputs) > 1:
        raise ValueError(f"The model has {len(inputs)} inputs. It must take images and nothing else.")
    return tuple(inputs[0].shape[1:])


def layouts_for(image_shape: tuple[int, ...], wanted: Shape | None) -> list[Arrange]:
    """The ways to hand these images to the model, likeliest first."""

    def reshaped(shape: Shape) -> Arrange:
        return lambda batch: tf.reshape(batch, (-1, *shape))

    options: list[tuple[Shape, Arrange]] = [(image_shape, lambda batch: batch)]
    shapes: list[Shape] = [(math.prod(image_shape),)]
    if len(image_shape) == 3:
        height, width, channels = image_shape
        shapes += [(height, width)] if channels == 1 else []
        options.append(((channels, height, width), lambda batch: tf.transpose(batch, (0, 3, 1, 2))))
    elif len(image_shape) == 2:
        shapes += [(*image_shape, 1), (1, *image_shape)]
    elif wanted and None not in wanted and math.prod(filter(None, wanted)) == image_shape[0]:
        shapes.append(wanted)
    options += [(shape, reshaped(shape)) for shape in shapes]
    fitting = [arrange for shape, arrange in options if wanted is None or _fits(shape, wanted)]
    if not fitting:
        raise ValueError(
            f"The model takes inputs of shape {wanted}, but the images have shape {image_shape}. "
            "Resize or convert the images to match."
        )
    return fitting


def _fits(shape: Shape, wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(w in (None, s) for s, w in zip(shape, wanted, strict=True))

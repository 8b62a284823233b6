"""What decides a Keras model's answers besides its weights."""

from numbers import Real
from typing import Any

import numpy as np

from neuroprofile.models.identity import constants_in, numbers_of
from neuroprofile.models.keras.backend import keras, tf

# Named one by one, since a layer's whole config has its name, and gains entries with each version of Keras.
_SETTINGS = (
    *("activation", "negative_slope", "max_value", "threshold", "alpha", "epsilon", "axis", "data_format"),
    *("scale", "offset", "input_mean", "input_variance", "invert", "height", "width", "interpolation"),
    *(
        "strides",
        "padding",
        "dilation_rate",
        "groups",
        "pool_size",
        "size",
        "cropping",
        "dims",
        "target_shape",
    ),
)


def structure(layer: Any) -> list[Any]:
    """Of a model, a layer or a bare operation."""
    parts = getattr(layer, "operations", None) if not isinstance(layer, keras.Sequential) else None
    if parts is None:
        parts = (
            layer._flatten_layers(include_self=False, recursive=False)
            if isinstance(layer, keras.Layer)
            else []
        )
    inner = [structure(part) for part in parts if not isinstance(part, keras.layers.InputLayer)]
    own, kind = vars(layer), type(layer)
    if not kind.__module__.startswith("keras."):
        return [numbers_of(layer, kind.call), inner]
    if isinstance(layer, keras.Model):
        return [inner, _constant_arguments(layer)]
    settings = {name: _plain(own[name]) for name in _SETTINGS if own.get(name) is not None}
    return [kind.__name__, settings, constants_in(own.get("function")), inner]


def _constant_arguments(model: keras.Model) -> list[Any]:
    """As the 255 in `x / 255`."""
    nodes = [node for _, level in sorted(getattr(model, "_nodes_by_depth", {}).items()) for node in level]
    arguments = keras.tree.flatten([[node.arguments.args, node.arguments.kwargs] for node in nodes])
    constants = (each for each in arguments if isinstance(each, Real | np.ndarray | tf.Tensor))
    return [_plain(each) for each in constants if not isinstance(each, bool)]


def _plain(value: Any) -> Any:
    """Alike before and after saving: a tuple comes back as a list, and 2 perhaps as 2.0."""
    if isinstance(value, str):
        return value
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if value is None else np.asarray(value, np.float32).tolist()

"""Reading tensors from inside a Keras model during a real call.

A real call serves Sequential, functional, nested and subclassed models alike, where `model.input` and
`layer.output` each fail for some of them.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from neuroprofile.models.keras.backend import keras, tf
from neuroprofile.models.survey import Tap, spans_two_axes


def named_layers(model: keras.Layer, prefix: str = "") -> dict[str, keras.Layer]:
    """Every layer by its path, such as "backbone/conv1"."""
    layers = {}
    for layer in model._flatten_layers(include_self=False, recursive=False):
        if not isinstance(layer, keras.layers.InputLayer):
            layers[prefix + layer.name] = layer
            layers |= named_layers(layer, f"{prefix}{layer.name}/")
    return layers


def is_weighted(layer: keras.Layer) -> bool:
    own = (*layer._trainable_variables, *layer._non_trainable_variables)
    return hasattr(layer, "kernel") or any(spans_two_axes(weight.shape) for weight in own)


def says_channels_first(layer: keras.Layer | None) -> bool | None:
    """None for a layer that does not say. Flatten has the setting, but works on either."""
    if isinstance(layer, keras.layers.Flatten) or not hasattr(layer, "data_format"):
        return None
    return getattr(layer, "data_format", None) == "channels_first"


@contextmanager
def recording(layers: dict[str, keras.Layer], paths: Iterable[str]) -> Iterator[dict[Tap, Any]]:
    """Yield a dict that fills, in order, with the tensors passing these layers. They are restored after."""
    tensors: dict[Tap, Any] = {}
    calls: Counter[tuple[str, str]] = Counter()

    def note(path: str, side: str, value: Any) -> None:
        if tf.is_tensor(value):
            tensors[Tap(path, side, calls[path, side])] = value
            calls[path, side] += 1

    def watched(
        function: Callable[..., Any], path: str, before: str, after: str | None
    ) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            note(path, before, args[0] if args else kwargs.get("inputs"))
            result = function(*args, **kwargs)
            if after:
                note(path, after, result)
            return result

        return wrapper

    with ExitStack() as stack:
        for path in paths:
            layer = layers[path]
            call = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            stack.enter_context(
                _replaced(layer, call, watched(getattr(layer, call), path, "input", "output"))
            )
            activation = vars(layer).get("activation")
            if isinstance(activation, FunctionType) and activation is not keras.activations.linear:
                stack.enter_context(
                    _replaced(layer, "activation", watched(activation, path, "activation", None))
                )
        yield tensors


@contextmanager
def _replaced(layer: keras.Layer, name: str, value: Any) -> Iterator[None]:
    attributes = vars(layer)  # directly, since Keras tracks ordinary assignment
    original = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if original is None:
            del attributes[name]
        else:
            attributes[name] = original

"""Reading tensors from inside a Keras model during a real call, and finding which are worth reading.

A real call serves Sequential, functional, nested and subclassed models alike, where `model.input` and
`layer.output` each fail for some of them.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_softmax, softmax

from neuroprofile.models.keras.backend import keras, tf


class Tap(NamedTuple):
    """A layer's "input", its "output" or the tensor before its "activation", on its nth call."""

    layer: str
    side: str
    call: int


def named_layers(model: keras.Layer, prefix: str = "") -> dict[str, keras.Layer]:
    """Every layer by its path, such as "backbone/conv1"."""
    layers = {}
    for layer in model._flatten_layers(include_self=False, recursive=False):
        if not isinstance(layer, keras.layers.InputLayer):
            layers[prefix + layer.name] = layer
            layers |= named_layers(layer, f"{prefix}{layer.name}/")
    return layers


def resolve_layer(layers: dict[str, keras.Layer], name: str) -> str:
    matches = [name] if name in layers else [path for path in layers if path.endswith(f"/{name}")]
    if len(matches) != 1:
        problem = "has several layers" if matches else "has no layer"
        raise ValueError(f"The model {problem} named {name!r}. Choose from: {', '.join(matches or layers)}.")
    return matches[0]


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
            stack.enter_context(_replaced(layer, "call", watched(layer.call, path, "input", "output")))
            if vars(layer).get("activation") in _FINAL_ACTIVATIONS:
                stack.enter_context(
                    _replaced(layer, "activation", watched(layer.activation, path, "activation", None))
                )
        yield tensors


_FINAL_ACTIVATIONS = (keras.activations.softmax, keras.activations.sigmoid, keras.activations.log_softmax)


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


def head_input(layers: dict[str, keras.Layer], tensors: dict[Tap, Any]) -> Tap:
    """The tensor that feeds the last layer with a kernel."""
    for tap in reversed(tensors):
        if tap.side == "input" and hasattr(layers[tap.layer], "kernel"):
            return tap
    raise ValueError(f"The model has no dense or convolutional head. Name a layer from: {', '.join(layers)}.")


def logits_tap(tensors: dict[Tap, Any], output: np.ndarray) -> Tap | None:
    """The tensor that a final softmax or sigmoid turned into `output`, if there was one.

    Found by its values, so that it does not matter whether the activation is a layer, part of one or a bare op.
    """
    single = output.shape[1] == 1
    finals = [expit] if single else [functools.partial(f, axis=1) for f in (softmax, log_softmax)] + [expit]
    for tap in reversed(tensors):
        if tensors[tap].shape.num_elements() != output.size:
            continue
        values = np.asarray(tf.cast(tensors[tap], tf.float64)).reshape(output.shape)
        tolerance = 1e-2 if tensors[tap].dtype.size == 2 else 1e-5
        same = functools.partial(np.allclose, b=output, rtol=tolerance, atol=tolerance)
        if not same(values):
            # Only the last tensor that differs from the output can have gone straight into the activation.
            return tap if any(same(final(values)) for final in finals) else None
    return None


def gives_probabilities(tensors: dict[Tap, Any], output: np.ndarray) -> bool:
    """For a model without logits to read, such as an average of several heads."""
    if output.shape[1] > 1:
        return bool((output >= 0).all() and np.allclose(output.sum(axis=1), 1))
    # One value between 0 and 1 could be a logit too, unless a sigmoid was at work on single values.
    squashed = any(
        tap.side == "activation" and tensors[tap].shape.num_elements() == len(output) for tap in tensors
    )
    return squashed and bool(((output >= 0) & (output <= 1)).all())

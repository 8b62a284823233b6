"""A Keras classifier whose inner activity can be read."""

import hashlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neuroprofile.arrays import Array, as_array, batches, require_finite
from neuroprofile.checks import require_number
from neuroprofile.files import PathLike
from neuroprofile.network import taps
from neuroprofile.network.backend import keras, tf
from neuroprofile.network.layouts import declared_shape, layouts_for
from neuroprofile.network.loading import load_model
from neuroprofile.progress import progress
from neuroprofile.summary import Summarised
from neuroprofile.trace import Trace

_BATCH_VALUES = 2**19


class _Plan(NamedTuple):
    """How to run images of one shape. `forward` is for building gradients on; `traced` is it, compiled."""

    forward: Callable[..., tuple[tf.Tensor, tf.Tensor]]
    traced: Callable[[np.ndarray], tuple[tf.Tensor, tf.Tensor]]
    n_neurons: int
    n_logits: int
    source: str


class Classifier(Summarised):
    """A Keras model, or the path of one, that gives the profile and the logits of each image.

    Args:
        layer: the layer whose output is the profile; by default, whatever feeds the output layer. A
            convolutional one is averaged per channel.
        input_scale: what to multiply images by, such as 1/255 for a model trained on 0..1.
        trust: allow a file with a Lambda layer, although loading it runs code.
    """

    def __init__(
        self,
        model: PathLike | keras.Model,
        *,
        layer: str | None = None,
        input_scale: float = 1.0,
        trust: bool = False,
    ) -> None:
        require_number("input_scale", input_scale, above=0)
        if isinstance(model, str | os.PathLike):
            model = load_model(model, trust=trust)
        if not isinstance(model, keras.Model):
            raise ValueError(
                f"Classifier takes a keras.Model or its path, not a {type(model).__name__}. For another "
                "framework, give your model a trace method that returns a neuroprofile.Trace."
            )
        self.model, self.input_scale = model, float(input_scale)
        self.layer = None if layer is None else taps.resolve_layer(taps.named_layers(model), layer)
        self.input_shape = declared_shape(model)
        _require_one_output(getattr(model, "outputs", None) or [None])
        self._plans: dict[tuple[int, ...], _Plan] = {}

    def trace(self, images: Any) -> Trace:
        """Run images (n, height, width, channels), as loaded, through the model in inference mode."""
        images = _as_inputs(images)
        plan = self._plan(images.shape[1:])
        activations = np.empty((len(images), plan.n_neurons), np.float32)
        logits = np.empty((len(images), plan.n_logits), np.float32)
        for part in batches(images.shape, _BATCH_VALUES):
            batch = np.asarray(images[part], dtype=np.float32)
            require_finite(batch, "Images", part.start)
            activations[part], logits[part] = plan.traced(batch)
        return Trace(activations, logits)

    def predict(self, images: Any, *, description: str | None = None) -> np.ndarray:
        """The predicted classes, without keeping the activations. A `description` shows progress."""
        images = _as_inputs(images)
        predictions = np.empty(len(images), np.int64)
        with progress(description, len(images)) as bar:
            for part in batches(images.shape):
                predictions[part] = self.trace(images[part]).predictions
                bar.update(part.stop - part.start)
        return predictions

    def logits_function(self, image_shape: tuple[int, ...]) -> Callable[..., tf.Tensor]:
        """A differentiable map from a float32 batch, as loaded, to logits. It takes `training` too."""
        forward = self._plan(image_shape).forward
        return lambda batch, training=False: forward(batch, training)[1]

    def identity(self) -> str:
        """A hash of the weights, the layer and the scale. (Saving a model twice gives different bytes.)"""
        total = hashlib.sha256(repr((self.layer, self.input_scale)).encode())
        for weight in self.model.weights:
            values = np.ascontiguousarray(weight.numpy())
            total.update(repr(values.shape).encode() + values.tobytes())
        return total.hexdigest()

    def profile_source(self, image_shape: tuple[int, ...]) -> str:
        """In words, which tensor is the profile."""
        return self._plan(image_shape).source

    def hidden_layers(self, image_shape: tuple[int, ...]) -> list[str]:
        """The dense and convolutional layers before the output layer, in the order in which they run."""
        layers, tensors = taps.named_layers(self.model), self._probe(image_shape)[1]
        called = dict.fromkeys(tap.layer for tap in tensors if tap.side == "output")
        return [path for path in called if hasattr(layers[path], "kernel")][:-1]

    def _plan(self, image_shape: tuple[int, ...]) -> _Plan:
        if image_shape not in self._plans:
            self._plans[image_shape] = self._make_plan(image_shape)
        return self._plans[image_shape]

    def _make_plan(self, image_shape: tuple[int, ...]) -> _Plan:
        arrange, tensors, output = self._probe(image_shape)
        layers = taps.named_layers(self.model)
        if self.layer is None:
            profile = taps.head_input(layers, tensors)
        elif not (outputs := [tap for tap in tensors if tap[:2] == (self.layer, "output")]):
            raise ValueError(
                f"The layer {self.layer!r} is never called, or gives several tensors. Choose another."
            )
        else:
            profile = outputs[-1]
        before_final = taps.logits_tap(tensors, output)
        channels_first = getattr(layers[profile.layer], "data_format", None) == "channels_first"
        only_probabilities = not before_final and taps.gives_probabilities(tensors, output)

        def forward(batch: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
            with taps.recording(layers, {tap.layer for tap in (profile, before_final) if tap}) as seen:
                result = self._call(arrange(batch * self.input_scale), training)
            logits = tf.cast(seen[before_final] if before_final else result, tf.float32)
            logits = tf.reshape(logits, (-1, output.shape[1]))
            if output.shape[1] == 1:
                logits = tf.concat(
                    [1 - logits if only_probabilities else tf.zeros_like(logits), logits], axis=1
                )
            if only_probabilities:
                logits = tf.math.log(tf.maximum(logits, np.finfo(np.float32).tiny))
            return _per_channel(tf.cast(seen[profile], tf.float32), channels_first), logits

        signature = [tf.TensorSpec((None, *image_shape))]
        traced = tf.function(lambda batch: forward(batch), input_signature=signature, autograph=False)
        n_neurons = _per_channel(tensors[profile], channels_first).shape[1]
        source = f"the {profile.side} of layer {profile.layer}"
        return _Plan(forward, traced, n_neurons, max(2, output.shape[1]), source)

    def _probe(
        self, image_shape: tuple[int, ...]
    ) -> tuple[Callable[..., Any], dict[taps.Tap, Any], np.ndarray]:
        """Call the model once on random images, watching every layer."""
        probe = tf.constant(np.random.default_rng(0).random((3, *image_shape), np.float32))
        failures = []
        for arrange in layouts_for(image_shape, self.input_shape):
            try:
                if not self.model.built:
                    self._call(arrange(probe), False)  # building makes calls of its own, and may add layers
                layers = taps.named_layers(self.model)
                with taps.recording(layers, layers) as tensors:
                    output = self._call(arrange(probe), False)
            except (ValueError, TypeError, NotImplementedError, NameError, tf.errors.OpError) as error:
                failures.append(" ".join(str(error).split()))
                continue
            if sum(size > 1 for size in output.shape[1:]) > 1:
                raise ValueError(
                    f"The model gives an output of shape {tuple(output.shape[1:])} for an image. It must give "
                    "one score per class."
                )
            return arrange, tensors, np.asarray(tf.cast(output, tf.float64)).reshape(len(probe), -1)
        raise ValueError(f"The model cannot be called on images of shape {image_shape}: {failures[0][:400]}")

    def _call(self, batch: tf.Tensor, training: bool) -> tf.Tensor:
        # A model built on [input] or {"name": input} wants its one input wrapped the same way.
        structure = getattr(self.model, "_inputs_struct", None)
        inputs = batch if structure is None else keras.tree.pack_sequence_as(structure, [batch])
        return _require_one_output(keras.tree.flatten(self.model(inputs, training=training)))

    def _summary(self) -> dict[str, str]:
        return {
            "model": self.model.name,
            "weights": f"{self.model.count_params():,}" if self.model.built else "not built",
            "input": str(self.input_shape or "any"),
            "input scale": f"{self.input_scale:g}",
            "profile": f"the output of {self.layer}" if self.layer else "what feeds the output layer",
        }


def _as_inputs(images: Any) -> Array:
    array = as_array(images, "Images")
    if array.ndim < 2:
        raise ValueError(f"Images must have the shape (n, height, width, channels), not {array.shape}.")
    return array


def _require_one_output(outputs: list[Any]) -> Any:
    if len(outputs) != 1:
        raise ValueError(
            f"The model has {len(outputs)} outputs. Keep the one that classifies, as in "
            "keras.Model(model.inputs, model.outputs[0])."
        )
    return outputs[0]


def _per_channel(tensor: tf.Tensor, channels_first: bool) -> tf.Tensor:
    rank = len(tensor.shape)
    return tf.reduce_mean(tensor, list(range(2, rank) if channels_first else range(1, rank - 1)))

"""The `Model` interface for Keras."""

import copy
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from neuroprofile.models.base import Gradient, Model, Reader, Shape, TrainingBatches, not_a_model
from neuroprofile.models.keras import gradients, taps
from neuroprofile.models.keras.backend import keras, tf
from neuroprofile.models.keras.layouts import declared_shape, layouts_for
from neuroprofile.models.keras.loading import load_model


class _Plan(NamedTuple):
    """The compiled pass for images of one shape, and the plain one that gradients are built on."""

    reader: Reader
    logits: Callable[..., tf.Tensor]


class KerasModel(Model):
    suffix = ".keras"

    def __init__(self, source: Any, *, layer: str | None, trust: bool) -> None:
        model = load_model(source, trust=trust) if isinstance(source, str | os.PathLike) else source
        if not isinstance(model, keras.Model):
            raise not_a_model(model)
        self.native, self.trainable = model, bool(model.trainable_variables)
        self.layer = None if layer is None else taps.resolve_layer(taps.named_layers(model), layer)
        self.input_shape = declared_shape(model)
        _require_one_output(getattr(model, "outputs", None) or [None])
        self._plans: dict[Shape, _Plan] = {}

    def reader(self, image_shape: Shape) -> Reader:
        return self._plan(image_shape).reader

    def hidden_layers(self, image_shape: Shape) -> list[str]:
        layers, tensors = taps.named_layers(self.native), self._probe(image_shape)[1]
        called = dict.fromkeys(tap.layer for tap in tensors if tap.side == "output")
        return [path for path in called if hasattr(layers[path], "kernel")][:-1]

    def weights(self) -> Iterable[np.ndarray]:
        return (weight.numpy() for weight in self.native.weights)

    def save(self, path: Path) -> None:
        self.native.save(path)

    def facts(self) -> dict[str, str]:
        model = self.native
        return {"model": model.name, "weights": f"{model.count_params():,}" if model.built else "not built"}

    def logits_function(self, image_shape: Shape) -> Callable[..., tf.Tensor]:
        return self._plan(image_shape).logits

    def gradient(self, image_shape: Shape) -> Gradient | None:
        return gradients.loss_gradient(self.logits_function(image_shape), image_shape)

    def fine_tuned(self, image_shape: Shape, batches: TrainingBatches, *, steps: int, seed: int) -> Self:
        keras.utils.set_random_seed(seed)  # before copying, since dropout layers draw their seeds then
        tuned = type(self)(copy.deepcopy(self.native), layer=self.layer, trust=False)
        logits_of = tuned.logits_function(image_shape)
        gradients.fine_tune(logits_of, tuned.native.trainable_variables, image_shape, batches, steps)
        return tuned

    def _plan(self, image_shape: Shape) -> _Plan:
        if image_shape not in self._plans:
            self._plans[image_shape] = self._make_plan(image_shape)
        return self._plans[image_shape]

    def _make_plan(self, image_shape: Shape) -> _Plan:
        arrange, tensors, output = self._probe(image_shape)
        layers = taps.named_layers(self.native)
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
                result = self._call(arrange(batch), training)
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
        reader = Reader(traced, n_neurons, max(2, output.shape[1]), source)
        return _Plan(reader, lambda batch, training=False: forward(batch, training)[1])

    def _probe(self, image_shape: Shape) -> tuple[Callable[..., Any], dict[taps.Tap, Any], np.ndarray]:
        """Call the model once on random images, watching every layer."""
        probe = tf.constant(np.random.default_rng(0).random((3, *image_shape), np.float32))
        failures = []
        for arrange in layouts_for(image_shape, self.input_shape):
            try:
                if not self.native.built:
                    self._call(arrange(probe), False)  # building makes calls of its own, and may add layers
                layers = taps.named_layers(self.native)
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
        structure = getattr(self.native, "_inputs_struct", None)
        inputs = batch if structure is None else keras.tree.pack_sequence_as(structure, [batch])
        return _require_one_output(keras.tree.flatten(self.native(inputs, training=training)))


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

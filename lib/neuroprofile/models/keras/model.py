"""The `Model` interface for Keras."""

import copy
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np

from neuroprofile.arrays import evenly
from neuroprofile.models.base import Gradient, Model, TrainingBatches
from neuroprofile.models.flow import Operation
from neuroprofile.models.keras import gradients, taps
from neuroprofile.models.keras.backend import keras, tf
from neuroprofile.models.keras.loading import load_model
from neuroprofile.models.keras.structure import structure
from neuroprofile.models.layouts import Layout, ShapeMismatch
from neuroprofile.models.opening import not_a_model
from neuroprofile.models.plan import Plan, Readout, Spot
from neuroprofile.models.survey import HALF_PRECISION, Seen, Survey, Tap

_OUTPUT = Tap("", "output")


class KerasModel(Model):
    suffix = ".keras"
    keeps_buffers = True  # oneDNN's: hundreds of MB, over the sizes that a search goes through

    def __init__(self, source: Any, *, trust: bool) -> None:
        model = load_model(source, trust=trust) if isinstance(source, str | os.PathLike) else source
        if not isinstance(model, keras.Model):
            raise not_a_model(model)
        self.native = model
        if inputs := getattr(model, "inputs", None):  # a subclassed model does not state them
            if len(inputs) > 1:
                raise ValueError(f"The model has {len(inputs)} inputs. It must take images and nothing else.")
            self.input_shape = tuple(inputs[0].shape[1:])
        _require_one_output(getattr(model, "outputs", None) or [None])
        if tf.config.list_physical_devices("GPU"):
            self.batch_values = 2**26

    def layer_names(self) -> list[str]:
        return list(taps.named_layers(self.native))

    def survey(self, images: np.ndarray, layout: Layout) -> Survey:
        """Through a traced function, whose graph also shows the operations that are no layers."""
        watched: dict[Tap, Any] = {}

        def call(batch: tf.Tensor) -> list[tf.Tensor]:
            with taps.recording(layers, layers) as tensors:
                output = self._call(layout.arranged(batch, keras.ops), False)
            # Those inside a loop or a branch belong to another graph.
            watched.update({t: x for t, x in tensors.items() if getattr(x, "graph", None) is batch.graph})
            watched[_OUTPUT] = tf.identity(output)
            return list(watched.values())

        try:
            if not self.native.built:  # building makes calls of its own, and may add layers
                self._call(layout.arranged(tf.constant(images), keras.ops), False)
            layers = taps.named_layers(self.native)
            traced = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec(images.shape))
            results = traced(images)
        except (ValueError, TypeError, NotImplementedError, NameError, tf.errors.OpError) as error:
            raise ShapeMismatch(str(error)) from error
        seen = {
            tap: Seen.of(
                tensor.name,
                result.numpy(),
                HALF_PRECISION * (result.dtype.size == 2),
                taps.says_channels_first(layers.get(tap.layer)),
            )
            for (tap, tensor), result in zip(watched.items(), results, strict=True)
            if result.shape[:1] == (len(images),) and result.dtype.is_floating
        }
        operations = [
            Operation(op.type, [x.name for x in op.inputs], [x.name for x in op.outputs])
            for op in traced.graph.get_operations()
        ]
        outputs = {"output": seen.pop(_OUTPUT)} if _OUTPUT in seen else {}
        weighted = {path for path, layer in layers.items() if taps.is_weighted(layer)}
        return Survey(traced.inputs[0].name, operations, seen, outputs, weighted)

    def reader(self, plan: Plan) -> Callable[[np.ndarray], Readout]:
        def read(batch: tf.Tensor) -> Readout:
            logits, output, tensors = self._forward(plan, batch, False)
            profile = tf.reduce_mean(tf.cast(tensors[plan.profile.tap], tf.float32), plan.profile.axes)
            layers = [_summarised(tensors[spot.tap], spot) for spot in plan.layers.values()]
            return Readout(tf.reshape(profile, (-1, plan.profile.width)), logits, output, layers)

        return tf.function(read, input_signature=[tf.TensorSpec((None, *plan.image_shape))], autograph=False)

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        return ((weight.path, weight.numpy()) for weight in self.native.weights)

    def glance(self) -> Any:
        weights = self.native.weights
        small = [weight for weight in weights if math.prod(weight.shape) <= 2**14]
        return [weight.numpy().tobytes() for weight in evenly(small or weights[-1:], 6)]

    def structure(self) -> Any:
        return structure(self.native)

    def save(self, path: Path) -> None:
        self.native.save(path)

    def facts(self) -> dict[str, str]:
        model = self.native
        return {"model": model.name, "weights": f"{model.count_params():,}" if model.built else "not built"}

    def logits_function(self, plan: Plan) -> Callable[..., tf.Tensor]:
        return lambda batch, training=False: self._forward(plan, batch, training)[0]

    def gradient(self, plan: Plan) -> Gradient | None:
        return gradients.loss_gradient(self.logits_function(plan), plan.image_shape)

    def can_fine_tune(self, plan: Plan) -> bool:
        try:
            other = self._copy()
        except (ValueError, TypeError, NotImplementedError):  # Keras copies a model by saving and loading it
            return False
        weights = other.native.trainable_variables
        return other.layer_names() == self.layer_names() and gradients.reach(
            other.logits_function(plan), plan.image_shape, weights
        )

    def fine_tuned(self, plan: Plan, batches: TrainingBatches, *, steps: int, seed: int) -> Self:
        keras.utils.set_random_seed(seed)  # before copying, since dropout layers draw their seeds then
        tuned = self._copy()
        weights = tuned.native.trainable_variables
        gradients.fine_tune(tuned.logits_function(plan), weights, plan.image_shape, batches, steps)
        return tuned

    def _copy(self) -> Self:
        kinds = map(type, (self.native, *taps.named_layers(self.native).values()))
        with keras.saving.custom_object_scope(
            {k.__name__: k for k in kinds if not k.__module__.startswith("keras.")}
        ):
            return type(self)(copy.deepcopy(self.native), trust=False)

    def _forward(self, plan: Plan, batch: tf.Tensor, training: bool) -> tuple[Any, Any, dict[Tap, Any]]:
        """The logits, the model's own output, and the tensors at the plan's taps."""
        with taps.recording(taps.named_layers(self.native), {tap.layer for tap in plan.taps}) as tensors:
            output = tf.cast(self._call(plan.layout.arranged(batch, keras.ops), training), tf.float32)
        scores = tf.cast(tensors[plan.scores.before], tf.float32) if plan.scores.before else output
        return plan.scores.logits(scores, keras.ops), output, tensors

    def _call(self, batch: tf.Tensor, training: bool) -> tf.Tensor:
        # A model built on [input] or {"name": input} wants its one input wrapped the same way.
        wrapping = getattr(self.native, "_inputs_struct", None)
        inputs = batch if wrapping is None else keras.tree.pack_sequence_as(wrapping, [batch])
        return _require_one_output(keras.tree.flatten(self.native(inputs, training=training)))


def _require_one_output(outputs: list[Any]) -> Any:
    if len(outputs) != 1:
        raise ValueError(
            f"The model has {len(outputs)} outputs. Keep the one that classifies, as in "
            "keras.Model(model.inputs, model.outputs[0])."
        )
    return outputs[0]


def _summarised(tensor: tf.Tensor, spot: Spot) -> tf.Tensor:
    tensor = tf.cast(tensor, tf.float32)
    if not spot.axes:
        return tf.reshape(tensor, (-1, spot.width))
    mean, variance = tf.nn.moments(tensor, spot.axes)
    return tf.concat([mean, tf.sqrt(variance)], axis=1)

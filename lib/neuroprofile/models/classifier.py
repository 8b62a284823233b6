"""A classifier whose inner activity can be read."""

import copy
import hashlib
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from neuroprofile.arrays import Array, as_array, batches, require_finite
from neuroprofile.checks import require_number
from neuroprofile.models.base import Gradient, Shape, TrainingBatches, open_model
from neuroprofile.progress import progress
from neuroprofile.summary import Summarised
from neuroprofile.trace import Trace

_BATCH_VALUES = 2**19


class Classifier(Summarised):
    """A Keras model, or the path of one, that gives the profile and the logits of each image.

    Args:
        layer: the layer whose output is the profile; by default, whatever feeds the output layer. A
            convolutional one is averaged per channel.
        input_scale: what to multiply images by, such as 1/255 for a model trained on 0..1.
        trust: allow a file with a Lambda layer, although loading it runs code.
    """

    def __init__(
        self, model: Any, *, layer: str | None = None, input_scale: float = 1.0, trust: bool = False
    ) -> None:
        require_number("input_scale", input_scale, above=0)
        self.backend, self.input_scale = open_model(model, layer=layer, trust=trust), float(input_scale)
        self.layer, self.input_shape = self.backend.layer, self.backend.input_shape

    @property
    def model(self) -> Any:
        return self.backend.native

    def trace(self, images: Any) -> Trace:
        """Run images (n, height, width, channels), as loaded, through the model in inference mode."""
        images = _as_inputs(images)
        reader = self.backend.reader(images.shape[1:])
        activations = np.empty((len(images), reader.n_neurons), np.float32)
        logits = np.empty((len(images), reader.n_logits), np.float32)
        for part in batches(images.shape, _BATCH_VALUES):
            batch = np.asarray(images[part], dtype=np.float32)
            require_finite(batch, "Images", part.start)
            activations[part], logits[part] = reader.read(self._prepared(batch))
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

    def logits_function(self, image_shape: Shape) -> Callable[..., Any]:
        """A differentiable map from a float32 batch, as loaded, to logits. It takes `training` too."""
        logits_of = self.backend.logits_function(image_shape)
        return lambda batch, training=False: logits_of(self._prepared(batch), training)

    def identity(self) -> str:
        """A hash of the weights, the layer and the scale. (Saving a model twice gives different bytes.)"""
        total = hashlib.sha256(repr((self.layer, self.input_scale)).encode())
        for values in map(np.ascontiguousarray, self.backend.weights()):
            total.update(repr(values.shape).encode() + values.tobytes())
        return total.hexdigest()

    def profile_source(self, image_shape: Shape) -> str:
        """In words, which tensor is the profile."""
        return self.backend.reader(image_shape).source

    def hidden_layers(self, image_shape: Shape) -> list[str]:
        """The dense and convolutional layers before the output layer, in the order in which they run."""
        return self.backend.hidden_layers(image_shape)

    def _prepared(self, batch: Any) -> Any:
        """The one place where images as loaded become what the model takes."""
        return batch * self.input_scale

    def _summary(self) -> dict[str, str]:
        return self.backend.facts() | {
            "input": str(self.input_shape or "any"),
            "input scale": f"{self.input_scale:g}",
            "profile": f"the output of {self.layer}" if self.layer else "what feeds the output layer",
        }


def loss_gradient(net: Classifier, image_shape: Shape) -> Gradient | None:
    """The model's `Gradient` for images as loaded, if it has one. A positive scale keeps its direction."""
    if (gradient := net.backend.gradient(image_shape)) is None:
        return None
    return lambda images, labels: np.concatenate(
        [gradient(net._prepared(images[part]), labels[part]) for part in batches(images.shape, 2**18)]
    )


def can_fine_tune(net: Classifier) -> bool:
    return net.backend.trainable


def fine_tuned(
    net: Classifier,
    image_shape: Shape,
    training_batches: TrainingBatches,
    *,
    steps: int,
    seed: int,
    description: str | None = None,
) -> Classifier:
    """A copy of `net`, after `steps` of training on batches of float32 images, as loaded, and labels."""

    def prepared() -> TrainingBatches:
        with progress(description, steps, "steps") as bar:
            for images, labels in islice(training_batches, steps):
                yield net._prepared(images), labels
                bar.update()

    tuned = copy.copy(net)
    tuned.backend = net.backend.fine_tuned(image_shape, prepared(), steps=steps, seed=seed)
    return tuned


def _as_inputs(images: Any) -> Array:
    array = as_array(images, "Images")
    if array.ndim < 2:
        raise ValueError(f"Images must have the shape (n, height, width, channels), not {array.shape}.")
    return array

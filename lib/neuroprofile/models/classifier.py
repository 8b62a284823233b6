"""A classifier whose inner activity can be read."""

import copy
import dis
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from neuroprofile.arrays import BATCH_VALUES, Array, as_array, require_finite
from neuroprofile.checks import blaming_input, require_number
from neuroprofile.data.arrays import MAX_CHANNELS
from neuroprofile.data.loading import load_for_shape
from neuroprofile.data.pictures import framed
from neuroprofile.display import Summarised, progress
from neuroprofile.models.base import Gradient, Model, Shape, ShapeMismatch, TrainingBatches, layouts_for
from neuroprofile.models.opening import open_model
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.models.reader import Layers, Reader, resolved_layer
from neuroprofile.trace import Trace


class Classifier(Summarised):
    """A model that gives the profile and the logits of each image.

    Args:
        model: a keras.Model or torch.nn.Module; a .keras, .h5, .onnx or .tflite file; "file.py:function"; or
            "hf:OWNER/NAME".
        layer: the layer whose output is the profile; by default, whatever feeds the output layer. A
            convolutional one is averaged per channel.
        input_scale: short for `preprocess=Preprocess(scale=input_scale)`.
        trust: allow code from the model's file to run: a Lambda layer, or "file.py:function".
        preprocess: how images become the model's input; by default as they are, or as an "hf:" model says.
        layers: more layers to summarise in `Trace.layers`: their names, or "auto" for the ends of blocks.
    """

    def __init__(
        self,
        model: Any,
        *,
        layer: str | None = None,
        input_scale: float = 1.0,
        trust: bool = False,
        preprocess: Preprocess | None = None,
        layers: str | Sequence[str] | None = None,
    ) -> None:
        require_number("input_scale", input_scale, above=0)
        if preprocess is not None and not isinstance(preprocess, Preprocess):
            raise ValueError(f"preprocess must be a neuroprofile.Preprocess, not {preprocess!r}.")
        if preprocess and input_scale != 1:
            raise ValueError("Give input_scale or preprocess, not both. Preprocess has a scale of its own.")
        self.backend = open_model(model, trust=trust)
        own = self.backend.preprocess if input_scale == 1 else None
        self.preprocess = preprocess or own or Preprocess(scale=input_scale)
        self.input_shape, self.class_names = self.backend.input_shape, self.backend.class_names
        self.layer = None if layer is None else resolved_layer(self.backend, layer)
        self._layers = _resolved_layers(self.backend, layers)
        self._readers: dict[Shape, Reader] = {}
        self._identified: tuple[Any, str] = None, ""
        self._on_batch: Callable[[int], None] | None = None

    @property
    def model(self) -> Any:
        return self.backend.native

    @property
    def input_scale(self) -> float:
        return self.preprocess.scale

    @input_scale.setter
    def input_scale(self, scale: float) -> None:
        self.preprocess = replace(self.preprocess, scale=scale)

    def trace(self, images: Any) -> Trace:
        """Run images (n, height, width, channels), as loaded, through the model in inference mode.

        `images` may also be the path of anything that `load_images` reads.
        """
        images = self._as_inputs(images)
        reader = self._reader(images.shape[1:])
        plan = reader.plan
        widths = [spot.width * (2 if spot.axes else 1) for spot in plan.layers.values()]
        results = [
            np.empty((len(images), width), np.float32)
            for width in (plan.profile.width, max(2, plan.scores.count), *widths)
        ]
        for part, batch in _float_batches(images, reader.batch_size):
            readout = reader.read(self.preprocess.normalised(batch))
            for result, values in zip(
                results, (readout.profile, readout.logits, *readout.layers), strict=True
            ):
                result[part] = values
            if self._on_batch:
                self._on_batch(len(batch))
        layers = dict(zip(plan.layers, results[2:], strict=True))
        return Trace(*results[:2], layers=layers, identity=self._recent_identity())

    def predict(self, images: Any, *, description: str | None = None) -> np.ndarray:
        """The predicted classes, without keeping the activations. A `description` shows progress."""
        images = self._as_inputs(images)
        predictions = np.empty(len(images), np.int64)
        with progress(description, len(images)) as bar:
            for part in self.trace(images[:0]).signature.batches(images.shape):
                predictions[part] = self.trace(images[part]).predictions
                bar.update(part.stop - part.start)
        return predictions

    def logits_function(self, image_shape: Shape) -> Callable[..., Any]:
        """For Keras, a differentiable map from a float32 batch, as loaded, to logits. It takes `training` too."""
        logits_of = self.backend.logits_function(self._reader(image_shape).plan)
        return lambda batch, training=False: logits_of(self.preprocess.normalised(batch), training)

    def identity(self) -> str:
        """A hash of the weights, the structure, the profile's layer and the preprocessing."""
        return identity_of(self.backend, self.layer, self.preprocess)

    def profile_source(self, image_shape: Shape) -> str:
        """In words, which tensor is the profile."""
        tap = self._reader(image_shape).plan.profile.tap
        return f"the {tap.side} of layer {tap.layer}"

    def hidden_layers(self, image_shape: Shape) -> list[str]:
        """The dense and convolutional layers before the output layer, in the order in which they run."""
        return self._reader(image_shape).hidden_layers

    def _recent_identity(self) -> str:
        """Hashing all weights costs many forward passes, so it is done again only if something is seen to change."""
        state = self.backend, self.layer, self.preprocess, self.backend.glance()
        if self._identified[0] != state:
            self._identified = state, self.identity()
        return self._identified[1]

    def _reader(self, image_shape: Shape) -> Reader:
        shape = tuple(image_shape)
        if shape not in self._readers:
            self._readers[shape] = Reader(self.backend, shape, self.layer, self._layers)
        return self._readers[shape]

    def _as_inputs(self, images: Any) -> Array:
        if isinstance(images, str | os.PathLike):
            return load_for_shape(images, self.input_shape, preprocess=self.preprocess).images
        array = as_array(images, "Images")
        if array.ndim < 2:
            raise ValueError(f"Images must have the shape (n, height, width, channels), not {array.shape}.")
        if array.ndim < 4 and self._is_one_image(array.shape):
            raise ValueError(
                f"An array of shape {array.shape} is one image: the batch axis is missing. Pass image[None]."
            )
        return framed(array, self.preprocess.framing)

    def _is_one_image(self, shape: Shape) -> bool:
        """Whether it would do as an image, and will not do as a batch."""
        in_colour = len(shape) == 3 and shape[2] in (1, 3, 4) and shape[1] > 4
        if in_colour and (self.preprocess.channels or self.preprocess.framing):
            return True
        try:
            layouts_for(shape, self.input_shape, self.backend.channels_first)
        except ShapeMismatch:
            if not in_colour:
                return False
        if self.preprocess.framing:
            return len(shape) == 2
        try:
            self._reader(shape[1:])
        except ShapeMismatch:
            return in_colour or self.input_shape is not None
        return False

    def _summary(self) -> dict[str, str]:
        further = {
            name: str(value) for name, value in self.preprocess.departures().items() if name != "scale"
        }
        return self.backend.facts() | {
            "input": str(self.input_shape or "any"),
            "input scale": f"{self.input_scale:g}",
            **further,
            "profile": f"the output of {self.layer}" if self.layer else "what feeds the output layer",
        }


def with_preprocess(net: Classifier, preprocess: Preprocess) -> Classifier:
    other = copy.copy(net)
    other.preprocess = preprocess
    return other


def watched(net: Classifier, on_batch: Callable[[int], None]) -> Classifier:
    """`net`, and any copy of it, telling how many images each batch had."""
    other = copy.copy(net)
    other._on_batch = on_batch
    return other


def with_layer(net: Classifier, layer: str | None) -> Classifier:
    other = copy.copy(net)
    with blaming_input():
        other.layer, other._readers = layer and resolved_layer(net.backend, layer), {}
    return other


def with_layers(net: Classifier, layers: str | Sequence[str] | None) -> Classifier:
    """`net`, tracing these further layers."""
    other = copy.copy(net)
    other._layers = _resolved_layers(net.backend, layers)
    if (other._layers or None) != (net._layers or None):
        other._readers = {}
    return other


def as_inputs(net: Classifier, images: Any) -> Array:
    """Read, if a path, and framed."""
    return net._as_inputs(images)


def with_some_layers(net: Classifier) -> Classifier:
    """An empty list of layers is a choice, and stays."""
    return with_layers(net, "auto") if net._layers is None else net


def _resolved_layers(model: Model, layers: str | Sequence[str] | None) -> Layers:
    if isinstance(layers, str) and layers != "auto":
        raise ValueError(f'layers must be "auto" or a list of names, such as [{layers!r}].')
    return layers if isinstance(layers, str | None) else [resolved_layer(model, name) for name in layers]


def output_caveat(net: Classifier, image_shape: Shape) -> str | None:
    return net._reader(image_shape).plan.scores.caveat()


def loss_gradient(net: Classifier, image_shape: Shape) -> Gradient | None:
    """The model's `Gradient` for images as loaded, if it has one."""
    reader, preprocess = net._reader(image_shape), net.preprocess
    if (gradient := net.backend.gradient(reader.plan)) is None:
        return None

    def in_batches(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        # A backward pass keeps every tensor, so it takes fewer images.
        parts = _float_batches(images, max(1, reader.batch_size // 2))
        found = [gradient(preprocess.normalised(batch), labels[part]) for part, batch in parts]
        return preprocess.gradient_before(np.concatenate(found))

    return in_batches


def can_fine_tune(net: Classifier, image_shape: Shape) -> bool:
    return net.backend.can_fine_tune(net._reader(image_shape).plan)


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
                yield net.preprocess.normalised(images), labels
                bar.update()

    tuned = copy.copy(net)
    tuned.backend = net.backend.fine_tuned(net._reader(image_shape).plan, prepared(), steps=steps, seed=seed)
    tuned._readers = {}
    return tuned


def _float_batches(images: Array, size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Several batches are read at once, so that pictures are decoded side by side."""
    at_once = size * max(1, BATCH_VALUES // (size * math.prod(images.shape[1:])))
    for first in range(0, len(images), at_once):
        read = images[first : first + at_once]
        for start in range(0, len(read), size):
            batch = np.asarray(read[start : start + size], dtype=np.float32)
            if read.dtype.kind == "f":
                require_finite(batch, "Images", first + start)
            yield slice(first + start, first + start + len(batch)), batch


class Identity(str):
    """A hash of weights, layer and preprocessing, a hyphen, and a hash of the structure.

    Programs and run folders have stored the first hash alone, so an identity also equals that. It hashes
    as the whole string, so that a key stored from now on is found again.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.partition("-")[0])

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def identity_of(model: Model, layer: str | None, preprocess: Preprocess) -> Identity:
    further = {name: value for name, value in preprocess.departures().items() if name != "scale"}
    total = hashlib.sha256(repr((layer, preprocess.scale, *sorted(further.items()))).encode())
    for _, weight in model.weights():
        values = np.ascontiguousarray(weight)
        total.update(repr(values.shape).encode() + values.tobytes())
    structure = hashlib.sha256(json.dumps(model.structure(), sort_keys=True).encode())
    return Identity(f"{total.hexdigest()}-{structure.hexdigest()[:16]}")


def numbers_of(owner: Any, method: Any) -> list[Any]:
    """For a layer of the user's own: its short lists of numbers, and those written in its code."""
    found = {}
    for name, value in vars(owner).items():
        if isinstance(value, FunctionType):
            found[name] = constants_in(value)
        elif not name.startswith("_") and (numbers := _few_floats(value)):
            found[name] = numbers
    return [found, constants_in(method)]


def constants_in(function: Any) -> list[float]:
    """The numbers written in a function. Its bytecode would change with Python's version."""
    return sorted(set(_numbers(getattr(function, "__code__", None))))


def _numbers(constant: Any) -> Iterator[float]:
    if isinstance(constant, CodeType):
        loads = (
            each for each in dis.get_instructions(constant) if each.opname.endswith(("_CONST", "_SMALL_INT"))
        )
        yield from _numbers(tuple(each.argval for each in loads))
    elif isinstance(constant, tuple):
        for part in constant:
            yield from _numbers(part)
    elif isinstance(constant, float) or (isinstance(constant, int) and abs(constant) > MAX_CHANNELS):
        yield float(constant)  # smaller whole numbers are axes and flags, some of them the compiler's


def _few_floats(value: Any) -> list[float]:
    """Such as a mean for each channel. Whole numbers may be counters, and larger arrays may be caches."""
    if hasattr(value, "tolist") and math.prod(value.shape) <= MAX_CHANNELS:
        value = value.reshape(-1).tolist()
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values if len(values) <= MAX_CHANNELS and all(isinstance(each, float) for each in values) else []

"""A classifier whose inner activity can be read."""

import copy
import hashlib
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import islice
from typing import Any

import numpy as np

from neuroprofile.arrays import BATCH_VALUES, Array, require_finite
from neuroprofile.checks import blaming_input, require_number
from neuroprofile.display import Summarised, progress
from neuroprofile.models.base import (
    IMAGES_IN_THE_CALL,
    Backend,
    Gradient,
    OnnxNetwork,
    TapPlan,
    TrainingBatches,
)
from neuroprofile.models.inspection import classifying_output
from neuroprofile.models.opening import open_backend
from neuroprofile.models.preprocessor import Preprocessor, default_preprocessor
from neuroprofile.models.probe import CallFailed, Shape
from neuroprofile.models.reader import Layers, Reader, resolved_layer, surveyed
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

    Example:
        >>> net = Classifier("mine.onnx", input_scale=1 / 255)
        >>> trace = net.trace(test_images[:5])
        >>> trace.logits.shape  # 5 images, 10 classes
        (5, 10)
    """

    def __init__(
        self,
        model: Any,
        *,
        layer: str | None = None,
        input_scale: float = 1.0,
        trust: bool = False,
        preprocess: Preprocessor | None = None,
        layers: str | Sequence[str] | None = None,
    ) -> None:
        require_number("input_scale", input_scale, above=0)
        if preprocess and input_scale != 1:
            raise ValueError("Give input_scale or preprocess, not both. Preprocess has a scale of its own.")
        self.backend = open_backend(model, trust=trust)
        self.model = self.backend.native
        self.input_kind = self.backend.input_kind
        preprocessor = default_preprocessor(self.input_kind)
        if preprocess is not None and not isinstance(preprocess, preprocessor):
            raise ValueError(
                f"preprocess must be a neuroprofile.{preprocessor.__name__}, not {preprocess!r}."
            )
        if self.backend.preprocess_problem and not preprocess:
            raise ValueError(f"{self.backend.preprocess_problem} Give the whole preprocessing yourself.")
        own = self.backend.preprocess if input_scale == 1 else None
        self.preprocess: Any = preprocess or own or preprocessor(scale=input_scale)
        self.input_shape, self.class_names = self.backend.input_shape, self.backend.class_names
        self.layer = None if layer is None else resolved_layer(self.backend, layer)
        self._layers = _resolved_layers(self.backend, layers)
        self._readers: dict[Shape, Reader] = {}
        self._process = os.getpid()
        # Copies share these two. An identity is kept by layer and preprocessing, with a sample of the weights.
        self._identities: dict[tuple[str | None, Preprocessor], tuple[Any, str]] = {}
        self._first_traced: list[Shape] = []

    @property
    def input_scale(self) -> float:
        return self.preprocess.scale

    def trace(self, images: Any) -> Trace:
        """Run images (n, height, width, channels), as loaded, through the model in inference mode.

        `images` may also be the path of anything that `load_images` reads.
        """
        images = as_inputs(self, images)
        reader = self._reader(images.shape[1:])
        plan = reader.plan
        IMAGES_IN_THE_CALL.set(len(images))
        widths = [plan.profile.width, max(2, plan.scores.count)]
        widths += [spot.width * (2 if spot.axes else 1) for spot in plan.layers.values()]
        results = [np.empty((len(images), width), np.float32) for width in widths]
        for part, batch in _float_batches(images, reader.batch_size):
            profile, logits, _, summaries = reader.read(self.preprocess.normalised(batch))
            for result, values in zip(results, (profile, logits, *summaries), strict=True):
                result[part] = values
        if not self._first_traced:
            self._first_traced.append(plan.image_shape)
        layers = dict(zip(plan.layers, results[2:], strict=True))
        return Trace(*results[:2], layers=layers, identity=known_identity(self))

    def predict(self, images: Any, *, description: str | None = None) -> np.ndarray:
        """The predicted classes, without keeping the activations. A `description` shows progress."""
        images = as_inputs(self, images)
        predictions = np.empty(len(images), np.int64)
        with progress(description, len(images)) as bar:
            for part in self.trace(images[:0]).signature.batches(images.shape):
                predictions[part] = self.trace(images[part]).predictions
                bar.update(part.stop - part.start)
        return predictions

    def identity(self) -> str:
        """A hash of weights, layer and preprocessing, then a fingerprint of the outputs on fixed probes.

        The fingerprint's last digits vary with the processor, so compare with `trace.same_model`.
        """
        further = sorted(item for item in self.preprocess.departures().items() if item[0] != "scale")
        total = hashlib.sha256(repr((self.layer, self.preprocess.scale, *further)).encode())
        for _, weight in self.backend.weights():
            values = np.ascontiguousarray(weight)
            total.update(repr(values.shape).encode() + values.tobytes())
        fingerprint = _fingerprint(self.backend, self._probe_shapes())
        identity = f"{total.hexdigest()}-{self.backend.graph_hash}:{fingerprint}"
        self._identities[self.layer, self.preprocess] = self.backend.sample_weights(), identity
        return identity

    def profile_source(self, image_shape: Shape) -> str:
        """In words, which tensor is the profile."""
        tap = self._reader(image_shape).plan.profile.tap
        return f"the {tap.side} of layer {tap.layer}"

    def hidden_layers(self, image_shape: Shape) -> list[str]:
        """The dense and convolutional layers before the output layer, in the order in which they run."""
        return self._reader(image_shape).hidden_layers

    def _probe_shapes(self) -> list[Any]:
        declared = [self.input_shape] if self.input_shape and None not in self.input_shape else []
        usual = self.preprocess.probe_shapes()
        # A call would fix the shapes of the weights of a Keras model that is not built yet.
        return [*declared, *usual, *self._first_traced] if getattr(self.model, "built", True) else []

    def _reader(self, image_shape: Shape) -> Reader:
        if self._process != os.getpid():
            self.backend.after_fork()
            self._process, self._readers = os.getpid(), {}
        shape = tuple(image_shape)
        if shape not in self._readers:
            self._readers[shape] = Reader(self.backend, shape, self.layer, self._layers)
        return self._readers[shape]

    def _runs_on(self, shape: Shape) -> bool:
        try:
            self._reader(shape)
        except CallFailed:
            return False
        return True

    def _summary(self) -> dict[str, str]:
        return {
            "model": self.backend.name,
            "weights": f"{sum(values.size for _, values in self.backend.weights()):,}",
            "input": str(self.input_shape or "any"),
            "input scale": f"{self.input_scale:g}",
            **{name: str(given) for name, given in self.preprocess.departures().items() if name != "scale"},
            "profile": f"the output of {self.layer}" if self.layer else "what feeds the output layer",
        }


def known_identity(net: Classifier) -> str:
    """`net.identity()`, which is slow, made again only if it had no fingerprint or the weights are seen to change."""
    sample, identity = net._identities.get((net.layer, net.preprocess), (None, ";"))
    return identity if identity[-1] != ";" and sample == net.backend.sample_weights() else net.identity()


def with_preprocess(net: Classifier, preprocess: Preprocessor) -> Classifier:
    return _changed(net, preprocess=preprocess)


def with_layer(net: Classifier, layer: str | None) -> Classifier:
    with blaming_input():
        return _changed(net, layer=layer and resolved_layer(net.backend, layer), _readers={})


def with_layers(net: Classifier, layers: str | Sequence[str] | None) -> Classifier:
    """`net`, tracing these further layers."""
    names = _resolved_layers(net.backend, layers)
    unchanged = (names or None) == (net._layers or None)
    return _changed(net, _layers=names, _readers=net._readers if unchanged else {})


def with_some_layers(net: Classifier) -> Classifier:
    """`net`, with layers="auto" unless it was given a list of layers, even an empty one."""
    return with_layers(net, "auto") if net._layers is None else net


def as_inputs(net: Classifier, images: Any) -> Array:
    """The images as `net` traces them: read, if a path, then resized and cropped."""
    return net.preprocess.load(images, net.backend, net._runs_on)


def as_onnx(net: Classifier, image_shape: Shape) -> tuple[OnnxNetwork, TapPlan]:
    """Through its framework's own exporter."""
    plan = net._reader(image_shape).plan
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        return net.backend.as_onnx(plan), plan


def has_sigmoids(net: Classifier, image_shape: Shape) -> bool:
    """Whether it gives one sigmoid for each class, whose inputs are then the logits."""
    return net._reader(image_shape).has_sigmoids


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

    tuned = net.backend.fine_tuned(net._reader(image_shape).plan, prepared(), steps=steps, seed=seed)
    return _changed(net, backend=tuned, model=tuned.native, _readers={}, _identities={})


def _changed(net: Classifier, **attributes: Any) -> Classifier:
    other = copy.copy(net)
    vars(other).update(attributes)
    return other


def _resolved_layers(model: Backend, layers: str | Sequence[str] | None) -> Layers:
    if isinstance(layers, str) and layers != "auto":
        raise ValueError(f'layers must be "auto" or a list of names, such as [{layers!r}].')
    return layers if isinstance(layers, str | None) else [resolved_layer(model, name) for name in layers]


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


def _fingerprint(model: Backend, shapes: list[Shape]) -> str:
    """The first shape that the model takes, then for each probe a tolerance, a norm and projections of its outputs."""
    for shape in shapes:
        try:  # on a copy, since a failed call changes how the model is called from then on
            _, survey = surveyed(copy.copy(model), shape)
            output = survey.outputs[classifying_output(survey)]
        except ValueError:
            continue
        values = np.nan_to_num(output.values.astype(np.float64), posinf=0, neginf=0)
        norms = np.linalg.norm(values, axis=1)
        projections = values @ np.random.default_rng(0).uniform(-1, 1, (values.shape[1], 4))
        rounding = max(seen.rounding for seen in (output, *survey.taps.values()))
        rows = np.column_stack([1e-6 + (2e-3 + 10 * rounding) * norms, norms, projections])
        return f"{'x'.join(map(str, shape))};" + ";".join(",".join(f"{x:.5g}" for x in row) for row in rows)
    return ";"

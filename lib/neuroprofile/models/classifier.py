"""`Classifier`, which traces a model's logits and activations, and what the rest of the library does with one.

The class has only the methods that users call. The functions after it are for the library's own use.
"""

import copy
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuroprofile.arrays import BATCH_VALUES, Array, are_strings, batches, require_finite, working_dtype
from neuroprofile.checks import blaming_input, require_number
from neuroprofile.data.dataset import IMAGES
from neuroprofile.display import Summarised, progress
from neuroprofile.models.base import Backend, Gradient, OnnxNetwork, TrainingBatches
from neuroprofile.models.identity import NO_FINGERPRINT, fingerprint, weights_hash
from neuroprofile.models.layouts import fixed_input_shape, probed
from neuroprofile.models.opening import open_backend
from neuroprofile.models.outputs import candidate_outputs
from neuroprofile.models.plan import TapPlan
from neuroprofile.models.pooling import INPUTS_IN_THE_CALL
from neuroprofile.models.preprocessor import Preprocessor, default_preprocessor, preprocessor_with
from neuroprofile.models.probe import CallFailed, Shape
from neuroprofile.models.reader import Layers, Reader
from neuroprofile.models.tracing import TracingBackend
from neuroprofile.trace import Trace, joined

Inputs = ArrayLike | Array | str | os.PathLike[str]

_TAKES_NO_TEXT = (
    "This model takes numbers, not texts. Give a Hugging Face model together with its tokenizer, as "
    '(model, tokenizer), or an object with a trace method and input_kind = "text".'
)


class Classifier(Summarised):
    """A trained model, from which the logits and the penultimate activations (the *profile*) can be read.

    Args:
        model: a keras.Model or torch.nn.Module; a .keras, .h5, .onnx or .tflite file; "file.py:function"; or
            "hf:OWNER/NAME". For text, also a transformers pipeline or a pair (model, tokenizer). Or any object with a
            method `trace(inputs)` that returns a `Trace`.
        layer: the layer whose output is the profile; by default, whatever feeds the output layer. A
            convolutional one is averaged per channel.
        input_scale: short for `preprocess=Preprocess(scale=input_scale)`.
        trust: allow code from the model's file to run: a Lambda layer, or "file.py:function".
        preprocess: a `Preprocess`, which says how images become the model's input. By default they are given as
            they are, or as an "hf:" model says.
        layers: more layers to summarise in `Trace.layers`: their names, or "auto" for the ends of blocks.

    Attributes:
        model: the framework's own object.
        preprocess: the preprocessing in use.
        layer: the full name of `layer`, or None.
        input_shape: as the model declares it, without the batch axis, or None.
        class_names: those that the model brings, or None.

    Example:
        >>> net = Classifier("mine.onnx", input_scale=1 / 255)
        >>> trace = net.trace(test_images[:5])
        >>> trace.logits.shape  # 5 images, 10 classes
        (5, 10)
    """

    def __init__(
        self,
        model: object,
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
        self.backend = model if isinstance(model, Backend) else open_backend(model, trust=trust)
        self.model = self.backend.native
        self.input_kind = self.backend.input_kind
        self.input_shape = self.backend.input_shape
        self.class_names = self.backend.class_names
        self.preprocess = _chosen_preprocessor(self.backend, preprocess, input_scale)
        self.layer = None if layer is None else _full_layer_name(self.backend, layer)
        self._layers = _full_layer_names(self.backend, layers)
        self._output: str | None = None  # the output to read, if it is not to be found from the probe call
        self._readers: dict[Shape, Reader] = {}
        self._process_id = os.getpid()
        # Copies of this classifier share the next two. An identity is kept with a sample of the weights.
        self._identities: dict[tuple[str | None, Preprocessor], tuple[Any, str]] = {}
        self._first_traced_shape: list[Shape] = []

    @property
    def input_scale(self) -> float:
        return self.preprocess.scale

    def trace(self, images: Inputs) -> Trace:
        """Run inputs through the model in inference mode.

        Args:
            images: images (n, height, width, channels) before preprocessing, or the path of anything that
                `load_images` reads. Or a list of texts, or rows (n, features).

        Returns:
            Their profiles, their logits, and the summaries of any further layers.
        """
        inputs = as_inputs(self, images)
        if isinstance(self.backend, TracingBackend):
            trace = self._asked_for(self.backend, inputs)
        else:
            trace = self._tapped(inputs)
        if not self._first_traced_shape:
            self._first_traced_shape.append(inputs.shape[1:])
        return trace.with_identity(known_identity(self))

    def _asked_for(self, backend: TracingBackend, inputs: Array) -> Trace:
        """The trace of a model that gives it itself, and that makes its own batches."""
        self._notice_fork()
        traces = []
        for rows in list(batches(inputs.shape)) or [slice(0, 0)]:
            batch = np.asarray(inputs[rows], working_dtype(inputs))
            require_finite(batch, "The inputs", rows.start)
            traces.append(
                backend.trace(self.preprocess.normalised(batch), layer=self.layer, layers=self._layers)
            )
        return traces[0] if len(traces) == 1 else joined(traces)

    def _tapped(self, inputs: Array) -> Trace:
        """The trace of a model whose tensors are read while it runs."""
        reader = self._reader(inputs.shape[1:])
        plan = reader.plan
        INPUTS_IN_THE_CALL.set(len(inputs))
        widths = [plan.profile.width, max(2, plan.scores.width)]
        widths += [2 * layer.width if layer.axes else layer.width for layer in plan.layers.values()]
        results = [np.empty((len(inputs), width), np.float32) for width in widths]
        for rows, batch in _float_batches(inputs, reader.batch_size):
            readout = reader.read(self.preprocess.normalised(batch))
            for result, values in zip(
                results, (readout.profile, readout.logits, *readout.layers), strict=True
            ):
                result[rows] = values
        profile, logits, *summaries = results
        layers = dict(zip(plan.layers, summaries, strict=True))
        return Trace(profile, logits, layers=layers)

    def predict(self, images: Inputs, *, description: str | None = None) -> np.ndarray:
        """Predict classes, without keeping the activations in memory.

        Args:
            images: as for `trace`.
            description: the title of a progress bar. Without it, none is shown.

        Returns:
            (n,), the index of each image's top logit.
        """
        inputs = as_inputs(self, images)
        predictions = np.empty(len(inputs), np.int64)
        with progress(description, len(inputs)) as bar:
            for rows in self.trace(inputs[:0]).signature.batches(inputs.shape):
                predictions[rows] = self.trace(inputs[rows]).predictions
                bar.update(rows.stop - rows.start)
        return predictions

    def identity(self) -> str:
        """A hash of the weights, the layer and the preprocessing, then a fingerprint of the outputs on fixed noise.

        The fingerprint's last digits vary with the processor, so compare identities with `same_model`.
        """
        outputs = fingerprint(self.backend, self._probe_shapes(), self._output)
        identity = (
            f"{weights_hash(self.backend, self.layer, self.preprocess)}-{self.backend.graph_hash}:{outputs}"
        )
        self._identities[self.layer, self.preprocess] = (self.backend.sample_weights(), identity)
        return identity

    def profile_source(self, image_shape: Shape) -> str:
        """In words, which tensor is the profile, for images of this shape."""
        tap = self._reader(image_shape).plan.profile.tap
        return f"the {tap.side} of layer {tap.layer}"

    def hidden_layers(self, image_shape: Shape) -> list[str]:
        """The dense and convolutional layers before the output layer, in the order in which they run."""
        return self._reader(image_shape).hidden_layers

    def _probe_shapes(self) -> list[Shape]:
        """The shapes on which a fingerprint is tried, in turn."""
        if not getattr(self.model, "built", True):
            return []  # a call would fix the shapes of the weights of a Keras model that is not built yet
        if isinstance(self.backend, TracingBackend):  # which need not refuse inputs of a wrong shape
            return [()] if self.input_kind == "text" else self._first_traced_shape
        shapes = [fixed_input_shape(self.backend), *self.preprocess.probe_shapes(), *self._first_traced_shape]
        return list(filter(None, shapes))

    def _reader(self, shape: Shape) -> Reader:
        """The reader for inputs of this shape. It is made once in each process."""
        self._notice_fork()
        shape = tuple(shape)
        if shape not in self._readers:
            self._readers[shape] = Reader(
                self.backend, shape, layer=self.layer, layers=self._layers, output=self._output
            )
        return self._readers[shape]

    def _notice_fork(self) -> None:
        if self._process_id != os.getpid():
            self.backend.after_fork()
            self._process_id = os.getpid()
            self._readers = {}

    def _runs_on(self, shape: Shape) -> bool:
        if isinstance(self.backend, TracingBackend):
            return True
        try:
            self._reader(shape)
        except CallFailed:
            return False
        return True

    def _summary(self) -> dict[str, str]:
        """What a notebook shows."""
        return {
            "model": self.backend.name,
            "weights": f"{sum(values.size for _, values in self.backend.weights()):,}",
            "input": str(self.input_shape or "any"),
            "input scale": f"{self.input_scale:g}",
            **{name: str(given) for name, given in self.preprocess.departures().items() if name != "scale"},
            "profile": f"the output of {self.layer}" if self.layer else "what feeds the output layer",
        }


def known_identity(net: Classifier) -> str:
    """The last `net.identity()`, which is slow. It is made again if it had no fingerprint, or the weights changed."""
    sample, identity = net._identities.get((net.layer, net.preprocess), (None, NO_FINGERPRINT))
    if identity.endswith(NO_FINGERPRINT) or sample != net.backend.sample_weights():
        return net.identity()
    return identity


def identity_on(net: Classifier, shape: Shape) -> str:
    """`net.identity()`, as it is once `net` has traced inputs of this shape."""
    if not net._first_traced_shape:
        net._first_traced_shape.append(shape)
    return net.identity()


def as_inputs(net: Classifier, images: Any) -> Array:
    """The inputs as `net` traces them. Images are read, if this is a path, and then resized and cropped."""
    if net.input_kind != "text" and are_strings(images):
        raise ValueError(_TAKES_NO_TEXT)
    return net.preprocess.load(images, net.backend, net._runs_on)


def as_opened(backend: Backend) -> Classifier:
    """With the model's own preprocessing, even a faulty one, for a caller that is about to give it another."""
    return Classifier(backend, preprocess=backend.preprocess or default_preprocessor(backend.input_kind)())


def takes_images(net: Classifier) -> bool:
    """Whether the model shows that it does: by an input of several axes, or by a two-dimensional convolution."""
    if net.input_shape is not None:
        return len(net.input_shape) > 1
    return any(weight.ndim == 4 for _, weight in net.backend.weights())


def with_kind(net: Classifier, kind: str, preprocess: Preprocessor | None = None) -> Classifier:
    """`net` for this kind of input, since a network of numbers does not say whether they are images or rows.

    Without `preprocess`, it gets the kind's preprocessor with the options of its present one.
    """
    if kind == net.input_kind:
        return with_preprocess(net, preprocess) if preprocess else net
    if net.input_kind != IMAGES:
        raise ValueError(f"This model takes {net.input_kind}, not {kind}.")
    if kind == "text" and not isinstance(net.backend, TracingBackend):
        raise ValueError(_TAKES_NO_TEXT)
    backend = copy.copy(net.backend)
    backend.input_kind = kind
    preprocess = preprocess or preprocessor_with(kind, net.preprocess.departures())
    return _replaced(net, backend=backend, input_kind=kind, preprocess=preprocess, _readers={})


def with_preprocess(net: Classifier, preprocess: Preprocessor) -> Classifier:
    return _replaced(net, preprocess=preprocess)


def with_layer(net: Classifier, layer: str | None) -> Classifier:
    """A copy of `net` whose profile is the output of this layer, or for None the head's input."""
    with blaming_input():
        return _replaced(net, layer=layer and _full_layer_name(net.backend, layer), _readers={})


def with_layers(net: Classifier, layers: str | Sequence[str] | None) -> Classifier:
    """A copy of `net` that traces these further layers."""
    names = _full_layer_names(net.backend, layers)
    is_unchanged = (names or None) == (net._layers or None)
    return _replaced(net, _layers=names, _readers=net._readers if is_unchanged else {})


def with_some_layers(net: Classifier) -> Classifier:
    """`net`, with layers="auto" unless it was given a list of layers, even an empty one."""
    return with_layers(net, "auto") if net._layers is None else net


def with_output(net: Classifier, name: str) -> Classifier:
    """A copy of `net` that takes its class scores from this one of its `output_names`."""
    return _replaced(net, _output=name, _readers={})


def output_names(net: Classifier, shape: Shape) -> list[str]:
    """The model's outputs that may hold class scores, in its own order."""
    _, call = probed(net.backend, shape)
    return list(candidate_outputs(call))


def as_onnx(net: Classifier, shape: Shape) -> tuple[OnnxNetwork, TapPlan]:
    """The network as its framework's own exporter converts it, and the plan whose taps it exposes."""
    plan = net._reader(shape).plan
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        return net.backend.as_onnx(plan), plan


def has_sigmoids(net: Classifier, shape: Shape) -> bool:
    """Whether the model gives one sigmoid for each class. Their inputs are then read as the logits."""
    return not isinstance(net.backend, TracingBackend) and net._reader(shape).has_sigmoids


def loss_gradient(net: Classifier, shape: Shape) -> Gradient | None:
    """The model's `Gradient` with respect to inputs before preprocessing, if it has one."""
    reader = net._reader(shape)
    preprocess = net.preprocess
    gradient = net.backend.gradient(reader.plan)
    if gradient is None:
        return None

    def in_batches(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        # A backward pass keeps every tensor, so it takes fewer inputs.
        batches = _float_batches(inputs, max(1, reader.batch_size // 2))
        gradients = [gradient(preprocess.normalised(batch), labels[rows]) for rows, batch in batches]
        return preprocess.gradient_before(np.concatenate(gradients))

    return in_batches


def can_fine_tune(net: Classifier, shape: Shape) -> bool:
    return net.backend.can_fine_tune(net._reader(shape).plan)


def fine_tuned(
    net: Classifier,
    shape: Shape,
    training_batches: TrainingBatches,
    *,
    steps: int,
    seed: int,
    description: str | None = None,
) -> Classifier:
    """A copy of `net`, after `steps` of training on batches of float32 inputs, before preprocessing, and labels."""

    def preprocessed() -> TrainingBatches:
        with progress(description, steps, "steps") as bar:
            for inputs, labels in islice(training_batches, steps):
                yield net.preprocess.normalised(inputs), labels
                bar.update()

    tuned = net.backend.fine_tuned(net._reader(shape).plan, preprocessed(), steps=steps, seed=seed)
    return _replaced(net, backend=tuned, model=tuned.native, _readers={}, _identities={})


def _replaced(net: Classifier, **attributes: Any) -> Classifier:
    other = copy.copy(net)
    vars(other).update(attributes)
    return other


def _chosen_preprocessor(backend: Backend, given: Preprocessor | None, input_scale: float) -> Any:
    """The one that was given, or else the model's own, or else one that only scales."""
    preprocessor = default_preprocessor(backend.input_kind)
    if given is not None:
        if not isinstance(given, preprocessor):
            raise ValueError(f"preprocess must be a neuroprofile.{preprocessor.__name__}, not {given!r}.")
        return given
    if backend.preprocess_problem:
        raise ValueError(f"{backend.preprocess_problem} Give the whole preprocessing yourself.")
    if backend.preprocess and input_scale == 1:
        return backend.preprocess
    return preprocessor(scale=input_scale)


def _full_layer_name(backend: Backend, name: str) -> str:
    """A user may name a layer by the end of its path, and may add the number of a call, as in "relu#2"."""
    if not isinstance(name, str):
        raise ValueError(f"A layer is given by its name, not as {name!r}.")
    known = backend.layer_names()
    stem, mark, call = name.partition("#")
    if name in known or stem in known or (not known and isinstance(backend, TracingBackend)):
        return name
    matches = [path for path in known if path.endswith((f"/{stem}", f".{stem}"))]
    if len(matches) != 1:
        problem = "has several layers" if matches else "has no layer"
        raise ValueError(f"The model {problem} named {name!r}. Choose from: {', '.join(matches or known)}.")
    return matches[0] + mark + call


def _full_layer_names(backend: Backend, layers: str | Sequence[str] | None) -> Layers:
    if not isinstance(layers, str | None):
        return [_full_layer_name(backend, name) for name in layers]
    if layers not in ("auto", None):
        raise ValueError(f'layers must be "auto" or a list of names, such as [{layers!r}].')
    return layers


def _float_batches(inputs: Array, batch_size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Finite float32 batches, each with its rows. Several are fetched at once, so that files decode in parallel."""
    batch_values = batch_size * math.prod(inputs.shape[1:])
    chunk_size = batch_size * max(1, BATCH_VALUES // batch_values)
    for chunk_start in range(0, len(inputs), chunk_size):
        chunk = inputs[chunk_start : chunk_start + chunk_size]
        for offset in range(0, len(chunk), batch_size):
            batch = np.asarray(chunk[offset : offset + batch_size], dtype=np.float32)
            start = chunk_start + offset
            if chunk.dtype.kind == "f":
                require_finite(batch, "The inputs", start)
            yield slice(start, start + len(batch)), batch

"""The backend for Keras, and the only importer of TensorFlow.

Layers are tapped by wrapping their `call` methods while TensorFlow traces a forward pass. That serves Sequential,
functional, nested and subclassed models alike, where `model.input` and `layer.output` each fail for some of them.
"""

import copy
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import numpy as np

from neuroprofile.arrays import evenly
from neuroprofile.checks import needing
from neuroprofile.models.base import Backend, Gradient, OnnxNetwork, TrainingBatches, only_one
from neuroprofile.models.keras_files import load_model
from neuroprofile.models.plan import InputLayout, PooledTap, Readout, TapPlan
from neuroprofile.models.probe import (
    CallFailed,
    Operation,
    ProbeCall,
    ProbedTensor,
    Tap,
    is_matrix,
    rounding_error,
)
from neuroprofile.storage.files import written_whole

# These are read only at import.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
# TensorFlow writes notices from C++ before it reads its log level. Exceptions still get through.
sys.stderr.flush()
with os.fdopen(os.dup(2), "wb") as _stderr, Path(os.devnull).open("wb") as _nowhere, ExitStack() as _stack:
    _stack.callback(os.dup2, _stderr.fileno(), 2)
    os.dup2(_nowhere.fileno(), 2)
    import keras
    import tensorflow as tf

    tf.config.list_physical_devices()  # which complains where it finds no GPU

if keras.backend.backend() != "tensorflow":
    raise ValueError(f"Keras is set to its {keras.backend.backend()} backend. Set KERAS_BACKEND=tensorflow.")

FINE_TUNING_RATE = 3e-4  # Adam's at the first step; chosen by trial
# Values in the largest tensor of a batch.
CPU_BATCH_VALUES = 2**23  # chosen by trial
GPU_BATCH_VALUES = 2**26  # 256 MiB of float32; not tried on a GPU
MAX_SAMPLED_VALUES = 2**14  # in a weight that `sample_weights` reads, since each is copied whole
ONNX_OPSET = 17

_MODEL_OUTPUT = Tap("", "output")
# How the names of a layer's attributes end, if they may hold a user's own function or class.
_MAY_HOLD_CODE = ("activation", "initializer", "regularizer", "constraint")
_LIBRARIES = ("keras.", "tensorflow.")


class KerasBackend(Backend):
    """A `keras.Model` with one input and one output, or a file that holds one."""

    suffix = ".keras"
    keeps_buffers = True  # oneDNN's: hundreds of MB, over the batch sizes that a search goes through

    def __init__(self, source: Path | keras.Model, *, trust: bool) -> None:
        self._is_from_file = isinstance(source, Path)
        self.native = load_model(keras, source, trust=trust) if self._is_from_file else source
        self.name = self.native.name
        if inputs := getattr(self.native, "inputs", None):  # a subclassed model does not declare them
            self.input_shape = tuple(only_one(inputs, "inputs").shape[1:])
            only_one(getattr(self.native, "outputs", inputs), "outputs")
        self.batch_values = GPU_BATCH_VALUES if tf.config.list_physical_devices("GPU") else CPU_BATCH_VALUES
        self._sampled_weights: list[keras.Variable] = []

    def layer_names(self) -> list[str]:
        return list(_named_layers(self.native))

    def probe(self, batch: np.ndarray, layout: InputLayout) -> ProbeCall:
        """Through a `tf.function`, whose graph also shows the operations that belong to no layer."""
        symbolic: dict[Tap, Any] = {}

        def call(inputs: tf.Tensor) -> list[tf.Tensor]:
            with _tapping(layers, layers) as tensors:
                output = self._call(inputs, layout)
            for tap, tensor in tensors.items():
                if getattr(tensor, "graph", None) is inputs.graph:  # and not that of a loop or a branch
                    symbolic[tap] = tensor
            symbolic[_MODEL_OUTPUT] = tf.identity(output)
            return list(symbolic.values())

        try:
            if not self.native.built:  # building makes calls of its own, and may add layers
                self._call(tf.constant(batch), layout)
            layers = _named_layers(self.native)
            function = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec(batch.shape))
            results = function(batch)
        except Exception as error:  # a call method may raise anything
            raise CallFailed(str(error)) from error

        taps = {}
        for (tap, tensor), values in zip(symbolic.items(), results, strict=True):
            if values.shape[:1] == (len(batch),) and values.dtype.is_floating:
                rounding = rounding_error(values.dtype.size)
                channels_first = _has_channels_first(layers.get(tap.layer))
                taps[tap] = ProbedTensor(tensor.name, values.numpy(), rounding, channels_first)
        outputs = {"output": taps.pop(_MODEL_OUTPUT)} if _MODEL_OUTPUT in taps else {}
        operations = [
            Operation(each.type, [x.name for x in each.inputs], [x.name for x in each.outputs])
            for each in function.graph.get_operations()
        ]
        return ProbeCall(
            input=function.inputs[0].name,
            operations=operations,
            taps=taps,
            outputs=outputs,
            weighted_layers={path for path, layer in layers.items() if _is_weighted(layer)},
        )

    def reader(self, plan: TapPlan) -> Callable[[np.ndarray], Readout]:
        """The pooling is part of the compiled function, so that no feature map leaves TensorFlow."""

        def read(batch: tf.Tensor) -> Readout:
            logits, output, tensors = self._forward(plan, batch)
            profile = tf.reduce_mean(tf.cast(tensors[plan.profile.tap], tf.float32), plan.profile.axes)
            layers = [_summarised(tensors[pooled.tap], pooled) for pooled in plan.layers.values()]
            return Readout(tf.reshape(profile, (-1, plan.profile.width)), logits, output, layers)

        return _compiled(read, plan)

    def untapped(self, plan: TapPlan) -> Callable[[np.ndarray], Any]:
        return _compiled(lambda batch: tf.cast(self._call(batch, plan.layout), tf.float32), plan)

    def as_onnx(self, plan: TapPlan) -> OnnxNetwork:
        """Convert a function that returns the tapped tensors beside the output."""
        with needing("export"):
            import tf2onnx
        already_arranged = plan._replace(layout=InputLayout(plan.layout.shape))

        def forward(batch: tf.Tensor) -> list[tf.Tensor]:
            _, output, tensors = self._forward(already_arranged, batch)
            logits = tensors[plan.scores.logits_tap] if plan.scores.logits_tap else output
            pooled = [tensors[each.tap] for each in plan.pooled]
            return [tf.identity(tensor) for tensor in (output, logits, *pooled)]

        model, _ = tf2onnx.convert.from_function(
            tf.function(forward, autograph=False),
            input_signature=[tf.TensorSpec((None, *plan.layout.shape))],
            opset=ONNX_OPSET,
            custom_op_handlers={"Erfc": (_convert_erfc, [])},
        )
        return OnnxNetwork(model, [output.name for output in model.graph.output])

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        return ((weight.path, weight.numpy()) for weight in self.native.weights)

    def sample_weights(self) -> Any:
        # Listing a model's weights is slow, so they are chosen once, as soon as the model has them all.
        if not self._sampled_weights and self.native.built:
            weights = self.native.weights
            small = [weight for weight in weights if math.prod(weight.shape) <= MAX_SAMPLED_VALUES]
            self._sampled_weights = evenly(small or weights[-1:], 6)
        # The TensorFlow variable's `value()` makes one copy fewer than its `numpy()`.
        return [weight.value.value().numpy().tobytes() for weight in self._sampled_weights]

    def save(self, path: Path) -> None:
        """A live model is refused if it holds a user's code. If registered, that would load in this process alone."""
        if self._is_from_file:
            self.native.save(path)
            return
        layers = [self.native, *_named_layers(self.native).values()]
        held = [
            part for layer in layers for name, part in vars(layer).items() if name.endswith(_MAY_HOLD_CODE)
        ]
        try:
            for part in filter(callable, layers + held):
                if isinstance(part, keras.layers.Lambda) or not str(part.__module__).startswith(_LIBRARIES):
                    raise ValueError(f"It needs the code of {part}.")
            with written_whole(path) as scratch:
                self.native.save(scratch)
                load_model(keras, scratch, trust=False)
        except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
            raise ValueError(f"The model cannot be saved as a file. {error}") from error

    def gradient(self, plan: TapPlan) -> Gradient | None:
        """That of the log odds against the label.

        Cross-entropy is their softplus. Its gradient points the same way, but underflows for confident predictions.
        """

        def gradient(batch: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(batch)
                logits = self._forward(plan, batch)[0]
                others = tf.where(tf.one_hot(labels, logits.shape[1], True, False), -np.inf, logits)
                log_odds = tf.reduce_logsumexp(others, axis=1) - tf.gather(logits, labels, batch_dims=1)
            return tape.gradient(log_odds, batch)

        return _compiled(gradient, plan, takes_labels=True) if self._gradient_reaches(plan) else None

    def can_fine_tune(self, plan: TapPlan) -> bool:
        try:
            other = self._copy()
        except (ValueError, TypeError, NotImplementedError):  # Keras copies a model by saving and loading it
            return False
        weights = other.native.trainable_variables
        return other.layer_names() == self.layer_names() and other._gradient_reaches(plan, weights)

    def fine_tuned(self, plan: TapPlan, batches: TrainingBatches, *, steps: int, seed: int) -> Self:
        """Adam with cosine decay. Not `Model.fit`, since a model need not give its logits as its output."""
        keras.utils.set_random_seed(seed)  # before copying, since dropout layers draw their seeds then
        tuned = self._copy()
        weights = tuned.native.trainable_variables
        optimizer = FusedAdam(keras.optimizers.schedules.CosineDecay(FINE_TUNING_RATE, steps))
        optimizer.build(weights)

        def learn(batch: tf.Tensor, labels: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                logits = tuned._forward(plan, batch, training=True)[0]
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            optimizer.apply(tape.gradient(loss, weights, unconnected_gradients="zero"), weights)

        step = _compiled(learn, plan, takes_labels=True)
        for batch, labels in batches:
            step(batch, labels)
        return tuned

    def _gradient_reaches(self, plan: TapPlan, weights: list[keras.Variable] | None = None) -> bool:
        """Whether it reaches some of these weights, or else the input, which a model may round to integers."""
        batch = tf.ones((1, *plan.input_shape))
        with tf.GradientTape() as tape:
            tape.watch(batch)
            logits = self._forward(plan, batch)[0]
        try:
            gradients = tape.gradient(logits, [batch] if weights is None else weights)
        except LookupError:  # an operation on the way has no gradient
            return False
        return any(gradient is not None for gradient in gradients)

    def _copy(self) -> Self:
        classes = map(type, (self.native, *_named_layers(self.native).values()))
        custom = {each.__name__: each for each in classes if not each.__module__.startswith("keras.")}
        with keras.saving.custom_object_scope(custom):
            return type(self)(copy.deepcopy(self.native), trust=False)

    def _forward(self, plan: TapPlan, batch: tf.Tensor, training: bool = False) -> tuple[Any, Any, Any]:
        """The logits, the model's own output, and the tensors at the plan's taps."""
        with _tapping(_named_layers(self.native), {tap.layer for tap in plan.taps}) as tensors:
            output = tf.cast(self._call(batch, plan.layout, training), tf.float32)
        scores = plan.scores
        values = tf.cast(tensors[scores.logits_tap], tf.float32) if scores.logits_tap else output
        return scores.logits(values, keras.ops), output, tensors

    def _call(self, batch: tf.Tensor, layout: InputLayout, training: bool = False) -> tf.Tensor:
        inputs = layout.arranged(batch, keras.ops)
        # A model built on [input] or {"name": input} wants its one input wrapped in the same way.
        structure = getattr(self.native, "_inputs_struct", None)
        if structure is not None:
            inputs = keras.tree.pack_sequence_as(structure, [inputs])
        return only_one(keras.tree.flatten(self.native(inputs, training=training)), "outputs")


class FusedAdam(keras.optimizers.Adam):
    """Keras's Adam, in one kernel for each weight. Any edit of it trains the study's networks anew."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, variable.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].handle,
            v=self._velocities[index].handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(learning_rate, variable.dtype),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.cast(tf.convert_to_tensor(gradient), variable.dtype),
        )


def _convert_erfc(graph: Any, node: Any, *_: Any, **__: Any) -> None:
    """Rewrite Erfc as 1 - Erf. GELU needs it, and tf2onnx lacks it."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input[:1])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _compiled(function: Callable[..., Any], plan: TapPlan, takes_labels: bool = False) -> Any:
    """A `tf.function` that is traced once, for batches of any size."""
    signature = [tf.TensorSpec((None, *plan.input_shape))]
    if takes_labels:
        signature.append(tf.TensorSpec((None,), tf.int64))
    # TensorFlow counts traces by a function's code, and warns of "retracing" at the fifth model. A partial has no code.
    return tf.function(partial(function), input_signature=signature, autograph=False)


def _summarised(tensor: tf.Tensor, pooled: PooledTap) -> tf.Tensor:
    """As `pooling.summarised`, in TensorFlow."""
    tensor = tf.cast(tensor, tf.float32)
    if not pooled.axes:
        return tf.reshape(tensor, (-1, pooled.width))
    mean, variance = tf.nn.moments(tensor, pooled.axes)
    return tf.concat([mean, tf.sqrt(variance)], axis=1)


def _has_channels_first(layer: keras.Layer | None) -> bool | None:
    """None if the layer does not say. Flatten has a data format too, but it takes tensors in either."""
    data_format = getattr(layer, "data_format", None)
    if not data_format or isinstance(layer, keras.layers.Flatten):
        return None
    return data_format == "channels_first"


def _is_weighted(layer: keras.Layer) -> bool:
    """Whether the layer itself, and not only one within it, holds a weight matrix or a kernel."""
    weights = (*layer._trainable_variables, *layer._non_trainable_variables)
    return hasattr(layer, "kernel") or any(is_matrix(weight.shape) for weight in weights)


def _named_layers(model: keras.Layer, prefix: str = "") -> dict[str, keras.Layer]:
    """Every layer by its path, such as "backbone/conv1"."""
    layers = {}
    for layer in model._flatten_layers(include_self=False, recursive=False):
        if not isinstance(layer, keras.layers.InputLayer):
            layers[prefix + layer.name] = layer
            layers |= _named_layers(layer, f"{prefix}{layer.name}/")
    return layers


@contextmanager
def _tapping(layers: dict[str, keras.Layer], paths: Iterable[str]) -> Iterator[dict[Tap, Any]]:
    """Yield a dictionary that fills with the tensors that pass the layers at `paths`. These are restored afterwards."""
    tensors: dict[Tap, Any] = {}
    n_calls: Counter[tuple[str, str]] = Counter()

    def keep(path: str, side: str, value: Any) -> None:
        if tf.is_tensor(value):
            tensors[Tap(path, side, n_calls[path, side])] = value
            n_calls[path, side] += 1

    def wrap(path: str, method: str, side: str) -> None:
        """Keep the method's argument as `side`. That of the layer's call is its input, and the result its output."""
        original = getattr(layers[path], method)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            keep(path, side, args[0] if args else kwargs.get("inputs"))
            result = original(*args, **kwargs)
            if side == "input":
                keep(path, "output", result)
            return result

        attributes = vars(layers[path])  # directly, since Keras tracks ordinary assignment
        if method in attributes:
            stack.callback(attributes.update, {method: original})
        else:
            stack.callback(attributes.pop, method)
        attributes[method] = wrapper

    with ExitStack() as stack:
        for path in paths:
            is_quantised = getattr(layers[path], "quantization_mode", None)
            wrap(path, "quantized_call" if is_quantised else "call", "input")
            activation = vars(layers[path]).get("activation")
            if isinstance(activation, FunctionType) and activation is not keras.activations.linear:
                wrap(path, "activation", "activation")
        yield tensors

"""The `Backend` interface for Keras, and the only importer of TensorFlow.

Tensors are read during a real call. That serves Sequential, functional, nested and subclassed models alike,
where `model.input` and `layer.output` each fail for some of them.
"""

import copy
import json
import math
import os
import shutil
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType
from typing import Any, Self

import h5py
import numpy as np

from neuroprofile.arrays import evenly
from neuroprofile.checks import needing
from neuroprofile.models import base
from neuroprofile.models.base import (
    ASK_TRUST,
    Backend,
    Gradient,
    InputLayout,
    OnnxNetwork,
    PooledTap,
    Readout,
    TapPlan,
)
from neuroprofile.models.probe import (
    CallFailed,
    Operation,
    ProbeCall,
    ProbedTensor,
    Tap,
    is_matrix,
    rounding_of,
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

FINE_TUNING_RATE = 3e-4
_OUTPUT = Tap("", "output")
_HOLD_CODE = ("activation", "initializer", "regularizer", "constraint")  # how such attributes' names end
_LIBRARIES = ("keras.", "tensorflow.")
_RESAVE = "save it with model.save('model.keras')"
_AS_OBJECT = "In Python, pass the object itself. Or name a function that returns it, as file.py:function."


class KerasBackend(Backend):
    suffix = ".keras"
    keeps_buffers = True  # oneDNN's: hundreds of MB, over the sizes that a search goes through

    def __init__(self, source: Path | keras.Model, *, trust: bool) -> None:
        self._is_from_file = isinstance(source, Path)
        self.native = model = _loaded(source, trust=trust) if self._is_from_file else source
        self.name = model.name
        if inputs := getattr(model, "inputs", None):  # a subclassed model does not state them
            self.input_shape = tuple(self._only_one(inputs, "inputs").shape[1:])
            self._only_one(getattr(model, "outputs", inputs), "outputs")
        self.batch_values = 2**26 if tf.config.list_physical_devices("GPU") else 2**23

    def layer_names(self) -> list[str]:
        return list(_named_layers(self.native))

    def survey(self, images: np.ndarray, layout: InputLayout) -> ProbeCall:
        """Through a traced function, whose graph also shows the operations that are no layers."""
        watched: dict[Tap, Any] = {}

        def call(batch: tf.Tensor) -> list[tf.Tensor]:
            with _recording(layers, layers) as tensors:
                output = self._call(batch, layout)
            # Those inside a loop or a branch belong to another graph.
            watched.update({t: x for t, x in tensors.items() if getattr(x, "graph", None) is batch.graph})
            watched[_OUTPUT] = tf.identity(output)
            return list(watched.values())

        try:
            if not self.native.built:  # building makes calls of its own, and may add layers
                self._call(tf.constant(images), layout)
            layers = _named_layers(self.native)
            traced = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec(images.shape))
            results = traced(images)
        except Exception as error:  # a call method may raise anything
            raise CallFailed(str(error)) from error
        seen = {}
        for (tap, tensor), result in zip(watched.items(), results, strict=True):
            if result.shape[:1] == (len(images),) and result.dtype.is_floating:
                flattens = isinstance(layers.get(tap.layer), keras.layers.Flatten)  # in either data format
                said = None if flattens else getattr(layers.get(tap.layer), "data_format", None)
                rounding = rounding_of(result.dtype.size)
                seen[tap] = ProbedTensor(
                    tensor.name, result.numpy(), rounding, said and said == "channels_first"
                )
        ops = traced.graph.get_operations()
        operations = [Operation(o.type, [x.name for x in o.inputs], [x.name for x in o.outputs]) for o in ops]
        outputs = {"output": seen.pop(_OUTPUT)} if _OUTPUT in seen else {}
        own = {p: (*each._trainable_variables, *each._non_trainable_variables) for p, each in layers.items()}
        weighted = {p for p in own if hasattr(layers[p], "kernel") or any(is_matrix(w.shape) for w in own[p])}
        return ProbeCall(traced.inputs[0].name, operations, seen, outputs, weighted)

    def reader(self, plan: TapPlan) -> Callable[[np.ndarray], Readout]:
        def read(batch: tf.Tensor) -> Readout:
            logits, output, tensors = self._forward(plan, batch)
            profile = tf.reduce_mean(tf.cast(tensors[plan.profile.tap], tf.float32), plan.profile.axes)
            layers = [_summarised(tensors[spot.tap], spot) for spot in plan.layers.values()]
            return Readout(tf.reshape(profile, (-1, plan.profile.width)), logits, output, layers)

        return tf.function(read, **_taking(plan))

    def untouched(self, plan: TapPlan) -> Callable[[np.ndarray], Any]:
        return tf.function(lambda batch: tf.cast(self._call(batch, plan.layout), tf.float32), **_taking(plan))

    def as_onnx(self, plan: TapPlan) -> OnnxNetwork:
        def forward(batch: tf.Tensor) -> list[tf.Tensor]:
            _, output, tensors = self._forward(plan._replace(layout=InputLayout(plan.layout.shape)), batch)
            before = tensors[plan.scores.before] if plan.scores.before else output
            return [*map(tf.identity, (output, before, *(tensors[spot.tap] for spot in plan.spots)))]

        with needing("export"):
            import tf2onnx
        signature = [tf.TensorSpec((None, *plan.layout.shape))]
        function, further = tf.function(forward, autograph=False), {"Erfc": (_one_less_erf, list[str]())}
        model = tf2onnx.convert.from_function(function, signature, opset=17, custom_op_handlers=further)[0]
        return OnnxNetwork(model, [each.name for each in model.graph.output])

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        return ((weight.path, weight.numpy()) for weight in self.native.weights)

    def sample_weights(self) -> Any:
        small = [weight for weight in self.native.weights if math.prod(weight.shape) <= 2**14]
        return [weight.numpy().tobytes() for weight in evenly(small or self.native.weights[-1:], 6)]

    def save(self, path: Path) -> None:
        if self._is_from_file:
            return self.native.save(path)
        # A class or function of the user's, if registered, would load again here but in no other process.
        layers = [self.native, *_named_layers(self.native).values()]
        held = [part for layer in layers for name, part in vars(layer).items() if name.endswith(_HOLD_CODE)]
        try:
            for part in filter(callable, layers + held):
                if isinstance(part, keras.layers.Lambda) or not str(part.__module__).startswith(_LIBRARIES):
                    raise ValueError(f"It needs the code of {part}.")
            with written_whole(path) as scratch:
                self.native.save(scratch)
                _loaded(scratch, trust=False)
        except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
            raise ValueError(f"The model cannot be kept as a file. {error}") from error

    def gradient(self, plan: TapPlan) -> Gradient | None:
        def gradient(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(images)
                logits = self._forward(plan, images)[0]
                others = tf.where(tf.one_hot(labels, logits.shape[1], True, False), -np.inf, logits)
                # Cross-entropy is the softplus of this. Its gradient points the same way, but underflows.
                odds = tf.reduce_logsumexp(others, axis=1) - tf.gather(logits, labels, batch_dims=1)
            return tape.gradient(odds, images)

        return tf.function(gradient, **_taking(plan, labels=True)) if self._gradient_reaches(plan) else None

    def can_fine_tune(self, plan: TapPlan) -> bool:
        try:
            other = self._copy()
        except (ValueError, TypeError, NotImplementedError):  # Keras copies a model by saving and loading it
            return False
        weights = other.native.trainable_variables
        return other.layer_names() == self.layer_names() and other._gradient_reaches(plan, weights)

    def fine_tuned(self, plan: TapPlan, batches: base.TrainingBatches, *, steps: int, seed: int) -> Self:
        """Adam with cosine decay. Not `Model.fit`, since a model need not give its logits as its output."""
        keras.utils.set_random_seed(seed)  # before copying, since dropout layers draw their seeds then
        tuned = self._copy()
        weights = tuned.native.trainable_variables
        optimizer = FusedAdam(keras.optimizers.schedules.CosineDecay(FINE_TUNING_RATE, steps))
        optimizer.build(weights)

        def learn(images: tf.Tensor, labels: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                logits = tuned._forward(plan, images, training=True)[0]
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            optimizer.apply(tape.gradient(loss, weights, unconnected_gradients="zero"), weights)

        step = tf.function(learn, **_taking(plan, labels=True))
        for images, labels in batches:
            step(images, labels)
        return tuned

    def _gradient_reaches(self, plan: TapPlan, weights: list[keras.Variable] | None = None) -> bool:
        """Whether it reaches some of these weights, or else the images, which a model may round to integers."""
        with tf.GradientTape() as tape:
            tape.watch(probe := tf.ones((1, *plan.image_shape)))
            logits = self._forward(plan, probe)[0]
        try:
            return any(g is not None for g in tape.gradient(logits, [probe] if weights is None else weights))
        except LookupError:  # an operation on the way has no gradient
            return False

    def _copy(self) -> Self:
        kinds = map(type, (self.native, *_named_layers(self.native).values()))
        own = {kind.__name__: kind for kind in kinds if not kind.__module__.startswith("keras.")}
        with keras.saving.custom_object_scope(own):
            return type(self)(copy.deepcopy(self.native), trust=False)

    def _forward(self, plan: TapPlan, batch: tf.Tensor, training: bool = False) -> tuple[Any, Any, Any]:
        """The logits, the model's own output, and the tensors at the plan's taps."""
        with _recording(_named_layers(self.native), {tap.layer for tap in plan.taps}) as tensors:
            output = tf.cast(self._call(batch, plan.layout, training), tf.float32)
        scores = tf.cast(tensors[plan.scores.before], tf.float32) if plan.scores.before else output
        return plan.scores.logits(scores, keras.ops), output, tensors

    def _call(self, batch: tf.Tensor, layout: InputLayout, training: bool = False) -> tf.Tensor:
        batch = layout.arranged(batch, keras.ops)
        # A model built on [input] or {"name": input} wants its one input wrapped the same way.
        wrapping = getattr(self.native, "_inputs_struct", None)
        inputs = batch if wrapping is None else keras.tree.pack_sequence_as(wrapping, [batch])
        return self._only_one(keras.tree.flatten(self.native(inputs, training=training)), "outputs")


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


def _one_less_erf(graph: Any, node: Any, *_: Any, **__: Any) -> None:
    """GELU needs Erfc, which tf2onnx lacks."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input[:1])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _taking(plan: TapPlan, labels: bool = False) -> dict[str, Any]:
    """The options of a `tf.function` on batches of any size."""
    specs = [tf.TensorSpec((None, *plan.image_shape)), tf.TensorSpec((None,), tf.int64)]
    return {"input_signature": specs[: 1 + labels], "autograph": False}


def _summarised(tensor: tf.Tensor, spot: PooledTap) -> tf.Tensor:
    tensor = tf.cast(tensor, tf.float32)
    if not spot.axes:
        return tf.reshape(tensor, (-1, spot.width))
    mean, variance = tf.nn.moments(tensor, spot.axes)
    return tf.concat([mean, tf.sqrt(variance)], axis=1)


def _named_layers(model: keras.Layer, prefix: str = "") -> dict[str, keras.Layer]:
    """Every layer by its path, such as "backbone/conv1"."""
    layers = {}
    for layer in model._flatten_layers(include_self=False, recursive=False):
        if not isinstance(layer, keras.layers.InputLayer):
            layers[prefix + layer.name] = layer
            layers |= _named_layers(layer, f"{prefix}{layer.name}/")
    return layers


@contextmanager
def _recording(layers: dict[str, keras.Layer], paths: Iterable[str]) -> Iterator[dict[Tap, Any]]:
    """Yield a dict that fills, in order, with the tensors passing these layers. They are restored after."""
    tensors: dict[Tap, Any] = {}
    calls: Counter[tuple[str, str]] = Counter()

    def note(path: str, side: str, value: Any) -> None:
        if tf.is_tensor(value):
            tensors[Tap(path, side, calls[path, side])] = value
            calls[path, side] += 1

    def watch(path: str, name: str, side: str) -> None:
        @wraps(function := getattr(layers[path], name))
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            note(path, side, args[0] if args else kwargs.get("inputs"))
            result = function(*args, **kwargs)
            if side == "input":
                note(path, "output", result)
            return result

        own = vars(layers[path])  # directly, since Keras tracks ordinary assignment
        stack.callback(*((own.update, {name: function}) if name in own else (own.pop, name)))
        own[name] = wrapper

    with ExitStack() as stack:
        for path in paths:
            quantised = getattr(layers[path], "quantization_mode", None)
            watch(path, "quantized_call" if quantised else "call", "input")
            activation = vars(layers[path]).get("activation")
            if isinstance(activation, FunctionType) and activation is not keras.activations.linear:
                watch(path, "activation", "activation")
        yield tensors


def _loaded(path: Path, *, trust: bool) -> keras.Model:
    try:
        config, saved_by = _stored_config(path)
    except Exception as error:  # zip, zlib, JSON and HDF5 each have their own
        raise ValueError(f"{path} is damaged, cut short, or is not a Keras model: {error}") from error
    if config is None:
        raise ValueError(f"{path} holds weights only. Build the model, load the weights and {_RESAVE}.")
    parts = list(_objects(config | {"compile_config": None}))  # the loss and the metrics are never loaded
    if not trust and any(part["class_name"] in ("Lambda", "__lambda__") for part in parts):
        raise ValueError(f"{path} holds a Lambda layer, and loading it runs code from the file. {ASK_TRUST}")
    try:
        with TemporaryDirectory() as scratch:
            is_keras_2 = path.suffix != ".keras" and str(saved_by).startswith("2.")
            source = _modernised(path, config, parts, Path(scratch)) if is_keras_2 else path
            return keras.saving.load_model(source, compile=False, safe_mode=not trust)
    except Exception as error:  # Keras raises many kinds for a file that it cannot rebuild
        raise ValueError(f"{path} {_why_unreadable(parts, saved_by, error)}") from error


def _modernised(path: Path, config: dict[str, Any], parts: list[dict[str, Any]], folder: Path) -> Path:
    """A copy of Keras 2's file, without what Keras 3 trips over. `parts` are the objects within `config`."""
    for kind, own in ((part["class_name"], part.get("config")) for part in parts):
        has_no_groups = kind in ("DepthwiseConv2D", "SeparableConv2D", "Conv2DTranspose")
        if has_no_groups and own and own.get("groups") == 1:
            del own["groups"]
        for end in ("input_layers", "output_layers") if kind in ("Functional", "Model") and own else ():
            if own and isinstance(own[end], list) and len(own[end]) == 1:
                own[end] = own[end][0]
    with h5py.File(copied := shutil.copyfile(path, folder / "model.h5"), "r+") as stored:
        stored.attrs["model_config"] = json.dumps(config)
    return copied


def _stored_config(path: Path) -> tuple[dict[str, Any] | None, str]:
    """The architecture, if the file has one, and the version of Keras that saved it."""
    if path.is_dir():
        return dict(json.loads((path / "config.json").read_bytes())), "unknown"
    if path.suffix != ".keras":
        with h5py.File(path, "r") as stored:
            return json.loads(stored.attrs.get("model_config", "null")), stored.attrs.get("keras_version")
    if h5py.is_hdf5(path) and not zipfile.is_zipfile(path):
        raise ValueError("Keras opens an HDF5 model only under a name ending in .h5.")
    with zipfile.ZipFile(path) as archive:
        if damaged := archive.testzip():  # Keras would load some such weights as they are
            raise ValueError(f"its part {damaged} fails its checksum")
        saved_by = json.loads(archive.read("metadata.json")).get("keras_version", "unknown")
        return dict(json.loads(archive.read("config.json"))), saved_by


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    children = config.values() if isinstance(config, dict) else config if isinstance(config, list) else ()
    for child in children:
        yield from _objects(child)


def _why_unreadable(parts: list[dict[str, Any]], saved_by: str, error: Exception) -> str:
    """`parts` are the objects in a file's config, the model first."""
    if parts and (kind := parts[0]["class_name"]) not in ("Sequential", "Functional", "Model"):
        return f"is a subclassed model ({kind}): the file holds its weights but not its code. {_AS_OBJECT}"
    for config in (part["config"] for part in parts if isinstance(part.get("config"), dict)):
        name = stored.get("config") if isinstance(stored := config.get("activation"), dict) else stored
        if isinstance(name, str) and not hasattr(keras.activations, name):
            return (
                f"has {name} as an activation. Keras cannot load a function from outside, such as those of tf.nn. "
                'Give the activation by its Keras name, as in activation="softmax", and save the model again.'
            )
    foreign = (p for p in parts if not str(p.get("module") or "keras").startswith(("keras", "builtins")))
    if own := {part["class_name"] for part in foreign}:
        return f"uses classes whose code is not in the file: {', '.join(sorted(own))}. {_AS_OBJECT}"
    said = f"Keras {keras.__version__} said: {' '.join(str(error).split())[-300:]}"
    if "Unknown layer" in said:
        return f"has a layer or an operation that Keras cannot rebuild from HDF5: {_RESAVE}. {said}"
    if saved_by == keras.__version__ or isinstance(error, OSError):
        return f"is damaged or incomplete. Copy or save it again. {said}"
    return f"was saved by Keras {saved_by}. Save its weights there, rebuild it here and {_RESAVE}. {said}"

"""TensorFlow and Keras, imported with the settings that they only read at import."""

import copy
import functools
import json
import logging
import math
import os
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import h5py
import numpy as np

from neuroprofile.arrays import evenly
from neuroprofile.files import PathLike
from neuroprofile.models.base import (
    HALF_PRECISION,
    Gradient,
    Layout,
    Model,
    Plan,
    Readout,
    Seen,
    Shape,
    ShapeMismatch,
    Spot,
    Survey,
    Tap,
    TrainingBatches,
    spans_two_axes,
)
from neuroprofile.models.classifier import constants_in, numbers_of
from neuroprofile.models.flow import Operation
from neuroprofile.models.opening import not_a_model

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")


@contextmanager
def _without_start_up_notices() -> Iterator[None]:
    """TensorFlow writes these from C++ before it reads its log level. Exceptions still get through."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


with _without_start_up_notices():
    import keras
    import tensorflow as tf

if keras.backend.backend() != "tensorflow":
    raise ValueError(
        f"Keras is set to its {keras.backend.backend()} backend. Set KERAS_BACKEND=tensorflow, or give your "
        "model a trace method that returns a neuroprofile.Trace."
    )

__all__ = ["keras", "tf"]


class FusedAdam(keras.optimizers.Adam):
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


# Reading tensors from inside a Keras model during a real call.
#
# A real call serves Sequential, functional, nested and subclassed models alike, where `model.input` and
# `layer.output` each fail for some of them.


def named_layers(model: keras.Layer, prefix: str = "") -> dict[str, keras.Layer]:
    """Every layer by its path, such as "backbone/conv1"."""
    layers = {}
    for layer in model._flatten_layers(include_self=False, recursive=False):
        if not isinstance(layer, keras.layers.InputLayer):
            layers[prefix + layer.name] = layer
            layers |= named_layers(layer, f"{prefix}{layer.name}/")
    return layers


def is_weighted(layer: keras.Layer) -> bool:
    own = (*layer._trainable_variables, *layer._non_trainable_variables)
    return hasattr(layer, "kernel") or any(spans_two_axes(weight.shape) for weight in own)


def says_channels_first(layer: keras.Layer | None) -> bool | None:
    """None for a layer that does not say. Flatten has the setting, but works on either."""
    if isinstance(layer, keras.layers.Flatten) or not hasattr(layer, "data_format"):
        return None
    return getattr(layer, "data_format", None) == "channels_first"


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
            call = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            stack.enter_context(
                _replaced(layer, call, watched(getattr(layer, call), path, "input", "output"))
            )
            activation = vars(layer).get("activation")
            if isinstance(activation, FunctionType) and activation is not keras.activations.linear:
                stack.enter_context(
                    _replaced(layer, "activation", watched(activation, path, "activation", None))
                )
        yield tensors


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


FINE_TUNING_RATE = 3e-4


def reach(
    logits_of: Callable[..., tf.Tensor], image_shape: Shape, weights: list[keras.Variable] | None = None
) -> bool:
    """Whether a gradient reaches some of these weights, or else the images."""
    with tf.GradientTape() as tape:
        tape.watch(probe := tf.ones((1, *image_shape)))
        logits = logits_of(probe)
    try:
        return any(
            each is not None for each in tape.gradient(logits, [probe] if weights is None else weights)
        )
    except LookupError:  # an operation on the way has no gradient
        return False


def loss_gradient(logits_of: Callable[..., tf.Tensor], image_shape: Shape) -> Gradient | None:
    """None if no gradient reaches the images, as when the model rounds them to integers."""
    if not reach(logits_of, image_shape):
        return None

    @tf.function(input_signature=_signature(image_shape), autograph=False)
    def gradient(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(images)
            logits = logits_of(images)
            own = tf.one_hot(labels, logits.shape[1], True, False)
            # Cross-entropy is the softplus of this. Its gradient points the same way, but underflows when confident.
            odds = tf.reduce_logsumexp(tf.where(own, -np.inf, logits), axis=1) - tf.gather(
                logits, labels, batch_dims=1
            )
        return tape.gradient(odds, images)

    return gradient


def fine_tune(
    logits_of: Callable[..., tf.Tensor],
    weights: list[keras.Variable],
    image_shape: Shape,
    batches: TrainingBatches,
    steps: int,
) -> None:
    """Adam with cosine decay. Not `Model.fit`, since a user's model need not give its logits as its output."""
    optimizer = FusedAdam(keras.optimizers.schedules.CosineDecay(FINE_TUNING_RATE, steps))
    optimizer.build(weights)

    @tf.function(input_signature=_signature(image_shape), autograph=False)
    def learn(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits_of(images, True))
            )
        optimizer.apply(tape.gradient(loss, weights, unconnected_gradients="zero"), weights)

    for images, labels in batches:
        learn(images, labels)


def _signature(image_shape: Shape) -> list[tf.TensorSpec]:
    return [tf.TensorSpec((None, *image_shape)), tf.TensorSpec((None,), tf.int64)]


_RESAVE = "save it with model.save('model.keras')"


def load_model(path: PathLike, *, trust: bool) -> keras.Model:
    path = Path(path)
    config, saved_by = _read_config(path)
    # The loss and the metrics are never loaded.
    parts = list(_objects(config | {"compile_config": None}))
    if not trust and any(part["class_name"] in ("Lambda", "__lambda__") for part in parts):
        raise ValueError(
            f"{path} holds a Lambda layer, and loading it runs code from the file. If you trust its source, "
            "pass --trust-model (in Python, trust=True)."
        )
    # Keras warns that a model saved for inference has no metrics, which does not concern us.
    absl = logging.getLogger("absl")
    level = absl.level
    absl.setLevel(logging.ERROR)
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=not trust)
    except Exception as error:  # Keras raises many kinds for a file that it cannot rebuild
        raise ValueError(_why_unreadable(path, config, parts, saved_by, error)) from error
    finally:
        absl.setLevel(level)


def _read_config(path: Path) -> tuple[dict[str, Any], str]:
    """The architecture stored in the file, and the version of Keras that saved it."""
    if path.name == "saved_model.pb" or (path / "saved_model.pb").exists():
        raise ValueError(
            f"{path} is a TensorFlow SavedModel, which has no layers to read. Rebuild the Keras model and {_RESAVE}."
        )
    try:
        if path.is_dir():
            return json.loads((path / "config.json").read_bytes()), "unknown"
        if path.suffix == ".keras" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if damaged := archive.testzip():  # Keras would load some such weights as they are
                    raise ValueError(f"its part {damaged} fails its checksum")
                saved_by = json.loads(archive.read("metadata.json")).get("keras_version", "unknown")
                return json.loads(archive.read("config.json")), saved_by
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as stored:
                if "model_config" not in stored.attrs:
                    raise _WeightsOnly
                if path.suffix not in (".h5", ".hdf5"):
                    raise _Misnamed
                return json.loads(stored.attrs["model_config"]), str(
                    stored.attrs.get("keras_version", "unknown")
                )
    except _WeightsOnly:
        raise ValueError(
            f"{path} holds weights only, without the architecture. Build the model, load the weights and {_RESAVE}."
        ) from None
    except _Misnamed:
        raise ValueError(
            f"{path} is an HDF5 model, which Keras opens only under a name ending in .h5."
        ) from None
    except (OSError, KeyError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or is not a saved Keras model: {error}") from error
    raise ValueError(
        f"{path} is not a Keras model in a .keras or .h5 file, or is cut short. The other models that can be "
        "named are an .onnx or .tflite file, file.py:function and hf:OWNER/NAME."
    )


class _WeightsOnly(Exception):
    pass


class _Misnamed(Exception):
    pass


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    children = config.values() if isinstance(config, dict) else config if isinstance(config, list) else ()
    for child in children:
        yield from _objects(child)


def _why_unreadable(
    path: Path, config: dict[str, Any], parts: list[dict[str, Any]], saved_by: str, error: Exception
) -> str:
    as_object = (
        "Create the model in Python and pass the object to neuroprofile.Classifier, or name a function that "
        "returns it, as file.py:function"
    )
    if config.get("class_name") not in ("Sequential", "Functional", "Model"):
        return (
            f"{path} is a subclassed model ({config.get('class_name')}): the file holds its weights but not its "
            f"code. {as_object}."
        )
    activations = (part["config"].get("activation") for part in parts if isinstance(part.get("config"), dict))
    names = {each["config"] if isinstance(each, dict) else each for each in activations if _is_function(each)}
    if unknown := sorted(name for name in names if not hasattr(keras.activations, name)):
        return (
            f"{path} has {', '.join(unknown)} as an activation: a function from outside Keras, such as those of "
            "tf.nn, which Keras saves but cannot load. Give the activation by its Keras name, as in "
            'activation="softmax", and save the model again.'
        )
    own = sorted(
        {
            p["class_name"]
            for p in parts
            if not str(p.get("module") or "keras").startswith(("keras", "builtins"))
        }
    )
    if own:
        return f"{path} uses classes whose code is not in the file: {', '.join(own)}. {as_object}."
    cause = " ".join(str(error).split())
    if saved_by == keras.__version__ or isinstance(error, OSError):
        return f"{path} is damaged or incomplete. Copy or save it again. Keras said: {cause[-300:]}"
    return (
        f"Keras {keras.__version__} cannot read {path}, which was saved by Keras {saved_by}. Save the weights where "
        f"it loads, rebuild the model here and {_RESAVE}. Keras said: {cause[-300:]}"
    )


def _is_function(stored: Any) -> bool:
    return isinstance(stored, str) or (isinstance(stored, dict) and stored.get("class_name") == "function")


# Named one by one, since a layer's whole config has its name, and gains entries with each version of Keras.
_SETTINGS = (
    *("activation", "negative_slope", "max_value", "threshold", "alpha", "epsilon", "axis", "data_format"),
    *("scale", "offset", "input_mean", "input_variance", "invert", "height", "width", "interpolation"),
    *(
        "strides",
        "padding",
        "dilation_rate",
        "groups",
        "pool_size",
        "size",
        "cropping",
        "dims",
        "target_shape",
    ),
)


def structure(layer: Any) -> list[Any]:
    """Of a model, a layer or a bare operation."""
    parts = getattr(layer, "operations", None) if not isinstance(layer, keras.Sequential) else None
    if parts is None:
        parts = (
            layer._flatten_layers(include_self=False, recursive=False)
            if isinstance(layer, keras.Layer)
            else []
        )
    inner = [structure(part) for part in parts if not isinstance(part, keras.layers.InputLayer)]
    own, kind = vars(layer), type(layer)
    if not kind.__module__.startswith("keras."):
        return [numbers_of(layer, kind.call), inner]
    if isinstance(layer, keras.Model):
        return [inner, _constant_arguments(layer)]
    settings = {name: _plain(own[name]) for name in _SETTINGS if own.get(name) is not None}
    return [kind.__name__, settings, constants_in(own.get("function")), inner]


def _constant_arguments(model: keras.Model) -> list[Any]:
    """As the 255 in `x / 255`."""
    nodes = [node for _, level in sorted(getattr(model, "_nodes_by_depth", {}).items()) for node in level]
    arguments = keras.tree.flatten([[node.arguments.args, node.arguments.kwargs] for node in nodes])
    constants = (each for each in arguments if isinstance(each, Real | np.ndarray | tf.Tensor))
    return [_plain(each) for each in constants if not isinstance(each, bool)]


def _plain(value: Any) -> Any:
    """Alike before and after saving: a tuple comes back as a list, and 2 perhaps as 2.0."""
    if isinstance(value, str):
        return value
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if value is None else np.asarray(value, np.float32).tolist()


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
        return list(named_layers(self.native))

    def survey(self, images: np.ndarray, layout: Layout) -> Survey:
        """Through a traced function, whose graph also shows the operations that are no layers."""
        watched: dict[Tap, Any] = {}

        def call(batch: tf.Tensor) -> list[tf.Tensor]:
            with recording(layers, layers) as tensors:
                output = self._call(layout.arranged(batch, keras.ops), False)
            # Those inside a loop or a branch belong to another graph.
            watched.update({t: x for t, x in tensors.items() if getattr(x, "graph", None) is batch.graph})
            watched[_OUTPUT] = tf.identity(output)
            return list(watched.values())

        try:
            if not self.native.built:  # building makes calls of its own, and may add layers
                self._call(layout.arranged(tf.constant(images), keras.ops), False)
            layers = named_layers(self.native)
            traced = tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec(images.shape))
            results = traced(images)
        except (ValueError, TypeError, NotImplementedError, NameError, tf.errors.OpError) as error:
            raise ShapeMismatch(str(error)) from error
        seen = {
            tap: Seen.of(
                tensor.name,
                result.numpy(),
                HALF_PRECISION * (result.dtype.size == 2),
                says_channels_first(layers.get(tap.layer)),
            )
            for (tap, tensor), result in zip(watched.items(), results, strict=True)
            if result.shape[:1] == (len(images),) and result.dtype.is_floating
        }
        operations = [
            Operation(op.type, [x.name for x in op.inputs], [x.name for x in op.outputs])
            for op in traced.graph.get_operations()
        ]
        outputs = {"output": seen.pop(_OUTPUT)} if _OUTPUT in seen else {}
        weighted = {path for path, layer in layers.items() if is_weighted(layer)}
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
        return loss_gradient(self.logits_function(plan), plan.image_shape)

    def can_fine_tune(self, plan: Plan) -> bool:
        try:
            other = self._copy()
        except (ValueError, TypeError, NotImplementedError):  # Keras copies a model by saving and loading it
            return False
        weights = other.native.trainable_variables
        return other.layer_names() == self.layer_names() and reach(
            other.logits_function(plan), plan.image_shape, weights
        )

    def fine_tuned(self, plan: Plan, batches: TrainingBatches, *, steps: int, seed: int) -> Self:
        keras.utils.set_random_seed(seed)  # before copying, since dropout layers draw their seeds then
        tuned = self._copy()
        weights = tuned.native.trainable_variables
        fine_tune(tuned.logits_function(plan), weights, plan.image_shape, batches, steps)
        return tuned

    def _copy(self) -> Self:
        kinds = map(type, (self.native, *named_layers(self.native).values()))
        with keras.saving.custom_object_scope(
            {k.__name__: k for k in kinds if not k.__module__.startswith("keras.")}
        ):
            return type(self)(copy.deepcopy(self.native), trust=False)

    def _forward(self, plan: Plan, batch: tf.Tensor, training: bool) -> tuple[Any, Any, dict[Tap, Any]]:
        """The logits, the model's own output, and the tensors at the plan's taps."""
        with recording(named_layers(self.native), {tap.layer for tap in plan.taps}) as tensors:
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

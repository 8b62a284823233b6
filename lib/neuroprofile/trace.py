"""A trace: the activations and logits that a network gave some inputs, whatever framework it is written in."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from neuroprofile.arrays import Array, Rows, as_array, batches, require_finite
from neuroprofile.display import Summarised

LOGIT_COPIES = 8  # a rough allowance for the arrays of the logits' size that scoring holds at once
PROBABILITY_TOLERANCE = 1e-2  # in the sum of a row, since probabilities may have been rounded

_WEIGHTS_HASH = re.compile("[0-9a-f]{64}")
# The fingerprint has a row for each probe input, separated by ";": a tolerance, and then the network's outputs.
_IDENTITY = re.compile(r"(?P<hashes>[0-9a-f]{64}-\w*):(?P<probe_shape>[0-9x]*);(?P<fingerprint>.*)")


@lru_cache(16)
def same_model(a: str, b: str) -> bool:
    """Whether two identities, as `Classifier.identity()` gives them, belong to the same model.

    An identity holds hashes of the weights and of the graph, which must be equal. It also holds the model's
    outputs on some probe inputs. These must agree within a tolerance, since they vary between processors.

    Args:
        a: one identity. Any other string is compared as it is.
        b: the other identity.

    Example:
        >>> from neuroprofile import same_model
        >>> same_model("resnet, first run", "resnet, second run")
        False
    """
    first = _IDENTITY.fullmatch(a)
    second = _IDENTITY.fullmatch(b)
    if not (first and second):
        # One is a user's own name for a model, or a hash of the weights without a fingerprint.
        weights_hash = _WEIGHTS_HASH.match(a)
        return b.startswith(weights_hash[0]) if weights_hash else a == b
    if first["hashes"] != second["hashes"]:
        return False
    if not first["probe_shape"] or first["probe_shape"] != second["probe_shape"]:
        return True  # the outputs are of different probes, so only the hashes can be compared

    first_rows = np.loadtxt(first["fingerprint"].split(";"), delimiter=",")
    second_rows = np.loadtxt(second["fingerprint"].split(";"), delimiter=",")
    tolerances = np.maximum(first_rows, second_rows)[:, :1]
    differences = abs(first_rows - second_rows)[:, 1:]
    return bool((differences <= tolerances).all())


class Signature(NamedTuple):
    """What a detector remembers of the traces that it was fitted on, so that it can refuse other models' traces.

    Attributes:
        identity: the model's, or "" if it is unknown.
        neurons: the width of the activations.
        classes: the width of the logits.
        layers: the width of each further layer, by name.
    """

    identity: str
    neurons: int
    classes: int
    layers: dict[str, int]

    def batches(self, images_shape: tuple[int, ...]) -> Iterator[slice]:
        """Slices of inputs of this shape, such that a batch and its trace together have a bounded size."""
        input_values = math.prod(images_shape[1:])
        trace_values = self.neurons + sum(self.layers.values()) + LOGIT_COPIES * self.classes
        return batches((images_shape[0], input_values + trace_values))

    def require(self, given: "Signature", owner: str) -> None:
        """Refuse a trace with the signature `given`, unless it matches. It may have more layers.

        `owner` names the detector in the message.
        """
        if given.neurons != self.neurons or given.classes != self.classes:
            raise ValueError(
                f"This trace has {given.neurons} neurons and {given.classes} classes, "
                f"but {owner} was fitted on {self.neurons} and {self.classes}. "
                "Trace the same layer of the same model."
            )
        self.require_identity(given.identity, owner)
        for name, width in self.layers.items():
            if given.layers.get(name) != width:
                raise ValueError(
                    f"This trace lacks the layer {name!r} with {width} features, which {owner} was fitted on. "
                    f"The trace must have the layers {list(self.layers)}."
                )

    def require_identity(self, identity: str, owner: str) -> None:
        """Refuse another model's identity. An empty identity is an unknown one, and passes."""
        if identity and self.identity and not same_model(identity, self.identity):
            raise ValueError(
                f"This is not the model that {owner} was fitted on. It has another identity, so its weights, "
                "outputs, layer or preprocessing differ. Use the original, or fit again."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Summarised):
    """What a network computed for some inputs. Every detector reads this, and never the network itself.

    Args:
        activations: (inputs, neurons), of the penultimate layer. Any array or tensor will do, and a
            memory-mapped array stays on disk.
        logits: (inputs, classes), from before the final activation. A single logit `z` for each input is read
            as the two classes `[0, z]`.
        layers: an array (inputs, features) for each of some more layers, from input to output.
        identity: the network's, or "" if it is unknown.

    Example:
        >>> from neuroprofile import Trace
        >>> trace = Trace(activations=[[0.0, 1.5], [2.0, 0.0]], logits=[[3.0, 1.0], [0.0, 0.5]])
        >>> trace.predictions.tolist()
        [0, 1]
        >>> trace[0].logit_gap.tolist()
        [2.0]
    """

    activations: Any
    logits: np.ndarray
    layers: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    identity: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        activations = as_array(self.activations, "Activations")
        logits = np.asarray(as_array(self.logits, "Logits"))
        if logits.ndim == 1:
            logits = logits[:, None]
        if activations.ndim != 2 or logits.ndim != 2 or len(activations) != len(logits):
            raise ValueError(
                "A trace needs activations of shape (inputs, neurons) and logits of shape (inputs, classes), "
                f"not {activations.shape} and {logits.shape}."
            )
        if logits.dtype not in (np.float32, np.float64):
            logits = logits.astype(np.float64)
        require_finite(logits, "Logits")
        if logits.shape[1] == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        layers = _checked_layers(self.layers, len(logits))
        # The class is frozen, so its fields cannot be assigned.
        vars(self).update(activations=activations, logits=logits, layers=layers)

    @classmethod
    def from_probabilities(
        cls,
        activations: ArrayLike,
        probabilities: ArrayLike,
        *,
        layers: Mapping[str, ArrayLike] | None = None,
        identity: str = "",
    ) -> "Trace":
        """The trace of a model that exposes no logits.

        The logarithms of the probabilities stand in for them. They lose whatever the softmax saturated.

        Args:
            activations: (inputs, neurons).
            probabilities: (inputs, classes), or (inputs,) for the second of two classes.
            layers: as for `Trace`.
            identity: likewise.

        Example:
            >>> from neuroprofile import Trace
            >>> Trace.from_probabilities([[0.0, 1.5]], [0.8]).probabilities.round(2).tolist()
            [[0.2, 0.8]]
        """
        values = np.asarray(as_array(probabilities, "Probabilities"), dtype=np.float64)
        if values.ndim == 1 or values.shape[1:] == (1,):
            values = np.column_stack([1 - values, values])
        sum_to_one = values.ndim == 2 and np.allclose(values.sum(axis=1), 1, atol=PROBABILITY_TOLERANCE)
        if not sum_to_one or (values < 0).any():
            raise ValueError("Probabilities are at least 0 and sum to 1. For logits, call Trace itself.")
        logits = np.log(np.maximum(values, np.finfo(np.float32).tiny))
        return cls(activations, logits, layers=layers or {}, identity=identity)

    @property
    def probabilities(self) -> np.ndarray:
        """The softmax of the logits, (inputs, classes)."""
        # Written out, because SciPy's checks cost more than the softmax of one input.
        logits = self.logits.astype(np.float64)
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    @property
    def predictions(self) -> np.ndarray:
        """The class with the top logit, (inputs,)."""
        return self.logits.argmax(axis=1)

    @property
    def logit_gap(self) -> np.ndarray:
        """The top logit minus the runner-up, (inputs,)."""
        return logit_gap(self.logits)

    @property
    def signature(self) -> Signature:
        return Signature(
            identity=str(self.identity),
            neurons=self.activations.shape[1],
            classes=self.logits.shape[1],
            layers={name: values.shape[1] for name, values in self.layers.items()},
        )

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: int | slice | ArrayLike) -> "Trace":
        """The trace of some inputs, chosen by a row number, a slice, an array of indices or a mask."""
        index = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]
        if index.ndim != 1:
            raise ValueError(f"A trace takes a flat index of its inputs, not one of shape {index.shape}.")
        # Rows of a valid trace are valid, so this skips the constructor's checks.
        chosen = object.__new__(Trace)
        vars(chosen).update(
            activations=_take_rows(self.activations, index),
            logits=self.logits[index],
            layers={name: _take_rows(values, index) for name, values in self.layers.items()},
            identity=self.identity,
        )
        return chosen

    def with_identity(self, identity: str) -> "Trace":
        """The same arrays, as those of the network with this identity."""
        named = object.__new__(Trace)
        vars(named).update(vars(self), identity=identity)
        return named

    def _summary(self) -> dict[str, str]:
        facts = {
            "inputs": f"{len(self):,}",
            "neurons": f"{self.activations.shape[1]:,}",
            "classes": f"{self.logits.shape[1]:,}",
        }
        if self.layers:
            facts["layers"] = ", ".join(self.layers)
        if len(self):
            counts = np.bincount(self.predictions)
            facts["most predicted"] = f"class {counts.argmax()} ({counts.max() / len(self):.0%})"
            facts["median confidence"] = f"{np.median(self.probabilities.max(axis=1)):.3f}"
        return facts


def _checked_layers(layers: object, n_inputs: int) -> dict[str, Array]:
    """`layers` as a dictionary of numeric arrays (n_inputs, features)."""
    if not isinstance(layers, Mapping):
        raise ValueError(f"layers must map names to arrays, not be a {type(layers).__name__}.")
    checked = {}
    for name, values in layers.items():
        array = as_array(values, f"The layer {name!r}")
        if array.ndim != 2 or len(array) != n_inputs:
            raise ValueError(f"The layer {name!r} needs the shape ({n_inputs}, features), not {array.shape}.")
        checked[str(name)] = array
    return checked


def _take_rows(values: Array, index: np.ndarray) -> Array:
    """`values[index]`, without reading an array that lies on disk."""
    if isinstance(values, Rows) or isinstance(values.base, np.memmap):
        return Rows(values, index)
    return values[index]


class Traceable(Protocol):
    """A network, as the detectors see it. `Classifier` is one."""

    def trace(self, images: Any) -> Trace: ...


def require_traceable(net: object) -> None:
    if not callable(getattr(net, "trace", None)):
        raise ValueError("net needs a trace(inputs) method. Wrap the model in neuroprofile.Classifier.")


def joined(traces: Sequence[Trace]) -> Trace:
    """One trace of all the inputs of `traces`, in order. They must come from the same network."""
    first = traces[0]
    return Trace(
        activations=np.concatenate([trace.activations for trace in traces]),
        logits=np.concatenate([trace.logits for trace in traces]),
        layers={name: np.concatenate([trace.layers[name] for trace in traces]) for name in first.layers},
        identity=first.identity,
    )


def logit_gap(logits: np.ndarray) -> np.ndarray:
    """(inputs,): the top logit minus the runner-up, for `logits` (inputs, classes)."""
    top_last = np.partition(logits, -2, axis=1)
    return top_last[:, -1] - top_last[:, -2]


def label_margin(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(inputs,): the logit of the true class minus the best other logit. It is negative for a wrong prediction."""
    rows = np.arange(len(logits))
    others = logits.astype(np.float64)
    others[rows, labels] = -np.inf
    return logits[rows, labels] - others.max(axis=1)

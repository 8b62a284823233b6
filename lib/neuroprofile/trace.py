"""What a network did with a set of inputs, whatever framework it is written in."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import softmax

from neuroprofile.arrays import Rows, as_array, batches, require_finite
from neuroprofile.display import Summarised

# The hash of the weights; then that of a graph, if it has one, the probes' shape and the outputs on them.
_IDENTITY = re.compile(r"([0-9a-f]{64})-(\w*):([0-9x]*);(.*)")


@lru_cache(16)
def same_model(a: str, b: str) -> bool:
    """Whether two identities have the same hashes, and fingerprints that agree if they are of one shape of probe."""
    first, second = _IDENTITY.fullmatch(a), _IDENTITY.fullmatch(b)
    if not (first and second):  # a user's own, or one that was stored without a fingerprint
        return a == b or (bool(re.match("[0-9a-f]{64}", a)) and a[:64] == b[:64])
    if first.group(1, 2) != second.group(1, 2) or not first[3] or first[3] != second[3]:
        return first.group(1, 2) == second.group(1, 2)
    one, other = (np.loadtxt(each[4].split(";"), delimiter=",") for each in (first, second))
    return bool((abs(one - other)[:, 1:] <= np.maximum(one, other)[:, :1]).all())


class Signature(NamedTuple):
    """What a detector remembers of the traces that it was fitted on, so as to refuse others."""

    identity: str
    neurons: int
    classes: int
    layers: dict[str, int]

    def batches(self, images_shape: tuple[int, ...]) -> Iterator[slice]:
        """Of bounded size together with their traces. Of the logits, several copies are alive at once."""
        traced = self.neurons + sum(self.layers.values()) + 8 * self.classes
        return batches((images_shape[0], math.prod(images_shape[1:]) + traced))

    def require(self, given: "Signature", owner: str) -> None:
        """More layers than were fitted on do no harm."""
        if (given.neurons, given.classes) != (self.neurons, self.classes):
            found = f"{given.neurons} neurons and {given.classes} classes, but {owner} was fitted on"
            raise ValueError(f"This trace has {found} {self.neurons} and {self.classes}. Trace alike.")
        self.require_identity(given.identity, owner)
        for name, width in self.layers.items():
            if given.layers.get(name) != width:
                lacking = f"the layer {name!r} with {width} features, which {owner} was fitted on"
                raise ValueError(f"This trace lacks {lacking}. Trace with layers={list(self.layers)}.")

    def require_identity(self, identity: str, owner: str) -> None:
        """An empty identity is an unknown one, and passes."""
        if identity and self.identity and not same_model(identity, self.identity):
            cause = "its weights, outputs, layer or preprocessing differ. Use the original, or fit again"
            raise ValueError(f"This is not the model that {owner} was fitted on: {cause}.")


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Summarised):
    """`activations` (inputs, neurons) and `logits` (inputs, classes), from before the final activation.

    A single logit `z` per input is read as two classes, `[0, z]`. `layers` has an array (inputs, features) for
    each of some more layers, from input to output. `identity` is the network's, or empty where it is not known.
    """

    activations: Any
    logits: np.ndarray
    layers: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    identity: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        activations = as_array(self.activations, "Activations")
        logits = np.asarray(as_array(self.logits, "Logits"))
        logits = logits[:, None] if logits.ndim == 1 else logits
        if activations.ndim != 2 or logits.ndim != 2 or len(activations) != len(logits):
            wanted = "activations of shape (inputs, neurons) and logits of shape (inputs, classes)"
            raise ValueError(f"A trace needs {wanted}, not {activations.shape} and {logits.shape}.")
        if logits.dtype not in (np.float32, np.float64):
            logits = logits.astype(np.float64)
        require_finite(logits, "Logits")
        if logits.shape[1] == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        layers = _checked_layers(self.layers, len(logits))
        vars(self).update(activations=activations, logits=logits, layers=layers)

    @classmethod
    def from_probabilities(
        cls, activations: Any, probabilities: Any, *, layers: Mapping[str, Any] | None = None
    ) -> "Trace":
        """For a model that exposes no logits. Their logarithms stand in, and lose what softmax saturated."""
        values = np.asarray(as_array(probabilities, "Probabilities"), dtype=np.float64)
        if values.ndim == 1 or values.shape[1:] == (1,):
            values = np.column_stack([1 - values, values])
        if values.ndim != 2 or (values < 0).any() or not np.allclose(values.sum(axis=1), 1, atol=1e-2):
            raise ValueError("Probabilities are at least 0 and sum to 1. For logits, call Trace itself.")
        return cls(activations, np.log(np.maximum(values, np.finfo(np.float32).tiny)), layers=layers or {})

    @property
    def probabilities(self) -> np.ndarray:
        return softmax(self.logits.astype(np.float64), axis=1)

    @property
    def predictions(self) -> np.ndarray:
        return self.logits.argmax(axis=1)

    @property
    def logit_gap(self) -> np.ndarray:
        """The top logit minus the runner-up."""
        top = np.partition(self.logits, -2, axis=1)
        return top[:, -1] - top[:, -2]

    @property
    def signature(self) -> Signature:
        widths = {name: values.shape[1] for name, values in self.layers.items()}
        return Signature(str(self.identity), self.activations.shape[1], self.logits.shape[1], widths)

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Any) -> "Trace":
        """The trace of some inputs, chosen by a row number, slice, index array or mask."""
        index = np.atleast_1d(np.arange(len(self))[rows])
        layers = {name: _chosen(values, index) for name, values in self.layers.items()}
        activations = _chosen(self.activations, index)
        return Trace(activations, self.logits[index], layers=layers, identity=self.identity)

    def _summary(self) -> dict[str, str]:
        sizes = {"inputs": len(self), "neurons": self.activations.shape[1], "classes": self.logits.shape[1]}
        facts = {name: f"{size:,}" for name, size in sizes.items()}
        if self.layers:
            facts["layers"] = ", ".join(self.layers)
        if len(self):
            counts = np.bincount(self.predictions)
            facts["most predicted"] = f"class {counts.argmax()} ({counts.max() / len(self):.0%})"
            facts["median confidence"] = f"{np.median(self.probabilities.max(axis=1)):.3f}"
        return facts


def _checked_layers(layers: Any, n: int) -> dict[str, Any]:
    if not isinstance(layers, Mapping):
        raise ValueError(f"layers must map names to arrays, not be a {type(layers).__name__}.")
    arrays = {str(name): as_array(values, f"The layer {name!r}") for name, values in layers.items()}
    for name, array in arrays.items():
        if array.ndim != 2 or len(array) != n:
            raise ValueError(f"The layer {name!r} needs the shape ({n}, features), not {array.shape}.")
    return arrays


def _chosen(values: Any, index: np.ndarray) -> Any:
    on_disk = isinstance(values, Rows) or isinstance(values.base, np.memmap)
    return Rows(values, index) if on_disk else values[index]


def require_traceable(net: Any) -> None:
    if not callable(getattr(net, "trace", None)):
        raise ValueError("net needs a trace(images) method. Wrap the model in neuroprofile.Classifier.")


def joined(traces: Sequence[Trace]) -> Trace:
    """One trace of all their inputs, in order."""
    layers = {name: np.concatenate([t.layers[name] for t in traces]) for name in traces[0].layers}
    activations, logits = map(np.concatenate, ([t.activations for t in traces], [t.logits for t in traces]))
    return Trace(activations, logits, layers=layers, identity=traces[0].identity)


def label_margin(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The label's logit minus the best of the others: negative for a wrong prediction."""
    others, rows = logits.astype(np.float64), np.arange(len(logits))
    others[rows, labels] = -np.inf
    return logits[rows, labels] - others.max(axis=1)


class Traceable(Protocol):
    def trace(self, images: Any) -> Trace: ...

"""The record of a probe call: one forward pass on noise, described in terms that suit every framework."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]  # of one input or of one input's tensor, so without the batch axis

# About so many values of a feature map are kept for each input, so that the record of a large model fits in memory.
MAX_KEPT_VALUES = 2**15
QUANTISED_ROUNDING = 2 / 256  # two steps of a probability that is stored in 8 bits
HALF_PRECISION_ROUNDING = 2e-3  # about twice the machine epsilon of float16


class CallFailed(ValueError):
    """The model cannot be called on these inputs. Its `__cause__` is the framework's own error, if any."""


class Tap(NamedTuple):
    """A place at which a tensor can be read during a forward pass.

    Attributes:
        layer: the layer's name.
        side: "input", "output", or "activation" for the input of a Keras layer's built-in activation.
        call: which call of the layer, from 0, since a layer may be used several times in one pass.
    """

    layer: str
    side: str
    call: int = 0


class Operation(NamedTuple):
    """One step of a forward pass: the framework's name for its `kind`, and the names of its tensors."""

    kind: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]

    def is_a(self, pattern: str) -> bool:
        """Whether the kind matches one of the patterns in `dataflow`."""
        return re.search(pattern, self.kind.lower().replace("_", "")) is not None


class ProbedTensor:
    """A tensor as the probe call saw it.

    Attributes:
        name: by which operations refer to it.
        shape: without the batch axis.
        values: (inputs, values), flattened. Of a large feature map, only evenly spaced values are kept.
        rounding: its `rounding_error`.
        channels_first: whether its channels come before its positions, or None if its layer does not say.
    """

    def __init__(
        self, name: Hashable, values: np.ndarray, rounding: float, channels_first: bool | None
    ) -> None:
        self.name = name
        self.shape = values.shape[1:]
        self.rounding = rounding
        self.channels_first = channels_first
        flat = values.reshape(len(values), -1)
        stride = 1 + flat.shape[1] // MAX_KEPT_VALUES if is_matrix(self.shape) else 1
        self.values = flat[:, ::stride].astype(np.float32)


class ProbeCall(NamedTuple):
    """Everything that a backend saw during the probe call, in the order in which it happened.

    Attributes:
        input: the name of the model's input tensor.
        operations: all of them, including those that belong to no layer.
        taps: every tensor that can be read, if it holds real numbers and has a row for each input.
        outputs: the model's outputs of that sort, by name.
        weighted_layers: the layers that hold a weight matrix or a kernel.
        titles: the name by which a user knows an output, where that differs from its key.
    """

    input: Hashable
    operations: list[Operation]
    taps: dict[Tap, ProbedTensor]
    outputs: dict[str, ProbedTensor]
    weighted_layers: set[str]
    titles: Mapping[str, str] = {}


def rounding_error(itemsize: int, is_quantised: bool = False) -> float:
    """About how far a probability may be off, after a tensor with `itemsize` bytes a value. It is 0 for float32."""
    if is_quantised:
        return QUANTISED_ROUNDING
    return HALF_PRECISION_ROUNDING if itemsize == 2 else 0.0


def probe_inputs(shape: Shape) -> np.ndarray:
    """(3, *shape): noise on 0..1, on 0..255 and on -1..1, since a model may respond to only one of these ranges.

    Stored identities hold a model's outputs on these, so they must not change.
    """
    first, second, third = np.random.default_rng(0).random((3, *shape), np.float32)
    return np.stack([first, 255 * second, 2 * third - 1])


def is_matrix(shape: Shape) -> bool:
    """Whether it spans two axes or more, as a kernel or a feature map does."""
    return sum(size > 1 for size in shape) > 1

"""What one watched call of a model shows, in terms that suit every framework."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
_MOST_VALUES = 2**15  # kept for each image, of a tensor that has positions
# Kinds of operation, by their names in TensorFlow, PyTorch, ONNX and TFLite, in lower case without underscores.
WEIGHTED = (
    r"^(qlinear|q|fused|batch|depthwise|transpose|add|b)?(conv(?!ert)|matmul|gemm|mm$|linear$|einsum|fullyconn)"
    r"|attention"
)
_SHAPE_ONLY = r"^(shapen?|size|rank|(zeros|ones|full|empty)like|new(zeros|ones|full|empty|tensor))$"


class CallFailed(ValueError):
    """The model cannot be called on these images. Its `__cause__` is the framework's own error, if any."""


class Tap(NamedTuple):
    """A layer's "input", its "output" or the tensor before its "activation", on its nth call."""

    layer: str
    side: str
    call: int = 0


class Operation(NamedTuple):
    kind: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]

    def is_a(self, pattern: str) -> bool:
        return re.search(pattern, self.kind.lower().replace("_", "")) is not None


class ProbedTensor:
    """The named `tensor`, with a row of flat `values` for each image. `shape` is one image's.

    `rounding` is 0 at full precision. `channels_first` is None unless the layer itself says.
    """

    def __init__(self, tensor: Hashable, values: np.ndarray, rounding: float, first: bool | None) -> None:
        self.tensor, self.shape = tensor, values.shape[1:]
        self.rounding, self.channels_first = rounding, first
        flat = values.reshape(len(values), -1)
        stride = 1 + flat.shape[1] // _MOST_VALUES if is_matrix(self.shape) else 1
        self.values = flat[:, ::stride].astype(np.float32)


class ProbeCall(NamedTuple):
    """All in the order of the call. `weighted` names the layers that hold a matrix or a kernel."""

    image: Hashable
    operations: list[Operation]
    taps: dict[Tap, ProbedTensor]
    outputs: dict[str, ProbedTensor]
    weighted: set[str]
    titles: Mapping[str, str] = {}  # by which a user knows an output, where that is not its key


def rounding_of(itemsize: int, is_quantised: bool = False) -> float:
    """About how far a probability may be off, after a tensor of such numbers."""
    return 2 / 256 if is_quantised else 2e-3 * (itemsize == 2)


def probe_images(image_shape: Shape) -> np.ndarray:
    """Noise on 0..1, on 0..255 and on -1..1, since only one of them may stir the model."""
    first, second, third = np.random.default_rng(0).random((3, *image_shape), np.float32)
    return np.stack([first, 255 * second, 2 * third - 1])


def is_matrix(shape: Shape) -> bool:
    """Whether it spans two axes or more, as a kernel or a feature map does."""
    return sum(size > 1 for size in shape) > 1


def downstream(operations: Iterable[Operation], start: Hashable) -> list[Operation]:
    """The operations whose results vary with the values of `start`, each with only the inputs that do."""
    varying, found = {start}, []
    for operation in operations:
        inputs = [tensor for tensor in operation.inputs if tensor in varying]
        if inputs and not operation.is_a(_SHAPE_ONLY):
            found.append(operation._replace(inputs=inputs))
            varying.update(operation.outputs)
    return found

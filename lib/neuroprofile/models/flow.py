"""How an image's values flow through a model's operations to one output."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

# Kinds of operation, by their names in TensorFlow, PyTorch, ONNX and TFLite, in lower case without underscores.
WEIGHTED = (
    r"^(qlinear|q|fused|batch|depthwise|transpose|add|b)?(conv(?!ert)|matmul|gemm|mm$|linear$|einsum|fullyconn)"
    r"|attention"
)
# A nested function could hold anything.
SQUASHING = r"sigmoid|logistic|softmax|expit|^exp$|ndtr|partitionedcall|pyfunc"
BOUNDING = r"tanh|erf|atan|softsign|relu6|clip|clamp|^minimum$"  # to 0..1 only if rescaled afterwards
ACTIVATING = r"elu|silu|swish|mish|tanh|sigmoid|logistic|softplus|^(reduce|a)?max$|maxpool"
SELECTING = r"slice|gather|getitem|^index|narrow"
RESCALING = r"^(r|i|real|true|rtrue|itrue|qlinear)?(mul|multiply|div|divide|add|addv2|sub|mean)$|avg|average"
TRANSPOSING = r"^transpose$|permute|^move(axis|dim)|^swap|^mt$"
RESHAPING = r"reshape|^view|flatten"
DECIDING = r"argmax|topk|greater|less|^[gl][te]$|round|^sign$"
_SHAPE_ONLY = r"^(shapen?|size|rank|(zeros|ones|full|empty)like|new(zeros|ones|full|empty|tensor))$"


class Operation(NamedTuple):
    kind: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]

    def is_a(self, pattern: str) -> bool:
        return re.search(pattern, self.kind.lower().replace("_", "")) is not None


def downstream(operations: Iterable[Operation], start: Hashable) -> list[Operation]:
    """The operations whose results vary with the values of `start`, each with only the inputs that do."""
    varying, found = {start}, []
    for operation in operations:
        inputs = [tensor for tensor in operation.inputs if tensor in varying]
        if inputs and not operation.is_a(_SHAPE_ONLY):
            found.append(operation._replace(inputs=inputs))
            varying.update(operation.outputs)
    return found


class Flow:
    """The `operations` and `tensors` on some path from the image to the output."""

    def __init__(self, operations: Iterable[Operation], image: Hashable, output: Hashable) -> None:
        self.image, self.tensors = image, {output}
        self.operations: list[Operation] = []
        for operation in reversed(downstream(operations, image)):
            if not self.tensors.isdisjoint(operation.outputs):
                self.operations.append(operation)
                self.tensors.update(operation.inputs)
        self.operations.reverse()

    def after(self, tensor: Hashable) -> list[Operation]:
        return downstream(self.operations, tensor)

    def narrows(self) -> dict[Hashable, int]:
        """The tensors that no path goes round, each with the number of weighted operations before it."""
        last_use = {tensor: place for place, each in enumerate(self.operations) for tensor in each.inputs}
        waiting, depth, found = {self.image}, 0, {self.image: 0}
        for place, operation in enumerate(self.operations):
            waiting = {tensor for tensor in waiting if last_use.get(tensor, place + 1) > place}
            waiting |= self.tensors.intersection(operation.outputs)
            depth += operation.is_a(WEIGHTED)
            if len(waiting) == 1:
                found.setdefault(next(iter(waiting)), depth)
        return found

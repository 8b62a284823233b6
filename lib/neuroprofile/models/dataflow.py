"""Following values through the operations of a probe call, and telling kinds of operation apart."""

from collections.abc import Hashable, Iterable

from neuroprofile.models.probe import Operation, ProbeCall

# Patterns for `Operation.is_a`. They cover the names in TensorFlow, PyTorch, ONNX and TFLite, in lower case and
# without underscores.
WEIGHTED = (
    r"^(qlinear|q|fused|batch|depthwise|transpose|add|b)?(conv(?!ert)|matmul|gemm|mm$|linear$|einsum|fullyconn)"
    r"|attention"
)
WEIGHTED_OR_SUM = f"{WEIGHTED}|sum$"  # a head may be written as a sum of products
# Those that may give probabilities. A nested function counts, since it could hold anything.
SQUASHING = r"sigmoid|logistic|softmax|expit|^exp$|ndtr|partitionedcall|pyfunc"
BOUNDING = r"tanh|erf|atan|softsign|relu6|clip|clamp|^minimum$"  # these give 0..1 only if rescaled afterwards
NONLINEAR = r"elu|silu|swish|mish|tanh|sigmoid|logistic|softplus|^(reduce|a)?max$|maxpool"
SELECTING = r"slice|gather|getitem|^index|narrow"
RESCALING = r"^(r|i|real|true|rtrue|itrue|qlinear)?(mul|multiply|div|divide|add|addv2|sub|mean)$|avg|average"
TRANSPOSING = r"^transpose$|permute|^move(axis|dim)|^swap|^mt$"
RESHAPING = r"reshape|^view|flatten"
DECIDING = r"argmax|topk|greater|less|^[gl][te]$|round|^sign$"
# Those that read a tensor's shape, and none of its values.
SHAPE_ONLY = r"^(shapen?|size|rank|(zeros|ones|full|empty)like|new(zeros|ones|full|empty|tensor))$"


def any_is_a(operations: Iterable[Operation], pattern: str) -> bool:
    return any(operation.is_a(pattern) for operation in operations)


def outputs_of(operations: Iterable[Operation]) -> set[Hashable]:
    return {tensor for operation in operations for tensor in operation.outputs}


def downstream(operations: Iterable[Operation], start: Hashable) -> list[Operation]:
    """The operations whose results depend on the values of the tensor `start`.

    Each keeps only those of its inputs that depend on `start`, so weights and constants are left out.
    """
    dependent = {start}
    found = []
    for operation in operations:
        inputs = [tensor for tensor in operation.inputs if tensor in dependent]
        if inputs and not operation.is_a(SHAPE_ONLY):
            found.append(operation._replace(inputs=inputs))
            dependent.update(operation.outputs)
    return found


class Dataflow:
    """The part of a probe call that leads from the model's input to one `output` tensor.

    Attributes:
        input: the name of the input tensor.
        operations: those on some path from the input to the output, in the order in which they ran.
        tensors: the names of the tensors on those paths.
    """

    def __init__(self, call: ProbeCall, output: Hashable) -> None:
        self.input = call.input
        self.tensors = {output}
        self.operations: list[Operation] = []
        for operation in reversed(downstream(call.operations, call.input)):
            if not self.tensors.isdisjoint(operation.outputs):
                self.operations.append(operation)
                self.tensors.update(operation.inputs)
        self.operations.reverse()

    def after(self, tensor: Hashable) -> list[Operation]:
        """The operations between this tensor and the output."""
        return downstream(self.operations, tensor)

    def is_ranked(self) -> bool:
        """Whether the output holds sorted scores, such as the top five, whose places are then not the classes."""
        for operation in reversed(self.operations):
            if operation.is_a(f"{WEIGHTED_OR_SUM}|mean|pool"):
                break
            if operation.is_a("topk|sort"):
                return True
        return False

    def bottlenecks(self) -> dict[Hashable, int]:
        """The tensors that no skip connection bypasses, each with its depth: the weighted operations before it."""
        last_use = {tensor: step for step, each in enumerate(self.operations) for tensor in each.inputs}
        live = {self.input}  # computed, and still needed
        depth = 0
        depths = {self.input: 0}
        for step, operation in enumerate(self.operations):
            live = {tensor for tensor in live if last_use.get(tensor, step + 1) > step}
            live |= self.tensors.intersection(operation.outputs)
            depth += operation.is_a(WEIGHTED)
            if len(live) == 1:
                depths.setdefault(next(iter(live)), depth)
        return depths

"""`GraphBuilder`: writing ONNX nodes as if they were function calls."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper, version_converter

from neuroprofile.models.onnx import inputs_of

FLOAT = TensorProto.FLOAT
DEFAULT_DOMAINS = ("", "ai.onnx")  # two names for the standard operators
OLDEST_OPSET = 13  # the first in which all our nodes have the form that we write
OLDEST_IR_VERSION = 7  # the one that came with that opset
NEWEST_IR_VERSION = 10  # a runtime refuses a file whose version is newer than itself
# The fields in which any part of an ONNX model can hold free text. PyTorch puts paths and source lines there.
_ANNOTATIONS = ("doc_string", "metadata_props", "denotation")


class Port(NamedTuple):
    """An input or output of the finished graph: its `tensor`, its ONNX element `type`, and its `shape`."""

    tensor: str
    type: int
    shape: list[int | str]


class GraphBuilder:
    """`graph.Add(x, 1.0)` adds that node, and returns the name of its output.

    An argument that is a string names a tensor. Numbers and arrays become constants, in float32 or int64.
    The builder takes over the `model` that it is given, so that the weights are not copied. It replaces its nodes.

    Attributes:
        model: that `onnx.ModelProto`, in an opset that we can write.
        nodes: those added so far.
    """

    def __init__(self, model: Any) -> None:
        if model.functions:
            model = inliner.inline_local_functions(model)
        self._opset = max(each.version for each in model.opset_import if each.domain in DEFAULT_DOMAINS)
        if self._opset < OLDEST_OPSET:
            self._opset = OLDEST_OPSET
            model = version_converter.convert_version(model, OLDEST_OPSET)
        self.model = model
        self.nodes: list[Any] = []
        self._numbers = count()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node. Returns the name of its output, or a list of names if it has several `outputs`."""
        takes_axes_as_input = self._opset >= 18 or operator in ("ReduceSum", "Unsqueeze")
        if "axes" in attributes and takes_axes_as_input:
            inputs = (*inputs, attributes.pop("axes"))
        names = [self.new_name() for _ in range(outputs)]
        tensors = [each if isinstance(each, str) else self.constant(each, self.new_name()) for each in inputs]
        self.nodes.append(helper.make_node(operator, tensors, names, **attributes))
        return names[0] if outputs == 1 else names

    def new_name(self) -> str:
        return f"neuroprofile_{next(self._numbers)}"

    def constant(self, value: Any, name: str) -> str:
        """Add a constant. If an input has the same name, it is that input's default."""
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def length(self, tensor: str) -> str:
        """(1,): the size of the first axis."""
        return self.Gather(self.Shape(tensor), [0])

    def without_padding(self, values: str, unpadded: str) -> str:
        """The first rows of `values`, one for each row of `unpadded`."""
        return self.Slice(values, [0], self.length(unpadded), [0])

    def finished(self, inputs: list[Port], outputs: dict[str, Port]) -> Any:
        """The ONNX model with these inputs and named outputs, and with none of the metadata of its source."""
        model = self.model
        graph = model.graph
        for field in ("node", "input", "output", "value_info", "quantization_annotation"):
            graph.ClearField(field)
        graph.node.extend(self.nodes)
        graph.input.extend(helper.make_tensor_value_info(*port) for port in inputs)
        for name, port in outputs.items():
            graph.node.append(helper.make_node("Identity", [port.tensor], [name]))
            graph.output.append(helper.make_tensor_value_info(name, port.type, port.shape))
        used = {name for node in graph.node for name in inputs_of(node)}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]

        for field in ("opset_import", "producer_version", "domain", "model_version", "training_info"):
            model.ClearField(field)
        _remove_annotations(model)
        model.opset_import.append(helper.make_opsetid("", self._opset))
        model.ir_version = max(OLDEST_IR_VERSION, min(model.ir_version, NEWEST_IR_VERSION))
        model.producer_name = "neuroprofile"
        return model


def _remove_annotations(part: Any) -> None:
    """Clear the free text of an ONNX message, and of every graph, node, attribute, value and tensor within it."""
    if isinstance(part, onnx.GraphProto):
        part.name = "graph"  # a graph must have a name
    for field in part.DESCRIPTOR.fields:
        if field.name in _ANNOTATIONS:
            part.ClearField(field.name)
        elif field.message_type is not None:
            content = getattr(part, field.name)
            if isinstance(content, Sequence):
                for each in content:
                    _remove_annotations(each)
            elif part.HasField(field.name):
                _remove_annotations(content)

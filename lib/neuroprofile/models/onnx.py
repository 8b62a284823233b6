"""The `Model` interface for ONNX, on onnxruntime."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from neuroprofile.arrays import usable_cores
from neuroprofile.models.graphs import GraphModel, Session
from neuroprofile.models.survey import Operation, downstream

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_KEEP_SCALE = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "MaxPool")


class OnnxModel(GraphModel):
    name, suffix = "ONNX graph", ".onnx"
    convolves_channels_first = True

    def __init__(self, source: Any, *, trust: bool) -> None:
        self._providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
        try:
            self.native = onnx.load(source)  # with any weights in files beside it
            self._started(self.native)
        except Exception as error:  # protobuf, the checker and the runtime each have their own
            raise ValueError(
                f"{source} cannot be run as an ONNX model. It may be damaged, over 2 GB, or without the file that "
                f"holds its weights: {' '.join(str(error).split())[:300]}"
            ) from error
        self.batch_values = 2**26 if len(self._providers) > 1 else 2**20  # more on a GPU
        graph, stored = self.native.graph, dict(self.weights())
        inputs = {each.name: each.type.tensor_type for each in graph.input if each.name not in stored}
        self.image, self.outputs = self._only_one([*inputs], "inputs"), [each.name for each in graph.output]
        self.image_type = helper.tensor_dtype_to_np_dtype(inputs[self.image].elem_type)
        sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in inputs[self.image].shape.dim]
        self.fixed_batch, self.input_shape = (sizes[0], tuple(sizes[1:])) if sizes else (None, None)
        if any(node.op_type.startswith("DynamicQuantize") for node in graph.node):
            self.fixed_batch = self.fixed_batch or 1  # or its scales would follow the other images
        self.channels_first = not self.native.producer_name.startswith(("tf", "keras"))
        operations = (Operation(node.op_type, list(_reads(node)), list(node.output)) for node in graph.node)
        self.operations = downstream(operations, self.image)
        self.quantised = _quantised(graph.node, stored)

    def session(self, tensors: Sequence[str]) -> Session:
        model = onnx.ModelProto()
        model.CopyFrom(self.native)
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in tensors if n not in self.outputs)
        session = self._started(model)
        return lambda batch: session.run(list(tensors), {self.image: batch})

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        graph = self.native.graph
        for tensor in graph.initializer:
            yield tensor.name, numpy_helper.to_array(tensor)
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                yield node.output[0], numpy_helper.to_array(node.attribute[0].t)

    def save(self, path: Path) -> None:
        onnx.save(self.native, path)

    def _started(self, model: Any) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # frees cores between batches
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=self._providers)


def _reads(node: Any) -> Iterator[str]:
    """A branch or a loop also reads the tensors that its body names."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _quantised(nodes: Sequence[Any], stored: dict[str, np.ndarray]) -> dict[str, tuple[float, int]]:
    """ONNX keeps the scale of an integer tensor among the inputs of the nodes that write and read it."""
    found = {}

    def note(name: str, scale: str, zero: str = "") -> None:
        if name not in stored and scale in stored and stored[scale].size == 1:
            found[name] = stored[scale].item(), stored[zero].item() if zero in stored else 0

    for node in nodes:
        kind, inputs = node.op_type, list(node.input)
        if kind == "QuantizeLinear":
            note(node.output[0], *inputs[1:3])
        elif kind == "DequantizeLinear":
            note(*inputs[:3])
        elif kind == "QLinearConcat":
            note(node.output[0], *inputs[:2])
        elif kind.startswith(("QLinear", "QGemm")):
            note(*inputs[:3])
            if kind != "QGemm" or len(inputs) > 7:  # without a scale of its own, it gives floats
                note(node.output[0], *(inputs[6:8] if kind == "QLinearConv" else inputs[-2:]))
    passing = [(node.input[0], node.output[0]) for node in nodes if node.op_type in _KEEP_SCALE]
    for known, other in (*passing, *(pair[::-1] for pair in reversed(passing))):
        if known in found:
            found.setdefault(other, found[known])
    return found

"""The backend for ONNX files, which run on onnxruntime."""

import ast
import copy
import ctypes
import hashlib
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import external_data_helper, helper, numpy_helper

from neuroprofile.arrays import usable_cores
from neuroprofile.data.labels import distinct_names
from neuroprofile.models.base import OnnxNetwork, on_one_line, only_one
from neuroprofile.models.dataflow import downstream, outputs_of
from neuroprofile.models.graphs import GraphBackend, Session
from neuroprofile.models.plan import TapPlan
from neuroprofile.models.probe import Operation

# Values in the largest tensor of a batch.
CPU_BATCH_VALUES = 2**20  # chosen by trial
GPU_BATCH_VALUES = 2**26  # 256 MiB of float32; not tried on a GPU

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")  # in the order of preference
# Operators whose output is quantised as their input is.
_KEEP_QUANTISATION = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "MaxPool")
_SESSIONS: weakref.WeakSet[Any] = weakref.WeakSet()


class OnnxBackend(GraphBackend):
    """An .onnx file. `native` is its `onnx.ModelProto`, with all weights loaded."""

    name = "ONNX graph"
    suffix = ".onnx"
    convolves_channels_first = True
    is_thread_safe = True

    def __init__(self, source: Path, *, trust: bool) -> None:
        self._providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
        try:
            self.native = _load(source)
            self._start_session(self.native)
        except Exception as error:  # protobuf, the checker and the runtime each have their own
            raise ValueError(
                f"{source} cannot be run as an ONNX model. It may be damaged, over 2 GB, or without its weights: "
                f"{on_one_line(error)[:300]}"
            ) from error
        graph = self.native.graph
        self.batch_values = GPU_BATCH_VALUES if len(self._providers) > 1 else CPU_BATCH_VALUES
        self.channels_first = not self.native.producer_name.startswith(("tf", "keras"))
        self.class_names = _class_names(self.native)
        serialised = b"".join(part.SerializeToString() for part in (graph, *self.native.functions))
        self.graph_hash = hashlib.sha256(serialised).hexdigest()[:16]

        declared = graph_input(graph)
        self.input_name = declared.name
        self.input_dtype = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
        sizes = [
            axis.dim_value if axis.dim_value > 0 else None for axis in declared.type.tensor_type.shape.dim
        ]
        self.input_shape = tuple(sizes[1:]) if sizes else None
        self.fixed_batch = sizes[0] if sizes else None
        if any(node.op_type.startswith("DynamicQuantize") for node in graph.node):
            self.fixed_batch = self.fixed_batch or 1  # or its scales would depend on the other inputs

        self.outputs = [output.name for output in graph.output]
        # A ZipMap turns the scores into dictionaries by class name, so its input is read instead.
        self.outputs += [node.input[0] for node in graph.node if node.op_type == "ZipMap"]
        operations = [
            Operation(node.op_type, list(inputs_of(node)), list(node.output)) for node in graph.node
        ]
        self.operations = downstream(_topologically_sorted(operations), self.input_name)
        self.quantised = _quantisation(graph.node, dict(self.weights()))
        # The runtime fuses nodes across these, but not where we read a tensor between them.
        self.is_altered_by_taps = any("quantize" in node.op_type.lower() for node in graph.node)

    def session(self, tensors: Sequence[str]) -> Session:
        model = copy.deepcopy(self.native)
        outputs = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors if name not in outputs)
        session = self._start_session(model)
        return lambda batch: session.run(list(tensors), {self.input_name: batch})

    def as_onnx(self, plan: TapPlan) -> OnnxNetwork:
        return OnnxNetwork(
            model=copy.deepcopy(self.native),
            tensors=self.tapped_tensors(plan),
            quantised=self.quantised,
            fixed_batch=self.fixed_batch,
            is_altered_by_taps=self.is_altered_by_taps,
        )

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        tensors = [(tensor.name, tensor) for tensor in self.native.graph.initializer]
        for node in self.native.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                tensors.append((node.output[0], node.attribute[0].t))
        for name, tensor in tensors:
            if tensor.data_type != tensor.STRING:
                yield name, numpy_helper.to_array(tensor)

    def save(self, path: Path) -> None:
        onnx.save(self.native, path)

    def _start_session(self, model: Any) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        options.log_severity_level = 4  # only fatal errors, since the others are raised anyway
        options.add_session_config_entry("session.force_spinning_stop", "1")  # frees cores between batches
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, self._providers)
        _SESSIONS.add(session)
        return session


def _leak_sessions() -> None:
    """In a child process, freeing a session would wait for ever for threads that only the parent has."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_sessions)


def graph_input(graph: Any) -> Any:
    """The declaration of a graph's only input. Older files also list their weights as inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return only_one([each for each in graph.input if each.name not in weights], "inputs")


def inputs_of(node: Any) -> Iterator[str]:
    """The tensors that a node reads, including those that the body of a branch or loop takes from outside."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        body = attribute.g
        local = {name for inner in body.node for name in inner.output} | {each.name for each in body.input}
        for inner in body.node:
            yield from (name for name in inputs_of(inner) if name not in local)


def _load(path: Path) -> Any:
    """The model, with any weights that it keeps in other files.

    Those may be links, as in the Hugging Face cache, but only into the folder of the model or of its own link.
    """
    model = onnx.load(path, load_external_data=False)
    allowed_folders = (path.parent.resolve(), path.resolve().parent)
    for tensor in filter(
        external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model)
    ):
        stored = external_data_helper.ExternalDataInfo(tensor)
        file = (path.parent / stored.location).resolve()
        if not any(map(file.is_relative_to, allowed_folders)):
            raise ValueError(
                f"The weights file {stored.location} is outside the model's folder. Copy it into that folder."
            )
        tensor.raw_data = np.fromfile(
            file, np.uint8, stored.length or -1, offset=stored.offset or 0
        ).tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def _class_names(model: Any) -> list[str] | None:
    """Those of a ZipMap node, or those that Ultralytics puts in the metadata."""
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "ZipMap" and attribute.strings:
                return distinct_names(name.decode(errors="replace") for name in attribute.strings)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    with suppress(KeyError, TypeError, ValueError, SyntaxError):
        names = ast.literal_eval(metadata["names"])
        return distinct_names(str(names[index]) for index in range(len(names)))
    return None


def _topologically_sorted(operations: list[Operation]) -> Iterator[Operation]:
    """Each operation after those that it reads from. The runtime accepts any order. A valid one stays as it is."""
    waiting = deque(operations)
    not_computed = outputs_of(operations)
    while waiting:
        operation = waiting.popleft()
        if not_computed.isdisjoint(operation.inputs):
            not_computed.difference_update(operation.outputs)
            yield operation
        else:
            waiting.append(operation)


def _quantisation(nodes: Sequence[Any], weights: dict[str, np.ndarray]) -> dict[str, tuple[float, int]]:
    """The scale and the zero point of each quantised activation.

    ONNX keeps them among the inputs of the nodes that write and read the tensor, at places that vary by operator.
    """
    found = {}

    def record(name: str, scale: str, zero: str = "") -> None:
        if name not in weights and scale in weights and weights[scale].size == 1:
            found[name] = (weights[scale].item(), weights[zero].item() if zero in weights else 0)

    for node in nodes:
        kind = node.op_type
        inputs = list(node.input)
        if kind == "QuantizeLinear":
            record(node.output[0], *inputs[1:3])
        elif kind == "DequantizeLinear":
            record(*inputs[:3])
        elif kind == "QLinearConcat":
            record(node.output[0], *inputs[:2])
        elif kind.startswith(("QLinear", "QGemm")):
            record(*inputs[:3])
            gives_floats = kind == "QGemm" and len(inputs) <= 7  # since it has no scale for its output
            if not gives_floats:
                of_output = inputs[6:8] if kind == "QLinearConv" else inputs[-2:]
                record(node.output[0], *of_output)

    forwards = [(node.input[0], node.output[0]) for node in nodes if node.op_type in _KEEP_QUANTISATION]
    backwards = [(target, source) for source, target in reversed(forwards)]
    for known, other in forwards + backwards:
        if known in found:
            found.setdefault(other, found[known])
    return found

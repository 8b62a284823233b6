"""The `Backend` interface for ONNX, on onnxruntime."""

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
from onnx import external_data_helper as external
from onnx import helper, numpy_helper

from neuroprofile.arrays import usable_cores
from neuroprofile.data.labels import distinct_names
from neuroprofile.models.base import OnnxNetwork, TapPlan
from neuroprofile.models.graphs import GraphBackend, Session
from neuroprofile.models.probe import Operation, downstream

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_KEEP_SCALE = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "MaxPool")
_SESSIONS: weakref.WeakSet[Any] = weakref.WeakSet()


class OnnxBackend(GraphBackend):
    name, suffix = "ONNX graph", ".onnx"
    convolves_channels_first = is_thread_safe = True

    def __init__(self, source: Any, *, trust: bool) -> None:
        self._providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
        try:
            self.native = _loaded(Path(source))
            self._started(self.native)
        except Exception as error:  # protobuf, the checker and the runtime each have their own
            detail = " ".join(str(error).split())[:300]
            causes = f"It may be damaged, over 2 GB, or without its weights: {detail}"
            raise ValueError(f"{source} cannot be run as an ONNX model. {causes}") from error
        self.batch_values = 2**26 if len(self._providers) > 1 else 2**20  # more on a GPU
        graph, stored = self.native.graph, dict(self.weights())
        constants = {each.name for each in graph.initializer}
        inputs = {each.name: each.type.tensor_type for each in graph.input if each.name not in constants}
        self.image, self.outputs = self._only_one([*inputs], "inputs"), [each.name for each in graph.output]
        self.outputs += [node.input[0] for node in graph.node if node.op_type == "ZipMap"]  # scores, by name
        self.class_names, parts = _class_names(self.native), (graph, *self.native.functions)
        self.graph_hash = hashlib.sha256(b"".join(x.SerializeToString() for x in parts)).hexdigest()[:16]
        self.image_type = helper.tensor_dtype_to_np_dtype(inputs[self.image].elem_type)
        sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in inputs[self.image].shape.dim]
        self.fixed_batch, self.input_shape = (sizes[0], tuple(sizes[1:])) if sizes else (None, None)
        if any(node.op_type.startswith("DynamicQuantize") for node in graph.node):
            self.fixed_batch = self.fixed_batch or 1  # or its scales would follow the other images
        self.channels_first = not self.native.producer_name.startswith(("tf", "keras"))
        operations = (Operation(node.op_type, list(reads(node)), list(node.output)) for node in graph.node)
        self.operations = downstream(_in_order(operations), self.image)
        self.quantised = _quantised(graph.node, stored)
        # The runtime fuses nodes across these, but not where we read a tensor between them.
        self.is_altered_by_taps = any("quantize" in node.op_type.lower() for node in graph.node)

    def session(self, tensors: Sequence[str]) -> Session:
        model = copy.deepcopy(self.native)
        given = {each.name for each in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors if name not in given)
        session = self._started(model)
        return lambda batch: session.run(list(tensors), {self.image: batch})

    def as_onnx(self, plan: TapPlan) -> OnnxNetwork:
        names, scores = self.tensors_at(plan), plan.scores
        tensors = [scores.name, names[scores.before] if scores.before else scores.name]
        tensors += [names[spot.tap] for spot in plan.spots]
        model = copy.deepcopy(self.native)
        return OnnxNetwork(model, tensors, self.quantised, self.fixed_batch, self.is_altered_by_taps)

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        tensors = [(tensor.name, tensor) for tensor in self.native.graph.initializer]
        for node in self.native.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                tensors.append((node.output[0], node.attribute[0].t))
        return ((name, numpy_helper.to_array(x)) for name, x in tensors if x.data_type != x.STRING)

    def save(self, path: Path) -> None:
        onnx.save(self.native, path)

    def _started(self, model: Any) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # frees cores between batches
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, self._providers)
        _SESSIONS.add(session)
        return session


def _abandon_sessions() -> None:
    """Freeing one in a child process would wait for ever for threads that only its parent has."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


def _loaded(path: Path) -> Any:
    """Weights in other files may be links, as in the Hub's cache, but only to where the model or its link lies."""
    model, homes = onnx.load(path, load_external_data=False), (path.parent.resolve(), path.resolve().parent)
    for tensor in filter(external.uses_external_data, external._get_all_tensors(model)):
        place = external.ExternalDataInfo(tensor)
        if not any(map((file := (path.parent / place.location).resolve()).is_relative_to, homes)):
            raise ValueError(f"{place.location} leads outside the model's folder. Copy it there.")
        tensor.raw_data = np.fromfile(file, np.uint8, place.length or -1, offset=place.offset or 0).tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def _class_names(model: Any) -> list[str] | None:
    """Those of a ZipMap node, or those that Ultralytics puts in the metadata."""
    for attribute in (x for node in model.graph.node if node.op_type == "ZipMap" for x in node.attribute):
        if attribute.strings:
            return distinct_names(name.decode(errors="replace") for name in attribute.strings)
    with suppress(KeyError, TypeError, ValueError, SyntaxError):
        names = ast.literal_eval({each.key: each.value for each in model.metadata_props}["names"])
        return distinct_names(str(names[k]) for k in range(len(names)))
    return None


def _in_order(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Each after those that it reads from. The runtime takes any order, and a sound one stays as it is."""
    waiting = deque(operations)
    unwritten = {tensor for each in waiting for tensor in each.outputs}
    while waiting:
        if unwritten.isdisjoint((operation := waiting.popleft()).inputs):
            unwritten.difference_update(operation.outputs)
            yield operation
        else:
            waiting.append(operation)


def reads(node: Any) -> Iterator[str]:
    """A branch or a loop also reads the tensors that its body takes from outside."""
    yield from filter(None, node.input)
    for body in (attribute.g for attribute in node.attribute):
        own = {name for inner in body.node for name in inner.output} | {each.name for each in body.input}
        yield from (name for inner in body.node for name in reads(inner) if name not in own)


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

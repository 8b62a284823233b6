"""The backend for TFLite files, which run on LiteRT."""

import copy
import hashlib
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from neuroprofile.arrays import usable_cores
from neuroprofile.models.base import only_one
from neuroprofile.models.dataflow import downstream
from neuroprofile.models.graphs import GraphBackend, Session
from neuroprofile.models.probe import Operation

BATCH_BYTES = 2**19  # in the largest tensor of a batch, which then stays in a core's cache

_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_INFERENCE_SIGNATURES = ("serving_default", "infer", "predict", "classify")  # in the order of preference
_FLOAT_TYPES = {schema.TensorType.FLOAT32: np.float32, schema.TensorType.FLOAT16: np.float16}


class TfliteBackend(GraphBackend):
    """A .tflite file. The file refers to tensors by their indices, and we by their names."""

    name = "TFLite graph"
    suffix = ".tflite"
    convolves_channels_first = False

    def __init__(self, source: Path, *, trust: bool) -> None:
        self._content = source.read_bytes()
        try:
            self.native = Interpreter(model_content=self._content)  # which verifies the file
            self.native.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                f"{source} is damaged, or LiteRT cannot run it. If it needs a delegate, as for an Edge TPU, "
                f"use the file that it was compiled from. {error}"
            ) from error
        self.graph_hash = hashlib.sha256(self._content).hexdigest()[:16]
        self._model = _unpacked(self._content)
        signature = _inference_signature(self._model, source)
        graph = self._model.subgraphs[signature.subgraphIndex if signature else 0]
        self._model.subgraphs[0] = graph  # which is the one that an interpreter runs
        self._indices = _tensor_indices(graph)
        names = list(self._indices)

        def named(indices: Any) -> list[str]:
            """An optional tensor that is left out has the index -1."""
            return [] if indices is None else [names[index] for index in indices if index >= 0]

        self.input_name = only_one(named(graph.inputs), "inputs")
        self.outputs = named(graph.outputs)
        if signature:
            self.titles = {names[output.tensorIndex]: output.name.decode() for output in signature.outputs}
        (details,) = self._interpreter(list(graph.outputs)).get_input_details()
        sizes = [int(size) if size > 0 else None for size in details["shape_signature"]]
        self.fixed_batch = sizes[0]
        self.input_shape = tuple(sizes[1:])
        self.input_dtype = np.dtype(details["dtype"])
        self.batch_values = BATCH_BYTES // self.input_dtype.itemsize

        # The schema has two fields for an operator's code, and the larger is the valid one.
        codes = [max(each.builtinCode, each.deprecatedBuiltinCode) for each in self._model.operatorCodes]
        operations = [
            Operation(_OPERATOR_NAMES[codes[each.opcodeIndex]], named(each.inputs), named(each.outputs))
            for each in graph.operators
        ]
        self.operations = downstream(operations, self.input_name)
        self.quantised = {}
        for name, tensor in zip(names, graph.tensors, strict=True):
            parameters = tensor.quantization
            has_one_scale = parameters and np.size(parameters.scale) == 1 and parameters.scale
            if tensor.type not in _FLOAT_TYPES and has_one_scale:
                self.quantised[name] = (float(parameters.scale[0]), int(parameters.zeroPoint[0]))

    def session(self, tensors: Sequence[str]) -> Session:
        """An interpreter of its own, which is resized whenever the batch size changes."""
        indices = [self._indices[name] for name in tensors]
        input_index = self._indices[self.input_name]
        interpreter = self._interpreter(indices)
        one_call_at_a_time = threading.Lock()
        allocated_shape = None

        def run(batch: np.ndarray) -> list[np.ndarray]:
            """Keeps no state from one call to the next, or an LSTM would remember the input before."""
            nonlocal allocated_shape
            with one_call_at_a_time:
                if batch.shape != allocated_shape:
                    allocated_shape = None  # in case this fails halfway
                    interpreter.resize_tensor_input(input_index, batch.shape)
                    interpreter.allocate_tensors()
                    allocated_shape = batch.shape
                interpreter.reset_all_variables()
                interpreter.set_tensor(input_index, batch)
                interpreter.invoke()
                return [interpreter.get_tensor(index) for index in indices]

        return run

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        for name, tensor in zip(self._indices, self._model.subgraphs[0].tensors, strict=True):
            stored = self._model.buffers[tensor.buffer].data
            if stored is not None:
                yield name, np.frombuffer(stored, _FLOAT_TYPES.get(tensor.type, np.uint8))

    def save(self, path: Path) -> None:
        path.write_bytes(self._content)

    def _interpreter(self, outputs: list[int]) -> Interpreter:
        """For a copy of the model with these outputs. Preserving all tensors would switch off the fast kernels."""
        model = copy.copy(self._model)
        graph = copy.copy(model.subgraphs[0])
        graph.outputs = outputs
        model.subgraphs = [graph, *model.subgraphs[1:]]
        model.signatureDefs = None
        builder = flatbuffers.Builder(len(self._content))
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return Interpreter(model_content=bytes(builder.Output()), num_threads=usable_cores())


def _unpacked(content: bytes) -> Any:
    """The file as objects that can be edited and packed again."""
    model = schema.ModelT.InitFromPackedBuf(content)
    for buffer in model.buffers:
        if buffer.offset > 1:  # its data lies after the flatbuffer, where packing again would lose it
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def _inference_signature(model: Any, source: Path) -> Any:
    """The entry point that classifies, or None for a file without signatures."""
    signatures = {each.signatureKey.decode(): each for each in model.signatureDefs or ()}
    for name in _INFERENCE_SIGNATURES:
        if name in signatures:
            return signatures[name]
    if len(signatures) > 1:
        raise ValueError(f"{source} has the signatures {list(signatures)}. Name one serving_default.")
    return next(iter(signatures.values()), None)


def _tensor_indices(graph: Any) -> dict[str, int]:
    """Each tensor's index by its name. An empty or repeated name gets the index appended."""
    indices: dict[str, int] = {}
    for index, tensor in enumerate(graph.tensors):
        name = (tensor.name or b"").decode(errors="replace")
        if not name or name in indices:
            name = f"{name}@{index}"
        indices[name] = index
    return indices

"""The `Backend` interface for TFLite, on LiteRT."""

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
from neuroprofile.models.graphs import GraphBackend, Session
from neuroprofile.models.probe import Operation, downstream

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_USUAL_SIGNATURES = ("serving_default", "infer", "predict", "classify")
_FLOATS = {schema.TensorType.FLOAT32: np.float32, schema.TensorType.FLOAT16: np.float16}


class TfliteBackend(GraphBackend):
    name, suffix = "TFLite graph", ".tflite"
    convolves_channels_first = False

    def __init__(self, source: Any, *, trust: bool) -> None:
        self._content = Path(source).read_bytes()
        try:
            self.native = Interpreter(model_content=self._content)  # which verifies the file
            self.native.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            remedy = "If it needs a delegate, as for an Edge TPU, use the file that it was compiled from."
            raise ValueError(f"{source} is damaged, or LiteRT cannot run it. {remedy} {error}") from error
        self.graph_hash = hashlib.sha256(self._content).hexdigest()[:16]
        self._model = schema.ModelT.InitFromPackedBuf(self._content)
        for buffer in self._model.buffers:
            if buffer.offset > 1:  # kept after the flatbuffer, where repacking would lose it
                buffer.data = np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        signatures = {each.signatureKey.decode(): each for each in self._model.signatureDefs or ()}
        if len(signatures) > 1 and not signatures.keys() & _USUAL_SIGNATURES:
            raise ValueError(f"{source} has the signatures {[*signatures]}. Name one serving_default.")
        signature = next(filter(None, map(signatures.get, [*_USUAL_SIGNATURES, *signatures])), None)
        graph = self._model.subgraphs[0] = self._model.subgraphs[signature.subgraphIndex if signature else 0]
        self._places: dict[str, int] = {}
        for place, tensor in enumerate(graph.tensors):
            name = (tensor.name or b"").decode(errors="replace")
            self._places[name if name and name not in self._places else f"{name}@{place}"] = place
        names = list(self._places)

        def named(places: Any) -> list[str]:
            return [names[place] for place in (() if places is None else places) if place >= 0]

        self.image, self.outputs = self._only_one(named(graph.inputs), "inputs"), named(graph.outputs)
        self.titles = {names[x.tensorIndex]: x.name.decode() for x in signature.outputs} if signature else {}
        (image,) = self._interpreter(list(graph.outputs)).get_input_details()
        self.image_type, first = np.dtype(image["dtype"]), int(image["shape_signature"][0])
        self.batch_values = 2**19 // self.image_type.itemsize  # which stays in a core's cache
        self.fixed_batch = first if first > 0 else None
        self.input_shape = tuple(int(size) if size > 0 else None for size in image["shape_signature"][1:])
        kinds = [_KINDS[max(c.builtinCode, c.deprecatedBuiltinCode)] for c in self._model.operatorCodes]
        steps = (Operation(kinds[o.opcodeIndex], named(o.inputs), named(o.outputs)) for o in graph.operators)
        self.operations, self.quantised = downstream(steps, self.image), {}
        for name, tensor in zip(names, graph.tensors, strict=True):
            known = tensor.quantization
            if tensor.type not in _FLOATS and known and np.size(known.scale) == 1 and known.scale:
                self.quantised[name] = float(known.scale[0]), int(known.zeroPoint[0])

    def session(self, tensors: Sequence[str]) -> Session:
        interpreter = self._interpreter(places := [self._places[name] for name in tensors])
        image, one_call_at_a_time = self._places[self.image], threading.Lock()
        allocated = None

        def run(batch: np.ndarray) -> list[np.ndarray]:
            nonlocal allocated
            with one_call_at_a_time:
                if batch.shape != allocated:
                    allocated = None  # in case this fails halfway
                    interpreter.resize_tensor_input(image, batch.shape)
                    interpreter.allocate_tensors()
                    allocated = batch.shape
                interpreter.reset_all_variables()  # or an LSTM would remember the image before
                interpreter.set_tensor(image, batch)
                interpreter.invoke()
                return [interpreter.get_tensor(place) for place in places]

        return run

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        for name, tensor in zip(self._places, self._model.subgraphs[0].tensors, strict=True):
            if (stored := self._model.buffers[tensor.buffer].data) is not None:
                yield name, np.frombuffer(stored, _FLOATS.get(tensor.type, np.uint8))

    def save(self, path: Path) -> None:
        path.write_bytes(self._content)

    def _interpreter(self, outputs: list[int]) -> Interpreter:
        """Of a copy with these tensors as outputs. Preserving all tensors would switch off the fast kernels."""
        model = copy.copy(self._model)
        model.subgraphs = [copy.copy(model.subgraphs[0]), *model.subgraphs[1:]]
        model.subgraphs[0].outputs, model.signatureDefs = outputs, None
        builder = flatbuffers.Builder(len(self._content))
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return Interpreter(model_content=bytes(builder.Output()), num_threads=usable_cores())

"""Writing an ONNX graph around a network: from images as loaded, to the tensors of its trace."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper, version_converter

from neuroprofile.images.preprocess import Preprocess
from neuroprofile.models.base import OnnxNetwork, PooledTap, TapPlan
from neuroprofile.models.onnx import reads
from neuroprofile.models.probe import Shape
from neuroprofile.models.reader import SAME_CALL

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
_OLDEST_OPSET = 13  # the first in which all our nodes have the form that we write
_TINY = np.finfo(np.float32).tiny
# The fields in which any part of an ONNX model can hold free text. PyTorch puts paths and source lines there.
_ANNOTATIONS = ("doc_string", "metadata_props", "denotation")


class Graph:
    """`graph.Add(x, 1.0)` adds that node and returns its output's name. Numbers and arrays become constants.

    It takes over the network's own model, so that the weights are not copied. Unless `exact`, deviations come from
    mean squares, which the runtime pools in its own layout, but in which a large mean may drown a small deviation.
    """

    def __init__(self, network: OnnxNetwork, exact: bool) -> None:
        model = inliner.inline_local_functions(network.model) if network.model.functions else network.model
        opset = max(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
        if opset < _OLDEST_OPSET:
            model = version_converter.convert_version(model, opset := _OLDEST_OPSET)
        self.model, self._network, self._opset, self._numbers = model, network, opset, count()
        constants = {each.name for each in model.graph.initializer}
        (self._input,) = (each for each in model.graph.input if each.name not in constants)
        self._inner, self._nodes, self._exact = [*model.graph.node], list[Any](), exact

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        return partial(self.node, kind)

    def node(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        # Later opsets take these as an input.
        if "axes" in attributes and (self._opset >= 18 or kind in ("ReduceSum", "Unsqueeze")):
            inputs = (*inputs, attributes.pop("axes"))
        names = [self._name() for _ in range(outputs)]
        self._nodes.append(helper.make_node(kind, map(self._tensor, inputs), names, **attributes))
        return names[0] if outputs == 1 else names

    def trace(self, images: str, plan: TapPlan, preprocess: Preprocess) -> tuple[str, list[str]]:
        """The logits of float images, and the summary of each of the plan's layers and then the profile."""
        if preprocess.bgr:
            images = self.Gather(images, [*range(plan.image_shape[2])][::-1], axis=3)
        images = self.Mul(images, preprocess.scale)
        for kind, values in (("Sub", preprocess.mean), ("Div", preprocess.std)):
            if values:  # repeated across the width, since an axis of three is slow to broadcast along
                images = self.node(kind, images, np.broadcast_to(values, plan.image_shape[1:]))
        images = self.Transpose(images, perm=[0, 3, 1, 2]) if plan.layout.channels_moved else images
        images = self.Reshape(images, [-1, *plan.layout.shape])
        size = self._network.fixed_batch
        logits, *layers = self._in_batches_of(size, images, plan) if size else self._read(images, plan)
        return logits, layers

    def at_least_one(self, images: str, image_shape: Shape) -> str:
        """The float images, or one blank image in place of an empty batch, on which many networks fail."""
        missing = self.Max(self.Sub(1, self.Gather(self.Shape(images), [0])), 0)
        rank = 1 + len(image_shape)
        pads = self.Concat([0] * rank, missing, [0] * (rank - 1), axis=0)
        return self.Reshape(self.Pad(images, pads), [-1, *image_shape])

    def rows_for(self, images: str, values: str) -> str:
        """The first rows of `values`, one for each of these images. Later rows come from padding."""
        return self.Slice(values, [0], self.Gather(self.Shape(images), [0]), [0])

    def finished(self, inputs: list[Any], outputs: dict[str, tuple[str, int, list[Any]]]) -> Any:
        """The ONNX model, without any metadata of its source. `outputs` has each one's tensor, type and shape."""
        graph = self.model.graph
        self._nodes += [helper.make_node("Identity", [x], [name]) for name, (x, *_) in outputs.items()]
        needed = {name for node in self._nodes for name in reads(node)}
        for k in reversed(range(len(graph.initializer))):
            if graph.initializer[k].name not in needed:
                del graph.initializer[k]
        ends = {"input": inputs, "output": [(name, *rest) for name, (_, *rest) in outputs.items()]}
        ends = {side: [helper.make_tensor_value_info(*x) for x in values] for side, values in ends.items()}
        for name, content in {"node": self._nodes, **ends, "value_info": []}.items():
            graph.ClearField(name)
            getattr(graph, name).extend(content)
        self.model.ClearField("opset_import")
        self.model.opset_import.append(helper.make_opsetid("", self._opset))
        self.model.ir_version = max(7, min(self.model.ir_version, 10))
        _remove_annotations(self.model)
        for field in ("producer_version", "domain", "model_version", "training_info"):
            self.model.ClearField(field)
        graph.ClearField("quantization_annotation")
        self.model.producer_name = "neuroprofile"
        return self.model

    def _read(self, images: str, plan: TapPlan) -> list[str]:
        network, scores = self._network, plan.scores
        kind = self._input.type.tensor_type.elem_type
        if kind not in (FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE):
            scale, zero = network.quantised.get(self._input.name, (1.0, 0))
            limits = np.iinfo(helper.tensor_dtype_to_np_dtype(kind))
            levels = self.Add(self.Round(self.Div(images, scale)), float(zero))
            images = self.Clip(levels, float(limits.min), float(limits.max))
        images = self.Cast(images, to=kind)
        output, before, profile, *layers = self._call(images, network.tensors)
        logits = self._logits(before, scores)
        if network.is_altered_by_taps:
            # Its own answer comes from a second call, on a copy of the input that the runtime cannot see through.
            (own,) = self._call(self.Max(images, images), network.tensors[:1])
            rows = (self.Abs(self.Reshape(x, [-1, scores.count])) for x in (self.Sub(output, own), own))
            apart, size = (self.ReduceMax(each, axes=[1]) for each in rows)
            differs = self.Greater(apart, self.Mul(size, SAME_CALL))
            logits = self.Where(differs, self._logits(own, replace(scores, before=None)), logits)
        summaries = map(self._summary, layers, plan.layers.values())
        return [logits, *summaries, self._summary(profile, plan.profile, deviations=False)]

    def _call(self, images: str, tensors: Sequence[str]) -> list[str]:
        """A copy of those nodes of the network that these tensors need, under new names. They come as floats."""
        writers = {name: k for k, node in enumerate(self._inner) for name in node.output if name}
        names, waiting, order = {self._input.name: images}, [(name, False) for name in tensors], []
        while waiting:  # depth first, so that each comes after what it reads
            name, is_ready = waiting.pop()
            if name in writers and name not in names:
                node = self._inner[writers[name]]
                if is_ready:
                    names |= {each: self._name() for each in node.output if each}
                    order.append(node)
                else:
                    waiting += [(name, True), *((each, False) for each in reads(node))]
        for node in order:
            if node.domain not in ("", "ai.onnx"):
                found = f"The model uses {node.domain}'s operator {node.op_type}, which is no default one."
                raise ValueError(f"{found} Audit an export without it, or without a runtime's optimisations.")
            self._nodes.append(_renamed(node, names))
        reals = [self.Cast(names[name], to=FLOAT) for name in tensors]
        for k, name in enumerate(tensors):
            if (quantised := self._network.quantised.get(name)) is not None:
                reals[k] = self.Mul(self.Sub(reals[k], float(quantised[1])), quantised[0])
        return reals

    def _logits(self, values: str, scores: Any) -> str:
        """As `ScoreOutput.logits`."""
        values = self.Reshape(values, [-1, scores.count])
        if scores.before or scores.final not in ("softmax", "sigmoid"):
            return self.Pad(values, [0, 1, 0, 0]) if scores.count == 1 else values
        yes, no = (self.Log(self.Clip(chance, _TINY, 1.0)) for chance in (values, self.Sub(1.0, values)))
        if scores.count == 1:
            return self.Concat(no, yes, axis=1)
        return self.Sub(yes, no) if scores.final == "sigmoid" else yes

    def _summary(self, values: str, spot: PooledTap, deviations: bool = True) -> str:
        """As `summarised`."""
        if not spot.axes:
            return self.Reshape(values, [-1, spot.width])
        axes, positions = list(spot.axes), np.prod(spot.shape) / spot.width
        if spot.axes == (2, 3) and len(spot.shape) == 3 and deviations and not self._exact:
            powers = values, self.Mul(values, values)
            mean, squares = (self.Flatten(self.GlobalAveragePool(each)) for each in powers)
            return self.Concat(mean, self.Sqrt(self.Relu(self.Sub(squares, self.Mul(mean, mean)))), axis=1)
        parts = [self.ReduceMean(values, axes=axes)]
        if deviations:
            parts.append(self.Mul(self.ReduceL2(self.Sub(values, parts[0]), axes=axes), positions**-0.5))
        return self.Concat(*(self.Reshape(each, [-1, spot.width]) for each in parts), axis=1)

    def _in_batches_of(self, size: int, images: str, plan: TapPlan) -> list[str]:
        """For a network that takes no other size of batch. The last one is filled up with repeats."""
        n = self.Gather(self.Shape(images), 0)
        rows = self.Mod(self.Range(0, self.Mul(self.Div(self.Add(n, size - 1), size), size), 1), n)
        batches, outer, batch = self.Gather(images, self.Reshape(rows, [-1, size])), self._nodes, self._name()
        self._nodes = []
        results = self._read(batch, plan)
        # OpenVINO compiles no body whose input has no shape.
        inputs = [helper.make_tensor_value_info(batch, FLOAT, [size, *plan.layout.shape])]
        outputs = [helper.make_tensor_value_info(name, FLOAT, [size, None]) for name in results]
        body = helper.make_graph(self._nodes, "a batch", inputs, outputs)
        self._nodes = outer
        stacked = self.Scan(batches, outputs=len(results), body=body, num_scan_inputs=1)
        return [self.rows_for(images, self.Flatten(each, axis=2)) for each in stacked]

    def _name(self) -> str:
        return f"neuroprofile_{next(self._numbers)}"

    def _tensor(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.model.graph.initializer.append(numpy_helper.from_array(array, name := self._name()))
        return name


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


def _renamed(original: Any, names: dict[str, str]) -> Any:
    """A copy of a node, also within its branches and loops."""
    node = onnx.NodeProto()
    node.CopyFrom(original)
    node.name, node.domain = "", ""
    for tensors in (node.input, node.output):
        tensors[:] = [names.get(name, name) for name in tensors]
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        for inner in body.node:
            inner.CopyFrom(_renamed(inner, names))
    return node

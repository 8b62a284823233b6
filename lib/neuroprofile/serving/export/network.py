"""The part of the exported graph that does what `Classifier.trace` does: from a preprocessed batch to its trace."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from neuroprofile.models.base import OnnxNetwork
from neuroprofile.models.onnx import graph_input, inputs_of
from neuroprofile.models.plan import MIN_PROBABILITY, PooledTap, ScoreOutput, TapPlan
from neuroprofile.models.reader import SAME_BATCH_TOLERANCE
from neuroprofile.serving.export.graph import DEFAULT_DOMAINS, FLOAT, GraphBuilder


class NetworkWriter:
    """Copies a network's nodes into a graph, and adds those that read the taps of its plan.

    Args:
        graph: a builder that was made from the network's model.
        network: as the backend converted it.
        plan: by which it was converted.
        exact: whether to compute each standard deviation from the offsets from the mean. Otherwise it comes from
            the mean square, which onnxruntime pools faster, but in which a large mean may drown a small deviation.
    """

    def __init__(self, graph: GraphBuilder, network: OnnxNetwork, plan: TapPlan, *, exact: bool) -> None:
        self._graph = graph
        self._network = network
        self._plan = plan
        self._exact = exact
        self._input = graph_input(graph.model.graph)
        self._producers = {name: node for node in graph.model.graph.node for name in node.output if name}

    def trace(self, batch: str) -> list[str]:
        """From a float batch with any channels last: the logits, the profile, and a summary of each planned layer."""
        layout = self._plan.layout
        if layout.channels_moved:
            batch = self._graph.Transpose(batch, perm=[0, 3, 1, 2])
        batch = self._graph.Reshape(batch, [-1, *layout.shape])
        size = self._network.fixed_batch
        return self._read_in_parts(batch, size) if size else self._read(batch)

    def _read_in_parts(self, batch: str, size: int) -> list[str]:
        """`_read` in a loop, for a network with a fixed batch size. The last part is filled up with repeats."""
        graph = self._graph
        n_inputs = graph.Gather(graph.Shape(batch), 0)
        n_parts = graph.Div(graph.Add(n_inputs, size - 1), size)
        rows = graph.Mod(graph.Range(0, graph.Mul(n_parts, size), 1), n_inputs)
        parts = graph.Gather(batch, graph.Reshape(rows, [-1, size]))

        outer_nodes = graph.nodes
        graph.nodes = []
        part = graph.new_name()
        results = self._read(part)
        # OpenVINO compiles no body whose input has no shape.
        inputs = [helper.make_tensor_value_info(part, FLOAT, [size, *self._plan.layout.shape])]
        outputs = [helper.make_tensor_value_info(name, FLOAT, [size, None]) for name in results]
        body = helper.make_graph(graph.nodes, "a batch", inputs, outputs)
        graph.nodes = outer_nodes

        stacked = graph.Scan(parts, outputs=len(results), body=body, num_scan_inputs=1)
        return [graph.without_padding(graph.Flatten(each, axis=2), batch) for each in stacked]

    def _read(self, batch: str) -> list[str]:
        """What `trace` returns, for a batch in the network's layout. It follows `models.reader.Reader.read`."""
        plan = self._plan
        batch = self._as_input(batch)
        output, tapped_scores, profile, *layers = self._call(batch, self._network.tensors)
        logits = self._logits(tapped_scores, plan.scores)
        if self._network.is_altered_by_taps:
            logits = self._as_if_untapped(batch, output, logits)
        summaries = map(self._summary, layers, plan.layers.values())
        return [logits, self._summary(profile, plan.profile, deviations=False), *summaries]

    def _as_input(self, batch: str) -> str:
        """In the network's input type, and quantised if that is an integer."""
        graph = self._graph
        element_type = self._input.type.tensor_type.elem_type
        if element_type not in (FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE):
            scale, zero = self._network.quantised.get(self._input.name, (1.0, 0))
            limits = np.iinfo(helper.tensor_dtype_to_np_dtype(element_type))
            steps = graph.Add(graph.Round(graph.Div(batch, scale)), float(zero))
            batch = graph.Clip(steps, float(limits.min), float(limits.max))
        return graph.Cast(batch, to=element_type)

    def _call(self, batch: str, tensors: Sequence[str]) -> list[str]:
        """Copy, under new names, the network's nodes that these tensors need. Returns the tensors as floats."""
        new_names = {self._input.name: batch}
        needed = []
        # Depth first, so that each node comes after those that it reads from. Recursion would go too deep.
        stack = [(name, False) for name in tensors]
        while stack:
            name, has_its_inputs = stack.pop()
            if name not in self._producers or name in new_names:
                continue
            node = self._producers[name]
            if has_its_inputs:
                new_names |= {output: self._graph.new_name() for output in node.output if output}
                needed.append(node)
            else:
                stack.append((name, True))
                stack += [(each, False) for each in inputs_of(node)]
        for node in needed:
            if node.domain not in DEFAULT_DOMAINS:
                raise ValueError(
                    f"The model uses {node.domain}'s operator {node.op_type}, which is not a standard ONNX "
                    "operator. Export the model without that operator and without runtime-specific "
                    "optimisations, and audit that file."
                )
            self._graph.nodes.append(_rename_tensors(copy.deepcopy(node), new_names))
        return [self._dequantised(name, new_names[name]) for name in tensors]

    def _dequantised(self, original_name: str, tensor: str) -> str:
        graph = self._graph
        tensor = graph.Cast(tensor, to=FLOAT)
        if original_name not in self._network.quantised:
            return tensor
        scale, zero = self._network.quantised[original_name]
        return graph.Mul(graph.Sub(tensor, float(zero)), scale)

    def _as_if_untapped(self, batch: str, output: str, logits: str) -> str:
        """Call the network again without taps, and take the logits from that call wherever the scores differ."""
        graph = self._graph
        scores = self._plan.scores

        def largest(values: str) -> str:
            return graph.ReduceMax(graph.Abs(graph.Reshape(values, [-1, scores.width])), axes=[1])

        # Max makes a copy that the runtime cannot see through. Otherwise it would merge the two calls.
        (own,) = self._call(graph.Max(batch, batch), self._network.tensors[:1])
        differs = graph.Greater(
            largest(graph.Sub(output, own)), graph.Mul(largest(own), SAME_BATCH_TOLERANCE)
        )
        return graph.Where(differs, self._logits(own, scores._replace(logits_tap=None)), logits)

    def _logits(self, values: str, scores: ScoreOutput) -> str:
        """As `ScoreOutput.logits`."""
        graph = self._graph
        values = graph.Reshape(values, [-1, scores.width])
        if not scores.needs_inverting:
            return graph.Pad(values, [0, 1, 0, 0]) if scores.width == 1 else values
        log_p = graph.Log(graph.Clip(values, MIN_PROBABILITY, 1.0))
        log_not_p = graph.Log(graph.Clip(graph.Sub(1.0, values), MIN_PROBABILITY, 1.0))
        if scores.width == 1:
            return graph.Concat(log_not_p, log_p, axis=1)
        return graph.Sub(log_p, log_not_p) if scores.activation == "sigmoid" else log_p

    def _summary(self, values: str, pooled: PooledTap, deviations: bool = True) -> str:
        """As `models.pooling.summarised`. Without `deviations`, it has only the means, as the profile has."""
        graph = self._graph
        flat = [-1, pooled.width]
        if not pooled.axes:
            return graph.Reshape(values, flat)
        is_nchw = pooled.axes == (2, 3) and len(pooled.shape) == 3
        if is_nchw and deviations and not self._exact:
            mean = graph.Flatten(graph.GlobalAveragePool(values))
            mean_square = graph.Flatten(graph.GlobalAveragePool(graph.Mul(values, values)))
            variance = graph.Relu(graph.Sub(mean_square, graph.Mul(mean, mean)))
            return graph.Concat(mean, graph.Sqrt(variance), axis=1)
        axes = list(pooled.axes)
        mean = graph.ReduceMean(values, axes=axes)
        if not deviations:
            return graph.Reshape(mean, flat)
        n_positions = math.prod(pooled.shape) / pooled.width
        deviation = graph.Mul(graph.ReduceL2(graph.Sub(values, mean), axes=axes), n_positions**-0.5)
        return graph.Concat(graph.Reshape(mean, flat), graph.Reshape(deviation, flat), axis=1)


def _rename_tensors(node: Any, new_names: dict[str, str]) -> Any:
    """Edit a node in place, also within its branches and loops, and return it."""
    node.name = ""
    node.domain = ""
    for tensors in (node.input, node.output):
        tensors[:] = [new_names.get(name, name) for name in tensors]
    for attribute in node.attribute:
        for inner in attribute.g.node:
            _rename_tensors(inner, new_names)
    return node

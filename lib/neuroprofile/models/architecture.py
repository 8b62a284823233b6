"""Finding, in a probe call, the model's head, its hidden layers and the ends of its blocks."""

import math
from collections import Counter
from itertools import takewhile

from neuroprofile.arrays import evenly
from neuroprofile.models.channels import channels_first_of
from neuroprofile.models.dataflow import (
    NONLINEAR,
    SELECTING,
    WEIGHTED,
    WEIGHTED_OR_SUM,
    Dataflow,
    any_is_a,
    outputs_of,
)
from neuroprofile.models.plan import PooledTap
from neuroprofile.models.probe import ProbeCall, ProbedTensor, Tap

MAX_BLOCKS = 6  # that layers="auto" reads; chosen by trial, since each one adds to the cost of a trace


class Architecture:
    """The layers that lead to one `output` of a probe call. `channels_first` is the framework's usual format.

    Attributes:
        flow: the operations on the way to the output.
        taps: the tensors on the way that can be read.
        head_input: where the input of the head, which is the layer that scores the classes, can be read.
    """

    def __init__(self, call: ProbeCall, output: ProbedTensor, channels_first: bool) -> None:
        self.flow = Dataflow(call, output.name)
        if call.input not in self.flow.tensors:
            raise ValueError(
                "The model's output is not computed from its input by the framework's own operations, so "
                "it cannot be traced. Give it a trace method that returns a neuroprofile.Trace."
            )
        self.taps = {tap: tensor for tap, tensor in call.taps.items() if tensor.name in self.flow.tensors}
        self._weighted_layers = call.weighted_layers
        self._bottlenecks = self.flow.bottlenecks()
        self._channels_first = channels_first_of(self.taps.values(), self.flow, channels_first)
        self._layer_outputs = [tap for tap in call.taps if tap.side == "output"]
        self._n_calls = Counter(tap.layer for tap in self._layer_outputs)
        self.head_input = self._find_head_input(n_scores=output.values.shape[1])

    def pooled(self, tap: Tap) -> PooledTap:
        """How the tensor at a tap is pooled: over every axis but those of the batch and of the channels."""
        tensor = self.taps[tap]
        shape = tensor.shape
        if self._channels_first[tensor.name]:
            return PooledTap(tap, shape, axes=tuple(range(2, len(shape) + 1)), width=shape[0] if shape else 1)
        return PooledTap(tap, shape, axes=tuple(range(1, len(shape))), width=shape[-1] if shape else 1)

    def name(self, tap: Tap) -> str:
        """What a user calls the tap's layer: "relu#2" is the second call of a layer that has several."""
        return f"{tap.layer}#{tap.call + 1}" if self._n_calls[tap.layer] > 1 else tap.layer

    def output_of(self, name: str) -> Tap:
        """The output of a layer that a user named. Without the number of a call, it is that of the last."""
        calls = [tap for tap in self._layer_outputs if name in (tap.layer, self.name(tap))]
        if not calls:
            raise ValueError(
                f"The layer {name!r} is never called, or returns several tensors. Choose another layer."
            )
        for tap in reversed(calls):
            if tap in self.taps:
                return tap
        raise ValueError(f"The layer {name!r} does not feed the model's output. Choose one that does.")

    def penultimate(self, layer_names: list[str]) -> Tap:
        """`head_input`, unless that is some layer's output and more than pooling lies between it and the head."""
        problem = "No layer was found that feeds the model's classification head."
        if tap := self.head_input:
            tail = self.flow.after(self.taps[tap].name)
            before_weights = takewhile(lambda each: not each.is_a(WEIGHTED_OR_SUM), tail)
            between = [each for each in before_weights if each.is_a(NONLINEAR)]
            between += [each for each in tail if each.is_a(WEIGHTED)][:-1]
            if tap.side != "output" or not between:
                return tap
            problem = f"The head is not a layer: {between[0].kind} follows the last layer, {tap.layer!r}."
        raise ValueError(
            f"{problem} Make the head a layer, or name the layer to profile with --layer (in Python, "
            f"layer=). The layers are: {', '.join(layer_names) or 'none'}."
        )

    def hidden_layers(self) -> list[str]:
        """The weighted layers before the head, in the order in which they run."""
        layers = dict.fromkeys(tap.layer for tap in self._outputs_before_head())
        return [layer for layer in layers if layer in self._weighted_layers]

    def block_ends(self) -> list[Tap]:
        """The taps of layers="auto": after each weighted layer or residual block, the last before the shape changes."""
        outputs = [tap for tap in self._outputs_before_head() if not self._passes_input_on(tap)]
        end_at_depth: dict[int, Tap] = {}
        for tap in outputs:
            tensor = self.taps[tap]
            if depth := self._bottlenecks.get(tensor.name):
                end_so_far = end_at_depth.get(depth, tap)
                if self.taps[end_so_far].shape == tensor.shape:
                    end_at_depth[depth] = tap
        ends = list(end_at_depth.values())
        weighted = [tap for tap in outputs if tap.layer in self._weighted_layers]
        # Branches that run side by side from the input to the head have no ends in common.
        has_blocks = len(ends) >= min(2, len(weighted))
        return evenly(ends if has_blocks else weighted, MAX_BLOCKS)

    def _passes_input_on(self, output: Tap) -> bool:
        """Whether a layer returns the very tensor that it got, as an empty shortcut does."""
        given = self.taps.get(output._replace(side="input"))
        return given is not None and given.name == self.taps[output].name

    def _outputs_before_head(self) -> list[Tap]:
        after_head = outputs_of(self.flow.after(self.taps[self.head_input].name) if self.head_input else [])
        return [
            tap for tap, tensor in self.taps.items() if tap.side == "output" and tensor.name not in after_head
        ]

    def _find_head_input(self, n_scores: int) -> Tap | None:
        """The input of the last weighted layer, if that layer scores the classes.

        Otherwise the head's weights belong to no layer, or are no matrix. Its input is then the last bottleneck
        that is not as wide as the scores, and no larger than the last weighted layer's output.
        """
        last_input = None
        max_size = math.inf
        for tap in reversed(self.taps):
            output = tap._replace(side="output")
            if tap.side == "input" and tap.layer in self._weighted_layers and output in self.taps:
                if self._scores_classes(output, n_scores):
                    return tap
                last_input = tap
                max_size = math.prod(self.taps[output].shape)
                break
        for tap, tensor in reversed(self.taps.items()):
            is_bottleneck = tap.side != "activation" and tensor.name in self._bottlenecks
            if is_bottleneck and self.pooled(tap).width != n_scores and math.prod(tensor.shape) <= max_size:
                return tap
        return last_input

    def _scores_classes(self, output: Tap, n_scores: int) -> bool:
        """Whether a layer's output is the class scores, one score for two classes, or scores to select from."""
        width = self.pooled(output).width
        if width == n_scores or (width == 1 and n_scores == 2):
            return True
        tail = self.flow.after(self.taps[output].name)
        return any_is_a(tail, SELECTING) and not any_is_a(tail, WEIGHTED_OR_SUM)

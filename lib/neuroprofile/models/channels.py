"""Telling whether each tensor of a probe call has its channels first or last, so that it can be pooled.

Convolutions and pooling layers state their data format. Any other tensor, such as a ReLU's, inherits the format of
the tensor that it was made from, unless a transposition or a reshape on the way shows that it has changed.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from neuroprofile.models.dataflow import RESHAPING, TRANSPOSING, Dataflow
from neuroprofile.models.probe import ProbedTensor, Shape


class _Ancestor(NamedTuple):
    """The last probed tensor on the way to some point, and how many transpositions and reshapes have followed it."""

    shape: Shape
    channels_first: bool
    transposes: int = 0
    reshapes: int = 0


def channels_first_of(tensors: Iterable[ProbedTensor], flow: Dataflow, default: bool) -> dict[Hashable, bool]:
    """Whether each tensor has its channels first, by its name. `default` is the framework's usual format."""
    # One layer's output is the next one's input, and only one of the two may state a format.
    probed: dict[Hashable, ProbedTensor] = {}
    for tensor in tensors:
        if tensor.name not in probed or tensor.channels_first is not None:
            probed[tensor.name] = tensor
    stated = [tensor.channels_first for tensor in probed.values() if tensor.channels_first is not None]
    may_be_first = default or any(stated)
    ancestors: dict[Hashable, _Ancestor] = {}

    def record(name: Hashable, ancestor: _Ancestor) -> None:
        if tensor := probed.get(name):
            channels_first = tensor.channels_first
            if channels_first is None:
                channels_first = _inferred(tensor.shape, ancestor, may_be_first)
            ancestor = _Ancestor(tensor.shape, channels_first)
        ancestors[name] = ancestor

    record(flow.input, _Ancestor(shape=(), channels_first=stated[0] if stated else default))
    for operation in flow.operations:
        # Of several inputs, the least rearranged one is the best guide, and then the one with the most axes.
        candidates = (ancestors[name] for name in operation.inputs)
        nearest = min(candidates, key=lambda each: (each.transposes + each.reshapes, -len(each.shape)))
        nearest = nearest._replace(
            transposes=nearest.transposes + operation.is_a(TRANSPOSING),
            reshapes=nearest.reshapes + operation.is_a(RESHAPING),
        )
        for name in operation.outputs:
            record(name, nearest)
    return {name: ancestors[name].channels_first for name in probed}


def _inferred(shape: Shape, ancestor: _Ancestor, may_be_first: bool) -> bool:
    """Whether a tensor of this shape has its channels first. `may_be_first` is whether any in the model might."""
    old_shape, was_first, transposes, reshapes = ancestor
    if len(shape) == len(old_shape):
        # The old shape, with its channels moved to the other end.
        moved = old_shape[1:] + old_shape[:1] if was_first else old_shape[-1:] + old_shape[:-1]
        # If all sizes are equal, the shape shows nothing, and two transpositions are taken to cancel out.
        if transposes and shape == moved and (shape != old_shape or transposes % 2):
            return not was_first
        if shape == old_shape or not (transposes or reshapes):
            return was_first
    if len(shape) != 3:
        # Positions that were only flattened stay behind the channels. Tokens come before their features.
        return len(shape) > 1 and was_first and not transposes and shape[:1] == old_shape[:1]
    # Feature maps are usually square, so two equal sizes are taken for the height and the width.
    starts_square = shape[0] == shape[1]
    ends_square = shape[1] == shape[2]
    return ends_square if may_be_first and starts_square != ends_square else was_first

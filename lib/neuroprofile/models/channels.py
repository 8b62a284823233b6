"""Which end of each tensor counts its channels."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from neuroprofile.models.flow import RESHAPING, TRANSPOSING, Flow
from neuroprofile.models.survey import Seen, Shape


class _Known(NamedTuple):
    """The last tensor that was seen on the way here, and what has been done to it since."""

    shape: Shape
    first: bool
    transposes: int = 0
    reshapes: int = 0


def channels_first(tensors: Iterable[Seen], flow: Flow, habit: bool) -> dict[Hashable, bool]:
    """A tensor whose layer does not say, such as a ReLU's, is as the one that it was made from."""
    seen: dict[Hashable, Seen] = {}
    for each in tensors:
        if each.tensor not in seen or each.channels_first is not None:
            seen[each.tensor] = each
    stated = [each.channels_first for each in seen.values() if each.channels_first is not None]
    either = habit or any(stated)
    known: dict[Hashable, _Known] = {}

    def settle(tensor: Hashable, before: _Known) -> None:
        if own := seen.get(tensor):
            first = (
                _following(own.shape, before, either) if own.channels_first is None else own.channels_first
            )
            before = _Known(own.shape, first)
        known[tensor] = before

    settle(flow.image, _Known((), [*stated, habit][0]))
    for operation in flow.operations:
        parents = (known[tensor] for tensor in operation.inputs)
        nearest = min(parents, key=lambda each: (each.transposes + each.reshapes, -len(each.shape)))
        moved = nearest._replace(
            transposes=nearest.transposes + operation.is_a(TRANSPOSING),
            reshapes=nearest.reshapes + operation.is_a(RESHAPING),
        )
        for tensor in operation.outputs:
            settle(tensor, moved)
    return {tensor: known[tensor].first for tensor in seen}


def _following(shape: Shape, before: _Known, either: bool) -> bool:
    """Without `either`, no layer of the model has its channels first."""
    old, first = before.shape, before.first
    if len(shape) == len(old):
        turned = (*old[1:], *old[:1]) if first else (*old[-1:], *old[:-1])
        if before.transposes and shape == turned and (shape != old or before.transposes % 2):
            return not first
        if shape == old or not (before.transposes or before.reshapes):
            return first
    if len(shape) != 3:
        # Positions that were only flattened stay behind the channels. Tokens come before their features.
        return len(shape) > 1 and first and not before.transposes and shape[:1] == old[:1]
    squares = shape[0] == shape[1], shape[1] == shape[2]
    return squares[1] if either and sum(squares) == 1 else first

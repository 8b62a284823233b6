"""Finding, in a survey, the output that classifies, the head, the logits and each tensor's channel axis."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import dropwhile, takewhile
from typing import NamedTuple

import numpy as np

from neuroprofile.arrays import evenly
from neuroprofile.display import listed
from neuroprofile.models.base import FINALS, PooledTap, ScoreOutput, agree
from neuroprofile.models.probe import (
    WEIGHTED,
    Operation,
    ProbeCall,
    ProbedTensor,
    Shape,
    Tap,
    downstream,
    is_matrix,
)

MOST_BLOCKS = 6
# Kinds of operation, for `Operation.is_a`. A nested function could hold anything.
SQUASHING = r"sigmoid|logistic|softmax|expit|^exp$|ndtr|partitionedcall|pyfunc"
BOUNDING = r"tanh|erf|atan|softsign|relu6|clip|clamp|^minimum$"  # to 0..1 only if rescaled afterwards
ACTIVATING = r"elu|silu|swish|mish|tanh|sigmoid|logistic|softplus|^(reduce|a)?max$|maxpool"
SELECTING = r"slice|gather|getitem|^index|narrow"
RESCALING = r"^(r|i|real|true|rtrue|itrue|qlinear)?(mul|multiply|div|divide|add|addv2|sub|mean)$|avg|average"
TRANSPOSING = r"^transpose$|permute|^move(axis|dim)|^swap|^mt$"
RESHAPING = r"reshape|^view|flatten"
DECIDING = r"argmax|topk|greater|less|^[gl][te]$|round|^sign$"
_WEIGHING = f"{WEIGHTED}|sum$"  # a head may be written as a sum of products
_GIVE_LOGITS = "Make it return its logits or its probabilities."


class Dataflow:
    """The `operations` and `tensors` on some path from the image to the output."""

    def __init__(self, operations: Iterable[Operation], image: Hashable, output: Hashable) -> None:
        self.image, self.tensors = image, {output}
        self.operations: list[Operation] = []
        for operation in reversed(downstream(operations, image)):
            if not self.tensors.isdisjoint(operation.outputs):
                self.operations.append(operation)
                self.tensors.update(operation.inputs)
        self.operations.reverse()

    def after(self, tensor: Hashable) -> list[Operation]:
        return downstream(self.operations, tensor)

    def is_ranked(self) -> bool:
        """Whether the output has only the top scores, in order."""
        last = takewhile(lambda each: not each.is_a(f"{_WEIGHING}|mean|pool"), reversed(self.operations))
        return any(each.is_a("topk|sort") for each in last)

    def narrows(self) -> dict[Hashable, int]:
        """The tensors that no path goes round, each with the number of weighted operations before it."""
        last_use = {tensor: place for place, each in enumerate(self.operations) for tensor in each.inputs}
        waiting, depth, found = {self.image}, 0, {self.image: 0}
        for place, operation in enumerate(self.operations):
            waiting = {tensor for tensor in waiting if last_use.get(tensor, place + 1) > place}
            waiting |= self.tensors.intersection(operation.outputs)
            depth += operation.is_a(WEIGHTED)
            if len(waiting) == 1:
                found.setdefault(next(iter(waiting)), depth)
        return found


class Architecture:
    """`taps` are those that lead to `output`. `habit` is whether the framework usually has channels first."""

    def __init__(self, survey: ProbeCall, output: ProbedTensor, habit: bool) -> None:
        self.flow = Dataflow(survey.operations, survey.image, output.tensor)
        if survey.image not in self.flow.tensors:
            found = "The model's output does not follow from the image by its framework's own operations"
            remedy = "Give it a trace method that returns a neuroprofile.Trace."
            raise ValueError(f"{found}, so it cannot be traced. {remedy}")
        self.taps = {tap: seen for tap, seen in survey.taps.items() if seen.tensor in self.flow.tensors}
        self._weighted, self._narrows = survey.weighted, self.flow.narrows()
        self._first = _channels_first(self.taps.values(), self.flow, habit)
        self._called = [tap for tap in survey.taps if tap.side == "output"]
        self._calls = Counter(tap.layer for tap in self._called)
        self.head = self._head(output.values.shape[1])

    def spot(self, tap: Tap) -> PooledTap:
        shape = self.taps[tap].shape
        positions = range(2, len(shape) + 1) if self._first[self.taps[tap].tensor] else range(1, len(shape))
        return PooledTap(tap, shape, tuple(positions), self.width(tap))

    def width(self, tap: Tap) -> int:
        return (self.taps[tap].shape or (1,))[0 if self._first[self.taps[tap].tensor] else -1]

    def name(self, tap: Tap) -> str:
        return f"{tap.layer}#{tap.call + 1}" if self._calls[tap.layer] > 1 else tap.layer

    def output_of(self, name: str) -> Tap:
        """A layer that is called several times is read at its last call, or as "relu#2" at its second."""
        called = [tap for tap in self._called if name in (tap.layer, self.name(tap))]
        if not called:
            raise ValueError(f"The layer {name!r} is never called, or gives several tensors. Choose another.")
        if not (leading := [tap for tap in called if tap in self.taps]):
            raise ValueError(f"The layer {name!r} does not feed the model's output. Choose one that does.")
        return leading[-1]

    def feeding_head(self, names: list[str]) -> Tap:
        """`head`, if nothing that we cannot read stands between it and the operation that scores the classes."""
        problem = "No layer of the model is seen to feed its head."
        if self.head:
            rest = self.flow.after(self.taps[self.head].tensor)
            before = takewhile(lambda each: not each.is_a(_WEIGHING), rest)
            between = [each for each in before if each.is_a(ACTIVATING)]
            between += [each for each in rest if each.is_a(WEIGHTED)][:-1]
            if self.head.side != "output" or not between:
                return self.head
            problem = f"No layer is the head, and {between[0].kind} follows the last, {self.head.layer!r}."
        remedy = "Make the head a layer, or name the layer to profile, with --layer (in Python, layer=)"
        raise ValueError(f"{problem} {remedy}, from: {', '.join(names) or 'none'}.")

    def hidden_layers(self) -> list[str]:
        """The weighted layers before the head."""
        outputs = (tap.layer for tap in self._before_head() if tap.side == "output")
        return [layer for layer in dict.fromkeys(outputs) if layer in self._weighted]

    def block_ends(self) -> list[Tap]:
        """After each weighted layer or residual block, the last tensor before its shape changes."""
        # A layer may give what it got, as an empty shortcut does.
        got = {t._replace(side="output"): seen.tensor for t, seen in self.taps.items() if t.side == "input"}
        outputs = [t for t in self._before_head() if t.side == "output" and got.get(t) != self.taps[t].tensor]
        ends: dict[int, Tap] = {}
        for tap in outputs:
            depth = self._narrows.get(self.taps[tap].tensor, 0)
            if depth and self.taps[ends.get(depth, tap)].shape == self.taps[tap].shape:
                ends[depth] = tap
        # Branches that run side by side from input to head have no ends in common.
        singles = [tap for tap in outputs if tap.layer in self._weighted]
        return evenly(list(ends.values()) if len(ends) >= min(2, len(singles)) else singles, MOST_BLOCKS)

    def _before_head(self) -> list[Tap]:
        rest = self.flow.after(self.taps[self.head].tensor) if self.head else []
        beyond = {tensor for operation in rest for tensor in operation.outputs}
        return [tap for tap, seen in self.taps.items() if seen.tensor not in beyond]

    def _head(self, count: int) -> Tap | None:
        """What feeds the last weighted layer, if that layer scores the classes."""
        inputs = [tap for tap in self.taps if tap.side == "input" and tap.layer in self._weighted]
        last = next((tap for tap in reversed(inputs) if tap._replace(side="output") in self.taps), None)
        if last and self._scores_classes(result := last._replace(side="output"), count):
            return last
        # The head's weights belong to no layer, or are no matrix. It is fed by the last tensor of another width.
        most = math.prod(self.taps[result].shape) if last else math.inf
        for tap, seen in reversed(self.taps.items()):
            is_narrow = tap.side != "activation" and seen.tensor in self._narrows
            if is_narrow and self.width(tap) != count and math.prod(seen.shape) <= most:
                return tap
        return last

    def _scores_classes(self, result: Tap, count: int) -> bool:
        if self.width(result) == count or (self.width(result), count) == (1, 2):
            return True
        rest = self.flow.after(self.taps[result].tensor)  # which may keep only some of the classes
        return any(each.is_a(SELECTING) for each in rest) and not any(each.is_a(_WEIGHING) for each in rest)


def classifying_output(survey: ProbeCall, *, first_will_do: bool = False) -> str:
    """Of several, the one named logits. Else the first that no other is computed from, if it is the deepest."""
    outputs, titles = survey.outputs, {name: survey.titles.get(name, name) for name in survey.outputs}
    flows = {name: Dataflow(survey.operations, survey.image, seen.tensor) for name, seen in outputs.items()}

    if not (names := [n for n in outputs if not is_matrix(outputs[n].shape) and not flows[n].is_ranked()]):
        shapes = " and ".join(f"{x.shape}{', ranked' * flows[n].is_ranked()}" for n, x in outputs.items())
        gives = f"an output of shape {shapes}" if shapes else "no floating-point output"
        raise ValueError(f"The model gives {gives} for an image. It must give one score per class.")
    names = [name for name in names if titles[name] == "logits"] or names
    names = [name for name in names if outputs[name].values.shape[1] > 1] or names  # not a confidence
    names = [name for name in names if "aux" not in titles[name].lower()] or names
    behind = {tensor for name in names for tensor in flows[name].tensors - {outputs[name].tensor}}
    last = [name for name in names if outputs[name].tensor not in behind]
    heads = {name: [tuple(x.outputs) for x in flows[name].operations if x.is_a(WEIGHTED)] for name in last}
    for name in () if first_will_do else last[1:]:
        is_rival = len(heads[name]) >= len(heads[last[0]]) and heads[name] != heads[last[0]]
        if is_rival or outputs[name].values.shape != outputs[last[0]].values.shape:
            found = f"It is not clear which classifies, of the model's outputs {listed(titles.values())}."
            raise ValueError(f"{found} Return that one alone, or name it logits.")
    return last[0]


def read_scores(
    name: str, output: ProbedTensor, head: ProbedTensor, taps: dict[Tap, ProbedTensor], flow: Dataflow
) -> ScoreOutput:
    """`head` is the tensor that feeds the output layer, and `taps` are those on the way to `output`."""
    own, tail = output.values.astype(np.float64), flow.after(head.tensor)
    rounding = max(seen.rounding for seen in (output, *taps.values()))
    in_tail = {tensor for operation in tail for tensor in operation.outputs}
    for tap, seen in reversed(taps.items()):
        fits = seen.tensor in in_tail and seen.values.shape == own.shape
        if fits and _only_squash(flow.after(seen.tensor)):
            for final in FINALS if own.shape[1] > 1 else ["sigmoid"]:
                if agree(FINALS[final](seen.values.astype(np.float64)), own, rounding):
                    return ScoreOutput(name, own.shape[1], final, tap, rounding)
    return ScoreOutput(name, own.shape[1], _final_by_values(own, tail, rounding), None, rounding)


def _only_squash(operations: list[Operation]) -> bool:
    """A temperature does not show in saturated outputs, so values alone cannot rule one out."""
    rescaled = any(each.is_a(RESCALING) and len(each.inputs) == 1 for each in operations)
    return not rescaled and any(each.is_a(SQUASHING) for each in operations)


def _final_by_values(own: np.ndarray, tail: list[Operation], rounding: float) -> str | None:
    if not len(own := own[np.isfinite(own).all(axis=1)]):
        raise ValueError("The model gives NaN or infinity for noise on 0..1, 0..255 and -1..1. Mend it.")
    if any(each.is_a(DECIDING) for each in tail) and (own == own.round()).all():
        raise ValueError(f"The model gives decisions, not scores. {_GIVE_LOGITS}")
    bounded = dropwhile(lambda each: not each.is_a(BOUNDING), tail)
    squashed = any(each.is_a(SQUASHING) for each in tail) or any(each.is_a(RESCALING) for each in bounded)
    sums = own.sum(axis=1, keepdims=True)
    if own.shape[1] > 1 and own.min() >= 0:
        if agree(sums, np.ones_like(sums), rounding):
            return "softmax"
        if any(each.is_a("softmax") for each in tail) and agree(sums, sums[::-1], rounding):
            raise ValueError(f"The model gives probabilities that sum to {sums[0, 0]:.3g}. {_GIVE_LOGITS}")
    return "sigmoid" if squashed and own.min() >= 0 and own.max() <= 1 else None


class _Known(NamedTuple):
    """The last tensor that was seen on the way here, and what has been done to it since."""

    shape: Shape
    first: bool
    transposes: int = 0
    reshapes: int = 0


def _channels_first(tensors: Iterable[ProbedTensor], flow: Dataflow, habit: bool) -> dict[Hashable, bool]:
    """A tensor whose layer does not say, such as a ReLU's, is as the one that it was made from."""
    seen: dict[Hashable, ProbedTensor] = {}
    for each in tensors:
        if each.tensor not in seen or each.channels_first is not None:
            seen[each.tensor] = each
    stated = [each.channels_first for each in seen.values() if each.channels_first is not None]
    either = habit or any(stated)
    known: dict[Hashable, _Known] = {}

    def settle(tensor: Hashable, before: _Known) -> None:
        if own := seen.get(tensor):
            said = own.channels_first
            before = _Known(own.shape, _following(own.shape, before, either) if said is None else said)
        known[tensor] = before

    settle(flow.image, _Known((), [*stated, habit][0]))
    for operation in flow.operations:
        parents = (known[tensor] for tensor in operation.inputs)
        nearest = min(parents, key=lambda each: (each.transposes + each.reshapes, -len(each.shape)))
        transposes = nearest.transposes + operation.is_a(TRANSPOSING)
        moved = nearest._replace(transposes=transposes, reshapes=nearest.reshapes + operation.is_a(RESHAPING))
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

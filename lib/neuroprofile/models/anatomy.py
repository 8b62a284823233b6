"""Finding a model's head and the ends of its blocks, from one survey."""

import math
from collections import Counter
from itertools import takewhile

from neuroprofile.arrays import evenly
from neuroprofile.models.channels import channels_first
from neuroprofile.models.flow import ACTIVATING, SELECTING, WEIGHTED, Flow
from neuroprofile.models.survey import Seen, Survey, Tap

MOST_BLOCKS = 6
_WEIGHING = f"{WEIGHTED}|sum$"  # a head may be written as a sum of products


class Anatomy:
    """`taps` are those that lead to `output`. `habit` is whether the framework usually has channels first."""

    def __init__(self, survey: Survey, output: Seen, habit: bool) -> None:
        self.flow = Flow(survey.operations, survey.image, output.tensor)
        if survey.image not in self.flow.tensors:
            raise ValueError(
                "The model's output does not follow from the image by its framework's own operations, so it "
                "cannot be traced. Give it a trace method that returns a neuroprofile.Trace."
            )
        self.taps = {tap: seen for tap, seen in survey.taps.items() if seen.tensor in self.flow.tensors}
        self._weighted, self._narrows = survey.weighted, self.flow.narrows()
        first = channels_first(self.taps.values(), self.flow, habit)
        self._first = {tap: first[seen.tensor] for tap, seen in self.taps.items()}
        self._called = [tap for tap in survey.taps if tap.side == "output"]
        self._calls = Counter(tap.layer for tap in self._called)
        self.head = self._head(output.values.shape[1])

    def axes(self, tap: Tap) -> tuple[int, ...]:
        """The axes of a batch that count positions or tokens."""
        rank = len(self.taps[tap].shape) + 1
        return tuple(range(2, rank) if self._first[tap] else range(1, rank - 1))

    def width(self, tap: Tap) -> int:
        return (self.taps[tap].shape or (1,))[0 if self._first[tap] else -1]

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

    def feeding_head(self) -> Tap:
        """`head`, if nothing that we cannot read stands between it and the operation that scores the classes."""
        if self.head is None:
            raise ValueError("No layer of the model is seen to feed its head.")
        if self.head.side == "output":
            rest = self.flow.after(self.taps[self.head].tensor)
            before = takewhile(lambda each: not each.is_a(_WEIGHING), rest)
            between = [each for each in before if each.is_a(ACTIVATING)]
            if between := between or [each for each in rest if each.is_a(WEIGHTED)][:-1]:
                raise ValueError(
                    f"What feeds the model's head cannot be read: the head is no layer, and {between[0].kind} "
                    f"follows the last one, {self.head.layer!r}."
                )
        return self.head

    def hidden_layers(self) -> list[str]:
        """The weighted layers before the head."""
        outputs = (tap.layer for tap in self._before_head() if tap.side == "output")
        return [layer for layer in dict.fromkeys(outputs) if layer in self._weighted]

    def block_ends(self) -> list[Tap]:
        """After each weighted layer or residual block, the last tensor before its shape changes."""
        outputs = [tap for tap in self._before_head() if tap.side == "output" and not self._passes_on(tap)]
        ends: dict[int, Tap] = {}
        for tap in outputs:
            depth = self._narrows.get(self.taps[tap].tensor, 0)
            if depth and self.taps[ends.get(depth, tap)].shape == self.taps[tap].shape:
                ends[depth] = tap
        # Branches that run side by side from input to head have no ends in common.
        singles = [tap for tap in outputs if tap.layer in self._weighted]
        return evenly(list(ends.values()) if len(ends) >= min(2, len(singles)) else singles, MOST_BLOCKS)

    def _passes_on(self, output: Tap) -> bool:
        """Whether the layer gives what it got, as an empty shortcut does."""
        given = self.taps.get(output._replace(side="input"))
        return given is not None and given.tensor == self.taps[output].tensor

    def _before_head(self) -> list[Tap]:
        if self.head is None:
            return list(self.taps)
        beyond = {t for operation in self.flow.after(self.taps[self.head].tensor) for t in operation.outputs}
        return [tap for tap, seen in self.taps.items() if seen.tensor not in beyond]

    def _head(self, count: int) -> Tap | None:
        """What feeds the last weighted layer, if that layer scores the classes."""
        inputs = [tap for tap in self.taps if tap.side == "input" and tap.layer in self._weighted]
        results = {tap: tap._replace(side="output") for tap in inputs}
        last = next((tap for tap in reversed(inputs) if results[tap] in self.taps), None)
        if last and self._scores_classes(results[last], count):
            return last
        # The head's weights belong to no layer, or are no matrix. It is fed by the last tensor of another width.
        most = math.prod(self.taps[results[last]].shape) if last else math.inf
        feeding = (
            tap
            for tap, seen in reversed(self.taps.items())
            if seen.tensor in self._narrows and self.width(tap) != count and math.prod(seen.shape) <= most
        )
        return next((tap for tap in feeding if tap.side != "activation"), last)

    def _scores_classes(self, result: Tap, count: int) -> bool:
        if self.width(result) == count or (self.width(result), count) == (1, 2):
            return True
        rest = self.flow.after(self.taps[result].tensor)  # which may keep only some of the classes
        return any(each.is_a(SELECTING) for each in rest) and not any(each.is_a(_WEIGHING) for each in rest)

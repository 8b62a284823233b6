"""Which output of a model classifies, what its numbers are, and how to get logits from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np
from scipy.special import expit, log_softmax, softmax

from neuroprofile.models.flow import BOUNDING, DECIDING, RESCALING, SQUASHING, Flow, Operation
from neuroprofile.models.survey import Seen, Survey, Tap

_FINALS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": partial(softmax, axis=1),
    "log_softmax": partial(log_softmax, axis=1),
    "sigmoid": expit,
}
_TINY = float(np.finfo(np.float32).tiny)
_GIVE_LOGITS = "Make it return its logits or its probabilities."


@dataclass(frozen=True)
class Scores:
    """The model's output `name` has `count` numbers, which came out of the activation `final`, if any.

    `before` is where that activation's input can be read. Without it, logits are worked back from the output.
    """

    name: str
    count: int
    final: str | None
    before: Tap | None
    rounding: float

    @property
    def are_probabilities(self) -> bool:
        return self.final in ("softmax", "sigmoid")

    def logits(self, scores: Any, xp: Any) -> Any:
        """(n, classes) from the values at `before`, or else from the output. `xp` is NumPy, or a module like it."""
        scores = xp.reshape(scores, (-1, self.count))
        if self.before or not self.are_probabilities:
            return xp.concatenate([xp.zeros_like(scores), scores], axis=1) if self.count == 1 else scores
        yes, no = (xp.log(xp.clip(chance, _TINY, 1.0)) for chance in (scores, 1 - scores))
        if self.count == 1:
            return xp.concatenate([no, yes], axis=1)
        return yes - no if self.final == "sigmoid" else yes

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        """What the model must have given, if `logits` are right."""
        logits = logits.astype(np.float64)
        logits = logits[:, 1:] - logits[:, :1] if self.count == 1 else logits
        return _FINALS[self.final](logits) if self.final else logits

    def caveat(self) -> str | None:
        if self.final != "sigmoid" or self.count == 1:
            return None
        return (
            "The model gives one sigmoid for each class. The largest is read as its prediction. Probabilities "
            "and confidence are the softmax of the sigmoids' inputs, which sums to 1, and not the model's own."
        )


def agree(ours: np.ndarray, own: np.ndarray, rounding: float) -> bool:
    """Rows in which the model itself overflowed say nothing."""
    rows = np.isfinite(own).all(axis=1)
    return np.allclose(ours[rows], own[rows], rtol=1e-4 + 15 * rounding, atol=1e-5 + rounding)


def classifying_output(survey: Survey) -> str:
    """Of several, the one named logits; else one that no other is computed from, as logits are from features."""
    outputs = survey.outputs
    flat = {name: seen for name, seen in outputs.items() if not seen.has_positions}
    if not flat:
        shapes = " and ".join(str(seen.shape) for seen in outputs.values())
        gives = f"an output of shape {shapes}" if shapes else "no floating-point output"
        raise ValueError(f"The model gives {gives} for an image. It must give one score per class.")
    if "logits" in flat:
        return "logits"
    flat = {name: seen for name, seen in flat.items() if seen.values.shape[1] > 1} or flat  # not a confidence
    behind = {
        tensor
        for seen in flat.values()
        for tensor in Flow(survey.operations, survey.image, seen.tensor).tensors - {seen.tensor}
    }
    last = [name for name, seen in flat.items() if seen.tensor not in behind]
    if len({flat[name].values.shape for name in last}) > 1:
        raise ValueError(
            f"The model has {len(outputs)} outputs ({', '.join(outputs)}), and it is not clear which classifies. "
            "Return that one alone, or name it logits."
        )
    return last[0]


def read_scores(name: str, output: Seen, head: Seen, taps: dict[Tap, Seen], flow: Flow) -> Scores:
    """`head` is the tensor that feeds the output layer, and `taps` are those on the way to `output`."""
    own, tail = output.values.astype(np.float64), flow.after(head.tensor)
    rounding = max(seen.rounding for seen in (output, *taps.values()))
    found = partial(Scores, name, own.shape[1], rounding=rounding)
    in_tail = {tensor for operation in tail for tensor in operation.outputs}
    for tap, seen in reversed(taps.items()):
        if (
            seen.tensor in in_tail
            and seen.values.shape == own.shape
            and _only_squash(flow.after(seen.tensor))
        ):
            for final in _FINALS if own.shape[1] > 1 else ["sigmoid"]:
                if agree(_FINALS[final](seen.values.astype(np.float64)), own, rounding):
                    return found(final, tap)
    return found(_final_by_values(own[np.isfinite(own).all(axis=1)], tail, rounding), None)


def _only_squash(operations: list[Operation]) -> bool:
    """A temperature does not show in saturated outputs, so values alone cannot rule one out."""
    rescaled = any(each.is_a(RESCALING) and len(each.inputs) == 1 for each in operations)
    return not rescaled and any(each.is_a(SQUASHING) for each in operations)


def _final_by_values(own: np.ndarray, tail: list[Operation], rounding: float) -> str | None:
    if not len(own):
        raise ValueError(
            "The model gives NaN or infinity for noise on 0..1, on 0..255 and on -1..1. Mend it."
        )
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

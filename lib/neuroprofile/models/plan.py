"""The plan by which a model is read: how it takes its input, where it is tapped, and how its scores give logits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_softmax, softmax

from neuroprofile.models.probe import Shape, Tap

# The activations that a classifier may end in, on (inputs, classes).
FINAL_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": partial(softmax, axis=1),
    "log_softmax": partial(log_softmax, axis=1),
    "sigmoid": expit,
}
MIN_PROBABILITY = float(np.finfo(np.float32).tiny)  # keeps the logarithm of a saturated output finite


class InputLayout(NamedTuple):
    """The `shape` in which a model takes one input, and whether the channels are first moved to the front."""

    shape: Shape
    channels_moved: bool = False

    def arranged(self, batch: Any, xp: Any) -> Any:
        """A channels-last batch in this layout. `xp` is NumPy, or the like module for the batch's type."""
        if self.channels_moved:
            batch = xp.moveaxis(batch, 3, 1)
        return xp.reshape(batch, (-1, *self.shape))


class ScoreOutput(NamedTuple):
    """The model's output that holds the class scores.

    Attributes:
        name: its key in `ProbeCall.outputs`.
        width: the scores for each input. A single score stands for two classes.
        activation: which of `FINAL_ACTIVATIONS` gave the scores, or None if they are logits.
        logits_tap: where that activation's input can be read. Without it, the activation has to be inverted.
        rounding: the largest `rounding_error` on the way to the output.
    """

    name: str
    width: int
    activation: str | None
    logits_tap: Tap | None
    rounding: float

    @property
    def needs_inverting(self) -> bool:
        """Whether only probabilities can be read. Log-probabilities serve as logits as they are."""
        return not self.logits_tap and self.activation in ("softmax", "sigmoid")

    def logits(self, values: Any, xp: Any) -> Any:
        """(inputs, classes), from the values at `logits_tap`, or else from the output. `xp` is NumPy, or like it.

        A single logit z becomes [0, z]. A softmax is inverted by log p, and a sigmoid by log p - log(1 - p).
        """
        values = xp.reshape(values, (-1, self.width))
        if not self.needs_inverting:
            return xp.concatenate([xp.zeros_like(values), values], axis=1) if self.width == 1 else values
        log_p = xp.log(xp.clip(values, MIN_PROBABILITY, 1.0))
        log_not_p = xp.log(xp.clip(1 - values, MIN_PROBABILITY, 1.0))
        if self.width == 1:
            return xp.concatenate([log_not_p, log_p], axis=1)
        return log_p - log_not_p if self.activation == "sigmoid" else log_p


class PooledTap(NamedTuple):
    """A tap, and how its tensor is pooled to one value for each channel.

    Attributes:
        tap: where the tensor is read.
        shape: the tensor's, without the batch axis.
        axes: those of positions or tokens, which are averaged over, counting the batch axis as 0. A vector has none.
        width: the number of channels.
    """

    tap: Tap
    shape: Shape
    axes: tuple[int, ...]
    width: int


class TapPlan(NamedTuple):
    """Where a model is read, for inputs of one shape.

    Attributes:
        input_shape: of one input as it reaches the backend, with any channels last.
        layout: in which the model takes that input.
        profile: the activations that a trace holds.
        scores: the output, and how to get logits from it.
        layers: the further layers to summarise, by name.
    """

    input_shape: Shape
    layout: InputLayout
    profile: PooledTap
    scores: ScoreOutput
    layers: dict[str, PooledTap]

    @property
    def pooled(self) -> list[PooledTap]:
        return [self.profile, *self.layers.values()]

    @property
    def taps(self) -> set[Tap]:
        taps = {each.tap for each in self.pooled}
        if self.scores.logits_tap:
            taps.add(self.scores.logits_tap)
        return taps


class Readout(NamedTuple):
    """What was read from one batch, as arrays or as tensors that NumPy can convert.

    Attributes:
        profile: (inputs, channels).
        logits: (inputs, classes).
        output: the model's own scores.
        layers: a `pooling.summarised` array for each of the plan's layers.
    """

    profile: Any
    logits: Any
    output: Any
    layers: list[Any]


def agree(ours: np.ndarray, own: np.ndarray, rounding: float) -> bool:
    """Whether our scores (inputs, classes) match the model's `own`, leaving out the rows where it overflowed.

    The tolerances were chosen by trial. They widen with the model's `rounding_error`.
    """
    finite = np.isfinite(own).all(axis=1)
    own = own[finite]
    tolerance = 1e-5 + rounding + (1e-4 + 15 * rounding) * abs(own)
    # np.allclose takes several times as long, and this runs on every batch.
    return bool((abs(ours[finite] - own) <= tolerance).all())

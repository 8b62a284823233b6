"""What one watched call of a model shows, in terms that suit every framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import expit, log_softmax, softmax

from neuroprofile.arrays import compiled
from neuroprofile.data.arrays import MAX_CHANNELS
from neuroprofile.models.flow import Operation
from neuroprofile.models.preprocess import Preprocess

Shape = tuple[int, ...]
_MOST_VALUES = 2**15  # kept for each image, of a tensor that has positions


class Tap(NamedTuple):
    """A layer's "input", its "output" or the tensor before its "activation", on its nth call."""

    layer: str
    side: str
    call: int = 0


class Seen(NamedTuple):
    """A tensor with a row for each image. `shape` is one image's, and `values` are flat.

    `rounding` is 0 at full precision, else about how far a probability may be off. `channels_first` is None
    unless the layer itself says.
    """

    tensor: Hashable
    shape: Shape
    values: np.ndarray
    rounding: float
    channels_first: bool | None

    @classmethod
    def of(
        cls, tensor: Hashable, values: np.ndarray, rounding: float = 0.0, channels_first: bool | None = None
    ) -> Self:
        flat = values.reshape(len(values), -1)
        stride = 1 + flat.shape[1] // _MOST_VALUES if spans_two_axes(values.shape[1:]) else 1
        return cls(tensor, values.shape[1:], flat[:, ::stride].astype(np.float32), rounding, channels_first)

    @property
    def has_positions(self) -> bool:
        return spans_two_axes(self.shape)


HALF_PRECISION = 2e-3


@dataclass(frozen=True)
class Survey:
    """All in the order of the call. `weighted` names the layers that hold a matrix or a kernel."""

    image: Hashable
    operations: list[Operation]
    taps: dict[Tap, Seen]
    outputs: dict[str, Seen]
    weighted: set[str]


def probe_images(image_shape: Shape) -> np.ndarray:
    """Noise on 0..1, on 0..255 and on -1..1, since only one of them may stir the model."""
    first, second, third = np.random.default_rng(0).random((3, *image_shape), np.float32)
    return np.stack([first, 255 * second, 2 * third - 1])


def spans_two_axes(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1


Declared = tuple[int | None, ...]


class ShapeMismatch(ValueError):
    """The model cannot take images of this shape."""


class Layout(NamedTuple):
    shape: Shape
    channels_moved: bool = False

    def arranged(self, batch: Any, xp: Any) -> Any:
        """`xp` is the module with the NumPy-like functions for this kind of array."""
        return xp.reshape(xp.moveaxis(batch, 3, 1) if self.channels_moved else batch, (-1, *self.shape))


def layouts_for(image_shape: Shape, wanted: Declared | None, channels_first: bool) -> list[Layout]:
    """The ways to hand these images to the model, likeliest first. `channels_first` is its framework's habit."""
    size, options = math.prod(image_shape), [Layout(image_shape)]
    if len(image_shape) == 3:
        height, width, channels = image_shape
        move = channels_first and not height <= MAX_CHANNELS < channels  # unless they are first already
        options.insert(0 if move else 1, Layout((channels, height, width), True))
        options += [Layout((size,), move), *[Layout((height, width))] * (channels == 1)]
    elif len(image_shape) == 2:
        options += [Layout((size,)), Layout((*image_shape, 1))]
        options.insert(0 if channels_first else 3, Layout((1, *image_shape)))
    elif wanted and None not in wanted and math.prod(filter(None, wanted)) == size:
        options.append(Layout(tuple(filter(None, wanted))))
    fitting = [layout for layout in options if wanted is None or _fits(layout.shape, wanted)]
    if not fitting:
        raise ShapeMismatch(
            f"The model takes inputs of shape {wanted}, but the images have shape {image_shape}. "
            "Resize or convert the images to match."
        )
    return fitting


def _fits(shape: Shape, wanted: Declared) -> bool:
    return len(shape) == len(wanted) and all(w in (None, s) for s, w in zip(shape, wanted, strict=True))


class Spot(NamedTuple):
    """A tap whose tensor has this `shape` for an image. Averaging a batch over `axes` leaves `width` values."""

    tap: Tap
    shape: Shape
    axes: tuple[int, ...]
    width: int


@dataclass(frozen=True)
class Plan:
    image_shape: Shape
    layout: Layout
    profile: Spot
    scores: Scores
    layers: dict[str, Spot]

    @property
    def taps(self) -> set[Tap]:
        spots = (self.profile, *self.layers.values())
        return {spot.tap for spot in spots} | ({self.scores.before} if self.scores.before else set())


class Readout(NamedTuple):
    """Of one batch, on the host. `output` is the model's own, and `layers` has a summary for each of the plan's."""

    profile: Any
    logits: Any
    output: Any
    layers: list[Any]


# From images and labels, the direction in which each image's cross-entropy rises.
Gradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
TrainingBatches = Iterable[tuple[np.ndarray, np.ndarray]]


class Model(ABC):
    """One framework's network. Batches arrive as float32, channels last and already preprocessed."""

    suffix: ClassVar[str]  # of the file that `save` writes
    native: Any  # the framework's own object
    input_shape: Declared | None = None
    channels_first = False  # the framework's habit
    batch_values = 2**23  # in the largest tensor of a batch
    keeps_buffers = False  # for each size of batch that it meets
    reference: str | None = None  # the name to open it by again, if it cannot be saved
    preprocess: Preprocess | None = None  # if it brings its own
    class_names: list[str] | None = None

    @abstractmethod
    def __init__(self, source: Any, *, trust: bool) -> None:
        """`source` is a path or the framework's object. Without `trust`, no code from a file may run."""

    @abstractmethod
    def layer_names(self) -> list[str]: ...

    @abstractmethod
    def survey(self, images: np.ndarray, layout: Layout) -> Survey:
        """Call the model once, watching everything. Raises `ShapeMismatch` if the call fails."""

    @abstractmethod
    def reader(self, plan: Plan) -> Callable[[np.ndarray], Readout]: ...

    @abstractmethod
    def weights(self) -> Iterable[tuple[str, np.ndarray]]: ...

    @abstractmethod
    def structure(self) -> Any:
        """What besides the weights decides its answers, as JSON that outlasts the framework's version."""

    def glance(self) -> Any:
        """A few values that are quick to read, and that training the model in place would change."""
        return None

    def save(self, path: Path) -> None:
        raise NotImplementedError("A model with a reference is not saved.")

    def use_gpu(self) -> None:  # noqa: B027
        """Move a model that is ours to move, if its framework does not do so unasked."""

    def facts(self) -> dict[str, str]:
        """What a notebook shows of the model."""
        return {"model": type(self.native).__name__}

    def logits_function(self, plan: Plan) -> Callable[..., Any]:
        raise ValueError("Only a Keras model has a logits function.")

    def gradient(self, plan: Plan) -> Gradient | None:
        """None if no gradient reaches the images. The attacks are then left out."""
        return None

    def can_fine_tune(self, plan: Plan) -> bool:
        return False

    def fine_tuned(self, plan: Plan, batches: TrainingBatches, *, steps: int, seed: int) -> Self:
        """A trained copy."""
        raise ValueError("Only a Keras model can be fine-tuned.")


_ROW_VALUES = 128


def summarised(values: np.ndarray, spot: Spot) -> np.ndarray:
    """A tensor without positions is its own summary. NumPy's mean and std would cost half a forward pass."""
    if not spot.axes:
        return values.reshape(len(values), -1).astype(np.float32)
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    summary = np.empty((len(values), 2, spot.width), np.float32)
    channels_last = values if 1 in spot.axes else values.transpose(0, *spot.axes, 1)
    if channels_last.flags.c_contiguous or 1 in spot.axes:
        # Several positions to a row, since a loop over 16 channels is too short for the vector units.
        together = math.gcd(
            math.prod(spot.shape) // spot.width, 1 << (_ROW_VALUES // spot.width).bit_length()
        )
        _over_rows(
            np.ascontiguousarray(channels_last).reshape(len(values), -1, together * spot.width), summary
        )
    else:
        _over_columns(np.ascontiguousarray(values).reshape(len(values), spot.width, -1), summary)
    return summary.reshape(len(values), -1)


# Both measure from each channel's first value, so that a large mean does not drown a small deviation.
_compiled = compiled(fastmath={"reassoc", "contract"}, error_model="numpy")


@_compiled
def _over_rows(values: np.ndarray, summary: np.ndarray) -> None:
    _, rows, length = values.shape
    width = summary.shape[2]
    count, start = rows * length // width, np.empty(length, np.float32)
    for image in range(len(values)):
        for first in range(0, length, width):
            for channel in range(width):
                start[first + channel] = values[image, 0, channel]
        total, squares = np.zeros(length, np.float32), np.zeros(length, np.float32)
        _add_rows(values[image], start, total, squares)
        for place in range(length - 1, width - 1, -1):
            total[place - width] += total[place]
            squares[place - width] += squares[place]
        for channel in range(width):
            mean = total[channel] / count
            summary[image, 0, channel] = start[channel] + mean
            summary[image, 1, channel] = math.sqrt(max(squares[channel] / count - mean * mean, 0))


@_compiled
def _add_rows(rows: np.ndarray, start: np.ndarray, total: np.ndarray, squares: np.ndarray) -> None:
    """Apart from its caller, where the compiler does not vectorise it."""
    for row in range(rows.shape[0]):
        for place in range(rows.shape[1]):
            offset = np.float32(rows[row, place]) - start[place]
            total[place] += offset
            squares[place] += offset * offset


@_compiled
def _over_columns(values: np.ndarray, summary: np.ndarray) -> None:
    width, count = values.shape[1:]
    for image in range(len(values)):
        for channel in range(width):
            start, total, squares = np.float32(values[image, channel, 0]), np.float32(0), np.float32(0)
            for position in range(count):
                offset = np.float32(values[image, channel, position]) - start
                total += offset
                squares += offset * offset
            mean = total / count
            summary[image, 0, channel] = start + mean
            summary[image, 1, channel] = np.sqrt(max(squares / count - mean * mean, 0))


FINALS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": partial(softmax, axis=1),
    "log_softmax": partial(log_softmax, axis=1),
    "sigmoid": expit,
}
_TINY = float(np.finfo(np.float32).tiny)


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
        return FINALS[self.final](logits) if self.final else logits

    def caveat(self) -> str | None:
        if self.final != "sigmoid" or self.count == 1:
            return None
        return (
            "The model gives one sigmoid for each class. The largest is read as its prediction. Probabilities "
            "and confidence are the softmax of the sigmoids' inputs, which sums to 1, and not the model's own."
        )

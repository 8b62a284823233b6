"""The interface that each framework implements, and the plan by which a model is read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, log_softmax, softmax

from neuroprofile.arrays import FEW_ROWS, compiled
from neuroprofile.models.probe import ProbeCall, Shape, Tap

# From images and labels, the direction in which each image's cross-entropy rises.
Gradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
TrainingBatches = Iterable[tuple[np.ndarray, np.ndarray]]
FINALS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": partial(softmax, axis=1),
    "log_softmax": partial(log_softmax, axis=1),
    "sigmoid": expit,
}
ASK_TRUST = "If you trust its source, pass --trust-model (in Python, trust=True)."
_TINY = float(np.finfo(np.float32).tiny)
_ROW_VALUES = 128
# NumPy's mean and std would cost half a forward pass.
_kernel = compiled(fastmath={"reassoc", "contract"}, error_model="numpy")
IMAGES_IN_THE_CALL = ContextVar("images", default=0)  # of which a reader sees only one batch


class InputLayout(NamedTuple):
    """The `shape` in which a model takes an image, and whether the channels are moved to the front for it."""

    shape: Shape
    channels_moved: bool = False

    def arranged(self, batch: Any, xp: Any) -> Any:
        """`xp` is the module with the NumPy-like functions for this kind of array."""
        return xp.reshape(xp.moveaxis(batch, 3, 1) if self.channels_moved else batch, (-1, *self.shape))


@dataclass(frozen=True)
class ScoreOutput:
    """The model's output `name` has `count` numbers, which came out of the activation `final`, if any.

    `before` is where that activation's input can be read. Without it, logits are worked back from the output.
    """

    name: str
    count: int
    final: str | None
    before: Tap | None
    rounding: float

    def logits(self, scores: Any, xp: Any) -> Any:
        """(n, classes) from the values at `before`, or else from the output. `xp` is NumPy, or a module like it."""
        scores = xp.reshape(scores, (-1, self.count))
        if self.before or self.final not in ("softmax", "sigmoid"):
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


class PooledTap(NamedTuple):
    """A tap whose tensor has this `shape` for an image. Averaging a batch over `axes` leaves `width` values."""

    tap: Tap
    shape: Shape
    axes: tuple[int, ...]
    width: int


class TapPlan(NamedTuple):
    """Where a model is read for images of one shape."""

    image_shape: Shape
    layout: InputLayout
    profile: PooledTap
    scores: ScoreOutput
    layers: dict[str, PooledTap]

    @property
    def spots(self) -> list[PooledTap]:
        return [self.profile, *self.layers.values()]

    @property
    def taps(self) -> set[Tap]:
        return {spot.tap for spot in self.spots} | ({self.scores.before} if self.scores.before else set())


class Readout(NamedTuple):
    """Of one batch, on the host. `output` is the model's own, and `layers` has a summary for each of the plan's."""

    profile: Any
    logits: Any
    output: Any
    layers: list[Any]


class OnnxNetwork(NamedTuple):
    """A network as an ONNX `model`, which takes images in its plan's layout.

    `tensors` names its output, that from which the logits come, the profile's, and those of the plan's layers.
    """

    model: Any
    tensors: list[str]
    quantised: Mapping[str, tuple[float, int]] = {}
    fixed_batch: int | None = None
    is_altered_by_taps: bool = False


class Backend(ABC):
    """One framework's network. Batches arrive as float32, channels last and already preprocessed.

    It is made from a path or the framework's object, and `trust`, without which no code from a file may run.
    """

    native: Any  # the framework's own object
    name: str  # as a notebook shows it
    suffix = ""  # of the file that `save` writes
    input_shape: tuple[int | None, ...] | None = None
    channels_first = False  # the framework's habit
    batch_values: int  # in the largest tensor of a batch
    is_thread_safe = False
    keeps_buffers = False  # for each size of batch that it meets
    reference: str | None = None  # the name to open it by again, if it cannot be saved
    input_kind = "images"
    preprocess: Any = None  # a `Preprocessor`, if it brings its own
    preprocess_problem = ""  # why `Preprocess` cannot do what it brings
    class_names: list[str] | None = None
    synsets: Mapping[str, str] = {}  # the name of the class that each of ImageNet's folders stands for
    graph_hash = ""  # of all that a fixed graph computes with, beyond its weights
    first_head_will_do = False  # as it did for what version 0.1 stored
    is_altered_by_taps = False  # or may be, on images that the self-check does not see

    @abstractmethod
    def layer_names(self) -> list[str]: ...

    @abstractmethod
    def survey(self, images: np.ndarray, layout: InputLayout) -> ProbeCall:
        """Call the model once, watching everything. Raises `CallFailed` if the call fails."""

    @abstractmethod
    def reader(self, plan: TapPlan) -> Callable[[np.ndarray], Readout]: ...

    @abstractmethod
    def untouched(self, plan: TapPlan) -> Callable[[np.ndarray], Any]:
        """From a batch to the model's own scores, with nothing tapped."""

    @abstractmethod
    def weights(self) -> Iterable[tuple[str, np.ndarray]]: ...

    def sample_weights(self) -> Any:  # noqa: B027
        """A few values that are quick to read, and that training the model in place would change."""

    def save(self, path: Path) -> None:
        """Write a file that opens without the caller's code, or raise ValueError."""
        raise ValueError(f"{self.name} cannot be kept as a file, since it needs its own code.")

    def as_onnx(self, plan: TapPlan) -> OnnxNetwork:
        raise ValueError(f"A {self.name} cannot be exported. Audit the model that it was made from.")

    def after_fork(self) -> None:
        """Make it usable in a child process, which has none of its parent's threads."""
        found = f"{self.name} was opened before this process forked, and its framework would hang."
        remedy = "Load the audit in each worker (without gunicorn's --preload)"
        raise ValueError(f"{found} {remedy}, or serve the file of `neuroprofile export`.")

    def use_gpu(self) -> None:  # noqa: B027
        """Move a model that is ours to move, if its framework does not do so unasked."""

    def gradient(self, plan: TapPlan) -> Gradient | None:
        """None if no gradient reaches the images. The attacks are then left out."""
        return None

    def can_fine_tune(self, plan: TapPlan) -> bool:
        return False

    def fine_tuned(self, plan: TapPlan, batches: TrainingBatches, *, steps: int, seed: int) -> Self:
        raise ValueError("Only a Keras model can be fine-tuned.")

    def _only_one(self, tensors: list[Any], what: str) -> Any:
        if len(tensors) != 1:
            raise ValueError(f"The model has {len(tensors)} {what}. Wrap the part from images to scores.")
        return tensors[0]


def agree(ours: np.ndarray, own: np.ndarray, rounding: float) -> bool:
    """Whether our outputs are the model's own. Rows in which it overflowed say nothing."""
    rows = np.isfinite(own).all(axis=1)
    return np.allclose(ours[rows], own[rows], rtol=1e-4 + 15 * rounding, atol=1e-5 + rounding)


def summarised(values: np.ndarray, spot: PooledTap) -> np.ndarray:
    """Each channel's mean, then its standard deviation. A tensor without positions is its own summary."""
    if not spot.axes:
        return values.reshape(len(values), -1).astype(np.float32)
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    if IMAGES_IN_THE_CALL.get() <= FEW_ROWS:
        places = values.reshape(len(values), *((-1, spot.width) if 1 in spot.axes else (spot.width, -1)))
        places = places.swapaxes(1, 2) if 1 in spot.axes else places
        # Not with BLAS, whose threads would go on spinning on the cores that the model's next layer needs.
        means = np.einsum("ijk,k->ij", places, np.full(places.shape[2], 1 / places.shape[2], np.float32))
        offsets = places - means[..., None]
        return np.hstack([means, np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets) / places.shape[2])])
    summary = np.empty((len(values), 2, spot.width), np.float32)
    channels_last = values if 1 in spot.axes else values.transpose(0, *spot.axes, 1)
    if channels_last.flags.c_contiguous or 1 in spot.axes:
        # Several positions to a row, since a loop over 16 channels is too short for the vector units.
        positions = math.prod(spot.shape) // spot.width
        length = spot.width * math.gcd(positions, 1 << (_ROW_VALUES // spot.width).bit_length())
        _over_rows(np.ascontiguousarray(channels_last).reshape(len(values), -1, length), summary)
    else:
        _over_columns(np.ascontiguousarray(values).reshape(len(values), spot.width, -1), summary)
    return summary.reshape(len(values), -1)


# Both measure from each channel's first value, so that a large mean does not drown a small deviation.
@_kernel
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


@_kernel
def _add_rows(rows: np.ndarray, start: np.ndarray, total: np.ndarray, squares: np.ndarray) -> None:
    """Apart from its caller, where the compiler does not vectorise it."""
    for row in range(rows.shape[0]):
        for place in range(rows.shape[1]):
            offset = np.float32(rows[row, place]) - start[place]
            total[place] += offset
            squares[place] += offset * offset


@_kernel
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

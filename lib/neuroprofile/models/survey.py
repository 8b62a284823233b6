"""What one watched call of a model shows, in terms that suit every framework."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from neuroprofile.models.flow import Operation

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

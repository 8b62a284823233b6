"""Where to read a model for images of one shape, and what one pass then gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from neuroprofile.models.layouts import Layout
from neuroprofile.models.outputs import Scores
from neuroprofile.models.survey import Shape, Tap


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

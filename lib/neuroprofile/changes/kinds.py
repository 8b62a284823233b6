"""The seam between the library's core and one kind of input, such as images.

The error model, the monitor, the failure search and the audit work on traces and labels. The few things that they
need to know about the inputs themselves, they ask of an `InputKind`. To support a new kind of input, implement that
protocol in a package of its own, and add it to `KINDS`.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from neuroprofile.arrays import Array
from neuroprofile.changes.families import Family, Fill
from neuroprofile.data.dataset import Split
from neuroprofile.trace import Traceable

# By name, so that the core imports no kind, and a kind's libraries are loaded only when it is used.
KINDS = {"images": "neuroprofile.images.kind:Images"}
DEFAULT_KIND = "images"

# The test-time augmentation that leaves an input as it is.
AS_GIVEN = "as given"
# The label of an out-of-distribution (OOD) input, for which every prediction is wrong.
NO_CLASS = -1


class TuningSet(NamedTuple):
    """Clean, corrupted and OOD inputs, on which the monitor learns what a suspect input looks like.

    Attributes:
        images: (inputs, ...).
        labels: (inputs,), output indices, or `NO_CLASS`.
        kinds: (inputs,), "unchanged", "changed" or the name of a sort of OOD input.
    """

    images: Array
    labels: np.ndarray
    kinds: np.ndarray


class InputKind(Protocol):
    """One kind of input, together with what a data set of that kind looks like.

    The class methods serve any inputs of the kind. An instance, made by `describing`, also knows one data set: for
    images, their shape and their range of values.

    Attributes:
        augmentations: the names of the test-time augmentations. Each alters an input so slightly that the
            prediction should stay the same.
        shape: that of one input.
        fill: what its geometric transformations bring in from beyond an input's border.
    """

    augmentations: ClassVar[tuple[str, ...]]
    shape: tuple[int, ...]
    fill: Fill

    @classmethod
    def load(cls, given: Any, net: Traceable) -> Array:
        """A user's inputs as an array (inputs, ...) that `net` takes. Anything else is refused."""

    @classmethod
    def default_families(cls) -> Mapping[str, Family]:
        """Transformations that keep an input's label, by name."""

    @classmethod
    def duplicates(cls, test: Split, train: Split | None) -> tuple[np.ndarray, list[str]]:
        """A mask of the test inputs that duplicate no other test or training input, and notes for the user."""

    @classmethod
    def describing(cls, inputs: Array, *, fill: Fill | None = None) -> Self:
        """The description of a data set. Without `fill`, one is chosen that suits the inputs."""

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], *, fill: Fill) -> Self:
        """The description that `arrays` stored."""

    def arrays(self) -> dict[str, Any]:
        """What `from_arrays` needs, as named arrays for an .npz file."""

    def require_shape(self, inputs: Array, owner: str) -> None:
        """Refuse inputs of another shape than those of the data set, which the message calls `owner`."""

    def require_scale(self, inputs: Array, owner: str) -> None:
        """Refuse inputs whose values are on another scale than the data set's, such as 0 to 1 for 0 to 255."""

    def augmented(self, inputs: np.ndarray, augmentation: str) -> np.ndarray:
        """A batch under one of `augmentations`, or under `AS_GIVEN`."""

    def ood_inputs(self, most: int, seed: int) -> np.ndarray:
        """At most `most` synthetic inputs that belong to no class."""

    @classmethod
    def tuning_set(cls, held_out: Split, seed: int) -> TuningSet:
        """What the monitor is tuned on, made from labelled inputs that the network was not trained on."""


def kind_for(net: Traceable) -> type[InputKind]:
    """The kind of input that a network takes: the one that its attribute `input_kind` names, or else images."""
    return pkgutil.resolve_name(KINDS[getattr(net, "input_kind", DEFAULT_KIND)])

"""The seam between the library's core and one kind of input, such as images.

The error model, the monitor, the failure search and the audit work on traces and labels. The few things that they
need to know about the inputs themselves, they ask of an `InputKind`. To support a new kind of input, implement that
protocol in a package of its own, and add it to `KINDS`.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, ValueRange
from neuroprofile.changes.families import Family, Fill
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.data.duplicates import Duplicates
from neuroprofile.data.label_checks import Failure
from neuroprofile.models.classifier import Classifier
from neuroprofile.trace import Trace, Traceable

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

    The class methods serve any inputs of the kind. An instance, made by `describing` or `for_audit`, also knows one
    data set: for images, their shape and their range of values.

    Attributes:
        augmentations: the names of the test-time augmentations. Each alters an input so slightly that the
            prediction should stay the same.
        shape: that of one input.
        fill: what its geometric transformations bring in from beyond an input's border.
    """

    augmentations: ClassVar[tuple[str, ...]]
    shape: tuple[int, ...]
    fill: Fill

    # Loading and checking.

    @classmethod
    def load(cls, given: Any, net: Traceable) -> Array:
        """A user's inputs as an array (inputs, ...) that `net` takes. Anything else is refused."""

    @classmethod
    def read_labelled(
        cls,
        source: Any,
        shape: Sequence[int | None] | None,
        class_names: list[str] | None,
        preprocess: Any,
        settings: Any,
    ) -> Any:
        """A labelled set from a path or an object, for a model whose input has `shape`, if that is known."""

    @classmethod
    def read_like(cls, source: Any, dataset: Dataset, settings: Any) -> Any:
        """A further set, which needs no labels, in the shape of the inputs of `dataset`."""

    @classmethod
    def value_range(cls, inputs: Array) -> ValueRange:
        """The range of values that an audit stores for its test inputs. Inputs that never vary are refused."""

    @classmethod
    def are_small(cls, shape: tuple[int, ...]) -> bool:
        """Whether such inputs are cheap enough to be copied into a result folder, and to be searched exhaustively."""

    @classmethod
    def check_inputs(
        cls, net: Classifier, sets: Mapping[str, Split], dataset: Dataset, settings: Any, **options: Any
    ) -> tuple[Trace, list[Failure]]:
        """Check on a sample of the first set that `net` and the sets fit each other.

        A failed check raises a ValueError, unless the setting `despite` names it. `options` are sample_size, seed,
        labels_are_names, and skip, which names checks to leave out. Returns the sample's trace and the failed checks.
        """

    @classmethod
    def duplicates(cls, test: Split, train: Split | None) -> Duplicates:
        """The test inputs that are copies of a training input or of an earlier test input."""

    # Describing a data set.

    @classmethod
    def describing(cls, inputs: Array, *, fill: Fill | None = None) -> Self:
        """The description of a data set. Without `fill`, one is chosen that suits the inputs."""

    @classmethod
    def for_audit(cls, inputs: Array, dataset: Dataset, settings: Any) -> Self:
        """The description of an audit's test inputs, under its settings."""

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], *, fill: Fill) -> Self:
        """The description that `arrays` stored."""

    def arrays(self) -> dict[str, Any]:
        """What `from_arrays` needs, as named arrays for an .npz file."""

    def require_shape(self, inputs: Array, owner: str) -> None:
        """Refuse inputs of another shape than those of the data set, which the message calls `owner`."""

    def require_scale(self, inputs: Array, owner: str, *, labelled: bool = False) -> None:
        """Refuse inputs whose values are on another scale than the data set's, such as 0 to 1 for 0 to 255.

        Inputs that may all be blank pass, unless they are `labelled`.
        """

    def are_blank(self, inputs: np.ndarray) -> np.ndarray:
        """(inputs,): whether each holds nothing to classify, like a covered lens. Those get the greatest risk."""

    # Making further inputs.

    @classmethod
    def default_families(cls) -> Mapping[str, Family]:
        """The built-in transformations by name, at their default bounds. They keep an input's label."""

    @classmethod
    def built_in_family(cls, name: str, net: Classifier, dataset: Dataset, settings: Any) -> Family:
        """One of `default_families`, within the bounds of the settings."""

    def augmented(self, inputs: np.ndarray, augmentation: str) -> np.ndarray:
        """A batch under one of `augmentations`, or under `AS_GIVEN`."""

    def ood_inputs(self, most: int, seed: int) -> np.ndarray:
        """At most `most` synthetic inputs that belong to no class."""

    @classmethod
    def tuning_set(cls, held_out: Split, seed: int) -> TuningSet:
        """What the monitor is tuned on, made from labelled inputs that the network was not trained on."""

    def tuning_size(self) -> int:
        """The most held-out inputs that `tuning_set` uses."""

    # Showing inputs to people.

    def traits(self, split: Split, original_sizes: np.ndarray | None) -> pd.DataFrame:
        """A row for each input, with numbers that a person can look for, such as brightness. Weak spots go by these."""

    def preview(self, item: np.ndarray) -> np.ndarray:
        """A small version of one input, for an audit to store."""

    @classmethod
    def shown(cls, before: np.ndarray | None, after: np.ndarray, shape: tuple[int, ...]) -> list[str]:
        """What a page shows of one case, from its previews. `before` is None for an input that was not transformed."""


def kind_named(name: str = DEFAULT_KIND) -> type[InputKind]:
    return pkgutil.resolve_name(KINDS[name])


def kind_for(net: Traceable | None) -> type[InputKind]:
    """The kind of input that a network takes: the one that its attribute `input_kind` names, or else images."""
    return kind_named(getattr(net, "input_kind", DEFAULT_KIND))

"""The seam between the library's core and one kind of input, such as images.

The error model, the monitor, the failure search and the audit work on traces and labels. The few things that they
need to know about the inputs themselves, they ask of an `InputKind`. To support a new kind of input, subclass that
in a package of its own, and add it to `KINDS`.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, ValueRange, are_strings
from neuroprofile.changes.families import Family, Fill
from neuroprofile.data.dataset import IMAGES, Dataset, Split
from neuroprofile.data.duplicates import Duplicates
from neuroprofile.data.input_set import FileList, GivenLabels, InputSet
from neuroprofile.data.label_checks import Failure, enforce
from neuroprofile.models.classifier import Classifier, takes_images, with_kind
from neuroprofile.models.own import OwnBackend
from neuroprofile.models.traced_sample import TracedSample
from neuroprofile.trace import Traceable

# By name, so that the core imports no kind, and a kind's libraries are loaded only when it is used.
KINDS = {
    "images": "neuroprofile.images.kind:Images",
    "text": "neuroprofile.text.kind:Texts",
    "rows": "neuroprofile.rows.kind:NumberRows",
    "traces": "neuroprofile.rows.stored_traces:StoredTraces",
}

# The test-time augmentation that leaves an input as it is.
AS_GIVEN = "as given"


class InputKind(ABC):
    """One kind of input, together with what a data set of that kind looks like.

    The class methods serve any inputs of the kind. An instance, made by `describing` or `for_audit`, also knows one
    data set: for images, their shape and their range of values.

    A subclass must write the abstract methods. The defaults of the others suit inputs that have no files of their own
    and no built-in transformations, such as the rows of a table.

    Attributes:
        name: its key in `KINDS`.
        noun: what a page calls one input.
        column_names: the columns of an audit's tables that have another name for this kind than for images.
        max_sizes: lower limits than `audit.subject.SIZE_LIMITS`, where the size of an input does not show its cost.
        has_model: whether the network itself is at hand, and not only what it computed.
        families: the built-in transformations by name, at their default bounds. They keep an input's label.
        tuning_families: the names of those that the monitor is tuned on.
        augmentations: the names of the test-time augmentations. Each alters an input so slightly that the
            prediction should stay the same.
        shape: that of one input.
        fill: what its geometric transformations bring in from beyond an input's border.
    """

    name: ClassVar[str]
    noun: ClassVar[str]
    column_names: ClassVar[Mapping[str, str]] = {"images": "inputs"}
    max_sizes: ClassVar[Mapping[str, int]] = {}
    has_model: ClassVar[bool] = True
    families: ClassVar[Mapping[str, Family]] = {}
    tuning_families: ClassVar[tuple[str, ...]] = ()
    augmentations: ClassVar[tuple[str, ...]] = ()
    shape: tuple[int, ...]
    fill: Fill

    # Loading and checking.

    @classmethod
    def recognises(cls, source: Any, net: Classifier, settings: Any) -> bool:
        """Whether a labelled set shows that it is of this kind. It is asked only if the model does not say."""
        return False

    @classmethod
    def adapted(cls, net: Traceable) -> Traceable:
        """`net`, made to take the arrays that `load` gives."""
        return with_kind(net, cls.name) if isinstance(net, Classifier) else OwnBackend(net)

    @classmethod
    def model_for(cls, preprocess: Any) -> Traceable | None:
        """What stands in for the network, for a kind that has no model."""
        return None

    @classmethod
    @abstractmethod
    def load(cls, given: Any, net: Traceable) -> Array:
        """A user's inputs as an array (inputs, ...) that `net` takes. Anything else is refused."""

    @classmethod
    @abstractmethod
    def read_set(
        cls,
        source: Any,
        shape: Sequence[int | None] | None,
        preprocess: Any,
        settings: Mapping[str, Any],
        *,
        class_names: list[str] | None = None,
        label_column: str | None = "",
    ) -> InputSet:
        """A whole set from a path or an object, lazily, for a model whose input has `shape`, if that is known.

        `label_column` is the heading of a table's labels: None for a usual one, and "" if no labels are wanted.
        """

    @classmethod
    @abstractmethod
    def read_new(
        cls,
        given: Any,
        dataset: Dataset,
        preprocess: Any,
        settings: Mapping[str, Any],
        *,
        scale_of: str | None,
    ) -> InputSet:
        """Inputs to score, in the shape of those of `dataset`: one or many, or a `FileList`, which is read at once.

        `settings` are those that the data set was read with. Values on another scale than the data set's are
        refused, with a message that calls it `scale_of`. None skips that check.
        """

    @classmethod
    def files_in(cls, path: Path, *, allow_missing: bool = False) -> FileList | None:
        """The inputs' own files, if `path` is a folder or a listing of them. By default inputs have no such files."""
        return None

    @classmethod
    def labels_in(
        cls,
        path: Path,
        files: list[str],
        dataset: Dataset,
        label_column: str | None,
        settings: Mapping[str, Any],
    ) -> GivenLabels | None:
        """The labels that come with inputs to score, if `read_new` gives none. `files` are those of `files_in`."""
        return None

    @classmethod
    def is_input_file(cls, path: Path) -> bool:
        """Whether a file of this name would count as one input. No command may write over such a file."""
        return False

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        """Refuse settings that are valid alone, but that conflict for this kind."""
        return None

    @classmethod
    def are_small(cls, shape: tuple[int, ...]) -> bool:
        """Whether such inputs are cheap enough to be copied into a result folder, and to be searched exhaustively."""
        return True

    @classmethod
    def check_inputs(
        cls,
        sets: Mapping[str, Split],
        dataset: Dataset,
        sample: TracedSample,
        settings: Any,
        *,
        labels_are_names: bool,
        skip: Collection[str],
        usual_accuracy: float | None,
    ) -> list[Failure]:
        """Check that the model and the sets fit each other. `dataset` and `sample` are of the first set.

        A failed check raises a ValueError, unless the setting `despite` names it. Those are returned. `skip` names
        checks to leave out. `labels_are_names` is as in `InputSet`, and `usual_accuracy` as for `check_labels`.
        """
        label_offset = None if labels_are_names else settings.label_offset or 0
        failures = [
            sample.check_sigmoids(),
            sample.check_labels(dataset.class_names, label_offset, usual_accuracy),
        ]
        return enforce((each for each in failures if each and each.check not in skip), settings.despite)

    @classmethod
    def are_empty(cls, inputs: Array) -> np.ndarray:
        """(inputs,): whether each is missing altogether, as an empty text is. An audit leaves those out."""
        return np.zeros(len(inputs), bool)

    @classmethod
    @abstractmethod
    def duplicates(cls, test: Split, train: Split | None) -> Duplicates:
        """The test inputs that are copies of a training input or of an earlier test input."""

    # Describing a data set.

    @classmethod
    @abstractmethod
    def describing(cls, inputs: Array, *, fill: Fill | None = None) -> Self:
        """The description of a data set. Without `fill`, one is chosen that suits the inputs."""

    @classmethod
    @abstractmethod
    def for_audit(cls, inputs: Array, settings: Any) -> tuple[Self, ValueRange]:
        """The description of an audit's test inputs, and the range of values that it stores for them.

        Inputs that never vary are refused.
        """

    @classmethod
    @abstractmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], *, fill: Fill) -> Self:
        """The description that `arrays` stored."""

    @abstractmethod
    def arrays(self) -> dict[str, Any]:
        """What `from_arrays` needs, as named arrays for an .npz file."""

    def require_shape(self, inputs: Array, owner: str) -> None:
        """Refuse inputs of another shape than those of the data set, which the message calls `owner`."""
        if inputs.shape[1:] != self.shape:
            raise ValueError(
                f"These inputs have the shape {inputs.shape[1:]}, but {owner} have {self.shape}."
            )

    def require_scale(self, inputs: Array, owner: str, *, labelled: bool = False) -> None:
        """Refuse inputs whose values are on another scale than the data set's, such as 0 to 1 for 0 to 255.

        Inputs that may all be blank pass, unless they are `labelled`.
        """
        return None

    def are_blank(self, inputs: np.ndarray) -> np.ndarray:
        """(inputs,): whether each holds nothing to classify, like a covered lens. Those get the greatest risk."""
        return np.zeros(len(inputs), bool)

    # Making further inputs.

    @classmethod
    def built_in_family(cls, name: str, net: Classifier, dataset: Dataset, settings: Any) -> Family:
        """One of `families`, within the bounds of the settings."""
        return cls.families[name]

    def augmented(self, inputs: np.ndarray, augmentation: str) -> np.ndarray:
        """A batch under one of `augmentations`, or under `AS_GIVEN`."""
        return inputs

    @abstractmethod
    def ood_inputs(self, most: int, seed: int) -> np.ndarray:
        """At most `most` synthetic inputs that belong to no class."""

    @classmethod
    def tuning_ood(cls, held_out: Array, seed: int) -> dict[str, np.ndarray]:
        """Inputs that belong to no class, for the monitor to be tuned on, by the name of their sort."""
        return {}

    # Showing inputs to people.

    @classmethod
    def excerpts(cls, inputs: Array) -> list[str] | None:
        """Each input as a table shows it, if it can be written in a cell."""
        return None

    def traits(self, split: Split, original_sizes: np.ndarray | None) -> pd.DataFrame:
        """A row for each input, with numbers that a person can look for, such as brightness. Weak spots go by these."""
        return pd.DataFrame(index=range(len(split)))

    @abstractmethod
    def preview(self, item: np.ndarray) -> np.ndarray:
        """A small version of one input, for an audit to store."""

    @classmethod
    @abstractmethod
    def shown(cls, before: np.ndarray | None, after: np.ndarray, shape: tuple[int, ...]) -> Sequence[Any]:
        """What a page shows of one case, from its previews. `before` is None for an input that was not transformed.

        For images that is a few data URLs. For any other kind it is pieces of text, each in a pair after "same",
        "removed" or "added".
        """


def kind_named(name: str = IMAGES) -> type[InputKind]:
    return pkgutil.resolve_name(KINDS[name])


def kind_for(net: Traceable | None, inputs: Any = None) -> type[InputKind]:
    """The kind of input that a network takes: the one that its attribute `input_kind` names.

    If it names none, strings among `inputs` are text, an array of two axes is rows, and all else is images.
    """
    name = getattr(net, "input_kind", IMAGES)
    if name != IMAGES:
        return kind_named(name)
    if are_strings(inputs):
        return kind_named("text")
    is_list = isinstance(inputs, list | tuple) and len(inputs) > 0
    n_axes = 1 + np.ndim(inputs[0]) if is_list else getattr(inputs, "ndim", None)
    are_rows = n_axes == 2 and not (isinstance(net, Classifier) and takes_images(net))
    return kind_named("rows" if are_rows else IMAGES)


def kind_of_set(source: Any, net: Classifier, settings: Any) -> type[InputKind]:
    """The kind of an audit: as the setting `kind` or the model says, or else the first that recognises the test set."""
    if settings.kind or net.input_kind != IMAGES:
        return kind_named(settings.kind or net.input_kind)
    recognising = (kind for kind in map(kind_named, KINDS) if kind.recognises(source, net, settings))
    return next(recognising, kind_named(IMAGES))


def built_in_names() -> list[str]:
    """The names of the built-in families of all kinds."""
    return [family for name in KINDS for family in kind_named(name).families]

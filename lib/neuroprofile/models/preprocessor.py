"""What a `Classifier` needs from whatever prepares its inputs, such as `Preprocess` for images.

To support another kind of input, implement `Preprocessor` in that kind's package, add it to
`DEFAULT_PREPROCESSORS`, and let the backend name the kind in its `input_kind`.
"""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, Protocol, Self

import numpy as np

from neuroprofile.arrays import Array, ValueRange
from neuroprofile.data.dataset import IMAGES, Dataset
from neuroprofile.models.base import Backend
from neuroprofile.models.probe import Shape

# By name, so that this package imports no kind of input. Each class takes the keyword `scale`.
DEFAULT_PREPROCESSORS = {
    "images": "neuroprofile.images.preprocess:Preprocess",
    "text": "neuroprofile.text.preprocess:TextPreprocess",
    "rows": "neuroprofile.rows.preprocess:RowPreprocess",
    "traces": "neuroprofile.rows.stored_traces:TracePacker",
}


class Preprocessor(Protocol):
    """Prepares inputs in two steps, `load` and `normalised`. Transformations under test are applied in between.

    It is a frozen dataclass.
    """

    @property
    def scale(self) -> float:
        """The factor by which `normalised` multiplies the values first."""

    def load(self, given: Any, backend: Backend, runs_on: Callable[[Shape], bool]) -> Array:
        """A user's inputs, or a path to them, as an array (inputs, ...). Anything else is refused.

        `runs_on` says whether the model can be called on inputs of a shape, which has no batch axis.
        """

    def for_further_inputs(self, values: ValueRange) -> Self:
        """What reads later inputs as this one read a data set, whose values had that range."""

    def normalised(self, batch: np.ndarray) -> np.ndarray:
        """What the model gets for a float32 batch of loaded inputs. The shape stays the same."""

    def departures(self) -> dict[str, Any]:
        """The settings that differ from their defaults. Their `repr` is hashed into the model's identity."""

    def probe_shapes(self) -> list[Shape]:
        """Shapes of one input to try in turn, to compute the fingerprint of a model that declares none."""


def default_preprocessor(input_kind: str = IMAGES) -> Any:
    """The class that implements `Preprocessor` for a kind of input."""
    return pkgutil.resolve_name(DEFAULT_PREPROCESSORS[input_kind])


def preprocessor_with(input_kind: str, options: Mapping[str, Any]) -> Any:
    """A kind's `Preprocessor` with these fields. One that it lacks, such as `resize` for text, is refused."""
    preprocessor = default_preprocessor(input_kind)
    unknown = options.keys() - {field.name for field in fields(preprocessor)}
    if unknown:
        raise ValueError(why_inapplicable(min(unknown)))
    return preprocessor(**options)


def why_inapplicable(setting: str) -> str:
    """The message for a preprocessing setting that was given for another kind of input."""
    kinds = "images and rows of numbers" if setting in ("mean", "std") else "images"
    return f"The setting {setting} is for {kinds} only, and does not apply to these inputs. Leave it out."


def preprocess_of(dataset: Dataset) -> Any:
    """The `Preprocessor` that a run or an audit was made with."""
    return default_preprocessor(dataset.kind)(**dataset.preprocess | {"scale": dataset.input_scale})

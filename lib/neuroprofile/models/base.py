"""What a framework must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from neuroprofile.models.layouts import Declared, Layout
from neuroprofile.models.plan import Plan, Readout
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.models.survey import Survey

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

"""What a framework must provide, and which framework opens which model."""

import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

Shape = tuple[int, ...]
# From images and labels, the direction in which each image's cross-entropy rises.
Gradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
TrainingBatches = Iterable[tuple[np.ndarray, np.ndarray]]


class Reader(NamedTuple):
    """How to run images of one shape. `read` gives a batch's profiles and logits; `source` words the profile."""

    read: Callable[[np.ndarray], tuple[Any, Any]]
    n_neurons: int
    n_logits: int
    source: str


class Model(ABC):
    """One framework's network, read at `layer`. Batches arrive as float32, channels last and already scaled."""

    suffix: ClassVar[str]  # of the file that `save` writes
    native: Any  # the framework's own object
    layer: str | None
    input_shape: tuple[int | None, ...] | None
    trainable = False

    @abstractmethod
    def __init__(self, source: Any, *, layer: str | None, trust: bool) -> None:
        """`source` is a path or the framework's object. Without `trust`, no code from a file may run."""

    @abstractmethod
    def reader(self, image_shape: Shape) -> Reader: ...

    @abstractmethod
    def hidden_layers(self, image_shape: Shape) -> list[str]:
        """The dense and convolutional layers before the output layer, in the order in which they run."""

    @abstractmethod
    def weights(self) -> Iterable[np.ndarray]: ...

    @abstractmethod
    def save(self, path: Path) -> None: ...

    def facts(self) -> dict[str, str]:
        """What a notebook shows of the model."""
        return {"model": type(self.native).__name__}

    def logits_function(self, image_shape: Shape) -> Callable[..., Any]:
        raise ValueError("This kind of model has no gradients.")

    def gradient(self, image_shape: Shape) -> Gradient | None:
        """None if no gradient reaches the images. The attacks are then left out."""
        return None

    def fine_tuned(self, image_shape: Shape, batches: TrainingBatches, *, steps: int, seed: int) -> Self:
        """A trained copy, if the model is `trainable`."""
        raise ValueError("This kind of model cannot be fine-tuned.")


class Framework(NamedTuple):
    """`model` names its `Model`, which opens the objects of `package` and the files with these suffixes."""

    model: str
    package: str
    suffixes: tuple[str, ...]


# The first also gets any file that none claims, and says what is wrong with it.
FRAMEWORKS = [Framework("neuroprofile.models.keras.model:KerasModel", "keras", (".keras", ".h5", ".hdf5"))]


def open_model(source: Any, *, layer: str | None, trust: bool) -> Model:
    if isinstance(source, str | os.PathLike):
        fitting = [each for each in FRAMEWORKS if Path(source).suffix in each.suffixes] or FRAMEWORKS
    else:
        packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
        fitting = [each for each in FRAMEWORKS if each.package in packages]
    if not fitting:
        raise not_a_model(source)
    return pkgutil.resolve_name(fitting[0].model)(source, layer=layer, trust=trust)


def not_a_model(source: Any) -> ValueError:
    return ValueError(
        f"Classifier takes a keras.Model or its path, not a {type(source).__name__}. For another "
        "framework, give your model a trace method that returns a neuroprofile.Trace."
    )

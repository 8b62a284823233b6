"""`Backend`: the interface that each framework implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from neuroprofile.data.dataset import IMAGES
from neuroprofile.models.plan import InputLayout, Readout, TapPlan
from neuroprofile.models.probe import ProbeCall

# From a batch and its labels, the direction in which each input's cross-entropy rises, in the batch's shape.
Gradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
TrainingBatches = Iterable[tuple[np.ndarray, np.ndarray]]  # of inputs and labels
ASK_TRUST = "If you trust its source, pass --trust-model (in Python, trust=True)."


class OnnxNetwork(NamedTuple):
    """A network converted to ONNX, with its taps. The other attributes are as in `graphs.GraphBackend`.

    Attributes:
        model: an `onnx.ModelProto`, which takes inputs in the plan's layout.
        tensors: the names of its output, of the tensor from which the logits come, and of each of `TapPlan.pooled`.
    """

    model: Any
    tensors: list[str]
    quantised: Mapping[str, tuple[float, int]] = {}
    fixed_batch: int | None = None
    is_altered_by_taps: bool = False


class Backend(ABC):
    """One framework's network. Batches arrive as float32, with any channels last, and already preprocessed.

    A subclass is made from a path or the framework's own object, and the keyword `trust`, without which no code from
    a file may run. It must implement the abstract methods. The others are optional abilities.

    Attributes:
        native: the framework's own object.
        name: what a summary calls the model.
        suffix: of the file that `save` writes.
        reference: the name to open the model by again, if it cannot be saved.
        input_kind: a key of `preprocessor.DEFAULT_PREPROCESSORS`.
        input_shape: as the model declares it, if it does: without the batch axis, and with None for a free size.
        channels_first: whether the framework usually has the channels before the positions.
        batch_values: how many values the largest tensor of a batch should have, which sets the batch size.
        is_thread_safe: whether several threads may read at once.
        keeps_buffers: whether the framework holds on to memory for each batch size that it meets.
        is_altered_by_taps: whether tapping may change the outputs, even if the self-check does not see it.
        graph_hash: a hash of a static graph, which covers what the model computes beyond its weights.
        preprocess: the `Preprocessor` that the model brings, if any.
        preprocess_problem: why `preprocess` does not match the model's real preprocessing, or "" if it does.
        class_names: those that the model brings, if any.
        synsets: for an ImageNet model, the class name of each WordNet id, by which ImageNet's folders are named.
    """

    native: Any
    name: str
    suffix = ""
    reference: str | None = None
    input_kind = IMAGES
    input_shape: tuple[int | None, ...] | None = None
    channels_first = False
    batch_values: int
    is_thread_safe = False
    keeps_buffers = False
    is_altered_by_taps = False
    graph_hash = ""
    preprocess: Any = None
    preprocess_problem = ""
    class_names: list[str] | None = None
    synsets: Mapping[str, str] = {}

    @abstractmethod
    def layer_names(self) -> list[str]:
        """The names that a `Tap` may have."""

    @abstractmethod
    def probe(self, batch: np.ndarray, layout: InputLayout) -> ProbeCall:
        """Call the model once, and record everything. Raises `CallFailed` if the call fails."""

    @abstractmethod
    def reader(self, plan: TapPlan) -> Callable[[np.ndarray], Readout]:
        """A function that runs a batch through the model, and reads the plan's taps."""

    @abstractmethod
    def untapped(self, plan: TapPlan) -> Callable[[np.ndarray], Any]:
        """A function from a batch to the model's own scores, with nothing tapped."""

    @abstractmethod
    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        """Every weight with its name, in a fixed order, since the identity hashes them."""

    def sample_weights(self) -> Any:  # noqa: B027
        """A few values that training the model in place would change. Every trace reads them, so be quick."""

    def save(self, path: Path) -> None:
        """Write a file that opens without the caller's code, or raise ValueError."""
        raise ValueError(f"{self.name} cannot be saved as a file, because it needs its own code.")

    def as_onnx(self, plan: TapPlan) -> OnnxNetwork:
        raise ValueError(f"A {self.name} cannot be exported. Audit the model that it was made from.")

    def after_fork(self) -> None:
        """Make the model usable in a child process, which has none of its parent's threads."""
        raise ValueError(
            f"{self.name} was opened before this process forked, and its framework would hang. Load the audit in "
            "each worker (without gunicorn's --preload), or serve the file of `neuroprofile export`."
        )

    def use_gpu(self) -> None:  # noqa: B027
        """Move a model that we loaded ourselves to the GPU, if its framework does not do so unasked."""

    def gradient(self, plan: TapPlan) -> Gradient | None:
        """None if no gradient reaches the inputs. The adversarial attacks are then left out."""
        return None

    def can_fine_tune(self, plan: TapPlan) -> bool:
        return False

    def fine_tuned(self, plan: TapPlan, batches: TrainingBatches, *, steps: int, seed: int) -> Self:
        """A copy of the model, trained on `batches`, of which there are `steps`."""
        raise ValueError("Only a Keras model can be fine-tuned.")


def only_one(tensors: list[Any], what: str) -> Any:
    """The single one of a model's "inputs" or "outputs"."""
    if len(tensors) != 1:
        raise ValueError(
            f"The model has {len(tensors)} {what}, but exactly one is supported. Wrap it in a model that "
            "maps one input to the class scores."
        )
    return tensors[0]


def on_one_line(error: object) -> str:
    """A framework's message, to be quoted in one of ours."""
    return " ".join(str(error).split())

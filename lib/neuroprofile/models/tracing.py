"""Backends whose model gives its trace itself, so that nothing has to be probed or tapped."""

from abc import abstractmethod
from typing import Any, NoReturn

import numpy as np

from neuroprofile.models.base import Backend
from neuroprofile.models.probe import Shape
from neuroprofile.trace import Trace


class TracingBackend(Backend):
    """A model that is asked for its trace. It has no gradient, and cannot be exported.

    Attributes:
        rounding: the `probe.rounding_error` of its logits.
    """

    rounding = 0.0

    @abstractmethod
    def trace(self, inputs: np.ndarray, *, layer: str | None, layers: str | list[str] | None) -> Trace:
        """The trace of any number of preprocessed inputs, even none. `Classifier` adds the identity.

        Args:
            inputs: float32 (inputs, ...), or for text an object array (inputs,) of strings.
            layer: the one of `layer_names` whose output is the profile, or None for the head's input.
            layers: the further layers to summarise: "auto", some of `layer_names`, or None.
        """

    @abstractmethod
    def probe_logits(self, shape: Shape) -> np.ndarray | None:
        """(probes, classes) for the fingerprint, on at least two fixed inputs of this shape. None if it has none."""

    def are_truncated(self, inputs: np.ndarray) -> np.ndarray:
        """(inputs,): whether the model sees only a part of each input, because it is too long."""
        return np.zeros(len(inputs), bool)

    def probe(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(f"{self.name} has its own trace method, so the operations inside it cannot be read.")

    reader = probe
    untapped = probe

"""The backend for a user's own object with a method `trace(inputs)`, whatever computes the trace."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from neuroprofile.checks import require_choice
from neuroprofile.data.dataset import IMAGES
from neuroprofile.display import listed
from neuroprofile.models.base import on_one_line
from neuroprofile.models.preprocessor import DEFAULT_PREPROCESSORS
from neuroprofile.models.probe import Shape, probe_inputs
from neuroprofile.models.tracing import TracingBackend
from neuroprofile.storage.files import hash_of
from neuroprofile.trace import Trace, joined

# In one call. A simple `trace` method runs all that it gets as one batch, padded to the longest text.
MAX_INPUTS = 256
# Stored identities hold a model's logits for these, so they must not change.
PROBE_TEXTS = ("What time is it?", "I liked it a lot, thank you.", "bad 17 times over")
# A share of the largest logit, by which two calls on the same inputs may differ. It is half of a fingerprint's.
REPEAT_TOLERANCE = 1e-3


class OwnBackend(TracingBackend):
    """An object whose `trace` takes a float32 array or a list of strings, and returns a `Trace`.

    The object may also have the attributes `class_names` and `input_kind`. Its weights cannot be read, so it is
    known by its logits on the probe inputs, and by the identity that its traces state.
    """

    def __init__(self, source: Any, *, trust: bool = False) -> None:
        self.native = source
        self.name = type(source).__name__
        self.input_kind = getattr(source, "input_kind", IMAGES)
        require_choice(f"{self.name}.input_kind", self.input_kind, DEFAULT_PREPROCESSORS)
        names = getattr(source, "class_names", None)
        self.class_names = None if names is None else [str(name) for name in names]
        self._no_inputs: dict[Shape, Trace] = {}  # the trace of no inputs, by the shape of one

    def trace(
        self, inputs: np.ndarray, *, layer: str | None = None, layers: str | list[str] | None = "auto"
    ) -> Trace:
        """The object is never called without inputs, which many models refuse."""
        shape = inputs.shape[1:]
        if len(inputs):
            starts = range(0, len(inputs), MAX_INPUTS)
            whole = joined([self._call(inputs[start : start + MAX_INPUTS]) for start in starts])
            self._no_inputs[shape] = whole[:0]
        else:
            whole = self._no_inputs[shape] if shape in self._no_inputs else self.trace(_probes(shape)[:1])[:0]
        names = list(whole.layers) if layers == "auto" else list(layers or ())
        for name in filter(None, [layer, *names]):
            if name not in whole.layers:
                raise ValueError(
                    f"The traces of {self.name} have no layer {name!r}. They have: {listed(whole.layers)}."
                )
        return Trace(
            activations=whole.layers[layer] if layer else whole.activations,
            logits=whole.logits,
            layers={name: whole.layers[name] for name in names},
            identity=whole.identity,
        )

    def probe_logits(self, shape: Shape) -> np.ndarray | None:
        """A model may refuse noise, as one with categorical features does. One that is random is refused."""
        try:
            first = self._call(_probes(shape))
        except ValueError:
            return None
        difference = abs(first.logits - self._call(_probes(shape)).logits).max()
        if difference > REPEAT_TOLERANCE * abs(first.logits).max():
            raise ValueError(
                f"{self.name}.trace returns different logits for the same input on two "
                "calls. Check that dropout is off."
            )
        self.graph_hash = hash_of(first.identity.partition(":")[0])[:16]  # without any fingerprint of its own
        return first.logits

    def layer_names(self) -> list[str]:
        """They are not known before a call, which checks them."""
        return []

    def weights(self) -> Iterable[tuple[str, np.ndarray]]:
        return ()

    def after_fork(self) -> None:
        """Whether the object survives a fork is for its maker to see to."""

    def _call(self, inputs: np.ndarray) -> Trace:
        # A copy either way, since the object may work in place.
        given = inputs.tolist() if inputs.dtype == object else np.array(inputs, np.float32)
        try:
            trace = self.native.trace(given)
        except Exception as error:  # the user's code may raise any kind
            what = "texts" if inputs.dtype == object else f"inputs of shape {inputs.shape[1:]}"
            raise ValueError(
                f"{self.name}.trace failed on {len(inputs)} {what}: {type(error).__name__}: {on_one_line(error)[:400]}"
            ) from error
        if not isinstance(trace, Trace) or len(trace) != len(inputs):
            found = repr(trace) if isinstance(trace, Trace) else f"a {type(trace).__name__}"
            raise ValueError(f"{self.name}.trace must return a Trace with a row for each input, not {found}.")
        return trace


def _probes(shape: Shape) -> np.ndarray:
    """A text is the one input that has no axes."""
    return probe_inputs(shape) if shape else np.array(PROBE_TEXTS, object)

"""Traces that were computed elsewhere, as a kind of input.

Each input is its own trace, packed into one row of numbers. The "network" only unpacks such rows again. So an audit,
an error model and a watch treat stored traces as they treat a table, and never need the real model.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Made, Rows, ValueRange, batches, require_finite
from neuroprofile.checks import one_label_per_row
from neuroprofile.data.dataset import Dataset
from neuroprofile.data.input_set import GivenLabels, InputSet
from neuroprofile.data.labels import encode_labels
from neuroprofile.data.tables import as_texts
from neuroprofile.models.base import Backend
from neuroprofile.models.classifier import Classifier
from neuroprofile.models.probe import Shape
from neuroprofile.rows.kind import NumberRows
from neuroprofile.storage.archives import arrays_in
from neuroprofile.trace import Signature, Trace

LAYER_PREFIX = "layer_"  # of the further layers in an .npz file


class _Packed(Made):
    """A lazy array (inputs, values): the logits, the activations and then the named layers of a trace."""

    def __init__(self, trace: Trace, layers: Sequence[str]) -> None:
        self._parts = [trace.logits, trace.activations, *(trace.layers[name] for name in layers)]
        super().__init__((len(trace), sum(part.shape[1] for part in self._parts)), np.float32)

    def _make(self, rows: np.ndarray) -> np.ndarray:
        return np.hstack([part[rows] for part in self._parts], dtype=np.float32, casting="unsafe")


@dataclass(frozen=True, kw_only=True)
class TracePacker:
    """The `Preprocessor` for stored traces. The attributes are those of their `Signature`, and `scale` must be 1."""

    identity: str
    neurons: int
    classes: int
    layers: tuple[tuple[str, int], ...]
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.scale != 1:
            raise ValueError("Stored traces cannot be scaled. Leave out input_scale.")
        # JSON gives lists back, and an identity hashes the repr. The class is frozen, hence `vars`.
        vars(self).update(layers=tuple((name, width) for name, width in self.layers))

    @classmethod
    def of(cls, trace: Trace) -> Self:
        identity, neurons, classes, layers = trace.signature
        return cls(identity=identity, neurons=neurons, classes=classes, layers=tuple(layers.items()))

    @property
    def signature(self) -> Signature:
        return Signature(self.identity, self.neurons, self.classes, dict(self.layers))

    def packed(self, trace: Trace) -> Array:
        """A trace of the same network as rows. Any other is refused."""
        self.signature.require(trace.signature, "the audit")
        return _Packed(trace, list(self.signature.layers))

    def load(self, given: Any, backend: Backend, runs_on: Callable[[Shape], bool]) -> Array:
        return given if isinstance(given, np.ndarray | Rows) else self.packed(as_trace(given))

    def for_further_inputs(self, values: ValueRange) -> Self:
        return self

    def normalised(self, batch: np.ndarray) -> np.ndarray:
        return batch

    def departures(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scale"}

    def probe_shapes(self) -> list[Shape]:
        return []


class Unpacker:
    """Stands in for the network: its trace of packed rows is the trace that they were packed from."""

    input_kind = "traces"

    def __init__(self, signature: Signature) -> None:
        self._layers = list(signature.layers)
        self._ends = np.cumsum([signature.classes, signature.neurons, *signature.layers.values()])

    def trace(self, rows: np.ndarray) -> Trace:
        logits, activations, *layers = np.split(rows, self._ends[:-1], axis=1)
        return Trace(activations, logits, layers=dict(zip(self._layers, layers, strict=True)))


class StoredTraces(NumberRows):
    """`changes.kinds.InputKind` documents each method.

    A labelled set is (trace, labels), or (trace, labels, columns) with a DataFrame for slices and groups.
    """

    name = "traces"
    noun = "input"
    has_model = False

    @classmethod
    def recognises(cls, source: Any, net: Classifier, settings: Any) -> bool:
        return False

    @classmethod
    def model_for(cls, preprocess: TracePacker) -> Classifier:
        net = Classifier(Unpacker(preprocess.signature), preprocess=preprocess)
        net.backend.name = "stored traces"
        return net

    @classmethod
    def read_set(
        cls,
        source: Any,
        shape: Sequence[int | None] | None,
        preprocess: TracePacker,
        settings: Mapping[str, Any],
        *,
        class_names: list[str] | None = None,
        label_column: str | None = "",
    ) -> InputSet:
        given, labels, columns = (
            (*source, None, None)[:3] if isinstance(source, tuple | list) else (source, None, None)
        )
        rows = preprocess.packed(as_trace(given))
        for part in batches(rows.shape):
            require_finite(rows[part], "The activations", part.start)
        fields: dict[str, Any] = {"class_names": class_names}
        if labels is not None:
            labels = np.asarray(labels)
            one_label_per_row(labels[..., :1] if labels.ndim == 2 else labels, len(rows))  # it may be one-hot
            fields = encode_labels(labels, class_names, "the trace")
        if columns is not None:
            fields["columns"] = as_texts(pd.DataFrame(columns))
            if len(fields["columns"]) != len(rows):
                raise ValueError(
                    f"columns has {len(fields['columns']):,} rows, but the trace has {len(rows):,}."
                )
        return InputSet(rows, **fields)

    @classmethod
    def read_new(
        cls,
        given: Any,
        dataset: Dataset,
        preprocess: TracePacker,
        settings: Mapping[str, Any],
        *,
        scale_of: str | None,
    ) -> InputSet:
        return InputSet(preprocess.packed(as_trace(given)))

    @classmethod
    def labels_in(
        cls,
        path: Path,
        files: list[str],
        dataset: Dataset,
        label_column: str | None,
        settings: Mapping[str, Any],
    ) -> GivenLabels | None:
        labels = _arrays(path).get(label_column or "labels")
        return None if labels is None else GivenLabels(labels.astype(object), f"the labels of {path.name}")

    @property
    def _named_features(self) -> list[str]:
        return []


def as_trace(given: Any) -> Trace:
    """A `Trace`, or that in an .npz file with the arrays activations, logits and any layer_NAME."""
    if isinstance(given, Trace):
        return given
    if not isinstance(given, str | os.PathLike):
        raise ValueError(
            f"An audit of stored traces takes a Trace(activations, logits) or an .npz file. "
            f"It got an object of the type {type(given).__name__}."
        )
    arrays = _arrays(Path(given).expanduser())
    if not {"activations", "logits"} <= arrays.keys():
        raise ValueError(f"{given} needs the arrays activations and logits. It has: {', '.join(arrays)}.")
    layers = {
        name.removeprefix(LAYER_PREFIX): arrays[name] for name in arrays if name.startswith(LAYER_PREFIX)
    }
    return Trace(arrays["activations"], arrays["logits"], layers=layers)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    return arrays_in(path, "a trace in .npz form")

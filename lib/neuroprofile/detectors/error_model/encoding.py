"""From a network's trace to what the error model keeps of it: the logits, and a short embedding of each layer."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from neuroprofile.arrays import Array, require_finite
from neuroprofile.changes.kinds import AS_GIVEN, InputKind
from neuroprofile.trace import Signature, Trace, Traceable

# A wider layer is projected to this width. The probes estimate covariances, whose cost grows with its square.
MAX_EMBEDDING_WIDTH = 128


class Embedding(NamedTuple):
    """Maps one layer's activations x to (sign(x) sqrt(|x|) @ projection - centre) / spread.

    Activations have long tails, which the square root brings nearer to a Gaussian's.

    Attributes:
        projection: (neurons, width), orthonormal. Empty for a layer that is narrow enough as it is.
        centre: (width,).
        spread: one number, under which the dimensions have a mean variance of 1.
    """

    projection: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, activations: np.ndarray, seed: int) -> Self:
        """From a sample of the layer's activations, (inputs, neurons)."""
        n_neurons = activations.shape[1]
        projection = np.empty((0, 0), np.float32)
        if n_neurons > MAX_EMBEDDING_WIDTH:
            # At random: principal components of a small sample would make that sample look more usual than new inputs.
            directions = np.random.default_rng(seed).standard_normal((n_neurons, MAX_EMBEDDING_WIDTH))
            projection = np.linalg.qr(directions)[0].astype(np.float32)
        projected = _projected_roots(activations, projection)
        spread = np.sqrt(projected.var(axis=0).mean()) or 1
        return cls(projection=projection, centre=projected.mean(axis=0), spread=np.array(spread, np.float32))

    def of(self, activations: np.ndarray) -> np.ndarray:
        """(inputs, width)."""
        return (_projected_roots(activations, self.projection) - self.centre) / self.spread


class Encoding(NamedTuple):
    """What the error model keeps of the traces of some inputs.

    Attributes:
        logits: (inputs, classes), shifted so that each row's mean is 0.
        embeddings: (inputs, dimensions), those of all layers side by side. The penultimate layer's come last.
    """

    logits: np.ndarray
    embeddings: np.ndarray

    def some(self, rows: np.ndarray | slice) -> "Encoding":
        return Encoding(logits=self.logits[rows], embeddings=self.embeddings[rows])

    @classmethod
    def joined(cls, parts: Sequence["Encoding"]) -> Self:
        """The inputs of all parts, in order."""
        logits, embeddings = zip(*parts, strict=True)
        return cls(logits=np.concatenate(logits), embeddings=np.concatenate(embeddings))

    @classmethod
    def mean(cls, parts: Sequence["Encoding"]) -> Self:
        """The average over several encodings of the same inputs."""
        if len(parts) == 1:
            return cls(*parts[0])
        logits, embeddings = zip(*parts, strict=True)
        return cls(
            logits=reduce(np.add, logits) / len(parts), embeddings=reduce(np.add, embeddings) / len(parts)
        )


class Encoder(NamedTuple):
    """Makes the `Encoding` of inputs or of their trace, for one network. It refuses the trace of any other.

    Attributes:
        net: the network.
        kind: what its inputs look like, and how to augment them.
        signature: the network's identity and the widths of its layers.
        embeddings: one for each of the signature's layers, and last one for the penultimate layer, which a trace
            has as `activations`.
    """

    net: Traceable
    kind: InputKind
    signature: Signature
    embeddings: list[Embedding]

    @classmethod
    def fit(cls, net: Traceable, kind: InputKind, sample: Trace, seed: int) -> Self:
        """From the trace of a sample of clean inputs."""
        embeddings = [
            Embedding.fit(layer, seed) for layer in _layers_in(sample, sample.signature, first_row=0)
        ]
        return cls(net=net, kind=kind, signature=sample.signature, embeddings=embeddings)

    @property
    def widths(self) -> list[int]:
        """The width of each layer's embedding."""
        return [len(embedding.centre) for embedding in self.embeddings]

    def of_inputs(self, inputs: Array, augmentation: str = AS_GIVEN) -> Encoding:
        """Traces the inputs under one augmentation, a batch at a time."""
        parts = []
        for rows in self.signature.batches(inputs.shape):
            batch = inputs[rows]
            require_finite(batch, "The inputs", rows.start)
            parts.append(self.of_trace(self.net.trace(self.kind.augmented(batch, augmentation)), rows.start))
        return Encoding.joined(parts)

    def of_trace(self, trace: Trace, first_row: int = 0) -> Encoding:
        """`first_row` is the number that an error message gives to the trace's first input."""
        self.signature.require(trace.signature, "the error model")
        layers = _layers_in(trace, self.signature, first_row)
        embedded = [embedding.of(layer) for embedding, layer in zip(self.embeddings, layers, strict=True)]
        logits = trace.logits - trace.logits.mean(axis=1, keepdims=True)
        return Encoding(logits=logits.astype(np.float32), embeddings=np.concatenate(embedded, axis=1))

    def roots(self, trace: Trace) -> np.ndarray:
        """(inputs, neurons): sign(x) sqrt(|x|) for the activations x of all layers side by side."""
        return _projected_roots(np.hstack(_layers_in(trace, self.signature, first_row=0)), np.empty(0))


def layer_columns(widths: Sequence[int]) -> list[slice]:
    """Where each layer lies in `Encoding.embeddings`, given the widths of their embeddings."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]


def _projected_roots(activations: np.ndarray, projection: np.ndarray) -> np.ndarray:
    activations = np.asarray(activations, np.float32)
    roots = np.copysign(np.sqrt(abs(activations)), activations)
    return roots @ projection if projection.size else roots


def _layers_in(trace: Trace, signature: Signature, first_row: int) -> list[np.ndarray]:
    """The activations of the signature's layers, and then of the penultimate layer."""
    layers = [np.asarray(trace.layers[name]) for name in signature.layers]
    layers.append(np.asarray(trace.activations))
    for activations in layers:
        require_finite(activations, "Activations", first_row)
    return layers

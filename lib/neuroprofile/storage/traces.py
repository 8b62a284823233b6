"""A trace on disk, as one .npy file for each of its arrays."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from neuroprofile.arrays import Array
from neuroprofile.display import progress
from neuroprofile.storage import files
from neuroprofile.trace import Trace, Traceable


def trace_parts(layers: Sequence[str]) -> list[str]:
    """The names of a trace's arrays, for their files. Layers are numbered, since a name may not suit a file."""
    return ["activations", "logits", *(f"layer_{k}" for k in range(len(layers)))]


def trace_from(parts: Sequence[np.ndarray], layers: Sequence[str], identity: str) -> Trace:
    """A trace from its arrays, in the order of `trace_parts`."""
    activations, logits, *summaries = parts
    return Trace(activations, logits, layers=dict(zip(layers, summaries, strict=True)), identity=identity)


def trace_into(path_of: Callable[[str], Path], net: Traceable, images: Array, bar_title: str = "") -> Trace:
    """Trace images a batch at a time, into the .npy file that `path_of` gives for each of `trace_parts`.

    The arrays of the result are mapped from those files, so the trace need not fit in memory.
    """
    empty = net.trace(images[:0])  # which has the width of each array
    layers = list(empty.layers)
    arrays = []
    for name, template in zip(trace_parts(layers), _arrays_of(empty), strict=True):
        arrays.append(files.mapped_file(path_of(name), (len(images), template.shape[1])))
    with progress(bar_title, len(images)) as bar:
        for rows in empty.signature.batches(images.shape):
            trace = net.trace(images[rows])
            for array, values in zip(arrays, _arrays_of(trace), strict=True):
                array[rows] = values
            bar.update(len(trace))
    return trace_from(arrays, layers, empty.identity)


def _arrays_of(trace: Trace) -> list[np.ndarray]:
    return [trace.activations, trace.logits, *trace.layers.values()]

"""A trace on disk, as one .npy file for each of its arrays."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from neuroprofile.arrays import Array
from neuroprofile.display import progress
from neuroprofile.storage import files
from neuroprofile.trace import Trace, Traceable


def trace_parts(layers: Sequence[str]) -> list[str]:
    """What the files of a trace are called. Layers go by number, since a name may not be fit for a file."""
    return ["activations", "logits", *(f"layer_{k}" for k in range(len(layers)))]


def trace_from(parts: Sequence[np.ndarray], layers: Sequence[str], identity: str) -> Trace:
    return Trace(*parts[:2], layers=dict(zip(layers, parts[2:], strict=True)), identity=identity)


def trace_into(path_of: Callable[[str], Path], net: Traceable, images: Array, bar_title: str = "") -> Trace:
    """Trace images a batch at a time, into the .npy file that `path_of` gives for each of `trace_parts`."""

    def parts(trace: Trace) -> list[np.ndarray]:
        return [trace.activations, trace.logits, *trace.layers.values()]

    empty = net.trace(images[:0])
    paths = zip(map(path_of, trace_parts(list(empty.layers))), parts(empty), strict=True)
    arrays = [files.mapped_file(path, (len(images), like.shape[1])) for path, like in paths]
    with progress(bar_title, len(images)) as bar:
        for part in empty.signature.batches(images.shape):
            for array, values in zip(arrays, parts(net.trace(images[part])), strict=True):
                array[part] = values
            bar.update(part.stop - part.start)
    return trace_from(arrays, list(empty.layers), empty.identity)

"""A trace on disk, as one .npy file for each of its arrays."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from neuroprofile.arrays import Array
from neuroprofile.display import progress
from neuroprofile.storage.files import writing
from neuroprofile.trace import Trace, Traceable


def trace_parts(layers: Sequence[str]) -> list[str]:
    """The names of a trace's arrays, for their files. Layers are numbered, since a name may not suit a file."""
    return ["activations", "logits", *(f"layer_{k}" for k in range(len(layers)))]


def trace_from(parts: Sequence[Array], layers: Sequence[str], identity: str) -> Trace:
    """A trace from its arrays, in the order of `trace_parts`."""
    activations, logits, *summaries = parts
    return Trace(
        activations, np.asarray(logits), layers=dict(zip(layers, summaries, strict=True)), identity=identity
    )


def trace_into(path_of: Callable[[str], Path], net: Traceable, images: Array, bar_title: str = "") -> Trace:
    """Trace images a batch at a time, into the .npy file that `path_of` gives for each of `trace_parts`.

    The arrays of the result are mapped from those files, so the trace need not fit in memory.
    """
    empty = net.trace(images[:0])  # which has the width of each array
    layers = list(empty.layers)
    paths = [path_of(name) for name in trace_parts(layers)]
    for path, template in zip(paths, _arrays_of(empty), strict=True):
        _start_file(path, (len(images), template.shape[1]))
    with progress(bar_title, len(images)) as bar:
        for rows in empty.signature.batches(images.shape):
            trace = net.trace(images[rows])
            for path, values in zip(paths, _arrays_of(trace), strict=True):
                _append(path, values)
            bar.update(len(trace))
    return trace_from([np.load(path, mmap_mode="r") for path in paths], layers, empty.identity)


def _start_file(path: Path, shape: tuple[int, int]) -> None:
    """Write the header of a .npy file of float32."""
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
    with writing(path):
        path.unlink(missing_ok=True)  # an earlier one may still be mapped
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)


def _append(path: Path, values: np.ndarray) -> None:
    """Unlike writing to a mapped file, this keeps no pages in memory, and a full disk raises an error."""
    with writing(path), path.open("ab") as file:
        file.write(np.asarray(values, np.float32).tobytes())


def _arrays_of(trace: Trace) -> list[np.ndarray]:
    return [trace.activations, trace.logits, *trace.layers.values()]

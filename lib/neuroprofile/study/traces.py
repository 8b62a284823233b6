"""Tracing a set of images onto disk, a batch at a time."""

import numpy as np

from neuroprofile.arrays import Array, batches
from neuroprofile.progress import progress
from neuroprofile.study.stage import Stage
from neuroprofile.trace import Trace, Traceable


def trace_to_disk(stage: Stage, relative: str, net: Traceable, images: Array) -> Trace:
    """Write `relative`_activations.npy and _logits.npy, and return them as a memory-mapped trace."""
    empty = net.trace(images[:0])
    activations = stage.new_array(
        f"{relative}_activations", (len(images), empty.activations.shape[1]), np.float32
    )
    logits = stage.new_array(f"{relative}_logits", (len(images), empty.logits.shape[1]), np.float32)
    with progress(f"tracing {relative.rpartition('/')[2]}", len(images)) as bar:
        for part in batches(images.shape):
            trace = net.trace(images[part])
            activations[part], logits[part] = trace.activations, trace.logits
            bar.update(len(trace))
    return Trace(activations, logits)

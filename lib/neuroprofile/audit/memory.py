"""An estimate of the memory that an audit needs, so that one which cannot fit is refused before any long work."""

from pathlib import Path

import numpy as np

# About four float32 copies of the logits are alive at the peak.
BYTES_PER_LOGIT = 16
# Roughly what the monitor and the paper's profiles keep for one class and one neuron: their counts and costs.
BYTES_PER_HISTOGRAM = 200
# A container's limit, under cgroups version 2 and version 1. The system kills a process that passes it.
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_memory(*, n_inputs: int, n_outputs: int, n_histograms: int) -> None:
    """Refuse an audit whose logits and histograms cannot fit in this machine's memory.

    Args:
        n_inputs: how many inputs are traced: test inputs, their transformed copies and training inputs.
        n_outputs: the model's number of classes.
        n_histograms: the number of classes that get histograms, times the number of neurons that are profiled.
    """
    needed = BYTES_PER_LOGIT * n_inputs * n_outputs + BYTES_PER_HISTOGRAM * n_histograms
    if not _fits(needed):
        raise ValueError(
            f"This audit needs about {needed / 1e9:.1f} GB of memory for {n_inputs:,} inputs, including the "
            f"transformed ones, and {n_outputs:,} classes. That much is not available. "
            "Use fewer inputs, with --set test_size=N train_size=N."
        )


def _fits(n_bytes: int) -> bool:
    """Whether the system grants this much. Memory that is reserved but never written costs nothing."""
    try:
        np.empty(n_bytes, np.uint8)
    except MemoryError:
        return False
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file()]
    return all(n_bytes < int(limit) for limit in limits if limit != "max")

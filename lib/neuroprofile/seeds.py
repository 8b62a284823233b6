"""One master seed, and an independent child for each use."""

import zlib

import numpy as np


def child_seed(master: int, use: str) -> int:
    """Keyed by name, so that adding a use never changes the others."""
    sequence = np.random.SeedSequence(master, spawn_key=(zlib.crc32(use.encode()),))
    return int(sequence.generate_state(1)[0] >> 1)


def sample_rows(rows: np.ndarray, size: int | None, seed: int) -> np.ndarray:
    """At most `size` of `rows`, in their order; all of them if `size` is None."""
    if size is None or size >= len(rows):
        return rows
    return rows[np.sort(np.random.default_rng(seed).choice(len(rows), size, replace=False))]

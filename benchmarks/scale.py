"""Fitting and scoring 60,000 and 600,000 profiles of 1,024 neurons from disk: time and allocated memory."""

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from _common import show_ratio, timed

from neuroprofile import ProfileModel
from neuroprofile.arrays import batches

NEURONS, CLASSES = 1024, 10


def write_profiles(path: Path, labels: np.ndarray) -> None:
    """Sparse and skewed, as after a ReLU."""
    generator = np.random.default_rng(0)
    centres = generator.normal(-1, 1, (CLASSES, NEURONS)).astype(np.float32)
    profiles = np.lib.format.open_memmap(path, "w+", np.float32, (len(labels), NEURONS))
    for part in batches(profiles.shape):
        profiles[part] = np.maximum(
            centres[labels[part]] + generator.standard_normal(profiles[part].shape, np.float32), 0
        )
    profiles.flush()


def fit_and_score(path: Path, labels: np.ndarray) -> None:
    profiles = np.load(path, mmap_mode="r")
    ProfileModel().fit(profiles, labels).distance(profiles, labels)


def main() -> None:
    seconds = []
    for n in (60_000, 600_000):
        with tempfile.TemporaryDirectory() as folder:
            labels, path = np.arange(n) % CLASSES, Path(folder, "profiles.npy")
            write_profiles(path, labels)
            seconds.append(timed(partial(fit_and_score, path, labels))[0])
            tracemalloc.start()
            fit_and_score(path, labels)
            size, peak = path.stat().st_size, tracemalloc.get_traced_memory()[1]
            print(f"{n:,} profiles: {size / 1e6:,.0f} MB on disk, at most {peak / 1e6:.0f} MB allocated")
            tracemalloc.stop()
    show_ratio("600,000 / 60,000", seconds[1], seconds[0])


if __name__ == "__main__":
    main()

"""Peak memory of `neuroprofile score` with 1,000 classes, for 20,000 and for 200,000 images of 8 x 8 pixels."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from _common import measured

from neuroprofile.models.keras import keras

CLASSES, COMMAND = 1000, [sys.executable, "-m", "neuroprofile"]


def main() -> None:
    generator = np.random.default_rng(0)

    def images(n: int) -> np.ndarray:
        return generator.integers(256, size=(n, 8, 8, 1), dtype=np.uint8)

    with tempfile.TemporaryDirectory() as name:
        model, known, new, audit = (Path(name, each) for each in ("m.keras", "known.npz", "new.npy", "audit"))
        layers = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(CLASSES)]
        keras.Sequential([keras.Input((8, 8, 1)), *layers]).save(model)
        np.savez(known, x=images(5 * CLASSES), y=np.arange(5 * CLASSES) % CLASSES)
        flags = ["--changes", "blur", "--despite", "chance,repeats"]  # only its size matters
        measured([*COMMAND, "audit", model, "--test", known, "--train", known, *flags, "--out", audit])
        peaks = []
        for n in (20_000, 200_000):
            np.save(new, images(n))
            peaks.append(measured([*COMMAND, "score", audit, new, "--out", Path(name, "scores.csv")])[1])
    print(
        f"200,000 / 20,000 images: {peaks[1] / peaks[0]:.2f} ({peaks[1] / 1e9:.2f} GB / {peaks[0] / 1e9:.2f} GB)"
    )


if __name__ == "__main__":
    main()
